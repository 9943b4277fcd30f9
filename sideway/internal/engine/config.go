package engine

import (
	"cmp"
	"log/slog"
	"net"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	// defaultAckTimeout is 268 ms, so eight tries last as long as the default keepalive's probes. With
	// the connection manager's own timeout, of up to 2 s, one lost packet would look like a dead peer.
	defaultAckTimeout = qpstate.Timeout(16)
	defaultLinger     = 10 * time.Second
	defaultBacklog    = 1024
	maxBacklog        = 1 << 20
)

// Config holds the settings that the protocols share. Their own Configs have fields of the same
// names, and document them. The zero value works.
type Config struct {
	Device     *sideway.Device
	Source     string
	Resolver   *net.Resolver
	TOS        uint8
	AckTimeout qpstate.Timeout
	KeepAlive  KeepAlive
	Linger     *time.Duration
	Polling    Polling
	Backlog    int
	Logger     *slog.Logger

	// QueuesRequests lets 1,024 requests wait for their handshake even if Backlog is smaller. It is
	// for a listener whose Acceptor serves in the background, and counts Backlog itself.
	QueuesRequests bool
}

// Polling says how long a call that must wait polls for completions before it parks.
type Polling uint8

// The choices of Polling.
const (
	// PollBriefly polls until nothing has come for 100 µs, and seldom on a connection where polling finds nothing.
	PollBriefly Polling = iota
	// PollNever parks at once. It uses the least CPU, and each wait costs an interrupt.
	PollNever
	// PollAlways never parks, so each call that waits keeps a processor busy.
	PollAlways
)

// KeepAlive says when a silent peer is dead: after Idle + Interval × Count. The peer's device
// answers the probes, so a peer that is only slow to read is not dead. While data is in flight
// there is no probe, and the peer is dead after eight ACK timeouts without progress.
type KeepAlive struct {
	Disable  bool
	Idle     time.Duration // the silence before the first probe, 2 s by default
	Interval time.Duration // how long each probe has for its answer, 1 s by default
	Count    int           // 2 by default
}

func (k KeepAlive) complete() (KeepAlive, error) {
	if k.Idle < 0 || k.Interval < 0 || k.Count < 0 {
		return k, errors.Errorf("the keepalive's Idle (%v), Interval (%v) and Count (%d) cannot be negative; 0 takes the default, and Disable turns it off",
			k.Idle, k.Interval, k.Count)
	}
	k.Idle = cmp.Or(k.Idle, 2*time.Second)
	k.Interval = cmp.Or(k.Interval, time.Second)
	k.Count = cmp.Or(k.Count, 2)
	return k, nil
}

// CheckLinger refuses a linger time that is negative.
func CheckLinger(d time.Duration) error {
	if d < 0 {
		return errors.Errorf("the linger time of %v is negative; give Linger 0 to make Close reset the connection at once", d)
	}
	return nil
}

var discardLogger = slog.New(slog.DiscardHandler)

// Complete checks c and fills in its defaults. Dial, Resolve and Listen call it.
func (c Config) Complete() (Config, error) {
	c.AckTimeout = cmp.Or(c.AckTimeout, defaultAckTimeout)
	c.Backlog = cmp.Or(c.Backlog, defaultBacklog)
	linger := defaultLinger
	if c.Linger != nil {
		linger = *c.Linger
	}
	c.Linger = &linger // a copy, which the caller cannot change later
	c.Logger = cmp.Or(c.Logger, discardLogger)
	switch {
	case c.Backlog < 0 || c.Backlog > maxBacklog:
		return c, errors.Errorf("the Backlog of %d is outside 1 to %d; 0 takes the default", c.Backlog, maxBacklog)
	case c.AckTimeout > qpstate.MaxTimeout:
		return c, errors.Errorf("the ACK timeout is a code from 0 to %d, not %d", qpstate.MaxTimeout, uint8(c.AckTimeout))
	case c.Polling > PollAlways:
		return c, errors.Errorf("the Polling of %d is none of PollBriefly, PollNever and PollAlways", c.Polling)
	}
	var err error
	c.KeepAlive, err = c.KeepAlive.complete()
	return c, cmp.Or(err, CheckLinger(*c.Linger))
}

func (c Config) cm() cm.Config {
	requests := c.Backlog
	if c.QueuesRequests {
		requests = max(requests, defaultBacklog)
	}
	return cm.Config{Device: c.Device, Source: c.Source, Resolver: c.Resolver, TOS: c.TOS, AckTimeout: c.AckTimeout, Backlog: requests}
}
