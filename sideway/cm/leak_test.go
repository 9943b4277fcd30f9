package cm_test

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var cycles = flag.Int("cycles", 1000, "connections in each leak test")

func descriptors() int {
	open, _ := os.ReadDir("/dev/fd") // Windows has none to count
	return len(open)
}

// checkKernel is set where the kernel's objects can be counted. It returns the check against the present count.
var checkKernel = func(*testing.T) func() { return func() {} }

// requireNoLeak runs connect, and checks that it leaves no goroutine, descriptor or object of the
// kernel's. It tells connect how long one connection takes.
func requireNoLeak(t *testing.T, connect func(t *testing.T, server netip.AddrPort, span time.Duration)) {
	var span time.Duration
	t.Run("warm up", func(t *testing.T) { // librdmacm keeps a context from its first use on
		server := serveHere(t, cm.Config{})
		require.NoError(t, cycle(server, patience, false))
		start := time.Now()
		require.NoError(t, cycle(server, patience, false))
		span = time.Since(start)
	})
	goleak.VerifyNone(t)
	before, sameInKernel := descriptors(), checkKernel(t)
	t.Run("cycles", func(t *testing.T) { connect(t, serveHere(t, cm.Config{}), span) })
	goleak.VerifyNone(t)
	assert.Equal(t, before, descriptors())
	sameInKernel()
}

const workers = 4

func TestConnectionsMadeAndClosedLeakNothing(t *testing.T) {
	requireNoLeak(t, func(t *testing.T, server netip.AddrPort, _ time.Duration) {
		var g errgroup.Group
		g.SetLimit(workers)
		for range *cycles {
			g.Go(func() error { return cycle(server, patience, false) })
		}
		require.NoError(t, g.Wait())
	})
}

func TestCancelledAndClosedConnectionsLeakNothing(t *testing.T) {
	requireNoLeak(t, func(t *testing.T, server netip.AddrPort, span time.Duration) {
		var g errgroup.Group
		g.SetLimit(workers)
		outcomes := make([]error, *cycles)
		for i := range outcomes {
			g.Go(func() error {
				// From the first step to beyond the last, and now and then not at all.
				after := rand.N(span<<rand.N(workers) + 1)
				if i%8 == 0 {
					after = patience
				}
				outcomes[i] = cycle(server, after, i%2 == 1)
				return nil
			})
		}
		require.NoError(t, g.Wait())
		interrupted := 0
		for _, err := range outcomes {
			if err != nil {
				interrupted++
				require.True(t, errors.Is(err, context.Canceled) || errors.Is(err, net.ErrClosed), "%+v", err)
			}
		}
		assert.Positive(t, interrupted)
		assert.Less(t, interrupted, len(outcomes))
		t.Logf("%d of %d cycles were interrupted", interrupted, len(outcomes))
	})
}

// cycle connects, pings and closes, unless a cancellation or a Close comes first.
func cycle(server netip.AddrPort, after time.Duration, byClose bool) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	id := must(cm.Config{}.NewID())
	defer func() { check(id.Close()) }()
	defer time.AfterFunc(after, func() {
		if byClose {
			check(id.Close())
		} else {
			cancel()
		}
	}).Stop()
	var mr *sideway.MR
	for _, step := range []func() error{
		func() error { return id.ResolveAddr(ctx, netip.AddrPort{}, server) },
		func() error { return id.ResolveRoute(ctx) },
		func() error { return id.Connect(ctx, cm.Params{}) },
		func() (err error) { mr, err = id.RegisterMessages(make([]byte, 8)); return err },
		func() error { return id.PostRecv(1, mr.Range(4, 4)) },
		func() error { return id.PostSend(2, mr.Range(0, 4)) },
		func() error { _, err := id.WaitRecv(ctx); return err },
		id.Disconnect,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func TestIdleConnectionsCostNoGoroutineOrDescriptor(t *testing.T) {
	const count = 40
	l := listen(t, cm.Config{})
	var clients, servers []*cm.ID
	told := make(chan struct{})
	var goroutines, files int
	for i := range count {
		client := resolve(t, cm.Config{}, l.Addr())
		server, connected := request(t, l, client, cm.Params{})
		require.NoError(t, server.Accept(patient(t), cm.Params{}))
		require.NoError(t, connected())
		context.AfterFunc(server.Context(), func() { told <- struct{}{} })
		clients, servers = append(clients, client), append(servers, server)
		if i == 0 {
			goroutines, files = runtime.NumGoroutine(), descriptors()
		}
	}
	assert.Less(t, runtime.NumGoroutine(), goroutines+count/4) // a few may be on their way out
	assert.LessOrEqual(t, descriptors(), files)
	for i, client := range clients {
		require.NoError(t, client.Close())
		<-told
		require.ErrorIs(t, servers[i].Err(), cm.ErrDisconnected)
	}
}

func TestListenerCanCloseAmidRequests(t *testing.T) {
	// iWARP's connection manager drops a request that meets the close, without a word to the dialer.
	// That ends by the device's timeout, so the test takes fewer chances there.
	rounds, mayDrop := 10, sidewaytest.Open(t).Transport() == sideway.TransportIWARP
	if mayDrop {
		rounds = 2
	}
	for range rounds {
		l := listen(t, cm.Config{})
		var g errgroup.Group
		for range 4 {
			g.Go(func() error {
				id, err := cm.Dial(patient(t), l.Addr().String())
				switch {
				case err == nil:
					return errors.Join(errors.New("connected, though nobody accepts"), id.Close())
				case errors.As(err, new(*cm.RejectError)):
					return nil
				case mayDrop && (errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EINVAL)):
					return nil
				}
				return err
			})
		}
		first := keep(l.Next(patient(t)))(t)
		g.Go(l.Close)
		g.Go(first.Close)
		require.NoError(t, l.Close())
		require.NoError(t, g.Wait())
	}
}
