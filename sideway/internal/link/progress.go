package link

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	// A nap grows for as long as callers keep polling, since each costs a thread's wake-up.
	minNap = time.Millisecond
	maxNap = 64 * time.Millisecond
	// maxBatches of completions are taken in one go.
	maxBatches = 16
	// drainTimeout is for a device that no longer flushes.
	drainTimeout = 10 * time.Second
	// refusalGrace is how long a side whose QP has stopped by itself waits for the peer to
	// disconnect first. If the device has refused a request, our disconnect could overtake that
	// answer and flush the request, and the peer would never learn the cause.
	refusalGrace = 250 * time.Millisecond
)

var (
	errDisconnected = fmt.Errorf("%w: the peer %w or died", syscall.ECONNRESET, cm.ErrDisconnected)
	errFlushed      = fmt.Errorf("%w: the device stopped the queue pair; its interface may be going down, or it refused a request of the peer's", syscall.ECONNRESET)
)

// Lock takes the connection's lock. A caller that spins with it gives way.
func (c *Conn) Lock() {
	if !c.mu.TryLock() {
		c.wanted.Add(1)
		c.mu.Lock()
		c.wanted.Add(-1)
	}
}

// Unlock wakes the waiters whose conditions have come true, sees to it that somebody will take
// the next completion, and releases the lock. It may call the Handler.
func (c *Conn) Unlock() {
	c.wakeReady()
	switch {
	case !c.live || c.armed.Load() || c.spinner.active || c.kicked.Load():
	case (c.visited || c.napping) && !c.attend && len(c.parked) == 0:
		c.startNap()
	default:
		c.arm()
	}
	c.mu.Unlock()
}

// Poll gives the Handler what has completed, and reports whether there was anything. It needs the lock.
func (c *Conn) Poll() bool {
	c.visited = true
	return c.drain()
}

// Attend says whether the Handler has work that waits for a completion, and for which no caller
// may be waiting. While it has, completions are taken as they come. It needs the lock.
func (c *Conn) Attend(on bool) { c.attend = on }

// Kick makes the connection's goroutine poll, which leaves the caller free to queue more work
// meanwhile. It needs no lock.
func (c *Conn) Kick() {
	c.kicked.Store(true)
	ring(c.kick)
}

func ring(bell chan struct{}) {
	select {
	case bell <- struct{}{}:
	default:
	}
}

// notify is the device's call. A waiter that leaves names another listener and then reads
// armed, so either it sees that the CQ must be armed again, or this sees the other.
func (c *Conn) notify() {
	c.armed.Store(false)
	if w := c.listener.Load(); w != nil {
		ring(w.wake)
	} else {
		c.Kick()
	}
}

// arm asks for a notification, and takes what came too early to bring one.
func (c *Conn) arm() {
	c.armed.Store(true)
	if err := c.cq.Arm(); err != nil {
		c.Fail(err)
	}
	c.drain()
	c.watch.stamp()
}

// drain polls until the CQ was seen empty, and reports whether it held anything. A peer that
// keeps it full is left to the connection's goroutine, which gives way between polls.
func (c *Conn) drain() bool {
	for batches := range maxBatches {
		if n := c.poll(); n < pollBatch {
			return n > 0 || batches > 0
		}
	}
	c.Kick()
	return true
}

func (c *Conn) poll() int {
	if !c.live {
		return 0
	}
	n, err := c.cq.Poll(c.done[:])
	if err != nil {
		c.Fail(err)
	}
	if n > 0 {
		c.dispatch(c.done[:n])
	}
	return n
}

func (c *Conn) dispatch(done []sideway.Completion) {
	c.watch.heard = true
	kept := 0
	for i := range done {
		d := &done[i]
		if d.Status() != sideway.StatusSuccess && c.err == nil {
			c.Fail(c.explain(d))
		} else if isRefusal(d) && errors.Is(c.err, errDisconnected) {
			c.err = c.explain(d) // the refusal is why the peer has disconnected
		}
		if d.ID == probeID {
			c.watch.probing = false
			continue
		}
		if kept != i {
			done[kept] = *d
		}
		kept++
	}
	if kept > 0 {
		c.handler.Completed(done[:kept])
		c.wakeReady()
	}
}

// explain returns the cause of the first request that failed.
func (c *Conn) explain(d *sideway.Completion) error {
	switch {
	case isRefusal(d):
		return fmt.Errorf("%w: %w", syscall.ECONNRESET, d.Err())
	case c.id.Err() != nil:
		return c.idError()
	case c.portIsDown():
		return fmt.Errorf("%w: port %d of %s has lost its link", syscall.ENETDOWN, c.Port(), c.Device().Name())
	case d.Status() == sideway.StatusFlushed:
		return errFlushed
	case d.Status() == sideway.StatusRetryExceeded:
		return fmt.Errorf("%w: %w", syscall.ETIMEDOUT, d.Err())
	}
	return fmt.Errorf("%w: %w", syscall.ECONNRESET, d.Err())
}

// isRefusal reports whether the peer's device has refused a request's key or range.
func isRefusal(d *sideway.Completion) bool { return d.Status() == sideway.StatusRemoteAccessError }

func (c *Conn) portIsDown() bool {
	port, err := c.Device().QueryPort(c.Port())
	return err == nil && port.State != sideway.PortActive
}

// idError takes a rejection for a disconnect: it comes from a peer that closed before it had
// heard the last word of the handshake.
func (c *Conn) idError() error {
	err := c.id.Err()
	if _, rejected := errors.AsType[*cm.RejectError](err); rejected || errors.Is(err, cm.ErrDisconnected) {
		return errDisconnected
	}
	return err
}

func (c *Conn) startNap() {
	if !c.napping {
		c.napping = true
		c.nap.Reset(c.napTime)
	}
}

// endNap naps again if callers have polled meanwhile. If not, Unlock arms the CQ.
func (c *Conn) endNap() {
	c.napping = false
	if c.visited && !c.armed.Load() {
		c.napTime = min(4*c.napTime, maxNap)
		c.startNap()
	} else {
		c.napTime = minNap
	}
	c.visited = false
	c.watch.stamp()
}

// run is the connection's goroutine.
func (c *Conn) run() {
	defer c.finish()
	for alive := true; alive; {
		select {
		case <-c.kick:
			c.Lock()
			c.kicked.Store(false)
			// Completions bring posts, and those more completions: arming in between would be wasted.
			for c.poll() > 0 && c.err == nil {
				c.giveWay()
			}
		case <-c.nap.C:
			c.Lock()
			c.drain() // the callers that earn another nap may have gone long ago
			c.endNap()
		case <-c.watch.timer.C:
			c.Lock()
			c.drain()
			if err := c.watch.check(); err != nil {
				c.Fail(err)
			}
		case <-c.id.Done():
			c.Lock()
			c.drain() // the peer's last word says more than its disconnect
			c.Fail(c.idError())
		}
		alive = c.err == nil
		c.Unlock()
	}
}

// finish gets all memory back from the device, and tells the Handler.
func (c *Conn) finish() {
	c.Lock()
	stopped := errors.Is(c.err, errFlushed)
	c.Unlock()
	if stopped {
		select {
		case <-c.id.Done():
		case <-time.After(refusalGrace):
		}
	}
	c.Disconnect()
	if Control(c.drainQP) != nil {
		_ = c.qp.Close() // the last resort, whose failure Close reports
	}
	c.Lock()
	for c.poll() > 0 { // the QP has stopped, so this ends
	}
	c.live = false
	c.nap.Stop()
	c.watch.timer.Stop()
	c.handler.Ended(c.err)
	c.Unlock()
	close(c.ended)
}

func (c *Conn) drainQP() error {
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	return c.qp.Drain(ctx)
}
