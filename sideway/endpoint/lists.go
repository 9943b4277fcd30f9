package endpoint

// linkSet names one of the pairs of pointers by which a task can be in several lists at once.
type linkSet uint8

const (
	queueLinks   linkSet = iota // the queue in which the task waits for its next step
	matchedLinks                // the receives that have their message
	liveLinks                   // all the tasks of an endpoint
	indexLinks                  // the posted tasks that have the same id
	linkSets
)

// taskList is a doubly linked list of tasks, which needs no memory of its own.
type taskList struct {
	head, tail *task
	links      linkSet
}

func (l *taskList) next(t *task) *task { return t.links[l.links].next }
func (l *taskList) prev(t *task) *task { return t.links[l.links].prev }

func (l *taskList) push(t *task) {
	t.links[l.links].prev = l.tail
	if l.tail == nil {
		l.head = t
	} else {
		l.tail.links[l.links].next = t
	}
	l.tail = t
	if l.links == queueLinks {
		t.queue = l
	}
}

func (l *taskList) remove(t *task) {
	link := &t.links[l.links]
	if link.prev == nil {
		l.head = link.next
	} else {
		link.prev.links[l.links].next = link.next
	}
	if link.next == nil {
		l.tail = link.prev
	} else {
		link.next.links[l.links].prev = link.prev
	}
	link.prev, link.next = nil, nil
	if l.links == queueLinks {
		t.queue = nil
	}
}

// pop removes the oldest task, or returns nil.
func (l *taskList) pop() *task {
	t := l.head
	if t != nil {
		l.remove(t)
	}
	return t
}

// filter returns the tasks that match, for a caller that changes the list as it goes.
func (l *taskList) filter(matches func(*task) bool) (tasks []*task) {
	for t := l.head; t != nil; t = l.next(t) {
		if matches(t) {
			tasks = append(tasks, t)
		}
	}
	return tasks
}

// dequeue takes the task out of the queue in which it waits, if there is one.
func (t *task) dequeue() {
	if t.queue != nil {
		t.queue.remove(t)
	}
}

// taskPool keeps tasks for reuse.
type taskPool struct{ free []*task }

// get returns a task for an operation of size bytes. The parts of a vectored send are passed
// apart from op, and copied, so that the caller's slice of them can stay on its stack.
func (p *taskPool) get(op *Op, parts [][]byte, size int) *task {
	var t *task
	last := len(p.free) - 1
	if last >= 0 {
		t = p.free[last]
		p.free = p.free[:last]
	} else {
		t = new(task)
	}
	t.Op = *op
	t.size = size
	if len(parts) > 0 {
		t.ownParts = append(t.ownParts, parts...)
	}
	return t
}

func (p *taskPool) put(t *task) {
	clear(t.ownParts)
	ownParts, wake := t.ownParts[:0], t.wake
	*t = task{}
	t.ownParts, t.wake = ownParts, wake
	p.free = append(p.free, t)
}

// fifo is a queue that reuses its memory.
type fifo[T any] struct {
	ring        []T // its length is a power of two
	head, count int
}

func (q *fifo[T]) at(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

func (q *fifo[T]) push(v T) {
	if q.count == len(q.ring) {
		grown := make([]T, max(2*q.count, 8))
		n := copy(grown, q.ring[q.head:])
		copy(grown[n:], q.ring[:q.head])
		q.ring = grown
		q.head = 0
	}
	*q.at(q.count) = v
	q.count++
}

func (q *fifo[T]) pop() T {
	var zero T
	oldest := q.at(0)
	v := *oldest
	*oldest = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.count--
	return v
}

// drop removes the elements that match, and reports whether there were any.
func (q *fifo[T]) drop(matches func(T) bool) bool {
	before := q.count
	for range before {
		v := q.pop()
		if !matches(v) {
			q.push(v)
		}
	}
	return q.count < before
}
