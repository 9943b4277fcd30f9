package link

import "slices"

// Condition is what a caller waits for. Ready is called with the lock held, on any goroutine.
// It must come true when the connection ends, if the wait is to end with it.
type Condition interface{ Ready() bool }

// waiter is a parked caller. Waiters are reused, so a wake-up may be meant for an earlier one.
type waiter struct {
	cond Condition
	wake chan struct{}
}

// Wait makes progress until cond is ready, and reports false if cancel, which may be nil, is
// closed first. It needs the lock, and releases it meanwhile. Whatever makes cond ready must be
// done under the lock, or be followed by Lock and Unlock. It allocates nothing if cond is a pointer.
func (c *Conn) Wait(cond Condition, cancel <-chan struct{}) bool {
	return cond.Ready() || c.Spin(cond) || c.Park(cond, cancel)
}

// Park is the second half of Wait, for after a Spin that has failed.
func (c *Conn) Park(cond Condition, cancel <-chan struct{}) bool {
	w := c.newWaiter(cond)
	ready := false
	for canceled := false; !ready && !canceled; ready = cond.Ready() {
		canceled = c.sleep(w, cancel)
		if !cond.Ready() {
			c.drain()
		}
	}
	c.visited, w.cond = true, nil
	c.spare = append(c.spare, w)
	return ready
}

func (c *Conn) newWaiter(cond Condition) *waiter {
	last := len(c.spare) - 1
	if last < 0 {
		return &waiter{cond, make(chan struct{}, 1)}
	}
	w := c.spare[last]
	c.spare, w.cond = c.spare[:last], cond
	return w
}

func (c *Conn) sleep(w *waiter, cancel <-chan struct{}) (canceled bool) {
	c.parked = append(c.parked, w)
	c.chooseListener()
	c.Unlock()
	if cancel == nil {
		<-w.wake
	} else {
		select {
		case <-w.wake:
		case <-cancel:
			canceled = true
		}
	}
	c.Lock()
	if i := slices.Index(c.parked, w); i >= 0 {
		c.parked = slices.Delete(c.parked, i, i+1)
		c.chooseListener()
	}
	return canceled
}

func (c *Conn) wakeReady() {
	if len(c.parked) > 0 {
		c.wakeParked()
	}
}

func (c *Conn) wakeParked() {
	c.parked = slices.DeleteFunc(c.parked, func(w *waiter) bool {
		ready := w.cond.Ready()
		if ready {
			ring(w.wake)
		}
		return ready
	})
	c.chooseListener()
}

// chooseListener picks the oldest waiter, whose turn is likely next: it then takes its own
// completion, with no goroutine in between.
func (c *Conn) chooseListener() {
	var w *waiter
	if len(c.parked) > 0 {
		w = c.parked[0]
	}
	if c.listener.Load() != w {
		c.listener.Store(w)
	}
}
