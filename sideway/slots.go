package sideway

import (
	"math/bits"
	"math/rand/v2"
	"sync/atomic"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
)

// This file counts the slots of work queues, for the few QPs that need it.
//
// On a NIC, a request holds its slot in the queue until its completion is polled, and the
// provider refuses a request that finds no free slot. Most QPs leave it at that, and never come
// here. The others count their slots in front of the driver, for one of three reasons:
//
//   - The device frees a slot as soon as its request finishes, so a full queue would not keep
//     the CQ from overrunning.
//   - The QP posts through the ibv_wr_* calls (QPBuilder.Extended), which must never get a request
//     that may not fit.
//   - The device may never flush a request that is posted in ERR, so Drain cannot use a marker,
//     and must know how many requests are outstanding. So must package cm, where the device answers late.
//
// A post takes slots under its queue's lock, and a poll frees them under its CQ's lock. The counts
// that both sides use are atomic.

// countsSlots reports whether a device's QPs count the slots of both their queues.
func countsSlots(quirks *driver.Quirks) bool {
	return quirks.FreesSlotsEarly || quirks.AnswersLate || drainsByCount(quirks)
}

// countSlots puts the counters in front of a new QP's driver, if it needs them.
func (qp *QP) countSlots(extended bool) {
	quirks := &qp.pd.dev.quirks
	if !extended && !countsSlots(quirks) {
		return
	}
	q := &qp.send
	q.slots = newSendSlots(q.sender, q.depth, splitsReads(quirks, qp.transport))
	q.sender = q.slots
	if qp.srq != nil {
		qp.recv.slots = qp.srq.queue.slots
	} else if countsSlots(quirks) {
		qp.recv.countSlots()
	}
	qp.sendCQ.watch(qp)
	if qp.recv.slots != nil {
		qp.recvCQ.watch(qp)
	}
}

// stopCounting turns the counters off for good. After Raw, other code may post to the QP or poll
// its CQ, which would make the counts wrong.
func (qp *QP) stopCounting() {
	if qp.send.slots != nil {
		qp.send.slots.stopped.Store(true)
	}
	if qp.recv.slots != nil {
		qp.recv.slots.stopped.Store(true)
	}
}

// freeSlots frees all the slots after a RESET or Close, once the QP's last completions have been seen.
func (qp *QP) freeSlots() {
	send, recv := qp.send.slots, qp.recv.slots
	if send != nil {
		atomic.StoreUint32(&send.polled, send.posted)
		send.flushing.Store(false)
	}
	switch {
	case recv == nil:
	case qp.srq != nil:
		// The QP may have taken a receive for a message that will never end.
		recv.free()
	default:
		recv.inUse.Store(0)
	}
}

// sendSlots is a driver.Sender that counts the slots of a send queue.
//
// A completion frees the slots of all the requests up to its own, so it must tell which request it
// is for. The caller's id cannot, since ids need not differ, and a failed completion does not even
// say which queue it is from. So the device gets an id of ours, and the poll puts the caller's back.
type sendSlots struct {
	drv      driver.Sender
	depth    uint32
	idPrefix uint64           // the random high bits of our ids
	slots    []slot           // by sequence number; the length is a power of two
	posted   uint32           // the sequence number of the next request
	polled   uint32           // the sequence number of the oldest request that holds a slot
	stopped  atomic.Bool      // see QP.stopCounting
	flushing atomic.Bool      // the QP has been told to move to ERR
	parts    *driver.SendList // the list that the device gets if reads are split, and else nil
}

// slot is what the poll must know of a request.
type slot struct {
	id       uint64 // the caller's
	readLen  uint32 // the whole length of a read that was split
	reported bool   // the read's first part has failed, and the caller got that completion
}

// From the top, our ids consist of the prefix, a bit for the first part of a split read, and the sequence number.
const (
	sequenceMask = 1<<23 - 1
	firstPartBit = 1 << 23
	idPrefixMask = ^uint64(firstPartBit | sequenceMask)
)

func newSendSlots(drv driver.Sender, depth int, splitsReads bool) *sendSlots {
	depth = min(depth, sequenceMask)
	s := &sendSlots{
		drv:      drv,
		depth:    uint32(depth),
		idPrefix: rand.Uint64() & idPrefixMask,
		slots:    make([]slot, 1<<bits.Len(uint(depth-1))),
	}
	if splitsReads {
		s.parts = &driver.SendList{Fits: true}
	}
	return s
}

func (s *sendSlots) slotAt(sequence uint32) *slot {
	return &s.slots[sequence&uint32(len(s.slots)-1)]
}

// inUse returns the number of slots in use. The caller holds the queue's lock.
func (s *sendSlots) inUse() uint32 { return (s.posted - atomic.LoadUint32(&s.polled)) & sequenceMask }

// PostSend posts the requests for which there are slots.
func (s *sendSlots) PostSend(list *driver.SendList) (posted int, err error) {
	if s.stopped.Load() {
		return s.drv.PostSend(list)
	}
	all := list.WRs
	fitting := all[:min(len(all), int(s.depth-s.inUse()))]
	if len(fitting) == 0 {
		return 0, syscall.ENOMEM
	}
	for i := range fitting {
		sequence := s.posted + uint32(i)
		*s.slotAt(sequence) = slot{id: fitting[i].ID}
		fitting[i].ID = s.idPrefix | uint64(sequence&sequenceMask)
	}
	if s.parts != nil {
		posted, err = s.postSplit(fitting, list.SGEs)
	} else {
		list.WRs = fitting
		list.Fits = true
		posted, err = s.drv.PostSend(list)
		list.WRs = all
		list.Fits = false
	}
	// The requests that the device did not take get the caller's ids back, for PostRest.
	for i := posted; i < len(fitting); i++ {
		fitting[i].ID = s.slotAt(s.posted + uint32(i)).id
	}
	s.posted += uint32(posted)
	if err == nil && posted < len(all) {
		err = syscall.ENOMEM
	}
	return posted, err
}

// owns reports whether a completion is that of a request of this queue.
func (s *sendSlots) owns(c *Completion) bool { return c.ID&idPrefixMask == s.idPrefix }

// complete frees the slots up to that of a completed request, gives the completion the
// caller's id, and reports whether it is for the caller.
func (s *sendSlots) complete(c *Completion) bool {
	sequence := uint32(c.ID) & sequenceMask
	firstPart := c.ID&firstPartBit != 0
	r := s.slotAt(sequence)
	c.ID = r.id
	if firstPart {
		r.reported = true
		return true
	}
	shown := r.readLen == 0 || s.completeSplit(r, c)
	fastsync.StoreRelease(&s.polled, sequence+1)
	return shown
}

// completeSuccesses is the fast path of complete. It handles the completions at the front of done
// for as long as they are successes of this queue, and returns their number.
func (s *sendSlots) completeSuccesses(done []Completion) int {
	if s.parts != nil {
		return 0
	}
	var sequence uint32
	n := 0
	for ; n < len(done) && s.owns(&done[n]) && done[n].raw.Status == driver.Success; n++ {
		sequence = uint32(done[n].ID) & sequenceMask
		done[n].ID = s.slotAt(sequence).id
	}
	if n > 0 {
		fastsync.StoreRelease(&s.polled, sequence+1)
	}
	return n
}

// recvSlots is a driver.Receiver that counts the slots of a receive queue or an SRQ. Each receive
// has exactly one completion, so a plain count is enough.
type recvSlots struct {
	drv     driver.Receiver
	depth   int32
	inUse   atomic.Int32
	stopped atomic.Bool // see QP.stopCounting
}

func (q *recvQueue) countSlots() {
	q.slots = &recvSlots{drv: q.receiver, depth: int32(q.depth)}
	q.receiver = q.slots
}

// PostRecv posts the receives for which there are slots.
func (s *recvSlots) PostRecv(list *driver.RecvList) (int, error) {
	if s.stopped.Load() {
		return s.drv.PostRecv(list)
	}
	all := list.WRs
	fitting := min(len(all), int(s.depth-s.inUse.Load()))
	if fitting <= 0 {
		return 0, syscall.ENOMEM
	}
	s.inUse.Add(int32(fitting)) // first, since a completion may be polled before the post returns
	list.WRs = all[:fitting]
	posted, err := s.drv.PostRecv(list)
	list.WRs = all
	if posted < fitting {
		s.inUse.Add(int32(posted - fitting))
	}
	if err == nil && posted < len(all) {
		err = syscall.ENOMEM
	}
	return posted, err
}

// free frees one slot, if any is in use.
func (s *recvSlots) free() {
	if s.inUse.Add(-1) < 0 {
		s.inUse.Add(1)
	}
}

// The rest of this file splits reads, for a device with the quirk CutsReads.
//
// When a late acknowledgement arrives in the middle of the answer to a read, Soft-RoCE gives the
// read up and moves the QP to ERR, but completes the read with success and its tail missing
// (check_ack in rxe_comp.c). A read that fits one packet cannot go wrong that way.
//
// So each longer read is posted as two: first all but its last packet's worth,
// unsignaled, and then the rest. If the first part is given up, the second is flushed, and
// so a success of the second proves both. The caller sees one completion. An unsignaled read
// needs none of this, since whatever follows it is flushed.
//
// The device's send queue is made twice as deep as the one that the caller sees, and the CQ
// grows to hold a flush of both parts.

// splitsReads reports whether a QP posts each long read in two parts.
func splitsReads(quirks *driver.Quirks, t qpstate.Transport) bool {
	return quirks.CutsReads && t == qpstate.RC
}

// smallestPacket is the payload of a packet at the smallest path MTU.
const smallestPacket = 256

// postSplit posts requests that have slots and our ids, and returns how many were taken whole.
func (s *sendSlots) postSplit(wrs []driver.SendWR, sges []driver.SGE) (int, error) {
	parts := s.parts
	parts.WRs, parts.SGEs = parts.WRs[:0], parts.SGEs[:0]
	parts.Linked = 0
	for i := range wrs {
		wr := &wrs[i]
		own := sges[:wr.NumSGE]
		sges = sges[wr.NumSGE:]
		parts.WRs = append(parts.WRs, *wr)
		parts.SGEs = append(parts.SGEs, own...)
		length := uint32(totalLen(own))
		if wr.Op == driver.OpRead && wr.Flags&driver.Signaled != 0 && length > smallestPacket {
			s.slotAt(uint32(wr.ID)).readLen = length
			splitLastRead(parts, length)
		}
	}
	taken, err := s.drv.PostSend(parts)
	posted := 0
	for i := range taken {
		if parts.WRs[i].ID&firstPartBit == 0 {
			posted++
		}
	}
	return posted, err
}

// splitLastRead moves the end of the list's last request, a read of that length, into a request of its own.
func splitLastRead(list *driver.SendList, length uint32) {
	first, lastSGE := &list.WRs[len(list.WRs)-1], &list.SGEs[len(list.SGEs)-1]
	endLen := min((length-1)%smallestPacket+1, lastSGE.Len)

	second := *first
	addr, rkey := first.Remote()
	second.SetRemote(addr+uint64(length-endLen), rkey)
	second.NumSGE = 1
	second.Flags &^= driver.Fence
	first.ID |= firstPartBit
	first.Flags &^= driver.Signaled

	if endLen == lastSGE.Len {
		first.NumSGE--
	} else {
		lastSGE.Len -= endLen
		list.SGEs = append(list.SGEs, driver.SGE{Addr: lastSGE.Addr + uint64(lastSGE.Len), Len: endLen, LKey: lastSGE.LKey})
	}
	list.WRs = append(list.WRs, second)
}

// completeSplit turns the completion of a read's second part into that of the whole read, and
// reports whether it is for the caller.
func (s *sendSlots) completeSplit(r *slot, c *Completion) bool {
	c.raw.Len = r.readLen
	if c.raw.Status == driver.Flushed && !s.flushing.Load() {
		// The first part ended without an error, and yet the QP stopped behind it.
		c.raw.Status = driver.BadResponse
	}
	return !r.reported
}
