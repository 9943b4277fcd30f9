package soft

import (
	"sync"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type sendWQE struct {
	driver.SendWR
	scatter
	progress
	timing
	loan   uint32 // its number in the ledger, on a strict device
	inline []byte
	to     *addressHandle // for UD
}

// progress is how far a request has come.
type progress struct {
	psn     uint32
	fetched uint32        // bytes of a read that have come back
	status  driver.Status // a failure, to report once all before it are complete
	done    bool

	hasPostTime, awaitsAck bool // on an impaired path
}

// requester is the send half of a QP. Of its wqes the first started have begun, and the
// first sent are out in this attempt.
type requester struct {
	mu         sync.Mutex
	wqes       fifo[sendWQE]
	started    int
	sent       int
	offset     uint32 // bytes out, of the next to send
	fetching   int    // reads and atomics among the started
	psn        uint32
	epoch      uint32 // the attempt
	slots      *slots
	unsignaled int32 // finished since the last completion
	draining   bool
	flushing   bool // the last request was flushed

	timeouts   qpstate.RetryCount // since the last progress
	notReadies qpstate.RNRRetry
	wait       wait
	deadline   time.Time
	timer      *time.Timer

	link     *link // the last that was sent through
	queuedOn *link // the last that had no room
	fanout   block // a multicast has reached the processes below this

	packet   packet
	route    route  // of the datagram being sent
	datagram []byte // gathered from several buffers
	after    aftermath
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
	if sq.queuedOn != nil {
		sq.queuedOn.forget(q)
		sq.queuedOn = nil
	}
	sq.epoch++
	sq.started, sq.sent, sq.offset, sq.fetching, sq.fanout = 0, 0, 0, 0, 0
	sq.timeouts, sq.notReadies, sq.draining = 0, 0, false
}

// kick lets the send queue do what it can now.
func (q *qp) kick() {
	q.sq.mu.Lock()
	q.pumpAndUnlock()
}

// pumpAndUnlock is how every change to the send half ends.
func (q *qp) pumpAndUnlock() {
	q.pump()
	after := &q.sq.after
	if len(after.broken)+len(after.notify) == 0 {
		q.sq.mu.Unlock()
		return
	}
	var broken [2]*qp
	var notify [4]*cq
	mine := aftermath{append(broken[:0], after.broken...), append(notify[:0], after.notify...)}
	after.empty()
	q.sq.mu.Unlock()
	mine.run()
}

func (q *qp) pump() {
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
		if sq.sent == sq.wqes.len || sq.wait >= waitTimeout || q.dev.holds.Load() > 0 {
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
	case w.Flags&driver.Fence != 0 && sq.fetching > 0:
		return false
	}
	return !fetches(w.Op) || sq.fetching < int(q.attr.MaxReadAtomic)
}

// start does what is done only once for a request, however often it is sent.
func (q *qp) start(w *sendWQE) {
	sq := &q.sq
	sq.started++
	if fetches(w.Op) {
		sq.fetching++
	}
	if w.Flags&driver.Fence != 0 && q.loans != nil {
		q.loans.fenced()
	}
	w.status = q.check(w)
	if w.status != driver.Success || isLocal(w.Op) {
		w.done = true
		return
	}
	w.psn = sq.psn
	sq.psn = (sq.psn + packets(uint32(w.total), q.mtu())) & psnMask
}

// check finds a request's local faults, and executes it if that is all there is to it.
func (q *qp) check(w *sendWQE) driver.Status {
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
	case !fetches(op):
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
		if fetches(w.Op) {
			sq.fetching--
		}
		if status != driver.Success {
			q.failSend(status)
			return
		}
		if !q.completeSend(driver.Success) {
			q.rq.mu.Lock()
			q.overran(&sq.after)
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
		q.overran(&q.sq.after)
	case q.transport == qpstate.RC:
		q.enterError(&q.sq.after)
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
	return q.sendCQ.add(&e, false, &sq.after)
}
