package sidewaytest

import (
	"os"
	"reflect"
	"sync"
	"testing"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

// Shape describes a software device. Each field that is left zero is as in the
// Profile or, without one, as on soft0. The name, GUID and addresses are the device's own.
type Shape struct {
	Name    string
	Profile Profile
	// Lenient turns off the checks of buffers that the package's overview lists. A benchmark never has them.
	Lenient bool
	// Limits replace the default limits. A field that is zero keeps its default.
	Limits sideway.Limits
	// Features can take away atomics, memory windows, atomic write, flush and SRQ resize; nil gives them all.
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
	// SpeedMbps is as for [Device.SetSpeed].
	SpeedMbps int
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
	if reflect.ValueOf(shape).IsZero() {
		shape.Profile = Profile(os.Getenv(ProfileEnv))
	}
	inner := soft.Shape{
		Profile:       soft.Profile(shape.Profile),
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
	d := &Device{Device: openSoft(t, device, shape.Lenient), soft: device, calls: map[Call]int{}, faults: map[Call][]error{}}
	device.Intercept(d.intercept)
	t.Cleanup(func() {
		device.Intercept(nil)
		check(t, d.Close())
	})
	return d
}
