package endpoint

import (
	"github.com/rdma/rdma/sideway"
)

// recvID marks the ids of receives. A send's id is the count of requests up to and with it.
const recvID = 1 << 62

// sendQueue accounts for the QP's send queue, in which a completion stands for all before it.
type sendQueue struct {
	batch      *sideway.Batch
	depth      int
	requests   fifo[request] // posted, and not known to be complete
	retired    uint64        // requests that are
	unsignaled int           // since the last signaled one
}

// request is what a completion frees.
type request struct {
	task    *task
	bytes   int // of a read or write
	frame   bool
	revokes bool
}

func (q *sendQueue) nextID() uint64 { return q.retired + uint64(q.requests.count) + 1 }

func (q *sendQueue) full() bool { return q.requests.count == q.depth }

// dataRoom is how many more requests data may take. The last quarter is kept for control.
func (q *sendQueue) dataRoom() int { return q.depth - q.depth/4 - q.requests.count }

// track accounts for the request that was last added to the batch. One in each quarter of the
// queue is signaled in any case, so that whoever waits for room is woken.
func (q *sendQueue) track(added sideway.Request, r request, signal bool) {
	if q.requests.push(r); r.task != nil {
		r.task.inflight++
	}
	if q.unsignaled++; signal || q.unsignaled >= q.depth/4 {
		q.unsignaled = 0
	} else {
		added.Unsignaled()
	}
}

// ring posts the batch.
func (e *Endpoint) ring() {
	if e.link.Err() != nil {
		e.sq.batch.Discard() // a later completion would stand for the requests that were refused
	} else if err := e.sq.batch.Post(); err != nil {
		e.link.Fail(err)
	}
}

// retire takes the successful completion of a request.
func (e *Endpoint) retire(id uint64) {
	for q := &e.sq; q.retired < id; {
		r := q.requests.pop()
		if q.retired++; r.frame {
			e.tx.inFlight--
		}
		if r.task == nil {
			continue
		}
		e.rma.inFlight -= r.bytes
		e.rma.moved += uint64(r.bytes)
		if r.task.inflight--; r.revokes {
			r.task.bound = false
		}
		if r.task.inflight == 0 && r.task.left == 0 {
			e.returnBounce(r.task) // its notice may have long to wait
		}
		e.settle(r.task)
	}
	if id == e.tx.pacer && !e.tx.hasData {
		e.tx.streak = 0
	}
}
