// Package rxetest helps the tests that run under rxevm, in files with the build
// tag rxe. It makes a lossy link between two Soft-RoCE devices, counts the
// kernel's RDMA objects, and runs C tools as peers.
//
// Every function fails the test when it cannot do its job, so call them from the
// test's own goroutine. They refuse to run outside the virtual machine, where
// they would change the host's network.
package rxetest

import (
	"encoding/json"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	// Device is the device that every guest has.
	Device = "rxe0"
	// GIDIndex is the slot of the IPv4 GID, on Device and on both ends of a Link.
	GIDIndex = 1

	// patience bounds every wait. Emulation on a busy host is slow.
	patience = 2 * time.Minute
)

// Addr is the address of Device.
var Addr = netip.AddrFrom4([4]byte{192, 0, 2, 1})

// Require fails the test unless it runs under rxevm.
func Require(t testing.TB) {
	t.Helper()
	if os.Getenv("RXEVM") == "" {
		t.Fatal("this test needs the virtual machine; run it with go test -tags rxe -exec rxevm")
	}
}

// Kernel returns the guest's kernel series, such as "6.1".
func Kernel(t testing.TB) string {
	t.Helper()
	Require(t)
	return os.Getenv("RXEVM")
}

// Counts is how many objects of each kind a device holds in the kernel.
type Counts struct {
	Contexts int `json:"ctx"`
	PDs      int `json:"pd"`
	MRs      int `json:"mr"`
	CQs      int `json:"cq"`
	QPs      int `json:"qp"`
	SRQs     int `json:"srq"`
	CMIDs    int `json:"cm_id"`
}

// Resources counts the objects of all processes on a device. The kernel holds a
// few of its own, so compare with an earlier count.
func Resources(t testing.TB, device string) Counts {
	t.Helper()
	counts := query[Counts](t, "rdma", "resource", "show", device)
	require.Len(t, counts, 1, "devices named %s", device)
	return counts[0]
}

// AwaitResources waits until a device's counts are want. The kernel frees some
// objects in the background.
func AwaitResources(t testing.TB, device string, want Counts) {
	t.Helper()
	var got Counts
	eventually(func() bool { got = Resources(t, device); return got == want })
	require.Equal(t, want, got, "objects on %s", device)
}

// command also finds programs in the folders that only root has in its PATH.
func command(name string, args ...string) *exec.Cmd {
	for _, dir := range []string{"", "/usr/sbin", "/sbin"} {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return exec.Command(path, args...)
		}
	}
	return exec.Command(name, args...) // Start reports it
}

// batch runs the lines of script in one process of ip, tc or rdma.
func batch(t testing.TB, tool, script string) {
	t.Helper()
	cmd := command(tool, "-b", "-")
	cmd.Stdin = strings.NewReader(script)
	peer := launch(t, cmd)
	defer peer.abandon()
	require.Zero(t, peer.ExitCode(), "%s refused a line of:\n%s\n%s", tool, script, peer.Output())
}

// query returns the rows that ip, tc or rdma prints.
func query[Row any](t testing.TB, tool string, args ...string) (rows []Row) {
	t.Helper()
	out := Run(t, tool, append([]string{"-j"}, args...)...)
	require.NoError(t, json.Unmarshal([]byte(out), &rows), "%s printed: %s", tool, out)
	return rows
}

// eventually reports whether done came true in time.
func eventually(done func() bool) bool {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
