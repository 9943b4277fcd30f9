package link

import (
	"sync/atomic"
	"time"
)

const (
	// threadPolls go by between two offers of the processor to other threads.
	threadPolls = 64
	// A yield is slow if it takes this long, which is a time slice, and longer than a whole spin.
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

// offers are the yields of one spin.
type offers struct {
	halfway  time.Time // to the first
	patience time.Duration
	slow     bool
}

// due reports whether to yield after so many polls. The first ones read no clock.
func (o *offers) due(polls int) bool {
	if polls == threadPolls/2 {
		o.halfway = time.Now()
	}
	return polls%threadPolls == threadPolls-1 && !o.slow && !threads.busy.Load()
}

func (o *offers) yield() {
	began := time.Now()
	if o.patience == 0 {
		o.patience = max(slowYield, began.Sub(o.halfway)*(2*spinPolls/threadPolls))
	}
	yieldThread()
	o.slow = time.Since(began) >= o.patience
}

func (o *offers) end() {
	if o.patience != 0 {
		threads.record(o.slow)
	}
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
