package rsocket

import (
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway/internal/engine"
)

// semaphore lets one reader, or one writer, proceed at a time, and holds that direction's deadline.
// It is not a mutex because a call that waits for it must give up when the deadline passes or the
// connection is closed. A writer also gives up when the stream has stopped.
type semaphore struct {
	conn    *Conn
	ioReady engine.Condition // what a call waits for once it holds the semaphore
	held    atomic.Bool
	waiters atomic.Int32
	expired atomic.Bool // the deadline has passed

	// These need the connection's lock.
	deadline time.Time // zero unless the timer runs
	timer    *time.Timer
}

func (s *semaphore) init(conn *Conn, ioReady engine.Condition) {
	s.conn = conn
	s.ioReady = ioReady
}

// err returns why calls in this direction must fail, or nil.
func (s *semaphore) err() error {
	switch {
	case s.conn.closed.Load():
		return net.ErrClosed
	case s.expired.Load():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// stopped returns why the stream takes no more bytes, if this is the writers' semaphore and err
// has no other reason. It needs the lock.
func (s *semaphore) stopped() error {
	if s != &s.conn.writing || s.err() != nil {
		return nil
	}
	return s.conn.out.stopped
}

// Ready is the condition for which acquire waits.
func (s *semaphore) Ready() bool { return !s.held.Load() || s.err() != nil || s.stopped() != nil }

// wouldNotBlock is the condition that a call would wait neither for the semaphore nor once it holds it.
type wouldNotBlock semaphore

func (s *wouldNotBlock) Ready() bool { return (*semaphore)(s).Ready() && s.ioReady.Ready() }

// acquire must be followed by release if it succeeds.
func (s *semaphore) acquire(block bool) error {
	for {
		if err := s.err(); err != nil {
			return err
		}
		if s.held.CompareAndSwap(false, true) {
			return nil
		}
		if !block {
			return ErrWouldBlock
		}
		s.waiters.Add(1)
		s.conn.transport.Lock()
		s.conn.transport.Wait(s, nil)
		err := s.stopped()
		s.conn.transport.Unlock()
		s.waiters.Add(-1)
		if err != nil {
			return err
		}
	}
}

func (s *semaphore) release() {
	s.held.Store(false)
	if s.waiters.Load() > 0 {
		s.conn.transport.Lock()
		s.conn.transport.Wake()
		s.conn.transport.Unlock()
	}
}

// setDeadline needs the lock.
func (s *semaphore) setDeadline(t time.Time) {
	if !s.deadline.IsZero() {
		s.deadline = time.Time{}
		s.timer.Stop()
	}
	if t.IsZero() {
		s.expired.Store(false)
		return
	}
	now := time.Now()
	left := t.Sub(now)
	s.expired.Store(left <= 0)
	if left <= 0 {
		return
	}
	// This gives the deadline a monotonic reading, so that the timer and expire use the same clock.
	s.deadline = now.Add(left)
	if s.timer == nil {
		s.timer = time.AfterFunc(left, s.expire)
	} else {
		s.timer.Reset(left)
	}
}

// expire is the timer's function. It checks the time, since the deadline may have been moved after the timer fired.
func (s *semaphore) expire() {
	s.conn.transport.Lock()
	defer s.conn.transport.Unlock()
	if !s.deadline.IsZero() && !time.Now().Before(s.deadline) {
		s.expired.Store(true)
		s.conn.transport.Wake()
	}
}
