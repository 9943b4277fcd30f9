package sideway

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const opPostSend = "post sends"

// sendBatch is what all batches of sends are made of.
type sendBatch struct {
	gather
	list  driver.SendList
	queue *sendQueue
	epoch uint64
	// routine are the operations that this QP can do with no further look.
	routine operation

	// Of the latest request.
	op    operation
	total int // bytes in its local buffers
	room  int // bytes in its remote buffer

	// Of the whole batch, so that Post checks each limit once.
	ops           operation
	longest       int
	longestInline int
	anyUnsignaled bool
	ah            *AH      // the latest one
	guards        []*guard // of the objects that the provider reads while it posts
}

func (h handle) initBatch(b *sendBatch) {
	if qp := h.qp; qp != nil && qp.pd != nil {
		b.pd, b.queue, b.epoch = qp.pd, &qp.send, h.epoch
		b.routine = opcodeBits | transportOperations(qp.transport)&^incoming
	}
}

func transportOperations(t qpstate.Transport) operation {
	const connected = bitSend | bitWrite | bitBind | bitInvalidate
	switch t {
	case qpstate.RC:
		return connected | bitSendInvalidate | incoming
	case qpstate.UC:
		return connected
	}
	return bitSendTo
}

// Len returns the number of requests in the batch.
func (b *sendBatch) Len() int { return b.count }

// Discard empties the batch without posting it.
func (b *sendBatch) Discard() {
	b.reset()
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
	b.ops, b.longest, b.longestInline, b.anyUnsignaled = 0, 0, 0, false
	if len(b.guards) > 0 {
		clear(b.guards)
		b.ah, b.guards = nil, b.guards[:0]
	}
}

// Post hands the requests to the device, and always empties the batch. The error is a
// *PostError. If any request is wrong, none is posted; a full queue takes those that fit.
func (b *sendBatch) Post() error {
	if err := b.begin(); err != nil {
		return err
	}
	if b.count == 0 {
		return b.end(0, nil)
	}
	return b.end(b.queue.drv.PostSend(&b.list))
}

// PostAndPoll is Post and then Poll of the QP's send CQ, in one call into C. An error
// that is no *PostError comes from the poll, and all the requests were posted.
func (b *sendBatch) PostAndPoll(done []Completion) (int, error) {
	if len(done) == 0 {
		return 0, b.refuse(errors.Unwrap(errNoRoom))
	}
	if err := b.begin(); err != nil {
		return 0, err
	}
	cq := b.queue.qp.sendCQ
	cq.mu.Lock()
	if cq.detour || b.count == 0 {
		cq.mu.Unlock()
		return b.postThenPoll(cq, done)
	}
	posted, polled, err := b.queue.drv.PostSendAndPoll(&b.list, rawCompletions(done))
	cq.mu.Unlock()
	if posted < b.count {
		return 0, b.end(posted, err)
	}
	_ = b.end(posted, nil) // which has no error of its own
	if polled > 0 {
		return polled, nil
	}
	return 0, cq.pollError(err)
}

// postThenPoll ends a PostAndPoll that cannot be one call.
func (b *sendBatch) postThenPoll(cq *CQ, done []Completion) (int, error) {
	var posted int
	var err error
	if b.count > 0 {
		posted, err = b.queue.drv.PostSend(&b.list)
	}
	if err := b.end(posted, err); err != nil {
		return 0, err
	}
	return cq.Poll(done)
}

// begin checks the batch. If it passes, the queue is locked and end must follow.
func (b *sendBatch) begin() error {
	q := b.queue
	if q == nil {
		return b.refuse(errNoQueue)
	}
	q.mu.Lock()
	err := b.check()
	if err == nil && (!q.ready || q.epoch != b.epoch) {
		err = q.admit(b.epoch)
	}
	if err == nil && (b.ops&^b.routine != 0 || int64(b.longest) > q.path.maxLen) {
		err = b.checkOperations()
	}
	if err == nil && b.anyUnsignaled {
		err = b.checkSignaling()
	}
	if err == nil && b.longestInline > 0 {
		err = b.checkInline()
	}
	if err == nil && len(b.guards) > 0 {
		err = b.enterGuards()
	}
	if err != nil {
		q.mu.Unlock()
		return b.refuse(err)
	}
	return nil
}

// end takes the driver's answer, unlocks the queue and empties the batch.
func (b *sendBatch) end(posted int, err error) error {
	q := b.queue
	if b.anyUnsignaled {
		q.unsignaled = unsignaledAfter(q.unsignaled, b.list.WRs[:posted])
	} else if posted > 0 {
		q.unsignaled = 0
	}
	q.mu.Unlock()
	for _, g := range b.guards {
		g.leave()
	}
	if err != nil {
		err = &PostError{Posted: posted, Total: b.count, Err: q.driverRefused(opPostSend, err)}
	}
	b.Discard()
	return err
}

func (b *sendBatch) refuse(reason error) error {
	err := b.refused(opPostSend, reason)
	b.Discard()
	return err
}

func (b *sendBatch) checkOperations() error {
	qp, path := b.queue.qp, &b.queue.path
	switch wrong := b.ops &^ opcodeBits &^ transportOperations(qp.transport); {
	case wrong != 0:
		return fmt.Errorf("QP %d is %v, which cannot do %s", qp.num, qp.transport, operationNames[1<<bits.TrailingZeros32(uint32(wrong))])
	case b.ops&bitAtomic != 0 && !b.pd.dev.attrs.Features.Atomics:
		return b.pd.dev.lacks("atomics")
	case b.ops&incoming != 0 && path.noReads:
		return fmt.Errorf("QP %d has MaxReadAtomic 0, so a read or atomic would never start; set at least 1 on the way to RTS", qp.num)
	case int64(b.longest) <= path.maxLen:
		return nil
	case qp.transport == qpstate.UD:
		return fmt.Errorf("a datagram of %d bytes exceeds the port's MTU of %d; split it, or use RC", b.longest, path.maxLen)
	}
	return fmt.Errorf("a request of %d bytes exceeds the port's largest message, %d; split it", b.longest, path.maxLen)
}

// checkSignaling refuses the request that would leave the queue full with no completion to come.
func (b *sendBatch) checkSignaling() error {
	q := b.queue
	run := q.unsignaled
	if run+b.count < q.depth {
		return nil
	}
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

// checkInline also sees to it that the provider's copy of the data cannot fault.
func (b *sendBatch) checkInline() error {
	if limit := b.queue.qp.capacity.MaxInlineData; b.longestInline > limit {
		return fmt.Errorf("%w: %d bytes, where the QP was granted %d; raise MaxInlineData, or drop Inline", ErrInlineTooLong, b.longestInline, limit)
	}
	for _, mr := range b.mrs {
		switch {
		case mr.origin == borrowed:
			b.guards = append(b.guards, &mr.guard)
		case mr.origin == unchecked && b.inlines(mr):
			return errors.New("the CPU may not be able to read an unchecked MR, so it cannot be sent inline; drop Inline")
		}
	}
	return nil
}

func (b *sendBatch) inlines(mr *MR) bool {
	sges := b.list.SGEs
	for i := range b.list.WRs {
		wr := &b.list.WRs[i]
		for _, sge := range sges[:wr.NumSGE] {
			if wr.Flags&driver.Inline != 0 && sge.LKey == mr.lkey {
				return true
			}
		}
		sges = sges[wr.NumSGE:]
	}
	return false
}

func (b *sendBatch) enterGuards() error {
	if port := b.queue.path.port; b.ah != nil && b.ah.addr.Port != port {
		return fmt.Errorf("the destination's AH is for port %d, but the QP is on port %d", b.ah.addr.Port, port)
	}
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
