package cm_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var (
	udp   = cm.Config{PortSpace: cm.UDP}
	group = netip.MustParseAddr("239.1.2.3")
)

// expectDatagram posts a receive, and returns the wait for it.
func expectDatagram(t testing.TB, id *cm.ID) func() sideway.Datagram {
	mr := must(id.RegisterMessages(make([]byte, ah.GRHLen+256)))
	require.NoError(t, id.PostRecv(1, mr.All()))
	return func() sideway.Datagram {
		done := must(id.WaitRecv(patient(t)))
		return must(done.Datagram(mr.Bytes()))
	}
}

func sendDatagram(t testing.TB, id *cm.ID, to sideway.Destination, text string) {
	require.NoError(t, id.PostSendTo(2, must(id.RegisterMessages([]byte(text))).All(), to))
	must(id.WaitSend(patient(t)))
}

func TestDatagramPeerIsFoundAndAnswers(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	client, server := pairWith(t, udp, udp, cm.Params{}, cm.Params{})
	assert.Equal(t, server.QP().Num(), client.Peer().QPNum)
	assert.Equal(t, qpstate.QKey(0x1234567), client.Peer().QKey)
	atServer, atClient := expectDatagram(t, server), expectDatagram(t, client)

	sendDatagram(t, client, must(client.Destination(client.Peer())), "question")
	question := atServer()
	assert.Equal(t, "question", string(question.Payload))
	sendDatagram(t, server, must(server.QP().ReplyTo(question)), "answer")
	assert.Equal(t, "answer", string(atClient().Payload))

	_, err := server.Destination(server.Peer())
	require.ErrorContains(t, err, "has no address")
	require.ErrorContains(t, client.Disconnect(), "no connection")
}

func TestDatagramQPCanBeMovedByHand(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	id := resolve(t, udp, at(7))
	qp := ownQP(t, id.Device(), qpstate.UD)
	moveByHand(t, id, qp, qpstate.Init, qpstate.RTR, qpstate.RTS)
	assert.Equal(t, qpstate.QKey(0x1234567), must(qp.Query()).QKey)
}

func member(t testing.TB) *cm.ID {
	id := keep(udp.NewID())(t)
	require.NoError(t, id.Bind(at(0)))
	return id
}

func TestMulticastReachesFullMembersUntilTheyLeave(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD, sidewaytest.Multicast)
	ctx := patient(t)
	early, late, sender := member(t), member(t), keep(udp.NewID())(t)
	must(early.CreateQP(cm.QPConfig{}))
	must(early.Join(ctx, group, cm.FullMember))
	must(late.Join(ctx, group, cm.FullMember))
	must(late.CreateQP(cm.QPConfig{}))
	require.NoError(t, sender.ResolveAddr(ctx, at(0), netip.AddrPortFrom(group, 0)))
	must(sender.CreateQP(cm.QPConfig{}))
	joined := must(sender.Join(ctx, group, cm.SendOnly))
	assert.Equal(t, sideway.MulticastQPNum, joined.QPNum)
	everyone := must(sender.Destination(joined))

	atEarly, atLate, atSender := expectDatagram(t, early), expectDatagram(t, late), expectDatagram(t, sender)
	sendDatagram(t, sender, everyone, "first")
	assert.Equal(t, "first", string(atEarly().Payload))
	first := atLate()
	assert.Equal(t, "first", string(first.Payload))

	require.NoError(t, early.Leave(group))
	require.ErrorContains(t, early.Leave(group), "not in that group")
	atEarly, atLate = expectDatagram(t, early), expectDatagram(t, late)
	sendDatagram(t, sender, everyone, "second")
	assert.Equal(t, "second", string(atLate().Payload))

	// Each has one receive posted, which a datagram of the group's would have taken.
	direct := must(late.QP().ReplyTo(first))
	sendDatagram(t, late, direct, "direct")
	assert.Equal(t, "direct", string(atSender().Payload))
	direct.QPNum = early.QP().Num()
	sendDatagram(t, late, direct, "direct")
	assert.Equal(t, "direct", string(atEarly().Payload))
}

func TestJoinInTheEventStyle(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD, sidewaytest.Multicast)
	ch := newChannel(t)
	id := must(ch.NewID(udp))
	require.NoError(t, id.Bind(at(0)))
	must(id.CreateQP(cm.QPConfig{}))
	for _, g := range []netip.Addr{group, group.Next()} {
		require.NoError(t, id.StartJoin(g, cm.FullMember))
		event := expect(t, ch, cm.MulticastJoin)
		assert.Equal(t, g, event.Group)
		arrived := expectDatagram(t, id)
		sendDatagram(t, id, must(id.Destination(event.Peer)), "to myself")
		assert.Equal(t, "to myself", string(arrived().Payload))
	}
	require.ErrorContains(t, id.StartJoin(group, cm.SendOnly), "already")
	require.ErrorContains(t, id.StartJoin(host, cm.FullMember), "no multicast address")

	connected := must(ch.NewID(cm.Config{}))
	require.NoError(t, connected.Bind(at(0)))
	require.ErrorContains(t, connected.StartJoin(group, cm.FullMember), "UDP port space")
}
