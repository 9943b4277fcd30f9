package ah

import (
	"encoding/binary"
	"net/netip"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
)

// GRHLen is the number of bytes that precede the payload in every unreliable datagram receive.
const GRHLen = 40

const (
	nextHeaderBTH = 0x1b // the InfiniBand transport header follows
	nextHeaderUDP = 17

	ipv4Len          = 20   // an IPv4 header fills the end of the GRH's space
	ipv4VersionIHL   = 0x45 // version 4, five words
	ipv4DontFragment = 0x4000
)

// GRH is the global route header of a received datagram, or the IP header that RoCE v2 has in its place.
type GRH struct {
	// Type is gid.RoCEv2 for an IP header. InfiniBand and RoCE v1 have the same header, and
	// ParseGRH gives gid.IB for both.
	Type         gid.Type
	SourceGID    gid.GID // the sender
	DestGID      gid.GID // the receiving port, or a multicast group
	TrafficClass TrafficClass
	FlowLabel    FlowLabel // 0 over IPv4
	HopLimit     uint8
	// PayloadLength counts the packet's bytes after this header, transport headers included.
	PayloadLength uint16
}

// ParseGRH reads the first [GRHLen] bytes of a datagram's receive buffer. They hold a header only if
// the completion says so, which on RoCE it always does.
func ParseGRH(buf []byte) (GRH, error) {
	if len(buf) < GRHLen {
		return GRH{}, errors.Errorf("ah: a GRH takes %d bytes, got %d: pass the receive buffer from its start", GRHLen, len(buf))
	}
	ip4 := buf[GRHLen-ipv4Len : GRHLen]
	looksLikeIPv4 := ip4[0] == ipv4VersionIHL && ip4[9] == nextHeaderUDP
	looksLikeIPv6 := buf[0]>>4 == 6 && (buf[6] == nextHeaderUDP || buf[6] == nextHeaderBTH)
	switch {
	// A device may leave old bytes in front of an IPv4 header. If they look like IPv6, the checksum decides.
	case looksLikeIPv4 && (!looksLikeIPv6 || onesComplementSum(ip4) == 0xffff):
		return parseIPv4(ip4), nil
	case looksLikeIPv6:
		return parseIPv6(buf), nil
	}
	return GRH{}, errors.New("ah: the buffer starts with no GRH or IP header: pass it from its start, and only if the completion has a GRH")
}

func parseIPv4(ip []byte) GRH {
	return GRH{
		Type:          gid.RoCEv2,
		TrafficClass:  TrafficClass(ip[1]),
		PayloadLength: max(binary.BigEndian.Uint16(ip[2:]), ipv4Len) - ipv4Len,
		HopLimit:      ip[8],
		SourceGID:     gid.FromAddr(netip.AddrFrom4([4]byte(ip[12:]))),
		DestGID:       gid.FromAddr(netip.AddrFrom4([4]byte(ip[16:]))),
	}
}

func parseIPv6(ip []byte) GRH {
	first := binary.BigEndian.Uint32(ip)
	h := GRH{
		TrafficClass:  TrafficClass(first >> 20 & 0xff),
		FlowLabel:     FlowLabel(first) & MaxFlowLabel,
		PayloadLength: binary.BigEndian.Uint16(ip[4:]),
		HopLimit:      ip[7],
		SourceGID:     gid.GID(ip[8:]),
		DestGID:       gid.GID(ip[24:]),
	}
	if ip[6] == nextHeaderUDP {
		h.Type = gid.RoCEv2
	}
	return h
}

// Put writes h to the start of buf as a device would: the inverse of [ParseGRH]. Like copy, it writes
// no more than fits.
func (h GRH) Put(buf []byte) {
	var raw [GRHLen]byte
	if h.Type == gid.RoCEv2 && h.SourceGID.IsIPv4() && h.DestGID.IsIPv4() {
		h.putIPv4(raw[GRHLen-ipv4Len:])
	} else {
		h.putIPv6(raw[:])
	}
	copy(buf, raw[:])
}

func (h GRH) putIPv4(ip []byte) {
	ip[0] = ipv4VersionIHL
	ip[1] = byte(h.TrafficClass)
	binary.BigEndian.PutUint16(ip[2:], h.PayloadLength+ipv4Len)
	binary.BigEndian.PutUint16(ip[6:], ipv4DontFragment)
	ip[8] = h.HopLimit
	ip[9] = nextHeaderUDP
	copy(ip[12:], h.SourceGID[12:])
	copy(ip[16:], h.DestGID[12:])
	binary.BigEndian.PutUint16(ip[10:], ^onesComplementSum(ip))
}

func (h GRH) putIPv6(ip []byte) {
	binary.BigEndian.PutUint32(ip, 6<<28|uint32(h.TrafficClass)<<20|uint32(h.FlowLabel&MaxFlowLabel))
	binary.BigEndian.PutUint16(ip[4:], h.PayloadLength)
	ip[6] = nextHeaderBTH
	ip[7] = h.HopLimit
	if h.Type == gid.RoCEv2 {
		ip[6] = nextHeaderUDP
	}
	copy(ip[8:], h.SourceGID[:])
	copy(ip[24:], h.DestGID[:])
}

func onesComplementSum(header []byte) uint16 {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	sum = sum>>16 + sum&0xffff
	return uint16(sum + sum>>16)
}

// Reply starts the address of the datagram's sender, given the table and number of the port that
// received it. The reply leaves from the GID that the datagram was sent to or, if that is a multicast
// group, from the entry that best suits the sender. It keeps the traffic class and flow label. It does
// not keep the hop limit, since what was left of that may not last the way back.
//
// On InfiniBand, add the completion's source LID, service level and path bits before Build.
func (h GRH) Reply(table gid.Table, port uint8) (AddressHandleAttribute, error) {
	candidates := make(gid.Table, 0, 8) // on the stack, for a server that answers every datagram
	for _, e := range table {
		if (e.Type == gid.RoCEv2) == (h.Type == gid.RoCEv2) && (e.GID == h.DestGID || h.DestGID.IsMulticast()) {
			candidates = append(candidates, e)
		}
	}
	source, err := candidates.Select(gid.OnPort(port), gid.ForPeer(h.SourceGID))
	if err != nil {
		return AddressHandleAttribute{}, errors.Errorf(
			"ah: port %d has no GID to answer a datagram from %v to %v: pass the current table of the port that received it; filled slots: %v",
			port, h.SourceGID, h.DestGID, table)
	}
	return NewAddressHandleAttribute().
		SourceGID(source).
		DestGID(h.SourceGID).
		DestGIDType(source.Type).
		TrafficClass(h.TrafficClass).
		FlowLabel(h.FlowLabel), nil
}
