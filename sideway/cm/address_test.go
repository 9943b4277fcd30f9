package cm_test

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestLookup(t *testing.T) {
	addr := netip.MustParseAddrPort
	for _, c := range []struct {
		query cm.Query
		want  cm.AddrInfo
	}{
		{cm.Query{Destination: "192.0.2.7", Service: "7471"}, cm.AddrInfo{Destination: addr("192.0.2.7:7471")}},
		{cm.Query{Destination: " [2001:DB8::1] ", Service: " 80 "}, cm.AddrInfo{Destination: addr("[2001:db8::1]:80")}},
		{cm.Query{Destination: "fe80::1%eth0", Service: "http"}, cm.AddrInfo{Destination: addr("[fe80::1%eth0]:80")}},
		{cm.Query{Destination: "::ffff:192.0.2.7", Service: "1"}, cm.AddrInfo{Destination: addr("192.0.2.7:1")}},
		{cm.Query{Destination: "localhost", Service: "domain", PortSpace: cm.UDP}, cm.AddrInfo{Destination: addr("127.0.0.1:53")}},
		{cm.Query{Source: "192.0.2.1", Destination: "192.0.2.7", Service: "9"}, cm.AddrInfo{Source: addr("192.0.2.1:0"), Destination: addr("192.0.2.7:9")}},
		{cm.Query{SourceService: "8", Destination: "::1", Service: "9"}, cm.AddrInfo{Source: addr("[::]:8"), Destination: addr("[::1]:9")}},
		{cm.Query{Passive: true, Service: "9"}, cm.AddrInfo{Source: addr("[::]:9")}},
		{cm.Query{Passive: true, Source: "192.0.2.1", SourceService: "9"}, cm.AddrInfo{Source: addr("192.0.2.1:9")}},
	} {
		infos, err := cm.Lookup(t.Context(), c.query)
		require.NoError(t, err, "%+v", c.query)
		assert.Equal(t, c.want, infos[0], "%+v", c.query)
	}
	for want, query := range map[string]cm.Query{
		"different IP families": {Source: "::1", Destination: "192.0.2.7"},
		"invalid port":          {Destination: "192.0.2.7", Service: "65536"},
		"no Destination":        {Passive: true, Destination: "192.0.2.7"},
	} {
		_, err := cm.Lookup(t.Context(), query)
		assert.ErrorContains(t, err, want)
	}
	_, err := cm.Dial(t.Context(), "192.0.2.7")
	assert.ErrorContains(t, err, "write host:port")
}

func TestPortInUseIsSaidSoWhicheverAddressHoldsIt(t *testing.T) {
	wildcard := func(port uint16) string { return netip.AddrPortFrom(netip.IPv4Unspecified(), port).String() }
	exact, everywhere := listen(t, cm.Config{}).Addr(), keep(cm.Listen(":0"))(t).Addr()
	for _, address := range []string{exact.String(), wildcard(exact.Port()), at(everywhere.Port()).String(), wildcard(everywhere.Port())} {
		_, err := cm.Listen(address)
		assert.ErrorIs(t, err, syscall.EADDRINUSE, address)
	}
	if sidewaytest.Has(t, sidewaytest.UD) {
		keep(cm.Config{PortSpace: cm.UDP}.Listen(t.Context(), exact.String()))(t)
	}
}

func TestPortIsFreeAtOnceAfterCloseThoughConnectionsLive(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	require.NoError(t, l.Close())
	keep(cm.Listen(l.Addr().String()))(t)
}

func TestReuseAddrSharesAPortAmongIDsThatDoNotListen(t *testing.T) {
	ch := newChannel(t)
	first, second, plain := must(ch.NewID(cm.Config{ReuseAddr: true})), must(ch.NewID(cm.Config{})), must(ch.NewID(cm.Config{}))
	require.NoError(t, first.Bind(at(0)))
	require.NoError(t, second.SetReuseAddr(true))
	require.NoError(t, second.Bind(first.LocalAddr()))
	require.ErrorIs(t, plain.Bind(first.LocalAddr()), syscall.EADDRINUSE)
	require.ErrorIs(t, first.Listen(0), syscall.EADDRINUSE)

	require.NoError(t, second.Close())
	require.NoError(t, first.Listen(0))
	require.NoError(t, resolveOn(t, ch, cm.Config{}, first.LocalAddr()).StartConnect(cm.Params{}))
	expect(t, ch, cm.ConnectRequest)
}

func TestIPv6OnlyKeepsIPv4Out(t *testing.T) {
	l := keep(cm.Config{IPv6Only: true}.Listen(t.Context(), "[::]:0"))(t)
	_, err := cm.Dial(patient(t), at(l.Addr().Port()).String())
	if sidewaytest.Open(t).Transport() == sideway.TransportIWARP {
		requireRejected(t, err, cm.RejectNoListener) // TCP refuses it
		return
	}
	requireRejected(t, err, cm.RejectByPeer) // as for any port that listens on another address
}

func TestSourceIsUsed(t *testing.T) {
	free := listen(t, cm.Config{})
	require.NoError(t, free.Close())
	client, server := pairWith(t, cm.Config{Source: free.Addr().String()}, cm.Config{}, cm.Params{}, cm.Params{})
	assert.Equal(t, free.Addr(), client.LocalAddr())
	assert.Equal(t, free.Addr(), server.RemoteAddr())
	assert.Equal(t, host, resolve(t, cm.Config{Source: host.String()}, at(7)).LocalAddr().Addr())
}

func TestForeignLocalAddressGetsOneThatWouldDo(t *testing.T) {
	_, err := cm.Listen("198.51.100.9:0")
	require.ErrorContains(t, err, "198.51.100.9 is no address of an RDMA device")
	require.ErrorContains(t, err, exampleAdvice())
}

// exampleAdvice is what an error says of an address that would do.
func exampleAdvice() string {
	if testbed.InfiniBand() { // no interface lists the model's address
		return "needs an IPoIB address, and the port has none"
	}
	return host.String()
}

func TestPortAddrLeadsToItsPort(t *testing.T) {
	dev := sidewaytest.Open(t)
	addr, err := cm.PortAddr(dev, 1)
	if testbed.InfiniBand() {
		require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
		require.ErrorContains(t, err, exampleAdvice())
		return
	}
	require.NoError(t, err)
	l := keep(cm.Config{Device: dev}.Listen(t.Context(), netip.AddrPortFrom(addr, 0).String()))(t)
	assert.EqualValues(t, 1, resolve(t, cm.Config{Device: dev}, l.Addr()).Port())

	_, err = cm.PortAddr(sidewaytest.NewDevice(t, onePort(sidewaytest.Port{GIDs: gid.Table{}})).Device, 1)
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
}

func TestSoftwareDeviceKeepsZones(t *testing.T) {
	linkLocal := func(text string) sidewaytest.Shape {
		return onePort(sidewaytest.Port{GIDs: gid.Table{{GID: gid.MustParse(text)}}})
	}
	f := newFabric(t, linkLocal("fe80::1"), linkLocal("fe80::2"))
	f.listener = keep(cm.Config{Device: f.far.Device}.Listen(t.Context(), "[fe80::2%net7]:0"))(t)
	client, server := f.connect(t)
	assert.Equal(t, "fe80::2%net7", f.listener.Addr().Addr().String())
	assert.Equal(t, f.listener.Addr(), client.RemoteAddr())
	assert.Equal(t, "fe80::1%net7", server.RemoteAddr().Addr().String())
}
