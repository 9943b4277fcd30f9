package soft

import (
	"net"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
)

// link carries the requests of one process to another, and their replies back. The
// frames go through shared memory. The socket is the doorbell, and its closing is how
// each end learns that the other has gone.
type link struct {
	node   *node
	conn   *net.UnixConn
	bell   *doorbell
	memory []byte
	dialed bool  // this end sends the requests
	to     block // if dialed, the QP numbers that it reaches

	// inMu is taken before any QP's lock.
	inMu     sync.Mutex
	in       ringReader
	packet   packet
	route    route
	ack      reply  // held back while later ones may stand for it
	replies  uint64 // ever written
	deferred deferredWork
	corrupt  bool
	pollingState
	_ cacheLine

	// outMu is taken after a QP's lock. An end that was not dialed writes under inMu.
	outMu   sync.Mutex
	out     ringWriter
	waiters fifo[*qp] // for room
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
	l.in.ring, l.out.ring = &shared.requests, &shared.replies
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

// work handles the frames that have arrived so far, and resumes the QPs that waited
// for room. It reports whether there was anything to do.
func (l *link) work() bool {
	if !l.hasWork() {
		return false
	}
	end, replied := l.in.read+l.in.unread(), l.replies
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

func (l *link) release() { l.wakePeer(l.in.release()) }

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
	sendFull              // the QP is kicked when there is room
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
		// Room that came before waiting was set has woken nobody.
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

// resumeWaiters gives each QP that waits for room one turn, while there is any.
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

// forget takes q off the waiters, which a stopped peer would otherwise keep for ever.
func (l *link) forget(q *qp) {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	for range l.waiters.len {
		if other := l.popWaiter(); other != q {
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
	if q := l.node.qp(r.dest); q != nil && q.transport == qpstate.RC {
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
	p.route, p.data = &l.route, body[copy(bytesOf(&l.route), body):]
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
	if q := l.node.qp(p.dest); q != nil {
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

// reply publishes r. The data of a read already lies behind its place.
func (l *link) reply(r *reply) {
	l.out.publish(copy(l.out.body(), bytesOf(r)) + int(r.size))
	l.replies++
	l.wakePeer(r.size == maxPayload)
}
