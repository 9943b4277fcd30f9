//go:build !(cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64))

package ibverbs

import (
	"net/netip"
	"runtime"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// List fails: this build has no core.
func List() ([]driver.DeviceInfo, error) {
	return nil, notBuilt(runtime.GOOS, runtime.GOARCH)
}

// Opener returns an Opener that fails: this build has no core.
func Opener(string) driver.Opener {
	return func(func(driver.EventType, uint8)) (driver.Device, error) {
		return nil, notBuilt(runtime.GOOS, runtime.GOARCH)
	}
}

// WhyUnlisted adds nothing to the error of List.
func WhyUnlisted(string) error { return nil }

// notBuilt says why the core was left out.
func notBuilt(goos, goarch string) error {
	if goos != "linux" {
		return missing("RDMA devices need Linux, and this program was built for %s", goos)
	}
	switch goarch {
	case "amd64", "arm64", "loong64", "mips64le", "ppc64le", "riscv64":
		return missing("this program was built without cgo: install gcc and rebuild with CGO_ENABLED=1")
	}
	return missing("RDMA devices need a 64-bit little-endian build, and this one is for %s", goarch)
}

// TCPPortTaken reports false: this build has no core, and so no use for TCP's ports.
func TCPPortTaken(netip.AddrPort) bool { return false }

// HasIWARP reports false: this build has no core.
func HasIWARP() (bool, error) { return false, nil }
