package soft

import (
	"sync"
	"time"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type sendWQE struct {
	driver.SendWR
	scatter
	progress
	timing
	trackedAs uint32 // its number in the ledger, on a strict device
	inline    []byte
	to        *addressHandle // for UD
}

// progress is how far a request has come.
type progress struct {
	psn       uint32
	bytesRead uint32        // bytes of a read that have come back
	status    driver.Status // a failure, to report once all before it are complete
	done      bool

	hasPostTime, awaitsAck bool // on an impaired path
}

// requester is the send half of a QP. Of its wqes the first started have begun, and the
// first sent are out in this attempt.
type requester struct {
	mu            sync.Mutex
	wqes          fifo[sendWQE]
	started       int
	sent          int
	offset        uint32 // bytes out, of the next to send
	readsInFlight int    // reads and atomics among the started
	psn           uint32
	attempt       uint32 // the attempt
	slots         *slots
	unsignaled    int32 // finished since the last completion
	draining      bool
	flushing      bool // the last request was flushed

	timeouts   qpstate.RetryCount // since the last progress
	rnrRetries qpstate.RNRRetry
	wait       waitReason
	deadline   time.Time
	timer      *time.Timer

	link               *link // the last that was sent through
	waitingOn          *link // the last that had no room
	nextMulticastBlock block // a multicast has reached the processes below this

	packet   packet
	route    route  // of the datagram being sent
	datagram []byte // gathered from several buffers
	deferred deferredWork
	counts   counts
	pace     pacer
}

func (q *qp) resetRequester() {
	sq := &q.sq
	q.dropSends()
	sq.wqes, sq.slots, sq.link = fifo[sendWQE]{}, new(slots), nil
	sq.psn, sq.unsignaled, sq.flushing = 0, 0, false
}

// dropSends abandons whatever is under way, before the queue is emptied.
func (q *qp) dropSends() {
	sq := &q.sq
	q.stopWaiting()
	sq.pace.stop()
	if sq.waitingOn != nil {
		sq.waitingOn.forget(q)
		sq.waitingOn = nil
	}
	sq.attempt++
	sq.started, sq.sent, sq.offset, sq.readsInFlight, sq.nextMulticastBlock = 0, 0, 0, 0, 0
	sq.timeouts, sq.rnrRetries, sq.draining = 0, 0, false
}

// runSendQueue lets the send queue do what it can now.
func (q *qp) runSendQueue() {
	q.sq.mu.Lock()
	q.processSendsAndUnlock()
}

// processSendsAndUnlock is how every change to the send half ends.
func (q *qp) processSendsAndUnlock() {
	q.processSends()
	deferred := &q.sq.deferred
	if len(deferred.failed)+len(deferred.notify) == 0 {
		q.sq.mu.Unlock()
		return
	}
	var failed [2]*qp
	var notify [4]*cq
	mine := deferredWork{append(failed[:0], deferred.failed...), append(notify[:0], deferred.notify...)}
	deferred.reset()
	q.sq.mu.Unlock()
	mine.run()
}

func (q *qp) processSends() {
	sq := &q.sq
	for {
		q.retire()
		state := q.state()
		if state == qpstate.Err || state == qpstate.SQE {
			q.flushSends()
			return
		}
		if sq.draining && sq.started == 0 {
			sq.draining = false
			if q.attr.SQDAsyncNotify {
				raise(q.onEvent, driver.EventSQDrained)
			}
		}
		if sq.sent == sq.wqes.len || sq.wait >= waitAckTimeout || q.dev.holds.Load() > 0 {
			return
		}
		w := sq.wqes.at(sq.sent)
		if sq.sent == sq.started {
			if state != qpstate.RTS || !q.mayStart(w) {
				w.hasPostTime = false // it is ready for the wire only once it may start
				return
			}
			q.start(w)
		}
		switch {
		case w.status != driver.Success:
			if sq.sent > 0 {
				return
			}
		case isLocal(w.Op):
			sq.sent++
		case !q.transmit(w):
			return
		}
	}
}

func (q *qp) mayStart(w *sendWQE) bool {
	sq := &q.sq
	switch {
	case w.Op == driver.OpLocalInvalidate:
		return sq.started == 0
	case w.Flags&driver.Fence != 0 && sq.readsInFlight > 0:
		return false
	}
	return !isReadOrAtomic(w.Op) || sq.readsInFlight < int(q.attr.MaxReadAtomic)
}

// start does what is done only once for a request, however often it is sent.
func (q *qp) start(w *sendWQE) {
	sq := &q.sq
	sq.started++
	if isReadOrAtomic(w.Op) {
		sq.readsInFlight++
	}
	if w.Flags&driver.Fence != 0 && q.tracker != nil {
		q.tracker.releaseResults()
	}
	w.status = q.checkLocally(w)
	if w.status != driver.Success || isLocal(w.Op) {
		w.done = true
		return
	}
	w.psn = sq.psn
	sq.psn = (sq.psn + packets(uint32(w.total), q.mtu())) & psnMask
}

// checkLocally finds a request's local faults, and executes it if that is all there is to it.
func (q *qp) checkLocally(w *sendWQE) driver.Status {
	switch {
	case w.Op == driver.OpBind && !q.bind(&w.Bind):
		return driver.WindowBindError
	case w.Op == driver.OpLocalInvalidate && !q.invalidate(w.Imm, false),
		w.Op == driver.OpRead && w.Flags&driver.Fence != 0 && q.dev.nic.iwarp, // as on siw
		q.transport == qpstate.UD && (w.to == nil || w.to.pd != q.pd):
		return driver.LocalQPOperationError
	case w.total > uint64(q.port.shape.MaxMessageSize),
		q.transport == qpstate.UD && w.total > uint64(q.mtu().Bytes()):
		return driver.LocalLengthError
	case w.count > 1 && w.Flags&driver.Inline == 0 && !w.valid(q.pd, q.localRights(w.Op)):
		return driver.LocalProtectionError // before any of it is sent
	}
	return driver.Success
}

// localRights returns the access that an operation needs to its local buffers.
func (q *qp) localRights(op driver.SendOp) qpstate.Access {
	switch {
	case !isReadOrAtomic(op):
		return 0
	case q.dev.nic.iwarp: // the answer to a read arrives as a write
		return qpstate.LocalWrite | qpstate.RemoteWrite
	}
	return qpstate.LocalWrite
}

// retire completes the finished requests at the front of the queue.
func (q *qp) retire() {
	sq := &q.sq
	for sq.started > 0 {
		w := sq.wqes.at(0)
		status := w.status
		if status == driver.Success && (!w.done || w.awaitsAck && !q.ackIsBack(w)) {
			return
		}
		sq.started--
		if sq.sent > 0 {
			sq.sent--
		} else {
			sq.offset = 0
		}
		if isReadOrAtomic(w.Op) {
			sq.readsInFlight--
		}
		if status != driver.Success {
			q.failSend(status)
			return
		}
		if !q.completeSend(driver.Success) {
			q.rq.mu.Lock()
			q.failOnOverrun(&sq.deferred)
			q.rq.mu.Unlock()
			return
		}
	}
}

// failSend completes the oldest request in error. An unreliable QP goes on receiving.
func (q *qp) failSend(status driver.Status) {
	q.rq.mu.Lock()
	defer q.rq.mu.Unlock()
	fitted := q.completeSend(status)
	switch {
	case !fitted:
		q.failOnOverrun(&q.sq.deferred)
	case q.transport == qpstate.RC:
		q.enterError(&q.sq.deferred)
	case q.state() != qpstate.Err:
		q.setState(qpstate.SQE)
	}
}

func (q *qp) flushSends() {
	q.dropSends()
	for q.sq.wqes.len > 0 {
		q.completeSend(driver.Flushed)
		q.sq.flushing = true
	}
}

var completionOps = [...]driver.CompletionOp{
	driver.OpWrite:           driver.DoneWrite,
	driver.OpWriteImm:        driver.DoneWrite,
	driver.OpSend:            driver.DoneSend,
	driver.OpSendImm:         driver.DoneSend,
	driver.OpRead:            driver.DoneRead,
	driver.OpCompareSwap:     driver.DoneCompareSwap,
	driver.OpFetchAdd:        driver.DoneFetchAdd,
	driver.OpLocalInvalidate: driver.DoneLocalInvalidate,
	driver.OpBind:            driver.DoneBind,
	driver.OpSendInvalidate:  driver.DoneSend,
	driver.OpFlush:           driver.DoneFlush,
	driver.OpAtomicWrite:     driver.DoneAtomicWrite,
}

// completeSend removes the oldest request, and reports false if its CQ overran.
func (q *qp) completeSend(status driver.Status) bool {
	sq := &q.sq
	w := sq.wqes.at(0)
	sq.wqes.pop()
	sq.unsignaled++
	if status == driver.Success && completionOps[w.Op] == driver.DoneSend {
		sq.counts[sends]++
	}
	if status == driver.Success && w.Flags&driver.Signaled == 0 {
		return true
	}
	e := entry{queue: sq.slots, frees: sq.unsignaled}
	e.ID, e.Status, e.QPNum = w.ID, status, q.num
	if status == driver.Success {
		e.Op, e.Len = completionOps[w.Op], uint32(w.total)
		if hasImm(w.Op) {
			e.Flags = driver.HasImm
		}
	}
	sq.unsignaled = 0
	return q.sendCQ.add(&e, false, &sq.deferred)
}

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
	p := q.fillHeader(w)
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
	pinned, ok := q.loadPayload(w, p, limit)
	if !ok {
		w.status = driver.LocalProtectionError
		return true
	}
	if q.tracker != nil && p.last() {
		q.tracker.sent.Store(w.trackedAs + 1)
	}
	r, result := p.answer(replyLost), sendDropped
	switch {
	case lose == losePacket, !q.port.canSend(p.route):
	case peer != nil && lose == loseReply:
		peer.respond(p, &sq.deferred)
	case peer != nil:
		r = peer.respond(p, &sq.deferred)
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
	if !p.isReadOrAtomic() {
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

// fillHeader fills in the header of the next packet of w.
func (q *qp) fillHeader(w *sendWQE) *packet {
	sq := &q.sq
	p := &sq.packet
	// Field by field, since copying a struct that was just built stalls the processor.
	p.request = request{}
	p.dest, p.src, p.attempt, p.psn = uint32(q.attr.DestQPNum), q.num, sq.attempt, w.psn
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
	case isAtomic(w.Op), isPlacement(w.Op):
		p.addr, p.key, p.operand, p.swap = w.Atomic()
	default:
		p.addr, p.key = w.Remote()
	}
	return p
}

// loadPayload gives p up to limit bytes of w's memory, and returns the region to unpin, if any.
func (q *qp) loadPayload(w *sendWQE, p *packet, limit uint32) (pinned *region, ok bool) {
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
			q.pd.logWrite(p.data)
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
	if sq.waitingOn == l {
		sq.waitingOn = nil
	}
	if sq.link == l {
		sq.link = nil
		if q.transport == qpstate.RC && (sq.sent > 0 || sq.offset > 0) {
			q.handleLoss()
		}
	}
	q.processSendsAndUnlock()
}
