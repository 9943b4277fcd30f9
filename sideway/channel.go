package sideway

import (
	"container/list"
	"context"
	"sync"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// CompletionChannel lets one goroutine wait on many CQs. CQ.Wait needs none: CQs that
// are given no channel share one that the device makes. All its methods may be called
// concurrently.
type CompletionChannel struct {
	obj     object
	dev     *Device
	drv     driver.Channel
	waiters waitQueue

	mu sync.Mutex
	// cqs lists every CQ of the channel, and the divider. The CQs before the divider may have completions, and
	// those after it are armed or being polled. Wait takes the first CQ and moves it to the back, and a
	// notification moves it to just before the divider. No move allocates.
	cqs     list.List
	divider *list.Element
	closed  bool
}

// CreateCompletionChannel makes a channel, to give to CQBuilder.Channel.
func (d *Device) CreateCompletionChannel() (*CompletionChannel, error) {
	return d.createChannel(kindChannel)
}

func (d *Device) defaultChannel() (*CompletionChannel, error) {
	d.channelMu.Lock()
	defer d.channelMu.Unlock()
	var err error
	if d.channel == nil {
		d.channel, err = d.createChannel(kindDefaultChannel)
	}
	return d.channel, err
}

func (d *Device) createChannel(k kind) (*CompletionChannel, error) {
	const op = "create completion channel"
	if err := d.object().enter(op); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	drv, err := d.drv.CreateChannel()
	if err != nil {
		return nil, d.failed(op, err, "", nil)
	}
	ch := &CompletionChannel{dev: d, drv: drv}
	ch.waiters.init()
	ch.divider = ch.cqs.PushBack(nil)
	d.obj.adopt(&ch.obj, k, drv, ch.destroy)
	return ch, nil
}

// Wait blocks until one of the channel's CQs has completions, moves them to done, and
// returns that CQ and their number. Busy CQs take turns. A CQ that has failed is
// returned with its error, and the others go on.
func (ch *CompletionChannel) Wait(ctx context.Context, done []Completion) (*CQ, int, error) {
	if len(done) == 0 {
		return nil, 0, errNoRoom
	}
	ch.waiters.join()
	defer ch.waiters.leave()
	for {
		cq, err := ch.nextReady()
		if err != nil {
			return nil, 0, err
		}
		if cq == nil {
			if err := ch.waiters.sleep(ctx); err != nil {
				return nil, 0, err
			}
			continue
		}
		n, err := cq.pollOrArm(done, nil)
		if n > 0 {
			ch.markReady(cq) // it is not armed, so it must be looked at again
		}
		if n > 0 || (err != nil && !errors.Is(err, ErrClosed)) {
			return cq, n, err
		}
	}
}

// nextReady returns the next CQ that may have completions, or nil if there is none.
func (ch *CompletionChannel) nextReady() (*CQ, error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.closed {
		return nil, &RefusedError{Op: "wait", Err: kindChannel.closed()}
	}
	first := ch.cqs.Front()
	if first == ch.divider {
		return nil, nil
	}
	ch.cqs.MoveToBack(first)
	return first.Value.(*CQ), nil
}

func (ch *CompletionChannel) markReady(cq *CQ) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if cq.channelEntry != nil {
		ch.cqs.MoveBefore(cq.channelEntry, ch.divider)
		ch.waiters.wake()
	}
}

func (ch *CompletionChannel) add(cq *CQ) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	cq.channelEntry = ch.cqs.InsertBefore(cq, ch.divider)
	ch.waiters.wake()
}

func (ch *CompletionChannel) remove(cq *CQ) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.cqs.Remove(cq.channelEntry)
	cq.channelEntry = nil
}

// Raw returns the struct ibv_comp_channel*, on the terms of Device.Raw. This package
// reads all its events.
func (ch *CompletionChannel) Raw() (unsafe.Pointer, error) { return ch.object().raw() }

// Close frees the channel and wakes its waiters. It is refused while a CQ uses the channel.
func (ch *CompletionChannel) Close() error { return ch.object().close() }

func (ch *CompletionChannel) destroy() error {
	if err := ch.dev.closeDriver(kindChannel, ch.drv); err != nil {
		return err
	}
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.closed = true
	ch.waiters.wake()
	return nil
}
