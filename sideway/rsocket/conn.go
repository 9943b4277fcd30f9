package rsocket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// ErrWouldBlock is what TryRead and TryWrite return, unwrapped, when they would have to wait.
var ErrWouldBlock = errors.New("rsocket: the call would block")

var (
	errWriteClosed = fmt.Errorf("%w: CloseWrite has been called", syscall.EPIPE)
	errPeerClosed  = fmt.Errorf("%w: the peer has closed the connection", syscall.EPIPE)
)

// Conn is a net.Conn over RDMA. Its errors are io.EOF, ErrWouldBlock, or a *net.OpError.
// All its methods may be called concurrently.
type Conn struct {
	rc            *engine.Conn // the reliable connection, which is also the lock of every field that is not constant or atomic
	local, remote Addr
	closed        atomic.Bool

	reading gate
	in      receiver
	_       cacheLine
	writing gate
	out     sender
	_       cacheLine

	sends      *sideway.Batch
	depth      int // of the send queue
	posted     int // requests in it, or in the batch
	inline     int
	words      *words // on iWARP
	linger     time.Duration
	peerClosed bool
	refused    bool  // the peer broke the protocol, and is no longer heard
	ended      error // set once the last completion has been taken
}

// cacheLine keeps the reader's words apart from the writer's.
type cacheLine [64]byte

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

// LocalAddr returns this end's Addr.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's Addr.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Stats returns the connection's statistics. It may be called after Close.
func (c *Conn) Stats() Stats { return c.rc.Stats() }

func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF || err == ErrWouldBlock { //nolint:errorlint // these two are never wrapped
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}

// locked runs f with the lock, unless the connection is closed, and wakes the calls that f has released.
func (c *Conn) locked(op string, f func() error) error {
	c.rc.Lock()
	defer c.rc.Unlock()
	if c.closed.Load() {
		return c.opError(op, net.ErrClosed)
	}
	defer c.rc.Wake()
	return c.opError(op, f())
}

// SetDeadline is SetReadDeadline and SetWriteDeadline.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.reading, &c.writing) }

// SetReadDeadline makes reads fail with os.ErrDeadlineExceeded from t on, those that are waiting
// too. Nothing is lost, and a later deadline lets them go on. The zero time is no deadline.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.reading) }

// SetWriteDeadline is SetReadDeadline for writes. One that fails has sent the bytes that it counts.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writing) }

func (c *Conn) setDeadline(t time.Time, gates ...*gate) error {
	return c.locked("set", func() error {
		for _, g := range gates {
			g.setDeadline(t)
		}
		return nil
	})
}

// SetNoDelay changes Config.NoDelay.
func (c *Conn) SetNoDelay(on bool) error {
	return c.locked("set", func() error {
		c.out.noDelay = on
		c.flush()
		return nil
	})
}

// SetLinger changes Config.Linger.
func (c *Conn) SetLinger(d time.Duration) error {
	return c.locked("set", func() error {
		err := engine.CheckLinger(d)
		if err == nil {
			c.linger = d
		}
		return err
	})
}

// SetKeepAlive changes Config.KeepAlive, and counts the silence anew.
func (c *Conn) SetKeepAlive(k KeepAlive) error {
	return c.locked("set", func() error { return c.rc.SetKeepAlive(k) })
}

// WaitReadable waits until a read would not block: no other is in progress, and there are bytes or
// the stream has ended or broken. It fails when the context ends, at the read deadline, and on Close.
func (c *Conn) WaitReadable(ctx context.Context) error { return c.await(ctx, &c.reading) }

// WaitWritable is WaitReadable for a write of at least one byte.
func (c *Conn) WaitWritable(ctx context.Context) error { return c.await(ctx, &c.writing) }

func (c *Conn) await(ctx context.Context, g *gate) error {
	g.queued.Add(1)
	defer g.queued.Add(-1)
	return c.locked("wait", func() error {
		if !c.rc.Wait((*passable)(g), ctx.Done()) {
			return ctx.Err()
		}
		return g.err()
	})
}

// CloseWrite ends the stream to the peer, whose Read returns io.EOF after all that was written.
// Later writes, and those that are waiting, fail with syscall.EPIPE. It does not wait.
func (c *Conn) CloseWrite() error {
	return c.locked("close", func() error {
		if c.out.stopped == nil {
			c.out.stop(errWriteClosed)
			c.out.farewell = msgShutdown
			c.transmit(true)
		}
		if c.peerClosed || c.in.eof && c.out.undelivered() == 0 {
			return nil
		}
		return c.rc.Err()
	})
}

// Close ends calls that are waiting, waits up to the linger time until the bytes that Write has
// taken are in the peer's memory, and frees the connection. The process may exit right after it.
//
// It fails if some bytes may not have arrived; the peer then never sees io.EOF in their place.
// That bytes have arrived does not mean that the peer has read them.
func (c *Conn) Close() error {
	if c == nil {
		return nil
	}
	var cause error
	if err := c.locked("close", func() error {
		c.closed.Store(true)
		c.reading.setDeadline(time.Time{})
		c.writing.setDeadline(time.Time{})
		c.out.stop(net.ErrClosed)
		c.rc.Wake()
		cause = c.sayFarewell()
		return nil
	}); err != nil {
		return err
	}
	err := c.rc.Close()
	c.rc.Lock()
	defer c.rc.Unlock()
	if lost := c.out.undelivered(); lost > 0 {
		err = fmt.Errorf("the last %d bytes may not have reached the peer: %w", lost, cause)
	}
	return c.opError("close", err)
}

// discard resets a connection that was never given to a caller, so there is nobody to tell of a failure.
func (c *Conn) discard() { _ = c.rc.Close() }

// closedPeerLinger bounds the wait for a peer that has closed. It may want our last credit, but
// may as well be gone, with its disconnect lost.
const closedPeerLinger = time.Second

// sayFarewell sends all that is left, and returns the reason if some of it should be lost.
func (c *Conn) sayFarewell() error {
	if c.linger > 0 {
		patience := min(c.linger, closedPeerLinger)
		if !c.peerClosed {
			patience, c.out.farewell = c.linger, msgDisconnect
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		c.transmit(true)
		c.rc.Wait((*flushed)(c), ctx.Done())
	}
	switch {
	case c.peerClosed:
		return errPeerClosed
	case c.rc.Err() != nil:
		return c.rc.Err()
	}
	return fmt.Errorf("%w: the linger time of %v has passed", syscall.ETIMEDOUT, c.linger)
}

// flushed is the condition that nothing is left to send.
type flushed Conn

func (c *flushed) Ready() bool {
	return c.rc.Err() != nil || c.posted == 0 && c.out.farewell == 0
}
