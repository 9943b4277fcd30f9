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

// offers are a connection's yields.
type offers struct {
	early   bool          // a spin begins with one, for the device's threads
	halfway time.Duration // the uptime at threadPolls/2
	spin    time.Duration // how long a whole spin takes; 0 until one has been timed

	yielded, slow bool // in the latest spin
}

// due reports whether to yield after so many polls.
func (o *offers) due(polls int) bool {
	return polls%threadPolls == 0 && (polls > 0 || o.early && o.spin > 0) && !o.slow && !threads.busy.Load()
}

func (o *offers) yield(polls int) {
	began := uptime()
	if polls == threadPolls {
		o.timed(began - o.halfway)
	}
	yieldThread()
	o.yielded, o.slow = true, uptime()-began >= max(o.spin, slowYield)
}

// timed takes how long threadPolls/2 polls took. The quickest were not interrupted.
func (o *offers) timed(took time.Duration) {
	if whole := took * (2 * spinPolls / threadPolls); o.spin == 0 || whole < o.spin {
		o.spin = whole
	}
}

// begin records the spin before, which at its own end would have delayed the caller's answer.
func (o *offers) begin() {
	if o.yielded {
		threads.record(o.slow)
		o.yielded, o.slow = false, false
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
