package soft

// This file executes atomic writes and flushes. Like an atomic, each is one packet with its
// operands in the header, counts against the read depth, and is answered but not executed
// again if it is repeated. Unlike an atomic, it has no local buffer and brings nothing back.

import (
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// isPlacement reports whether an operation is an atomic write or a flush.
func isPlacement(op driver.SendOp) bool { return op == driver.OpFlush || op == driver.OpAtomicWrite }

// postsPlacement reports whether the device can post an atomic write or flush, whichever op is.
func (d *Device) postsPlacement(op driver.SendOp) bool {
	if op == driver.OpFlush {
		return d.features.Flush
	}
	return d.features.AtomicWrite
}

// executePlacement carries out an atomic write or a flush.
func (q *qp) executePlacement(p *packet, deferred *deferredWork) reply {
	need := qpstate.RemoteWrite
	served := q.dev.features.AtomicWrite
	if p.op == driver.OpFlush {
		need = rightsForFlush(driver.FlushMode(p.swap))
		served = q.dev.features.FlushAccess && need != 0
	}
	if !served || !q.attr.Access.Has(need) || q.attr.MaxDestReadAtomic == 0 {
		return q.refuse(p, invalidRequest, deferred)
	}
	if p.op == driver.OpFlush {
		return q.serveFlush(p, need, deferred)
	}
	return q.serveAtomicWrite(p, deferred)
}

func rightsForFlush(mode driver.FlushMode) (rights qpstate.Access) {
	if mode&driver.FlushToGlobal != 0 {
		rights |= qpstate.FlushGlobal
	}
	if mode&driver.FlushToPersistent != 0 {
		rights |= qpstate.FlushPersistent
	}
	return rights
}

// serveFlush has only to check the key: earlier writes are in memory already, and no region is persistent.
func (q *qp) serveFlush(p *packet, need qpstate.Access, deferred *deferredWork) reply {
	region := q.pd.region(p.key)
	if region == nil {
		return q.refuse(p, accessDenied, deferred)
	}
	addr := p.addr
	length := p.operand
	if driver.FlushMode(p.swap)&driver.FlushWholeRegion != 0 {
		addr = region.base
		length = 0
	}
	_, allowed := region.slice(addr, length, need)
	if !allowed {
		return q.refuse(p, accessDenied, deferred)
	}
	orderStores()
	return p.answer(replyData)
}

func (q *qp) serveAtomicWrite(p *packet, deferred *deferredWork) reply {
	eightBytes := packet{request: request{key: p.key, addr: p.addr, total: atomicSize}}
	var t target
	if !t.find(q, &eightBytes, qpstate.RemoteWrite) {
		return q.refuse(p, accessDenied, deferred)
	}
	defer t.release()
	word := unsafe.Pointer(&t.memory[0])
	if uintptr(word)%atomicSize != 0 {
		return q.refuse(p, invalidRequest, deferred)
	}
	if q.tracker != nil {
		q.tracker.releaseAnswered(q.tracker.sent.Load())
	}
	q.pd.logWrite(t.memory)
	storeAtomically((*uint64)(word), p.operand)
	q.pd.logWrite(t.memory)
	return p.answer(replyData)
}

// DataOrder promises nothing, since the bytes of a message are moved by Go's copy.
func (q *qp) DataOrder(driver.SendOp) driver.DataOrder { return driver.OrderNone }
