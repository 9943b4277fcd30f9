package sideway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const opPostRecv = "post receives"

// RecvBatch collects receives, and posts them in one call to the device. It is reusable,
// allocates nothing once it has grown, and belongs to one goroutine at a time; several
// batches may post to one queue at once. A copy of a batch is refused.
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
	b := &RecvBatch{list: list, queue: q, epoch: epoch, minLen: q.minLen}
	b.init(q.pd)
	return b
}

// Recv adds a receive into buf, whose MR needs LocalWrite. On UD the first ah.GRHLen
// bytes of buf take the header. A mistake is reported by Post.
func (b *RecvBatch) Recv(id uint64, buf Buffer) RecvRequest {
	l := &b.list
	if b.ready != &b.gather || !b.usual(buf) || buf.mr.access&LocalWrite == 0 || uint(buf.length-b.minLen) >= maxRequestLen-ah.GRHLen ||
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

// recvAny is the slow path of Recv, which checks everything.
func (b *RecvBatch) recvAny(id uint64, buf Buffer) RecvRequest {
	if b.ready != &b.gather && b.queue != nil {
		b.Discard()
	}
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

// Len returns the number of requests that have been added since the last Post.
func (b *RecvBatch) Len() int {
	if b.keepsRest() {
		return 0
	}
	return len(b.list.WRs)
}

// Post hands the receives to the device, and empties the batch. The error is a *PostError.
// If any request is wrong, none is posted.
//
// A full queue takes those that fit, and the error matches ErrQueueFull. Poll completions, and
// then either call PostRest, or add the others again and call Post. A Post with nothing added is
// then an error, so that no receive is dropped unnoticed.
func (b *RecvBatch) Post() error {
	if b.ready != &b.gather {
		return b.refuseUnready()
	}
	plain := b.plain(0)
	if !plain {
		if err := b.checkAll(); err != nil {
			return b.refuse(err)
		}
	}
	q := b.queue
	if !q.mu.TryLock() {
		q.mu.Lock()
	}
	if !q.ready || q.epoch != b.epoch {
		err := q.admit(b.epoch)
		q.mu.Unlock()
		return b.refuse(err)
	}
	if len(b.list.WRs) > 0 {
		posted, err := q.receiver.PostRecv(&b.list)
		if err != nil {
			q.mu.Unlock()
			return b.failed(posted, err)
		}
	}
	q.mu.Unlock()
	b.empty()
	if !plain {
		b.forget()
	}
	return nil
}

// PostRest posts the receives that the last Post or PostRest left because the queue was full.
// It fails as Post does, so it may have to be called again. With nothing left it does nothing.
func (b *RecvBatch) PostRest() error {
	if b.keepsRest() {
		b.ready = &b.gather
	} else if b.ready == &b.gather && len(b.list.WRs) > 0 {
		return refusedPost(opPostRecv, len(b.list.WRs), errNoRest)
	}
	return b.Post()
}

// failed ends a post of which the driver took only so many receives.
func (b *RecvBatch) failed(posted int, err error) error {
	l := &b.list
	failure := &PostError{Posted: posted, Total: len(l.WRs), Err: b.queue.driverRefused(opPostRecv, err)}
	if !errors.Is(failure, ErrQueueFull) {
		b.Discard()
		return failure
	}
	sges := 0
	for _, wr := range l.WRs[:posted] {
		sges += int(wr.NumSGE)
	}
	l.SGEs = b.keepRest(len(l.WRs), l.SGEs, sges)
	l.WRs, l.Linked = slices.Delete(l.WRs, 0, posted), 0
	return failure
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

// refuse empties the batch with nothing posted.
func (b *RecvBatch) refuse(reason error) error {
	defer b.Discard()
	return refusedPost(opPostRecv, len(b.list.WRs), reason)
}

func (b *RecvBatch) refuseUnready() error {
	if b.keepsRest() {
		return refusedForRest(opPostRecv, len(b.list.WRs))
	}
	return b.refuse(b.unusable())
}

// Discard empties the batch without posting it. It also drops what a full queue has left.
func (b *RecvBatch) Discard() {
	if b.unusable() != nil {
		// A copy lets go of all that it shares with its original, and stays refused.
		*b = RecvBatch{gather: gather{self: b.self}}
		return
	}
	b.empty()
	b.forget()
	b.ready = &b.gather
}

func (b *RecvBatch) empty() {
	b.first += uint64(len(b.list.WRs)) + 1
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
}
