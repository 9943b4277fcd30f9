//go:build rxe

package cm_test

// These tests change the process or the machine under the connection manager.

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const (
	replugEnv = "CM_TEST_REPLUG"
	endsEnv   = "CM_TEST_ENDS" // the two ends of a link, in JSON
)

func init() { roles[replugEnv] = listenWhileDevicesReturn }

// librdmacm 30 to 51 missorts devices whose records lie 2 GiB apart in memory, and forgets the others
// when the distant one is removed. Each thread allocates from its own arena, so the child arranges
// that a distant thread is the first to see one of the devices.
func TestOtherDevicesStayUsableWhenOneIsRemovedAndAddedAgain(t *testing.T) {
	testbed.RequireVM(t)
	link := testbed.NewLink(t)
	t.Setenv("MALLOC_ARENA_MAX", "64")
	t.Setenv(endsEnv, string(must(json.Marshal([]testbed.End{link.A, link.B}))))
	child := startChild(t, replugEnv, at(0))
	for _, addr := range []netip.Addr{host, link.A.Addr, link.B.Addr, host, link.A.Addr} {
		require.Equal(t, "listening on "+addr.String(), child.readLine(t))
	}
}

func listenWhileDevicesReturn(_ context.Context, address string) {
	fmt.Println(address)
	steady := netip.MustParseAddrPort(address).Addr()
	var ends [2]testbed.End
	check(json.Unmarshal([]byte(os.Getenv(endsEnv)), &ends))
	a, b := ends[0], ends[1]

	onDistantThread := newThread()
	must(unix.Mmap(-1, 0, 2<<30, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	onUsualThread := newThread()

	onUsualThread(func() {
		listenBriefly(steady)
		replug(b)
		onDistantThread(func() { must(sideway.Devices()) })
		// librdmacm reads the list again whenever an address leads to a device that is new to it.
		replug(a)
		listenBriefly(a.Addr)
		replug(b)
		listenBriefly(b.Addr)

		listenBriefly(steady)
		listenBriefly(a.Addr)
	})
}

// replug removes a device and adds it again, as a reset of its firmware does.
func replug(end testbed.End) {
	kind := strings.TrimRight(end.Device, "0123456789")
	check(exec.Command("rdma", "link", "delete", end.Device).Run())
	check(exec.Command("rdma", "link", "add", end.Device, "type", kind, "netdev", end.Interface).Run())
}

func listenBriefly(addr netip.Addr) {
	l, err := cm.Listen(netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println("listening on", l.Addr().Addr())
	check(l.Close())
}

// newThread returns a function that runs its argument on a thread that did not exist before.
// It first takes the threads that the runtime has in reserve, and keeps them.
func newThread() (run func(func())) {
	const reserve = 6
	for range reserve + 1 {
		jobs, done := make(chan func()), make(chan struct{})
		go func() {
			runtime.LockOSThread()
			for job := range jobs {
				job()
				done <- struct{}{}
			}
		}()
		run = func(job func()) {
			jobs <- job
			<-done
		}
		run(func() {})
	}
	return run
}

// firstUses are the calls in which librdmacm opens a device. Each gets a device that is open already.
func firstUses(t *testing.T) map[string]func(*sideway.Device) error {
	linkLocal, zone := linkLocalOfHost(t)
	zoned := netip.AddrPortFrom(linkLocal.WithZone(zone), 7471)
	closeIfMade := func(c io.Closer, err error) error {
		if err != nil {
			return err
		}
		return c.Close()
	}
	listenOn := func(addr netip.AddrPort) func(*sideway.Device) error {
		return func(*sideway.Device) error { return closeIfMade(cm.Listen(addr.String())) }
	}
	resolveTo := func(addr netip.AddrPort) func(*sideway.Device) error {
		return func(*sideway.Device) error { return closeIfMade(cm.Config{}.Resolve(patient(t), addr.String())) }
	}
	return map[string]func(*sideway.Device) error{
		"listen":            listenOn(at(0)),
		"listen with zone":  listenOn(zoned),
		"resolve":           resolveTo(at(7471)),
		"resolve with zone": resolveTo(zoned),
		"port address": func(dev *sideway.Device) error {
			_, err := cm.PortAddr(dev, 1)
			return err
		},
	}
}

func TestFirstUseWithFewDescriptorsSaysSoAndRecovers(t *testing.T) {
	for name, use := range firstUses(t) {
		t.Run(name, func(t *testing.T) {
			if testbed.InOwnProcess(t) {
				dev := sidewaytest.Open(t)
				testbed.RequireShortageIsNamed(t, func() error { return use(dev) })
			}
		})
	}
}

func TestAListenerAcceptsWithNoDescriptorLeft(t *testing.T) {
	if !testbed.InOwnProcess(t) {
		return
	}
	pair(t) // these ids keep the device and its completion channel open
	// The device reads its port again after a second, as it does after every event.
	time.Sleep(1100 * time.Millisecond)
	require.NoError(t, testbed.WithFreeDescriptors(t, 0, func() error {
		client, server := pair(t)
		carry(t, client, server, "with no descriptor")
		return nil
	}))
}

func TestAListenerOnEveryAddressMadeWithFewDescriptorsTakesIPv4(t *testing.T) {
	if !testbed.InOwnProcess(t) {
		return
	}
	listen(t, cm.Config{}) // this id keeps the event channel open
	var l *cm.Listener
	testbed.RequireShortageIsNamed(t, func() (err error) {
		l, err = cm.Listen(":0")
		return err
	})
	defer l.Close()
	server, connected := request(t, l, resolve(t, cm.Config{}, at(l.Addr().Port())), cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
}

func TestABindThatFailsInLibrdmacmEndsTheID(t *testing.T) {
	if !testbed.InOwnProcess(t) {
		return
	}
	id := keep(cm.Config{}.NewID())(t)
	require.ErrorIs(t, testbed.WithFreeDescriptors(t, 0, func() error { return id.Bind(at(0)) }), syscall.EMFILE)
	require.ErrorIs(t, id.Err(), syscall.EMFILE)
	require.NoError(t, keep(cm.Config{}.NewID())(t).Bind(at(0)))
}

// A container may be given the node of the connection manager, and not that of the device.
func TestAnAddressOfADeviceThatCannotBeOpenedSaysSo(t *testing.T) {
	testbed.RequireVM(t)
	if !testbed.InOwnProcess(t) {
		return
	}
	for _, node := range must(filepath.Glob("/dev/infiniband/uverbs*")) {
		require.NoError(t, unix.Mount(os.DevNull, node, "", unix.MS_BIND, ""))
		t.Cleanup(func() { require.NoError(t, unix.Unmount(node, unix.MNT_DETACH)) })
	}
	_, listenErr := cm.Listen(at(0).String())
	_, dialErr := cm.Dial(patient(t), at(7471).String())
	for _, err := range []error{listenErr, dialErr} {
		require.ErrorIs(t, err, syscall.ENODEV)
		require.ErrorContains(t, err, "an RDMA device that this process cannot open")
	}
}

func TestAGreetingThatOvertakesTheAcceptIsSentAgain(t *testing.T) {
	testbed.ProvokeAcceptRace(t)
	l := listen(t, cm.Config{})
	for range 5 {
		client := resolve(t, cm.Config{}, l.Addr())
		server, connected := request(t, l, client, cm.Params{})
		ctx := patient(t)
		accepted := inBackground(func() error {
			runtime.LockOSThread() // the thread ends with the goroutine, and its nice value with it
			check(unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), 19))
			return server.Accept(ctx, cm.Params{})
		})
		require.NoError(t, accepted())
		require.NoError(t, connected())
		carry(t, client, server, "after a slow accept")
	}
}
