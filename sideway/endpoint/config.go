package endpoint

import (
	"cmp"
	"math"
	"net"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/link"
)

// The defaults of a Config, in bytes.
const (
	DefaultMaxMessageSize = 1 << 30
	DefaultEagerLimit     = 16 << 10
	DefaultRecvBuffer     = 256 << 10
)

const (
	defaultFrames        = 16
	defaultLinger        = 10 * time.Second
	defaultCancelTimeout = 5 * time.Second
)

// Config describes endpoints and listeners. The zero value works, and the two ends of a
// connection need not agree on anything.
type Config struct {
	// Device is the only device to use; it is never closed. If nil it is the PD's, or else the
	// address decides.
	Device *sideway.Device
	// PD is by default one for each endpoint. Give one, and memory registered in it serves all
	// its endpoints, but each one's peer can use the keys that were given to the others.
	PD *sideway.PD
	// Source is the local "host" or "host:port" to dial from. If empty, the routing table decides.
	Source string
	// Resolver looks up names; nil is the default one.
	Resolver *net.Resolver
	// TOS is the type of service of the side that dials, which becomes the traffic class of both.
	// Zero takes the system's default.
	TOS uint8
	// AckTimeout is how long the device waits before it sends a packet again, which it does 7 times.
	// The default is 16, or 268 ms.
	AckTimeout qpstate.Timeout

	// Bindings are given to every endpoint, as by Endpoint.Bind.
	Bindings Bindings

	// MaxMessageSize is the longest message, below 1 TiB. The smaller of the two ends' holds.
	MaxMessageSize int
	// EagerLimit is the longest message that is copied and sent without waiting for a receive,
	// from 64 bytes to 1 MiB. The smaller of the two ends' holds.
	EagerLimit int
	// RecvBuffer is how many bytes of messages are kept for want of a receive before the peer
	// has to wait: up to 32 MiB, and at least 4 times EagerLimit, to which the default rises.
	RecvBuffer int
	// Frames is how many sends of up to EagerLimit bytes can be in flight each way: from 4 to
	// 255, and 16 by default. An endpoint locks (2 × Frames + 4) × EagerLimit bytes of memory.
	Frames int

	// Linger is how long Close may wait, 10 s by default. With new(time.Duration(0)), Close
	// resets the connection at once.
	Linger *time.Duration
	// CancelTimeout is how long a canceled operation waits for the device or the peer to give
	// its memory back, before it breaks the connection. It is 5 s by default; a sound peer
	// may take 64 ms.
	CancelTimeout time.Duration
	// KeepAlive is on by default.
	KeepAlive KeepAlive

	// Backlog is how many requests may wait at a listener, 1,024 by default. Further ones are refused.
	Backlog int
}

// KeepAlive says when a silent peer is dead: after Idle + Interval × Count. The peer's device
// answers the probes, so a peer that is only slow to receive is not dead.
type KeepAlive struct {
	Disable  bool
	Idle     time.Duration // the silence before the first probe, 2 s by default
	Interval time.Duration // how long each probe has for its answer, 1 s by default
	Count    int           // 2 by default
}

// complete checks c and fills in its defaults.
func (c Config) complete() (Config, error) {
	c.MaxMessageSize = cmp.Or(c.MaxMessageSize, DefaultMaxMessageSize)
	c.EagerLimit = cmp.Or(c.EagerLimit, DefaultEagerLimit)
	c.RecvBuffer = cmp.Or(c.RecvBuffer, max(DefaultRecvBuffer, windowFrames*c.EagerLimit))
	c.Frames = cmp.Or(c.Frames, defaultFrames)
	c.CancelTimeout = cmp.Or(c.CancelTimeout, defaultCancelTimeout)
	c.Linger = new(*cmp.Or(c.Linger, new(defaultLinger)))
	if c.PD != nil {
		if c.Device = cmp.Or(c.Device, c.PD.Device()); c.Device != c.PD.Device() {
			return c, errors.New("the Config's PD is of another device than its Device; leave Device nil")
		}
	}
	return c, cmp.Or(
		inRange("MaxMessageSize", c.MaxMessageSize, 1, min(maxMessageSize, math.MaxInt)),
		inRange("EagerLimit", c.EagerLimit, minEagerLimit, maxEagerLimit),
		inRange("RecvBuffer", c.RecvBuffer, windowFrames*c.EagerLimit, maxWindow),
		inRange("Frames", c.Frames, minFrames, maxFrames),
		inRange("Linger", *c.Linger, 0, math.MaxInt64),
		inRange("CancelTimeout", c.CancelTimeout, 0, math.MaxInt64),
	)
}

func inRange[T int | time.Duration](field string, value, low, high T) error {
	switch {
	case value < low:
		return errors.Errorf("the Config's %s of %v is below %v; raise it, or leave it unset", field, value, low)
	case value > high:
		return errors.Errorf("the Config's %s of %v is above %v; lower it, or leave it unset", field, value, high)
	}
	return nil
}

func (c Config) link() link.Config {
	return link.Config{
		CM:        cm.Config{Device: c.Device, Source: c.Source, Resolver: c.Resolver, Backlog: c.Backlog, TOS: c.TOS, AckTimeout: c.AckTimeout},
		KeepAlive: link.KeepAlive(c.KeepAlive),
	}
}

// Bindings are where an endpoint reports, and where it finds receives. Each is optional, and
// may serve any number of endpoints.
type Bindings struct {
	// Events learns when the endpoint has connected and ended.
	Events *EventQueue
	// Transmit gets the completions of posted sends, reads and writes, and Receive those of
	// posted receives. They may be the same queue.
	Transmit, Receive *CompletionQueue
	// The counters count operations, posted or not. They may be the same counter.
	Sends, Recvs, Reads, Writes *Counter
	// Shared takes all the endpoint's messages, in place of its own receives.
	Shared *SharedReceiver
}

// with adds more to b, in which those fields must be unset.
func (b Bindings) with(more Bindings) (Bindings, error) {
	err := cmp.Or(
		bind("Events", &b.Events, more.Events),
		bind("Transmit", &b.Transmit, more.Transmit),
		bind("Receive", &b.Receive, more.Receive),
		bind("Sends", &b.Sends, more.Sends),
		bind("Recvs", &b.Recvs, more.Recvs),
		bind("Reads", &b.Reads, more.Reads),
		bind("Writes", &b.Writes, more.Writes),
		bind("Shared", &b.Shared, more.Shared),
	)
	return b, err
}

func bind[T any](name string, field **T, value *T) error {
	if *field = cmp.Or(*field, value); value != nil && *field != value {
		return errors.Errorf("%s is bound already, and cannot be changed", name)
	}
	return nil
}

func (b *Bindings) queue(kind Kind) *CompletionQueue {
	if kind.receives() {
		return b.Receive
	}
	return b.Transmit
}

func (b *Bindings) counter(kind Kind) *Counter {
	switch kind {
	case KindSend:
		return b.Sends
	case KindRecv:
		return b.Recvs
	case KindRead:
		return b.Reads
	case KindWrite:
		return b.Writes
	}
	return nil
}
