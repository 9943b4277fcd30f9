package endpoint

import (
	"github.com/rdma/rdma/sideway"
)

// task is an operation in progress. Its endpoint's lock guards it.
type task struct {
	Op
	id     uint64
	posted bool
	size   int // of the memory; of the part that is used, once a receive has its message

	links [threads]struct{ prev, next *task }
	queue *taskList // in which it waits for its turn

	// What the device and the peer hold of it.
	left          int // bytes not yet posted
	block, offset int // where those begin
	inflight      int // requests
	temp          *sideway.MR
	window        *sideway.MW
	bound         bool // the window may be
	bounce        sideway.Buffer
	offered       bool // the peer may read it
	slot          int  // of the offer that it makes or takes
	busy          bool // with the registrar

	matched  bool  // a receive that has its message, and so ends in its turn
	decided  bool  // err is final
	released bool  // it holds nothing
	done     bool  // it was reported
	err      error // a *TruncatedError from the start, any other at the end
	canceled error // why the caller wants it back
	overdue  *overdue

	seenByIndex, indexed bool // see cancelIndex

	// serial counts the endpoint's transfers up to this one.
	serial uint64
	// afterWrite is, for a send, the serial of the last write that was begun before it.
	afterWrite uint64
	// copiedBefore is, for a send that was offered, how many messages had been copied by then.
	copiedBefore uint64

	// For a receive of a SharedReceiver.
	shared *SharedReceiver
	taker  *Endpoint // guarded by the SharedReceiver
	wake   chan struct{}
}

// Ready makes a task the condition of a wait.
func (t *task) Ready() bool { return t.done }

// moved returns the number of bytes to report.
func (t *task) moved() int {
	if _, truncated := t.err.(*TruncatedError); t.err != nil && !truncated { //nolint:errorlint // it is never wrapped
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

// thread names one of the lists that a task can be in at once.
type thread uint8

const (
	waiting thread = iota
	matched
	live
	sameID
	threads
)

// taskList is a queue that needs no memory of its own, and from which any task can be removed.
type taskList struct {
	head, tail *task
	thread     thread
}

func (l *taskList) push(t *task) {
	t.links[l.thread].prev = l.tail
	if l.tail == nil {
		l.head = t
	} else {
		l.tail.links[l.thread].next = t
	}
	if l.tail = t; l.thread == waiting {
		t.queue = l
	}
}

func (l *taskList) remove(t *task) {
	link := &t.links[l.thread]
	if link.prev == nil {
		l.head = link.next
	} else {
		link.prev.links[l.thread].next = link.next
	}
	if link.next == nil {
		l.tail = link.prev
	} else {
		link.next.links[l.thread].prev = link.prev
	}
	if link.prev, link.next = nil, nil; l.thread == waiting {
		t.queue = nil
	}
}

// pop removes the oldest task, or returns nil.
func (l *taskList) pop() (t *task) {
	if t = l.head; t != nil {
		l.remove(t)
	}
	return t
}

// find returns the oldest task that suits, or nil.
func (l *taskList) find(suits func(*task) bool) *task {
	t := l.head
	for t != nil && !suits(t) {
		t = t.links[l.thread].next
	}
	return t
}

// all returns the tasks that suit, for a caller that changes the list as it goes.
func (l *taskList) all(suits func(*task) bool) (tasks []*task) {
	for t := l.head; t != nil; t = t.links[l.thread].next {
		if suits(t) {
			tasks = append(tasks, t)
		}
	}
	return tasks
}

// taskPool keeps tasks for reuse.
type taskPool struct{ free []*task }

func (p *taskPool) get(op *Op, size int) *task {
	var t *task
	if last := len(p.free) - 1; last >= 0 {
		t, p.free = p.free[last], p.free[:last]
	} else {
		t = new(task)
	}
	t.Op, t.size = *op, size
	return t
}

func (p *taskPool) put(t *task) {
	*t = task{wake: t.wake}
	p.free = append(p.free, t)
}
