package endpoint

// This file posts transfers: the caller's reads and writes, and the reads that fetch large
// messages. They start in their order, cut into chunks of one work request each. A []byte is
// copied through the endpoint's send buffers, unless it is long enough to be worth registering
// and that succeeds.

import (
	"github.com/rdma/rdma/sideway"
)

const (
	// A QP works in order, so control records and the keepalive wait for all that was posted before
	// them, and so does a cancel. These two keep that short, and still fill the fastest link.
	maxChunk    = 256 << 10
	maxInFlight = 4 << 20
)

type transfers struct {
	queue    taskList
	chunk    int // the most bytes in one request
	inFlight int // bytes

	begun         uint64 // the serial of the latest transfer
	lastWrite     uint64 // the serial of the latest write
	lastAbandoned uint64 // the id of a request at or behind the last of any read whose caller has gone
}

// hasPosted reports whether the transfers up to a serial are all in the send queue.
func (x *transfers) hasPosted(serial uint64) bool {
	return x.queue.head == nil || x.queue.head.serial > serial
}

func (e *Endpoint) beginTransfer(t *task) {
	if t.size == 0 && !t.notifies {
		e.finish(t, nil)
		return
	}
	x := &e.transfers
	x.begun++
	if t.kind == KindWrite {
		x.lastWrite = x.begun
	}
	t.state, t.serial, t.left = taskPosting, x.begun, t.size
	x.queue.push(t)
}

func (e *Endpoint) postTransfers() {
	for queue := &e.transfers.queue; queue.head != nil; {
		t := queue.head
		if !e.routeTransfer(t) {
			return
		}
		if t.route == routeInPlace {
			e.postInPlace(t)
		} else {
			e.postCopied(t)
		}
		if t.left > 0 {
			return
		}
		queue.pop()
		t.state = taskInFlight
		// The peer's device delivers a send after the writes before it, so their notice need not wait.
		if t.requests == 0 || t.kind == KindWrite && t.notifies {
			e.transferDone(t)
		}
	}
}

// routeTransfer decides whether a transfer is copied, and reports false while the registrar has it.
func (e *Endpoint) routeTransfer(t *task) bool {
	switch {
	case t.withRegistrar || t.route != routeUndecided:
	case t.blocks != nil || t.buffer.MR() != nil:
		t.route = routeInPlace
	case t.size <= copyLimit:
		t.route = routeCopied
	case t.kind == KindRead:
		e.register(t, sideway.LocalWrite)
	default:
		e.register(t, 0)
	}
	return !t.withRegistrar
}

// postInPlace adds as much of a transfer to the batch as there is room for. The last request is
// always signaled, so that a task that is canceled in between still ends.
func (e *Endpoint) postInPlace(t *task) {
	q, x := &e.sq, &e.transfers
	sinceSignal := 0
	for more := t.left > 0 && e.hasRoomForChunk(); more; {
		local, remote := t.nextChunk(x.chunk)
		added := e.addChunk(t, local, remote)
		sinceSignal += local.Len()
		more = t.left > 0 && q.dataRoom() > 1 && x.inFlight < maxInFlight
		// The keepalive takes completions for signs of life, so long transfers bring them often.
		signal := !more || sinceSignal >= maxChunk
		if signal {
			sinceSignal = 0
		}
		q.track(added, request{task: t, bytes: local.Len()}, signal)
	}
}

// postCopied is postInPlace through send buffers, of which it leaves a quarter for frames.
func (e *Endpoint) postCopied(t *task) {
	for buffers := e.tx.buffers; t.left > 0 && e.hasRoomForChunk() && len(buffers.free) > buffers.count/4; {
		offset, n := t.size-t.left, min(t.left, buffers.size)
		t.left -= n
		staging := buffers.take()
		if t.kind == KindWrite {
			copy(staging.bytes(), t.bytes[offset:][:n])
		}
		added := e.addChunk(t, staging.prefix(n), t.remote.Range(offset, n))
		e.sq.track(added, request{task: t, buffer: staging, offset: offset, bytes: n}, signaled)
		e.wantSendBuffers(min(t.size, maxDataPayload), n)
		e.growth.noteUse(n, e.tx.base)
	}
}

func (e *Endpoint) hasRoomForChunk() bool {
	return e.sq.dataRoom() > 0 && e.transfers.inFlight < maxInFlight
}

// nextChunk takes up to limit of the bytes that are left, which must be some.
func (t *task) nextChunk(limit int) (sideway.Buffer, sideway.RemoteBuffer) {
	b := Block{t.buffer, t.remote}
	if t.blocks != nil {
		for t.offset == t.blocks[t.block].Local.Len() {
			t.block, t.offset = t.block+1, 0
		}
		b = t.blocks[t.block]
	}
	start, n := t.offset, min(b.Local.Len()-t.offset, limit)
	t.offset, t.left = start+n, t.left-n
	return part(b.Local, start, n), b.Remote.Range(start, n)
}

// addChunk adds a read or write to the batch, for the caller to track.
func (e *Endpoint) addChunk(t *task, local sideway.Buffer, remote sideway.RemoteBuffer) sideway.Request {
	q := &e.sq
	e.transfers.inFlight += local.Len()
	if t.kind != KindWrite {
		return q.batch.Read(q.nextID(), local, remote)
	}
	write := q.batch.Write(q.nextID(), local, remote)
	if local.Len() <= e.tx.inline && local.Bytes() != nil {
		write.Inline()
	}
	return write
}

// chunkCompleted takes the completion of one of a transfer's requests.
func (e *Endpoint) chunkCompleted(r request) {
	t := r.task
	e.transfers.inFlight -= r.bytes
	if t.kind == KindRecv {
		e.in.fetched += uint64(r.bytes)
	}
	if t.kind == KindRead && t.route == routeCopied && t.caller != callerGone {
		copy(t.bytes[r.offset:], r.buffer.bytes()[:r.bytes])
	}
	switch {
	case t.requests > 0:
	case t.state == taskInFlight:
		e.transferDone(t)
	case t.state == taskReleasing:
		e.release(t)
	}
}

// transferDone tells the peer what it is to hear of a transfer, or else finishes that.
func (e *Endpoint) transferDone(t *task) {
	switch {
	case t.kind == KindRecv:
		e.offerTaken(t)
	case !t.notifies:
		e.finish(t, nil)
	case t.canceled != nil:
		e.finish(t, t.canceled)
	default:
		t.state = taskNotifying
		e.out.notices.push(t)
	}
}
