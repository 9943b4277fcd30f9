//go:build !rxe && !model

package endpoint_test

import (
	"context"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests hold a software device back, to cancel what it has.

func TestCanceledTransferWaitsForTheDevice(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, far)
	const size = 6 << 20
	target := make([]byte, size)
	source, remote := registered(t, a, pattern(1, size)), export(t, b, target)

	release := dev.Hold()
	require.NoError(t, a.Post(1, endpoint.Write(source, remote).Notify(1)))
	require.True(t, a.Cancel(1))
	require.False(t, a.Cancel(1))
	require.Zero(t, q.Poll(make([]endpoint.Completion, 1)))
	release()
	require.ErrorIs(t, next(t, q).Err, context.Canceled)
	requireAlive(t, a, b)
	requireBytes(t, source.Bytes()[:4<<20], target[:4<<20])
	requireBytes(t, make([]byte, 2<<20), target[4<<20:])
}

func TestCancelBreaksTheConnectionAfterItsBound(t *testing.T) {
	for name, stuck := range map[string]func(a, b *endpoint.Endpoint) endpoint.Op{
		"write": func(a, b *endpoint.Endpoint) endpoint.Op {
			return endpoint.Write(registered(t, a, pattern(1, large)), export(t, b, make([]byte, large)))
		},
		"write that is posted in part": func(a, b *endpoint.Endpoint) endpoint.Op {
			return endpoint.Write(registered(t, a, make([]byte, 5<<20)), export(t, b, make([]byte, 5<<20)))
		},
		"send": func(a, _ *endpoint.Endpoint) endpoint.Op { return endpoint.Send(registered(t, a, pattern(1, large))) },
	} {
		t.Run(name, func(t *testing.T) {
			cfg, dev := onDevice(t, sidewaytest.Shape{})
			far, _ := onDevice(t, sidewaytest.Shape{})
			cfg.CancelTimeout = 20 * time.Millisecond
			cfg, q := queued(cfg)
			a, b := pairOf(t, cfg, far)
			op := stuck(a, b)
			defer dev.Hold()()
			require.NoError(t, a.Post(1, op))
			await(t, a, func(s endpoint.State) bool { return s.Requests > 0 })
			require.True(t, a.Cancel(1))
			require.ErrorIs(t, next(t, q).Err, syscall.ECONNABORTED)
			_, err := b.Recv(enginetest.Context(t), nil)
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
	}
}

func TestCanceledReceiveFinishesTheMessageThatItHasBegun(t *testing.T) {
	cfg, _ := onDevice(t, sidewaytest.Shape{})
	far, dev := onDevice(t, sidewaytest.Shape{})
	cfg, _ = queued(cfg)
	far, q := queued(far)
	a, b := pairOf(t, cfg, far)
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, pulled))))
	require.NoError(t, a.Post(2, endpoint.Send([]byte("after"))))
	await(t, b, func(s endpoint.State) bool { return s.Unexpected == 2 })

	release := dev.Hold()
	into := registered(t, b, make([]byte, pulled))
	require.NoError(t, b.Post(1, endpoint.Recv(into)))
	require.NoError(t, b.Post(2, endpoint.Recv(make([]byte, 5))))
	require.True(t, b.Cancel(1) && b.Cancel(2))
	require.Zero(t, q.Poll(make([]endpoint.Completion, 1)), "the small message must not overtake")
	release()
	for id, size := range []int{pulled, 5} {
		require.True(t, endpoint.Completion{ID: uint64(id + 1), Kind: endpoint.KindRecv, Endpoint: b, Len: size} == next(t, q))
	}
	requireBytes(t, pattern(1, pulled), into.Bytes())
}

func TestCanceledReadGivesNoNotice(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, far)
	release := dev.Hold()
	require.NoError(t, a.Post(1, endpoint.Read([]byte{0}, export(t, b, []byte{1})).Notify(1)))
	require.True(t, a.Cancel(1))
	release()
	require.ErrorIs(t, next(t, q).Err, context.Canceled)
	_, err := a.Do(t.Context(), endpoint.ReadBlocks(nil).Notify(2))
	require.NoError(t, err)
	value, err := b.RecvNotice(enginetest.Context(t))
	require.NoError(t, err)
	require.EqualValues(t, 2, value)
}

func TestCanceledSharedReceiveThatIsStuckBreaksOnlyItsConnection(t *testing.T) {
	for _, posts := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			cfg, _ := onDevice(t, sidewaytest.Shape{})
			far, dev := onDevice(t, sidewaytest.Shape{})
			cfg, _ = queued(cfg)
			q := new(endpoint.CompletionQueue)
			shared := endpoint.NewSharedReceiver(q)
			far.Bindings.Shared, far.CancelTimeout = shared, 20*time.Millisecond
			a, b := pairOf(t, cfg, far)
			other, _ := pairOf(t, cfg, far)
			gone, itsPeer := pairOf(t, cfg, far)
			require.NoError(t, a.Post(1, endpoint.Send(pattern(1, pulled))))
			await(t, b, hasRendezvous)
			for _, e := range []*endpoint.Endpoint{gone, other} {
				require.NoError(t, e.Send(t.Context(), []byte(e.LocalAddr().String())))
			}
			require.NoError(t, itsPeer.Close(), "which drops its message")

			release, recv := dev.Hold(), endpoint.Recv(registered(t, b, make([]byte, pulled)))
			var done endpoint.Completion
			if posts {
				require.NoError(t, shared.Post(1, recv))
				require.True(t, shared.Cancel(1))
				done = next(t, q)
			} else {
				ctx, cancel := context.WithCancel(t.Context())
				received := start(func() (err error) { _, done.Endpoint, err = shared.Do(ctx, recv); return err })
				await(t, b, hasReceive)
				cancel()
				done.Err = <-received
			}
			release()
			require.ErrorIs(t, done.Err, syscall.ECONNABORTED)
			require.Same(t, b, done.Endpoint)
			got := make([]byte, 64)
			n, _, err := shared.Recv(enginetest.Context(t), got)
			require.NoError(t, err)
			require.Equal(t, other.LocalAddr().String(), string(got[:n]))
		})
	}
}
