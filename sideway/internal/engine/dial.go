package engine

import (
	"context"

	"github.com/rdma/rdma/sideway/cm"
)

// Resolve finds the device and the route to a "host:port", without a word to the peer.
func Resolve(ctx context.Context, cfg Config, address string) (*Conn, error) {
	return Dial(ctx, cfg, address, func(*Conn) error { return nil })
}

// Dial calls connect with a resolved Conn for each address of the host, until it succeeds or
// a program rejects the request. It closes those for which connect fails.
func Dial(ctx context.Context, cfg Config, address string, connect func(*Conn) error) (*Conn, error) {
	cfg, err := cfg.Complete()
	if err != nil {
		return nil, err
	}
	var c *Conn
	_, err = cfg.cm().DialFunc(ctx, address, func(id *cm.ID) error {
		c = newConn(id, cfg, nil)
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
