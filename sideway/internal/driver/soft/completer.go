package soft

import (
	"encoding/binary"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// wait is what a send queue's timer runs for. From waitTimeout on, nothing is sent meanwhile.
type wait uint8

const (
	waitNone     wait = iota
	waitRoom          // in a link, for a datagram
	waitTimeout       // for an acknowledgement that will not come
	waitNotReady      // for the peer to post a receive
)

const (
	// minTimeout is the least that the kernel's timers can do.
	minTimeout = time.Millisecond
	// patience is how long a datagram waits for a process that reads nothing. After
	// that, datagrams to it are dropped until it reads again.
	patience = 500 * time.Millisecond
)

// handleRemoteReply finds the request that a reply from another process is for. An
// acknowledgement stands for those before it.
func (q *qp) handleRemoteReply(r *reply, data []byte) {
	sq := &q.sq
	if r.epoch != sq.epoch || q.state() == qpstate.Err {
		return
	}
	for i := range min(sq.started, sq.sent+1) {
		w := sq.wqes.at(i)
		switch {
		case w.done || w.status != driver.Success:
		case !q.port.sends(&q.route):
			q.lost()
			return
		case w.psn == r.psn:
			q.handleReply(w, r, data)
			return
		case r.verdict == verdictAck && !fetches(w.Op) && i < sq.sent && psnBefore(w.psn, r.psn):
			w.done = true
		default:
			w.status = driver.BadResponse
			return
		}
	}
}

// handleReply takes the reply to a packet of w. data is what a read brought, unless it is in place.
func (q *qp) handleReply(w *sendWQE, r *reply, data []byte) {
	sq := &q.sq
	switch r.verdict {
	case verdictMore:
	case verdictLost:
		q.lost()
	case verdictNotReady:
		q.notReady(w, qpstate.RNRTimer(r.value))
	case verdictRefused:
		w.status = driver.Status(r.value)
	case verdictData:
		w.status = q.fetch(w, r, data)
	case verdictDuplicate:
		if psnBefore(sq.psn, uint32(r.value)) {
			q.lost() // it acknowledges what was never sent: the PSNs were set wrong
			return
		}
		fallthrough
	case verdictAck:
		w.done = true
		if fetches(w.Op) {
			w.status = driver.BadResponse
		}
	}
	if w.done {
		sq.timeouts, sq.notReadies = 0, 0
	}
}

func (q *qp) fetch(w *sendWQE, r *reply, data []byte) driver.Status {
	size := r.size
	if isAtomic(w.Op) {
		var old [atomicSize]byte
		binary.NativeEndian.PutUint64(old[:], r.value)
		data, size = old[:], atomicSize
	}
	if !fetches(w.Op) || r.offset != w.fetched || uint64(size) > w.total-uint64(w.fetched) {
		return driver.BadResponse
	}
	if !w.fill(q.pd, w.fetched, data) {
		return driver.LocalProtectionError
	}
	w.fetched += size
	w.done = uint64(w.fetched) == w.total
	if w.done && q.loans != nil {
		q.hideFetched(w)
	}
	q.sq.counts[receivedBytes] += uint64(size)
	return driver.Success
}

// rewind makes the next attempt start from the oldest request.
func (q *qp) rewind() {
	sq := &q.sq
	sq.epoch++
	sq.sent, sq.offset = 0, 0
	for i := range sq.started {
		w := sq.wqes.at(i)
		w.fetched, w.awaitsAck, w.hasPostTime = 0, false, false
	}
	sq.pace.reserved = false
}

// lost waits out the timeout, as a device that heard nothing would.
func (q *qp) lost() {
	q.rewind()
	q.awaitTimeout()
}

func (q *qp) ackTimeout() time.Duration { return max(q.attr.Timeout.Duration(), minTimeout) }

func (q *qp) awaitTimeout() {
	if q.attr.Timeout == 0 {
		q.sq.wait = waitTimeout // for ever
		return
	}
	q.startWaiting(waitTimeout, q.ackTimeout())
}

func (q *qp) notReady(w *sendWQE, timer qpstate.RNRTimer) {
	sq := &q.sq
	sq.counts[receivedRNR]++
	if q.attr.RNRRetry != qpstate.RNRRetryForever {
		if sq.notReadies >= q.attr.RNRRetry {
			sq.counts[rnrRetriesExceeded]++
			w.status = driver.RNRRetryExceeded
			return
		}
		sq.notReadies++
	}
	sq.timeouts = 0
	q.rewind()
	q.startWaiting(waitNotReady, timer.Duration())
}

func (q *qp) waitForRoom() {
	if q.transport == qpstate.UD && q.sq.wait == waitNone {
		q.startWaiting(waitRoom, patience)
	}
}

func (q *qp) startWaiting(kind wait, d time.Duration) {
	sq := &q.sq
	sq.wait, sq.deadline = kind, time.Now().Add(d)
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
	sq.wait, sq.deadline = waitNone, time.Time{}
}

func (q *qp) timerFired() {
	sq := &q.sq
	sq.mu.Lock()
	defer q.pumpAndUnlock()
	if sq.deadline.IsZero() || time.Until(sq.deadline) > 0 {
		return // stopped or reset too late
	}
	switch {
	case sq.wait == waitRoom && sq.queuedOn != nil:
		sq.queuedOn.stalled.Store(true)
	case sq.wait != waitTimeout || sq.started == 0:
	case sq.timeouts >= q.attr.RetryCount && !q.dev.nic.iwarp: // TCP tries for many minutes
		sq.counts[retriesExceeded]++
		sq.wqes.at(0).status = driver.RetryExceeded
	default:
		sq.counts[retries]++
		sq.timeouts++
	}
	q.stopWaiting()
}
