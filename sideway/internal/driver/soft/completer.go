package soft

// This file handles the replies to a QP's requests, and the timers that retry them. All of it
// runs under the lock of the send queue.
//
// A packet that is dropped gets the reply replyLost, where a real device would hear nothing. The
// requester then waits out its ACK timeout and retries. So no timer runs while all goes well.

import (
	"encoding/binary"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// waitReason says why a send queue's timer runs. Nothing is sent during waitAckTimeout and waitRNR.
type waitReason uint8

const (
	waitNone       waitReason = iota
	waitRoom                  // a datagram waits for room in a link
	waitAckTimeout            // a packet was lost, and the ACK timeout runs
	waitRNR                   // the peer had no receive, and its RNR timer runs
)

const (
	// minTimeout is the shortest ACK timeout. The kernel's timers are no finer.
	minTimeout = time.Millisecond
	// datagramTimeout is how long a datagram waits for a process that reads nothing. After that, datagrams to
	// the process are dropped until it reads again.
	datagramTimeout = 500 * time.Millisecond
)

// handleRemoteReply finds the request that a reply from another process is for. An acknowledgement also
// covers the sends and writes before that request.
func (q *qp) handleRemoteReply(r *reply, data []byte) {
	sq := &q.sq
	if r.attempt != sq.attempt || q.state() == qpstate.Err {
		return
	}
	for i := range min(sq.started, sq.sent+1) {
		w := sq.wqes.at(i)
		switch {
		case w.done || w.status != driver.Success:
		case !q.port.canSend(&q.route):
			q.handleLoss()
			return
		case w.psn == r.psn:
			q.handleReply(w, r, data)
			return
		case r.kind == replyAck && !isReadOrAtomic(w.Op) && i < sq.sent && psnBefore(w.psn, r.psn):
			w.done = true
		default:
			w.status = driver.BadResponse
			return
		}
	}
}

// handleReply handles the reply to a packet of w. data is the result of a read, or nil if the responder has
// put that in place already.
func (q *qp) handleReply(w *sendWQE, r *reply, data []byte) {
	sq := &q.sq
	switch r.kind {
	case replyMore:
	case replyLost:
		q.handleLoss()
	case replyRNR:
		q.handleRNR(w, qpstate.RNRTimer(r.value))
	case replyNAK:
		w.status = driver.Status(r.value)
	case replyData:
		w.status = q.storeResult(w, r, data)
	case replyDuplicate:
		if psnBefore(sq.psn, uint32(r.value)) {
			q.handleLoss() // it acknowledges what was never sent: the PSNs were set wrong
			return
		}
		fallthrough
	case replyAck:
		w.done = true
		if isReadOrAtomic(w.Op) {
			w.status = driver.BadResponse
		}
	}
	if w.done {
		sq.timeouts = 0
		sq.rnrRetries = 0
	}
}

// storeResult stores the next part of the result of a read or atomic in w's buffers.
func (q *qp) storeResult(w *sendWQE, r *reply, data []byte) driver.Status {
	size := r.size
	if isAtomic(w.Op) {
		var old [atomicSize]byte
		binary.NativeEndian.PutUint64(old[:], r.value)
		data = old[:]
		size = atomicSize
	}
	if !isReadOrAtomic(w.Op) || r.offset != w.bytesRead || uint64(size) > w.total-uint64(w.bytesRead) {
		return driver.BadResponse
	}
	if !w.fill(q.pd, w.bytesRead, data) {
		return driver.LocalProtectionError
	}
	w.bytesRead += size
	w.done = uint64(w.bytesRead) == w.total
	if w.done && q.tracker != nil {
		q.scrambleResult(w)
	}
	q.sq.counts[receivedBytes] += uint64(size)
	return driver.Success
}

// rewind makes the next attempt start from the oldest request.
func (q *qp) rewind() {
	sq := &q.sq
	sq.attempt++
	sq.sent = 0
	sq.offset = 0
	for i := range sq.started {
		w := sq.wqes.at(i)
		w.bytesRead = 0
		w.awaitsAck = false
		w.hasPostTime = false
	}
	sq.pace.reserved = false
}

// handleLoss waits out the ACK timeout and then retries, as a device that heard nothing would.
func (q *qp) handleLoss() {
	q.rewind()
	q.awaitTimeout()
}

func (q *qp) ackTimeout() time.Duration { return max(q.attr.Timeout.Duration(), minTimeout) }

func (q *qp) awaitTimeout() {
	if q.attr.Timeout == 0 {
		q.sq.wait = waitAckTimeout // a timeout of 0 never runs out
		return
	}
	q.startWaiting(waitAckTimeout, q.ackTimeout())
}

// handleRNR handles "receiver not ready": it retries after the peer's timer, or fails w.
func (q *qp) handleRNR(w *sendWQE, timer qpstate.RNRTimer) {
	sq := &q.sq
	sq.counts[receivedRNR]++
	if q.attr.RNRRetry != qpstate.RNRRetryForever {
		if sq.rnrRetries >= q.attr.RNRRetry {
			sq.counts[rnrRetriesExceeded]++
			w.status = driver.RNRRetryExceeded
			return
		}
		sq.rnrRetries++
	}
	sq.timeouts = 0
	q.rewind()
	q.startWaiting(waitRNR, timer.Duration())
}

func (q *qp) waitForRoom() {
	if q.transport == qpstate.UD && q.sq.wait == waitNone {
		q.startWaiting(waitRoom, datagramTimeout)
	}
}

func (q *qp) startWaiting(kind waitReason, d time.Duration) {
	sq := &q.sq
	sq.wait = kind
	sq.deadline = time.Now().Add(d)
	if sq.timer == nil {
		sq.timer = time.AfterFunc(d, q.timerFired)
		return
	}
	sq.timer.Reset(d)
}

func (q *qp) stopWaiting() {
	sq := &q.sq
	if sq.wait != waitNone && sq.timer != nil {
		sq.timer.Stop()
	}
	sq.wait = waitNone
	sq.deadline = time.Time{}
}

func (q *qp) timerFired() {
	sq := &q.sq
	sq.mu.Lock()
	defer q.processSendsAndUnlock()
	if sq.deadline.IsZero() || time.Until(sq.deadline) > 0 {
		return // the timer was stopped or reset after it had fired
	}
	switch {
	case sq.wait == waitRoom && sq.waitingOn != nil:
		sq.waitingOn.stalled.Store(true)
	case sq.wait != waitAckTimeout || sq.started == 0:
	case sq.timeouts >= q.attr.RetryCount && !q.dev.nic.iwarp: // TCP tries for many minutes
		sq.counts[retriesExceeded]++
		sq.wqes.at(0).status = driver.RetryExceeded
	default:
		sq.counts[retries]++
		sq.timeouts++
	}
	q.stopWaiting()
}
