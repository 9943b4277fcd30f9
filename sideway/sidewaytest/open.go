package sidewaytest

import (
	"os"
	"strings"
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

// Open opens the device that $SIDEWAY_DEVICE names, or else the software device, which is
// then strict. sideway.Open gives the same device without the checks.
func Open(t testing.TB) *sideway.Device {
	t.Helper()
	dev := open(t)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev
}

// open is Open for a caller that closes the device itself.
func open(t testing.TB) *sideway.Device {
	t.Helper()
	name := strings.TrimSpace(os.Getenv(sideway.DeviceEnv))
	if name == "" || strings.EqualFold(name, sideway.SoftDevice) {
		return openSoft(t, soft.Default(), false)
	}
	dev, err := sideway.Open(name)
	check(t, err)
	return dev
}

// openSoft opens a software device, so that misuse of its buffers fails the test. A benchmark gets the device
// without those checks, which would be most of what it measured.
func openSoft(t testing.TB, device *soft.Device, lenient bool) *sideway.Device {
	t.Helper()
	open := device.Strict(func(m soft.Misuse) {
		t.Errorf("sidewaytest: %s; it was posted at%s", m.What, origin(m.Callers))
	})
	_, isBenchmark := t.(*testing.B)
	if isBenchmark || lenient {
		open = device.Open
	}
	opened, err := bridge.Open(device.Info().Name, open)
	check(t, err)
	return opened.(*sideway.Device)
}
