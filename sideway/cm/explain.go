package cm

// The kernel answers with bare errnos. The functions here add the likely cause, and a remedy.

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

func withHint(err error, hint string) error { return fmt.Errorf("%w: %s", err, hint) }

// explainNewID prefers the reason why the machine has no device, if it has none, to err.
func (m manager) explainNewID(err error) error {
	if m.device != nil {
		return err
	}
	_, noDevices := sideway.Devices()
	return cmp.Or(noDevices, err)
}

// explainAccess adds its usual cause to an EACCES that has none yet.
func explainAccess(err error) error {
	if err != syscall.EACCES { //nolint:errorlint // a wrapped one has its cause
		return err
	}
	return withHint(err, "the kernel takes these calls only from threads that share the credentials of the one that opened rdma_cm, "+
		"which none do after Setuid, Setgid or Setgroups; start the process as its final user, or call syscall.Exec after the change")
}

// explainBind adds cause and remedy to a failure to take a local address.
func (m manager) explainBind(local netip.AddrPort, err error) error {
	addr := local.Addr()
	// The kernel says EADDRNOTAVAIL both for a foreign address and for a port that a wildcard holds.
	taken := errors.Is(err, syscall.EADDRNOTAVAIL)
	if taken && !m.soft && !addr.IsUnspecified() && !addr.IsLoopback() {
		link, unknown := interfaceOf(addr)
		if unknown != nil {
			return withHint(err, fmt.Sprintf("the cause is not known (%v)", unknown))
		}
		taken = link != ""
	}
	switch {
	case taken || errors.Is(err, syscall.EADDRINUSE):
		return withHint(syscall.EADDRINUSE, "another id holds the port, or on iWARP a TCP socket; close it or choose another")
	case errors.Is(err, syscall.EACCES) && local.Port() > 0 && local.Port() < 1024:
		return withHint(err, "ports below 1024 need CAP_NET_BIND_SERVICE")
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, syscall.ENODEV):
		return withHint(err, fmt.Sprintf("%v is no address of an RDMA device; %s", addr, m.suggestAddress()))
	}
	return explainZone(addr, err)
}

// explainResolve adds cause and remedy to a failure to find the way to dest.
func (m manager) explainResolve(dest netip.Addr, err error) error {
	switch {
	case errors.Is(err, driver.ErrCMCannotOpen), ibverbs.Exhausted(err):
		return err
	case !m.soft && (dest.IsLoopback() || dest.IsUnspecified()) && !errors.Is(err, syscall.ETIMEDOUT):
		return withHint(err, fmt.Sprintf("%v does not lead to an RDMA device; %s", dest, m.suggestAddress()))
	case errors.Is(err, syscall.ENODEV) && m.soft:
		return withHint(err, "the software device never leaves this machine; "+m.suggestAddress())
	case errors.Is(err, syscall.ENODEV) && m.onInfiniBand():
		return withHint(err, "the route there leaves by an interface with no RDMA device; on InfiniBand both sides need an IPoIB address, "+
			"and it is the peer's that must be dialed")
	case errors.Is(err, syscall.ENODEV):
		return withHint(err, "the route there leaves by an interface with no RDMA device; compare `ip route get` with `rdma link`")
	case errors.Is(err, syscall.ETIMEDOUT) && m.onInfiniBand():
		return withHint(err, "the peer does not answer ARP or neighbour discovery; check that this is its IPoIB address, "+
			"that a subnet manager runs, and that ping reaches it")
	case errors.Is(err, syscall.ETIMEDOUT):
		return withHint(err, "the peer does not answer ARP or neighbour discovery; check that ping reaches it")
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.EADDRNOTAVAIL):
		return withHint(err, "there is no route; check the address, and that the link is up")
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
		return withHint(err, "the subnet manager did not answer the query for a path; check it with `sminfo`, or on a busy fabric raise ResolveTimeout")
	}
	return withHint(err, "the subnet manager gave no path to the peer; check that both ports are active, and that one is a full member of their partition")
}

// explainEINVAL returns errPeerLeft for the EINVAL by which the driver says that a half-made
// connection is gone.
func (id *ID) explainEINVAL(err error) error {
	state := id.currentState()
	if errors.Is(err, syscall.EINVAL) && (state == stateRequested || state == stateResponded) {
		return errPeerLeft
	}
	return err
}

func explainZone(addr netip.Addr, err error) error {
	if needsZone(addr) && addr.Zone() == "" {
		return withHint(err, "a link-local address needs its interface, as in fe80::1%eth0")
	}
	return err
}

// suggestAddress names an address that would do, or says why there is none.
func (m manager) suggestAddress() string {
	if m.soft {
		return "use 127.0.0.1 or ::1, or a real device to reach other machines"
	}
	advice := "use the address of the device's interface"
	m.withActivePort(func(dev *sideway.Device, port uint8) {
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

// withActivePort calls f with the manager's device, or else the default one, and its first active
// port. It does nothing if there is none.
func (m manager) withActivePort(f func(dev *sideway.Device, port uint8)) {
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
	m.withActivePort(func(dev *sideway.Device, port uint8) { is = isInfiniBand(dev, port) })
	return is
}

func isInfiniBand(dev *sideway.Device, port uint8) bool {
	attrs, err := dev.QueryPort(port)
	return err == nil && attrs.LinkLayer == sideway.InfiniBand
}
