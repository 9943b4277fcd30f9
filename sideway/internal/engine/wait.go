package engine

// A caller that waits polls first, and then parks until a notification or another goroutine
// wakes it. It releases the lock between polls, and while it is parked.
//
// A poller must not keep a processor from the goroutine that it is waiting for. So it yields
// (runtime.Gosched) every yieldInterval. It yields after every poll while a goroutine that the
// engine has woken has not run yet, or while there are more pollers than processors. The pollers
// then take turns in the scheduler's run queue, which shares the time fairly among connections.

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// pollTime is how long a waiter polls with no completion. It is longer than a parked peer takes to wake up.
	pollTime = 100 * time.Microsecond
	// maxPollTime is how long a waiter polls while other completions keep coming. It does not see
	// its cancel channel meanwhile.
	maxPollTime = 5 * time.Millisecond
	// maxPolls ends the polling where the clock stands still, as it does under testing/synctest.
	maxPolls = 4096
	// yieldInterval is longer than a round trip, because a yield may cost the wake-up of a thread.
	yieldInterval = 20 * time.Microsecond
	// maxSkips is the most waits in a row that park without polling. See backoff.
	maxSkips = 127
)

// These variables tell a poller when to yield. They cover the whole process, as the scheduler does.
var (
	// activePollers counts the callers that are polling.
	activePollers atomic.Int32
	// wokenGoroutines counts the goroutines that the engine has woken and that have not run yet.
	wokenGoroutines atomic.Int32
	// processors is a copy of GOMAXPROCS, which takes a lock to read.
	processors atomic.Int32
)

var clockStart = time.Now()

func countProcessors() { processors.Store(int32(runtime.GOMAXPROCS(0))) }

// clock returns the monotonic time. It is cheaper than time.Now, which reads the wall clock too.
func clock() time.Duration { return time.Since(clockStart) }

// Condition is what a caller waits for. Ready is called with the lock held, on any goroutine.
// A wait does not end with the connection unless Ready then returns true.
type Condition interface{ Ready() bool }

// Wait makes progress until cond is ready, and reports false if cancel, which may be nil, is
// closed first. It needs the lock, and releases it meanwhile. It allocates nothing if cond is a pointer.
func (c *Conn) Wait(cond Condition, cancel <-chan struct{}) bool {
	return cond.Ready() || c.Spin(cond) || c.Park(cond, cancel)
}

// Spin is the first half of Wait, for a cond that is not ready. It polls for a moment, and reports
// whether cond came true. If not, Park must follow.
func (c *Conn) Spin(cond Condition) bool {
	result := noCompletion
	switch {
	case c.pollUntilEmpty() && cond.Ready():
		result = conditionMet
	case c.pollers.Load() > 0 || c.state != running:
		// Another caller polls already, or there is nothing to poll for.
	case c.cfg.Polling == PollNever || c.backoff.skipsPolling():
		result = c.pollFor(0, cond)
	default:
		result = c.pollFor(pollTime, cond)
		c.backoff.record(result != noCompletion)
	}
	return result == conditionMet && c.endWait(cond)
}

// endWait reports whether cond is ready once the caller has stopped polling. callerLeaves may poll
// once more, which can make cond true, or false again, so cond must be checked after it.
func (c *Conn) endWait(cond Condition) bool {
	c.callerLeaves()
	return cond.Ready()
}

// pollResult says why polling has stopped.
type pollResult uint8

const (
	conditionMet pollResult = iota
	noCompletion            // No completion came in time.
	stillBusy               // Completions came for maxPollTime, but the condition is still false.
)

// pollFor polls at least once, and goes on until cond is ready or no completion has come for maxIdle.
func (c *Conn) pollFor(maxIdle time.Duration, cond Condition) pollResult {
	c.pollers.Add(1)
	activePollers.Add(1)
	defer c.pollers.Add(-1)
	defer activePollers.Add(-1)
	start := clock()
	lastYield := start
	lastCompletion := start
	for emptyPolls := 0; emptyPolls < maxPolls; emptyPolls++ {
		c.Unlock()
		now := clock()
		if now-lastYield >= yieldInterval || wokenGoroutines.Load() > 0 || activePollers.Load() > processors.Load() {
			runtime.Gosched()
			lastYield = now
		}
		c.Lock()
		if c.pollUntilEmpty() {
			lastCompletion = now
			emptyPolls = 0
		}
		switch {
		case cond.Ready():
			return conditionMet
		case now-lastCompletion >= maxIdle:
			return noCompletion
		case now-start >= maxPollTime:
			return stillBusy
		}
	}
	return noCompletion
}

// backoff makes polling rare on a connection where it finds nothing, because the peer answers late
// or because the peer's process needs the very processor that the poller holds. A failed poll costs
// far more than a successful one saves. So each failure doubles the number of waits that park
// without polling, and each success lowers it only by one.
type backoff struct {
	skip int // how many more waits park without polling
	next int // what skip becomes at the next failure
}

// skipsPolling reports whether this wait should park at once.
func (b *backoff) skipsPolling() bool {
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

// Park is the second half of Wait. It sleeps until cond is ready or cancel is closed, and reports
// whether cond is ready. With PollAlways it polls instead of sleeping.
func (c *Conn) Park(cond Condition, cancel <-chan struct{}) bool {
	for !cond.Ready() || !c.endWait(cond) {
		select {
		case <-cancel:
			return c.endWait(cond)
		default:
		}
		if c.cfg.Polling == PollAlways && c.state == running {
			c.pollFor(pollTime, cond)
			c.keepAlive.updateLastHeard()
		} else {
			c.sleep(cond, cancel)
			c.pollUntilEmpty()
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
	wokenGoroutines.Add(1)
	w.signal <- struct{}{}
	return true
}

// sleep releases the lock until the CQ's notification, Wake or cancel wakes the caller.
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
		// Either this wake or another's sends the signal, which must not be left for the next sleep.
		w.wake()
		<-w.signal
	}
	wokenGoroutines.Add(-1)
	c.Lock()
	i := slices.Index(c.parked, w)
	c.setParked(slices.Delete(c.parked, i, i+1))
	w.cond = nil
	c.freeWaiters = append(c.freeWaiters, w)
}

func (c *Conn) newWaiter() *waiter {
	last := len(c.freeWaiters) - 1
	if last < 0 {
		return &waiter{signal: make(chan struct{}, 1)}
	}
	w := c.freeWaiters[last]
	c.freeWaiters = c.freeWaiters[:last]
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
