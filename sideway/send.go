package sideway

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file is the way of a send, which here means any work request of a send queue. Its
// sections follow the stages:
//
//  1. Add. A method of the batch, such as Write, checks the request and appends a work request
//     with the layout of ibv_send_wr. The methods of Request then modify it. A mistake is not
//     returned, but kept for Post to report. No lock is taken: a batch belongs to one goroutine.
//  2. Post. Post locks the send queue, checks what depends on the QP's state, and hands the list to
//     the queue's driver.Sender. That was chosen when the QP was made. It is the provider's
//     (internal/driver/ibverbs), mlx5's rings (internal/driver/mlx5) or the software device's.
//     On some QPs, a counter of the queue's slots stands in front of it (slots.go).
//  3. Full queue. If the driver takes only some of the requests, the batch keeps the rest for PostRest.
//
// The completion comes back through poll.go.
//
// The first two stages each have a fast path of a few comparisons, and a slow path that checks
// everything. The fast paths never refuse anything: whatever they are not sure of goes to the slow
// path, so a new check belongs there. Stage 1 sets a flag (batchFlags, in batch.go) for anything
// that stage 2 must look at more closely.
//
// Locking: a post holds the send queue's lock, which keeps Close and RESET away. Its fast path takes
// no other, and that of PostAndPoll takes only the CQ's. queue.go has the order of all the locks.

// RCBatch collects requests for an RC queue pair, and posts them in one call to the
// device. Each is signaled unless told otherwise, and its mistakes are reported by Post.
//
// A batch is reusable, allocates nothing once it has grown, and belongs to one goroutine
// at a time; several batches may post to one QP at once. A copy of a batch is refused.
type RCBatch struct{ reliableBatch }

// UCBatch is the batch of a UC queue pair. It has the methods of [RCBatch], but for Read,
// the atomics and the flushes.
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

// connectedBatch has the operations of RC and UC.
type connectedBatch struct{ sendBatch }

// reliableBatch has the operations of RC.
type reliableBatch struct{ connectedBatch }

// sendBatch holds the state of every kind of send batch. The types above only choose its methods.
type sendBatch struct {
	list driver.SendList
	batchBase
	ops     opcodes // the operations that add may take; none on UD, whose sends go through sendTo
	immOps  opcodes // the operations that may have immediate data
	fastOps opcodes // those of ops that the access rights of the cached MR allow

	// longest is at least the length of every request in the batch, so Post compares only this with
	// the port's limit. It is kept from one post to the next, so the fast path never has to raise it.
	longest int
	// localLen and remoteLen are the lengths of the last request's local buffers and remote buffer.
	localLen, remoteLen int

	queue  *sendQueue
	epoch  uint64   // how many RESETs the QP had been through when the batch was made
	guards []*guard // these keep open the MWs and MRs that the provider reads while it posts

	ah         *AH   // the AH of the last datagram, kept from one post to the next
	earlierAHs []*AH // the batch's other AHs, in the order of their use

	maxSGE, maxReadSGE, maxInline int

	windowRequests []windowRequest
	_              cacheLine
}

// initBatch ties a new batch to the handle's QP, and works out which operations that can do.
// With a zero handle the batch stays a zero value, which Post refuses.
func (h handle) initBatch(b *sendBatch) {
	qp := h.qp
	if qp == nil || qp.pd == nil {
		return
	}
	attrs := &qp.pd.dev.attrs
	b.init(qp.pd)
	b.queue = &qp.send
	b.epoch = h.epoch
	b.list.SGEs = make([]driver.SGE, 0, initialCapacity)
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
		b.ops |= qp.placementOps()
	case qpstate.UC:
		b.ops = (outgoing | windows) &^ (1 << driver.OpSendInvalidate)
	}
}

// opcodes is a set of send opcodes.
type opcodes uint32

const (
	sends      opcodes = 1<<driver.OpSend | 1<<driver.OpSendImm | 1<<driver.OpSendInvalidate
	writes     opcodes = 1<<driver.OpWrite | 1<<driver.OpWriteImm
	reads      opcodes = 1 << driver.OpRead
	atomics    opcodes = 1<<driver.OpCompareSwap | 1<<driver.OpFetchAdd
	windows    opcodes = 1<<driver.OpBind | 1<<driver.OpLocalInvalidate
	placements opcodes = 1<<driver.OpAtomicWrite | 1<<driver.OpFlush
	outgoing           = sends | writes  // the device reads the local buffers
	incoming           = reads | atomics // the device writes the local buffers
)

func (set opcodes) has(op driver.SendOp) bool { return set>>(op&31)&1 != 0 }

// operationNames names each opcode in error messages.
var operationNames = [...]string{
	driver.OpWrite: "a write", driver.OpWriteImm: "a write", driver.OpSend: "a send", driver.OpSendImm: "a send",
	driver.OpSendInvalidate: "a send with invalidate", driver.OpRead: "a read",
	driver.OpCompareSwap: "an atomic", driver.OpFetchAdd: "an atomic",
	driver.OpBind: "a bind", driver.OpLocalInvalidate: "a local invalidate",
	driver.OpAtomicWrite: "an atomic write", driver.OpFlush: "a flush",
}

// Stage 1: adding requests. Bind and Invalidate are in mw_request.go, and AtomicWrite and the
// flushes in placement.go.

// Send adds a message, which takes the peer's next receive.
func (b *connectedBatch) Send(id uint64, buf Buffer) Request {
	return b.add(id, driver.OpSend, buf, noRemoteBuffer())
}

// Write adds a write of buf to the start of a remote buffer, which must be at least as
// long. The peer gets no completion, unless the request has Imm.
func (b *connectedBatch) Write(id uint64, buf Buffer, to RemoteBuffer) Request {
	return b.add(id, driver.OpWrite, buf, to)
}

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

// Send adds a datagram of at most the port's MTU.
func (b *UDBatch) Send(id uint64, buf Buffer, to Destination) Request { return b.sendTo(id, buf, to) }

// SendTo adds a datagram of at most the port's MTU, on a UD queue pair.
func (b *Batch) SendTo(id uint64, buf Buffer, to Destination) Request { return b.sendTo(id, buf, to) }

// noRemoteBuffer stands in for the remote buffer of a request that has none. Any length fits it.
func noRemoteBuffer() RemoteBuffer { return RemoteBuffer{length: math.MaxInt} }

// add appends a request for a connected QP. Its fast path takes a request whose buffer lies in the
// cached MR, and is no longer than an earlier one that passed the checks. The slow path is a tail
// call, so that the fast path has no registers to save.
func (b *sendBatch) add(id uint64, op driver.SendOp, buf Buffer, remote RemoteBuffer) Request {
	l := &b.list
	b.localLen, b.remoteLen = buf.length, remote.length // stored first, which frees a register
	if !b.isReady() || !b.inCachedMR(buf) || !b.fastOps.has(op) ||
		buf.length > b.longest || buf.length > remote.length ||
		len(l.WRs) >= cap(l.WRs) || len(l.SGEs) >= cap(l.SGEs) {
		return b.addSlow(id, op, buf, remote)
	}
	// This appends to both lists. Written in this order, it needs no bounds check.
	n, s := len(l.WRs), len(l.SGEs)
	wr, sge := &l.WRs[:cap(l.WRs)][n], &l.SGEs[:cap(l.SGEs)][s]
	l.WRs, l.SGEs = l.WRs[:n+1], l.SGEs[:s+1]
	*sge = b.cachedSGE(buf)
	wr.ID = id
	wr.NumSGE = 1
	wr.Op = op
	wr.Flags = driver.Signaled
	wr.SetRemote(remote.addr, uint32(remote.key))
	return Request{b, b.firstSerial + uint64(n)}
}

// addSlow is the slow path of add, which checks everything.
func (b *sendBatch) addSlow(id uint64, op driver.SendOp, buf Buffer, remote RemoteBuffer) Request {
	r := b.appendRequest(id, op, remote.length)
	b.lastWR().SetRemote(remote.addr, uint32(remote.key))
	if !b.ops.has(op) {
		b.fail(b.unsupportedOp(op))
	}
	b.addBuffer(buf)
	return r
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
	b.lastWR().SetAtomic(target.addr, uint32(target.key), compareOrAdd, swap)
	return r
}

// sendTo appends a datagram. It has the fast path of add, for a datagram with the same AH as the last.
func (b *sendBatch) sendTo(id uint64, buf Buffer, to Destination) Request {
	l := &b.list
	// A QP number of 0 wraps round, and so fails the comparison too.
	if !b.isReady() || to.AH != b.ah || to.AH == nil || to.QPNum-1 >= MulticastQPNum ||
		!b.inCachedMR(buf) || buf.length > b.longest ||
		len(l.WRs) >= cap(l.WRs) || len(l.SGEs) >= cap(l.SGEs) {
		return b.sendToSlow(id, buf, to)
	}
	n, s := len(l.WRs), len(l.SGEs)
	wr, sge := &l.WRs[:cap(l.WRs)][n], &l.SGEs[:cap(l.SGEs)][s]
	l.WRs, l.SGEs = l.WRs[:n+1], l.SGEs[:s+1]
	b.localLen, b.remoteLen = buf.length, math.MaxInt
	*sge = b.cachedSGE(buf)
	wr.ID = id
	wr.NumSGE = 1
	wr.Op = driver.OpSend
	wr.Flags = driver.Signaled
	wr.SetDestination(to.AH.handle, uint32(to.QPNum), uint32(to.QKey))
	wr.SetAddressVector(to.AH.vector)
	return Request{b, b.firstSerial + uint64(n)}
}

// sendToSlow is the slow path of sendTo, which checks everything.
func (b *sendBatch) sendToSlow(id uint64, buf Buffer, to Destination) Request {
	r := b.appendRequest(id, driver.OpSend, math.MaxInt)
	switch {
	case b.queue == nil: // Post reports this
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
			b.flags |= flagManyAHs
		}
		b.ah = to.AH
		b.lastWR().SetDestination(to.AH.handle, uint32(to.QPNum), uint32(to.QKey))
		b.lastWR().SetAddressVector(to.AH.vector)
		b.addBuffer(buf)
	}
	return r
}

// appendRequest appends a work request that has no local buffer yet.
func (b *sendBatch) appendRequest(id uint64, op driver.SendOp, remoteLen int) Request {
	switch {
	case b.holdsRest():
		b.reset() // a new request drops what a full queue has left
	case !b.isReady() && b.queue != nil:
		b.detach()
	}
	n := len(b.list.WRs)
	b.list.Linked = 0
	if n < cap(b.list.WRs) {
		b.list.WRs = b.list.WRs[:n+1]
	} else {
		b.list.WRs = append(b.list.WRs, driver.SendWR{})
	}
	wr := &b.list.WRs[n]
	wr.ID = id
	wr.NumSGE = 0
	wr.Op = op
	wr.Flags = driver.Signaled
	b.localLen, b.remoteLen = 0, remoteLen
	return Request{b, b.firstSerial + uint64(n)}
}

// addBuffer checks a local buffer in full, and appends it to the last request.
func (b *sendBatch) addBuffer(buf Buffer) {
	wr := b.lastWR()
	b.list.Linked = 0
	added, err := b.appendSGE(&b.list.SGEs, buf, incoming.has(wr.Op))
	b.fastOps = b.ops
	if b.mr != nil && b.mr.access&LocalWrite == 0 {
		b.fastOps &^= incoming
	}
	if err != nil {
		b.fail(err)
		return
	}
	if added {
		wr.NumSGE++
	}
	b.setLocalLen(int64(b.localLen) + int64(buf.length))
}

// setLocalLen checks the new length of the last request against its limits, and records it.
func (b *sendBatch) setLocalLen(total int64) {
	switch {
	case b.remoteLen < 0:
		b.fail(errRemoteRange)
	case total > int64(b.remoteLen):
		b.failf("the local buffers hold %d bytes, but the remote buffer only %d", total, b.remoteLen)
	case total > maxRequestLen:
		b.failf("a request of %d bytes exceeds the 2 GiB that verbs allow; split it", total)
	default:
		b.localLen = int(total)
		b.longest = max(b.longest, b.localLen)
	}
}

// unsupportedOp returns the error for an operation that is not in b.ops.
func (b *sendBatch) unsupportedOp(op driver.SendOp) error {
	if b.queue == nil {
		return errNoQueue
	}
	qp := b.queue.qp
	name := operationNames[op]
	switch {
	case atomics.has(op) && qp.transport == qpstate.RC:
		return b.pd.dev.lacks("atomics")
	case placements.has(op) && qp.transport == qpstate.RC:
		return qp.lacksPlacement(op)
	case op == driver.OpSend:
		name += " without a destination"
	}
	return fmt.Errorf("QP %d is %v, which cannot do %s", qp.num, qp.transport, name)
}

func (b *sendBatch) lastWR() *driver.SendWR { return &b.list.WRs[len(b.list.WRs)-1] }

// fail records a mistake in the last request, for Post to report.
func (b *sendBatch) fail(err error) { b.failAt(len(b.list.WRs), err) }

func (b *sendBatch) failf(format string, args ...any) { b.fail(fmt.Errorf(format, args...)) }

// addGuard makes Post hold a guard while the driver has the list.
func (b *sendBatch) addGuard(g *guard) {
	b.guards = append(b.guards, g)
	b.flags |= flagGuards
}

// Stage 1, continued: modifying the last request.

// Request is the request that was last added to a batch. Its methods change it, and chain:
//
//	batch.Write(id, buf, remote).Imm(7).Inline().Unsignaled()
//
// One that does not suit the request is reported by Post.
type Request struct {
	batch  *sendBatch
	serial uint64
}

// workRequest returns the request's work request. If another has been added since, or the batch has
// been posted, it returns nil and makes the next Post fail.
func (r Request) workRequest() *driver.SendWR {
	b := r.batch
	if b == nil {
		return nil
	}
	i := r.serial - b.firstSerial
	if i+1 == uint64(len(b.list.WRs)) {
		return &b.list.WRs[i]
	}
	b.flags |= flagLateChange
	return nil
}

// notApplicable records that a method does not apply to a work request. A nil one has been
// recorded by workRequest already.
func (r Request) notApplicable(wr *driver.SendWR, method string) Request {
	if wr != nil {
		r.batch.failf("%s does not apply to %s", method, operationNames[wr.Op])
	}
	return r
}

// Add gives a send, write or read one more local buffer, after those that it has.
func (r Request) Add(buf Buffer) Request {
	wr, b := r.workRequest(), r.batch
	if wr == nil || !outgoing.has(wr.Op) || wr.Flags&driver.Inline != 0 || int(wr.NumSGE) >= b.maxSGE ||
		!b.inCachedMR(buf) || buf.length > min(b.longest, b.remoteLen)-b.localLen ||
		len(b.list.SGEs) >= cap(b.list.SGEs) {
		return r.addSlow(wr, buf)
	}
	s := len(b.list.SGEs)
	b.list.SGEs = b.list.SGEs[:s+1]
	b.list.SGEs[s] = b.cachedSGE(buf)
	b.list.Linked = 0
	wr.NumSGE++
	b.localLen += buf.length
	return r
}

// addSlow is the slow path of Add, which checks everything.
func (r Request) addSlow(wr *driver.SendWR, buf Buffer) Request {
	if wr == nil || !(outgoing | reads).has(wr.Op) {
		return r.notApplicable(wr, "Add")
	}
	b := r.batch
	switch {
	case buf.length != 0 && int(wr.NumSGE) >= b.maxSGE:
		b.fail(tooManySGEs("MaxSendSGE", b.maxSGE))
	case buf.length != 0 && wr.Op == driver.OpRead && int(wr.NumSGE) >= b.maxReadSGE:
		b.failf("%w: the device allows %d in a read; split the request", ErrTooManySGEs, b.maxReadSGE)
	default:
		before := wr.NumSGE
		b.addBuffer(buf)
		if wr.Flags&driver.Inline != 0 && wr.NumSGE > before {
			b.prepareInline(buf.mr, &b.list.SGEs[len(b.list.SGEs)-1])
			return r.Inline() // checks the new length
		}
	}
	return r
}

// Imm gives a send or write 32 bits of immediate data, in host byte order. The peer reads
// them from the completion of a receive, so a write with them uses one up.
func (r Request) Imm(imm uint32) Request {
	wr := r.workRequest()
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
		return r.notApplicable(wr, "Imm")
	}
	r.batch.fail(r.batch.pd.dev.lacks("immediate data; put the value into a send"))
	return r
}

const errImmAndInvalidate = cause("a send can have Imm or Invalidate, but not both")

// Invalidate makes an RC send revoke the key of one of the peer's windows as it arrives.
func (r Request) Invalidate(key RKey) Request {
	wr, b := r.workRequest(), r.batch
	switch {
	case wr == nil || !sends.has(wr.Op):
		return r.notApplicable(wr, "Invalidate")
	case wr.Op == driver.OpSendImm:
		b.fail(errImmAndInvalidate)
	case !b.ops.has(driver.OpSendInvalidate):
		b.fail(b.unsupportedOp(driver.OpSendInvalidate))
	}
	wr.Op = driver.OpSendInvalidate
	wr.Imm = uint32(key)
	return r
}

// Inline copies the data of a send or write into the request itself, which saves the
// device a fetch. The buffers are free again when Post returns. The data must fit the
// QP's MaxInlineData.
func (r Request) Inline() Request {
	wr, b := r.workRequest(), r.batch
	if wr == nil || !outgoing.has(wr.Op) {
		return r.notApplicable(wr, "Inline")
	}
	if b.flags&flagCheckMRs != 0 && wr.Flags&driver.Inline == 0 {
		b.prepareAllInline(wr)
	}
	wr.Flags |= driver.Inline
	if b.localLen > b.maxInline {
		b.failInline()
	}
	return r
}

// prepareAllInline calls prepareInline for each buffer of the last request.
func (b *sendBatch) prepareAllInline(wr *driver.SendWR) {
	mr, earlier := b.mr, b.earlierMRs
	sges := b.list.SGEs[len(b.list.SGEs)-int(wr.NumSGE):]
	for i := range slices.Backward(sges) {
		// The MRs are listed in the order of their use, so both lists are walked from the end.
		for mr.lkey != sges[i].LKey && len(earlier) > 0 {
			mr = earlier[len(earlier)-1]
			earlier = earlier[:len(earlier)-1]
		}
		b.prepareInline(mr, &sges[i])
	}
}

// prepareInline makes sure that the provider cannot fault when it copies a buffer of an inline request.
// The caller may unmap its own memory once the MR is closed, so the post holds such an MR's guard.
// An MR at a chosen address also needs the CPU's address in the SGE, so call this only once for each.
func (b *sendBatch) prepareInline(mr *MR, sge *driver.SGE) {
	switch mr.origin {
	case unchecked:
		b.fail(cause("the CPU may not be able to read an unchecked MR, so it cannot be sent inline; drop Inline"))
	case borrowed:
		sge.Addr += mr.cpuAddr() - mr.addr
		if len(b.guards) == 0 || b.guards[len(b.guards)-1] != &mr.guard {
			b.addGuard(&mr.guard)
		}
	case allocated:
	}
}

func (b *sendBatch) failInline() {
	b.failf("%w: %d bytes, where the QP was granted %d; raise MaxInlineData, or drop Inline", ErrInlineTooLong, b.localLen, b.maxInline)
}

// Solicited marks a send, or a write with Imm, as one that wakes a CQ built with SolicitedOnly.
func (r Request) Solicited() Request {
	wr := r.workRequest()
	if wr == nil || !outgoing.has(wr.Op) {
		return r.notApplicable(wr, "Solicited")
	}
	wr.Flags |= driver.Solicited
	return r
}

// Fence holds the request back until the reads and atomics before it have completed.
func (r Request) Fence() Request {
	wr := r.workRequest()
	if wr != nil {
		wr.Flags |= driver.Fence
	}
	return r
}

// Unsignaled spares the request its completion, unless it fails. Its buffers, and its
// place in the queue, are free once a later request of the same QP has completed.
func (r Request) Unsignaled() Request {
	wr := r.workRequest()
	if wr != nil {
		wr.Flags &^= driver.Signaled
		r.batch.flags |= flagUnsignaled
	}
	return r
}

// Stage 2: posting.

const opPostSend = "post sends"

// Post hands the requests to the device, and empties the batch. The error is a *PostError.
// If any request is wrong, none is posted.
//
// A full queue takes those that fit, and the error matches ErrQueueFull. Poll completions, and
// then either call PostRest, or add the others again and call Post. A Post with nothing added is
// then an error, so that no request is dropped unnoticed.
func (b *sendBatch) Post() error {
	if !b.isReady() {
		return b.refuseNotReady()
	}
	// This is q.lock, written out because that is too large to be inlined.
	q := b.queue
	if !q.mu.TryLock() {
		q.mu.Lock()
	}
	if q.usesCQLock {
		q.setUsesCQLock(false)
	}
	if !b.canPostFast(q) {
		return b.postSlow()
	}
	posted, err := q.sender.PostSend(&b.list)
	if err != nil {
		return b.finishPost(posted, err)
	}
	b.countUnsignaled(q)
	q.mu.Unlock()
	b.truncate()
	return nil
}

// canPostFast reports whether the batch can go to the locked queue with no further check.
// It is a summary of checkAll, and must be false for any batch that checkAll could refuse.
func (b *sendBatch) canPostFast(q *sendQueue) bool {
	return q.ready && q.epoch == b.epoch &&
		int64(b.longest) <= q.limits.maxLen && !q.limits.noReads &&
		len(b.list.WRs) > 0 && b.needsNoCheck(flagUnsignaled) &&
		!b.mayFillUnsignaled(q) &&
		(b.ah == nil || b.ah.usableOn(q))
}

// mayFillUnsignaled reports whether the batch is long enough to fill the queue with unsignaled requests.
func (b *sendBatch) mayFillUnsignaled(q *sendQueue) bool {
	return b.flags&flagUnsignaled != 0 && q.unsignaled+len(b.list.WRs) >= q.signalEvery
}

// countUnsignaled updates the queue's count of unsignaled requests after the fast path has posted
// the whole batch. It also clears flagUnsignaled, the only flag that such a batch can have.
func (b *sendBatch) countUnsignaled(q *sendQueue) {
	run := 0
	if b.flags != 0 {
		run = unsignaledAfter(q.unsignaled, b.list.WRs)
		b.flags = 0
	}
	q.unsignaled = run
}

// unsignaledAfter returns how many unsignaled requests are at the end of a queue once wrs are
// posted. Before that, there were run of them.
func unsignaledAfter(run int, wrs []driver.SendWR) int {
	for i := len(wrs) - 1; i >= 0; i-- {
		if wrs[i].Flags&driver.Signaled != 0 {
			return len(wrs) - 1 - i
		}
	}
	return run + len(wrs)
}

// postSlow is the slow path of Post. The caller has locked the queue, and postSlow unlocks it.
func (b *sendBatch) postSlow() error {
	q := b.queue
	if err := b.checkAll(); err != nil {
		q.mu.Unlock()
		return b.refuse(err)
	}
	if len(b.list.WRs) == 0 {
		return b.finishPost(0, nil)
	}
	return b.finishPost(q.sender.PostSend(&b.list))
}

// checkAll checks the batch in full against the locked queue. If it passes, the batch's guards are
// held and its binds are recorded, so finishPost must follow.
func (b *sendBatch) checkAll() error {
	q := b.queue
	if err := b.checkRequests(len(b.list.SGEs)); err != nil {
		return err
	}
	if !q.ready || q.epoch != b.epoch {
		if err := q.checkState(b.epoch); err != nil {
			return err
		}
	}
	if int64(b.longest) > q.limits.maxLen || q.limits.noReads {
		if err := b.checkLimits(); err != nil {
			return err
		}
	}
	if b.mayFillUnsignaled(q) {
		if err := b.checkSignaling(); err != nil {
			return err
		}
	}
	if b.ah != nil && len(b.list.WRs) > 0 {
		if err := b.checkDestinations(); err != nil {
			return err
		}
	}
	if b.flags&(flagGuards|flagRest) == 0 {
		return nil
	}
	if err := b.acquireGuards(); err != nil {
		return err
	}
	if err := b.recordWindowRequests(); err != nil {
		b.releaseGuards()
		return err
	}
	return nil
}

// checkLimits checks each request against the QP's sendLimits. It also lowers b.longest to the
// true value, since that may stem from an earlier post.
func (b *sendBatch) checkLimits() error {
	qp, limits := b.queue.qp, &b.queue.limits
	b.longest = 0
	sges := b.list.SGEs
	for i := range b.list.WRs {
		wr := &b.list.WRs[i]
		total := totalLen(sges[:wr.NumSGE])
		sges = sges[wr.NumSGE:]
		b.longest = max(b.longest, int(total))
		switch {
		case total > limits.maxLen && qp.transport == qpstate.UD:
			return fmt.Errorf("a datagram of %d bytes exceeds the port's MTU of %d; split it, or use RC", total, limits.maxLen)
		case total > limits.maxLen:
			return fmt.Errorf("a request of %d bytes exceeds the port's largest message, %d; split it", total, limits.maxLen)
		case limits.noReads && (incoming | placements).has(wr.Op):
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
		if q.pd.dev.quirks.NoUnsignaled {
			return fmt.Errorf("request %d of the batch: %w", i+1, q.pd.dev.lacks("unsignaled sends; drop Unsignaled"))
		}
		run++
		if run >= q.depth {
			return fmt.Errorf("request %d of the batch: %w: only a completion frees the send queue, which would be stuck for good; signal at least one in every %d", i+1, ErrUnsignaled, q.depth)
		}
	}
	return nil
}

// checkDestinations refuses a batch with an AH that is closed, or is for another port than the QP's.
func (b *sendBatch) checkDestinations() error {
	port := b.queue.limits.port
	b.earlierAHs = append(b.earlierAHs, b.ah)
	for _, a := range b.earlierAHs {
		if a.addr.Port != port {
			return fmt.Errorf("the destination's AH is for port %d, but the QP is on port %d", a.addr.Port, port)
		}
		if a.closed.Load() {
			return fmt.Errorf("a request of the batch cannot be used: %w", kindAH.closed())
		}
	}
	return nil
}

// acquireGuards acquires all of the batch's guards, or none.
func (b *sendBatch) acquireGuards() error {
	for i, g := range b.guards {
		if !g.acquire() {
			for _, acquired := range b.guards[:i] {
				acquired.release()
			}
			return fmt.Errorf("a request of the batch cannot be used: %w", g.kind.closed())
		}
	}
	return nil
}

func (b *sendBatch) releaseGuards() {
	for _, g := range b.guards {
		g.release()
	}
}

// finishPost takes the driver's answer to a post, unlocks the queue and empties the batch.
func (b *sendBatch) finishPost(posted int, err error) error {
	q := b.queue
	q.unsignaled = unsignaledAfter(q.unsignaled, b.list.WRs[:posted])
	b.undoWindowRequests(posted)
	q.mu.Unlock()
	b.releaseGuards()
	b.withdrawBinds(posted)
	if err != nil {
		return b.postFailed(posted, err)
	}
	b.reset()
	return nil
}

// refuse empties the batch with nothing posted, and returns Post's error.
func (b *sendBatch) refuse(reason error) error {
	defer b.Discard()
	return refusedPost(opPostSend, len(b.list.WRs), reason)
}

func (b *sendBatch) refuseNotReady() error {
	if b.holdsRest() {
		return refusedForRest(opPostSend, len(b.list.WRs))
	}
	return b.refuse(b.checkUsable())
}

// PostAndPoll is Post and then Poll of the QP's send CQ, with one lock and one call into C. An error
// that is no *PostError comes from the poll, and all the requests were posted.
func (b *sendBatch) PostAndPoll(done []Completion) (int, error) {
	if !b.isReady() {
		return 0, b.refuseNotReady()
	}
	if len(done) == 0 {
		return 0, b.refuse(errors.Unwrap(errNoRoom))
	}
	q := b.queue
	cq := q.cq
	if !cq.mu.TryLock() {
		cq.mu.Lock()
	}
	if !q.usesCQLock || cq.slow || !b.canPostFast(q) {
		return b.postAndPollSlow(done)
	}
	// The CQ's lock protects the queue too, and the CQ has no QP with counted slots, so no sendSlots
	// stands in front of the driver.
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
		return 0, b.postFailed(posted, err)
	}
	b.countUnsignaled(q)
	cq.mu.Unlock()
	b.truncate()
	if polled > 0 {
		return polled, nil
	}
	return 0, cq.pollError(err)
}

// postAndPollSlow is the slow path of PostAndPoll. The caller has locked the CQ, and this unlocks it.
// If the next call could take the fast path, it puts the queue under the CQ's lock for that.
func (b *sendBatch) postAndPollSlow(done []Completion) (int, error) {
	q := b.queue
	fastNextTime := !q.cq.slow && b.needsNoCheck(flagUnsignaled)
	q.cq.mu.Unlock()
	if err := b.Post(); err != nil {
		return 0, err
	}
	if fastNextTime {
		q.mu.Lock()
		q.setUsesCQLock(true)
		q.mu.Unlock()
	}
	return q.cq.Poll(done)
}

// Stage 3: a full queue.

// postFailed returns the error of a post of which the driver took only the first requests.
// If the queue was full, the batch keeps the others. Otherwise it is emptied.
func (b *sendBatch) postFailed(posted int, err error) error {
	failure := &PostError{Posted: posted, Total: len(b.list.WRs), Err: b.queue.postError(opPostSend, err)}
	if errors.Is(failure, ErrQueueFull) {
		b.dropPosted(posted)
	} else {
		b.reset()
	}
	return failure
}

// dropPosted removes the posted requests from the batch, with the MRs, AHs and windows that only
// they use, since the caller may now close those. The other requests stay for PostRest.
func (b *sendBatch) dropPosted(posted int) {
	l := &b.list
	postedSGEs := 0
	for i := range posted {
		postedSGEs += int(l.WRs[i].NumSGE)
	}
	l.SGEs = b.keepRest(len(l.WRs), l.SGEs, postedSGEs)
	l.WRs = slices.Delete(l.WRs, 0, posted)
	l.Linked = 0
	b.earlierAHs = stillUsed(b.earlierAHs, l.WRs, func(a *AH, wr *driver.SendWR) bool {
		handle, _, _ := wr.Destination()
		return a.handle == handle
	})
	b.windowRequests = slices.DeleteFunc(b.windowRequests, func(r windowRequest) bool { return r.position < posted })

	// The guards do not say which request they are for, so their list is made anew.
	clear(b.guards)
	b.guards = b.guards[:0]
	for i := range b.windowRequests {
		r := &b.windowRequests[i]
		r.position -= posted
		if r.isBind() {
			b.guards = append(b.guards, &r.mw.guard, &r.mr.guard)
		}
	}
	for _, mr := range b.earlierMRs {
		if mr.origin == borrowed {
			b.guards = append(b.guards, &mr.guard) // it may be sent inline
		}
	}
}

// PostRest posts the requests that the last Post or PostRest left because the queue was full.
// It fails as Post does, so it may have to be called again. With nothing left it does nothing.
func (b *sendBatch) PostRest() error {
	if b.holdsRest() {
		b.markReady()
		b.announceBinds()
	} else if b.isReady() && len(b.list.WRs) > 0 {
		return refusedPost(opPostSend, len(b.list.WRs), errNoRest)
	}
	return b.Post()
}

// Emptying a batch.

// Len returns the number of requests that have been added since the last Post.
func (b *sendBatch) Len() int {
	if b.holdsRest() {
		return 0
	}
	return len(b.list.WRs)
}

// Discard empties the batch without posting it. It also drops what a full queue has left.
func (b *sendBatch) Discard() {
	if b.checkUsable() != nil {
		b.detach()
		return
	}
	b.withdrawBinds(0)
	b.reset()
}

// truncate removes the requests. That is all that a batch without flags needs.
func (b *sendBatch) truncate() {
	b.firstSerial += uint64(len(b.list.WRs)) + 1
	b.list.WRs, b.list.SGEs = b.list.WRs[:0], b.list.SGEs[:0]
}

// reset empties any batch.
func (b *sendBatch) reset() {
	b.truncate()
	b.clearFlags()
	b.markReady()
	clear(b.earlierAHs)
	clear(b.guards)
	clear(b.windowRequests)
	b.earlierAHs = b.earlierAHs[:0]
	b.guards = b.guards[:0]
	b.windowRequests = b.windowRequests[:0]
}

// detach makes a copy of a batch drop the slices that it shares with its original, so that it
// cannot overwrite them. Post goes on refusing the copy.
func (b *sendBatch) detach() {
	*b = sendBatch{batchBase: batchBase{original: b.original, firstSerial: b.firstSerial + uint64(len(b.list.WRs)) + 1}}
}
