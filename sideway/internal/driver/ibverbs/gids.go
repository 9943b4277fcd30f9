//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include <net/if.h>
// #include <stdlib.h>
// #include "verbs.h"
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/gid"
)

func (d *device) QueryGIDs(port uint8) (gid.Table, error) {
	table, err := d.readGIDs(port)
	hideForeign(table, readInterface)
	return table, err
}

// readGIDs names the interface of an entry if this network namespace has one that may be it.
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
		if _, known := names[e.ndev_ifindex]; !known {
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
	// Too little room is EINVAL, and the kernel's reply holds under 64 KiB.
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

// visibleNetdev returns ours, the interface that has an entry's index in our network namespace,
// if it is the entry's. The kernel gives each index as it is in that interface's own namespace,
// so two entries with one index may have different interfaces.
func (d *device) visibleNetdev(entry gid.Entry, ours string) string {
	if ours == "" {
		return ""
	}
	if theirs := d.sysfs().netdev(entry.Port, entry.Index); theirs != "" && theirs != ours {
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
