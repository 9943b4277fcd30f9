package soft

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"reflect"
	"slices"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Shape describes a device. A zero field takes a default.
type Shape struct {
	Name          string
	Profile       Profile          // its values replace the defaults that are given below
	Limits        driver.Limits    // each zero field takes its default
	Features      *driver.Features // nil gives all that the device can have
	MaxInlineData int              // 512 by default
	Ports         []PortShape      // one by default
}

// PortShape describes a port. A zero field takes a default.
type PortShape struct {
	InfiniBand     bool
	GRHRequired    bool // InfiniBand only
	Down           bool
	MTU            mtu.MTU // the active one: 1024 on RoCE, 4096 on InfiniBand
	LID            ah.LID  // InfiniBand only; by default one that no other port has
	MaxMessageSize int64   // 2 GiB
	// GIDs are the filled slots, whose Port is ignored. Nil gives addresses that no other port has, and an
	// empty table gives none. On RoCE, no Type means v2.
	GIDs        gid.Table
	GIDTableLen int      // 256
	PKeys       []uint16 // 0xffff
	SpeedMbps   int      // no limit
}

const (
	defaultInline   = 512
	maxInline       = 64 << 10
	maxPorts        = 254
	defaultGIDSlots = ah.MaxSourceGIDIndex + 1
	firstGroupLID   = 0xc000
	fullMember      = 0x8000 // the bit of a P_Key that means full membership
)

var defaultLimits = driver.Limits{
	MaxMRSize:          1<<64 - 1,
	MaxQP:              1 << 19,
	MaxWR:              1 << 20,
	MaxSGE:             32,
	MaxReadSGE:         32,
	MaxCQ:              1 << 20,
	MaxCQEntries:       1<<22 - 1,
	MaxMR:              1 << 19,
	MaxPD:              1 << 20,
	MaxMW:              1 << 19,
	MaxAH:              1 << 19,
	MaxSRQ:             1 << 20,
	MaxSRQWR:           1 << 20,
	MaxSRQSGE:          32,
	MaxReadAtomic:      128,
	MaxDestReadAtomic:  128,
	MaxMulticastGroups: 8192,
	CompletionVectors:  2,
}

// complete checks s and fills in its defaults, except those of its ports.
func (s Shape) complete(n *nic) (Shape, error) {
	// A limit on gather lists bounds the other kinds too, unless they have their own.
	s.Limits.MaxReadSGE = cmp.Or(s.Limits.MaxReadSGE, s.Limits.MaxSGE)
	s.Limits.MaxSRQSGE = cmp.Or(s.Limits.MaxSRQSGE, s.Limits.MaxSGE)
	limits := reflect.ValueOf(&s.Limits).Elem()
	defaults := reflect.ValueOf(n.limits)
	for i := range limits.NumField() {
		limit := limits.Field(i)
		switch {
		case limit.IsZero():
			limit.Set(defaults.Field(i))
		case limit.CanInt() && (limit.Int() < 0 || limit.Int() > 1<<30):
			return s, errors.Errorf("limit %s is %d: use 1 to 2^30, or 0 for the default", limits.Type().Field(i).Name, limit.Int())
		}
	}
	s.Features = cmp.Or(s.Features, &n.features)
	s.MaxInlineData = cmp.Or(s.MaxInlineData, n.maxInline)
	if len(s.Ports) == 0 {
		s.Ports = []PortShape{{}}
	}
	switch {
	case s.Features.OnDemandPaging || s.Features.Timestamps:
		return s, errors.New("a software device has neither on-demand paging nor timestamps: leave those features off")
	case !within(s.MaxInlineData, 1, maxInline):
		return s, errors.Errorf("MaxInlineData is %d: use 1 to %d, or 0 for the default", s.MaxInlineData, maxInline)
	case len(s.Ports) > maxPorts:
		return s, errors.Errorf("%d ports: a device has at most %d", len(s.Ports), maxPorts)
	}
	return s, nil
}

// complete checks s and fills in its defaults. serial is a number that no other port of the process has.
func (s PortShape) complete(n *nic, serial uint32) (PortShape, error) {
	s.InfiniBand = s.InfiniBand || n.port.InfiniBand
	s.GRHRequired = s.GRHRequired || n.port.GRHRequired
	s.MTU = cmp.Or(s.MTU, n.port.MTU)
	if s.InfiniBand && !n.unspecifiedLink {
		s.MTU = cmp.Or(s.MTU, mtu.MTU4096)
		s.LID = cmp.Or(s.LID, ah.LID(1+serial%(firstGroupLID-1)))
	}
	s.MTU = cmp.Or(s.MTU, mtu.MTU1024)
	s.MaxMessageSize = cmp.Or(s.MaxMessageSize, n.port.MaxMessageSize, maxMessage)
	s.GIDTableLen = cmp.Or(s.GIDTableLen, n.port.GIDTableLen, defaultGIDSlots)
	switch {
	case len(s.PKeys) > 0:
		s.PKeys = slices.Clone(s.PKeys)
	case len(n.port.PKeys) > 0:
		s.PKeys = n.port.PKeys
	default:
		s.PKeys = []uint16{0xffff}
	}
	if s.GIDs == nil {
		s.GIDs = s.defaultGIDs(n, serial)
	}
	switch {
	case !s.MTU.Valid():
		return s, errors.Errorf("MTU code %d is not an MTU: use a constant such as mtu.MTU1024", uint8(s.MTU))
	case s.InfiniBand && n.iwarp:
		return s, errors.New("iWARP runs on Ethernet: leave InfiniBand out, or choose another profile")
	case !s.InfiniBand && (s.LID != 0 || s.GRHRequired):
		return s, errors.New("only InfiniBand has a LID or an optional GRH: set InfiniBand, or leave them out")
	case s.LID >= firstGroupLID:
		return s, errors.Errorf("LID %#x is a multicast one: use 1 to %#x", uint16(s.LID), firstGroupLID-1)
	case s.MaxMessageSize < 0 || s.MaxMessageSize > maxMessage:
		return s, errors.Errorf("MaxMessageSize is %d: use 1 to 2^31, or 0 for the default", s.MaxMessageSize)
	case s.SpeedMbps < 0:
		return s, errors.Errorf("SpeedMbps is %d: use a positive speed, or 0 for no limit", s.SpeedMbps)
	case s.GIDTableLen < 0:
		return s, errors.Errorf("GIDTableLen is %d: use a positive length, or 0 for the default", s.GIDTableLen)
	}
	return s, nil
}

// guidOf gives a locally administered EUI-64.
func guidOf(serial uint32) uint64 { return 0x0250_00ff_fe00_0000 | uint64(serial+1) }

// loopbackOf gives a port its IPv4 address: 127.0.0.1 for serial 0, which is soft0's.
func loopbackOf(serial uint32) netip.Addr {
	var ip [4]byte
	binary.BigEndian.PutUint32(ip[:], 127<<24|(serial+1))
	return netip.AddrFrom4(ip)
}

// defaultGIDs are those of a port with one IPv4 address.
func (s PortShape) defaultGIDs(n *nic, serial uint32) gid.Table {
	linkLocal := gid.GID{0xfe, 0x80}
	ipv4 := gid.FromAddr(loopbackOf(serial))
	binary.BigEndian.PutUint64(linkLocal[8:], guidOf(serial))
	switch {
	case s.InfiniBand:
		return gid.Table{{GID: linkLocal}}
	case s.GIDTableLen == 1:
		return gid.Table{{GID: ipv4}}
	case n.bothRoCEVersions && s.GIDTableLen >= 4:
		return gid.Table{
			{Index: 0, GID: linkLocal, Type: gid.RoCEv1}, {Index: 1, GID: linkLocal, Type: gid.RoCEv2},
			{Index: 2, GID: ipv4, Type: gid.RoCEv1}, {Index: 3, GID: ipv4, Type: gid.RoCEv2},
		}
	}
	return gid.Table{{GID: linkLocal}, {Index: 1, GID: ipv4}}
}

// fitGIDs checks a GID table for the port, and returns its filled slots in order.
func (s PortShape) fitGIDs(port uint8, table gid.Table) (gid.Table, error) {
	table = slices.DeleteFunc(slices.Clone(table), func(e gid.Entry) bool { return e.GID.IsZero() })
	slices.SortFunc(table, func(a, b gid.Entry) int { return cmp.Compare(a.Index, b.Index) })
	for i := range table {
		e := &table[i]
		e.Port = port
		if !s.InfiniBand {
			e.Type = cmp.Or(e.Type, gid.RoCEv2)
		}
		switch {
		case !within(e.Index, 0, s.GIDTableLen-1):
			return nil, errors.Errorf("GID %v is in slot %d of a table of %d: lower its Index or raise GIDTableLen", e.GID, e.Index, s.GIDTableLen)
		case i > 0 && table[i-1].Index == e.Index:
			return nil, errors.Errorf("GIDs %v and %v are both in slot %d: give each its own Index", table[i-1].GID, e.GID, e.Index)
		case !e.Type.Valid() || s.InfiniBand && e.Type != gid.IB:
			return nil, errors.Errorf("GID %v has type %v, which the port's link layer lacks: leave Type out", e.GID, e.Type)
		case e.GID.IsMulticast():
			return nil, errors.Errorf("GID %v is a multicast group: give the port a unicast address", e.GID)
		}
	}
	return table, nil
}

func within(n, low, high int) bool { return n >= low && n <= high }
