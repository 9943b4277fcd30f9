package endpoint_test

import (
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

const text = "a constant, which lies in memory that nobody can write, and is too long to be sent eagerly"

var readOnly = unsafe.Slice(unsafe.StringData(text), len(text))

func TestReadOnlyMemoryCanBeExportedForReading(t *testing.T) {
	a, b := pair(t)
	mr, err := a.Export(readOnly, sideway.RemoteRead)
	require.NoError(t, err)
	got := make([]byte, len(text))
	require.NoError(t, b.Read(enginetest.Context(t), got, mr.Remote()))
	require.Equal(t, text, string(got))
}

func TestReadOnlyMemoryCanBeSentAndLosesNoMessage(t *testing.T) {
	ctx := enginetest.Context(t)
	a, b := pairOf(t, endpoint.Config{EagerLimit: 64}, endpoint.Config{})
	sent := start(func() error { return a.Send(ctx, readOnly) })
	_, err := b.Recv(ctx, readOnly)
	require.ErrorIs(t, err, syscall.EFAULT)
	requireMessage(t, b, []byte(text))
	require.NoError(t, <-sent)
}
