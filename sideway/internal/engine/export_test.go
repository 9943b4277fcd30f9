package engine

import (
	"time"

	"github.com/rdma/rdma/sideway"
)

const (
	ArmDelay         = armDelay
	MaxPolls         = maxPolls
	HandshakeTimeout = handshakeTimeout
	HandshakeGrace   = handshakeGrace
)

var (
	CountProcessors = countProcessors
	WindowFor       = window
)

func Woken() int32 { return wokenGoroutines.Load() }

func NextVector(dev *sideway.Device) int { return engineOf(dev).nextVector() }

func (c *Conn) Done() <-chan struct{} { return c.done }

func (c *Conn) HasParked() bool { return len(c.freeWaiters) > 0 }

func (c *Conn) SweepIsDue() bool { return c.engine.unarmed.timer.Stop() }

func (c *Conn) PoseAsRetryingForever() { c.engine.quirks.RetriesForever = true }

// PoseAsStopped makes the keepalive's timer fire long after it was due, as it does after SIGSTOP.
func (c *Conn) PoseAsStopped() { c.keepAlive.due -= time.Minute }

func (c *Conn) IgnoreNotifications() (restore func()) {
	c.pollers.Add(1)
	return func() { c.pollers.Add(-1) }
}

// PoseAsPromptAndUnarmed makes a caller that leaves arm the CQ, and poll it once more.
func (c *Conn) PoseAsPromptAndUnarmed() {
	c.armsPromptly = true
	c.armed.Store(false)
}
