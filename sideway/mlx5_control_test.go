//go:build model

package sideway_test

// These tests are of the control path on the real libmlx5.

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// With scatter-to-CQE, the poll would copy the message to the IOVA, where nothing is mapped.
func TestSmallMessageIsReceivedIntoMemoryThatTheCPUCannotWrite(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		gpu := os.NewFile(uintptr(must(unix.MemfdCreate("gpu", unix.MFD_CLOEXEC))), "gpu") // the model's dma-buf
		defer gpu.Close()
		require.NoError(t, gpu.Truncate(4096))
		inbox := must(b.pd.RegisterUncheckedDMABuf(sideway.DMABuf{FD: int(gpu.Fd()), Len: 4096, IOVA: 4096}, sideway.LocalWrite))

		out := a.fill(0, 16)
		b.recv(1, inbox.All())
		a.mustPost(func(s *sideway.Batch) { s.Send(2, out) })
		b.received(1)
		got := make([]byte, 16)
		must(gpu.ReadAt(got, 0))
		require.Equal(t, out.Bytes(), got)
	})
}

// Polling every receive CQ of the PD for each MR would make teardown quadratic.
func TestClosingAnMRPollsNoCQ(t *testing.T) {
	require.False(t, bridge.QuirksOf(sidewaytest.Open(t)).CopiesOnPoll)
}

func TestKeysAreHeldBackUpToTheStatedBound(t *testing.T) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) }()

	page := uint64(os.Getpagesize())
	for _, pages := range []uint64{1 << 20, 16} {
		allowed := min(pages*page, limit.Max)
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: allowed, Max: limit.Max}))
		held := int(min(256, allowed/8/page))

		pd, pooled := must(sidewaytest.Open(t).AllocPD()), make([]byte, 64)
		lastUse := map[sideway.RKey]int{}
		for i := range 3 * held {
			mr := must(pd.RegisterMR(pooled, sideway.RemoteRead))
			key := mr.Remote().Key()
			if last, isReused := lastUse[key]; isReused {
				require.Greater(t, i-last, held)
			}
			lastUse[key] = i
			require.NoError(t, mr.Close())
		}
		require.Len(t, lastUse, held+1, "older keys are released")
	}
}
