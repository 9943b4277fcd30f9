//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package fakeverbs_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/fakeverbs"
)

// oldLibrary is set in the process that runs the tests of an old libibverbs.
const oldLibrary = "FAKEVERBS_OLD"

// sysfs is the fake library's folder.
var sysfs string

func TestMain(m *testing.M) {
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) error {
	dir, err := os.MkdirTemp("", "fakeverbs")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // a temporary folder
	sysfs = filepath.Join(dir, "sysfs")
	vintage := fakeverbs.Current
	if os.Getenv(oldLibrary) != "" {
		vintage = fakeverbs.Old
	}
	if err := fakeverbs.Load(context.Background(), dir, vintage); err != nil {
		return err
	}
	if m.Run() != 0 {
		return nil // the testing package exits with that status
	}
	return goleak.Find()
}

// pose sets one of the device's switches for the rest of a test.
func pose(t *testing.T, name string, value int64) {
	fakeverbs.Set(name, value)
	t.Cleanup(fakeverbs.Reset)
}

func openDevice(t *testing.T) *sideway.PD {
	dev := must(sideway.Open(fakeverbs.Name))
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	return must(dev.AllocPD())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
