package connecter

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/internal/spell"
)

const (
	// DefaultPort is the TCP port of an address that names none.
	DefaultPort = 13337
	// DefaultTimeout is the default of Config.Timeout.
	DefaultTimeout = 10 * time.Second
)

// Config tunes a Conn or a Listener. The zero value works.
type Config struct {
	// TLS, if set, encrypts the connection. To keep strangers from the keys to its memory, a
	// listener needs ClientAuth too. Dial fills in an empty ServerName.
	TLS *tls.Config
	// Timeout is how long the peer may take over one frame, or over the TLS handshake. Raise it
	// for a peer that has slow work to do between two calls. Zero means DefaultTimeout; if it
	// is negative, only the context ends a wait.
	Timeout time.Duration
}

// withTimeout bounds one wait for the peer.
func (cfg Config) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if cfg.Timeout < 0 {
		return context.WithCancel(ctx)
	}
	timeout := cmp.Or(cfg.Timeout, DefaultTimeout)
	return context.WithTimeoutCause(ctx, timeout, timeoutError(timeout))
}

// readAddress splits an address and checks its zone. The kernel would refuse a wrong one with a bare EINVAL.
func readAddress(ctx context.Context, address string) (host string, port int, err error) {
	host, port, err = splitAddress(ctx, address)
	if err != nil {
		return "", 0, err
	}
	return host, port, checkZone(host)
}

func checkZone(host string) error {
	ip, _ := netip.ParseAddr(host) // a name gives the zero Addr
	if !ip.Is6() || ip.Is4In6() || !ip.IsLinkLocalUnicast() {
		return nil
	}
	if ip.Zone() == "" {
		return errors.New("a link-local address needs its interface, as in [fe80::1%eth0]:13337")
	}
	if _, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil {
		return nil
	}
	links, err := net.Interfaces()
	if err != nil {
		return errors.Wrapf(err, "look for interface %s", spell.Quote(ip.Zone()))
	}
	if !slices.ContainsFunc(links, func(link net.Interface) bool { return link.Name == ip.Zone() }) {
		return errors.Errorf("there is no interface %s; write a zone and a port as in [fe80::1%%eth0]:13337", spell.Quote(ip.Zone()))
	}
	return nil
}

// splitAddress reads "host:port", "host", ":port" or "port".
func splitAddress(ctx context.Context, address string) (host string, port int, err error) {
	if err := spell.CheckLen("the address", address); err != nil {
		return "", 0, err
	}
	address = strings.TrimSpace(address)
	if strings.HasPrefix(address, "[") && strings.HasSuffix(address, "]") {
		address += ":"
	}
	if ip, err := netip.ParseAddr(address); err == nil {
		return ip.String(), DefaultPort, nil
	}
	if _, err := strconv.Atoi(address); err == nil {
		address = ":" + address
	}
	if !strings.Contains(address, ":") {
		return address, DefaultPort, nil
	}
	host, service, err := net.SplitHostPort(address)
	if err == nil {
		port, err = net.DefaultResolver.LookupPort(ctx, "tcp", cmp.Or(service, strconv.Itoa(DefaultPort)))
	}
	if err != nil {
		return "", 0, errors.Errorf("%s; write host:port, or [host]:port for IPv6", printable(err.Error()))
	}
	return host, port, nil
}
