//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/goleak"

	"github.com/rdma/rdma/sideway/internal/rig/nulldev"
)

// oldLibrary is set in the process that runs the tests of an old libibverbs.
const oldLibrary = "NULLDEV_OLD"

// sysfs is the null device's folder.
var sysfs string

func TestMain(m *testing.M) {
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) error {
	dir, err := os.MkdirTemp("", "nulldev")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // a temporary folder
	sysfs = filepath.Join(dir, "sysfs")
	vintage := nulldev.Current
	if os.Getenv(oldLibrary) != "" {
		vintage = nulldev.Old
	}
	if err := nulldev.Load(context.Background(), dir, vintage); err != nil {
		return err
	}
	if m.Run() != 0 {
		return nil // the testing package exits with that status
	}
	return goleak.Find()
}

// pose sets one of the device's switches for the rest of a test.
func pose(t *testing.T, name string, value int64) {
	nulldev.Set(name, value)
	t.Cleanup(nulldev.Reset)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
