package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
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
	errHandshakeCut = fmt.Errorf("%w: the handshake was given up just as the peer finished it", syscall.ECONNRESET)
)

// failRequest ends the connection because a request has failed.
func (c *Conn) failRequest(d *sideway.Completion) {
	denied := d.Status() == sideway.StatusRemoteAccessError
	switch {
	case denied && (errors.Is(c.err, errDisconnected) || errors.Is(c.err, errFlushed)):
		c.err = fmt.Errorf("%w: %w", syscall.ECONNRESET, d.Err()) // which is the cause of the other
	case c.err != nil:
	case c.id.Err() != nil && !denied:
		c.Fail(c.idError())
	case c.portIsDown():
		c.Fail(fmt.Errorf("%w: port %d of %s has lost its link", syscall.ENETDOWN, c.Port(), c.Device().Name()))
	case d.Status() == sideway.StatusFlushed:
		c.Fail(errFlushed)
	case d.Status() == sideway.StatusRetryExceeded:
		c.Fail(fmt.Errorf("%w: %w", syscall.ETIMEDOUT, d.Err()))
	default:
		c.Fail(fmt.Errorf("%w: %w", syscall.ECONNRESET, d.Err()))
	}
}

// explainRefusedPost returns why the QP has stopped, if err only says that it has.
func (c *Conn) explainRefusedPost(err error) error {
	quirks := &c.engine.quirks
	switch {
	case !quirks.RefusesPostInErr && !quirks.MayNotFlushPostInErr || !errors.Is(err, syscall.EINVAL):
		return err
	case c.id.Err() != nil:
		return c.idError()
	}
	return errFlushed
}

func (c *Conn) portIsDown() bool {
	port, err := c.Device().QueryPort(c.Port())
	return err == nil && port.State != sideway.PortActive
}

// idError takes a rejection for a disconnect: it comes from a peer that closed before it had
// heard the last message of the handshake.
func (c *Conn) idError() error {
	err := c.id.Err()
	_, rejected := errors.AsType[*cm.RejectError](err)
	if rejected || errors.Is(err, cm.ErrDisconnected) {
		return errDisconnected
	}
	return err
}

// finish gets all memory back from the device, and tells the Handler.
func (c *Conn) finish() {
	c.refuseKicks()
	c.Lock()
	stoppedByItself := errors.Is(c.err, errFlushed)
	c.Unlock()
	if stoppedByItself {
		select {
		case <-c.id.Done():
			if c.onIWARP() { // where the peer's disconnect flushes the QP before its event comes
				c.Lock()
				c.err = c.idError()
				c.Unlock()
			}
		case <-time.After(refusalGrace):
		}
	}
	if err := c.Control(context.Background(), c.stopQP); err != nil {
		_ = c.qp.Close() // the last resort, whose failure Close reports
	}

	c.Lock()
	for c.poll() > 0 { // the QP has stopped, so this ends
	}
	c.state = ended
	c.keepAlive.timer.Stop()
	cause := c.err
	orderly := c.handler.Ended(cause)
	c.Stall(false)
	c.Wake()
	c.Unlock()

	if orderly {
		c.log(slog.LevelDebug, "RDMA connection closed", nil)
	} else {
		c.log(slog.LevelWarn, "RDMA connection broken", cause)
	}
	close(c.done)
}

func (c *Conn) stopQP() error {
	c.Disconnect()
	return c.drainQP()
}

func (c *Conn) drainQP() error {
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	return c.qp.Drain(ctx)
}

// log must be called without the lock, since the logger is the user's code.
func (c *Conn) log(level slog.Level, message string, cause error) {
	ctx := context.Background()
	if !c.cfg.Logger.Enabled(ctx, level) {
		return
	}
	args := []any{"local", c.LocalAddr().String(), "remote", c.RemoteAddr().String(), "device", c.Device().Name(), "port", c.Port()}
	if cause != nil {
		args = append(args, "error", cause.Error())
	}
	c.cfg.Logger.Log(ctx, level, message, args...)
}
