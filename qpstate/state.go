package qpstate

import "github.com/rdma/rdma/internal/spell"

// Transport is the service type of a queue pair, with the values of enum ibv_qp_type.
type Transport uint8

// The transports.
const (
	RC        Transport = 2  // reliable connected
	UC        Transport = 3  // unreliable connected
	UD        Transport = 4  // unreliable datagram
	RawPacket Transport = 8  // whole Ethernet frames
	XRCSend   Transport = 9  // extended reliable connected, the sending end
	XRCRecv   Transport = 10 // extended reliable connected, the receiving end
)

var transportNames = spell.Names[Transport]{
	Package: "qpstate", Type: "Transport", Prefixes: []string{"IBV_QPT_", "IB_QPT_"},
	Values: []spell.Name[Transport]{
		{Value: RC, Text: "RC"},
		{Value: UC, Text: "UC"},
		{Value: UD, Text: "UD"},
		{Value: RawPacket, Text: "RawPacket", Also: []string{"raw", "RAW_ETH"}},
		{Value: XRCSend, Text: "XRCSend", Also: []string{"XRC_INI"}},
		{Value: XRCRecv, Text: "XRCRecv", Also: []string{"XRC_TGT"}},
	},
}

// Transports returns every transport.
func Transports() []Transport { return []Transport{RC, UC, UD, RawPacket, XRCSend, XRCRecv} }

// ParseTransport reads a name such as "rc" or "IBV_QPT_RAW_PACKET", in any letter case, or a verbs number.
func ParseTransport(text string) (Transport, error) { return transportNames.Parse(text) }

// Valid reports whether t is one of the transports.
func (t Transport) Valid() bool { return transportNames.Has(t) }

// String returns the name of the constant, such as "RC".
func (t Transport) String() string { return transportNames.String(t) }

// MarshalText gives the form of [Transport.String].
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText accepts what [ParseTransport] does.
func (t *Transport) UnmarshalText(text []byte) error { return spell.Store(t, ParseTransport, text) }

// UnmarshalJSON accepts a name or the verbs number.
func (t *Transport) UnmarshalJSON(data []byte) error { return spell.FromJSON(t, data) }

// State is the state of a queue pair, with the values of enum ibv_qp_state.
type State uint8

// The states.
const (
	Reset State = iota // new or cleared: nothing can be posted
	Init               // receives can be posted, but nothing arrives
	RTR                // ready to receive
	RTS                // ready to send
	SQD                // send queue drained: started sends finish and new ones wait
	SQE                // send queue error: a send failed on an unreliable transport; receives go on
	Err                // failed: posted work is flushed
)

var stateNames = spell.Names[State]{
	Package: "qpstate", Type: "State", Prefixes: []string{"IBV_QPS_", "IB_QPS_"},
	Values: []spell.Name[State]{
		{Value: Reset, Text: "RESET", Also: []string{"RST"}},
		{Value: Init, Text: "INIT"},
		{Value: RTR, Text: "RTR", Also: []string{"ready to receive"}},
		{Value: RTS, Text: "RTS", Also: []string{"ready to send"}},
		{Value: SQD, Text: "SQD"},
		{Value: SQE, Text: "SQE", Also: []string{"SQERR"}},
		{Value: Err, Text: "ERR", Also: []string{"error"}},
	},
}

// States returns every state, from Reset to Err.
func States() []State { return []State{Reset, Init, RTR, RTS, SQD, SQE, Err} }

// ParseState reads a name such as "rts" or "IBV_QPS_RTS", in any letter case, or a verbs number.
func ParseState(text string) (State, error) { return stateNames.Parse(text) }

// Valid reports whether s is one of the states.
func (s State) Valid() bool { return s <= Err }

// String returns the name that verbs uses, such as "RESET" or "RTS".
func (s State) String() string { return stateNames.String(s) }

// MarshalText gives the form of [State.String].
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText accepts what [ParseState] does.
func (s *State) UnmarshalText(text []byte) error { return spell.Store(s, ParseState, text) }

// UnmarshalJSON accepts a name or the verbs number.
func (s *State) UnmarshalJSON(data []byte) error { return spell.FromJSON(s, data) }

// MigrationState is the state of automatic path migration, with the values of enum ibv_mig_state.
type MigrationState uint8

// The migration states.
const (
	Migrated MigrationState = iota // no alternate path is ready; setting it moves to one that is
	Rearm                          // an alternate path is loaded, and the peer's is awaited
	Armed                          // both ends are ready to move to the alternate path
)

var migrationNames = spell.Names[MigrationState]{
	Package: "qpstate", Type: "MigrationState", Prefixes: []string{"IBV_MIG_", "IB_MIG_"},
	Values: []spell.Name[MigrationState]{{Value: Migrated, Text: "Migrated"}, {Value: Rearm, Text: "Rearm"}, {Value: Armed, Text: "Armed"}},
}

// ParseMigrationState reads a name such as "armed" or "IBV_MIG_ARMED", in any letter case, or a verbs number.
func ParseMigrationState(text string) (MigrationState, error) { return migrationNames.Parse(text) }

// String returns the name of the constant, such as "Armed".
func (m MigrationState) String() string { return migrationNames.String(m) }

// MarshalText gives the form of [MigrationState.String].
func (m MigrationState) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText accepts what [ParseMigrationState] does.
func (m *MigrationState) UnmarshalText(text []byte) error {
	return spell.Store(m, ParseMigrationState, text)
}

// UnmarshalJSON accepts a name or the verbs number.
func (m *MigrationState) UnmarshalJSON(data []byte) error { return spell.FromJSON(m, data) }
