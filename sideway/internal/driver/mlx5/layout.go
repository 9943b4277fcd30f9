package mlx5

import (
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// The interfaces in this file are what the cgo core adds to its objects on mlx5.

// Device is a device that may have the direct path.
type Device interface {
	// CheckDirect says why the device's queues cannot have the direct path, or returns nil.
	CheckDirect() error
}

// CQSource is a CQ whose ring can be taken over.
type CQSource interface {
	// TakeRing makes the ring ours for good: libmlx5 can then neither poll, arm, clean nor resize the CQ.
	TakeRing() (CQLayout, error)
	// SwitchRing tells the NIC to go on in a new ring of so many entries, which InitRing has
	// prepared. It then calls move with that ring, while the former one is still there.
	SwitchRing(entries uint32, move func(ring unsafe.Pointer)) error
}

// QPSource is a QP whose rings can be taken over.
type QPSource interface {
	Rings() (QPLayout, error)
}

// SRQSource is an SRQ whose ring can be taken over, before anything is posted to it.
type SRQSource interface {
	Ring() (SRQLayout, error)
}

// AHSource is an address handle.
type AHSource interface {
	// AddressVector returns the address of its mlx5_wqe_av, or 0 on another device.
	AddressVector() uintptr
}

// CQLayout mirrors struct mlx5dv_cq.
type CQLayout struct {
	Ring      unsafe.Pointer
	Entries   uint32 // a power of two
	EntrySize uint32
	Record    *[2]uint32 // the consumer index, and the arming request
	UAR       unsafe.Pointer
	Num       uint32
}

// Ring is a work queue's entries.
type Ring struct {
	Start   unsafe.Pointer
	Entries uint32 // a power of two
	Stride  uint32
}

// QPLayout mirrors struct mlx5dv_qp.
type QPLayout struct {
	Send, Recv Ring
	Record     *[2]uint32 // the ends of the receive ring and of the send ring
	Register   unsafe.Pointer
	// RegisterSize is that of each of the register's two halves, which are used in turn.
	RegisterSize uint32
	BlueFlame    BlueFlame
}

// BlueFlame says which lone requests are copied whole to the register.
type BlueFlame uint8

// The uses of BlueFlame.
const (
	// BlueFlameNever is for a register that other QPs share, under a lock inside libmlx5.
	BlueFlameNever BlueFlame = iota
	BlueFlameInline
	BlueFlameAlways
)

// SRQLayout mirrors struct mlx5dv_srq.
type SRQLayout struct {
	Start      unsafe.Pointer
	Stride     uint32
	Head, Tail uint32
	Record     *uint32
}

// The rest of this file is what we declare of infiniband/mlx5dv.h. All fields are big-endian.

// A WQE is made of segments, and takes a whole number of blocks.
const (
	segmentSize      = 16
	blockSize        = 64 // MLX5_SEND_WQE_BB
	segmentsPerBlock = blockSize / segmentSize
)

// The opcodes of send WQEs.
const (
	opcodeSendInvalidate = 0x01
	opcodeWrite          = 0x08
	opcodeWriteImm       = 0x09
	opcodeSend           = 0x0a
	opcodeSendImm        = 0x0b
	opcodeRead           = 0x10
	opcodeCompareSwap    = 0x11
	opcodeFetchAdd       = 0x12
	opcodeUMR            = 0x25 // changes a memory key, and so binds or invalidates a window
)

// The flags of a control segment.
const (
	controlSolicited  = 1 << 1
	controlSignaled   = 2 << 2
	controlSmallFence = 1 << 5 // waits for the UMR before it
	controlFence      = 4 << 5
)

const (
	inlineHeaderSize   = 4 // the length, which comes before inline data
	inlineSegmentFlag  = 1 << 31
	extendedVectorFlag = 1 << 31
	invalidLKey        = 0x100 // ends a scatter list
)

// The flags of a UMR control segment, the fields that it changes, and their values.
const (
	umrCheckQPNum        = 1 << 3
	umrTranslationOffset = 1 << 4
	umrCheckFree         = 1 << 5
	umrInline            = 1 << 7

	umrSetsLength      = 1 << 0
	umrSetsStart       = 1 << 6
	umrSetsKey         = 1 << 13
	umrSetsQPNum       = 1 << 14
	umrSetsLocalWrite  = 1 << 18
	umrSetsRemoteRead  = 1 << 19
	umrSetsRemoteWrite = 1 << 20
	umrSetsAtomic      = 1 << 21
	umrSetsFree        = 1 << 29

	keyFree        = 1 << 6
	keyRemoteRead  = 1 << 4
	keyRemoteWrite = 1 << 5
	keyAtomic      = 1 << 6
)

// cqe mirrors struct mlx5_cqe64.
type cqe struct {
	_        [17]byte
	pathBits uint8
	_        [4]byte
	slid     uint16
	source   uint32 // flags_rqpn: whether there is a GRH, the service level and the QP number
	_        [8]byte
	imm      uint32
	_        [4]byte
	length   uint32
	ticks    uint64 // in struct mlx5_err_cqe, its last two bytes are the vendor's syndrome and the syndrome
	trailer  uint64
}

// CQESize is the only size of a CQE that we know.
const CQESize = 64

// trailer is the last 8 bytes of a CQE in host order. From the top they hold the WQE's opcode,
// the QP number, the WQE's index, a signature, and the byte with the CQE's opcode and owner bit.
type trailer uint64

func (t trailer) qpNum() uint32 { return uint32(t>>32) & 0xffffff }
func (t trailer) index() uint32 { return uint32(uint16(t >> 16)) }
func (t trailer) opcode() uint8 { return uint8(t) >> 4 }

const (
	ownerBit trailer = 1
	// formatBits are set if the CQE is compressed, or carries the message itself.
	formatBits trailer = 3 << 2
	opcodeBits trailer = 0xf << 4
	qpNumBits  trailer = 0xffffff << 32
)

// The opcodes of CQEs.
const (
	cqeSent               = 0
	cqeReceivedWriteImm   = 1
	cqeReceived           = 2
	cqeReceivedImm        = 3
	cqeReceivedInvalidate = 4
	cqeResized            = 5
	cqeSendFailed         = 13
	cqeRecvFailed         = 14
	cqeInvalid            = 15
)

// statuses maps the syndromes of failed CQEs.
var statuses = [...]driver.Status{
	0x01: driver.LocalLengthError,
	0x02: driver.LocalQPOperationError,
	0x04: driver.LocalProtectionError,
	0x05: driver.Flushed,
	0x06: driver.WindowBindError,
	0x10: driver.BadResponse,
	0x11: driver.LocalAccessError,
	0x12: driver.RemoteInvalidRequest,
	0x13: driver.RemoteAccessError,
	0x14: driver.RemoteOperationError,
	0x15: driver.RetryExceeded,
	0x16: driver.RNRRetryExceeded,
	0x22: driver.RemoteAborted,
}

// vendorPageFault, with the status RemoteAborted, says that an SRQ's receive met a page that
// was not present. The receive must be posted again.
const vendorPageFault = 0x93

const (
	cqRegisterOffset = 0x20
	armSolicitedOnly = 1 << 24
)
