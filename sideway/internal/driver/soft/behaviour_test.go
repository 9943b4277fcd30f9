//go:build !rxe

package soft

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

var word = Span{0, 8}

func twoDevices(t testing.TB) (a, b *peer) {
	a, _ = shaped(t, Shape{})
	b, _ = shaped(t, Shape{})
	return a, b
}

func (p *peer) device() *Device { return p.ctx.(*context).dev }

func TestAPeerThatCannotAnswerExceedsTheRetries(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		for name, spoil := range map[string]func(to *Contact, attr *qpstate.Attributes){
			"no such QP":      func(to *Contact, _ *qpstate.Attributes) { to.Num = 12345 },
			"no such process": func(to *Contact, _ *qpstate.Attributes) { to.Num ^= 1 << blockBits },
			"a QP not made":   func(to *Contact, _ *qpstate.Attributes) { to.Num += 1000 },
			"another address": func(to *Contact, _ *qpstate.Attributes) { to.GID[13]++ },
			"PSN ahead":       func(_ *Contact, attr *qpstate.Attributes) { attr.SQPSN = 100 },
			"PSN behind":      func(_ *Contact, attr *qpstate.Attributes) { attr.SQPSN -= 100 },
		} {
			t.Log(name)
			x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
			to, attr := y.Contact, usual
			spoil(&to, &attr)
			y.connect(x.Contact, usual)
			before, start := a.counter("completer_retry_err"), time.Now()
			x.connect(to, attr).post(Request{Op: driver.OpWrite, Spans: []Span{word}})
			a.expect(driver.RetryExceeded)
			require.EqualValues(t, 7, a.counter("completer_retry_err")-before)
			require.GreaterOrEqual(t, time.Since(start), 8*usual.Timeout.Duration())
			require.Equal(t, qpstate.RTS, y.query().State)
		}
	})
}

func TestAPeerConnectedElsewhereExecutesOnceAndIsNotHeard(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
		elsewhere := x.Contact
		elsewhere.Num++
		y.connect(elsewhere, usual)
		x.connect(y.Contact, usual).post(Request{Op: driver.OpFetchAdd, Operand: 1 | 1<<56, Spans: []Span{word}})
		a.expect(driver.RetryExceeded)
		require.Equal(t, []byte{1, 0, 0, 0, 0, 0, 0, 1}, b.read(word))
	})
}

// patient retries for longer than any test waits.
var patient = func() qpstate.Attributes {
	attr := usual
	attr.Timeout = 0
	return attr
}()

// expire ends a QP's wait at once, as if its time had passed.
func (e *end) expire() {
	q := e.qp().(*qp)
	eventually(e.t, func() bool {
		q.sq.mu.Lock()
		defer q.sq.mu.Unlock()
		q.sq.deadline = time.Now()
		return q.sq.wait != waitNone
	})
	q.timerFired()
}

func TestASendWaitsForAPeerThatIsNotYetInRTR(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
		y.receive(word)
		x.connect(y.Contact, patient).send(word)
		x.expire()
		eventually(t, func() bool { return x.waiting() })
		y.connect(x.Contact, usual)
		x.expire()
		a.succeed(1)
		b.succeed(1)
	})
}

func (e *end) waiting() bool {
	q := e.qp().(*qp)
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	return q.sq.wait != waitNone
}

func TestRNRRetriesAreCountedAndTimed(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		attr := usual
		attr.RNRRetry = 3
		x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
		y.connect(x.Contact, usual)
		start := time.Now()
		x.connect(y.Contact, attr).send(word)
		a.expect(driver.RNRRetryExceeded)
		require.GreaterOrEqual(t, time.Since(start), 3*usual.MinRNRTimer.Duration())
		require.EqualValues(t, 4, b.counter("send_rnr_err"))
		require.Equal(t, qpstate.RTS, y.query().State)

		x, y = pair(a, b, qpstate.RC) // 7 is for ever
		x.send(word)
		eventually(t, func() bool { return b.counter("send_rnr_err") > 4+10 })
		y.receive(word)
		a.succeed(1)
	})
}

func TestDifferentPathMTUsFailOnlyLongMessages(t *testing.T) {
	a, b := twoDevices(t)
	attr := usual
	attr.PathMTU = mtu.MTU512
	x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
	x.connect(y.Contact, usual)
	y.connect(x.Contact, attr)
	x.post(Request{Op: driver.OpWrite, Spans: []Span{{0, 512}}})
	x.post(Request{Op: driver.OpWrite, Spans: []Span{{0, 513}}})
	a.expect(driver.Success, driver.RemoteInvalidRequest)
	b.expectEvents(driver.EventQPRequestError)
}

func TestReadDepthZero(t *testing.T) {
	a, b := twoDevices(t)
	attr := usual
	attr.MaxReadAtomic, attr.MaxDestReadAtomic = 0, 0
	x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
	x.connect(y.Contact, usual)
	y.connect(x.Contact, attr).post(Request{Op: driver.OpRead, Spans: []Span{word}})
	b.expectNone() // it may not start
	x.post(Request{Op: driver.OpRead, Spans: []Span{word}})
	a.expect(driver.RemoteInvalidRequest)
	b.expect(driver.Flushed)
}

func TestSlotsAreHeldUntilACompletionIsPolled(t *testing.T) {
	a, b := twoDevices(t)
	x, y := a.create(Spec{qpstate.RC, 3}), b.create(Spec{qpstate.RC, 3})
	x.connect(y.Contact, usual)
	y.connect(x.Contact, usual).receiveMany(3, 0)
	quiet := x.request(Request{Op: driver.OpSend, Quiet: true})
	x.post(quiet)
	x.send()
	x.post(quiet)
	require.Equal(t, syscall.ENOMEM, a.Post(quiet, nil))
	require.Equal(t, syscall.ENOMEM, b.Receive(Receives{Num: y.Num}, nil))

	a.succeed(1)
	b.succeed(3)
	y.receiveMany(3, 0)
	x.post(quiet)
	x.post(quiet)
	require.Equal(t, syscall.ENOMEM, a.Post(quiet, nil), "the last unsignaled request gave up its slot")
}

func TestALocalFaultTakesAnUnreliableQPToSQE(t *testing.T) {
	for _, transport := range []qpstate.Transport{qpstate.UC, qpstate.UD} {
		a, b := twoDevices(t)
		x, y := pair(a, b, transport)
		x.receive(Span{0, 64})
		y.receive(Span{0, 64})
		x.send(Span{hostBytes - 1, 2})
		x.send(word)
		a.expect(driver.LocalProtectionError, driver.Flushed)
		require.Equal(t, qpstate.SQE, x.query().State)

		y.send(word)
		require.Equal(t, driver.DoneRecv, a.succeed(1)[0].Op)
		x.moveTo(qpstate.RTS)
		x.send(word)
		a.succeed(1)
		b.succeed(2)
	}
}

func TestSQDFinishesWhatHasStartedAndStartsNothing(t *testing.T) {
	a, b := twoDevices(t)
	x, y := pair(a, b, qpstate.RC)
	x.send(word)
	pause := qpstate.Attributes{State: qpstate.SQD, SQDAsyncNotify: true}
	require.NoError(t, x.qp().Modify(&pause, qpstate.MaskState|qpstate.MaskSQDAsyncNotify))
	x.send(word)
	require.True(t, x.query().Draining)
	require.Equal(t, syscall.EINVAL, step(x.qp(), qpstate.SQD, qpstate.Attributes{State: qpstate.RTS}))
	a.expectEvents()

	y.receiveMany(2, 0, word)
	a.succeed(1)
	require.False(t, x.query().Draining)
	a.expectEvents(driver.EventSQDrained)
	a.expectNone()
	x.moveTo(qpstate.RTS)
	a.succeed(1)
}

func TestERRFlushesAndRESETForgets(t *testing.T) {
	a, b := twoDevices(t)
	x, _ := pair(a, b, qpstate.RC)
	x.receive(word)
	x.send(word)
	x.moveTo(qpstate.Err)
	x.receive(word)
	x.post(Request{Op: driver.OpSend, Quiet: true})
	x.moveTo(qpstate.Err)
	a.expect(driver.Flushed, driver.Flushed, driver.Flushed, driver.Flushed)

	x, y := pair(a, b, qpstate.RC)
	x.receive(word)
	x.send(word)
	x.moveTo(qpstate.Reset)
	require.False(t, x.waiting())
	require.Equal(t, syscall.EINVAL, a.Post(x.request(Request{Op: driver.OpSend}), nil))
	require.Equal(t, syscall.EINVAL, a.Receive(Receives{Num: x.Num}, nil))
	require.Equal(t, syscall.EINVAL, step(x.qp(), qpstate.RTR, qpstate.Attributes{State: qpstate.RTS}))
	y.post(Request{Op: driver.OpWrite})
	b.expect(driver.RetryExceeded)
	a.expectNone()
}

func TestSRQRaisesItsLimitAndLastWQEEventsOnce(t *testing.T) {
	a, b := twoDevices(t)
	b.srq = keep(b.Host, must(b.pd.CreateSRQ(driver.SRQConfig{MaxWR: 4, MaxSGE: 1, OnEvent: b.event})))
	x, y := pair(a, b, qpstate.RC)
	y.receiveMany(4, 0, word)
	require.NoError(t, b.srq.SetLimit(3))
	x.send(word)
	b.expectEvents()
	x.send(word)
	x.send(word)
	y.moveTo(qpstate.Err)
	y.moveTo(qpstate.Err)
	b.expectEvents(driver.EventSRQLimitReached, driver.EventQPLastWQEReached)
	b.succeed(3)
	b.expectNone() // the fourth is there for other QPs
}

func TestAnOverrunFailsTheCQAndTheQP(t *testing.T) {
	a, b := twoDevices(t)
	b.cq = b.newCQ(1)
	x, y := pair(a, b, qpstate.RC)
	y.receiveMany(4, 0)
	x.send()
	require.NoError(t, b.cq.Resize(2))
	x.send()
	require.Equal(t, syscall.EINVAL, b.cq.Resize(1))
	x.send()
	b.expectEvents(driver.EventCQError, driver.EventQPFatal)
	require.Equal(t, qpstate.Err, y.query().State)
	b.succeed(2)
	b.expectNone()
}

func TestOnlySolicitedCompletionsNotifyWhenAskedSo(t *testing.T) {
	a, b := twoDevices(t)
	x, y := pair(a, b, qpstate.RC)
	y.receiveMany(3, 0)
	require.NoError(t, b.cq.Arm(true))
	x.send()
	require.Empty(t, b.notified)
	x.post(Request{Op: driver.OpSend, Flags: driver.Solicited})
	require.Len(t, b.notified, 1)
	<-b.notified
	x.post(Request{Op: driver.OpSend, Flags: driver.Solicited})
	require.Empty(t, b.notified)
}

func TestAWindowGivesOnlyItsBytesToOnlyItsQP(t *testing.T) {
	a, b := twoDevices(t)
	window := keep(b.Host, must(b.pd.AllocMW()))
	t.Cleanup(func() { b.opened = b.opened[:len(b.opened)-1]; require.NoError(t, window.Close()) })
	key := window.RKey()
	bind := func() (x, y *end) {
		x, y = pair(a, b, qpstate.RC)
		y.post(Request{Op: driver.OpLocalInvalidate, Imm: key})
		key ^= 1
		list := b.list(y.request(Request{Op: driver.OpBind}))
		list.WRs[0].Bind = driver.Bind{MW: window.Handle(), RKey: key, MR: b.mr.Handle(), Addr: b.addr(64), Len: 64, Access: uint32(qpstate.RemoteWrite)}
		must(y.qp().PostSend(list))
		b.succeed(2)
		x.post(Request{Op: driver.OpWrite, Key: key, At: 120, Spans: []Span{word}})
		a.succeed(1)
		return x, y
	}
	refused := func(x *end, op driver.SendOp, key uint32, at int) {
		t.Helper()
		x.post(Request{Op: op, Key: key, At: at, Spans: []Span{word}})
		a.expect(driver.RemoteAccessError)
	}
	x, y := bind()
	require.Equal(t, syscall.EINVAL, b.mr.Close())
	require.Equal(t, syscall.EBUSY, y.qp().Close())
	refused(x, driver.OpWrite, key, 121)
	x, _ = bind()
	refused(x, driver.OpRead, key, 64)
	x, _ = bind()
	refused(x, driver.OpWrite, key^1, 64)
	x, _ = pair(a, b, qpstate.RC)
	refused(x, driver.OpWrite, key, 64)

	x, y = bind()
	y.receive()
	x.post(Request{Op: driver.OpSendInvalidate, Imm: key})
	a.succeed(1)
	require.Equal(t, driver.HasInvalidated, b.succeed(1)[0].Flags)
	refused(x, driver.OpWrite, key, 64)
}

func TestAConnectionSeesItsFirstPacketInRTR(t *testing.T) {
	a, b := twoDevices(t)
	x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
	attr := usual
	attr.State, attr.DestQPNum, attr.AddressVector = qpstate.RTR, x.Num, b.addressOf(x.Contact)
	require.NoError(t, step(y.qp(), qpstate.Init, attr))
	x.connect(y.Contact, usual).post(Request{Op: driver.OpWrite})
	x.post(Request{Op: driver.OpWrite})
	a.succeed(2)
	b.expectEvents(driver.EventCommEstablished)
}
