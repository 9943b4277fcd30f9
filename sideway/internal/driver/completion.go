package driver

// Completion is an ibv_wc, so a provider writes straight into the caller's slice.
type Completion struct {
	ID uint64
	Outcome
}

// Outcome is all of a Completion but its id. Unless Status is Success, only Status,
// VendorError and QPNum mean anything.
type Outcome struct {
	Status      Status
	Op          CompletionOp
	VendorError uint32
	Len         uint32
	// Imm is immediate data in network order, or the invalidated key in host order.
	Imm          uint32
	QPNum        uint32
	SourceQPNum  uint32
	Flags        CompletionFlags
	PKeyIndex    uint16
	SourceLID    uint16
	ServiceLevel uint8
	PathBits     uint8
	_            uint16
}

// Status is an ibv_wc_status.
type Status uint32

// The statuses of a completion.
const (
	Success Status = iota
	LocalLengthError
	LocalQPOperationError
	LocalEECOperationError
	LocalProtectionError
	Flushed
	WindowBindError
	BadResponse
	LocalAccessError
	RemoteInvalidRequest
	RemoteAccessError
	RemoteOperationError
	RetryExceeded
	RNRRetryExceeded
	LocalRDDViolation
	RemoteInvalidRDRequest
	RemoteAborted
	InvalidEECNumber
	InvalidEECState
	FatalError
	ResponseTimeout
	GeneralError
)

// CompletionOp is an ibv_wc_opcode.
type CompletionOp uint32

// The operations that a completion reports.
const (
	DoneSend CompletionOp = iota
	DoneWrite
	DoneRead
	DoneCompareSwap
	DoneFetchAdd
	DoneBind
	DoneLocalInvalidate

	DoneFlush       CompletionOp = 8
	DoneAtomicWrite CompletionOp = 9

	DoneRecv         CompletionOp = 128
	DoneRecvWriteImm CompletionOp = 129
)

// CompletionFlags are ibv_wc_flags.
type CompletionFlags uint32

// The flags of a completion.
const (
	HasGRH         CompletionFlags = 1 << 0
	HasImm         CompletionFlags = 1 << 1
	HasInvalidated CompletionFlags = 1 << 3
)
