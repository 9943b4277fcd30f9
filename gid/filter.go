package gid

import (
	"fmt"
	"net/netip"

	"github.com/rdma/rdma/internal/spell"
)

// Filter narrows the choice of [Table.Select]. The zero Filter keeps every entry.
type Filter struct {
	kind   filterKind
	peer   GID
	subnet netip.Prefix
	want   Entry // the field that kind names must be equal
}

type filterKind uint8

const (
	keepAll filterKind = iota
	byPeer
	byType
	bySubnet
	byInterface
	byIndex
	byPort
)

// ForPeer keeps the entries that can send to peer (see [Entry.Reaches]), and makes Select prefer
// those in its subnet. A zero peer is not known, and keeps every entry. Add [OfType] when you know
// the peer's RoCE version.
func ForPeer(peer GID) Filter {
	if peer.IsZero() {
		return Filter{}
	}
	return Filter{kind: byPeer, peer: peer}
}

// OfType keeps the entries of one type.
func OfType(t Type) Filter { return Filter{kind: byType, want: Entry{Type: t}} }

// InSubnet keeps the entries whose address is in subnet.
func InSubnet(subnet netip.Prefix) Filter { return Filter{kind: bySubnet, subnet: subnet} }

// OnInterface keeps the entries of the named network interface.
func OnInterface(name string) Filter { return Filter{kind: byInterface, want: Entry{Netdev: name}} }

// AtIndex keeps the entries in one slot.
func AtIndex(index int) Filter { return Filter{kind: byIndex, want: Entry{Index: index}} }

// OnPort keeps the entries of one port.
func OnPort(port uint8) Filter { return Filter{kind: byPort, want: Entry{Port: port}} }

func (f Filter) keeps(e Entry) bool {
	switch f.kind {
	case byPeer:
		return e.Reaches(f.peer)
	case byType:
		return e.Type == f.want.Type
	case bySubnet:
		return contains(f.subnet, e.GID)
	case byInterface:
		return e.Netdev == f.want.Netdev
	case byIndex:
		return e.Index == f.want.Index
	case byPort:
		return e.Port == f.want.Port
	default:
		return true
	}
}

// contains takes an IPv4 subnet in either notation: 192.0.2.0/24 or ::ffff:192.0.2.0/120.
func contains(subnet netip.Prefix, g GID) bool {
	if subnet.Addr().Is4In6() {
		return subnet.Contains(netip.AddrFrom16(g))
	}
	return subnet.Contains(g.Addr())
}

// String says what f keeps, such as "on port 1".
func (f Filter) String() string {
	switch f.kind {
	case byPeer:
		return fmt.Sprintf("in the IP family of peer %v", f.peer)
	case byType:
		return fmt.Sprintf("of type %v", f.want.Type)
	case bySubnet:
		return fmt.Sprintf("in subnet %v", f.subnet)
	case byInterface:
		return "on interface " + spell.Quote(f.want.Netdev)
	case byIndex:
		return fmt.Sprintf("at index %d", f.want.Index)
	case byPort:
		return fmt.Sprintf("on port %d", f.want.Port)
	default:
		return "of any kind"
	}
}
