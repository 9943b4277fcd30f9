package driver

import "math/bits"

// The descriptors in this file have the layout of the structs of libibverbs on 64-bit
// little-endian Linux, so the cgo core hands them over without a copy. They hold no
// Go pointer.

// SGE is an ibv_sge. sideway sends none of length 0, and sets LKey on inline requests too.
// Addr is counted from MRConfig.Start, except in an inline request, where it is the CPU's address.
type SGE struct {
	Addr uint64
	Len  uint32
	LKey uint32
}

// SendOp is an ibv_wr_opcode.
type SendOp uint32

// The send-queue operations.
const (
	OpWrite SendOp = iota
	OpWriteImm
	OpSend
	OpSendImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpLocalInvalidate
	OpBind
	OpSendInvalidate

	// These two have no local buffer. An ibv_send_wr has no fields for them, so their
	// operands lie where those of an atomic do.
	OpFlush       SendOp = 14
	OpAtomicWrite SendOp = 15
)

// SendFlags are ibv_send_flags.
type SendFlags uint32

// The flags of a send request.
const (
	Fence SendFlags = 1 << iota
	Signaled
	Solicited
	Inline
)

// SendWR is an ibv_send_wr. Descriptors are reused, so the fields that an operation does not
// need may hold old values.
type SendWR struct {
	ID     uint64
	_      [2]uint64 // next and sg_list, which the cgo core fills in
	NumSGE int32
	Op     SendOp
	Flags  SendFlags
	// Imm is immediate data in network order (see NetworkOrder), or the key to
	// invalidate in host order.
	Imm   uint32
	union [4]uint64
	_     uint64 // XRC
	Bind  Bind
}

// Bind is the bind_mw part of an ibv_send_wr.
type Bind struct {
	MW     Handle
	RKey   uint32
	_      uint32
	MR     Handle
	Addr   uint64
	Len    uint64
	Access uint32
	_      uint32
}

// SetRemote sets the target of a write or read.
func (w *SendWR) SetRemote(addr uint64, rkey uint32) {
	w.union[0], w.union[1] = addr, uint64(rkey)
}

// Remote returns the target of a write or read.
func (w *SendWR) Remote() (addr uint64, rkey uint32) {
	return w.union[0], uint32(w.union[1])
}

// SetAtomic sets the target and operands of an atomic.
func (w *SendWR) SetAtomic(addr uint64, rkey uint32, compareOrAdd, swap uint64) {
	w.union = [4]uint64{addr, compareOrAdd, swap, uint64(rkey)}
}

// Atomic returns the target and operands of an atomic.
func (w *SendWR) Atomic() (addr uint64, rkey uint32, compareOrAdd, swap uint64) {
	return w.union[0], uint32(w.union[3]), w.union[1], w.union[2]
}

// SetAtomicWrite sets the target and the value of an atomic write.
func (w *SendWR) SetAtomicWrite(addr uint64, rkey uint32, value uint64) {
	w.SetAtomic(addr, rkey, value, 0)
}

// FlushMode says how far a flush pushes the data, and which data. Its low byte is a set of
// ibv_placement_type, and the next one an ibv_selectivity_level.
type FlushMode uint64

// The parts of a FlushMode.
const (
	FlushToGlobal     FlushMode = 1 << 0
	FlushToPersistent FlushMode = 1 << 1
	FlushWholeRegion  FlushMode = 1 << 8
)

// SetFlush sets the range and the mode of a flush.
func (w *SendWR) SetFlush(addr uint64, rkey uint32, length uint64, mode FlushMode) {
	w.SetAtomic(addr, rkey, length, uint64(mode))
}

// SetDestination sets where a UD send goes.
func (w *SendWR) SetDestination(ah Handle, qpNum, qkey uint32) {
	w.union[0] = uint64(ah)
	w.union[1] = uint64(qpNum) | uint64(qkey)<<32
}

// Destination returns where a UD send goes.
func (w *SendWR) Destination() (ah Handle, qpNum, qkey uint32) {
	return Handle(w.union[0]), uint32(w.union[1]), uint32(w.union[1] >> 32)
}

// SetAddressVector adds to a UD send the address of its AH's mlx5_wqe_av, for mlx5's rings.
func (w *SendWR) SetAddressVector(av uintptr) { w.union[2] = uint64(av) }

// AddressVector returns what SetAddressVector stored.
func (w *SendWR) AddressVector() uintptr { return uintptr(w.union[2]) }

// SetBindKeys stores two keys that an ibv_send_wr lacks and a bind needs: the key that the window
// has until this bind, and the local key of the region.
func (w *SendWR) SetBindKeys(former, lkey uint32) {
	w.union[0] = uint64(former)
	w.union[1] = uint64(lkey)
}

// BindKeys returns what SetBindKeys stored.
func (w *SendWR) BindKeys() (former, lkey uint32) { return uint32(w.union[0]), uint32(w.union[1]) }

// RecvWR is an ibv_recv_wr.
type RecvWR struct {
	ID     uint64
	_      [2]uint64 // next and sg_list, which the cgo core fills in
	NumSGE int32
	_      uint32
}

// SendList is a batch of send requests. Each takes its NumSGE elements from SGEs in
// turn. A driver keeps neither slice once the post returns.
type SendList struct {
	WRs  []SendWR
	SGEs []SGE
	// Linked is the number of leading descriptors that have one SGE each, and whose next and
	// sg_list pointers are still right from an earlier post. The cgo core sets it, to skip that
	// work. Whoever moves a slice, or gives a request any other number of SGEs, must set it to 0.
	Linked int32
	// Fits says that the caller has counted the queue's free slots, and that there is one for
	// each request. No other list goes to the ibv_wr_* calls: on a full queue, those of mlx5
	// write into the request that was posted last.
	Fits bool
}

// RecvList is a batch of receive requests, laid out like a SendList.
type RecvList struct {
	WRs    []RecvWR
	SGEs   []SGE
	Linked int32
}

// NetworkOrder converts immediate data to or from the form that descriptors hold.
func NetworkOrder(v uint32) uint32 { return bits.ReverseBytes32(v) }
