package mlx5

import (
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
)

// RecvQueue is the receive ring of a QP. Its WQEs are scatter lists of one size, and complete in order.
type RecvQueue struct {
	ring     *segment
	ids      []uint64 // the id of the receive in each WQE
	segments uint32   // the size of each WQE
	posted   uint32   // counts the receives since the last RESET
	finished uint32   // counts those that have been polled; the poll writes it
	record   *uint32  // the doorbell record
}

func (q *RecvQueue) init(layout *QPLayout) {
	*q = RecvQueue{
		ring:     (*segment)(layout.Recv.Start),
		ids:      make([]uint64, layout.Recv.Entries),
		segments: layout.Recv.Stride / segmentSize,
		record:   &layout.Record[0],
	}
}

// reset empties the ring after a move to RESET. libmlx5 has cleared the doorbell record.
func (q *RecvQueue) reset() { q.posted, q.finished = 0, 0 }

// PostRecv implements driver.Receiver.
func (q *RecvQueue) PostRecv(list *driver.RecvList) (int, error) {
	ids := q.ids
	posted := q.posted
	room := len(ids) - int(posted-atomic.LoadUint32(&q.finished))
	wrs := list.WRs[:min(len(list.WRs), room)]
	sges := list.SGEs
	for i := range wrs {
		index := posted & uint32(len(ids)-1)
		ids[index] = wrs[i].ID
		buffers := sges[:wrs[i].NumSGE]
		sges = sges[len(buffers):]
		q.ring.after(index*q.segments).setScatterList(buffers, q.segments)
		posted++
	}
	q.posted = posted
	raceOrder()
	toDeviceBarrier()
	*q.record = swap32(posted & 0xffff)
	if len(wrs) < len(list.WRs) {
		return len(wrs), syscall.ENOMEM
	}
	return len(wrs), nil
}

// finish frees the oldest WQE, and returns its id.
func (q *RecvQueue) finish() uint64 {
	id := q.ids[q.finished&uint32(len(q.ids)-1)]
	fastsync.StoreRelease(&q.finished, q.finished+1)
	return id
}

// SRQ is the ring of a shared receive queue. Its WQEs complete in any order, so they form a
// linked list: each starts with a struct mlx5_wqe_srq_next_seg. A post takes WQEs from the head,
// and a poll links them in behind the tail. The tail itself is never posted.
type SRQ struct {
	// mu is needed because the CQs of many QPs free WQEs. It is taken after a CQ's lock.
	mu         fastsync.Mutex
	ring       *segment
	ids        []uint64 // the id of the receive in each WQE
	segments   uint32   // the size of each WQE, with the segment that links it
	head, tail uint32
	posted     uint16
	record     *uint32
}

// NewSRQ takes over the ring of an SRQ to which nothing has been posted.
func NewSRQ(layout SRQLayout) *SRQ {
	return &SRQ{
		ring:     (*segment)(layout.Start),
		ids:      make([]uint64, layout.Tail+1),
		segments: layout.Stride / segmentSize,
		head:     layout.Head,
		tail:     layout.Tail,
		record:   layout.Record,
	}
}

func (s *SRQ) wqe(index uint32) *segment { return s.ring.after(index * s.segments) }

// link returns the field of a WQE that holds the index of the next.
func (s *SRQ) link(index uint32) *uint16 {
	return (*uint16)(unsafe.Add(unsafe.Pointer(s.wqe(index)), 2))
}

// take removes the head of the list for a receive, and returns its scatter list.
func (s *SRQ) take(id uint64) *segment {
	index := s.head
	s.ids[index] = id
	s.head = uint32(swap16(*s.link(index)))
	s.posted++
	return s.wqe(index).after(1)
}

// updateRecord writes the number of posted receives to the doorbell record.
func (s *SRQ) updateRecord() {
	raceOrder()
	toDeviceBarrier()
	*s.record = swap32(uint32(s.posted))
}

// PostRecv implements driver.Receiver.
func (s *SRQ) PostRecv(list *driver.RecvList) (int, error) {
	if !s.mu.TryLock() { // TryLock is inlined, and Lock is not
		s.mu.Lock()
	}
	wrs := list.WRs
	sges := list.SGEs
	n := 0
	for ; n < len(wrs) && s.head != s.tail; n++ {
		buffers := sges[:wrs[n].NumSGE]
		sges = sges[len(buffers):]
		s.take(wrs[n].ID).setScatterList(buffers, s.segments-1)
	}
	s.updateRecord()
	s.mu.Unlock()
	if n < len(wrs) {
		return n, syscall.ENOMEM
	}
	return n, nil
}

// finish frees a WQE, and returns its id. The caller holds mu.
func (s *SRQ) finish(index uint32) uint64 {
	*s.link(s.tail) = swap16(uint16(index))
	s.tail = index
	return s.ids[index]
}

// postAgain posts a receive once more, after it has met a page fault. The caller holds mu.
func (s *SRQ) postAgain(index uint32) {
	id := s.finish(index)
	copy(unsafe.Slice(s.take(id), s.segments-1), unsafe.Slice(s.wqe(index).after(1), s.segments-1))
	s.updateRecord()
}
