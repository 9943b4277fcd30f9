package rsocket

import (
	"context"
	"net"
	"net/netip"
	"strings"
)

// Prefix marks an address as one of RDMA, as in "RDMA@192.0.2.1:7471". Its case does not matter.
const Prefix = "RDMA@"

const network = "rdma"

// Addr is the address of a listener or of an end of a connection. Its String is "host:port".
// RDMA's ports are separate from those of TCP, except on iWARP.
type Addr struct{ netip.AddrPort }

// Network returns "rdma".
func (Addr) Network() string { return network }

// CutPrefix returns address without Prefix and surrounding spaces, and whether it had the prefix.
func CutPrefix(address string) (hostPort string, rdma bool) {
	address = strings.TrimSpace(address)
	if len(address) >= len(Prefix) && strings.EqualFold(address[:len(Prefix)], Prefix) {
		return strings.TrimSpace(address[len(Prefix):]), true
	}
	return address, false
}

// DialAuto is Config.DialAuto with the zero Config.
func DialAuto(ctx context.Context, address string) (net.Conn, error) {
	return Config{}.DialAuto(ctx, address)
}

// DialAuto connects over RDMA if address has the Prefix, and over TCP if not. It never falls back
// from one to the other. Of the Config, only the Resolver applies to TCP.
func (c Config) DialAuto(ctx context.Context, address string) (net.Conn, error) {
	hostPort, rdma := CutPrefix(address)
	if rdma {
		return c.DialContext(ctx, network, hostPort)
	}
	return (&net.Dialer{Resolver: c.Resolver}).DialContext(ctx, "tcp", hostPort)
}

// ListenAuto is Config.ListenAuto with the zero Config.
func ListenAuto(address string) (net.Listener, error) {
	return Config{}.ListenAuto(context.Background(), address)
}

// ListenAuto listens on RDMA if address has the Prefix, and on TCP, with Go's defaults, if not.
func (c Config) ListenAuto(ctx context.Context, address string) (net.Listener, error) {
	hostPort, rdma := CutPrefix(address)
	if !rdma {
		return new(net.ListenConfig).Listen(ctx, "tcp", hostPort)
	}
	l, err := c.Listen(ctx, hostPort)
	if err != nil {
		return nil, err
	}
	return l, nil
}
