package endpoint

import (
	"github.com/rdma/rdma/sideway"
)

// recvID marks the ids of receives. The id of any other work request is its serial number.
const recvID = 1 << 62

// The last argument of sendQueue.track.
const signaled, unsignaled = true, false

// sendQueue accounts for the QP's send queue, in which a completion stands for all before it.
type sendQueue struct {
	batch        *sideway.Batch
	depth        int
	requests     fifo[request] // posted, and not known to be complete
	retired      uint64        // requests that are
	lastSignaled uint64        // the id of the latest request that brings a completion
	// confirms is set on iWARP, where a send or write completes with no word from the peer. An empty
	// read, which the peer's device must answer, then brings the completion in its place.
	confirms bool
}

// request is what the completion of a work request frees.
type request struct {
	task   *task  // a transfer, or a send whose window is invalidated
	buffer buffer // one of the endpoint's own
	offset int    // of a transfer's bytes in its memory
	bytes  int
}

// posted returns the id of the latest request.
func (q *sendQueue) posted() uint64 { return q.retired + uint64(q.requests.count) }

func (q *sendQueue) nextID() uint64 { return q.posted() + 1 }

func (q *sendQueue) full() bool { return q.requests.count == q.depth }

// dataRoom is how many more requests transfers and binds may take. The last quarter is kept for frames.
func (q *sendQueue) dataRoom() int { return q.depth - q.depth/4 - q.requests.count }

// track accounts for the request that was last added to the batch. One in each quarter of the
// queue is signaled in any case, so that whoever waits for room is woken.
func (q *sendQueue) track(added sideway.Request, r request, signal bool) {
	q.requests.push(r)
	if r.task != nil {
		r.task.requests++
	}
	if signal || q.posted()-q.lastSignaled >= uint64(q.depth/4) {
		q.lastSignaled = q.posted()
		if q.confirms {
			added.Unsignaled()
			q.batch.Read(q.posted(), sideway.Buffer{}, sideway.RemoteBuffer{})
		}
	} else {
		added.Unsignaled()
	}
}

func (e *Endpoint) postBatch() {
	if e.conn.Err() != nil {
		e.sq.batch.Discard() // a later completion would stand for the requests that were refused
	} else if err := e.sq.batch.Post(); err != nil {
		e.sq.batch.Discard()
		e.conn.Fail(err)
	}
}

// retire takes the successful completion of a request.
func (e *Endpoint) retire(id uint64) {
	for q := &e.sq; q.retired < id; {
		r := q.requests.pop()
		q.retired++
		if r.task != nil {
			r.task.requests--
			if r.task.kind == KindSend {
				e.windowInvalidated(r.task)
			} else {
				e.chunkCompleted(r)
			}
		}
		if r.buffer.slab != nil {
			e.freeBuffer(r.buffer)
		}
	}
	if id == e.tx.pacer && !e.tx.hasMessage {
		e.tx.streak = 0
	}
}
