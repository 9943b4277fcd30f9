package transfer

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestScatteredBlocksGoThereAndBackOnEveryPath(t *testing.T) {
	const page, pages = 4096, 256
	cfg := twice(t)
	r := newRig(t, cfg, cfg, page*pages)
	fill(r.local.Bytes(), 1)
	sent, want := bytes.Clone(r.local.Bytes()), make([]byte, page*pages)
	blocks := []Block{r.block(page*pages, 0, 0)}
	for from, to := range rand.New(rand.NewPCG(1, 1)).Perm(pages) {
		blocks = append(blocks, r.block(from*page, to*page, page))
		copy(want[to*page:], sent[from*page:][:page])
	}
	written := start(func() error { return r.peer.WriteNotify(t.Context(), blocks, []byte("request 7")) })
	notice, err := r.far.NextNotice(t.Context())
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, r.remote.Bytes()), "the notice has overtaken data")
	require.Equal(t, Notice{[]byte("request 7"), r.peer.Stats()[0].Local}, notice)
	require.NoError(t, written())

	clear(r.local.Bytes())
	require.NoError(t, r.peer.ReadNotify(t.Context(), blocks, nil))
	require.True(t, bytes.Equal(sent, r.local.Bytes()))
	require.Equal(t, []string{""}, r.notices())
	require.EqualValues(t, 2*page*pages, r.moved())
	require.Len(t, r.peer.Stats(), 2)
	for _, s := range r.peer.Stats() {
		require.Positive(t, s.BytesWritten)
		require.Zero(t, s.InFlight+s.Failures)
	}
}

func TestConcurrentTransfersEachGetTheirResultAndNotice(t *testing.T) {
	const callers, each = 8, 100_000
	cfg := twice(t)
	r := newRig(t, cfg, cfg, callers*each)
	fill(r.local.Bytes(), 1)
	var all errgroup.Group
	var want []string
	for i := range callers {
		want = append(want, fmt.Sprint(i))
		all.Go(func() error {
			return r.peer.WriteNotify(t.Context(), []Block{r.block(i*each, i*each, each)}, fmt.Append(nil, i))
		})
	}
	require.NoError(t, all.Wait())
	require.True(t, r.same())
	require.ElementsMatch(t, want, r.notices())
}

func TestWrongBlockIsRefusedBeforeAnythingMoves(t *testing.T) {
	cfg := twice(t)
	r := newRig(t, cfg, cfg, 100)
	remote := r.remote.Descriptor()
	longer, closedLocal, closedRemote := remote, register(t, r.near, 100, sideway.LocalWrite), register(t, r.far, 100, readWrite)
	longer.length++
	fill(r.local.Bytes(), 9)
	// The peer's keys are known here by the time that it closes the region.
	require.NoError(t, r.peer.Write(t.Context(), []Block{{Local: r.local, Remote: closedRemote.Descriptor()}}))
	require.NoError(t, closedRemote.Close())
	require.NoError(t, closedLocal.Close())
	for name, c := range map[string]struct {
		block Block
		read  bool
		want  error
	}{
		"past the local end":     {block: r.block(1, 0, 100), want: ErrBadBlock},
		"past the remote end":    {block: r.block(0, 1, 100), want: ErrBadBlock},
		"negative offset":        {block: r.block(0, -1, 1), want: ErrBadBlock},
		"negative length":        {block: r.block(1, 1, -1), want: ErrBadBlock},
		"overflow":               {block: r.block(math.MaxInt, 0, 2), want: ErrBadBlock},
		"no local region":        {block: Block{Remote: remote}, want: ErrBadBlock},
		"no descriptor":          {block: Block{Local: r.local}, want: ErrBadBlock},
		"another agent's region": {block: Block{Local: r.remote, Remote: remote}, want: ErrBadBlock},
		"our own descriptor":     {block: Block{Local: r.local, Remote: r.local.Descriptor()}, want: ErrNoRegion},
		"damaged descriptor":     {block: Block{Local: r.local, Remote: longer}, want: ErrNoRegion},
		"closed remote region":   {block: Block{Local: r.local, Remote: closedRemote.Descriptor(), Len: 1}, want: ErrNoRegion},
		"closed local region":    {block: Block{Local: closedLocal, Remote: remote}, want: net.ErrClosed},
		"no right to write":      {block: Block{Local: r.local, Remote: register(t, r.far, 1, sideway.RemoteRead).Descriptor()}, want: ErrBadBlock},
		"no right to read":       {block: Block{Local: r.local, Remote: register(t, r.far, 1, sideway.RemoteWrite).Descriptor()}, read: true, want: ErrBadBlock},
		"read into read-only":    {block: Block{Local: register(t, r.near, 1, 0), Remote: remote}, read: true, want: ErrBadBlock},
	} {
		do := r.peer.WriteNotify
		if c.read {
			do = r.peer.ReadNotify
		}
		require.ErrorIs(t, do(t.Context(), append(r.all(), c.block), nil), c.want, name)
	}
	require.ErrorIs(t, r.peer.WriteNotify(t.Context(), r.all(), make([]byte, MaxNoticeSize+1)), endpoint.ErrTooLarge)
	require.Equal(t, make([]byte, 100), r.remote.Bytes())
	require.Empty(t, r.notices())
	for _, s := range r.peer.Stats() {
		require.Zero(t, s.Failures)
	}
	r.writeAll(t, 1)
}

func TestRegionThatClosesUnderATransferFailsOnlyThat(t *testing.T) {
	cfg := twice(t)
	r := newRig(t, cfg, cfg, 256<<10)
	doomed := register(t, r.far, r.local.Len(), readWrite)
	var blocks []Block
	for range 4000 {
		blocks = append(blocks, Block{Local: r.local, Remote: doomed.Descriptor(), Len: doomed.Len()})
	}
	written := start(func() error { return r.peer.Write(t.Context(), blocks) })
	eventually(t, func() bool { return r.moved() > 0 })
	require.NoError(t, doomed.Close())
	require.ErrorIs(t, written(), ErrNoRegion)
	r.writeAll(t, 1)
}

func TestRestartedPeerIsAnErrorAndItsNewMemoryIsUntouched(t *testing.T) {
	cfg := twice(t)
	cfg.Devices = cfg.Devices[:1]
	r := newRig(t, cfg, cfg, 4096)
	r.writeAll(t, 1)
	old, memory, port := r.all(), r.remote.Bytes(), r.far.Addrs()[0].Port()
	require.NoError(t, r.far.Close())
	clear(memory)
	r.far = newAgent(t, cfg)
	var err error
	r.remote, err = r.far.Register(memory, readWrite) // at the same address, and perhaps with the same key
	require.NoError(t, err)
	eventually(t, func() bool { return r.far.Listen(port) == nil }) // the kernel frees a port in the background
	require.ErrorIs(t, r.peer.Write(t.Context(), old), ErrRestarted)
	r.open(t)
	require.ErrorIs(t, r.peer.Write(t.Context(), old), ErrNoRegion)
	require.Equal(t, make([]byte, len(memory)), memory)
	r.writeAll(t, 2)
}

func TestOpenSaysWhyItIsRefused(t *testing.T) {
	cfg := twice(t)
	near := newAgent(t, cfg)
	cfg.Allow = func(netip.Addr) bool { return false }
	far := newAgent(t, cfg)
	require.NoError(t, far.Listen(0))
	require.ErrorContains(t, far.Listen(0), "already")
	_, err := near.Open(t.Context(), far.Addrs()[0].String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "Config.Allow")

	stranger, err := endpoint.Config{Device: cfg.Devices[0]}.Listen(t.Context(), sidewaytest.HostPort(t, cfg.Devices[0]))
	require.NoError(t, err)
	defer stranger.Close()
	rejected := start(func() error {
		ep, err := stranger.Next(t.Context())
		if err != nil {
			return err
		}
		later := hello{}.encode()
		later[len(magic)]++
		return ep.Reject(later)
	})
	_, err = newAgent(t, Config{Devices: cfg.Devices[:1]}).Open(t.Context(), stranger.Addr().String())
	require.ErrorIs(t, err, endpoint.ErrProtocol)
	require.ErrorContains(t, err, "version 2")
	require.NoError(t, rejected())
}

func TestCloseEndsTransfersAndLaterCalls(t *testing.T) {
	cfg := twice(t)
	r := newRig(t, cfg, cfg, 256<<10)
	var blocks []Block
	for range 100_000 {
		blocks = append(blocks, r.all()...)
	}
	written := start(func() error { return r.peer.Write(t.Context(), blocks) })
	eventually(t, func() bool { return r.moved() > 0 })
	require.NoError(t, r.near.Close())
	require.ErrorIs(t, written(), net.ErrClosed)
	require.ErrorIs(t, r.peer.Read(t.Context(), nil), net.ErrClosed)
	require.ErrorIs(t, r.near.Listen(0), net.ErrClosed)
	_, err := r.near.Open(t.Context(), r.far.Addrs()[0].String())
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = r.near.Register(make([]byte, 1), 0)
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = r.near.NextNotice(context.Background())
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestNoticeWaitsForRoom(t *testing.T) {
	cfg := twice(t)
	r := newRig(t, cfg, cfg, 1)
	for range maxNotices {
		r.far.notices <- Notice{}
	}
	fill(r.local.Bytes(), 1)
	notified := start(func() error { return r.peer.WriteNotify(t.Context(), r.all(), []byte("last")) })
	eventually(t, func() bool { return r.moved() > 0 })
	got := r.notices()
	require.NoError(t, notified())
	require.Equal(t, "last", strings.Join(append(got, r.notices()...), ""))
}

func TestDescriptorSurvivesItsForms(t *testing.T) {
	want := Descriptor{agent: 1, region: 2, length: 3}
	text, err := json.Marshal(want)
	require.NoError(t, err)
	require.Equal(t, `"000000000000000100000000000000020000000000000003"`, string(text))
	var fromJSON, fromBinary Descriptor
	require.NoError(t, json.Unmarshal(text, &fromJSON))
	binary, err := want.MarshalBinary()
	require.NoError(t, err)
	require.NoError(t, fromBinary.UnmarshalBinary(binary))
	require.Equal(t, []Descriptor{want, want}, []Descriptor{fromJSON, fromBinary})
	for _, wrong := range []string{"", "0001", strings.Repeat("g", 48), strings.Repeat("f", 48)} {
		require.Error(t, fromJSON.UnmarshalText([]byte(wrong)), wrong)
	}
}

func TestNICsArePairedByRail(t *testing.T) {
	// Each NIC is a name and the third byte of its address.
	pairs := func(ours, theirs string) []pair {
		var local []*nic
		var remote []remoteNIC
		for n := range strings.FieldsSeq(ours) {
			local = append(local, &nic{name: n[:1], subnet: netip.MustParsePrefix("198.18." + n[1:] + ".0/24")})
		}
		for n := range strings.FieldsSeq(theirs) {
			remote = append(remote, remoteNIC{Name: n[:1], Addr: netip.MustParseAddrPort("198.18." + n[1:] + ".2:1")})
		}
		return pairNICs(local, remote)
	}
	require.Equal(t, []pair{{0, 1}, {1, 0}}, pairs("a1 b2", "a2 b1"), "by subnet")
	require.Equal(t, []pair{{0, 1}, {1, 0}}, pairs("a1 b1", "b1 a1"), "by name")
	require.Equal(t, []pair{{0, 0}, {1, 1}}, pairs("a1 b2", "c3 d4"), "by order")
	require.Equal(t, []pair{{0, 0}, {0, 2}, {1, 1}, {1, 3}}, pairs("a1 b1", "a1 b1 c1 d1"), "evenly")
	require.Equal(t, []pair{{0, 2}, {0, 0}, {1, 3}, {1, 1}}, pairs("c1 d2", "a3 b4 c5 d6"), "with some of the rails")
}

func TestUncheckedRegionIsWrittenAndRead(t *testing.T) {
	const size = 256 << 10
	cfg := twice(t)
	r := newRig(t, cfg, cfg, size)
	// The region does not keep this memory alive, so it is borrowed from one that does.
	memory := r.remote.Bytes()
	var err error
	r.remote, err = r.far.RegisterUnchecked(unsafe.Pointer(&memory[0]), size, readWrite)
	require.NoError(t, err)
	require.Nil(t, r.remote.Bytes())
	require.Equal(t, size, r.remote.Descriptor().Len())

	fill(r.local.Bytes(), 1)
	require.NoError(t, r.peer.WriteNotify(t.Context(), r.all(), nil))
	require.True(t, bytes.Equal(r.local.Bytes(), memory))
	fill(memory, 2)
	require.NoError(t, r.peer.Read(t.Context(), r.all()))
	require.True(t, bytes.Equal(r.local.Bytes(), memory))
	require.NoError(t, r.remote.Close())
	require.ErrorIs(t, r.peer.Read(t.Context(), r.all()), ErrNoRegion)
}
