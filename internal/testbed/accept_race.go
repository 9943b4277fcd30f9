//go:build linux

package testbed

// Soft-iWARP's accept sends its reply, and only then begins to watch the socket (siw_accept).
// What the dialer sends in between stays unread until more arrives. Two ids of package cm get past
// that by their greeting, but a C program's connection can hang, with another C program too.
//
// The dialer learns of the reply from a worker of the kernel. So the race is decided by putting
// that worker and the thread that accepts on one processor, and giving one of them priority.

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var (
	usualPolicy  = unix.SchedAttr{Policy: unix.SCHED_NORMAL}
	urgentPolicy = unix.SchedAttr{Policy: unix.SCHED_FIFO, Priority: 1}
)

// AvoidAcceptRace keeps a dialer from overtaking the accepts of the peer's main thread, which must
// not spin. It does nothing on other devices than Soft-iWARP.
func (p *Peer) AvoidAcceptRace() {
	if IWARP() {
		confineWorkers(p.t)
		require.NoError(p.t, schedule(p.cmd.Process.Pid, firstProcessor(), urgentPolicy))
	}
}

// AvoidAcceptRace does the same for this process. It returns a function that any goroutine may use
// to call the code that accepts. Only that goroutine's thread gets priority, since Go's runtime
// can spin for ever if all of its threads have it.
func AvoidAcceptRace(t *testing.T) func(accept func()) {
	if !IWARP() {
		return func(accept func()) { accept() }
	}
	confineWorkers(t)
	usual := usualProcessors(t)
	return func(accept func()) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		assert.NoError(t, schedule(unix.Gettid(), firstProcessor(), urgentPolicy))
		defer func() { assert.NoError(t, schedule(unix.Gettid(), usual, usualPolicy)) }()
		accept()
	}
}

// ProvokeAcceptRace lets a dialer overtake an accept on Soft-iWARP nearly every time, until the
// test ends. The thread that accepts must have a nice value of 19. It skips the test on other devices.
func ProvokeAcceptRace(t *testing.T) {
	if !IWARP() {
		t.Skip("only Soft-iWARP has this race")
	}
	debug := t.TempDir()
	require.NoError(t, unix.Mount("none", debug, "debugfs", 0, ""))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(debug, 0)) })
	setKernelOption(t, filepath.Join(debug, "sched", "preempt"), `\((\w+)\)`, "full")
	confineWorkers(t)
	usual := usualProcessors(t)
	t.Cleanup(func() { moveThreads(t, usual) })
	moveThreads(t, firstProcessor())
}

// confineWorkers keeps the kernel's workers on the first processor until the test ends.
func confineWorkers(t testing.TB) {
	setKernelOption(t, "/sys/devices/virtual/workqueue/cpumask", `(\w+)`, "1")
}

// setKernelOption writes a file until the test ends. The group of pattern is the file's present value.
func setKernelOption(t testing.TB, path, pattern, value string) {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	old := regexp.MustCompile(pattern).FindSubmatch(text)
	require.NotNil(t, old, "%s holds %q", path, text)
	require.NoError(t, os.WriteFile(path, []byte(value), 0))
	t.Cleanup(func() { require.NoError(t, os.WriteFile(path, old[1], 0)) })
}

func firstProcessor() (set unix.CPUSet) {
	set.Set(0)
	return set
}

func usualProcessors(t *testing.T) (set unix.CPUSet) {
	require.NoError(t, unix.SchedGetaffinity(0, &set))
	return set
}

func schedule(thread int, processors unix.CPUSet, policy unix.SchedAttr) error {
	return errors.Join(unix.SchedSetaffinity(thread, &processors), unix.SchedSetAttr(thread, &policy, 0))
}

// moveThreads sets the processors of every thread. A new thread or program inherits them from the
// thread that makes it, so this repeats until it finds no thread that it has not set.
func moveThreads(t *testing.T, processors unix.CPUSet) {
	done := map[int]bool{}
	for before := -1; len(done) > before; {
		before = len(done)
		threads, err := os.ReadDir("/proc/self/task")
		require.NoError(t, err)
		for _, thread := range threads {
			id, err := strconv.Atoi(thread.Name())
			require.NoError(t, err)
			done[id] = true
			err = unix.SchedSetaffinity(id, &processors)
			if !errors.Is(err, unix.ESRCH) { // the thread may have ended meanwhile
				require.NoError(t, err)
			}
		}
	}
}
