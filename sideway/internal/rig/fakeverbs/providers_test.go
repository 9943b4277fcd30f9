//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package fakeverbs_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/rig/fakeverbs"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// In these tests the fake library poses as what the source of a NIC's provider shows.

// requireDatagramArrives sends one from a new UD queue pair to itself.
func requireDatagramArrives(t *testing.T, pd *sideway.PD, cq *sideway.CQ) *sideway.QP {
	qp := must(pd.QPBuilder().Transport(qpstate.UD).SendCQ(cq).RecvCQ(cq).Build())
	self, mr := must(qp.DestinationOf(must(qp.Prepare(sideway.ConnectOptions{})))), must(pd.AllocMR(4096, sideway.LocalWrite))
	recvs, sends := qp.RecvBatch(), qp.Batch()
	recvs.Recv(1, mr.All())
	require.NoError(t, recvs.Post())
	sends.SendTo(2, mr.Range(0, 8), self)
	require.NoError(t, sends.Post())
	require.Equal(t, ah.GRHLen+8, sidewaytest.Next(t, cq).Len())
	require.Equal(t, sideway.OpSend, sidewaytest.Next(t, cq).Opcode())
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

// As irdma and erdma.
func TestEmptyRequestIsNotGivenAnEarlierOnesBuffer(t *testing.T) {
	pose(t, "reads.first_element", 1)
	pose(t, "vendor", 0x8086)
	for _, extended := range []bool{false, true} {
		pd := openDevice(t)
		cq, mr := must(pd.Device().CQBuilder().Build()), must(pd.AllocMR(4096, sideway.RemoteWrite))
		qp := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Extended(extended).Build())
		require.NoError(t, qp.Connect(must(qp.Prepare(sideway.ConnectOptions{}))))
		recvs, sends := qp.RecvBatch(), qp.Batch()
		for _, buffer := range []sideway.Buffer{mr.All(), {}} {
			recvs.Recv(1, buffer)
			sends.Write(2, buffer, mr.Remote())
			require.NoError(t, errors.Join(recvs.Post(), sends.Post()))
			require.EqualValues(t, buffer.Len(), fakeverbs.Get("receive.length"))
			require.EqualValues(t, buffer.Len(), fakeverbs.Get("request.length"))
		}
	}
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

// As hns, which copies a small message out of its completion during the poll.
func TestClosingAnMRPollsWhatHasArrivedInIt(t *testing.T) {
	pose(t, "vendor", 0x19e5)
	pd := openDevice(t)
	cq := must(pd.Device().CQBuilder().Build())
	outbox, inbox := must(pd.AllocMR(8, 0)), must(pd.AllocMR(8, sideway.LocalWrite))
	qp := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxRecvWR(1).Build())
	require.NoError(t, qp.Connect(must(qp.Prepare(sideway.ConnectOptions{}))))
	recvs, sends := qp.RecvBatch(), qp.Batch()
	recvs.Recv(1, inbox.All())
	sends.Send(2, outbox.All()).Unsignaled()
	require.NoError(t, errors.Join(recvs.Post(), sends.Post()))

	// The receive's place is free only once the provider has polled it.
	postOne := func() error {
		recvs.Recv(3, sideway.Buffer{})
		return recvs.Post()
	}
	require.ErrorIs(t, postOne(), sideway.ErrQueueFull)
	require.NoError(t, inbox.Close())
	require.NoError(t, postOne())
	done := sidewaytest.Next(t, cq)
	require.Equal(t, 8, done.Len())
}
