//go:build !rxe && !model

package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// softRig has devices of its own on both sides. A path that is cut fails within 35 ms.
type softRig struct {
	*rig
	nearDevs, farDevs []*sidewaytest.Device
}

func newSoftRig(t testing.TB, nics, size int, timeout time.Duration) softRig {
	sidewaytest.Needs(t, sidewaytest.RC)
	_, measuring := t.(*testing.B)
	side := func() (devs []*sidewaytest.Device, cfg Config) {
		cfg.AckTimeout, cfg.Timeout = 10, timeout
		if measuring {
			cfg.AckTimeout = 0
		}
		for range nics {
			dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Lenient: measuring})
			devs, cfg.Devices = append(devs, dev), append(cfg.Devices, dev.Device)
		}
		return devs, cfg
	}
	nearDevs, near := side()
	farDevs, far := side()
	return softRig{newRig(t, near, far, size), nearDevs, farDevs}
}

func (r softRig) setSpeeds(t testing.TB, mbps ...int) {
	for i, dev := range r.nearDevs {
		require.NoError(t, dev.SetSpeed(1, mbps[i%len(mbps)]))
	}
}

func (r softRig) inboundLinks() []*inboundLink {
	r.far.mu.Lock()
	defer r.far.mu.Unlock()
	return slices.Collect(maps.Values(r.far.inbound))
}

// inboundOn returns the far end of the link that a path has now.
func (r softRig) inboundOn(path int) *inboundLink {
	r.peer.mu.Lock()
	defer r.peer.mu.Unlock()
	links := r.inboundLinks()
	return links[slices.IndexFunc(links, func(g *inboundLink) bool { return g.id == r.peer.paths[path].link.id })]
}

func TestLinkIsCutAndRestoredInMidTransfer(t *testing.T) {
	for _, read := range []bool{false, true} {
		r := newSoftRig(t, 4, 4<<20, 0)
		r.setSpeeds(t, 100)
		do, source := r.peer.WriteNotify, r.local
		if read {
			do, source = r.peer.ReadNotify, r.remote
		}
		fill(source.Bytes(), 1)
		want := bytes.Clone(source.Bytes())
		release := r.nearDevs[2].Hold() // so that the cut finds slices in flight, however late it comes
		done := start(func() error { return do(t.Context(), r.all(), []byte("done")) })
		eventually(t, func() bool { return r.peer.Stats()[2].InFlight > 0 })
		require.NoError(t, r.farDevs[2].SetLink(1, false))
		release()
		eventually(t, func() bool { return r.peer.Stats()[2].Failures > 0 })
		require.NoError(t, r.farDevs[2].SetLink(1, true))
		require.NoError(t, done())
		require.True(t, r.same() && bytes.Equal(want, source.Bytes()))
		require.Equal(t, []string{"done"}, r.notices())

		r.setSpeeds(t, 0)
		r.awaitAllUp(t)
		before := r.peer.Stats()[2].BytesWritten
		r.writeAll(t, 2)
		require.Greater(t, r.peer.Stats()[2].BytesWritten, before, "the path was not taken back")
	}
}

func TestPeerHasClosedAFailedPathBeforeTheSuccess(t *testing.T) {
	r := newSoftRig(t, 2, 1<<20, 0)
	require.NoError(t, r.peer.Write(t.Context(), []Block{r.block(0, 0, 0)}))
	failed := r.inboundOn(1)
	r.nearDevs[1].SetSilent(true) // so the peer hears no disconnect
	r.writeAll(t, 1)
	require.Error(t, failed.ep.Err())
}

func TestUnreachablePeerLeavesTheRangeUndefinedUntilItConfirms(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries) // which fail our end of the path long before the keepalive fails the peer's
	r := newSoftRig(t, 2, 1<<20, 400*time.Millisecond)
	require.NoError(t, r.local.Prefer(r.nearDevs[0].Name()))
	r.writeAll(t, 1)
	failed := r.inboundOn(0)
	r.nearDevs[0].SetSilent(true)
	require.NoError(t, r.nearDevs[1].SetLink(1, false))
	err := r.peer.WriteNotify(t.Context(), r.all(), nil)
	require.ErrorIs(t, err, ErrUndefined)
	require.ErrorIs(t, err, ErrUnreachable)
	require.ErrorContains(t, err, r.nearDevs[0].Name())
	require.NotErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, r.peer.Close())
	require.NoError(t, failed.ep.Err())

	require.NoError(t, r.nearDevs[1].SetLink(1, true))
	r.peer, err = r.near.Open(t.Context(), r.far.Addrs()[1].String())
	require.NoError(t, err)
	r.writeAll(t, 2)
	require.Error(t, failed.ep.Err(), "the old Peer's path could still spoil this write")
	require.Empty(t, r.notices())
}

func TestCanceledWriteToASilentPeerIsUndefinedAndAReadIsNot(t *testing.T) {
	r := newSoftRig(t, 1, 1<<20, time.Second)
	r.writeAll(t, 1)
	release := r.nearDevs[0].Hold()
	ctx, cancel := context.WithCancel(t.Context())
	written := start(func() error { return r.peer.Write(ctx, []Block{r.block(0, 0, 100)}) })
	read := start(func() error { return r.peer.Read(ctx, []Block{r.block(100, 100, 100)}) })
	eventually(t, func() bool { return r.peer.Stats()[0].InFlight == 200 })
	r.farDevs[0].SetSilent(true)
	cancel()
	release()
	err := written()
	require.ErrorIs(t, err, ErrUndefined)
	require.NotErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, read(), context.Canceled)
}

func TestPathThatTakesLongerThanTheTimeoutToFailIsSurvived(t *testing.T) {
	r := newSoftRig(t, 2, 100, 300*time.Millisecond)
	r.writeAll(t, 1)
	require.NoError(t, r.local.Prefer(r.nearDevs[0].Name()))
	release := r.nearDevs[0].Hold()
	time.AfterFunc(350*time.Millisecond, func() {
		r.nearDevs[0].SetSilent(true)
		release()
	})
	r.writeAll(t, 2)
}

// A NIC may give a closed region's key to the next one, so no slice may carry it after Close.
func TestClosingARegionStopsATransferBeforeItsKeysDie(t *testing.T) {
	r := newSoftRig(t, 1, (slicesInFlight+1)*maxSlice, 0)
	require.NoError(t, r.peer.Write(t.Context(), []Block{r.block(0, 0, 0)}))
	release := r.nearDevs[0].Hold()
	written := start(func() error { return r.peer.Write(t.Context(), r.all()) })
	eventually(t, func() bool { return r.peer.Stats()[0].InFlight > 0 })
	posted := r.peer.Stats()[0].InFlight
	closed := start(r.remote.Close)
	eventually(t, func() bool {
		r.peer.mu.Lock()
		defer r.peer.mu.Unlock()
		return len(r.peer.regions) == 0
	})
	release()
	require.NoError(t, closed())
	require.ErrorIs(t, written(), ErrNoRegion)
	require.EqualValues(t, posted, r.moved())
	require.Zero(t, r.peer.Stats()[0].Failures)
}

// The transfer looks its keys up while only path 0 is up, moves to path 1, and then loses path 0.
func TestClosingARegionStopsATransferThatHasMovedToANewLink(t *testing.T) {
	r := newSoftRig(t, 2, 128<<20, 0)
	r.setSpeeds(t, 200) // so that the transfer outlasts the test
	require.NoError(t, r.local.Prefer(r.nearDevs[1].Name()))
	require.NoError(t, r.farDevs[1].SetLink(1, false))
	r.peer.mu.Lock()
	r.peer.paths[1].link.fail(errFenced)
	r.peer.mu.Unlock()
	eventually(t, func() bool { return r.peer.Stats()[1].Failures == 1 })

	written := start(func() error { return r.peer.Write(t.Context(), r.all()) })
	eventually(t, func() bool { return r.peer.Stats()[0].InFlight > 0 })
	require.NoError(t, r.farDevs[1].SetLink(1, true))
	eventually(t, func() bool {
		stats := r.peer.Stats()
		return stats[0].InFlight == 0 && stats[1].InFlight > 0
	})
	r.inboundOn(0).close(errFenced)

	require.NoError(t, r.remote.Close())
	assert.Zero(t, r.peer.Stats()[1].InFlight, "slices still carry the closed region's key")
	require.ErrorIs(t, written(), ErrNoRegion)
	require.EqualValues(t, 1, r.peer.Stats()[1].Failures, "a healthy path was closed")
}

func TestNoticeWhoseAnswerIsLostArrivesOnce(t *testing.T) {
	r := newSoftRig(t, 2, 1, 0)
	release := r.farDevs[0].Hold()
	notified := start(func() error { return r.peer.WriteNotify(t.Context(), nil, []byte("once")) })
	_, err := r.far.NextNotice(t.Context())
	require.NoError(t, err)
	r.farDevs[0].SetSilent(true)
	release()
	r.peer.mu.Lock()
	r.peer.paths[0].link.fail(errFenced) // sooner than the keepalive would
	r.peer.mu.Unlock()
	require.NoError(t, notified())
	require.Empty(t, r.notices())
}

func TestNearestNICsCarryTheDataWhileTheyHaveAPath(t *testing.T) {
	r := newSoftRig(t, 3, 1<<20, 0)
	used := func() (paths []int) {
		before := r.peer.Stats()
		r.writeAll(t, byte(r.moved()>>20))
		for i, s := range r.peer.Stats() {
			if s.BytesWritten > before[i].BytesWritten {
				paths = append(paths, i)
			}
		}
		return paths
	}
	require.ErrorContains(t, r.local.Prefer("mlx5_9"), r.nearDevs[0].Name())
	require.NoError(t, r.local.Prefer(r.nearDevs[0].Name(), r.nearDevs[1].Name()))
	require.NoError(t, r.remote.Prefer(r.farDevs[1].Name()))
	require.Equal(t, []int{1}, used())
	r.farDevs[1].SetSilent(true)
	require.Equal(t, []int{0}, used())
	r.farDevs[0].SetSilent(true)
	require.Equal(t, []int{2}, used())
}

func TestMemoryPrefersTheNICsOfItsNUMANode(t *testing.T) {
	r := newSoftRig(t, 3, 1<<20, 0)
	page := make([]byte, 64)
	node := numaNodeOf(page)
	if node < 0 {
		t.Skip("the kernel does not tell the node of a page")
	}
	r.near.nics[0].numaNode, r.near.nics[1].numaNode, r.near.nics[2].numaNode = node+1, node, node
	region, err := r.near.Register(page, 0)
	require.NoError(t, err)
	require.EqualValues(t, 0b110, region.preferred.Load())
}

func TestSlicesFollowTheMeasuredRates(t *testing.T) {
	now := time.Now()
	p := &Peer{}
	for i, took := range []time.Duration{time.Millisecond, 3 * time.Millisecond} {
		path := &path{pair: pair{i, i}, link: newLink(t.Context(), 0, nil), meter: newMeter(0, 0)}
		for range 100 {
			path.meter.started(maxSlice, now.Add(-took))
			path.meter.finished(maxSlice, now)
		}
		p.paths = append(p.paths, path)
	}
	for g := (&group{localPreferred: allNICs, remotePreferred: allNICs, left: 4 << 20}); g.left > 0; {
		path, size := p.choose(g, now)
		require.Positive(t, size)
		path.meter.started(size, now)
		g.left -= size
	}
	require.InDelta(t, 1<<20, p.paths[1].meter.inFlight, minSlice)
}

// Each case runs some transfers at once, on ranges of their own, beside cancels and cut links.
func TestBlocksCancelsAndFailures(t *testing.T) {
	const lanes, laneSize, cell = 3, 256 << 10, 16 << 10
	r := newSoftRig(t, 3, lanes*laneSize, 0)
	r.setSpeeds(t, 4000, 2000)
	cells := make([]int, laneSize/cell)
	for i := range cells {
		cells[i] = i * cell
	}
	seed := byte(0)
	rapid.Check(t, func(rt *rapid.T) {
		seed += 2
		fill(r.local.Bytes(), seed)
		fill(r.remote.Bytes(), seed+1)
		wantLocal, wantRemote := bytes.Clone(r.local.Bytes()), bytes.Clone(r.remote.Bytes())
		delay := rapid.Map(rapid.IntRange(0, 1000), func(us int) time.Duration { return time.Duration(us) * time.Microsecond })
		var calls []func() error
		for lane := range lanes {
			var blocks []Block
			for i, to := range rapid.Permutation(cells).Draw(rt, "places") {
				length := cell - rapid.IntRange(0, cell).Draw(rt, "gap")
				blocks = append(blocks, r.block(lane*laneSize+cells[i], lane*laneSize+to, length))
			}
			read, timeout := rapid.Bool().Draw(rt, "read"), time.Minute
			if rapid.Bool().Draw(rt, "cancel") {
				timeout = delay.Draw(rt, "after")
			}
			calls = append(calls, func() error { return r.checkedTransfer(blocks, read, timeout, lane, wantLocal, wantRemote) })
		}
		victim, fault, after := rapid.IntRange(0, 2).Draw(rt, "path"), rapid.IntRange(0, 9).Draw(rt, "fault"), delay.Draw(rt, "fault after")

		var waits []func() error
		for _, call := range calls {
			waits = append(waits, start(call))
		}
		time.Sleep(after)
		switch {
		case fault == 9 && victim > 0: // one path always comes back at once
			r.farDevs[victim].SetSilent(true)
		case fault > 4:
			links := r.inboundLinks()
			for _, g := range links[:min(victim+1, len(links))] {
				g.fail(errFenced)
			}
		}
		var succeeded []string
		var wrong error
		for lane, wait := range waits {
			err := wait()
			if err == nil {
				succeeded = append(succeeded, fmt.Sprint(lane))
			} else if !errors.Is(err, context.DeadlineExceeded) {
				wrong = errors.Join(wrong, err)
			}
		}
		r.farDevs[victim].SetSilent(false)
		require.NoError(rt, wrong)
		require.ElementsMatch(rt, succeeded, r.notices())
		require.True(rt, bytes.Equal(wantLocal, r.local.Bytes()) && bytes.Equal(wantRemote, r.remote.Bytes()))
		for _, s := range r.peer.Stats() {
			require.Zero(rt, s.InFlight)
		}
	})
}

// checkedTransfer notes what the target must hold from the moment that the transfer has returned:
// the source after a success, and after a cancel whatever it has then.
func (r softRig) checkedTransfer(blocks []Block, read bool, timeout time.Duration, lane int, wantLocal, wantRemote []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	do := r.peer.WriteNotify
	if read {
		do = r.peer.ReadNotify
	}
	err := do(ctx, blocks, fmt.Append(nil, lane))
	for _, b := range blocks {
		want, source, target := wantRemote[b.RemoteOffset:], wantLocal[b.LocalOffset:], r.remote.Bytes()[b.RemoteOffset:]
		if read {
			want, source, target = source, want, r.local.Bytes()[b.LocalOffset:]
		}
		if err != nil {
			source = target
		}
		copy(want[:b.Len], source)
	}
	return err
}

// BenchmarkPaths writes 64 MiB at a time over ports of 1 Gbit/s. They are slowed down after Open,
// so the shares come from what was measured. 100% is the sum of the ports' speeds.
func BenchmarkPaths(b *testing.B) {
	for _, c := range []struct {
		name string
		mbps []int
	}{{"one", []int{1000}}, {"four", []int{1000, 1000, 1000, 1000}}, {"uneven", []int{1000, 1000, 1000, 500}}} {
		b.Run(c.name, func(b *testing.B) {
			r := newSoftRig(b, len(c.mbps), 64<<20, 0)
			r.writeAll(b, 1)
			r.setSpeeds(b, c.mbps...)
			fill(r.local.Bytes(), 2)
			b.SetBytes(int64(r.local.Len()))
			for b.Loop() {
				require.NoError(b, r.peer.Write(b.Context(), r.all()))
			}
			require.True(b, r.same())
			sum := 0
			for _, mbps := range c.mbps {
				sum += mbps
			}
			b.ReportMetric(100*float64(b.N*r.local.Len())*8/1e6/b.Elapsed().Seconds()/float64(sum), "%-of-ports")
		})
	}
}

// A dialer has its link before the listener has heard the last message of the handshake.
func TestClosingARegionSparesALinkThatIsStillBeingAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newSoftRig(t, 1, 1, 0)
		listener, err := r.far.listenOn(r.far.nics[0], netip.AddrPortFrom(r.far.nics[0].addr, 0))
		require.NoError(t, err)
		defer listener.Close()
		dialed := start(func() error {
			l, _, err := r.peer.dial(t.Context(), r.near.nics[0], listener.Addr().String(), r.far.id)
			if err != nil {
				return err
			}
			return l.serve(r.peer.handleRevoke)
		})
		ep, err := listener.Next(t.Context())
		require.NoError(t, err)
		late := r.far.admit(ep)

		r.writeAll(t, 1)
		closed := start(r.remote.Close)
		synctest.Wait()
		r.far.running.Go(func() { r.far.serveInbound(late) })
		require.NoError(t, closed())
		require.NoError(t, context.Cause(late.life))
		late.close(net.ErrClosed)
		require.ErrorIs(t, dialed(), syscall.ECONNRESET)
	})
}

func TestNoticeToASilentPeerIsUnconfirmed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newSoftRig(t, 1, 1, 0)
		release := r.farDevs[0].Hold() // the peer gets the notice, but its reply does not leave
		ctx, cancel := context.WithCancel(t.Context())
		notified := start(func() error { return r.peer.WriteNotify(ctx, nil, []byte("once")) })
		_, err := r.far.NextNotice(t.Context())
		require.NoError(t, err)
		cancel()
		err = notified()
		require.ErrorIs(t, err, ErrUnconfirmed)
		require.NotErrorIs(t, err, context.Canceled)

		release()
		require.NoError(t, r.peer.WriteNotify(t.Context(), nil, []byte("next")))
		require.Equal(t, []string{"next"}, r.notices())
	})
}

func TestListenerThatEndsIsReplacedOnItsPort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newSoftRig(t, 1, 1, 0)
		nic := r.far.nics[0]
		listener, err := r.far.listenOn(nic, netip.AddrPortFrom(nic.addr, 0))
		require.NoError(t, err)
		address := listener.Addr().String()
		r.far.running.Go(func() { r.far.acceptLoop(nic, listener) })
		synctest.Wait()

		// Another listener holds the port for a while, so the first tries to replace it fail.
		require.NoError(t, listener.Close())
		squatter, err := r.far.listenOn(nic, listener.Addr())
		require.NoError(t, err)
		time.Sleep(time.Second)
		require.NoError(t, squatter.Close())
		time.Sleep(lastPause)

		r.peer, err = r.near.Open(t.Context(), address)
		require.NoError(t, err)
		r.writeAll(t, 1)
	})
}

func TestReadIntoADMABufOnIWARPNeedsRemoteWrite(t *testing.T) {
	cfg := Config{Devices: []*sideway.Device{sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP}).Device}}
	r := newRig(t, cfg, cfg, 100)
	r.local.isDMABuf = true // the software device registers none
	err := r.peer.Read(t.Context(), r.all())
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorIs(t, err, ErrBadBlock)
	r.writeAll(t, 1)

	r.local = register(t, r.near, 100, sideway.RemoteWrite)
	r.local.isDMABuf = true
	require.NoError(t, r.peer.Read(t.Context(), r.all()))
	require.True(t, r.same())
}
