package mlx5

import (
	"fmt"
	"math/bits"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
)

// CQ is the ring of a completion queue. The NIC writes the owner bit of a CQE as 0 on its first
// pass through the ring, as 1 on the second, and so on.
type CQ struct {
	ring     cqRing
	consumed uint32 // the consumer index: how many CQEs have been taken
	record   *[2]uint32
	lastQP   *QP // the QP of the last CQE, which is usually that of the next one too
	qps      driver.Table[QP]

	events   atomic.Uint32 // counts the completion events, since the request that arms the CQ must carry that count
	num      uint32
	register unsafe.Pointer
	source   CQSource
}

// cqRing is the memory of a CQ. CQEs are numbered from the creation of the CQ, and CQE n lies at n&mask.
type cqRing struct {
	start unsafe.Pointer
	mask  uint32 // the number of entries, less 1
}

func (r cqRing) entry(n uint32) *cqe { return (*cqe)(unsafe.Add(r.start, uintptr(n&r.mask)*CQESize)) }

// owner returns the owner bit that the NIC gives to CQE n.
func (r cqRing) owner(n uint32) trailer {
	if n&(r.mask+1) != 0 {
		return ownerBit
	}
	return 0
}

// isNew reports whether t is the trailer of CQE n, and not left from an earlier pass through the ring.
// The CQE's other bytes may be read only after fromDeviceBarrier.
func (r cqRing) isNew(n uint32, t trailer) bool {
	return t&ownerBit == r.owner(n) && t&opcodeBits != cqeInvalid<<4
}

// load reads the trailer atomically, since the NIC may be writing it.
func (e *cqe) load() trailer { return trailer(swap64(atomic.LoadUint64(&e.trailer))) }

// put copies a CQE to the place of CQE n, with the owner bit that it needs there.
func (r cqRing) put(n uint32, from *cqe) {
	to := r.entry(n)
	*to = *from
	to.trailer = swap64(uint64(from.load()&^ownerBit | r.owner(n)))
}

// InitRing marks every entry of a new ring as unused.
func InitRing(start unsafe.Pointer, entries uint32) {
	r := cqRing{start, entries - 1}
	for n := range entries {
		r.entry(n).trailer = swap64(cqeInvalid << 4)
	}
}

// TakeOver takes over the ring of a CQ that has no QP yet.
func (cq *CQ) TakeOver(source CQSource) error {
	layout, err := source.TakeRing()
	if err != nil {
		return err
	}
	if layout.EntrySize != CQESize || !isPowerOfTwo(layout.Entries) {
		return fmt.Errorf("its ring has an unknown layout: %d entries of %d bytes", layout.Entries, layout.EntrySize)
	}
	cq.ring = cqRing{layout.Ring, layout.Entries - 1}
	cq.record = layout.Record
	cq.num = layout.Num
	cq.source = source
	cq.register = unsafe.Add(layout.UAR, cqRegisterOffset)
	return nil
}

// Entries returns how many completions the CQ holds. One entry is kept for a resize.
func (cq *CQ) Entries() int { return int(cq.ring.mask) }

// setConsumerIndex tells the NIC that it may overwrite the CQEs before that index.
func (cq *CQ) setConsumerIndex(consumed uint32) {
	cq.consumed = consumed
	fastsync.StoreRelease(&cq.record[0], swap32(consumed&consumerIndexMask))
}

// Notified must be called for each completion event, before anybody is woken. It needs no lock.
func (cq *CQ) Notified() { cq.events.Add(1) }

// Arm implements driver.Poller.
func (cq *CQ) Arm(solicitedOnly bool) error {
	sequence := cq.events.Load() & armSequenceMask
	request := sequence<<armSequenceShift | cq.consumed&consumerIndexMask
	if solicitedOnly {
		request |= armSolicitedOnly
	}
	cq.record[1] = swap32(request)
	writeRegister(cq.register, swap64(uint64(request)<<32|uint64(cq.num)))
	return nil
}

// Add makes the CQ take the completions of a QP.
func (cq *CQ) Add(qp *QP) {
	// The NIC may have given this QP the number of a destroyed QP that has not been removed yet.
	old := cq.qps.Get(qp.Send.num)
	if old != nil && old != qp {
		cq.Remove(old)
	}
	cq.qps.Put(qp.Send.num, qp)
}

// Remove forgets a QP that has been destroyed, and drops its CQEs.
func (cq *CQ) Remove(qp *QP) {
	cq.Purge(qp)
	cq.qps.Delete(qp.Send.num, qp)
	cq.lastQP = nil
}

// end returns the number of the first CQE that the NIC has not written.
func (cq *CQ) end() uint32 {
	n := cq.consumed
	for n-cq.consumed <= cq.ring.mask && cq.ring.isNew(n, cq.ring.entry(n).load()) {
		n++
	}
	fromDeviceBarrier()
	return n
}

// Purge drops the CQEs of a QP that has been reset or destroyed, and frees their WQEs in its SRQ.
// The remaining CQEs move towards the newer end to close the gaps, since the NIC may be adding
// more at that end. The consumer index then skips the freed places.
func (cq *CQ) Purge(qp *QP) {
	if cq.qps.Get(qp.Send.num) != qp {
		return
	}
	dropped := uint32(0)
	for n := cq.end(); n != cq.consumed; {
		n--
		e := cq.ring.entry(n)
		t := e.load()
		if t.qpNum() != qp.Send.num {
			if dropped > 0 {
				cq.ring.put(n+dropped, e)
			}
			continue
		}
		dropped++
		if qp.srq != nil && t.opcode() != cqeSent && t.opcode() != cqeSendFailed {
			qp.srq.mu.Lock()
			qp.srq.finish(t.index())
			qp.srq.mu.Unlock()
		}
	}
	if dropped > 0 {
		toDeviceBarrier()
		cq.setConsumerIndex(cq.consumed + dropped)
	}
}

// resizeTime bounds the wait for the CQE that ends the old ring. The NIC writes it before it
// answers the command.
const resizeTime = time.Second

// Resize makes the CQ hold at least that many completions, and keeps those that wait in it.
// libmlx5's own resize would look for them at its own consumer index, which is out of date.
func (cq *CQ) Resize(entries int) error {
	size := uint32(1) << bits.Len(uint(entries))
	if size == cq.ring.mask+1 {
		return nil
	}
	if cq.end()-cq.consumed >= size {
		return syscall.EINVAL
	}
	var moveErr error
	err := cq.source.SwitchRing(size, func(start unsafe.Pointer) {
		moveErr = cq.moveTo(cqRing{start, size - 1}, time.Now().Add(resizeTime))
	})
	if err != nil {
		return err
	}
	return moveErr
}

// moveTo copies the unpolled CQEs into the new ring of a resize. The NIC has ended the old ring with
// a RESIZE CQE, and goes on in the new ring at the next number. So each copied CQE gets a number
// that is one higher, which closes the gap that the RESIZE CQE would leave. The deadline ends
// only the wait for a CQE, never the copying of those that are there.
func (cq *CQ) moveTo(next cqRing, deadline time.Time) error {
	old := cq.ring
	cq.ring = next
	for n := cq.consumed; ; {
		late := time.Now().After(deadline)
		e := old.entry(n)
		t := e.load()
		if !old.isNew(n, t) {
			if late {
				return syscall.EIO
			}
			continue
		}
		fromDeviceBarrier()
		if t.opcode() == cqeResized {
			toDeviceBarrier()
			cq.setConsumerIndex(cq.consumed + 1)
			return nil
		}
		n++
		next.put(n, e)
	}
}
