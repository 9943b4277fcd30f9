//go:build !rxe

package endpoint_test

import (
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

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
