// Package ah builds the address of an RDMA destination, which verbs calls an address handle
// attribute or address vector. A connected queue pair takes one on its way to RTR, and an
// unreliable datagram names one in each send.
//
// Start from [NewAddressHandleAttribute], whose Build gives an [Address].
//
// InfiniBand routes by [LID], and by GID as well between subnets. RoCE routes by GID alone. An
// address may carry both, and then serves on either. Only the destination is required: the port
// is inherited from the queue pair, the source GID is chosen to suit the destination, and the hop
// limit is 64.
//
// An address is checked twice. [AddressHandleAttribute.Build] checks what needs no device.
// [Address.Resolve], which package sideway calls for you, checks it against the port and its GID table.
//
// The receiver of a datagram finds the sender's address in the 40 bytes before the payload:
// see [ParseGRH] and [GRH.Reply].
//
// All types are plain values. A setter returns a changed copy, so a builder can be kept, reused and
// shared between goroutines.
package ah

import (
	"fmt"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
)

// LID is an InfiniBand local identifier: a port's address within its subnet. RoCE ports have LID 0.
type LID uint16

// ServiceLevel is a quality-of-service class from 0 to 15. On RoCE it selects the VLAN priority.
type ServiceLevel uint8

// TrafficClass is the IP traffic class or type of service: the DSCP times 4, plus the two ECN bits.
type TrafficClass uint8

// FlowLabel is a 20-bit label that keeps a flow on one path. On RoCE v2 it selects the UDP source port.
type FlowLabel uint32

// DefaultHopLimit is the hop limit of a global address that sets none.
const DefaultHopLimit = 64

// The largest values that the fields of an [Address] can carry.
const (
	MaxServiceLevel   ServiceLevel = 15
	MaxFlowLabel      FlowLabel    = 1<<20 - 1
	MaxSourcePathBits              = 127
	MaxSourceGIDIndex              = gid.MaxSourceIndex
)

// Address is a destination and the path to it: struct ibv_ah_attr. Make one with
// [NewAddressHandleAttribute]. Queries of a queue pair return one too.
type Address struct {
	// Port is the local port. Zero inherits the queue pair's.
	Port    uint8 `json:"port,omitempty"`
	DestLID LID   `json:"dest_lid,omitempty"`

	ServiceLevel ServiceLevel `json:"service_level,omitempty"`
	// SourcePathBits are the low bits of the source LID, on a port that has several.
	SourcePathBits uint8 `json:"source_path_bits,omitempty"`
	StaticRate     Rate  `json:"static_rate,omitempty"`

	// Global says that packets carry a global route header. The fields below count only then.
	Global  bool    `json:"global,omitempty"`
	DestGID gid.GID `json:"dest_gid,omitzero"`
	// SourceGIDIndex is the slot of the port's GID table to send from, if SourceGIDSet is true.
	// Otherwise Resolve chooses one for the destination.
	SourceGIDIndex int  `json:"source_gid_index,omitempty"`
	SourceGIDSet   bool `json:"source_gid_set,omitempty"`
	// SourceGID, unless zero, is what that slot must hold. It detects a table that has changed.
	SourceGID gid.GID `json:"source_gid,omitzero"`
	// DestGIDType is the peer's RoCE version, which the source must match. Zero means unknown.
	DestGIDType  gid.Type     `json:"dest_gid_type,omitempty"`
	HopLimit     uint8        `json:"hop_limit,omitempty"`
	TrafficClass TrafficClass `json:"traffic_class,omitempty"`
	FlowLabel    FlowLabel    `json:"flow_label,omitempty"`
}

// Validate reports everything that is wrong with a on any device.
func (a Address) Validate() error { return a.problems().err() }

// problems collects what is wrong, so that one error can report it all.
type problems []string

func (p problems) add(format string, args ...any) problems {
	return append(p, fmt.Sprintf(format, args...))
}

func (p problems) err() error {
	if len(p) == 0 {
		return nil
	}
	return errors.New("ah: " + strings.Join(p, "; "))
}

func (a Address) problems() (p problems) {
	switch {
	case a.Global && a.DestGID.IsUnspecified():
		p = p.add("DestGID %v is zero, as in an empty slot: use a GID from a filled slot of the peer's table", a.DestGID)
	case !a.Global && !a.DestGID.IsZero():
		p = p.add("DestGID %v would be ignored: set Global too", a.DestGID)
	case !a.Global && a.DestLID == 0:
		p = p.add("no destination: set DestGID (RoCE) or a DestLID other than 0 (InfiniBand)")
	}
	switch {
	case a.SourceGIDIndex < 0 || a.SourceGIDIndex > MaxSourceGIDIndex:
		p = p.add("SourceGIDIndex %d is out of range: use 0 to %d, or leave it unset", a.SourceGIDIndex, MaxSourceGIDIndex)
	case a.Global && !a.SourceGIDSet && (a.SourceGIDIndex != 0 || !a.SourceGID.IsZero()):
		p = p.add("the source GID would be ignored: set SourceGIDSet too")
	}
	if a.SourceGID.IsMulticast() {
		p = p.add("SourceGID %v is a multicast group: use an entry of the port's table", a.SourceGID)
	}
	if !a.DestGIDType.Valid() {
		p = p.add("DestGIDType %d is unknown: use gid.RoCEv1 or gid.RoCEv2", uint8(a.DestGIDType))
	}
	if a.ServiceLevel > MaxServiceLevel {
		p = p.add("ServiceLevel %d is out of range: use 0 to %d", a.ServiceLevel, MaxServiceLevel)
	}
	if a.FlowLabel > MaxFlowLabel {
		p = p.add("FlowLabel %#x is out of range: use 0 to %#x", a.FlowLabel, MaxFlowLabel)
	}
	if a.SourcePathBits > MaxSourcePathBits {
		p = p.add("SourcePathBits %d is out of range: use 0 to %d", a.SourcePathBits, MaxSourcePathBits)
	}
	if !a.StaticRate.Valid() {
		p = p.add("StaticRate %d is not a rate code: use a constant such as ah.Rate100Gbps", uint8(a.StaticRate))
	}
	return p
}

// String lists the fields that are set, such as "to ::ffff:192.0.2.2, from slot 3, port 1, hop limit 64".
func (a Address) String() string {
	var parts []string
	add := func(set bool, format string, value any) {
		if set {
			parts = append(parts, fmt.Sprintf(format, value))
		}
	}
	add(a.Global, "to %v", a.DestGID)
	add(a.Global && a.DestGIDType != 0, "%v", a.DestGIDType)
	add(!a.Global, "to LID %d", a.DestLID)
	add(a.Global && a.DestLID != 0, "LID %d", a.DestLID)
	if a.Global && a.SourceGIDSet {
		add(a.SourceGID.IsZero(), "from slot %d", a.SourceGIDIndex)
		add(!a.SourceGID.IsZero(), "from %s", fmt.Sprintf("slot %d (%v)", a.SourceGIDIndex, a.SourceGID))
	}
	add(a.Port != 0, "port %d", a.Port)
	add(a.ServiceLevel != 0, "service level %d", a.ServiceLevel)
	add(a.SourcePathBits != 0, "source path bits %d", a.SourcePathBits)
	add(a.StaticRate != RateMax, "rate %v", a.StaticRate)
	add(a.Global, "hop limit %d", a.HopLimit)
	add(a.Global && a.TrafficClass != 0, "traffic class %d", a.TrafficClass)
	add(a.Global && a.FlowLabel != 0, "flow label %#x", a.FlowLabel)
	return strings.Join(parts, ", ")
}
