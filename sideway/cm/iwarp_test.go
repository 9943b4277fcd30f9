package cm_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests are of what iWARP does otherwise, and the library hides. All but the last hold on
// every transport.

func onIWARP(id *cm.ID) bool { return id.Device().Transport() == sideway.TransportIWARP }

func TestTheSideThatAcceptsMaySpeakFirst(t *testing.T) {
	server := serveHere(t, cm.Config{})
	for range 30 {
		testBurst(t, server)
	}
}

// Soft-iWARP's provider refuses the ring that starts 144 pages into a device's mappings.
func TestAnyNumberOfQueuesCanBeMade(t *testing.T) {
	dev := sidewaytest.Open(t)
	for range 160 {
		keep(dev.CQBuilder().Entries(1).Build())(t)
	}
}

func TestBothSidesLearnTheReadDepths(t *testing.T) {
	client, server := pairWith(t, cm.Config{}, cm.Config{}, cm.Params{}.ResponderResources(4).InitiatorDepth(8), cm.Params{})
	assert.Equal(t, []int{4, 8}, []int{server.Peer().ResponderResources, server.Peer().InitiatorDepth})
	assert.Equal(t, []int{8, 4}, []int{client.Peer().ResponderResources, client.Peer().InitiatorDepth})
}

func TestReadsAndWritesCompleteInOrder(t *testing.T) {
	const size = 256 << 10
	client, server := pair(t)
	far := must(must(server.PD()).RegisterMR(bytes.Repeat([]byte{7}, size), sideway.RemoteRead|sideway.RemoteWrite))
	near := must(client.RegisterMessages(make([]byte, size+1)))
	batch := client.QP().Batch()
	batch.Read(1, near.Range(1, size), far.Remote())
	batch.Write(2, sideway.Buffer{}, far.Remote())
	batch.Read(3, sideway.Buffer{}, far.Remote()).Fence()
	require.NoError(t, batch.Post())
	for id := range uint64(3) {
		assert.Equal(t, id+1, must(client.WaitSend(patient(t))).ID)
	}
	assert.Equal(t, append([]byte{0}, far.Bytes()...), near.Bytes())
}

func TestBothSidesCanFillTheirQueuesWithReads(t *testing.T) {
	const reads, size = 64, 16 << 10
	client, server := pair(t)
	var batches []*sideway.Batch
	for id, peer := range map[*cm.ID]*cm.ID{client: server, server: client} {
		far, near := must(peer.RegisterRead(make([]byte, size))), must(id.RegisterWrite(make([]byte, size)))
		batch := id.QP().Batch()
		for i := range uint64(reads) {
			batch.Read(i, near.All(), far.Remote())
		}
		batches = append(batches, batch)
	}
	posted := inBackground(batches[0].Post)
	require.NoError(t, errors.Join(batches[1].Post(), posted()))
	for range reads {
		must(client.WaitSend(patient(t)))
		must(server.WaitSend(patient(t)))
	}
}

func TestAReadDoesNotOpenItsMRToThePeer(t *testing.T) {
	client, server := pair(t)
	near, far := must(client.RegisterMessages(make([]byte, 4))), must(server.RegisterRead([]byte("read")))
	require.NoError(t, client.PostRead(1, near.All(), far.Remote()))
	must(client.WaitSend(patient(t)))

	require.NoError(t, server.PostWrite(2, must(server.RegisterMessages([]byte("evil"))).All(), near.Remote()))
	if onIWARP(server) { // where the write may succeed, and the connection then ends
		require.Eventually(t, func() bool { return must(server.QP().QueryState()) == qpstate.Err }, patience, patience/6000)
	} else {
		assert.Equal(t, sideway.StatusRemoteAccessError, sidewaytest.Next(t, server.QP().SendCQ()).Status())
	}
	assert.Equal(t, "read", string(near.Bytes()))
}

func TestDrainFlushesWhatIsPostedAfterThePeerLeft(t *testing.T) {
	client, server := pair(t)
	require.NoError(t, server.Close())
	require.ErrorIs(t, awaitEnd(t, client), cm.ErrDisconnected)
	qp := client.QP()
	recvs := qp.RecvBatch()
	recvs.Recv(7, must(client.RegisterMessages(make([]byte, 8))).All())
	if recvs.Post() != nil {
		t.Skip("this device refuses a post in ERR")
	}
	require.NoError(t, qp.Drain(patient(t)))
	if onIWARP(client) { // some NICs flush a late post only into an empty queue
		done := sidewaytest.Next(t, qp.RecvCQ())
		assert.Equal(t, []any{uint64(7), sideway.StatusFlushed}, []any{done.ID, done.Status()})
	}
}

func TestWhatIWARPLacksIsRefusedBeforeTheDriver(t *testing.T) {
	client, server := pair(t)
	if !onIWARP(client) {
		t.Skip("this test is of iWARP's refusals")
	}
	refused := func(err error, words string) {
		t.Helper()
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorAs(t, err, new(*sideway.RefusedError))
		assert.ErrorContains(t, err, words)
	}
	qp, mr := client.QP(), must(client.RegisterMessages(make([]byte, 8)))
	batch := qp.Batch()
	batch.Send(1, mr.All()).Imm(1)
	refused(batch.Post(), "immediate data")
	batch.FetchAdd(1, mr.All(), sideway.NewRemoteBuffer(8, 8, 1), 1)
	refused(batch.Post(), "atomics")
	refused(qp.Modify(qpstate.NewQueuePairAttribute().State(qpstate.SQD)), "cannot be paused")
	refused(qp.Modify(qpstate.NewQueuePairAttribute().State(qpstate.Reset)), "build another")

	builder := qp.PD().QPBuilder().SendCQ(qp.SendCQ()).RecvCQ(qp.RecvCQ()).AllowCQOverrun(true)
	_, err := builder.BuildUD()
	refused(err, "only RC")
	_, err = qp.PD().CreateAH(ah.Address{})
	refused(err, "only RC")
	fresh := keep(builder.Build())(t)
	assert.Equal(t, qpstate.Reset, must(fresh.QueryState()))
	_, err = fresh.Prepare(sideway.ConnectOptions{})
	refused(err, "use package cm")
	refused(fresh.Connect(sideway.QPAddress{}), "use package cm")
	for _, space := range []cm.PortSpace{cm.UDP, cm.IB} {
		_, err = cm.Config{PortSpace: space}.Listen(t.Context(), at(0).String())
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = cm.Config{PortSpace: space}.Dial(t.Context(), at(7).String(), cm.Params{})
		assert.ErrorIs(t, err, errors.ErrUnsupported)
	}
	carry(t, client, server, "the connection is none the worse")
}
