package rsocket

import (
	"cmp"
	"log/slog"
	"net"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// The sizes of a connection's buffers, in bytes.
const (
	DefaultBuffer = 128 << 10
	MinBuffer     = 2 << 10
	MaxBuffer     = 1 << 30
)

// Config describes connections and listeners. The zero value works, and the two ends of a
// connection need not agree on anything.
type Config struct {
	// Device is the only device to use; it is never closed. If nil, the address decides.
	Device *sideway.Device
	// Source is the local "host" or "host:port" to dial from. If empty, the routing table decides.
	Source string
	// Resolver looks up names; nil is the default one.
	Resolver *net.Resolver

	// ReadBuffer and WriteBuffer are locked in memory for each connection: from MinBuffer to
	// MaxBuffer bytes. The default is DefaultBuffer, and more on a port above 50 Gb/s if the
	// locked-memory limit allows. A peer can always write at least half of ReadBuffer ahead of the
	// reader, and never more than all of it.
	ReadBuffer, WriteBuffer int
	// NoDelay sends each Write by itself, even while earlier ones are in flight. Merging waits only
	// for the peer's device, never for a timer or the peer's program, so this is seldom needed.
	NoDelay bool
	// Linger is how long Close may wait, 10 s by default. With new(time.Duration(0)), Close
	// resets the connection at once.
	Linger *time.Duration
	// KeepAlive is on by default.
	KeepAlive KeepAlive
	// AckTimeout is how long the device waits before it sends again, 268 ms by default. It gives
	// up after eight tries whatever the KeepAlive says, so raise both to ride out a longer outage.
	AckTimeout qpstate.Timeout
	// TOS is the type of service that a dialer asks for. On RoCE v2 it is the DSCP times 4.
	TOS uint8
	// Polling is how long a call that must wait polls before it parks, PollBriefly by default.
	Polling Polling
	// Logger gets the events that no call reports: failed handshakes, port and address events, and why
	// a connection ended. If nil, nothing is logged.
	Logger *slog.Logger

	// Backlog is how many connections may wait for Accept, 1,024 by default and 1,048,576 at most.
	// Further ones are refused.
	Backlog int
}

// KeepAlive says when a silent peer is dead: after Idle + Interval × Count, which are 2 s, 1 s and
// 2 by default. Disable turns it off. The peer's device answers the probes, so a peer that is only
// slow to read is not dead. While data is in flight, Config.AckTimeout decides instead.
type KeepAlive = engine.KeepAlive

// Polling says how long a call that must wait polls for completions before it parks.
type Polling = engine.Polling

// The choices of Polling.
const (
	// PollBriefly polls until nothing has come for 100 µs, and seldom on a connection where polling finds nothing.
	PollBriefly = engine.PollBriefly
	// PollNever parks at once. It uses the least CPU, and each wait costs an interrupt.
	PollNever = engine.PollNever
	// PollAlways never parks, so each call that waits keeps a processor busy.
	PollAlways = engine.PollAlways
)

// complete checks c and fills in its defaults, except those of the buffers, which depend on the port.
func (c Config) complete() (Config, error) {
	shared, err := c.engine().Complete()
	c.Linger, c.Logger = shared.Linger, shared.Logger
	return c, cmp.Or(err, checkBuffer("ReadBuffer", c.ReadBuffer), checkBuffer("WriteBuffer", c.WriteBuffer))
}

func checkBuffer(name string, size int) error {
	if size != 0 && (size < MinBuffer || size > MaxBuffer) {
		return errors.Errorf("the %s of %d bytes is outside %d to %d; 0 takes the default", name, size, MinBuffer, MaxBuffer)
	}
	return nil
}

func (c Config) engine() engine.Config {
	return engine.Config{
		Device: c.Device, Source: c.Source, Resolver: c.Resolver, TOS: c.TOS, AckTimeout: c.AckTimeout, KeepAlive: c.KeepAlive,
		Linger: c.Linger, Polling: c.Polling, Backlog: c.Backlog, Logger: c.Logger, QueuesRequests: true,
	}
}
