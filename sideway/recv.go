package sideway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file is the way of a receive, to a QP's own queue or to an SRQ. It has the stages of a
// send (send.go), with fewer checks:
//
//  1. Add. Recv checks the buffer, and appends a work request with the layout of ibv_recv_wr.
//     A mistake is kept for Post to report. No lock is taken.
//  2. Post. Post locks the receive queue, checks the QP's state, and hands the list to the queue's
//     driver.Receiver. On some devices, a counter of the queue's slots stands in front of it (slots.go).
//  3. Full queue. If the driver takes only some of the receives, the batch keeps the rest for PostRest.
//
// The completion comes back through poll.go.
//
// Locking: a post holds the receive queue's lock, which keeps Close and RESET away, and no other.

// RecvBatch collects receives, and posts them in one call to the device. It is reusable,
// allocates nothing once it has grown, and belongs to one goroutine at a time; several
// batches may post to one queue at once. A copy of a batch is refused.
type RecvBatch struct {
	list driver.RecvList
	batchBase
	queue  *recvQueue
	epoch  uint64 // how many RESETs the QP had been through when the batch was made
	minLen int    // the least length of a receive
	_      cacheLine
}

func (q *recvQueue) newBatch(epoch uint64) *RecvBatch {
	list := driver.RecvList{WRs: make([]driver.RecvWR, 0, initialCapacity), SGEs: make([]driver.SGE, 0, initialCapacity)}
	b := &RecvBatch{list: list, queue: q, epoch: epoch, minLen: q.minLen}
	b.init(q.pd)
	return b
}

// Stage 1: adding receives.

// Recv adds a receive into buf, whose MR needs LocalWrite. On UD the first ah.GRHLen
// bytes of buf take the header. A mistake is reported by Post.
func (b *RecvBatch) Recv(id uint64, buf Buffer) RecvRequest {
	l := &b.list
	// The fast path need not set MR.received, since Add did that when it cached the MR.
	// One unsigned comparison rules out both a length below minLen and one near 2 GiB or above.
	if !b.isReady() || !b.inCachedMR(buf) || buf.mr.access&LocalWrite == 0 ||
		uint(buf.length-b.minLen) >= maxRequestLen-ah.GRHLen ||
		len(l.WRs) >= cap(l.WRs) || len(l.SGEs) >= cap(l.SGEs) {
		return b.recvSlow(id, buf)
	}
	// This appends to both lists. Written in this order, it needs no bounds check.
	n, s := len(l.WRs), len(l.SGEs)
	wr, sge := &l.WRs[:cap(l.WRs)][n], &l.SGEs[:cap(l.SGEs)][s]
	l.WRs, l.SGEs = l.WRs[:n+1], l.SGEs[:s+1]
	*sge = b.cachedSGE(buf)
	wr.ID = id
	wr.NumSGE = 1
	return RecvRequest{b, b.firstSerial + uint64(n)}
}

// recvSlow is the slow path of Recv, which checks everything.
func (b *RecvBatch) recvSlow(id uint64, buf Buffer) RecvRequest {
	if !b.isReady() && b.queue != nil {
		b.Discard() // a new receive drops what a full queue has left
	}
	r := RecvRequest{b, b.firstSerial + uint64(len(b.list.WRs))}
	b.list.WRs = append(b.list.WRs, driver.RecvWR{ID: id})
	b.list.Linked = 0
	if buf.length < b.minLen {
		b.flags |= flagShortRecv // not a mistake yet, since Add may follow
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
	if r.serial+1 != b.firstSerial+uint64(n) {
		b.flags |= flagLateChange
		return r
	}
	wr := &b.list.WRs[n-1]
	b.list.Linked = 0
	added, err := b.appendSGE(&b.list.SGEs, buf, true)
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

// Stage 2: posting.

const opPostRecv = "post receives"

// Post hands the receives to the device, and empties the batch. The error is a *PostError.
// If any request is wrong, none is posted.
//
// A full queue takes those that fit, and the error matches ErrQueueFull. Poll completions, and
// then either call PostRest, or add the others again and call Post. A Post with nothing added is
// then an error, so that no receive is dropped unnoticed.
func (b *RecvBatch) Post() error {
	if !b.isReady() {
		return b.refuseNotReady()
	}
	fast := b.needsNoCheck(0)
	if !fast {
		if err := b.checkAll(); err != nil {
			return b.refuse(err)
		}
	}
	q := b.queue
	if !q.mu.TryLock() {
		q.mu.Lock()
	}
	if !q.ready || q.epoch != b.epoch {
		err := q.whyNotReady(b.epoch)
		q.mu.Unlock()
		return b.refuse(err)
	}
	if len(b.list.WRs) > 0 {
		posted, err := q.receiver.PostRecv(&b.list)
		if err != nil {
			err = b.postFailed(posted, err) // under the lock, since it reads the depth, which SRQ.Resize changes
			q.mu.Unlock()
			return err
		}
	}
	q.mu.Unlock()
	b.truncate()
	if !fast {
		b.clearFlags()
	}
	return nil
}

// checkAll checks the receives in full. It needs no lock.
func (b *RecvBatch) checkAll() error {
	if err := b.checkRequests(len(b.list.SGEs)); err != nil {
		return err
	}
	if b.flags&flagShortRecv == 0 {
		return nil
	}
	sges := b.list.SGEs
	for _, wr := range b.list.WRs {
		total := totalLen(sges[:wr.NumSGE])
		if total < int64(b.minLen) {
			return fmt.Errorf("a UD receive of %d bytes has no room for the header, which takes the first %d; add those to the payload's size", total, b.minLen)
		}
		sges = sges[wr.NumSGE:]
	}
	return nil
}

// refuse empties the batch with nothing posted, and returns Post's error.
func (b *RecvBatch) refuse(reason error) error {
	defer b.Discard()
	return refusedPost(opPostRecv, len(b.list.WRs), reason)
}

func (b *RecvBatch) refuseNotReady() error {
	if b.holdsRest() {
		return refusedForRest(opPostRecv, len(b.list.WRs))
	}
	return b.refuse(b.checkUsable())
}

// Stage 3: a full queue.

// postFailed returns the error of a post of which the driver took only the first receives.
// If the queue was full, the batch keeps the others. Otherwise it is emptied.
func (b *RecvBatch) postFailed(posted int, err error) error {
	l := &b.list
	failure := &PostError{Posted: posted, Total: len(l.WRs), Err: b.queue.postError(opPostRecv, err)}
	if !errors.Is(failure, ErrQueueFull) {
		b.Discard()
		return failure
	}
	postedSGEs := 0
	for _, wr := range l.WRs[:posted] {
		postedSGEs += int(wr.NumSGE)
	}
	l.SGEs = b.keepRest(len(l.WRs), l.SGEs, postedSGEs)
	l.WRs = slices.Delete(l.WRs, 0, posted)
	l.Linked = 0
	return failure
}

// PostRest posts the receives that the last Post or PostRest left because the queue was full.
// It fails as Post does, so it may have to be called again. With nothing left it does nothing.
func (b *RecvBatch) PostRest() error {
	if b.holdsRest() {
		b.markReady()
	} else if b.isReady() && len(b.list.WRs) > 0 {
		return refusedPost(opPostRecv, len(b.list.WRs), errNoRest)
	}
	return b.Post()
}

// Emptying a batch.

// Len returns the number of requests that have been added since the last Post.
func (b *RecvBatch) Len() int {
	if b.holdsRest() {
		return 0
	}
	return len(b.list.WRs)
}

// Discard empties the batch without posting it. It also drops what a full queue has left.
func (b *RecvBatch) Discard() {
	if b.checkUsable() != nil {
		// A copy drops the slices that it shares with its original. Post goes on refusing it.
		*b = RecvBatch{batchBase: batchBase{original: b.original}}
		return
	}
	b.truncate()
	b.clearFlags()
	b.markReady()
}

// truncate removes the receives. That is all that a batch without flags needs.
func (b *RecvBatch) truncate() {
	b.firstSerial += uint64(len(b.list.WRs)) + 1
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
}
