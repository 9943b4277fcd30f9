package cm_test

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// ownQP makes a QP in a PD of its own.
func ownQP(t testing.TB, dev *sideway.Device, transport qpstate.Transport) *sideway.QP {
	cq := keep(dev.CQBuilder().Build())(t)
	pd := keep(dev.AllocPD())(t)
	return must(pd.QPBuilder().Transport(transport).SendCQ(cq).RecvCQ(cq).Build())
}

func moveByHand(t testing.TB, id *cm.ID, qp *sideway.QP, states ...qpstate.State) {
	t.Helper()
	for _, state := range states {
		attr, err := id.QPAttributes(state)
		require.NoError(t, err)
		require.NoError(t, qp.Modify(attr))
	}
}

func TestMemoryRegisteredOnceServesEveryConnection(t *testing.T) {
	dev := sidewaytest.Open(t)
	sidewaytest.CheckLeaks(t, dev)
	cq := keep(dev.CQBuilder().Entries(512).Build())(t)
	pd := keep(dev.AllocPD())(t)
	mr := must(pd.AllocMR(8, sideway.LocalWrite))
	server := serveHere(t, cm.Config{Device: dev})
	for range 3 {
		id := keep(cm.Config{QP: cm.QPConfig{PD: pd, SendCQ: cq}}.Dial(patient(t), server.String(), cm.Params{}))(t)
		assert.Same(t, dev, id.Device())
		assert.Same(t, pd, must(id.PD()))
		copy(mr.Bytes(), "ping....")
		require.NoError(t, id.PostRecv(1, mr.Range(4, 4)))
		require.NoError(t, id.PostSend(2, mr.Range(0, 4)))
		require.EqualValues(t, 2, sidewaytest.Next(t, cq).ID)
		must(id.WaitRecv(patient(t)))
		assert.Equal(t, "pingping", string(mr.Bytes()))
		require.NoError(t, id.Close())
	}
}

func TestDefaultDeviceIsSharedAndClosedWithItsLastUser(t *testing.T) {
	l := keep(cm.Listen(":0"))(t)
	assert.Nil(t, l.Device())
	client := resolve(t, cm.Config{}, at(l.Addr().Port()))
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	dev := client.Device()
	require.Same(t, dev, server.Device())

	require.NoError(t, l.Close())
	carry(t, client, server, "a connection outlives its listener")
	require.NoError(t, client.Close())
	require.NoError(t, must(dev.AllocPD()).Close())
	require.NoError(t, server.Close())
	_, err := dev.AllocPD()
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestClosingTheDefaultDeviceSparesLaterIDs(t *testing.T) {
	first, _ := pair(t)
	require.NoError(t, first.Device().Close())
	client, server := pair(t)
	carry(t, client, server, "on a new Device")
}

func TestAttachedQPIsMovedButNotClosed(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	require.ErrorContains(t, client.AttachQP(nil), "nil")
	if sidewaytest.Has(t, sidewaytest.UD) {
		require.ErrorContains(t, client.AttachQP(ownQP(t, client.Device(), qpstate.UD)), "takes RC")
	}
	require.ErrorContains(t, client.AttachQP(ownQP(t, sidewaytest.Open(t), qpstate.RC)), "another Device")
	qp := ownQP(t, client.Device(), qpstate.RC)
	require.NoError(t, client.AttachQP(qp))
	assert.Equal(t, qpstate.Init, must(qp.QueryState()))
	_, err := client.CreateQP(cm.QPConfig{})
	require.ErrorContains(t, err, "has a QP already")

	server, connected := request(t, l, client, cm.Params{}.PrivateData([]byte{byte(qp.Num())}))
	require.ErrorContains(t, server.AttachQP(qp), "move it to RESET")
	require.NoError(t, server.AttachQP(ownQP(t, server.Device(), qpstate.RC)))
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	carry(t, server, client, "between the callers' QPs")

	require.NoError(t, client.Close())
	assert.Equal(t, qpstate.Err, must(qp.QueryState()))
	require.ErrorIs(t, awaitEnd(t, server), cm.ErrDisconnected)
}

// handDriven is a connection whose client has moved its own QP to RTS, and has yet to call Establish.
type handDriven struct {
	client, server *cm.ID
	qp             *sideway.QP
	accepted       func() error
}

func connectByHand(t *testing.T) handDriven {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	ctx := patient(t)
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	qp := ownQP(t, client.Device(), qpstate.RC)
	moveByHand(t, client, qp, qpstate.Init)
	_, err := client.QPAttributes(qpstate.RTR)
	require.ErrorContains(t, err, "need the peer's answer")
	server, connected := request(t, l, client, cm.Params{}.QPNum(qp.Num()).SRQ(true))
	assert.True(t, server.Peer().SRQ)
	must(server.CreateQP(cm.QPConfig{}))
	require.NoError(t, server.PostRecv(1, must(server.RegisterMessages(make([]byte, 8))).All()))
	accepted := inBackground(func() error { return server.Accept(ctx, cm.Params{}) })
	require.NoError(t, connected())
	assert.Nil(t, client.QP())
	moveByHand(t, client, qp, qpstate.RTR, qpstate.RTS)
	return handDriven{client, server, qp, accepted}
}

func (h handDriven) sendEarly(t *testing.T) {
	batch := h.qp.Batch()
	batch.Send(1, must(h.qp.PD().AllocMR(5, 0)).All())
	require.NoError(t, batch.Post())
	got := must(h.server.WaitRecv(patient(t)))
	assert.Equal(t, 5, got.Len())
}

func TestDataThatArrivesBeforeEstablishedIsReceived(t *testing.T) {
	h := connectByHand(t)
	h.sendEarly(t)
	require.NoError(t, h.client.Establish())
	require.NoError(t, h.accepted())

	require.NoError(t, h.server.Disconnect())
	require.ErrorIs(t, awaitEnd(t, h.client), cm.ErrDisconnected)
	assert.Equal(t, qpstate.RTS, must(h.qp.QueryState()), "the id must not touch a QP that it knows only by number")
}

func TestNotifyEstablishesWithoutThePeersLastMessage(t *testing.T) {
	h := connectByHand(t)
	h.sendEarly(t)
	require.NoError(t, h.server.Notify())
	require.NoError(t, h.accepted())
	require.NoError(t, h.server.Notify())
}

func TestTheSideThatConnectsCanRejectTheAnswer(t *testing.T) {
	h := connectByHand(t)
	require.NoError(t, h.client.Reject([]byte("no")))
	var rejected *cm.RejectError
	require.ErrorAs(t, h.accepted(), &rejected)
	assert.Equal(t, padded([]byte("no"), cm.MaxRejectData), rejected.PrivateData)
	assert.Equal(t, qpstate.Err, must(h.server.QP().QueryState()))
}

func TestRequestCanBeAcceptedWithAQPMovedByHand(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	server, connected := request(t, l, client, cm.Params{})
	qp := ownQP(t, server.Device(), qpstate.RC)
	moveByHand(t, server, qp, qpstate.Init, qpstate.RTR, qpstate.RTS)
	require.NoError(t, server.Accept(patient(t), cm.Params{}.QPNum(qp.Num())))
	require.NoError(t, connected())

	target := must(qp.PD().AllocMR(2, sideway.RemoteWrite|sideway.RemoteRead))
	require.NoError(t, client.PostWrite(1, must(client.RegisterMessages([]byte("hi"))).All(), target.Remote()))
	must(client.WaitSend(patient(t)))
	readBack := must(client.RegisterMessages(make([]byte, 2))) // on iWARP a write completes before it has arrived
	require.NoError(t, client.PostRead(2, readBack.All(), target.Remote()))
	must(client.WaitSend(patient(t)))
	assert.Equal(t, "hi", string(readBack.Bytes()))
}

func TestQPCanTakeItsReceivesFromAnSRQ(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.SRQs)
	srq := must(must(sidewaytest.Open(t).AllocPD()).SRQBuilder().Build())
	client, server := pairWith(t, cm.Config{}, cm.Config{QP: cm.QPConfig{SRQ: srq}}, cm.Params{}, cm.Params{})
	assert.Equal(t, !onIWARP(client), client.Peer().SRQ, "iWARP's messages do not tell")
	assert.False(t, server.Peer().SRQ)
	carry(t, client, server, "into the shared queue")
}

func TestFailedCreateQPLeavesNothingAndTheIDGood(t *testing.T) {
	dev := sidewaytest.Open(t)
	sidewaytest.CheckLeaks(t, dev)
	id := resolve(t, cm.Config{Device: dev}, serveHere(t, cm.Config{}))
	require.ErrorContains(t, id.PostSend(1, sideway.Buffer{}), "no QP")
	for _, depth := range []int{-1, 1 << 30} {
		_, err := id.CreateQP(cm.QPConfig{MaxSendWR: depth})
		require.ErrorContains(t, err, "MaxSendWR")
	}
	qp := must(id.CreateQP(cm.QPConfig{MaxSendWR: 300, MaxRecvSGE: 2, MaxInlineData: 32}))
	assert.GreaterOrEqual(t, qp.Capacity().MaxSendWR, 300)
	assert.GreaterOrEqual(t, qp.Capacity().MaxRecvSGE, 2)
	if !bridge.QuirksOf(dev).IgnoresInline {
		assert.GreaterOrEqual(t, qp.Capacity().MaxInlineData, 32)
	}
	require.NoError(t, id.Connect(patient(t), cm.Params{}))
	ping(t, id)
}

func TestShortFormsDoNotAllocate(t *testing.T) {
	client, server := pair(t)
	local, target := must(client.RegisterMessages(make([]byte, 8))), must(server.RegisterWrite(make([]byte, 8)))
	ctx := context.Background()
	alloctest.RequireNone(t, 200, func() {
		check(server.PostRecv(1, target.All()))
		check(client.PostSend(2, local.All()))
		check(client.PostWrite(3, local.All(), target.Remote()))
		must(server.WaitRecv(ctx))
		must(client.WaitSend(ctx))
		must(client.WaitSend(ctx))
	})
}

func TestDisconnectBeforeThePeerIsReadyEndsAcceptAndStillReachesThePeer(t *testing.T) {
	h := connectByHand(t)
	require.NoError(t, h.server.Disconnect())
	require.ErrorIs(t, h.accepted(), cm.ErrDisconnected, "Accept must not wait for the peer")
	require.NoError(t, h.client.Establish())
	require.ErrorIs(t, awaitEnd(t, h.client), cm.ErrDisconnected)

	h = connectByHand(t)
	require.NoError(t, h.server.Disconnect())
	require.NoError(t, h.server.Close())
	requireRejected(t, awaitEnd(t, h.client), cm.RejectByPeer)
	require.ErrorIs(t, h.accepted(), cm.ErrDisconnected)
}
