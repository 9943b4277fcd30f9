//go:build rxe || model

package proptest_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// idleWaiter waits until a device has nothing left to do but wait for timers. Completions cannot show that,
// since a dropped datagram has none, and nor has the receiving end of a write.
type idleWaiter func() error

func newIdleWaiter(t *testing.T, s *testDevice) idleWaiter {
	if testbed.OnModel() {
		// The model does the work of every doorbell before it answers a command.
		return func() error {
			_, err := s.dev.QueryPort(1)
			return err
		}
	}
	oneProcessor(t)
	loadavg := must(os.Open("/proc/loadavg"))(t)
	t.Cleanup(func() { require.NoError(t, loadavg.Close()) })
	return func() error { return awaitIdleKernel(loadavg) }
}

// oneProcessor turns off all but one of the guest's processors until the test ends. On a busy host that is
// faster too, since no processor waits for another.
func oneProcessor(t *testing.T) {
	testbed.RequireVM(t)
	threads := runtime.GOMAXPROCS(1)
	t.Cleanup(func() { runtime.GOMAXPROCS(threads) })
	for _, online := range must(filepath.Glob("/sys/devices/system/cpu/cpu[1-9]*/online"))(t) {
		require.NoError(t, os.WriteFile(online, []byte("0"), 0))
		t.Cleanup(func() { require.NoError(t, os.WriteFile(online, []byte("1"), 0)) })
	}
	// Go's monitor thread sleeps for only 20 µs, so under emulation it would always be ready to run.
	// A larger timer slack makes its sleeps longer.
	for _, task := range must(os.ReadDir("/proc/self/task"))(t) {
		slack := filepath.Join("/proc", task.Name(), "timerslack_ns")
		old := must(os.ReadFile(slack))(t)
		require.NoError(t, os.WriteFile(slack, []byte("2000000"), 0))
		t.Cleanup(func() { require.NoError(t, os.WriteFile(slack, old, 0)) })
	}
}

// awaitIdleKernel waits until no thread but ours is ready to run. Each piece of the driver's work wakes the
// thread for the next piece before it ends. So, on one processor, all the work is then done.
func awaitIdleKernel(loadavg *os.File) error {
	var line [64]byte // "0.10 0.20 0.30 1/70 123", where 1 of 70 threads is ready
	for limit := newLoopLimit(waitTimeout); limit.allows(); {
		yield()
		n, err := syscall.Pread(int(loadavg.Fd()), line[:], 0)
		if err != nil {
			return fmt.Errorf("read the load: %w", err)
		}
		if bytes.Contains(line[:n], []byte(" 1/")) {
			return nil
		}
	}
	return fmt.Errorf("the kernel never comes to rest: these threads are ready to run: %q", readyThreads())
}

// yield lets the kernel's threads run.
func yield() { _, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) } // it never fails

func readyThreads() (names []string) {
	files, _ := filepath.Glob("/proc/[0-9]*/task/*/stat") // the pattern is valid
	for _, file := range files {
		stat, _ := os.ReadFile(file) // the thread may have ended
		name, _, ready := bytes.Cut(stat, []byte(" R "))
		if ready {
			names = append(names, string(name))
		}
	}
	return names
}

// loopLimit ends a loop only when both its time and its rounds are used up, since the host can stop the whole
// guest for seconds.
type loopLimit struct {
	deadline time.Time
	rounds   int
}

func newLoopLimit(d time.Duration) loopLimit { return loopLimit{time.Now().Add(d), 200} }

func (l *loopLimit) allows() bool {
	l.rounds--
	return l.rounds > 0 || time.Now().Before(l.deadline)
}
