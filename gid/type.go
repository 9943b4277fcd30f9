package gid

import "github.com/rdma/rdma/internal/spell"

// Type is the protocol that a table entry speaks, with the values of enum ibv_gid_type.
// Both ends of a connection must use the same one.
type Type uint8

// The GID types.
const (
	IB     Type = iota // InfiniBand
	RoCEv1             // directly over Ethernet: cannot be routed
	RoCEv2             // over UDP and IP
)

var typeNames = spell.Names[Type]{
	Package: "gid", Type: "Type", Prefixes: []string{"IBV_GID_TYPE_"},
	Values: []spell.Name[Type]{
		{Value: IB, Text: "IB", Also: []string{"InfiniBand"}},
		{Value: RoCEv1, Text: "RoCE v1", Also: []string{"v1", "RoCE1", "IB/RoCE v1"}},
		{Value: RoCEv2, Text: "RoCE v2", Also: []string{"v2", "RoCE2"}},
	},
}

// ParseType reads "IB", "RoCE v1", "v2", "IBV_GID_TYPE_ROCE_V2" and the like, in any letter case.
// Sysfs shows "IB/RoCE v1" for both of those; it is read as [RoCEv1].
func ParseType(text string) (Type, error) { return typeNames.Parse(text) }

// Valid reports whether t is one of the three types.
func (t Type) Valid() bool { return t <= RoCEv2 }

// String returns "IB", "RoCE v1" or "RoCE v2".
func (t Type) String() string { return typeNames.String(t) }

// MarshalText gives the form of [Type.String].
func (t Type) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText accepts what [ParseType] does.
func (t *Type) UnmarshalText(text []byte) error { return spell.Store(t, ParseType, text) }

// UnmarshalJSON accepts a name or the verbs number.
func (t *Type) UnmarshalJSON(data []byte) error { return spell.FromJSON(t, data) }
