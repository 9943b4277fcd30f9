package sideway

import (
	"fmt"
	"math"

	"github.com/rdma/rdma/sideway/internal/driver"
)

const opPostRecv = "post receives"

// RecvBatch collects receives, and posts them in one call to the device. It is reusable,
// allocates nothing once it has grown, and belongs to one goroutine at a time; several
// batches may post to one queue at once.
type RecvBatch struct {
	gather
	list     driver.RecvList
	queue    *recvQueue
	epoch    uint64
	total    int // bytes in the latest request
	shortest int // of the requests before it
}

func (q *recvQueue) batch(epoch uint64) *RecvBatch {
	return &RecvBatch{gather: gather{pd: q.pd}, queue: q, epoch: epoch, total: math.MaxInt, shortest: math.MaxInt}
}

// Recv adds a receive into buf, whose MR needs LocalWrite. On UD the first ah.GRHLen
// bytes of buf take the header. A mistake is reported by Post.
func (b *RecvBatch) Recv(id uint64, buf Buffer) RecvRequest {
	b.serial++
	b.count++
	b.shortest, b.total = min(b.shortest, b.total), 0
	wr := extend(&b.list.WRs)
	wr.ID, wr.NumSGE = id, 0
	if b.usual(buf) || b.unusual(buf) {
		b.needWritable(buf)
		if int64(buf.length) > maxRequestLen {
			b.fail(errRecvTooLong)
		}
		b.list.SGEs = append(b.list.SGEs, buf.sge())
		wr.NumSGE, b.total = 1, buf.length
	}
	return RecvRequest{b, b.serial}
}

const errRecvTooLong = cause("a receive can take at most 2 GiB; post a shorter range")

// RecvRequest is the receive that was last added to a batch.
type RecvRequest struct {
	batch  *RecvBatch
	serial uint64
}

// Add gives the receive one more buffer, which fills after those before it.
func (r RecvRequest) Add(buf Buffer) RecvRequest {
	b := r.batch
	if b == nil || b.queue == nil || !b.isLatest(r.serial) || (!b.usual(buf) && !b.unusual(buf)) {
		return r
	}
	wr := &b.list.WRs[len(b.list.WRs)-1]
	b.needWritable(buf)
	b.needRoomForSGE(wr.NumSGE, "MaxRecvSGE (MaxSGE of an SRQ)", b.queue.maxSGE)
	if b.total += buf.length; int64(b.total) > maxRequestLen {
		b.fail(errRecvTooLong)
	}
	b.list.SGEs = append(b.list.SGEs, buf.sge())
	wr.NumSGE++
	return r
}

// Len returns the number of requests in the batch.
func (b *RecvBatch) Len() int { return b.count }

// Post hands the receives to the device, and always empties the batch. The error is a
// *PostError. If any request is wrong, none is posted; a full queue takes those that fit.
func (b *RecvBatch) Post() error {
	q := b.queue
	if q == nil {
		return b.refuse(errNoQueue)
	}
	if err := b.check(); err != nil {
		return b.refuse(err)
	}
	if shortest := min(b.shortest, b.total); shortest < q.minLen {
		return b.refuse(fmt.Errorf("a UD receive of %d bytes has no room for the header, which takes the first %d; add those to the payload's size", shortest, q.minLen))
	}
	q.mu.Lock()
	if !q.ready || q.epoch != b.epoch {
		err := q.admit(b.epoch)
		q.mu.Unlock()
		return b.refuse(err)
	}
	var err error
	if b.count > 0 {
		var posted int
		if posted, err = q.drv.PostRecv(&b.list); err != nil {
			err = &PostError{Posted: posted, Total: b.count, Err: q.driverRefused(opPostRecv, err)}
		}
	}
	q.mu.Unlock()
	b.Discard()
	return err
}

func (b *RecvBatch) refuse(reason error) error {
	err := b.refused(opPostRecv, reason)
	b.Discard()
	return err
}

// Discard empties the batch without posting it.
func (b *RecvBatch) Discard() {
	b.reset()
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
	b.total, b.shortest = math.MaxInt, math.MaxInt
}
