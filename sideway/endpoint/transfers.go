package endpoint

import (
	"github.com/rdma/rdma/sideway"
)

const (
	// A QP works in order, so control records and the keepalive wait for all that was posted before
	// them, and so does a cancel. These two keep that short, and still fill the fastest link.
	maxChunk    = 256 << 10
	maxInFlight = 4 << 20

	bounceBuffers = 4
)

// transfers are the reads and writes: the caller's, and those that fetch large messages.
type transfers struct {
	queue            taskList
	begun, lastWrite uint64           // serials
	chunk            int              // the most bytes in one request
	inFlight         int              // bytes
	moved            uint64           // bytes, ever
	bounce           []sideway.Buffer // free ones, through which a small []byte is copied rather than registered

	// On a device that cuts reads short, one counts only once a later one, into this byte, has
	// succeeded. An empty write would not do: behind one, Soft-RoCE refuses to answer a read again.
	witness sideway.Buffer
}

// hasPosted reports whether the transfers up to a serial are all in the send queue.
func (rma *transfers) hasPosted(serial uint64) bool {
	return rma.queue.head == nil || rma.queue.head.serial > serial
}

func (e *Endpoint) beginTransfer(t *task) {
	e.rma.begun++
	t.serial = e.rma.begun
	if t.kind == KindWrite {
		e.rma.lastWrite = t.serial
	}
	if t.left = t.size; t.left > 0 || t.notifies {
		e.rma.queue.push(t)
	} else {
		e.settle(t)
	}
}

func (e *Endpoint) postTransfers() {
	for rma := &e.rma; rma.queue.head != nil && e.hasRoomForTransfer(); {
		t := rma.queue.head
		if t.left == 0 { // it has only waited for its notice's turn
			e.settle(rma.queue.pop())
			continue
		}
		if t.blocks == nil && t.buffer.MR() == nil && !e.lendBounce(t) {
			return
		}
		if e.postChunks(t); t.left > 0 {
			return
		}
		// The peer's device delivers a send after the writes before it, so the notice need not wait.
		if rma.queue.remove(t); t.kind == KindWrite && t.notifies {
			e.out.notices.push(t)
		}
	}
}

func (e *Endpoint) hasRoomForTransfer() bool {
	return e.sq.dataRoom() > 0 && e.rma.inFlight < maxInFlight
}

// lendBounce finds registered memory for a []byte, and reports whether it has any yet.
func (e *Endpoint) lendBounce(t *task) bool {
	free := e.rma.bounce
	if t.size > e.self.eagerLimit {
		if !t.busy {
			e.askRegistrar(t)
		}
		return false
	}
	if len(free) == 0 {
		return false
	}
	t.bounce, e.rma.bounce = free[len(free)-1], free[:len(free)-1]
	if t.buffer = part(t.bounce, 0, t.size); t.kind == KindWrite {
		copy(t.buffer.Bytes(), t.bytes)
	}
	return true
}

// postChunks adds as much of a transfer to the batch as there is room for. The last request is
// always signaled, so that a task that is canceled in between still ends.
func (e *Endpoint) postChunks(t *task) {
	q, rma := &e.sq, &e.rma
	for unsignaled, more := 0, true; more; {
		local, remote := t.nextChunk(rma.chunk)
		var added sideway.Request
		if t.kind != KindWrite {
			added = q.batch.Read(q.nextID(), local, remote)
		} else if added = q.batch.Write(q.nextID(), local, remote); local.Len() <= e.tx.inline && local.Bytes() != nil {
			added.Inline()
		}
		rma.inFlight += local.Len()
		unsignaled += local.Len()
		more = t.left > 0 && q.dataRoom() > 1 && rma.inFlight < maxInFlight
		// The keepalive takes completions for signs of life, so long transfers bring them often.
		confirm := rma.witness.Len() > 0 && t.kind != KindWrite && t.left == 0
		signal := !confirm && (!more || unsignaled >= maxChunk)
		if signal {
			unsignaled = 0
		}
		q.track(added, request{task: t, bytes: local.Len()}, signal)
		if confirm {
			q.track(q.batch.Read(q.nextID(), rma.witness, remote.Range(0, 1)), request{task: t}, true)
		}
	}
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
