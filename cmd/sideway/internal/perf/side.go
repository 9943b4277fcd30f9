package perf

import (
	"cmp"
	"context"
	stderrors "errors"
	"fmt"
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
	MinTimeout     = 4 * heartbeatInterval
)

// Side is one end of a test, with the settings that are its own. Only Device is required.
type Side struct {
	Device *sideway.Device
	// AllDevices makes transfer_bw use the default devices of package transfer, unless Device is the software
	// one.
	AllDevices bool
	// Options give the port, GID, MTU and timers. The plan gives the rest.
	Options sideway.ConnectOptions
	// Events sleeps until each completion, instead of polling.
	Events bool
	// Direct, if set, turns the direct path of a verbs test on or off whatever the environment says.
	Direct *bool
	// StrictOrdering registers the memory of a bandwidth test without relaxed ordering.
	StrictOrdering bool
	// Address is this side's IP address for the connection manager. It is ignored unless it belongs to the port.
	Address netip.Addr
	// Timeout is how long the peer may stay silent, and how long a test may make no progress.
	Timeout time.Duration
	// Trim drops the sizes that a port cannot carry. Without it they fail the test.
	Trim bool

	// Accept may refuse a client's plan.
	Accept func(Plan) error
	// Started is called once, when both sides have agreed on the plan.
	Started func(Plan)
	// Progress is called every second on a side that initiates.
	Progress func(Progress)
	// Finished is called with the result for each size.
	Finished func(Result)
}

// session is the state of one Side during one run.
type session struct {
	Side
	control
	plan      Plan
	client    bool
	inProcess bool // the peer is in this process
	port      sideway.PortAttributes
	setup     *connecter.Conn // connects QPs over the control connection
}

func (s Side) session(conn net.Conn, client bool) *session {
	s.Timeout = cmp.Or(s.Timeout, DefaultTimeout)
	r := &session{Side: s, client: client, control: control{conn: conn, peer: "client", timeout: s.Timeout}}
	cfg := connecter.Config{Timeout: s.Timeout}
	if client {
		r.peer = "server"
		r.setup = connecter.Client(conn, cfg)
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
	client := s.session(near, true)
	server := s.session(far, false)
	client.plan = plan
	client.inProcess = true
	server.inProcess = true
	server.Started = nil
	server.Progress = nil
	server.Finished = nil
	var serving sync.WaitGroup
	var served error
	serving.Go(func() { served = server.run(ctx) })
	err := client.run(ctx)
	serving.Wait()
	// If the client only repeats the server's error, the original is the better one.
	if errors.As(err, new(*peerError)) || errors.As(err, new(*connecter.PeerError)) {
		return cmp.Or(served, err)
	}
	return cmp.Or(err, served)
}

func (s *session) run(ctx context.Context) error {
	defer s.conn.Close()
	if err := s.negotiate(ctx); err != nil {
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

// negotiate settles the plan in three steps, in each of which either side may refuse it:
//
//  1. Both sides say what they are, and the client sends its plan.
//  2. Both check the peer and the plan, and send the longest message that their port can carry.
//  3. The client sends the plan again, with only the sizes that fit both ports.
func (s *session) negotiate(ctx context.Context) error {
	host, _ := os.Hostname() // only checkPeer needs it, to explain a failure early
	hello := message{Protocol: protocol, Soft: s.soft(), IWARP: s.onIWARP(), Host: host}
	if s.client {
		if s.onIWARP() && s.plan.Transport == qpstate.RC { // checkDevice refuses the others
			s.plan.CM = true
		}
		hello.Plan = &s.plan
	}
	peerHello, err := s.exchange(ctx, hello)
	if err != nil {
		return err
	}

	peerLimit, err := s.step(ctx, func(context.Context, *peerMessage) (message, error) {
		if err := s.checkPeer(hello, peerHello); err != nil {
			return message{}, err
		}
		port, err := s.choosePort()
		if err != nil {
			return message{}, err
		}
		s.port = port
		return message{Largest: s.largest()}, nil
	})
	if err != nil {
		return err
	}

	final, err := s.step(ctx, func(context.Context, *peerMessage) (message, error) {
		if !s.client {
			return message{}, nil
		}
		return message{Plan: &s.plan}, s.fitSizes(min(s.largest(), peerLimit.Largest))
	})
	if err != nil || s.client {
		return err
	}
	if final.Plan == nil {
		return s.protocolError()
	}
	// The server only drops sizes from the plan that it has checked, and takes no new ones.
	s.plan.Sizes = slices.DeleteFunc(s.plan.Sizes, func(size int) bool { return !slices.Contains(final.Plan.Sizes, size) })
	return nil
}

// initiates reports whether this side posts the requests that are timed.
func (s *session) initiates() bool { return s.client || s.plan.Bidirectional }

// responds reports whether the peer posts requests that are timed.
func (s *session) responds() bool { return !s.client || s.plan.Bidirectional }

// soft reports whether this side is on the software device.
func (s *session) soft() bool { return s.Device.Name() == sideway.SoftDevice }

func (s *session) onIWARP() bool { return s.Device.Transport() == sideway.TransportIWARP }

// checkPeer refuses a peer that this side cannot reach, and a plan that it cannot run. The server
// takes the client's plan here.
func (s *session) checkPeer(ours, theirs message) error {
	switch {
	case theirs.Protocol != protocol || !s.client && theirs.Plan == nil:
		return s.protocolError()
	case ours.Soft != theirs.Soft:
		return errors.Errorf("only one side is on %s, which reaches no real device; give both the same kind with -d", sideway.SoftDevice)
	case ours.Soft && ours.Host != theirs.Host:
		return errors.Errorf("%s never leaves its machine, but the sides are on %.64q and %.64q; use a NIC or Soft-RoCE", sideway.SoftDevice, ours.Host, theirs.Host)
	case ours.IWARP != theirs.IWARP:
		return errors.New("only one side is on an iWARP device, which reaches no other kind; give both the same kind with -d")
	}
	if !s.client {
		s.plan = *theirs.Plan
	}
	if err := s.plan.Check(); err != nil {
		return err
	}
	if err := s.checkDevice(); err != nil {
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

// checkDevice refuses a plan that needs something that the device lacks.
func (s *session) checkDevice() error {
	name := s.Device.Name()
	switch {
	case s.plan.Test.Operation == Atomic && !s.Device.Attributes().Features.Atomics:
		return fmt.Errorf("%w: %s has no atomics, which %v needs; choose another test", stderrors.ErrUnsupported, name, s.plan.Test)
	case s.onIWARP() && s.plan.Transport != qpstate.RC:
		return fmt.Errorf("%w: %s has no %v queue pairs, since iWARP has only RC; drop -c", stderrors.ErrUnsupported, name, s.plan.Transport)
	}
	return nil
}

// choosePort returns the port that was asked for, or else the first active one, or else the last.
func (s *session) choosePort() (port sideway.PortAttributes, err error) {
	if s.Options.Port != 0 {
		return s.Device.QueryPort(s.Options.Port)
	}
	for i := range s.Device.Attributes().Ports {
		port, err = s.Device.QueryPort(i + 1)
		if err == nil && port.State == sideway.PortActive {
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
		return cmp.Or(s.port.MaxMessageSize, MaxSize) // some devices report 0
	case s.Options.MTU.Valid():
		return int64(min(s.port.ActiveMTU, s.Options.MTU).Bytes())
	}
	return int64(s.port.ActiveMTU.Bytes())
}

// fitSizes drops the sizes above largest if Trim is set, and otherwise refuses them.
func (s *session) fitSizes(largest int64) error {
	fitting := slices.DeleteFunc(slices.Clone(s.plan.Sizes), func(size int) bool { return int64(size) > largest })
	if len(fitting) == 0 || len(fitting) < len(s.plan.Sizes) && !s.Trim {
		return errors.Errorf("%v between these ports carries at most %d bytes, not %d; lower -s", s.plan.Transport, largest, slices.Max(s.plan.Sizes))
	}
	s.plan.Sizes = fitting
	return nil
}
