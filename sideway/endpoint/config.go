package endpoint

import (
	"cmp"
	"log/slog"
	"math"
	"net"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// The defaults of a Config, in bytes.
const (
	DefaultMaxMessageSize = 1 << 30
	DefaultEagerLimit     = 16 << 10
	DefaultRecvBuffer     = 256 << 10
)

const (
	defaultFrames        = 16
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
	// The default is 16, or 268 ms. It has no effect on iWARP, where TCP resends.
	AckTimeout qpstate.Timeout

	// Bindings are given to every endpoint, as by Endpoint.Bind.
	Bindings Bindings

	// MaxMessageSize is the longest message, below 1 TiB. The smaller of the two ends' holds.
	MaxMessageSize int
	// EagerLimit is the longest message that is copied and sent without waiting for a receive,
	// from 64 bytes to 1 MiB. The smaller of the two ends' holds.
	EagerLimit int
	// RecvBuffer is how many bytes of eager messages are kept for want of a receive before the peer
	// has to wait: up to 32 MiB, and at least 4 times EagerLimit, to which the default rises. The
	// peer may send as many bytes of larger messages ahead of their receives.
	RecvBuffer int
	// Frames is how many RDMA sends can be in flight each way: from 4 to 255, and 16 by default.
	// An idle endpoint locks at most 64 KiB of buffers. In a direction that is busy each frame
	// grows to at most 32 KiB, or EagerLimit if that is more, as far as locked memory allows.
	Frames int

	// Linger is how long Close may wait, 10 s by default. With new(time.Duration(0)), Close
	// resets the connection at once.
	Linger *time.Duration
	// CancelTimeout is how long a canceled operation waits for the device or the peer to give
	// its memory back, before it breaks the connection. It is 5 s by default. A peer that holds a
	// receive of a SharedReceiver, and sends none of its message, gets once to twice as long.
	CancelTimeout time.Duration
	// KeepAlive is on by default.
	KeepAlive KeepAlive
	// Polling is how long a call that must wait polls before it parks, PollBriefly by default.
	Polling Polling
	// Logger gets what has no caller to tell: failed handshakes, port and address events, and why
	// a connection ended. If nil, nothing is logged.
	Logger *slog.Logger

	// Backlog is how many requests may wait at a listener, 1,024 by default. Further ones are refused.
	Backlog int
}

// KeepAlive says when a silent peer is dead: after Idle + Interval × Count, which are 2 s, 1 s and
// 2 by default. Disable turns it off. The peer's device answers the probes, so a peer that is only
// slow to receive is not dead. While a request is in flight, Config.AckTimeout decides instead,
// except on iWARP.
type KeepAlive = engine.KeepAlive

// Polling says how long a call that must wait polls for completions before it parks.
type Polling = engine.Polling

// The choices of Polling.
const (
	// PollBriefly polls for up to 100 µs, and seldom on a connection where that is in vain.
	PollBriefly = engine.PollBriefly
	// PollNever parks at once. It uses the least CPU, and each wait costs an interrupt.
	PollNever = engine.PollNever
	// PollAlways never parks, so each call that waits keeps a processor busy.
	PollAlways = engine.PollAlways
)

// complete checks c and fills in its defaults.
func (c Config) complete() (Config, error) {
	c.MaxMessageSize = cmp.Or(c.MaxMessageSize, DefaultMaxMessageSize)
	c.EagerLimit = cmp.Or(c.EagerLimit, DefaultEagerLimit)
	c.RecvBuffer = cmp.Or(c.RecvBuffer, max(DefaultRecvBuffer, minBufferedMessages*c.EagerLimit))
	c.Frames = cmp.Or(c.Frames, defaultFrames)
	c.CancelTimeout = cmp.Or(c.CancelTimeout, defaultCancelTimeout)
	shared, err := c.engine().Complete()
	if err != nil {
		return c, err
	}
	c.Linger = shared.Linger
	if c.PD != nil {
		c.Device = cmp.Or(c.Device, c.PD.Device())
		if c.Device != c.PD.Device() {
			return c, errors.New("the Config's PD is of another device than its Device; leave Device nil")
		}
	}
	return c, cmp.Or(
		inRange("MaxMessageSize", c.MaxMessageSize, 1, min(maxMessageSize, math.MaxInt)),
		inRange("EagerLimit", c.EagerLimit, minEagerLimit, maxEagerLimit),
		inRange("RecvBuffer", c.RecvBuffer, minBufferedMessages*c.EagerLimit, maxRecvBuffer),
		inRange("Frames", c.Frames, minFrames, maxFrames),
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

func (c Config) engine() engine.Config {
	return engine.Config{
		Device: c.Device, Source: c.Source, Resolver: c.Resolver, TOS: c.TOS, AckTimeout: c.AckTimeout,
		KeepAlive: c.KeepAlive, Linger: c.Linger, Polling: c.Polling, Backlog: c.Backlog, Logger: c.Logger,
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
	*field = cmp.Or(*field, value)
	if value != nil && *field != value {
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
