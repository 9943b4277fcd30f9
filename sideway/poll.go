package sideway

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"unsafe"
)

// This file is the way of a completion, from the device to the caller:
//
//  1. Poll locks the CQ, and has its driver.Poller write completions straight into the caller's
//     slice. Nothing else looks at them.
//  2. While CQ.slow is set, Poll takes the slow path instead. It first returns the backlog, and then
//     polls the device and filters what it gets. The reasons for that are below.
//  3. Wait polls, arms the CQ, polls again, and then parks. The driver's event goroutine calls
//     onCompletionEvent, which wakes it.
//
// A CQ is on the slow path while any of these holds:
//
//   - One of its QPs is watched. Such a QP must see each of its completions before the caller does,
//     because its slots are counted (slots.go) or a window was bound through it (mw.go).
//   - The library waits for a marker, which is a request of its own whose completion no caller may
//     see. Drain posts those (qp_drain.go).
//   - The library has had to empty the device's queue, and the completions wait in the backlog.
//
// Locking: CQ.mu is held across each poll, and guards the backlog and the watched QPs. It is not
// held while a goroutine is parked. queue.go has the order of all the locks.

// Stage 1: polling.

var errNoRoom error = &RefusedError{Op: "poll", Err: errors.New("the slice for completions has length 0; make it with a length, not only a capacity")}

// Poll moves waiting completions to done, and returns their number. It never blocks.
// A request that failed is no error here: see Completion.Err. The error is for a CQ
// that is closed, or that has failed and given what it had.
func (cq *CQ) Poll(done []Completion) (int, error) {
	if !cq.mu.TryLock() { // unlike Lock, this is inlined
		cq.mu.Lock()
	}
	if cq.slow || len(done) == 0 {
		n, err := cq.pollLocked(done, nil)
		cq.mu.Unlock()
		return n, err
	}
	var n int
	var err error
	switch {
	case !cq.direct:
		n, err = cq.poller.Poll(rawCompletions(done))
	case !cq.rings.IsEmpty():
		n, err = cq.rings.Poll(rawCompletions(done))
	}
	cq.mu.Unlock()
	if n > 0 || (err == nil && cq.failure.Load() == nil) {
		return n, nil
	}
	return 0, cq.pollError(err)
}

// PollTimestamps is Poll on a CQ built with Timestamps: at[i] is when done[i] completed.
func (cq *CQ) PollTimestamps(done []Completion, at []Ticks) (int, error) {
	if err := cq.checkTimestamps(done, at); err != nil {
		return 0, err
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.pollLocked(done, at)
}

func (cq *CQ) checkTimestamps(done []Completion, at []Ticks) error {
	switch {
	case !cq.timestamps:
		return refusef("poll", "the CQ records no timestamps; build it with Timestamps(true)")
	case len(at) < len(done):
		return refusef("poll", "there is room for %d completions but only %d timestamps", len(done), len(at))
	}
	return nil
}

// pollLocked is a poll in any state of the CQ, with timestamps if at is not nil. The caller holds cq.mu.
func (cq *CQ) pollLocked(done []Completion, at []Ticks) (n int, err error) {
	switch {
	case cq.closed:
		return 0, &RefusedError{Op: "poll", Err: kindCQ.closed()}
	case len(done) == 0:
		return 0, errNoRoom
	case cq.slow:
		n, err = cq.pollSlow(done, at)
	default:
		n, err = cq.pollDriver(done, at)
	}
	if n > 0 {
		return n, nil
	}
	return 0, cq.pollError(err)
}

func (cq *CQ) pollDriver(done []Completion, at []Ticks) (int, error) {
	if at == nil {
		return cq.poller.Poll(rawCompletions(done))
	}
	return cq.poller.PollTimestamps(rawCompletions(done), unsafe.Slice((*uint64)(&at[0]), len(done)))
}

// pollError returns the error, if any, of a poll that found no completion. err is the driver's.
func (cq *CQ) pollError(err error) error {
	failure := cq.failure.Load()
	if failure != nil {
		return *failure
	}
	if err != nil {
		return cq.dev.failed("poll", err, "", nil)
	}
	return nil
}

// Stage 2: the slow path.

// backlog holds the completions that were taken from the device, and not given to a caller yet.
type backlog struct {
	done    []Completion
	at      []Ticks        // the timestamps of done
	next    int            // the index of the oldest completion that is still to be given
	markers map[uint64]*QP // the ids of the markers that have not completed, and their QPs
}

// pollSlow returns completions from the backlog if there are any, and else from the device.
// It puts the CQ back on the fast path once no reason for the slow one is left.
func (cq *CQ) pollSlow(done []Completion, at []Ticks) (int, error) {
	b := &cq.backlog
	if len(b.done) > 0 {
		n := copy(done, b.done[b.next:])
		copy(at, b.at[b.next:][:n])
		b.next += n
		// Moving the rest to the front only once half has been given keeps the total cost linear.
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
		kept = qp.send.slots.completeSuccesses(done)
	}
	for i := kept; i < len(done); i++ {
		c := &done[i]
		if qp == nil || qp.num != c.QPNum() {
			qp = cq.watched.Get(c.raw.QPNum)
		}
		if qp != nil && !qp.onCompletion(c) {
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

// onCompletion shows a watched QP one of its completions, and reports whether that is for the caller.
func (qp *QP) onCompletion(c *Completion) bool {
	if qp.send.slots != nil && qp.send.slots.owns(c) {
		return qp.send.slots.complete(c)
	}
	if qp.recv.slots != nil {
		qp.recv.slots.free()
	}
	key, invalidated := c.Invalidated()
	if invalidated {
		qp.invalidatedByPeer(key)
	}
	return true
}

// watch makes the CQ show a QP each of its completions.
func (cq *CQ) watch(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.watched.Put(uint32(qp.num), qp)
	cq.slow = true
	if cq.rawTaken {
		qp.stopCounting()
	}
}

// unwatch undoes watch.
func (cq *CQ) unwatch(qp *QP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.watched.Delete(uint32(qp.num), qp)
}

// expectMarker returns the id for a marker of a QP. Its completion will be hidden from callers.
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

// forgetMarker undoes expectMarker, for a marker that was not posted after all.
func (cq *CQ) forgetMarker(id uint64) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	delete(cq.backlog.markers, id)
}

// saveCompletions follows the RESET or Close of a QP. If the QP is watched or has markers, the
// completions that it has left in the device's queue move to the backlog now. Later they could not
// be told from those of its next epoch, or of a new QP with the same number.
func (cq *CQ) saveCompletions(qp *QP) {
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

// pollIntoBacklog empties the device's queue into the backlog. It returns the error that an empty poll would.
func (cq *CQ) pollIntoBacklog() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.closed {
		return kindCQ.closed()
	}
	return cq.pollError(cq.fillBacklog())
}

// fillBacklog polls until the device's queue is empty. So that a busy CQ cannot keep it for ever, it
// also stops after as many completions as that queue holds. The caller holds cq.mu.
func (cq *CQ) fillBacklog() error {
	const step = 16
	b := &cq.backlog
	before := len(b.done)
	limit := before + cq.entries + cq.extraEntries
	var err error
	for len(b.done) < limit {
		have := len(b.done)
		b.done, b.at = slices.Grow(b.done, step), slices.Grow(b.at, step)
		var at []Ticks
		if cq.timestamps {
			at = b.at[have : have+step]
		}
		var n int
		n, err = cq.pollAndFilter(b.done[have:have+step], at)
		if n == 0 {
			break
		}
		b.done, b.at = b.done[:have+n], b.at[:have+n]
	}
	if len(b.done) > before {
		cq.slow = true
		cq.notify()
	}
	return err
}

// Stage 3: waiting.

// Wait is Poll that blocks until there is a completion, the context ends, or the CQ is
// closed or fails. It parks the goroutine, and holds no thread.
//
// When the context ends, requests stay posted and their buffers are still the device's:
// wait again, or Drain or Close the QP, before reusing them.
func (cq *CQ) Wait(ctx context.Context, done []Completion) (int, error) {
	return cq.wait(ctx, done, nil)
}

// WaitTimestamps is Wait with the timestamps of PollTimestamps.
func (cq *CQ) WaitTimestamps(ctx context.Context, done []Completion, at []Ticks) (int, error) {
	if err := cq.checkTimestamps(done, at); err != nil {
		return 0, err
	}
	return cq.wait(ctx, done, at)
}

func (cq *CQ) wait(ctx context.Context, done []Completion, at []Ticks) (int, error) {
	cq.waiters.join()
	defer cq.waiters.leave()
	for {
		n, err := cq.pollOrArm(done, at)
		if n > 0 || err != nil {
			return n, err
		}
		if err := cq.waiters.sleep(ctx); err != nil {
			return 0, err
		}
	}
}

// pollOrArm returns completions, or else leaves the CQ empty and armed. The second poll
// finds what arrived between the first one and the arming, of which no event will tell.
func (cq *CQ) pollOrArm(done []Completion, at []Ticks) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	n, err := cq.pollLocked(done, at)
	if n > 0 || err != nil {
		return n, err
	}
	if err := cq.armLocked(); err != nil {
		return 0, err
	}
	return cq.pollLocked(done, at)
}

// Arm asks for one call of the function given to CQBuilder.OnNotify, at the next completion.
// Those that are in the CQ already bring none, so poll after arming. Wait needs no Arm.
func (cq *CQ) Arm() error {
	if cq == nil || cq.dev == nil {
		return refuse("arm CQ", errUnmade)
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.closed {
		return &RefusedError{Op: "arm CQ", Err: kindCQ.closed()}
	}
	return cq.armLocked()
}

func (cq *CQ) armLocked() error {
	if cq.pollTimer != nil {
		cq.pollTimer.Reset(pollInterval)
		return nil
	}
	if err := cq.poller.Arm(cq.solicitedOnly); err != nil {
		return cq.dev.failed("arm CQ", err, "", nil)
	}
	return nil
}

// onCompletionEvent is called by the driver for each completion event, of which each arming brings one.
func (cq *CQ) onCompletionEvent() {
	cq.rings.Notified()
	cq.notify()
}

// notify wakes whoever waits for this CQ.
func (cq *CQ) notify() {
	cq.waiters.wake()
	if cq.channel != nil {
		cq.channel.markReady(cq)
	}
	if cq.onNotify != nil {
		cq.onNotify()
	}
}
