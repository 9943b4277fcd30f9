package soft

// This file decides which goroutine reads a link's ring, and when.
//
// Normally the link's own goroutine sleeps on the socket, and the peer rings the doorbell for each
// frame. But a user's goroutine that polls an empty CQ also reads the ring (workForPoller). Once
// such polls have found work often enough, the link enters polling mode. It then asks for no
// doorbell, so a transfer costs no system call, and its goroutine only looks at the ring once a
// millisecond.
//
// The link leaves polling mode when a CQ is armed, since that user is about to sleep, or when too
// few polls have found work since the last look.

import (
	"os"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	// pollingCheckInterval is how often the link's goroutine wakes in polling mode.
	pollingCheckInterval = time.Millisecond
	// minPollsNeeded is how many polls must find work, with no Arm among them, for polling mode to begin.
	minPollsNeeded = 4
	// maxPollsNeeded limits that number, which grows whenever the pollers leave work undone.
	maxPollsNeeded = 4096
)

const (
	// spinTime is how long spin waits for another packet.
	spinTime = 10 * time.Microsecond
	// maxSpinBackoff limits how many spins are skipped after those that found nothing.
	maxSpinBackoff = 255
)

// pollingState is the part of a link that this file uses. It changes under the link's inMu, except that armed
// is set without it.
type pollingState struct {
	pollingMode atomic.Bool
	// armed is set when a CQ has been armed, until polls is cleared for that.
	armed atomic.Bool
	// polls counts the polls that have found work.
	polls       int
	pollsNeeded int
	spinsToSkip int
	spinBackoff int // what spinsToSkip was set to after the last spin that found nothing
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

// serve does what work there is, and reports whether the link is in polling mode. If it is not, the peer will
// ring the doorbell for the next frame.
func (l *link) serve(timedOut bool) (polling bool) {
	l.inMu.Lock()
	defer l.inMu.Unlock()
	worked := l.work()
	if l.pollingMode.Load() && !timedOut {
		return true // this doorbell was rung before polling mode began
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

// updatePollingMode enters, continues or leaves polling mode, and reports whether it is on. foundWork says
// that the link's own goroutine has just found work.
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
	// The store comes before the check, so either this sees a concurrent Arm, or that Arm sees polling mode.
	l.pollingMode.Store(polling)
	if l.noticeArm() || !polling {
		l.pollingMode.Store(false)
		return false
	}
	l.polls = 0
	l.in.wantsDoorbell.Store(0)
	return true
}

// noticeArm reports whether a CQ has been armed since the last call, and if so starts the count of polls
// again.
func (l *link) noticeArm() bool {
	if !l.armed.Load() {
		return false
	}
	l.armed.Store(false)
	l.polls = 0
	return true
}

// spin watches the ring for a moment after a packet that completed no receive, since such packets come in
// runs. It reports whether another came. Each time that none does, more spins are skipped.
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

// requestDoorbell asks the peer to ring for its next frame. It reports false if there is work already.
func (l *link) requestDoorbell() bool {
	if l.hasWork() {
		return false
	}
	l.in.wantsDoorbell.Store(1)
	return !l.hasWork()
}

// workForPoller reads the ring on the goroutine of a user who polls, unless another goroutine is reading it.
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

// leavePollingMode is called when a CQ is armed.
func (l *link) leavePollingMode() {
	l.armed.Store(true)
	if !l.pollingMode.Load() {
		return
	}
	l.inMu.Lock()
	defer l.inMu.Unlock()
	if l.pollingMode.Swap(false) && !l.closed {
		// No doorbell will ring for the frames that came before this flag was set, so they are read here.
		l.in.wantsDoorbell.Store(1)
		l.work()
	}
}

// drainLinks handles all that other processes have sent so far. A NIC would have done so long before its user
// could act on anything that happened later.
func (n *node) drainLinks() {
	for _, l := range n.allLinks() {
		l.inMu.Lock()
		if !l.closed {
			l.work()
		}
		l.inMu.Unlock()
	}
}
