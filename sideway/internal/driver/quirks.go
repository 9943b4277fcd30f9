package driver

// Provider names a family of devices, as rdma-core names its provider. The empty name
// stands for the software device, which has no quirks.
type Provider string

// The providers that are told apart.
const (
	ProviderBnxtRE  Provider = "bnxt_re"
	ProviderCxgb4   Provider = "cxgb4"
	ProviderEFA     Provider = "efa"
	ProviderERDMA   Provider = "erdma"
	ProviderHNS     Provider = "hns"
	ProviderIonic   Provider = "ionic"
	ProviderIRDMA   Provider = "irdma"
	ProviderMANA    Provider = "mana"
	ProviderMLX4    Provider = "mlx4"
	ProviderMLX5    Provider = "mlx5"
	ProviderQEDR    Provider = "qedr"
	ProviderRXE     Provider = "rxe"
	ProviderSIW     Provider = "siw"
	ProviderUnknown Provider = "unknown" // a real device of none of these families
)

// Quirks are the ways in which a device differs from what the verbs promise. The zero
// value is a device that keeps every promise. Code tests a quirk, never a Provider.
type Quirks struct {
	// Posting and flushing.

	// FreesSlotsEarly: a request leaves its queue when it finishes, not when it is polled.
	FreesSlotsEarly bool
	// NeedsRepeatedErr: what is posted in ERR is flushed only by another move to ERR.
	NeedsRepeatedErr bool
	// RefusesPostInErr: a post in ERR fails with EINVAL (bnxt_re only before rdma-core 47).
	RefusesPostInErr bool
	// MayNotFlushPostInErr: a post in ERR is taken, but flushed only if its queue was empty.
	MayNotFlushPostInErr bool
	// RefusesSendsBeforeRTS: a QP that has never been in RTS answers each send with ENOMEM,
	// even in ERR.
	RefusesSendsBeforeRTS bool
	// ReadsFirstElement: a request with no buffers still uses the first SGE of its list.
	ReadsFirstElement bool
	// CutsReads: a read whose answer meets a late acknowledgement is given up, but completes
	// with success. The QP then stops.
	CutsReads bool
	// AnswersLate: an acknowledgement or NAK waits for a kernel task, which a move to ERR can overtake.
	// Its request is then flushed, though the peer has answered it.
	AnswersLate bool
	// RetriesForever: a retry count of 7 never runs out, and a lower one runs out under loss even
	// while data gets through. The device cannot be left to notice a dead peer.
	RetriesForever bool
	// PostsByWrite: a post of sends is a write system call, which the kernel refuses once
	// the thread's credentials are not those that opened the device.
	PostsByWrite bool
	// NoImmediateData: neither a send nor a write can have immediate data.
	NoImmediateData bool
	// NoUnsignaled: a send without the Signaled flag fails with EINVAL.
	NoUnsignaled bool

	// Posting and flushing on iWARP. Package iwarp makes up for these.

	// CompletesOutOfOrder: a send or write completes before an earlier read. An unsignaled one
	// is sent from its buffer even after a later one has completed.
	CompletesOutOfOrder bool
	// FlushesOnce: the flush is over when the move to ERR returns, and what is posted later never completes.
	FlushesOnce bool
	// BreaksEmptyReads: a device that is busy answers an empty read with the buffer of its previous request.
	BreaksEmptyReads bool
	// NeedsReceiveBuffer: a receive with no buffer is refused, but one with an empty buffer is not.
	NeedsReceiveBuffer bool
	// IgnoresSolicited: a CQ that is armed for solicited completions only is never notified.
	IgnoresSolicited bool
	// RefusesFencedReads: a read with the fence flag ends the connection.
	RefusesFencedReads bool
	// InvalidatesRemoteKey: a send with invalidate takes its key from the field of a write's remote key.
	InvalidatesRemoteKey bool
	// NoSendImmediate: a write may have immediate data, but a send with it fails with EINVAL.
	NoSendImmediate bool
	// FusesWriteAndSend: a write and then a send of 16 bytes may become one request, which ignores
	// the write's inline flag, and the send's fence and solicited flags.
	FusesWriteAndSend bool
	// ClosesToInit: a QP whose connection is closed is flushed, but does not enter ERR. It is in SQD
	// or SQE until TCP has closed, and refuses the move to ERR meanwhile. Then it is in INIT.
	ClosesToInit bool

	// Memory.

	// CopiesOnPoll: a small message may travel in its completion, and reach its buffer only
	// when that is polled, whether the MR is still registered or not. A driver that can turn
	// this off for its QPs does so, and clears the quirk.
	CopiesOnPoll bool
	// ReusesKeys: the key of a region that was just released is the next one given out.
	// See KeyHolder.
	ReusesKeys bool
	// IgnoresIOVA: a region is always known by the address of its memory, though a
	// registration at another address succeeds.
	IgnoresIOVA bool
	// SlowRegistration: every registration and release on the device waits on one queue.
	SlowRegistration bool

	// Memory windows.

	// LooseWindows: a window's key reaches the whole region behind it, and a bind is run
	// again, to fail, when what was posted before it is resent.
	LooseWindows bool
	// MisreportsWindows: the capability flags do not say whether windows of type 2 work.
	MisreportsWindows bool
	// MaxBindLength is the longest range that a window can be bound to; 0 means any.
	MaxBindLength int64

	// Queues.

	// NoInitAfterReset: on RoCE, a QP that has been moved to RESET never reaches INIT again.
	NoInitAfterReset bool
	// IgnoresReset: a move to RESET may succeed, but does not make the QP usable again.
	IgnoresReset bool
	// NeedsRepeatedReset: after one move to RESET, the slots of dropped sends would run as
	// blank requests on the next connection (Linux 6.12).
	NeedsRepeatedReset bool
	// PauseNeedsDoorbell: the send queue notices a move into or out of SQD only at its next doorbell.
	PauseNeedsDoorbell bool
	// NoQPQuery: the state and attributes of a QP cannot be queried.
	NoQPQuery bool
	// IgnoresInline: inline data is granted, but the inline flag of a request has no effect.
	IgnoresInline bool
	// NoCQResize: a CQ keeps the size that it was made with (bnxt_re only in older rdma-core).
	NoCQResize bool
	// MayLackChannels: some models refuse a CQ that has a completion channel, so a waiter must poll.
	MayLackChannels bool
	// NoRC: the device has no connected QPs, only UD.
	NoRC bool
	// UnderstatesSRQ: creating an SRQ reports the sizes asked for; only a query gives those granted.
	UnderstatesSRQ bool

	// The connection manager.

	// StallsAtReadDepth: a QP with a read beyond its depth answers none of the peer's meanwhile,
	// so two such QPs wait for each other for ever.
	StallsAtReadDepth bool
	// SwapsReadDepths: the event of a new connection, and a query of its QP, have the two read depths
	// the wrong way round.
	SwapsReadDepths bool
	// SwapsRefusals: on iWARP a dial ends with ECONNREFUSED if the peer rejects it, and with
	// ECONNRESET if nobody listens. Other devices have it the other way round.
	SwapsRefusals bool

	// The provider's library.

	// HasMLX5DV: libmlx5's own calls (mlx5dv_*) work on the device.
	HasMLX5DV bool
	// RefusesOneRingOffset: a queue whose ring the kernel has put at the mmap offset 0x90000 is
	// refused with EINVAL, because the provider takes that offset to mean "none".
	RefusesOneRingOffset bool
	// BrokenBuilders: the provider's ibv_wr_* calls are of no use, since ibv_wr_complete finishes
	// only the last request of a list.
	BrokenBuilders bool
	// BrokenListSetters: the ibv_wr_* setters that take a list send wrong lengths (before
	// rdma-core 64, and no call tells the version).
	BrokenListSetters bool
	// BrokenPolling: ending an extended poll that ran dry damages the CQ (before rdma-core
	// 59), and the flag for an invalidated key is the kernel's instead of the library's.
	BrokenPolling bool
	// NoTimestampsWithLID: a CQ cannot give timestamps together with the sender's LID and SL.
	NoTimestampsWithLID bool
}

// quirks is the only place where devices differ by name.
var quirks = map[Provider]Quirks{
	ProviderMLX5: {
		HasMLX5DV:             true,
		RefusesSendsBeforeRTS: true,
		CopiesOnPoll:          true,
		ReusesKeys:            true,
		SlowRegistration:      true,
		MaxBindLength:         2 << 30,
	},
	ProviderMLX4: {NoTimestampsWithLID: true},
	ProviderIRDMA: {
		MayNotFlushPostInErr: true,
		ReadsFirstElement:    true,
		MisreportsWindows:    true,
		NoInitAfterReset:     true,
		// These matter only when it is set to iWARP.
		NoSendImmediate: true,
		SwapsReadDepths: true,
		SwapsRefusals:   true,
	},
	ProviderBnxtRE: {RefusesPostInErr: true, MisreportsWindows: true, BrokenBuilders: true, NoCQResize: true},
	ProviderEFA:    {RefusesPostInErr: true, NoCQResize: true, MayLackChannels: true, NoRC: true, NoUnsignaled: true},
	ProviderMANA:   {RefusesPostInErr: true, NoCQResize: true, NoQPQuery: true, IgnoresInline: true},
	ProviderERDMA:  {ReadsFirstElement: true, NoCQResize: true},
	ProviderHNS:    {CopiesOnPoll: true, NoCQResize: true},
	ProviderIonic:  {NoCQResize: true},
	ProviderQEDR:   {NoCQResize: true},
	ProviderCxgb4: {
		NoCQResize:        true,
		RefusesPostInErr:  true,
		ReadsFirstElement: true,
		NoSendImmediate:   true,
		FusesWriteAndSend: true,
		ClosesToInit:      true,
		IgnoresReset:      true,
		SwapsRefusals:     true,
	},
	ProviderSIW: {
		NoCQResize:           true,
		PostsByWrite:         true,
		FreesSlotsEarly:      true,
		NeedsRepeatedErr:     true,
		NoImmediateData:      true,
		CompletesOutOfOrder:  true,
		FlushesOnce:          true,
		BreaksEmptyReads:     true,
		NeedsReceiveBuffer:   true,
		IgnoresSolicited:     true,
		RefusesFencedReads:   true,
		InvalidatesRemoteKey: true,
		IgnoresReset:         true,
		IgnoresIOVA:          true,
		StallsAtReadDepth:    true,
		RefusesOneRingOffset: true,
		SwapsReadDepths:      true,
	},
	ProviderRXE: {
		FreesSlotsEarly:    true,
		NeedsRepeatedErr:   true,
		NeedsRepeatedReset: true,
		PauseNeedsDoorbell: true,
		RetriesForever:     true,
		CutsReads:          true,
		AnswersLate:        true,
		PostsByWrite:       true,
		LooseWindows:       true,
		UnderstatesSRQ:     true,
		BrokenListSetters:  true,
		BrokenPolling:      true,
	},
	// Assuming this quirk costs only time, and missing it could corrupt memory.
	ProviderUnknown: {CopiesOnPoll: true},
}

// Quirks returns the provider's row of the table.
func (p Provider) Quirks() Quirks { return quirks[p] }

// ProviderOf names the provider of a real device from the ids that it reports. A vendor
// id is a PCI id or an IEEE OUI, as each driver pleases.
func ProviderOf(vendorID, partID uint32) Provider {
	switch vendorID {
	case 0x02c9, 0x15b3:
		return mellanoxProvider(partID)
	case 0x8086:
		return ProviderIRDMA
	case 0x14e4:
		return ProviderBnxtRE
	case 0x1d0f:
		return ProviderEFA
	case 0x1414:
		return ProviderMANA
	case 0x1ded:
		return ProviderERDMA
	case 0x19e5:
		return ProviderHNS
	case 0x1dd8:
		return ProviderIonic
	case 0x1077:
		return ProviderQEDR
	case 0x1425:
		return ProviderCxgb4
	case 0x626d74:
		return ProviderSIW
	case 0xffffff:
		return ProviderRXE
	}
	return ProviderUnknown
}

// mellanoxProvider knows the older parts, whose list is closed, and takes all others for mlx5.
func mellanoxProvider(partID uint32) Provider {
	switch {
	case partID >= 0x1002 && partID <= 0x1010, partID >= 0x6340 && partID <= 0x676e:
		return ProviderMLX4
	case partID >= 0x5a44 && partID <= 0x6282: // InfiniHost
		return ProviderUnknown
	}
	return ProviderMLX5
}
