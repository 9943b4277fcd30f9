package sideway_test

import (
	"encoding/json"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func typedRC(dev *sideway.Device) sideway.RCReset {
	cq := must(dev.CQBuilder().Build())
	return must(must(dev.AllocPD()).QPBuilder().SendCQ(cq).RecvCQ(cq).BuildRC())
}

func selfAddress(dev *sideway.Device) ah.Address {
	source := must(must(dev.QueryGIDs(1)).Select())
	return must(ah.NewAddressHandleAttribute().SourceGID(source).DestGID(source.GID).DestLID(must(dev.QueryPort(1)).LID).Build())
}

// withHeader makes Connect use the GIDs on InfiniBand too.
var withHeader = sideway.ConnectOptions{HopLimit: 64}

var (
	rcToInit = qpstate.RCToInit().Port(1).PKeyIndex(0).Access(sideway.RemoteWrite)
	rcToRTR  = qpstate.RCToRTR().PathMTU(mtu.MTU1024).DestQPNum(12345).RQPSN(1).MaxDestReadAtomic(1).MinRNRTimer(12)
	rcToRTS  = qpstate.RCToRTS().SQPSN(1).Timeout(14).RetryCount(6).RNRRetry(7).MaxReadAtomic(1)
)

func TestBringUpTowardsAPeerThatDoesNotExist(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev := sidewaytest.Open(t)
	first := must(dev.QueryGIDs(1))[0]
	path := must(ah.NewAddressHandleAttribute().Port(1).DestLID(1).ServiceLevel(1).HopLimit(64).
		DestGID(first.GID).SourceGIDIndex(first.Index).Build())

	initial, err := typedRC(dev).ToInit(rcToInit)
	require.NoError(t, err)
	rtr, err := initial.ToRTR(qpstate.RCToRTR().
		PathMTU(mtu.MTU1024).DestQPNum(12345).RQPSN(1).MaxDestReadAtomic(0).MinRNRTimer(0).AddressVector(path))
	require.NoError(t, err)
	rts, err := rtr.ToRTS(qpstate.RCToRTS().SQPSN(1).Timeout(12).RetryCount(7).RNRRetry(7).MaxReadAtomic(0))
	require.NoError(t, err)

	got := must(rts.Query())
	require.Equal(t, qpstate.RTS, got.State)
	require.Equal(t, mtu.MTU1024, got.PathMTU)
	require.EqualValues(t, 12345, got.DestQPNum)
	require.EqualValues(t, []uint32{1, 1}, []uint32{uint32(got.RQPSN), uint32(got.SQPSN)})
	require.LessOrEqual(t, max(got.MaxReadAtomic, got.MaxDestReadAtomic), uint8(1), "mlx5 keeps a logarithm, so 0 comes back as 1")
	require.Equal(t, []uint8{0, 12, 7, 7},
		[]uint8{uint8(got.MinRNRTimer), uint8(got.Timeout), uint8(got.RetryCount), uint8(got.RNRRetry)})
	require.Equal(t, first.GID, got.AddressVector.DestGID)
	require.Equal(t, first.Index, got.AddressVector.SourceGIDIndex)
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestRefusedTransitionNeverReachesTheDriver(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	s := setup{dev: dev.Device}
	a, b := s.prepared(t), s.prepared(t)
	initial := must(sideway.As[sideway.RCInit](a.qp))
	rtr := rcToRTR.AddressVector(selfAddress(dev.Device))
	before, calls := must(a.qp.Query()), dev.Calls(sidewaytest.ModifyQP)

	for words, err := range map[string]error{
		"INIT -> RTR -> RTS":     a.qp.Modify(to(qpstate.RTS)),
		"DestQPNum":              a.qp.Modify(to(qpstate.RTR)),
		"QKey":                   a.qp.Modify(to(qpstate.Init).QKey(1)),
		"RQPSN":                  errOf(initial.ToRTR(rtr.RQPSN(1 << 24))),
		"active MTU":             errOf(initial.ToRTR(rtr.PathMTU(mtu.MTU4096))),
		"no port 9":              a.qp.Modify(to(qpstate.Init).Port(9)),
		"PKeyIndex is 999":       a.qp.Modify(to(qpstate.Init).PKeyIndex(999)),
		"is for RESET":           a.qp.Apply(must(rcToInit.Build())),
		"built for UD":           a.qp.Apply(must(to(qpstate.RTR).Build(qpstate.UD, qpstate.Init))),
		"Transition is a zero":   a.qp.Apply(qpstate.Transition{}),
		"step is a zero value":   errOf(initial.ToInit(qpstate.RCInitToInitStep{})),
		"has no alternate paths": errOf(initial.ToRTR(rtr.AltPath(qpstate.AltPath{Address: selfAddress(dev.Device), Port: 1}))),
	} {
		requireRefused(t, err, words)
	}
	require.Equal(t, calls, dev.Calls(sidewaytest.ModifyQP))
	require.Equal(t, before, must(a.qp.Query()))

	require.NoError(t, errOf(initial.Connect(b.addr)))
	require.Equal(t, calls+2, dev.Calls(sidewaytest.ModifyQP))
	require.NoError(t, b.qp.Connect(a.addr))
	exchange(t, a, b)
}

func TestWrongTransitionOpensToItsDetails(t *testing.T) {
	qp := typedRC(sidewaytest.Open(t)).QP()
	var detail *qpstate.Error
	require.ErrorAs(t, qp.Modify(to(qpstate.Init).Port(1).QKey(7)), &detail)
	require.Equal(t, qpstate.MaskPKeyIndex|qpstate.MaskAccess, detail.Missing)
	require.Equal(t, qpstate.MaskQKey, detail.Surplus)
}

func TestDriverRefusalCarriesErrnoAndValues(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	reset := typedRC(dev.Device)
	dev.FailNext(sidewaytest.ModifyQP, syscall.EINVAL)
	_, err := reset.ToInit(rcToInit)
	var refused *sideway.DriverError
	require.ErrorAs(t, err, &refused)
	require.ErrorIs(t, err, syscall.EINVAL)
	requireWords(t, err, "refused by the driver of "+dev.Name(), "RESET -> INIT", "Port=1", "dmesg")
	require.NoError(t, errOf(reset.ToInit(rcToInit)), "the handle stays good")
}

//sidewayvet:ignore stalehandle The test wants the refusal.
func TestHandleOfAnEarlierStateGoesNoFurtherButStillServes(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev := sidewaytest.Open(t)
	reset := typedRC(dev)
	initial := must(reset.ToInit(rcToInit))
	step := rcToRTR.AddressVector(selfAddress(dev))
	must(must(initial.ToRTR(step)).ToRTS(rcToRTS))

	for _, err := range []error{errOf(reset.ToInit(rcToInit)), errOf(initial.ToRTR(step))} {
		require.ErrorIs(t, err, sideway.ErrStale)
		requireRefused(t, err, "is in RTS")
	}
	require.Equal(t, qpstate.RTS, must(reset.QueryState()))
	recvs := initial.RecvBatch()
	recvs.Recv(1, sideway.Buffer{})
	require.NoError(t, recvs.Post())
	require.Equal(t, qpstate.Err, must(must(reset.ToErr()).QueryState()))
	require.NoError(t, reset.Close())
}

//sidewayvet:ignore stalehandle The test wants the refusal.
func TestNothingFromBeforeAResetReachesTheNextPeer(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	s := setup{dev: sidewaytest.Open(t)}
	a, _ := s.pair(t)
	rts := must(sideway.As[sideway.RCRTS](a.qp))
	sends, recvs := rts.Batch(), rts.RecvBatch()

	var initial sideway.RCInit
	initial, a.addr, _ = must(rts.ToReset()).Prepare(s.options())
	next := s.prepared(t)
	require.NoError(t, errOf(initial.Connect(next.addr)))
	require.NoError(t, next.qp.Connect(a.addr))

	late := rts.Batch()
	sends.Send(1, sideway.Buffer{})
	late.Send(2, sideway.Buffer{})
	recvs.Recv(3, sideway.Buffer{})
	for _, err := range []error{sends.Post(), late.Post(), recvs.Post(), errOf(rts.ToSQD(qpstate.RCRTSToSQD()))} {
		require.ErrorIs(t, err, sideway.ErrStale)
		requireRefused(t, err, "through RESET")
	}
	exchange(t, a, next)
	exchange(t, next, a)
}

func TestAsChecksTransportAndState(t *testing.T) {
	a, _ := setup{transport: qpstate.UC}.pair(t)
	requireRefused(t, errOf(sideway.As[sideway.RCRTS](a.qp)), "is UC in RTS, not RC in RTS")
	requireRefused(t, errOf(sideway.As[sideway.UCInit](a.qp)), "not UC in INIT")
	require.Same(t, a.qp, must(sideway.As[sideway.UCRTS](a.qp)).QP())
}

func TestStateThatFellOnItsOwnIsNoticed(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	a, b := setup{}.pair(t)
	rts := must(sideway.As[sideway.RCRTS](a.qp))
	a.mustPost(func(s *sideway.Batch) {
		s.Write(1, a.mr.Range(0, 8), sideway.NewRemoteBuffer(b.mr.Remote().Addr(), 8, b.mr.Remote().Key()^0xff))
	})
	a.ended(a.sendCQ, 1, sideway.StatusRemoteAccessError)
	require.Eventually(t, func() bool { _, err := rts.ToRTS(qpstate.RCRTSToRTS()); return err != nil }, patience, tick)
	requireWords(t, errOf(rts.ToRTS(qpstate.RCRTSToRTS())), "ERR", "RESET")
	require.NoError(t, errOf(rts.ToReset()))
}

func TestPeersAgreeOnTheSmallerMTUAndReadDepth(t *testing.T) {
	dev := sidewaytest.Open(t)
	small := setup{dev: dev, opts: sideway.ConnectOptions{MTU: mtu.MTU512, ReadDepth: 2}}
	a, b := small.prepared(t), (&setup{dev: dev}).prepared(t)
	var sent sideway.QPAddress
	require.NoError(t, json.Unmarshal(must(json.Marshal(a.addr)), &sent))
	require.Equal(t, a.addr, sent)
	require.NoError(t, a.qp.Connect(b.addr))
	require.NoError(t, b.qp.Connect(sent))
	for _, e := range []*side{a, b} {
		got := must(e.qp.Query())
		require.Equal(t, mtu.MTU512, got.PathMTU)
		require.Equal(t, []uint8{2, 2}, []uint8{got.MaxReadAtomic, got.MaxDestReadAtomic})
	}
	exchange(t, a, b)
}

func TestDefaultsAreSafe(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	s := setup{}
	a, b, c := s.reset(t), s.reset(t), s.reset(t)
	require.NoError(t, sideway.ConnectPair(a.qp, b.qp, sideway.ConnectOptions{}))
	require.NoError(t, sideway.ConnectPair(c.qp, c.qp, sideway.ConnectOptions{}))
	got := must(a.qp.Query())
	require.Zero(t, got.Access&remoteRights)
	require.EqualValues(t, 12, got.MinRNRTimer)
	require.EqualValues(t, 7, got.RNRRetry)
	require.Equal(t, !isInfiniBand(s.dev), got.AddressVector.Global)
	if got.AddressVector.Global {
		require.EqualValues(t, 64, got.AddressVector.HopLimit)
	}
	psns := map[qpstate.PSN]bool{got.SQPSN: true, got.RQPSN: true, must(c.qp.Query()).SQPSN: true}
	require.Greater(t, len(psns), 1, "PSNs are random")
	exchange(t, c, c)
}

func TestTuningReachesTheDevice(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	a, b := setup{opts: sideway.ConnectOptions{
		TrafficClass: 106, FlowLabel: 0xabcde, ServiceLevel: 3, PSN: new(qpstate.PSN(0)),
		Timeout: new(qpstate.Timeout(20)), RetryCount: new(qpstate.RetryCount(3)),
		RNRRetry: new(qpstate.RNRRetry(0)), MinRNRTimer: new(qpstate.RNRTimer(0)),
	}}.pair(t)
	got := must(a.qp.Query())
	require.EqualValues(t, 106, got.AddressVector.TrafficClass)
	require.EqualValues(t, 0xabcde, got.AddressVector.FlowLabel)
	require.Equal(t, []int{0, 20, 3, 0, 0}, []int{int(got.SQPSN), int(got.Timeout), int(got.RetryCount), int(got.RNRRetry), int(got.MinRNRTimer)})
	exchange(t, a, b)

	// Soft-RoCE has no service levels, and forgets them.
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{InfiniBand: true}}})
	a, _ = setup{dev: dev.Device, opts: sideway.ConnectOptions{ServiceLevel: 3}}.pair(t)
	require.EqualValues(t, 3, must(a.qp.Query()).AddressVector.ServiceLevel)
}

func TestWrongPeerAddressLeavesTheQPReadyToConnect(t *testing.T) {
	s := setup{opts: withHeader}
	a, b := s.prepared(t), s.prepared(t)
	for words, spoil := range map[string]func(*sideway.QPAddress){
		"same transport": func(p *sideway.QPAddress) { p.Transport = qpstate.UC },
		"QP number is 0": func(p *sideway.QPAddress) { p.QPNum = 0 },
		"2^24":           func(p *sideway.QPAddress) { p.QPNum = 1 << 24 },
		"RQPSN":          func(p *sideway.QPAddress) { p.PSN = 1 << 24 },
		"no valid MTU":   func(p *sideway.QPAddress) { p.MTU = 9 },
		"GID":            func(p *sideway.QPAddress) { p.GID = [16]byte{} },
	} {
		peer := b.addr
		spoil(&peer)
		requireRefused(t, a.qp.Connect(peer), words)
	}
	requireRefused(t, s.reset(t).qp.Connect(b.addr), "call Prepare first")
	require.NoError(t, a.qp.Connect(b.addr))
	requireRefused(t, a.qp.Connect(b.addr), "not in INIT")
	requireRefused(t, errOf(a.qp.Prepare(sideway.ConnectOptions{})), "RESET first")
}

func TestAnAddressHoldsUntilReset(t *testing.T) {
	s := setup{}
	a, b := s.prepared(t), s.prepared(t)
	require.Equal(t, a.addr, must(a.qp.Prepare(s.options())), "the peer may have the first one")
	require.NoError(t, a.qp.Connect(must(b.qp.Address())))
	require.NoError(t, b.qp.Connect(a.addr))
	exchange(t, a, b)

	rts := must(sideway.As[sideway.RCRTS](a.qp))
	require.Equal(t, a.addr, must(rts.Address()))
	require.Equal(t, a.qp.Capacity(), rts.Capacity())
	requireRefused(t, errOf(must(rts.ToReset()).Address()), "call Prepare first")

	s.transport = qpstate.UD
	ud := s.prepared(t)
	require.NoError(t, ud.qp.Modify(to(qpstate.RTS).QKey(7)))
	require.EqualValues(t, 7, must(ud.qp.Address()).QKey)
}

func TestMTUOptionIsAnUpperBound(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{MTU: mtu.MTU2048}}})
	for bound, want := range map[mtu.MTU]mtu.MTU{0: mtu.MTU2048, mtu.MTU512: mtu.MTU512, mtu.MTU4096: mtu.MTU2048} {
		a, _ := setup{dev: dev.Device, opts: sideway.ConnectOptions{MTU: bound}}.pair(t)
		require.Equal(t, want, a.addr.MTU)
		require.Equal(t, want, must(a.qp.Query()).PathMTU)
	}
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestWrongOptionForRTSDoesNotStrandTheQPInRTR(t *testing.T) {
	a := (&setup{opts: sideway.ConnectOptions{Timeout: new(qpstate.Timeout(32))}}).prepared(t)
	requireRefused(t, a.qp.Connect(a.addr), "Timeout")
	require.Equal(t, qpstate.Init, must(a.qp.QueryState()))
}

func TestPairThatCannotConnectIsLeftInReset(t *testing.T) {
	dev := sidewaytest.Open(t)
	build := func(transport qpstate.Transport) *sideway.QP {
		return (&setup{dev: dev, transport: transport}).reset(t).qp
	}
	rc, uc, ud := build(qpstate.RC), build(qpstate.UC), build(qpstate.UD)
	requireRefused(t, sideway.ConnectPair(rc, nil, sideway.ConnectOptions{}), "there is no QP")
	requireRefused(t, sideway.ConnectPair(rc, uc, sideway.ConnectOptions{}), "RC", "UC", "same transport")
	requireRefused(t, sideway.ConnectPair(rc, ud, sideway.ConnectOptions{}), "UD queue pairs have no connection")
	for _, qp := range []*sideway.QP{rc, uc, ud} {
		require.Equal(t, qpstate.Reset, must(qp.QueryState()))
	}
}
