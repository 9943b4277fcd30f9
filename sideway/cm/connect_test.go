package cm_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestDefaultsGiveASafeWorkingConnection(t *testing.T) {
	client, server := pair(t)
	carry(t, client, server, "there")
	carry(t, server, client, "and back")

	assert.Equal(t, client.LocalAddr(), server.RemoteAddr())
	assert.Equal(t, server.LocalAddr(), client.RemoteAddr())
	assert.NotSame(t, must(client.PD()), must(server.PD()), "connections must not share keys")
	for id, peer := range map[*cm.ID]*cm.ID{client: server, server: client} {
		attrs := must(id.QP().Query())
		assert.Equal(t, qpstate.RTS, attrs.State)
		if onIWARP(id) {
			continue // TCP has none of the rest
		}
		assert.Equal(t, peer.QP().Num(), attrs.DestQPNum)
		assert.Equal(t, peer.QP().Num(), id.Peer().QPNum)
		assert.Equal(t, must(id.Device().QueryPort(id.Port())).ActiveMTU, attrs.PathMTU)
		assert.EqualValues(t, 12, attrs.MinRNRTimer)
		assert.EqualValues(t, 7, attrs.RNRRetry)
		assert.EqualValues(t, 6, attrs.RetryCount)
		assert.NotZero(t, attrs.Timeout)
		assert.EqualValues(t, 16, attrs.MaxReadAtomic)
		assert.EqualValues(t, 16, attrs.MaxDestReadAtomic)
		assert.NoError(t, id.Err())
	}
}

// On InfiniBand the subnet manager chooses a path's traffic class and flow label.
func isRoCE(id *cm.ID) bool {
	return must(id.Device().QueryPort(id.Port())).LinkLayer == sideway.Ethernet
}

func TestParamsAndOptionsReachThePeerAndBothQPs(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	client, server := pairWith(t, cm.Config{TOS: 0x68, AckTimeout: 14}, cm.Config{AckTimeout: 15},
		cm.Params{}.PrivateData([]byte("hello")).ResponderResources(4).InitiatorDepth(8).RetryCount(3).RNRRetry(0).FlowControl(false),
		cm.Params{}.PrivateData([]byte("welcome")).ResponderResources(2).InitiatorDepth(16).RNRRetry(5))

	assert.Equal(t, cm.Peer{
		PrivateData: padded([]byte("hello"), cm.MaxConnectData), QPNum: client.QP().Num(),
		ResponderResources: 4, InitiatorDepth: 8, RetryCount: 3,
		ECE: server.Peer().ECE, // the device's own, if it has any
	}, server.Peer())
	assert.Equal(t, cm.Peer{
		PrivateData: padded([]byte("welcome"), cm.MaxAcceptData), QPNum: server.QP().Num(),
		ResponderResources: 2, InitiatorDepth: 4, RNRRetry: 5, FlowControl: true,
		ECE: client.Peer().ECE,
	}, client.Peer())

	c, s := must(client.QP().Query()), must(server.QP().Query())
	assert.Equal(t, []uint8{2, 4, 4, 2}, []uint8{c.MaxReadAtomic, c.MaxDestReadAtomic, s.MaxReadAtomic, s.MaxDestReadAtomic})
	assert.Equal(t, []qpstate.RNRRetry{5, 0}, []qpstate.RNRRetry{c.RNRRetry, s.RNRRetry})
	assert.Equal(t, []qpstate.RetryCount{3, 3}, []qpstate.RetryCount{c.RetryCount, s.RetryCount})
	assert.Equal(t, []qpstate.Timeout{14, 15}, []qpstate.Timeout{c.Timeout, s.Timeout})
	if isRoCE(client) {
		assert.Equal(t, []ah.TrafficClass{0x68, 0x68}, []ah.TrafficClass{c.AddressVector.TrafficClass, s.AddressVector.TrafficClass})
		assert.NotZero(t, c.AddressVector.FlowLabel)
	}
	assert.Equal(t, c.AddressVector.FlowLabel, s.AddressVector.FlowLabel)
	assert.Equal(t, c.AddressVector.ServiceLevel, s.AddressVector.ServiceLevel)
}

func TestNoResponderResourcesForbidsReads(t *testing.T) {
	client, server := pairWith(t, cm.Config{}, cm.Config{}, cm.Params{}, cm.Params{}.ResponderResources(0))
	if onIWARP(client) {
		t.Skip("iWARP lets the device that accepts raise its read depth to what the dialer asks for")
	}
	assert.Equal(t, sideway.RemoteWrite, must(server.QP().Query()).Access)
	source := must(server.RegisterRead(make([]byte, 8)))
	assert.Error(t, client.PostRead(1, must(client.RegisterMessages(make([]byte, 8))).All(), source.Remote()))
	carry(t, client, server, "sends still work")
}

func TestPrivateDataFillsEachMessageAndNoMore(t *testing.T) {
	ctx := patient(t)
	data := func(n int) []byte { return bytes.Repeat([]byte{0xa5}, n) }
	for _, space := range portSpaces(t) {
		limits := [3]int{56, 196, 148}
		if space == cm.UDP {
			limits = [3]int{180, 136, 136}
		}
		cfg := cm.Config{PortSpace: space}
		l := listen(t, cfg)
		client := resolve(t, cfg, l.Addr())
		require.ErrorContains(t, client.Connect(ctx, cm.Params{}.PrivateData(data(limits[0]+1))), "carries at most")
		server, connected := request(t, l, client, cm.Params{}.PrivateData(data(limits[0])))
		assert.Equal(t, data(limits[0]), server.Peer().PrivateData)
		require.ErrorContains(t, server.Accept(ctx, cm.Params{}.PrivateData(data(limits[1]+1))), "carries at most")
		require.NoError(t, server.Accept(ctx, cm.Params{}.PrivateData(data(limits[1]))))
		require.NoError(t, connected())
		assert.Equal(t, data(limits[1]), client.Peer().PrivateData)

		server, connected = request(t, l, resolve(t, cfg, l.Addr()), cm.Params{})
		assert.Equal(t, make([]byte, limits[0]), server.Peer().PrivateData)
		require.ErrorContains(t, server.Reject(data(limits[2]+1)), "carries at most")
		require.NoError(t, server.Reject(data(limits[2])))
		var rejected *cm.RejectError
		require.ErrorAs(t, connected(), &rejected)
		assert.Equal(t, &cm.RejectError{Reason: cm.RejectByPeer, PrivateData: data(limits[2])}, rejected)
	}
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestWrongParamsAreRefusedAndLeaveTheIDGood(t *testing.T) {
	id := resolve(t, cm.Config{}, serveHere(t, cm.Config{}))
	must(id.CreateQP(cm.QPConfig{}))
	for want, params := range map[string]cm.Params{
		"ResponderResources is 255": cm.Params{}.ResponderResources(255),
		"InitiatorDepth is -1":      cm.Params{}.InitiatorDepth(-1),
		"RetryCount is 8":           cm.Params{}.RetryCount(8),
		"RNRRetry is 255":           cm.Params{}.RNRRetry(255),
		"24 bits":                   cm.Params{}.QPNum(1 << 24),
		"another QP":                cm.Params{}.QPNum(id.QP().Num() + 1),
	} {
		require.ErrorContains(t, id.Connect(patient(t), params), want)
	}
	require.NoError(t, id.Connect(patient(t), cm.Params{}))
	ping(t, id)
}

func TestNoListenerIsConnectionRefused(t *testing.T) {
	for _, space := range portSpaces(t) {
		cfg := cm.Config{PortSpace: space}
		bound := keep(cfg.NewID())(t)
		require.NoError(t, bound.Bind(at(0)))
		closed := listen(t, cfg)
		require.NoError(t, closed.Close())
		addresses := []string{bound.LocalAddr().String(), closed.Addr().String()}
		for _, other := range portSpaces(t) {
			if other != space {
				addresses = append(addresses, listen(t, cm.Config{PortSpace: other}).Addr().String())
			}
		}
		for _, addr := range addresses {
			_, err := cfg.Dial(patient(t), addr, cm.Params{})
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			requireRejected(t, err, cm.RejectNoListener)
		}
	}
}

func TestIBPortSpaceConnectsAndHasPortsOfItsOwn(t *testing.T) {
	if !slices.Contains(portSpaces(t), cm.IB) {
		t.Skip("iWARP has no IB port space")
	}
	tcp := listen(t, cm.Config{})
	ib := keep(cm.Config{PortSpace: cm.IB}.Listen(t.Context(), tcp.Addr().String()))(t)
	for range 5 {
		for space, l := range map[cm.PortSpace]*cm.Listener{cm.TCP: tcp, cm.IB: ib} {
			client := resolve(t, cm.Config{PortSpace: space}, l.Addr())
			server, connected := request(t, l, client, cm.Params{})
			require.NoError(t, server.Accept(patient(t), cm.Params{}))
			require.NoError(t, connected())
			assert.Equal(t, space, server.PortSpace())
			carry(t, client, server, "in the port space "+space.String())
		}
	}
}

func TestDisconnectFlushesBothSidesWithoutACallFromThePeer(t *testing.T) {
	client, server := pair(t)
	told := make(chan qpstate.State)
	context.AfterFunc(server.Context(), func() { told <- must(server.QP().QueryState()) })
	require.NoError(t, server.PostRecv(9, must(server.RegisterMessages(make([]byte, 8))).All()))
	blocked := inBackground(func() error { _, err := client.WaitRecv(context.Background()); return err })

	require.NoError(t, client.Disconnect())
	assert.Equal(t, qpstate.Err, <-told)
	assert.Equal(t, qpstate.Err, must(client.QP().QueryState()))
	require.ErrorIs(t, blocked(), cm.ErrDisconnected)
	flushed := sidewaytest.Next(t, server.QP().RecvCQ())
	assert.Equal(t, sideway.StatusFlushed, flushed.Status())
	for _, id := range []*cm.ID{client, server} {
		require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
		require.ErrorIs(t, id.PostSend(1, sideway.Buffer{}), cm.ErrDisconnected)
		require.NoError(t, id.Disconnect())
	}
}

func TestAcceptSucceedsForAPeerThatSendsAndLeavesAtOnce(t *testing.T) {
	ctx := patient(t)
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	server, connected := request(t, l, client, cm.Params{})
	mr := postBurstReceives(t, server)
	left := inBackground(func() error {
		defer client.Close()
		if err := connected(); err != nil {
			return err
		}
		return sendBurst(ctx, client)
	})
	require.NoError(t, server.Accept(ctx, cm.Params{}))
	require.NoError(t, left())
	requireBurstThenEnd(t, server, mr)
}

func TestAcceptOfAPeerThatGaveUpFailsAndTheListenerGoesOn(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, client.Close())
	require.ErrorIs(t, connected(), net.ErrClosed)

	// The peer's last word goes ahead of the next request.
	next, connected := request(t, l, resolve(t, cm.Config{}, l.Addr()), cm.Params{})
	require.NoError(t, next.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	require.ErrorIs(t, server.Accept(patient(t), cm.Params{}), syscall.ECONNABORTED)
}

func TestCancelledConnectEndsTheIDAndTellsThePeer(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	ctx, cancel := context.WithCancel(t.Context())
	connected := inBackground(func() error { return client.Connect(ctx, cm.Params{}) })
	server := keep(l.Next(patient(t)))(t)
	require.ErrorContains(t, client.ResolveRoute(ctx), "one step at a time")
	cancel()
	require.ErrorIs(t, connected(), context.Canceled)
	require.ErrorIs(t, awaitEnd(t, client), context.Canceled)
	require.Error(t, server.Accept(patient(t), cm.Params{}))
}

func TestECEIsSwapped(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	if onIWARP(client) {
		require.ErrorIs(t, client.SetECE(cm.ECE{VendorID: 0x15b3}), errors.ErrUnsupported)
		return
	}
	require.ErrorContains(t, client.SetECE(cm.ECE{VendorID: 1 << 24}), "OUI")
	require.NoError(t, client.SetECE(cm.ECE{VendorID: 0x15b3, Options: 7}))
	server, connected := request(t, l, client, cm.Params{})
	assert.Equal(t, cm.ECE{VendorID: 0x15b3, Options: 7}, server.Peer().ECE)
	require.NoError(t, server.SetECE(cm.ECE{VendorID: 0x15b3, Options: 5}))
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	assert.Equal(t, cm.ECE{VendorID: 0x15b3, Options: 5}, client.Peer().ECE)
}

func TestOptionsCanBeSetOnOneID(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	ctx := patient(t)
	l := listen(t, cm.Config{})
	client := keep(cm.Config{}.NewID())(t)
	require.NoError(t, client.ResolveAddr(ctx, at(0), l.Addr()))
	require.NoError(t, client.SetTOS(0x20))
	require.ErrorContains(t, client.SetAckTimeout(32), "0 to 31")
	require.NoError(t, client.SetAckTimeout(12))
	require.NoError(t, client.ResolveRoute(ctx))
	require.ErrorContains(t, client.SetTOS(0x40), "has resolved its route")
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, server.Accept(ctx, cm.Params{}))
	require.NoError(t, connected())
	for _, id := range []*cm.ID{client, server} {
		if isRoCE(id) {
			assert.EqualValues(t, 0x20, must(id.QP().Query()).AddressVector.TrafficClass)
		}
	}
	assert.EqualValues(t, 12, must(client.QP().Query()).Timeout)
	assert.GreaterOrEqual(t, must(server.QP().Query()).Timeout, qpstate.Timeout(12), "the route's, raised to the device's ACK delay")
}
