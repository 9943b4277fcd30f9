package engine_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

const depth = 8

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// counter is a protocol of empty messages, which it may echo.
type counter struct {
	*engine.Conn
	granted                          engine.Queues
	sends                            *sideway.Batch
	recvs                            *sideway.RecvBatch
	echo                             bool
	sending, received, flushed, goal int
	end                              error
}

func openCounter(ctx context.Context, conn *engine.Conn) (*counter, error) {
	granted, err := conn.Open(ctx, engine.Queues{Sends: depth, Recvs: depth, Inline: 256})
	if err != nil {
		return nil, err
	}
	c := &counter{Conn: conn, granted: granted, sends: conn.QP().Batch(), recvs: conn.QP().RecvBatch()}
	for range depth {
		c.recvs.Recv(0, sideway.Buffer{})
	}
	return c, c.recvs.Post()
}

func acceptCounter(ctx context.Context, request *engine.Conn) (*counter, error) {
	c, err := openCounter(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := c.Accept(ctx, []byte("answer")); err != nil {
		return nil, err
	}
	return c, c.Start(c)
}

func dialCounter(ctx context.Context, cfg engine.Config, l *engine.Listener) (c *counter, err error) {
	_, err = engine.Dial(ctx, cfg, l.Addr().String(), func(conn *engine.Conn) (err error) {
		c, err = openCounter(ctx, conn)
		if err != nil {
			return err
		}
		if err := c.Connect(ctx, []byte("request")); err != nil {
			return err
		}
		return c.Start(c)
	})
	return c, err
}

func (c *counter) send() {
	c.sending++
	c.sends.Send(0, sideway.Buffer{})
	if err := c.sends.Post(); err != nil {
		c.Fail(err)
	}
}

func (c *counter) Completed(done []sideway.Completion) {
	for i := range done {
		switch done[i].Opcode() {
		case sideway.OpUnknown:
			c.flushed++
		case sideway.OpSend, sideway.OpWrite:
			c.sending--
		case sideway.OpRecv:
			c.received++
			c.recvs.Recv(0, sideway.Buffer{})
			if err := c.recvs.Post(); err != nil {
				c.Fail(err)
			} else if c.echo {
				c.send()
			}
		}
	}
}

func (c *counter) InFlight() bool { return c.sending > 0 }

func (c *counter) Ended(err error) bool {
	c.end = err
	return false
}

func (c *counter) Ready() bool { return c.received >= c.goal || c.end != nil }

func (c *counter) locked(f func()) {
	c.Lock()
	defer c.Unlock()
	f()
}

func (c *counter) count() (received int) {
	c.locked(func() { received = c.received })
	return received
}

func (c *counter) awaitEnd() error {
	<-c.Done()
	return c.end
}

func listen(t *testing.T, cfg engine.Config) *engine.Listener {
	var address string
	if cfg.Device != nil {
		address = sidewaytest.HostPort(t, cfg.Device)
	} else {
		address = enginetest.Address(t)
	}
	l := must(engine.Listen(t.Context(), cfg, address))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func pair(t *testing.T, clientCfg, serverCfg engine.Config) (client, server *counter) {
	return pairAt(t, clientCfg, listen(t, serverCfg))
}

func pairAt(t *testing.T, clientCfg engine.Config, l *engine.Listener) (client, server *counter) {
	ctx := enginetest.Context(t)
	var accepting errgroup.Group
	accepting.Go(func() error {
		request, err := l.Next(ctx)
		if err == nil {
			server, err = acceptCounter(ctx, request)
		}
		return err
	})
	client, err := dialCounter(ctx, clientCfg, l)
	require.NoError(t, err)
	require.NoError(t, accepting.Wait())
	t.Cleanup(func() { require.NoError(t, errors.Join(client.Close(), server.Close())) })
	return client, server
}

// ownPair is a connection between two devices of the test's own, which work under testing/synctest.
type ownPair struct {
	client, server *counter
	near, far      *sidewaytest.Device
}

func newDevice(t *testing.T, shape sidewaytest.Shape) *sidewaytest.Device {
	dev := sidewaytest.NewDevice(t, shape)
	sidewaytest.CheckLeaks(t, dev.Device)
	return dev
}

// newOwnPair gives cfg to the client. The server has no keepalive, so it sends nothing by itself.
func newOwnPair(t *testing.T, cfg engine.Config) ownPair {
	return newShapedPair(t, cfg, sidewaytest.Shape{})
}

func newShapedPair(t *testing.T, cfg engine.Config, shape sidewaytest.Shape) ownPair {
	p := ownPair{near: newDevice(t, shape), far: newDevice(t, shape)}
	cfg.Device = p.near.Device
	p.client, p.server = pair(t, cfg, engine.Config{Device: p.far.Device, KeepAlive: engine.KeepAlive{Disable: true}})
	return p
}
