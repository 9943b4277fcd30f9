// Package enginetest sets up the tests of the packages that connect by address.
package enginetest

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver/soft" //nolint:depguard // only tests import this package
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// Patience is how long a test waits for what must happen.
const Patience = time.Minute

// Main runs the tests, on a software network of their own unless $SIDEWAY_DEVICE names a real
// device, and fails if they leave a goroutine behind. Processes that they start inherit both.
func Main(m *testing.M) {
	dir, err := os.MkdirTemp("", "soft")
	if err := cmp.Or(err, os.Setenv(soft.DirVariable, dir), os.Setenv(sideway.DeviceEnv, device())); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		_ = os.RemoveAll(dir) // it is in the folder for temporary files
		os.Exit(code)
	}))
}

func device() string { return cmp.Or(os.Getenv(sideway.DeviceEnv), sideway.SoftDevice) }

// OnSoft reports whether the tests run on the software device.
func OnSoft() bool { return device() == sideway.SoftDevice }

// Address returns an address of the device under test, with any free port, to listen on.
func Address(t testing.TB) string {
	dev, err := sideway.Open(device())
	require.NoError(t, err)
	defer dev.Close()
	return sidewaytest.HostPort(t, dev)
}

// Context ends with the test, or after Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}
