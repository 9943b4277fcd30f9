package endpoint

import (
	"testing"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// CopyLimit is lower in tests, so that those of the way in place move fewer bytes.
const CopyLimit = 1 << 20

// UsualAnswerGrace is the answerGrace of programs.
var UsualAnswerGrace = answerGrace

// Tests must not depend on the load of the machine, or on its locked-memory limit, unless they ask to.
func init() {
	copyLimit = CopyLimit
	answerGrace = time.Minute
	lockedMemory.limit = func() (uint64, bool) { return 0, false }
}

func replace[T any](t testing.TB, variable *T, value T) {
	usual := *variable
	*variable = value
	t.Cleanup(func() { *variable = usual })
}

// TrustAllWindows makes the test's endpoints use windows on Soft-RoCE too.
func TrustAllWindows(t testing.TB) {
	replace(t, &trustsWindows, func(*sideway.Device) bool { return true })
}

// HasWindows reports whether an endpoint uses memory windows.
func HasWindows(e *Endpoint) bool { return trustsWindows(e.Device()) }

func SetAnswerGrace(t testing.TB, d time.Duration) { replace(t, &answerGrace, d) }

func SetMaxRetiredWindows(t testing.TB, n int) { replace(t, &maxRetiredWindows, n) }

func SetShrinkAfter(t testing.TB, d time.Duration) { replace(t, &shrinkAfter, d) }

// SetLockedMemoryLimit makes the test's endpoints believe in a limit.
func SetLockedMemoryLimit(t testing.TB, bytes uint64) {
	replace(t, &lockedMemory.limit, func() (uint64, bool) { return bytes, true })
}

// UseRealLockedMemoryLimit is for a process that runs no other test.
func UseRealLockedMemoryLimit() { lockedMemory.limit = bridge.LockedMemoryLimit }

// BudgetTaken returns how much memory the process has locked for speed.
func BudgetTaken() int64 {
	lockedMemory.mu.Lock()
	defer lockedMemory.mu.Unlock()
	return lockedMemory.taken
}

// State is what tests watch of an endpoint's inside.
type State struct {
	Requests   uint64 // ever posted to the send queue
	SendQueue  int    // as the device has granted it
	DataRoom   int    // the work requests that reads and writes may post now
	Unexpected int    // messages and rendezvous requests that have no receive
	Rendezvous []sideway.RemoteBuffer
	Receives   int  // that have begun and not ended
	Transmits  int  // the same of the other operations
	Windows    int  // that are free for large messages
	FrameSize  int  // of the next frame out
	Resizing   bool // in either direction
}

func StateOf(e *Endpoint) State {
	e.conn.Lock()
	defer e.conn.Unlock()
	s := State{
		Requests: e.sq.posted(), DataRoom: e.sq.dataRoom(), Transmits: e.liveTransmits, Windows: len(e.mem.messageWindows),
		FrameSize: e.tx.frameSize(), Resizing: e.resize.state != sizeSteady || e.resize.answerDue || e.mem.running,
	}
	s.SendQueue = e.conn.QP().Capacity().MaxSendWR
	s.Receives = len(e.live.filter(func(t *task) bool { return t.kind.receives() }))
	for p := e.in.unexpected.Bytes(); len(p) > 0; p = p[recordLen(p):] {
		s.Unexpected++
	}
	for _, o := range e.in.slots {
		if o.pending() {
			s.Rendezvous = append(s.Rendezvous, o.from)
		}
	}
	return s
}

// Waiting returns the number of events in a queue.
func Waiting(q *EventQueue) int {
	q.queue.mu.Lock()
	defer q.queue.mu.Unlock()
	return q.queue.items.count
}

// SetMaxBind spares a test a region of 2 GiB, and returns the former limit.
func SetMaxBind(e *Endpoint, bytes int) (former int) {
	e.conn.Lock()
	defer e.conn.Unlock()
	former, e.mem.maxBind = e.mem.maxBind, bytes
	return former
}
