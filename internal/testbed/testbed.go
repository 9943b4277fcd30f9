// Package testbed lets one test serve both places that have the real rdma-core over a device:
// Soft-RoCE or Soft-iWARP in the virtual machine (go test -tags rxe -exec rxevm), and the model of a
// ConnectX (go test -tags model -exec mlx5model). It names the device, makes a link that loses packets,
// counts the kernel's RDMA objects, and runs C tools as peers. A file that serves both has the
// build constraint "rxe || model".
//
// Every function fails the test when it cannot do its job, so call them from the test's own goroutine.
package testbed

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
)

// patience bounds every wait. Emulation on a busy host is slow.
const patience = 2 * time.Minute

// These describe the first device.
var (
	// Interface is the network interface under Device, and Addr its IP address. GIDIndex is the slot
	// of the GID to use, on Device and on both ends of a Link.
	Device, Interface, Addr, GIDIndex = firstDevice() //nolint:revive // one call gives all four
)

func firstDevice() (name, netdev string, addr netip.Addr, gidIndex int) {
	if IWARP() {
		return "siw0", "eth0", netip.AddrFrom4([4]byte{192, 0, 2, 1}), 0
	}
	if !OnModel() {
		return "rxe0", "eth0", netip.AddrFrom4([4]byte{192, 0, 2, 1}), 1
	}
	first := modelEnd(0)
	if InfiniBand() {
		return first.Device, first.Interface, first.Addr, 0
	}
	return first.Device, first.Interface, first.Addr, 3
}

// InVM reports whether the test runs in the virtual machine.
func InVM() bool { return os.Getenv("RXEVM") != "" }

// IWARP reports whether the virtual machine's device is Soft-iWARP, and not Soft-RoCE.
func IWARP() bool {
	_, err := os.Stat("/sys/class/infiniband/siw0")
	return InVM() && err == nil
}

// Require fails the test unless it runs in the virtual machine or on the model.
func Require(t testing.TB) {
	t.Helper()
	if !InVM() && !OnModel() {
		t.Fatal("this test needs rdma-core and a device; run it with go test -tags model -exec mlx5model, or -tags rxe -exec rxevm")
	}
}

// RequireVM is for a test that changes the machine, or that is about the real kernel. On the
// model it skips the test, and elsewhere it fails it.
func RequireVM(t testing.TB) {
	t.Helper()
	Require(t)
	if !InVM() {
		t.Skip("this test needs a real kernel of its own")
	}
}

// Kernel returns the guest's kernel series, such as "6.1", or "" outside the virtual machine.
func Kernel() string { return os.Getenv("RXEVM") }

// OpenDevice is the part of a *sideway.Device that Host needs.
type OpenDevice interface {
	Name() string
	QueryGIDs(port uint8) (gid.Table, error)
}

// Host returns the IP address by which the connection manager knows a device, of any kind.
func Host(dev OpenDevice) (netip.Addr, error) {
	index, found := modelIndex(dev.Name())
	if found {
		return modelEnd(index).Addr, nil // on InfiniBand, no GID holds it
	}
	if addr, found := iwarpAddr(dev.Name()); found {
		return addr, nil
	}
	table, err := dev.QueryGIDs(1)
	if err != nil {
		return netip.Addr{}, err
	}
	entry, err := table.Select()
	if entry.Type == gid.IB && isNIC(dev.Name()) { // the kernel gives iWARP's GID this type too
		return interfaceAddr(dev.Name())
	}
	if entry.Type == gid.IB && err == nil {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1}), nil // soft0 with an InfiniBand profile
	}
	return entry.GID.Addr(), err
}

// iwarpAddr returns the address of one of the guest's Soft-iWARP devices, whose GID holds only the MAC.
func iwarpAddr(device string) (addr netip.Addr, found bool) {
	var n int
	if _, err := fmt.Sscanf(device, "siw%d", &n); err != nil {
		return netip.Addr{}, false
	}
	if n == 0 {
		return Addr, true
	}
	return newEnd((n-1)/2, (n-1)%2+1).Addr, true
}

// RequireRoCEOrInfiniBand skips a test whose C tool connects by exchanging addresses, or uses UD.
func RequireRoCEOrInfiniBand(t testing.TB) {
	t.Helper()
	Require(t)
	if IWARP() {
		t.Skip("iWARP has only RC queue pairs, and connects them only through the connection manager")
	}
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
	if OnModel() {
		return modelResources(t, device)
	}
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

// eventually reports whether done came true in time.
func eventually(done func() bool) bool {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
