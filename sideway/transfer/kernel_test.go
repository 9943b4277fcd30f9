//go:build linux && (rxe || model)

package transfer

import (
	"bytes"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// One path stays within the first device, and the other crosses the link.
func TestLinkIsCutAndRestoredInMidTransfer(t *testing.T) {
	link := testbed.NewLink(t)
	side := func(end testbed.End) Config {
		dev, err := sideway.Open(end.Device)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, dev.Close()) })
		return Config{Devices: []*sideway.Device{sidewaytest.Open(t), dev}, AckTimeout: 14}
	}
	r := newRig(t, side(link.A), side(link.B), 1<<20)
	require.NoError(t, r.local.Prefer(link.A.Device))
	// One transfer follows another, however long it takes to cut the link.
	var stop atomic.Bool
	defer stop.Store(true)
	written := start(func() error {
		for seed := byte(0); !stop.Load(); seed++ {
			fill(r.local.Bytes(), seed)
			if err := r.peer.WriteNotify(t.Context(), r.all(), []byte{seed}); err != nil {
				return err
			}
			notices := r.notices()
			if !r.same() || !slices.Equal(notices, []string{string([]byte{seed})}) {
				return fmt.Errorf("transfer %d has left wrong data, or the notices %q", seed, notices)
			}
		}
		return nil
	})
	eventually(t, func() bool { return r.moved() > 0 })
	link.SetLoss(100)
	eventually(t, func() bool { return r.peer.Stats()[1].Failures > 0 })
	eventually(t, func() bool { return r.peer.Stats()[0].BytesWritten > 0 })
	link.SetLoss(0)
	stop.Store(true)
	require.NoError(t, written())
	require.Positive(t, link.Dropped())

	r.awaitAllUp(t)
	before := r.peer.Stats()[1].BytesWritten
	r.writeAll(t, 2)
	require.Greater(t, r.peer.Stats()[1].BytesWritten, before, "the path was not taken back")
}

func TestDefaultIsEveryActiveDevice(t *testing.T) {
	if !testbed.OnModel() {
		t.Skip("only the model has several devices from the start")
	}
	t.Setenv(sideway.DeviceEnv, "")
	r := newRig(t, Config{}, Config{}, 1<<20)
	r.writeAll(t, 1)
	require.Len(t, r.peer.Stats(), 3)
	for _, s := range r.peer.Stats() {
		require.Equal(t, s.Device, s.RemoteDevice)
		require.Positive(t, s.BytesWritten)
	}
}

func TestDMABufIsWrittenThroughEveryNIC(t *testing.T) {
	if !testbed.OnModel() {
		t.Skip("Soft-RoCE and siw register no dma-buf")
	}
	cfg := twice(t)
	r := newRig(t, cfg, cfg, 1<<20)
	fd, err := unix.MemfdCreate("gpu", 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	require.NoError(t, unix.Ftruncate(fd, 1<<20))
	r.remote, err = r.far.RegisterUncheckedDMABuf(sideway.DMABuf{FD: fd, Len: 1 << 20, IOVA: 1 << 40}, readWrite)
	require.NoError(t, err)
	fill(r.local.Bytes(), 1)
	require.NoError(t, r.peer.WriteNotify(t.Context(), r.all(), nil))
	got := make([]byte, 1<<20)
	_, err = unix.Pread(fd, got, 0)
	require.NoError(t, err)
	require.True(t, bytes.Equal(r.local.Bytes(), got))
}
