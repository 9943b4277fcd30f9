//go:build !race && !rxe && !model

package transfer

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestTransferAllocatesNothing(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Lenient: true})
	cfg := Config{Devices: []*sideway.Device{dev.Device, dev.Device}}
	r := newRig(t, cfg, cfg, 256<<10)
	ctx, blocks := t.Context(), r.all()
	var err error
	alloctest.RequireNone(t, 200, func() { err = errors.Join(err, r.peer.Write(ctx, blocks), r.peer.Read(ctx, blocks)) })
	require.NoError(t, err)
}
