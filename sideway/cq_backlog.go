package sideway

import (
	"math/rand/v2"
	"slices"
)

// This file is the slow path of a poll. A CQ takes it for three reasons:
//
//   - One of its QPs is watched: its slots are counted, or a window was bound through it.
//     Such a QP sees each of its completions before the caller does.
//   - A Drain waits for its marker requests, which no caller may see.
//   - The library has emptied the device's queue for its own ends. The completions that
//     it took wait in the backlog for the next poll.
//
// Everything here is guarded by CQ.mu.

// backlog holds the completions that were taken from the device and not given to a caller yet.
type backlog struct {
	done    []Completion
	at      []Ticks
	next    int            // the index of the oldest one
	markers map[uint64]*QP // the ids of the markers that have not completed, and their QPs
}

// watch makes the CQ show a QP each of its completions.
func (cq *CQ) watch(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.watched.Put(uint32(qp.num), qp)
	cq.slow = true
	if cq.exposed {
		qp.stopCounting()
	}
}

// settle follows the RESET or Close of a QP. The completions that it has left in the device's
// queue move to the backlog, while they can still be told apart from those of its next life.
func (cq *CQ) settle(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.watched.Get(uint32(qp.num)) == qp {
		_ = cq.fillBacklog() // a CQ that has failed says so at the next poll
	}
	// The markers of a Drain that gave up are in the CQ by now, or never will be.
	for id, owner := range cq.backlog.markers {
		if owner == qp {
			_ = cq.fillBacklog()
			delete(cq.backlog.markers, id)
		}
	}
}

// unwatch undoes watch.
func (cq *CQ) unwatch(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.watched.Delete(uint32(qp.num), qp)
}

// expectMarker returns an id whose completion no caller will be shown.
func (cq *CQ) expectMarker(qp *QP) uint64 {
	id := rand.Uint64()
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.backlog.markers == nil {
		cq.backlog.markers = map[uint64]*QP{}
	}
	cq.backlog.markers[id] = qp
	cq.slow = true
	return id
}

// awaitsMarker reports whether a marker has yet to complete.
func (cq *CQ) awaitsMarker(id uint64) bool {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.backlog.markers[id] != nil
}

// forgetMarker is for a marker that was not posted after all.
func (cq *CQ) forgetMarker(id uint64) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	delete(cq.backlog.markers, id)
}

// collect empties the device's queue into the backlog. It returns what an empty poll would.
func (cq *CQ) collect() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.closed {
		return kindCQ.closed()
	}
	return cq.pollError(cq.fillBacklog())
}

// fillBacklog polls until the device's queue is empty, or has given as much as it holds.
func (cq *CQ) fillBacklog() error {
	const step = 16
	b := &cq.backlog
	before := len(b.done)
	var err error
	for n := 1; n > 0 && len(b.done) < before+cq.entries+cq.hidden; {
		have := len(b.done)
		b.done, b.at = slices.Grow(b.done, step), slices.Grow(b.at, step)
		var at []Ticks
		if cq.timestamps {
			at = b.at[have : have+step]
		}
		n, err = cq.pollAndFilter(b.done[have:have+step], at)
		b.done, b.at = b.done[:have+n], b.at[:have+n]
	}
	if len(b.done) > before {
		cq.slow = true
		cq.notify()
	}
	return err
}

// pollSlowly gives the backlog first, and then polls the device.
func (cq *CQ) pollSlowly(done []Completion, at []Ticks) (int, error) {
	b := &cq.backlog
	if len(b.done) > 0 {
		n := copy(done, b.done[b.next:])
		copy(at, b.at[b.next:][:n])
		b.next += n
		if 2*b.next >= len(b.done) {
			b.done, b.at = slices.Delete(b.done, 0, b.next), slices.Delete(b.at, 0, b.next)
			b.next = 0
		}
		return n, nil
	}
	if len(b.markers) == 0 && cq.watched.Len() == 0 {
		*b = backlog{}
		cq.slow = false
	}
	return cq.pollAndFilter(done, at)
}

// pollAndFilter polls the device until it is empty, or has given a completion that is for the caller.
func (cq *CQ) pollAndFilter(done []Completion, at []Ticks) (int, error) {
	for {
		n, err := cq.pollDriver(done, at)
		if n <= 0 {
			return 0, err
		}
		kept := cq.filter(done[:n], at)
		if kept > 0 {
			return kept, nil
		}
	}
}

// filter shows completions to their QPs, removes those that are the library's own together
// with their timestamps, and returns how many are left.
func (cq *CQ) filter(done []Completion, at []Ticks) int {
	qp := cq.watched.Get(done[0].raw.QPNum)
	kept := 0
	if qp != nil && qp.send.slots != nil && len(cq.backlog.markers) == 0 {
		kept = qp.send.slots.completePlain(done)
	}
	for i := kept; i < len(done); i++ {
		c := &done[i]
		if qp == nil || qp.num != c.QPNum() {
			qp = cq.watched.Get(c.raw.QPNum)
		}
		if qp != nil && !qp.observe(c) {
			continue
		}
		if len(cq.backlog.markers) > 0 && cq.backlog.markers[c.ID] != nil {
			delete(cq.backlog.markers, c.ID)
			continue
		}
		if kept != i {
			done[kept] = *c
			if at != nil {
				at[kept] = at[i]
			}
		}
		kept++
	}
	return kept
}

// observe takes note of one of the QP's completions, and reports whether it is for the caller.
func (qp *QP) observe(c *Completion) bool {
	if slots := qp.send.slots; slots != nil && slots.owns(c) {
		return slots.complete(c)
	}
	if slots := qp.recv.slots; slots != nil {
		slots.free()
	}
	if key, invalidated := c.Invalidated(); invalidated {
		qp.invalidatedByPeer(key)
	}
	return true
}
