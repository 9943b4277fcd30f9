// Package bridge lets the packages above sideway reach what it does not export, such as the driver
// behind a Device. It holds function variables, which package sideway sets in its init (sideway/bridge.go).
// Since sideway imports this package, the types here are interfaces that stand for those of sideway.
package bridge

import (
	"context"
	"reflect"
	"sync"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/iwarp"
)

// Device is always a *sideway.Device, which this package cannot name.
type Device interface {
	Name() string
	Close() error
}

// QP is always a *sideway.QP.
type QP interface {
	Close() error
}

// Handle stops a QP, unless that has been through RESET since the handle was made.
type Handle interface {
	ToErr() error
	Drain(context.Context) error
}

// Object is something that is still open on a device.
type Object struct {
	Kind    string
	Callers []uintptr // where it was made; nil unless the device was tracked by then
}

var (
	// Open opens a driver's device as a *sideway.Device.
	Open func(name string, open driver.Opener) (Device, error)
	// DriverOf returns the driver behind a device.
	DriverOf func(Device) driver.Device
	// QuirksOf returns the quirks of a device.
	QuirksOf func(Device) driver.Quirks
	// InlineUpTo returns wish, or less if an RC QP of the device cannot have that much inline
	// data. It makes trial QPs only until it knows the answer, which the device remembers.
	InlineUpTo func(dev Device, wish int) (int, error)
	// Use calls f with the driver behind a device, whose Close waits until f returns.
	// It fails if the device is closed already.
	Use func(dev Device, f func(driver.Device) error) error
	// UseQP is Use for the driver behind a *sideway.QP.
	UseQP func(qp QP, f func(driver.QP) error) error
	// IsReset reports whether a *sideway.QP is open and in RESET. It does not ask the device, since
	// a QP cannot leave that state by itself.
	IsReset func(QP) bool
	// HandleOf returns a handle of a *sideway.QP as it is now.
	HandleOf func(QP) Handle
	// AwaitSends waits until the signaled sends of a *sideway.QP have completed, or the context ends.
	// Their completions can be polled as usual. The device must have the quirk AnswersLate.
	AwaitSends func(context.Context, QP)
	// WriteUnseen writes part of a *sideway.MR to the peer of a *sideway.QP, and waits until that has
	// completed or the QP has stopped. No poll of the CQ shows the completion.
	WriteUnseen func(ctx context.Context, qp QP, from MR, offset, length int, addr uint64, rkey uint32) error
	// Works reports whether a device is neither closed nor has had its fatal event.
	Works func(Device) bool
	// Attachments returns where the packages over sideway keep what they know of a device.
	// Use Attached.
	Attachments func(Device) *sync.Map
	// WatchEvents sets the one function that sees each event of a device or its ports, besides
	// Device.NextEvent. It must neither block nor use the device.
	WatchEvents func(dev Device, f func(event driver.EventType, port uint8))
	// LockedMemoryLimit returns how much memory the process may lock, unless nothing limits that.
	LockedMemoryLimit func() (bytes uint64, limited bool)
	// Track makes a device record where each later object is made.
	Track func(Device)
	// OpenObjects lists what callers have made on a device and not closed.
	OpenObjects func(Device) []Object
)

// CanProbe reports whether an empty read on a connected *sideway.QP is safe. On iWARP it is only
// if the peer also uses package cm.
func CanProbe(qp QP) bool {
	can := true
	err := UseQP(qp, func(drv driver.QP) error {
		prober, onIWARP := drv.(iwarp.Prober)
		if onIWARP {
			can = prober.HasProbe()
		}
		return nil
	})
	return can && err == nil
}

// Attached returns the device's one value of type T, which it makes on first use.
func Attached[T any](dev Device, create func() *T) *T {
	attachments := Attachments(dev)
	key := reflect.TypeFor[T]()
	once, ok := attachments.Load(key)
	if !ok {
		once, _ = attachments.LoadOrStore(key, sync.OnceValue(create))
	}
	return once.(func() *T)()
}
