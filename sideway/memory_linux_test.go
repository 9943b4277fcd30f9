package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestClosedLibraryBufferIsUnmapped(t *testing.T) {
	buffer := must(bridge.NewBuffer(must(sidewaytest.Open(t).AllocPD()), 4<<20, 0))
	// msync fails only where nothing is mapped.
	require.NoError(t, unix.Msync(buffer.MR.Bytes(), unix.MS_ASYNC))
	require.NoError(t, buffer.Close())
	require.ErrorIs(t, unix.Msync(buffer.MR.Bytes(), unix.MS_ASYNC), unix.ENOMEM)
}
