package perf

import (
	"net/netip"
	"slices"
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

// dialAddrs returns the client's source and destination for the address that the server sent.
func (s *session) dialAddrs(address string) (source netip.Addr, server netip.AddrPort, err error) {
	server, err = netip.ParseAddrPort(address)
	if err != nil {
		return source, server, s.stranger()
	}
	source, err = s.localAddr(server.Addr())
	// The server's zone names an interface of its own machine.
	return source, netip.AddrPortFrom(server.Addr().WithZone(source.Zone()), server.Port()), err
}

// localAddr returns this side's IP address on its port. Of several it prefers Address, and then
// the one that the control connection uses. The peer's may be the zero value.
func (s *session) localAddr(peer netip.Addr) (netip.Addr, error) {
	filters := append([]gid.Filter{gid.ForPeer(gid.FromAddr(peer))}, s.Options.GIDFilters...)
	if peer.Is6() && peer.IsLinkLocalUnicast() {
		filters = append(filters, gid.InSubnet(netip.MustParsePrefix("fe80::/10")))
	}
	table, err := s.Device.QueryGIDs(s.port.Num)
	if err != nil {
		return netip.Addr{}, err
	}
	control, _ := netip.ParseAddrPort(s.conn.LocalAddr().String()) // a pipe has no address
	for _, preferred := range []netip.Addr{s.Address, control.Addr().Unmap()} {
		narrowed := append(slices.Clone(filters), only(preferred)...)
		if _, err := table.Select(narrowed...); err == nil && preferred.IsValid() {
			filters = narrowed
			break
		}
	}
	addr, err := cm.PortAddr(s.Device, s.port.Num, filters...)
	if errors.Is(err, syscall.EADDRNOTAVAIL) && s.Address.IsValid() {
		return s.Address, nil
	}
	return addr, err
}

// only keeps the GIDs of one address.
func only(addr netip.Addr) []gid.Filter {
	filters := []gid.Filter{gid.InSubnet(netip.PrefixFrom(addr, addr.BitLen()))}
	if addr.Zone() != "" {
		filters = append(filters, gid.OnInterface(addr.Zone()))
	}
	return filters
}
