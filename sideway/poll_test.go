package sideway

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
)

// A NIC drops a QP's completions at Close and RESET, and with them the marker of a Drain that gave up.
func TestMarkerThatNeverComesDoesNotSlowTheCQForGood(t *testing.T) {
	reset := func(qp *QP) error { return qp.Modify(qpstate.NewQueuePairAttribute().State(qpstate.Reset)) }
	for name, end := range map[string]func(*QP) error{"Close": (*QP).Close, "RESET": reset} {
		t.Run(name, func(t *testing.T) {
			dev, err := Open(SoftDevice)
			require.NoError(t, err)
			defer dev.Close()
			pd, err := dev.AllocPD()
			require.NoError(t, err)
			cq, err := dev.CQBuilder().Build()
			require.NoError(t, err)
			qp, err := pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Build()
			require.NoError(t, err)
			require.NoError(t, ConnectPair(qp, qp, ConnectOptions{}))

			cq.expectMarker(qp)
			require.NoError(t, end(qp))
			_, err = cq.Poll(make([]Completion, 1))
			require.NoError(t, err)
			require.False(t, cq.slow)
		})
	}
}
