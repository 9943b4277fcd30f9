package sideway_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// partialWindow makes a window that can be bound to part of a region on every device.
func (e *side) partialWindow() *sideway.MW {
	window := must(e.pd.AllocMW())
	window.AllowWholeRegion(true)
	return window
}

func (e *side) bind(window *sideway.MW, buf sideway.Buffer) sideway.RemoteBuffer {
	e.t.Helper()
	e.mustPost(func(s *sideway.Batch) { s.Bind(1, window, buf, sideway.RemoteWrite) })
	e.sent(1, sideway.OpBind)
	return window.Remote()
}

// writeEnds requires that a write of 8 bytes ends with a status.
func (e *side) writeEnds(target sideway.RemoteBuffer, status sideway.Status) {
	e.t.Helper()
	e.mustPost(func(s *sideway.Batch) { s.Write(2, e.mr.Range(0, 8), target) })
	e.ended(e.sendCQ, 2, status)
}

func reconnect(t *testing.T, a, b *side) {
	require.NoError(t, errors.Join(a.qp.Modify(to(qpstate.Reset)), b.qp.Modify(to(qpstate.Reset))))
	require.NoError(t, sideway.ConnectPair(a.qp, b.qp, sideway.ConnectOptions{Access: remoteRights}))
}

func TestInvalidateNeedsAWindowThatIsBound(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	a, b := setup{}.pair(t)
	window := must(b.pd.AllocMW())
	refused := func(e *side, key sideway.RKey) {
		t.Helper()
		requireRefused(t, e.post(func(s *sideway.Batch) { s.Invalidate(3, key) }), "no window is bound")
	}
	refused(b, window.Remote().Key())
	refused(b, b.mr.Remote().Key())

	first := b.bind(window, b.mr.All()).Key()
	refused(a, first)
	requireRefused(t, b.post(func(s *sideway.Batch) { s.Bind(1, window, b.mr.All(), sideway.RemoteRead) }), "still bound")
	requireRefused(t, b.post(func(s *sideway.Batch) {
		s.Invalidate(3, first)
		s.Invalidate(4, first)
	}), "request 2", "no window is bound")
	b.mustPost(func(s *sideway.Batch) { s.Invalidate(3, first) })
	b.sent(3, sideway.OpLocalInvalidate)
	refused(b, first)

	second := b.bind(window, b.mr.All()).Key()
	refused(b, first)
	b.recv(5, sideway.Buffer{})
	a.mustPost(func(s *sideway.Batch) { s.Send(6, sideway.Buffer{}).Invalidate(second) })
	a.sent(6, sideway.OpSend)
	b.received(5)
	refused(b, second)
	exchange(t, a, b)
}

func TestClosingAnMRRevokesItsWindows(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	a, b := setup{}.pair(t)
	window := must(b.pd.AllocMW())
	const access = sideway.LocalWrite | sideway.WindowBind
	region := must(b.pd.AllocMR(64, access))
	stale := b.bind(window, region.All())
	require.NoError(t, region.Close())

	next := must(b.pd.AllocMR(64, access)) // on mlx5 it may get the key of the first
	a.writeEnds(b.bind(window, next.All()), sideway.StatusSuccess)
	a.writeEnds(stale, sideway.StatusRemoteAccessError)
}

func TestResetAndCloseOfAQPRevokeItsWindows(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	a, b := setup{}.pair(t)
	window := must(b.pd.AllocMW())
	stale := b.bind(window, b.mr.All())
	reconnect(t, a, b)
	a.writeEnds(stale, sideway.StatusRemoteAccessError)

	reconnect(t, a, b)
	a.writeEnds(b.bind(window, b.mr.All()), sideway.StatusSuccess)
	require.NoError(t, b.qp.Close())
	require.NoError(t, b.mr.Close())
	require.NoError(t, window.Close())
}

func TestWindowToPartOfARegionIsRefusedWhereItsBoundsAreNotChecked(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	a, b := setup{}.pair(t)
	window, part := must(b.pd.AllocMW()), b.mr.Range(4096, 64)
	err := b.post(func(s *sideway.Batch) { s.Bind(1, window, part, sideway.RemoteWrite) })
	if bridge.QuirksOf(b.pd.Device()).LooseWindows {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		requireRefused(t, err, "does not check a window's bounds", "AllowWholeRegion")
		return
	}
	require.NoError(t, err)
	b.sent(1, sideway.OpBind)
	a.writeEnds(sideway.NewRemoteBuffer(b.mr.Remote().Addr(), 8, window.Remote().Key()), sideway.StatusRemoteAccessError)
}

func TestWindowThatMovesOnOutlivesItsFormerRegion(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	a, b := setup{}.pair(t)
	window, former := must(b.pd.AllocMW()), must(b.pd.AllocMR(64, sideway.LocalWrite|sideway.WindowBind))
	key := b.bind(window, former.All()).Key()
	b.mustPost(func(s *sideway.Batch) { s.Invalidate(3, key) })
	b.sent(3, sideway.OpLocalInvalidate)
	b.mustPost(func(s *sideway.Batch) {
		s.Bind(1, window, b.mr.All(), sideway.RemoteWrite)
		require.NoError(t, former.Close())
	})
	b.sent(1, sideway.OpBind)
	a.writeEnds(window.Remote(), sideway.StatusSuccess)
}
