package sideway_test

import (
	"errors"
	"flag"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var stressRounds = flag.Int("rounds", 100/slowness, "how many times everything is closed in a random order")

func TestEverythingAfterCloseSaysSo(t *testing.T) {
	dev := sidewaytest.Open(t)
	a, b := setup{dev: dev}.pair(t)
	srq, ch := must(a.pd.SRQBuilder().Build()), must(dev.CreateCompletionChannel())
	sends, recvs, shared, addr := a.qp.Batch(), a.qp.RecvBatch(), srq.RecvBatch(), selfAddress(dev)
	builder := a.pd.QPBuilder().SendCQ(a.sendCQ).RecvCQ(a.recvCQ)
	sends.Write(1, a.mr.All(), b.mr.Remote())
	recvs.Recv(1, sideway.Buffer{})
	shared.Recv(1, sideway.Buffer{})
	require.NoError(t, dev.Close())

	ctx, done := t.Context(), make([]sideway.Completion, 1)
	_, _, channelErr := ch.Wait(ctx, done)
	for i, err := range []error{
		errOf(dev.AllocPD()), errOf(dev.QueryPort(1)), errOf(dev.QueryAllGIDs()), errOf(dev.QueryPKeys(1)), errOf(dev.QueryCounters(1)),
		errOf(dev.CQBuilder().Build()), errOf(dev.CreateCompletionChannel()), errOf(dev.NextEvent(ctx)), errOf(dev.Raw()), channelErr,
		errOf(a.pd.AllocMR(8, 0)), errOf(a.pd.RegisterMR(make([]byte, 8), 0)), errOf(a.pd.AllocMW()), errOf(a.pd.CreateAH(addr)),
		errOf(a.pd.SRQBuilder().Build()), errOf(builder.Build()), errOf(a.mr.Raw()), a.mr.All().Err(),
		errOf(a.sendCQ.Poll(done)), errOf(a.sendCQ.Wait(ctx, done)), a.sendCQ.Resize(500), errOf(srq.Query()), srq.SetLimit(1),
		errOf(a.qp.Query()), a.qp.Modify(to(qpstate.Err)), a.qp.Drain(ctx), a.qp.WaitPaused(ctx), errOf(a.qp.Prepare(sideway.ConnectOptions{})),
		errOf(sideway.As[sideway.RCRTS](a.qp)), sends.Post(), recvs.Post(), shared.Post(), errOf(a.qp.Batch().PostAndPoll(done)),
	} {
		require.ErrorIs(t, err, sideway.ErrClosed, "call %d", i)
		require.ErrorIs(t, err, net.ErrClosed)
	}
	for _, object := range []io.Closer{a.qp, a.mr, a.sendCQ, srq, ch, a.pd, dev} {
		require.NoError(t, object.Close())
	}
}

func TestCloseWakesWaiters(t *testing.T) {
	dev := sidewaytest.Open(t)
	ch, cq, ctx := must(dev.CreateCompletionChannel()), must(dev.CQBuilder().Build()), patient(t)
	errs := make(chan error)
	for range 3 {
		go func() { errs <- errOf(cq.Wait(ctx, make([]sideway.Completion, 1))) }()
		go func() { errs <- errOf(dev.NextEvent(ctx)) }()
		go func() {
			_, _, err := ch.Wait(ctx, make([]sideway.Completion, 1))
			errs <- err
		}()
	}
	awaitSleepers(t, 9)
	require.NoError(t, dev.Close())
	for range 9 {
		require.ErrorIs(t, <-errs, sideway.ErrClosed)
	}
}

func TestWhatAQPUsesCannotCloseUnderIt(t *testing.T) {
	s := setup{dev: sidewaytest.Open(t)}
	a, b := s.pair(t)
	require.ErrorIs(t, a.sendCQ.Close(), sideway.ErrInUse)
	requireRefused(t, a.recvCQ.Close(), "by a QP; close that first")

	srq := must(a.pd.SRQBuilder().Build())
	s.qp = func(b sideway.QPBuilder) sideway.QPBuilder { return b.SRQ(srq) }
	foreign := s.reset(t)
	requireRefused(t, a.pd.Close(), "QP of another PD")
	exchange(t, a, b)

	require.NoError(t, foreign.qp.Close())
	require.NoError(t, a.pd.Close())
	require.NoError(t, a.sendCQ.Close())
	require.ErrorIs(t, errOf(a.qp.Query()), sideway.ErrClosed)
}

func TestCloseThatFailsLeavesTheObjectUsable(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	a, b := setup{dev: dev.Device}.pair(t)
	for _, object := range []io.Closer{a.qp, a.mr, a.pd, dev} {
		dev.FailNext(sidewaytest.Close, syscall.EBUSY)
		require.ErrorIs(t, object.Close(), syscall.EBUSY)
		exchange(t, a, b)
	}
}

func TestClosingEverythingInRandomOrderBesideTraffic(t *testing.T) {
	for round := range uint64(*stressRounds) {
		closeBesideTraffic(t, rand.New(rand.NewPCG(1, round)))
	}
}

func closeBesideTraffic(t *testing.T, random *rand.Rand) {
	dev := sidewaytest.Open(t)
	ch := must(dev.CreateCompletionChannel())
	s := setup{dev: dev, cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.Channel(ch) }}
	s.extended = random.IntN(2) == 0 && !onIWARP(dev)
	a, b := s.pair(t)
	srq := must(b.pd.SRQBuilder().Build())
	borrowed := must(a.pd.RegisterMR(make([]byte, 128), sideway.LocalWrite))
	sharing := must(a.pd.QPBuilder().SendCQ(a.sendCQ).RecvCQ(b.recvCQ).SRQ(srq).Build())

	sides, objects := []*side{a, b}, []io.Closer{dev, ch, srq, borrowed, sharing}
	var ud *side
	var dest sideway.Destination
	var window *sideway.MW
	if !onIWARP(dev) {
		s.transport = qpstate.UD
		ud = s.prepared(t)
		require.NoError(t, ud.qp.AttachMulticast(multicastGroup(dev, 4)))
		dest, window = must(ud.qp.DestinationOf(ud.addr)), must(a.pd.AllocMW())
		sides, objects = append(sides, ud), append(objects, dest.AH, window)
	}

	ctx := patient(t)
	var workers, started sync.WaitGroup
	// repeat calls f until what it uses is closed.
	repeat := func(f func(done []sideway.Completion) error) {
		started.Add(1)
		workers.Go(func() {
			started.Done()
			for done := make([]sideway.Completion, 8); ; runtime.Gosched() {
				err := f(done)
				if errors.Is(err, sideway.ErrClosed) || (!errors.Is(err, sideway.ErrQueueFull) && !assert.NoError(t, err)) {
					return
				}
			}
		})
	}
	writes, recvs, shared := a.qp.Batch(), b.qp.RecvBatch(), srq.RecvBatch()
	repeat(func(done []sideway.Completion) error {
		writes.Write(1, a.mr.Range(0, 3000), b.mr.Remote().Range(8192, 3000))
		if onIWARP(dev) { // where a read needs a key of its own, and a send must find its receive
			writes.Read(2, borrowed.Range(64, 64), b.mr.Remote().Range(20000, 64))
		} else {
			writes.Send(2, borrowed.Range(0, 64)).Inline()
		}
		return errOf(writes.PostAndPoll(done))
	})
	if ud != nil {
		binds, datagrams := a.qp.Batch(), ud.qp.Batch()
		repeat(func([]sideway.Completion) error {
			// Any other refusal is of an Invalidate whose window has just been closed or revoked.
			if err := binds.PostRest(); errors.Is(err, sideway.ErrQueueFull) {
				return err
			}
			binds.Bind(3, window, a.mr.All(), sideway.RemoteRead)
			binds.Invalidate(4, window.Remote().Key())
			return binds.Post()
		})
		repeat(func([]sideway.Completion) error {
			datagrams.SendTo(5, ud.mr.Range(0, 8), dest)
			return datagrams.Post()
		})
	}
	repeat(func([]sideway.Completion) error { recvs.Recv(6, b.mr.Range(0, 64)); return recvs.Post() })
	repeat(func([]sideway.Completion) error { shared.Recv(7, b.mr.Range(64, 64)); return shared.Post() })
	repeat(func(done []sideway.Completion) error { _, _, err := ch.Wait(ctx, done); return err })
	repeat(func([]sideway.Completion) error { return errOf(dev.NextEvent(ctx)) })
	repeat(func([]sideway.Completion) error { return errOf(b.qp.Query()) })
	repeat(func([]sideway.Completion) error { return sharing.Drain(ctx) })
	repeat(func([]sideway.Completion) error {
		qp, err := b.pd.QPBuilder().SendCQ(b.sendCQ).RecvCQ(b.sendCQ).MaxSendWR(1).MaxRecvWR(1).Build()
		if err != nil {
			return err
		}
		return qp.Close()
	})
	for _, e := range sides {
		repeat(func(done []sideway.Completion) error { return errOf(e.sendCQ.Poll(done)) })
		repeat(func(done []sideway.Completion) error { return errOf(e.recvCQ.Wait(ctx, done)) })
		objects = append(objects, e.qp, e.mr, e.sendCQ, e.recvCQ, e.pd)
	}
	started.Wait()

	objects = append(objects, objects...)
	random.Shuffle(len(objects), func(i, j int) { objects[i], objects[j] = objects[j], objects[i] })
	workers.Go(runtime.GC)
	for _, half := range [][]io.Closer{objects[:len(objects)/2], objects[len(objects)/2:]} {
		workers.Go(func() {
			for _, object := range half {
				if err := object.Close(); err != nil {
					assert.ErrorIs(t, err, sideway.ErrInUse)
				}
				runtime.Gosched()
			}
		})
	}
	workers.Wait()
	runtime.GC()
}
