package link

import (
	"runtime"
	"time"
)

const (
	// spinPolls bounds a spin, at some 200 µs, which outlasts the wake-up of a peer that has parked.
	// A count scales with the machine, as the cost of parking does.
	spinPolls = 4096
	// lookPolls is the least between two looks at the other goroutines.
	lookPolls = 32
	// maxYields is how often a spin lets other goroutines run before it leaves the processor to them.
	maxYields = 3
	// maxSkips is how many waits at most go without a spin, after spins in vain.
	maxSkips = 127
	// restAfter is just within the 10 ms for which the runtime lets a goroutine run: each rest wakes a thread.
	restAfter = 9 * time.Millisecond
	restPolls = 128
)

var started = time.Now()

// uptime reads one clock, where time.Now reads two.
func uptime() time.Duration { return time.Since(started) }

// spinner decides when a connection's caller spins. A spin that is in vain may have kept the
// peer's process from the processor, so each one makes more of the following waits park at once.
type spinner struct {
	active       bool
	skip, missed int
	sinceLook    int // polls
	rested       time.Duration
	offers       offers
}

// Spin is the first half of Wait, for a cond that is not ready. It polls for a moment, and reports
// whether cond came true.
func (c *Conn) Spin(cond Condition) bool {
	if rested := c.rest(); (c.Poll() || rested) && cond.Ready() {
		return true
	}
	s := &c.spinner
	if s.active || !c.live {
		return false
	}
	if s.skip > 0 {
		s.skip--
		return false
	}
	if !processors.take() {
		return false
	}
	s.active = true
	c.wakeReady()
	ready, inVain := c.pollUntil(cond)
	s.active = false
	processors.spinning.Add(-1)
	switch {
	case ready:
		s.missed /= 2
	case inVain:
		s.skip, s.missed = s.missed, min(2*s.missed+1, maxSkips)
	}
	return ready
}

// pollUntil is the spin itself. One that others have cut short was not in vain.
func (c *Conn) pollUntil(cond Condition) (ready, inVain bool) {
	s, offers, polls := &c.spinner, &c.spinner.offers, 0
	offers.begin()
	for yields, look := 0, max(int(processors.gap.Load())-s.sinceLook, 0); !ready && polls < spinPolls && yields <= maxYields; polls++ {
		changed := c.giveWay()
		if s.sinceLook++; polls == look {
			if processors.contended() {
				c.yieldGoroutine()
				yields, changed = yields+1, true
			}
			look, s.sinceLook = polls+max(polls+lookPolls, int(processors.gap.Load())), 0
		}
		if polls%restPolls == restPolls-1 && c.rest() {
			changed = true
		}
		if polls == threadPolls/2 {
			offers.halfway = uptime()
		}
		if offers.due(polls) {
			c.mu.Unlock()
			offers.yield(polls)
			c.Lock()
			changed = true
		}
		ready = (c.poll() > 0 || changed) && cond.Ready()
	}
	return ready, polls == spinPolls
}

// rest spares a caller that never parks the thread wake-ups that would interrupt it. It puts the
// nap's end off, and yields before the runtime preempts it: after doing that inside a call into C,
// the runtime's monitor wakes every 20 µs for a while. It reports whether it was time to.
func (c *Conn) rest() bool {
	if !c.napping || uptime()-c.spinner.rested < restAfter {
		return false
	}
	if c.napTime == maxNap {
		c.nap.Reset(maxNap)
		c.watch.stamp()
	}
	c.spinner.rested = uptime()
	c.yieldGoroutine()
	return true
}

func (c *Conn) yieldGoroutine() {
	c.mu.Unlock()
	runtime.Gosched()
	c.Lock()
}

// giveWay lets those who want the lock have it, and reports whether there were any.
func (c *Conn) giveWay() (wanted bool) {
	if wanted = c.wanted.Load() > 0; wanted {
		c.handOver()
	}
	return wanted
}

func (c *Conn) handOver() {
	c.mu.Unlock()
	// One that is running takes it at once. One that fell asleep needs a processor first.
	const patience = 200
	for tries := 0; c.wanted.Load() > 0; tries++ {
		if tries == patience {
			runtime.Gosched()
			break
		}
	}
	c.Lock()
}
