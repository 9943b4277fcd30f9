//go:build !linux

package doctor

import (
	"runtime"

	"github.com/rdma/rdma/sideway"
)

// KernelDevices names the devices that the kernel has. Only Linux has any.
func KernelDevices() []string { return nil }

func (c *checker) checkMachine(error) (loaded bool) {
	c.add(Fail, "kernel", "use Linux, or develop on the software device with "+sideway.DeviceEnv+"="+sideway.SoftDevice,
		"real devices are not supported on %s", runtime.GOOS)
	return false
}

func (c *checker) checkAccess([]sideway.DeviceInfo, bool) bool { return false }

func (c *checker) checkLockedMemory(*sideway.Device) {}

func softRoCEParent(string) string { return "" }
