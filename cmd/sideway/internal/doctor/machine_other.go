//go:build !linux

package doctor

import (
	"runtime"

	"github.com/rdma/rdma/sideway"
)

// KernelDevices names the devices that the kernel has. Only Linux has any.
func KernelDevices() []string { return nil }

func (e *exam) machine(error) (loaded bool) {
	e.add(Fail, "kernel", "use Linux, or develop on the software device with "+sideway.DeviceEnv+"="+sideway.SoftDevice,
		"real devices are not supported on %s", runtime.GOOS)
	return false
}

func (e *exam) reachable([]sideway.DeviceInfo, bool) bool { return false }

func (e *exam) lockedMemory(*sideway.Device) {}

func softRoCEParent(string) string { return "" }
