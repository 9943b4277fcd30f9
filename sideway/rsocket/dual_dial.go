package rsocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	defaultFallbackDelay = 500 * time.Millisecond
	defaultRemember      = time.Minute
	// maxRemembered bounds the memory of a dialer that meets ever new addresses.
	maxRemembered = 1 << 14
)

// DualDialer prefers RDMA and falls back to TCP on the same port number, for servers that may or
// may not have a DualListener. On iWARP it always takes TCP. The zero value works. Its methods may
// be called concurrently, and it must not be copied or changed after the first call.
type DualDialer struct {
	// Config describes the RDMA connections. Its Resolver applies to TCP too, and each fallback is logged to its Logger.
	Config Config
	// FallbackDelay is how long RDMA may take to connect, 500 ms by default. It never gets more
	// than half of the time that the context leaves.
	FallbackDelay time.Duration
	// Remember is how long an address that only TCP could reach is dialed over TCP at once: a
	// minute by default, and not at all if negative.
	Remember time.Duration

	mu      sync.Mutex
	tcpOnly map[string]fallback
}

type fallback struct {
	reason error
	until  time.Time
}

// FallbackConn is a connection that a DualDialer has made over TCP.
type FallbackConn struct {
	*net.TCPConn
	// Reason is why RDMA was not taken: the error of its dial, now or as remembered.
	Reason error
}

// Dial connects to a "host:port". The connection is a *Conn or a *FallbackConn. If both ways fail,
// the error matches both of theirs.
func (d *DualDialer) Dial(ctx context.Context, address string) (net.Conn, error) {
	return d.DialContext(ctx, "tcp", address)
}

// DialContext is Dial in the form that http.Transport takes, with the networks of Config.DialContext.
func (d *DualDialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	cfg, err := d.Config.complete()
	if err == nil && d.FallbackDelay < 0 {
		err = fmt.Errorf("the FallbackDelay of %v is negative; 0 takes the default", d.FallbackDelay)
	}
	if err != nil {
		return nil, setupError(ctx, "dial", err)
	}
	network = strings.Replace(strings.ToLower(strings.TrimSpace(network)), "rdma", "tcp", 1)
	if families[network] == nil {
		return nil, setupError(ctx, "dial", net.UnknownNetworkError(network))
	}
	hostPort, _ := CutPrefix(address)
	key := network + " " + hostPort

	reason := d.recall(key)
	remembered := reason != nil
	if !remembered {
		conn, err := d.dialRDMA(ctx, network, hostPort)
		if err == nil || ctx.Err() != nil {
			return conn, err
		}
		reason = err
	}
	conn, err := (&net.Dialer{Resolver: cfg.Resolver}).DialContext(ctx, network, hostPort)
	if err != nil {
		d.forget(key) // the server is down, and may come back with RDMA
		return nil, &net.OpError{Op: "dial", Net: network, Err: bothFailed{err, reason}}
	}
	if !remembered {
		cfg.Logger.Info("fell back to TCP", "remote", hostPort, "error", reason.Error())
		d.remember(key, reason)
	}
	return &FallbackConn{conn.(*net.TCPConn), reason}, nil
}

// bothFailed is the error of a dial that has failed both ways. It is a timeout if TCP's error is.
type bothFailed struct{ tcp, rdma error }

func (e bothFailed) Error() string   { return fmt.Sprintf("%v, after %v", e.tcp, e.rdma) }
func (e bothFailed) Unwrap() []error { return []error{e.tcp, e.rdma} }
func (e bothFailed) Timeout() bool   { return os.IsTimeout(e.tcp) }

func (d *DualDialer) dialRDMA(ctx context.Context, network, hostPort string) (net.Conn, error) {
	delay := cmp.Or(d.FallbackDelay, defaultFallbackDelay)
	deadline, bounded := ctx.Deadline()
	if bounded {
		delay = min(delay, time.Until(deadline)/2)
	}
	attempt, cancel := context.WithTimeout(ctx, delay)
	defer cancel()
	conn, err := d.Config.dial(attempt, network, hostPort, refuseIWARP)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return nil, fmt.Errorf("no connection over RDMA within %v: %w", delay.Round(time.Millisecond), os.ErrDeadlineExceeded)
	}
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// refuseIWARP keeps a DualDialer from trying iWARP, whose request is a TCP connection to the same
// port. A TCP server would take it for a client's data, and its answer can crash Soft-iWARP.
func refuseIWARP(dev *sideway.Device) error {
	if dev.Transport() == sideway.TransportIWARP {
		return ErrPortNotShared
	}
	return nil
}

// recall returns why an address is dialed over TCP at once, or nil if it is not.
func (d *DualDialer) recall(key string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	known := d.tcpOnly[key]
	if time.Now().After(known.until) {
		return nil
	}
	return known.reason
}

func (d *DualDialer) remember(key string, reason error) {
	rejection, rejected := errors.AsType[*cm.RejectError](reason)
	if d.Remember < 0 || rejected && rejection.Refusal == cm.RefusedBacklog {
		return // a full backlog is over in a moment
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.tcpOnly == nil || len(d.tcpOnly) >= maxRemembered {
		d.tcpOnly = map[string]fallback{}
	}
	d.tcpOnly[key] = fallback{reason, time.Now().Add(cmp.Or(d.Remember, defaultRemember))}
}

func (d *DualDialer) forget(key string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.tcpOnly, key)
}
