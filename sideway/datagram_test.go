package sideway_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// datagram sends size bytes from a, and returns them as b got them.
func datagram(t *testing.T, a, b *side, to sideway.Destination, size int) sideway.Datagram {
	t.Helper()
	in, out := b.mr.Range(8192, ah.GRHLen+size), a.fill(0, size)
	b.recv(1, in)
	batch := must(sideway.As[sideway.UDRTS](a.qp)).Batch()
	batch.Send(2, out, to)
	require.NoError(t, batch.Post())
	a.sent(2, sideway.OpSend)
	c := b.received(1)
	got, err := c.Datagram(in.Bytes())
	require.NoError(t, err)
	require.Equal(t, out.Bytes(), got.Payload)
	require.Equal(t, a.qp.Num(), got.SourceQPNum)
	return got
}

func TestDatagramComesWithHeaderAndPayloadApart(t *testing.T) {
	bothKinds(t, qpstate.UD, func(t *testing.T, a, b *side) {
		to := must(a.qp.DestinationOf(b.addr))
		for _, size := range []int{0, 1, 100, a.addr.MTU.Bytes()} {
			got := datagram(t, a, b, to, size)
			if isInfiniBand(a.pd.Device()) {
				require.Equal(t, []any{false, a.addr.LID}, []any{got.HasHeader, got.SourceLID})
			} else {
				require.Equal(t, []any{true, a.addr.GID}, []any{got.HasHeader, got.Header.SourceGID})
			}
			datagram(t, b, a, must(b.qp.ReplyTo(got)), size)
		}
	})
}

func TestReplyFindsItsWayOnEveryKindOfPort(t *testing.T) {
	for name, port := range map[string]sidewaytest.Port{
		"InfiniBand":          {InfiniBand: true},
		"InfiniBand with GRH": {InfiniBand: true, GRHRequired: true},
		"RoCE":                {},
	} {
		t.Run(name, func(t *testing.T) {
			shape := sidewaytest.Shape{Ports: []sidewaytest.Port{port}}
			a := (&setup{dev: sidewaytest.NewDevice(t, shape).Device, transport: qpstate.UD}).prepared(t)
			b := (&setup{dev: sidewaytest.NewDevice(t, shape).Device, transport: qpstate.UD}).prepared(t)
			got := datagram(t, a, b, must(a.qp.DestinationOf(b.addr)), 10)
			require.Equal(t, name != "InfiniBand", got.HasHeader)
			datagram(t, b, a, must(b.qp.ReplyTo(got)), 10)
		})
	}
}

func TestDatagramCarriesItsTrafficClass(t *testing.T) {
	a, b := setup{transport: qpstate.UD, opts: sideway.ConnectOptions{TrafficClass: 104}}.pair(t)
	require.EqualValues(t, 104, datagram(t, a, b, must(a.qp.DestinationOf(b.addr)), 10).Header.TrafficClass)
}

func TestDatagramWithAWrongQKeyIsDropped(t *testing.T) {
	a, b := setup{transport: qpstate.UD}.pair(t)
	right := must(a.qp.DestinationOf(b.addr))
	wrong := right
	wrong.QKey++
	b.recv(1, b.mr.All())
	a.mustPost(func(s *sideway.Batch) {
		s.SendTo(2, sideway.Buffer{}, wrong).Imm(1)
		s.SendTo(3, sideway.Buffer{}, right).Imm(2)
	})
	c := b.received(1)
	imm, _ := c.Imm()
	require.EqualValues(t, 2, imm)
}

// multicastGroup returns a group that suits the device's link layer.
func multicastGroup(dev *sideway.Device, number byte) (gid.GID, ah.LID) {
	if isInfiniBand(dev) {
		return gid.GID{0xff, 0x12, 15: number}, 0xc000 + ah.LID(number)
	}
	return gid.FromAddr(netip.AddrFrom4([4]byte{239, 1, 2, number})), 0
}

func TestMulticastReachesAttachedQPsOnly(t *testing.T) {
	s := setup{transport: qpstate.UD}
	sender, stays, leaves := s.prepared(t), s.prepared(t), s.prepared(t)
	group, lid := multicastGroup(s.dev, 3)
	joinGroup(t, group)
	for _, e := range []*side{stays, leaves, stays} {
		require.NoError(t, e.qp.AttachMulticast(group, lid))
	}
	to := sideway.Destination{
		AH:    must(sender.pd.CreateAH(must(ah.NewAddressHandleAttribute().DestGID(group).DestLID(lid).Build()))),
		QPNum: sideway.MulticastQPNum,
		QKey:  stays.addr.QKey,
	}
	leaves.recv(7, leaves.mr.All())
	require.Equal(t, group, datagram(t, sender, stays, to, 10).Header.DestGID)
	leaves.received(7)

	require.NoError(t, leaves.qp.DetachMulticast(group, lid))
	leaves.recv(8, leaves.mr.All())
	datagram(t, sender, stays, to, 20)
	sender.mustPost(func(s *sideway.Batch) {
		s.SendTo(9, sender.mr.Range(0, 30), must(sender.qp.DestinationOf(leaves.addr)))
	})
	c := leaves.received(8)
	require.Equal(t, ah.GRHLen+30, c.Len())

	requireRefused(t, leaves.qp.DetachMulticast(group, lid), "not attached")
	requireRefused(t, leaves.qp.AttachMulticast(gid.MustParse("192.0.2.1"), 0), "not a multicast address")
	require.NoError(t, stays.qp.Close(), "Close detaches")
}

func TestWrongDatagramsAreRefused(t *testing.T) {
	a, b := setup{transport: qpstate.UD}.pair(t)
	to, foreign, closed := must(a.qp.DestinationOf(b.addr)), must(b.qp.DestinationOf(a.addr)), must(a.qp.DestinationOf(b.addr))
	require.NoError(t, closed.AH.Close())
	for words, add := range map[string]func(*sideway.Batch){
		"exceeds the port's MTU": func(s *sideway.Batch) { s.SendTo(1, a.mr.Range(0, a.addr.MTU.Bytes()), to).Add(a.mr.Range(0, 1)) },
		"has no AH":              func(s *sideway.Batch) { s.SendTo(1, a.mr.Range(0, 1), sideway.Destination{}) },
		"another PD":             func(s *sideway.Batch) { s.SendTo(1, a.mr.Range(0, 1), foreign) },
		"the AH is closed":       func(s *sideway.Batch) { s.SendTo(1, a.mr.Range(0, 1), closed) },
		"QP number is 0":         func(s *sideway.Batch) { s.SendTo(1, a.mr.Range(0, 1), sideway.Destination{AH: to.AH}) },
		"without a destination":  func(s *sideway.Batch) { s.Send(1, a.mr.Range(0, 1)) },
		"cannot do a write":      func(s *sideway.Batch) { s.Write(1, a.mr.Range(0, 1), b.mr.Remote()) },
	} {
		requireRefused(t, a.post(func(s *sideway.Batch) { s.SendTo(0, sideway.Buffer{}, to); add(s) }), words, "0 of 2")
	}
	recvs := b.qp.RecvBatch()
	recvs.Recv(1, b.mr.Range(0, 39))
	recvs.Recv(2, b.mr.All())
	requireRefused(t, recvs.Post(), "39 bytes", "first 40")
	requireRefused(t, a.qp.Connect(b.addr), "DestinationOf")
	datagram(t, a, b, to, 1)
}

func TestBatchNoticesThatAnAHOfItsOwnWasClosed(t *testing.T) {
	a, b := setup{transport: qpstate.UD}.pair(t)
	first, second, third := must(a.qp.DestinationOf(b.addr)), must(a.qp.DestinationOf(b.addr)), must(a.qp.DestinationOf(b.addr))
	batch := a.qp.Batch()
	post := func(destinations ...sideway.Destination) error {
		for _, to := range destinations {
			batch.SendTo(1, a.mr.Range(0, 1), to)
		}
		return batch.Post()
	}
	require.NoError(t, post(first))
	require.NoError(t, first.AH.Close())
	require.NoError(t, post(), "an empty batch names none")
	requireRefused(t, post(first), "the AH is closed")
	requireRefused(t, post(first, second), "the AH is closed")
	require.NoError(t, post(second, third))
	require.NoError(t, third.AH.Close())
	require.NoError(t, post(second), "one of an earlier batch does not count")
}

// Soft-RoCE never enters SQE.
func TestUDRecoversFromSQE(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	a, b := setup{dev: dev.Device, transport: qpstate.UD}.pair(t)
	dest := must(a.qp.DestinationOf(b.addr))
	for name, recover := range map[string]func() error{
		"typed":   func() error { return errOf(must(sideway.As[sideway.UDSQE](a.qp)).ToRTS(qpstate.UDSQEToRTS())) },
		"dynamic": func() error { return a.qp.Apply(must(to(qpstate.RTS).Build(qpstate.UD, qpstate.SQE))) },
	} {
		gone, release := must(a.pd.AllocMR(8, 0)), dev.Hold()
		a.mustPost(func(s *sideway.Batch) {
			s.SendTo(1, gone.All(), dest)
			s.SendTo(2, sideway.Buffer{}, dest)
		})
		require.NoError(t, gone.Close())
		release()
		a.ended(a.sendCQ, 1, sideway.StatusLocalProtectionError)
		a.ended(a.sendCQ, 2, sideway.StatusFlushed)
		require.NoError(t, recover(), name)
		datagram(t, a, b, dest, 10)
	}
}
