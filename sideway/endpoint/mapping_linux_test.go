package endpoint_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

func addressSpace(t *testing.T) int {
	statm, err := os.ReadFile("/proc/self/statm")
	require.NoError(t, err)
	var pages int
	_, err = fmt.Sscan(string(statm), &pages)
	require.NoError(t, err)
	return pages * os.Getpagesize()
}

func TestClosedEndpointsGiveTheirAddressSpaceBack(t *testing.T) {
	if !enginetest.OnSoft() {
		t.Skip("other devices would lock more memory than a user may")
	}
	const connections, limit = 60, 1 << 20
	ctx, cfg := enginetest.Context(t), endpoint.Config{EagerLimit: limit}
	l, message := listen(t, cfg), make([]byte, limit)
	before := addressSpace(t)
	for range connections {
		a, b, err := dial(ctx, cfg, l)
		require.NoError(t, err)
		require.NoError(t, a.Send(ctx, message))
		_, err = b.Recv(ctx, message)
		require.NoError(t, err)
		require.NoError(t, a.Close())
		require.NoError(t, b.Close())
	}
	// The runtime takes some 72 MiB for each thread that it starts meanwhile.
	require.Less(t, addressSpace(t)-before, 1<<30)
}
