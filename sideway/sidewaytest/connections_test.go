package sidewaytest_test

import (
	"context"
	"io"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func requireIDsTalk(t *testing.T, client, server *cm.ID) {
	in, err := server.RegisterMessages(make([]byte, 5))
	require.NoError(t, err)
	out, err := client.RegisterMessages([]byte("hello"))
	require.NoError(t, err)
	require.NoError(t, server.PostRecv(1, in.All()))
	require.NoError(t, client.PostSend(2, out.All()))
	_, err = server.WaitRecv(t.Context())
	require.NoError(t, err)
	require.Equal(t, "hello", string(in.Bytes()))
}

func requireStreamsTalk(t *testing.T, client, server *rsocket.Conn) {
	_, err := io.WriteString(client, "hello")
	require.NoError(t, err)
	require.NoError(t, client.CloseWrite())
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	require.Equal(t, "hello", string(got))
}

func requireEndpointsTalk(t *testing.T, client, server *endpoint.Endpoint) {
	require.NoError(t, client.Send(t.Context(), []byte("hello")))
	got := make([]byte, 5)
	_, err := server.Recv(t.Context(), got)
	require.NoError(t, err)
	require.Equal(t, "hello", string(got))
}

func TestEachLayerHasAPair(t *testing.T) {
	clientID, serverID := sidewaytest.IDPair(t)
	requireIDsTalk(t, clientID, serverID)
	clientStream, serverStream := sidewaytest.StreamPair(t)
	requireStreamsTalk(t, clientStream, serverStream)
	client, server := sidewaytest.EndpointPair(t)
	requireEndpointsTalk(t, client, server)
}

func twoDevices(t *testing.T, shape sidewaytest.Shape) (near, far *sidewaytest.Device) {
	near, far = sidewaytest.NewDevice(t, shape), sidewaytest.NewDevice(t, shape)
	sidewaytest.CheckLeaks(t, near.Device)
	sidewaytest.CheckLeaks(t, far.Device)
	return near, far
}

func TestPairsConnectOnEachProfileThatHasRC(t *testing.T) {
	for _, profile := range sidewaytest.Profiles() {
		if profile == sidewaytest.EFA {
			continue
		}
		t.Run(string(profile), func(t *testing.T) {
			near, far := twoDevices(t, sidewaytest.Shape{Profile: profile})
			a, b := sidewaytest.PairOn(t, near.Device, far.Device, sideway.ConnectOptions{})
			write(t, a, b, "hello")
			succeed(t, a, 1)

			clientID, serverID := sidewaytest.IDPairOn(t, near.Device, far.Device, cm.Config{})
			require.Equal(t, sidewaytest.Address(t, near.Device), serverID.RemoteAddr().Addr())
			require.Equal(t, sidewaytest.Address(t, far.Device), clientID.RemoteAddr().Addr())
			requireIDsTalk(t, clientID, serverID)
			clientStream, serverStream := sidewaytest.StreamPairOn(t, near.Device, far.Device, rsocket.Config{})
			requireStreamsTalk(t, clientStream, serverStream)
			client, server := sidewaytest.EndpointPairOn(t, near.Device, far.Device, endpoint.Config{})
			requireEndpointsTalk(t, client, server)
		})
	}
}

// With this linger and timeout, a clean-up that waited for the peer would outlast the test binary.
func TestPairsAreClosedThoughThePeerIsDead(t *testing.T) {
	near, far := twoDevices(t, sidewaytest.Shape{})
	linger, timeout := new(time.Hour), qpstate.MaxTimeout
	stream, _ := sidewaytest.StreamPairOn(t, near.Device, far.Device, rsocket.Config{Linger: linger, AckTimeout: timeout})
	client, _ := sidewaytest.EndpointPairOn(t, near.Device, far.Device, endpoint.Config{Linger: linger, AckTimeout: timeout})
	far.SetSilent(true)
	_, err := io.WriteString(stream, "unheard")
	require.NoError(t, err)
	require.NoError(t, client.Send(t.Context(), []byte("unheard")))
}

func TestAddressIsOfAnActivePort(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{Down: true}, {}}})
	table, err := dev.QueryGIDs(2)
	require.NoError(t, err)
	require.Equal(t, table[1].GID.Addr(), sidewaytest.Address(t, dev.Device))
}

func TestASilentDeviceAnswersNoDial(t *testing.T) {
	near, far := twoDevices(t, sidewaytest.Shape{})
	unused := netip.AddrPortFrom(sidewaytest.Address(t, far.Device), 9).String()
	dial := func(waitTimeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
		defer cancel()
		_, err := cm.Config{Device: near.Device}.Dial(ctx, unused, cm.Params{})
		return err
	}
	for _, dead := range []*sidewaytest.Device{far, near} {
		dead.SetSilent(true)
		require.ErrorIs(t, dial(50*time.Millisecond), context.DeadlineExceeded)
		dead.SetSilent(false)
		require.ErrorIs(t, dial(time.Minute), syscall.ECONNREFUSED)
	}
}

func TestAnAbandonedDialOnIWARPIsNoLeak(t *testing.T) {
	near, far := twoDevices(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
	far.SetSilent(true)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	to := netip.AddrPortFrom(sidewaytest.Address(t, far.Device), 7471)
	_, err := cm.Config{Device: near.Device}.Dial(ctx, to.String(), cm.Params{})
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestAnIWARPPortMayHaveNoAddress(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
	require.NoError(t, dev.SetGIDs(1, nil))
	_, err := cm.PortAddr(dev.Device, 1)
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
}
