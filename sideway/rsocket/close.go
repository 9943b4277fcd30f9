package rsocket

import (
	"context"
	"fmt"
	"net"
	"syscall"
	"time"
)

var (
	errWriteClosed = fmt.Errorf("%w: CloseWrite has been called", syscall.EPIPE)
	errPeerClosed  = fmt.Errorf("%w: the peer has closed the connection", syscall.EPIPE)
)

// CloseWrite ends the stream to the peer, whose Read returns io.EOF after all that was written.
// Later writes, and those that are waiting, fail with syscall.EPIPE. It does not wait.
func (c *Conn) CloseWrite() error {
	return c.locked("close", func() error {
		if c.out.stopped == nil {
			c.out.stop(errWriteClosed)
			c.out.endMessage = msgShutdown
			c.transmit(atOnce)
		}
		if c.peerClosed || c.in.eof && c.undelivered() == 0 {
			return nil
		}
		return c.transport.Err()
	})
}

// Close ends calls that are waiting, waits up to the linger time until the bytes that Write has
// taken are in the peer's memory, and frees the connection. The process may exit right after it.
//
// It fails if some bytes may not have arrived; the peer then never sees io.EOF in their place.
// That bytes have arrived does not mean that the peer has read them. With a C peer on iWARP, only
// its own close shows that they have arrived, so Close waits for that.
func (c *Conn) Close() error {
	if c == nil {
		return nil
	}
	var cause error
	err := c.locked("close", func() error {
		c.closed.Store(true)
		c.reading.setDeadline(time.Time{})
		c.writing.setDeadline(time.Time{})
		c.out.stop(net.ErrClosed)
		c.transport.Wake()
		cause = c.finishSending()
		return nil
	})
	if err != nil {
		return err
	}
	err = c.transport.Close()
	c.transport.Lock()
	defer c.transport.Unlock()
	lost := c.undelivered()
	if lost > 0 {
		err = fmt.Errorf("the last %d bytes may not have reached the peer: %w", lost, cause)
	}
	return c.opError("close", err)
}

// undelivered counts the bytes that Write has taken, and that may not have reached the peer.
func (c *Conn) undelivered() uint64 {
	return max(c.out.unacknowledged(), c.out.unsent()+c.unconfirmed())
}

// discard resets a connection that was never given to a caller, so there is nobody to tell of a failure.
func (c *Conn) discard() { _ = c.transport.Close() }

// closedPeerLinger bounds the wait for a peer that has already closed. It may be waiting for our
// last credit, but it may also be gone, with its disconnect lost.
const closedPeerLinger = time.Second

// finishSending sends all that is left, and waits for it up to the linger time. It returns the
// cause to report in case some bytes have not arrived.
func (c *Conn) finishSending() error {
	if c.linger > 0 {
		timeout := c.linger
		if c.peerClosed {
			timeout = min(timeout, closedPeerLinger)
		} else {
			c.out.endMessage = msgDisconnect
		}
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		c.transmit(atOnce)
		c.transport.Wait((*allSent)(c), ctx.Done())
	}
	switch {
	case c.peerClosed:
		return errPeerClosed
	case c.transport.Err() != nil:
		return c.transport.Err()
	}
	return fmt.Errorf("%w: the linger time of %v has passed", syscall.ETIMEDOUT, c.linger)
}

// allSent is the condition that all messages have arrived, or that the connection is ending.
type allSent Conn

func (c *allSent) Ready() bool {
	return c.transport.Err() != nil || c.posted == 0 && c.out.endMessage == 0 && (*Conn)(c).unconfirmed() == 0
}
