// Package driver is the contract between package sideway and a device: the
// interfaces that a device implements and the descriptors that cross them.
//
// Checks live above this package, once. A driver may assume that no object is
// used during or after its Close, that children are closed before their parent,
// and that calls to post on one queue, or to Poll one CQ, come one at a time
// (PostSendAndPoll may run beside a Poll). Everything else may be concurrent.
//
// A refusal is a bare, positive [syscall.Errno]; sideway adds the words. A missing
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
	// visible; Subnet is left to sideway.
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
	Channel    Channel // nil only after a device with MayLackChannels has refused one
	Vector     int
	Extended   bool
	Timestamps bool // only with Extended
	Notify     func()
	OnEvent    func(EventType)
}

// CQ is a completion queue.
type CQ interface {
	Object
	// Entries returns the size granted.
	Entries() int
	// Poll fills the front of done, which is never empty.
	Poll(done []Completion) (int, error)
	// PollTimestamps is Poll with the device's clock for each completion. The slices are equally long.
	PollTimestamps(done []Completion, ticks []uint64) (int, error)
	// Arm asks for one Notify at the next completion, or the next solicited or failed one.
	Arm(solicitedOnly bool) error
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

// Receiver is a queue of receives.
type Receiver interface {
	// PostRecv posts a list that is never empty, and returns how many requests were
	// taken. A full queue is ENOMEM.
	PostRecv(*RecvList) (int, error)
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

// SRQ is a shared receive queue.
type SRQ interface {
	Object
	Receiver
	Query() (SRQAttributes, error)
	SetLimit(limit int) error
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
	OnEvent   func(EventType)
}

// QP is a queue pair.
type QP interface {
	Object
	Receiver
	Num() qpstate.QPNum
	// Capacity returns what was granted.
	Capacity() qpstate.Capacity
	Modify(attr *qpstate.Attributes, mask qpstate.Mask) error
	Query() (qpstate.Attributes, error)
	// QueryState is the cheapest way to the state that the device holds.
	QueryState() (qpstate.State, error)
	// PostSend posts a list that is never empty, and returns how many requests were
	// taken. A full queue is ENOMEM.
	PostSend(*SendList) (int, error)
	// PostSendAndPoll is PostSend and, if that took the whole list, Poll of the send CQ.
	PostSendAndPoll(list *SendList, done []Completion) (posted, polled int, err error)
	AttachMulticast(group gid.GID, lid ah.LID) error
	DetachMulticast(group gid.GID, lid ah.LID) error
}
