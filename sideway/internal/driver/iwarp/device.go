// Package iwarp stands in front of the driver of an iWARP device, and makes it keep the promises
// that the verbs make on InfiniBand and RoCE. Other devices never meet this code.
//
//   - iWARP delivers the answer to a read as a remote write. So a read into memory that peers may
//     not write gets a key for just its bytes, until it completes (memory.go).
//   - Requests complete in order, and those that are posted in ERR are flushed, even where the
//     device's quirks say otherwise (queue.go).
//   - An empty read shows that the peer has all that was sent before it, on every device (probe.go).
//   - A new QP is in RESET, though the device calls that INIT. One whose connection has ended is
//     in ERR, whatever the device calls that (qp.go).
//
// Locks are taken in this order: the send queue's, the receive queue's, a CQ's, a PD's.
package iwarp

import (
	"errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// Device is an iWARP device. It cannot connect without its connection manager.
type Device interface {
	driver.Device
	driver.CMDevice
}

// Refusal is the error for a request that this package keeps from the device, which cannot do it.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Unwrap returns errors.ErrUnsupported.
func (Refusal) Unwrap() error { return errors.ErrUnsupported }

// Wrap returns the device to use in place of inner.
func Wrap(inner Device, quirks driver.Quirks) Device {
	d := &device{Device: inner, quirks: quirks}
	if quirks.RefusesOneRingOffset {
		// If this fails, the device is out of memory, and the caller's first queue says so.
		d.placeholder, _ = inner.CreateCQ(driver.CQConfig{Entries: placeholderEntries, OnEvent: func(driver.EventType) {}})
	}
	return d
}

// placeholderEntries is the size of a CQ whose ring, at 32 bytes an entry, covers the first MiB
// of the offsets by which rings are mapped. No other ring can then start at 0x90000.
const placeholderEntries = 1 << 15

type device struct {
	Device
	quirks      driver.Quirks
	placeholder driver.CQ // never used; see Quirks.RefusesOneRingOffset
}

func (d *device) Close() error {
	if d.placeholder != nil {
		_ = d.placeholder.Close() // closing the device frees it in any case
		d.placeholder = nil
	}
	return d.Device.Close()
}

func (d *device) AllocPD() (driver.PD, error) {
	inner, err := d.Device.AllocPD()
	if err != nil {
		return nil, err
	}
	return &pd{PD: inner, quirks: &d.quirks, unwritable: map[uint32]*mr{}}, nil
}

func (d *device) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	inner, err := d.Device.CreateCQ(config)
	if err != nil {
		return nil, err
	}
	return &cq{CQ: inner, quirks: &d.quirks, notify: config.Notify, timestamps: config.Timestamps, queues: map[uint64]*queue{}}, nil
}
