package soft

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/pkg/errors"
)

// While users poll, they read the rings themselves, and the link's goroutine naps so
// that the peer need not ring the doorbell: a transfer then costs no system call.
const (
	napTime = time.Millisecond
	// A nap begins after this many polls have found work with no Arm among them.
	minPollsToNap = 4
	// The number doubles, up to this, whenever the pollers leave work to lie.
	maxPollsToNap = 4096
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
	inMu       sync.Mutex
	in         ringReader
	packet     packet
	route      route
	ack        reply  // held back while later ones may stand for it
	replies    uint64 // ever written
	after      aftermath
	napping    bool
	polls      int
	pollsToNap int
	garbled    bool
	_          cacheLine

	// outMu is taken after a QP's lock. An end that was not dialed writes under inMu.
	outMu   sync.Mutex
	out     ringWriter
	waiters fifo[*qp] // for room
	waiting atomic.Bool
	stalled atomic.Bool // datagrams have given up waiting for room
	closed  bool        // written under both locks
}

func newLink(n *node, conn *net.UnixConn, memory []byte, dialed bool) *link {
	shared := (*sharedMemory)(unsafe.Pointer(unsafe.SliceData(memory)))
	l := &link{node: n, conn: conn, bell: newDoorbell(conn), memory: memory, dialed: dialed, pollsToNap: minPollsToNap}
	l.in.ring, l.out.ring = &shared.requests, &shared.replies
	if dialed {
		l.in.ring, l.out.ring = l.out.ring, l.in.ring
	}
	return l
}

// run serves the link until either end closes it.
func (l *link) run() {
	defer l.close()
	var rings [64]byte
	var deadline time.Time
	for timedOut := false; ; {
		nap := l.serve(timedOut)
		if nap || !deadline.IsZero() {
			if deadline = (time.Time{}); nap {
				deadline = time.Now().Add(napTime)
			}
			_ = l.conn.SetReadDeadline(deadline) // fails only once closed, as Read then does
		}
		_, err := l.conn.Read(rings[:])
		if timedOut = errors.Is(err, os.ErrDeadlineExceeded); err != nil && !timedOut {
			return
		}
	}
}

// serve does what work there is, and reports whether to nap. If not, the peer will
// ring for the next.
func (l *link) serve(timedOut bool) (nap bool) {
	l.inMu.Lock()
	defer l.inMu.Unlock()
	worked := l.work()
	switch {
	case !l.napping:
		l.napping = l.polls >= l.pollsToNap
	case !timedOut:
		return true // a ring from before the nap
	case l.polls >= 2*minPollsToNap:
		l.pollsToNap = minPollsToNap
	default:
		l.napping = false
		if worked {
			l.pollsToNap = min(4*l.pollsToNap, maxPollsToNap)
		}
	}
	if l.napping {
		l.polls = 0
		l.in.asleep.Store(0)
		return true
	}
	for !l.sleep() {
		// Let an Arm in, however long the peer keeps the ring full.
		l.inMu.Unlock()
		l.inMu.Lock() //nolint:staticcheck // see above
		l.work()
	}
	return false
}

// sleep asks for the doorbell, unless there is work.
func (l *link) sleep() bool {
	if l.hasWork() {
		return false
	}
	l.in.asleep.Store(1)
	return !l.hasWork()
}

// help lends the link a goroutine that polls.
func (l *link) help() {
	if !l.inMu.TryLock() {
		return
	}
	if !l.closed && l.work() {
		l.polls++
	}
	l.inMu.Unlock()
}

// stopNapping is called when a poller is about to park.
func (l *link) stopNapping() {
	l.inMu.Lock()
	defer l.inMu.Unlock()
	l.polls = 0
	if l.napping && !l.closed {
		l.napping = false
		// What came before the flag was set brings no ring, and all of it is read here.
		l.in.asleep.Store(1)
		l.work()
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
