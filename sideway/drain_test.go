package sideway_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func requireFlushed(t *testing.T, got []sideway.Completion, count int) {
	t.Helper()
	require.Len(t, got, count)
	for i, c := range got {
		require.Equal(t, sideway.StatusFlushed, c.Status())
		require.EqualValues(t, i, c.ID)
	}
}

func (e *side) fillRecvQueue() int {
	depth := e.qp.Capacity().MaxRecvWR
	for i := range uint64(depth) {
		e.recv(i, e.mr.Range(0, 100))
	}
	return depth
}

func TestDrainFlushesFullQueues(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, _ *side) {
		recvs, sends := a.fillRecvQueue(), a.qp.Capacity().MaxSendWR
		a.mustPost(func(s *sideway.Batch) {
			for i := range uint64(sends) {
				s.Send(i, a.mr.Range(200, 100)) // the peer has no receives
			}
		})
		require.NoError(t, a.qp.Drain(patient(t)))
		requireFlushed(t, pollAll(t, a.sendCQ), sends)
		requireFlushed(t, pollAll(t, a.recvCQ), recvs)
		require.Equal(t, qpstate.Err, must(a.qp.QueryState()))
		require.NoError(t, a.qp.Drain(patient(t)), "a second time")
		require.Empty(t, pollAll(t, a.sendCQ))
	})
}

func TestDrainWorksOnEveryTransportAndState(t *testing.T) {
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD} {
		if transport != qpstate.RC && !sidewaytest.Has(t, sidewaytest.UD) {
			continue
		}
		s := setup{dev: sidewaytest.Open(t), transport: transport}
		reset := s.reset(t)
		require.NoError(t, reset.qp.Drain(patient(t)))
		require.Equal(t, qpstate.Reset, must(reset.qp.QueryState()))

		initial := s.reset(t)
		toInit := to(qpstate.Init).Port(1).PKeyIndex(0).Access(0)
		if transport == qpstate.UD {
			toInit = toInit.Without(qpstate.MaskAccess).QKey(1)
		}
		require.NoError(t, initial.qp.Modify(toInit))
		rts, _ := s.pair(t)
		for _, e := range []*side{initial, rts} {
			e.recv(0, e.mr.All())
			require.NoError(t, e.qp.Drain(patient(t)), "%v", transport)
			requireFlushed(t, pollAll(t, e.recvCQ), 1)
			require.Empty(t, pollAll(t, e.sendCQ))
		}
	}
}

func TestDrainWaitsForSendsPostedInErrBeforeRTS(t *testing.T) {
	drain := func(dev *sideway.Device) {
		const sends = 32
		a := (&setup{dev: dev}).prepared(t)
		require.NoError(t, a.qp.Modify(to(qpstate.Err)))
		err := a.post(func(s *sideway.Batch) {
			for i := range uint64(sends) {
				s.Send(i, a.mr.Range(0, 100))
			}
		})
		require.NoError(t, a.qp.Drain(patient(t)))
		if bridge.QuirksOf(dev).RefusesSendsBeforeRTS {
			requireRefused(t, err, "never reached RTS")
			return
		}
		require.NoError(t, err)
		requireFlushed(t, pollAll(t, a.sendCQ), sends)
	}
	drain(sidewaytest.Open(t))

	// A software device flushes within the post, so there only the marker shows the wait.
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	drain(dev.Device)
	require.Equal(t, 2, dev.Calls(sidewaytest.PostSend))
}

func TestDrainLeavesAWaiterEveryCompletionAndNoOther(t *testing.T) {
	s := setup{dev: sidewaytest.Open(t)}
	for range 10 {
		a, _ := s.pair(t)
		count, ctx := a.fillRecvQueue(), patient(t)
		var got []sideway.Completion
		var waiter errgroup.Group
		waiter.Go(func() error {
			for done := make([]sideway.Completion, 5); len(got) < count; {
				n, err := a.recvCQ.Wait(ctx, done)
				if err != nil {
					return err
				}
				got = append(got, done[:n]...)
			}
			return nil
		})
		require.NoError(t, a.qp.Drain(ctx))
		require.NoError(t, waiter.Wait())
		requireFlushed(t, append(got, pollAll(t, a.recvCQ)...), count)
	}
}

func TestBufferIsSafeToReuseAfterADeadlineAndDrain(t *testing.T) {
	fast := sideway.ConnectOptions{Timeout: new(qpstate.Timeout(12)), RetryCount: new(qpstate.RetryCount(1))}
	a, b := setup{opts: fast}.pair(t)
	b.recv(0, b.mr.Range(0, 100))
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	require.ErrorIs(t, errOf(b.recvCQ.Wait(brief, make([]sideway.Completion, 1))), context.DeadlineExceeded)
	require.NoError(t, b.qp.Drain(patient(t)))

	nextOwner := slices.Clone(b.fill(0, 100).Bytes())
	a.mustPost(func(s *sideway.Batch) { s.Send(1, a.fill(0, 100)) })
	if onIWARP(a.pd.Device()) {
		a.wasRefused(1)
	} else {
		a.ended(a.sendCQ, 1, sideway.StatusRetryExceeded)
	}
	require.Equal(t, nextOwner, b.bytes(0, 100))
}

func TestDrainedQPIsReusedThroughReset(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	s := setup{}
	a, b := s.pair(t)
	for range 3 {
		exchange(t, a, b)
		for _, e := range []*side{a, b} {
			e.recv(0, e.mr.All())
			require.NoError(t, e.qp.Drain(patient(t)))
			requireFlushed(t, pollAll(t, e.recvCQ), 1)
			require.NoError(t, e.qp.Modify(to(qpstate.Reset)))
		}
		require.NoError(t, sideway.ConnectPair(a.qp, b.qp, s.options()))
	}
}

func TestPauseAndResumeThroughSQD(t *testing.T) {
	skipWithoutSQD(t)
	a, b := setup{}.pair(t)
	exchange(t, a, b)
	rts := must(sideway.As[sideway.RCRTS](a.qp))
	requireRefused(t, a.qp.WaitPaused(patient(t)), "not in SQD")

	paused := must(rts.ToSQD(qpstate.RCRTSToSQD().SQDAsyncNotify(true)))
	require.NoError(t, paused.WaitPaused(patient(t)))
	require.Same(t, a.qp, awaitEvent(t, a.pd.Device(), sideway.EventSQDrained).QP)
	exchange(t, b, a) // receiving goes on
	a.writeEmpty(1)
	paused = must(paused.ToSQD(qpstate.RCSQDToSQD().Timeout(18)))
	require.NoError(t, paused.WaitPaused(patient(t)))
	require.Empty(t, pollAll(t, a.sendCQ))

	require.EqualValues(t, 18, must(must(paused.ToRTS(qpstate.RCSQDToRTS())).Query()).Timeout)
	a.writeEmpty(2)
	a.sent(1, sideway.OpWrite)
	a.sent(2, sideway.OpWrite)

	require.NoError(t, a.qp.Modify(to(qpstate.SQD)))
	require.NoError(t, a.qp.WaitPaused(patient(t)))
	require.NoError(t, a.qp.Modify(to(qpstate.RTS)))
	exchange(t, a, b)
}

func TestDrainNeedsNoSpareRoomInTheCQ(t *testing.T) {
	const depth = 63 // which no device rounds up
	s := setup{
		cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.Entries(depth) },
		qp: func(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxSendWR(depth).MaxRecvWR(depth) },
	}
	a, _ := s.pair(t)
	recvs := a.fillRecvQueue()
	require.NoError(t, a.qp.Drain(patient(t)))
	requireFlushed(t, pollAll(t, a.recvCQ), recvs)
}

func TestDrainThatGivesUpShowsNoMarker(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	s := setup{dev: sidewaytest.Open(t)}
	for range 10 {
		a, _ := s.pair(t)
		if err := a.qp.Drain(ended); err != nil {
			require.ErrorIs(t, err, context.Canceled)
		}
		require.NoError(t, a.qp.Close())
		require.Empty(t, append(pollAll(t, a.sendCQ), pollAll(t, a.recvCQ)...))
	}
}

func TestPostAndPollKeepsItsOrderBesideDrainResetAndResize(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, _ *side) {
		cq, ctx := a.sendCQ, patient(t)
		neighbour := must(a.pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(4).MaxRecvWR(4).Build())
		var others errgroup.Group
		var over atomic.Bool
		others.Go(func() error {
			defer over.Store(true)
			for round := range 200 / slowness {
				err := errors.Join(
					sideway.ConnectPair(neighbour, neighbour, sideway.ConnectOptions{}),
					neighbour.Drain(ctx), cq.Resize(256<<(round%2)), neighbour.Modify(to(qpstate.Reset)))
				if err != nil {
					return err
				}
			}
			return nil
		})
		batch, done := a.qp.Batch(), make([]sideway.Completion, 1)
		for posted, polled := uint64(0), uint64(0); !over.Load() || polled < posted; runtime.Gosched() {
			for ; posted < polled+8 && !over.Load(); posted++ {
				batch.Write(posted, sideway.Buffer{}, sideway.RemoteBuffer{})
			}
			require.NoError(t, ctx.Err(), "completion %d was lost", polled)
			if must(batch.PostAndPoll(done)) == 1 {
				require.NoError(t, done[0].Err())
				require.Equal(t, polled, done[0].ID)
				polled++
			}
		}
		require.NoError(t, others.Wait())
	})
}

func TestDrainReturnsOnEveryNIC(t *testing.T) {
	for _, profile := range sidewaytest.Profiles() {
		t.Run(string(profile), func(t *testing.T) {
			s := setup{dev: sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: profile}).Device, access: sideway.LocalWrite}
			s.qp = func(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxSendSGE(1).MaxRecvSGE(1).MaxInlineData(0) }
			if profile == sidewaytest.EFA {
				s.transport = qpstate.UD
			}
			unconnected := s.reset(t)
			if profile == sidewaytest.IWARP {
				require.NoError(t, unconnected.qp.Modify(to(qpstate.Init).Port(1).PKeyIndex(0).Access(0)))
			} else {
				require.NoError(t, errOf(unconnected.qp.Prepare(s.options())))
			}
			unconnected.recv(0, unconnected.mr.All())
			require.NoError(t, unconnected.qp.Drain(patient(t)))
			requireFlushed(t, pollAll(t, unconnected.recvCQ), 1)
			if profile == sidewaytest.EFA {
				return
			}

			// An unsignaled request that has finished keeps its place in the queue, and has no completion.
			a, b := s.pair(t)
			b.recv(1, sideway.Buffer{})
			a.mustPost(func(s *sideway.Batch) { s.Send(1, sideway.Buffer{}).Unsignaled() })
			b.received(1)
			if profile != sidewaytest.IWARP {
				b.mustPost(func(s *sideway.Batch) {
					s.Send(0, sideway.Buffer{}) // these wait for a receive
					s.Send(1, sideway.Buffer{}).Unsignaled()
				})
				require.NoError(t, b.qp.Drain(patient(t)))
				requireFlushed(t, pollAll(t, b.sendCQ), 2)
			}
			require.NoError(t, a.qp.Drain(patient(t)))
			require.Empty(t, pollAll(t, a.sendCQ))

			// A send in ERR is refused or flushed, and never left without a completion.
			err := a.post(func(s *sideway.Batch) { s.Send(0, sideway.Buffer{}) })
			require.NoError(t, a.qp.Drain(patient(t)))
			if err == nil {
				requireFlushed(t, pollAll(t, a.sendCQ), 1)
			}
		})
	}
}

func TestDrainMovesToErrOnce(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.ConnectX})
	a, _ := setup{dev: dev.Device}.pair(t)
	before := dev.Calls(sidewaytest.ModifyQP)
	require.NoError(t, errors.Join(a.qp.Drain(patient(t)), a.qp.Drain(patient(t))))
	require.Equal(t, before+1, dev.Calls(sidewaytest.ModifyQP))
}
