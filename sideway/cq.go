package sideway

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
)

// CQ is a completion queue. All its methods may be called concurrently; each completion
// goes to one caller.
type CQ struct {
	mu     fastsync.Mutex // held across each poll, so Close cannot pull the queue away
	poller driver.Poller
	// slow is set while a poll may have more to do than to call the poller; see cq_backlog.go.
	slow    bool
	direct  bool // the poller is rings
	rings   mlx5.CQ
	closed  bool
	exposed bool // Raw has been called, so others may poll it
	failure atomic.Pointer[error]
	backlog backlog
	watched driver.Table[QP] // the QPs that must see their completions, by QP number
	entries int
	hidden  int // entries that the device has beyond those, for split reads
	claims  claims
	drv     driver.CQ

	bell          bell
	onNotify      func()
	pollTimer     *time.Timer        // stands in for the notification on a device that has none
	channel       *CompletionChannel // nil on the device's own
	place         *list.Element      // guarded by channel.mu
	timestamps    bool
	solicitedOnly bool
	dev           *Device
	obj           object
}

// Ticks is a reading of a device's clock, which runs at DeviceAttributes.ClockKHz.
type Ticks uint64

var errNoRoom error = &RefusedError{Op: "poll", Err: errors.New("the slice for completions has length 0; make it with a length, not only a capacity")}

// Poll moves waiting completions to done, and returns their number. It never blocks.
// A request that failed is no error here: see Completion.Err. The error is for a CQ
// that is closed, or that has failed and given what it had.
func (cq *CQ) Poll(done []Completion) (int, error) {
	if !cq.mu.TryLock() {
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

func (cq *CQ) checkTimestamps(done []Completion, at []Ticks) error {
	switch {
	case !cq.timestamps:
		return refusef("poll", "the CQ records no timestamps; build it with Timestamps(true)")
	case len(at) < len(done):
		return refusef("poll", "there is room for %d completions but only %d timestamps", len(done), len(at))
	}
	return nil
}

func (cq *CQ) wait(ctx context.Context, done []Completion, at []Ticks) (int, error) {
	cq.bell.join()
	defer cq.bell.leave()
	for {
		if n, err := cq.pollOrArm(done, at); n > 0 || err != nil {
			return n, err
		}
		if err := cq.bell.sleep(ctx); err != nil {
			return 0, err
		}
	}
}

// pollOrArm returns completions, or else leaves the CQ empty and armed. The second poll
// finds what arrived between the first one and the arming, of which no event will tell.
func (cq *CQ) pollOrArm(done []Completion, at []Ticks) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if n, err := cq.pollLocked(done, at); n > 0 || err != nil {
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

func (cq *CQ) pollLocked(done []Completion, at []Ticks) (n int, err error) {
	switch {
	case cq.closed:
		return 0, &RefusedError{Op: "poll", Err: kindCQ.closed()}
	case len(done) == 0:
		return 0, errNoRoom
	case cq.slow:
		n, err = cq.pollSlowly(done, at)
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

// pollError is the error, if any, of a poll that found nothing.
func (cq *CQ) pollError(err error) error {
	if failure := cq.failure.Load(); failure != nil {
		return *failure
	}
	if err != nil {
		return cq.dev.failed("poll", err, "", nil)
	}
	return nil
}

// onCompletionEvent is called for each event that an arming brings.
func (cq *CQ) onCompletionEvent() {
	cq.rings.Notified()
	cq.notify()
}

// notify wakes whoever waits for this CQ.
func (cq *CQ) notify() {
	cq.bell.ring()
	if cq.channel != nil {
		cq.channel.markReady(cq)
	}
	if cq.onNotify != nil {
		cq.onNotify()
	}
}

func (cq *CQ) onEvent(event driver.EventType) {
	cq.fail(fmt.Errorf("sideway: %w: make a larger one, with new QPs, or poll sooner", ErrOverrun))
	cq.dev.events.push(Event{Type: EventType(event), CQ: cq})
}

func (cq *CQ) fail(err error) {
	cq.failure.CompareAndSwap(nil, &err)
	cq.notify()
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
	if entries > 0 && entries < cq.claims.total.asked {
		bad = bad.withf("its QPs can produce %d completions, more than %d", cq.claims.total.asked, entries)
	}
	if len(bad) > 0 {
		return refuse(op, bad)
	}
	entries = max(entries, cq.claims.total.granted)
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
	cq.hidden = granted - cq.entries
	return nil
}

// Device returns the device that the CQ was made on.
func (cq *CQ) Device() *Device { return cq.dev }

// Raw returns the struct ibv_cq*, on the terms of Device.Raw. Completions may then be polled
// behind our back, so the CQ's QPs give up what relies on seeing them all; see docs/verbs.md.
func (cq *CQ) Raw() (unsafe.Pointer, error) {
	raw, err := cq.object().raw()
	if err != nil {
		return nil, err
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.exposed = true
	for _, qp := range cq.watched.All() {
		qp.stopCounting()
	}
	return raw, nil
}

// Close frees the CQ and wakes its waiters. It is refused while a QP uses the CQ.
func (cq *CQ) Close() error { return cq.object().close() }

func (cq *CQ) destroy() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if err := cq.dev.closeDriver(kindCQ, cq.drv, nil); err != nil {
		return err
	}
	cq.closed, cq.slow, cq.backlog = true, true, backlog{}
	cq.dev.cqs.Delete(cq)
	if cq.channel != nil {
		cq.channel.remove(cq)
	}
	cq.notify()
	return nil
}
