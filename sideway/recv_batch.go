package sideway

import (
	"fmt"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const opPostRecv = "post receives"

// RecvBatch collects receives, and posts them in one call to the device. It is reusable,
// allocates nothing once it has grown, and belongs to one goroutine at a time; several
// batches may post to one queue at once. It must not be copied.
type RecvBatch struct {
	list driver.RecvList
	gather
	queue  *recvQueue
	epoch  uint64
	minLen int
	_      cacheLine
}

func (q *recvQueue) batch(epoch uint64) *RecvBatch {
	list := driver.RecvList{WRs: make([]driver.RecvWR, 0, leastEntries), SGEs: make([]driver.SGE, 0, leastEntries)}
	return &RecvBatch{list: list, gather: gather{pd: q.pd}, queue: q, epoch: epoch, minLen: q.minLen}
}

// Recv adds a receive into buf, whose MR needs LocalWrite. On UD the first ah.GRHLen
// bytes of buf take the header. A mistake is reported by Post.
func (b *RecvBatch) Recv(id uint64, buf Buffer) RecvRequest {
	l := &b.list
	if !b.usual(buf) || buf.mr.access&LocalWrite == 0 || uint(buf.length-b.minLen) >= maxRequestLen-ah.GRHLen ||
		len(l.WRs) >= cap(l.WRs) || len(l.SGEs) >= cap(l.SGEs) {
		return b.recvAny(id, buf)
	}
	n, s := len(l.WRs), len(l.SGEs)
	wr, sge := &l.WRs[:cap(l.WRs)][n], &l.SGEs[:cap(l.SGEs)][s]
	l.WRs, l.SGEs = l.WRs[:n+1], l.SGEs[:s+1]
	*sge = b.sge(buf)
	wr.ID, wr.NumSGE = id, 1
	return RecvRequest{b, b.first + uint64(n)}
}

// recvAny is Recv without its assumptions.
func (b *RecvBatch) recvAny(id uint64, buf Buffer) RecvRequest {
	r := RecvRequest{b, b.first + uint64(len(b.list.WRs))}
	b.list.WRs = append(b.list.WRs, driver.RecvWR{ID: id})
	b.list.Linked = 0
	if buf.length < b.minLen {
		b.notes |= noteShort
	}
	return r.Add(buf)
}

// RecvRequest is the receive that was last added to a batch.
type RecvRequest struct {
	batch  *RecvBatch
	serial uint64
}

// Add gives the receive one more buffer, which fills after those before it.
func (r RecvRequest) Add(buf Buffer) RecvRequest {
	b := r.batch
	if b == nil || b.queue == nil {
		return r
	}
	n := len(b.list.WRs)
	if r.serial+1 != b.first+uint64(n) {
		b.notes |= noteLateChange
		return r
	}
	wr := &b.list.WRs[n-1]
	b.list.Linked = 0
	added, err := b.take(&b.list.SGEs, buf, true)
	if added && !buf.mr.received.Load() {
		buf.mr.received.Store(true)
	}
	switch {
	case !added:
	case int(wr.NumSGE) >= b.queue.maxSGE:
		err = tooManySGEs("MaxRecvSGE (MaxSGE of an SRQ)", b.queue.maxSGE)
	case int64(buf.length) > maxRequestLen:
		err = cause("a receive buffer can take at most 2 GiB; post a shorter range")
	default:
		wr.NumSGE++
	}
	if err != nil {
		b.failAt(n, err)
	}
	return r
}

// Len returns the number of requests in the batch.
func (b *RecvBatch) Len() int { return len(b.list.WRs) }

// Post hands the receives to the device, and always empties the batch. The error is a
// *PostError. If any request is wrong, none is posted; a full queue takes those that fit.
func (b *RecvBatch) Post() error {
	q := b.queue
	if q == nil {
		return b.refuse(errNoQueue)
	}
	plain := b.plain(0)
	if !plain {
		if err := b.checkAll(); err != nil {
			return b.refuse(err)
		}
	}
	q.mu.Lock()
	if !q.ready || q.epoch != b.epoch {
		err := q.admit(b.epoch)
		q.mu.Unlock()
		return b.refuse(err)
	}
	var err error
	if b.Len() > 0 {
		var posted int
		if posted, err = q.drv.PostRecv(&b.list); err != nil {
			err = &PostError{Posted: posted, Total: b.Len(), Err: q.driverRefused(opPostRecv, err)}
		}
	}
	q.mu.Unlock()
	b.empty()
	if !plain {
		b.forget()
	}
	return err
}

func (b *RecvBatch) checkAll() error {
	if err := b.check(len(b.list.SGEs)); err != nil || b.notes&noteShort == 0 {
		return err
	}
	sges := b.list.SGEs
	for _, wr := range b.list.WRs {
		if total := totalLen(sges[:wr.NumSGE]); total < int64(b.minLen) {
			return fmt.Errorf("a UD receive of %d bytes has no room for the header, which takes the first %d; add those to the payload's size", total, b.minLen)
		}
		sges = sges[wr.NumSGE:]
	}
	return nil
}

func totalLen(sges []driver.SGE) (total int64) {
	for i := range sges {
		total += int64(sges[i].Len)
	}
	return total
}

func (b *RecvBatch) refuse(reason error) error {
	defer b.Discard()
	return refusedPost(opPostRecv, b.Len(), reason)
}

// Discard empties the batch without posting it.
func (b *RecvBatch) Discard() {
	b.empty()
	b.forget()
}

func (b *RecvBatch) empty() {
	b.first += uint64(len(b.list.WRs)) + 1
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
}
