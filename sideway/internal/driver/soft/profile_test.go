//go:build !rxe

package soft

import (
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func onProfile(t *testing.T, profile Profile) *peer {
	p, _ := shaped(t, Shape{Profile: profile})
	return p
}

func (e *end) tryPost(r Request) error { return e.Post(e.request(r), nil) }

func (e *end) tryReceive() error { return e.Receive(Receives{Num: e.Num, Spans: []Span{word}}, nil) }

func (e *end) fail() {
	require.NoError(e.t, step(e.qp(), qpstate.Init, qpstate.Attributes{State: qpstate.Err}))
}

func (p *peer) granted(transport qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, error) {
	q, err := p.pd.CreateQP(driver.QPConfig{Transport: transport, SendCQ: p.cq, RecvCQ: p.cq, Capacity: size})
	if err != nil {
		return qpstate.Capacity{}, err
	}
	return q.Capacity(), q.Close()
}

func (p *peer) register(access qpstate.Access) (driver.MR, error) {
	return p.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&p.memory[0]), Len: 64, Access: access})
}

func errOf[T any](_ T, err error) error { return err }

var emptySend = Request{Op: driver.OpSend}

func TestProfilesAreFoundByName(t *testing.T) {
	require.Equal(t, driver.ProviderIRDMA, must(onProfile(t, " E810 ").ctx.Query()).Provider)
	_, err := New(Shape{Profile: "mlx9"})
	require.ErrorContains(t, err, `no profile "mlx9": use one of [broadcom connectx connectx-ib e810 efa iwarp mana]`)
}

// The behaviour and the table are written apart, so that each checks the other.
func TestTheTableOfQuirksNamesWhatEachProfileDoes(t *testing.T) {
	for profile, n := range nics {
		quirks := n.provider.Quirks()
		for name, both := range map[string][2]bool{
			"RefusesSendsBeforeRTS": {n.fullUntilRTS, quirks.RefusesSendsBeforeRTS},
			"RefusesPostInErr":      {n.postInErr == refusedInErr, quirks.RefusesPostInErr},
			"MayNotFlushPostInErr":  {n.postInErr == flushedIfIdle, quirks.MayNotFlushPostInErr},
			"MisreportsWindows":     {n.wrongWindowsFlag, quirks.MisreportsWindows},
			"NoInitAfterReset":      {n.noInitAfterReset, quirks.NoInitAfterReset},
			"NoQPQuery":             {n.noQPQuery, quirks.NoQPQuery},
			"IgnoresInline":         {n.ignoresInline, quirks.IgnoresInline},
			"NoCQResize":            {n.noCQResize, quirks.NoCQResize},
		} {
			require.Equal(t, both[0], both[1], "%s of %s", name, profile)
		}
	}
}

func TestConnectXIsFullUntilRTS(t *testing.T) {
	p := onProfile(t, ConnectX)
	unconnected := p.create(Spec{Transport: qpstate.RC})
	require.ErrorIs(t, unconnected.tryPost(emptySend), syscall.ENOMEM)
	unconnected.fail()
	require.ErrorIs(t, unconnected.tryPost(emptySend), syscall.ENOMEM)
	unconnected.receive(word)
	p.expect(driver.Flushed)

	x, _ := pair(p, p, qpstate.RC)
	require.ErrorIs(t, step(x.qp(), qpstate.RTS, qpstate.Attributes{State: qpstate.SQD}), syscall.EINVAL)
	x.fail()
	x.send()
	p.expect(driver.Flushed)
}

func TestSomeProvidersRefuseAPostInErr(t *testing.T) {
	for profile, transport := range map[Profile]qpstate.Transport{Broadcom: qpstate.RC, MANA: qpstate.RC, EFA: qpstate.UD} {
		p := onProfile(t, profile)
		x, _ := pair(p, p, transport)
		x.receive(word)
		x.fail()
		require.ErrorIs(t, x.tryPost(emptySend), syscall.EINVAL, profile)
		require.ErrorIs(t, x.tryReceive(), syscall.EINVAL, profile)
		p.expect(driver.Flushed)
		p.expectNone()
	}
}

func TestE810FlushesALatePostOnlyFromAnEmptyQueue(t *testing.T) {
	p := onProfile(t, E810)
	x, y := pair(p, p, qpstate.RC)
	x.post(Request{Op: driver.OpWrite, Quiet: true})
	x.fail()
	x.send()
	x.fail()
	p.expectNone()

	y.fail()
	y.send()
	y.send()
	p.expect(driver.Flushed, driver.Flushed)
}

func TestE810RefusesInitAfterReset(t *testing.T) {
	x := onProfile(t, E810).create(Spec{Transport: qpstate.RC})
	x.moveTo(qpstate.Reset)
	require.ErrorIs(t, step(x.qp(), qpstate.Reset, qpstate.Attributes{State: qpstate.Init, Port: 1}), syscall.EINVAL)
}

func TestInlineLimits(t *testing.T) {
	for _, c := range []struct {
		profile   Profile
		transport qpstate.Transport
		limit     int
	}{
		{ConnectX, qpstate.RC, 828}, {ConnectX, qpstate.UD, 956}, {E810, qpstate.RC, 101}, {Broadcom, qpstate.RC, 96}, {EFA, qpstate.UD, 32},
	} {
		p := onProfile(t, c.profile)
		require.Equal(t, c.limit, must(p.granted(c.transport, qpstate.Capacity{MaxSendWR: 1, MaxInlineData: c.limit})).MaxInlineData)
		require.ErrorIs(t, errOf(p.granted(c.transport, qpstate.Capacity{MaxSendWR: 1, MaxInlineData: c.limit + 1})), syscall.EINVAL, c)
	}
}

func TestDepthsRoundUp(t *testing.T) {
	asked := qpstate.Capacity{MaxSendWR: 257, MaxRecvWR: 100, MaxSendSGE: 1, MaxRecvSGE: 3}
	for profile, want := range map[Profile][3]int{
		ConnectX: {512, 128, 127}, E810: {383, 127, 100}, Broadcom: {257, 100, 128}, MANA: {257, 100, 100},
	} {
		p := onProfile(t, profile)
		size := must(p.granted(qpstate.RC, asked))
		require.Equal(t, want, [3]int{size.MaxSendWR, size.MaxRecvWR, p.newCQ(100).Entries()}, profile)
	}
	size := must(onProfile(t, EFA).granted(qpstate.UD, qpstate.Capacity{MaxSendWR: 5, MaxRecvWR: 100, MaxRecvSGE: 1}))
	require.Equal(t, [2]int{32, 128}, [2]int{size.MaxSendWR, size.MaxRecvWR})

	tooDeep := qpstate.Capacity{MaxSendWR: 8193, MaxSendSGE: 1}
	require.ErrorIs(t, errOf(onProfile(t, ConnectX).granted(qpstate.RC, tooDeep)), syscall.EINVAL, "below MaxWR, but the ring is too large")
}

func TestTheWindowsFlagIsWrongOnTwoProviders(t *testing.T) {
	intel, broadcom := onProfile(t, E810), onProfile(t, Broadcom)
	require.False(t, must(intel.ctx.Query()).Features.MemoryWindows)
	require.NoError(t, must(intel.pd.AllocMW()).Close())
	require.True(t, must(broadcom.ctx.Query()).Features.MemoryWindows)
	require.ErrorIs(t, errOf(broadcom.pd.AllocMW()), syscall.EOPNOTSUPP)
}

func TestConnectXClosesARegionUnderAWindow(t *testing.T) {
	p := onProfile(t, ConnectX)
	x, y := pair(p, p, qpstate.RC)
	mr, mw := must(p.register(allRights)), keep(p.Host, must(p.pd.AllocMW()))
	bind := driver.SendWR{Op: driver.OpBind, Flags: driver.Signaled}
	bind.Bind = driver.Bind{MW: mw.Handle(), RKey: mw.RKey(), MR: mr.Handle(), Addr: p.addr(0), Len: 64, Access: uint32(qpstate.RemoteWrite)}
	must(y.qp().PostSend(&driver.SendList{WRs: []driver.SendWR{bind}}))
	through := Request{Op: driver.OpWrite, Key: mw.RKey(), At: 32, Spans: []Span{word}}
	x.post(through)
	p.succeed(2)

	require.NoError(t, mr.Close())
	x.post(through)
	p.expect(driver.RemoteAccessError)
}

func TestConnectXHasItsTables(t *testing.T) {
	roce := onProfile(t, ConnectX)
	require.Equal(t, []any{3, gid.RoCEv2}, []any{roce.source.Index, roce.source.Type})

	p := onProfile(t, ConnectXInfiniBand)
	require.EqualValues(t, 0x7fff, must(p.ctx.QueryPKey(1, 0)))
	x, _ := pair(p, p, qpstate.RC)
	x.post(Request{Op: driver.OpWrite})
	p.expect(driver.RetryExceeded) // two limited members cannot talk
}

func TestEFAHasOnlySignaledDatagramsAndNoEvents(t *testing.T) {
	p := onProfile(t, EFA)
	require.ErrorIs(t, errOf(p.granted(qpstate.RC, qpstate.Capacity{})), syscall.EOPNOTSUPP)
	channel := keep(p.Host, must(p.ctx.CreateChannel()))
	require.ErrorIs(t, errOf(p.ctx.CreateCQ(driver.CQConfig{Entries: 1, Channel: channel})), syscall.EOPNOTSUPP)
	require.ErrorIs(t, p.cq.Resize(1), syscall.EOPNOTSUPP)
	require.ErrorIs(t, errOf(p.register(qpstate.RemoteRead)), syscall.EOPNOTSUPP)
	port := must(p.ctx.QueryPort(1))
	require.True(t, port.OtherLink && port.LID == 0)

	x, y := pair(p, p, qpstate.UD)
	require.ErrorIs(t, x.tryPost(Request{Op: driver.OpSend, Quiet: true}), syscall.EINVAL)
	y.receive(Span{0, 100})
	x.send(word)
	p.succeed(2)
}

func TestMANATellsLittleAndIgnoresInline(t *testing.T) {
	p, dev := shaped(t, Shape{Profile: MANA})
	require.Zero(t, must(p.ctx.QueryPort(1)).MaxMessageSize)
	require.ErrorIs(t, errOf(p.granted(qpstate.UD, qpstate.Capacity{})), syscall.EOPNOTSUPP)
	require.ErrorIs(t, errOf(p.register(qpstate.LocalWrite|qpstate.RemoteAtomic)), syscall.EINVAL)
	x, _ := pair(p, p, qpstate.RC)
	require.ErrorIs(t, errOf(x.qp().Query()), syscall.EOPNOTSUPP)

	release := dev.Hold()
	x.post(Request{Op: driver.OpWrite, Flags: driver.Inline, Spans: []Span{{0, 8}}, At: 8})
	p.scramble(Span{0, 8})
	release()
	p.succeed(1)
	require.Equal(t, pattern(Span{0, 8}), p.read(Span{8, 8}))
}

func TestAProfileDropsTheCompletionsOfAQPThatIsReset(t *testing.T) {
	p := onProfile(t, ConnectX)
	x, y := pair(p, p, qpstate.RC)
	x.post(Request{ID: 1, Op: driver.OpWrite})
	y.post(Request{ID: 2, Op: driver.OpWrite})
	x.moveTo(qpstate.Reset)
	require.EqualValues(t, 2, p.succeed(1)[0].ID)
	p.expectNone()
}
