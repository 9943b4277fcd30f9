//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// This file reads a port's GID table, and decides which entries belong to this network namespace.
//
// A device that pods share shows each of them the entries of all. Their interfaces often have
// the same name and index, so an entry is ours only if our interface has its address.

// #include <net/if.h>
// #include <stdlib.h>
// #include "verbs.h"
import "C"

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/gid"
)

func (d *device) QueryGIDs(port uint8) (gid.Table, error) {
	shortage := checkSpareDescriptors(1) // with none, every interface seems to be in another namespace
	table, err := d.readGIDs(port)
	hideForeign(table, readInterface)
	if len(table) > 0 && table[0].Type == gid.IB {
		return table, nil // only the GIDs of a RoCE port have interfaces
	}
	return table, cmp.Or(shortage, err)
}

// readGIDs reads the table. An entry gets a Netdev if this network namespace has an interface
// with the same name and index as the entry's.
func (d *device) readGIDs(port uint8) (gid.Table, error) {
	entries, ok := d.gidEntries()
	if !ok {
		attrs, err := d.QueryPort(port)
		if err != nil {
			return nil, err
		}
		return d.sysfs().gids(port, attrs.Ethernet)
	}
	var table gid.Table
	names := make(map[C.uint32_t]string)
	for _, e := range entries {
		entry := gid.Entry{Port: port, Index: int(e.gid_index), GID: gid.GID(e.gid), Type: gidTypes[e.gid_type]}
		if e.port_num != C.uint32_t(port) || entry.IsEmpty() {
			continue
		}
		_, known := names[e.ndev_ifindex]
		if !known {
			names[e.ndev_ifindex] = interfaceName(e.ndev_ifindex)
		}
		entry.Netdev = d.visibleNetdev(entry, names[e.ndev_ifindex])
		table = append(table, entry)
	}
	return table, nil
}

var gidTypes = map[C.uint32_t]gid.Type{
	C.SW_IBV_GID_TYPE_IB:      gid.IB,
	C.SW_IBV_GID_TYPE_ROCE_V1: gid.RoCEv1,
	C.SW_IBV_GID_TYPE_ROCE_V2: gid.RoCEv2,
}

// gidEntries reads the filled slots of all ports at once, if library and kernel can.
func (d *device) gidEntries() ([]C.struct_sw_ibv_gid_entry, bool) {
	// The call fails with EINVAL if there is too little room. The larger size is the most that
	// fits the kernel's reply, which must be under 64 KiB.
	for _, room := range []C.size_t{32, 2047} {
		entries := make([]C.struct_sw_ibv_gid_entry, room)
		switch syscall.Errno(C.sw_query_gids(d.context, &entries[0], &room)) {
		case 0:
			return entries[:room], true
		case syscall.EINVAL:
		default:
			return nil, false
		}
	}
	return nil, false
}

// visibleNetdev takes the name of our interface with the entry's index, and returns it if it is
// also the name of the entry's interface. The kernel gives each index as it is in that interface's own namespace,
// so two entries with one index may have different interfaces.
func (d *device) visibleNetdev(entry gid.Entry, ours string) string {
	if ours == "" {
		return ""
	}
	theirs := d.sysfs().netdev(entry.Port, entry.Index)
	if theirs != "" && theirs != ours {
		return ""
	}
	return ours
}

func interfaceName(ifindex C.uint32_t) string {
	var name [C.IF_NAMESIZE]C.char
	if ifindex == 0 || C.if_indextoname(ifindex, &name[0]) == nil {
		return ""
	}
	return textOf(name[:])
}

func hasInterface(name string) bool {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.if_nametoindex(text) != 0
}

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
