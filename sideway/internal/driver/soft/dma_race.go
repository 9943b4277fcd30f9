//go:build race

package soft

import (
	"runtime"
	"sync"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// The owner of memory that a peer reads or writes gets no completion to order its own
// accesses by, and may rightly poll that memory. So the race detector sees only the
// requester's side of these copies, where a buffer reused too early is a real fault.

func copyToTarget(target, src []byte) {
	runtime.RaceReadRange(unsafe.Pointer(unsafe.SliceData(src)), len(src))
	copyUnseen(target, src)
}

func copyFromTarget(dst, target []byte) {
	runtime.RaceWriteRange(unsafe.Pointer(unsafe.SliceData(dst)), len(dst))
	copyUnseen(dst, target)
}

// copyUnseen avoids copy, which reports to the race detector from any function.
//
//go:norace
//go:nocheckptr
func copyUnseen(dst, src []byte) {
	const word = 8
	n := min(len(dst), len(src))
	i := 0
	for ; i+word <= n; i += word {
		*(*uint64)(unsafe.Pointer(&dst[i])) = *(*uint64)(unsafe.Pointer(&src[i]))
	}
	for ; i < n; i++ {
		dst[i] = src[i]
	}
}

var atomics sync.Mutex

// applyAtomic avoids sync/atomic for the same reason. So, as on a NIC, it is atomic only
// among the device's own operations.
//
//go:norace
func applyAtomic(target *uint64, p *packet) (old uint64) {
	atomics.Lock()
	defer atomics.Unlock()
	old = *target
	switch {
	case p.op == driver.OpFetchAdd:
		*target += p.operand
	case old == p.operand:
		*target = p.swap
	}
	return old
}

// otherProcesses stands for what the detector cannot follow: a frame that comes in may
// answer any that went out. Package syscall does the same for sockets.
var otherProcesses byte

func frameSent()     { runtime.RaceReleaseMerge(unsafe.Pointer(&otherProcesses)) }
func frameReceived() { runtime.RaceAcquire(unsafe.Pointer(&otherProcesses)) }

// storeAtomically executes a peer's atomic write, unseen by the race detector.
//
//go:norace
func storeAtomically(target *uint64, value uint64) {
	atomics.Lock()
	defer atomics.Unlock()
	orderStores()
	*target = value
}
