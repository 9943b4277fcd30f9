package perf

import (
	"net/netip"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway/cm"
)

// listenAddr returns where the server of a test that uses the connection manager listens.
func (s *session) listenAddr() (netip.AddrPort, error) {
	addr, err := s.localAddr(netip.Addr{})
	return netip.AddrPortFrom(addr, 0), err
}

// dialAddrs returns the client's source and destination, given the address that the server sent. If the
// client's port has no known address, the source is empty and the routing table decides.
func (s *session) dialAddrs(address string) (source, dest string, err error) {
	server, err := netip.ParseAddrPort(address)
	if err != nil {
		return "", "", s.protocolError()
	}
	local, err := s.localAddr(server.Addr())
	switch {
	case err == nil:
		source = local.String()
	case !errors.Is(err, syscall.EADDRNOTAVAIL) || len(s.Options.GIDFilters) > 0:
		return "", "", err
	}
	// The server's zone names an interface of its own machine.
	return source, netip.AddrPortFrom(server.Addr().WithZone(local.Zone()), server.Port()).String(), nil
}

// localAddr returns an IP address of this side's port that can reach peer, which is the zero value if not
// yet known. Unless the user has asked for a GID, it prefers Side.Address, and then the address of the
// control connection.
func (s *session) localAddr(peer netip.Addr) (netip.Addr, error) {
	control, _ := netip.ParseAddrPort(s.conn.LocalAddr().String()) // a net.Pipe has no address
	for _, addr := range []netip.Addr{s.Address, control.Addr().Unmap()} {
		suitsPeer := !peer.IsValid() || addr.Is4() == peer.Is4() && isScoped(addr) == isScoped(peer)
		if len(s.Options.GIDFilters) == 0 && suitsPeer && s.leadsToPort(addr) {
			return addr, nil
		}
	}
	filters := append([]gid.Filter{gid.ForPeer(gid.FromAddr(peer))}, s.Options.GIDFilters...)
	if isScoped(peer) {
		filters = append(filters, gid.InSubnet(netip.MustParsePrefix("fe80::/10")))
	}
	return cm.PortAddr(s.Device, s.port.Num, filters...)
}

// isScoped reports whether an address needs a zone.
func isScoped(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }

// leadsToPort reports whether the connection manager resolves addr to this side's port.
func (s *session) leadsToPort(addr netip.Addr) bool {
	if !addr.IsValid() {
		return false
	}
	id, err := cm.Config{Device: s.Device}.NewID()
	if err != nil {
		return false
	}
	defer id.Close()
	return id.Bind(netip.AddrPortFrom(addr, 0)) == nil && id.Port() == s.port.Num
}
