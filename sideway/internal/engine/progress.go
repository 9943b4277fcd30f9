package engine

// Arming a CQ costs an interrupt and a wake-up for the next completion, so a connection leaves
// its CQ unarmed while callers keep polling it. These rules make sure that no completion is missed:
//
//  1. A caller that waits polls for itself (wait.go). When it returns, it leaves the CQ unarmed
//     for its next call, and puts the connection on the device's unarmedList.
//  2. A timer goes through that list every 500 µs. If no caller is polling just then, the
//     connection's goroutine polls the CQ and arms it.
//  3. The CQ is armed at once when a caller parks, or while the protocol asks for that with ArmPromptly.
//  4. The CQ's notification wakes the first parked caller, which then polls for itself. If no
//     caller is parked, it wakes the connection's goroutine.
//
// So whoever stops polling calls armIfNeeded. The notification takes no lock. It clears armed and
// then reads pollers, while a poller decrements pollers and then reads armed, so at least one of
// them sees what the other has done.

import (
	"slices"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway"
)

const (
	// armDelay is the longest that a CQ stays unarmed with no caller polling it.
	armDelay = 500 * time.Microsecond
	// pollBatch is the most completions that one poll takes.
	pollBatch = 32
	// maxBatches is the most polls that pollUntilEmpty makes.
	maxBatches = 16
)

// Poll passes the waiting completions to the Handler, and reports whether there were any. It needs the lock.
func (c *Conn) Poll() bool {
	found := c.pollUntilEmpty()
	c.callerLeaves()
	return found
}

// ArmPromptly sets whether the CQ is armed as soon as no caller polls it, and not up to armDelay
// later. A protocol turns that on while it has work that the next completion will release, and for
// which no caller may be waiting. It needs the lock.
func (c *Conn) ArmPromptly(on bool) {
	if on && !c.armsPromptly && !c.inHandler && c.unarmedAndUnpolled() {
		c.Kick()
	}
	c.armsPromptly = on
}

// Kick wakes the connection's goroutine to poll, which leaves the caller free to queue more work
// meanwhile. It needs no lock.
func (c *Conn) Kick() {
	select {
	case c.kick <- struct{}{}:
		wokenGoroutines.Add(1)
	default:
	}
}

// disableKicks fills the channel for good, once no goroutine is left to receive from it. A later
// Kick then does nothing, and so does not count a woken goroutine that will never run.
func (c *Conn) disableKicks() {
	c.Kick()
	wokenGoroutines.Add(-1)
}

// notify is called when the armed CQ has a completion.
func (c *Conn) notify() {
	c.armed.Store(false)
	if c.pollers.Load() > 0 {
		return
	}
	w := c.firstParked.Load()
	if w == nil || !w.wake() {
		c.Kick()
	}
}

// unarmedAndUnpolled reports whether a completion would go unnoticed.
func (c *Conn) unarmedAndUnpolled() bool { return !c.armed.Load() && c.pollers.Load() == 0 }

// callerLeaves is called when a caller has polled for the last time in its call.
func (c *Conn) callerLeaves() {
	if !c.onUnarmedList.Load() && c.state == running {
		c.engine.unarmed.add(c)
	}
	c.armIfNeeded()
}

// armIfNeeded arms a CQ that is neither armed nor being polled, unless that can be left to the device's timer.
func (c *Conn) armIfNeeded() {
	leftToTimer := c.onUnarmedList.Load() && !c.armsPromptly && len(c.parked) == 0
	if leftToTimer || c.state != running || !c.unarmedAndUnpolled() {
		return
	}
	c.armed.Store(true)
	if err := c.cq.Arm(); err != nil {
		c.Fail(err)
	}
	c.pollUntilEmpty() // a completion that came before the arming brings no notification
	c.keepAlive.updateLastHeard()
}

// pollUntilEmpty reports whether the CQ had any completions. If the peer keeps it full, the rest
// is left to the connection's goroutine, which releases the lock between polls.
func (c *Conn) pollUntilEmpty() bool {
	for batches := range maxBatches {
		n := c.poll()
		if n < pollBatch {
			return n > 0 || batches > 0
		}
	}
	c.Kick()
	return true
}

// poll passes one batch of completions to the Handler, and returns its size.
func (c *Conn) poll() int {
	if c.state != running && c.state != ending {
		return 0
	}
	n, err := c.cq.Poll(c.completions[:])
	if err != nil {
		c.Fail(err)
	}
	if n > 0 {
		c.dispatch(c.completions[:n])
	}
	return n
}

func (c *Conn) dispatch(done []sideway.Completion) {
	c.keepAlive.sawCompletion = true
	for i := range done {
		if done[i].Status() != sideway.StatusSuccess {
			c.failWithCompletion(&done[i])
		}
	}
	done = c.keepAlive.removeProbe(done)
	if len(done) == 0 {
		return
	}
	c.inHandler = true
	c.handler.Completed(done)
	c.inHandler = false
	c.Wake()
}

// run is the connection's goroutine. It polls when no caller does, runs the keepalive, and ends the connection.
func (c *Conn) run() {
	defer c.finish()
	for alive := true; alive; {
		select {
		case <-c.kick:
			wokenGoroutines.Add(-1)
			c.Lock()
			// The Handler answers completions with posts, which complete in turn. So this polls
			// until the CQ stays empty, or a caller takes over, and only then arms it.
			for c.state == running && c.poll() > 0 && c.pollers.Load() == 0 {
				c.Unlock()
				c.Lock()
			}
		case <-c.keepAlive.timer.C:
			c.Lock()
			c.pollUntilEmpty()
			c.checkPeer()
		case <-c.id.Done():
			c.Lock()
			c.pollUntilEmpty() // the peer's last message may explain its disconnect
			c.Fail(c.idError())
		}
		c.armIfNeeded()
		c.Wake()
		alive = c.state == running
		c.Unlock()
	}
}

// unarmedList holds the connections of a device that callers have polled lately, and whose CQs
// may therefore be unarmed. Its timer runs only while there are some.
type unarmedList struct {
	mu    sync.Mutex
	conns []*Conn
	timer *time.Timer
}

func (l *unarmedList) add(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.onUnarmedList.Swap(true) {
		return
	}
	l.conns = append(l.conns, c)
	switch {
	case l.timer == nil:
		l.timer = time.AfterFunc(armDelay, l.sweep)
	case len(l.conns) == 1:
		l.timer.Reset(armDelay)
	}
}

// sweep removes the connections that no caller is polling, and has their goroutines arm the CQs.
func (l *unarmedList) sweep() {
	countProcessors()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = slices.DeleteFunc(l.conns, func(c *Conn) bool {
		if c.pollers.Load() > 0 {
			return false
		}
		c.onUnarmedList.Store(false)
		if !c.armed.Load() {
			c.Kick()
		}
		return true
	})
	if len(l.conns) > 0 {
		l.timer.Reset(armDelay)
	}
}
