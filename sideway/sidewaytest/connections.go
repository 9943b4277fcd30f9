package sidewaytest

import (
	"context"
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
)

// IDPair returns two ids that are connected to each other, on the device of Open.
func IDPair(t testing.TB) (client, server *cm.ID) {
	t.Helper()
	dev := Open(t)
	return IDPairOn(t, dev, dev, cm.Config{})
}

// IDPairOn is IDPair on given devices. Both ends take cfg, but for its Device.
func IDPairOn(t testing.TB, clientDev, serverDev *sideway.Device, cfg cm.Config) (client, server *cm.ID) {
	t.Helper()
	clientCfg := cfg
	serverCfg := cfg
	clientCfg.Device = clientDev
	serverCfg.Device = serverDev
	clientCfg.Source = source(t, cfg.Source, clientDev, serverDev)
	listener, err := serverCfg.Listen(context.Background(), HostPort(t, serverDev))
	check(t, err)
	defer listener.Close()

	dial := func(ctx context.Context) (*cm.ID, error) {
		return clientCfg.Dial(ctx, listener.Addr().String(), cm.Params{})
	}
	accept := func(ctx context.Context) (*cm.ID, error) {
		id, err := listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		return id, id.Accept(ctx, cm.Params{})
	}
	return handshake(t, dial, accept, func(id *cm.ID) { check(t, id.Close()) })
}

// StreamPair returns two streams that are connected to each other, on the device of Open.
func StreamPair(t testing.TB) (client, server *rsocket.Conn) {
	t.Helper()
	dev := Open(t)
	return StreamPairOn(t, dev, dev, rsocket.Config{})
}

// StreamPairOn is StreamPair on given devices. Both ends take cfg, but for its Device.
func StreamPairOn(t testing.TB, clientDev, serverDev *sideway.Device, cfg rsocket.Config) (client, server *rsocket.Conn) {
	t.Helper()
	clientCfg := cfg
	serverCfg := cfg
	clientCfg.Device = clientDev
	serverCfg.Device = serverDev
	clientCfg.Source = source(t, cfg.Source, clientDev, serverDev)
	listener, err := serverCfg.Listen(context.Background(), HostPort(t, serverDev))
	check(t, err)
	defer listener.Close()

	dial := func(ctx context.Context) (*rsocket.Conn, error) {
		return clientCfg.Dial(ctx, listener.Addr().String())
	}
	return handshake(t, dial, listener.AcceptContext, func(c *rsocket.Conn) {
		// Both fail if the test has closed the stream, or broken it on purpose.
		_ = c.SetLinger(0)
		_ = c.Close()
	})
}

// EndpointPair returns two endpoints that are connected to each other, on the device of Open.
func EndpointPair(t testing.TB) (client, server *endpoint.Endpoint) {
	t.Helper()
	dev := Open(t)
	return EndpointPairOn(t, dev, dev, endpoint.Config{})
}

// EndpointPairOn is EndpointPair on given devices. Both ends take cfg, but for its Device.
func EndpointPairOn(t testing.TB, clientDev, serverDev *sideway.Device, cfg endpoint.Config) (client, server *endpoint.Endpoint) {
	t.Helper()
	clientCfg := cfg
	serverCfg := cfg
	clientCfg.Device = clientDev
	serverCfg.Device = serverDev
	clientCfg.Source = source(t, cfg.Source, clientDev, serverDev)
	listener, err := serverCfg.Listen(context.Background(), HostPort(t, serverDev))
	check(t, err)
	defer listener.Close()

	dial := func(ctx context.Context) (*endpoint.Endpoint, error) {
		return clientCfg.Dial(ctx, listener.Addr().String(), nil)
	}
	return handshake(t, dial, listener.Accept, func(e *endpoint.Endpoint) {
		// A Shutdown that runs out of time breaks the connection, so Close does not linger
		// for a peer that the test has silenced.
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		_ = e.Shutdown(ended)
		_ = e.Close()
	})
}

// source returns the local address to dial from, or "" to leave that to the routing table. Between two
// devices of one host, the table would choose the server's device.
func source(t testing.TB, given string, clientDev, serverDev *sideway.Device) string {
	t.Helper()
	if given != "" || clientDev.Name() == serverDev.Name() {
		return given
	}
	return HostPort(t, clientDev)
}

// handshake runs dial and accept at once. If one fails, it ends the other and fails the test. What they
// return is closed by closeEnd when the test ends.
func handshake[T any](t testing.TB, dial, accept func(context.Context) (*T, error), closeEnd func(*T)) (client, server *T) {
	t.Helper()
	limited, stop := context.WithTimeout(context.Background(), waitTimeout)
	defer stop()
	ctx, fail := context.WithCancelCause(limited)
	defer fail(nil)

	accepted := make(chan error)
	go func() {
		var err error
		server, err = accept(ctx)
		if err != nil {
			fail(err)
		}
		accepted <- err
	}()
	client, dialErr := dial(ctx)
	if dialErr != nil {
		fail(dialErr)
	}
	acceptErr := <-accepted

	for _, end := range []*T{server, client} {
		if end != nil {
			t.Cleanup(func() { closeEnd(end) })
		}
	}
	if dialErr != nil || acceptErr != nil {
		check(t, context.Cause(ctx)) // the error that came first
	}
	return client, server
}
