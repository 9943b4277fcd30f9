package sideway

import (
	"math"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// RCBatch collects requests for an RC queue pair, and posts them in one call to the
// device. Each is signaled unless told otherwise, and its mistakes are reported by Post.
//
// A batch is reusable, allocates nothing once it has grown, and belongs to one goroutine
// at a time; several batches may post to one QP at once. A copy of a batch is refused.
type RCBatch struct{ reliableBatch }

// UCBatch is the batch of a UC queue pair. It has the methods of [RCBatch], but for Read,
// FetchAdd and CompareSwap.
type UCBatch struct{ ucMethods }

// UDBatch is like RCBatch, for a UD queue pair, which only sends.
type UDBatch struct{ sendBatch }

// Batch is the batch of a dynamic QP. It has all the methods of [RCBatch], such as Send, Write,
// Read and Post, and SendTo as well. Post refuses what the QP's transport cannot do.
type Batch struct{ rcMethods }

// Methods that are embedded under an alias are not repeated in the documentation.
type (
	ucMethods = connectedBatch
	rcMethods = reliableBatch
)

// Send adds a datagram of at most the port's MTU.
func (b *UDBatch) Send(id uint64, buf Buffer, to Destination) Request { return b.sendTo(id, buf, to) }

// SendTo adds a datagram of at most the port's MTU, on a UD queue pair.
func (b *Batch) SendTo(id uint64, buf Buffer, to Destination) Request { return b.sendTo(id, buf, to) }

// connectedBatch has the operations of RC and UC.
type connectedBatch struct{ sendBatch }

// Send adds a message, which takes the peer's next receive.
func (b *connectedBatch) Send(id uint64, buf Buffer) Request {
	return b.add(id, driver.OpSend, buf, anyLength())
}

// Write adds a write of buf to the start of a remote buffer, which must be at least as
// long. The peer gets no completion, unless the request has Imm.
func (b *connectedBatch) Write(id uint64, buf Buffer, to RemoteBuffer) Request {
	return b.add(id, driver.OpWrite, buf, to)
}

// reliableBatch has the operations of RC.
type reliableBatch struct{ connectedBatch }

// Read adds a read that fills buf from the start of a remote buffer, which must be at
// least as long. The MR of buf needs LocalWrite. On iWARP, the peer can write buf until the
// read completes; see docs/iwarp.md.
func (b *reliableBatch) Read(id uint64, buf Buffer, from RemoteBuffer) Request {
	return b.add(id, driver.OpRead, buf, from)
}

// FetchAdd adds delta to the first 8 bytes of target, atomically, and stores their former
// value in the 8 bytes of old. The target's address must be a multiple of 8.
func (b *reliableBatch) FetchAdd(id uint64, old Buffer, target RemoteBuffer, delta uint64) Request {
	return b.atomic(id, driver.OpFetchAdd, old, target, delta, 0)
}

// CompareSwap sets the first 8 bytes of target to swap if they equal compare, atomically.
// It stores their former value in old, as FetchAdd does.
func (b *reliableBatch) CompareSwap(id uint64, old Buffer, target RemoteBuffer, compare, swap uint64) Request {
	return b.atomic(id, driver.OpCompareSwap, old, target, compare, swap)
}

const atomicLen = 8

func (b *sendBatch) atomic(id uint64, op driver.SendOp, old Buffer, target RemoteBuffer, compareOrAdd, swap uint64) Request {
	r := b.add(id, op, old, target)
	switch {
	case old.length != atomicLen:
		b.failf("an atomic needs a local buffer of exactly %d bytes, not %d", atomicLen, old.length)
	case target.addr%atomicLen != 0:
		b.failf("an atomic's target must be aligned to %d bytes, but lies at %#x", atomicLen, target.addr)
	}
	b.latest().SetAtomic(target.addr, uint32(target.key), compareOrAdd, swap)
	return r
}

// sendTo is to a UD queue pair what add is to a connected one.
func (b *sendBatch) sendTo(id uint64, buf Buffer, to Destination) Request {
	l := &b.list
	if b.ready != &b.gather || to.AH != b.ah || to.AH == nil || to.QPNum-1 >= MulticastQPNum || !b.usual(buf) || buf.length > b.longest ||
		len(l.WRs) >= cap(l.WRs) || len(l.SGEs) >= cap(l.SGEs) {
		return b.sendToAny(id, buf, to)
	}
	n, s := len(l.WRs), len(l.SGEs)
	wr, sge := &l.WRs[:cap(l.WRs)][n], &l.SGEs[:cap(l.SGEs)][s]
	l.WRs, l.SGEs = l.WRs[:n+1], l.SGEs[:s+1]
	b.length, b.room = buf.length, math.MaxInt
	*sge = b.sge(buf)
	wr.ID, wr.NumSGE, wr.Op, wr.Flags = id, 1, driver.OpSend, driver.Signaled
	wr.SetDestination(to.AH.handle, uint32(to.QPNum), uint32(to.QKey))
	wr.SetAddressVector(to.AH.vector)
	return Request{b, b.first + uint64(n)}
}

// sendToAny is the slow path of sendTo, which checks everything.
func (b *sendBatch) sendToAny(id uint64, buf Buffer, to Destination) Request {
	r := b.begin(id, driver.OpSend, math.MaxInt)
	switch {
	case b.queue == nil: // which Post reports
	case b.queue.qp.transport != qpstate.UD:
		b.failf("QP %d is %v, which cannot do a send with a destination", b.queue.qp.num, b.queue.qp.transport)
	case to.AH == nil:
		b.failf("the destination has no AH; make one with PD.CreateAH or QP.DestinationOf")
	case to.AH.pd != b.pd:
		b.failf("the destination's AH is of another PD than the queue")
	case to.QPNum == 0 || to.QPNum > MulticastQPNum:
		b.failf("the destination's QP number is %d, but must be from 1 to 2^24-1", to.QPNum)
	default:
		if to.AH != b.ah && b.ah != nil && len(b.list.WRs) > 1 {
			b.earlierAHs = append(b.earlierAHs, b.ah)
			b.notes |= noteDestinations
		}
		b.ah = to.AH
		b.latest().SetDestination(to.AH.handle, uint32(to.QPNum), uint32(to.QKey))
		b.latest().SetAddressVector(to.AH.vector)
		b.addBuffer(buf)
	}
	return r
}
