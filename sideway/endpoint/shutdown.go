package endpoint

// This file ends a connection.
//
// In an orderly end each side finishes what it has begun, waits until the peer's device has
// acknowledged all that, and sends an end record. A side that gets one does the same, but first
// abandons the sends that would need a receive, since the peer may never begin another. Whoever
// has the peer's end, and the acknowledgement of its own, disconnects. Any other end is an error.
//
// CloseSend ends only the messages of one direction, with an EOF record behind the last of them.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/rdma/rdma/sideway"
)

// localState is how far this side has come towards the end.
type localState uint8

const (
	localOpen      localState = iota
	localFinishing            // either side wants the end, so nothing new is begun
	localFlushing             // all is finished, and the last frame is being sent
	localFlushed              // that frame waits for its acknowledgement
	localEndQueued            // the end record is in the open frame
	localEndSent
)

// peerState is what the peer has said of the end.
type peerState uint8

const (
	peerOpen   peerState = iota
	peerClosed           // it will begin no more receives, but has more to send
	peerEnded
)

// sendsState says whether one side may send more messages.
type sendsState uint8

const (
	sendsOpen      sendsState = iota
	sendsClosing              // CloseSend was called, and the EOF record waits for its turn
	sendsClosed               // the EOF record was sent or received, or the sends were abandoned
	sendsAnnounced            // the peer's EOF has also been put on the event queue
)

// ending is the state of a connection's end.
type ending struct {
	local            localState
	peer             peerState
	sends, peerSends sendsState
	awaited          uint64 // the id of the last frame, and later of the one with the end record

	closed     bool // Close was called
	closedSent bool // and the peer was told
	mustCut    bool // the peer has yet to be told to drop our offers
	announces  bool // the event queue is to hear of the end

	err  error // once ended; nil for an orderly end
	loss error // of messages whose sends had succeeded, until Shutdown or Close has reported it
}

var (
	errCutShort = fmt.Errorf("%w: the connection was broken before the peer had taken all that was sent", syscall.ECONNABORTED)
	errDropped  = fmt.Errorf("%w: messages were dropped, for the peer did not receive a large one before them", ErrShutdown)
	errNoSends  = fmt.Errorf("%w for sending, by CloseSend", ErrShutdown)
)

// agreed reports whether both sides have ended in order, given the requests that have completed.
func (x *ending) agreed(retired uint64) bool {
	return x.peer == peerEnded && x.local == localEndSent && retired >= x.awaited
}

// frameSealed notes the id of a frame that the end waits for.
func (x *ending) frameSealed(id uint64) {
	switch x.local {
	case localFlushing:
		x.local, x.awaited = localFlushed, id
	case localEndQueued:
		x.local, x.awaited = localEndSent, id
	}
}

// cause is the error of what cannot be sent any more.
func (x *ending) cause() error { return cmp.Or(x.err, ErrShutdown) }

// recvCause is the error of a receive for which nothing is left, or nil if more may come.
func (e *Endpoint) recvCause(kind Kind) error {
	x := &e.ending
	sawLast := x.peer == peerEnded || kind == KindRecv && x.peerSends != sendsOpen
	switch {
	case x.closed:
		return sideway.ErrClosed
	case e.phase == ended && x.err != nil && (!sawLast || e.rx.broken || e.in.lost):
		return x.err
	case e.phase == ended || sawLast:
		return io.EOF
	}
	return nil
}

// Done is closed when the connection has ended. Messages that came before can still be received.
func (e *Endpoint) Done() <-chan struct{} { return e.done }

// Err returns nil until Done is closed. It is then ErrShutdown after an orderly end, and
// otherwise says what went wrong.
func (e *Endpoint) Err() error {
	e.conn.Lock()
	defer e.conn.Unlock()
	if e.phase != ended {
		return nil
	}
	return e.ending.cause()
}

// CloseSend ends this side's messages, and never waits. The sends that have begun are finished,
// and later ones fail with ErrShutdown. The peer's receives get io.EOF after the last message.
// All else goes on in both directions until Shutdown or Close. A second call does nothing.
func (e *Endpoint) CloseSend() error {
	e.conn.Lock()
	defer e.conn.Unlock()
	if err := e.needPhase("close for sending", connected, ended); err != nil {
		return err
	}
	if e.ending.sends == sendsOpen {
		e.ending.sends = sendsClosing
		e.advance()
	}
	return e.ending.err
}

// Shutdown ends the connection in both directions, in order. The sends, reads and writes that have
// begun are finished first, which may take the peer's receives; later ones fail with ErrShutdown.
// If it returns nil, the peer has every message whose send succeeded, and can still receive them.
// If the context ends first, the connection is broken.
//
// A large send of the peer's that no receive has taken fails, and the messages behind it are
// dropped: what is received before io.EOF is a prefix of what was sent. If the send of such a
// message had succeeded, the peer's Shutdown or Close says so, once, with ErrShutdown.
//
// Before there is a connection, Shutdown succeeds: it ends the endpoint and frees its memory.
func (e *Endpoint) Shutdown(ctx context.Context) error {
	e.conn.Lock()
	if e.ending.closed {
		e.conn.Unlock()
		return sideway.ErrClosed
	}
	err := e.endAndWait(ctx)
	err = cmp.Or(err, e.takeLoss())
	neverConnected := e.maxMessage == 0
	e.conn.Unlock()
	if neverConnected {
		return e.free(e.closeConn)
	}
	return err
}

// Close is Shutdown for at most Config.Linger, and then frees the endpoint and the memory that was
// registered through it. Receives, and calls that wait, are canceled first, with net.ErrClosed.
// When Close returns every operation has ended.
//
// Its error tells of a connection that was up and did not end in order, or of messages that the
// end has dropped. A second Close does nothing.
func (e *Endpoint) Close() error {
	if e == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), *e.cfg.Linger)
	defer cancel()
	e.conn.Lock()
	reports := e.phase == connected && !e.ending.closed && *e.cfg.Linger > 0
	e.ending.closed = true
	cancels := func(t *task) bool {
		return t.state < taskFinished && (t.caller != callerPosted || t.kind.receives())
	}
	for _, t := range e.live.filter(cancels) {
		e.cancel(t, sideway.ErrClosed)
	}
	err := e.endAndWait(ctx)
	if !reports {
		err = nil
	}
	err = cmp.Or(err, e.takeLoss())
	e.dropBacklog()
	e.conn.Unlock()
	return cmp.Or(err, e.free(e.closeConn))
}

func (e *Endpoint) takeLoss() error {
	loss := e.ending.loss
	e.ending.loss = nil
	return loss
}

// endAndWait ends the connection, in order if the context allows, and waits until all tasks are reported.
func (e *Endpoint) endAndWait(ctx context.Context) error {
	x := &e.ending
	x.local = max(x.local, localFinishing)
	switch {
	case e.phase < connecting:
		e.end(ErrShutdown)
	case e.phase == connecting:
		e.stopConnect()
	}
	if ctx.Err() == nil {
		e.advance()
	}
	if ctx.Err() != nil || !e.wait(ctx, condition(func() bool { return e.phase == ended })) {
		e.conn.Fail(errCutShort)
	}
	e.wait(context.Background(), condition(func() bool { return e.phase == ended && e.live.head == nil }))
	if errors.Is(x.err, errCutShort) && ctx.Err() != nil {
		return fmt.Errorf("%w: %w", x.err, ctx.Err())
	}
	return x.err
}

// free frees the device's objects, once no task is left.
func (e *Endpoint) free(closeConn func() error) (err error) {
	e.closing.Do(func() {
		e.setup.Lock()
		defer e.setup.Unlock()
		e.bindings.Shared.remove(e)
		e.mem.registrar.Wait()
		err = cmp.Or(closeConn(), e.closeMemory())
	})
	return err
}

// closeConn tells the dialer why, if a request has had no answer because it could not be enabled.
func (e *Endpoint) closeConn() error {
	if e.refusal != nil {
		return e.conn.Refuse(e.refusal)
	}
	return e.conn.Close()
}

// hasWork reports whether putEnding may have something to send.
func (x *ending) hasWork() bool { return x.local != localOpen || x.sends == sendsClosing || x.mustCut }

// putEnding sends the records of the end whose turn has come.
func (e *Endpoint) putEnding() {
	x := &e.ending
	if x.closed && !x.closedSent && e.transmits > 0 {
		_, x.closedSent = e.putUrgent(recordClosed, 0)
	}
	if e.out.hasMessages() || !e.putAbandon() || !e.putEOF() || e.transmits > 0 {
		return
	}
	// The end's own acknowledgement may never come, so it cannot vouch for the last messages.
	// A last frame, empty if need be, brings a completion that does.
	if x.local == localFinishing && e.reserve(0) {
		x.local, e.tx.signal = localFlushing, true
	}
	if x.local == localFlushed && e.sq.retired >= x.awaited {
		_, ok := e.putUrgent(recordEnd, 0)
		if ok {
			x.local, e.tx.signal = localEndQueued, true
		}
	}
}

// putEOF sends the record that CloseSend has asked for, and reports whether none waits.
func (e *Endpoint) putEOF() bool {
	x := &e.ending
	if x.sends != sendsClosing || x.local >= localFlushing {
		return true
	}
	_, ok := e.putUrgent(recordEOF, 0)
	if ok {
		x.sends = sendsClosed
	}
	return ok
}

// putAbandon tells a peer that may never receive again to drop our offers, and reports whether
// that is done. Unlike a cancel this has no deadline: the peer may be fetching one of them.
func (e *Endpoint) putAbandon() bool {
	x, out := &e.ending, &e.out
	if x.mustCut && out.usedSlots != 0 {
		_, ok := e.putUrgent(recordAbandon, 0)
		if !ok {
			return false
		}
		for slot := range out.offers {
			o := &out.offers[slot]
			o.abandoned = o.abandoned || o.send != nil && o.send.canceled == nil
		}
	}
	x.mustCut = false
	return true
}

// takeEnding takes one of the peer's records of the end.
func (e *Endpoint) takeEnding(typ recordType) error {
	x, in := &e.ending, &e.in
	if typ != recordClosed && in.partial != nil {
		return protocolErrorf("the peer ended in the middle of a message")
	}
	switch typ {
	case recordEOF:
		x.peerSends = max(x.peerSends, sendsClosed)
	case recordAbandon:
		e.dropFromFirstOffer()
	case recordClosed:
		x.peer = peerClosed
		e.abandonSends()
	case recordEnd:
		for slot := range in.offers {
			if in.offers[slot].pending() {
				return protocolErrorf("the peer ended with an offer open")
			}
		}
		x.peer, x.local = peerEnded, max(x.local, localFinishing)
		e.abandonSends()
	}
	return nil
}

// abandonSends gives up what would need a receive, since the peer may never begin another.
func (e *Endpoint) abandonSends() {
	for e.out.sends.head != nil {
		e.finish(e.out.sends.head, ErrShutdown)
	}
	e.ending.mustCut = true
}

// end fails what is left, once the device has let go of it.
func (e *Endpoint) end(err error) {
	x := &e.ending
	if e.phase == ended {
		return
	}
	// With both ends sent, the peer's disconnect may overtake the acknowledgement of ours.
	bothEnded := x.peer == peerEnded && x.local == localEndSent && !e.rx.broken
	if !errors.Is(err, ErrShutdown) && !bothEnded {
		x.err = err
	}
	e.phase, x.local = ended, max(x.local, localFinishing)
	e.sq.requests, e.out.offers = fifo[request]{}, [maxOffers]outgoingOffer{}
	if e.growth.timer != nil {
		e.growth.timer.Stop()
	}
	if e.in.watch.timer != nil {
		e.in.watch.timer.Stop()
	}
	e.failMatched(x.cause())
	// The receives that wait are left to match, which gives them what has arrived, or the end.
	for _, t := range e.live.filter(func(t *task) bool { return t.state < taskFinished && (t.matched || !t.kind.receives()) }) {
		var cause error
		// A write that is still in flight has neither succeeded nor been canceled, whatever was decided.
		if t.state < taskReleasing || t.kind == KindWrite && t.requests > 0 {
			cause = x.cause()
		}
		t.requests = 0
		e.finish(t, cause)
	}
	close(e.done)
	e.advance()
}

// announceEOF tells the event queue of the peer's CloseSend, after the last message.
func (e *Endpoint) announceEOF() {
	x, in := &e.ending, &e.in
	if x.peerSends == sendsClosed && !x.closed && x.err == nil && in.backlog.Len() == 0 && in.matched.head == nil {
		x.peerSends = sendsAnnounced
		e.bindings.Events.put(Event{Type: EventEOF, Endpoint: e})
	}
}

// announceEnd tells the event queue of the end, after all that came before it.
func (e *Endpoint) announceEnd() {
	x := &e.ending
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
