package sideway_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var wakeRaces = flag.Int("races", defaultRaces(), "how many times a completion races with Wait")

func defaultRaces() int {
	if testbed.OnModel() {
		return 500 // the test spins, and the model's own process waits for a processor in each race
	}
	return 5000 / slowness
}

func (e *side) writeEmpty(id uint64) {
	e.t.Helper()
	e.mustPost(func(s *sideway.Batch) { s.Write(id, sideway.Buffer{}, sideway.RemoteBuffer{}) })
}

// Each completion is the only one to come, so a lost wake-up stops the test.
func TestWaitLosesNoWakeUp(t *testing.T) {
	onChannel := func(s *setup) func(context.Context, *side, []sideway.Completion) error {
		ch := must(s.dev.CreateCompletionChannel())
		s.cq = func(b sideway.CQBuilder) sideway.CQBuilder { return b.Channel(ch) }
		return func(ctx context.Context, _ *side, done []sideway.Completion) error {
			_, _, err := ch.Wait(ctx, done)
			return err
		}
	}
	onCQ := func(*setup) func(context.Context, *side, []sideway.Completion) error {
		return func(ctx context.Context, a *side, done []sideway.Completion) error {
			return errOf(a.sendCQ.Wait(ctx, done))
		}
	}
	for name, choose := range map[string]func(*setup) func(context.Context, *side, []sideway.Completion) error{"CQ": onCQ, "channel": onChannel} {
		t.Run(name, func(t *testing.T) {
			s := setup{dev: sidewaytest.Open(t)}
			wait := choose(&s)
			a, _ := s.pair(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var waiters errgroup.Group
			var woken atomic.Int64
			for range 2 {
				waiters.Go(func() error {
					for done := make([]sideway.Completion, 1); ; woken.Add(1) {
						if err := wait(ctx, a, done); err != nil {
							return err
						}
					}
				})
			}
			batch := a.qp.Batch()
			for i := range int64(*wakeRaces) {
				for range i % 64 * 8 { // moves the post across the waiter's poll, arm and sleep
					woken.Load()
				}
				batch.Write(0, sideway.Buffer{}, sideway.RemoteBuffer{})
				require.NoError(t, batch.Post())
				for start := time.Now(); woken.Load() <= i; runtime.Gosched() {
					if time.Since(start) > patience {
						t.Fatalf("wake-up %d was lost", i)
					}
				}
			}
			cancel()
			require.ErrorIs(t, waiters.Wait(), context.Canceled)
		})
	}
}

func TestWaiterThatGivesUpDoesNotStrandTheOthers(t *testing.T) {
	a, _ := setup{}.pair(t)
	for range 50 {
		var waiter errgroup.Group
		ctx := patient(t)
		waiter.Go(func() error { return errOf(a.sendCQ.Wait(ctx, make([]sideway.Completion, 1))) })
		brief, cancel := context.WithTimeout(ctx, 100*time.Microsecond)
		require.ErrorIs(t, errOf(a.sendCQ.Wait(brief, make([]sideway.Completion, 1))), context.DeadlineExceeded)
		cancel()
		a.writeEmpty(1)
		require.NoError(t, waiter.Wait())
	}
}

func TestChannelServesManyCQs(t *testing.T) {
	dev := sidewaytest.Open(t)
	ch := must(dev.CreateCompletionChannel())
	s := setup{dev: dev, cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.Channel(ch) }}
	want := map[*sideway.CQ]int{}
	for i := range 4 {
		a, _ := s.pair(t)
		for range i + 1 {
			a.writeEmpty(0)
			want[a.sendCQ]++
		}
	}
	got := map[*sideway.CQ]int{}
	for range 10 {
		cq, n, err := ch.Wait(patient(t), make([]sideway.Completion, 1))
		require.NoError(t, err)
		got[cq] += n
	}
	require.Equal(t, want, got)
	require.ErrorIs(t, ch.Close(), sideway.ErrInUse)
}

func TestSolicitedOnlySleepsThroughOrdinaryMessages(t *testing.T) {
	s := setup{}
	a := s.reset(t)
	s.cq = func(b sideway.CQBuilder) sideway.CQBuilder { return b.SolicitedOnly(true) }
	b := s.reset(t)
	sidewaytest.Connect(t, a.qp, b.qp, sideway.ConnectOptions{})
	b.recv(1, sideway.Buffer{})
	b.recv(2, sideway.Buffer{})
	woke, ctx := make(chan int, 1), patient(t)
	go func() {
		n, _ := b.recvCQ.Wait(ctx, make([]sideway.Completion, 4))
		woke <- n
	}()
	awaitSleepers(t, 1)
	a.mustPost(func(s *sideway.Batch) { s.Send(3, sideway.Buffer{}) })
	a.sent(3, sideway.OpSend)
	if bridge.QuirksOf(s.dev).IgnoresSolicited {
		require.Equal(t, 1, <-woke, "such a device can only wake for every message, or for none")
		return
	}
	require.Never(t, func() bool { return len(woke) > 0 }, 50*time.Millisecond, 5*time.Millisecond)
	a.mustPost(func(s *sideway.Batch) { s.Send(4, sideway.Buffer{}).Solicited() })
	require.Equal(t, 2, <-woke)
}

// needsCQResize skips a test on a device that cannot resize a CQ. There each is made with room to spare.
func needsCQResize(t *testing.T) {
	dev := sidewaytest.Open(t)
	if bridge.QuirksOf(dev).NoCQResize {
		require.ErrorIs(t, must(dev.CQBuilder().Build()).Resize(2000), errors.ErrUnsupported)
		t.Skip("this device cannot resize a CQ")
	}
}

func TestResizeKeepsWaitingCompletions(t *testing.T) {
	needsCQResize(t)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		for i := range uint64(20) {
			a.writeEmpty(i)
		}
		a.sent(0, sideway.OpWrite)
		require.NoError(t, a.sendCQ.Resize(2000))
		require.GreaterOrEqual(t, a.sendCQ.Entries(), 2000)
		for i := uint64(1); i < 20; i++ {
			a.sent(i, sideway.OpWrite)
		}
		requireRefused(t, a.sendCQ.Resize(63), "can produce 64")
		requireRefused(t, a.sendCQ.Resize(0), "at least 1")
		require.NoError(t, a.sendCQ.Resize(64))
		for range 200 { // once round the new ring
			exchange(t, a, b)
		}
	})
}

func TestQPThatCouldOverrunItsCQIsRefused(t *testing.T) {
	needsCQResize(t)
	dev := sidewaytest.Open(t)
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Entries(127).Build())
	b := pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(63).MaxRecvWR(31)
	first := must(b.Build())
	requireRefused(t, errOf(b.Build()), "Entries(188)", "AllowCQOverrun")
	require.NoError(t, errOf(b.AllowCQOverrun(true).Build()))
	require.NoError(t, first.Close())
	require.NoError(t, errOf(b.Build()), "a closed QP frees its room")
}

func TestCQHoldsWhatTheDeviceGrantedItsQPs(t *testing.T) {
	dev := sidewaytest.Open(t)
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Entries(255).Build())
	granted := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(129).MaxRecvWR(100).Build()).Capacity()
	require.GreaterOrEqual(t, cq.Entries(), granted.MaxSendWR+granted.MaxRecvWR)
}

func TestSRQCountsOnceAgainstACQ(t *testing.T) {
	needsCQResize(t)
	dev := sidewaytest.Open(t)
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Entries(127).Build())
	b := pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(1)
	shared := b.SRQ(must(pd.SRQBuilder().MaxWR(63).Build()))
	for range 10 {
		require.NoError(t, errOf(shared.Build()))
	}
	requireRefused(t, errOf(b.SRQ(must(pd.SRQBuilder().MaxWR(63).Build())).Build()), "Entries(137)")
}

func TestOverrunFailsWaiters(t *testing.T) {
	s := setup{
		cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.Entries(3) },
		qp: func(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxSendWR(512).AllowCQOverrun(true) },
	}
	a, _ := s.pair(t)
	a.mustPost(func(s *sideway.Batch) {
		for range a.sendCQ.Entries() + 17 {
			s.Write(1, sideway.Buffer{}, sideway.RemoteBuffer{})
		}
	})
	require.Same(t, a.sendCQ, awaitEvent(t, a.pd.Device(), sideway.EventCQError).CQ)
	var err error
	for ctx := patient(t); err == nil; {
		_, err = a.sendCQ.Wait(ctx, make([]sideway.Completion, 1))
	}
	require.ErrorIs(t, err, sideway.ErrOverrun)
	requireWords(t, err, "lost completions", "larger")

	// The device may still be completing the later writes, and Poll gives those first.
	for n := 1; n > 0; {
		n, err = a.sendCQ.Poll(make([]sideway.Completion, 1))
	}
	require.ErrorIs(t, err, sideway.ErrOverrun)
}

func TestOneQPsFailureDoesNotFailASharedCQ(t *testing.T) {
	s := setup{dev: sidewaytest.Open(t)}
	broken, _ := s.pair(t)
	s.qp = func(b sideway.QPBuilder) sideway.QPBuilder { return b.SendCQ(broken.sendCQ) }
	a, b := s.pair(t)
	a.sendCQ = broken.sendCQ
	broken.mustPost(func(s *sideway.Batch) { s.Write(1, broken.mr.Range(0, 1), sideway.NewRemoteBuffer(8, 8, 0x123400)) })
	broken.wasRefused(1)
	exchange(t, a, b)
}

func TestDeviceFailureFailsWaiters(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	ch := must(dev.CreateCompletionChannel())
	own, shared, ctx := must(dev.CQBuilder().Build()), must(dev.CQBuilder().Channel(ch).Build()), patient(t)
	errs := make(chan error)
	for range 3 {
		go func() { errs <- errOf(own.Wait(ctx, make([]sideway.Completion, 1))) }()
	}
	go func() {
		cq, _, err := ch.Wait(ctx, make([]sideway.Completion, 1))
		if cq != shared {
			err = fmt.Errorf("wrong CQ with %s", err.Error())
		}
		errs <- err
	}()
	awaitSleepers(t, 4)
	dev.Fail()
	for range 4 {
		require.ErrorIs(t, <-errs, sideway.ErrDeviceFailed)
	}
	awaitEvent(t, dev.Device, sideway.EventDeviceFatal)
	requireWords(t, errOf(dev.AllocPD()), "open it again")
}

// Soft-RoCE raises no event for a violation.
func TestAccessViolationRaisesAnEventOnItsQP(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	a, b := setup{dev: dev.Device}.pair(t)
	a.mustPost(func(s *sideway.Batch) { s.Write(1, a.mr.Range(0, 1), sideway.NewRemoteBuffer(8, 8, 0x123400)) })
	event := awaitEvent(t, dev.Device, sideway.EventQPAccessError)
	require.Same(t, b.qp, event.QP)
	require.Equal(t, fmt.Sprint("access violation by the peer on QP ", b.qp.Num()), event.String())
}

func TestWhatTheDeviceLacksIsUnsupported(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device
	if real := sidewaytest.Open(t); real.Name() == "rxe0" {
		dev = real
	}
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	for _, err := range []error{
		errOf(dev.CQBuilder().Timestamps(true).Build()),
		errOf(pd.AllocMR(4096, sideway.OnDemand)),
		errOf(pd.RegisterUncheckedDMABuf(sideway.DMABuf{FD: 0, Len: 4096}, 0)),
		errOf(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Transport(qpstate.XRCSend).Build()),
	} {
		require.ErrorIs(t, err, errors.ErrUnsupported)
	}
	requireRefused(t, errOf(cq.PollTimestamps(make([]sideway.Completion, 1), make([]sideway.Ticks, 1))), "Timestamps(true)")
}

func TestArmBringsOneNotification(t *testing.T) {
	var calls atomic.Int64
	a, _ := setup{cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.OnNotify(func() { calls.Add(1) }) }}.pair(t)
	for id := range uint64(3) {
		require.NoError(t, a.sendCQ.Arm())
		a.writeEmpty(id)
		require.Eventually(t, func() bool { return calls.Load() == int64(id)+1 }, patience, tick)
		require.Len(t, pollAll(t, a.sendCQ), 1)
	}
	require.NoError(t, a.qp.Close())
	require.NoError(t, a.sendCQ.Close())
	require.EqualValues(t, 4, calls.Load(), "Close notifies")
	require.ErrorIs(t, a.sendCQ.Arm(), sideway.ErrClosed)
}

func TestCallThatMeetsAFailedDeviceSaysSo(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	cq := must(dev.CQBuilder().Build())
	dev.FailNext(sidewaytest.Poll, syscall.EIO)
	require.ErrorIs(t, errOf(cq.Poll(make([]sideway.Completion, 1))), sideway.ErrDeviceFailed)
}

// A closed QP leads to its CQs, and through OnNotify to all the buffers of a connection.
func TestUnreadEventDoesNotKeepAClosedQPInMemory(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Lenient: true})
	violate := func() *sideway.QP {
		a, b := setup{dev: dev.Device}.pair(t)
		a.mustPost(func(s *sideway.Batch) { s.Write(1, a.mr.Range(0, 1), sideway.NewRemoteBuffer(8, 8, 0x123400)) })
		a.wasRefused(1)
		for _, e := range []*side{a, b} {
			require.NoError(t, errors.Join(e.pd.Close(), e.sendCQ.Close(), e.recvCQ.Close()))
		}
		return b.qp
	}
	forgotten, kept := weak.Make(violate()), violate()
	require.Eventually(t, func() bool { runtime.GC(); return forgotten.Value() == nil }, 10*time.Second, 10*tick)
	require.Same(t, kept, awaitEvent(t, dev.Device, sideway.EventQPAccessError).QP)
}
