package endpoint

import "github.com/rdma/rdma/sideway/internal/engine"

// Stats describe an endpoint at one moment: its Device, Port, GID and MTU, and its Counters.
// Keeping them costs the data path a few additions.
type Stats = engine.Stats

// Counters say what an endpoint has done so far. MessagesSent and MessagesReceived count its sends
// and receives. BytesSent and BytesReceived count their data, and that of its own writes and reads.
// Stalled is how long messages have waited for the peer's credits. Registrations counts all that
// were made through the endpoint, while LockedBytes is only what it holds now for its own use.
type Counters = engine.Counters

// ListenerStats describe a listener at one moment: its Device, the connections that it has Accepted
// and that are still Open, the dialers that it has turned away (RefusedBacklog, RefusedResources,
// Rejected), its FailedHandshakes, and the sums of all its endpoints' Counters.
type ListenerStats = engine.ListenerStats

// Stats returns the endpoint's statistics. It also works after Close.
func (e *Endpoint) Stats() Stats { return e.conn.Stats() }

// Stats returns the listener's statistics. It also works after Close.
func (l *Listener) Stats() ListenerStats { return l.requests.Stats() }

// count counts an operation that has moved its bytes.
func (e *Endpoint) count(kind Kind, size int) {
	c := &e.conn.Counters
	switch kind {
	case KindSend:
		c.MessagesSent++
		c.BytesSent += uint64(size)
	case KindRecv:
		c.MessagesReceived++
		c.BytesReceived += uint64(size)
	case KindWrite:
		c.BytesSent += uint64(size)
	case KindRead:
		c.BytesReceived += uint64(size)
	}
}

func (e *Endpoint) countRegistration(locked int) {
	e.conn.Counters.Registrations++
	e.conn.Counters.LockedBytes += int64(locked)
}

func (e *Endpoint) countRelease(locked int) { e.conn.Counters.LockedBytes -= int64(locked) }
