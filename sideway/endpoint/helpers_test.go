package endpoint_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const (
	eager = endpoint.DefaultEagerLimit
	// A []byte of each of these sizes takes another way.
	large   = 3 * eager // pushed
	pulled  = endpoint.DefaultRecvBuffer + 1
	inPlace = endpoint.CopyLimit + 1
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		if err := playRole(role); err != nil {
			log.Fatal(err)
		}
		os.Exit(0)
	}
	// The command line overrides these.
	checks := map[bool]string{true: "100", false: "6"}[enginetest.OnSoft()]
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true"), flag.Set("rapid.checks", checks)); err != nil {
		log.Fatal(err)
	}
	enginetest.Main(m)
}

// patient keeps a loaded machine from passing for a dead peer. The keepalive still ends well within
// a test's patience, since nothing else tells of a peer whose disconnect was lost.
func patient(cfg endpoint.Config) endpoint.Config {
	if cfg.KeepAlive == (endpoint.KeepAlive{}) {
		cfg.KeepAlive.Count = 20
	}
	if cfg.CancelTimeout == 0 {
		cfg.CancelTimeout = enginetest.Patience
	}
	if cfg.Linger == nil {
		cfg.Linger = new(enginetest.Patience)
	}
	return cfg
}

func listen(t testing.TB, cfg endpoint.Config) *endpoint.Listener {
	address := enginetest.Address(t)
	if cfg.Device != nil {
		address = sidewaytest.HostPort(t, cfg.Device)
	}
	l, err := patient(cfg).Listen(enginetest.Context(t), address)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

// closeLater ends an endpoint with the test, whatever is pending on it.
func closeLater(t testing.TB, e *endpoint.Endpoint) *endpoint.Endpoint {
	t.Cleanup(func() {
		_ = e.Shutdown(canceled()) // which breaks it
		require.NoError(t, e.Close())
	})
	return e
}

// dial connects to l, and returns both ends.
func dial(ctx context.Context, cfg endpoint.Config, l *endpoint.Listener) (client, server *endpoint.Endpoint, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	accepted := start(func() (err error) {
		if server, err = l.Accept(ctx); err != nil {
			cancel()
		}
		return err
	})
	if client, err = patient(cfg).Dial(ctx, l.Addr().String(), nil); err != nil {
		cancel()
		return nil, nil, errors.Join(err, <-accepted)
	}
	err = <-accepted
	return client, server, err
}

func pairOf(t testing.TB, clientCfg, serverCfg endpoint.Config) (client, server *endpoint.Endpoint) {
	client, server, err := dial(enginetest.Context(t), clientCfg, listen(t, serverCfg))
	require.NoError(t, err)
	return closeLater(t, client), closeLater(t, server)
}

func pair(t testing.TB) (client, server *endpoint.Endpoint) {
	return pairOf(t, endpoint.Config{}, endpoint.Config{})
}

// queued returns a Config whose endpoints complete on a new queue.
func queued(cfg endpoint.Config) (endpoint.Config, *endpoint.CompletionQueue) {
	q := new(endpoint.CompletionQueue)
	cfg.Bindings.Transmit, cfg.Bindings.Receive = q, q
	return cfg, q
}

func next(t testing.TB, q *endpoint.CompletionQueue) endpoint.Completion {
	t.Helper()
	c, err := q.Next(enginetest.Context(t))
	require.NoError(t, err)
	return c
}

func nextEvent(t testing.TB, q *endpoint.EventQueue, want endpoint.EventType) endpoint.Event {
	t.Helper()
	event, err := q.Next(enginetest.Context(t))
	require.NoError(t, err)
	require.Equal(t, want, event.Type, "%v", event.Err)
	return event
}

func start(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

func canceled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func await(t testing.TB, e *endpoint.Endpoint, reached func(endpoint.State) bool) endpoint.State {
	t.Helper()
	require.Eventually(t, func() bool { return reached(endpoint.StateOf(e)) }, enginetest.Patience, time.Millisecond)
	return endpoint.StateOf(e)
}

func hasRendezvous(s endpoint.State) bool { return len(s.Rendezvous) > 0 }
func isSteady(s endpoint.State) bool      { return !s.Resizing }
func hasReceive(s endpoint.State) bool    { return s.Receives > 0 }

var noise = func() []byte {
	p := make([]byte, 1<<17+7)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p) // never fails
	return p
}()

// pattern returns bytes that differ for each seed, and that no power of two repeats.
func pattern(seed, size int) []byte {
	p := make([]byte, size)
	for n := copy(p, noise[seed*31%len(noise):]); n < size; {
		n += copy(p[n:], noise)
	}
	return p
}

func requireBytes(t require.TestingT, want, got []byte) {
	require.Equal(t, len(want), len(got), "length")
	if bytes.Equal(want, got) {
		return
	}
	first, last := 0, len(want)-1
	for want[first] == got[first] {
		first++
	}
	for want[last] == got[last] {
		last--
	}
	require.Failf(t, "wrong bytes", "%d to %d of %d differ, and start with %x", first, last, len(want), got[first:min(first+16, last+1)])
}

func requireMessage(t testing.TB, e *endpoint.Endpoint, want []byte) {
	t.Helper()
	got, err := e.RecvMessage(enginetest.Context(t))
	require.NoError(t, err)
	requireBytes(t, want, got)
}

// requireAlive passes a small and a large message.
func requireAlive(t testing.TB, from, to *endpoint.Endpoint) {
	t.Helper()
	ctx := enginetest.Context(t)
	for _, size := range []int{5, large} {
		sent := start(func() error { return from.Send(ctx, pattern(size, size)) })
		requireMessage(t, to, pattern(size, size))
		require.NoError(t, <-sent)
	}
}

// whole is registered for a whole region, to which alone Soft-RoCE binds a window.
func whole(t testing.TB, e *endpoint.Endpoint, p []byte) sideway.Buffer {
	mr, err := e.Register(p)
	require.NoError(t, err)
	return mr.All()
}

func registered(t testing.TB, e *endpoint.Endpoint, p []byte) sideway.Buffer {
	mr, err := e.Alloc(len(p) + 2)
	require.NoError(t, err)
	copy(mr.Bytes()[1:], p)
	return mr.Range(1, len(p))
}

func export(t testing.TB, e *endpoint.Endpoint, p []byte) sideway.RemoteBuffer {
	mr, err := e.Export(p, sideway.RemoteRead|sideway.RemoteWrite)
	require.NoError(t, err)
	return mr.Remote()
}

// requireRefused checks the error of a read or write whose key or range the peer's device has
// refused. An iWARP device gives no such completion: it only ends the connection.
func requireRefused(t *testing.T, e *endpoint.Endpoint, err error, name string) {
	t.Helper()
	require.ErrorIs(t, err, syscall.ECONNRESET, name)
	if e.Device().Transport() != sideway.TransportIWARP {
		require.ErrorAs(t, err, new(*sideway.CompletionError), name)
	}
}
