package endpoint

// fifo is a queue that reuses its memory.
type fifo[T any] struct {
	ring        []T
	head, count int
}

func (q *fifo[T]) at(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

func (q *fifo[T]) push(v T) {
	if q.count == len(q.ring) {
		grown := make([]T, max(2*q.count, 8))
		n := copy(grown, q.ring[q.head:])
		copy(grown[n:], q.ring[:q.head])
		q.ring, q.head = grown, 0
	}
	*q.at(q.count) = v
	q.count++
}

func (q *fifo[T]) pop() (v T) {
	v, *q.at(0) = *q.at(0), v
	q.head, q.count = (q.head+1)&(len(q.ring)-1), q.count-1
	return v
}

// drop removes the elements that suit, and reports whether there were any.
func (q *fifo[T]) drop(suits func(T) bool) bool {
	before := q.count
	for range before {
		v := q.pop()
		if !suits(v) {
			q.push(v)
		}
	}
	return q.count < before
}
