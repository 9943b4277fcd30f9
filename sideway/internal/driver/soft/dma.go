//go:build !race

package soft

import (
	"sync/atomic"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// copyToTarget is copy, into memory that a peer's write names.
func copyToTarget(target, src []byte) { copy(target, src) }

// copyFromTarget is copy, out of memory that a peer's read names.
func copyFromTarget(dst, target []byte) { copy(dst, target) }

// applyAtomic executes a peer's atomic, and returns the old value.
func applyAtomic(target *uint64, p *packet) (old uint64) {
	if p.op == driver.OpFetchAdd {
		return atomic.AddUint64(target, p.operand) - p.operand
	}
	for {
		old = atomic.LoadUint64(target)
		if old != p.operand || atomic.CompareAndSwapUint64(target, old, p.swap) {
			return old
		}
	}
}

// frameSent and frameReceived matter only to the race detector.
func frameSent()     {}
func frameReceived() {}

// storeAtomically executes a peer's atomic write.
func storeAtomically(target *uint64, value uint64) { atomic.StoreUint64(target, value) }
