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
	spin    time.Duration // how long a whole spin takes
	// trusted says that spin was timed since the last long yield. An early yield may end each
	// spin before it is timed, so a wrong time would stay, and hide slow yields.
	trusted bool

	yielded, slow bool // in the latest spin
}

// begin records a spin before that had no slow yield. At its own end that would have delayed
// the caller's answer.
func (o *offers) begin() {
	if o.yielded && !o.slow {
		threads.record(false)
	}
	o.yielded, o.slow = false, false
}

// due reports whether to yield after so many polls.
func (o *offers) due(polls int) bool {
	return polls%threadPolls == 0 && (polls > 0 || o.early && o.trusted) && !o.slow && !threads.busy.Load()
}

func (o *offers) yield(polls int) {
	began := uptime()
	if polls == threadPolls {
		o.polled(began - o.halfway)
	}
	yieldThread()
	if o.took(uptime() - began); o.slow {
		threads.record(true)
	}
}

// polled takes how long threadPolls/2 polls took. The quickest were not interrupted.
func (o *offers) polled(took time.Duration) {
	if whole := took * (2 * spinPolls / threadPolls); o.spin == 0 || whole < o.spin {
		o.spin = whole
	}
	o.trusted = true
}

// took takes how long a yield took.
func (o *offers) took(d time.Duration) {
	o.yielded = true
	if d >= slowYield {
		o.slow, o.trusted = d >= o.spin, false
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
