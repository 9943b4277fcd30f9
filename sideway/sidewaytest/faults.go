package sidewaytest

import (
	"syscall"
	"time"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

// Call is a kind of call that reaches a device, once the library's own checks have passed.
type Call string

// The calls that can be counted and made to fail.
const (
	AllocPD         = Call(soft.CallAllocPD)
	RegisterMR      = Call(soft.CallRegisterMR) // AllocMR too
	AllocMW         = Call(soft.CallAllocMW)
	CreateAH        = Call(soft.CallCreateAH)
	CreateChannel   = Call(soft.CallCreateChannel)
	CreateCQ        = Call(soft.CallCreateCQ)
	ResizeCQ        = Call(soft.CallResizeCQ)
	CreateSRQ       = Call(soft.CallCreateSRQ)
	CreateQP        = Call(soft.CallCreateQP)
	ModifyQP        = Call(soft.CallModifyQP)
	QueryQP         = Call(soft.CallQueryQP)
	AttachMulticast = Call(soft.CallAttachMulticast)
	PostSend        = Call(soft.CallPostSend)
	PostRecv        = Call(soft.CallPostRecv)
	Poll            = Call(soft.CallPoll)
	Close           = Call(soft.CallClose) // of any object
)

// FailNext makes the next such call fail with errno, and do nothing. Calling it n times makes the next n
// calls fail.
func (d *Device) FailNext(call Call, errno syscall.Errno) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.faults[call] = append(d.faults[call], errno)
}

// Calls returns how many such calls have reached the device.
func (d *Device) Calls(call Call) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.calls[call]
}

// intercept counts a call, and returns the error that FailNext has set for it, if any.
func (d *Device) intercept(reached soft.Call) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	call := Call(reached)
	d.calls[call]++
	faults := d.faults[call]
	if len(faults) == 0 {
		return nil
	}
	d.faults[call] = faults[1:]
	return faults[0]
}

// SetLink takes a port's link down or up, with its event. While it is down, packets are lost.
func (d *Device) SetLink(port uint8, up bool) error { return d.soft.SetLink(port, up) }

// SetGIDs replaces a port's GID table, with its event, as a change of IP address does.
func (d *Device) SetGIDs(port uint8, table gid.Table) error { return d.soft.SetGIDs(port, table) }

// SetSilent makes the device look to its peers like a host that has died: nothing goes in or out, and no
// event tells of it. Their dials get no answer. Their sends end as StatusRetryExceeded, or on iWARP wait for
// ever.
func (d *Device) SetSilent(silent bool) { d.soft.SetSilent(silent) }

// SetLoss makes a port lose each packet, in or out, with the given probability. RC sends a lost packet again,
// and UC and UD lose the message. The same seed and the same sequence of posts lose the same packets. The
// connection manager's messages are never lost.
func (d *Device) SetLoss(port uint8, rate float64, seed uint64) error {
	return d.soft.SetLoss(port, rate, seed)
}

// SetDelay sets how long each packet takes to get in or out of a port. A message arrives after one delay, and
// on RC it completes after two. The connection manager's messages are not delayed.
func (d *Device) SetDelay(port uint8, delay time.Duration) error { return d.soft.SetDelay(port, delay) }

// SetSpeed limits the payload that a port carries in each direction, in megabits a second,
// and makes that its reported rate. Its queue pairs share it. 0 takes the limit away.
//
// The device waits on timers and leaves the processors idle. Since those are good to about
// a millisecond, it takes a few milliseconds' worth of posted data to fill the port.
func (d *Device) SetSpeed(port uint8, mbps int) error { return d.soft.SetSpeed(port, mbps) }

// Hold keeps the device from starting the sends that are posted to it, until release is called. Until then it
// does not read their buffers, and they do not complete.
func (d *Device) Hold() (release func()) { return d.soft.Hold() }

// Fail breaks the device for good, as a fatal error or its removal does. Waiters fail
// with ErrDeviceFailed, and only Close still works.
func (d *Device) Fail() { d.soft.Fail() }
