package endpoint

import (
	"context"
	"fmt"
	"syscall"
	"time"
)

// This file ends an operation early, for Cancel or for a context that has ended.
//
// A task that has not reached the device or the peer ends at once. Any other must wait: a rendezvous for the
// answer to its withdrawal, a read or write for its posted work requests, and a matched receive for the rest
// of its message. If that takes longer than Config.CancelTimeout, the connection is broken, which frees the
// memory.
//
// A blocking call on a short []byte need not wait so long, since the device only ever sees copies of its
// memory. Its task is detached: the call returns, and the task goes on without it.

// answerGrace is how long a blocking send or write whose context has ended waits to learn whether
// the peer has got it, before it returns ErrUnconfirmed.
var answerGrace = 20 * time.Millisecond

// Cancel asks for the end of the oldest posted operation with this id, and reports whether there
// was one. It completes with context.Canceled, and then a send was not received, and a receive
// has taken no message. One that is too far along completes as it would have. What the device or
// the peer holds is waited for; after Config.CancelTimeout the connection is broken.
func (e *Endpoint) Cancel(id uint64) bool { return e.cancelPosted(nil, id) }

// cancelPosted cancels the oldest posted task with the id: a receive of the SharedReceiver or, if that is
// nil, one of the endpoint's own.
func (e *Endpoint) cancelPosted(shared *SharedReceiver, id uint64) bool {
	e.conn.Lock()
	defer e.conn.Unlock()
	t := e.byID.take(&e.live, cancelKey{id, shared != nil})
	if t != nil {
		e.cancel(t, context.Canceled)
		e.progress()
	}
	return t != nil
}

// awaitCancel cancels the task of a caller whose context has ended. It reports whether the task
// has ended too; if not, it can be detached.
func (e *Endpoint) awaitCancel(t *task, cause error) bool {
	e.cancel(t, cause)
	e.progress()
	switch {
	case !t.canDetach():
		return e.wait(context.Background(), t)
	case t.kind == KindRead:
		return t.Ready()
	}
	ctx, stop := context.WithTimeout(context.Background(), answerGrace)
	defer stop()
	return e.wait(ctx, t)
}

// cancel ends a task as soon as that is safe and loses no message.
func (e *Endpoint) cancel(t *task, cause error) {
	if t.state == taskReported || t.canceled != nil {
		return
	}
	t.canceled = cause
	if t.state == taskAwaitingAnswer || t.matched || t.requests > 0 || t.window != nil {
		e.startCancelTimer(t)
	}
	switch {
	case t.matched:
		// The receive goes on, since its message would be lost otherwise.
	case t.state == taskAwaitingAnswer:
		e.out.control.push(control{typ: recordWithdraw, slot: t.slot})
	case t.state == taskWaiting || t.state == taskPosting || t.state == taskNotifying:
		e.finish(t, cause)
	}
}

// maxDetached is the largest operation that can be detached, which bounds what a send copies to the heap. It
// must not exceed copyLimit.
const maxDetached = 1 << 20

// canDetach reports whether the task can go on without the caller's memory, which the device
// never sees.
func (t *task) canDetach() bool {
	return !t.kind.receives() && t.blocks == nil && t.buffer.MR() == nil && t.size <= maxDetached
}

// detach gives a canceled task's memory back to its caller, and returns the caller's error. The
// task lives on until the peer has answered or the connection has ended.
func (e *Endpoint) detach(t *task) error {
	t.stopCancelTimer()
	t.caller = callerDetached
	e.liveUnawaited++
	t.bytes = nil
	if t.kind == KindSend {
		// The peer may have begun to receive the message, and then needs the rest.
		t.source = t.source.clone()
		clear(t.ownParts)
	}
	err := t.canceled
	if t.kind == KindRead {
		e.rma.lastDetachedRead = e.sq.posted()
	} else {
		err = fmt.Errorf("%w: the %v ended with %q before the peer had answered", ErrUnconfirmed, t.kind, t.canceled.Error())
	}
	e.bindings.counter(t.kind).count(err)
	return err
}

// startCancelTimer breaks the connection if a canceled task does not end within Config.CancelTimeout.
func (e *Endpoint) startCancelTimer(t *task) {
	var timer *time.Timer
	fetched := e.in.fetched
	stopped := false
	timer = time.AfterFunc(e.cfg.CancelTimeout, func() {
		e.conn.Lock()
		defer e.conn.Unlock()
		e.conn.Poll()
		switch {
		case stopped:
		case t.kind == KindRecv && (e.in.fetched != fetched || t.withWorker):
			// Breaking the connection would lose a message that is on its way in.
			fetched = e.in.fetched
			timer.Reset(e.cfg.CancelTimeout)
		default:
			e.conn.Fail(fmt.Errorf("%w: the connection was broken, for a canceled %v had not got its memory back after %v",
				syscall.ECONNABORTED, t.kind, e.cfg.CancelTimeout))
		}
	})
	t.stopTimer = func() {
		stopped = true
		timer.Stop()
	}
}

func (t *task) stopCancelTimer() {
	if t.stopTimer != nil {
		t.stopTimer()
		t.stopTimer = nil
	}
}

// cancelIndex finds posted tasks by their ids. Tasks enter it only when Cancel is called, so a program that
// never cancels pays for no map. Each call of take first adds the tasks that were begun since the last.
type cancelIndex map[cancelKey]taskList

// indexState says what a cancelIndex knows of a task.
type indexState uint8

const (
	indexUnseen indexState = iota // The task was begun after the last look-up.
	indexListed                   // It is in the index.
	indexSeen                     // It is not to be in the index: it was not posted, or it was taken out.
)

// cancelKey keeps the ids of a SharedReceiver apart from those of an endpoint.
type cancelKey struct {
	id     uint64
	shared bool
}

func (t *task) cancelKey() cancelKey { return cancelKey{t.id, t.shared != nil} }

// take returns the oldest posted task of a list that has the key and was not canceled, or nil.
func (x *cancelIndex) take(tasks *taskList, key cancelKey) *task {
	if *x == nil {
		*x = cancelIndex{}
	}
	var firstNew *task
	for t := tasks.tail; t != nil && t.index == indexUnseen; t = tasks.prev(t) {
		firstNew = t
	}
	for t := firstNew; t != nil; t = tasks.next(t) {
		x.add(t)
	}
	for {
		t := (*x)[key].head
		if t == nil {
			return nil
		}
		x.remove(t)
		if t.canceled == nil {
			return t
		}
	}
}

func (x cancelIndex) add(t *task) {
	t.index = indexSeen
	if t.caller != callerPosted {
		return
	}
	same := x[t.cancelKey()]
	same.links = indexLinks
	same.push(t)
	x[t.cancelKey()] = same
	t.index = indexListed
}

// remove takes a task out of the index, if it is there.
func (x cancelIndex) remove(t *task) {
	if t.index != indexListed {
		return
	}
	t.index = indexSeen
	same := x[t.cancelKey()]
	same.remove(t)
	if same.head == nil {
		delete(x, t.cancelKey())
	} else {
		x[t.cancelKey()] = same
	}
}
