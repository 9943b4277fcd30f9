package sideway_test

import (
	"context"
	"os"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func residentPages(t *testing.T, p []byte) (count int) {
	pages := make([]byte, len(p)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	for _, page := range pages {
		count += int(page & 1)
	}
	return count
}

func TestLargePoolIsOffTheHeapAndGivesItsPagesBack(t *testing.T) {
	pd := must(sidewaytest.Open(t).AllocPD())
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	mr := must(pd.AllocMR(32<<20, sideway.LocalWrite))
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))

	mr.Bytes()[12345] = 1
	require.NotZero(t, residentPages(t, mr.Bytes()))
	require.NoError(t, mr.Close())
	require.Zero(t, residentPages(t, mr.Bytes()))
	require.Zero(t, mr.Bytes()[12345])
}

func TestMappedMemoryCanBeRegistered(t *testing.T) {
	a, b := setup{}.pair(t)
	mapped := must(unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	b.mr = must(b.pd.RegisterMR(mapped, sideway.LocalWrite))
	exchange(t, a, b)

	late := b.qp.Batch()
	late.Send(1, b.mr.Range(0, 8)).Inline()
	require.NoError(t, b.mr.Close())
	require.NoError(t, unix.Munmap(mapped))
	require.ErrorIs(t, late.Post(), sideway.ErrClosed)
}

func TestMissingHugePagesComeWithTheirRemedy(t *testing.T) {
	requireRefused(t, errOf(must(sidewaytest.Open(t).AllocPD()).AllocHugeMR(1<<(unsafe.Sizeof(0)*6-2), 0)), "vm.nr_hugepages")
}

// Waiters that spun, or polled on a timer, would burn CPU for good. The runtime's own
// housekeeping after so many allocations comes to an end.
func TestThousandWaitersHoldNoThreadsAndUseNoCPU(t *testing.T) {
	dev := sidewaytest.Open(t)
	threads := func() int { return len(must(os.ReadDir("/proc/self/task"))) }
	cpu := func() time.Duration {
		var used unix.Timespec
		require.NoError(t, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used))
		return time.Duration(used.Nano())
	}
	before := threads()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var waiters errgroup.Group
	for range 500 {
		cq := must(dev.CQBuilder().Entries(1).Build())
		for range 2 {
			waiters.Go(func() error { return errOf(cq.Wait(ctx, make([]sideway.Completion, 1))) })
		}
	}
	awaitSleepers(t, 1000)
	added := threads() - before
	require.Less(t, added, 10)

	runtime.GC()
	const window = 250 * time.Millisecond
	used := window
	for limit := patient(t); used > window/50; {
		require.NoError(t, limit.Err(), "the process still uses %v of CPU in %v", used, window)
		start := cpu()
		time.Sleep(window)
		used = cpu() - start
	}
	t.Logf("threads added: %d; CPU in %v: %v", added, window, used)
	cancel()
	require.ErrorIs(t, waiters.Wait(), context.Canceled)
}
