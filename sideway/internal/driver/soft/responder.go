package soft

// This file is the receive half of a QP, which the specification calls the responder. It runs on
// the sender's goroutine, or for another process on the goroutine that reads the link, under the
// lock of the receive queue:
//
//  1. respond drops a packet that is not addressed to this QP.
//  2. executeInOrder checks the PSN, and answers a duplicate without executing it again.
//  3. execute checks the rights and keys, and copies the data.
//  4. completeMessage completes the receive, if the message took one.
//
// A request that fails a check goes to refuse, which moves the QP to ERR.

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// responder is the receive half of a QP.
type responder struct {
	mu     sync.Mutex
	posted postedReceives
	// wqe is the receive that is being filled, while holding is set. If its message is dropped, the next
	// message gets it.
	wqe     recvWQE
	holding bool
	// flushing is set if the last receive was flushed.
	flushing bool

	// psn is the first PSN of the message that is expected or under way.
	psn uint32
	// offset is how many bytes of that message have arrived.
	offset uint32
	// gotPacket is set by the first packet after RESET.
	gotPacket bool

	// history has the last reads and atomics, to answer them again if the reply was lost.
	history fifo[pastResponse]
	counts  counts
}

// pastResponse is what the responder remembers of a read or atomic.
type pastResponse struct {
	psn uint32
	old uint64
}

func (q *qp) resetResponder() {
	rq := &q.rq
	if rq.holding && q.srq != nil {
		q.srq.posted.slots.used.Add(-1)
	}
	rq.posted = postedReceives{pd: q.pd, maxWR: q.capacity.MaxRecvWR, maxSGE: q.capacity.MaxRecvSGE, slots: new(slots)}
	rq.history = fifo[pastResponse]{}
	rq.holding = false
	rq.gotPacket = false
	rq.psn = 0
	rq.offset = 0
	rq.flushing = false
}

// respond executes a packet. Only an RC requester looks at the reply.
func (q *qp) respond(p *packet, deferred *deferredWork) reply {
	rq := &q.rq
	rq.mu.Lock()
	defer rq.mu.Unlock()
	if !q.isAddressedBy(p) {
		if q.connection != nil && q.state() == qpstate.Init {
			return q.terminate(p, deferred) // on iWARP, data has overtaken the reply to our request
		}
		return p.answer(replyLost)
	}
	if p.last() {
		rq.counts[receivedPackets] += uint64(packets(p.total, p.mtu))
	}
	if !p.isReadOrAtomic() {
		rq.counts[receivedBytes] += uint64(p.size)
	}
	if q.transport == qpstate.UD {
		q.receiveDatagram(p, deferred)
		return p.answer(replyAck)
	}
	if !rq.gotPacket {
		rq.gotPacket = true
		if q.state() == qpstate.RTR {
			raise(q.onEvent, driver.EventCommEstablished)
		}
	}
	r := q.executeInOrder(p, deferred)
	if uint32(q.attr.DestQPNum) != p.src {
		return p.answer(replyLost) // the reply goes to another QP
	}
	return r
}

// isAddressedBy reports whether the QP's state, addresses and keys let a packet in.
func (q *qp) isAddressedBy(p *packet) bool {
	state := q.state()
	r := p.route
	if state == qpstate.Reset || state == qpstate.Init || state == qpstate.Err || p.transport != uint8(q.transport) ||
		!q.port.onSameNetwork(r) || p.dest != multicastQP && !q.port.isDestination(r) || !samePartition(r.pkey, q.route.pkey) {
		return false
	}
	if q.transport == qpstate.UD {
		return p.key == uint32(q.attr.QKey) && int(p.total) <= q.mtu().Bytes()
	}
	back := &q.route
	return r.sourceLID == back.destLID &&
		(r.global == 0 || back.global == 0 || r.source == back.dest && r.dest == back.source && r.gidType == back.gidType)
}

// samePartition reports whether two P_Keys may talk: they name one valid partition, and at least one is a
// full member.
func samePartition(a, b uint16) bool {
	return (a^b)&^fullMember == 0 && a&^fullMember != 0 && (a|b)&fullMember != 0
}

// executeInOrder executes a packet of RC or UC if it is the next one expected.
func (q *qp) executeInOrder(p *packet, deferred *deferredWork) reply {
	rq := &q.rq
	if p.offset == 0 && (p.psn == rq.psn || q.transport == qpstate.UC) {
		// A message starts, or starts again.
		rq.psn = p.psn
		rq.offset = 0
	}
	if q.transport == qpstate.RC && psnBefore(p.psn, rq.psn) {
		rq.counts[duplicates]++
		return q.answerDuplicate(p, deferred)
	}
	if p.psn != rq.psn || p.offset != rq.offset {
		rq.counts[outOfSequence]++
		return p.answer(replyLost)
	}
	r := q.execute(p, deferred)
	switch {
	case r.kind > replyData: // the message was not accepted
		rq.offset = 0
	case p.last():
		if p.isReadOrAtomic() {
			q.rememberResponse(p.psn, r.value)
		}
		rq.psn = (p.psn + packets(p.total, p.mtu)) & psnMask
		rq.offset = 0
	default:
		rq.offset += p.size
	}
	return r
}

func (q *qp) rememberResponse(psn uint32, old uint64) {
	history := &q.rq.history
	for history.len >= int(q.attr.MaxDestReadAtomic) {
		history.pop()
	}
	*history.push() = pastResponse{psn, old}
}

// answerDuplicate answers a packet that was executed before. Only a read is executed again.
func (q *qp) answerDuplicate(p *packet, deferred *deferredWork) reply {
	rq := &q.rq
	switch {
	case !p.isReadOrAtomic() && !p.last():
		return p.answer(replyMore)
	case !p.isReadOrAtomic():
		return p.answerWith(replyDuplicate, uint64(rq.psn))
	}
	for i := range rq.history.len {
		past := rq.history.at(i)
		switch {
		case past.psn != p.psn:
		case p.op == driver.OpRead:
			return q.execute(p, deferred)
		default:
			return p.answerWith(replyData, past.old)
		}
	}
	return p.answer(replyLost)
}

// receives returns the queue that the QP takes its receives from.
func (q *qp) receives() *postedReceives {
	if q.srq != nil {
		return &q.srq.posted
	}
	return &q.rq.posted
}

// holdReceive takes the next receive, unless the responder holds one already. It reports whether there is one
// to fill.
func (q *qp) holdReceive() bool {
	rq := &q.rq
	switch {
	case rq.holding:
	case q.srq != nil:
		rq.holding = q.srq.take(&rq.wqe)
	default:
		rq.holding = rq.posted.take(&rq.wqe)
	}
	return q.rq.holding
}

// completeReceive completes the receive that is held, and reports false if the CQ overran.
func (q *qp) completeReceive(outcome driver.Outcome, solicited bool, deferred *deferredWork) bool {
	q.rq.holding = false
	outcome.QPNum = q.num
	if q.tracker != nil {
		q.scrambleReceived(outcome)
	}
	e := entry{Completion: driver.Completion{ID: q.rq.wqe.id, Outcome: outcome}, queue: q.receives().slots, frees: 1, receive: true}
	return q.recvCQ.add(&e, solicited, deferred)
}

func (q *qp) flushReceives(deferred *deferredWork) {
	for rq := &q.rq; rq.holding || rq.posted.take(&rq.wqe); {
		q.completeReceive(driver.Outcome{Status: driver.Flushed}, false, deferred)
		rq.flushing = true
	}
}

// failOnOverrun moves a QP to ERR because its CQ had no room for a completion. The caller holds rq.mu.
func (q *qp) failOnOverrun(deferred *deferredWork) {
	if q.state() != qpstate.Err {
		raise(q.onEvent, driver.EventQPFatal)
	}
	q.enterError(deferred)
}

// fault is a way for a request to fail at the responder, and what each side then sees.
type fault struct {
	// requester is the status of the sender's completion.
	requester driver.Status
	// receive is the status of the receive, if the request has taken one.
	receive driver.Status
	// event is raised if it has taken none.
	event driver.EventType
	// local is set if the receiver itself is at fault. Such a fault fails a UC or UD QP too.
	local bool
}

var (
	invalidRequest = fault{driver.RemoteInvalidRequest, driver.RemoteInvalidRequest, driver.EventQPRequestError, false}
	accessDenied   = fault{driver.RemoteAccessError, driver.LocalAccessError, driver.EventQPAccessError, false}
	shortReceive   = fault{driver.RemoteInvalidRequest, driver.LocalLengthError, driver.EventQPFatal, true}
	badReceive     = fault{driver.RemoteOperationError, driver.LocalProtectionError, driver.EventQPFatal, true}
)

// refuse fails a request. A UC or UD QP only drops the packet, unless the fault is local.
func (q *qp) refuse(p *packet, f fault, deferred *deferredWork) reply {
	if q.transport != qpstate.RC && !f.local {
		return p.answer(replyLost)
	}
	if q.dev.nic.iwarp && f == badReceive {
		f.receive = driver.GeneralError // siw says no more than that
	}
	if q.rq.holding {
		q.completeReceive(driver.Outcome{Status: f.receive}, false, deferred)
	} else {
		raise(q.onEvent, f.event)
	}
	if q.dev.nic.iwarp {
		return q.terminate(p, deferred)
	}
	q.enterError(deferred)
	deferred.failed = append(deferred.failed, q)
	return p.answerWith(replyNAK, uint64(f.requester))
}

// noReceive answers a packet that needs a receive and finds none.
func (q *qp) noReceive(p *packet, deferred *deferredWork) reply {
	if q.dev.nic.iwarp {
		return q.terminate(p, deferred)
	}
	if q.transport == qpstate.RC {
		q.rq.counts[sentRNR]++
	}
	return p.answerWith(replyRNR, uint64(q.attr.MinRNRTimer))
}

// remoteRight returns the access that an operation needs at the responder. It is 0 for a send.
func remoteRight(op driver.SendOp) qpstate.Access {
	switch {
	case isWrite(op):
		return qpstate.RemoteWrite
	case op == driver.OpRead:
		return qpstate.RemoteRead
	case isAtomic(op):
		return qpstate.RemoteAtomic
	}
	return 0
}

// execute carries out a packet of RC or UC.
func (q *qp) execute(p *packet, deferred *deferredWork) reply {
	if isPlacement(p.op) {
		return q.executePlacement(p, deferred)
	}
	need := remoteRight(p.op)
	if !q.attr.Access.Has(need) || p.isReadOrAtomic() && q.attr.MaxDestReadAtomic == 0 || isAtomic(p.op) && !q.dev.features.Atomics {
		return q.refuse(p, invalidRequest, deferred)
	}
	size := uint32(p.mtu.Bytes())
	// A send takes its receive at once. A write with immediate data takes it with its last MTU of data.
	if (need == 0 || p.op == driver.OpWriteImm && p.total <= size) && !q.holdReceive() {
		return q.noReceive(p, deferred)
	}
	if p.mtu != q.attr.PathMTU && p.total > min(size, uint32(q.attr.PathMTU.Bytes())) {
		return q.refuse(p, invalidRequest, deferred)
	}
	if need == 0 {
		return q.receive(p, deferred)
	}
	var t target
	if !t.find(q, p, need) {
		return q.refuse(p, accessDenied, deferred)
	}
	defer t.release()
	switch {
	case q.tracker != nil && p.op != driver.OpRead:
		return q.executeTracked(p, t.memory, deferred)
	case isWrite(p.op):
		return q.write(p, t.memory, deferred)
	}
	return q.executeReadOrAtomic(p, t.memory, deferred)
}

// executeTracked carries out a write or atomic on a strict device, which must know of the change.
func (q *qp) executeTracked(p *packet, memory []byte, deferred *deferredWork) reply {
	q.tracker.releaseAnswered(q.tracker.sent.Load())
	q.pd.logWrite(memory)
	defer q.pd.logWrite(memory)
	if isWrite(p.op) {
		return q.write(p, memory, deferred)
	}
	return q.executeReadOrAtomic(p, memory, deferred)
}

// executeReadOrAtomic carries out a read or atomic on the memory that it names.
func (q *qp) executeReadOrAtomic(p *packet, memory []byte, deferred *deferredWork) reply {
	if p.op == driver.OpRead {
		copyFromTarget(p.data, memory[p.offset:][:p.size])
		q.rq.counts[sentBytes] += uint64(p.size)
		r := p.answer(replyData)
		r.size = p.size
		return r
	}
	word := unsafe.Pointer(&memory[0])
	if uintptr(word)%atomicSize != 0 {
		return q.refuse(p, invalidRequest, deferred)
	}
	return p.answerWith(replyData, applyAtomic((*uint64)(word), p))
}

// before returns the part of p's data that lies before an offset in its message.
func (p *packet) before(offset uint32) []byte {
	return p.data[:min(p.size, max(offset, p.offset)-p.offset)]
}

func (q *qp) write(p *packet, target []byte, deferred *deferredWork) reply {
	target = target[p.offset:]
	if p.op == driver.OpWriteImm {
		early := p.before((packets(p.total, p.mtu) - 1) * uint32(p.mtu.Bytes()))
		if (p.last() || len(early) < len(p.data)) && !q.holdReceive() {
			copyToTarget(target, early)
			return q.noReceive(p, deferred)
		}
	}
	// Programs poll the end of a buffer to learn that all of it has come.
	body := max(0, len(p.data)-atomicSize)
	copyToTarget(target, p.data[:body])
	orderStores()
	copyToTarget(target[body:], p.data[body:])
	switch {
	case !p.last():
		return p.answer(replyMore)
	case p.op == driver.OpWriteImm:
		q.completeMessage(p, driver.Outcome{Op: driver.DoneRecvWriteImm, Len: p.total}, deferred)
	}
	return p.answer(replyAck)
}

// orderStores keeps later stores from being seen before earlier ones. On amd64 that always holds.
func orderStores() {
	if runtime.GOARCH != "amd64" {
		var barrier atomic.Int32
		barrier.Store(1)
		barrier.Load()
	}
}

// receive puts a packet of a send into the receive that is held.
func (q *qp) receive(p *packet, deferred *deferredWork) reply {
	wqe := &q.rq.wqe
	data := p.data
	if uint64(p.total) > wqe.total {
		if q.dev.nic.iwarp { // whose segments can be far longer than the MTU
			return q.refuse(p, shortReceive, deferred)
		}
		// A real device finds out at the first MTU of data that does not fit.
		size := uint32(p.mtu.Bytes())
		data = p.before(uint32(wqe.total) / size * size)
	}
	switch {
	case !q.fillReceive(p.offset, data):
		return q.refuse(p, badReceive, deferred)
	case len(data) < len(p.data):
		return q.refuse(p, shortReceive, deferred)
	case !p.last():
		return p.answer(replyMore)
	}
	outcome := driver.Outcome{Op: driver.DoneRecv, Len: p.total}
	if p.op == driver.OpSendInvalidate {
		if !q.invalidate(p.imm, true) {
			q.refuse(p, invalidRequest, deferred)
			return p.answer(replyAck) // the send itself has arrived
		}
		outcome.Flags = driver.HasInvalidated
		outcome.Imm = p.imm
	}
	q.completeMessage(p, outcome, deferred)
	return p.answer(replyAck)
}

// fillReceive copies data into the receive that is held, and reports whether it could.
func (q *qp) fillReceive(offset uint32, data []byte) bool {
	if q.tracker != nil {
		q.tracker.keepReceived(offset, data)
	}
	return q.rq.wqe.fill(q.receives().pd, offset, data)
}

const (
	transportHeaders = 12 + 8 + 4 // the BTH, DETH and ICRC of a datagram
	udpHeader        = 8
)

func (q *qp) receiveDatagram(p *packet, deferred *deferredWork) {
	if !q.holdReceive() {
		return
	}
	wqe := &q.rq.wqe
	r := p.route
	outcome := driver.Outcome{
		Op: driver.DoneRecv, Len: ah.GRHLen + p.total, SourceQPNum: p.src,
		PKeyIndex: q.attr.PKeyIndex, SourceLID: uint16(r.sourceLID), ServiceLevel: uint8(r.serviceLevel),
	}
	if uint64(outcome.Len) > wqe.total {
		q.refuse(p, shortReceive, deferred)
		return
	}
	var room [ah.GRHLen]byte
	var header []byte
	if r.global != 0 {
		outcome.Flags = driver.HasGRH
		header = room[:]
		length := transportHeaders + (p.total+3)&^3
		if hasImm(p.op) {
			length += 4
		}
		if r.gidType == gid.RoCEv2 {
			length += udpHeader
		}
		ah.GRH{
			Type: r.gidType, SourceGID: r.source, DestGID: r.dest, PayloadLength: uint16(length),
			TrafficClass: r.trafficClass, FlowLabel: r.flowLabel, HopLimit: r.hopLimit,
		}.Put(header)
	}
	if !q.fillReceive(0, header) || !q.fillReceive(ah.GRHLen, p.data) {
		q.refuse(p, badReceive, deferred)
		return
	}
	q.completeMessage(p, outcome, deferred)
}

// completeMessage completes the receive of a message that has arrived whole.
func (q *qp) completeMessage(p *packet, outcome driver.Outcome, deferred *deferredWork) {
	if hasImm(p.op) {
		outcome.Flags = outcome.Flags | driver.HasImm
		outcome.Imm = p.imm
	}
	q.rq.counts[received]++
	if !q.completeReceive(outcome, p.flags&driver.Solicited != 0, deferred) {
		q.failOnOverrun(deferred)
		deferred.failed = append(deferred.failed, q)
	}
}
