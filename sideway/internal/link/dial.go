package link

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/cm"
)

// defaultAckTimeout is 268 ms. Eight tries of it last as long as the default keepalive's probes,
// while with the connection manager's own, up to 2 s, one lost packet would pass for a death.
const defaultAckTimeout = qpstate.Timeout(16)

// Config describes connections. The zero value works.
type Config struct {
	// CM chooses the device, the source address and the backlog.
	CM        cm.Config
	KeepAlive KeepAlive
}

func (c Config) complete() (Config, error) {
	c.CM.AckTimeout = cmp.Or(c.CM.AckTimeout, defaultAckTimeout)
	var err error
	c.KeepAlive, err = c.KeepAlive.complete()
	return c, err
}

// Resolve finds the device and the route to a "host:port", without a word to the peer.
func Resolve(ctx context.Context, cfg Config, address string) (*Conn, error) {
	return Dial(ctx, cfg, address, func(*Conn) error { return nil })
}

// Dial calls connect with a resolved Conn for each address of the host, until it succeeds or
// a program rejects the request. It closes those for which connect fails.
func Dial(ctx context.Context, cfg Config, address string, connect func(*Conn) error) (*Conn, error) {
	cfg, err := cfg.complete()
	if err != nil {
		return nil, err
	}
	var c *Conn
	_, err = cfg.CM.DialFunc(ctx, address, func(id *cm.ID) error {
		c = newConn(id, cfg.KeepAlive)
		err := connect(c)
		if err != nil {
			_ = c.Close() // the first error says more
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Listener gives connection requests. All its methods may be called concurrently.
type Listener struct {
	cm        *cm.Listener
	keepAlive KeepAlive
}

// Listen listens on a "host:port". The context bounds only the look-up of a name.
func Listen(ctx context.Context, cfg Config, address string) (*Listener, error) {
	cfg, err := cfg.complete()
	if err != nil {
		return nil, err
	}
	l, err := cfg.CM.Listen(ctx, address)
	if err != nil {
		return nil, err
	}
	return &Listener{l, cfg.KeepAlive}, nil
}

// Next waits for a request, to Open and Accept, or to Reject. If Err is nil after a failure,
// the listener still works.
func (l *Listener) Next(ctx context.Context) (*Conn, error) {
	id, err := l.cm.Next(ctx)
	if err != nil {
		return nil, err
	}
	return newConn(id, l.keepAlive), nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.cm.Addr() }

// Err returns why the listener has ended, or nil.
func (l *Listener) Err() error { return l.cm.Err() }

// Close frees the port, and rejects the requests that Next has not given out.
func (l *Listener) Close() error { return l.cm.Close() }
