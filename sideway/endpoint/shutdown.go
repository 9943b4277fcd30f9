package endpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/rdma/rdma/sideway"
)

// exit is how far a connection has come in ending. Each side sends an end record after its last
// message, and answers the peer's with its own. Whoever has both disconnects.
type exit struct {
	closed    bool   // Close was called
	leaving   bool   // either side wants the end, so nothing new is sent
	lastAt    uint64 // the count of requests that must be acknowledged before our end; 0 until it is known
	endPut    bool   // in the open frame, or sent
	endAt     uint64 // the count of requests up to the frame with our end; 0 until that is posted
	peerEnded bool
	err       error // once ended; nil for a clean end
	loss      error // of messages whose sends had succeeded, until Shutdown or Close has told of it
	announces bool  // the event queue is to hear of the end

	// A side that is closed, and still waits to send, says that it will receive no more.
	closedPut, peerClosed bool
}

func (x *exit) agreed(retired uint64) bool { return x.peerEnded && x.endAt != 0 && retired >= x.endAt }

// forsaken reports whether to give up what needs a receive of the peer's.
func (x *exit) forsaken() bool { return x.peerEnded || x.peerClosed }

// cause is the error of what cannot be sent any more.
func (x *exit) cause() error { return cmp.Or(x.err, ErrShutdown) }

// recvCause is the error of a receive for which nothing is left, or nil if more may come.
func (e *Endpoint) recvCause() error {
	switch x := &e.exit; {
	case x.closed:
		return sideway.ErrClosed
	case e.phase == ended && x.err != nil && (!x.peerEnded || e.in.broken):
		return x.err
	case e.phase == ended || x.peerEnded:
		return io.EOF
	}
	return nil
}

// Done is closed when the connection has ended. Messages that came before can still be received.
func (e *Endpoint) Done() <-chan struct{} { return e.done }

// Err returns nil until Done is closed. It is then ErrShutdown after an orderly end, and
// otherwise says what went wrong.
func (e *Endpoint) Err() error {
	e.link.Lock()
	defer e.link.Unlock()
	if e.phase != ended {
		return nil
	}
	return e.exit.cause()
}

// Shutdown ends the connection in both directions, in order. The sends, reads and writes that have
// begun are finished first, which may take the peer's receives; later ones fail with ErrShutdown.
// If it returns nil, each side has every message whose send succeeded, and can still receive them.
// A large send of the peer's that no receive has taken fails, and the messages behind it are
// dropped, which the peer's Shutdown or Close reports. If the context ends first, the connection is broken.
//
// Before there is a connection, Shutdown succeeds: it ends the endpoint and frees its memory.
func (e *Endpoint) Shutdown(ctx context.Context) error {
	e.link.Lock()
	if e.exit.closed {
		e.link.Unlock()
		return sideway.ErrClosed
	}
	err := e.leave(ctx)
	err = cmp.Or(err, e.takeLoss())
	early := e.maxMessage == 0
	e.link.Unlock()
	if early {
		return e.release(e.link.Close)
	}
	return err
}

var errCutShort = fmt.Errorf("%w: the connection was broken before the peer had taken all that was sent", syscall.ECONNABORTED)

// condition adapts a function, where an allocation does not matter.
type condition func() bool

func (c condition) Ready() bool { return c() }

// leave ends the endpoint, and waits until all its tasks are reported.
func (e *Endpoint) leave(ctx context.Context) error {
	e.exit.leaving = true
	switch {
	case e.phase < connecting:
		e.end(ErrShutdown)
	case e.phase == connecting:
		e.stopConnect()
	}
	if ctx.Err() == nil {
		e.abandonSends()
		e.advance()
	}
	if ctx.Err() != nil || !e.link.Wait(condition(func() bool { return e.phase == ended }), ctx.Done()) {
		e.link.Fail(errCutShort)
	}
	e.link.Wait(condition(func() bool { return e.phase == ended && e.live.head == nil }), nil)
	if errors.Is(e.exit.err, errCutShort) && ctx.Err() != nil {
		return fmt.Errorf("%w: %w", e.exit.err, ctx.Err())
	}
	return e.exit.err
}

// Close is Shutdown for at most Config.Linger, and then frees the endpoint and the memory that was
// registered through it. Receives, and calls that wait, are canceled first, with net.ErrClosed.
// When Close returns every operation has ended.
//
// Its error tells of a connection that was up and did not end in order. A second Close does nothing.
func (e *Endpoint) Close() error {
	if e == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), *e.cfg.Linger)
	defer cancel()
	e.link.Lock()
	reports := e.phase == connected && !e.exit.closed && *e.cfg.Linger > 0
	e.exit.closed = true
	for _, t := range e.live.all(func(t *task) bool { return !t.released && (!t.posted || t.kind.receives()) }) {
		e.cancel(t, sideway.ErrClosed)
	}
	err := e.leave(ctx)
	e.dropBacklog()
	loss := e.takeLoss()
	e.link.Unlock()
	if !reports {
		err = nil
	}
	return cmp.Or(err, loss, e.release(e.link.Close))
}

var errDropped = fmt.Errorf("%w: messages were dropped, for the peer did not receive a large one before them", ErrShutdown)

func (e *Endpoint) takeLoss() error {
	loss := e.exit.loss
	e.exit.loss = nil
	return loss
}

// release frees the device's objects, once no task is left.
func (e *Endpoint) release(closeLink func() error) (err error) {
	e.closing.Do(func() {
		e.setup.Lock()
		defer e.setup.Unlock()
		e.bindings.Shared.remove(e)
		e.mem.registrar.Wait()
		err = cmp.Or(closeLink(), e.mem.close())
	})
	return err
}

// putEnd sends our end record, once the peer's device has acknowledged all that goes before it.
// The end's own acknowledgement may never come, so it cannot vouch for the last messages.
func (e *Endpoint) putEnd() {
	x, q := &e.exit, &e.sq
	if !x.leaving || x.endPut {
		return
	}
	if e.transmits > 0 {
		if x.closed && !x.closedPut {
			_, x.closedPut = e.putRecord(recordClosed, 0)
		}
		return
	}
	if x.lastAt == 0 {
		// A last frame, empty if need be, brings the completion.
		if x.lastAt = q.nextID(); !e.reserve(0) || !e.seal() {
			x.lastAt = 0
			return
		}
	}
	if q.retired >= x.lastAt {
		_, x.endPut = e.putRecord(recordEnd, 0)
	}
}

// abandonSends gives up what would need a receive, if the peer may never begin another.
func (e *Endpoint) abandonSends() {
	if !e.exit.forsaken() {
		return
	}
	for t := e.out.sends.head; t != nil; t = e.out.sends.head {
		e.cancel(t, ErrShutdown)
	}
	// This is no cancel, which has a deadline: the peer may be reading one, for as long as that takes.
	e.out.withdraw |= e.out.used
}

// end fails what is left, once the device has let go of it.
func (e *Endpoint) end(err error) {
	x := &e.exit
	if e.phase == ended {
		return
	}
	// With both ends sent, the peer's disconnect may overtake the acknowledgement of ours.
	if !errors.Is(err, ErrShutdown) && (!x.peerEnded || x.endAt == 0 || e.in.broken) {
		x.err = err
	}
	e.phase, x.leaving = ended, true
	e.sq.requests, e.out.offers = fifo[request]{}, [maxOffers]*task{}
	e.failMatched()
	// The receives that wait are left to match, which gives them what has arrived, or the end.
	for _, t := range e.live.all(func(t *task) bool { return !t.released && (t.matched || !t.kind.receives()) }) {
		if t.queue != nil {
			t.queue.remove(t)
		}
		if t.inflight, t.offered = 0, false; !t.decided {
			t.decided, t.err = true, x.cause()
		}
		e.settle(t)
	}
	close(e.done)
	e.advance()
}

// announceEnd tells the event queue of the end, after all that came before it.
func (e *Endpoint) announceEnd() {
	x := &e.exit
	if !x.announces || x.closed || e.live.head != nil || x.err == nil && e.in.backlog.Len() > 0 {
		return
	}
	x.announces = false
	if x.err == nil {
		e.bindings.Events.put(Event{Type: EventShutdown, Endpoint: e})
	} else {
		e.bindings.Events.put(Event{Type: EventError, Endpoint: e, Err: x.err})
	}
}
