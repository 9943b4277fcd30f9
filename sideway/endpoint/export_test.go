package endpoint

import (
	"testing"

	"github.com/rdma/rdma/sideway"
)

// TrustAllWindows makes the test's endpoints use windows on Soft-RoCE too.
func TrustAllWindows(t testing.TB) {
	usual := trustsWindows
	trustsWindows = func(*sideway.Device) bool { return true }
	t.Cleanup(func() { trustsWindows = usual })
}

// State is what tests watch of an endpoint's inside.
type State struct {
	Requests uint64 // ever posted to the send queue
	Backlog  int    // bytes
	Offers   []sideway.RemoteBuffer
	Receives int // that have begun and not ended
	Windows  int // that are at hand
}

func StateOf(e *Endpoint) State {
	e.link.Lock()
	defer e.link.Unlock()
	s := State{Requests: e.sq.nextID() - 1, Backlog: e.in.backlog.Len(), Windows: len(e.mem.windows)}
	s.Receives = len(e.live.all(func(t *task) bool { return t.kind.receives() }))
	for slot, o := range e.in.offers {
		if e.in.offered.has(slot) {
			s.Offers = append(s.Offers, o.from)
		}
	}
	return s
}

// Waiting returns the number of events in a queue.
func Waiting(q *EventQueue) int {
	q.box.mu.Lock()
	defer q.box.mu.Unlock()
	return q.box.items.count
}
