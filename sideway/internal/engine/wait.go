package engine

// A caller that waits polls first, and then parks until a notification or another goroutine
// wakes it. It releases the lock between polls, and while it is parked.
//
// Polling must not keep a processor from the goroutine that is waited for. So a poller lets other
// goroutines run every yieldInterval, and after every poll while one that the engine has woken is
// yet to run, or pollers outnumber the processors. They then take turns in the scheduler's queue,
// which is what makes many connections fair.

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// pollTime is how long a waiter polls with no completion. It outlasts the wake-up of a peer that has parked.
	pollTime = 100 * time.Microsecond
	// maxPollTime is how long it polls while completions come, and so how late it may see its cancel.
	maxPollTime = 5 * time.Millisecond
	// maxPolls ends the polling where the clock stands still, as it does under testing/synctest.
	maxPolls = 4096
	// yieldInterval is above a round trip, because a yield may wake a thread.
	yieldInterval = 20 * time.Microsecond
	// maxSkips is how many waits at most park at once after polling was in vain.
	maxSkips = 127
)

var (
	// polling counts the process's callers that poll, and woken the goroutines that the engine has
	// woken and that are yet to run.
	polling, woken atomic.Int32
	// processors is GOMAXPROCS, which takes a lock to read.
	processors atomic.Int32

	epoch = time.Now()
)

func countProcessors() { processors.Store(int32(runtime.GOMAXPROCS(0))) }

// clock reads only the monotonic clock, where time.Now reads two.
func clock() time.Duration { return time.Since(epoch) }

// Condition is what a caller waits for. Ready is called with the lock held, on any goroutine.
// It must come true when the connection ends, if the wait is to end with it.
type Condition interface{ Ready() bool }

// Wait makes progress until cond is ready, and reports false if cancel, which may be nil, is
// closed first. It needs the lock, and releases it meanwhile. It allocates nothing if cond is a pointer.
func (c *Conn) Wait(cond Condition, cancel <-chan struct{}) bool {
	return cond.Ready() || c.Spin(cond) || c.Park(cond, cancel)
}

// Spin is the first half of Wait, for a cond that is not ready. It polls for a moment, and reports
// whether cond came true. If not, Park must follow.
func (c *Conn) Spin(cond Condition) bool {
	result := inVain
	switch {
	case c.drain() && cond.Ready():
		result = ready
	case c.pollers.Load() > 0 || c.state != running:
		// Another caller polls already, or there is nothing to poll for.
	case c.cfg.Polling == PollNever || c.backoff.skips():
		result = c.pollFor(0, cond)
	default:
		result = c.pollFor(pollTime, cond)
		c.backoff.record(result != inVain)
	}
	return result == ready && c.leaveIfReady(cond)
}

// leaveIfReady ends a wait, and reports whether cond is ready then. Leaving may poll once more,
// which can make cond true, or false again, so no earlier look at it counts.
func (c *Conn) leaveIfReady(cond Condition) bool {
	c.callerLeaves()
	return cond.Ready()
}

// pollResult says why polling has stopped.
type pollResult uint8

const (
	ready     pollResult = iota
	inVain               // no completion came in time
	stillBusy            // completions came for maxPollTime, but not the one that is waited for
)

// pollFor polls until cond is ready or nothing has come for so long, and at least once.
func (c *Conn) pollFor(patience time.Duration, cond Condition) pollResult {
	c.pollers.Add(1)
	polling.Add(1)
	defer c.pollers.Add(-1)
	defer polling.Add(-1)
	start := clock()
	yielded, heard := start, start
	for emptyPolls := 0; emptyPolls < maxPolls; emptyPolls++ {
		c.Unlock()
		now := clock()
		if now-yielded >= yieldInterval || woken.Load() > 0 || polling.Load() > processors.Load() {
			runtime.Gosched()
			yielded = now
		}
		c.Lock()
		if c.drain() {
			heard, emptyPolls = now, 0
		}
		switch {
		case cond.Ready():
			return ready
		case now-heard >= patience:
			return inVain
		case now-start >= maxPollTime:
			return stillBusy
		}
	}
	return inVain
}

// backoff makes polling rare on a connection where it is in vain: because its peer answers late,
// or because the peer's process needs the very processor that the poller holds. A failure costs
// far more than a success saves, so it takes many successes to make up for one.
type backoff struct {
	skip int // waits that are still to park at once
	next int // what skip becomes at the next failure
}

func (b *backoff) skips() bool {
	if b.skip == 0 {
		return false
	}
	b.skip--
	return true
}

func (b *backoff) record(succeeded bool) {
	if succeeded {
		b.next = max(b.next-1, 0)
		return
	}
	b.skip = b.next
	b.next = min(2*b.next+1, maxSkips)
}

// Park is the second half of Wait.
func (c *Conn) Park(cond Condition, cancel <-chan struct{}) bool {
	for !cond.Ready() || !c.leaveIfReady(cond) {
		select {
		case <-cancel:
			return c.leaveIfReady(cond)
		default:
		}
		if c.cfg.Polling == PollAlways && c.state == running {
			c.pollFor(pollTime, cond)
			c.keepAlive.noteTime()
		} else {
			c.sleep(cond, cancel)
			c.drain()
		}
	}
	return true
}

// waiter is a parked caller. Waiters are reused, so a wake-up may be meant for an earlier one.
type waiter struct {
	cond   Condition
	asleep atomic.Bool
	signal chan struct{} // gets one value for each sleep
}

// wake reports whether the waiter was asleep. It needs no lock.
func (w *waiter) wake() bool {
	if !w.asleep.CompareAndSwap(true, false) {
		return false
	}
	woken.Add(1)
	w.signal <- struct{}{}
	return true
}

func (c *Conn) sleep(cond Condition, cancel <-chan struct{}) {
	w := c.newWaiter()
	w.cond = cond
	w.asleep.Store(true)
	c.setParked(append(c.parked, w))
	c.armIfNeeded()
	c.Unlock()
	select {
	case <-w.signal:
	case <-cancel:
		w.wake()
		<-w.signal
	}
	woken.Add(-1)
	c.Lock()
	i := slices.Index(c.parked, w)
	c.setParked(slices.Delete(c.parked, i, i+1))
	w.cond = nil
	c.spare = append(c.spare, w)
}

func (c *Conn) newWaiter() *waiter {
	last := len(c.spare) - 1
	if last < 0 {
		return &waiter{signal: make(chan struct{}, 1)}
	}
	w := c.spare[last]
	c.spare = c.spare[:last]
	return w
}

func (c *Conn) setParked(parked []*waiter) {
	c.parked = parked
	var first *waiter
	if len(parked) > 0 {
		first = parked[0]
	}
	c.firstParked.Store(first)
}

// Wake wakes the parked callers whose conditions have come true. It needs the lock. The engine
// calls it after each call of the Handler, and after Fail.
func (c *Conn) Wake() {
	for _, w := range c.parked {
		if w.asleep.Load() && w.cond.Ready() {
			w.wake()
		}
	}
}
