//go:build !(cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64))

package ibverbs

import (
	"runtime"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// CM is the kernel's connection manager, which this build cannot reach.
type CM struct{}

// NewID fails: this build has no core.
func (CM) NewID(driver.PortSpace, func(driver.CMEvent)) (driver.CMID, error) {
	return nil, notBuilt(runtime.GOOS, runtime.GOARCH)
}
