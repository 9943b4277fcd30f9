package engine

// A connection that was started ends in three steps:
//
//  1. Fail records the cause, and wakes the connection's goroutine.
//  2. That goroutine runs finish. It disconnects, drains the QP, passes the last completions to
//     the Handler, and calls Handler.Ended.
//  3. Close waits for that, and frees the queues and the id.
//
// A connection that was never started has no goroutine, so it takes only the last step.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	// drainTimeout bounds the wait for a device that no longer flushes its queues.
	drainTimeout = 10 * time.Second
	// disconnectDelay is how long a side whose QP has gone to ERR by itself waits for the peer to
	// disconnect first. The device may have answered a work request of the peer's with a NAK. Our
	// disconnect could overtake that NAK and flush the request, and the peer would never learn the cause.
	disconnectDelay = 250 * time.Millisecond
)

var (
	errDisconnected = fmt.Errorf("%w: the peer %w or died", syscall.ECONNRESET, cm.ErrDisconnected)
	errFlushed      = fmt.Errorf("%w: the device stopped the queue pair; its interface may be going down, "+
		"or it refused a request of the peer's", syscall.ECONNRESET)
	errHandshakeInterrupted = fmt.Errorf("%w: the handshake was given up just as the peer finished it", syscall.ECONNRESET)
)

// Err returns why the connection is ending, or nil. It needs the lock.
//
// The cause matches syscall.ECONNRESET and cm.ErrDisconnected if the peer has disconnected or
// died, syscall.ETIMEDOUT if it is silent, syscall.ENETDOWN if the port has lost its link, and
// net.ErrClosed after Close.
func (c *Conn) Err() error { return c.err }

// Fail begins to end the connection, unless that has begun, and disconnects the peer. Sends
// that have not completed may be lost. It needs the lock, and a Handler may call it.
func (c *Conn) Fail(err error) {
	if c.err != nil {
		return
	}
	c.err = c.explainRefusedPost(err)
	if c.state == running {
		c.state = ending
		c.Kick()
	}
}

// explainRefusedPost replaces the EINVAL with which some devices refuse a post in ERR by the
// reason why the QP is in ERR. It returns other errors as they are.
func (c *Conn) explainRefusedPost(err error) error {
	quirks := &c.engine.quirks
	refusesPosts := quirks.RefusesPostInErr || quirks.MayNotFlushPostInErr
	switch {
	case !refusesPosts || !errors.Is(err, syscall.EINVAL):
		return err
	case c.id.Err() != nil:
		return c.idError()
	}
	return errFlushed
}

// failWithCompletion ends the connection because a work request has failed.
func (c *Conn) failWithCompletion(failed *sideway.Completion) {
	accessDenied := failed.Status() == sideway.StatusRemoteAccessError
	switch {
	case accessDenied && (errors.Is(c.err, errDisconnected) || errors.Is(c.err, errFlushed)):
		// The access error has caused the disconnect or the flush, so it is the better explanation.
		c.err = fmt.Errorf("%w: %w", syscall.ECONNRESET, failed.Err())
	case c.err != nil:
		// The first cause stands.
	case c.id.Err() != nil && !accessDenied:
		c.Fail(c.idError())
	case c.portIsDown():
		c.Fail(fmt.Errorf("%w: port %d of %s has lost its link", syscall.ENETDOWN, c.Port(), c.Device().Name()))
	case failed.Status() == sideway.StatusFlushed:
		c.Fail(errFlushed)
	case failed.Status() == sideway.StatusRetryExceeded:
		c.Fail(fmt.Errorf("%w: %w", syscall.ETIMEDOUT, failed.Err()))
	default:
		c.Fail(fmt.Errorf("%w: %w", syscall.ECONNRESET, failed.Err()))
	}
}

func (c *Conn) portIsDown() bool {
	port, err := c.Device().QueryPort(c.Port())
	return err == nil && port.State != sideway.PortActive
}

// idError returns why the id has ended. It reports a rejection as a disconnect, because that is
// what a peer sends when it closes before it has received the last message of the handshake.
func (c *Conn) idError() error {
	if c.onIWARP() && c.qp != nil {
		// There, closing the device destroys the QP, which brings a disconnect event as the peer's would.
		_, err := c.qp.QueryState()
		if errors.Is(err, net.ErrClosed) {
			return err
		}
	}
	err := c.id.Err()
	_, isRejection := errors.AsType[*cm.RejectError](err)
	if isRejection || errors.Is(err, cm.ErrDisconnected) {
		return errDisconnected
	}
	return err
}

// finish makes sure that the device is done with all memory, and then tells the Handler.
func (c *Conn) finish() {
	c.disableKicks()
	c.letPeerDisconnectFirst()
	err := c.Control(context.Background(), func() error {
		c.Disconnect()
		return c.drainQP()
	})
	if err != nil {
		_ = c.qp.Close() // This stops the device too. If it fails, Close reports that.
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

// letPeerDisconnectFirst waits up to disconnectDelay, if the QP has gone to ERR by itself.
func (c *Conn) letPeerDisconnectFirst() {
	c.Lock()
	stoppedByItself := errors.Is(c.err, errFlushed)
	c.Unlock()
	if !stoppedByItself {
		return
	}
	select {
	case <-c.id.Done():
	case <-time.After(disconnectDelay):
		return
	}
	// On iWARP the peer's disconnect flushes the QP before its event arrives, so the event has the real cause.
	if c.onIWARP() {
		c.Lock()
		c.err = c.idError()
		c.Unlock()
	}
}

// Disconnect moves the QP to ERR, and tells the peer. Once the connection is started, Fail does it.
func (c *Conn) Disconnect() { _ = c.id.Disconnect() } // fails only if there is no connection to end

func (c *Conn) drainQP() error {
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	return c.qp.Drain(ctx)
}

// Reject turns a request down with that private data, and closes the connection. If the data is
// too long, it fails and leaves the request open.
func (c *Conn) Reject(data []byte) error {
	if len(data) > cm.MaxRejectData {
		return c.id.Reject(data)
	}
	return c.close(rejected, func() error { return c.id.Reject(data) })
}

// Refuse turns a request down because this side has failed with why, and closes the connection.
// The dialer learns the kind of cause, as in cm.ID.Refuse.
func (c *Conn) Refuse(why error) error {
	return c.close(refused, func() error {
		c.listener.countRefusal(why)
		return c.id.Refuse(why)
	})
}

// Close ends the connection, and waits for Handler.Ended. It frees the QP and the CQ, and the PD
// with all that was made on it if Open has allocated that. The lock must not be held.
func (c *Conn) Close() error { return c.close(unused, func() error { return nil }) }

// close is Close, Reject and Refuse. A connection whose handshake has not begun ends in the state
// ifSettingUp.
func (c *Conn) close(ifSettingUp state, tellPeer func() error) (err error) {
	c.closing.Do(func() {
		started := c.stop(ifSettingUp)
		// The id keeps the device open, so the device's objects are freed first.
		free := func() error { return cmp.Or(c.closeQueues(), tellPeer(), c.id.Close()) }
		switch {
		case started:
			err = c.Control(context.Background(), free)
		case c.awaitsReply.Load() && c.onIWARP():
			// The kernel frees the QP only when the peer replies, or the request times out.
			go func() { _ = free() }()
		default:
			// This skips the limit on control calls, so that a dial whose context has ended returns at once.
			err = free()
		}
		c.stopLogging()
		c.Lock()
		defer c.Unlock()
		c.Counters.LockedBytes = 0
		c.listener.countClosed(c)
	})
	return err
}

// stop takes the connection to its last state, and reports whether it had been started.
func (c *Conn) stop(ifSettingUp state) (started bool) {
	c.Lock()
	c.Fail(net.ErrClosed)
	started = c.handler != nil
	switch c.state {
	case settingUp:
		c.state = ifSettingUp
	case shakingHands:
		c.state = abandoned
	}
	c.Unlock()
	if started {
		<-c.done
	} else {
		c.disableKicks()
	}
	return started
}

func (c *Conn) closeQueues() (err error) {
	switch {
	case c.ownsPD:
		err = c.pd.Close()
	case c.qp != nil:
		err = c.qp.Close()
	}
	if c.cq != nil {
		err = cmp.Or(err, c.cq.Close())
	}
	return err
}
