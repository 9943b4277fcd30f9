package sideway

import (
	"math"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// operation is a kind of send request. Its low byte is its verbs opcode; above that it
// has one bit of its own, so that a batch can note all its kinds in one word.
type operation uint32

const (
	bitSend operation = 1 << (8 + iota)
	bitSendTo
	bitSendInvalidate
	bitWrite
	bitRead
	bitAtomic
	bitBind
	bitInvalidate

	opSend        = bitSend | operation(driver.OpSend)
	opSendTo      = bitSendTo | operation(driver.OpSend)
	opWrite       = bitWrite | operation(driver.OpWrite)
	opRead        = bitRead | operation(driver.OpRead)
	opFetchAdd    = bitAtomic | operation(driver.OpFetchAdd)
	opCompareSwap = bitAtomic | operation(driver.OpCompareSwap)
	opBind        = bitBind | operation(driver.OpBind)
	opInvalidate  = bitInvalidate | operation(driver.OpLocalInvalidate)

	opcodeBits operation = 0xff
	outgoing             = bitSend | bitSendTo | bitWrite // carry our bytes to the peer
	incoming             = bitRead | bitAtomic            // bring the peer's bytes here
)

// anyLength is the remote buffer of a request that has none.
var anyLength = RemoteBuffer{length: math.MaxInt}

// add is the one way into a batch, and most of the cost of a request.
func (b *sendBatch) add(id uint64, op operation, buf Buffer, remote RemoteBuffer) Request {
	b.serial++
	b.count++
	b.op, b.ops, b.total, b.room = op, b.ops|op, 0, remote.length
	wr := extend(&b.list.WRs)
	wr.ID, wr.NumSGE, wr.Op, wr.Flags = id, 0, driver.SendOp(op&opcodeBits), driver.Signaled
	wr.SetRemote(remote.addr, uint32(remote.key))
	if b.usual(buf) || b.unusual(buf) {
		if op&incoming != 0 {
			b.needWritable(buf)
		}
		b.list.SGEs = append(b.list.SGEs, buf.sge())
		wr.NumSGE, b.total, b.longest = 1, buf.length, max(b.longest, buf.length)
	}
	if b.total > b.room {
		b.failRemote()
	}
	return Request{b, b.serial}
}

func (b *sendBatch) latest() *driver.SendWR { return &b.list.WRs[len(b.list.WRs)-1] }

func (b *sendBatch) failRemote() {
	if b.room < 0 {
		b.fail(errRemoteRange)
		return
	}
	b.failf("the local buffers hold %d bytes, but the remote buffer only %d", b.total, b.room)
}

// Request is the request that was last added to a batch. Its methods change it, and chain:
//
//	batch.Write(id, buf, remote).Imm(7).Inline().Unsignaled()
//
// One that does not suit the request is reported by Post.
type Request struct {
	batch  *sendBatch
	serial uint64
}

// change returns the descriptor, if the request is one of those that the method suits.
func (r Request) change(suits operation, method string) *driver.SendWR {
	b := r.batch
	if b == nil || b.serial != r.serial || b.op&suits == 0 {
		r.refuseChange(method)
		return nil
	}
	return b.latest()
}

func (r Request) refuseChange(method string) {
	if b := r.batch; b != nil && b.isLatest(r.serial) {
		b.failf("%s does not apply to %s", method, b.op.name())
	}
}

func (op operation) name() string {
	for bit := bitSend; ; bit <<= 1 {
		if op&bit != 0 {
			return operationNames[bit]
		}
	}
}

var operationNames = map[operation]string{
	bitSend: "a send without a destination", bitSendTo: "a send with a destination", bitSendInvalidate: "a send with invalidate",
	bitWrite: "a write", bitRead: "a read", bitAtomic: "an atomic", bitBind: "a bind", bitInvalidate: "a local invalidate",
}

// Add gives a send, write or read one more local buffer, after those that it has.
func (r Request) Add(buf Buffer) Request {
	wr, b := r.change(outgoing|bitRead, "Add"), r.batch
	if wr == nil || b.queue == nil || (!b.usual(buf) && !b.unusual(buf)) {
		return r
	}
	limit := b.queue.maxSGE
	if b.op == opRead {
		b.needWritable(buf)
		limit = min(limit, b.pd.dev.attrs.Limits.MaxReadSGE)
	}
	b.needRoomForSGE(wr.NumSGE, "MaxSendSGE", limit)
	b.list.SGEs = append(b.list.SGEs, buf.sge())
	wr.NumSGE++
	b.total += buf.length
	b.longest = max(b.longest, b.total)
	if b.total > b.room {
		b.failRemote()
	}
	if wr.Flags&driver.Inline != 0 {
		b.longestInline = max(b.longestInline, b.total)
	}
	return r
}

// Imm gives a send or write 32 bits of immediate data, in host byte order. The peer reads
// them from the completion of a receive, so a write with them uses one up.
func (r Request) Imm(imm uint32) Request {
	wr := r.change(outgoing, "Imm")
	if wr == nil {
		return r
	}
	switch wr.Op {
	case driver.OpSendInvalidate:
		r.batch.fail(errImmAndInvalidate)
	case driver.OpWrite:
		wr.Op = driver.OpWriteImm
	case driver.OpSend:
		wr.Op = driver.OpSendImm
	}
	wr.Imm = driver.NetworkOrder(imm)
	return r
}

const errImmAndInvalidate = cause("a send can have Imm or Invalidate, but not both")

// Invalidate makes an RC send revoke the key of one of the peer's windows as it arrives.
func (r Request) Invalidate(key RKey) Request {
	if wr := r.change(bitSend, "Invalidate"); wr != nil {
		if wr.Op == driver.OpSendImm {
			r.batch.fail(errImmAndInvalidate)
		}
		wr.Op, wr.Imm = driver.OpSendInvalidate, uint32(key)
		r.batch.ops |= bitSendInvalidate
	}
	return r
}

// Inline copies the data of a send or write into the request itself, which saves the
// device a fetch. The buffers are free again when Post returns. The data must fit the
// QP's MaxInlineData.
func (r Request) Inline() Request {
	if wr := r.change(outgoing, "Inline"); wr != nil {
		wr.Flags |= driver.Inline
		r.batch.longestInline = max(r.batch.longestInline, r.batch.total)
	}
	return r
}

// Solicited marks a send, or a write with Imm, as one that wakes a CQ built with SolicitedOnly.
func (r Request) Solicited() Request {
	if wr := r.change(outgoing, "Solicited"); wr != nil {
		wr.Flags |= driver.Solicited
	}
	return r
}

// Fence holds the request back until the reads and atomics before it have completed.
func (r Request) Fence() Request {
	if wr := r.change(^opcodeBits, "Fence"); wr != nil {
		wr.Flags |= driver.Fence
	}
	return r
}

// Unsignaled spares the request its completion, unless it fails. Its buffers, and its
// place in the queue, are free once a later request of the same QP has completed.
func (r Request) Unsignaled() Request {
	if wr := r.change(^opcodeBits, "Unsignaled"); wr != nil {
		wr.Flags &^= driver.Signaled
		r.batch.anyUnsignaled = true
	}
	return r
}
