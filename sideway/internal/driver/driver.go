// Package driver is the contract between package sideway and a device: the
// interfaces that a device implements and the descriptors that cross them.
//
//   - driver.go has the objects and their control calls, and attributes.go what they report.
//   - datapath.go has posting and polling. request.go has the work requests, and completion.go
//     their completions, both in the layout of libibverbs.
//   - cm.go has the connection manager.
//   - quirks.go says how real devices differ from what the verbs promise.
//
// Checks live above this package, once. A driver may assume that no object is
// used during or after its Close, that children are closed before their parent,
// and that calls to post on one queue, or to poll one CQ, come one at a time.
// Everything else may be concurrent.
//
// Control and data are separate interfaces. Each driver has a data path of its own, and
// sideway may put mlx5's rings in its place when it makes a queue.
//
// A driver fails with a bare, positive [syscall.Errno], and sideway explains it. A missing
// feature is EOPNOTSUPP. A Close that fails leaves its object usable.
//
// Callbacks run on any goroutine, possibly inside a driver call. They neither block
// nor call the driver, and tolerate a late call after their object's Close.
package driver

import (
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
)

// Opener opens one device. onEvent gets the events of the device and its ports.
type Opener func(onEvent func(event EventType, port uint8)) (Device, error)

// Object is what everything that a driver makes has in common.
type Object interface {
	// Raw returns the libibverbs object, or nil if there is none.
	Raw() unsafe.Pointer
	Close() error
}

// Device is an open device context.
type Device interface {
	Object
	Info() DeviceInfo
	Query() (DeviceAttributes, error)
	QueryPort(port uint8) (PortAttributes, error)
	// QueryGIDs returns the filled slots. Netdev is empty where the interface is not
	// visible; Subnet is left to sideway. If it fails for want of a descriptor, it still
	// returns the slots that it could read, which then have no Netdev.
	QueryGIDs(port uint8) (gid.Table, error)
	QueryPKey(port uint8, index int) (uint16, error)
	// Counters returns the port's counters under their sysfs names.
	Counters(port uint8) (map[string]uint64, error)
	AllocPD() (PD, error)
	CreateChannel() (Channel, error)
	CreateCQ(CQConfig) (CQ, error)
}

// Channel carries the notifications of CQs. The driver reads and acknowledges them,
// and calls each CQ's Notify.
type Channel interface {
	Object
}

// CQConfig describes a completion queue.
type CQConfig struct {
	Entries    int
	Channel    Channel // nil only if a device with Quirks.MayLackChannels has refused a CQ that had one
	Vector     int
	Extended   bool
	Timestamps bool            // only with Extended
	Notify     func()          // called for each completion event
	OnEvent    func(EventType) // called for each asynchronous event
}

// CQ is a completion queue, with the driver's own data path.
type CQ interface {
	CQControl
	Poller
}

// CQControl is all of a completion queue but its data path.
type CQControl interface {
	Object
	// Entries returns the size granted.
	Entries() int
	Resize(entries int) error
}

// PD is a protection domain.
type PD interface {
	Object
	RegisterMR(MRConfig) (MR, error)
	// AllocMW makes a type 2 memory window.
	AllocMW() (MW, error)
	CreateAH(ah.Address) (AH, error)
	CreateSRQ(SRQConfig) (SRQ, error)
	CreateQP(QPConfig) (QP, error)
}

// MRConfig describes memory to register: Len bytes at Addr, which sideway keeps
// pinned, or of DMABuf when that is set.
type MRConfig struct {
	Addr   unsafe.Pointer
	Len    int
	Access qpstate.Access
	DMABuf *DMABuf
	// IOVA, if set, is the address by which work requests and peers name the byte at Addr.
	// It has the same offset in its page as Addr.
	IOVA *uint64
}

// Start returns the address by which work requests and peers name the region's first byte.
func (c *MRConfig) Start() uint64 {
	switch {
	case c.DMABuf != nil:
		return c.DMABuf.IOVA
	case c.IOVA != nil:
		return *c.IOVA
	}
	return uint64(uintptr(c.Addr))
}

// DMABuf is a place in a dma-buf, and the address by which work requests name it.
type DMABuf struct {
	FD     int
	Offset uint64
	IOVA   uint64
}

// Handle names an MR, MW or AH inside a SendWR. Only its driver knows what it means.
type Handle uint64

// MR is a memory region.
type MR interface {
	Object
	Handle() Handle
	LKey() uint32
	RKey() uint32
}

// KeyHolder is an MR on a device that would give its key to the next region (Quirks.ReusesKeys),
// and whose driver can prevent that.
type KeyHolder interface {
	// HoldKey asks that Close keep the region's key from being given out again soon.
	HoldKey()
}

// MW is a memory window.
type MW interface {
	Object
	Handle() Handle
	// RKey returns the key that the window was made with. Each bind brings a new low
	// byte, which the driver stores wherever its provider needs it.
	RKey() uint32
}

// AH is an address handle.
type AH interface {
	Object
	Handle() Handle
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	MaxWR   int
	MaxSGE  int
	OnEvent func(EventType)
}

// SRQAttributes are the sizes granted to an SRQ, and its armed limit.
type SRQAttributes struct {
	MaxWR  int
	MaxSGE int
	Limit  int
}

// SRQ is a shared receive queue, with the driver's own data path.
type SRQ interface {
	SRQControl
	Receiver
}

// SRQControl is all of a shared receive queue but its data path.
type SRQControl interface {
	Object
	Query() (SRQAttributes, error)
	SetLimit(limit int) error
	// Resize keeps the receives that are posted. No post runs beside it.
	Resize(maxWR int) error
}

// QPConfig describes a queue pair. Only requests with the Signaled flag, and failed
// ones, give a completion.
type QPConfig struct {
	Transport qpstate.Transport
	SendCQ    CQ
	RecvCQ    CQ
	SRQ       SRQ // or nil
	Capacity  qpstate.Capacity
	Extended  bool // post through the ibv_wr_* calls
	// OwnRegister asks, on mlx5, for a doorbell register that no other QP has. If none is left, the QP shares one.
	OwnRegister bool
	OnEvent     func(EventType)
}

// QP is a queue pair, with the driver's own data path.
type QP interface {
	QPControl
	PollingSender
	Receiver
}

// QPControl is all of a queue pair but its data path.
type QPControl interface {
	Object
	Num() qpstate.QPNum
	// Capacity returns what was granted.
	Capacity() qpstate.Capacity
	Modify(attr *qpstate.Attributes, mask qpstate.Mask) error
	Query() (qpstate.Attributes, error)
	// QueryState is the cheapest way to the state that the device holds.
	QueryState() (qpstate.State, error)
	// DataOrder says in which order the bytes of an arriving send or write, or of the answer
	// to a read, reach memory.
	DataOrder(op SendOp) DataOrder
	AttachMulticast(group gid.GID, lid ah.LID) error
	DetachMulticast(group gid.GID, lid ah.LID) error
}

// DataOrder converts to sideway.DataOrder, which documents it.
type DataOrder uint8

// The orders that a device may promise.
const (
	OrderNone DataOrder = iota
	OrderBlocks
	OrderWhole
)
