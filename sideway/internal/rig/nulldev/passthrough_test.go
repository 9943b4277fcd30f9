//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/nulldev"
)

// These tests check what reaches libibverbs for features that Soft-RoCE cannot run or show.

func requireRecorded(t *testing.T, want map[string]int64) {
	t.Helper()
	for name, value := range want {
		require.Equal(t, value, nulldev.Get(name), name)
	}
}

func TestTimestampsAreAskedForAndComeWithEachCompletion(t *testing.T) {
	pd := openDevice(t)
	require.EqualValues(t, 1000000, pd.Device().Attributes().ClockKHz)
	cq := must(pd.Device().CQBuilder().Timestamps(true).Build())
	requireRecorded(t, map[string]int64{"cq.fields": 0xff}) // the standard ones, and the timestamp

	qp := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(8).MaxRecvWR(8).Build())
	require.NoError(t, qp.Connect(must(qp.Prepare(sideway.ConnectOptions{}))))
	batch, done, at := qp.Batch(), make([]sideway.Completion, 4), make([]sideway.Ticks, 4)
	next := sideway.Ticks(1) // the null device's clock counts completions
	requireNoAllocation(t, 3, func() (int, error) {
		for id := range uint64(3) {
			batch.Write(id, sideway.Buffer{}, sideway.RemoteBuffer{})
		}
		must(0, batch.Post())
		n, err := cq.PollTimestamps(done, at)
		if [3]sideway.Ticks(at) != [3]sideway.Ticks{next, next + 1, next + 2} || done[2].ID != 2 {
			t.Fatalf("from %d on: %v, %v", next, at, done)
		}
		next += 3
		return n, err
	})
}

func TestRegistrationFlagsReachTheLibrary(t *testing.T) {
	pd, memory := openDevice(t), make([]byte, 5000)
	addr := int64(uintptr(unsafe.Pointer(&memory[0])))
	for access, value := range map[sideway.Access]int64{qpstate.OnDemand: 0x40, qpstate.RelaxedOrdering: 0x100000} {
		must(pd.RegisterMR(memory, sideway.LocalWrite|access))
		requireRecorded(t, map[string]int64{"mr.access": 1 | value, "mr.start": addr, "mr.iova": addr, "mr.length": 5000})
	}
}

func TestDMABufReachesTheLibrary(t *testing.T) {
	mr := must(openDevice(t).RegisterUncheckedDMABuf(sideway.DMABuf{FD: 42, Offset: 4096, Len: 8192, IOVA: 1 << 40}, sideway.RemoteRead))
	requireRecorded(t, map[string]int64{"mr.fd": 42, "mr.start": 4096, "mr.length": 8192, "mr.iova": 1 << 40, "mr.access": 4})
	require.EqualValues(t, 1<<40, mr.Remote().Addr())
	require.Nil(t, mr.Bytes())
}

func TestCompletionVectorReachesTheLibrary(t *testing.T) {
	builder := openDevice(t).Device().CQBuilder()
	for extended, vector := range map[bool]int{false: 5, true: 7} {
		must(builder.Extended(extended).CompletionVector(vector).Build())
		requireRecorded(t, map[string]int64{"cq.vector": int64(vector)})
	}
}

func TestQualityOfServiceReachesTheLibrary(t *testing.T) {
	pd := openDevice(t)
	cq := must(pd.Device().CQBuilder().Entries(4096).Build())
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD} {
		nulldev.Reset()
		qp := must(pd.QPBuilder().Transport(transport).SendCQ(cq).RecvCQ(cq).Build())
		address := must(qp.Prepare(sideway.ConnectOptions{TrafficClass: 106, FlowLabel: 0xabcde, ServiceLevel: 3, HopLimit: 9}))
		if transport == qpstate.UD {
			must(qp.DestinationOf(address))
		} else {
			require.NoError(t, qp.Connect(address))
		}
		requireRecorded(t, map[string]int64{
			"address.traffic_class": 106, "address.flow_label": 0xabcde, "address.service_level": 3, "address.hop_limit": 9,
		})
	}
}

func TestPlaceAndCountersComeFromSysfs(t *testing.T) {
	writeSysfs(t, map[string]string{"0000:3b:00.1/numa_node": "1", "ports/1/counters/port_rcv_data": "12", "ports/1/hw_counters/out_of_buffer": "3"})
	require.NoError(t, os.Symlink("0000:3b:00.1", filepath.Join(sysfs, "device")))
	dev := openDevice(t).Device()
	require.Equal(t, []any{1, "0000:3b:00.1"}, []any{dev.Info().NUMANode, dev.Info().PCIAddress})
	require.Equal(t, map[string]uint64{"port_rcv_data": 12, "out_of_buffer": 3}, must(dev.QueryCounters(1)))
}

func second[T any](_ T, err error) error { return err }

func TestWhatTheDeviceLacksIsUnsupported(t *testing.T) {
	for name, tries := range map[string][]func(*sideway.PD) error{
		"lacks.timestamps": {func(pd *sideway.PD) error { return second(pd.Device().CQBuilder().Timestamps(true).Build()) }},
		"lacks.odp":        {func(pd *sideway.PD) error { return second(pd.AllocMR(4096, qpstate.OnDemand)) }},
		"lacks.dmabuf": {func(pd *sideway.PD) error {
			return second(pd.RegisterUncheckedDMABuf(sideway.DMABuf{FD: 42, Len: 4096}, 0))
		}},
		"lacks.extended": {
			func(pd *sideway.PD) error { return second(pd.Device().CQBuilder().Extended(true).Build()) },
			func(pd *sideway.PD) error {
				cq := must(pd.Device().CQBuilder().Entries(4096).Build())
				return second(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Extended(true).Build())
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			able := openDevice(t)
			for _, try := range tries {
				require.NoError(t, try(able))
			}
			pose(t, name, 1)
			for _, try := range tries {
				require.ErrorIs(t, try(openDevice(t)), errors.ErrUnsupported)
			}
		})
	}
}

func TestRemovedDeviceFailsItsWaitersAndCloses(t *testing.T) {
	t.Cleanup(nulldev.Reset)
	f := newFixture(openDevice(t), job{Shape: nulldev.Shape{Operation: nulldev.Datagram, Batch: 1}})
	failure := make(chan error)
	go func() { failure <- second(f.cq.Wait(t.Context(), f.done)) }()
	nulldev.Remove(must(f.pd.Device().Raw()))
	require.Error(t, <-failure)
	require.NoError(t, f.pd.Device().Close())
}
