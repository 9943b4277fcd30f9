package sideway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const opPostSend = "post sends"

// sendBatch is what all batches of sends are made of.
type sendBatch struct {
	list driver.SendList
	gather
	ops      opcodes // what the QP can do without a destination
	usualOps opcodes // those of them that the latest region allows
	// longest is at least the length of every request here. It lasts from batch to batch,
	// so that a usual request need not store it.
	longest int
	// The bytes in the local buffers and in the remote buffer of the latest request.
	length, room int

	queue  *sendQueue
	epoch  uint64
	guards []*guard // of the windows and regions that the provider reads while it posts

	ah         *AH // the latest one, from batch to batch
	earlierAHs []*AH

	maxSGE, maxReadSGE, maxInline int

	bindings []binding
	_        cacheLine
}

func (h handle) initBatch(b *sendBatch) {
	qp := h.qp
	if qp == nil || qp.pd == nil {
		return
	}
	attrs := &qp.pd.dev.attrs
	b.pd, b.queue, b.epoch = qp.pd, &qp.send, h.epoch
	b.list.SGEs = make([]driver.SGE, 0, leastEntries)
	b.maxSGE, b.maxInline = qp.capacity.MaxSendSGE, qp.capacity.MaxInlineData
	b.maxReadSGE = attrs.Limits.MaxReadSGE
	switch qp.transport {
	case qpstate.RC:
		if b.ops = outgoing | windows | reads; attrs.Features.Atomics {
			b.ops |= atomics
		}
	case qpstate.UC:
		b.ops = (outgoing | windows) &^ (1 << driver.OpSendInvalidate)
	}
}

func (b *sendBatch) guard(g *guard) {
	b.guards = append(b.guards, g)
	b.notes |= noteGuards
}

// Len returns the number of requests in the batch.
func (b *sendBatch) Len() int { return len(b.list.WRs) }

// Discard empties the batch without posting it.
func (b *sendBatch) Discard() { b.end(0) }

// end empties a batch of which the device has taken so many requests.
func (b *sendBatch) end(posted int) {
	b.empty()
	b.forget()
	if len(b.earlierAHs) > 0 {
		clear(b.earlierAHs)
		b.earlierAHs = b.earlierAHs[:0]
	}
	if len(b.guards) == 0 {
		return
	}
	clear(b.guards)
	b.guards = b.guards[:0]
	for i, bound := range slices.Backward(b.bindings) {
		if bound.position >= posted {
			bound.undo()
		}
		b.bindings[i] = binding{}
	}
	b.bindings = b.bindings[:0]
}

func (b *sendBatch) empty() {
	b.first += uint64(len(b.list.WRs)) + 1
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
}

// Post hands the requests to the device, and always empties the batch. The error is a
// *PostError. If any request is wrong, none is posted; a full queue takes those that fit.
func (b *sendBatch) Post() error {
	q := b.queue
	if q == nil {
		return b.refuse(errNoQueue)
	}
	q.mu.Lock()
	routine := b.plain(noteUnsignaled) && b.suits(q) && !b.mayWedge(q)
	if !routine {
		if err := b.checkAll(); err != nil || b.Len() == 0 {
			return b.abandon(err)
		}
	}
	posted, err := q.drv.PostSend(&b.list)
	if !routine || err != nil {
		return b.finish(posted, err)
	}
	b.countUnsignaled(q)
	q.mu.Unlock()
	b.empty()
	return nil
}

// PostAndPoll is Post and then Poll of the QP's send CQ, in one call into C. An error
// that is no *PostError comes from the poll, and all the requests were posted.
func (b *sendBatch) PostAndPoll(done []Completion) (int, error) {
	q := b.queue
	switch {
	case q == nil:
		return 0, b.refuse(errNoQueue)
	case len(done) == 0:
		return 0, b.refuse(errors.Unwrap(errNoRoom))
	}
	// The queue's lock is the only guard: a CQ cannot close before its QP.
	q.mu.Lock()
	if !q.polls && q.closed == nil {
		q.cq.sharers.add(q)
		q.polls = true
	}
	if b.Len() == 0 || q.cq.detour.Load() {
		q.mu.Unlock()
		if err := b.Post(); err != nil {
			return 0, err
		}
		return q.cq.Poll(done)
	}
	routine := b.plain(noteUnsignaled) && b.suits(q) && !b.mayWedge(q)
	if !routine {
		if err := b.checkAll(); err != nil {
			return 0, b.abandon(err)
		}
	}
	posted, polled, err := q.drv.PostSendAndPoll(&b.list, rawCompletions(done))
	switch {
	case posted < b.Len():
		return 0, b.finish(posted, err)
	case routine:
		b.countUnsignaled(q)
		q.mu.Unlock()
		b.empty()
	default:
		_ = b.finish(posted, nil) // which has no error of its own
	}
	if polled > 0 {
		return polled, nil
	}
	return 0, q.cq.pollError(err)
}

// suits is the routine check against the locked queue.
func (b *sendBatch) suits(q *sendQueue) bool {
	return q.ready && q.epoch == b.epoch && int64(b.longest) <= q.path.maxLen && !q.path.noReads && len(b.list.WRs) > 0 &&
		(b.ah == nil || b.ah.usableOn(q))
}

// mayWedge reports whether the batch is long enough to fill the queue with unsignaled requests.
func (b *sendBatch) mayWedge(q *sendQueue) bool {
	return b.notes&noteUnsignaled != 0 && q.unsignaled+b.Len() >= q.depth
}

// countUnsignaled follows the routine post of the whole batch.
func (b *sendBatch) countUnsignaled(q *sendQueue) {
	run := 0
	if b.notes != 0 {
		run, b.notes = unsignaledAfter(q.unsignaled, b.list.WRs), 0
	}
	q.unsignaled = run
}

// checkAll is the full check against the locked queue. If it passes, the batch's guards are entered.
func (b *sendBatch) checkAll() error {
	q := b.queue
	err := b.check(len(b.list.SGEs))
	if err == nil && (!q.ready || q.epoch != b.epoch) {
		err = q.admit(b.epoch)
	}
	if err == nil && (int64(b.longest) > q.path.maxLen || q.path.noReads) {
		err = b.checkEach()
	}
	if err == nil && b.mayWedge(q) {
		err = b.checkSignaling()
	}
	if err == nil && b.ah != nil && b.Len() > 0 {
		err = b.checkDestinations()
	}
	if err == nil && b.notes&noteGuards != 0 {
		err = b.enterGuards()
	}
	return err
}

// abandon unlocks the queue with nothing posted.
func (b *sendBatch) abandon(reason error) error {
	b.queue.mu.Unlock()
	if reason == nil {
		b.Discard()
		return nil
	}
	return b.refuse(reason)
}

func (b *sendBatch) refuse(reason error) error {
	defer b.Discard()
	return refusedPost(opPostSend, b.Len(), reason)
}

// finish takes the driver's answer, unlocks the queue and empties the batch.
func (b *sendBatch) finish(posted int, err error) error {
	q := b.queue
	q.unsignaled = unsignaledAfter(q.unsignaled, b.list.WRs[:posted])
	q.mu.Unlock()
	for _, g := range b.guards {
		g.leave()
	}
	if err != nil {
		err = &PostError{Posted: posted, Total: b.Len(), Err: q.driverRefused(opPostSend, err)}
	}
	b.end(posted)
	return err
}

// checkEach looks at every request, for what the batch's summary cannot rule out.
func (b *sendBatch) checkEach() error {
	qp, path := b.queue.qp, &b.queue.path
	b.longest = 0
	rest := b.list.SGEs
	for i := range b.list.WRs {
		wr := &b.list.WRs[i]
		total := totalLen(rest[:wr.NumSGE])
		rest = rest[wr.NumSGE:]
		b.longest = max(b.longest, int(total))
		switch {
		case total > path.maxLen && qp.transport == qpstate.UD:
			return fmt.Errorf("a datagram of %d bytes exceeds the port's MTU of %d; split it, or use RC", total, path.maxLen)
		case total > path.maxLen:
			return fmt.Errorf("a request of %d bytes exceeds the port's largest message, %d; split it", total, path.maxLen)
		case path.noReads && incoming.has(wr.Op):
			return fmt.Errorf("QP %d has MaxReadAtomic 0, so a read or atomic would never start; set at least 1 on the way to RTS", qp.num)
		}
	}
	return nil
}

// checkSignaling refuses the request that would leave the queue full with no completion to come.
func (b *sendBatch) checkSignaling() error {
	q := b.queue
	run := q.unsignaled
	for i := range b.list.WRs {
		if b.list.WRs[i].Flags&driver.Signaled != 0 {
			run = 0
		} else if run++; run >= q.depth {
			return fmt.Errorf("request %d of the batch: %w: only a completion frees the send queue, which would be stuck for good; signal at least one in every %d", i+1, ErrUnsignaled, q.depth)
		}
	}
	return nil
}

// unsignaledAfter returns the length of the run of unsignaled requests once wrs are posted.
func unsignaledAfter(run int, wrs []driver.SendWR) int {
	for i := len(wrs) - 1; i >= 0; i-- {
		if wrs[i].Flags&driver.Signaled != 0 {
			return len(wrs) - 1 - i
		}
	}
	return run + len(wrs)
}

func (b *sendBatch) checkDestinations() error {
	b.earlierAHs = append(b.earlierAHs, b.ah)
	for _, a := range b.earlierAHs {
		switch port := b.queue.path.port; {
		case a.usableOn(b.queue):
		case a.addr.Port != port:
			return fmt.Errorf("the destination's AH is for port %d, but the QP is on port %d", a.addr.Port, port)
		default:
			return fmt.Errorf("a request of the batch cannot be used: %w", kindAH.closed())
		}
	}
	return nil
}

func (b *sendBatch) enterGuards() error {
	for i, g := range b.guards {
		if !g.enter() {
			for _, entered := range b.guards[:i] {
				entered.leave()
			}
			return fmt.Errorf("a request of the batch cannot be used: %w", g.kind.closed())
		}
	}
	return nil
}
