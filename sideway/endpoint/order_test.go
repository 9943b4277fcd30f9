package endpoint_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

func TestWhatIsReceivedBeforeEOFIsAPrefixOfWhatWasSent(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.Send(ctx, []byte("first")))
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, large))))
	require.NoError(t, a.Send(ctx, []byte("third")), "a copied send does not wait for the large one")

	require.NoError(t, b.Shutdown(ctx))
	requireMessage(t, b, []byte("first"))
	_, err := b.Recv(ctx, make([]byte, large))
	require.Equal(t, io.EOF, err)

	require.ErrorIs(t, next(t, q).Err, endpoint.ErrShutdown)
	<-a.Done()
	err = a.Close()
	require.ErrorIs(t, err, endpoint.ErrShutdown)
	require.ErrorContains(t, err, "dropped")
}

func TestCanceledSendLeavesTheMessagesBehindIt(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, large))))
	require.NoError(t, a.Send(ctx, []byte("second")))
	require.True(t, a.Cancel(1))
	require.ErrorIs(t, next(t, q).Err, context.Canceled)

	require.NoError(t, b.Shutdown(ctx))
	requireMessage(t, b, []byte("second"))
	require.NoError(t, a.Shutdown(ctx))
}

func TestMessageDoesNotOvertakeAnEarlierWrite(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	for _, size := range []int{64 << 10, 5 << 20} {
		want, target := pattern(size, size), make([]byte, size)
		require.NoError(t, a.Post(1, endpoint.Write(want, export(t, b, target))))
		require.NoError(t, a.Send(ctx, []byte("done")))
		requireMessage(t, b, []byte("done"))
		requireBytes(t, want, target)
		require.NoError(t, next(t, q).Err)
	}
}

func TestRevokedKeyIsAlwaysRefusedWithItsCause(t *testing.T) {
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	for round := range 20 {
		a, b, err := dial(ctx, endpoint.Config{}, l)
		require.NoError(t, err)
		mr, err := b.Export([]byte{1}, sideway.RemoteRead|sideway.RemoteWrite)
		require.NoError(t, err)
		require.NoError(t, mr.Close())
		// A caller that waits makes the peer quick to notice that its QP has stopped.
		waited := start(func() error { _, err := b.Recv(ctx, nil); return errors.Join(err, b.Close()) })

		op := endpoint.Read([]byte{0}, mr.Remote())
		if round%2 == 1 {
			op = endpoint.Write([]byte{0}, mr.Remote())
		}
		_, err = a.Do(ctx, op)
		requireRefused(t, a, err, fmt.Sprint("round ", round))
		require.Error(t, <-waited)
		require.NoError(t, a.Close())
	}
}

// The oldest is the first that a search finds, so it is the measure for the newest.
func TestCancelFindsTheNewestOperationAsQuicklyAsTheOldest(t *testing.T) {
	if !enginetest.OnSoft() {
		t.Skip("no device takes part in this")
	}
	const count = 30000
	type receiver interface {
		Post(uint64, endpoint.Op) error
		Cancel(uint64) bool
	}
	cfg, q := queued(endpoint.Config{})
	e, _ := pairOf(t, cfg, endpoint.Config{})
	for _, r := range []receiver{e, endpoint.NewSharedReceiver(q)} {
		cancelAll := func(id func(i uint64) uint64) time.Duration {
			var err error
			for i := range uint64(count) {
				err = errors.Join(err, r.Post(i, endpoint.Recv([]byte{})))
			}
			require.NoError(t, err)
			began := time.Now()
			for i := range uint64(count) {
				r.Cancel(id(i))
			}
			took := time.Since(began)
			done := make([]endpoint.Completion, count+1)
			require.Equal(t, count, q.Poll(done))
			require.Equal(t, id(0), done[0].ID)
			require.ErrorIs(t, done[0].Err, context.Canceled)
			return took
		}
		oldestFirst := cancelAll(func(i uint64) uint64 { return i })
		newestFirst := cancelAll(func(i uint64) uint64 { return count - 1 - i })
		require.Less(t, newestFirst, 50*oldestFirst)
	}
}
