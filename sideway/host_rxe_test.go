//go:build rxe

package sideway_test

// These tests change the process or the machine under the library.

import (
	"os"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestHugePagesCanBeRegisteredInForkSafeMode(t *testing.T) {
	testbed.RequireVM(t)
	if !testbed.InOwnProcess(t, "RDMAV_FORK_SAFE=1") {
		return
	}
	require.NoError(t, os.WriteFile("/proc/sys/vm/nr_hugepages", []byte("2"), 0))
	a, b := setup{}.pair(t)
	b.mr = must(b.pd.AllocHugeMR(3<<20, sideway.LocalWrite))
	require.Equal(t, []int{3 << 20, 3 << 20, 3 << 20}, []int{b.mr.Len(), cap(b.mr.Bytes()), b.mr.Remote().Len()})
	exchange(t, a, b)
	require.NoError(t, b.mr.Close())

	// A failed registration before this one could make libibverbs skip its madvise, and accept the range.
	own := must(unix.Mmap(-1, 0, 2<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_HUGETLB))
	_, err := b.pd.RegisterMR(own[:4096], 0)
	if os.Getenv("RDMA_CORE") != "" { // a newer libibverbs ignores the setting where the kernel copies pinned pages at a fork
		require.NoError(t, err)
		return
	}
	requireWords(t, err, "RDMAV_FORK_SAFE", "RDMAV_HUGEPAGES_SAFE=1")
}

func TestPostAfterSetuidNamesIt(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect) // an id of package cm cannot be closed after Setuid
	testbed.RequireVM(t)
	if !testbed.InOwnProcess(t) {
		return
	}
	a, b := setup{}.pair(t)
	post := func(e *side) error { return e.post(func(s *sideway.Batch) { s.Send(1, sideway.Buffer{}) }) }
	require.NoError(t, syscall.Setresuid(65534, 65534, 0))
	err := post(a)
	require.ErrorIs(t, err, syscall.EACCES)
	requireWords(t, err, "from 0:0 to 65534:0 after the device was opened", "start the process as")

	require.NoError(t, syscall.Setresuid(0, 0, 0))
	err = post(b)
	requireWords(t, err, "Setuid", "start the process as")
	require.NotContains(t, err.Error(), "after the device was opened")
}

func TestConnectSurvivesItsAddressBeingAddedAgain(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	testbed.RequireVM(t)
	const address = "192.0.2.77/32"
	dev := openNamed(t, testbed.Device)
	netdev := must(dev.QueryGIDs(1))[testbed.GIDIndex].Netdev
	s := setup{dev: dev, opts: inSubnet(address)}
	// change returns the address's slot once the kernel has followed, or -1 if it has none.
	change := func(verb string) (slot int) {
		testbed.Run(t, "ip", "address", verb, address, "dev", netdev)
		awaitEvent(t, dev, sideway.EventGIDChange)
		entry, err := must(dev.QueryGIDs(1)).Select(s.opts.GIDFilters...)
		if err != nil {
			return -1
		}
		return entry.Index
	}
	first := change("add")
	defer change("del")
	s.pair(t) // these hold the first slot
	a, b := s.prepared(t), s.prepared(t)
	require.Equal(t, -1, change("del"))
	require.Greater(t, change("add"), first)

	require.NoError(t, a.qp.Connect(b.addr))
	require.NoError(t, b.qp.Connect(a.addr))
	exchange(t, a, b)
}

func TestFirstUseWithFewDescriptorsSaysSoAndRecovers(t *testing.T) {
	testbed.RequireVM(t)
	for free, name := range []string{"none", "one", "two", "three"} {
		t.Run(name, func(t *testing.T) {
			if !testbed.InOwnProcess(t) {
				return
			}
			err := testbed.WithFreeDescriptors(t, free, func() error { return errOf(sideway.Devices()) })
			if err != nil || free == 0 {
				require.ErrorIs(t, err, syscall.EMFILE)
				require.NotErrorIs(t, err, sideway.ErrNoDevice)
			}
			openNamed(t, testbed.Device)
			// By name, and with the library loaded.
			require.ErrorIs(t, testbed.WithFreeDescriptors(t, min(free, 1), func() error { return errOf(sideway.Open(testbed.Device)) }), syscall.EMFILE)
		})
	}
}

func TestGIDsAndCountersReadWithFewDescriptorsAreRightOrSaySo(t *testing.T) {
	testbed.RequireVM(t)
	if !testbed.InOwnProcess(t) {
		return
	}
	dev := openNamed(t, testbed.Device)
	var got gid.Table
	testbed.RequireShortageIsNamed(t, func() (err error) {
		got, err = dev.QueryGIDs(1)
		return err
	})
	require.Equal(t, must(dev.QueryGIDs(1)), got)

	if testbed.IWARP() { // whose GIDs, like InfiniBand's, have no interface to look up
		require.NoError(t, testbed.WithFreeDescriptors(t, 0, func() error { return errOf(dev.QueryGIDs(1)) }))
	}

	var counters map[string]uint64
	testbed.RequireShortageIsNamed(t, func() (err error) {
		counters, err = dev.QueryCounters(1)
		return err
	})
	require.Len(t, counters, len(must(dev.QueryCounters(1))))
}

// Without the interfaces' names, a pod could take its neighbour's address.
func TestNoSourceGIDIsChosenWithoutADescriptor(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	testbed.RequireVM(t)
	if !testbed.InOwnProcess(t) {
		return
	}
	dev := openNamed(t, testbed.Device)
	pd := must(dev.AllocPD())
	cq := must(dev.CQBuilder().Build())
	qp := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Build())
	toItself := must(ah.NewAddressHandleAttribute().Port(1).DestGID(must(dev.QueryGIDs(1))[testbed.GIDIndex].GID).Build())
	time.Sleep(1100 * time.Millisecond) // the device reads its port again after a second
	for _, choose := range []func() error{
		func() error { return errOf(qp.Prepare(sideway.ConnectOptions{})) },
		func() error { return errOf(pd.CreateAH(toItself)) },
	} {
		require.ErrorIs(t, testbed.WithFreeDescriptors(t, 0, choose), syscall.EMFILE)
	}
}

// forbidNetlink makes every thread's socket(AF_NETLINK) fail, as a service's RestrictAddressFamilies does.
func forbidNetlink(t *testing.T) {
	const load, equals, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	const callNumber, firstArgument = 0, 16 // the offsets in struct seccomp_data
	filter := []unix.SockFilter{
		{Code: load, K: callNumber},
		{Code: equals, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: equals, K: unix.AF_NETLINK, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	require.Zero(t, errno)
}

func TestADeviceThatNeedsNetlinkSaysSo(t *testing.T) {
	testbed.RequireVM(t)
	if !testbed.InOwnProcess(t) {
		return
	}
	forbidNetlink(t)
	if testbed.IWARP() {
		requireWords(t, errOf(sideway.Open(testbed.Device)), "may not use netlink", "RestrictAddressFamilies")
		return
	}
	openNamed(t, testbed.Device) // Soft-RoCE's provider also knows its devices by name
}

// cover hides a folder behind an empty one until the test ends.
func cover(t *testing.T, dir string) {
	require.NoError(t, unix.Mount("none", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

func TestProviderIsFoundWithoutItsConfiguration(t *testing.T) {
	testbed.RequireVM(t)
	if testbed.InOwnProcess(t) {
		cover(t, "/etc/libibverbs.d")
		openNamed(t, testbed.Device)
	}
}
