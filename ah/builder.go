package ah

import (
	"cmp"

	"github.com/rdma/rdma/gid"
)

// AddressHandleAttribute builds an [Address]. Each setter returns a changed copy; they go in any
// order, and the last value set counts. Mistakes are reported by Build.
type AddressHandleAttribute struct {
	addr       Address
	fromEntry  bool  // the source was given by SourceGID
	sourcePort uint8 // the port of that entry
}

// NewAddressHandleAttribute returns a builder with nothing set. It needs DestGID for RoCE, and
// DestLID for InfiniBand.
func NewAddressHandleAttribute() AddressHandleAttribute { return AddressHandleAttribute{} }

// Port sets the local port. Unset or 0, it is the port of the SourceGID entry, else the queue pair's.
func (b AddressHandleAttribute) Port(port uint8) AddressHandleAttribute {
	b.addr.Port = port
	return b
}

// SourceGID sets the table entry to send from. Unset, one is chosen to suit the destination.
func (b AddressHandleAttribute) SourceGID(entry gid.Entry) AddressHandleAttribute {
	b = b.SourceGIDIndex(entry.Index)
	b.addr.SourceGID = entry.GID
	b.fromEntry = true
	b.sourcePort = entry.Port
	return b
}

// SourceGIDIndex sets the slot to send from, whatever it holds. Indexes differ between machines and
// change with their addresses, so prefer SourceGID, or neither.
func (b AddressHandleAttribute) SourceGIDIndex(index int) AddressHandleAttribute {
	b.addr.SourceGIDIndex = index
	b.addr.SourceGIDSet = true
	b.addr.SourceGID = gid.GID{}
	b.fromEntry = false
	b.sourcePort = 0
	return b
}

// DestGID sets the GID of the peer or multicast group, and makes the address global.
func (b AddressHandleAttribute) DestGID(dest gid.GID) AddressHandleAttribute {
	b.addr.DestGID = dest
	b.addr.Global = true
	return b
}

// DestGIDType sets the peer's RoCE version, so that the source must have the same one.
// Peers of different versions connect without complaint and then never hear each other.
func (b AddressHandleAttribute) DestGIDType(t gid.Type) AddressHandleAttribute {
	b.addr.DestGIDType = t
	return b
}

// DestLID sets the peer's LID. InfiniBand needs it, and RoCE ignores it.
func (b AddressHandleAttribute) DestLID(lid LID) AddressHandleAttribute {
	b.addr.DestLID = lid
	return b
}

// ServiceLevel sets the service level, from 0 (the default) to 15.
func (b AddressHandleAttribute) ServiceLevel(level ServiceLevel) AddressHandleAttribute {
	b.addr.ServiceLevel = level
	return b
}

// TrafficClass sets the traffic class of a global address.
func (b AddressHandleAttribute) TrafficClass(class TrafficClass) AddressHandleAttribute {
	b.addr.TrafficClass = class
	return b
}

// FlowLabel sets the 20-bit flow label of a global address.
func (b AddressHandleAttribute) FlowLabel(label FlowLabel) AddressHandleAttribute {
	b.addr.FlowLabel = label
	return b
}

// HopLimit sets the hop limit of a global address; 1 stays within the subnet. Unset or 0, it is
// [DefaultHopLimit]. For RoCE unicast, Linux puts the route's value in its place.
func (b AddressHandleAttribute) HopLimit(hops uint8) AddressHandleAttribute {
	b.addr.HopLimit = hops
	return b
}

// StaticRate caps the sending speed. Unset, it is the port's.
func (b AddressHandleAttribute) StaticRate(rate Rate) AddressHandleAttribute {
	b.addr.StaticRate = rate
	return b
}

// SourcePathBits selects among the LIDs of an InfiniBand port that has several.
func (b AddressHandleAttribute) SourcePathBits(bits uint8) AddressHandleAttribute {
	b.addr.SourcePathBits = bits
	return b
}

// Build returns the address, or an error with every problem that shows without a device.
func (b AddressHandleAttribute) Build() (Address, error) {
	a := b.addr.withDefaults(b.sourcePort)
	p := a.problems()
	if b.fromEntry && a.SourceGID.IsUnspecified() {
		p = p.add("SourceGID is zero, from empty slot %d: take an entry from Table.Select, or leave it unset", a.SourceGIDIndex)
	}
	if b.sourcePort != 0 && b.sourcePort != a.Port {
		p = p.add("SourceGID is an entry of port %d, but Port is %d: take it from that port's table", b.sourcePort, a.Port)
	}
	if err := p.err(); err != nil {
		return Address{}, err
	}
	return a, nil
}

func (a Address) withDefaults(port uint8) Address {
	a.Port = cmp.Or(a.Port, port)
	if a.Global {
		a.HopLimit = cmp.Or(a.HopLimit, DefaultHopLimit)
	}
	return a
}
