package cm

import (
	"context"

	"github.com/rdma/rdma/sideway/internal/throttle"
)

// Dial connects to a "host:port", with the zero Config and Params.
func Dial(ctx context.Context, address string) (*ID, error) {
	return Config{}.Dial(ctx, address, Params{})
}

// Dial is Resolve and then Connect. It tries each address of the host until one answers.
func (c Config) Dial(ctx context.Context, address string, params Params) (*ID, error) {
	return c.DialFunc(ctx, address, func(id *ID) error { return id.Connect(ctx, params) })
}

// Resolve makes an id and finds the device and the route to a "host:port", without a word to the
// peer. The caller can then make its PD, CQs and QP on the id's Device, post receives, and Connect.
// It takes the first of the host's addresses that has a route.
func (c Config) Resolve(ctx context.Context, address string) (*ID, error) {
	return c.DialFunc(ctx, address, func(*ID) error { return nil })
}

// DialFunc is Dial with the caller's own last step: connect gets a resolved id for each address
// in turn, until it succeeds or a program rejects the request. Ids for which it fails are closed.
func (c Config) DialFunc(ctx context.Context, address string, connect func(*ID) error) (*ID, error) {
	infos, err := c.lookup(ctx, address, false)
	if err != nil {
		return nil, err
	}
	var first error
	for next, tries := 0, 1; next < len(infos); next++ {
		info := infos[next]
		var id *ID
		err := throttle.Do(ctx, nil, func() (err error) {
			id, err = c.NewID()
			return err
		})
		if err != nil {
			return nil, failure(opConnect, info.Destination, err)
		}
		if err = id.ResolveAddr(ctx, info.Source, info.Destination); err == nil {
			err = id.ResolveRoute(ctx)
		}
		if err == nil {
			err = connect(id)
		}
		if err == nil {
			return id, nil
		}
		_ = id.Close() // the step's error says more
		if ctx.Err() != nil || refusedByPeer(err) {
			return nil, err
		}
		if info.Source.Port() == 0 && tries < portTries && id.metTCPSocket(err) {
			tries++
			next-- // the same address again, from another port
			continue
		}
		if first == nil {
			first = err
		}
	}
	return nil, first
}
