//go:build rxe

package sideway_test

import (
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// slowness divides the counts of stress tests, as the machine is emulated.
const slowness = 10

// joinGroup makes the guest's IP stack take a group's packets, as the connection manager would.
func joinGroup(t *testing.T, group gid.GID) {
	testbed.RequireVM(t)
	netdev := must(openNamed(t, testbed.Device).QueryGIDs(1))[testbed.GIDIndex].Netdev
	member := must(net.ListenMulticastUDP("udp4", must(net.InterfaceByName(netdev)), &net.UDPAddr{IP: group.Addr().AsSlice()}))
	t.Cleanup(func() { require.NoError(t, member.Close()) })
}

func TestPeerThatDoesNotAnswerARPIsNamed(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	link := testbed.NewLink(t)
	dev, absent := openNamed(t, link.A.Device), link.B.Addr.Next().Next()
	testbed.Run(t, "ip", "route", "replace", absent.String(), "dev", link.A.Interface)
	addr := must(ah.NewAddressHandleAttribute().DestGID(gid.FromAddr(absent)).Build())
	initial := must(typedRC(dev).ToInit(rcToInit))
	for _, err := range []error{errOf(initial.ToRTR(rcToRTR.AddressVector(addr))), errOf(initial.QP().PD().CreateAH(addr))} {
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
		requireWords(t, err, "address resolution timed out", link.A.Addr.String(), absent.String(), link.A.Interface)
	}
}

func TestOpenPassesOverADeviceThatIsDownAndExplainsAHiddenOne(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, "")
	link := testbed.NewLink(t)
	link.Down()
	require.Len(t, must(sideway.Devices()), 3)
	require.Equal(t, testbed.Device, openNamed(t, "").Name())

	const node = "/dev/infiniband/uverbs0"
	require.NoError(t, os.Rename(node, node+".hidden"))
	t.Cleanup(func() { require.NoError(t, os.Rename(node+".hidden", node)) })
	requireRefused(t, errOf(sideway.Open(testbed.Device)), "has no device node "+node)
}

func TestLockedMemoryLimitComesWithItsRemedies(t *testing.T) {
	if !testbed.InOwnProcess(t) {
		return
	}
	pd := must(sidewaytest.Open(t).AllocPD())
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 65536, Max: 65536}))
	require.NoError(t, errOf(pd.AllocMR(1<<20, 0)), "a capability lifts the limit")
	require.NoError(t, syscall.Seteuid(65534))
	defer func() { require.NoError(t, syscall.Seteuid(0)) }()
	// The kernel takes commands only from those who opened the device.
	unprivileged := openNamed(t, testbed.Device)
	_, err := must(unprivileged.AllocPD()).AllocMR(1<<20, 0)
	require.ErrorIs(t, err, syscall.ENOMEM)
	requireWords(t, err, "1048576 bytes", "limit of 65536 bytes", "ulimit -l", "LimitMEMLOCK", "IPC_LOCK")
}

func TestHugePagesCarryData(t *testing.T) {
	testbed.RequireVM(t)
	require.NoError(t, os.WriteFile("/proc/sys/vm/nr_hugepages", []byte("2"), 0))
	a, b := setup{}.pair(t)
	for range 2 { // the second time needs the pages that Close gave back
		b.mr = must(b.pd.AllocHugeMR(3<<20, sideway.LocalWrite))
		exchange(t, a, b)
		require.NoError(t, b.mr.Close())
		require.Zero(t, b.mr.Bytes()[0])
	}
}
