package sideway

// The receive CQ of each QP that shares an SRQ must hold all of the SRQ's completions. So a CQ
// counts the depth of each of its SRQs once, and Resize changes that count before the queue.

import (
	"fmt"
	"syscall"
)

// srqReservation is the room that an SRQ has in one CQ.
type srqReservation struct {
	qps   int // how many QPs lead from the SRQ to the CQ
	depth depth
}

// addSRQ counts a QP that uses an SRQ in, with sign 1, or out, with -1.
func (e *reservedEntries) addSRQ(srq *SRQ, size depth, sign int) {
	if e.srqs == nil {
		e.srqs = map[*SRQ]*srqReservation{}
	}
	if e.srqs[srq] == nil {
		e.srqs[srq] = &srqReservation{}
		e.setSRQDepth(srq, size)
	}
	e.srqs[srq].qps += sign
	if e.srqs[srq].qps == 0 {
		e.setSRQDepth(srq, depth{})
		delete(e.srqs, srq)
	}
}

// setSRQDepth changes the depth that is counted for an SRQ, and reports whether that has a reservation here.
func (e *reservedEntries) setSRQDepth(srq *SRQ, size depth) bool {
	counted := e.srqs[srq]
	if counted == nil {
		return false
	}
	e.total.asked += size.asked - counted.depth.asked
	e.total.granted += size.granted - counted.depth.granted
	counted.depth = size
	return true
}

// Resize makes the SRQ hold exactly maxWR receives, and keeps those that are posted. It cannot go
// below their number or below the limit, and the receive CQs of its QPs must have room for the
// new size. The device needs Features.SRQResize, which ConnectX NICs lack.
func (s *SRQ) Resize(maxWR int) error {
	const op = "resize SRQ"
	if err := s.object().enter(op); err != nil {
		return err
	}
	defer s.obj.leave()
	dev := s.PD().dev
	if !dev.attrs.Features.SRQResize || s.ring != nil {
		return refuse(op, dev.lacks("way to resize an SRQ; build it with the largest MaxWR that it will need"))
	}
	bad := problems{}.atLeast("MaxWR", maxWR, 1).atMost("MaxWR", maxWR, dev.attrs.Limits.MaxSRQWR, dev)
	if len(bad) > 0 {
		return refuse(op, bad)
	}

	s.depthMu.Lock()
	defer s.depthMu.Unlock()
	// In the end the CQs count the depth that the SRQ has, whether that is the new one or the old.
	defer func() { s.countInCQs(s.depth) }()
	size := depth{asked: maxWR, granted: maxWR}
	if maxWR > s.depth.granted {
		for _, cq := range s.countInCQs(size) {
			if cq.fitReservations() != nil {
				return refusef(op, "with %d receives in the SRQ, the receive CQ of one of its QPs could overrun its %d entries; "+
					"resize that CQ first", maxWR, cq.Entries())
			}
		}
	}
	if err := s.resizeQueue(op, maxWR); err != nil {
		return err
	}
	s.depth = size
	return nil
}

// countInCQs makes the CQs in which the SRQ has a reservation count another depth, and returns them.
func (s *SRQ) countInCQs(size depth) (counting []*CQ) {
	for key := range s.PD().dev.cqs.Range {
		cq := key.(*CQ)
		cq.mu.Lock()
		if cq.reserved.setSRQDepth(s, size) {
			counting = append(counting, cq)
		}
		cq.mu.Unlock()
	}
	return counting
}

// resizeQueue resizes the device's queue, while no receive can be posted.
func (s *SRQ) resizeQueue(op string, maxWR int) error {
	q := &s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.slots != nil && int(q.slots.inUse.Load()) > maxWR {
		return refusef(op, "%w: MaxWR is %d, but %d receives are posted or not yet polled", syscall.EINVAL, maxWR, q.slots.inUse.Load())
	}
	if err := s.drv.Resize(maxWR); err != nil {
		likely := hints{syscall.EINVAL: "more receives than that may be posted or not yet polled, or the SRQ's limit may be higher"}
		return q.pd.dev.failed(op, err, fmt.Sprintf("MaxWR %d", maxWR), likely)
	}
	q.depth = maxWR
	if q.slots != nil {
		q.slots.depth = int32(maxWR)
	}
	return nil
}
