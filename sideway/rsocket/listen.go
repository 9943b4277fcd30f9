package rsocket

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/rdma/rdma/sideway/internal/engine"
)

// Listener is a net.Listener over RDMA. It completes connections in the background, so a slow or
// silent dialer holds up no other. All its methods may be called concurrently.
type Listener struct {
	requests *engine.Listener
	acceptor *engine.Acceptor[*Conn]
	closing  sync.Once
}

var _ net.Listener = (*Listener)(nil)

// Listen listens on a "host:port", with the zero Config.
func Listen(address string) (*Listener, error) { return Config{}.Listen(context.Background(), address) }

// Listen listens on a "host:port". An empty host stands for every address of every device, and
// port 0 for a free port. The context bounds only the look-up of a name.
func (c Config) Listen(ctx context.Context, address string) (*Listener, error) {
	c, err := c.complete()
	if err != nil {
		return nil, setupError(ctx, "listen", err)
	}
	hostPort, _ := CutPrefix(address)
	requests, err := engine.Listen(ctx, c.engine(), hostPort)
	if err != nil {
		return nil, setupError(ctx, "listen", err)
	}
	l := &Listener{requests: requests}
	l.acceptor = engine.NewAcceptor(requests, engine.Protocol[*Conn]{
		Handshake: c.handshake,
		Discard:   (*Conn).discard,
	})
	l.acceptor.ServeInBackground()
	return l, nil
}

// handshake turns a request into a connection, or rejects it if its hello is wrong.
func (c Config) handshake(ctx context.Context, request *engine.Conn) (*Conn, error) {
	peer, err := parseHello(request.Peer().PrivateData)
	if err != nil {
		_ = request.Reject(nil) // fails only if the dialer has left
		return nil, err
	}
	conn, err := newConn(ctx, request, c)
	if err != nil {
		return nil, err
	}
	if err := request.Accept(ctx, conn.hello()); err != nil {
		return nil, err
	}
	return conn, conn.start(peer, acceptor)
}

// Addr returns the listener's Addr.
func (l *Listener) Addr() net.Addr { return Addr{l.requests.Addr()} }

// Stats returns the listener's statistics. It may be called after Close.
func (l *Listener) Stats() ListenerStats { return l.requests.Stats() }

// Accept waits for a connection, which is a *Conn.
func (l *Listener) Accept() (net.Conn, error) {
	conn, err := l.AcceptContext(context.Background())
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// AcceptContext is Accept that also ends with the context.
//
// If a dialer had to be refused for want of resources, such as locked memory, the error says so
// and is Temporary, like that of a TCP listener with no descriptor left. The listener still works.
func (l *Listener) AcceptContext(ctx context.Context) (*Conn, error) {
	conn, err := l.acceptor.Accept(ctx)
	if err == nil {
		return conn, nil
	}
	if l.acceptor.Err() == nil && !errors.Is(err, ctx.Err()) {
		err = temporaryError{err}
	}
	return nil, l.opError("accept", err)
}

type temporaryError struct{ error }

func (temporaryError) Temporary() bool { return true }
func (e temporaryError) Unwrap() error { return e.error }

func (l *Listener) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}

// Close frees the port, ends calls of Accept, and resets the connections that it has not given out.
func (l *Listener) Close() error {
	if l == nil {
		return nil
	}
	err := net.ErrClosed
	l.closing.Do(func() { err = l.acceptor.Close() })
	return l.opError("close", err)
}
