package cm

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

// PortAddr returns an IP address that leads to a device's port, to listen on or to dial from. On
// RoCE it is that of the GID that the filters select, with its zone if it is link-local. On
// InfiniBand it is that of the port's IPoIB interface, and on iWARP that of its own interface.
// If the port has no address in this network namespace, the error
// matches syscall.EADDRNOTAVAIL.
func PortAddr(dev *sideway.Device, port uint8, filters ...gid.Filter) (netip.Addr, error) {
	addr, err := portAddr(dev, port, filters)
	return addr, newError(fmt.Sprintf("find the address of port %d", port), netip.AddrPort{}, err)
}

func portAddr(dev *sideway.Device, port uint8, filters []gid.Filter) (netip.Addr, error) {
	table, err := dev.QueryGIDs(port)
	if err != nil {
		return netip.Addr{}, err
	}
	entry, err := table.Select(filters...)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("%w: %w", syscall.EADDRNOTAVAIL, err)
	}
	m, _, err := findManager(dev)
	if err != nil {
		return netip.Addr{}, err
	}
	addr := withZone(entry.GID.Addr(), entry.Netdev)
	switch {
	case isIWARP(dev):
		return m.interfaceAddr(port, "on iWARP the connection manager needs an IP address, and the port's interface has none; "+
			"`rdma link` names the interface")
	case entry.Type == gid.IB:
		return m.interfaceAddr(port, "on InfiniBand the connection manager needs an IPoIB address, and the port has none; "+
			"run `modprobe ib_ipoib`, give its interface (such as ib0) an address, and set that up")
	case entry.Netdev == "" && !m.soft:
		return m.firstLeadingTo(port, []netip.Addr{addr}, fmt.Sprintf("the interface that has %v is not in this network namespace; "+
			"use the host's network, or move in a macvlan or a virtual function of that interface", entry.GID.Addr()))
	}
	return addr, nil
}

// interfaceAddr finds the address of a port whose GIDs hold none. It binds each of this
// machine's addresses and sees where that leads, which is right for partitions and bonds too.
func (m manager) interfaceAddr(port uint8, hint string) (netip.Addr, error) {
	software, ok := m.CM.(interface{ IPoIB(port uint8) netip.Addr })
	if ok {
		addr := software.IPoIB(port)
		if !addr.IsValid() {
			return addr, withHint(syscall.EADDRNOTAVAIL, hint)
		}
		return addr, nil
	}
	locals, err := localAddrs()
	if ibverbs.Exhausted(err) {
		return netip.Addr{}, err
	}
	if err != nil {
		return netip.Addr{}, withHint(syscall.EADDRNOTAVAIL, fmt.Sprintf("this machine's addresses cannot be listed (%v); allow this process to use netlink", err))
	}
	addrs := make([]netip.Addr, len(locals))
	for i, local := range locals {
		addrs[i] = withZone(local.addr, local.link)
	}
	return m.firstLeadingTo(port, addrs, hint)
}

// firstLeadingTo returns the first address that ties an id to that port of the manager's device.
// The hint is for the error if none does.
func (m manager) firstLeadingTo(port uint8, addrs []netip.Addr, hint string) (netip.Addr, error) {
	keeper, err := m.NewID(driver.PortSpaceTCP, func(driver.CMEvent) {})
	if err != nil {
		return netip.Addr{}, err
	}
	defer keeper.Close() // it keeps the event channel open between the ids of routeOf
	for _, addr := range addrs {
		route, err := m.routeOf(addr)
		// These two say nothing about the address. Any other failure means that it is not this device's.
		if ibverbs.Exhausted(err) || errors.Is(err, syscall.EACCES) {
			return netip.Addr{}, explainAccess(err)
		}
		if err == nil && isDevice(m.device, route) && route.Port == port {
			return addr, nil
		}
	}
	return netip.Addr{}, withHint(syscall.EADDRNOTAVAIL, hint)
}

// routeOf returns where an id that is bound to addr is tied.
func (m manager) routeOf(addr netip.Addr) (driver.CMRoute, error) {
	id, err := m.NewID(driver.PortSpaceTCP, func(driver.CMEvent) {})
	if err != nil {
		return driver.CMRoute{}, err
	}
	defer id.Close()
	return id.Bind(netip.AddrPortFrom(addr, 0))
}

// localAddr is an address of one of this machine's interfaces.
type localAddr struct {
	addr  netip.Addr
	link  string
	index int // of the link
}

// localAddrs lists the addresses of this machine, with IPv4 first and link-local ones last.
func localAddrs() ([]localAddr, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var all []localAddr
	for _, link := range links {
		addrs, err := link.Addrs()
		if err != nil {
			return nil, err
		}
		for _, addr := range addrs {
			prefix, err := netip.ParsePrefix(addr.String())
			if err == nil {
				all = append(all, localAddr{prefix.Addr(), link.Name, link.Index})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b localAddr) int {
		return cmp.Or(
			cmp.Compare(boolToInt(a.addr.IsLinkLocalUnicast()), boolToInt(b.addr.IsLinkLocalUnicast())),
			cmp.Compare(a.addr.BitLen(), b.addr.BitLen()),
		)
	})
	return all, nil
}

// interfaceOf returns the name of an interface that has addr, or "" if none does.
func interfaceOf(addr netip.Addr) (string, error) {
	locals, err := localAddrs()
	for _, local := range locals {
		if local.addr == addr.WithZone("") {
			return local.link, nil
		}
	}
	return "", err
}

func needsZone(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }

func withZone(addr netip.Addr, zone string) netip.Addr {
	if needsZone(addr) {
		return addr.WithZone(zone)
	}
	return addr
}

// routeWithZone gives a route's link-local addresses their zone. A driver reports an interface's
// number for some of them, and no zone for the others.
func routeWithZone(route driver.CMRoute, zone string) driver.CMRoute {
	route.Local = netip.AddrPortFrom(withZone(route.Local.Addr(), zone), route.Local.Port())
	route.Remote = netip.AddrPortFrom(withZone(route.Remote.Addr(), zone), route.Remote.Port())
	return route
}

// findZone gives the link-local addresses of a request their zone, so that they can be dialed.
// The caller holds id.callMu.
func (id *ID) findZone(listener netip.Addr) {
	route := id.currentRoute()
	if !needsZone(route.Local.Addr()) && !needsZone(route.Remote.Addr()) {
		return
	}
	// VLANs share one link-local address, so the GID is asked before the interfaces.
	zone := listener.Zone()
	if zone == "" {
		zone = id.interfaceOfGID()
	}
	if zone == "" {
		zone, _ = interfaceOf(route.Local.Addr()) // the connection works without a zone
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	id.route = routeWithZone(route, zone)
}

// interfaceOfGID names the interface of the GID that a request came to, or returns "".
func (id *ID) interfaceOfGID() string {
	if id.isDatagram() || id.onIWARP() {
		return ""
	}
	given, err := id.drv.QPAttributes(qpstate.RTR)
	if err != nil {
		return ""
	}
	table, err := id.Device().QueryGIDs(id.Port())
	if err != nil {
		return ""
	}
	entry, _ := table.Lookup(id.Port(), given.AddressVector.SourceGIDIndex)
	return entry.Netdev
}
