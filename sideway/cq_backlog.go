package sideway

import (
	"math/rand/v2"
)

// backlog serves QP.Drain, which must see its marker requests come out of a CQ that it
// shares with the caller. Completions ahead of a marker wait here for the next poll.
// It is guarded by CQ.mu.
type backlog struct {
	done    []Completion
	at      []Ticks
	markers map[uint64]struct{} // ids that have not come out yet
}

// expectMarker returns an id whose failed completion no caller will be shown.
func (cq *CQ) expectMarker() uint64 {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.backlog.markers == nil {
		cq.backlog.markers = map[uint64]struct{}{}
	}
	id := rand.Uint64()
	cq.backlog.markers[id] = struct{}{}
	cq.detour = true
	return id
}

// forgetMarker is for a marker that was not posted after all.
func (cq *CQ) forgetMarker(id uint64) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	delete(cq.backlog.markers, id)
}

// sweep empties the device's queue into the backlog, and reports whether the marker has come out.
func (cq *CQ) sweep(marker uint64) (seen bool, err error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.closed {
		return false, kindCQ.closed()
	}
	before := len(cq.backlog.done)
	err = cq.fillBacklog(cq.entries)
	if len(cq.backlog.done) > before {
		cq.notify()
	}
	if _, awaited := cq.backlog.markers[marker]; !awaited {
		return true, nil
	}
	return false, cq.pollError(err)
}

// fillBacklog polls until the device's queue is empty or the backlog has grown by count.
func (cq *CQ) fillBacklog(count int) error {
	b := &cq.backlog
	done, at := make([]Completion, 64), make([]Ticks, 64)
	wanted := at
	if !cq.timestamps {
		wanted = nil
	}
	for goal := len(b.done) + count; len(b.done) < goal; {
		n, err := cq.pollDriver(done, wanted)
		if n <= 0 {
			return err
		}
		n = b.dropMarkers(done[:n], at)
		b.done, b.at = append(b.done, done[:n]...), append(b.at, at[:n]...)
		cq.detour = true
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
		cq.detour, *b = false, backlog{}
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
		if _, marker := b.markers[c.ID]; marker && c.Status() != StatusSuccess {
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
