package soft

import (
	"net"
	"sync"
	"sync/atomic"
	"unsafe"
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
	inMu    sync.Mutex
	in      ringReader
	packet  packet
	route   route
	ack     reply  // held back while later ones may stand for it
	replies uint64 // ever written
	after   aftermath
	garbled bool
	waker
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
	l.pollsToNap = minPollsToNap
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
	case l.garbled:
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
			l.garbled = true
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
	l.after.run()
	l.after.empty()
	l.resumeWaiters()
	return true
}

func (l *link) release() { l.wakePeer(l.in.release()) }

func (l *link) wakePeer(needed bool) {
	if needed && claim(&l.out.asleep) {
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
