package soft

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// fault is a way for a request to fail at the responder.
type fault struct {
	requester driver.Status
	receive   driver.Status    // for the receive that the request had taken
	event     driver.EventType // raised if it had taken none
	// local faults are the receiver's own, and fail an unreliable QP too.
	local bool
}

var (
	invalidRequest = fault{driver.RemoteInvalidRequest, driver.RemoteInvalidRequest, driver.EventQPRequestError, false}
	accessDenied   = fault{driver.RemoteAccessError, driver.LocalAccessError, driver.EventQPAccessError, false}
	shortReceive   = fault{driver.RemoteInvalidRequest, driver.LocalLengthError, driver.EventQPFatal, true}
	badReceive     = fault{driver.RemoteOperationError, driver.LocalProtectionError, driver.EventQPFatal, true}
)

func (q *qp) refuse(p *packet, f fault, after *aftermath) reply {
	if q.transport != qpstate.RC && !f.local {
		return p.answer(verdictLost)
	}
	if q.rq.holding {
		q.completeReceive(driver.Outcome{Status: f.receive}, false, after)
	} else {
		raise(q.onEvent, f.event)
	}
	if q.dev.nic.iwarp {
		return q.terminate(p, after)
	}
	q.enterError(after)
	after.broken = append(after.broken, q)
	return p.answerWith(verdictRefused, uint64(f.requester))
}

func (q *qp) noReceive(p *packet, after *aftermath) reply {
	if q.dev.nic.iwarp {
		return q.terminate(p, after)
	}
	if q.transport == qpstate.RC {
		q.rq.counts[sentRNR]++
	}
	return p.answerWith(verdictNotReady, uint64(q.attr.MinRNRTimer))
}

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

// execute carries out a packet of a connection.
func (q *qp) execute(p *packet, after *aftermath) reply {
	need := remoteRight(p.op)
	if !q.attr.Access.Has(need) || p.fetches() && q.attr.MaxDestReadAtomic == 0 || isAtomic(p.op) && !q.dev.features.Atomics {
		return q.refuse(p, invalidRequest, after)
	}
	size := uint32(p.mtu.Bytes())
	// A write takes its receive only with its last MTU of data.
	if (need == 0 || p.op == driver.OpWriteImm && p.total <= size) && !q.holdReceive() {
		return q.noReceive(p, after)
	}
	if p.mtu != q.attr.PathMTU && p.total > min(size, uint32(q.attr.PathMTU.Bytes())) {
		return q.refuse(p, invalidRequest, after)
	}
	if need == 0 {
		return q.receive(p, after)
	}
	var t target
	if !t.find(q, p, need) {
		return q.refuse(p, accessDenied, after)
	}
	defer t.release()
	switch {
	case q.loans != nil && p.op != driver.OpRead:
		return q.changeStrictly(p, t.memory, after)
	case isWrite(p.op):
		return q.write(p, t.memory, after)
	}
	return q.serveFetch(p, t.memory, after)
}

// changeStrictly carries out a write or atomic on a strict device.
func (q *qp) changeStrictly(p *packet, memory []byte, after *aftermath) reply {
	q.loans.settleAnswered(q.loans.sent.Load())
	q.pd.writing(memory)
	defer q.pd.writing(memory)
	if isWrite(p.op) {
		return q.write(p, memory, after)
	}
	return q.serveFetch(p, memory, after)
}

// serveFetch carries out a read or atomic on the memory that it names.
func (q *qp) serveFetch(p *packet, memory []byte, after *aftermath) reply {
	if p.op == driver.OpRead {
		copyFromTarget(p.data, memory[p.offset:][:p.size])
		q.rq.counts[sentBytes] += uint64(p.size)
		r := p.answer(verdictData)
		r.size = p.size
		return r
	}
	word := unsafe.Pointer(&memory[0])
	if uintptr(word)%atomicSize != 0 {
		return q.refuse(p, invalidRequest, after)
	}
	return p.answerWith(verdictData, applyAtomic((*uint64)(word), p))
}

// before returns the part of p's data that lies before an offset in its message.
func (p *packet) before(offset uint32) []byte {
	return p.data[:min(p.size, max(offset, p.offset)-p.offset)]
}

func (q *qp) write(p *packet, target []byte, after *aftermath) reply {
	target = target[p.offset:]
	if p.op == driver.OpWriteImm {
		early := p.before((packets(p.total, p.mtu) - 1) * uint32(p.mtu.Bytes()))
		if (p.last() || len(early) < len(p.data)) && !q.holdReceive() {
			copyToTarget(target, early)
			return q.noReceive(p, after)
		}
	}
	// Programs poll the end of a buffer to learn that all of it has come.
	body := max(0, len(p.data)-atomicSize)
	copyToTarget(target, p.data[:body])
	orderStores()
	copyToTarget(target[body:], p.data[body:])
	switch {
	case !p.last():
		return p.answer(verdictMore)
	case p.op == driver.OpWriteImm:
		q.delivered(p, driver.Outcome{Op: driver.DoneRecvWriteImm, Len: p.total}, after)
	}
	return p.answer(verdictAck)
}

// orderStores lets no later store be seen before an earlier one, which amd64 never does.
func orderStores() {
	if runtime.GOARCH != "amd64" {
		var barrier atomic.Int32
		barrier.Store(1)
		barrier.Load()
	}
}

// receive puts a packet of a send into the receive that is held.
func (q *qp) receive(p *packet, after *aftermath) reply {
	wqe, data := &q.rq.wqe, p.data
	if uint64(p.total) > wqe.total {
		// A real device finds out at the first MTU of data that does not fit.
		size := uint32(p.mtu.Bytes())
		data = p.before(uint32(wqe.total) / size * size)
	}
	switch {
	case !q.fillReceive(p.offset, data):
		return q.refuse(p, badReceive, after)
	case len(data) < len(p.data):
		return q.refuse(p, shortReceive, after)
	case !p.last():
		return p.answer(verdictMore)
	}
	outcome := driver.Outcome{Op: driver.DoneRecv, Len: p.total}
	if p.op == driver.OpSendInvalidate {
		if !q.invalidate(p.imm, true) {
			q.refuse(p, invalidRequest, after)
			return p.answer(verdictAck) // the send itself has arrived
		}
		outcome.Flags, outcome.Imm = driver.HasInvalidated, p.imm
	}
	q.delivered(p, outcome, after)
	return p.answer(verdictAck)
}

// fillReceive copies data into the receive that is held, and reports whether it could.
func (q *qp) fillReceive(offset uint32, data []byte) bool {
	if q.loans != nil {
		q.loans.landing(offset, data)
	}
	return q.rq.wqe.fill(q.receives().pd, offset, data)
}

const (
	transportHeaders = 12 + 8 + 4 // the BTH, DETH and ICRC of a datagram
	udpHeader        = 8
)

func (q *qp) receiveDatagram(p *packet, after *aftermath) {
	if !q.holdReceive() {
		return
	}
	wqe, r := &q.rq.wqe, p.route
	outcome := driver.Outcome{
		Op: driver.DoneRecv, Len: ah.GRHLen + p.total, SourceQPNum: p.src,
		PKeyIndex: q.attr.PKeyIndex, SourceLID: uint16(r.sourceLID), ServiceLevel: uint8(r.serviceLevel),
	}
	if uint64(outcome.Len) > wqe.total {
		q.refuse(p, shortReceive, after)
		return
	}
	var room [ah.GRHLen]byte
	var header []byte
	if r.global != 0 {
		outcome.Flags, header = driver.HasGRH, room[:]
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
		q.refuse(p, badReceive, after)
		return
	}
	q.delivered(p, outcome, after)
}

// delivered completes the receive that a message has filled.
func (q *qp) delivered(p *packet, outcome driver.Outcome, after *aftermath) {
	if hasImm(p.op) {
		outcome.Flags, outcome.Imm = outcome.Flags|driver.HasImm, p.imm
	}
	q.rq.counts[received]++
	if !q.completeReceive(outcome, p.flags&driver.Solicited != 0, after) {
		q.overran(after)
		after.broken = append(after.broken, q)
	}
}
