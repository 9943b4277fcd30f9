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

// PollTimestamps implements driver.Poller. It takes nil for ticks. Each pass of its loop takes a
// run of CQEs that are of one kind and one QP, or a single failed one.
func (cq *CQ) PollTimestamps(done []driver.Completion, ticks []uint64) (int, error) {
	n := 0
	for n < len(done) {
		first := cq.consumed
		t := cq.ring.entry(first).load()
		if !cq.ring.isNew(first, t) {
			break
		}
		qp := cq.latest
		if qp == nil || qp.Send.num != t.qpNum() {
			qp = cq.qps.Get(t.qpNum())
			cq.latest = qp
		}

		var taken int
		switch opcode := t.opcode(); {
		case qp == nil || t&formatBits != 0:
			return cq.refuse(n)
		case opcode == cqeSent:
			taken = cq.takeSends(&qp.Send, done[n:])
		case opcode <= cqeReceivedInvalidate:
			taken = cq.takeReceives(qp, done[n:])
		case opcode == cqeSendFailed || opcode == cqeRecvFailed:
			taken = cq.takeFailure(qp, &done[n])
		default:
			return cq.refuse(n)
		}

		if ticks != nil {
			for i := range taken {
				ticks[n+i] = swap64(cq.ring.entry(first + uint32(i)).ticks)
			}
		}
		n += taken
		cq.release(cq.consumed)
	}
	return n, nil
}

// refuse ends a poll at a CQE that we cannot read: it has another format, or its QP was not
// made by us. The completions before it are delivered first.
func (cq *CQ) refuse(polled int) (int, error) {
	if polled > 0 {
		return polled, nil
	}
	cq.release(cq.consumed + 1)
	return 0, syscall.EIO
}

// run returns the next CQE, and how many can be read from there with one owner bit, up to a limit.
func (cq *CQ) run(limit int) (first *cqe, count int) {
	return cq.ring.entry(cq.consumed), min(limit, int(cq.ring.mask-cq.consumed&cq.ring.mask)+1)
}

// takeSends takes the CQEs of a queue's successful sends, for as long as they follow each other.
// There is at least one.
func (cq *CQ) takeSends(q *SendQueue, done []driver.Completion) int {
	entries, count := cq.run(len(done))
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
		c.ID, c.Op, c.Len, c.QPNum = r.id, r.op, swap32(e.length), q.num
	}
	cq.consumed += uint32(n)
	fastsync.StoreRelease(&q.finished, r.count)
	return n
}

// receipts say what the opcode of a successful receive's CQE means.
var receipts = [8]struct {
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
	if srq != nil && !srq.mu.TryLock() {
		srq.mu.Lock()
	}
	entries, count := cq.run(len(done))
	wanted := trailer(qp.Send.num)<<32 | cq.ring.owner(cq.consumed)
	n := 0
	for ; n < count; n++ {
		e := at(entries, n)
		t := e.load()
		opcode := t.opcode()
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
		receipt := &receipts[opcode&7]
		c.Op, c.Flags, c.Len, c.Imm, c.QPNum = receipt.op, receipt.flags, swap32(e.length), e.imm, qp.Send.num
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
	c.SourceQPNum, c.ServiceLevel = source&0xffffff, uint8(source>>24)&0xf
	c.SourceLID, c.PathBits = swap16(e.slid), e.pathBits&0x7f
	if source>>28&3 != 0 {
		c.Flags |= driver.HasGRH
	}
}

// takeFailure takes one failed CQE, and returns 1 if it is for the caller, or else 0.
func (cq *CQ) takeFailure(qp *QP, c *driver.Completion) int {
	fromDeviceBarrier()
	raceOrder()
	e := cq.ring.entry(cq.consumed)
	cq.consumed++
	t, syndromes := e.load(), swap64(e.ticks)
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
