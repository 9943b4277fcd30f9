package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

type client struct {
	*endpoint.Endpoint
	table sideway.RemoteBuffer
}

func dial(ctx context.Context, cfg endpoint.Config, address string) (*client, error) {
	ep, err := cfg.Dial(ctx, address, nil)
	if err != nil {
		return nil, err
	}
	c := &client{Endpoint: ep}
	if err := c.table.UnmarshalBinary(ep.PeerData()); err != nil {
		return nil, errors.Join(fmt.Errorf("%s is no kv server: %w", address, err), ep.Close())
	}
	return c, nil
}

func (c *client) put(ctx context.Context, key string, value []byte) error {
	entry, err := newEntry(key, value)
	if err != nil {
		return err
	}
	if err := c.Send(ctx, entry); err != nil {
		return err
	}
	answer, err := c.RecvMessage(ctx)
	if len(answer) > 0 {
		return fmt.Errorf("the server says %q", answer)
	}
	return err
}

// get finds a value with RDMA reads. It tries again if it has read a slot while the server was changing it.
func (c *client) get(ctx context.Context, key string) (value []byte, err error) {
	read := reader(func(offset, length int) ([]byte, error) {
		p := make([]byte, length)
		return p, c.Read(ctx, p, c.table.Range(offset, length))
	})
	const tries = 10
	for range tries {
		_, value, err = read.find(key)
		if !errors.Is(err, errTorn) {
			break
		}
	}
	return value, err
}
