package soft

// A link carries the requests of one process to another, and their replies back. Traffic in the
// other direction has a link of its own.
//
// Frames go through two rings in shared memory (ring.go). The link's socket carries no data. A byte
// on it is a doorbell that wakes the reader, and its closing tells each end that the other has gone.
//
// The end that dialed writes requests and reads replies. If its ring is full, a QP joins the
// waiters and is resumed when there is room. The other end executes a request only when it has
// room for the reply, so it never has to wait. It sends one acknowledgement for a run of messages.
//
// link_polling.go decides which goroutine reads the ring.

import (
	"net"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
)

// link is one end of a link.
type link struct {
	node   *node
	conn   *net.UnixConn
	bell   *doorbell
	memory []byte
	dialed bool  // this end sends the requests
	to     block // if dialed, the QP numbers that it reaches

	// inMu guards the reading side. It is taken before the lock of any QP.
	inMu     sync.Mutex
	in       ringReader
	packet   packet
	route    route
	ack      reply  // not sent yet, since a later acknowledgement may cover it
	replies  uint64 // how many have been written
	deferred deferredWork
	// corrupt is set once the peer has written a malformed frame.
	corrupt bool
	pollingState
	_ cacheLine

	// outMu guards the writing side, and is taken after the lock of a QP. The end that was not dialed writes
	// under inMu instead.
	outMu   sync.Mutex
	out     ringWriter
	waiters fifo[*qp] // the QPs that wait for room
	waiting atomic.Bool
	stalled atomic.Bool // datagrams have given up waiting for room
	closed  bool        // written under both locks
}

func newLink(n *node, conn *net.UnixConn, memory []byte, dialed bool) *link {
	l := &link{node: n, conn: conn, bell: newDoorbell(conn), memory: memory, dialed: dialed}
	l.pollsNeeded = minPollsNeeded
	l.attach((*sharedMemory)(unsafe.Pointer(unsafe.SliceData(memory))))
	return l
}

func (l *link) attach(shared *sharedMemory) {
	l.in.ring = &shared.requests
	l.out.ring = &shared.replies
	if l.dialed {
		l.in.ring, l.out.ring = l.out.ring, l.in.ring
	}
}

func (l *link) hasWork() bool {
	switch {
	case l.corrupt:
		return false
	case !l.dialed:
		return l.in.unread() != 0 && l.out.hasRoom()
	case l.in.unread() != 0:
		return true
	case !l.waiting.Load():
		return false
	}
	l.outMu.Lock()
	defer l.outMu.Unlock()
	return l.out.hasRoom()
}

// work handles the frames that have arrived so far, and resumes the QPs that waited for room. It reports
// whether there was anything to do. The caller holds inMu.
func (l *link) work() bool {
	if !l.hasWork() {
		return false
	}
	end := l.in.read + l.in.unread()
	replied := l.replies
	for released := l.in.read; l.in.read != end && (l.dialed || l.out.hasRoom()); {
		body := l.in.next(end - l.in.read)
		if l.dialed && !l.handleReply(body) || !l.dialed && !l.handleRequest(body) {
			l.corrupt = true
			_ = l.conn.Close() // run sees it and cleans up
			break
		}
		if l.in.read-released >= ringSize/4 {
			released = l.in.read
			l.release()
		}
	}
	l.flushAck()
	l.release()
	l.wakePeer(l.replies != replied)
	l.deferred.run()
	l.deferred.reset()
	l.resumeWaiters()
	return true
}

// release gives the frames that have been read back to the writer, and wakes it if it waits for room.
func (l *link) release() { l.wakePeer(l.in.release()) }

// wakePeer rings the doorbell if needed is set and the peer has asked for it.
func (l *link) wakePeer(needed bool) {
	if needed && testAndClear(&l.out.wantsDoorbell) {
		l.bell.ring()
	}
}

// close handles what the peer left in the ring, then frees the link.
func (l *link) close() {
	_ = l.conn.Close() // possibly for the second time
	l.inMu.Lock()
	l.work()
	l.outMu.Lock()
	l.closed = true
	l.waiters = fifo[*qp]{}
	l.outMu.Unlock()
	unmapMemory(l.memory)
	l.inMu.Unlock()
	l.node.dropLink(l)
}

// sendResult is what became of a packet given to a link.
type sendResult uint8

const (
	sendQueued sendResult = iota
	sendFull              // the QP's send queue is run again when there is room
	sendDropped
)

// send writes a packet of q, whose send queue is locked. It never waits.
func (l *link) send(q *qp, p *packet) sendResult {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	if l.closed {
		q.sq.link = nil
		return sendDropped
	}
	if !l.out.hasRoom() {
		if q.transport == qpstate.UD && l.stalled.Load() {
			return sendDropped
		}
		if q.sq.waitingOn != l {
			q.sq.waitingOn = l
			*l.waiters.push() = q
			l.waiting.Store(true)
		}
		// Check again: room that appeared before waiting was set has woken nobody.
		if !l.out.hasRoom() {
			return sendFull
		}
	}
	if l.stalled.Load() {
		l.stalled.Store(false)
	}
	body := l.out.body()
	n := copy(body, bytesOf(&p.request))
	n += copy(body[n:], bytesOf(p.route))
	if !p.isReadOrAtomic() {
		n += copy(body[n:], p.data)
	}
	l.out.publish(n)
	l.wakePeer(true)
	return sendQueued
}

// resumeWaiters gives each QP that waits for room one turn, as long as there is room.
func (l *link) resumeWaiters() {
	if !l.waiting.Load() {
		return
	}
	l.outMu.Lock()
	defer l.outMu.Unlock()
	for turns := l.waiters.len; turns > 0 && l.waiters.len > 0 && l.out.hasRoom(); turns-- {
		q := l.popWaiter()
		l.outMu.Unlock()
		q.sq.mu.Lock()
		if q.sq.waitingOn == l {
			q.sq.waitingOn = nil
		}
		q.processSendsAndUnlock()
		l.outMu.Lock()
	}
	l.waiting.Store(l.waiters.len > 0)
}

func (l *link) popWaiter() *qp {
	slot := l.waiters.at(0)
	q := *slot
	*slot = nil
	l.waiters.pop()
	return q
}

// forget removes q from the waiters. If the peer has stopped, nothing else would.
func (l *link) forget(q *qp) {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	for range l.waiters.len {
		other := l.popWaiter()
		if other != q {
			*l.waiters.push() = other
		}
	}
}

// handleReply passes a frame to the QP that it answers, and reports whether it was well formed.
func (l *link) handleReply(body []byte) bool {
	var r reply
	if len(body) < replySize {
		return false
	}
	data := body[copy(bytesOf(&r), body):]
	if !r.wellFormed(len(data)) {
		return false
	}
	q := l.node.qp(r.dest)
	if q != nil && q.transport == qpstate.RC {
		q.sq.mu.Lock()
		if q.sq.link == l {
			q.handleRemoteReply(&r, data)
		}
		q.processSendsAndUnlock()
	}
	return true
}

// handleRequest executes a frame, and reports whether it was well formed.
func (l *link) handleRequest(body []byte) bool {
	if len(body) < requestSize {
		return false
	}
	p := &l.packet
	body = body[copy(bytesOf(&p.request), body):]
	p.route = &l.route
	p.data = body[copy(bytesOf(&l.route), body):]
	if !p.wellFormed() {
		return false
	}
	if p.dest == multicastQP {
		groups.deliver(p, l.node, &l.deferred)
		return true
	}
	if l.ack.dest != p.src || l.ack.attempt != p.attempt || p.isReadOrAtomic() {
		l.flushAck()
	}
	if p.isReadOrAtomic() {
		p.data = l.out.body()[replySize:][:p.size]
	}
	r := p.answer(replyLost)
	q := l.node.qp(p.dest)
	if q != nil {
		r = q.respond(p, &l.deferred)
	}
	switch {
	case p.transport != uint8(qpstate.RC), r.kind == replyMore:
	case r.kind == replyAck:
		l.ack = r
	default:
		l.flushAck()
		l.reply(&r)
	}
	return true
}

func (l *link) flushAck() {
	if l.ack.kind == replyAck {
		l.reply(&l.ack)
		l.ack = reply{}
	}
}

// reply publishes r. The data of a read is in the ring already, right behind the place of r.
func (l *link) reply(r *reply) {
	l.out.publish(copy(l.out.body(), bytesOf(r)) + int(r.size))
	l.replies++
	l.wakePeer(r.size == maxPayload)
}
