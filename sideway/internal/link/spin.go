package link

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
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
	restAfter = 8 * time.Millisecond
	restPolls = 128
)

// spinner decides when a connection's caller spins. A spin that is in vain may have kept the
// peer's process from the processor, so each one makes more of the following waits park at once.
type spinner struct {
	active       bool
	skip, missed int
	rested       time.Time
}

// spin polls for a moment, and reports whether cond came true.
func (c *Conn) spin(cond Condition) bool {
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
	var offers offers
	polls := 0
	for yields, look := 0, processors.firstLook(); !ready && polls < spinPolls && yields <= maxYields; polls++ {
		changed := c.giveWay()
		if polls == look {
			if look = 2*polls + lookPolls; processors.contended() {
				c.yieldGoroutine()
				yields, changed = yields+1, true
			}
		}
		if polls%restPolls == restPolls-1 && c.rest() {
			changed = true
		}
		if offers.due(polls) {
			c.mu.Unlock()
			offers.yield()
			c.Lock()
			changed = true
		}
		ready = (c.poll() > 0 || changed) && cond.Ready()
	}
	offers.end()
	return ready, polls == spinPolls
}

// rest spares a caller that never parks the thread wake-ups that would interrupt it. It puts the
// nap's end off, and yields before the runtime preempts it: after doing that inside a call into C,
// the runtime's monitor wakes every 20 µs for a while. It reports whether it was time to.
func (c *Conn) rest() bool {
	if !c.napping || time.Since(c.spinner.rested) < restAfter {
		return false
	}
	if c.napTime == maxNap {
		c.nap.Reset(maxNap)
		c.watch.stamp()
	}
	c.spinner.rested = time.Now()
	c.yieldGoroutine()
	return true
}

func (c *Conn) yieldGoroutine() {
	c.mu.Unlock()
	runtime.Gosched()
	c.Lock()
}

// giveWay lets those who want the lock have it, and reports whether there were any.
func (c *Conn) giveWay() bool {
	if c.wanted.Load() == 0 {
		return false
	}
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
	return true
}

// scheduler is what spinners know of the process's other goroutines.
type scheduler struct {
	spinning atomic.Int32
	limit    atomic.Int32 // of spinning, as of the last look
	crowded  atomic.Bool

	mu      sync.Mutex
	samples [2]metrics.Sample
}

var processors = scheduler{samples: [...]metrics.Sample{
	{Name: "/sched/goroutines/runnable:goroutines"},
	{Name: "/sched/gomaxprocs:threads"},
}}

// take admits a spinner. One processor is left to Go's poller, if there are two.
func (s *scheduler) take() bool {
	if s.spinning.Add(1) > max(s.limit.Load(), 1) {
		s.spinning.Add(-1)
		return false
	}
	return true
}

// firstLook is after how many polls a spin asks contended. That takes as long as several, so
// a quick answer is spared it while the last look found processors to spare.
func (s *scheduler) firstLook() int {
	if s.crowded.Load() || s.limit.Load() == 0 {
		return 0
	}
	return lookPolls
}

// contended reports whether a goroutine is waiting for a processor. Yielding without asking
// would wake an idle thread each time, only to take a core from the peer.
func (s *scheduler) contended() bool {
	if s.mu.TryLock() {
		metrics.Read(s.samples[:])
		s.crowded.Store(s.samples[0].Value.Uint64() > 0)
		s.limit.Store(int32(s.samples[1].Value.Uint64()) - 1)
		s.mu.Unlock()
	}
	return s.crowded.Load()
}
