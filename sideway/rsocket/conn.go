package rsocket

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// ErrWouldBlock is what TryRead and TryWrite return, unwrapped, when they would have to wait.
var ErrWouldBlock = errors.New("rsocket: the call would block")

// Conn is a net.Conn over RDMA. Its errors are io.EOF, ErrWouldBlock, or a *net.OpError.
// All its methods may be called concurrently.
type Conn struct {
	// transport is the RC connection under the stream. It is also the lock of every field that is
	// not constant or atomic.
	transport     *engine.Conn
	local, remote Addr
	closed        atomic.Bool

	reading semaphore
	in      receiver
	_       cacheLine
	writing semaphore
	out     sender
	_       cacheLine

	sends     *sideway.Batch
	recvs     *sideway.RecvBatch
	posted    int // the messages in the send queue, or in the batch
	maxPosted int
	maxInline int
	iwarp     *iwarpState // nil on other transports
	linger    time.Duration

	peerClosed        bool  // it has sent msgDisconnect
	peerBrokeProtocol bool  // so its further messages are ignored
	ended             error // why the connection has ended; set after the last completion
}

// cacheLine is padding, so that the reader and the writer do not share a cache line.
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
func (c *Conn) Stats() Stats { return c.transport.Stats() }

func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF || err == ErrWouldBlock { //nolint:errorlint // these two are never wrapped
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}

// locked runs f with the lock, unless the connection is closed, and wakes the calls that f has released.
func (c *Conn) locked(op string, f func() error) error {
	c.transport.Lock()
	defer c.transport.Unlock()
	if c.closed.Load() {
		return c.opError(op, net.ErrClosed)
	}
	defer c.transport.Wake()
	return c.opError(op, f())
}

// SetDeadline is SetReadDeadline and SetWriteDeadline.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.reading, &c.writing) }

// SetReadDeadline makes reads fail with os.ErrDeadlineExceeded from t on, those that are waiting
// too. Nothing is lost, and a later deadline lets them go on. The zero time is no deadline.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.reading) }

// SetWriteDeadline is SetReadDeadline for writes. One that fails has sent the bytes that it counts.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writing) }

func (c *Conn) setDeadline(t time.Time, directions ...*semaphore) error {
	return c.locked("set", func() error {
		for _, direction := range directions {
			direction.setDeadline(t)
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
	return c.locked("set", func() error { return c.transport.SetKeepAlive(k) })
}

// WaitReadable waits until a read would not block: no other is in progress, and there are bytes or
// the stream has ended or broken. It fails when the context ends, at the read deadline, and on Close.
func (c *Conn) WaitReadable(ctx context.Context) error { return c.await(ctx, &c.reading) }

// WaitWritable is WaitReadable for a write of at least one byte.
func (c *Conn) WaitWritable(ctx context.Context) error { return c.await(ctx, &c.writing) }

func (c *Conn) await(ctx context.Context, direction *semaphore) error {
	direction.waiters.Add(1)
	defer direction.waiters.Add(-1)
	return c.locked("wait", func() error {
		if !c.transport.Wait((*wouldNotBlock)(direction), ctx.Done()) {
			return ctx.Err()
		}
		return direction.err()
	})
}
