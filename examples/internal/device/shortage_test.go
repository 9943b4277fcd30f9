//go:build cgo && linux && amd64

package device_test

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/examples/internal/device"
	"github.com/rdma/rdma/sideway"
)

// It runs in a child, which has yet to load the library.
func TestAShortageOfDescriptorsIsNoReasonToFallBack(t *testing.T) {
	const child = "DEVICE_TEST_CHILD"
	if os.Getenv(child) == "" {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), child+"=1", sideway.DeviceEnv+"=")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return
	}
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }() // the leak check of -asan opens files
	_, err := sideway.Devices()
	require.ErrorIs(t, err, syscall.EMFILE)
	require.False(t, device.None())
}
