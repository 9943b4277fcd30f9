//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLoadWithoutDescriptorsSaysSoAndIsTriedAgain(t *testing.T) {
	const child = "IBVERBS_FIRST_LOAD"
	if os.Getenv(child) == "" { // another test may have loaded the libraries
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), child+"=1")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return
	}
	starved := func(f func() error) error {
		var limit syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
		defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		return f()
	}
	require.ErrorIs(t, starved(func() error { _, err := List(); return err }), syscall.EMFILE)
	if err := loadVerbs(); err != nil {
		require.ErrorContains(t, err, "is not installed")
		return
	}
	require.ErrorIs(t, starved(loadCM), syscall.EMFILE)
	require.NotErrorIs(t, loadCM(), syscall.EMFILE)
}
