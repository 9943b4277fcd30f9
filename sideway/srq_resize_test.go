package sideway_test

import (
	"errors"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// sharingPair connects a sender to a side that receives through an SRQ of 3, into a CQ of about 100.
// Receive n lands in byte n of the returned MR.
func sharingPair(t *testing.T) (a, b *side, srq *sideway.SRQ, inbox *sideway.MR) {
	s := setup{dev: sidewaytest.Open(t), cq: func(b sideway.CQBuilder) sideway.CQBuilder { return b.Entries(127) }}
	a, b = s.prepared(t), s.reset(t)
	require.NoError(t, b.qp.Close()) // its successor needs an SRQ of the same PD
	srq = must(b.pd.SRQBuilder().MaxWR(3).Build())
	b.qp = must(b.pd.QPBuilder().SendCQ(b.sendCQ).RecvCQ(b.recvCQ).SRQ(srq).Build())
	require.NoError(t, a.qp.Connect(must(b.qp.Prepare(s.options()))))
	require.NoError(t, b.qp.Connect(a.addr))
	return a, b, srq, b.mr
}

func postShared(srq *sideway.SRQ, inbox *sideway.MR, first, count int) error {
	batch := srq.RecvBatch()
	for n := first; n < first+count; n++ {
		batch.Recv(uint64(n), inbox.Range(n, 1))
	}
	return batch.Post()
}

func TestResizedSRQKeepsItsReceivesInOrder(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.SRQResize)
	a, b, srq, inbox := sharingPair(t)
	deliver := func(first, count int) {
		for n := first; n < first+count; n++ {
			data := a.fill(0, 1)
			a.mustPost(func(s *sideway.Batch) { s.Send(1, data) })
			a.sent(1, sideway.OpSend)
			b.received(uint64(n))
			require.Equal(t, data.Bytes()[0], inbox.Bytes()[n])
		}
	}
	require.NoError(t, postShared(srq, inbox, 0, 3))
	deliver(0, 2)
	require.NoError(t, postShared(srq, inbox, 3, 2)) // these wrap around the device's ring

	require.NoError(t, srq.Resize(20))
	require.Equal(t, 20, must(srq.Query()).MaxWR)
	require.NoError(t, postShared(srq, inbox, 5, 17))
	require.ErrorIs(t, postShared(srq, inbox, 22, 1), sideway.ErrQueueFull)
	require.ErrorIs(t, srq.Resize(19), syscall.EINVAL, "20 are posted")
	deliver(2, 18)

	require.NoError(t, srq.Resize(2))
	require.ErrorIs(t, postShared(srq, inbox, 22, 1), sideway.ErrQueueFull)
	deliver(20, 2)
	require.NoError(t, srq.SetLimit(2))
	requireWords(t, srq.Resize(1), "limit may be higher")
	require.Equal(t, sideway.SRQAttributes{MaxWR: 2, MaxSGE: 1, Limit: 2}, must(srq.Query()))
}

func TestSRQGrowsOnlyAsFarAsItsCQsHaveRoom(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.SRQResize)
	_, b, srq, _ := sharingPair(t)
	entries := b.recvCQ.Entries()
	another := b.pd.QPBuilder().SendCQ(must(b.pd.Device().CQBuilder().Build())).RecvCQ(b.recvCQ).MaxSendWR(1).MaxRecvWR(entries / 2)

	requireRefused(t, srq.Resize(entries+1), "resize that CQ first")
	require.NoError(t, must(another.Build()).Close(), "a refused resize takes no room")
	require.NoError(t, srq.Resize(entries))
	requireRefused(t, errOf(another.Build()), "its CQ can get")
	require.NoError(t, b.qp.Close())
	require.NoError(t, errOf(another.MaxRecvWR(entries).Build()), "the room of the new size was given back")
	require.NoError(t, srq.Resize(10*entries))
}

func TestSRQResizesWhileReceivesArePosted(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.SRQResize)
	_, _, srq, inbox := sharingPair(t)
	var resizing sync.WaitGroup
	resizing.Go(func() {
		for size := 4; size <= 30; size++ {
			if err := srq.Resize(size); err != nil {
				t.Error(err)
			}
		}
	})
	for posted := 0; posted < 30 && !t.Failed(); {
		err := postShared(srq, inbox, posted, 1)
		if !errors.Is(err, sideway.ErrQueueFull) {
			require.NoError(t, err)
			posted++
		}
	}
	resizing.Wait()
}

func TestWrongSRQResizesAreRefused(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.SRQs)
	dev := sidewaytest.Open(t)
	srq := must(must(dev.AllocPD()).SRQBuilder().Build())
	if dev.Attributes().Features.SRQResize {
		requireRefused(t, srq.Resize(0), "at least 1")
		requireRefused(t, srq.Resize(dev.Attributes().Limits.MaxSRQWR+1), "at most")
	} else {
		requireRefused(t, srq.Resize(100), "no way to resize an SRQ")
		require.ErrorIs(t, srq.Resize(100), errors.ErrUnsupported)
	}
	require.NoError(t, srq.Close())
	require.ErrorIs(t, srq.Resize(100), sideway.ErrClosed)
}
