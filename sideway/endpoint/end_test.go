//go:build !rxe && !model

package endpoint_test

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests end connections on software devices of their own.

func TestEndIsNotOrderlyWhileAMessageIsUnacknowledged(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	a, b := pairOf(t, cfg, far)
	ctx := enginetest.Context(t)
	defer dev.Hold()()
	require.NoError(t, a.Send(ctx, []byte("never leaves")))
	left := start(func() error { return b.Shutdown(ctx) })
	_, err := a.Recv(ctx, nil)
	require.ErrorIs(t, err, io.EOF)

	require.ErrorIs(t, a.Shutdown(canceled()), syscall.ECONNABORTED)
	require.ErrorIs(t, <-left, syscall.ECONNRESET)
}

func TestPeersShutdownSetsNoDeadlineForASend(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	cfg.CancelTimeout = time.Nanosecond
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, far)
	ctx := enginetest.Context(t)
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, inPlace))))
	await(t, b, hasRendezvous)

	release := dev.Hold()
	left := start(func() error { return b.Shutdown(ctx) })
	_, err := a.Recv(ctx, nil)
	require.ErrorIs(t, err, io.EOF)
	require.Never(t, func() bool { return a.Err() != nil }, 50*time.Millisecond, 5*time.Millisecond)
	requireMessage(t, b, pattern(1, inPlace))
	release()
	require.NoError(t, next(t, q).Err)
	require.NoError(t, <-left)
}

//sidewayvet:ignore uncheckedstatus Any outcome will do.
func TestCloseShutdownAndCancelMayRaceWithAnything(t *testing.T) {
	cfg, _ := onDevice(t, sidewaytest.Shape{})
	l := listen(t, tight(cfg))
	for round := range 40 {
		ctx := enginetest.Context(t)
		near, q := queued(tight(cfg))
		a, b, err := dial(ctx, near, l)
		require.NoError(t, err)
		remote, inWindow := export(t, b, make([]byte, large)), registered(t, a, pattern(1, large))
		var calls sync.WaitGroup
		var count atomic.Uint64
		busy := make(chan struct{})
		untilItFails := func(call func() error) {
			calls.Go(func() {
				for call() == nil {
					if count.Add(1) == uint64(1+7*round) {
						close(busy)
					}
				}
			})
		}
		for _, e := range []*endpoint.Endpoint{a, b} {
			untilItFails(func() error { return e.Send(ctx, pattern(1, 10)) })
			untilItFails(func() error { return e.Send(ctx, pattern(1, large)) })
			untilItFails(func() error { _, err := e.RecvMessage(ctx); return err })
		}
		untilItFails(func() error { return a.Write(ctx, pattern(1, large), remote) })
		var id uint64
		untilItFails(func() error {
			if err := a.Post(id, endpoint.Send(inWindow)); err != nil {
				return err
			}
			a.Cancel(id)
			done, err := q.Next(ctx)
			assert.NoError(t, err)
			assert.Equal(t, id, done.ID)
			id++
			return err
		})
		<-busy
		limit := map[bool]context.Context{true: canceled(), false: ctx}[round%4 == 0]
		for _, end := range []func() error{a.Close, a.Close, b.Close, func() error { return a.Shutdown(limit) }} {
			calls.Go(func() { _ = end() }) // which of them has an error depends on the race
		}
		calls.Wait()
		require.NoError(t, ctx.Err())
		require.Zero(t, q.Poll(make([]endpoint.Completion, 1)))
	}
}

func TestSendToAPeerThatIsClosingFailsAndItsMessageArrives(t *testing.T) {
	cfg, _ := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, large))))
	await(t, b, hasRendezvous)
	closed := start(a.Close)
	require.ErrorIs(t, b.Send(enginetest.Context(t), pattern(2, large)), endpoint.ErrShutdown)
	requireMessage(t, b, pattern(1, large))
	require.NoError(t, <-closed)
}
