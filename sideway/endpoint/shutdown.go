package endpoint

// This file ends a connection. In an orderly end each side takes these steps, which localState names:
//
//  1. It refuses new operations, and finishes those that it has begun.
//  2. It sends one more frame, and waits until the peer's device has acknowledged that, and so all before it.
//  3. It sends an end record.
//  4. It disconnects when it has both the peer's end record and the acknowledgement of its own.
//
// A side that gets an end record takes the same steps, but first abandons the sends that would need a
// receive, since the peer may never begin another. Any other end of the connection is an error.
//
// Three other records belong here:
//
//   - EOF: CloseSend ends only the messages of one direction, with this record behind the last of them.
//   - Closed: Close has been called while sends, reads or writes are unfinished, so the end record must
//     wait. This tells the peer meanwhile that no more receives will be begun.
//   - Abandon: this follows the peer's closed or end record, and tells it to drop those of our rendezvous
//     requests that no receive has taken.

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
	localOpen          localState = iota
	localFinishing                // either side wants the end, so nothing new is begun
	localLastFrameDue             // all is finished, and the frame of step 2 is being sent
	localLastFrameSent            // that frame waits for its acknowledgement
	localEndQueued                // the end record is in the open frame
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

// closeState says how far Close has come.
type closeState uint8

const (
	closeNotCalled closeState = iota
	closeCalled
	closeSent // the peer has been told, by a closed record, that no more receives will be begun
)

// shutdownState is how far a connection has come towards its end.
type shutdownState struct {
	local     localState
	peer      peerState
	close     closeState
	sends     sendsState // of this side
	peerSends sendsState
	awaited   uint64 // the id of the frame of step 2, and later of the one with the end record

	abandonDue bool // the peer has yet to be told to drop our open rendezvous requests
	eventDue   bool // the event queue has yet to be told of the end

	err  error // why the connection has ended; nil before that, and after an orderly end
	loss error // tells of dropped messages whose sends had succeeded, until Shutdown or Close reports it
}

func (x *shutdownState) isClosed() bool { return x.close != closeNotCalled }

var (
	errAborted = fmt.Errorf("%w: the connection was broken before the peer had taken all that was sent", syscall.ECONNABORTED)
	errDropped = fmt.Errorf("%w: messages were dropped, for the peer did not receive a large one before them", ErrShutdown)
	errNoSends = fmt.Errorf("%w for sending, by CloseSend", ErrShutdown)
)

// isComplete reports whether both sides have ended in order, given the id of the latest completed work
// request.
func (x *shutdownState) isComplete(completed uint64) bool {
	return x.peer == peerEnded && x.local == localEndSent && completed >= x.awaited
}

// frameSent notes the id of a frame whose completion the shutdown must wait for.
func (x *shutdownState) frameSent(id uint64) {
	switch x.local {
	case localLastFrameDue:
		x.local = localLastFrameSent
		x.awaited = id
	case localEndQueued:
		x.local = localEndSent
		x.awaited = id
	}
}

// cause returns the error for an operation that can no longer be sent.
func (x *shutdownState) cause() error { return cmp.Or(x.err, ErrShutdown) }

// recvCause returns the error for a receive that finds nothing waiting, or nil if more may still arrive.
func (e *Endpoint) recvCause(kind Kind) error {
	x := &e.shutdown
	sawLast := x.peer == peerEnded || kind == KindRecv && x.peerSends != sendsOpen
	switch {
	case x.isClosed():
		return sideway.ErrClosed
	case e.phase == ended && x.err != nil && (!sawLast || e.rx.violated || e.in.lost):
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
	return e.shutdown.cause()
}

// CloseSend ends this side's messages, and never waits. The sends that have begun are finished,
// and later ones fail with ErrShutdown. The peer's receives get io.EOF after the last message.
// All else goes on in both directions until Shutdown or Close. A second call does nothing.
func (e *Endpoint) CloseSend() error {
	e.conn.Lock()
	defer e.conn.Unlock()
	if err := e.checkPhase("close for sending", connected, ended); err != nil {
		return err
	}
	if e.shutdown.sends == sendsOpen {
		e.shutdown.sends = sendsClosing
		e.progress()
	}
	return e.shutdown.err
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
	if e.shutdown.isClosed() {
		e.conn.Unlock()
		return sideway.ErrClosed
	}
	err := e.endAndWait(ctx)
	err = cmp.Or(err, e.takeLoss())
	neverConnected := e.maxMessage == 0 // it is set when the two sides have exchanged their limits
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
	reportsError := e.phase == connected && !e.shutdown.isClosed() && *e.cfg.Linger > 0
	e.shutdown.close = max(e.shutdown.close, closeCalled)
	isCanceledByClose := func(t *task) bool {
		return t.state < taskFinished && (t.caller != callerPosted || t.kind.receives())
	}
	for _, t := range e.live.filter(isCanceledByClose) {
		e.cancel(t, sideway.ErrClosed)
	}
	err := e.endAndWait(ctx)
	if !reportsError {
		err = nil
	}
	err = cmp.Or(err, e.takeLoss())
	e.dropUnexpected()
	e.conn.Unlock()
	return cmp.Or(err, e.free(e.closeConn))
}

// takeLoss returns the error about dropped messages, once.
func (e *Endpoint) takeLoss() error {
	loss := e.shutdown.loss
	e.shutdown.loss = nil
	return loss
}

// endAndWait ends the connection, in order if the context allows, and waits until all tasks are reported.
func (e *Endpoint) endAndWait(ctx context.Context) error {
	x := &e.shutdown
	x.local = max(x.local, localFinishing)
	switch {
	case e.phase < connecting:
		e.end(ErrShutdown)
	case e.phase == connecting:
		e.stopConnect()
	}
	if ctx.Err() == nil {
		e.progress()
	}
	if ctx.Err() != nil || !e.wait(ctx, condition(func() bool { return e.phase == ended })) {
		e.conn.Fail(errAborted)
	}
	e.wait(context.Background(), condition(func() bool { return e.phase == ended && e.live.head == nil }))
	if errors.Is(x.err, errAborted) && ctx.Err() != nil {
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
		e.mem.worker.Wait()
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

// hasWork reports whether putShutdownRecords may have something to send.
func (x *shutdownState) hasWork() bool {
	return x.local != localOpen || x.sends == sendsClosing || x.abandonDue
}

// putShutdownRecords puts those records of the shutdown into frames whose turn has come.
func (e *Endpoint) putShutdownRecords() {
	x := &e.shutdown
	// The end record must wait for our sends. The peer is told now, or its sends might wait for ever for our receives.
	if x.close == closeCalled && e.liveTransmits > 0 {
		_, ok := e.putUrgent(recordClosed, 0)
		if ok {
			x.close = closeSent
		}
	}
	if e.out.hasMessages() || !e.putAbandon() || !e.putEOF() || e.liveTransmits > 0 {
		return
	}
	// The peer may disconnect before the end record is acknowledged, so that record cannot show that
	// the last messages have arrived. The completion of one more frame, empty if need be, does.
	if x.local == localFinishing && e.reserve(0) {
		x.local = localLastFrameDue
		e.tx.signalNext = true
	}
	if x.local == localLastFrameSent && e.sq.completed >= x.awaited {
		_, ok := e.putUrgent(recordEnd, 0)
		if ok {
			x.local = localEndQueued
			e.tx.signalNext = true
		}
	}
}

// putEOF puts the record that CloseSend has asked for into a frame, and reports false if that must wait.
func (e *Endpoint) putEOF() bool {
	x := &e.shutdown
	if x.sends != sendsClosing || x.local >= localLastFrameDue {
		return true
	}
	_, ok := e.putUrgent(recordEOF, 0)
	if ok {
		x.sends = sendsClosed
	}
	return ok
}

// putAbandon tells a peer that may never receive again to drop our open rendezvous requests, and reports
// false if that must wait. Unlike a cancel this has no deadline, since the peer may be fetching one of the
// messages.
func (e *Endpoint) putAbandon() bool {
	x, out := &e.shutdown, &e.out
	if x.abandonDue && out.usedSlots != 0 {
		_, ok := e.putUrgent(recordAbandon, 0)
		if !ok {
			return false
		}
		for slot := range out.slots {
			o := &out.slots[slot]
			o.abandoned = o.abandoned || o.send != nil && o.send.canceled == nil
		}
	}
	x.abandonDue = false
	return true
}

// handleShutdownRecord handles an EOF, abandon, closed or end record.
func (e *Endpoint) handleShutdownRecord(typ recordType) error {
	x, in := &e.shutdown, &e.in
	if typ != recordClosed && in.partial != nil {
		return protocolErrorf("the peer ended in the middle of a message")
	}
	switch typ {
	case recordEOF:
		x.peerSends = max(x.peerSends, sendsClosed)
	case recordAbandon:
		e.dropFromFirstRendezvous()
	case recordClosed:
		x.peer = peerClosed
		e.abandonSends()
	case recordEnd:
		for slot := range in.slots {
			if in.slots[slot].pending() {
				return protocolErrorf("the peer ended with a rendezvous open")
			}
		}
		x.peer = peerEnded
		x.local = max(x.local, localFinishing)
		e.abandonSends()
	}
	return nil
}

// abandonSends gives up the sends that would need a receive, since the peer may never begin another.
func (e *Endpoint) abandonSends() {
	for e.out.sends.head != nil {
		e.finish(e.out.sends.head, ErrShutdown)
	}
	e.shutdown.abandonDue = true
}

// end enters the last phase and fails the tasks that are left. The device must have stopped using their
// memory.
func (e *Endpoint) end(err error) {
	x := &e.shutdown
	if e.phase == ended {
		return
	}
	// With both ends sent, the peer's disconnect may overtake the acknowledgement of ours.
	bothEnded := x.peer == peerEnded && x.local == localEndSent && !e.rx.violated
	if !errors.Is(err, ErrShutdown) && !bothEnded {
		x.err = err
	}
	e.phase = ended
	x.local = max(x.local, localFinishing)
	e.sq.requests = fifo[request]{}
	clear(e.out.slots[:])
	if e.resize.timer != nil {
		e.resize.timer.Stop()
	}
	if e.in.watch.timer != nil {
		e.in.watch.timer.Stop()
	}
	e.failMatched(x.cause())
	// The receives that wait are left to match, which gives them what has arrived, or the end.
	isUnderWay := func(t *task) bool { return t.state < taskFinished && (t.matched || !t.kind.receives()) }
	for _, t := range e.live.filter(isUnderWay) {
		var cause error
		// A write that is still in flight has neither succeeded nor been canceled, whatever was decided.
		if t.state < taskReleasing || t.kind == KindWrite && t.requests > 0 {
			cause = x.cause()
		}
		t.requests = 0
		e.finish(t, cause)
	}
	close(e.done)
	e.progress()
}

// announceEOF tells the event queue of the peer's CloseSend, after the last message.
func (e *Endpoint) announceEOF() {
	x, in := &e.shutdown, &e.in
	if x.peerSends == sendsClosed && !x.isClosed() && x.err == nil && in.unexpected.Len() == 0 && in.matched.head == nil {
		x.peerSends = sendsAnnounced
		e.bindings.Events.put(Event{Type: EventEOF, Endpoint: e})
	}
}

// announceEnd tells the event queue of the end, after all that came before it.
func (e *Endpoint) announceEnd() {
	x := &e.shutdown
	hasMessages := x.err == nil && e.in.unexpected.Len() > 0
	if !x.eventDue || x.isClosed() || e.live.head != nil || hasMessages {
		return
	}
	x.eventDue = false
	if x.err == nil {
		e.bindings.Events.put(Event{Type: EventShutdown, Endpoint: e})
	} else {
		e.bindings.Events.put(Event{Type: EventError, Endpoint: e, Err: x.err})
	}
}
