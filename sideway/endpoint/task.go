package endpoint

// This file is the life of an operation. From its start until it is reported, an operation is a task:
//
//  1. begin puts the task in the queue for its kind, from which send.go, receive.go or rma.go takes it.
//  2. finish records its outcome, once that is known.
//  3. release waits until the device no longer uses its memory, and revokes its remote key if it has one.
//  4. report tells the caller, exactly once. The task then goes back to the pool.
//
// cancel (cancel.go) brings step 2 forward. Each step runs on into the next if it can, so a task must not be
// used after a call of finish, release or cancel.

import (
	"github.com/rdma/rdma/sideway"
)

// taskState says what a task waits for. A task passes through some of the states, in this order.
type taskState uint8

const (
	taskWaiting        taskState = iota // A send waits for its turn, or a receive for its message.
	taskAwaitingAnswer                  // A send waits for the answer to its rendezvous request.
	taskArriving                        // A receive waits for data records.
	taskPosting                         // A read, a write, or a receive that reads its message waits for room in the send queue.
	taskInFlight                        // All its work requests are posted, and it waits for them to complete.
	taskNotifying                       // A read or write waits for room to send its notice.
	taskReleasing                       // It has its outcome, and waits until the device no longer uses its memory.
	taskFinished                        // A receive waits for the receives before it to be reported.
	taskReported                        // The caller has been told.
)

// route says how the bytes of a large operation get to or from the device.
type route uint8

const (
	routeUndecided route = iota
	routeCopied          // through the endpoint's own buffers
	routeInPlace         // the memory is registered
)

// caller says who learns that a task has ended.
type caller uint8

const (
	callerWaits    caller = iota // The caller is blocked in Do.
	callerPosted                 // The caller has used Post, and gets a Completion.
	callerDetached               // The caller's context has ended, and Do has returned; see detach.
)

// task is an operation in progress. Its endpoint's lock guards it.
type task struct {
	Op
	ownParts  [][]byte // a copy of the list of parts, for SendParts
	size      int      // the length of the memory or, once a receive has its message, of the part that is used
	id        uint64   // the caller's, from Post
	caller    caller
	state     taskState
	route     route
	err       error  // the outcome; a receive gets its *TruncatedError as soon as it is matched
	canceled  error  // why it was canceled, or nil
	stopTimer func() // stops the timer that a cancel has started

	// The lists that it is in.
	links   [linkSets]struct{ prev, next *task }
	queue   *taskList // the queue in which it waits for its next step, or nil
	index   indexState
	matched bool // it is a receive in inbox.matched

	// What release waits for, or gives back.
	requests   int         // how many of its work requests have not completed
	withWorker bool        // the memory worker has a job for it
	temporary  *sideway.MR // the registration of a []byte
	window     *sideway.MW // the memory window that is bound to a large message

	// How far it has come.
	left   int    // bytes that are yet to be posted, or put in data records
	slot   int    // the slot of its rendezvous
	source source // the bytes of a send that have not been copied yet
	block  int    // the next block of a read or write
	offset int    // the next byte in that block
	// In a read or write, serial is its number in the order in which those were begun. In a send, it is
	// the number of the last write before it, which the send must not overtake.
	serial uint64

	// These are for a receive of a SharedReceiver.
	shared *SharedReceiver
	taker  *Endpoint // the endpoint whose message it has got; guarded by the SharedReceiver
	wake   chan struct{}
}

// Ready implements engine.Condition, so that a caller can wait for the task.
func (t *task) Ready() bool { return t.state == taskReported }

// moved returns the number of bytes to report.
func (t *task) moved() int {
	_, truncated := t.err.(*TruncatedError) //nolint:errorlint // it is never wrapped
	if t.err != nil && !truncated {
		return 0
	}
	return t.size
}

func (t *task) completion(e *Endpoint) Completion {
	c := Completion{ID: t.id, Kind: t.kind, Endpoint: e, Len: t.moved(), Err: t.err}
	if t.kind == KindNotice {
		c.Notice = t.notice
	}
	return c
}

// begin starts a task that checkOp has passed.
func (e *Endpoint) begin(t *task) {
	e.addLive(t)
	switch t.kind {
	case KindSend:
		e.beginSend(t)
	case KindRecv:
		e.in.recvs.push(t)
	case KindNotice:
		e.in.noticeRecvs.push(t)
	default:
		e.beginRMA(t)
	}
	// A blocking receive for which nothing has arrived can only wait, so it skips this.
	if t.caller == callerPosted || !t.kind.receives() || e.mayMatch() {
		e.progress()
	}
}

// addLive counts a task among the endpoint's own, until report.
func (e *Endpoint) addLive(t *task) {
	e.live.push(t)
	if t.caller != callerWaits {
		e.liveUnawaited++
	}
	if !t.kind.receives() {
		e.liveTransmits++
	}
}

// finish gives a task its outcome. With a nil error, a receive keeps its *TruncatedError.
func (e *Endpoint) finish(t *task, err error) {
	t.dequeue()
	t.state = taskReleasing
	if err != nil {
		t.err = err
	}
	e.release(t)
}

// release takes a finished task as far towards its report as it can go. It is called again
// whenever something that the task has waited for is done.
func (e *Endpoint) release(t *task) {
	switch {
	case t.requests > 0 || t.withWorker || t.queue != nil:
		// Whoever still has the task calls release again.
	case t.window != nil && e.phase != ended:
		e.out.invalidations.push(t)
	case t.window != nil || t.temporary != nil:
		e.deregister(t)
	case t.matched:
		t.state = taskFinished
		matched := &e.in.matched
		for matched.head != nil && matched.head.state == taskFinished {
			e.report(matched.pop())
		}
	default:
		e.report(t)
	}
}

// report tells the caller that a task has ended. A caller that waits returns the task to the pool itself.
func (e *Endpoint) report(t *task) {
	t.state = taskReported
	t.stopCancelTimer()
	e.byID.remove(t)
	e.live.remove(t)
	if t.caller != callerWaits {
		e.liveUnawaited--
	}
	if !t.kind.receives() {
		e.liveTransmits--
	}
	if t.err == nil || t.moved() > 0 {
		e.count(t.kind, t.size)
	}
	// These are read now, since the task may go back to the pool below.
	counter := e.bindings.counter(t.kind)
	err := t.err
	switch {
	case t.shared != nil:
		t.shared.report(t)
	case t.caller == callerPosted:
		e.bindings.queue(t.kind).put(t.completion(e))
		e.pool.put(t)
	case t.caller == callerDetached:
		e.pool.put(t)
		return // detach has counted it
	}
	counter.count(err)
}
