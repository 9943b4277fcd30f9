package rsocket

import (
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway/internal/engine"
)

// gate lets one reader, or one writer, in at a time, and holds their deadline. Unlike a mutex, it
// can be left by those who wait at it when the deadline passes, the connection is closed, or, for
// writers, the stream has stopped.
type gate struct {
	conn    *Conn
	behind  engine.Condition // what a call waits for once it is in
	taken   atomic.Bool
	queued  atomic.Int32
	expired atomic.Bool

	deadline time.Time // zero unless the timer runs
	timer    *time.Timer
}

// err says why no call may go on, if none may.
func (g *gate) err() error {
	switch {
	case g.conn.closed.Load():
		return net.ErrClosed
	case g.expired.Load():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// stopped says why a writer's turn is not worth waiting for, if it is not. It needs the lock.
func (g *gate) stopped() error {
	if g != &g.conn.writing || g.err() != nil {
		return nil
	}
	return g.conn.out.stopped
}

// Ready is the condition for which enter waits.
func (g *gate) Ready() bool { return !g.taken.Load() || g.err() != nil || g.stopped() != nil }

// passable is the condition that a call would wait neither at the gate nor behind it.
type passable gate

func (g *passable) Ready() bool { return (*gate)(g).Ready() && g.behind.Ready() }

// enter must be followed by leave if it succeeds.
func (g *gate) enter(block bool) error {
	for {
		if err := g.err(); err != nil || g.taken.CompareAndSwap(false, true) {
			return err
		}
		if !block {
			return ErrWouldBlock
		}
		g.queued.Add(1)
		g.conn.rc.Lock()
		g.conn.rc.Wait(g, nil)
		err := g.stopped()
		g.conn.rc.Unlock()
		g.queued.Add(-1)
		if err != nil {
			return err
		}
	}
}

func (g *gate) leave() {
	g.taken.Store(false)
	if g.queued.Load() > 0 {
		g.conn.rc.Lock()
		g.conn.rc.Wake()
		g.conn.rc.Unlock()
	}
}

// setDeadline needs the lock.
func (g *gate) setDeadline(t time.Time) {
	if !g.deadline.IsZero() {
		g.deadline = time.Time{}
		g.timer.Stop()
	}
	if t.IsZero() {
		g.expired.Store(false)
		return
	}
	now := time.Now()
	left := t.Sub(now)
	g.expired.Store(left <= 0)
	if left <= 0 {
		return
	}
	// A time without a monotonic reading gets one, lest the timer and expire disagree.
	g.deadline = now.Add(left)
	if g.timer == nil {
		g.timer = time.AfterFunc(left, g.expire)
	} else {
		g.timer.Reset(left)
	}
}

// expire may be the late call for a deadline that has been moved since.
func (g *gate) expire() {
	g.conn.rc.Lock()
	defer g.conn.rc.Unlock()
	if !g.deadline.IsZero() && !time.Now().Before(g.deadline) {
		g.expired.Store(true)
		g.conn.rc.Wake()
	}
}
