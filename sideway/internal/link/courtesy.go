package link

import (
	"sync/atomic"
	"time"
)

const (
	// A yield that takes this long has handed a whole time slice to somebody else.
	slowYield = time.Millisecond
	// A spin with a slow yield adds slowCost to the score, and one without takes 1 off.
	slowCost, maxScore = 4, 16
	busyTime           = time.Second
)

// courtesy decides whether spins offer their processor to other threads. The peer's process or
// Soft-RoCE's workers may need it for the very message that is awaited, and soon give it back.
// A busy neighbour does not, and would turn microseconds into milliseconds.
type courtesy struct {
	score atomic.Int32
	busy  atomic.Bool // with neighbours, so there is no yielding for now
}

var threads courtesy

// yield reports whether it was slow.
func (c *courtesy) yield() bool {
	began := time.Now()
	yieldThread()
	return time.Since(began) >= slowYield
}

// record takes the outcome of a spin that has yielded.
func (c *courtesy) record(slow bool) {
	switch {
	case !slow && c.score.Load() > 0:
		c.score.Add(-1)
	case slow && c.score.Add(slowCost) >= maxScore && !c.busy.Swap(true):
		time.AfterFunc(busyTime, func() {
			c.score.Store(maxScore / 2)
			c.busy.Store(false)
		})
	}
}
