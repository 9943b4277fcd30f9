package transfer

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// numaNodeOf returns the NUMA node of pinned memory, going by some pages that are spread over it.
// It is -1 if they differ, or if the kernel does not tell, as in many containers.
func numaNodeOf(p []byte) int {
	const (
		samples       = 17    // a prime, so that they do not keep step with interleaved pages
		nodeOfAddress = 1 | 2 // MPOL_F_NODE | MPOL_F_ADDR
	)
	var first int32
	for i := range samples {
		var node int32
		page := &p[len(p)/samples*i]
		_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&node)), 0, 0, uintptr(unsafe.Pointer(page)), nodeOfAddress, 0)
		if errno != 0 || i > 0 && node != first {
			return -1
		}
		first = node
	}
	return int(first)
}
