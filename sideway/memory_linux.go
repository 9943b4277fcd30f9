package sideway

import (
	"fmt"
	"math"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// mapThreshold is the size from which memory is mapped: on the heap, a large pool
	// would double the garbage collector's target.
	mapThreshold = 16 << 20
	// hugePage is asked for by size, as the system's default may be 1 GiB.
	hugePage = 2 << 20

	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
)

func allocMemory(size int) (memory, error) {
	if size < mapThreshold {
		return heapMemory(size), nil
	}
	return allocOffHeap(size)
}

func allocOffHeap(size int) (memory, error) {
	mem, err := mapMemory(size, uintptr(size), 0)
	if err != nil {
		return memory{}, fmt.Errorf("the system cannot give %d bytes: %w", size, err)
	}
	return mem, nil
}

func allocHugeMemory(size int) (memory, error) {
	pages := (uintptr(size) + hugePage - 1) / hugePage
	mem, err := mapMemory(size, pages*hugePage, unix.MAP_HUGETLB|unix.MAP_HUGE_2MB)
	if err != nil {
		return memory{}, fmt.Errorf("the system cannot give %d huge pages of 2 MiB: %w; reserve more with `sysctl vm.nr_hugepages`", pages, err)
	}
	mem.mapped = int(pages * hugePage)
	return mem, nil
}

func mapMemory(size int, length uintptr, flags int) (memory, error) {
	p, err := unix.MmapPtr(-1, 0, nil, length, readWrite, anonymous|flags)
	if err != nil {
		return memory{}, err
	}
	// Neither call can fail on a whole mapping of our own.
	return memory{
		bytes: unsafe.Slice((*byte)(p), size),
		// Mapping over the pages frees them, and keeps the addresses valid for old slices.
		retire: func() {
			_, _ = unix.MmapPtr(-1, 0, p, length, readWrite, anonymous|unix.MAP_FIXED|unix.MAP_NORESERVE)
		},
		discard: func() { _ = unix.MunmapPtr(p, length) },
	}, nil
}

func lockedMemoryLimit() (bytes uint64, limited bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur, err == nil && limit.Cur != math.MaxUint64
}

// mayLockAnyAmount reports whether the process has the capability that lifts the locked-memory limit.
func mayLockAnyAmount() bool {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return err == nil && capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && inFirstUserNamespace()
}

// inFirstUserNamespace reports whether capabilities count for the limit, as they do not in a
// rootless container. The kernel gives that namespace a fixed inode number.
var inFirstUserNamespace = sync.OnceValue(func() bool {
	const firstUserNamespace = 0xeffffffd // PROC_USER_INIT_INO
	var stat unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &stat) == nil && stat.Ino == firstUserNamespace
})
