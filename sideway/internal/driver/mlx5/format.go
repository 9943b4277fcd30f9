package mlx5

import "github.com/rdma/rdma/sideway/internal/driver"

// This file declares the part of infiniband/mlx5dv.h that we use. All fields are big-endian.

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
	controlSmallFence = 1 << 5 // makes a WQE wait for the UMR request before it
	controlFence      = 4 << 5
)

const (
	inlineHeaderSize   = 4 // the length, which comes before inline data
	inlineSegmentFlag  = 1 << 31
	extendedVectorFlag = 1 << 31
	invalidLKey        = 0x100 // ends a scatter list
)

// A UMR (user-mode memory registration) request changes a memory key. These are the flags of its
// control segment, the fields of the key that it can change, and the values of those fields.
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

// CQESize is the only size of a CQE that this package can read.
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

// statuses gives the status for the syndrome, or error code, of a failed CQE.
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

// The constants of the request that arms a CQ.
const (
	cqRegisterOffset = 0x20 // of the CQ's doorbell register in its UAR page
	armSolicitedOnly = 1 << 24
	armSequenceShift = 28
	armSequenceMask  = 3
)

// consumerIndexMask keeps the bits of a CQ's consumer index that the NIC is told.
const consumerIndexMask = 0xffffff
