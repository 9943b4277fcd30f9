package rsocket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// Dial connects to a "host:port", with the zero Config.
func Dial(ctx context.Context, address string) (*Conn, error) { return Config{}.Dial(ctx, address) }

// Dial connects to a "host:port", trying each address of the host. The context bounds only the
// dialing. If nobody listens, or the listener refuses, the error matches syscall.ECONNREFUSED.
func (c Config) Dial(ctx context.Context, address string) (*Conn, error) {
	return c.dial(ctx, network, address, anyDevice)
}

// DialContext is Config.DialContext with the zero Config.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return Config{}.DialContext(ctx, network, address)
}

// DialContext is Dial in the form that http.Transport takes. It dials over RDMA, whether the
// network is "rdma" or "tcp"; with a 4 or 6 after either, only addresses of that family.
func (c Config) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := c.dial(ctx, network, address, anyDevice)
	if err != nil {
		return nil, err
	}
	return conn, nil
}

func anyDevice(*sideway.Device) error { return nil }

// dial sends no request through a device for which checkDevice fails.
func (c Config) dial(ctx context.Context, network, address string, checkDevice func(*sideway.Device) error) (conn *Conn, err error) {
	inFamily := families[strings.ToLower(strings.TrimSpace(network))]
	if inFamily == nil {
		return nil, setupError(ctx, "dial", net.UnknownNetworkError(network))
	}
	c, err = c.complete()
	if err != nil {
		return nil, setupError(ctx, "dial", err)
	}
	hostPort, _ := CutPrefix(address)
	_, err = engine.Dial(ctx, c.engine(), hostPort, func(transport *engine.Conn) (err error) {
		addr := transport.RemoteAddr().Addr()
		if !inFamily(addr) {
			return &net.AddrError{Err: "not of the network " + network, Addr: addr.String()}
		}
		if err := checkDevice(transport.Device()); err != nil {
			return err
		}
		conn, err = newConn(ctx, transport, c)
		if err != nil {
			return err
		}
		if err := transport.Connect(ctx, conn.hello()); err != nil {
			return err
		}
		peer, err := parseHello(transport.Peer().PrivateData)
		if err != nil {
			return err
		}
		return conn.start(peer, dialer)
	})
	if err != nil {
		return nil, setupError(ctx, "dial", err)
	}
	return conn, nil
}

// families has the known networks, each with a test for its addresses.
var families = map[string]func(netip.Addr) bool{
	"rdma": netip.Addr.IsValid, "rdma4": netip.Addr.Is4, "rdma6": netip.Addr.Is6,
	"tcp": netip.Addr.IsValid, "tcp4": netip.Addr.Is4, "tcp6": netip.Addr.Is6,
}

// Probe is Config.Probe with the zero Config.
func Probe(ctx context.Context, address string) error { return Config{}.Probe(ctx, address) }

// Probe returns nil if a listener answers at a "host:port", and otherwise the error of a Dial.
// Its request has no hello, so listeners reject it, and their Accept never sees it.
func (c Config) Probe(ctx context.Context, address string) error {
	hostPort, _ := CutPrefix(address)
	transport, err := engine.Dial(ctx, c.engine(), hostPort, func(transport *engine.Conn) error {
		if _, err := transport.Open(ctx, engine.Queues{Sends: 1, Recvs: 1}); err != nil {
			return err
		}
		return transport.Connect(ctx, nil)
	})
	switch {
	case err == nil: // a program that takes any request
		err = transport.Close()
	case rejectedByProgram(err):
		err = nil
	}
	return setupError(ctx, "probe", err)
}

func rejectedByProgram(err error) bool {
	rejected, ok := errors.AsType[*cm.RejectError](err)
	return ok && rejected.Reason == cm.RejectByPeer
}

// setupError makes the error of a call that has no connection, as package net would.
func setupError(ctx context.Context, op string, err error) error {
	if err == nil {
		return nil
	}
	e := &net.OpError{Op: op, Net: network, Err: err}
	step, fromCM := errors.AsType[*cm.Error](err)
	if fromCM {
		e.Err = step.Err
		if step.Addr.IsValid() {
			e.Addr = Addr{step.Addr}
		}
	}
	switch {
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		e.Err = ctx.Err()
	case rejectedByProgram(err):
		e.Err = fmt.Errorf("%w: %w", syscall.ECONNREFUSED, e.Err)
	case errors.Is(err, syscall.ETIMEDOUT):
		e.Err = timeoutError{e.Err}
	}
	return e
}

// timeoutError makes net.OpError.Timeout true, since that looks only at the error directly inside.
type timeoutError struct{ error }

func (timeoutError) Timeout() bool   { return true }
func (e timeoutError) Unwrap() error { return e.error }
