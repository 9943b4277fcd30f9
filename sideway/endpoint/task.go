package endpoint

// This file is the life of an operation, which is a task from its start until it is reported:
//
//  1. begin puts it in the queue for its kind. send.go, receive.go or transfer.go takes it from there.
//  2. finish records its outcome, once that is known.
//  3. release waits until the device has let go of its memory, and revokes its key if it has one.
//  4. report tells the caller, exactly once, and the task is then reused.
//
// cancel hastens step 2. So any call of finish, release or cancel may be the last use of a task.

import (
	"fmt"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
)

// taskState says what a task waits for. A task passes through some of the states, in this order.
type taskState uint8

const (
	taskWaiting   taskState = iota // a send for its turn, or a receive for its message
	taskOffered                    // a large send, for the peer's answer
	taskArriving                   // a receive, for data records
	taskPosting                    // a read, write or receive, for room to post its work requests
	taskInFlight                   // for those to complete
	taskNotifying                  // for room to send its notice
	taskReleasing                  // it has its outcome, and waits for the device to let go
	taskFinished                   // a receive, for those before it
	taskReported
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
	callerWaits  caller = iota // in Do
	callerPosted               // and gets a Completion
	callerGone                 // its context has ended, and it has its memory back
)

// task is an operation in progress. Its endpoint's lock guards it.
type task struct {
	Op
	ownParts [][]byte // the parts of a vectored send
	size     int      // of the memory; of the part that is used, once a receive has its message
	id       uint64
	caller   caller
	state    taskState
	route    route
	err      error  // a *TruncatedError from the match on, and any other from finish on
	canceled error  // why the caller wants it back
	overdue  func() // stops the timer of a canceled task

	links       [linkSets]struct{ prev, next *task }
	queue       *taskList
	seenByIndex bool // cancelIndex has passed over it
	indexed     bool // it is in a cancelIndex
	matched     bool // it is in the list of receives that have their message

	// What release waits for, or gives back.
	requests      int         // work requests that have not completed
	withRegistrar bool        // its memory is being registered or deregistered
	temporary     *sideway.MR // the registration of a []byte
	window        *sideway.MW // bound to a large message

	// Its progress.
	left   int    // bytes that are yet to be posted, or put in data records
	slot   int    // of the offer that it makes or takes
	source source // a send's bytes that have not been copied yet
	block  int    // a transfer's next block
	offset int    // and the place in that
	// serial is the number of a transfer among all. For a send it is that of the last write before it.
	serial uint64

	// For a receive of a SharedReceiver.
	shared *SharedReceiver
	taker  *Endpoint // guarded by the SharedReceiver
	wake   chan struct{}
}

// Ready makes a task the condition of a wait.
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

func (e *Endpoint) begin(t *task) {
	e.adopt(t)
	switch t.kind {
	case KindSend:
		e.beginSend(t)
	case KindRecv:
		e.in.recvs.push(t)
	case KindNotice:
		e.in.noticeRecvs.push(t)
	default:
		e.beginTransfer(t)
	}
	// The usual receive has nothing to do but wait.
	if t.caller == callerPosted || !t.kind.receives() || e.mayMatch() {
		e.advance()
	}
}

func (e *Endpoint) adopt(t *task) {
	e.live.push(t)
	if t.caller != callerWaits {
		e.posts++
	}
	if !t.kind.receives() {
		e.transmits++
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
	case t.requests > 0 || t.withRegistrar || t.queue != nil:
	case t.window != nil && e.phase != ended:
		e.out.invalidations.push(t)
	case t.window != nil || t.temporary != nil:
		e.deregister(t)
	case t.matched:
		t.state = taskFinished
		for list := &e.in.matched; list.head != nil && list.head.state == taskFinished; {
			e.report(list.pop())
		}
	default:
		e.report(t)
	}
}

func (e *Endpoint) report(t *task) {
	t.state = taskReported
	t.stopOverdue()
	e.byID.remove(t)
	e.live.remove(t)
	if t.caller != callerWaits {
		e.posts--
	}
	if !t.kind.receives() {
		e.transmits--
	}
	if t.err == nil || t.moved() > 0 {
		e.count(t.kind, t.size)
	}
	counter, err := e.bindings.counter(t.kind), t.err
	switch {
	case t.shared != nil:
		t.shared.report(t)
	case t.caller == callerPosted:
		e.bindings.queue(t.kind).put(t.completion(e))
		e.pool.put(t)
	case t.caller == callerGone:
		e.pool.put(t)
		return // detach has counted it
	}
	counter.count(err)
}

// cancel ends a task as soon as that is safe, and loses nothing by it.
func (e *Endpoint) cancel(t *task, cause error) {
	if t.state == taskReported || t.canceled != nil {
		return
	}
	t.canceled = cause
	if t.state == taskOffered || t.matched || t.requests > 0 || t.window != nil {
		e.startOverdue(t)
	}
	switch {
	case t.matched: // its message would be lost
	case t.state == taskOffered:
		e.out.control.push(control{typ: recordWithdraw, slot: t.slot})
	case t.state == taskWaiting || t.state == taskPosting || t.state == taskNotifying:
		e.finish(t, cause)
	}
}

// maxDetached bounds what a detached send copies to the heap. It is at most copyLimit.
const maxDetached = 1 << 20

// canDetach reports whether the task can go on without the caller's memory, which the device
// never sees.
func (t *task) canDetach() bool {
	return !t.kind.receives() && t.blocks == nil && t.buffer.MR() == nil && t.size <= maxDetached
}

// detach gives a canceled task's memory back to its caller, and returns the caller's error. The
// task lives on until the peer has answered or the connection has ended.
func (e *Endpoint) detach(t *task) error {
	t.stopOverdue()
	t.caller = callerGone
	e.posts++
	t.bytes = nil
	err := t.canceled
	switch t.kind {
	case KindRead:
		e.transfers.lastAbandoned = e.sq.posted()
	case KindSend:
		// The peer may have begun to receive the message, and then needs the rest.
		t.source = t.source.clone()
		clear(t.ownParts)
		fallthrough
	default:
		err = fmt.Errorf("%w: the %v ended with %q before the peer had answered", ErrUnconfirmed, t.kind, t.canceled.Error())
	}
	e.bindings.counter(t.kind).count(err)
	return err
}

// startOverdue breaks the connection if a canceled task does not end within CancelTimeout.
func (e *Endpoint) startOverdue(t *task) {
	var timer *time.Timer
	fetched, stopped := e.in.fetched, false
	timer = time.AfterFunc(e.cfg.CancelTimeout, func() {
		e.conn.Lock()
		defer e.conn.Unlock()
		e.conn.Poll()
		switch {
		case stopped:
		case t.kind == KindRecv && (e.in.fetched != fetched || t.withRegistrar):
			// Breaking the connection would lose a message that is on its way in.
			fetched = e.in.fetched
			timer.Reset(e.cfg.CancelTimeout)
		default:
			e.conn.Fail(fmt.Errorf("%w: the connection was broken, for a canceled %v had not got its memory back after %v",
				syscall.ECONNABORTED, t.kind, e.cfg.CancelTimeout))
		}
	})
	t.overdue = func() {
		stopped = true
		timer.Stop()
	}
}

func (t *task) stopOverdue() {
	if t.overdue != nil {
		t.overdue()
		t.overdue = nil
	}
}
