package qpstate

import "github.com/rdma/rdma/internal/spell"

// Access is a set of rights, with the values of enum ibv_access_flags. A peer's operation needs its
// right on both the queue pair and the memory region.
type Access uint32

// The access flags. Only the remote and flush rights have an effect on a queue pair. It refuses
// ZeroBased and HugeTLB, and tolerates the rest, so that one value can serve for a region too.
const (
	LocalWrite      Access = 1 << 0  // the device may write here: needed for receives and the results of reads
	RemoteWrite     Access = 1 << 1  // peers may write
	RemoteRead      Access = 1 << 2  // peers may read
	RemoteAtomic    Access = 1 << 3  // peers may use atomics
	WindowBind      Access = 1 << 4  // memory windows may be bound to the region
	ZeroBased       Access = 1 << 5  // remote addresses are offsets into the region
	OnDemand        Access = 1 << 6  // pages are faulted in, not pinned
	HugeTLB         Access = 1 << 7  // on-demand memory is all huge pages
	FlushGlobal     Access = 1 << 8  // peers may flush writes to global visibility
	FlushPersistent Access = 1 << 9  // peers may flush writes to persistence
	RelaxedOrdering Access = 1 << 20 // the device may reorder its writes to the region
)

const queuePairAccess = LocalWrite | RemoteWrite | RemoteRead | RemoteAtomic | WindowBind | OnDemand |
	FlushGlobal | FlushPersistent | RelaxedOrdering

var accessNames = spell.Names[Access]{
	Package: "qpstate", Type: "Access", Prefixes: []string{"IBV_ACCESS_", "IB_ACCESS_"},
	Values: []spell.Name[Access]{
		{Value: LocalWrite, Text: "LocalWrite", C: "LOCAL_WRITE"},
		{Value: RemoteWrite, Text: "RemoteWrite", C: "REMOTE_WRITE"},
		{Value: RemoteRead, Text: "RemoteRead", C: "REMOTE_READ"},
		{Value: RemoteAtomic, Text: "RemoteAtomic", C: "REMOTE_ATOMIC"},
		{Value: WindowBind, Text: "WindowBind", C: "MW_BIND"},
		{Value: ZeroBased, Text: "ZeroBased", C: "ZERO_BASED"},
		{Value: OnDemand, Text: "OnDemand", C: "ON_DEMAND"},
		{Value: HugeTLB, Text: "HugeTLB", C: "HUGETLB"},
		{Value: FlushGlobal, Text: "FlushGlobal", C: "FLUSH_GLOBAL"},
		{Value: FlushPersistent, Text: "FlushPersistent", C: "FLUSH_PERSISTENT"},
		{Value: RelaxedOrdering, Text: "RelaxedOrdering", C: "RELAXED_ORDERING"},
	},
}

// ParseAccess reads Go names, C names and numbers, in any letter case, joined by "|", "," or spaces:
// "RemoteRead|RemoteWrite", "IBV_ACCESS_REMOTE_READ" or "0xe". "none" is no rights.
func ParseAccess(text string) (Access, error) { return accessNames.ParseBits(text) }

// Has reports whether a holds every right in rights.
func (a Access) Has(rights Access) bool { return a&rights == rights }

// String returns a form such as "RemoteWrite|RemoteRead", or "none".
func (a Access) String() string {
	if a == 0 {
		return "none"
	}
	return accessNames.Bits(a)
}

// MarshalText gives the form of [Access.String].
func (a Access) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText accepts what [ParseAccess] does.
func (a *Access) UnmarshalText(text []byte) error { return spell.Store(a, ParseAccess, text) }

// UnmarshalJSON accepts names or a number.
func (a *Access) UnmarshalJSON(data []byte) error { return spell.FromJSON(a, data) }
