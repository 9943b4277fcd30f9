//go:build !rxe

package endpoint_test

import (
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/link/linktest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests hold a software device back while a connection ends.

func TestEndIsNotOrderlyWhileAMessageIsUnacknowledged(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	a, b := pairOf(t, cfg, far)
	ctx := linktest.Context(t)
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
	ctx := linktest.Context(t)
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, large))))
	await(t, b, hasOffer)

	release := dev.Hold()
	left := start(func() error { return b.Shutdown(ctx) })
	_, err := a.Recv(ctx, nil)
	require.ErrorIs(t, err, io.EOF)
	require.Never(t, func() bool { return a.Err() != nil }, 50*time.Millisecond, 5*time.Millisecond)
	requireMessage(t, b, pattern(1, large))
	release()
	require.NoError(t, next(t, q).Err)
	require.NoError(t, <-left)
}
