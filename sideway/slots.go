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

// On a NIC, a request holds its slot in the queue until its completion is polled, and the
// provider refuses a request that finds none. Most QPs leave it at that. The others count their
// slots here, in front of the driver, for one of three reasons:
//
//   - The device frees a slot when its request finishes, so a full queue would never stop
//     the CQ from overrunning.
//   - The QP is extended, and the ibv_wr_* calls must never get a request that may not fit.
//   - The device flushes no marker in ERR, so Drain must know what is outstanding.
//
// A post takes slots under its queue's lock, and a poll frees them under its CQ's.

// countsSlots reports whether a device's QPs count the slots of both their queues.
func countsSlots(quirks *driver.Quirks) bool { return quirks.FreesSlotsEarly || drainsByCount(quirks) }

// splitsReads reports whether a QP posts each read in two parts; see split_read.go.
func splitsReads(quirks *driver.Quirks, t qpstate.Transport) bool {
	return quirks.CutsReads && t == qpstate.RC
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

// stopCounting is for a QP that others may post to or poll through Raw.
func (qp *QP) stopCounting() {
	if qp.send.slots != nil {
		qp.send.slots.stopped.Store(true)
	}
	if qp.recv.slots != nil {
		qp.recv.slots.stopped.Store(true)
	}
}

// freeSlots follows a RESET or Close, once the QP's last completions have been seen.
func (qp *QP) freeSlots() {
	if slots := qp.send.slots; slots != nil {
		atomic.StoreUint32(&slots.polled, slots.posted)
		slots.flushing.Store(false)
	}
	switch slots := qp.recv.slots; {
	case slots == nil:
	case qp.srq != nil:
		// The QP may have taken a receive for a message that will never end.
		slots.free()
	default:
		slots.taken.Store(0)
	}
}

// sendSlots counts the slots of a send queue.
//
// A failed completion does not say which queue it is from, and callers' ids need not differ.
// So the device gets an id of ours for each request, and the poll puts the caller's back.
type sendSlots struct {
	device   driver.Sender
	depth    uint32
	salt     uint64        // the high bits of our ids
	requests []sendRequest // by sequence number; the length is a power of two
	posted   uint32        // the sequence number of the next request
	polled   uint32        // that of the oldest request that holds a slot
	stopped  atomic.Bool
	flushing atomic.Bool      // the QP has been told to move to ERR
	parts    *driver.SendList // set if reads are split
}

// sendRequest is what the poll must know of a request.
type sendRequest struct {
	id       uint64
	readLen  uint32 // set for a read that was split
	reported bool   // its first part has failed, and that was its completion
}

// Our ids are made of the salt, a bit for the first part of a read, and the sequence number.
const (
	sequenceMask = 1<<23 - 1
	firstPartBit = 1 << 23
	saltMask     = ^uint64(firstPartBit | sequenceMask)
)

func newSendSlots(device driver.Sender, depth int, splitsReads bool) *sendSlots {
	depth = min(depth, sequenceMask)
	s := &sendSlots{
		device:   device,
		depth:    uint32(depth),
		salt:     rand.Uint64() & saltMask,
		requests: make([]sendRequest, 1<<bits.Len(uint(depth-1))),
	}
	if splitsReads {
		s.parts = &driver.SendList{Fits: true}
	}
	return s
}

func (s *sendSlots) request(sequence uint32) *sendRequest {
	return &s.requests[sequence&uint32(len(s.requests)-1)]
}

// taken returns the number of slots in use. The caller holds the queue's lock.
func (s *sendSlots) taken() uint32 { return (s.posted - atomic.LoadUint32(&s.polled)) & sequenceMask }

// PostSend posts the requests for which there are slots.
func (s *sendSlots) PostSend(list *driver.SendList) (posted int, err error) {
	if s.stopped.Load() {
		return s.device.PostSend(list)
	}
	all := list.WRs
	fitting := all[:min(len(all), int(s.depth-s.taken()))]
	if len(fitting) == 0 {
		return 0, syscall.ENOMEM
	}
	for i := range fitting {
		sequence := s.posted + uint32(i)
		*s.request(sequence) = sendRequest{id: fitting[i].ID}
		fitting[i].ID = s.salt | uint64(sequence&sequenceMask)
	}
	if s.parts != nil {
		posted, err = s.postSplit(fitting, list.SGEs)
	} else {
		list.WRs, list.Fits = fitting, true
		posted, err = s.device.PostSend(list)
		list.WRs, list.Fits = all, false
	}
	for i := posted; i < len(fitting); i++ {
		fitting[i].ID = s.request(s.posted + uint32(i)).id
	}
	s.posted += uint32(posted)
	if err == nil && posted < len(all) {
		err = syscall.ENOMEM
	}
	return posted, err
}

// owns reports whether a completion is that of a request of this queue.
func (s *sendSlots) owns(c *Completion) bool { return c.ID&saltMask == s.salt }

// complete frees the slots up to that of a completed request, gives the completion the
// caller's id, and reports whether it is for the caller.
func (s *sendSlots) complete(c *Completion) bool {
	sequence := uint32(c.ID) & sequenceMask
	firstPart := c.ID&firstPartBit != 0
	r := s.request(sequence)
	c.ID = r.id
	if firstPart {
		r.reported = true
		return true
	}
	shown := r.readLen == 0 || s.completeSplit(r, c)
	fastsync.StoreRelease(&s.polled, sequence+1)
	return shown
}

// completePlain is the fast path of complete. It takes completions for as long as they are this
// queue's successes and need nothing but their ids, and returns how many those were.
func (s *sendSlots) completePlain(done []Completion) int {
	if s.parts != nil {
		return 0
	}
	var sequence uint32
	n := 0
	for ; n < len(done) && s.owns(&done[n]) && done[n].raw.Status == driver.Success; n++ {
		sequence = uint32(done[n].ID) & sequenceMask
		done[n].ID = s.request(sequence).id
	}
	if n > 0 {
		fastsync.StoreRelease(&s.polled, sequence+1)
	}
	return n
}

// recvSlots counts the slots of a receive queue or an SRQ. Each receive has one completion.
type recvSlots struct {
	device  driver.Receiver
	depth   int32
	taken   atomic.Int32
	stopped atomic.Bool
}

func (q *recvQueue) countSlots() {
	q.slots = &recvSlots{device: q.receiver, depth: int32(q.depth)}
	q.receiver = q.slots
}

// PostRecv posts the receives for which there are slots.
func (s *recvSlots) PostRecv(list *driver.RecvList) (int, error) {
	if s.stopped.Load() {
		return s.device.PostRecv(list)
	}
	all := list.WRs
	fitting := min(len(all), int(s.depth-s.taken.Load()))
	if fitting <= 0 {
		return 0, syscall.ENOMEM
	}
	s.taken.Add(int32(fitting)) // first, since a completion may be polled before the post returns
	list.WRs = all[:fitting]
	posted, err := s.device.PostRecv(list)
	list.WRs = all
	if posted < fitting {
		s.taken.Add(int32(posted - fitting))
	}
	if err == nil && posted < len(all) {
		err = syscall.ENOMEM
	}
	return posted, err
}

func (s *recvSlots) free() {
	if s.taken.Add(-1) < 0 {
		s.taken.Add(1)
	}
}
