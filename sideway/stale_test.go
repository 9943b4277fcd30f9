package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

//sidewayvet:ignore stalehandle The test wants the refusal.
func TestHandleFromBeforeAResetCannotEndTheNextConnection(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	a, b := setup{}.pair(t)
	old := must(sideway.As[sideway.RCRTS](a.qp))
	require.NoError(t, errOf(old.ToReset()))
	require.NoError(t, b.qp.Modify(to(qpstate.Reset)))
	require.NoError(t, sideway.ConnectPair(a.qp, b.qp, sideway.ConnectOptions{}))

	for _, err := range []error{errOf(old.ToErr()), old.Drain(patient(t)), errOf(old.ToReset())} {
		require.ErrorIs(t, err, sideway.ErrStale)
		requireRefused(t, err, "through RESET", "As")
	}
	exchange(t, a, b)

	require.NoError(t, must(sideway.As[sideway.RCRTS](old.QP())).Drain(patient(t)))
	require.NoError(t, old.Close())
	require.ErrorIs(t, errOf(a.qp.QueryState()), sideway.ErrClosed)
}

func TestResetOfAQPInResetIsNotSent(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	reset := typedRC(dev.Device)
	again := must(reset.ToReset())
	require.NoError(t, again.QP().Modify(to(qpstate.Reset)))
	require.Zero(t, dev.Calls(sidewaytest.ModifyQP))
	require.NoError(t, errOf(reset.ToInit(rcToInit)), "the first handle stays good")
}
