package sidewaytest

import (
	"sync"
	"testing"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

// Shape describes a software device. Each field that is left zero is as on soft0, but
// for the name, GUID and addresses, which are the device's own.
type Shape struct {
	Name string
	// Limits are taken field by field.
	Limits sideway.Limits
	// Features can take away atomics and memory windows; nil gives both.
	Features      *sideway.Features
	MaxInlineData int
	// Ports are numbered from 1. By default there is one RoCE v2 port.
	Ports []Port
}

// Port describes one port of a Shape.
type Port struct {
	InfiniBand     bool // rather than RoCE
	GRHRequired    bool
	Down           bool
	MTU            mtu.MTU // the active one
	LID            ah.LID
	MaxMessageSize int64
	// GIDs are the filled slots. Nil gives the default ones, and an empty table none.
	GIDs        gid.Table
	GIDTableLen int
	PKeys       []uint16
}

// Device is an open software device of a test's own, with faults on demand. Its queue
// pairs reach those of the other Devices in the process.
type Device struct {
	*sideway.Device
	soft *soft.Device

	mu     sync.Mutex
	calls  map[Call]int
	faults map[Call][]error
}

// NewDevice makes a software device and opens it.
func NewDevice(t testing.TB, shape Shape) *Device {
	t.Helper()
	inner := soft.Shape{
		Name:          shape.Name,
		Limits:        driver.Limits(shape.Limits),
		Features:      (*driver.Features)(shape.Features),
		MaxInlineData: shape.MaxInlineData,
	}
	for _, port := range shape.Ports {
		inner.Ports = append(inner.Ports, soft.PortShape(port))
	}
	device, err := soft.New(inner)
	check(t, err)
	opened, err := bridge.Open(shape.Name, device.Open)
	check(t, err)
	d := &Device{Device: opened.(*sideway.Device), soft: device, calls: map[Call]int{}, faults: map[Call][]error{}}
	device.Intercept(d.intercept)
	t.Cleanup(func() {
		device.Intercept(nil)
		check(t, d.Close())
	})
	return d
}
