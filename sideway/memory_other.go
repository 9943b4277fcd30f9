//go:build !linux

package sideway

import (
	"errors"
	"fmt"
)

// maxHeapRegion keeps a wrong size from ending the process, as a failed make does.
const maxHeapRegion int64 = 16 << 30

func allocMemory(size int) (memory, error) {
	if int64(size) > maxHeapRegion {
		return memory{}, fmt.Errorf("the size is %d, but this system allows at most %d; use RegisterMR for more", size, maxHeapRegion)
	}
	return heapMemory(size), nil
}

// allocOffHeap uses the heap after all: only the software device runs here.
func allocOffHeap(size int) (memory, error) { return allocMemory(size) }

func allocHugeMemory(int) (memory, error) {
	return memory{}, fmt.Errorf("%w: huge pages need Linux; use AllocMR", errors.ErrUnsupported)
}

func lockedMemoryLimit() (bytes uint64, limited bool) { return 0, false }

func mayLockAnyAmount() bool { return false }
