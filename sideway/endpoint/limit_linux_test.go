package endpoint_test

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

const (
	limitedVariable = "ENDPOINT_TEST_LIMITED"
	usualLimit      = 8 << 20
	nobody          = 65534
)

// runUnprivileged runs the test again in a process of its own, which root starts as another user.
func runUnprivileged(t *testing.T) {
	// That user may not enter the folder in which the program lies.
	child := exec.Command("/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), limitedVariable+"=1", "GORACE=atexit_sleep_ms=0")
	if os.Getuid() == 0 && testbed.InVM() {
		child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	out, err := child.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS")
}

func TestMessagesOfAnySizeArriveWithTheUsualLockedMemory(t *testing.T) {
	if os.Getenv(limitedVariable) == "" {
		runUnprivileged(t)
		return
	}
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	limit.Cur = min(limit.Max, usualLimit)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit))
	if testbed.InVM() {
		endpoint.UseRealLockedMemoryLimit()
	} else {
		endpoint.SetLockedMemoryLimit(t, usualLimit) // even if the process is privileged
	}
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	pass(t, a, b, 1, 12<<20)
	const count, size = 40, 300 << 10
	for i := range count {
		require.NoError(t, a.Post(0, endpoint.Send(pattern(i, size))))
	}
	await(t, b, func(s endpoint.State) bool { return len(s.Rendezvous) == count })
	for i := range count {
		requireMessage(t, b, pattern(i, size))
		require.NoError(t, next(t, q).Err)
	}

	// The program itself locks all that is left, so that each registration fails.
	a, b = pair(t)
	target := make([]byte, inPlace)
	remote := export(t, b, target)
	var err error
	for locked := 0; locked < usualLimit && err == nil; locked += 32 << 10 {
		_, err = a.Alloc(32 << 10)
	}
	require.True(t, errors.Is(err, syscall.ENOMEM) || err == nil && !testbed.InVM(), "the kernel enforces the limit: %v", err)
	pass(t, a, b, 2, inPlace)
	require.NoError(t, a.Write(enginetest.Context(t), pattern(3, inPlace), remote))
	pass(t, a, b, 4, 1)
	requireBytes(t, pattern(3, inPlace), target)
}
