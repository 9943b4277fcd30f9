package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestResetWithSendsUnderWayLeavesAWorkingQP(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	// With no timeout, no timer touches the queue after the sends.
	untimed := sideway.ConnectOptions{Timeout: new(qpstate.Timeout(0))}
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		for range 5 { // Soft-RoCE went wrong only if it was idle at the RESET
			require.NoError(t, a.qp.Modify(to(qpstate.Reset)))
			require.NoError(t, b.qp.Modify(to(qpstate.Reset)))
			require.NoError(t, sideway.ConnectPair(a.qp, b.qp, untimed))

			// The peer never hears these.
			require.NoError(t, b.qp.Modify(to(qpstate.Reset)))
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
