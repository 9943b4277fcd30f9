//go:build rxe

package cm_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/rxetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func init() {
	checkKernel = func(t *testing.T) func() {
		before := rxetest.Resources(t, rxetest.Device)
		return func() { rxetest.AwaitResources(t, rxetest.Device, before) }
	}
}

func TestLoopbackOnARealDeviceSaysWhatToUse(t *testing.T) {
	for _, cfg := range []cm.Config{{}, {Device: sidewaytest.Open(t)}} {
		for _, address := range []string{"127.0.0.1:7471", "localhost:7471", "[::1]:7471"} {
			_, err := cfg.Dial(patient(t), address, cm.Params{})
			assert.ErrorContains(t, err, "such as 192.0.2.1, or set SIDEWAY_DEVICE=soft0", address)
			_, err = cfg.Listen(patient(t), address)
			assert.ErrorContains(t, err, "such as 192.0.2.1, or set SIDEWAY_DEVICE=soft0", address)
		}
	}
}

func TestAddressWithoutARouteSaysSo(t *testing.T) {
	_, err := cm.Dial(patient(t), "198.51.100.9:7471")
	require.ErrorIs(t, err, syscall.ENETUNREACH)
	require.ErrorContains(t, err, "cm: resolve 198.51.100.9:7471")
}

func TestIPv6LinkLocalConnects(t *testing.T) {
	entry := must(sidewaytest.Open(t).QueryGIDs(1))[0]
	local := entry.GID.Addr()
	_, err := cm.Listen(netip.AddrPortFrom(local, 0).String())
	require.ErrorContains(t, err, "needs its interface")

	l := keep(cm.Listen(":0"))(t)
	client := resolve(t, cm.Config{}, netip.AddrPortFrom(local.WithZone(entry.Netdev), l.Addr().Port()))
	server, connected := request(t, l, client, cm.Params{})
	require.NoError(t, server.Accept(patient(t), cm.Params{}))
	require.NoError(t, connected())
	assert.Equal(t, local, server.RemoteAddr().Addr().WithZone(""))
	carry(t, client, server, "over IPv6")
}
