package engine

import (
	"maps"
	"slices"
	"time"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
)

// Counters say what a connection has done so far. All but LockedBytes only grow.
type Counters struct {
	// BytesSent and BytesReceived count the caller's data, without the protocol's own.
	BytesSent, BytesReceived uint64
	// MessagesSent and MessagesReceived count the messages that carried it.
	MessagesSent, MessagesReceived uint64
	// Stalled is how long data has waited for the peer to grant credits or room. It grows when the
	// peer reads too slowly, or its buffer is too small for the link.
	Stalled time.Duration
	// Registrations counts the times that memory was registered for the connection.
	Registrations uint64
	// LockedBytes is how much registered memory the connection holds now.
	LockedBytes int64
}

func (c *Counters) add(more Counters) {
	c.BytesSent += more.BytesSent
	c.BytesReceived += more.BytesReceived
	c.MessagesSent += more.MessagesSent
	c.MessagesReceived += more.MessagesReceived
	c.Stalled += more.Stalled
	c.Registrations += more.Registrations
	c.LockedBytes += more.LockedBytes
}

// Stats describe a connection at one moment.
type Stats struct {
	Device string
	Port   uint8
	// GID is this end's address on the wire, and MTU the largest payload of a packet. The device is
	// asked at the first call, so they are zero if that comes after Close.
	GID gid.GID
	MTU mtu.MTU
	Counters
}

// ListenerStats describe a listener at one moment.
type ListenerStats struct {
	// Device is empty if the listener is on every address.
	Device string
	// Accepted counts the handshakes that succeeded, and Open those connections that are not yet closed.
	Accepted uint64
	Open     int
	// RefusedBacklog counts the dialers that were refused because too many connections waited.
	RefusedBacklog uint64
	// RefusedResources counts those refused for a failure of this side's, such as a want of locked memory.
	RefusedResources uint64
	// Rejected counts the requests of other protocols or versions, probes, and those that the program rejected.
	Rejected uint64
	// FailedHandshakes counts the dialers that got their answer, and then left or stayed silent.
	FailedHandshakes uint64
	// Counters are the sums over all the listener's connections, open and closed.
	Counters
}

// stopwatch times the current stall.
type stopwatch struct {
	running bool
	since   time.Duration
}

// Stall says whether data waits for the peer's credits. It reads the clock only when that
// changes. It needs the lock.
func (c *Conn) Stall(on bool) {
	if on != c.stall.running {
		c.countStall(on)
	}
}

// countStall adds the time of the stall so far to the counters, and restarts or stops the stopwatch.
func (c *Conn) countStall(running bool) {
	now := clock()
	if c.stall.running {
		c.Counters.Stalled += now - c.stall.since
	}
	c.stall = stopwatch{running, now}
}

func (c *Conn) counters() Counters {
	c.Lock()
	defer c.Unlock()
	c.countStall(c.stall.running)
	return c.Counters
}

// Stats returns the connection's statistics. The lock must not be held.
func (c *Conn) Stats() Stats {
	p := c.findPath()
	return Stats{Device: c.Device().Name(), Port: c.Port(), GID: p.gid, MTU: p.mtu, Counters: c.counters()}
}

type path struct {
	gid gid.GID
	mtu mtu.MTU
}

// findPath queries the QP at the first call of Stats, and not during set-up, since each query is a
// firmware command on a NIC.
func (c *Conn) findPath() path {
	c.Lock()
	p := c.path
	started := c.handler != nil
	c.Unlock()
	if p.mtu != 0 || !started {
		return p
	}
	attrs, err := c.qp.Query()
	if err != nil {
		return p
	}
	p.mtu = attrs.PathMTU
	table, err := c.Device().QueryGIDs(c.Port())
	if err != nil {
		return p // the GID is zero for now, and the next call tries again
	}
	for _, entry := range table {
		if entry.Index == attrs.AddressVector.SourceGIDIndex {
			p.gid = entry.GID
		}
	}
	c.Lock()
	defer c.Unlock()
	c.path = p
	return p
}

// Stats returns the listener's statistics.
func (l *Listener) Stats() ListenerStats {
	l.mu.Lock()
	stats := l.stats
	open := slices.Collect(maps.Keys(l.open))
	l.mu.Unlock()
	stats.Open = len(open)
	for _, c := range open {
		stats.add(c.counters())
	}
	return stats
}
