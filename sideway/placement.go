package sideway

// This file has what concerns how data is placed in a peer's memory: the atomic write and the
// flush of InfiniBand's Memory Placement Extensions, and the query for the order of arriving bytes.

import (
	"github.com/rdma/rdma/sideway/internal/driver"
)

const flushAccess = FlushGlobal | FlushPersistent

// AtomicWrite stores value in the first 8 bytes of target, in host byte order. The peer sees all 8
// bytes at once, and only after the writes and flushes that were posted before. The target needs
// RemoteWrite, and an address that is a multiple of 8. The device needs Features.AtomicWrite.
func (b *reliableBatch) AtomicWrite(id uint64, target RemoteBuffer, value uint64) Request {
	request := b.add(id, driver.OpAtomicWrite, Buffer{}, target)
	switch {
	case target.length < atomicLen:
		b.failf("an atomic write needs a target of %d bytes, but it has %d", atomicLen, target.Len())
	case target.addr%atomicLen != 0:
		b.failf("an atomic write's target must be aligned to %d bytes, but lies at %#x", atomicLen, target.addr)
	}
	b.lastWR().SetAtomicWrite(target.addr, uint32(target.key), value)
	return request
}

// Flush completes once the earlier writes of this QP to target have been placed. The placement is
// FlushGlobal, for data that everything on the peer's machine can see, FlushPersistent, for data
// that survives a power failure, or both. The peer's MR and QP need the same flags as rights.
// The device needs Features.Flush.
func (b *reliableBatch) Flush(id uint64, target RemoteBuffer, placement Access) Request {
	request := b.flush(id, target, placement, 0)
	if int64(target.length) > maxRequestLen {
		b.failf("a flush of %d bytes exceeds the 2 GiB that verbs allow; split it, or use FlushRegion", target.length)
	}
	return request
}

// FlushRegion is Flush for the whole of the peer's MR that target lies in.
func (b *reliableBatch) FlushRegion(id uint64, target RemoteBuffer, placement Access) Request {
	return b.flush(id, target.Range(0, 0), placement, driver.FlushWholeRegion)
}

func (b *sendBatch) flush(id uint64, target RemoteBuffer, placement Access, mode driver.FlushMode) Request {
	request := b.add(id, driver.OpFlush, Buffer{}, target)
	if placement == 0 || placement&^flushAccess != 0 {
		b.failf("a flush's placement is %v, but must be FlushGlobal, FlushPersistent or both", placement)
	}
	if placement.Has(FlushGlobal) {
		mode |= driver.FlushToGlobal
	}
	if placement.Has(FlushPersistent) {
		mode |= driver.FlushToPersistent
	}
	b.lastWR().SetFlush(target.addr, uint32(target.key), uint64(target.length), mode)
	return request
}

// placementOps returns which of the two operations an RC QP can post. The direct path has neither.
func (qp *QP) placementOps() (ops opcodes) {
	features := &qp.pd.dev.attrs.Features
	if features.AtomicWrite && !qp.sendCQ.direct {
		ops |= 1 << driver.OpAtomicWrite
	}
	if features.Flush && !qp.sendCQ.direct {
		ops |= 1 << driver.OpFlush
	}
	return ops
}

// lacksPlacement says why an RC QP cannot post an atomic write or a flush.
func (qp *QP) lacksPlacement(op driver.SendOp) error {
	dev := qp.pd.dev
	switch {
	case op == driver.OpAtomicWrite:
		return dev.lacks("atomic write; use Write, or CompareSwap")
	case dev.attrs.Features.FlushAccess && !dev.attrs.Features.Flush:
		return dev.lacks("flush under this version of rdma-core, though its kernel driver has; install a current one")
	}
	return dev.lacks("flush; a Read of the last bytes written shows that they have arrived")
}

// DataOrder is what a device promises about the order in which a message's bytes reach memory.
// The promise holds only for a CPU that reads an MR without RelaxedOrdering.
type DataOrder uint8

// The orders that a device may promise.
const (
	// OrderNone promises nothing: only a completion shows that the data is there.
	OrderNone = DataOrder(driver.OrderNone)
	// OrderBlocks promises rising order within each aligned block of 128 bytes.
	OrderBlocks = DataOrder(driver.OrderBlocks)
	// OrderWhole promises rising order, so a message's last byte shows that all of it is there.
	OrderWhole = DataOrder(driver.OrderWhole)
)

func (o DataOrder) String() string {
	return nameOf(o, map[DataOrder]string{OrderNone: "no order", OrderBlocks: "in order within 128 bytes", OrderWhole: "in order"})
}

// DataInOrder asks in which order data reaches this side's memory: that of the peer's sends
// (OpSend) or writes (OpWrite), or of this QP's reads (OpRead). Ask in RTS, since ConnectX NICs
// promise nothing before. A device or an rdma-core that has no such query gives OrderNone.
func (qp *QP) DataInOrder(op Opcode) (DataOrder, error) {
	const call = "query the order of data"
	if err := qp.lock(call); err != nil {
		return OrderNone, err
	}
	defer qp.unlock()
	request, known := map[Opcode]driver.SendOp{OpSend: driver.OpSend, OpWrite: driver.OpWrite, OpRead: driver.OpRead}[op]
	if !known {
		return OrderNone, refusef(call, "the operation is %q, but must be OpSend, OpWrite or OpRead", op)
	}
	return DataOrder(qp.drv.DataOrder(request)), nil
}

// DataInOrder asks in which order data reaches this side's memory; see QP.DataInOrder.
func (h handle) DataInOrder(op Opcode) (DataOrder, error) { return h.qp.DataInOrder(op) }
