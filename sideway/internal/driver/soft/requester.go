package soft

// This file is the send half of a QP, which the specification calls the requester. A send goes
// through these steps, all under the lock of the send queue:
//
//  1. PostSend (post.go) copies the work request into the queue, and calls processSendsAndUnlock.
//  2. start checks the request locally and gives it its PSNs, once its fence and the read depth allow.
//  3. transmit builds its next packet. A QP of this process executes the packet at once
//     (responder.go) and returns a reply. For another process the packet goes into a link (link.go),
//     and the reply comes back later.
//  4. handleReply (completer.go) marks the request as done or failed, or starts a timer to retry it.
//  5. retire completes the finished requests in order.
//
// No goroutine belongs to a QP. Whoever changes the send queue (a post, a reply, a timer or a
// modify) ends by calling processSendsAndUnlock, which does all that has become possible.

import (
	"sync"
	"time"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// sendWQE is a work request in a send queue.
type sendWQE struct {
	driver.SendWR
	scatter
	progress
	timing
	// trackedAs is the request's number in the buffer tracker, on a strict device.
	trackedAs uint32
	inline    []byte
	to        *addressHandle // for UD
}

// progress says how far a request has come.
type progress struct {
	psn       uint32
	bytesRead uint32        // bytes of a read that have come back
	status    driver.Status // a failure, to report once all before it are complete
	done      bool

	// These say which of the times in timing are set.
	hasPostTime, awaitsAck bool
}

// requester is the send half of a QP.
type requester struct {
	mu   sync.Mutex
	wqes fifo[sendWQE]
	// started counts the oldest requests, which have begun and are not yet complete.
	started int
	// sent counts those of them whose last packet has gone out in this attempt.
	sent int
	// offset is how many bytes of the next request have gone out.
	offset uint32
	// readsInFlight counts the reads and atomics among the started requests.
	readsInFlight int
	psn           uint32
	// attempt changes at each retry, so that late replies to an earlier attempt can be ignored.
	attempt uint32
	slots   *slots
	// unsignaled counts the requests that have finished since the last completion.
	unsignaled int32
	// draining is set in SQD while started requests remain.
	draining bool
	// flushing is set if the last request was flushed.
	flushing bool

	// These count the retries since a request last succeeded.
	timeouts   qpstate.RetryCount
	rnrRetries qpstate.RNRRetry
	wait       waitReason
	deadline   time.Time
	timer      *time.Timer

	// link is the link that the last packet went through.
	link *link
	// waitingOn is the link in which the queue waits for room, if any.
	waitingOn *link
	// nextMulticastBlock is where a multicast goes on after it has waited for room in a link.
	nextMulticastBlock block

	// These are reused for each packet, so that sending allocates nothing.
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
	sq.wqes = fifo[sendWQE]{}
	sq.slots = new(slots)
	sq.link = nil
	sq.psn = 0
	sq.unsignaled = 0
	sq.flushing = false
}

// dropSends stops the timers and forgets what is in flight. The caller then empties the queue.
func (q *qp) dropSends() {
	sq := &q.sq
	q.stopWaiting()
	sq.pace.stop()
	if sq.waitingOn != nil {
		sq.waitingOn.forget(q)
		sq.waitingOn = nil
	}
	sq.attempt++
	sq.started = 0
	sq.sent = 0
	sq.offset = 0
	sq.readsInFlight = 0
	sq.nextMulticastBlock = 0
	sq.timeouts = 0
	sq.rnrRetries = 0
	sq.draining = false
}

// runSendQueue lets the send queue make what progress it can.
func (q *qp) runSendQueue() {
	q.sq.mu.Lock()
	q.processSendsAndUnlock()
}

// processSendsAndUnlock ends every change to the send queue. It makes what progress it can, releases sq.mu,
// and then runs the work that had to wait for that.
func (q *qp) processSendsAndUnlock() {
	q.processSends()
	deferred := &q.sq.deferred
	if len(deferred.failed)+len(deferred.notify) == 0 {
		q.sq.mu.Unlock()
		return
	}
	var failed [2]*qp
	var notify [4]*cq
	// The lists are copied to the stack, since the next holder of the lock reuses them.
	mine := deferredWork{append(failed[:0], deferred.failed...), append(notify[:0], deferred.notify...)}
	deferred.reset()
	q.sq.mu.Unlock()
	mine.run()
}

// processSends completes, starts and transmits requests until the queue is empty or has to wait.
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
				w.hasPostTime = false // on an impaired path, its time counts only from when it may start
				return
			}
			q.start(w)
		}
		switch {
		case w.status != driver.Success:
			if sq.sent > 0 {
				return // its failure is reported once the requests before it have completed
			}
		case isLocal(w.Op):
			sq.sent++
		case !q.transmit(w):
			return
		}
	}
}

// mayStart reports whether the requests before w let it begin.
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

// start does what is done only once for a request, however often it is retransmitted.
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

// checkLocally finds the local errors of a request. It also executes a bind or a local invalidation, which
// send no packet.
func (q *qp) checkLocally(w *sendWQE) driver.Status {
	switch {
	case w.Op == driver.OpBind && !q.bind(&w.Bind):
		return driver.WindowBindError
	case w.Op == driver.OpLocalInvalidate && !q.invalidate(w.Imm, false),
		w.Op == driver.OpRead && w.Flags&driver.Fence != 0 && q.dev.nic.iwarp && !q.dev.nic.chelsio, // as on siw
		q.transport == qpstate.UD && (w.to == nil || w.to.pd != q.pd):
		return driver.LocalQPOperationError
	case w.total > uint64(q.port.shape.MaxMessageSize),
		q.transport == qpstate.UD && w.total > uint64(q.mtu().Bytes()):
		return driver.LocalLengthError
	case w.count > 1 && w.Flags&driver.Inline == 0 && !w.valid(q.pd, q.localRights(w.Op)):
		return driver.LocalProtectionError // found now, so that no part of the message is sent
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

// failSend completes the oldest request with an error. An RC QP then enters ERR. UC and UD enter SQE, and go
// on receiving.
func (q *qp) failSend(status driver.Status) {
	q.rq.mu.Lock()
	defer q.rq.mu.Unlock()
	overran := !q.completeSend(status)
	switch {
	case overran:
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

// completeSend removes the oldest request, and adds its completion if it is signaled or has failed. It
// reports false if the CQ overran.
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
	e.ID = w.ID
	e.Status = status
	e.QPNum = q.num
	if status == driver.Success {
		e.Op = completionOps[w.Op]
		e.Len = uint32(w.total)
		if hasImm(w.Op) {
			e.Flags = driver.HasImm
		}
	}
	sq.unsignaled = 0
	return q.sendCQ.add(&e, false, &sq.deferred)
}

// maxLocalPayload limits a packet within the process. So it limits how long one copy keeps a receive queue, a
// region and the garbage collector waiting.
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
	peer := qps.get(p.dest)
	limit := uint32(maxLocalPayload)
	if peer == nil {
		limit = maxPayload
	}
	if q.dev.impaired.Load() || peer != nil && peer.dev.impaired.Load() {
		return q.transmitImpaired(w, p, peer, limit)
	}
	return q.deliver(w, p, peer, limit, loseNothing)
}

// loss says what an impaired wire loses of one packet and its reply.
type loss uint8

const (
	loseNothing loss = iota
	losePacket
	loseReply
)

// deliver sends up to limit bytes of w in p. peer is nil if the destination is not a QP of this process. It
// reports false if it must wait for room in a link.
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
	r := p.answer(replyLost)
	result := sendDropped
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
		sq.sent++
		sq.offset = 0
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
	// The fields are set one by one, since copying a struct that was just built stalls the processor.
	p.request = request{}
	p.dest = uint32(q.attr.DestQPNum)
	p.src = q.num
	p.attempt = sq.attempt
	p.psn = w.psn
	p.total = uint32(w.total)
	p.offset = sq.offset
	p.imm = w.Imm
	p.op = w.Op
	p.flags = w.Flags
	p.transport = uint8(q.transport)
	p.mtu = q.mtu()
	p.route = &q.route
	switch {
	case q.transport == qpstate.UD:
		_, p.dest, p.key = w.Destination()
		const controlled = 1 << 31 // a Q_Key with this bit means "use the QP's own"
		p.dest &= multicastQP
		if p.key&controlled != 0 {
			p.key = uint32(q.attr.QKey)
		}
		sq.route = w.to.route
		p.route = &sq.route
		sq.route.pkey = q.route.pkey
	case isAtomic(w.Op), isPlacement(w.Op):
		p.addr, p.key, p.operand, p.swap = w.Atomic()
	default:
		p.addr, p.key = w.Remote()
	}
	return p
}

// loadPayload points p at up to limit bytes of w's memory. It returns the region that the caller must unpin,
// if any.
func (q *qp) loadPayload(w *sendWQE, p *packet, limit uint32) (pinned *region, ok bool) {
	switch {
	case p.total == 0 || isAtomic(w.Op):
		return nil, true
	case w.Flags&driver.Inline != 0:
		p.size = min(p.total-p.offset, limit)
		p.data = w.inline[p.offset:][:p.size]
		return nil, true
	case q.transport == qpstate.UD && w.count > 1:
		// A datagram must be one packet, or another sender's could arrive between its parts.
		if q.sq.datagram == nil {
			q.sq.datagram = make([]byte, mtu.MTU4096.Bytes())
		}
		p.size = p.total
		p.data = q.sq.datagram[:p.total]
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

// sendTo sends a packet to the process that owns a block of QP numbers.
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

// linkClosed is called when the process behind l has gone. What was in flight to it is lost.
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
