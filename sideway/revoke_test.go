package sideway_test

// These tests are of what may still happen to memory after its MR is closed.

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestRevokedKeyDoesNotReachTheNextExportOfABuffer(t *testing.T) {
	for _, exportsBetween := range []int{0, 1, 100} {
		a, b := setup{}.pair(t)
		pooled := make([]byte, 64)
		export := func() *sideway.MR { return must(b.pd.RegisterMR(pooled, sideway.RemoteWrite)) }
		first := export()
		revoked := first.Remote()
		require.NoError(t, first.Close())
		for range exportsBetween {
			between := export()
			require.NotEqual(t, revoked.Key(), between.Remote().Key())
			require.NoError(t, between.Close())
		}
		current := export()

		a.mustPost(func(s *sideway.Batch) { s.Write(1, a.fill(0, 64), revoked) })
		a.wasRefused(1)
		require.NoError(t, current.Close())
		require.Equal(t, make([]byte, 64), pooled)
		require.NoError(t, b.pd.Close(), "a key that is held back does not hold its PD")
	}
}

func TestPollDoesNotWriteToAClosedMR(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		memory := make([]byte, 16)
		inbox := must(b.pd.RegisterMR(memory, sideway.LocalWrite))
		b.recv(1, inbox.Range(0, 8))
		b.recv(2, inbox.Range(8, 8))
		a.mustPost(func(s *sideway.Batch) { s.Send(1, a.fill(0, 8)) })
		a.sent(1, sideway.OpSend)
		a.awaitArrival()
		require.NoError(t, inbox.Close())

		reused := bytes.Repeat([]byte{0xee}, len(memory))
		copy(memory, reused)
		a.mustPost(func(s *sideway.Batch) { s.Send(2, a.fill(0, 8)) })
		b.received(1)
		require.Error(t, sidewaytest.Next(t, b.recvCQ).Err())
		require.Equal(t, reused, memory)
	})
}

func TestReceiveOnAClosedMRDoesNotLandInItsNextRegistration(t *testing.T) {
	a, b := setup{}.pair(t)
	pooled := make([]byte, 8)
	first := must(b.pd.RegisterMR(pooled, sideway.LocalWrite))
	b.recv(1, first.All())
	require.NoError(t, first.Close())
	second := must(b.pd.RegisterMR(pooled, sideway.LocalWrite))

	a.mustPost(func(s *sideway.Batch) { s.Send(2, a.fill(0, 8)) })
	require.Error(t, sidewaytest.Next(t, b.recvCQ).Err())
	require.NoError(t, second.Close())
	require.Equal(t, make([]byte, 8), pooled)
}
