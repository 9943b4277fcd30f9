// Package mtu holds the path MTU of RDMA: the largest payload of one packet.
//
// There are five, from 256 to 4096 bytes. As in C, an [MTU] is a code from 1 to 5 and not a number
// of bytes; [MTU.Bytes] and [FromBytes] convert. Both ends of a connection must use the same one, no
// larger than either port's active MTU: [Min] gives it. On RoCE the headers must fit in the
// Ethernet frame too, so an interface MTU of 1500 allows [MTU1024].
//
// An MTU is a plain value, safe for concurrent use.
package mtu

import (
	"fmt"
	"strconv"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/internal/spell"
)

// MTU is a path MTU, with the values of enum ibv_mtu. The zero value means "not set".
type MTU uint8

// The five path MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

var names = spell.Names[MTU]{
	Package: "mtu", Type: "MTU", Prefixes: []string{"IBV_MTU_", "IB_MTU_", "MTU"},
	Values: []spell.Name[MTU]{spellings(MTU256), spellings(MTU512), spellings(MTU1024), spellings(MTU2048), spellings(MTU4096)},
}

func spellings(m MTU) spell.Name[MTU] {
	size := strconv.Itoa(m.Bytes())
	also := []string{
		size + "B", size + "bytes",
		size + "[B]",                           // perftest
		fmt.Sprintf("%s (%d)", size, uint8(m)), // ibv_devinfo
	}
	if m >= MTU1024 {
		for _, unit := range []string{"K", "KB", "KiB"} {
			also = append(also, strconv.Itoa(m.Bytes()/1024)+unit)
		}
	}
	return spell.Name[MTU]{Value: m, Text: size, Also: also}
}

// Valid reports whether m is one of the five path MTUs.
func (m MTU) Valid() bool { return MTU256 <= m && m <= MTU4096 }

// Bytes returns the size of m, or 0 if m is not valid.
func (m MTU) Bytes() int {
	if !m.Valid() {
		return 0
	}
	return 128 << m
}

// FromBytes returns the MTU of exactly n bytes.
func FromBytes(n int) (MTU, error) {
	for m := MTU256; m <= MTU4096; m++ {
		if m.Bytes() == n {
			return m, nil
		}
	}
	return 0, errors.Errorf("mtu: %d bytes is not a path MTU: use 256, 512, 1024, 2048 or 4096", n)
}

// Parse reads a size such as "1024", "4K", "IBV_MTU_1024" or ibv_devinfo's "1024 (3)", in any
// letter case. A bare number is always bytes, never a code.
func Parse(text string) (MTU, error) {
	if n, ok := spell.Number[uint32](text); ok {
		return FromBytes(int(n))
	}
	return names.ParseName(text)
}

// Min returns the smaller MTU, which is the one that two ports can agree on.
// An MTU that is not set puts no limit on the other.
func Min(a, b MTU) MTU {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// String returns the size in bytes, such as "1024".
func (m MTU) String() string { return names.String(m) }

// MarshalText gives the size in bytes, and "0" for an MTU that is not set.
func (m MTU) MarshalText() ([]byte, error) {
	if m != 0 && !m.Valid() {
		return nil, errors.Errorf("mtu: code %d is not a path MTU: use MTU256 to MTU4096", uint8(m))
	}
	return []byte(strconv.Itoa(m.Bytes())), nil
}

// UnmarshalText accepts what [Parse] does, and "0" for an MTU that is not set.
func (m *MTU) UnmarshalText(text []byte) error {
	if string(text) == "0" {
		*m = 0
		return nil
	}
	return spell.Store(m, Parse, text)
}

// MarshalJSON gives the size in bytes as a JSON number.
func (m MTU) MarshalJSON() ([]byte, error) { return m.MarshalText() }

// UnmarshalJSON accepts a number of bytes, or a string as [MTU.UnmarshalText] does.
func (m *MTU) UnmarshalJSON(data []byte) error { return spell.FromJSON(m, data) }
