package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

func TestResetWithSendsUnderWayLeavesAWorkingQP(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		for range 5 { // Soft-RoCE went wrong only if it was idle at the RESET
			// The peer never hears these, and no timer touches the queue afterwards.
			require.NoError(t, b.qp.Modify(to(qpstate.Reset)))
			for _, step := range []qpstate.QueuePairAttribute{to(qpstate.SQD), to(qpstate.SQD).Timeout(0), to(qpstate.RTS)} {
				require.NoError(t, a.qp.Modify(step))
				_ = a.qp.WaitPaused(patient(t)) // refused in RTS
			}
			a.mustPost(func(s *sideway.Batch) {
				for i := range uint64(3) {
					s.Send(i, a.mr.Range(0, 100))
				}
			})
			require.NoError(t, a.qp.Modify(to(qpstate.Reset)))

			require.NoError(t, sideway.ConnectPair(a.qp, b.qp, sideway.ConnectOptions{}))
			exchange(t, a, b)
			exchange(t, a, b)
			require.Empty(t, pollAll(t, a.sendCQ))
		}
	})
}
