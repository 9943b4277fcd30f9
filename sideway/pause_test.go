package sideway_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// skipWithoutSQD skips a test on mlx5 and iWARP, having seen that the device refuses that state.
func skipWithoutSQD(t *testing.T) {
	if onIWARP(sidewaytest.Open(t)) {
		a, _ := setup{}.pair(t)
		requireRefused(t, a.qp.Modify(to(qpstate.SQD)), "sends cannot be paused")
		t.Skip("iWARP has no move from RTS to SQD")
	}
	if testbed.ConnectX() {
		a, _ := setup{}.pair(t)
		requireWords(t, a.qp.Modify(to(qpstate.SQD)), "no SQD state")
		t.Skip("mlx5 has no move from RTS to SQD")
	}
}

func TestSendPostedDuringAPauseGoesWhenThatEnds(t *testing.T) {
	skipWithoutSQD(t)
	// With no timeout, no timer runs the queue by chance.
	a, b := setup{opts: sideway.ConnectOptions{Timeout: new(qpstate.Timeout(0))}}.pair(t)
	for id := range uint64(3) {
		exchange(t, a, b)
		require.NoError(t, a.qp.Modify(to(qpstate.SQD)))
		require.NoError(t, a.qp.WaitPaused(patient(t)))
		a.writeEmpty(id)
		time.Sleep(20 * tick) // for the device to see the post, and go idle
		require.Empty(t, pollAll(t, a.sendCQ))
		require.NoError(t, a.qp.Modify(to(qpstate.RTS)))
		a.sent(id, sideway.OpWrite)
	}
}
