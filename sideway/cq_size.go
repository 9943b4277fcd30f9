package sideway

import (
	"fmt"
	"syscall"
)

// This file keeps a CQ large enough for its QPs, since an overrun is fatal to a CQ. Each work queue
// reserves as many entries as it is deep when its QP is made, and releases them at Close. A QP whose
// depths do not fit is refused. An SRQ counts once in each receive CQ of its QPs, and SRQ.Resize
// changes that count before it changes the queue. Everything here is guarded by CQ.mu.

// depth is the size of a work queue. Devices may grant more than was asked for.
type depth struct{ asked, granted int }

// reservation is the number of entries that one work queue needs in a CQ.
type reservation struct {
	cq  *CQ
	srq *SRQ // set for the receives of an SRQ, which count once however many QPs share them
	depth
	splitReads int // the depth of a send queue whose reads are posted in two parts; see slots.go
}

// reservedEntries is the sum of a CQ's reservations.
type reservedEntries struct {
	total      depth
	srqs       map[*SRQ]*srqReservation
	splitReads int
}

// add adds a reservation if sign is 1, and subtracts it if sign is -1.
func (e *reservedEntries) add(r reservation, sign int) {
	if r.srq != nil {
		e.addSRQ(r.srq, r.depth, sign)
		return
	}
	e.total.asked += sign * r.asked
	e.total.granted += sign * r.granted
	e.splitReads += sign * r.splitReads
}

// srqReservation is the room that an SRQ has in one CQ.
type srqReservation struct {
	qps   int // the number of the SRQ's QPs that have this receive CQ
	depth depth
}

// addSRQ adds a QP that uses an SRQ if sign is 1, and removes it if sign is -1.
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

func (r reservation) addToCQ(sign int) {
	r.cq.mu.Lock()
	defer r.cq.mu.Unlock()
	r.cq.reserved.add(r, sign)
}

// reserveCQEntries makes all the reservations, or none.
func reserveCQEntries(all []reservation) error {
	for _, r := range all {
		r.addToCQ(1)
	}
	for _, r := range all {
		if err := r.cq.fitReservations(); err != nil {
			releaseCQEntries(all)
			return err
		}
	}
	return nil
}

func releaseCQEntries(all []reservation) {
	for _, r := range all {
		r.addToCQ(-1)
	}
}

// fitReservations fails if the CQ is too small for the depths that were asked for. If it is too small
// only because the device rounded them up, that is no fault of the caller's, and the CQ grows.
func (cq *CQ) fitReservations() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	need := cq.reserved.total
	if need.granted <= cq.entries {
		return cq.fitSplitReads()
	}
	size := need.asked
	if need.asked <= cq.entries {
		limit := cq.dev.attrs.Limits.MaxCQEntries
		// Growing by half keeps the cost flat as QPs are added.
		if need.granted <= limit && cq.resizeLocked(min(need.granted+need.granted/2, limit)) == nil {
			return nil
		}
		size = need.granted
	}
	return fmt.Errorf("with this QP, its CQ can get %d completions but holds only %d; give the CQ Entries(%d), "+
		"lower MaxSendWR or MaxRecvWR, or set AllowCQOverrun if you bound the requests yourself", size, cq.entries, size)
}

// fitSplitReads grows the device's queue, if it could not hold a flush of both parts of each read.
func (cq *CQ) fitSplitReads() error {
	if cq.deviceSizeFor(cq.entries) <= cq.entries+cq.extraEntries {
		return nil
	}
	return cq.resizeLocked(cq.entries)
}

// deviceSizeFor returns the size that the device's queue needs, for the caller to have so many entries.
func (cq *CQ) deviceSizeFor(entries int) int {
	if cq.reserved.splitReads == 0 {
		return entries
	}
	return min(entries+min(cq.reserved.splitReads, entries), cq.dev.attrs.Limits.MaxCQEntries)
}

// Entries returns how many completions the CQ holds, which may be more than was asked for.
func (cq *CQ) Entries() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.entries
}

// Resize makes the CQ hold at least so many completions, and keeps those that wait in it.
// It is refused below what the CQ's QPs can produce.
func (cq *CQ) Resize(entries int) error {
	const op = "resize CQ"
	if err := cq.object().enter(op); err != nil {
		return err
	}
	defer cq.obj.leave()
	cq.mu.Lock()
	defer cq.mu.Unlock()
	bad := problems{}.atLeast("the size", entries, 1).atMost("the size", entries, cq.dev.attrs.Limits.MaxCQEntries, cq.dev)
	if entries > 0 && entries < cq.reserved.total.asked {
		bad = bad.withf("its QPs can produce %d completions, more than %d", cq.reserved.total.asked, entries)
	}
	if len(bad) > 0 {
		return refuse(op, bad)
	}
	entries = max(entries, cq.reserved.total.granted)
	if err := cq.resizeLocked(entries); err != nil {
		return cq.dev.failed(op, err, fmt.Sprintf("%d entries", entries), resizeHints)
	}
	return nil
}

func (cq *CQ) resizeLocked(entries int) error {
	if cq.direct {
		err := cq.rings.Resize(entries)
		cq.entries = cq.rings.Entries()
		return err
	}
	size := cq.deviceSizeFor(entries)
	if err := cq.drv.Resize(size); err != nil {
		return err
	}
	granted := cq.drv.Entries()
	cq.entries = granted
	if size > entries {
		cq.entries = entries
	}
	cq.extraEntries = granted - cq.entries
	return nil
}

var resizeHints = hints{syscall.EINVAL: "more completions than that may be waiting in it; poll them first"}

// withRoomForRounding returns the size to make a CQ. Devices round the depths of a QP up, to
// a power of two and to a minimum. A CQ that cannot grow later needs that room from the start.
func (d *Device) withRoomForRounding(entries int) int {
	if !d.quirks.NoCQResize {
		return entries
	}
	return min(max(2*entries, defaultCQEntries), d.attrs.Limits.MaxCQEntries)
}
