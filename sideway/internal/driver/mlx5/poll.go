package mlx5

import (
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
)

// IsEmpty reports whether a poll would find nothing.
func (cq *CQ) IsEmpty() bool { return !cq.ring.isNew(cq.consumed, cq.ring.entry(cq.consumed).load()) }

// Poll implements driver.Poller.
func (cq *CQ) Poll(done []driver.Completion) (int, error) { return cq.PollTimestamps(done, nil) }

// PollTimestamps implements driver.Poller, and also accepts nil for ticks. Each pass of its loop takes
// either one failed CQE, or all the consecutive CQEs of one QP that are sends, or that are receives.
func (cq *CQ) PollTimestamps(done []driver.Completion, ticks []uint64) (int, error) {
	n := 0
	for n < len(done) {
		first := cq.consumed
		t := cq.ring.entry(first).load()
		if !cq.ring.isNew(first, t) {
			break
		}
		qp := cq.lastQP
		if qp == nil || qp.Send.num != t.qpNum() {
			qp = cq.qps.Get(t.qpNum())
			cq.lastQP = qp
		}

		var taken int
		opcode := t.opcode()
		switch {
		case qp == nil || t&formatBits != 0:
			return cq.skipUnreadable(n)
		case opcode == cqeSent:
			taken = cq.takeSends(&qp.Send, done[n:])
		case opcode <= cqeReceivedInvalidate:
			taken = cq.takeReceives(qp, done[n:])
		case opcode == cqeSendFailed || opcode == cqeRecvFailed:
			taken = cq.takeFailure(qp, &done[n])
		default:
			return cq.skipUnreadable(n)
		}

		if ticks != nil {
			for i := range taken {
				ticks[n+i] = swap64(cq.ring.entry(first + uint32(i)).ticks)
			}
		}
		n += taken
		cq.setConsumerIndex(cq.consumed)
	}
	return n, nil
}

// skipUnreadable ends a poll at a CQE that has another format, or whose QP was not made by us.
// If the poll has completions already it delivers them, and the next poll skips the CQE and fails.
func (cq *CQ) skipUnreadable(polled int) (int, error) {
	if polled > 0 {
		return polled, nil
	}
	cq.setConsumerIndex(cq.consumed + 1)
	return 0, syscall.EIO
}

// untilRingEnd returns the next CQE, and the number of entries from there to the end of the ring,
// but at most limit. New CQEs in that range all have the same owner bit.
func (cq *CQ) untilRingEnd(limit int) (first *cqe, count int) {
	index := cq.consumed & cq.ring.mask
	return cq.ring.entry(index), min(limit, int(cq.ring.mask-index)+1)
}

// takeSends takes the CQEs of a queue's successful sends, for as long as they follow each other.
// There is at least one.
func (cq *CQ) takeSends(q *SendQueue, done []driver.Completion) int {
	entries, count := cq.untilRingEnd(len(done))
	wanted := trailer(q.num)<<32 | cq.ring.owner(cq.consumed)
	var r *request
	n := 0
	for ; n < count; n++ {
		e := at(entries, n)
		t := e.load()
		if t&(qpNumBits|opcodeBits|formatBits|ownerBit) != wanted {
			break
		}
		fromDeviceBarrier()
		raceOrder()
		r = q.request(t.index() & q.mask)
		c := at(unsafe.SliceData(done), n)
		c.Outcome = driver.Outcome{}
		c.ID = r.id
		c.Op = r.op
		c.Len = swap32(e.length)
		c.QPNum = q.num
	}
	cq.consumed += uint32(n)
	fastsync.StoreRelease(&q.finished, r.count)
	return n
}

// receiveKinds says what the opcode of a successful receive's CQE means.
var receiveKinds = [8]struct {
	op    driver.CompletionOp
	flags driver.CompletionFlags
}{
	cqeReceivedWriteImm:   {driver.DoneRecvWriteImm, driver.HasImm},
	cqeReceived:           {driver.DoneRecv, 0},
	cqeReceivedImm:        {driver.DoneRecv, driver.HasImm},
	cqeReceivedInvalidate: {driver.DoneRecv, driver.HasInvalidated},
}

// takeReceives takes the CQEs of a QP's successful receives, for as long as they follow each other.
func (cq *CQ) takeReceives(qp *QP, done []driver.Completion) int {
	srq := qp.srq
	if srq != nil && !srq.mu.TryLock() { // TryLock is inlined, and Lock is not
		srq.mu.Lock()
	}
	entries, count := cq.untilRingEnd(len(done))
	wanted := trailer(qp.Send.num)<<32 | cq.ring.owner(cq.consumed)
	n := 0
	for ; n < count; n++ {
		e := at(entries, n)
		t := e.load()
		opcode := t.opcode()
		// The subtraction wraps for cqeSent, so one comparison tells whether this is a successful receive.
		if t&(qpNumBits|formatBits|ownerBit) != wanted || opcode-1 >= cqeReceivedInvalidate {
			break
		}
		fromDeviceBarrier()
		raceOrder()
		c := &done[n]
		c.Outcome = driver.Outcome{}
		if srq != nil {
			c.ID = srq.finish(t.index())
		} else {
			c.ID = qp.Recv.finish()
		}
		kind := &receiveKinds[opcode&7]
		c.Op = kind.op
		c.Flags = kind.flags
		c.Len = swap32(e.length)
		c.Imm = e.imm
		c.QPNum = qp.Send.num
		if opcode == cqeReceivedInvalidate {
			c.Imm = swap32(e.imm)
		}
		if qp.Send.datagram {
			e.readSource(c)
		}
	}
	cq.consumed += uint32(n)
	if srq != nil {
		srq.mu.Unlock()
	}
	return n
}

// readSource reads who sent a datagram.
func (e *cqe) readSource(c *driver.Completion) {
	source := swap32(e.source)
	c.SourceQPNum = source & 0xffffff
	c.ServiceLevel = uint8(source>>24) & 0xf
	c.SourceLID = swap16(e.slid)
	c.PathBits = e.pathBits & 0x7f
	if source>>28&3 != 0 {
		c.Flags |= driver.HasGRH
	}
}

// takeFailure takes one failed CQE, and returns how many completions that gave. It is 0 for a
// receive that met a page fault, which is posted again.
func (cq *CQ) takeFailure(qp *QP, c *driver.Completion) int {
	fromDeviceBarrier()
	raceOrder()
	e := cq.ring.entry(cq.consumed)
	cq.consumed++
	t := e.load()
	syndromes := swap64(e.ticks)
	c.Outcome = driver.Outcome{Status: statusOf(uint8(syndromes)), VendorError: uint32(uint8(syndromes >> 8)), QPNum: qp.Send.num}
	switch {
	case t.opcode() == cqeSendFailed:
		r := qp.Send.request(t.index() & qp.Send.mask)
		c.ID = r.id
		fastsync.StoreRelease(&qp.Send.finished, r.count)
	case qp.srq == nil:
		c.ID = qp.Recv.finish()
	default:
		qp.srq.mu.Lock()
		defer qp.srq.mu.Unlock()
		if c.Status == driver.RemoteAborted && c.VendorError == vendorPageFault {
			qp.srq.postAgain(t.index())
			return 0
		}
		c.ID = qp.srq.finish(t.index())
	}
	return 1
}

func statusOf(syndrome uint8) driver.Status {
	if int(syndrome) >= len(statuses) || statuses[syndrome] == driver.Success {
		return driver.GeneralError
	}
	return statuses[syndrome]
}
