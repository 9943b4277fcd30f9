package cm_test

// These tests are of what Chelsio's NICs do otherwise than Soft-iWARP. A software device stands for one.

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func newChelsio(t *testing.T) *sideway.Device {
	t.Helper()
	return sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.Profile(soft.Chelsio)}).Device
}

// dialChelsio dials a new listener, which gives the request to answer. It returns the ids of both sides.
func dialChelsio(t *testing.T, answer func(*cm.ID) error) (client, server *cm.ID, err error) {
	t.Helper()
	dev := newChelsio(t)
	cfg, ctx := cm.Config{Device: dev}, patient(t)
	listener := keep(cfg.Listen(ctx, sidewaytest.HostPort(t, dev)))(t)
	client = keep(cfg.Resolve(ctx, listener.Addr().String()))(t)
	connected := make(chan error, 1)
	go func() { connected <- client.Connect(ctx, cm.Params{}) }()
	server = keep(listener.Next(ctx))(t)
	require.NoError(t, answer(server))
	return client, server, <-connected
}

func chelsioPair(t *testing.T) (client, server *cm.ID) {
	t.Helper()
	client, server, err := dialChelsio(t, func(id *cm.ID) error { return id.Accept(patient(t), cm.Params{}) })
	require.NoError(t, err)
	return client, server
}

func TestChelsioQPIsInErrAndDrainsAfterADisconnect(t *testing.T) {
	client, server := chelsioPair(t)
	ids := []*cm.ID{client, server}
	for _, id := range ids {
		recvs := id.QP().RecvBatch()
		recvs.Recv(7, must(id.RegisterMessages(make([]byte, 8))).All())
		require.NoError(t, recvs.Post())
	}
	require.NoError(t, client.Disconnect())
	<-server.Done()
	for _, id := range ids {
		assert.NoError(t, id.QP().Drain(patient(t)))
		assert.Equal(t, qpstate.Err, must(id.QP().QueryState()))
		done := sidewaytest.Next(t, id.QP().RecvCQ())
		assert.Equal(t, uint64(7), done.ID)
		assert.Equal(t, sideway.StatusFlushed, done.Status())
	}
}

func TestChelsioTellsARejectionFromAMissingListener(t *testing.T) {
	t.Run("rejection", func(t *testing.T) {
		_, _, err := dialChelsio(t, func(id *cm.ID) error { return id.Reject(nil) })
		requireRejected(t, err, cm.RejectByPeer)
	})
	t.Run("no listener", func(t *testing.T) {
		dev := newChelsio(t)
		cfg := cm.Config{Device: dev}
		listener := must(cfg.Listen(patient(t), sidewaytest.HostPort(t, dev)))
		require.NoError(t, listener.Close())
		id := keep(cfg.Resolve(patient(t), listener.Addr().String()))(t)
		require.ErrorIs(t, id.Connect(patient(t), cm.Params{}), syscall.ECONNREFUSED)
	})
}

func TestWhatChelsioLacksIsRefusedBeforeTheDriver(t *testing.T) {
	client, _ := chelsioPair(t)
	batch := client.QP().Batch()
	batch.Send(1, sideway.Buffer{}).Imm(5)
	assert.ErrorIs(t, batch.Post(), errors.ErrUnsupported)
	assert.ErrorIs(t, client.QP().Modify(qpstate.NewQueuePairAttribute().State(qpstate.Reset)), errors.ErrUnsupported)
}
