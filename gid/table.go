package gid

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Entry is one slot of a port's GID table.
type Entry struct {
	Port  uint8 `json:"port"`
	Index int   `json:"index"`
	GID   GID   `json:"gid"`
	Type  Type  `json:"type"`
	// Netdev is the network interface that has the address. It is empty on InfiniBand, and when
	// the interface is not visible from this network namespace.
	Netdev string `json:"netdev,omitempty"`
	// Subnet is the address's prefix on that interface, when known.
	Subnet netip.Prefix `json:"subnet,omitzero"`
}

// IsEmpty reports whether the slot holds no address.
func (e Entry) IsEmpty() bool { return e.GID.IsUnspecified() }

// Reaches reports whether e is of the right IP family to send to peer. InfiniBand has no families,
// and a group in ff00::/8 suits either, since RoCE v1 puts IPv4 groups there too.
func (e Entry) Reaches(peer GID) bool {
	return e.Type == IB || e.GID.IsIPv4() == peer.IsIPv4() || peer.IsMulticast() && !peer.IsIPv4()
}

// String returns a form such as "port 1 slot 3 (::ffff:192.0.2.1, RoCE v2, eth0)".
func (e Entry) String() string {
	netdev := ""
	if e.Netdev != "" {
		netdev = ", " + e.Netdev
	}
	return fmt.Sprintf("port %d slot %d (%v, %v%s)", e.Port, e.Index, e.GID, e.Type, netdev)
}

// Table is the GID table of one port or of several, in any order. It may leave empty slots out, so
// a position in the slice is not an index: use [Table.Lookup].
type Table []Entry

// Lookup returns the entry in a port's slot. It reports false if the slot is empty or absent.
func (t Table) Lookup(port uint8, index int) (Entry, bool) {
	for _, e := range t {
		if e.Port == port && e.Index == index && !e.IsEmpty() {
			return e, true
		}
	}
	return Entry{}, false
}

// String lists the filled slots on one line, by port and index, or returns "none".
func (t Table) String() string {
	filled := slices.DeleteFunc(slices.Clone(t), Entry.IsEmpty)
	if len(filled) == 0 {
		return "none"
	}
	slices.SortFunc(filled, bySlot)
	parts := make([]string, len(filled))
	for i, e := range filled {
		parts[i] = e.String()
	}
	return strings.Join(parts, ", ")
}

func bySlot(a, b Entry) int {
	return cmp.Or(cmp.Compare(a.Port, b.Port), cmp.Compare(a.Index, b.Index))
}
