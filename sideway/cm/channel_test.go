package cm_test

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/cm"
)

func newChannel(t testing.TB) *cm.Channel { return keep(cm.NewChannel(), nil)(t) }

func expect(t testing.TB, ch *cm.Channel, want cm.EventType) cm.Event {
	t.Helper()
	for {
		event, err := ch.Next(patient(t))
		require.NoError(t, err)
		if event.Type != cm.TimewaitExit {
			require.Equal(t, want, event.Type, "got %v: %v", event.Type, event.Err)
			return event
		}
	}
}

func listenOn(t testing.TB, ch *cm.Channel, cfg cm.Config, backlog int) *cm.ID {
	id := must(ch.NewID(cfg))
	require.NoError(t, id.Bind(at(0)))
	require.NoError(t, id.Listen(backlog))
	return id
}

func resolveOn(t testing.TB, ch *cm.Channel, cfg cm.Config, addr netip.AddrPort) *cm.ID {
	t.Helper()
	id := must(ch.NewID(cfg))
	require.NoError(t, id.StartResolveAddr(netip.AddrPort{}, addr))
	require.Same(t, id, expect(t, ch, cm.AddrResolved).ID)
	require.NotNil(t, id.Device())
	require.NoError(t, id.StartResolveRoute())
	expect(t, ch, cm.RouteResolved)
	return id
}

func TestEventStyleTellsEveryStep(t *testing.T) {
	clients, servers := newChannel(t), newChannel(t)
	listener := listenOn(t, servers, cm.Config{}, 0)
	client := resolveOn(t, clients, cm.Config{}, listener.LocalAddr())
	require.NoError(t, client.StartConnect(cm.Params{}.PrivateData([]byte("hi"))))

	request := expect(t, servers, cm.ConnectRequest)
	server := request.ID
	assert.Same(t, listener, request.Listener)
	assert.Equal(t, padded([]byte("hi"), cm.MaxConnectData), request.Peer.PrivateData)
	require.NoError(t, server.StartAccept(cm.Params{}.PrivateData([]byte("ho"))))
	assert.Equal(t, padded([]byte("ho"), cm.MaxAcceptData), expect(t, clients, cm.Established).Peer.PrivateData)
	assert.Same(t, server, expect(t, servers, cm.Established).ID)
	carry(t, client, server, "by events")

	// The server's program makes no call, yet the client hears the answer.
	require.NoError(t, client.Disconnect())
	require.ErrorIs(t, expect(t, clients, cm.Disconnected).Err, cm.ErrDisconnected)
	require.ErrorIs(t, expect(t, servers, cm.Disconnected).Err, cm.ErrDisconnected)
	assert.Equal(t, qpstate.Err, must(server.QP().QueryState()))
}

func TestEventStyleWithTheCallersQPNeedsEstablish(t *testing.T) {
	ch := newChannel(t)
	client := resolveOn(t, ch, cm.Config{}, serveHere(t, cm.Config{}))
	qp := ownQP(t, client.Device(), qpstate.RC)
	require.ErrorContains(t, client.Establish(), "has the peer's answer")
	require.NoError(t, client.StartConnect(cm.Params{}.QPNum(qp.Num())))
	answer := expect(t, ch, cm.ConnectResponse)
	moveByHand(t, client, qp, qpstate.Init, qpstate.RTR, qpstate.RTS)
	require.NoError(t, client.Establish())
	assert.Equal(t, answer.Peer.QPNum, must(qp.Query()).DestQPNum)
}

func TestFailuresAreEvents(t *testing.T) {
	ch := newChannel(t)
	for _, space := range portSpaces(t) {
		want := cm.Rejected
		if space == cm.UDP {
			want = cm.Unreachable
		}
		id := resolveOn(t, ch, cm.Config{PortSpace: space}, at(7))
		require.NoError(t, id.StartConnect(cm.Params{}))
		require.ErrorIs(t, expect(t, ch, want).Err, syscall.ECONNREFUSED)
		require.ErrorIs(t, awaitEnd(t, id), syscall.ECONNREFUSED)
	}
}

func TestBacklogIsBoundedAndRejectedAtClose(t *testing.T) {
	const backlog, extra = 3, 4
	ch := newChannel(t)
	l := listen(t, cm.Config{Backlog: backlog})
	var ids []*cm.ID
	for range backlog + extra {
		ids = append(ids, resolveOn(t, ch, cm.Config{}, l.Addr()))
	}
	for _, id := range ids {
		require.NoError(t, id.StartConnect(cm.Params{}))
	}
	for range extra {
		requireRejected(t, expect(t, ch, cm.Rejected).Err, cm.RejectByPeer)
	}
	taken := keep(l.Next(patient(t)))(t)
	require.NoError(t, l.Close())
	for range backlog - 1 {
		requireRejected(t, expect(t, ch, cm.Rejected).Err, cm.RejectByPeer)
	}
	accepted := inBackground(func() error { return taken.Accept(patient(t), cm.Params{}) })
	expect(t, ch, cm.Established)
	require.NoError(t, accepted())
}

func TestClosedIDHasNoEvents(t *testing.T) {
	ch := newChannel(t)
	closed := must(ch.NewID(cm.Config{}))
	require.NoError(t, closed.StartResolveAddr(netip.AddrPort{}, at(7)))
	require.NoError(t, closed.Close())
	resolveOn(t, ch, cm.Config{}, at(7)) // which takes the next event for its own
}

func TestCloseWakesEveryWaiter(t *testing.T) {
	ch, l := newChannel(t), listen(t, cm.Config{})
	inChannel := listenOn(t, ch, cm.Config{}, 0)
	client, _ := pair(t)
	var waits []func() error
	for range 3 {
		waits = append(waits,
			inBackground(func() error { _, err := ch.Next(context.Background()); return err }),
			inBackground(func() error { _, err := l.Next(t.Context()); return err }),
			inBackground(func() error { _, err := client.WaitRecv(t.Context()); return err }))
	}
	require.NoError(t, ch.Close())
	require.NoError(t, l.Close())
	require.NoError(t, client.Close())
	for _, wait := range waits {
		require.ErrorIs(t, wait(), net.ErrClosed)
	}
	require.ErrorIs(t, awaitEnd(t, inChannel), net.ErrClosed)
	_, err := ch.NewID(cm.Config{})
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestCancelledWaitLeavesTheListenerAndTheConnectionGood(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	l := listen(t, cm.Config{})
	_, err := l.Next(ctx)
	require.ErrorIs(t, err, context.Canceled)
	require.NoError(t, l.Err())

	client := resolve(t, cm.Config{}, l.Addr())
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	_, err = server.WaitRecv(ctx)
	require.ErrorIs(t, err, context.Canceled)
	carry(t, client, server, "still here")
}

func TestCallsOutOfTurnSayWhatIsWrong(t *testing.T) {
	ctx := patient(t)
	blocking, evented := keep(cm.Config{}.NewID())(t), must(newChannel(t).NewID(cm.Config{}))
	_, noDevice := blocking.CreateQP(cm.QPConfig{})
	_, noPD := blocking.PD()
	_, noAttributes := blocking.QPAttributes(qpstate.Init)
	_, badSpace := cm.Config{PortSpace: 9}.NewID()
	_, badBacklog := cm.Config{Backlog: -1}.NewID()
	_, badTimeout := cm.Config{AckTimeout: 40}.NewID()
	for _, c := range []struct {
		err  error
		want string
	}{
		{blocking.Connect(ctx, cm.Params{}), "the id is new, and this takes one that has resolved its route"},
		{blocking.Accept(ctx, cm.Params{}), "is a request"},
		{blocking.Reject(nil), "is a request"},
		{blocking.Disconnect(), "is connected"},
		{blocking.StartResolveRoute(), "no Channel"},
		{blocking.Bind(netip.AddrPort{}), "zero value"},
		{blocking.ResolveAddr(ctx, netip.AddrPort{}, netip.AddrPort{}), "zero value"},
		{blocking.ResolveAddr(ctx, netip.MustParseAddrPort("[::1]:0"), at(7)), "different IP families"},
		{evented.ResolveRoute(ctx), "use the Start method"},
		{evented.Listen(0), "is bound"},
		{noDevice, "the id is new"},
		{noPD, "no device yet"},
		{noAttributes, "no device yet"},
		{badSpace, "not TCP, UDP or IB"},
		{badBacklog, "negative"},
		{badTimeout, "0 to 31"},
		{new(cm.ID).Bind(at(0)), "zero value"},
	} {
		assert.ErrorContains(t, c.err, c.want)
	}
	require.NoError(t, blocking.Err())
	require.NoError(t, blocking.Close())
	require.ErrorIs(t, blocking.Bind(at(0)), net.ErrClosed)
}
