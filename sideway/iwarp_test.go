package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
)

// The large read keeps the peer busy, which is when Soft-iWARP answers an empty read wrongly.
func TestEmptyReadShowsThatAWriteHasArrived(t *testing.T) {
	const size = 256 << 10
	a, b := setup{}.pair(t)
	far, near := must(b.pd.AllocMR(size, sideway.RemoteRead)), must(a.pd.AllocMR(size, sideway.LocalWrite))
	source, target := must(a.pd.RegisterMR([]byte("confirmed"), 0)), b.mr.Remote()

	batch := a.qp.Batch()
	batch.Read(0, near.All(), far.Remote()).Unsignaled()
	batch.Write(1, source.All(), target).Unsignaled()
	batch.Read(2, sideway.Buffer{}, sideway.RemoteBuffer{})
	require.NoError(t, batch.Post())
	done := a.sent(2, sideway.OpRead)
	require.Zero(t, done.Len())
	require.Equal(t, source.Bytes(), b.bytes(0, source.Len()))
}
