package sideway_test

import (
	"encoding/binary"
	"errors"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const chosenAddress uint64 = 0x7700_0000_0000_0000 // no process has memory there

func TestRegionAtAChosenAddressServesEveryRequest(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ChosenAddress, sidewaytest.RC, sidewaytest.Atomics)
	for name, c := range map[string]struct {
		address  uint64
		register func(*side) (*sideway.MR, error)
	}{
		"allocated":  {chosenAddress, func(e *side) (*sideway.MR, error) { return e.pd.AllocMRAt(memorySize, chosenAddress, remoteRights) }},
		"zero-based": {0, func(e *side) (*sideway.MR, error) { return e.pd.AllocMR(memorySize, remoteRights|sideway.ZeroBased) }},
		"inside a page": {chosenAddress + 24, func(e *side) (*sideway.MR, error) {
			return e.pd.RegisterMRAt(e.mr.Bytes()[24:], chosenAddress+24, remoteRights)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
				a.mr, b.mr = must(c.register(a)), must(c.register(b))
				require.Equal(t, c.address, b.mr.Remote().Addr())
				exchange(t, a, b)

				remote := sideway.NewRemoteBuffer(c.address, 20000, b.mr.Remote().Key())
				a.fill(0, 9000)
				a.mustPost(func(s *sideway.Batch) {
					s.Write(1, a.mr.Slice(a.bytes(0, 9000)), remote).Unsignaled()
					s.Read(2, a.mr.Range(10000, 9000), remote)
					s.FetchAdd(3, a.mr.Range(20000, 8), remote.Range(16000, 8), 5)
				})
				a.sent(2, sideway.OpRead)
				a.sent(3, sideway.OpFetchAdd)
				require.Equal(t, a.bytes(0, 9000), b.bytes(0, 9000))
				require.Equal(t, a.bytes(0, 9000), a.bytes(10000, 9000))
				require.EqualValues(t, 5, binary.NativeEndian.Uint64(b.bytes(16000, 8)))
			})
		})
	}
}

func TestInlineDataComesFromTheMemoryOfARegionAtAChosenAddress(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ChosenAddress, sidewaytest.RC)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		plain := a.fill(0, 10)
		a.mr = must(a.pd.AllocMRAt(4096, chosenAddress, 0))
		first, second := a.fill(0, 10), a.fill(100, 10)
		want := slices.Concat(first.Bytes(), plain.Bytes(), second.Bytes())
		batch := a.qp.Batch()
		for _, finish := range []func(sideway.Request){
			func(r sideway.Request) { r.Add(plain).Add(second).Inline() },
			func(r sideway.Request) { r.Inline().Add(plain).Add(second) },
			func(r sideway.Request) { r.Add(plain).Inline().Inline().Add(second).Add(sideway.Buffer{}).Inline() },
		} {
			clear(b.bytes(0, 200))
			finish(batch.Write(1, first, b.mr.Remote()))
			batch.Write(2, second, b.mr.Remote().Range(100, 10))
			require.NoError(t, batch.Post())
			a.sent(1, sideway.OpWrite)
			a.sent(2, sideway.OpWrite)
			require.Equal(t, want, b.bytes(0, 30))
			require.Equal(t, second.Bytes(), b.bytes(100, 10))
		}
	})
}

func TestWindowOnARegionAtAChosenAddress(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ChosenAddress, sidewaytest.Windows)
	for _, base := range []uint64{0, chosenAddress} {
		for access, want := range map[sideway.Access]uint64{sideway.RemoteWrite: base + 5000, sideway.RemoteWrite | sideway.ZeroBased: 0} {
			a, b := setup{}.pair(t)
			b.mr = must(b.pd.AllocMRAt(memorySize, base, sideway.LocalWrite|sideway.WindowBind))
			window := must(b.pd.AllocMW())
			window.AllowWholeRegion(true)
			b.mustPost(func(s *sideway.Batch) { s.Bind(1, window, b.mr.Range(5000, 64), access) })
			b.sent(1, sideway.OpBind)
			require.Equal(t, want, window.Remote().Addr())
			data := a.fill(0, 64)
			a.mustPost(func(s *sideway.Batch) { s.Write(2, data, window.Remote()) })
			a.sent(2, sideway.OpWrite)
			require.Equal(t, data.Bytes(), b.bytes(5000, 64))
		}
	}
}

func TestRegionAtAChosenAddressCannotBeReachedAtItsOwn(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ChosenAddress, sidewaytest.RC)
	a, b := setup{}.pair(t)
	moved := must(b.pd.RegisterMRAt(b.mr.Bytes(), chosenAddress, sideway.RemoteWrite))
	a.mustPost(func(s *sideway.Batch) {
		s.Write(1, a.fill(0, 8), sideway.NewRemoteBuffer(b.mr.Remote().Addr(), 8, moved.Remote().Key()))
	})
	a.ended(a.sendCQ, 1, sideway.StatusRemoteAccessError)
}

func TestWrongChosenAddressesAreRefused(t *testing.T) {
	dev := sidewaytest.Open(t)
	pd := must(dev.AllocPD())
	if !dev.Attributes().Features.ChosenAddress {
		for _, err := range []error{errOf(pd.AllocMRAt(8, chosenAddress, 0)), errOf(pd.AllocMR(8, sideway.ZeroBased))} {
			requireRefused(t, err, "no registration at a chosen address")
			require.ErrorIs(t, err, errors.ErrUnsupported)
		}
		return
	}
	page := os.Getpagesize()
	mr := must(pd.AllocMR(page, sideway.ZeroBased))
	require.Equal(t, sideway.ZeroBased, mr.Access())
	requireRefused(t, errOf(pd.AllocMRAt(8, 100, 0)), "starts at byte 0 of a page", "0x64 at byte 100")
	requireRefused(t, errOf(pd.RegisterMR(mr.Bytes()[8:], sideway.ZeroBased)), "starts at byte 8 of a page")
	requireRefused(t, errOf(pd.AllocMRAt(8, chosenAddress, sideway.ZeroBased)), "ZeroBased means the address 0")
	requireRefused(t, errOf(pd.AllocMRAt(page, math.MaxUint64-uint64(page)+1, 0)), "end of the address space")
	requireRefused(t, errOf(pd.RegisterUncheckedDMABuf(sideway.DMABuf{Len: 8}, sideway.ZeroBased)), "set its IOVA to 0")
}
