package cm_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// fabric is two software devices of a test's own, with a listener on one.
type fabric struct {
	near, far *sidewaytest.Device
	listener  *cm.Listener
}

func newFabric(t *testing.T, near, far sidewaytest.Shape) fabric {
	f := fabric{near: sidewaytest.NewDevice(t, near), far: sidewaytest.NewDevice(t, far)}
	f.listener = keep(cm.Config{Device: f.far.Device}.Listen(t.Context(), "127.0.0.1:0"))(t)
	return f
}

// needsInfiniBandCM skips a test of InfiniBand's connection protocol, which RoCE has too, if the
// environment gives software devices the iWARP profile.
func needsInfiniBandCM(t *testing.T) {
	if sidewaytest.NewDevice(t, sidewaytest.Shape{}).Transport() == sideway.TransportIWARP {
		t.Skip("this test is of InfiniBand's connection messages, which iWARP does not have")
	}
}

func (f fabric) resolve(t *testing.T) *cm.ID {
	return resolve(t, cm.Config{Device: f.near.Device}, f.listener.Addr())
}

func (f fabric) connect(t *testing.T) (client, server *cm.ID) {
	client = f.resolve(t)
	server, connected := request(t, f.listener, client, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	return client, server
}

func onePort(port sidewaytest.Port) sidewaytest.Shape {
	return sidewaytest.Shape{Ports: []sidewaytest.Port{port}}
}

func TestDevicesOfEveryShapeConnect(t *testing.T) {
	for name, shape := range map[string]sidewaytest.Shape{
		"InfiniBand":  onePort(sidewaytest.Port{InfiniBand: true}),
		"second port": {Ports: []sidewaytest.Port{{Down: true}, {}}},
		"small":       {Limits: sideway.Limits{MaxWR: 4, MaxReadAtomic: 1, MaxDestReadAtomic: 2}, Features: &sideway.Features{}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, shape, shape)
			client, server := f.connect(t)
			assert.Same(t, f.far.Device, server.Device())
			carry(t, client, server, name)
		})
	}
}

func TestReadDepthsSettleOnTheSmallerDevice(t *testing.T) {
	small := sidewaytest.Shape{Limits: sideway.Limits{MaxReadAtomic: 1, MaxDestReadAtomic: 2}}
	client, _ := newFabric(t, sidewaytest.Shape{Name: "large"}, small).connect(t)
	attrs := must(client.QP().Query())
	assert.Equal(t, []uint8{2, 1}, []uint8{attrs.MaxReadAtomic, attrs.MaxDestReadAtomic})
}

func TestPathMTUIsTheCallersAndOneTooLargeIsRefused(t *testing.T) {
	needsInfiniBandCM(t)
	large, small := onePort(sidewaytest.Port{MTU: mtu.MTU4096}), onePort(sidewaytest.Port{MTU: mtu.MTU512})
	_, server := newFabric(t, small, large).connect(t)
	assert.Equal(t, mtu.MTU512, must(server.QP().Query()).PathMTU)

	f := newFabric(t, large, small)
	server, connected := request(t, f.listener, f.resolve(t), cm.Params{})
	require.ErrorContains(t, server.Accept(patient(t), cm.Params{}), "PathMTU is 4096")
	requireRefused(t, connected(), cm.RefusedMTU, "this side's MTU is 4096, but that of the peer's port is 512")
}

func TestSoftwareDeviceTakesOnlyItsOwnAddresses(t *testing.T) {
	address := func(text string) sidewaytest.Shape {
		return onePort(sidewaytest.Port{GIDs: gid.Table{{GID: gid.MustParse(text)}}})
	}
	f := newFabric(t, address("10.9.0.1"), address("10.9.0.2"))
	near, far := cm.Config{Device: f.near.Device}, cm.Config{Device: f.far.Device}
	f.listener = keep(far.Listen(t.Context(), "10.9.0.2:0"))(t)
	client, server := f.connect(t)
	assert.Equal(t, netip.MustParseAddr("10.9.0.1"), server.RemoteAddr().Addr())
	carry(t, client, server, "by address")

	_, err := near.Dial(patient(t), "10.9.0.3:7", cm.Params{})
	require.ErrorContains(t, err, "never leaves this machine; use 127.0.0.1")
	_, err = near.Listen(t.Context(), "10.9.0.2:0")
	require.ErrorIs(t, err, syscall.ENODEV)
}

func TestSoftwareDeviceTakesEverySpellingOfThisMachine(t *testing.T) {
	cfg := cm.Config{Device: sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device}
	l := keep(cfg.Listen(t.Context(), ":0"))(t)
	served := inBackground(func() error { serve(t.Context(), l); return nil })
	port := l.Addr().String()[len("[::]"):]
	for _, spelling := range []string{"", "localhost", "127.0.0.1", "[::1]", "[::]", "0.0.0.0"} {
		id := keep(cfg.Dial(patient(t), spelling+port, cm.Params{}))(t)
		ping(t, id)
		require.NoError(t, id.Close())
	}
	require.NoError(t, l.Close())
	require.NoError(t, served())
}

func TestDeviceRemovalEndsItsIDsAndNoOthers(t *testing.T) {
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	_, server := f.connect(t)
	bystander := f.resolve(t)
	var waits []func() error
	for range 2 {
		waits = append(waits,
			inBackground(func() error { _, err := f.listener.Next(context.Background()); return err }),
			inBackground(func() error { _, err := server.WaitRecv(context.Background()); return err }))
	}
	f.far.Fail()
	for _, wait := range waits {
		require.ErrorIs(t, wait(), sideway.ErrDeviceFailed)
	}
	require.ErrorIs(t, awaitEnd(t, server), sideway.ErrDeviceFailed)
	require.NoError(t, bystander.Err())
	require.ErrorIs(t, bystander.Connect(patient(t), cm.Params{}), syscall.ECONNREFUSED)
}

func TestAddressChangeEndsTheIDsOnThatAddress(t *testing.T) {
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	client, _ := f.connect(t)
	ch := newChannel(t)
	resolveOn(t, ch, cm.Config{Device: f.near.Device}, f.listener.Addr())
	require.NoError(t, f.near.SetGIDs(1, gid.Table{{GID: gid.MustParse("10.9.0.9")}}))
	require.ErrorIs(t, awaitEnd(t, client), cm.ErrAddrChanged)
	require.ErrorIs(t, expect(t, ch, cm.AddrChange).Err, cm.ErrAddrChanged)
	require.NoError(t, f.listener.Err())
}

func TestLinkThatIsDownHasNoRoute(t *testing.T) {
	cfg := cm.Config{Device: sidewaytest.NewDevice(t, onePort(sidewaytest.Port{Down: true})).Device}
	_, err := cfg.Resolve(patient(t), "127.0.0.1:7")
	require.ErrorIs(t, err, syscall.ENETUNREACH)
	require.ErrorContains(t, err, "link is up")
}

func TestDeadHostBlocksNeitherDialNorDisconnectNorClose(t *testing.T) {
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	client, server := f.connect(t)
	f.far.SetSilent(true)
	require.NoError(t, client.Disconnect())
	require.ErrorIs(t, awaitEnd(t, client), cm.ErrDisconnected)
	require.NoError(t, client.Close())

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, f.resolve(t).Connect(ctx, cm.Params{}), context.DeadlineExceeded)
	require.NoError(t, server.Err(), "a dead host hears nothing")
}

func TestDisconnectThatOvertakesEstablishedStillAccepts(t *testing.T) {
	needsInfiniBandCM(t)
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	client := f.resolve(t)
	server, connected := request(t, f.listener, client, cm.Params{}.QPNum(77))
	accepted := inBackground(func() error { return server.Accept(patient(t), cm.Params{}) })
	require.NoError(t, connected())
	f.near.SetSilent(true)
	require.NoError(t, client.Establish())
	require.NoError(t, client.Disconnect())
	f.near.SetSilent(false)
	require.NoError(t, accepted())
	require.ErrorIs(t, awaitEnd(t, server), cm.ErrDisconnected)
}

func TestQPThatCannotBeBroughtUpFailsBothSides(t *testing.T) {
	needsInfiniBandCM(t)
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	server, connected := request(t, f.listener, f.resolve(t), cm.Params{})
	f.near.FailNext(sidewaytest.ModifyQP, syscall.ETIMEDOUT)
	requireRefused(t, server.Accept(patient(t), cm.Params{}), cm.RefusedOther, "failed to set up its side")
	require.ErrorIs(t, connected(), syscall.ETIMEDOUT)
}

func TestWithoutADeviceThereIsNoFallback(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, "")
	_, err := cm.Listen("127.0.0.1:0")
	require.ErrorContains(t, err, "SIDEWAY_DEVICE=soft0")
}

func TestRequestThatLosesItsAddressInTheBacklogIsDropped(t *testing.T) {
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	l := keep(cm.Config{Device: f.far.Device, AckTimeout: 14, Backlog: 1}.Listen(t.Context(), ":0"))(t)
	ch, near := newChannel(t), cm.Config{Device: f.near.Device}
	for _, id := range []*cm.ID{resolveOn(t, ch, near, l.Addr()), resolveOn(t, ch, near, l.Addr())} {
		require.NoError(t, id.StartConnect(cm.Params{}))
	}
	expect(t, ch, cm.Rejected) // the second, so the first is waiting
	require.NoError(t, f.far.SetGIDs(1, gid.Table{{GID: gid.MustParse("10.9.0.9")}}))
	expect(t, ch, cm.Rejected)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := l.Next(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestFailedDeviceThatIsStillHeldIsNotGivenToNewIDs(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, sideway.SoftDevice)
	old := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	cm.ShareAsSoft(t, old.Device)
	l := keep(cm.Listen("127.0.0.1:0"))(t)
	require.Same(t, old.Device, l.Device())
	require.NoError(t, l.Close()) // so that no id hears of the failure
	old.Fail()

	require.NotSame(t, old.Device, keep(cm.Listen("127.0.0.1:0"))(t).Device())
}

// No device of ours has a subnet manager that can fail, so the errno is handed in.
func TestPathQueryOnInfiniBandBlamesTheSubnetManager(t *testing.T) {
	ib := onePort(sidewaytest.Port{InfiniBand: true})
	id := newFabric(t, ib, ib).resolve(t)
	for _, errno := range []syscall.Errno{syscall.ETIMEDOUT, syscall.EINVAL} {
		require.ErrorIs(t, id.ExplainRoute(errno), errno)
		require.ErrorContains(t, id.ExplainRoute(errno), "subnet manager")
		require.NotContains(t, id.ExplainRoute(errno).Error(), "ARP")
	}
}
