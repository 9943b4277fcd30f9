package endpoint

import (
	"fmt"
	"syscall"
	"time"
)

// This file is a task's life: it begins, may be canceled, settles, and is reported once.

func (e *Endpoint) begin(t *task) {
	e.adopt(t)
	switch t.kind {
	case KindSend:
		t.afterWrite = e.rma.lastWrite
		e.out.sends.push(t)
	case KindRecv:
		e.in.recvs.push(t)
	case KindNotice:
		e.in.noticeRecvs.push(t)
	default:
		e.beginTransfer(t)
	}
	// The usual receive has nothing to do but wait.
	if t.posted || !t.kind.receives() || e.mayMatch() {
		e.advance()
	}
}

func (e *Endpoint) adopt(t *task) {
	if e.live.push(t); t.posted {
		e.posts++
	}
	if !t.kind.receives() {
		e.transmits++
	}
}

// fail ends a task that has not had its turn, or not all of it.
func (e *Endpoint) fail(t *task, err error) {
	if t.queue != nil {
		t.queue.remove(t)
	}
	t.decided, t.err = true, err
	e.settle(t)
}

// settle takes a task towards its end, as far as the device and the peer have let go of it.
// The task may have been reused when it returns.
func (e *Endpoint) settle(t *task) {
	if t.queue != nil || t.inflight > 0 || t.offered || t.busy {
		return
	}
	if !t.decided && !e.conclude(t) {
		return
	}
	if t.temp != nil || t.bound {
		e.askRegistrar(t)
		return
	}
	e.returnLoans(t)
	if t.released = true; !t.matched {
		e.report(t)
		return
	}
	for first := &e.in.matched; first.head != nil && first.head.released; {
		e.report(first.pop())
	}
}

// conclude tells the peer what it is to hear of a task's success, and reports whether that was all.
func (e *Endpoint) conclude(t *task) bool {
	switch {
	case t.notifies && t.canceled == nil:
		e.out.notices.push(t)
		return false
	case t.notifies:
		t.err = t.canceled
	case t.matched:
		e.offerTaken(t.slot)
	}
	t.decided = true
	return true
}

func (e *Endpoint) report(t *task) {
	e.byID.remove(t)
	if e.live.remove(t); t.posted {
		e.posts--
	}
	if !t.kind.receives() {
		e.transmits--
	}
	if t.done = true; t.overdue != nil {
		t.overdue.stop()
	}
	counter, err := e.bindings.counter(t.kind), t.err
	switch {
	case t.shared != nil:
		t.shared.report(t)
	case t.posted:
		e.bindings.queue(t.kind).put(t.completion(e))
		e.pool.put(t)
	}
	counter.count(err)
}

// cancel ends a task as soon as that is safe, and loses nothing by it.
func (e *Endpoint) cancel(t *task, cause error) {
	if t.done || t.canceled != nil {
		return
	}
	t.canceled = cause
	if t.inflight > 0 || t.offered || t.matched || t.bound {
		t.overdue = e.watch(t)
	}
	switch {
	case t.offered:
		e.out.withdraw.add(t.slot)
	case t.queue != nil && !t.matched && !t.decided:
		e.fail(t, cause)
	}
}

// overdue breaks the connection if a canceled task does not end in time.
type overdue struct {
	timer   *time.Timer
	stopped bool
}

func (o *overdue) stop() {
	o.stopped = true
	o.timer.Stop()
}

func (e *Endpoint) watch(t *task) *overdue {
	o, kind, moved := new(overdue), t.kind, e.rma.moved
	o.timer = time.AfterFunc(e.cfg.CancelTimeout, func() {
		e.link.Lock()
		defer e.link.Unlock()
		e.link.Poll()
		switch {
		case o.stopped:
		case kind == KindRecv && (e.rma.moved != moved || t.busy):
			// Breaking the connection would lose a message that is on its way in.
			moved = e.rma.moved
			o.timer.Reset(e.cfg.CancelTimeout)
		default:
			e.link.Fail(fmt.Errorf("%w: the connection was broken, for a canceled %v had not got its memory back after %v", syscall.ECONNABORTED, kind, e.cfg.CancelTimeout))
		}
	})
	return o
}
