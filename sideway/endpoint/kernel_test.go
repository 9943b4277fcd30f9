//go:build rxe || model

package endpoint_test

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestAcrossALink(t *testing.T) {
	link := testbed.NewLink(t)
	const resend = 12 // after 17 ms, for the test's sake
	near := endpoint.Config{Source: link.A.Addr.String(), AckTimeout: resend}
	l, err := patient(endpoint.Config{AckTimeout: resend}).Listen(t.Context(), netip.AddrPortFrom(link.B.Addr, 0).String())
	require.NoError(t, err)
	defer l.Close()

	t.Run("that loses packets", func(t *testing.T) {
		served := start(func() error { return serve(t.Context(), l, echo) })
		c := dialServer(t, near, l.Addr().String())
		defer func() {
			_ = c.Shutdown(canceled()) // for a test that has failed, of which the server may know the cause
			require.NoError(t, <-served)
		}()
		link.SetLoss(2)
		defer link.SetLoss(0)
		c.suite(t)
		require.Positive(t, link.Dropped())
		t.Log(link.Dropped(), "packets were dropped")
	})

	t.Run("that loses packets of random scripts", func(t *testing.T) {
		l, err := patient(tight(endpoint.Config{AckTimeout: resend})).Listen(t.Context(), netip.AddrPortFrom(link.B.Addr, 0).String())
		require.NoError(t, err)
		defer l.Close()
		far, before := direct(t, &Actor{listener: l}), link.Dropped()
		link.SetLoss(2)
		defer link.SetLoss(0)
		for link.Dropped() == before {
			checkScripts(t, near, far, l.Addr().String())
		}
	})

	t.Run("that loses much of a long write", func(t *testing.T) {
		sidewaytest.Needs(t, sidewaytest.Retries) // by which alone progress within one request is seen
		near := near
		near.KeepAlive = endpoint.KeepAlive{Idle: 100 * time.Millisecond, Interval: 200 * time.Millisecond}
		a, b, err := dial(enginetest.Context(t), near, l)
		require.NoError(t, err)
		want, target := pattern(1, 256<<10), make([]byte, 256<<10)
		source, remote := registered(t, closeLater(t, a), want), export(t, closeLater(t, b), target)
		link.SetLoss(15)
		defer link.SetLoss(0)
		began := time.Now()
		_, err = a.Do(enginetest.Context(t), endpoint.Write(source, remote))
		require.NoError(t, err, "a connection that moves data is not dead")
		t.Log("one request took", time.Since(began), "where the keepalive allows a silence of 500ms")
		requireBytes(t, want, target)
	})

	t.Run("that is cut under a read with a deadline", func(t *testing.T) {
		near := near
		near.AckTimeout = 0
		a, b, err := dial(enginetest.Context(t), near, l)
		require.NoError(t, err)
		remote, mine := export(t, closeLater(t, b), pattern(1, large)), make([]byte, large)
		link.SetLoss(100)
		defer link.SetLoss(0)
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, closeLater(t, a).Read(ctx, mine, remote), context.DeadlineExceeded)
		link.SetLoss(0)
		await(t, a, func(s endpoint.State) bool { return s.Transmits == 0 })
		requireAlive(t, a, b)
		requireBytes(t, make([]byte, large), mine)
	})

	// On iWARP the device completes a send or write that has only reached its own TCP.
	t.Run("that is cut lets nothing succeed that has not arrived", func(t *testing.T) {
		near, q := queued(near)
		near.AckTimeout = 0
		a, b, err := dial(enginetest.Context(t), near, l)
		require.NoError(t, err)
		want, target := pattern(1, 200), make([]byte, 200)
		source, remote := registered(t, closeLater(t, a), want[100:]), export(t, closeLater(t, b), target)
		link.SetLoss(100)
		defer link.SetLoss(0)
		require.NoError(t, a.Post(1, endpoint.Write(want[:100], remote)))
		require.NoError(t, a.Post(2, endpoint.Write(source, remote.Range(100, 100)).Notify(7)))
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		early, err := q.Next(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded, "%+v", early)

		link.SetLoss(0)
		require.NoError(t, next(t, q).Err)
		require.NoError(t, next(t, q).Err)
		requireBytes(t, want, target)
	})

	t.Run("whose far host dies", func(t *testing.T) {
		near.KeepAlive = endpoint.KeepAlive{Idle: 50 * time.Millisecond, Interval: 500 * time.Millisecond}
		a, b, err := dial(enginetest.Context(t), near, l)
		require.NoError(t, err)
		closeLater(t, a)
		closeLater(t, b)
		link.SetLoss(100)
		defer link.SetLoss(0)
		_, err = a.Recv(enginetest.Context(t), nil)
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
	})
}

func TestMessageAboveThePortsLargestAndNothingLeftInTheKernel(t *testing.T) {
	exchange := func(size int) {
		a, b := pair(t)
		want := pattern(1, size)
		sent := start(func() error { return a.Send(enginetest.Context(t), want) })
		requireMessage(t, b, want)
		require.NoError(t, <-sent)
		require.NoError(t, a.Close())
		require.NoError(t, b.Close())
	}
	exchange(1) // librdmacm keeps a context from its first use on
	before := testbed.Resources(t, testbed.Device)
	exchange(8<<20 + 1)
	before.CMIDs++ // the listener, which closes with the test
	testbed.AwaitResources(t, testbed.Device, before)
}

func TestCloseWithWindowsBoundOnTheKernel(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	endpoint.TrustAllWindows(t)
	dev, err := sideway.Open(testbed.Device)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	pd, err := dev.AllocPD()
	require.NoError(t, err)
	pool, err := pd.AllocMR(large, endpoint.BufferAccess)
	require.NoError(t, err)
	cfg, q := queued(endpoint.Config{PD: pd, Linger: new(time.Duration(0))})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.Post(1, endpoint.Send(pool.All())))
	await(t, b, hasRendezvous)
	require.NoError(t, b.Read(t.Context(), []byte{0}, endpoint.StateOf(b).Rendezvous[0]), "through the window")
	require.NoError(t, a.Close())
	require.Error(t, next(t, q).Err)
	require.NoError(t, pool.Close())
}

// On a device that takes less inline data than we want, the search for its limit needs a descriptor too.
func TestDialWithFewDescriptorsSaysSo(t *testing.T) {
	testbed.RequireVM(t) // the model passes its doorbell pages as descriptors, which a NIC does not
	if !testbed.InOwnProcess(t) {
		return
	}
	l := listen(t, endpoint.Config{})
	require.NoError(t, l.Close())
	testbed.RequireShortageIsNamed(t, func() error {
		_, err := endpoint.Dial(t.Context(), l.Addr().String())
		if errors.Is(err, syscall.ECONNREFUSED) {
			return nil // the dial has got all that it needs on this side
		}
		return err
	})
}
