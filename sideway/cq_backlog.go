package sideway

import "math/rand/v2"

// backlog serves QP.Drain, which must see its marker requests come out of a CQ that it
// shares with the caller, and MR.Close. The completions that they take from the device
// wait here for the next poll. It is guarded by CQ.mu.
type backlog struct {
	done    []Completion
	at      []Ticks
	markers map[uint64]*QP // ids that have not come out yet, and where they go in
}

// expectMarker returns an id whose failed completion no caller will be shown.
func (cq *CQ) expectMarker(qp *QP) uint64 {
	id := rand.Uint64()
	cq.mu.Lock()
	if cq.backlog.markers == nil {
		cq.backlog.markers = map[uint64]*QP{}
	}
	cq.backlog.markers[id] = qp
	cq.detour.Store(true)
	cq.mu.Unlock()
	cq.sharers.waitOut() // each PostAndPoll that has not seen the detour
	return id
}

// forgetMarker is for a marker that was not posted after all.
func (cq *CQ) forgetMarker(id uint64) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	delete(cq.backlog.markers, id)
}

// forgetMarkersOf follows the Close or RESET of a QP. The markers of a Drain that gave up
// are in the CQ by then or never will be, and would keep every poll on the detour.
func (cq *CQ) forgetMarkersOf(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	for id, owner := range cq.backlog.markers {
		if owner == qp {
			_ = cq.fillBacklog() // a CQ that has failed says so at the next poll
			delete(cq.backlog.markers, id)
		}
	}
}

// collect empties the device's queue into the backlog.
func (cq *CQ) collect() {
	unposted := cq.expectMarker(nil) // keeps every poll on the detour meanwhile
	_, _ = cq.sweep(unposted)        // a CQ that has failed says so at the next poll
	cq.forgetMarker(unposted)
}

// sweep empties the device's queue into the backlog, and reports whether the marker has come out.
func (cq *CQ) sweep(marker uint64) (seen bool, err error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.closed {
		return false, kindCQ.closed()
	}
	if !cq.backlog.awaits(marker) {
		return true, nil
	}
	err = cq.fillBacklog()
	if !cq.backlog.awaits(marker) {
		return true, nil
	}
	return false, cq.pollError(err)
}

// fillBacklog polls until the device's queue is empty, or has given as much as it holds.
func (cq *CQ) fillBacklog() error {
	b, before := &cq.backlog, len(cq.backlog.done)
	defer func() {
		if len(b.done) > before {
			cq.notify()
		}
	}()
	done, at := make([]Completion, 64), make([]Ticks, 64)
	wanted := at
	if !cq.timestamps {
		wanted = nil
	}
	for len(b.done) < before+cq.entries {
		n, err := cq.pollDriver(done, wanted)
		if n <= 0 {
			return err
		}
		n = b.dropMarkers(done[:n], at)
		b.done, b.at = append(b.done, done[:n]...), append(b.at, at[:n]...)
	}
	return nil
}

// pollBacklog is a poll while there is a backlog or a marker to look out for.
func (cq *CQ) pollBacklog(done []Completion, at []Ticks) (int, error) {
	b := &cq.backlog
	if len(b.done) > 0 {
		n := copy(done, b.done)
		copy(at, b.at[:n])
		b.done, b.at = b.done[n:], b.at[n:]
		return n, nil
	}
	if len(b.markers) == 0 {
		*b = backlog{}
		cq.detour.Store(false)
	}
	for {
		n, err := cq.pollDriver(done, at)
		if n <= 0 {
			return 0, err
		}
		if n = b.dropMarkers(done[:n], at); n > 0 {
			return n, nil
		}
	}
}

// dropMarkers removes markers from done, and their timestamps, and returns how much is left.
func (b *backlog) dropMarkers(done []Completion, at []Ticks) int {
	kept := 0
	for i, c := range done {
		if c.Status() != StatusSuccess && b.awaits(c.ID) {
			delete(b.markers, c.ID)
			continue
		}
		done[kept] = c
		if at != nil {
			at[kept] = at[i]
		}
		kept++
	}
	return kept
}

func (b *backlog) awaits(marker uint64) bool {
	_, awaited := b.markers[marker]
	return awaited
}
