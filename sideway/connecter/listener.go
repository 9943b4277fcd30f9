package connecter

import (
	"context"
	"net"
	"strconv"
	"sync"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/internal/spell"
)

// Listener takes connections from any number of peers. It neither reads from nor writes to
// them, so no client can stall or stop it. All its methods may be called concurrently.
type Listener struct {
	inner    net.Listener
	cfg      Config
	accepted chan net.Conn

	closeOnce sync.Once
	closing   chan struct{}
	ended     chan struct{} // closed when run has returned
	err       error         // why run has returned
}

// Listen is Config.Listen with the zero Config.
func Listen(address string) (*Listener, error) { return Config{}.Listen(context.Background(), address) }

// Listen listens on TCP at "host:port". With no host it listens on every address, and with
// no port on DefaultPort; port 0 picks a free one. The context covers only this call.
func (cfg Config) Listen(ctx context.Context, address string) (*Listener, error) {
	var inner net.Listener
	host, port, err := readAddress(ctx, address)
	if err == nil {
		var plain net.ListenConfig
		plain.SetMultipathTCP(false) // since such sockets lose the zone of their address
		inner, err = plain.Listen(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(port)))
	}
	if err != nil {
		return nil, errors.Wrapf(err, "connecter: cannot listen on %s", spell.Quote(address))
	}
	return NewListener(inner, cfg), nil
}

// NewListener makes a Listener from one of any network, which it then owns.
func NewListener(inner net.Listener, cfg Config) *Listener {
	l := &Listener{inner: inner, cfg: cfg, accepted: make(chan net.Conn), closing: make(chan struct{}), ended: make(chan struct{})}
	go l.run()
	return l
}

// run accepts connections and passes them to Accept. It is a goroutine of its own because a
// net.Listener takes no context.
func (l *Listener) run() {
	defer close(l.ended)
	l.err = net.ErrClosed
	var retry backoff
	for {
		conn, err := l.inner.Accept()
		var temporary interface{ Temporary() bool }
		switch {
		case err == nil:
			retry = backoff{}
			select {
			case l.accepted <- conn:
			case <-l.closing:
				_ = conn.Close()
				return
			}
		case errors.As(err, &temporary) && temporary.Temporary(): // such as running out of descriptors
			if !retry.pause(l.closing) {
				return
			}
		default:
			l.err = err
			return
		}
	}
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() net.Addr { return l.inner.Addr() }

// Accept waits for the next client. Serve it on a goroutine of its own, or a silent one
// holds the others up for Config.Timeout. After Close the error matches net.ErrClosed.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	if ctx.Err() == nil {
		select {
		case conn := <-l.accepted:
			return Server(conn, l.cfg), nil
		case <-l.ended:
			return nil, errors.Wrap(l.err, "connecter: cannot accept")
		case <-ctx.Done():
		}
	}
	return nil, errors.Wrap(contextError(ctx), "connecter: cannot accept")
}

// Serve calls handle for each client, on a goroutine of its own, and closes the Conn when
// handle returns. When the context ends or the listener is closed, Serve ends the handlers'
// context, waits for them, and returns the error of Accept.
func (l *Listener) Serve(ctx context.Context, handle func(context.Context, *Conn)) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		c, err := l.Accept(ctx)
		if err != nil {
			return err
		}
		handlers.Go(func() {
			defer c.Close()
			handle(ctx, c)
		})
	}
}

// Close stops listening. Conns from Accept stay open. A second Close does nothing.
func (l *Listener) Close() (err error) {
	if l == nil {
		return nil
	}
	l.closeOnce.Do(func() {
		close(l.closing)
		err = errors.WithStack(l.inner.Close())
	})
	<-l.ended
	return err
}
