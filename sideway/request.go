package sideway

import (
	"fmt"
	"math"
	"slices"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// opcodes is a set of send opcodes.
type opcodes uint32

const (
	sends    opcodes = 1<<driver.OpSend | 1<<driver.OpSendImm | 1<<driver.OpSendInvalidate
	writes   opcodes = 1<<driver.OpWrite | 1<<driver.OpWriteImm
	reads    opcodes = 1 << driver.OpRead
	atomics  opcodes = 1<<driver.OpCompareSwap | 1<<driver.OpFetchAdd
	windows  opcodes = 1<<driver.OpBind | 1<<driver.OpLocalInvalidate
	outgoing         = sends | writes  // carry our bytes to the peer
	incoming         = reads | atomics // bring the peer's bytes here
)

func (set opcodes) has(op driver.SendOp) bool { return set>>(op&31)&1 != 0 }

var operationNames = [...]string{
	driver.OpWrite: "a write", driver.OpWriteImm: "a write", driver.OpSend: "a send", driver.OpSendImm: "a send",
	driver.OpSendInvalidate: "a send with invalidate", driver.OpRead: "a read",
	driver.OpCompareSwap: "an atomic", driver.OpFetchAdd: "an atomic",
	driver.OpBind: "a bind", driver.OpLocalInvalidate: "a local invalidate",
}

// anyLength is the remote buffer of a request that has none.
func anyLength() RemoteBuffer { return RemoteBuffer{length: math.MaxInt} }

// add puts a request into a batch for a connected QP. Its fast path takes the usual request:
// one buffer, in the same MR as the last, and no longer than one that has passed the checks.
// It leaves all others to addAny as its last step, so that it needs no stack frame of note.
func (b *sendBatch) add(id uint64, op driver.SendOp, buf Buffer, remote RemoteBuffer) Request {
	l := &b.list
	b.length, b.room = buf.length, remote.length // begin sets them again; here they free a register
	if b.ready != &b.gather || !b.usual(buf) || !b.usualOps.has(op) || buf.length > b.longest || buf.length > remote.length ||
		len(l.WRs) >= cap(l.WRs) || len(l.SGEs) >= cap(l.SGEs) {
		return b.addAny(id, op, buf, remote)
	}
	// In this order the compiler needs no bounds check.
	n, s := len(l.WRs), len(l.SGEs)
	wr, sge := &l.WRs[:cap(l.WRs)][n], &l.SGEs[:cap(l.SGEs)][s]
	l.WRs, l.SGEs = l.WRs[:n+1], l.SGEs[:s+1]
	*sge = b.sge(buf)
	wr.ID, wr.NumSGE, wr.Op, wr.Flags = id, 1, op, driver.Signaled
	wr.SetRemote(remote.addr, uint32(remote.key))
	return Request{b, b.first + uint64(n)}
}

// addAny is the slow path of add, which checks everything.
func (b *sendBatch) addAny(id uint64, op driver.SendOp, buf Buffer, remote RemoteBuffer) Request {
	r := b.begin(id, op, remote.length)
	b.latest().SetRemote(remote.addr, uint32(remote.key))
	if !b.ops.has(op) {
		b.fail(b.cannot(op))
	}
	b.addBuffer(buf)
	return r
}

// begin adds a request that has no buffer yet, and room for so many bytes.
func (b *sendBatch) begin(id uint64, op driver.SendOp, room int) Request {
	if b.ready != &b.gather {
		b.restart()
	}
	n := len(b.list.WRs)
	b.list.Linked = 0
	if n < cap(b.list.WRs) {
		b.list.WRs = b.list.WRs[:n+1]
	} else {
		b.list.WRs = append(b.list.WRs, driver.SendWR{})
	}
	wr := &b.list.WRs[n]
	wr.ID, wr.NumSGE, wr.Op, wr.Flags = id, 0, op, driver.Signaled
	b.length, b.room = 0, room
	return Request{b, b.first + uint64(n)}
}

// cannot says why the QP cannot do a request that has no destination.
func (b *sendBatch) cannot(op driver.SendOp) error {
	if b.queue == nil {
		return errNoQueue
	}
	qp, name := b.queue.qp, operationNames[op]
	switch {
	case atomics.has(op) && b.ops&reads != 0:
		return b.pd.dev.lacks("atomics")
	case op == driver.OpSend:
		name += " without a destination"
	}
	return fmt.Errorf("QP %d is %v, which cannot do %s", qp.num, qp.transport, name)
}

// addBuffer gives the latest request any buffer.
func (b *sendBatch) addBuffer(buf Buffer) {
	wr := b.latest()
	b.list.Linked = 0
	added, err := b.take(&b.list.SGEs, buf, incoming.has(wr.Op))
	b.usualOps = b.ops
	if b.mr != nil && b.mr.access&LocalWrite == 0 {
		b.usualOps &^= incoming
	}
	if err != nil {
		b.fail(err)
		return
	}
	if added {
		wr.NumSGE++
	}
	b.grownTo(int64(b.length) + int64(buf.length))
}

// grownTo holds the new length of the latest request against its limits.
func (b *sendBatch) grownTo(total int64) {
	switch {
	case b.room < 0:
		b.fail(errRemoteRange)
	case total > int64(b.room):
		b.failf("the local buffers hold %d bytes, but the remote buffer only %d", total, b.room)
	case total > maxRequestLen:
		b.failf("a request of %d bytes exceeds the 2 GiB that verbs allow; split it", total)
	default:
		b.length, b.longest = int(total), max(b.longest, int(total))
	}
}

func (b *sendBatch) latest() *driver.SendWR { return &b.list.WRs[len(b.list.WRs)-1] }

func (b *sendBatch) fail(err error)                   { b.failAt(len(b.list.WRs), err) }
func (b *sendBatch) failf(format string, args ...any) { b.fail(fmt.Errorf(format, args...)) }

// Request is the request that was last added to a batch. Its methods change it, and chain:
//
//	batch.Write(id, buf, remote).Imm(7).Inline().Unsignaled()
//
// One that does not suit the request is reported by Post.
type Request struct {
	batch  *sendBatch
	serial uint64
}

// descriptor returns the request's descriptor, or nil if its time has passed.
func (r Request) descriptor() *driver.SendWR {
	b := r.batch
	if b == nil {
		return nil
	}
	if i := r.serial - b.first; i+1 == uint64(len(b.list.WRs)) {
		return &b.list.WRs[i]
	}
	b.notes |= noteLateChange
	return nil
}

// unsuited reports a method that does not apply to a descriptor, unless that is nil.
func (r Request) unsuited(wr *driver.SendWR, method string) Request {
	if wr != nil {
		r.batch.failf("%s does not apply to %s", method, operationNames[wr.Op])
	}
	return r
}

// Add gives a send, write or read one more local buffer, after those that it has.
func (r Request) Add(buf Buffer) Request {
	wr, b := r.descriptor(), r.batch
	if wr == nil || !outgoing.has(wr.Op) || wr.Flags&driver.Inline != 0 || int(wr.NumSGE) >= b.maxSGE ||
		!b.usual(buf) || buf.length > min(b.longest, b.room)-b.length || len(b.list.SGEs) >= cap(b.list.SGEs) {
		return r.addAny(wr, buf)
	}
	s := len(b.list.SGEs)
	b.list.SGEs, b.list.Linked = b.list.SGEs[:s+1], 0
	b.list.SGEs[s] = b.sge(buf)
	wr.NumSGE++
	b.length += buf.length
	return r
}

// addAny is the slow path of Add, which checks everything.
func (r Request) addAny(wr *driver.SendWR, buf Buffer) Request {
	if wr == nil || !(outgoing | reads).has(wr.Op) {
		return r.unsuited(wr, "Add")
	}
	switch b, have := r.batch, int(wr.NumSGE); {
	case buf.length != 0 && have >= b.maxSGE:
		b.fail(tooManySGEs("MaxSendSGE", b.maxSGE))
	case buf.length != 0 && wr.Op == driver.OpRead && have >= b.maxReadSGE:
		b.failf("%w: the device allows %d in a read; split the request", ErrTooManySGEs, b.maxReadSGE)
	default:
		b.addBuffer(buf)
		if wr.Flags&driver.Inline != 0 {
			return r.Inline()
		}
	}
	return r
}

// Imm gives a send or write 32 bits of immediate data, in host byte order. The peer reads
// them from the completion of a receive, so a write with them uses one up.
func (r Request) Imm(imm uint32) Request {
	wr := r.descriptor()
	if wr == nil || !r.batch.immOps.has(wr.Op) {
		return r.refuseImm(wr)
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

// refuseImm says why a request cannot have immediate data.
func (r Request) refuseImm(wr *driver.SendWR) Request {
	if wr == nil || !outgoing.has(wr.Op) || r.batch.queue == nil {
		return r.unsuited(wr, "Imm")
	}
	r.batch.fail(r.batch.pd.dev.lacks("immediate data; put the value into a send"))
	return r
}

const errImmAndInvalidate = cause("a send can have Imm or Invalidate, but not both")

// Invalidate makes an RC send revoke the key of one of the peer's windows as it arrives.
func (r Request) Invalidate(key RKey) Request {
	wr, b := r.descriptor(), r.batch
	switch {
	case wr == nil || !sends.has(wr.Op):
		return r.unsuited(wr, "Invalidate")
	case wr.Op == driver.OpSendImm:
		b.fail(errImmAndInvalidate)
	case !b.ops.has(driver.OpSendInvalidate):
		b.fail(b.cannot(driver.OpSendInvalidate))
	}
	wr.Op, wr.Imm = driver.OpSendInvalidate, uint32(key)
	return r
}

// Inline copies the data of a send or write into the request itself, which saves the
// device a fetch. The buffers are free again when Post returns. The data must fit the
// QP's MaxInlineData.
func (r Request) Inline() Request {
	wr, b := r.descriptor(), r.batch
	if wr == nil || !outgoing.has(wr.Op) {
		return r.unsuited(wr, "Inline")
	}
	wr.Flags |= driver.Inline
	if b.notes&noteRegions != 0 {
		b.guardInline(wr)
	}
	if b.length > b.maxInline {
		b.failInline()
	}
	return r
}

// guardInline sees to it that the provider's copy of the latest request's data cannot
// fault. Its regions are the latest one and, going back, those before it.
func (b *sendBatch) guardInline(wr *driver.SendWR) {
	mr, earlier := b.mr, b.earlier
	for _, sge := range slices.Backward(b.list.SGEs[len(b.list.SGEs)-int(wr.NumSGE):]) {
		for ; mr.lkey != sge.LKey && len(earlier) > 0; earlier = earlier[:len(earlier)-1] {
			mr = earlier[len(earlier)-1]
		}
		switch guarded := len(b.guards) > 0 && b.guards[len(b.guards)-1] == &mr.guard; {
		case mr.origin == unchecked:
			b.fail(cause("the CPU may not be able to read an unchecked MR, so it cannot be sent inline; drop Inline"))
		case mr.origin == borrowed && !guarded:
			b.guard(&mr.guard)
		}
	}
}

func (b *sendBatch) failInline() {
	b.failf("%w: %d bytes, where the QP was granted %d; raise MaxInlineData, or drop Inline", ErrInlineTooLong, b.length, b.maxInline)
}

// Solicited marks a send, or a write with Imm, as one that wakes a CQ built with SolicitedOnly.
func (r Request) Solicited() Request {
	wr := r.descriptor()
	if wr == nil || !outgoing.has(wr.Op) {
		return r.unsuited(wr, "Solicited")
	}
	wr.Flags |= driver.Solicited
	return r
}

// Fence holds the request back until the reads and atomics before it have completed.
func (r Request) Fence() Request {
	if wr := r.descriptor(); wr != nil {
		wr.Flags |= driver.Fence
	}
	return r
}

// Unsignaled spares the request its completion, unless it fails. Its buffers, and its
// place in the queue, are free once a later request of the same QP has completed.
func (r Request) Unsignaled() Request {
	if wr := r.descriptor(); wr != nil {
		wr.Flags &^= driver.Signaled
		r.batch.notes |= noteUnsignaled
	}
	return r
}
