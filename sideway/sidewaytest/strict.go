package sidewaytest

import (
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

// openSoft opens a software device so that its user's mistakes fail the test. A benchmark
// gets it without those checks, which would be most of what it measures.
func openSoft(t testing.TB, device *soft.Device, lenient bool) *sideway.Device {
	t.Helper()
	open := device.Strict(func(m soft.Misuse) {
		t.Errorf("sidewaytest: %s; it was posted at%s", m.What, origin(m.Callers))
	})
	if _, isBenchmark := t.(*testing.B); isBenchmark || lenient {
		open = device.Open
	}
	opened, err := bridge.Open(device.Info().Name, open)
	check(t, err)
	return opened.(*sideway.Device)
}
