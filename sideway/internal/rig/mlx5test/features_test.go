//go:build model && cgo && linux

package mlx5test_test

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests run package sideway's features that, of all our devices, only the model has or can show.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const remoteAccess = sideway.RemoteWrite | sideway.RemoteRead | sideway.RemoteAtomic

// loop is an RC queue pair that is its own peer.
type loop struct {
	pd *sideway.PD
	cq *sideway.CQ
	qp *sideway.QP
	mr *sideway.MR
}

func newLoop(t *testing.T, extended, timestamps bool) loop {
	mlx5test.Require(t)
	dev := sidewaytest.Open(t)
	l := loop{pd: must(dev.AllocPD()), cq: must(dev.CQBuilder().Entries(1024).Extended(extended).Timestamps(timestamps).Build())}
	l.mr = must(l.pd.AllocMR(4096, remoteAccess|sideway.WindowBind))
	l.qp = must(l.pd.QPBuilder().SendCQ(l.cq).RecvCQ(l.cq).Extended(extended).MaxSendSGE(2).MaxRecvSGE(2).MaxInlineData(64).Build())
	require.NoError(t, l.qp.Connect(must(l.qp.Prepare(sideway.ConnectOptions{Access: remoteAccess}))))
	return l
}

func (l loop) write(t *testing.T, from sideway.Buffer, to sideway.RemoteBuffer) {
	batch := l.qp.Batch()
	batch.Write(1, from, to)
	require.NoError(t, batch.Post())
	sidewaytest.Next(t, l.cq)
}

func TestEachCompletionHasItsTimestamp(t *testing.T) {
	l := newLoop(t, true, true)
	require.EqualValues(t, 1000000, l.pd.Device().Attributes().ClockKHz)
	clock := func() sideway.Ticks { // the model's is the machine's monotonic clock
		var now unix.Timespec
		require.NoError(t, unix.ClockGettime(unix.CLOCK_MONOTONIC, &now))
		return sideway.Ticks(now.Nano())
	}
	mlx5test.Pause(t)
	batch, times := l.qp.Batch(), []sideway.Ticks{clock()}
	for id := range uint64(3) {
		batch.Write(id, sideway.Buffer{}, sideway.RemoteBuffer{})
		require.NoError(t, batch.Post())
		mlx5test.Step(t)
		times = append(times, clock())
	}
	done, at := make([]sideway.Completion, 4), make([]sideway.Ticks, 4)
	require.Equal(t, 3, must(l.cq.PollTimestamps(done, at)))
	for i := range 3 {
		require.NoError(t, done[i].Err())
		require.IsIncreasing(t, []uint64{uint64(times[i]), uint64(at[i]), uint64(times[i+1])})
	}
}

func TestOnDemandMemoryTakesAWrite(t *testing.T) {
	l := newLoop(t, false, false)
	paged := must(l.pd.AllocMR(1<<20, sideway.RemoteWrite|sideway.OnDemand))
	copy(l.mr.Bytes(), "on demand")
	l.write(t, l.mr.Range(0, 9), paged.Remote().Range(1<<19, 9))
	require.Equal(t, "on demand", string(paged.Bytes()[1<<19:][:9]))
}

func TestDMABufIsAddressedByItsIOVA(t *testing.T) {
	l := newLoop(t, false, false)
	gpu := os.NewFile(uintptr(must(unix.MemfdCreate("gpu", unix.MFD_CLOEXEC))), "gpu")
	defer gpu.Close()
	require.NoError(t, gpu.Truncate(3*4096))
	mr := must(l.pd.RegisterUncheckedDMABuf(sideway.DMABuf{FD: int(gpu.Fd()), Offset: 4096, Len: 8192, IOVA: 1 << 40}, sideway.RemoteWrite))
	require.EqualValues(t, 1<<40, mr.Remote().Addr())
	require.Nil(t, mr.Bytes())

	copy(l.mr.Bytes(), "dma-buf")
	l.write(t, l.mr.Range(0, 7), mr.Remote().Range(8000, 7))
	got := make([]byte, 7)
	must(gpu.ReadAt(got, 4096+8000))
	require.Equal(t, "dma-buf", string(got))
}

func TestQualityOfServiceReachesTheDevice(t *testing.T) {
	l := newLoop(t, false, false)
	options := sideway.ConnectOptions{TrafficClass: 106, FlowLabel: 0xabcde, ServiceLevel: 3, HopLimit: 9}
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC} {
		qp := must(l.pd.QPBuilder().Transport(transport).SendCQ(l.cq).RecvCQ(l.cq).Build())
		require.NoError(t, qp.Connect(must(qp.Prepare(options))))
		path := must(qp.Query()).AddressVector
		require.EqualValues(t, 3, path.ServiceLevel)
		if !path.DestGID.IsUnspecified() {
			require.Equal(t, []int{106, 0xabcde, 9}, []int{int(path.TrafficClass), int(path.FlowLabel), int(path.HopLimit)})
		}
	}

	qp := must(l.pd.QPBuilder().Transport(qpstate.UD).SendCQ(l.cq).RecvCQ(l.cq).Build())
	self := must(qp.DestinationOf(must(qp.Prepare(options))))
	recvs, sends := qp.RecvBatch(), qp.Batch()
	recvs.Recv(1, l.mr.All())
	sends.SendTo(2, sideway.Buffer{}, self).Unsignaled()
	require.NoError(t, errors.Join(recvs.Post(), sends.Post()))
	done := sidewaytest.Next(t, l.cq)
	datagram := must(done.Datagram(l.mr.Bytes()))
	require.EqualValues(t, 3, datagram.ServiceLevel)
	if !self.AH.Address().DestGID.IsUnspecified() {
		require.Equal(t, []int{106, 9}, []int{int(datagram.Header.TrafficClass), int(datagram.Header.HopLimit)})
	}
}

func TestPlaceComesFromSysfs(t *testing.T) {
	info := newLoop(t, false, false).pd.Device().Info()
	require.Equal(t, []any{0, "0000:08:00.0"}, []any{info.NUMANode, info.PCIAddress})
}

// The kernel's answer to a query counts places that libmlx5 keeps for itself.
func TestSRQTakesAsManyReceivesAsItReports(t *testing.T) {
	srq := must(newLoop(t, false, false).pd.SRQBuilder().MaxWR(50).Build())
	recvs := srq.RecvBatch()
	for range must(srq.Query()).MaxWR {
		recvs.Recv(0, sideway.Buffer{})
	}
	require.NoError(t, recvs.Post())
	recvs.Recv(0, sideway.Buffer{})
	require.ErrorIs(t, recvs.Post(), sideway.ErrQueueFull)
}

// requireNoAllocation posts, steps the NIC and polls, and expects that many successful completions.
func requireNoAllocation(t *testing.T, want int, post func() error, poll func([]sideway.Completion) (int, error)) {
	t.Helper()
	mlx5test.Pause(t)
	done := make([]sideway.Completion, 32)
	alloctest.RequireNone(t, 20, func() {
		must(0, post())
		mlx5test.Step(t)
		if got := must(poll(done)); got != want {
			t.Fatalf("%d completions of %d: %v", got, want, done[:got])
		}
		for i := range want {
			must(0, done[i].Err())
		}
	})
}

func TestNoDataPathAllocates(t *testing.T) {
	for name, extended := range map[string]bool{"classic": false, "extended": true} {
		t.Run(name+"/every operation", func(t *testing.T) {
			l := newLoop(t, extended, false)
			batch, recvs := l.qp.Batch(), l.qp.RecvBatch()
			buf, remote := l.mr.Range(0, 8), l.mr.Remote().Range(64, 1024)
			window, registered := must(l.pd.AllocMW()), must(l.pd.RegisterMR(make([]byte, 64), sideway.LocalWrite))
			requireNoAllocation(t, 9, func() error {
				for id := range uint64(2) {
					recvs.Recv(id, buf).Add(registered.All())
				}
				batch.Write(1, buf, remote).Unsignaled()
				batch.Write(2, registered.Slice(registered.Bytes()[:8]), remote).Imm(7).Inline().Solicited()
				batch.Send(3, buf).Add(registered.Range(0, 8)).Imm(8).Inline()
				batch.Read(4, buf, remote).Add(registered.All())
				batch.FetchAdd(5, buf, remote, 1).Fence()
				batch.CompareSwap(6, buf, remote, 1, 2)
				batch.Bind(7, window, buf, sideway.RemoteWrite)
				batch.Invalidate(8, window.Remote().Key())
				return errors.Join(recvs.Post(), batch.Post())
			}, l.cq.Poll)
		})
		t.Run(name+"/empty poll", func(t *testing.T) {
			requireNoAllocation(t, 0, func() error { return nil }, newLoop(t, extended, false).cq.Poll)
		})
		t.Run(name+"/wait", func(t *testing.T) {
			l := newLoop(t, extended, extended)
			batch, at := l.qp.Batch(), make([]sideway.Ticks, 32)
			requireNoAllocation(t, 1, func() error {
				batch.Write(1, l.mr.Range(0, 8), l.mr.Remote())
				return batch.Post()
			}, func(done []sideway.Completion) (int, error) {
				if extended {
					return l.cq.WaitTimestamps(t.Context(), done, at)
				}
				return l.cq.Wait(t.Context(), done)
			})
		})
		t.Run(name+"/datagram taken apart", func(t *testing.T) {
			l := newLoop(t, extended, false)
			qp := must(l.pd.QPBuilder().Transport(qpstate.UD).SendCQ(l.cq).RecvCQ(l.cq).Extended(extended).Build())
			self := must(qp.DestinationOf(must(qp.Prepare(sideway.ConnectOptions{}))))
			sends, recvs, landing := qp.Batch(), qp.RecvBatch(), l.mr.Range(64, ah.GRHLen+8)
			requireNoAllocation(t, 2, func() error {
				recvs.Recv(1, landing)
				sends.SendTo(2, l.mr.Range(0, 8), self)
				return errors.Join(recvs.Post(), sends.Post())
			}, func(done []sideway.Completion) (int, error) {
				polled := must(l.cq.Poll(done))
				_, err := done[0].Datagram(landing.Bytes())
				return polled, err
			})
		})
	}
}
