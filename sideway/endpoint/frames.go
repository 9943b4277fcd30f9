package endpoint

// This file packs records into frames, posts the frames, and accounts for the QP's send queue.
//
// A frame is one RDMA send, into a receive that the peer has posted already. One frame at a time is open for
// records. It is sent when it is full, or else at the next flush.
//
// The exception is a burst of eager messages. After the first few frames, the open frame is held until the
// peer's device has acknowledged the frame before it, so that many messages share one send. Any other record,
// a message from the peer, or a caller that blocks ends the wait.
//
// Each frame takes one of the peer's frame credits, and its header returns the credits that this side owes.
//
// The rest of the package takes a completion from the send queue to mean that the peer's device has
// every request up to that one. On iWARP a send or write completes as soon as TCP has it, and only a
// read waits for the peer. So there only reads are signaled: where the completion of another request
// is needed, sendQueue.track puts an empty read with the same id behind it.

import (
	"github.com/rdma/rdma/sideway"
)

// burstFrames is how many frames of eager messages go out in a row before later messages are coalesced.
const burstFrames = 4

// transmitter packs records into frames, and sends those as the peer's credits allow.
type transmitter struct {
	credits  credits // what this side may still send
	base     *slab   // the small send buffers that the endpoint starts with
	buffers  *slab   // the send buffers in use: base, or larger ones
	peerSize int     // the size of the receive that the next frame lands in
	sent     uint64  // how many frames were ever sent
	inline   int     // the most bytes that a work request can carry inline

	open       openFrame
	signalNext bool // a frame must be sent, even an empty one, and its completion is needed
	// burstLen counts the frames with eager messages since one was last received, or the burst has paused.
	burstLen int
	// coalesceUntil is the work request until whose completion a frame of eager messages is held.
	coalesceUntil uint64
}

// openFrame is the frame that records are added to.
type openFrame struct {
	bytes      []byte // what it holds so far, with its full size as the capacity; nil if no frame is open
	buffer     buffer
	hasMessage bool // it has an eager message
	urgent     bool // the next flush must send it
}

// frameSize returns the capacity of the next frame to be opened.
func (tx *transmitter) frameSize() int { return min(tx.buffers.size, tx.peerSize) }

// reserve makes room for n more bytes in the open frame, and reports whether it could. It sends a frame that
// is too full, and opens one if none is open.
func (e *Endpoint) reserve(n int) bool {
	tx := &e.tx
	if tx.open.bytes != nil {
		if len(tx.open.bytes)+n <= cap(tx.open.bytes) {
			return true
		}
		filled := len(tx.open.bytes)
		hadMessage := tx.open.hasMessage
		if !e.sendFrame() {
			return false
		}
		if hadMessage {
			e.wantFrames(min(filled+n, maxDataPayload), filled)
		}
	}
	if len(tx.buffers.free) == 0 {
		return false
	}
	tx.open.buffer = tx.buffers.take()
	tx.open.bytes = tx.open.buffer.bytes()[:frameHeaderLen:tx.frameSize()]
	return true
}

// roomForPayload opens a frame for a record that can be cut anywhere, and returns how many bytes
// fit after a prefix of its body. It returns 0 if there is no room now.
func (e *Endpoint) roomForPayload(prefix int) int {
	const minPayload = 64 // less is not worth a record
	if !e.reserve(recordHeaderLen + prefix + minPayload) {
		return 0
	}
	return cap(e.tx.open.bytes) - len(e.tx.open.bytes) - recordHeaderLen - prefix
}

// putRecord adds a record to the open frame, if there is room, and returns its body to fill.
func (e *Endpoint) putRecord(typ recordType, bodyLen int) ([]byte, bool) {
	tx := &e.tx
	size := recordHeaderLen + bodyLen
	if !e.reserve(size) {
		return nil, false
	}
	start := len(tx.open.bytes)
	tx.open.bytes = tx.open.bytes[:start+size]
	putRecordHeader(tx.open.bytes[start:], typ, bodyLen)
	return tx.open.bytes[start+recordHeaderLen:], true
}

// putUrgent is putRecord for a record that the next flush must send.
func (e *Endpoint) putUrgent(typ recordType, bodyLen int) ([]byte, bool) {
	body, ok := e.putRecord(typ, bodyLen)
	if ok {
		e.tx.open.urgent = true
	}
	return body, ok
}

// flush sends the open frame, unless that is held for coalescing, and posts the batch. It sends an empty
// frame if credits or a completion are due.
func (e *Endpoint) flush() {
	tx := &e.tx
	switch {
	case (e.creditsDue() || tx.signalNext) && e.reserve(0):
		e.sendFrame()
	case tx.open.bytes != nil && (tx.open.urgent || e.sq.completed >= tx.coalesceUntil):
		e.sendFrame()
	}
	if e.sq.batch.Len() > 0 {
		e.postBatch()
	}
	// A held frame, a posted operation and a shared receive all wait for completions while no caller polls.
	e.conn.ArmPromptly(tx.open.hasMessage || e.liveUnawaited > 0 || e.bindings.Shared != nil)
}

// beforeWait prepares for a caller to block. It sends a frame that is held, since the caller may be waiting
// for the answer to it. It also posts receives again now, while that delays no send.
func (e *Endpoint) beforeWait() {
	if !e.canPost() {
		return
	}
	if e.tx.open.bytes != nil {
		e.tx.open.urgent = true
		e.flush()
	}
	if e.rx.unposted() >= e.self.frames/4 {
		e.repostReceives()
	}
}

// sendFrame sends the open frame, and reports whether it could. The last frame credit is spent only on
// a frame that returns some, so that the two sides never both run out.
func (e *Endpoint) sendFrame() bool {
	tx, rx, q := &e.tx, &e.rx, &e.sq
	lastCredit := tx.credits.frames == 1
	if tx.credits.frames == 0 || lastCredit && rx.freeFrames() == 0 || q.full() {
		return false
	}
	// If a third of the receives are posted again now, their credits ride on this frame and need none of their own.
	if lastCredit || rx.unposted() >= e.self.frames/3 {
		e.repostReceives()
	}
	putFrameHeader(tx.open.bytes, rx.owed)
	rx.granted.add(rx.owed)
	rx.owed = credits{}
	tx.credits.frames--
	tx.sent++

	id := q.nextID()
	frame := tx.open.buffer
	send := q.batch.Send(id, frame.prefix(len(tx.open.bytes)))
	inline := len(tx.open.bytes) <= tx.inline
	var holds request
	signal := tx.signalNext
	if inline {
		send.Inline()
	} else {
		holds.buffer = frame
		signal = signal || frame.slab.halfUsed()
		e.resize.noteUse(len(tx.open.bytes), tx.base)
	}
	if tx.open.hasMessage {
		tx.burstLen++
		if tx.burstLen >= burstFrames {
			tx.coalesceUntil = id
			signal = true
		}
	}
	if q.completed < e.rma.lastDetachedRead {
		// The message may tell the peer to revoke a key that a canceled read has yet to use.
		send.Fence()
	}
	e.shutdown.frameSent(id)
	q.track(send, holds, signal)
	tx.open = openFrame{}
	tx.signalNext = false
	e.postBatch()
	if inline {
		e.freeBuffer(frame)
	}
	return true
}

// recvID is set in the id of each receive. The id of any other work request is its serial number in the send
// queue.
const recvID = 1 << 62

// The last argument of sendQueue.track.
const signaled, unsignaled = true, false

// sendQueue accounts for the QP's send queue, in which a completion stands for all requests before it.
type sendQueue struct {
	batch          *sideway.Batch
	depth          int           // the most requests that may be posted, not counting the reads that confirm them
	requests       fifo[request] // those that are posted, and not known to be complete
	completed      uint64        // how many are known to be complete, which is the id of the latest of them
	lastSignaled   uint64        // the id of the latest request that brings a completion
	confirmsByRead bool          // set on iWARP
}

// request is what the completion of a work request frees.
type request struct {
	task   *task  // the task that reads or writes, or the send whose window is invalidated; or nil
	buffer buffer // the send buffer that it uses, if any
	offset int    // where its bytes lie in the memory of a task that is copied
	bytes  int    // how many bytes it reads or writes
	isRead bool
}

// posted returns the id of the latest request.
func (q *sendQueue) posted() uint64 { return q.completed + uint64(q.requests.count) }

func (q *sendQueue) nextID() uint64 { return q.posted() + 1 }

func (q *sendQueue) full() bool { return q.requests.count == q.depth }

// dataRoom returns how many more work requests reads, writes and binds may take. The last quarter of the
// queue is kept for frames.
func (q *sendQueue) dataRoom() int { return q.depth - q.depth/4 - q.requests.count }

// track accounts for the request that was last added to the batch. One in each quarter of the
// queue is signaled in any case, so that whoever waits for room is woken.
func (q *sendQueue) track(added sideway.Request, r request, signal bool) {
	q.requests.push(r)
	if r.task != nil {
		r.task.requests++
	}
	if !signal && q.posted()-q.lastSignaled < uint64(q.depth/4) {
		added.Unsignaled()
		return
	}
	q.lastSignaled = q.posted()
	if q.confirmsByRead && !r.isRead {
		added.Unsignaled()
		q.batch.Read(q.posted(), sideway.Buffer{}, sideway.RemoteBuffer{})
	}
}

// postBatch posts the work requests that have been added to the batch.
func (e *Endpoint) postBatch() {
	if e.conn.Err() != nil {
		e.sq.batch.Discard() // a later completion would stand for the requests that were refused
	} else if err := e.sq.batch.Post(); err != nil {
		e.sq.batch.Discard()
		e.conn.Fail(err)
	}
}

// handleSendCompletion handles a successful completion from the send queue, which stands for every work
// request up to its id.
func (e *Endpoint) handleSendCompletion(id uint64) {
	q := &e.sq
	for q.completed < id {
		r := q.requests.pop()
		q.completed++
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
	if id == e.tx.coalesceUntil && !e.tx.open.hasMessage {
		e.tx.burstLen = 0 // no message was held meanwhile, so the burst is over
	}
}
