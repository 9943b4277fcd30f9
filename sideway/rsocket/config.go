package rsocket

import (
	"cmp"
	"net"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/link"
)

// The sizes of a connection's buffers, in bytes.
const (
	DefaultBuffer = 128 << 10
	MinBuffer     = 2 << 10
	MaxBuffer     = 1 << 30
)

const (
	defaultLinger  = 10 * time.Second
	defaultBacklog = 1024
	maxBacklog     = 1 << 20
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
	// MaxBuffer bytes, and DefaultBuffer by default. A peer can always write at least half of
	// ReadBuffer ahead of the reader, and never more than all of it.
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

	// Backlog is how many connections may wait for Accept, 1,024 by default and 1,048,576 at most.
	// Further ones are refused.
	Backlog int
}

// KeepAlive says when a silent peer is dead: after Idle + Interval × Count. The peer's device
// answers the probes, so a peer that is only slow to read is not dead.
type KeepAlive struct {
	Disable  bool
	Idle     time.Duration // the silence before the first probe, 2 s by default
	Interval time.Duration // how long each probe has for its answer, 1 s by default
	Count    int           // 2 by default
}

// complete checks c and fills in its defaults.
func (c Config) complete() (Config, error) {
	c.ReadBuffer, c.WriteBuffer = cmp.Or(c.ReadBuffer, DefaultBuffer), cmp.Or(c.WriteBuffer, DefaultBuffer)
	c.Backlog = cmp.Or(c.Backlog, defaultBacklog)
	if c.Backlog < 0 || c.Backlog > maxBacklog {
		return c, errors.Errorf("the Backlog of %d is outside 1 to %d; 0 takes the default", c.Backlog, maxBacklog)
	}
	linger := defaultLinger
	if c.Linger != nil {
		linger = *c.Linger
	}
	c.Linger = &linger
	return c, cmp.Or(checkBuffer("ReadBuffer", c.ReadBuffer), checkBuffer("WriteBuffer", c.WriteBuffer), checkLinger(linger))
}

func checkBuffer(name string, size int) error {
	if size < MinBuffer || size > MaxBuffer {
		return errors.Errorf("the %s of %d bytes is outside %d to %d; 0 takes the default", name, size, MinBuffer, MaxBuffer)
	}
	return nil
}

func checkLinger(d time.Duration) error {
	if d < 0 {
		return errors.Errorf("the linger time of %v is negative; 0 makes Close reset the connection at once", d)
	}
	return nil
}

func (c Config) link() link.Config {
	return link.Config{
		CM: cm.Config{
			Device: c.Device, Source: c.Source, Resolver: c.Resolver, AckTimeout: c.AckTimeout, TOS: c.TOS,
			Backlog: max(c.Backlog, defaultBacklog), // these hold no buffers yet
		},
		KeepAlive: link.KeepAlive(c.KeepAlive),
	}
}
