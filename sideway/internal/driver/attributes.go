package driver

import (
	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
)

// DeviceInfo is what is known of a device without opening it.
type DeviceInfo struct {
	Name       string
	GUID       uint64 // host order
	NUMANode   int    // -1 when unknown
	PCIAddress string // empty when there is none
}

// DeviceAttributes are the fixed facts of an open device.
type DeviceAttributes struct {
	Firmware        string
	Isolation       string // why a software device cannot reach other processes
	VendorID        uint32
	PartID          uint32
	HardwareVersion uint32
	Ports           uint8
	IWARP           bool
	ClockKHz        uint64 // of completion timestamps; 0 when unknown
	Limits          Limits
	Features        Features
	Provider        Provider
	Quirks          Quirks // the provider's, less those that the driver has removed
}

// Limits converts to sideway.Limits, which documents it.
type Limits struct {
	MaxMRSize          uint64
	MaxQP              int
	MaxWR              int
	MaxSGE             int
	MaxReadSGE         int
	MaxCQ              int
	MaxCQEntries       int
	MaxMR              int
	MaxPD              int
	MaxMW              int
	MaxAH              int
	MaxSRQ             int
	MaxSRQWR           int
	MaxSRQSGE          int
	MaxReadAtomic      int // max_qp_init_rd_atom
	MaxDestReadAtomic  int // max_qp_rd_atom
	MaxMulticastGroups int
	CompletionVectors  int
}

// Features converts to sideway.Features, which documents it.
type Features struct {
	Atomics        bool
	MemoryWindows  bool // type 2
	OnDemandPaging bool
	Timestamps     bool
	ImmediateData  bool // sideway sets it, from Quirks.NoImmediateData
	AtomicWrite    bool
	Flush          bool
	FlushAccess    bool
	SRQResize      bool
	ChosenAddress  bool
}

// PortState is an ibv_port_state.
type PortState uint8

// The states of a port.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

// PortAttributes are the current facts of a port.
type PortAttributes struct {
	State          PortState
	Ethernet       bool
	OtherLink      bool // neither Ethernet nor InfiniBand
	GRHRequired    bool
	MaxMTU         mtu.MTU
	ActiveMTU      mtu.MTU
	MaxMessageSize int64
	LID            ah.LID
	SMLID          ah.LID
	LMC            uint8
	GIDTableLen    int
	PKeyTableLen   int
	RateMbps       int // lanes times their speed; 0 when unknown
}

// EventType is an ibv_event_type.
type EventType uint32

// The asynchronous events.
const (
	EventCQError EventType = iota
	EventQPFatal
	EventQPRequestError
	EventQPAccessError
	EventCommEstablished
	EventSQDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal
	EventPortActive
	EventPortError
	EventLIDChange
	EventPKeyChange
	EventSMChange
	EventSRQError
	EventSRQLimitReached
	EventQPLastWQEReached
	EventClientReregister
	EventGIDChange
)
