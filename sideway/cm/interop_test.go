//go:build rxe || model

package cm_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// rdma_client and rdma_server swap one message of this size.
const cMessageSize = 16

func postCMessage(t *testing.T, id *cm.ID) *sideway.MR {
	must(id.CreateQP(cm.QPConfig{}))
	mr := must(id.RegisterMessages([]byte(strings.Repeat("x", 2*cMessageSize))))
	require.NoError(t, id.PostRecv(1, mr.Range(0, cMessageSize)))
	return mr
}

func requireCMessage(t *testing.T, id *cm.ID, mr *sideway.MR) {
	got := must(id.WaitRecv(patient(t)))
	require.Equal(t, make([]byte, cMessageSize), mr.Bytes()[:got.Len()])
}

func TestClientOfRdmaServer(t *testing.T) {
	server := testbed.Start(t, "rdma_server", "-s", host.String(), "-p", "7471")
	server.AwaitCM(7471)
	server.AvoidAcceptRace()
	id := resolve(t, cm.Config{}, at(7471))
	mr := postCMessage(t, id)
	require.NoError(t, id.Connect(patient(t), cm.Params{}))
	require.NoError(t, id.PostSend(2, mr.Range(cMessageSize, cMessageSize)))
	requireCMessage(t, id, mr)
	require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
	assert.Contains(t, server.Wait(), "rdma_server: end 0")
}

func TestServerOfRdmaClient(t *testing.T) {
	l := listen(t, cm.Config{})
	client := testbed.Start(t, "rdma_client", "-s", host.String(), "-p", fmt.Sprint(l.Addr().Port()))
	id := keep(l.Next(patient(t)))(t)
	mr := postCMessage(t, id)
	testbed.AvoidAcceptRace(t)(func() { require.NoError(t, id.Accept(patient(t), cm.Params{})) })
	requireCMessage(t, id, mr)
	require.NoError(t, id.PostSend(2, mr.Range(cMessageSize, cMessageSize)))
	// rdma_client exits only once its disconnect is answered.
	assert.Contains(t, client.Wait(), "rdma_client: end 0")
	require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
}

// udaddy and mckey send so many datagrams of this size by default, with their QP number as immediate data.
const cDatagrams, cDatagramSize = 10, 100

func postCDatagrams(t *testing.T, id *cm.ID) *sideway.MR {
	must(id.CreateQP(cm.QPConfig{}))
	mr := must(id.RegisterMessages(make([]byte, ah.GRHLen+cDatagramSize)))
	for range cDatagrams {
		require.NoError(t, id.PostRecv(1, mr.All()))
	}
	return mr
}

func receiveCDatagrams(t *testing.T, id *cm.ID, mr *sideway.MR) (last sideway.Datagram) {
	for range cDatagrams {
		done := must(id.WaitRecv(patient(t)))
		last = must(done.Datagram(mr.Bytes()))
		imm, _ := done.Imm()
		require.Equal(t, last.SourceQPNum, qpstate.QPNum(imm))
		require.Len(t, last.Payload, cDatagramSize)
	}
	return last
}

func sendCDatagrams(t *testing.T, id *cm.ID, to sideway.Destination) {
	batch, payload := id.QP().Batch(), must(id.RegisterMessages(make([]byte, cDatagramSize)))
	for range cDatagrams {
		batch.SendTo(2, payload.All(), to).Imm(uint32(id.QP().Num()))
	}
	require.NoError(t, batch.Post())
	for range cDatagrams {
		must(id.WaitSend(patient(t)))
	}
}

func TestClientOfUdaddy(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	server := testbed.Start(t, "udaddy", "-b", host.String())
	server.AwaitCM(7174)
	id := resolve(t, udp, at(7174))
	mr := postCDatagrams(t, id)
	require.NoError(t, id.Connect(patient(t), cm.Params{}))
	sendCDatagrams(t, id, must(id.Destination(id.Peer())))
	assert.Equal(t, id.Peer().QPNum, receiveCDatagrams(t, id, mr).SourceQPNum)
	assert.Contains(t, server.Wait(), "data transfers complete")
}

func TestServerOfUdaddy(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	l := keep(udp.Listen(t.Context(), at(7174).String()))(t)
	client := testbed.Start(t, "udaddy", "-s", host.String())
	id := keep(l.Next(patient(t)))(t)
	mr := postCDatagrams(t, id)
	require.NoError(t, id.Accept(patient(t), cm.Params{}))
	sendCDatagrams(t, id, must(id.QP().ReplyTo(receiveCDatagrams(t, id, mr))))
	assert.Contains(t, client.Wait(), "data transfers complete")
}

func TestMulticastReachesMckey(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	t.Parallel() // mckey sleeps for 3 s
	cGroup := netip.MustParseAddr("239.1.2.9")
	receiver := testbed.Start(t, "stdbuf", "-oL", "mckey", "-m", cGroup.String(), "-b", host.String())
	receiver.AwaitOutput("mckey: joined")
	id := member(t)
	must(id.CreateQP(cm.QPConfig{}))
	sendCDatagrams(t, id, must(id.Destination(must(id.Join(patient(t), cGroup, cm.SendOnly)))))
	assert.Contains(t, receiver.Wait(), "data transfers complete")
}

func TestMulticastFromMckeyArrives(t *testing.T) {
	if testbed.InVM() && testbed.Kernel() != "6.1" {
		t.Skip("mckey's sender does not wait for its sends, and later kernels make them only after it has quit")
	}
	t.Parallel()
	id := member(t)
	mr := postCDatagrams(t, id)
	joined := must(id.Join(patient(t), group, cm.FullMember))
	testbed.Run(t, "mckey", "-s", "-m", group.String(), "-b", host.String())
	header := receiveCDatagrams(t, id, mr).Header
	assert.Equal(t, joined.Address.DestGID, header.DestGID)
}
