package soft

import (
	"sync"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// responder is the receive half of a QP.
type responder struct {
	mu     sync.Mutex
	posted postedReceives
	// wqe is the receive being filled, if holding. It outlasts a message that is dropped.
	wqe      recvWQE
	holding  bool
	flushing bool // the last receive was flushed

	psn    uint32 // of the message expected, or under way
	offset uint32 // bytes of it taken
	heard  bool   // a packet, since RESET

	// history has the last reads and atomics, to answer them again if the reply was lost.
	history fifo[fetched]
	counts  counts
}

type fetched struct {
	psn uint32
	old uint64
}

func (q *qp) resetResponder() {
	rq := &q.rq
	if rq.holding && q.srq != nil {
		q.srq.posted.slots.used.Add(-1)
	}
	rq.posted = postedReceives{pd: q.pd, maxWR: q.capacity.MaxRecvWR, maxSGE: q.capacity.MaxRecvSGE, slots: new(slots)}
	rq.history = fifo[fetched]{}
	rq.holding, rq.heard, rq.psn, rq.offset = false, false, 0, 0
	rq.flushing = false
}

// respond executes a packet. Only an RC requester looks at the reply.
func (q *qp) respond(p *packet, after *aftermath) reply {
	rq := &q.rq
	rq.mu.Lock()
	defer rq.mu.Unlock()
	if !q.admits(p) {
		if q.connection != nil && q.state() == qpstate.Init {
			return q.terminate(p, after) // on iWARP, data has overtaken the reply to our request
		}
		return p.answer(verdictLost)
	}
	if p.last() {
		rq.counts[receivedPackets] += uint64(packets(p.total, p.mtu))
	}
	if !p.fetches() {
		rq.counts[receivedBytes] += uint64(p.size)
	}
	if q.transport == qpstate.UD {
		q.receiveDatagram(p, after)
		return p.answer(verdictAck)
	}
	if !rq.heard {
		rq.heard = true
		if q.state() == qpstate.RTR {
			raise(q.onEvent, driver.EventCommEstablished)
		}
	}
	r := q.sequence(p, after)
	if uint32(q.attr.DestQPNum) != p.src {
		return p.answer(verdictLost) // the reply goes to another QP
	}
	return r
}

// admits reports whether a packet gets as far as the QP.
func (q *qp) admits(p *packet) bool {
	state, r := q.state(), p.route
	if state == qpstate.Reset || state == qpstate.Init || state == qpstate.Err || p.transport != uint8(q.transport) ||
		!q.port.hears(r) || p.dest != multicastQP && !q.port.isDestination(r) || !samePartition(r.pkey, q.route.pkey) {
		return false
	}
	if q.transport == qpstate.UD {
		return p.key == uint32(q.attr.QKey) && int(p.total) <= q.mtu().Bytes()
	}
	back := &q.route
	return r.sourceLID == back.destLID &&
		(r.global == 0 || back.global == 0 || r.source == back.dest && r.dest == back.source && r.gidType == back.gidType)
}

func samePartition(a, b uint16) bool {
	return (a^b)&^fullMember == 0 && a&^fullMember != 0 && (a|b)&fullMember != 0
}

// sequence executes a packet of a connection if its turn has come.
func (q *qp) sequence(p *packet, after *aftermath) reply {
	rq := &q.rq
	if p.offset == 0 && (p.psn == rq.psn || q.transport == qpstate.UC) {
		rq.psn, rq.offset = p.psn, 0 // a message starts, or starts again
	}
	if q.transport == qpstate.RC && psnBefore(p.psn, rq.psn) {
		rq.counts[duplicates]++
		return q.repeat(p, after)
	}
	if p.psn != rq.psn || p.offset != rq.offset {
		rq.counts[outOfSequence]++
		return p.answer(verdictLost)
	}
	r := q.execute(p, after)
	switch {
	case r.verdict > verdictData:
		rq.offset = 0
	case p.last():
		if p.fetches() {
			q.remember(p.psn, r.value)
		}
		rq.psn, rq.offset = (p.psn+packets(p.total, p.mtu))&psnMask, 0
	default:
		rq.offset += p.size
	}
	return r
}

func (q *qp) remember(psn uint32, old uint64) {
	history := &q.rq.history
	for history.len >= int(q.attr.MaxDestReadAtomic) {
		history.pop()
	}
	*history.push() = fetched{psn, old}
}

// repeat answers a packet that was executed before. Only a read is executed again.
func (q *qp) repeat(p *packet, after *aftermath) reply {
	rq := &q.rq
	switch {
	case !p.fetches() && !p.last():
		return p.answer(verdictMore)
	case !p.fetches():
		return p.answerWith(verdictDuplicate, uint64(rq.psn))
	}
	for i := range rq.history.len {
		switch past := rq.history.at(i); {
		case past.psn != p.psn:
		case p.op == driver.OpRead:
			return q.execute(p, after)
		default:
			return p.answerWith(verdictData, past.old)
		}
	}
	return p.answer(verdictLost)
}

// receives returns the queue that the QP takes its receives from.
func (q *qp) receives() *postedReceives {
	if q.srq != nil {
		return &q.srq.posted
	}
	return &q.rq.posted
}

// holdReceive makes sure of a receive to fill, and reports whether there is one.
func (q *qp) holdReceive() bool {
	switch rq := &q.rq; {
	case rq.holding:
	case q.srq != nil:
		rq.holding = q.srq.take(&rq.wqe)
	default:
		rq.holding = rq.posted.take(&rq.wqe)
	}
	return q.rq.holding
}

// completeReceive reports false if the CQ overran.
func (q *qp) completeReceive(outcome driver.Outcome, solicited bool, after *aftermath) bool {
	q.rq.holding = false
	outcome.QPNum = q.num
	if q.loans != nil {
		q.hideReceived(outcome)
	}
	e := entry{Completion: driver.Completion{ID: q.rq.wqe.id, Outcome: outcome}, queue: q.receives().slots, frees: 1, receive: true}
	return q.recvCQ.add(&e, solicited, after)
}

func (q *qp) flushReceives(after *aftermath) {
	for rq := &q.rq; rq.holding || rq.posted.take(&rq.wqe); {
		q.completeReceive(driver.Outcome{Status: driver.Flushed}, false, after)
		rq.flushing = true
	}
}

// overran fails a QP whose completion was lost. The caller holds rq.mu.
func (q *qp) overran(after *aftermath) {
	if q.state() != qpstate.Err {
		raise(q.onEvent, driver.EventQPFatal)
	}
	q.enterError(after)
}
