package sideway_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var sizes = []int{0, 1, 3, 100, 1023, 1024, 1025, 4097, 20000}

func connectedTransports(t *testing.T, test func(t *testing.T, a, b *side)) {
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC} {
		t.Run(transport.String(), func(t *testing.T) { bothKinds(t, transport, test) })
	}
}

func TestSendArrivesWhole(t *testing.T) {
	connectedTransports(t, func(t *testing.T, a, b *side) {
		for _, size := range sizes {
			b.recv(1, b.mr.All())
			out := a.fill(5, size)
			a.mustPost(func(s *sideway.Batch) { s.Send(2, out) })
			a.sent(2, sideway.OpSend)
			c := b.received(1)
			require.Equal(t, size, c.Len())
			require.Equal(t, out.Bytes(), b.bytes(0, size))
			_, hasImm := c.Imm()
			require.False(t, hasImm)
		}
	})
}

func TestImmediateDataComesWithSendsAndWrites(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ImmediateData)
	connectedTransports(t, func(t *testing.T, a, b *side) {
		b.recv(1, b.mr.Range(0, 8))
		b.recv(2, sideway.Buffer{})
		b.recv(3, sideway.Buffer{})
		out := a.fill(0, 3000)
		a.mustPost(func(s *sideway.Batch) {
			s.Send(4, a.mr.Range(0, 8)).Imm(0x01020304)
			s.Write(5, out, b.mr.Remote().Range(100, 3000)).Imm(0xa0b0c0d0)
			s.Write(6, sideway.Buffer{}, sideway.RemoteBuffer{}).Imm(0)
		})
		for i, want := range []struct {
			op     sideway.Opcode
			length int
			imm    uint32
		}{{sideway.OpRecv, 8, 0x01020304}, {sideway.OpRecvWriteImm, 3000, 0xa0b0c0d0}, {sideway.OpRecvWriteImm, 0, 0}} {
			c := b.succeeded(b.recvCQ, uint64(i+1), want.op)
			imm, ok := c.Imm()
			require.True(t, ok)
			require.Equal(t, want.imm, imm)
			require.Equal(t, want.length, c.Len())
		}
		require.Equal(t, out.Bytes(), b.bytes(100, 3000))
	})
}

func TestWriteAndReadTouchOnlyTheirRange(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		for _, size := range sizes {
			clear(a.mr.Bytes())
			clear(b.mr.Bytes())
			out, remote := a.fill(0, size), b.mr.Remote().Range(7, memorySize-7)
			a.mustPost(func(s *sideway.Batch) {
				s.Write(1, out, remote)
				s.Read(2, a.mr.Range(32001, size), remote)
			})
			a.sent(1, sideway.OpWrite)
			read := a.sent(2, sideway.OpRead)
			require.Equal(t, size, read.Len())
			want := slices.Concat([]byte{0}, out.Bytes(), []byte{0})
			require.Equal(t, want, b.bytes(6, size+2))
			require.Equal(t, want, a.bytes(32000, size+2))
		}
	})
}

func TestScatterListsKeepTheirOrder(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		other := must(a.pd.RegisterMR(bytes.Repeat([]byte("other"), 300), 0))
		parts := []sideway.Buffer{a.fill(5000, 10), other.All(), {}, a.fill(0, 1100)}
		want := slices.Concat(parts[0].Bytes(), parts[1].Bytes(), parts[3].Bytes())

		recvs := b.qp.RecvBatch()
		recvs.Recv(1, b.mr.Range(9000, 1)).Add(b.mr.Range(0, 2000)).Add(b.mr.Slice(b.bytes(4000, 4000)))
		require.NoError(t, recvs.Post())
		remote := b.mr.Remote().Range(20000, len(want))
		a.mustPost(func(s *sideway.Batch) {
			s.Send(2, parts[0]).Add(parts[1]).Add(parts[2]).Add(parts[3])
			s.Write(3, parts[0], remote).Add(parts[1]).Add(parts[2]).Add(parts[3])
			if a.pd.Device().Attributes().Limits.MaxReadSGE == 1 {
				s.Read(4, a.mr.Range(40000, 2000), remote).Unsignaled()
				s.Read(4, a.mr.Range(30000, len(want)-2000), remote.Range(2000, len(want)-2000))
				return
			}
			s.Read(4, a.mr.Range(40000, 2000), remote).Add(a.mr.Range(30000, len(want)-2000))
		})
		a.sent(2, sideway.OpSend)
		a.sent(3, sideway.OpWrite)
		a.sent(4, sideway.OpRead)
		c := b.received(1)
		require.Equal(t, len(want), c.Len())
		require.Equal(t, want, slices.Concat(b.bytes(9000, 1), b.bytes(0, 2000), b.bytes(4000, len(want)-2001)))
		require.Equal(t, want, b.bytes(20000, len(want)))
		require.Equal(t, want, slices.Concat(a.bytes(40000, 2000), a.bytes(30000, len(want)-2000)))
	})
}

func TestInlineDataIsFreeWhenPostReturns(t *testing.T) {
	connectedTransports(t, func(t *testing.T, a, b *side) {
		size := inlineSize(a.pd.Device())
		for _, split := range []int{size, 30} {
			b.recv(1, b.mr.All())
			want := slices.Clone(a.fill(0, size).Bytes())
			a.mustPost(func(s *sideway.Batch) {
				s.Write(2, a.mr.Range(0, split), b.mr.Remote().Range(1000, size)).Inline().Add(a.mr.Range(split, size-split)).Unsignaled()
				s.Send(3, a.mr.Range(0, split)).Add(a.mr.Range(split, size-split)).Inline()
			})
			clear(a.bytes(0, size))
			a.sent(3, sideway.OpSend)
			c := b.received(1)
			require.Equal(t, want, b.bytes(0, c.Len()))
			require.Equal(t, want, b.bytes(1000, size))
		}
	})
}

func TestAtomicsReturnTheFormerValue(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Atomics)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		binary.NativeEndian.PutUint64(b.bytes(8, 8), 40)
		target := b.mr.Remote().Range(8, 8)
		a.mustPost(func(s *sideway.Batch) {
			s.FetchAdd(0, a.mr.Range(0, 8), target, 2)
			s.CompareSwap(1, a.mr.Range(8, 8), target, 41, 1)
			s.CompareSwap(2, a.mr.Range(16, 8), target, 42, 1<<60)
		})
		for i, op := range []sideway.Opcode{sideway.OpFetchAdd, sideway.OpCompareSwap, sideway.OpCompareSwap} {
			c := a.sent(uint64(i), op)
			require.Equal(t, 8, c.Len())
			require.Equal(t, []uint64{40, 42, 42}[i], binary.NativeEndian.Uint64(a.bytes(8*i, 8)))
		}
		require.Equal(t, uint64(1<<60), binary.NativeEndian.Uint64(b.bytes(8, 8)))
	})
}

func TestFencedSendCarriesWhatTheReadBrought(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		source := b.fill(0, 9000)
		b.recv(1, b.mr.Range(20000, 9000))
		a.mustPost(func(s *sideway.Batch) {
			s.Read(2, a.mr.Range(0, 9000), b.mr.Remote()).Unsignaled()
			s.Send(3, a.mr.Range(0, 9000)).Fence()
		})
		a.sent(3, sideway.OpSend)
		b.received(1)
		require.Equal(t, source.Bytes(), b.bytes(20000, 9000))
	})
}

func TestWindowGrantsItsRangeUntilInvalidated(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	revocations := map[string]func(a, b *side, key sideway.RKey){
		"by its owner": func(_, b *side, key sideway.RKey) {
			b.mustPost(func(s *sideway.Batch) { s.Invalidate(5, key) })
			b.sent(5, sideway.OpLocalInvalidate)
		},
		"by the peer": func(a, b *side, key sideway.RKey) {
			b.recv(5, sideway.Buffer{})
			a.mustPost(func(s *sideway.Batch) { s.Send(6, sideway.Buffer{}).Invalidate(key) })
			a.sent(6, sideway.OpSend)
			c := b.received(5)
			got, ok := c.Invalidated()
			require.True(a.t, ok)
			require.Equal(a.t, key, got)
		},
	}
	for name, revoke := range revocations {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
				private := must(b.pd.AllocMR(4096, sideway.LocalWrite|sideway.WindowBind))
				window := b.partialWindow()
				for round := range 3 {
					b.mustPost(func(s *sideway.Batch) { s.Bind(1, window, private.Range(100*round, 50), sideway.RemoteWrite) })
					b.sent(1, sideway.OpBind)
					out := a.fill(0, 50)
					a.mustPost(func(s *sideway.Batch) { s.Write(2, out, window.Remote()) })
					a.sent(2, sideway.OpWrite)
					require.Equal(t, out.Bytes(), private.Bytes()[100*round:][:50])
					revoke(a, b, window.Remote().Key())
				}
				a.mustPost(func(s *sideway.Batch) { s.Write(3, a.mr.Range(0, 50), window.Remote()) })
				a.ended(a.sendCQ, 3, sideway.StatusRemoteAccessError)
			})
		})
	}
}

func TestWindowRebindsWithinOneBatch(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		window, want := b.partialWindow(), b.fill(500, 64)
		b.mustPost(func(s *sideway.Batch) {
			s.Bind(1, window, b.mr.Range(0, 64), sideway.RemoteRead).Unsignaled()
			s.Invalidate(2, window.Remote().Key()).Unsignaled()
			s.Bind(3, window, want, sideway.RemoteRead)
		})
		b.sent(3, sideway.OpBind)
		a.mustPost(func(s *sideway.Batch) { s.Read(4, a.mr.Range(0, 64), window.Remote()) })
		a.sent(4, sideway.OpRead)
		require.Equal(t, want.Bytes(), a.bytes(0, 64))
	})
}

func TestClosingAPDUnbindsItsWindowsFirst(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	_, b := setup{}.pair(t)
	b.mustPost(func(s *sideway.Batch) { s.Bind(1, must(b.pd.AllocMW()), b.mr.All(), sideway.RemoteRead) })
	b.sent(1, sideway.OpBind)
	require.NoError(t, b.pd.Close())
}

func TestPostAndPollLosesNoCompletion(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		batch, done, ctx := must(sideway.As[sideway.RCRTS](a.qp)).Batch(), make([]sideway.Completion, 5), patient(t)
		var next, want uint64
		for want < 200 {
			require.NoError(t, ctx.Err())
			for ; batch.Len() < 3 && next < min(want+16, 200); next++ {
				batch.Write(next, a.mr.Range(0, 64), b.mr.Remote())
			}
			for _, c := range done[:must(batch.PostAndPoll(done))] {
				require.NoError(t, c.Err())
				require.Equal(t, want, c.ID)
				want++
			}
		}
	})
}

func TestManyBatchesPostToOneQP(t *testing.T) {
	const writers, each = 8, 8
	a, b := setup{}.pair(t)
	a.fill(0, writers*each)
	var wg sync.WaitGroup
	for w := range writers {
		wg.Go(func() {
			batch := a.qp.Batch()
			for i := w * each; i < (w+1)*each; i++ {
				batch.Write(uint64(i), a.mr.Range(i, 1), b.mr.Remote().Range(i, 1))
				assert.NoError(t, batch.Post())
			}
		})
	}
	wg.Wait()
	seen := map[uint64]bool{}
	for range writers * each {
		c := sidewaytest.Next(t, a.sendCQ)
		require.NoError(t, c.Err())
		seen[c.ID] = true
	}
	require.Len(t, seen, writers*each)
	a.awaitArrival()
	require.Equal(t, a.bytes(0, writers*each), b.bytes(0, writers*each))
}

func TestSharedReceiveQueueServesManyQPs(t *testing.T) {
	dev := sidewaytest.Open(t)
	pool := (&setup{dev: dev}).reset(t)
	srq := must(pool.pd.SRQBuilder().MaxWR(8).MaxSGE(2).Build())
	recvs := srq.RecvBatch()
	for i := range 4 {
		recvs.Recv(uint64(i), pool.mr.Range(100*i, 10)).Add(pool.mr.Range(100*i+10, 90))
	}
	require.NoError(t, recvs.Post())
	require.NoError(t, srq.SetLimit(2))
	require.Equal(t, 2, must(srq.Query()).Limit)

	for i := range 3 {
		client := (&setup{dev: dev}).reset(t)
		server := must(pool.pd.QPBuilder().SendCQ(pool.sendCQ).RecvCQ(pool.recvCQ).MaxSendWR(1).SRQ(srq).Build())
		sidewaytest.Connect(t, client.qp, server, sideway.ConnectOptions{})
		out := client.fill(0, 50)
		client.mustPost(func(s *sideway.Batch) { s.Send(9, out) })
		c := sidewaytest.Next(t, pool.recvCQ)
		require.NoError(t, c.Err())
		require.Equal(t, server.Num(), c.QPNum())
		require.Equal(t, out.Bytes(), pool.bytes(100*i, c.Len()))

		own := server.RecvBatch()
		own.Recv(1, pool.mr.All())
		requireRefused(t, own.Post(), "from an SRQ")
	}
	require.Same(t, srq, awaitEvent(t, dev, sideway.EventSRQLimitReached).SRQ)
	require.Zero(t, must(srq.Query()).Limit)
	require.ErrorIs(t, srq.Close(), sideway.ErrInUse)
	requireRefused(t, srq.SetLimit(1000), "MaxWR")
}

func TestDataPathDoesNotAllocate(t *testing.T) {
	a, b := setup{}.pair(t)
	sends, recvs, done, ctx := a.qp.Batch(), b.qp.RecvBatch(), make([]sideway.Completion, 1), patient(t)
	hasImm := sidewaytest.Has(t, sidewaytest.ImmediateData)
	var failure error
	note := func(err error) {
		if err != nil {
			failure = err
		}
	}
	alloctest.RequireNone(t, 200, func() {
		recvs.Recv(1, b.mr.Range(0, 64)).Add(b.mr.Range(64, 64))
		note(recvs.Post())
		sends.Write(2, a.mr.Range(0, 3000), b.mr.Remote().Range(1000, 3000)).Unsignaled()
		sends.Read(3, a.mr.Range(4000, 100), b.mr.Remote().Range(8000, 100)).Unsignaled()
		send := sends.Send(4, a.mr.Range(0, 64)).Inline()
		if hasImm {
			send.Imm(1)
		}
		note(sends.Post())
		note(errOf(b.recvCQ.Wait(ctx, done)))
		note(done[0].Err())
		note(errOf(a.sendCQ.Wait(ctx, done)))
		note(done[0].Err())
	})
	require.NoError(t, failure)
}

func TestBindThatIsNotPostedLeavesTheWindowAsItWas(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	a, _ := setup{dev: dev.Device, qp: func(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxSendWR(3) }}.pair(t)
	window, batch := must(a.pd.AllocMW()), a.qp.Batch()
	seen := map[sideway.RKey]bool{}
	move := func(offset int) sideway.RemoteBuffer {
		batch.Invalidate(1, window.Remote().Key())
		batch.Bind(2, window, a.mr.Range(offset, 8), sideway.RemoteRead)
		require.False(t, seen[window.Remote().Key()], "a peer may have been told that key")
		seen[window.Remote().Key()] = true
		return window.Remote()
	}
	batch.Bind(2, window, a.mr.Range(0, 8), sideway.RemoteRead)
	require.NoError(t, batch.Post())
	a.sent(2, sideway.OpBind)
	first := window.Remote()

	move(8)
	move(16)
	batch.Discard()
	require.Equal(t, first, window.Remote())

	taken := move(24)
	last := move(32)
	require.ErrorIs(t, batch.Post(), sideway.ErrQueueFull)
	require.Equal(t, taken, window.Remote())
	a.sent(1, sideway.OpLocalInvalidate)
	a.sent(2, sideway.OpBind)
	a.sent(1, sideway.OpLocalInvalidate)

	require.NoError(t, batch.PostRest())
	a.sent(2, sideway.OpBind)
	require.Equal(t, last, window.Remote())
}

func TestZeroBasedWindowIsAddressedByOffset(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	a, b := setup{}.pair(t)
	window := b.partialWindow()
	b.mustPost(func(s *sideway.Batch) { s.Bind(1, window, b.mr.Range(4096, 64), sideway.RemoteWrite|sideway.ZeroBased) })
	b.sent(1, sideway.OpBind)
	require.Zero(t, window.Remote().Addr())
	out := a.fill(0, 16)
	a.mustPost(func(s *sideway.Batch) { s.Write(2, out, window.Remote().Range(8, 16)) })
	a.sent(2, sideway.OpWrite)
	require.Equal(t, out.Bytes(), b.bytes(4096+8, 16))
}

// On Soft-RoCE each of these is posted in two parts.
func TestReadOfAnyShapeHasOneCompletion(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		source := b.fill(0, 8192).Bytes()
		for _, pieces := range [][]int{{256}, {257}, {512}, {5000}, {300, 1}, {1, 300}, {200, 56, 256}} {
			if len(pieces) > a.pd.Device().Attributes().Limits.MaxReadSGE {
				continue
			}
			clear(a.mr.Bytes())
			total := pieces[0]
			a.mustPost(func(s *sideway.Batch) {
				r := s.Read(7, a.mr.Range(0, total), b.mr.Remote())
				for _, length := range pieces[1:] {
					r.Add(a.mr.Range(total, length))
					total += length
				}
			})
			c := a.sent(7, sideway.OpRead)
			require.Equal(t, total, c.Len())
			require.Equal(t, append(source[:total:total], 0), a.bytes(0, total+1), "%v", pieces)
		}

		depth := a.qp.Capacity().MaxSendWR
		wrong := sideway.NewRemoteBuffer(b.mr.Remote().Addr(), 5000, b.mr.Remote().Key()^0xff00)
		a.mustPost(func(s *sideway.Batch) {
			for id := range uint64(depth) {
				s.Read(id, a.mr.Range(0, 5000), wrong)
			}
		})
		a.wasRefused(0)
		require.NoError(t, a.qp.Drain(patient(t)))
		rest := pollAll(t, a.sendCQ)
		require.Len(t, rest, depth-1)
		for i, c := range rest {
			require.Equal(t, []any{uint64(i + 1), sideway.StatusFlushed}, []any{c.ID, c.Status()})
		}
	})
}

func TestFlushOfReadsFitsACQThatTheCallerHasSized(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	const reads = 15
	s := setup{
		cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.Entries(reads) },
		qp: func(b sideway.QPBuilder) sideway.QPBuilder { return b.AllowCQOverrun(true) },
	}
	a, b := s.pair(t)
	a.mustPost(func(s *sideway.Batch) {
		s.Send(0, sideway.Buffer{}) // it waits for a receive, and holds the reads up
		for id := range uint64(reads - 1) {
			s.Read(id+1, a.mr.Range(0, 5000), b.mr.Remote())
		}
	})
	require.NoError(t, a.qp.Modify(to(qpstate.Err)))
	for id := range uint64(reads) {
		a.ended(a.sendCQ, id, sideway.StatusFlushed)
	}
}
