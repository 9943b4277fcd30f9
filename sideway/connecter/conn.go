package connecter

import (
	"context"
	"crypto/tls"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
)

// reasonTimeout bounds the time to send the reason for a failure to the peer, or to read the peer's.
const reasonTimeout = 500 * time.Millisecond

// Conn is a connection to one peer, over which queue pairs are set up. It takes one call at
// a time, besides Close. The first call that fails closes it.
type Conn struct {
	conn      net.Conn
	cfg       Config
	listening bool // this side sends first
	closed    atomic.Bool

	callMu       sync.Mutex // held for the length of a call; it guards what follows
	failed       error      // why the Conn was closed, if not by Close
	partialWrite bool       // a write stopped within a frame, so no other frame can follow
}

// Server makes the listening side of a Conn from a connection, which it then owns.
func Server(conn net.Conn, cfg Config) *Conn {
	if conn != nil && cfg.TLS != nil {
		conn = tls.Server(conn, cfg.TLS)
	}
	return &Conn{conn: conn, cfg: cfg, listening: true}
}

// Client makes the dialing side of a Conn from a connection, which it then owns.
func Client(conn net.Conn, cfg Config) *Conn {
	if conn != nil && cfg.TLS != nil {
		conn = tls.Client(conn, cfg.TLS)
	}
	return &Conn{conn: conn, cfg: cfg}
}

// NetConn returns the connection underneath, a *tls.Conn if Config.TLS is set. It tells who
// the peer is, and between calls it can carry messages of your own: a Conn never reads
// ahead. Calls may clear its deadlines.
func (c *Conn) NetConn() net.Conn { return c.conn }

// Close closes the connection, and ends a call in progress. Queue pairs stay connected.
// A second Close does nothing.
func (c *Conn) Close() error {
	if c == nil || c.conn == nil || c.closed.Swap(true) {
		return nil
	}
	return errors.WithStack(c.conn.Close())
}

// Abort is Close that first tells the peer why, for a failure between calls: the peer's
// next call returns a *PeerError with the reason.
func (c *Conn) Abort(reason error) {
	if reason == nil {
		reason = errors.New("no reason given")
	}
	_ = c.call("go on with", func() error { return reason })
	_ = c.Close()
}

// SendBuffer gives the peer, which calls RecvBuffer, the key to a range of memory. It
// does not wait for an answer.
func (c *Conn) SendBuffer(ctx context.Context, buf sideway.RemoteBuffer) error {
	return c.call("send a buffer to", func() error { return c.sendBuffer(ctx, buf) })
}

// RecvBuffer takes the buffer of the peer's SendBuffer.
func (c *Conn) RecvBuffer(ctx context.Context) (buf sideway.RemoteBuffer, err error) {
	err = c.call("receive a buffer from", func() (err error) {
		buf, err = receive[sideway.RemoteBuffer](ctx, c, kindBuffer)
		return err
	})
	return buf, err
}

// SwapBuffers sends one buffer and receives the peer's. The listening side sends first.
func (c *Conn) SwapBuffers(ctx context.Context, local sideway.RemoteBuffer) (remote sideway.RemoteBuffer, err error) {
	err = c.call("swap buffers with", func() error {
		return c.inTurn(
			func() error { return c.sendBuffer(ctx, local) },
			func() (err error) {
				remote, err = receive[sideway.RemoteBuffer](ctx, c, kindBuffer)
				return err
			})
	})
	return remote, err
}

func (c *Conn) sendBuffer(ctx context.Context, buf sideway.RemoteBuffer) error {
	if err := buf.Err(); err != nil {
		return err
	}
	return send(ctx, c, buf)
}

// inTurn sends and receives, in that order on the listening side and in the other on the dialing
// side. If both sides wrote at once, they would block on a connection that has no buffer.
func (c *Conn) inTurn(send, receive func() error) error {
	first, second := receive, send
	if c.listening {
		first, second = send, receive
	}
	if err := first(); err != nil {
		return err
	}
	return second()
}

// call runs one exchange. After a failure the two sides no longer agree on which frame comes next,
// so it tells the peer why, and closes the Conn.
func (c *Conn) call(op string, exchange func() error) error {
	if c == nil || c.conn == nil {
		return errors.New("connecter: the Conn has no connection; get one from Dial or Accept")
	}
	wrap := func(err error) error { return errors.Wrapf(err, "connecter: cannot %s %v", op, c.conn.RemoteAddr()) }
	if !c.callMu.TryLock() {
		return wrap(errors.New("another call is in progress; a Conn takes one at a time"))
	}
	defer c.callMu.Unlock()
	switch {
	case c.failed != nil:
		return wrap(errors.Wrap(c.failed, "an earlier failure closed the connection"))
	case c.closed.Load():
		return wrap(net.ErrClosed)
	}
	err := exchange()
	if err != nil {
		c.failed = err
		c.sendReason(err)
		_ = c.Close()
	}
	return wrap(err)
}

// sendReason sends an error frame, if the connection can still carry one.
func (c *Conn) sendReason(reason error) {
	if c.partialWrite || c.closed.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), reasonTimeout)
	defer cancel()
	frame, err := encodeFrame(statusFrame{Error: new(printable(reason.Error()))})
	if err == nil {
		_ = c.write(ctx, frame) // the call has failed in any case
	}
}

// send writes one frame.
func send[T any](ctx context.Context, c *Conn, v T) error {
	frame, err := encodeFrame(v)
	if err != nil {
		return err
	}
	err = c.write(ctx, frame)
	if err == nil || ctx.Err() != nil || errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	// A peer that gave up and closed has left its reason, which says more than "broken pipe".
	ctx, cancel := context.WithTimeout(ctx, reasonTimeout)
	defer cancel()
	_, reason := receive[statusFrame](ctx, c, kindReady)
	if errors.As(reason, new(*PeerError)) {
		return reason
	}
	return err
}

// receive reads one frame, which must be of the wanted kind.
func receive[T any](ctx context.Context, c *Conn, want kind) (v T, err error) {
	var body []byte
	err = c.doIO(ctx, func() (err error) {
		body, err = readFrame(c.conn)
		return err
	})
	if err != nil {
		return v, err
	}
	v, err = decodeFrame[T](body, want)
	if errors.As(err, new(*PeerError)) {
		_ = c.Close() // so that call sends no reason back
	}
	return v, err
}

func (c *Conn) write(ctx context.Context, frame []byte) error {
	return c.doIO(ctx, func() error {
		n, err := c.conn.Write(frame)
		c.partialWrite = err != nil && n > 0
		return errors.WithStack(err)
	})
}

// doIO runs a read or write. When the context ends or Config.Timeout has passed, it interrupts that
// by setting a deadline in the past.
func (c *Conn) doIO(ctx context.Context, io func() error) error {
	if ctx.Err() != nil {
		return contextError(ctx)
	}
	ctx, cancel := c.cfg.withTimeout(ctx)
	defer cancel()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		if c.conn.SetDeadline(time.Unix(1, 0)) != nil {
			_ = c.conn.Close() // some connections, such as SSH channels, have no deadlines
		}
	})
	err := io()
	if !stop() {
		<-interrupted
		_ = c.conn.SetDeadline(time.Time{})
		if err != nil {
			return contextError(ctx)
		}
	}
	if err != nil && c.closed.Load() {
		return errors.WithStack(net.ErrClosed)
	}
	return err
}
