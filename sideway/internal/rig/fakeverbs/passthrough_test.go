//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package fakeverbs_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/fakeverbs"
)

// These tests go through package sideway, for what neither Soft-RoCE nor the mlx5 model can show.

func TestRelaxedOrderingReachesTheLibrary(t *testing.T) {
	must(openDevice(t).AllocMR(4096, sideway.LocalWrite|qpstate.RelaxedOrdering))
	require.EqualValues(t, 0x100001, fakeverbs.Get("mr.access"))
}

func TestCompletionVectorReachesTheLibrary(t *testing.T) {
	builder := openDevice(t).Device().CQBuilder()
	for extended, vector := range map[bool]int{false: 5, true: 7} {
		must(builder.Extended(extended).CompletionVector(vector).Build())
		require.EqualValues(t, vector, fakeverbs.Get("cq.vector"))
	}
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
	t.Cleanup(fakeverbs.Reset)
	pd := openDevice(t)
	cq := must(pd.Device().CQBuilder().Build())
	requireDatagramArrives(t, pd, cq)
	failure := make(chan error)
	go func() { failure <- second(cq.Wait(t.Context(), make([]sideway.Completion, 1))) }()
	fakeverbs.Remove(must(pd.Device().Raw()))
	require.Error(t, <-failure)
	require.NoError(t, pd.Device().Close())
}

func TestDataInOrderGivesWhatTheProviderPromises(t *testing.T) {
	pd := openDevice(t)
	cq := must(pd.Device().CQBuilder().Build())
	qp := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Build())
	for capabilities, want := range map[int64]sideway.DataOrder{0: sideway.OrderNone, 2: sideway.OrderBlocks, 3: sideway.OrderWhole} {
		pose(t, "has.order", capabilities)
		require.Equal(t, want, must(qp.DataInOrder(sideway.OpWrite)))
		require.Equal(t, sideway.OrderNone, must(qp.DataInOrder(sideway.OpRead)))
	}
	pose(t, "has.order", 1)
	pose(t, "lacks.order_flags", 1) // as libmlx5 in rdma-core 44
	require.Equal(t, sideway.OrderWhole, must(qp.DataInOrder(sideway.OpWrite)))
}
