package soft

// fifo is a queue that grows on demand, so a deep queue costs only what it has held.
// Its slots are reused with their old contents, which lets them keep their buffers.
type fifo[T any] struct {
	slots []T // its length is a power of two
	head  int
	len   int
}

// at returns the i-th oldest element. A push may move it.
func (f *fifo[T]) at(i int) *T { return &f.slots[(f.head+i)&(len(f.slots)-1)] }

// push adds a slot at the back and returns it.
func (f *fifo[T]) push() *T {
	if f.len == len(f.slots) {
		f.grow()
	}
	f.len++
	return f.at(f.len - 1)
}

func (f *fifo[T]) grow() {
	grown := make([]T, max(4, 2*len(f.slots)))
	n := copy(grown, f.slots[f.head:])
	copy(grown[n:], f.slots[:f.head])
	f.slots = grown
	f.head = 0
}

// pop removes the oldest element.
func (f *fifo[T]) pop() {
	f.head++
	f.len--
	if f.len == 0 || f.head == len(f.slots) {
		f.head = 0
	}
}
