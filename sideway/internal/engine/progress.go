package engine

// Who takes a connection's completions:
//
//  1. A caller that waits polls for itself (wait.go). It leaves the CQ unarmed, which spares its
//     next call an interrupt, and puts the connection on the device's unarmedList.
//  2. A timer goes through that list every 500 µs. If no caller is polling just then, the
//     connection's goroutine polls and arms the CQ.
//  3. The CQ is armed at once when a caller parks, or while the protocol asks for it with Attend.
//  4. The notification wakes the first parked caller, which then takes its own completion, or
//     else the connection's goroutine.
//
// So whoever stops polling calls armIfNeeded. The notification takes no lock: it clears armed and
// then reads pollers, while a poller leaves pollers and then reads armed, so one sees the other.

import (
	"slices"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway"
)

const (
	// armDelay is the longest that a CQ stays unarmed with no caller polling it.
	armDelay = 500 * time.Microsecond
	// pollBatch completions are taken in one poll, and maxBatches of those in one go.
	pollBatch  = 32
	maxBatches = 16
)

// Poll gives the Handler what has completed, and reports whether there was anything. It needs the lock.
func (c *Conn) Poll() bool {
	found := c.drain()
	c.callerLeaves()
	return found
}

// Attend says whether the Handler has work that waits for a completion, and for which no caller
// may be waiting. While it has, completions are taken as they come, and not up to armDelay later.
// It needs the lock.
func (c *Conn) Attend(on bool) {
	if on && !c.attended && !c.inHandler && c.unwatched() {
		c.Kick()
	}
	c.attended = on
}

// Kick makes the connection's goroutine poll, which leaves the caller free to queue more work
// meanwhile. It needs no lock.
func (c *Conn) Kick() {
	select {
	case c.kick <- struct{}{}:
		woken.Add(1)
	default:
	}
}

// refuseKicks fills the channel for good, once nobody is left to receive from it.
func (c *Conn) refuseKicks() {
	c.Kick()
	woken.Add(-1)
}

// notify is the device's call.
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

// unwatched reports whether a completion would go unnoticed.
func (c *Conn) unwatched() bool { return !c.armed.Load() && c.pollers.Load() == 0 }

func (c *Conn) callerLeaves() {
	if !c.polled.Load() && c.state == running {
		c.engine.unarmed.add(c)
	}
	c.armIfNeeded()
}

func (c *Conn) armIfNeeded() {
	callerMayReturn := c.polled.Load() && !c.attended && len(c.parked) == 0
	if callerMayReturn || c.state != running || !c.unwatched() {
		return
	}
	c.armed.Store(true)
	if err := c.cq.Arm(); err != nil {
		c.Fail(err)
	}
	c.drain() // what came before the arming brings no notification
	c.keepAlive.noteTime()
}

// drain polls until the CQ was seen empty, and reports whether it held anything. A peer that
// keeps it full is left to the connection's goroutine, which releases the lock between polls.
func (c *Conn) drain() bool {
	for batches := range maxBatches {
		n := c.poll()
		if n < pollBatch {
			return n > 0 || batches > 0
		}
	}
	c.Kick()
	return true
}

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
	c.keepAlive.heard = true
	for i := range done {
		if done[i].Status() != sideway.StatusSuccess {
			c.failRequest(&done[i])
		}
	}
	done = c.keepAlive.takeProbe(done)
	if len(done) == 0 {
		return
	}
	c.inHandler = true
	c.handler.Completed(done)
	c.inHandler = false
	c.Wake()
}

// run is the connection's goroutine.
func (c *Conn) run() {
	defer c.finish()
	for alive := true; alive; {
		select {
		case <-c.kick:
			woken.Add(-1)
			c.Lock()
			// Completions bring posts, and those more completions: arming in between would be wasted.
			for c.state == running && c.poll() > 0 && c.pollers.Load() == 0 {
				c.Unlock()
				c.Lock()
			}
		case <-c.keepAlive.timer.C:
			c.Lock()
			c.drain()
			c.checkPeer()
		case <-c.id.Done():
			c.Lock()
			c.drain() // the peer's last message says more than its disconnect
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
	if c.polled.Swap(true) {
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

func (l *unarmedList) sweep() {
	countProcessors()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = slices.DeleteFunc(l.conns, func(c *Conn) bool {
		if c.pollers.Load() > 0 {
			return false
		}
		c.polled.Store(false)
		if !c.armed.Load() {
			c.Kick()
		}
		return true
	})
	if len(l.conns) > 0 {
		l.timer.Reset(armDelay)
	}
}
