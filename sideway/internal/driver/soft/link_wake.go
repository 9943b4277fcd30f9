package soft

import (
	"os"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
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

const (
	lingerTime = 10 * time.Microsecond
	maxSkips   = 255
)

// waker is the part of a link that decides who reads its ring, and when. It changes
// under the link's inMu, but for the setting of armed.
type waker struct {
	napping      atomic.Bool
	armed        atomic.Bool // a CQ was, and polls is yet to be cleared
	polls        int
	pollsToNap   int
	skip, missed int // turns to go without lingering: now, and after the last miss
}

// run serves the link until either end closes it.
func (l *link) run() {
	defer l.close()
	var rings [64]byte
	var deadline time.Time
	for timedOut := false; ; {
		nap := l.serve(timedOut)
		if nap || !deadline.IsZero() {
			deadline = time.Time{}
			if nap {
				deadline = time.Now().Add(napTime)
			}
			_ = l.conn.SetReadDeadline(deadline) // fails only once closed, as Read then does
		}
		_, err := l.conn.Read(rings[:])
		timedOut = errors.Is(err, os.ErrDeadlineExceeded)
		if err != nil && !timedOut {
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
	if l.napping.Load() && !timedOut {
		return true // a ring from before the nap
	}
	if l.startNap(worked) {
		return true
	}
	for !l.node.closed.Load() && (worked && l.linger() || !l.sleep()) {
		// Let others in, however long the peer keeps the ring full.
		l.inMu.Unlock()
		l.inMu.Lock()
		worked = l.work()
	}
	return false
}

// startNap reports whether the pollers have earned a nap, or another one.
func (l *link) startNap(foundWork bool) bool {
	nap := l.polls >= l.pollsToNap
	if l.napping.Load() {
		nap = l.polls >= 2*minPollsToNap
		if nap {
			l.pollsToNap = minPollsToNap
		} else if foundWork {
			l.pollsToNap = min(4*l.pollsToNap, maxPollsToNap)
		}
		l.polls = 0
	}
	// Either this sees an Arm that runs beside it, or that Arm sees the nap.
	l.napping.Store(nap)
	if l.noticeArm() || !nap {
		l.napping.Store(false)
		return false
	}
	l.polls = 0
	l.in.asleep.Store(0)
	return true
}

func (l *link) noticeArm() bool {
	if !l.armed.Load() {
		return false
	}
	l.armed.Store(false)
	l.polls = 0
	return true
}

// linger watches the ring for a moment after a packet that woke no user, as such packets
// come in runs. It reports whether another came. Each miss makes it skip more turns.
func (l *link) linger() bool {
	p := &l.packet
	if l.dialed || l.garbled || p.last() && (remoteRight(p.op) == 0 || p.op == driver.OpWriteImm) {
		return false
	}
	if l.skip > 0 {
		l.skip--
		return false
	}
	for start := time.Now(); time.Since(start) < lingerTime; {
		if l.hasWork() {
			l.missed = 0
			return true
		}
	}
	l.missed = min(2*l.missed+1, maxSkips)
	l.skip = l.missed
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
		l.noticeArm()
		l.polls++
	}
	l.inMu.Unlock()
}

// stopNapping is called when a poller is about to park.
func (l *link) stopNapping() {
	l.armed.Store(true)
	if !l.napping.Load() {
		return
	}
	l.inMu.Lock()
	defer l.inMu.Unlock()
	if l.napping.Swap(false) && !l.closed {
		// What came before the flag was set brings no ring, and all of it is read here.
		l.in.asleep.Store(1)
		l.work()
	}
}

// catchUp handles all that other processes have sent so far, as a NIC would have done
// long before its user could act on news that came after.
func (n *node) catchUp() {
	for _, l := range n.allLinks() {
		l.inMu.Lock()
		if !l.closed {
			l.work()
		}
		l.inMu.Unlock()
	}
}
