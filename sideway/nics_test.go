package sideway_test

// These tests are of the control path on NICs that differ from ConnectX, by their profiles.

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func newNIC(t *testing.T, profile sidewaytest.Profile) *sidewaytest.Device {
	return sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: profile})
}

// plainSide makes a side that asks for nothing that a NIC may lack. One CQ serves both queues.
func plainSide(t *testing.T, dev *sidewaytest.Device, adjust func(sideway.QPBuilder) sideway.QPBuilder) *side {
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	qp := must(adjust(pd.QPBuilder().SendCQ(cq).RecvCQ(cq)).Build())
	return &side{t: t, pd: pd, mr: must(pd.AllocMR(memorySize, sideway.LocalWrite)), sendCQ: cq, recvCQ: cq, qp: qp}
}

func asItIs(b sideway.QPBuilder) sideway.QPBuilder { return b }

func TestInlineLimitIsFoundOnceForEachDevice(t *testing.T) {
	for profile, limit := range map[sidewaytest.Profile]int{sidewaytest.ConnectX: 256, sidewaytest.E810: 101, sidewaytest.Broadcom: 96, sidewaytest.MANA: 0} {
		dev := newNIC(t, profile)
		require.Equal(t, limit, must(bridge.InlineUpTo(dev.Device, 256)), profile)
		trials := dev.Calls(sidewaytest.CreateQP)
		require.LessOrEqual(t, trials, 9, profile)
		require.Equal(t, limit, must(bridge.InlineUpTo(dev.Device, 256)), profile)
		require.Equal(t, trials, dev.Calls(sidewaytest.CreateQP), profile)
	}
}

func TestShortageIsNotTakenForTheInlineLimit(t *testing.T) {
	dev := newNIC(t, sidewaytest.E810)
	dev.FailNext(sidewaytest.CreateQP, syscall.EINVAL)
	dev.FailNext(sidewaytest.CreateQP, syscall.ENOMEM)
	require.ErrorIs(t, errOf(bridge.InlineUpTo(dev.Device, 128)), syscall.ENOMEM)
	require.Equal(t, 101, must(bridge.InlineUpTo(dev.Device, 128)))
}

func TestWindowsAreFoundByTrialWhereTheFlagsAreWrong(t *testing.T) {
	e810 := newNIC(t, sidewaytest.E810)
	require.True(t, e810.Attributes().Features.MemoryWindows)
	require.NoError(t, errOf(must(e810.AllocPD()).AllocMW()))

	broadcom := newNIC(t, sidewaytest.Broadcom)
	require.False(t, broadcom.Attributes().Features.MemoryWindows)
	require.ErrorIs(t, errOf(must(broadcom.AllocPD()).AllocMW()), errors.ErrUnsupported)
}

//sidewayvet:ignore stalehandle The test wants the refusal.
func TestNICThatCannotReuseAQPSaysSo(t *testing.T) {
	const remedy = "close it and build another"
	qp := plainSide(t, newNIC(t, sidewaytest.E810), asItIs).qp
	require.NoError(t, qp.Modify(to(qpstate.Reset)))
	require.NoError(t, sideway.ConnectPair(qp, qp, sideway.ConnectOptions{}), "a new QP is not harmed")
	rts := must(sideway.As[sideway.RCRTS](qp))
	require.NoError(t, errOf(rts.ToErr()))
	requireRefused(t, errOf(rts.ToRTS(qpstate.RCRTSToRTS())), remedy)
	requireRefused(t, errOf(qp.Prepare(sideway.ConnectOptions{})), remedy)

	require.NoError(t, errOf(rts.ToReset()))
	requireWords(t, errOf(qp.Prepare(sideway.ConnectOptions{})), remedy)
}

func TestNICThatReportsLittleStillCarriesMessages(t *testing.T) {
	dev := newNIC(t, sidewaytest.MANA)
	inline := func(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxInlineData(64) }
	a, b := plainSide(t, dev, inline), plainSide(t, dev, inline)
	require.NoError(t, sideway.ConnectPair(a.qp, b.qp, sideway.ConnectOptions{}))
	exchange(t, a, b)

	attrs := must(must(sideway.As[sideway.RCRTS](a.qp)).Query())
	require.Equal(t, []any{qpstate.RTS, uint8(1), b.qp.Num()}, []any{attrs.State, attrs.Port, attrs.DestQPNum})
	require.ErrorIs(t, a.post(func(s *sideway.Batch) { s.Send(1, a.fill(0, 8)).Inline() }), sideway.ErrInlineTooLong)
}

func TestWaitPollsWhereThereAreNoCompletionEvents(t *testing.T) {
	dev := newNIC(t, sidewaytest.EFA)
	datagrams := func(b sideway.QPBuilder) sideway.QPBuilder { return b.Transport(qpstate.UD) }
	a, b := plainSide(t, dev, datagrams), plainSide(t, dev, datagrams)
	must(a.qp.Prepare(sideway.ConnectOptions{}))
	peer := must(a.qp.DestinationOf(must(b.qp.Prepare(sideway.ConnectOptions{}))))
	b.recv(1, b.mr.Range(0, 100))

	ctx, woken := patient(t), make(chan error)
	go func() { woken <- errOf(b.recvCQ.Wait(ctx, make([]sideway.Completion, 1))) }()
	awaitSleepers(t, 1)
	a.mustPost(func(s *sideway.Batch) { s.SendTo(2, a.fill(0, 8), peer) })
	require.NoError(t, <-woken)
}

func TestCQThatCannotGrowHasRoomForRoundedDepths(t *testing.T) {
	dev := newNIC(t, sidewaytest.EFA)
	pd := must(dev.AllocPD())
	for _, depth := range []int{1, 65, 520} {
		cq := must(dev.CQBuilder().Entries(3 * depth).Build())
		qp := pd.QPBuilder().Transport(qpstate.UD).SendCQ(cq).RecvCQ(cq).MaxSendWR(2 * depth).MaxRecvWR(depth)
		require.NoError(t, errOf(qp.Build()), "depth %d", depth)
	}
}
