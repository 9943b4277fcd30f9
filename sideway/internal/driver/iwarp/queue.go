package iwarp

import (
	"math/bits"
	"math/rand/v2"
	"sync"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// A queue remembers each request from its post to its completion. The device gets an id of ours,
// which is the queue's tag and the request's sequence number. A request ends when the device
// completes it, or when the queue is flushed. It is then retired, once all before it are: its
// keys are revoked, and its completion goes to the CQ with the caller's id.

const tagMask = ^uint64(1<<32 - 1)

type queue struct {
	posting sync.Mutex // held across a post, which keeps a modify away
	cq      *cq
	pd      *pd
	qpNum   uint32
	tag     uint64
	depth   int
	// inOrder says that a completion also ends the requests before it, which were unsignaled.
	inOrder bool

	// These are guarded by cq.mu.
	requests []request // by sequence number; the length is a power of two
	oldest   uint32
	next     uint32
	flushed  bool // the device has stopped, so requests end here; it changes under both locks
}

type request struct {
	id        uint64 // the caller's
	signaled  bool
	keys      []*readKey // through which the peer writes the answer to a read; see memory.go
	emptyRead bool       // the device may have been given a probe in its place
	ended     bool
	result    completion
}

func (q *queue) init(p *pd, c *cq, qpNum uint32, depth int, inOrder bool) {
	q.pd = p
	q.cq = c
	q.qpNum = qpNum
	q.depth = depth
	q.inOrder = inOrder
	q.requests = make([]request, 1<<bits.Len(uint(max(depth, 1)-1)))
	c.mu.Lock()
	defer c.mu.Unlock()
	for q.tag == 0 || c.queues[q.tag] != nil {
		q.tag = rand.Uint64() & tagMask
	}
	c.queues[q.tag] = q
}

func (q *queue) request(sequence uint32) *request {
	return &q.requests[sequence&uint32(len(q.requests)-1)]
}

// room returns how many more requests fit.
func (q *queue) room() int {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	return q.depth - int(q.next-q.oldest)
}

// add remembers a request for which there is room, and returns the id to give to the device.
func (q *queue) add(r request) uint64 {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	sequence := q.next
	*q.request(sequence) = r
	q.next++
	return q.tag | uint64(sequence)
}

// withdraw forgets the latest requests, which the device did not take.
func (q *queue) withdraw(count int) {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	for range count {
		q.next--
		q.pd.revoke(q.request(q.next).keys)
	}
}

// complete takes a completion of the device's. The caller holds cq.mu.
func (q *queue) complete(c completion) {
	sequence := uint32(c.ID)
	if sequence-q.oldest >= q.next-q.oldest {
		return // flush has ended it already
	}
	r := q.request(sequence)
	r.ended = true
	r.result = c
	if q.inOrder {
		for earlier := q.oldest; earlier != sequence; earlier++ {
			q.endSkipped(q.request(earlier))
		}
	}
	q.retire()
}

// endSkipped ends a request that has had no completion, though a later one has. A device skips a
// signaled one only when its QP has failed, so that one must not pass for a success.
func (q *queue) endSkipped(r *request) {
	r.ended = true
	if r.signaled {
		r.result.Outcome = driver.Outcome{Status: driver.Flushed, QPNum: q.qpNum}
	}
}

func (q *queue) retire() {
	for ; q.oldest != q.next && q.request(q.oldest).ended; q.oldest++ {
		r := q.request(q.oldest)
		q.pd.revoke(r.keys)
		if r.signaled || r.result.Status != driver.Success {
			r.result.ID = r.id
			if r.emptyRead {
				r.result.Len = 0
			}
			q.cq.ready = append(q.cq.ready, r.result)
		}
	}
}

// flush ends every request that the device, which has stopped, has not completed.
// The caller holds posting.
func (q *queue) flush() {
	q.cq.update(func() {
		if !q.flushed {
			q.cq.collect()
			q.flushed = true
		}
		for sequence := q.oldest; sequence != q.next; sequence++ {
			r := q.request(sequence)
			if !r.ended {
				r.ended = true
				r.result.Outcome = driver.Outcome{Status: driver.Flushed, QPNum: q.qpNum}
			}
		}
		q.retire()
	})
}

// drop forgets the requests of a QP that has been reset or destroyed. Those that the device has
// completed or flushed by then stay in the CQ, and the others give no completion.
func (q *queue) drop() {
	q.cq.update(q.cq.collect)
	outstanding := q.depth - q.room()
	q.withdraw(outstanding)
}

func (q *queue) close() {
	q.drop()
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	delete(q.cq.queues, q.tag)
}
