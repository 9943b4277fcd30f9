package soft

import (
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// maxLocalPayload bounds a packet within the process, and so how long one copy keeps a
// receive queue, a region and the garbage collector waiting.
const maxLocalPayload = 4 << 20

func (q *qp) mtu() mtu.MTU {
	if q.transport == qpstate.UD {
		return q.port.shape.MTU
	}
	return q.attr.PathMTU
}

// transmit sends the next packet of w, and reports false if it must wait.
func (q *qp) transmit(w *sendWQE) bool {
	p := q.address(w)
	peer, limit := qps.get(p.dest), uint32(maxLocalPayload)
	if peer == nil {
		limit = maxPayload
	}
	if q.dev.impaired.Load() || peer != nil && peer.dev.impaired.Load() {
		return q.transmitImpaired(w, p, peer, limit)
	}
	return q.deliver(w, p, peer, limit, loseNothing)
}

// loss is what a wire does to one exchange.
type loss uint8

const (
	loseNothing loss = iota
	losePacket
	loseReply
)

// deliver sends up to limit bytes of w in p, and reports false if it must wait for room.
func (q *qp) deliver(w *sendWQE, p *packet, peer *qp, limit uint32, lose loss) bool {
	sq := &q.sq
	pinned, ok := q.load(w, p, limit)
	if !ok {
		w.status = driver.LocalProtectionError
		return true
	}
	if q.loans != nil && p.last() {
		q.loans.sent.Store(w.loan + 1)
	}
	r, result := p.answer(verdictLost), sendDropped
	switch {
	case lose == losePacket, !q.port.sends(p.route):
	case peer != nil && lose == loseReply:
		peer.respond(p, &sq.after)
	case peer != nil:
		r = peer.respond(p, &sq.after)
	case p.dest != multicastQP:
		result = q.sendTo(blockOf(p.dest), p)
	case q.transport == qpstate.UD:
		result = q.multicast(p)
	}
	p.data = nil
	if pinned != nil {
		pinned.unpin()
	}
	if result == sendFull {
		q.waitForRoom()
		return false
	}
	sq.offset += p.size
	if p.last() {
		sq.sent, sq.offset = sq.sent+1, 0
		sq.counts[sentPackets] += uint64(packets(p.total, p.mtu))
	}
	if !p.fetches() {
		sq.counts[sentBytes] += uint64(p.size)
	}
	switch {
	case q.transport != qpstate.RC:
		w.done = p.last()
		q.stopWaiting()
	case result != sendQueued:
		q.handleReply(w, &r, nil)
	}
	return true
}

// address fills in the header of the next packet of w.
func (q *qp) address(w *sendWQE) *packet {
	sq := &q.sq
	p := &sq.packet
	// Field by field, since copying a struct that was just built stalls the processor.
	p.request = request{}
	p.dest, p.src, p.epoch, p.psn = uint32(q.attr.DestQPNum), q.num, sq.epoch, w.psn
	p.total, p.offset, p.imm = uint32(w.total), sq.offset, w.Imm
	p.op, p.flags, p.transport, p.mtu = w.Op, w.Flags, uint8(q.transport), q.mtu()
	p.route = &q.route
	switch {
	case q.transport == qpstate.UD:
		_, p.dest, p.key = w.Destination()
		const controlled = 1 << 31 // such a key stands for the QP's own
		p.dest &= multicastQP
		if p.key&controlled != 0 {
			p.key = uint32(q.attr.QKey)
		}
		sq.route, p.route = w.to.route, &sq.route
		sq.route.pkey = q.route.pkey
	case isAtomic(w.Op):
		p.addr, p.key, p.operand, p.swap = w.Atomic()
	default:
		p.addr, p.key = w.Remote()
	}
	return p
}

// load gives p up to limit bytes of w's memory, and returns the region to unpin, if any.
func (q *qp) load(w *sendWQE, p *packet, limit uint32) (pinned *region, ok bool) {
	switch {
	case p.total == 0 || isAtomic(w.Op):
		return nil, true
	case w.Flags&driver.Inline != 0:
		p.size = min(p.total-p.offset, limit)
		p.data = w.inline[p.offset:][:p.size]
		return nil, true
	case q.transport == qpstate.UD && w.count > 1:
		// A datagram is one packet, lest another sender's come between its parts.
		if q.sq.datagram == nil {
			q.sq.datagram = make([]byte, mtu.MTU4096.Bytes())
		}
		p.size, p.data = p.total, q.sq.datagram[:p.total]
		return nil, w.gather(q.pd, p.data)
	}
	sge := w.from(p.offset)
	// The whole buffer is checked, so that none of a bad one is sent.
	p.data, pinned = q.pd.pin(sge.LKey, sge.Addr, uint64(sge.Len), q.localRights(w.Op))
	if pinned != nil {
		p.size = min(sge.Len, limit)
		p.data = p.data[:p.size]
		if w.Op == driver.OpRead {
			q.pd.writing(p.data)
		}
	}
	return pinned, pinned != nil
}

// sendTo sends a packet to the process that holds a block.
func (q *qp) sendTo(to block, p *packet) sendResult {
	sq := &q.sq
	if sq.link == nil || sq.link.to != to {
		sq.link = q.node.linkTo(to)
		if sq.link == nil {
			return sendDropped
		}
	}
	return sq.link.send(q, p)
}

// linkClosed deals with the end of the process that l led to.
func (q *qp) linkClosed(l *link) {
	sq := &q.sq
	sq.mu.Lock()
	if sq.queuedOn == l {
		sq.queuedOn = nil
	}
	if sq.link == l {
		sq.link = nil
		if q.transport == qpstate.RC && (sq.sent > 0 || sq.offset > 0) {
			q.lost()
		}
	}
	q.pumpAndUnlock()
}
