//go:build linux

package testbed

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// InOwnProcess runs the test again in a new process, and reports whether this is that process.
func InOwnProcess(t *testing.T, env ...string) bool {
	const child = "SIDEWAY_TEST_CHILD"
	if os.Getenv(child) != "" {
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
	cmd.Env = append(append(os.Environ(), child+"=1"), env...)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS")
	return false
}

// WithFreeDescriptors calls f while the process can open only so many more files.
func WithFreeDescriptors(t *testing.T, free int, f func() error) error {
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: limit.Max}))
	defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	var taken []int
	for {
		fd, err := syscall.Dup(0)
		if err != nil {
			break
		}
		taken = append(taken, fd)
	}
	for _, fd := range taken[:free] {
		require.NoError(t, syscall.Close(fd))
	}
	for _, fd := range taken[free:] {
		defer syscall.Close(fd)
	}
	return f()
}

// RequireShortageIsNamed calls f with no free descriptor, then with one, and so on until it succeeds.
// Each failure must match EMFILE.
func RequireShortageIsNamed(t *testing.T, f func() error) {
	t.Helper()
	const enough = 32
	for free := range enough {
		err := WithFreeDescriptors(t, free, f)
		if err == nil {
			return
		}
		require.ErrorIs(t, err, syscall.EMFILE, "with %d free descriptors", free)
	}
	t.Fatalf("%d free descriptors were not enough", enough)
}
