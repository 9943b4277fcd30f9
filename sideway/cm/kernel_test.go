//go:build rxe || model

package cm_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const setuidEnv = "CM_TEST_SETUID"

func init() {
	roles[setuidEnv] = bindAfterSetuid
	*cycles = 100 // -cycles asks for more
	checkKernel = func(t *testing.T) func() {
		before := testbed.Resources(t, testbed.Device)
		return func() { testbed.AwaitResources(t, testbed.Device, before) }
	}
}

func TestLoopbackOnARealDeviceSaysWhatToUse(t *testing.T) {
	for _, cfg := range []cm.Config{{}, {Device: sidewaytest.Open(t)}} {
		for _, address := range []string{"127.0.0.1:7471", "localhost:7471", "[::1]:7471"} {
			_, err := cfg.Listen(patient(t), address)
			assert.ErrorContains(t, err, exampleAdvice(), address)
			assert.ErrorContains(t, err, "or set SIDEWAY_DEVICE=soft0", address)
			if !testbed.InfiniBand() { // where the kernel takes loopback to the first port
				_, err = cfg.Dial(patient(t), address, cm.Params{})
				assert.ErrorContains(t, err, "such as "+host.String()+", or set SIDEWAY_DEVICE=soft0", address)
			}
		}
	}
}

func TestAddressWithoutARouteSaysSo(t *testing.T) {
	testbed.Require(t)
	_, err := cm.Dial(patient(t), "198.51.100.9:7471")
	require.ErrorIs(t, err, syscall.ENETUNREACH)
	require.ErrorContains(t, err, "cm: resolve 198.51.100.9:7471")
}

// linkLocalOfHost returns the link-local address of the interface that has host, and its name.
func linkLocalOfHost(t *testing.T) (netip.Addr, string) {
	for _, link := range must(net.Interfaces()) {
		var addrs []netip.Addr
		for _, prefix := range must(link.Addrs()) {
			addrs = append(addrs, netip.MustParsePrefix(prefix.String()).Addr())
		}
		i := slices.IndexFunc(addrs, netip.Addr.IsLinkLocalUnicast)
		if i >= 0 && slices.Contains(addrs, host) {
			return addrs[i], link.Name
		}
	}
	t.Fatalf("the interface of %v has no link-local address", host)
	return netip.Addr{}, ""
}

func TestIPv6LinkLocalConnects(t *testing.T) {
	if testbed.InfiniBand() {
		t.Skip("the model's IPoIB interfaces have no IPv6 address")
	}
	dev := sidewaytest.Open(t)
	entry := must(dev.QueryGIDs(1))[0]
	local := entry.GID.Addr()
	if dev.Transport() == sideway.TransportIWARP { // whose GID holds no IP address
		local, entry.Netdev = linkLocalOfHost(t)
	}
	_, err := cm.Listen(netip.AddrPortFrom(local, 0).String())
	require.ErrorContains(t, err, "needs its interface")

	l := keep(cm.Listen(":0"))(t)
	client := resolve(t, cm.Config{}, netip.AddrPortFrom(local.WithZone(entry.Netdev), l.Addr().Port()))
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	zoned := local.WithZone(entry.Netdev)
	for _, addr := range []netip.AddrPort{client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()} {
		assert.Equal(t, zoned, addr.Addr())
	}
	carry(t, client, server, "over IPv6")
	assert.Equal(t, zoned, keep(cm.Listen(netip.AddrPortFrom(zoned, 0).String()))(t).Addr().Addr())
}

func TestAcrossALink(t *testing.T) {
	link := testbed.NewLink(t)
	near := cm.Config{Source: link.A.Addr.String(), AckTimeout: 14}
	server := startChild(t, serveEnv, netip.AddrPortFrom(link.B.Addr, 0))

	t.Run("the address picks the device", func(t *testing.T) {
		id := keep(near.Dial(patient(t), server.addr.String(), cm.Params{}))(t)
		assert.Equal(t, link.A.Device, id.Device().Name())
		ping(t, id)
	})
	t.Run("another device than the caller's is refused", func(t *testing.T) {
		cfg := near
		cfg.Device = sidewaytest.Open(t)
		_, err := cfg.Dial(patient(t), server.addr.String(), cm.Params{})
		require.ErrorContains(t, err, "belongs to "+link.A.Device+", not to "+testbed.Device)

		l := keep(cm.Config{Device: cfg.Device}.Listen(t.Context(), ":0"))(t)
		_, err = near.Dial(patient(t), netip.AddrPortFrom(link.B.Addr, l.Addr().Port()).String(), cm.Params{})
		requireRefused(t, err, cm.RefusedDevice, "another RDMA device")
	})
	t.Run("an address that nobody has times out with a remedy", func(t *testing.T) {
		cfg := near
		cfg.ResolveTimeout = 100 * time.Millisecond
		_, err := cfg.Dial(patient(t), netip.AddrPortFrom(link.B.Addr.Next(), 7).String(), cm.Params{})
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
		require.ErrorContains(t, err, "ARP")
		require.Equal(t, testbed.InfiniBand(), strings.Contains(err.Error(), "its IPoIB address, that a subnet manager runs"), err)
	})
	t.Run("a dead host blocks neither Disconnect nor Close", func(t *testing.T) {
		id := keep(near.Dial(patient(t), server.addr.String(), cm.Params{}))(t)
		ping(t, id)
		link.SetLoss(100)
		defer link.SetLoss(0)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := near.Dial(ctx, server.addr.String(), cm.Params{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NoError(t, id.Disconnect())
		require.NoError(t, id.Close())
		assert.Positive(t, link.Dropped())
	})
}

// The server is another process, since the removal waits until librdmacm's own context is gone too.
func TestRemovalOfARealDeviceEndsItsListenerAndConnections(t *testing.T) {
	testbed.RequireVM(t)
	link := testbed.NewLink(t)
	server := startChild(t, serveEnv, netip.AddrPortFrom(link.B.Addr, 0))
	ping(t, keep(cm.Config{Source: link.A.Addr.String()}.Dial(patient(t), server.addr.String(), cm.Params{}))(t))

	testbed.Run(t, "rdma", "link", "delete", link.B.Device)
	assert.Contains(t, server.readLine(t), sideway.ErrDeviceFailed.Error()) // printed once its connections have ended too
	kind := strings.TrimRight(link.B.Device, "0123456789")
	testbed.Run(t, "rdma", "link", "add", link.B.Device, "type", kind, "netdev", link.B.Interface)
}

// Soft-RoCE makes no connection after it has sent a message for one on a link that was down.
func TestDialEndsAfterAMessageOnALinkThatWasDown(t *testing.T) {
	link := testbed.NewLink(t)
	near := cm.Config{Source: link.A.Addr.String()}
	server := startChild(t, serveEnv, netip.AddrPortFrom(link.B.Addr, 0))
	id := keep(near.Dial(patient(t), server.addr.String(), cm.Params{}))(t)
	link.Down()
	require.NoError(t, id.Disconnect())
	link.Up()

	cm.SetAnswerLimit(t, 500*time.Millisecond)
	again, err := near.Dial(t.Context(), server.addr.String(), cm.Params{})
	t.Log("Dial:", err)
	if err == nil {
		require.NoError(t, again.Close())
		return
	}
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
}

func TestDialBetweenPortsOfDifferentMTUsNamesBoth(t *testing.T) {
	testbed.RequireVM(t)
	sidewaytest.Needs(t, sidewaytest.RoCE) // which has a path MTU
	link := testbed.NewLink(t)
	testbed.Run(t, "ip", "link", "set", link.A.Interface, "mtu", "9000")
	server := startChild(t, serveEnv, netip.AddrPortFrom(link.B.Addr, 0))
	_, err := cm.Config{Source: link.A.Addr.String()}.Dial(patient(t), server.addr.String(), cm.Params{})
	requireRefused(t, err, cm.RefusedMTU, "this side's MTU is 4096, but that of the peer's port is 1024")
}

// eventChannel returns the descriptor of the process's one event channel.
func eventChannel(t *testing.T) int {
	for _, entry := range must(os.ReadDir("/proc/self/fd")) {
		target, _ := os.Readlink("/proc/self/fd/" + entry.Name())
		if target == "/dev/infiniband/rdma_cm" {
			return must(strconv.Atoi(entry.Name()))
		}
	}
	t.Fatal("no event channel is open")
	return -1
}

func TestNewIDsDoNotJoinAnEventChannelThatHasFailed(t *testing.T) {
	testbed.RequireVM(t)
	old := listen(t, cm.Config{})
	// The copy keeps the channel in the poller, while its own descriptor takes no more commands.
	fd := eventChannel(t)
	kept, readOnly := must(unix.Dup(fd)), keep(os.Open(os.DevNull))(t)
	require.NoError(t, unix.Dup2(int(readOnly.Fd()), fd))
	testbed.Start(t, "rping", "-c", "-a", host.String(), "-p", strconv.Itoa(int(old.Addr().Port())))
	// This comes before rping is killed, which on iWARP cannot exit while its request is unanswered.
	t.Cleanup(func() { require.NoError(t, unix.Close(kept)) })

	_, err := old.Next(patient(t))
	assert.ErrorIs(t, err, syscall.EBADF)
	assert.NotErrorIs(t, err, sideway.ErrDeviceFailed)
	client, server := pair(t)
	carry(t, client, server, "on a new channel")
}

func bindAfterSetuid(_ context.Context, address string) {
	id := must(cm.Config{}.NewID())
	fmt.Println(address)
	check(syscall.Setuid(65534))
	fmt.Println(id.Bind(netip.MustParseAddrPort(address)))
}

func TestCallAfterSetuidSaysSo(t *testing.T) {
	testbed.RequireVM(t)
	said := startChild(t, setuidEnv, at(7471)).readLine(t)
	assert.Contains(t, said, "after Setuid")
	assert.NotContains(t, said, "CAP_NET_BIND_SERVICE")
}

func TestECEIsNegotiatedThroughTheProvider(t *testing.T) {
	for _, space := range portSpaces(t) {
		if space != cm.UDP {
			testECEIsNegotiated(t, cm.Config{PortSpace: space})
		}
	}
}

func testECEIsNegotiated(t *testing.T, cfg cm.Config) {
	client, server := pairWith(t, cfg, cfg, cm.Params{}, cm.Params{})
	offered := server.Peer().ECE
	require.Equal(t, testbed.OnModel(), offered.Options != 0, "libmlx5 has options, and the other providers none")
	require.Equal(t, offered, client.Peer().ECE)
	for _, id := range []*cm.ID{client, server} {
		require.NoError(t, bridge.UseQP(id.QP(), func(qp driver.QP) error {
			var granted driver.ECE
			if withECE, ok := qp.(driver.ECEQP); ok {
				granted, _ = withECE.QueryECE() // zero where there is none
			}
			assert.Equal(t, offered, cm.ECE(granted))
			return nil
		}))
	}
}

func TestDialOfAPlainTCPServerOnIWARPSaysSo(t *testing.T) {
	if sidewaytest.Open(t).Transport() != sideway.TransportIWARP {
		t.Skip("only iWARP shares its ports with TCP")
	}
	l := keep(net.Listen("tcp", at(0).String()))(t)
	id := resolve(t, cm.Config{}, netip.MustParseAddrPort(l.Addr().String()))
	connected := inBackground(func() error { return id.Connect(patient(t), cm.Params{}) })
	conn := keep(l.Accept())(t)
	must(conn.Read(make([]byte, 1024))) // the request; the device would overlook an answer that came before it
	// These zeros are as long as a reply's header. Do not answer with text: Soft-iWARP in Linux 6.12
	// takes two of its bytes for a length, and the kernel crashes.
	must(conn.Write(make([]byte, 20)))
	require.ErrorContains(t, connected(), "plain TCP server")
}
