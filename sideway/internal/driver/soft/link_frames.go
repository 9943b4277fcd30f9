package soft

import "github.com/rdma/rdma/qpstate"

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
		if q.sq.queuedOn != l {
			q.sq.queuedOn = l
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
	if !p.fetches() {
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
		if q.sq.queuedOn == l {
			q.sq.queuedOn = nil
		}
		q.pumpAndUnlock()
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
		q.pumpAndUnlock()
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
		groups.deliver(p, l.node, &l.after)
		return true
	}
	if l.ack.dest != p.src || l.ack.epoch != p.epoch || p.fetches() {
		l.flushAck()
	}
	if p.fetches() {
		p.data = l.out.body()[replySize:][:p.size]
	}
	r := p.answer(verdictLost)
	if q := l.node.qp(p.dest); q != nil {
		r = q.respond(p, &l.after)
	}
	switch {
	case p.transport != uint8(qpstate.RC), r.verdict == verdictMore:
	case r.verdict == verdictAck:
		l.ack = r
	default:
		l.flushAck()
		l.reply(&r)
	}
	return true
}

func (l *link) flushAck() {
	if l.ack.verdict == verdictAck {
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
