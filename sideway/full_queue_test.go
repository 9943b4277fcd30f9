package sideway_test

import (
	"errors"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func shallow(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxSendWR(4).MaxRecvWR(4) }

func requireFull(t testing.TB, err error, posted int) {
	t.Helper()
	var post *sideway.PostError
	require.ErrorIs(t, err, sideway.ErrQueueFull)
	require.ErrorAs(t, err, &post)
	require.Equal(t, posted, post.Posted)
}

func TestSlotIsFreedByThePollAndNotBefore(t *testing.T) {
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		granted := a.qp.Capacity()
		require.GreaterOrEqual(t, granted.MaxSendWR, 64)
		send := func(s *sideway.Batch) { s.Send(1, sideway.Buffer{}) }
		for range granted.MaxSendWR {
			b.recv(2, sideway.Buffer{})
			a.mustPost(send)
			b.received(2) // so the send has finished, or is about to
		}
		requireFull(t, a.post(send), 0)
		for range granted.MaxSendWR {
			a.sent(1, sideway.OpSend)
		}

		for range granted.MaxRecvWR {
			b.recv(2, sideway.Buffer{})
			a.mustPost(send)
			a.sent(1, sideway.OpSend)
		}
		recvs := b.qp.RecvBatch()
		recvs.Recv(3, sideway.Buffer{})
		requireFull(t, recvs.Post(), 0)
		b.received(2)
		require.NoError(t, recvs.PostRest())
	})
}

func TestSRQSlotIsFreedByThePollAndNotBefore(t *testing.T) {
	s := &setup{}
	client, pool := s.reset(t), s.reset(t)
	srq := must(pool.pd.SRQBuilder().MaxWR(4).Build())
	server := must(pool.pd.QPBuilder().SendCQ(pool.sendCQ).RecvCQ(pool.recvCQ).MaxSendWR(1).SRQ(srq).Build())
	sidewaytest.Connect(t, client.qp, server, sideway.ConnectOptions{})
	recvs := srq.RecvBatch()
	for range must(srq.Query()).MaxWR {
		recvs.Recv(1, sideway.Buffer{})
		require.NoError(t, recvs.Post())
		client.mustPost(func(s *sideway.Batch) { s.Send(2, sideway.Buffer{}) })
		client.sent(2, sideway.OpSend)
	}
	recvs.Recv(1, sideway.Buffer{})
	requireFull(t, recvs.Post(), 0)
	require.NoError(t, sidewaytest.Next(t, pool.recvCQ).Err())
	require.NoError(t, recvs.PostRest())
}

// On a full queue, mlx5's ibv_wr_* calls write into the request that was posted last.
func TestRefusedRequestLeavesTheOneBeforeItAlone(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	for _, extended := range []bool{false, true} {
		a, b := setup{extended: extended, qp: func(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxSendWR(4) }}.pair(t)
		depth := a.qp.Capacity().MaxSendWR
		for i := range depth + 1 {
			a.bytes(i, 1)[0] = byte('a' + i)
			err := a.post(func(s *sideway.Batch) { s.Send(uint64(i), a.mr.Range(i, 1)) }) // it waits for a receive
			if i == depth {
				requireFull(t, err, 0)
			} else {
				require.NoError(t, err)
			}
		}
		for i := range depth {
			b.recv(9, b.mr.Range(i, 1))
			b.received(9)
			a.sent(uint64(i), sideway.OpSend)
		}
		require.Equal(t, string(a.bytes(0, depth)), string(b.bytes(0, depth)))
	}
}

func TestRestOfABatchIsPostedOnceAndNeverDroppedUnnoticed(t *testing.T) {
	ways := map[string]func(batch *sideway.Batch, addFrom func()) error{
		"by PostRest": func(batch *sideway.Batch, _ func()) error {
			err := batch.Post()
			requireRefused(t, err, "PostRest", "Discard")
			require.NotErrorIs(t, err, sideway.ErrQueueFull, "a loop that retries would never end")
			return batch.PostRest()
		},
		"by adding it again": func(batch *sideway.Batch, addRest func()) error {
			addRest()
			return batch.Post()
		},
	}
	for name, postRest := range ways {
		t.Run(name, func(t *testing.T) {
			a, b := setup{qp: shallow}.pair(t)
			total := 3*a.qp.Capacity().MaxSendWR + 1
			regions := make([]*sideway.MR, total)
			for i := range regions {
				regions[i] = must(a.pd.RegisterMR([]byte{byte(i + 1), 0xee}, 0))
			}
			batch, done := a.qp.Batch(), 0
			addRest := func() {
				for i := done; i < total; i++ {
					batch.Write(uint64(i), regions[i].Range(0, 1), b.mr.Remote().Range(2*i, 2)).Add(regions[i].Range(1, 1)).Inline()
				}
			}
			addRest()
			for err := batch.Post(); done < total; err = postRest(batch, addRest) {
				posted := total - done
				if full, ok := errors.AsType[*sideway.PostError](err); ok {
					require.ErrorIs(t, err, sideway.ErrQueueFull)
					posted = full.Posted
				}
				require.Zero(t, batch.Len())
				for range posted {
					a.sent(uint64(done), sideway.OpWrite)
					require.NoError(t, regions[done].Close(), "the rest does not need it")
					done++
				}
				if err == nil {
					break
				}
			}
			require.Equal(t, total, done)
			a.awaitArrival()
			for i := range total {
				require.Equal(t, []byte{byte(i + 1), 0xee}, b.bytes(2*i, 2))
			}
			require.NoError(t, errors.Join(batch.Post(), batch.PostRest()))
			exchange(t, a, b) // nothing else was posted before this
		})
	}
}

func TestRestOfABatchIsCheckedAgainOrDiscarded(t *testing.T) {
	a, _ := setup{qp: shallow}.pair(t)
	region, recvs := must(a.pd.AllocMR(8, sideway.LocalWrite)), a.qp.RecvBatch()
	depth := a.qp.Capacity().MaxRecvWR
	for range depth {
		recvs.Recv(1, a.mr.All())
	}
	recvs.Recv(2, region.All())
	requireFull(t, recvs.Post(), depth)
	requireRefused(t, recvs.Post(), "left 1 requests")
	require.NoError(t, region.Close())
	require.ErrorIs(t, recvs.PostRest(), sideway.ErrClosed)

	recvs.Recv(3, a.mr.All())
	requireFull(t, recvs.Post(), 0)
	recvs.Recv(4, a.mr.All())
	requireRefused(t, recvs.PostRest(), "call Post for the new ones")
	requireFull(t, recvs.Post(), 0)
	recvs.Discard()
	require.NoError(t, recvs.Post())
}

// copyOf copies by value, where go vet cannot see it.
func copyOf[T any](original *T) *T {
	duplicate := new(T)
	reflect.ValueOf(duplicate).Elem().Set(reflect.ValueOf(original).Elem())
	return duplicate
}

func TestCopyOfABatchIsRefusedAndHarmsNothing(t *testing.T) {
	a, b := setup{}.pair(t)
	sends, recvs := a.qp.Batch(), b.qp.RecvBatch()
	for id := range uint64(2) { // the second time on the fast paths
		sends.Send(id, a.mr.Range(0, 8))
		recvs.Recv(id, b.mr.Range(0, 8))
		requireRefused(t, copyOf(sends).Post(), "is a copy")
		requireRefused(t, errOf(copyOf(sends).PostAndPoll(make([]sideway.Completion, 1))), "is a copy")
		requireRefused(t, copyOf(recvs).Post(), "is a copy")

		otherSends, otherRecvs := copyOf(sends), copyOf(recvs)
		sends.Send(id+10, a.mr.Range(0, 8))
		recvs.Recv(id+10, b.mr.Range(0, 8))
		otherSends.Send(99, a.mr.Range(0, 8)).Imm(1)
		otherRecvs.Recv(99, b.mr.Range(0, 8))
		for range 2 {
			requireRefused(t, otherSends.Post(), "is a copy")
			requireRefused(t, otherRecvs.PostRest(), "is a copy")
		}

		require.NoError(t, errors.Join(recvs.Post(), sends.Post()))
		for _, id := range []uint64{id, id + 10} {
			a.sent(id, sideway.OpSend)
			b.received(id)
		}
	}
	exchange(t, a, b)
}
