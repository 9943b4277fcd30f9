//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/rig/nulldev"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// In these tests the null device poses as what the source of a NIC's provider shows.

// requireDatagramArrives sends one from a new UD queue pair to itself.
func requireDatagramArrives(t *testing.T, pd *sideway.PD, cq *sideway.CQ) *sideway.QP {
	qp := must(pd.QPBuilder().Transport(qpstate.UD).SendCQ(cq).RecvCQ(cq).Build())
	self, mr := must(qp.DestinationOf(must(qp.Prepare(sideway.ConnectOptions{})))), must(pd.AllocMR(4096, sideway.LocalWrite))
	recvs, sends := qp.RecvBatch(), qp.Batch()
	recvs.Recv(1, mr.All())
	require.NoError(t, recvs.Post())
	sends.SendTo(2, mr.Range(0, 8), self).Unsignaled()
	require.NoError(t, sends.Post())
	done := sidewaytest.Next(t, cq)
	require.Equal(t, ah.GRHLen+8, done.Len())
	return qp
}

// As irdma.
func TestExtendedCQNeedsNoPathBits(t *testing.T) {
	pose(t, "lacks.path_bits", 1)
	pd := openDevice(t)
	requireDatagramArrives(t, pd, must(pd.Device().CQBuilder().Timestamps(true).Build()))
}

// As mlx4.
func TestTimestampsNeedNoSourceLID(t *testing.T) {
	pose(t, "vendor", 0x02c9)
	pose(t, "part", 0x1003)
	pose(t, "lacks.lid_with_timestamp", 1)
	pd := openDevice(t)
	requireDatagramArrives(t, pd, must(pd.Device().CQBuilder().Timestamps(true).Build()))
}

// As bnxt_re.
func TestExtendedCallsThatAreMissingOrBrokenAreNotUsed(t *testing.T) {
	for name, vendor := range map[string]int64{"lacks.invalidate_builder": 0, "has.broken_builders": 0x14e4} {
		t.Run(name, func(t *testing.T) {
			pose(t, name, 1)
			pose(t, "vendor", vendor)
			qp, cq := openCore(t).looped(true)
			list := writes(3)
			if vendor == 0 {
				list.WRs[1].Op = driver.OpLocalInvalidate
			}
			require.Equal(t, 3, must(qp.PostSend(list)))
			require.Equal(t, 3, must(cq.Poll(make([]driver.Completion, 8))))
		})
	}
}

// As mlx5.
func TestSRQTakesAsManyReceivesAsItReports(t *testing.T) {
	pose(t, "has.spare_srq_places", 64)
	srq := must(openDevice(t).SRQBuilder().MaxWR(50).Build())
	recvs := srq.RecvBatch()
	for range must(srq.Query()).MaxWR {
		recvs.Recv(0, sideway.Buffer{})
	}
	require.NoError(t, recvs.Post())
	recvs.Recv(0, sideway.Buffer{})
	require.ErrorIs(t, recvs.Post(), sideway.ErrQueueFull)
}

// As efa.
func TestPortWithNoLinkLayerRoutesByGID(t *testing.T) {
	pose(t, "lacks.link_layer", 1)
	pose(t, "lacks.attributes", int64(qpstate.MaskAddressVector|qpstate.MaskAccess))
	pd := openDevice(t)
	require.Equal(t, sideway.OtherLink, must(pd.Device().QueryPort(1)).LinkLayer)
	qp := requireDatagramArrives(t, pd, must(pd.Device().CQBuilder().Build()))
	require.Equal(t, qpstate.RTS, must(qp.Query()).State)
	require.ErrorContains(t, second(pd.CreateAH(ah.Address{DestLID: 1})), "needs a destination GID")
}

// As mlx5, which copies a small message out of its completion during the poll.
func TestClosingAnMRPollsWhatHasArrivedInIt(t *testing.T) {
	for _, shared := range []bool{false, true} {
		f := newFixture(openDevice(t), job{Shape: nulldev.Shape{Operation: nulldev.SendReceive, Batch: 16}, srq: shared})
		recvs, sends, depth := f.qps[0].RecvBatch(), f.qps[0].Batch(), f.qps[0].Capacity().MaxRecvWR
		if shared {
			recvs, depth = f.srq.RecvBatch(), must(f.srq.Query()).MaxWR
		}
		inbox := must(f.pd.RegisterMR(make([]byte, 8), sideway.LocalWrite))
		for id := range uint64(depth) {
			recvs.Recv(id, inbox.All())
		}
		require.NoError(t, recvs.Post())
		sends.Send(0, f.mr.Range(0, 8)).Unsignaled()
		require.NoError(t, sends.Post())

		// The receive's place is free only once the provider has polled it.
		postOne := func() error { recvs.Recv(0, f.mr.All()); return recvs.Post() }
		require.ErrorIs(t, postOne(), sideway.ErrQueueFull)
		require.NoError(t, inbox.Close())
		require.NoError(t, postOne())
		require.Equal(t, 1, must(f.cq.Poll(f.done)))
		require.Equal(t, 8, f.done[0].Len())
	}
}
