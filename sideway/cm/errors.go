package cm

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Causes that end an id, for errors.Is. The others are a *RejectError, sideway.ErrDeviceFailed
// when the device was removed, sideway.ErrClosed (which matches net.ErrClosed), a context's
// error, and errnos such as syscall.ETIMEDOUT.
var (
	// ErrDisconnected is the cause when either side has disconnected, or the peer has closed or died.
	ErrDisconnected error = cause("disconnected")
	// ErrAddrChanged is the cause when the id's address has moved to another device.
	ErrAddrChanged error = cause("the local address moved to another device; connect or listen again")
)

// cause is a sentinel without a stack, which would only point at package initialisation.
type cause string

func (c cause) Error() string { return string(c) }

var (
	errClosed   = fmt.Errorf("the id is %w", sideway.ErrClosed)
	errRemoved  = fmt.Errorf("%w; close the id", sideway.ErrDeviceFailed)
	errPeerLeft = fmt.Errorf("the peer gave up before the connection was made: %w", syscall.ECONNABORTED)
)

// noAnswerError ends a step of which the driver has said nothing for this long.
type noAnswerError time.Duration

func (e noAnswerError) Error() string {
	return fmt.Sprintf("no answer in %v: the peer neither accepts nor rejects, or the device has stopped sending; "+
		"give a blocking call's context a deadline to wait longer, or run `sideway doctor`", time.Duration(e))
}

func (noAnswerError) Unwrap() error { return syscall.ETIMEDOUT }

// Error is the type of this package's errors.
type Error struct {
	Op   string         // such as "connect"
	Addr netip.AddrPort // the peer's, or a listener's own; the zero value if there is none yet
	Err  error
}

func (e *Error) Error() string {
	if e.Addr.IsValid() {
		return fmt.Sprintf("cm: %s %v: %v", e.Op, e.Addr, e.Err)
	}
	return fmt.Sprintf("cm: %s: %v", e.Op, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// failure makes the Error of a cause, unless that is nil or an Error already.
func failure(op string, addr netip.AddrPort, err error) error {
	if _, wrapped := errors.Cause(err).(*Error); wrapped || err == nil { //nolint:errorlint // only the outermost counts
		return err
	}
	return errors.WithStack(&Error{Op: op, Addr: addr, Err: explainAccess(err)})
}

// explainAccess adds its usual cause to an EACCES that has none yet.
func explainAccess(err error) error {
	if err != syscall.EACCES { //nolint:errorlint // a wrapped one has its cause
		return err
	}
	return hinted(err, "the kernel takes these calls only from threads that share the credentials of the one that opened rdma_cm, "+
		"which none do after Setuid, Setgid or Setgroups; start the process as its final user, or call syscall.Exec after the change")
}

// RejectReason is why a request was rejected, with its number in the InfiniBand specification.
type RejectReason uint16

// The reasons that programs meet. Those of the UDP port space are mapped to these.
const (
	RejectNoResources RejectReason = 3
	RejectTimeout     RejectReason = driver.RejectTimeout
	RejectUnsupported RejectReason = 5
	RejectNoListener  RejectReason = driver.RejectNoListener
	RejectStale       RejectReason = 10
	RejectInvalidMTU  RejectReason = 26
	RejectByPeer      RejectReason = driver.RejectByPeer
	RejectECE         RejectReason = 35
)

var rejectTexts = map[RejectReason]string{
	RejectNoResources: "the peer is out of resources",
	RejectTimeout:     "the peer gave up waiting",
	RejectUnsupported: "the peer does not support this request",
	RejectNoListener:  "nobody listens on that address and port",
	RejectStale:       "the peer still has a connection to this QP number; try again with a new QP",
	RejectInvalidMTU:  "the peer cannot take the path MTU; give both interfaces the same MTU",
	RejectByPeer:      "the peer's program refused or closed, has a full backlog, or listens on another address",
	RejectECE:         "the peer does not support the ECE options",
}

func (r RejectReason) String() string {
	if text, ok := rejectTexts[r]; ok {
		return text
	}
	return fmt.Sprintf("reason %d", uint16(r))
}

// RejectError reports a rejected request. With RejectNoListener it matches syscall.ECONNREFUSED.
type RejectError struct {
	Reason RejectReason
	// PrivateData is what the peer passed to Reject, padded with zeros to the full size.
	PrivateData []byte
	// Refusal is set, with RejectByPeer, if the peer uses this package and could not take the connection.
	Refusal Refusal

	portMTU, pathMTU mtu.MTU // with RefusedMTU
}

// Unwrap returns syscall.ECONNREFUSED if nobody listens, and otherwise nil.
func (e *RejectError) Unwrap() error {
	if e.Reason == RejectNoListener {
		return syscall.ECONNREFUSED
	}
	return nil
}

func datagramReason(status int) RejectReason {
	switch status {
	case driver.DatagramNoListener:
		return RejectNoListener
	case driver.DatagramRejected:
		return RejectByPeer
	case int(RejectNoResources): // no QP
		return RejectNoResources
	}
	return RejectUnsupported
}

func hinted(err error, hint string) error { return fmt.Errorf("%w: %s", err, hint) }

// explainBind adds cause and remedy to a failure to take a local address.
func (m manager) explainBind(local netip.AddrPort, err error) error {
	addr := local.Addr()
	// The kernel says EADDRNOTAVAIL both for a foreign address and for a port that a wildcard holds.
	taken := errors.Is(err, syscall.EADDRNOTAVAIL) && (m.soft || addr.IsUnspecified() || addr.IsLoopback() || interfaceOf(addr) != "")
	switch {
	case taken || errors.Is(err, syscall.EADDRINUSE):
		return hinted(syscall.EADDRINUSE, "another id holds the port, or on iWARP a TCP socket; close it or choose another")
	case errors.Is(err, syscall.EACCES) && local.Port() > 0 && local.Port() < 1024:
		return hinted(err, "ports below 1024 need CAP_NET_BIND_SERVICE")
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, syscall.ENODEV):
		return hinted(err, fmt.Sprintf("%v is no address of an RDMA device; %s", addr, m.whatToUse()))
	}
	return explainZone(addr, err)
}

// explainResolve adds cause and remedy to a failure to find the way to dest.
func (m manager) explainResolve(dest netip.Addr, err error) error {
	switch {
	case !m.soft && (dest.IsLoopback() || dest.IsUnspecified()) && !errors.Is(err, syscall.ETIMEDOUT):
		return hinted(err, fmt.Sprintf("%v does not lead to an RDMA device; %s", dest, m.whatToUse()))
	case errors.Is(err, syscall.ENODEV) && m.soft:
		return hinted(err, "the software device never leaves this machine; "+m.whatToUse())
	case errors.Is(err, syscall.ENODEV) && m.onInfiniBand():
		return hinted(err, "the route there leaves by an interface with no RDMA device; on InfiniBand both sides need an IPoIB address, "+
			"and it is the peer's that must be dialed")
	case errors.Is(err, syscall.ENODEV):
		return hinted(err, "the route there leaves by an interface with no RDMA device; compare `ip route get` with `rdma link`")
	case errors.Is(err, syscall.ETIMEDOUT) && m.onInfiniBand():
		return hinted(err, "the peer does not answer ARP or neighbour discovery; check that this is its IPoIB address, "+
			"that a subnet manager runs, and that ping reaches it")
	case errors.Is(err, syscall.ETIMEDOUT):
		return hinted(err, "the peer does not answer ARP or neighbour discovery; check that ping reaches it")
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.EADDRNOTAVAIL):
		return hinted(err, "there is no route; check the address, and that the link is up")
	}
	return explainZone(dest, err)
}

// explainRoute adds cause and remedy to a failure to find the path to an address that is resolved.
// On InfiniBand that step is a query to the subnet manager.
func (id *ID) explainRoute(err error) error {
	switch {
	case !isInfiniBand(id.Device(), id.Port()):
		return id.manager.explainResolve(id.RemoteAddr().Addr(), err)
	case errors.Is(err, syscall.ETIMEDOUT):
		return hinted(err, "the subnet manager did not answer the query for a path; check it with `sminfo`, or on a busy fabric raise ResolveTimeout")
	}
	return hinted(err, "the subnet manager gave no path to the peer; check that both ports are active, and that one is a full member of their partition")
}

func explainZone(addr netip.Addr, err error) error {
	if needsZone(addr) && addr.Zone() == "" {
		return hinted(err, "a link-local address needs its interface, as in fe80::1%eth0")
	}
	return err
}

func isInfiniBand(dev *sideway.Device, port uint8) bool {
	attrs, err := dev.QueryPort(port)
	return err == nil && attrs.LinkLayer == sideway.InfiniBand
}

// inspect calls f with the manager's device, or else the default one, and its first active port.
// It does nothing if there is none.
func (m manager) inspect(f func(dev *sideway.Device, port uint8)) {
	dev := m.device
	if dev == nil {
		var err error
		dev, err = sideway.Open("")
		if err != nil {
			return
		}
		defer dev.Close()
	}
	for i := range dev.Attributes().Ports {
		attrs, err := dev.QueryPort(i + 1)
		if err == nil && attrs.State == sideway.PortActive {
			f(dev, i+1)
			return
		}
	}
}

func (m manager) onInfiniBand() (is bool) {
	m.inspect(func(dev *sideway.Device, port uint8) { is = isInfiniBand(dev, port) })
	return is
}

// whatToUse names an address that would do, or says why there is none.
func (m manager) whatToUse() string {
	if m.soft {
		return "use 127.0.0.1 or ::1, or a real device to reach other machines"
	}
	advice := "use the address of the device's interface"
	m.inspect(func(dev *sideway.Device, port uint8) {
		addr, err := portAddr(dev, port, nil)
		switch {
		case err != nil:
			advice = dev.Name() + ": " + strings.TrimPrefix(err.Error(), syscall.EADDRNOTAVAIL.Error()+": ")
		case isInfiniBand(dev, port):
			advice = fmt.Sprintf("use the port's IPoIB address, such as %v", addr)
		default:
			advice += fmt.Sprintf(", such as %v", addr)
		}
	})
	return fmt.Sprintf("%s, or set %s=%s", advice, sideway.DeviceEnv, sideway.SoftDevice)
}

// refusedByPeer reports whether a program heard the request and said why not. A rejection without
// data is also what the kernel gives when the port's listener is on another address.
func refusedByPeer(err error) bool {
	var rejected *RejectError
	return errors.As(err, &rejected) && slices.ContainsFunc(rejected.PrivateData, func(b byte) bool { return b != 0 })
}
