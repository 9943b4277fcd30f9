//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// This file decides which GIDs belong to this network namespace.
//
// A device that pods share shows each of them the entries of all. Their interfaces often have
// the same name and index, so an entry is ours only if our interface has its address.

import (
	"net"
	"net/netip"
	"slices"

	"github.com/rdma/rdma/gid"
)

// netInterface is what a network interface has that GIDs are made from.
type netInterface struct {
	prefixes []netip.Prefix // its addresses, unmasked
	mac      net.HardwareAddr
	loopback bool
}

func readInterface(name string) (*netInterface, error) {
	iface, err := net.InterfaceByName(name)
	if err != nil {
		return nil, err
	}
	addrs, err := iface.Addrs()
	if err != nil {
		return nil, err
	}
	result := &netInterface{mac: iface.HardwareAddr, loopback: iface.Flags&net.FlagLoopback != 0}
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			result.prefixes = append(result.prefixes, prefix)
		}
	}
	return result, nil
}

// owns reports whether a GID is made from one of the interface's addresses.
func (i *netInterface) owns(g gid.GID) bool {
	hasAddress := slices.ContainsFunc(i.prefixes, func(prefix netip.Prefix) bool {
		// Every address in the prefix of a loopback interface is local.
		return prefix.Addr() == g.Addr() || i.loopback && prefix.Contains(g.Addr())
	})
	if hasAddress || g.IsIPv4() || !g.IsLinkLocal() {
		return hasAddress
	}
	// A port's default GID is made from the MAC address, and is there even without IPv6.
	mac := i.mac
	if len(mac) != 6 {
		return true
	}
	return [8]byte(g[8:]) == [8]byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
}

// hideForeign clears the Netdev of each entry that our interface of that name does not own.
// An interface that cannot be read, as where a service may not use netlink, hides nothing.
func hideForeign(table gid.Table, read func(name string) (*netInterface, error)) {
	interfaces := map[string]*netInterface{}
	for i, entry := range table {
		if entry.Netdev == "" {
			continue
		}
		iface, known := interfaces[entry.Netdev]
		if !known {
			iface, _ = read(entry.Netdev)
			interfaces[entry.Netdev] = iface
		}
		if iface != nil && !iface.owns(entry.GID) {
			table[i].Netdev = ""
		}
	}
}
