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
	pollingCheckInterval = time.Millisecond
	// A nap begins after this many polls have found work with no Arm among them.
	minPollsNeeded = 4
	// The number doubles, up to this, whenever the pollers leave work to lie.
	maxPollsNeeded = 4096
)

const (
	spinTime       = 10 * time.Microsecond
	maxSpinBackoff = 255
)

// pollingState is the part of a link that decides who reads its ring, and when. It changes
// under the link's inMu, but for the setting of armed.
type pollingState struct {
	pollingMode              atomic.Bool
	armed                    atomic.Bool // a CQ was, and polls is yet to be cleared
	polls                    int
	pollsNeeded              int
	spinsToSkip, spinBackoff int // turns to go without lingering: now, and after the last miss
}

// run serves the link until either end closes it.
func (l *link) run() {
	defer l.close()
	var rings [64]byte
	var deadline time.Time
	for timedOut := false; ; {
		polling := l.serve(timedOut)
		if polling || !deadline.IsZero() {
			deadline = time.Time{}
			if polling {
				deadline = time.Now().Add(pollingCheckInterval)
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
func (l *link) serve(timedOut bool) (polling bool) {
	l.inMu.Lock()
	defer l.inMu.Unlock()
	worked := l.work()
	if l.pollingMode.Load() && !timedOut {
		return true // a ring from before the nap
	}
	if l.updatePollingMode(worked) {
		return true
	}
	for !l.node.closed.Load() && (worked && l.spin() || !l.requestDoorbell()) {
		// Let others in, however long the peer keeps the ring full.
		l.inMu.Unlock()
		l.inMu.Lock()
		worked = l.work()
	}
	return false
}

// updatePollingMode reports whether the pollers have earned a nap, or another one.
func (l *link) updatePollingMode(foundWork bool) bool {
	polling := l.polls >= l.pollsNeeded
	if l.pollingMode.Load() {
		polling = l.polls >= 2*minPollsNeeded
		if polling {
			l.pollsNeeded = minPollsNeeded
		} else if foundWork {
			l.pollsNeeded = min(4*l.pollsNeeded, maxPollsNeeded)
		}
		l.polls = 0
	}
	// Either this sees an Arm that runs beside it, or that Arm sees the nap.
	l.pollingMode.Store(polling)
	if l.noticeArm() || !polling {
		l.pollingMode.Store(false)
		return false
	}
	l.polls = 0
	l.in.wantsDoorbell.Store(0)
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

// spin watches the ring for a moment after a packet that woke no user, as such packets
// come in runs. It reports whether another came. Each miss makes it skip more turns.
func (l *link) spin() bool {
	p := &l.packet
	if l.dialed || l.corrupt || p.last() && (remoteRight(p.op) == 0 || p.op == driver.OpWriteImm) {
		return false
	}
	if l.spinsToSkip > 0 {
		l.spinsToSkip--
		return false
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if l.hasWork() {
			l.spinBackoff = 0
			return true
		}
	}
	l.spinBackoff = min(2*l.spinBackoff+1, maxSpinBackoff)
	l.spinsToSkip = l.spinBackoff
	return false
}

// requestDoorbell asks for the doorbell, unless there is work.
func (l *link) requestDoorbell() bool {
	if l.hasWork() {
		return false
	}
	l.in.wantsDoorbell.Store(1)
	return !l.hasWork()
}

// workForPoller lends the link a goroutine that polls.
func (l *link) workForPoller() {
	if !l.inMu.TryLock() {
		return
	}
	if !l.closed && l.work() {
		l.noticeArm()
		l.polls++
	}
	l.inMu.Unlock()
}

// leavePollingMode is called when a poller is about to park.
func (l *link) leavePollingMode() {
	l.armed.Store(true)
	if !l.pollingMode.Load() {
		return
	}
	l.inMu.Lock()
	defer l.inMu.Unlock()
	if l.pollingMode.Swap(false) && !l.closed {
		// What came before the flag was set brings no ring, and all of it is read here.
		l.in.wantsDoorbell.Store(1)
		l.work()
	}
}

// drainLinks handles all that other processes have sent so far, as a NIC would have done
// long before its user could act on news that came after.
func (n *node) drainLinks() {
	for _, l := range n.allLinks() {
		l.inMu.Lock()
		if !l.closed {
			l.work()
		}
		l.inMu.Unlock()
	}
}
