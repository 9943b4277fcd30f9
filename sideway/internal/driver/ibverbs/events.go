//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// This file delivers asynchronous events and completion events. The device and each completion
// channel have a goroutine that reads their events, acknowledges them at once, and calls the
// callback of the object that they concern. So destroying an object never waits for its user.

// #include "verbs.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// owner is the context value that we give a CQ, QP or SRQ, by which its events find their
// callback. None is used twice, so a late event cannot reach a newer object.
type owner = C.uintptr_t

var lastOwner atomic.Uint64

// newOwner returns a value with its top bit set. A vendor library that shares the context uses
// pointers as context values, and no pointer has that bit.
func newOwner() owner { return owner(lastOwner.Add(1) | 1<<63) }

// callbacks finds the function that an object's events go to.
type callbacks[F func() | func(driver.EventType)] struct {
	mu      sync.RWMutex
	byOwner map[owner]F
}

func (c *callbacks[F]) add(o owner, f F) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byOwner == nil {
		c.byOwner = make(map[owner]F)
	}
	c.byOwner[o] = f
}

func (c *callbacks[F]) remove(o owner) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byOwner, o)
}

func (c *callbacks[F]) find(o owner) F {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byOwner[o]
}

// errnoUnlessEmpty is errnoOf for the read that ended a loop, where EAGAIN only means that no event is left.
func errnoUnlessEmpty(status C.int) error {
	if syscall.Errno(status) == syscall.EAGAIN {
		return nil
	}
	return errnoOf(status)
}

// watchEvents starts delivering async events.
func (d *device) watchEvents(onEvent func(driver.EventType, uint8)) (err error) {
	var event C.struct_sw_event
	toDevice := func(kind driver.EventType, port uint8) {
		if kind == driver.EventDeviceFatal && d.fatal.Swap(true) {
			return
		}
		if onEvent != nil {
			onEvent(kind, port)
		}
	}
	drain := func() error {
		for {
			status := C.sw_next_event(d.context, &event)
			if status != 0 {
				return errnoUnlessEmpty(status)
			}
			kind := driver.EventType(event.kind)
			if concernsDevice(kind) {
				toDevice(kind, uint8(event.port))
			} else if callback := d.listeners.find(event.owner); callback != nil {
				callback(kind)
			}
		}
	}
	d.watcher, err = watch(&d.context.async_fd, drain, func() { toDevice(driver.EventDeviceFatal, 0) })
	return err
}

func concernsDevice(kind driver.EventType) bool {
	switch kind {
	case driver.EventDeviceFatal, driver.EventPortActive, driver.EventPortError, driver.EventLIDChange,
		driver.EventPKeyChange, driver.EventSMChange, driver.EventClientReregister, driver.EventGIDChange:
		return true
	default:
		return false
	}
}

type channel struct {
	device    *device
	raw       *C.struct_sw_ibv_comp_channel
	watcher   *watcher
	listeners callbacks[func()]
	pending   C.struct_sw_notifications
}

func (d *device) CreateChannel() (driver.Channel, error) {
	raw, err := C.sw_create_channel(d.context)
	if raw == nil {
		return nil, refusal(err)
	}
	c := &channel{device: d, raw: raw}
	// A failed read needs no callback here: the device is gone then, and its own watcher reports that.
	c.watcher, err = watch(&raw.fd, c.drain, nil)
	if err != nil {
		C.sw_destroy_channel(raw)
		return nil, err
	}
	return c, nil
}

func (c *channel) drain() error {
	for {
		status := C.sw_next_notifications(addressOf(c.raw), &c.pending)
		for _, o := range c.pending.owners[:c.pending.count] {
			notify := c.listeners.find(o)
			if notify != nil {
				notify()
			}
		}
		if status != 0 {
			return errnoUnlessEmpty(status)
		}
	}
}

func (c *channel) Raw() unsafe.Pointer { return unsafe.Pointer(c.raw) }

func (c *channel) Close() error {
	// Our own CQs are closed by now. A count that remains is a CQ that a vendor library made, or
	// one that the kernel freed when the device was removed.
	if c.raw.refcnt != 0 && !c.device.removed() {
		return syscall.EBUSY
	}
	c.watcher.stop()
	c.raw.refcnt = 0
	return errnoOf(C.sw_destroy_channel(c.raw))
}
