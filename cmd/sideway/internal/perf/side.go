package perf

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
)

// Bounds on how long a peer may stay silent.
const (
	DefaultTimeout = 10 * time.Second
	MinTimeout     = 4 * beatEvery
)

// Side is one end of a test, with the settings that are its own. Only Device is required.
type Side struct {
	Device *sideway.Device
	// AllDevices gives transfer_bw the default devices of package transfer in place of a real Device.
	AllDevices bool
	// Options give the port, GID, MTU and timers. The plan gives the rest.
	Options sideway.ConnectOptions
	// Events sleeps until each completion, instead of polling.
	Events bool
	// Direct, if set, turns the direct path of a verbs test on or off whatever the environment says.
	Direct *bool
	// StrictOrdering registers the memory of a bandwidth test without relaxed ordering.
	StrictOrdering bool
	// Address is this side's with the connection manager, if it is one of the port's.
	Address netip.Addr
	// Timeout is how long the peer may stay silent, and a test stand still.
	Timeout time.Duration
	// Trim drops the sizes that a port cannot carry, where the test would fail.
	Trim bool

	// Accept may refuse a client's plan.
	Accept func(Plan) error
	// Started, Progress and Finished tell of the run: once, every second on the client, and for each size.
	Started  func(Plan)
	Progress func(Progress)
	Finished func(Result)
}

// session is a side at work.
type session struct {
	Side
	control
	plan   Plan
	client bool
	alone  bool // the peer is in this process
	port   sideway.PortAttributes
	setup  *connecter.Conn
}

func (s Side) session(conn net.Conn, client bool) *session {
	s.Timeout = cmp.Or(s.Timeout, DefaultTimeout)
	r := &session{Side: s, client: client, control: control{conn: conn, peer: "client", timeout: s.Timeout}}
	cfg := connecter.Config{Timeout: s.Timeout}
	if client {
		r.peer, r.setup = "server", connecter.Client(conn, cfg)
	} else {
		r.setup = connecter.Server(conn, cfg)
	}
	return r
}

// Run is the client: it runs a plan against the server at the other end of conn, which it closes.
func (s Side) Run(ctx context.Context, conn net.Conn, plan Plan) error {
	r := s.session(conn, true)
	r.plan = plan
	return r.run(ctx)
}

// Serve is the server: it follows the plan of the client at the other end of conn, which it closes.
func (s Side) Serve(ctx context.Context, conn net.Conn) error { return s.session(conn, false).run(ctx) }

// Loopback runs both sides of a plan on the one device.
func (s Side) Loopback(ctx context.Context, plan Plan) error {
	near, far := net.Pipe()
	client, server := s.session(near, true), s.session(far, false)
	client.plan, client.alone, server.alone = plan, true, true
	server.Started, server.Progress, server.Finished = nil, nil, nil
	var serving sync.WaitGroup
	var served error
	serving.Go(func() { served = server.run(ctx) })
	err := client.run(ctx)
	serving.Wait()
	if errors.As(err, new(*peerError)) || errors.As(err, new(*connecter.PeerError)) {
		return cmp.Or(served, err)
	}
	return cmp.Or(err, served)
}

func (s *session) run(ctx context.Context) error {
	defer s.conn.Close()
	if err := s.agree(ctx); err != nil {
		return err
	}
	if s.Started != nil {
		s.Started(s.plan)
	}
	for _, size := range s.plan.Sizes {
		result, err := s.measure(ctx, size)
		if err != nil {
			return err
		}
		if s.Finished != nil {
			s.Finished(result)
		}
	}
	return nil
}

// agree has the sides greet each other, settles the plan, and lets either refuse it.
func (s *session) agree(ctx context.Context) error {
	host, _ := os.Hostname() // without one, a wrong pair of hosts shows later
	ours := message{Protocol: protocol, Soft: s.soft(), Host: host}
	theirs, err := s.step(ctx, func(context.Context, *answer) (message, error) {
		if s.client {
			ours.Plan = &s.plan
		}
		return ours, nil
	})
	if err != nil {
		return err
	}
	theirs, err = s.step(ctx, func(context.Context, *answer) (message, error) {
		if err := s.checkPeer(ours, theirs); err != nil {
			return message{}, err
		}
		if s.port, err = s.choosePort(); err != nil {
			return message{}, err
		}
		return message{Largest: s.largest()}, nil
	})
	if err != nil {
		return err
	}
	theirs, err = s.step(ctx, func(context.Context, *answer) (message, error) {
		if !s.client {
			return message{}, nil
		}
		return message{Plan: &s.plan}, s.fitSizes(min(s.largest(), theirs.Largest))
	})
	if err == nil && !s.client {
		if theirs.Plan == nil {
			return s.stranger()
		}
		s.plan.Sizes = slices.DeleteFunc(s.plan.Sizes, func(size int) bool { return !slices.Contains(theirs.Plan.Sizes, size) })
	}
	return err
}

// initiates reports whether this side posts the requests that are timed.
func (s *session) initiates() bool { return s.client || s.plan.Bidirectional }

// responds reports whether the peer does.
func (s *session) responds() bool { return !s.client || s.plan.Bidirectional }

func (s *session) soft() bool { return s.Device.Name() == sideway.SoftDevice }

func (s *session) checkPeer(ours, theirs message) error {
	switch {
	case theirs.Protocol != protocol || !s.client && theirs.Plan == nil:
		return s.stranger()
	case ours.Soft != theirs.Soft:
		return errors.Errorf("only one side is on %s, which reaches no real device; give both the same kind with -d", sideway.SoftDevice)
	case ours.Soft && ours.Host != theirs.Host:
		return errors.Errorf("%s never leaves its machine, but the sides are on %.64q and %.64q; use a NIC or Soft-RoCE", sideway.SoftDevice, ours.Host, theirs.Host)
	case !s.client:
		s.plan = *theirs.Plan
	}
	if err := s.plan.Check(); err != nil {
		return err
	}
	switch {
	case s.Events && s.plan.Test == Test{Write, true}:
		return errors.New("write_lat watches memory, which raises no event; drop -e")
	case !s.client && s.Accept != nil:
		return s.Accept(s.plan)
	}
	return nil
}

// choosePort returns the port that was asked for, or else the first active one, or else the last.
func (s *session) choosePort() (port sideway.PortAttributes, err error) {
	if s.Options.Port != 0 {
		return s.Device.QueryPort(s.Options.Port)
	}
	for i := range s.Device.Attributes().Ports {
		if port, err = s.Device.QueryPort(i + 1); err == nil && port.State == sideway.PortActive {
			break
		}
	}
	return port, err
}

// largest returns the longest message that this side can carry.
func (s *session) largest() int64 {
	switch {
	case !s.plan.Test.Verbs():
		return MaxSize
	case s.plan.Transport != qpstate.UD:
		return cmp.Or(s.port.MaxMessageSize, MaxSize) // some devices state none
	case s.Options.MTU.Valid():
		return int64(min(s.port.ActiveMTU, s.Options.MTU).Bytes())
	}
	return int64(s.port.ActiveMTU.Bytes())
}

func (s *session) fitSizes(largest int64) error {
	fitting := slices.DeleteFunc(slices.Clone(s.plan.Sizes), func(size int) bool { return int64(size) > largest })
	if len(fitting) == 0 || len(fitting) < len(s.plan.Sizes) && !s.Trim {
		return errors.Errorf("%v between these ports carries at most %d bytes, not %d; lower -s", s.plan.Transport, largest, slices.Max(s.plan.Sizes))
	}
	s.plan.Sizes = fitting
	return nil
}
