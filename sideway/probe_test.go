package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestLearnedInlineLimitIsWhatAQPCanHave(t *testing.T) {
	dev := sidewaytest.Open(t)
	require.Equal(t, 16, must(bridge.InlineUpTo(dev, 16)))
	limit := must(bridge.InlineUpTo(dev, 1<<16))
	require.Equal(t, 16, must(bridge.InlineUpTo(dev, 16)))

	cq := must(dev.CQBuilder().Build())
	small := must(dev.AllocPD()).QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(1).MaxRecvWR(1)
	require.NoError(t, errOf(small.MaxInlineData(limit).Build()))
	require.Error(t, errOf(small.MaxInlineData(limit+1).Build()))
}

func TestLibraryBufferOutlivesItsDeviceUntilItsOwnerClosesIt(t *testing.T) {
	dev := sidewaytest.Open(t)
	buffer := must(bridge.NewBuffer(must(dev.AllocPD()), 5000, sideway.LocalWrite))
	require.Equal(t, sideway.LocalWrite|sideway.RelaxedOrdering, buffer.MR.Access())
	require.NoError(t, dev.Close())
	buffer.MR.Bytes()[4999] = 1
	require.NoError(t, buffer.Close())
	require.NoError(t, buffer.Close())
}
