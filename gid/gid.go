// Package gid holds RDMA's global identifiers, a port's table of them, and the choice of the
// one to send from.
//
// Start from a port's [Table]: [Table.Select] gives the [Entry] to send from.
//
// A [GID] is a 128-bit address. On InfiniBand it is a subnet prefix and a port's GUID. On RoCE it is
// an IP address of the port's network interface, with IPv4 mapped into IPv6. A port has a [Table]
// of them, with one [Entry] for each address and RoCE version, and a sender names its source by the
// entry's index.
//
// Indexes differ between machines, containers and boots, and slot 0 is seldom right on RoCE. So do
// not configure an index: let [Table.Select] choose, with a [Filter] for each thing that you know.
//
// Nothing here needs a device. All types are plain values, and no method but the Unmarshal ones
// changes its receiver, so they are safe for concurrent use.
package gid

import (
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/internal/spell"
)

// GID is a global identifier, in network byte order. The zero value is no address.
type GID [16]byte

// FromAddr returns the GID of an IP address, without its zone. The zero Addr gives the zero GID.
func FromAddr(addr netip.Addr) GID { return addr.As16() }

// Addr returns g as an IP address: IPv4 if g is an IPv4-mapped address, else IPv6.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// IsZero reports whether every byte of g is zero.
func (g GID) IsZero() bool { return g == GID{} }

// IsUnspecified reports whether g names no port. That is the zero GID, 0.0.0.0, and fe80::, which
// is how InfiniBand shows an empty slot.
func (g GID) IsUnspecified() bool { return g.Addr().IsUnspecified() || g == GID{0xfe, 0x80} }

// IsIPv4 reports whether g is an IPv4-mapped address.
func (g GID) IsIPv4() bool { return g.Addr().Is4() }

// IsMulticast reports whether g is a multicast group, in ff00::/8 or 224.0.0.0/4.
func (g GID) IsMulticast() bool { return g.Addr().IsMulticast() }

// IsLinkLocal reports whether g is a link-local unicast address, in fe80::/10 or 169.254.0.0/16.
func (g GID) IsLinkLocal() bool { return g.Addr().IsLinkLocalUnicast() }

// String returns g in IPv6 notation, such as "fe80::1" or "::ffff:192.0.2.1".
func (g GID) String() string { return netip.AddrFrom16(g).String() }

// Parse reads an IPv4 or IPv6 address (which covers sysfs, ibv_devinfo and show_gids), 32 hex digits
// with or without 0x, or perftest's 16 decimal bytes joined by colons. Spaces and square brackets
// around it, and an IPv6 zone, are dropped.
func Parse(text string) (GID, error) {
	if err := spell.CheckLen("gid", text); err != nil {
		return GID{}, err
	}
	bare := strings.ToLower(strings.Trim(text, "[] \t\r\n"))
	if addr, err := netip.ParseAddr(bare); err == nil {
		return FromAddr(addr), nil
	}
	if raw, err := hex.DecodeString(strings.TrimPrefix(bare, "0x")); err == nil && len(raw) == len(GID{}) {
		return GID(raw), nil
	}
	if g, ok := parseDecimalBytes(bare); ok {
		return g, nil
	}
	return GID{}, errors.Errorf("gid: %s is not a GID: write it as an IP address, such as 192.0.2.1 or fe80::1", spell.Quote(text))
}

func parseDecimalBytes(text string) (g GID, ok bool) {
	parts := strings.Split(text, ":")
	if len(parts) != len(g) {
		return GID{}, false
	}
	for i, part := range parts {
		b, err := strconv.ParseUint(part, 10, 8)
		if err != nil {
			return GID{}, false
		}
		g[i] = byte(b)
	}
	return g, true
}

// MustParse is [Parse] for constants. It panics if text is not a GID.
func MustParse(text string) GID {
	g, err := Parse(text)
	if err != nil {
		panic(err)
	}
	return g
}

// MarshalText gives the form of [GID.String].
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText accepts what [Parse] does.
func (g *GID) UnmarshalText(text []byte) error { return spell.Store(g, Parse, text) }

// UnmarshalJSON accepts a string as [Parse] does, or an array of 16 bytes.
func (g *GID) UnmarshalJSON(data []byte) error {
	if !strings.HasPrefix(string(data), "[") {
		return spell.FromJSON(g, data)
	}
	var raw []byte
	if json.Unmarshal(data, &raw) != nil || len(raw) != len(g) {
		return errors.Errorf("gid: %s is not a GID: the array must hold 16 numbers from 0 to 255", spell.Quote(string(data)))
	}
	*g = GID(raw)
	return nil
}
