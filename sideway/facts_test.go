package sideway_test

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// requireAddressRefused tries an address on both things that take one.
func requireAddressRefused(t *testing.T, dev *sideway.Device, addr ah.Address, words ...string) {
	t.Helper()
	initial := must(typedRC(dev).ToInit(rcToInit))
	requireRefused(t, errOf(initial.ToRTR(rcToRTR.AddressVector(addr))), words...)
	requireRefused(t, errOf(initial.QP().PD().CreateAH(addr)), words...)
}

// openRoCE opens the environment's device, for a test of something that only RoCE has.
func openRoCE(t *testing.T) *sideway.Device {
	dev := sidewaytest.Open(t)
	if isInfiniBand(dev) {
		t.Skip("the port is InfiniBand, whose GIDs are no IP addresses")
	}
	return dev
}

func isInfiniBand(dev *sideway.Device) bool {
	return must(dev.QueryPort(1)).LinkLayer == sideway.InfiniBand
}

func oneOf(t *testing.T, port sidewaytest.Port) *sidewaytest.Device {
	return sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{port}})
}

func TestAddressWithoutAGIDIsRefusedWhereOneIsNeeded(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	byLID := must(ah.NewAddressHandleAttribute().DestLID(5).Build())
	requireAddressRefused(t, oneOf(t, sidewaytest.Port{InfiniBand: true, GRHRequired: true}).Device, byLID, "requires a GRH", "needs a destination GID")
	requireAddressRefused(t, openRoCE(t), byLID, "RoCE", "needs a destination GID")
}

func TestInfiniBandDestinationLIDZeroIsRefused(t *testing.T) {
	dev := oneOf(t, sidewaytest.Port{InfiniBand: true}).Device
	addr := selfAddress(dev)
	addr.DestLID = 0
	requireAddressRefused(t, dev, addr, "LID 0")
}

func TestMixedAddressFamiliesAreRefusedWithTheSlotThatWouldDo(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev := openRoCE(t)
	gids := must(dev.QueryGIDs(1))
	ipv4 := must(gids.Select())
	addr := must(ah.NewAddressHandleAttribute().SourceGIDIndex(0).DestGID(ipv4.GID).Build())
	requireAddressRefused(t, dev, addr, "different IP families", gids[0].GID.String(), ipv4.GID.String(), "use "+ipv4.String())
}

func TestZeroGIDOrEmptySlotIsRefusedWithTheFilledSlots(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev := sidewaytest.Open(t)
	gids := must(dev.QueryGIDs(1))
	empty := must(ah.NewAddressHandleAttribute().SourceGIDIndex(9).DestGID(gids[0].GID).DestLID(1).Build())
	requireAddressRefused(t, dev, empty, "slot 9", "is empty", gids.String())
	requireAddressRefused(t, dev, ah.Address{Global: true, HopLimit: 64}, "DestGID")

	a := (&setup{dev: dev, opts: withHeader}).prepared(t)
	a.addr.GID = gid.GID{}
	requireRefused(t, a.qp.Connect(a.addr), "DestGID")
}

func TestRoCEVersionsMustMatch(t *testing.T) {
	a := (&setup{dev: openRoCE(t)}).prepared(t)
	peer := a.addr
	peer.GIDType = gid.RoCEv1
	requireRefused(t, a.qp.Connect(peer), gid.RoCEv1.String(), gid.RoCEv2.String())

	address := gid.MustParse("192.0.2.7")
	both := oneOf(t, sidewaytest.Port{GIDs: gid.Table{
		{Port: 1, Index: 2, GID: address, Type: gid.RoCEv1, Netdev: "net1"},
		{Port: 1, Index: 3, GID: address, Type: gid.RoCEv2, Netdev: "net1"},
	}})
	handle := must(must(both.AllocPD()).CreateAH(must(ah.NewAddressHandleAttribute().DestGID(address).DestGIDType(gid.RoCEv1).Build())))
	require.Equal(t, 2, handle.Address().SourceGIDIndex)
}

func TestAddressInheritsTheQPsPortAndRefusesAnother(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev := sidewaytest.Open(t)
	addr := must(ah.NewAddressHandleAttribute().DestGID(selfAddress(dev).DestGID).DestLID(selfAddress(dev).DestLID).Build())
	initial := must(typedRC(dev).ToInit(rcToInit))
	other := addr
	other.Port = 2
	requireRefused(t, errOf(initial.ToRTR(rcToRTR.AddressVector(other))), "for port 2", "on port 1")
	got := must(must(initial.ToRTR(rcToRTR.AddressVector(addr))).Query()).AddressVector
	require.EqualValues(t, 1, got.Port)
	require.EqualValues(t, 64, got.HopLimit)
	require.Equal(t, selfAddress(dev).SourceGIDIndex, got.SourceGIDIndex)
}

func TestDeadPortIsPassedOverOrNamed(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{Down: true}, {}}})
	s := setup{dev: dev.Device}
	a, b := s.pair(t)
	require.EqualValues(t, 2, must(a.qp.Query()).Port)
	exchange(t, a, b)
	requireRefused(t, errOf(s.reset(t).qp.Prepare(sideway.ConnectOptions{Port: 1})), "port 1 of "+dev.Name()+" is DOWN", "cable")
	requireAddressRefused(t, dev.Device, selfAddress(dev.Device), "is DOWN")

	require.NoError(t, dev.SetLink(2, false))
	require.EqualValues(t, 2, awaitEvent(t, dev.Device, sideway.EventPortError).Port)
	requireRefused(t, errOf(s.reset(t).qp.Prepare(sideway.ConnectOptions{})), "no port is active", "port 1", "port 2")
}

func TestChangedGIDTableIsSeenAtOnce(t *testing.T) {
	dev := oneOf(t, sidewaytest.Port{})
	s := setup{dev: dev.Device}
	old := s.prepared(t)
	moved := gid.Entry{Port: 1, Index: 1, GID: gid.MustParse("192.0.2.9"), Type: gid.RoCEv2, Netdev: "net1"}
	require.NoError(t, dev.SetGIDs(1, gid.Table{moved}))
	require.Equal(t, moved.GID, s.prepared(t).addr.GID)
	requireRefused(t, old.qp.Connect(old.addr), "GID table has changed")

	require.NoError(t, dev.SetGIDs(1, gid.Table{}))
	requireRefused(t, errOf(s.reset(t).qp.Prepare(sideway.ConnectOptions{})), "network namespace")
}

func TestARPTimeoutNamesBothAddresses(t *testing.T) {
	dev := oneOf(t, sidewaytest.Port{GIDs: gid.Table{{Port: 1, GID: gid.MustParse("192.0.2.1"), Type: gid.RoCEv2, Netdev: "net1"}}})
	initial := must(typedRC(dev.Device).ToInit(rcToInit))
	dev.FailNext(sidewaytest.ModifyQP, syscall.ETIMEDOUT)
	_, err := initial.ToRTR(rcToRTR.AddressVector(must(ah.NewAddressHandleAttribute().DestGID(gid.MustParse("192.0.2.9")).Build())))
	requireWords(t, err, `address resolution timed out from 192.0.2.1 to 192.0.2.9 on interface "net1"`)
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestValuesBeyondTheDeviceAreRefusedWithItsLimit(t *testing.T) {
	dev := sidewaytest.Open(t)
	limits := dev.Attributes().Limits
	initial := must(typedRC(dev).ToInit(rcToInit))
	step, pd, cq := rcToRTR.AddressVector(selfAddress(dev)), initial.QP().PD(), initial.QP().SendCQ()
	qps := pd.QPBuilder().SendCQ(cq).RecvCQ(cq)
	beyond := func(setter string, limit int, err error) {
		t.Helper()
		requireRefused(t, err, fmt.Sprintf("%s is %d, but %s allows at most %d", setter, limit+1, dev.Name(), limit))
	}
	beyond("MaxSendWR", limits.MaxWR, errOf(qps.MaxSendWR(limits.MaxWR+1).Build()))
	beyond("MaxRecvWR", limits.MaxWR, errOf(qps.MaxRecvWR(limits.MaxWR+1).Build()))
	beyond("MaxSendSGE", limits.MaxSGE, errOf(qps.MaxSendSGE(limits.MaxSGE+1).Build()))
	beyond("MaxRecvSGE", limits.MaxSGE, errOf(qps.MaxRecvSGE(limits.MaxSGE+1).Build()))
	beyond("Entries", limits.MaxCQEntries, errOf(dev.CQBuilder().Entries(limits.MaxCQEntries+1).Build()))
	beyond("CompletionVector", limits.CompletionVectors-1, errOf(dev.CQBuilder().CompletionVector(limits.CompletionVectors).Build()))
	beyond("MaxWR", limits.MaxSRQWR, errOf(pd.SRQBuilder().MaxWR(limits.MaxSRQWR+1).Build()))
	beyond("MaxSGE", limits.MaxSRQSGE, errOf(pd.SRQBuilder().MaxSGE(limits.MaxSRQSGE+1).Build()))
	require.NoError(t, errOf(dev.CQBuilder().CompletionVector(limits.CompletionVectors-1).Build()))

	if !sidewaytest.Has(t, sidewaytest.ManualConnect) {
		return
	}
	if active := must(dev.QueryPort(1)).ActiveMTU; active < mtu.MTU4096 {
		requireRefused(t, errOf(initial.ToRTR(step.PathMTU(mtu.MTU4096))), "PathMTU is 4096", fmt.Sprint("active MTU of port 1 is ", active.Bytes()))
	}
	beyond("MaxDestReadAtomic", limits.MaxDestReadAtomic, errOf(initial.ToRTR(step.MaxDestReadAtomic(uint8(limits.MaxDestReadAtomic+1)))))
	requireRefused(t, errOf(initial.ToRTR(step.RQPSN(1<<24).DestQPNum(1<<24).MinRNRTimer(32))), "RQPSN", "DestQPNum", "MinRNRTimer")
	rtr := must(initial.ToRTR(step))
	beyond("MaxReadAtomic", limits.MaxReadAtomic, errOf(rtr.ToRTS(rcToRTS.MaxReadAtomic(uint8(limits.MaxReadAtomic+1)))))
	requireRefused(t, errOf(rtr.ToRTS(rcToRTS.Timeout(32).RetryCount(8).RNRRetry(8))), "Timeout", "RetryCount", "RNRRetry")
}

func TestInlineLimitIsFoundOut(t *testing.T) {
	qp := typedRC(sidewaytest.Open(t)).QP()
	b := qp.PD().QPBuilder().SendCQ(qp.SendCQ()).RecvCQ(qp.RecvCQ())
	_, err := b.MaxInlineData(4000).Build()
	require.ErrorIs(t, err, syscall.EINVAL)
	limit := 512
	if testbed.ConnectX() {
		limit = 828
	}
	if onIWARP(qp.PD().Device()) {
		limit = 80
	}
	requireWords(t, err, fmt.Sprint("MaxInlineData is 4000, but the device takes at most ", limit))
	require.GreaterOrEqual(t, must(b.MaxInlineData(70).Build()).Capacity().MaxInlineData, 70)
}

func TestDefaultsFitASmallDevice(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Limits: sideway.Limits{MaxWR: 4, MaxCQEntries: 8, MaxReadAtomic: 1}})
	reset := typedRC(dev.Device)
	require.NoError(t, sideway.ConnectPair(reset.QP(), reset.QP(), sideway.ConnectOptions{}))
	require.Equal(t, qpstate.RTS, must(reset.QueryState()))
}

func TestAlternatePathIsTakenOnInfiniBand(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{InfiniBand: true}, {InfiniBand: true, Down: true}}})
	alt := qpstate.AltPath{Address: must(ah.NewAddressHandleAttribute().DestLID(9).Build()), Port: 2, Timeout: 14}
	rtr := must(must(typedRC(dev.Device).ToInit(rcToInit)).ToRTR(rcToRTR.AddressVector(selfAddress(dev.Device)).AltPath(alt)))
	require.EqualValues(t, 2, must(rtr.Query()).AltPath.Address.Port)
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestPrepareRefusesValuesBeyondTheDevice(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	a := (&setup{}).reset(t)
	limits := a.pd.Device().Attributes().Limits
	most := min(limits.MaxReadAtomic, limits.MaxDestReadAtomic)
	requireRefused(t, errOf(a.qp.Prepare(sideway.ConnectOptions{ReadDepth: 255})), "ReadDepth is 255", fmt.Sprint("at most ", most))
	requireRefused(t, errOf(a.qp.Prepare(sideway.ConnectOptions{MTU: 9})), "MTU is 9", "mtu.MTU1024")
}
