package endpoint

// This file posts RDMA reads and writes: the caller's own, and the reads that fetch large messages.
//
// They start in the order in which they were begun, cut into chunks of one work request each. Registered
// memory is used in place. A []byte is copied through the endpoint's send buffers, unless it is long enough
// to be worth registering and that succeeds.

import (
	"github.com/rdma/rdma/sideway"
)

const (
	// A QP works in order, so a control record, a keepalive probe or a cancel waits for all that was
	// posted before it. These two limits keep that wait short, and still fill the fastest link.
	maxChunk    = 256 << 10
	maxInFlight = 4 << 20
)

// rmaQueue holds the reads and writes that are not posted in full.
type rmaQueue struct {
	queue    taskList
	chunk    int // the most bytes in one work request
	inFlight int // how many bytes are posted and not complete

	begun     uint64 // the serial of the latest read or write
	lastWrite uint64 // the serial of the latest write
	// lastDetachedRead is the id of a work request by whose completion all detached reads have completed.
	lastDetachedRead uint64
}

// hasPosted reports whether the reads and writes up to a serial are all in the send queue.
func (x *rmaQueue) hasPosted(serial uint64) bool {
	return x.queue.head == nil || x.queue.head.serial > serial
}

// beginRMA queues a read or a write, or a receive that reads its message.
func (e *Endpoint) beginRMA(t *task) {
	if t.size == 0 && !t.notifies {
		e.finish(t, nil)
		return
	}
	x := &e.rma
	x.begun++
	if t.kind == KindWrite {
		x.lastWrite = x.begun
	}
	t.state = taskPosting
	t.serial = x.begun
	t.left = t.size
	x.queue.push(t)
}

// postRMA adds the queued reads and writes to the batch in their order, until one has to wait.
func (e *Endpoint) postRMA() {
	queue := &e.rma.queue
	for queue.head != nil {
		t := queue.head
		if !e.routeRMA(t) {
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
			e.rmaDone(t)
		}
	}
}

// routeRMA decides whether a read or write is copied or done in place. It reports false while the memory
// worker is registering it.
func (e *Endpoint) routeRMA(t *task) bool {
	switch {
	case t.withWorker || t.route != routeUndecided:
		// An earlier call has decided.
	case t.blocks != nil || t.buffer.MR() != nil:
		t.route = routeInPlace
	case t.size <= copyLimit:
		t.route = routeCopied
	case t.kind == KindRead:
		e.register(t, e.readTargetAccess())
	default:
		e.register(t, 0)
	}
	return !t.withWorker
}

// postInPlace adds as much of a read or write to the batch as there is room for. The last work request is
// always signaled, so that a task that is canceled in between still ends.
func (e *Endpoint) postInPlace(t *task) {
	q, x := &e.sq, &e.rma
	sinceSignal := 0
	more := t.left > 0 && e.hasRoomForChunk()
	for more {
		local, remote := t.nextChunk(x.chunk)
		added := e.addChunk(t, local, remote)
		sinceSignal += local.Len()
		more = t.left > 0 && q.dataRoom() > 1 && x.inFlight < maxInFlight
		// The keepalive takes completions for signs of life, so a long task brings them often.
		signal := !more || sinceSignal >= maxChunk
		if signal {
			sinceSignal = 0
		}
		q.track(added, request{task: t, bytes: local.Len(), isRead: t.kind != KindWrite}, signal)
	}
}

// postCopied is postInPlace for a task that is copied through the send buffers. It leaves a quarter of those
// for frames.
func (e *Endpoint) postCopied(t *task) {
	buffers := e.tx.buffers
	for t.left > 0 && e.hasRoomForChunk() && len(buffers.free) > buffers.count/4 {
		offset := t.size - t.left
		n := min(t.left, buffers.size)
		t.left -= n
		staging := buffers.take()
		if t.kind == KindWrite {
			copy(staging.bytes(), t.bytes[offset:][:n])
		}
		added := e.addChunk(t, staging.prefix(n), t.remote.Range(offset, n))
		e.sq.track(added, request{task: t, buffer: staging, offset: offset, bytes: n, isRead: t.kind != KindWrite}, signaled)
		e.wantSendBuffers(min(t.size, maxDataPayload), n)
		e.resize.noteUse(n, e.tx.base)
	}
}

func (e *Endpoint) hasRoomForChunk() bool {
	return e.sq.dataRoom() > 0 && e.rma.inFlight < maxInFlight
}

// nextChunk takes up to limit of the bytes that are left, which must be some.
func (t *task) nextChunk(limit int) (sideway.Buffer, sideway.RemoteBuffer) {
	b := Block{t.buffer, t.remote}
	if t.blocks != nil {
		for t.offset == t.blocks[t.block].Local.Len() {
			t.block++
			t.offset = 0
		}
		b = t.blocks[t.block]
	}
	start := t.offset
	n := min(b.Local.Len()-start, limit)
	t.offset += n
	t.left -= n
	return subBuffer(b.Local, start, n), b.Remote.Range(start, n)
}

// addChunk adds a read or write to the batch, for the caller to track.
func (e *Endpoint) addChunk(t *task, local sideway.Buffer, remote sideway.RemoteBuffer) sideway.Request {
	q := &e.sq
	e.rma.inFlight += local.Len()
	if t.kind != KindWrite {
		return q.batch.Read(q.nextID(), local, remote)
	}
	write := q.batch.Write(q.nextID(), local, remote)
	if local.Len() <= e.tx.inline && local.Bytes() != nil {
		write.Inline()
	}
	return write
}

// chunkCompleted handles the completion of one work request of a read or write.
func (e *Endpoint) chunkCompleted(r request) {
	t := r.task
	e.rma.inFlight -= r.bytes
	if t.kind == KindRecv {
		e.in.fetched += uint64(r.bytes)
	}
	if t.kind == KindRead && t.route == routeCopied && t.caller != callerDetached {
		copy(t.bytes[r.offset:], r.buffer.bytes()[:r.bytes])
	}
	switch {
	case t.requests > 0:
		// More of its chunks are in flight.
	case t.state == taskInFlight:
		e.rmaDone(t)
	case t.state == taskReleasing:
		e.release(t)
	}
}

// rmaDone takes the step after the data of a read or write: it answers the rendezvous, queues the notice, or
// finishes the task.
func (e *Endpoint) rmaDone(t *task) {
	switch {
	case t.kind == KindRecv:
		e.finishRendezvous(t)
	case !t.notifies:
		e.finish(t, nil)
	case t.canceled != nil:
		e.finish(t, t.canceled)
	default:
		t.state = taskNotifying
		e.out.notices.push(t)
	}
}
