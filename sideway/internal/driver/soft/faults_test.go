//go:build !rxe

package soft

import (
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func TestBadShapesSayWhatIsWrong(t *testing.T) {
	one := gid.MustParse("192.0.2.1")
	for want, shape := range map[string]Shape{
		"limit MaxQP is -1":     {Limits: driver.Limits{MaxQP: -1}},
		"nor timestamps":        {Features: &driver.Features{Timestamps: true}},
		"MaxInlineData is -1":   {MaxInlineData: -1},
		"255 ports":             {Ports: make([]PortShape, 255)},
		"port 2: MTU code 9":    {Ports: []PortShape{{}, {MTU: 9}}},
		"only InfiniBand":       {Ports: []PortShape{{LID: 1}}},
		"is a multicast one":    {Ports: []PortShape{{InfiniBand: true, LID: 0xc001}}},
		"MaxMessageSize is -1":  {Ports: []PortShape{{MaxMessageSize: -1}}},
		"GIDTableLen is -1":     {Ports: []PortShape{{GIDTableLen: -1}}},
		"both in slot 0":        {Ports: []PortShape{{GIDs: gid.Table{{GID: one}, {GID: one}}}}},
		"slot 4 of a table of":  {Ports: []PortShape{{GIDTableLen: 4, GIDs: gid.Table{{Index: 4, GID: one}}}}},
		"link layer lacks":      {Ports: []PortShape{{InfiniBand: true, GIDs: gid.Table{{GID: one, Type: gid.RoCEv2}}}}},
		"is a multicast group:": {Ports: []PortShape{{GIDs: gid.Table{{GID: gid.MustParse("ff0e::1")}}}}},
	} {
		_, err := New(shape)
		require.ErrorContains(t, err, want)
	}
}

func TestObjectLimitsCountLiveObjects(t *testing.T) {
	p, _ := shaped(t, Shape{Limits: driver.Limits{MaxPD: 2, MaxMR: 2, MaxCQ: 2, MaxQP: 1, MaxMW: 1, MaxAH: 1, MaxSRQ: 1}})
	for name, create := range map[string]func() (driver.Object, error){
		"PD":  func() (driver.Object, error) { return p.ctx.AllocPD() },
		"CQ":  func() (driver.Object, error) { return p.ctx.CreateCQ(driver.CQConfig{Entries: 1}) },
		"MW":  func() (driver.Object, error) { return p.pd.AllocMW() },
		"AH":  func() (driver.Object, error) { return p.pd.CreateAH(p.addressOf(Contact{GID: p.source.GID})) },
		"SRQ": func() (driver.Object, error) { return p.pd.CreateSRQ(driver.SRQConfig{MaxWR: 1}) },
		"MR": func() (driver.Object, error) {
			return p.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&p.memory[0]), Len: 1})
		},
		"QP": func() (driver.Object, error) {
			return p.pd.CreateQP(driver.QPConfig{Transport: qpstate.RC, SendCQ: p.cq, RecvCQ: p.cq})
		},
	} {
		last := must(create())
		_, err := create()
		require.Equal(t, syscall.ENOMEM, err, name)
		require.NoError(t, last.Close())
		require.NoError(t, must(create()).Close())
	}
}

func TestInfiniBandRoutesByLIDWithinAPartition(t *testing.T) {
	on := func(pkey uint16) *peer {
		p, _ := shaped(t, Shape{Ports: []PortShape{{InfiniBand: true, PKeys: []uint16{pkey}}}})
		return p
	}
	full, limited, other := on(0x8001), on(0x0001), on(0x8002)
	for _, c := range []struct {
		a, b *peer
		want driver.Status
	}{{full, limited, driver.Success}, {limited, limited, driver.RetryExceeded}, {full, other, driver.RetryExceeded}} {
		x, _ := pair(c.a, c.b, qpstate.RC)
		x.post(Request{Op: driver.OpWrite})
		c.a.expect(c.want)
	}
	x, y := full.create(Spec{Transport: qpstate.RC}), limited.create(Spec{Transport: qpstate.RC})
	y.connect(x.Contact, usual).LID = other.lid
	x.connect(y.Contact, usual).post(Request{Op: driver.OpWrite})
	full.expect(driver.RetryExceeded)
}

func TestTrafficIsLostWhileAFaultLastsAndResumesAfter(t *testing.T) {
	var gids gid.Table
	for name, c := range map[string]struct {
		set    func(d *Device, failed bool) error
		events []driver.EventType
	}{
		"link": {
			func(d *Device, failed bool) error { return d.SetLink(1, !failed) },
			[]driver.EventType{driver.EventPortError, driver.EventPortActive},
		},
		"silence": {func(d *Device, failed bool) error { d.SetSilent(failed); return nil }, nil},
		"address": {
			func(d *Device, failed bool) error {
				if failed {
					gids = *d.port(1).gids.Load()
					return d.SetGIDs(1, nil)
				}
				return d.SetGIDs(1, gids)
			},
			[]driver.EventType{driver.EventGIDChange, driver.EventGIDChange},
		},
	} {
		for side := range 2 {
			t.Log(name, side)
			a, b := twoDevices(t)
			faulty, changes := []*peer{a, b}[side], 0
			defer faulty.device().watch(&watcher{onChange: func() { changes++ }})()
			x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
			x.connect(y.Contact, patient)
			y.connect(x.Contact, patient)
			require.NoError(t, c.set(faulty.device(), true))
			x.post(Request{Op: driver.OpWrite})
			x.expire()
			a.expectNone()
			require.NoError(t, c.set(faulty.device(), false))
			x.expire()
			a.succeed(1)
			faulty.expectEvents(c.events...)
			require.Equal(t, 2, changes)
		}
	}
}

func TestAHeldSendReadsItsBufferLateUnlessInline(t *testing.T) {
	a, b := twoDevices(t)
	x, _ := pair(a, b, qpstate.RC)
	release, releaseOther := a.device().Hold(), a.device().Hold()
	a.memory[0] = 1
	x.post(Request{Op: driver.OpWrite, At: 0, Spans: []Span{{0, 1}}, Flags: driver.Inline})
	x.post(Request{Op: driver.OpWrite, At: 1, Spans: []Span{{0, 1}}})
	a.memory[0] = 2
	release()
	release()
	a.expectNone()
	releaseOther()
	a.succeed(2)
	require.Equal(t, []byte{1, 2}, b.memory[:2])
}

func TestAFailedDeviceRefusesAllButClose(t *testing.T) {
	a, b := twoDevices(t)
	x, y := pair(a, b, qpstate.RC)
	a.device().Fail()
	a.expectEvents(driver.EventDeviceFatal)
	require.Equal(t, syscall.EIO, a.Post(x.request(Request{}), nil))
	_, err := a.device().Open(nil)
	require.Equal(t, syscall.EIO, err)
	y.post(Request{Op: driver.OpWrite})
	b.expect(driver.RetryExceeded)
}

func TestAnInterceptedCallChangesNothing(t *testing.T) {
	p, d := shaped(t, Shape{})
	x := p.create(Spec{Transport: qpstate.RC})
	var calls []Call
	d.Intercept(func(c Call) error { calls = append(calls, c); return syscall.EPERM })
	require.Equal(t, syscall.EPERM, step(x.qp(), qpstate.Init, qpstate.Attributes{State: qpstate.Err}))
	require.Equal(t, syscall.EPERM, x.qp().Close())
	d.Intercept(nil)
	require.Equal(t, qpstate.Init, x.query().State)
	require.Equal(t, []Call{CallModifyQP, CallClose}, calls)
}

func TestMemoryIsNotTouchedOnceTakenBack(t *testing.T) {
	for name, takeBack := range map[string]func(y *end, mr driver.MR){
		"MR closed": func(_ *end, mr driver.MR) { require.NoError(t, mr.Close()) },
		"ERR":       func(y *end, mr driver.MR) { y.moveTo(qpstate.Err); keep(y.Host, mr) },
		"RESET":     func(y *end, mr driver.MR) { y.moveTo(qpstate.Reset); keep(y.Host, mr) },
	} {
		a, b := twoDevices(t)
		const size = 1 << 20
		a.scramble(Span{0, size})
		x, y := pair(a, b, qpstate.UC)
		mr := must(b.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&b.memory[0]), Len: size, Access: allRights}))
		var writes atomic.Int32
		var stop atomic.Bool
		var writer sync.WaitGroup
		writer.Go(func() {
			for ; !stop.Load(); writes.Add(1) {
				x.post(Request{Op: driver.OpWrite, Key: mr.RKey(), Spans: []Span{{0, size}}})
				a.succeed(1)
			}
		})
		eventually(t, func() bool { return writes.Load() > 2 })
		takeBack(y, mr)
		clear(b.memory[:size])
		deferred := writes.Load()
		eventually(t, func() bool { return writes.Load() > deferred+2 })
		stop.Store(true)
		writer.Wait()
		require.Equal(t, make([]byte, size), b.memory[:size], name)
	}
}

// Under -race this shows that polling the target of a write is no race.
func TestTheOwnerOfATargetMayPollIt(t *testing.T) {
	a, b := twoDevices(t)
	x, _ := pair(a, b, qpstate.RC)
	a.scramble(Span{0, 4096})
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() { x.post(Request{Op: driver.OpWrite, Spans: []Span{{0, 4096}}}) })
	for atomic.LoadUint64((*uint64)(unsafe.Pointer(&b.memory[4088]))) == 0 {
		runtime.Gosched()
	}
	require.Equal(t, pattern(Span{0, 4096}), b.memory[:4096])
}

func TestQPsThatFailEachOtherAtOnceDoNotDeadlock(t *testing.T) {
	a, b := twoDevices(t)
	for range 200 {
		x, y := pair(a, b, qpstate.RC)
		var both sync.WaitGroup
		for _, e := range []*end{x, y} {
			both.Go(func() {
				e.post(Request{Op: driver.OpWrite, Key: 1, Spans: []Span{word}})
				require.NotEqual(t, driver.Success, e.await(1)[0].Status)
			})
		}
		both.Wait()
	}
}

func TestAQPLeavesItsGroupWhicheverPortItIsOnByThen(t *testing.T) {
	group := gid.MustParse("ff0e::1")
	for _, infiniBand := range []bool{false, true} {
		p, _ := shaped(t, Shape{Ports: []PortShape{{InfiniBand: !infiniBand}, {InfiniBand: infiniBand}}})
		q := must(p.pd.CreateQP(driver.QPConfig{Transport: qpstate.UD, SendCQ: p.cq, RecvCQ: p.cq}))
		require.NoError(t, step(q, qpstate.Reset, qpstate.Attributes{State: qpstate.Init, Port: 2}))
		require.NoError(t, q.AttachMulticast(group, firstGroupLID))
		require.NoError(t, step(q, qpstate.Init, qpstate.Attributes{State: qpstate.Reset}))
		if infiniBand {
			require.Equal(t, syscall.EINVAL, q.DetachMulticast(group, firstGroupLID+1))
		}
		require.NoError(t, q.DetachMulticast(group, firstGroupLID))
		require.NoError(t, q.Close())
	}
}
