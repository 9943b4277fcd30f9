//go:build rxe

package rxebench

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A bringUp takes a QP from RESET to RTS, with itself as its peer.
type bringUp func(qp sideway.RCReset, source gid.Entry) error

// validated builds its address and steps each time, as a program with many peers would.
func validated(qp sideway.RCReset, source gid.Entry) error {
	path, err := ah.NewAddressHandleAttribute().SourceGID(source).DestGID(source.GID).Build()
	if err != nil {
		return err
	}
	initial, err := qp.ToInit(qpstate.RCToInit().Port(1).PKeyIndex(0).Access(0))
	if err != nil {
		return err
	}
	rtr, err := initial.ToRTR(qpstate.RCToRTR().AddressVector(path).PathMTU(mtu.MTU1024).
		DestQPNum(qp.Num()).RQPSN(0).MaxDestReadAtomic(1).MinRNRTimer(12))
	if err != nil {
		return err
	}
	_, err = rtr.ToRTS(qpstate.RCToRTS().SQPSN(0).Timeout(14).RetryCount(6).RNRRetry(7).MaxReadAtomic(1))
	return err
}

func raw(qp sideway.RCReset, source gid.Entry) error {
	return BringUp(must(qp.QP().Raw()), new(source.GID), source.Index)
}

func openQP(tb testing.TB) (sideway.RCReset, gid.Entry) {
	dev := must(sideway.Open(testbed.Device))
	tb.Cleanup(func() { require.NoError(tb, dev.Close()) })
	cq := must(dev.CQBuilder().Build())
	return must(must(dev.AllocPD()).QPBuilder().SendCQ(cq).RecvCQ(cq).BuildRC()), must(must(dev.QueryGIDs(1)).Select())
}

func TestBothBringUpsDoTheSame(t *testing.T) {
	qp, source := openQP(t)
	require.NoError(t, validated(qp, source))
	ours := must(qp.Query())
	require.Equal(t, qpstate.RTS, ours.State)
	qp = must(qp.ToReset())
	require.NoError(t, raw(qp, source))
	require.Equal(t, ours, must(qp.Query()))
}

// BenchmarkTransitions has as its op the three transitions, and gives the median. Ours and the raw
// ones take turns on one QP. The way back to RESET is not timed.
func BenchmarkTransitions(b *testing.B) {
	qp, source := openQP(b)
	times := map[string][]time.Duration{}
	for b.Loop() {
		for unit, up := range map[string]bringUp{"ns/op": validated, "raw-ns/op": raw} {
			began := time.Now()
			err := up(qp, source)
			times[unit] = append(times[unit], time.Since(began))
			require.NoError(b, err)
			qp = must(qp.ToReset())
		}
	}
	for unit, all := range times {
		slices.Sort(all)
		b.ReportMetric(float64(all[len(all)/2]), unit)
	}
}
