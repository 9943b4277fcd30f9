package cm_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// dialLeaver connects to a server that closes as soon as a receive completes, and returns the
// buffer that it offers for writes.
func dialLeaver(t *testing.T, cfg cm.Config, server *child) (*cm.ID, sideway.RemoteBuffer) {
	t.Helper()
	id := keep(cfg.Dial(patient(t), server.addr.String(), command(doLeave)))(t)
	if onIWARP(id) {
		t.Skip("iWARP has no acknowledgements")
	}
	var remote sideway.RemoteBuffer
	require.NoError(t, remote.UnmarshalBinary(id.Peer().PrivateData[:sideway.RemoteBufferSize]))
	return id, remote
}

// The write keeps the server's device busy while its program closes.
func TestASendThatArrivedSucceedsThoughThePeerClosesAtOnce(t *testing.T) {
	cm.SetLateAnswerLimit(t, patience)
	server := startChild(t, serveEnv, at(0))
	for round := range 10 {
		id, remote := dialLeaver(t, cm.Config{}, server)
		mr := must(id.RegisterMessages(make([]byte, leaveSize)))
		batch := id.QP().Batch()
		batch.Send(1, mr.Range(0, 1))
		batch.Write(2, mr.All(), remote)
		require.NoError(t, batch.Post())
		done, err := id.WaitSend(patient(t))
		require.NoError(t, err, "round %d", round)
		require.EqualValues(t, 1, done.ID)
		require.NoError(t, id.Close())
	}
}

func TestEachRequestThatTheEndFlushesGivesItsCompletion(t *testing.T) {
	const posted = 32
	for round := range 20 {
		client, _ := pair(t)
		mr := must(client.RegisterMessages(make([]byte, 1)))
		for i := range uint64(posted) {
			require.NoError(t, client.PostRecv(i, mr.All()))
		}
		ctx := patient(t)
		require.NoError(t, client.Disconnect())
		for i := range uint64(posted) {
			done, err := client.WaitRecv(ctx)
			require.ErrorIs(t, err, cm.ErrDisconnected)
			require.Equal(t, sideway.StatusFlushed, done.Status(), "round %d, receive %d", round, i)
			require.Equal(t, i, done.ID)
		}
		done, err := client.WaitRecv(ctx)
		require.ErrorIs(t, err, cm.ErrDisconnected)
		require.Zero(t, done, "the CQ is empty")
	}
}

func TestWaitOnAnIDThatHasEndedSparesTheNextConnectionOfItsQP(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	l := listen(t, cm.Config{})
	first := resolve(t, cm.Config{}, l.Addr())
	dev := first.Device()
	cq := keep(dev.CQBuilder().Entries(16).Build())(t)
	qp := keep(keep(dev.AllocPD())(t).QPBuilder().Transport(qpstate.RC).SendCQ(cq).RecvCQ(cq).MaxSendWR(2).MaxRecvWR(2).Build())(t)
	require.NoError(t, first.AttachQP(qp))
	server, connected := request(t, l, first, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	require.NoError(t, first.Disconnect())

	require.NoError(t, qp.Modify(qpstate.NewQueuePairAttribute().State(qpstate.Reset)))
	require.NoError(t, resolve(t, cm.Config{}, l.Addr()).AttachQP(qp))
	_, err := first.WaitRecv(patient(t))
	require.ErrorIs(t, err, cm.ErrDisconnected)
	require.Equal(t, qpstate.Init, must(qp.QueryState()))
}
