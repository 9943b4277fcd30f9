//go:build model && linux

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// asCommand makes this test binary act as mlx5model.
const asCommand = "MLX5MODEL_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	m.Run()
}

// mlx5model runs the command on a new fabric, and returns its output and exit status.
func mlx5model(t *testing.T, args ...string) (string, int) {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), asCommand+"=1", "LD_PRELOAD=", "GORACE=atexit_sleep_ms=0")
	output, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, "%v", err)
	return string(output), cmd.ProcessState.ExitCode()
}

func TestCommandKeepsItsArgumentsAndStatus(t *testing.T) {
	output, status := mlx5model(t, "-link", "ib", "sh", "-c", `echo "$0" $MLX5MODEL $SIDEWAY_DEVICE; exit 7`, "-link $x")
	require.Equal(t, "-link $x ib mlx5_0\n", output)
	require.Equal(t, 7, status)

	_, status = mlx5model(t, "sh", "-c", "kill -TERM $$")
	require.Equal(t, 128+15, status)
}

func TestFabricHasItsDevicesAndIsRemoved(t *testing.T) {
	output, status := mlx5model(t, "-devices", "5", "sh", "-c", `echo "$SYSFS_PATH"; ibv_devices`)
	require.Zero(t, status, output)
	require.Equal(t, 5, strings.Count(output, "mlx5_"))
	sysfs, _, _ := strings.Cut(output, "\n")
	require.NotEqual(t, os.Getenv("SYSFS_PATH"), sysfs)
	require.NoDirExists(t, filepath.Dir(sysfs))
}

func TestBadUseSaysWhatIsWrong(t *testing.T) {
	for _, c := range []struct {
		args, reason string
		status       int
	}{
		{"", "name a command", statusUsage},
		{"-link ethernet true", "must be roce or ib", statusUsage},
		{"-devices 9 true", "from 1 to 8", statusUsage},
		{"no-such-program", "not found", statusNotFound},
	} {
		output, status := mlx5model(t, strings.Fields(c.args)...)
		require.Contains(t, output, c.reason)
		require.Equal(t, c.status, status, c.args)
	}
}
