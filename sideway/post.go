package sideway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// A send passes through these stages:
//
//  1. A method of the batch, such as Write, checks the request and writes its descriptor
//     (batch.go and request.go). A mistake is kept for Post to report.
//  2. Post locks the send queue, and checks what depends on the QP's state. Nearly every
//     batch passes isRoutine, which is a few comparisons; the others go through checkAll.
//  3. The queue's driver.Sender takes the descriptors. It is the provider's data path, the
//     software device's, or mlx5's rings, and was chosen when the QP was made. On some
//     devices sendSlots (slots.go) stands in front of it.
//
// The queue's lock is the only guard of a post: it keeps Close and RESET away. Locks are taken
// in this order: QP.mu, the send queue's, the receive queue's, a CQ's, PD.windowsMu.

const opPostSend = "post sends"

// sendBatch is what all batches of sends are made of.
type sendBatch struct {
	list driver.SendList
	gather
	ops      opcodes // what the QP can do without a destination
	immOps   opcodes // those that may be given immediate data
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

	windowRequests []windowRequest
	_              cacheLine
}

func (h handle) initBatch(b *sendBatch) {
	qp := h.qp
	if qp == nil || qp.pd == nil {
		return
	}
	attrs := &qp.pd.dev.attrs
	b.init(qp.pd)
	b.queue, b.epoch = &qp.send, h.epoch
	b.list.SGEs = make([]driver.SGE, 0, leastEntries)
	b.maxSGE, b.maxInline = qp.capacity.MaxSendSGE, qp.capacity.MaxInlineData
	b.maxReadSGE = attrs.Limits.MaxReadSGE
	if attrs.Features.ImmediateData {
		b.immOps = outgoing
	}
	switch qp.transport {
	case qpstate.RC:
		b.ops = outgoing | windows | reads
		if attrs.Features.Atomics {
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

// Len returns the number of requests that have been added since the last Post.
func (b *sendBatch) Len() int {
	if b.keepsRest() {
		return 0
	}
	return len(b.list.WRs)
}

// Discard empties the batch without posting it. It also drops what a full queue has left.
func (b *sendBatch) Discard() {
	if b.unusable() != nil {
		b.detach()
		return
	}
	b.withdrawBinds(0)
	b.reset()
}

// restart prepares a batch that is off the fast paths for a new request.
func (b *sendBatch) restart() {
	switch {
	case b.keepsRest():
		b.reset()
	case b.queue != nil:
		b.detach()
	}
}

// detach makes a copy let go of all that it shares with its original, and keeps it refused.
func (b *sendBatch) detach() {
	*b = sendBatch{gather: gather{self: b.self, first: b.first + uint64(len(b.list.WRs)) + 1}}
}

// reset empties a batch that took a slow path.
func (b *sendBatch) reset() {
	b.empty()
	b.forget()
	b.ready = &b.gather
	clear(b.earlierAHs)
	clear(b.guards)
	clear(b.windowRequests)
	b.earlierAHs, b.guards, b.windowRequests = b.earlierAHs[:0], b.guards[:0], b.windowRequests[:0]
}

// empty empties a routine batch.
func (b *sendBatch) empty() {
	b.first += uint64(len(b.list.WRs)) + 1
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
}

// Post hands the requests to the device, and empties the batch. The error is a *PostError.
// If any request is wrong, none is posted.
//
// A full queue takes those that fit, and the error matches ErrQueueFull. Poll completions, and
// then either call PostRest, or add the others again and call Post. A Post with nothing added is
// then an error, so that no request is dropped unnoticed.
func (b *sendBatch) Post() error {
	if b.ready != &b.gather {
		return b.refuseUnready()
	}
	q := b.queue
	if !q.mu.TryLock() {
		q.mu.Lock()
	}
	if q.lentToCQ {
		q.reclaim()
	}
	if !b.isRoutine(q) {
		return b.checkAndPost()
	}
	posted, err := q.sender.PostSend(&b.list)
	if err != nil {
		return b.finish(posted, err)
	}
	b.countUnsignaled(q)
	q.mu.Unlock()
	b.empty()
	return nil
}

// PostRest posts the requests that the last Post or PostRest left because the queue was full.
// It fails as Post does, so it may have to be called again. With nothing left it does nothing.
func (b *sendBatch) PostRest() error {
	if b.keepsRest() {
		b.ready = &b.gather
		b.announceBinds()
	} else if b.ready == &b.gather && len(b.list.WRs) > 0 {
		return refusedPost(opPostSend, len(b.list.WRs), errNoRest)
	}
	return b.Post()
}

// PostAndPoll is Post and then Poll of the QP's send CQ, with one lock and one call into C. An error
// that is no *PostError comes from the poll, and all the requests were posted.
func (b *sendBatch) PostAndPoll(done []Completion) (int, error) {
	if b.ready != &b.gather {
		return 0, b.refuseUnready()
	}
	if len(done) == 0 {
		return 0, b.refuse(errors.Unwrap(errNoRoom))
	}
	q := b.queue
	cq := q.cq
	if !cq.mu.TryLock() {
		cq.mu.Lock()
	}
	if !q.lentToCQ || cq.slow || !b.isRoutine(q) {
		return b.postThenPoll(done)
	}
	var posted, polled int
	var err error
	if cq.direct {
		posted, err = q.qp.rings.Send.PostSend(&b.list)
		if err == nil {
			polled, err = cq.rings.Poll(rawCompletions(done))
		}
	} else {
		posted, polled, err = q.qp.drv.PostSendAndPoll(&b.list, rawCompletions(done))
	}
	if posted < len(b.list.WRs) {
		q.unsignaled = unsignaledAfter(q.unsignaled, b.list.WRs[:posted])
		cq.mu.Unlock()
		return 0, b.failed(posted, err)
	}
	b.countUnsignaled(q)
	cq.mu.Unlock()
	b.empty()
	if polled > 0 {
		return polled, nil
	}
	return 0, cq.pollError(err)
}

// postThenPoll is the slow path of PostAndPoll. It unlocks the CQ. After a routine batch it
// lends the queue to the CQ, for the next call.
func (b *sendBatch) postThenPoll(done []Completion) (int, error) {
	q := b.queue
	lend := !q.cq.slow && b.plain(noteUnsignaled)
	q.cq.mu.Unlock()
	if err := b.Post(); err != nil {
		return 0, err
	}
	if lend {
		q.lendToCQ()
	}
	return q.cq.Poll(done)
}

// isRoutine reports whether the batch can go to the locked queue with no further check.
func (b *sendBatch) isRoutine(q *sendQueue) bool {
	return q.ready && q.epoch == b.epoch && int64(b.longest) <= q.path.maxLen && !q.path.noReads &&
		len(b.list.WRs) > 0 && b.plain(noteUnsignaled) && !b.mayWedge(q) && (b.ah == nil || b.ah.usableOn(q))
}

// mayWedge reports whether the batch is long enough to fill the queue with unsignaled requests.
func (b *sendBatch) mayWedge(q *sendQueue) bool {
	return b.notes&noteUnsignaled != 0 && q.unsignaled+len(b.list.WRs) >= q.depth
}

// countUnsignaled follows the routine post of the whole batch.
func (b *sendBatch) countUnsignaled(q *sendQueue) {
	run := 0
	if b.notes != 0 {
		run, b.notes = unsignaledAfter(q.unsignaled, b.list.WRs), 0
	}
	q.unsignaled = run
}

// checkAndPost is the slow path of Post. It unlocks the queue.
func (b *sendBatch) checkAndPost() error {
	q := b.queue
	if err := b.checkAll(); err != nil {
		q.mu.Unlock()
		return b.refuse(err)
	}
	if len(b.list.WRs) == 0 {
		return b.finish(0, nil)
	}
	return b.finish(q.sender.PostSend(&b.list))
}

// checkAll is the full check against the locked queue. If it passes, the batch's guards are
// entered and its binds are recorded, and finish must follow.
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
	if err == nil && b.ah != nil && len(b.list.WRs) > 0 {
		err = b.checkDestinations()
	}
	if err != nil || b.notes&(noteGuards|noteRest) == 0 {
		return err
	}
	if err := b.enterGuards(); err != nil {
		return err
	}
	if err := b.recordWindowRequests(); err != nil {
		b.leaveGuards()
		return err
	}
	return nil
}

// refuse empties the batch with nothing posted.
func (b *sendBatch) refuse(reason error) error {
	defer b.Discard()
	return refusedPost(opPostSend, len(b.list.WRs), reason)
}

func (b *sendBatch) refuseUnready() error {
	if b.keepsRest() {
		return refusedForRest(opPostSend, len(b.list.WRs))
	}
	return b.refuse(b.unusable())
}

// finish takes the driver's answer, unlocks the queue and empties the batch.
func (b *sendBatch) finish(posted int, err error) error {
	q := b.queue
	q.unsignaled = unsignaledAfter(q.unsignaled, b.list.WRs[:posted])
	b.undoWindowRequests(posted)
	q.mu.Unlock()
	b.leaveGuards()
	b.withdrawBinds(posted)
	if err != nil {
		return b.failed(posted, err)
	}
	b.reset()
	return nil
}

// failed ends a post of which the driver took only so many requests.
func (b *sendBatch) failed(posted int, err error) error {
	failure := &PostError{Posted: posted, Total: len(b.list.WRs), Err: b.queue.driverRefused(opPostSend, err)}
	if errors.Is(failure, ErrQueueFull) {
		b.dropPosted(posted)
	} else {
		b.reset()
	}
	return failure
}

// dropPosted removes the first requests from the batch, and keeps the others for PostRest.
func (b *sendBatch) dropPosted(posted int) {
	l := &b.list
	sges := 0
	for i := range posted {
		sges += int(l.WRs[i].NumSGE)
	}
	l.SGEs = b.keepRest(len(l.WRs), l.SGEs, sges)
	l.WRs, l.Linked = slices.Delete(l.WRs, 0, posted), 0
	b.earlierAHs = stillUsed(b.earlierAHs, l.WRs, func(a *AH, wr *driver.SendWR) bool {
		handle, _, _ := wr.Destination()
		return a.handle == handle
	})
	b.windowRequests = slices.DeleteFunc(b.windowRequests, func(r windowRequest) bool { return r.position < posted })

	clear(b.guards)
	b.guards = b.guards[:0]
	for i := range b.windowRequests {
		r := &b.windowRequests[i]
		r.position -= posted
		if r.isBind() {
			b.guards = append(b.guards, &r.mw.guard, &r.mr.guard)
		}
	}
	for _, mr := range b.earlier {
		if mr.origin == borrowed {
			b.guards = append(b.guards, &mr.guard) // it may be sent inline
		}
	}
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
			continue
		}
		run++
		if run >= q.depth {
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

func (b *sendBatch) leaveGuards() {
	for _, g := range b.guards {
		g.leave()
	}
}
