package sideway

import (
	"cmp"
	"container/list"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
)

// CQ is a completion queue. All its methods may be called concurrently; each completion
// goes to one caller.
type CQ struct {
	// What a poll uses comes first; see poll.go.
	mu       fastsync.Mutex // held across each poll, so that Close cannot destroy the queue meanwhile
	poller   driver.Poller
	slow     bool // polls take the slow path
	direct   bool // the CQ is on the direct path, and poller is &rings
	rings    mlx5.CQ
	closed   bool
	rawTaken bool // Raw has been called, so other code may poll the CQ
	failure  atomic.Pointer[error]
	backlog  backlog
	watched  driver.Table[QP] // the QPs that must see their completions, by QP number

	// The size; see cq_size.go.
	entries      int
	extraEntries int // the device's queue has this many more, for split reads
	reserved     reservedEntries

	drv driver.CQ

	waiters       waitQueue
	onNotify      func()
	pollTimer     *time.Timer        // stands in for the completion event on a device that has none
	channel       *CompletionChannel // nil if the CQ is on the device's default channel
	channelEntry  *list.Element      // the CQ's place in channel.cqs; guarded by channel.mu
	timestamps    bool
	solicitedOnly bool
	dev           *Device
	obj           object
}

// Ticks is a reading of a device's clock, which runs at DeviceAttributes.ClockKHz.
type Ticks uint64

const (
	defaultCQEntries = 256
	// pollInterval is how often a waiter polls a CQ that cannot announce its completions.
	pollInterval = time.Millisecond
)

// CQBuilder describes a completion queue. It is a value: each setter returns a changed
// copy, and a wrong value is reported by Build.
type CQBuilder struct {
	dev           *Device
	entries       int
	channel       *CompletionChannel
	vector        int
	extended      bool
	timestamps    bool
	solicitedOnly bool
	onNotify      func()
	direct        directChoice
	bad           problems
}

// CQBuilder starts a completion queue of 256 entries.
func (d *Device) CQBuilder() CQBuilder { return CQBuilder{dev: d} }

// Entries sets how many completions the CQ holds at least. It needs one for each request
// that its QPs can have outstanding.
func (b CQBuilder) Entries(n int) CQBuilder {
	b.entries = n
	b.bad = b.bad.atLeast("Entries", n, 1)
	return b
}

// Channel puts the CQ on a channel, whose Wait serves many CQs at once.
func (b CQBuilder) Channel(ch *CompletionChannel) CQBuilder {
	switch {
	case ch == nil:
		b.bad = b.bad.withf("Channel is nil; leave it out if none is wanted")
	case ch.dev != b.dev:
		b.bad = b.bad.with(foreign("Channel"))
	}
	b.channel = ch
	return b
}

func foreign(setter string) error {
	return fmt.Errorf("%s was made on another Device; objects work together only within one Open", setter)
}

// CompletionVector chooses the interrupt that announces completions, and so the CPU that
// takes it: from 0, the default, to below Limits.CompletionVectors.
func (b CQBuilder) CompletionVector(vector int) CQBuilder {
	b.vector = vector
	b.bad = b.bad.atLeast("CompletionVector", vector, 0)
	return b
}

// Extended polls through ibv_start_poll rather than ibv_poll_cq. The API stays the same.
func (b CQBuilder) Extended(on bool) CQBuilder {
	b.extended = on
	return b
}

// Timestamps records the device's clock with each completion, for CQ.PollTimestamps. It
// implies Extended. Where the device cannot, Build's error matches errors.ErrUnsupported.
func (b CQBuilder) Timestamps(on bool) CQBuilder {
	b.timestamps = on
	return b
}

// SolicitedOnly lets a Wait that has gone to sleep wake only for a failure, or for a
// receive whose sender marked it with Request.Solicited.
func (b CQBuilder) SolicitedOnly(on bool) CQBuilder {
	b.solicitedOnly = on
	return b
}

// OnNotify serves an event loop that polls for itself. The function is called for the first
// completion after CQ.Arm, when the CQ fails or is closed, and at times for no reason. It may
// run on any goroutine, even inside a post or poll, so it must neither block nor use the device.
func (b CQBuilder) OnNotify(f func()) CQBuilder {
	b.onNotify = f
	return b
}

// Direct chooses the data path of the CQ, and of the queues that complete on it, whatever
// $SIDEWAY_DIRECT says. With true they use mlx5's rings straight from Go; where that cannot be
// had, Build gives the reason, and its error matches errors.ErrUnsupported. See DirectPath.
func (b CQBuilder) Direct(on bool) CQBuilder {
	b.direct = chooseDirect(on)
	return b
}

// Build makes the CQ, or reports every problem with the builder.
func (b CQBuilder) Build() (*CQ, error) {
	const op = "create CQ"
	dev := b.dev
	if dev == nil {
		return nil, refusef(op, "the builder has no device; start from Device.CQBuilder")
	}
	if err := dev.obj.enter(op); err != nil {
		return nil, err
	}
	defer dev.obj.leave()
	b.entries = cmp.Or(b.entries, min(defaultCQEntries, dev.attrs.Limits.MaxCQEntries))
	bad := b.check()
	if len(bad) > 0 {
		return nil, refuse(op, bad)
	}
	direct, err := b.direct.resolve(dev)
	if err != nil {
		return nil, refuse(op, err)
	}
	ch := b.channel
	if ch == nil {
		ch, err = dev.defaultChannel()
		if err != nil {
			return nil, err
		}
	}
	if err := ch.obj.enter(op); err != nil {
		return nil, err
	}
	defer ch.obj.leave()

	cq := &CQ{dev: dev, channel: b.channel, timestamps: b.timestamps, solicitedOnly: b.solicitedOnly, onNotify: b.onNotify}
	cq.waiters.init()
	cfg := driver.CQConfig{
		Entries:    dev.withRoomForRounding(b.entries),
		Channel:    ch.drv,
		Vector:     b.vector,
		Extended:   b.extended || b.timestamps,
		Timestamps: b.timestamps,
		Notify:     cq.onCompletionEvent,
		OnEvent:    cq.onEvent,
	}
	drv, err := dev.drv.CreateCQ(cfg)
	if dev.quirks.MayLackChannels && errors.Is(err, syscall.EOPNOTSUPP) {
		cfg.Channel = nil
		drv, err = dev.drv.CreateCQ(cfg)
		cq.pollTimer = time.AfterFunc(math.MaxInt64, cq.notify)
		cq.pollTimer.Stop()
	}
	if err != nil {
		sent := fmt.Sprintf("%d entries, vector %d, extended %t, timestamps %t", b.entries, b.vector, b.extended, b.timestamps)
		return nil, dev.failed(op, err, sent, lockedMemoryHints("the queue's memory"))
	}
	cq.drv = drv
	cq.poller = drv
	cq.entries = drv.Entries()
	if direct {
		if err := cq.takeOverRing(); err != nil {
			_ = drv.Close() // closing a CQ that was never used cannot fail
			if b.direct == directByEnv {
				return b.Direct(false).Build()
			}
			return nil, refuse(op, noDirectPath(dev, err))
		}
	}
	dev.obj.adopt(&cq.obj, kindCQ, drv, cq.destroy, &ch.obj)
	dev.cqs.Store(cq, struct{}{})
	if cq.channel != nil {
		cq.channel.add(cq)
	}
	return cq, nil
}

func (b CQBuilder) check() problems {
	attrs := &b.dev.attrs
	bad := b.bad.atMost("Entries", b.entries, attrs.Limits.MaxCQEntries, b.dev)
	bad = bad.atMost("CompletionVector", b.vector, max(attrs.Limits.CompletionVectors-1, 0), b.dev)
	if b.timestamps && !attrs.Features.Timestamps {
		bad = bad.with(b.dev.lacks("completion timestamps"))
	}
	return bad
}

// onEvent is called by the driver for the CQ's one asynchronous event, which is an overrun.
func (cq *CQ) onEvent(event driver.EventType) {
	cq.fail(fmt.Errorf("sideway: %w: make a larger one, with new QPs, or poll sooner", ErrOverrun))
	cq.dev.events.push(Event{Type: EventType(event), CQ: cq})
}

// fail makes each poll return an error once the CQ is empty, and wakes the waiters.
func (cq *CQ) fail(err error) {
	cq.failure.CompareAndSwap(nil, &err)
	cq.notify()
}

// Device returns the device that the CQ was made on.
func (cq *CQ) Device() *Device { return cq.dev }

// Raw returns the struct ibv_cq*, on the terms of Device.Raw. Other code may then poll
// the CQ, so its QPs stop counting their slots; see docs/verbs.md.
func (cq *CQ) Raw() (unsafe.Pointer, error) {
	raw, err := cq.object().raw()
	if err != nil {
		return nil, err
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.rawTaken = true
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
	if err := cq.dev.closeDriver(kindCQ, cq.drv); err != nil {
		return err
	}
	cq.closed = true
	cq.slow = true // only the slow path looks at closed
	cq.backlog = backlog{}
	cq.dev.cqs.Delete(cq)
	if cq.channel != nil {
		cq.channel.remove(cq)
	}
	cq.notify()
	return nil
}
