package sideway_test

// These tests are of what Prepare, Connect and CreateAH choose when the caller does not.

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// gids fills the first slots of a table. An empty text leaves its slot empty.
func gids(addresses ...string) gid.Table {
	table := gid.Table{}
	for i, address := range addresses {
		if address != "" {
			table = append(table, gid.Entry{Index: i, GID: gid.MustParse(address)})
		}
	}
	return table
}

func inSubnet(subnet string) sideway.ConnectOptions {
	return sideway.ConnectOptions{GIDFilters: []gid.Filter{gid.InSubnet(netip.MustParsePrefix(subnet))}}
}

func TestPrepareTakesThePortThatMeetsTheFilters(t *testing.T) {
	ports := []sidewaytest.Port{{GIDs: gids("192.0.2.1")}, {GIDs: gids("198.51.100.1")}}
	s := setup{dev: sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: ports}).Device}
	qp := s.reset(t).qp
	for i, subnet := range []string{"198.51.100.0/24", "192.0.2.0/24"} { // Prepare may be repeated
		require.NoError(t, errOf(qp.Prepare(inSubnet(subnet))))
		require.EqualValues(t, 2-i, must(qp.Query()).Port)
	}
	requireRefused(t, errOf(qp.Prepare(inSubnet("203.0.113.0/24"))), "192.0.2.1", "198.51.100.1")

	onFirst := inSubnet("198.51.100.0/24")
	onFirst.Port = 1
	requireRefused(t, errOf(qp.Prepare(onFirst)), "192.0.2.1")
}

func TestActivePortWithNoAddressIsPassedOver(t *testing.T) {
	ports := []sidewaytest.Port{{GIDs: gids()}, {GIDs: gids("198.51.100.1")}}
	s := setup{dev: sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: ports}).Device}
	a, b := s.pair(t)
	exchange(t, a, b)
	handle := must(a.pd.CreateAH(must(ah.NewAddressHandleAttribute().DestGID(b.addr.GID).Build())))
	require.EqualValues(t, 2, handle.Address().Port)
}

func TestConnectFindsThePreparedAddressInItsNewSlot(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{GIDs: gids("fe80::1", "192.0.2.1")}}})
	s := setup{dev: dev.Device}
	a, b := s.prepared(t), s.prepared(t)

	require.NoError(t, dev.SetGIDs(1, gids("fe80::1", "192.0.2.7")))
	requireRefused(t, a.qp.Connect(b.addr), "192.0.2.1", "no longer", "192.0.2.7")

	require.NoError(t, dev.SetGIDs(1, gids("fe80::1", "", "192.0.2.1")))
	require.NoError(t, a.qp.Connect(b.addr))
	require.NoError(t, b.qp.Connect(a.addr))
	exchange(t, a, b)
}

func partitioned(t *testing.T, keys ...uint16) setup {
	return setup{dev: sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{InfiniBand: true, PKeys: keys}}}).Device}
}

func TestPrepareTakesAPartitionOfWhichThePortIsAFullMember(t *testing.T) {
	for _, c := range []struct {
		keys []uint16
		want int
	}{
		{[]uint16{0xffff, 0x8001}, 0},
		{[]uint16{0x7fff, 0x8000, 0x8001}, 2}, // 0x8000 is an empty slot
		{[]uint16{0x7fff, 0x8001, 0xffff}, 2}, // the same partition comes first
	} {
		a, b := partitioned(t, c.keys...).pair(t)
		require.EqualValues(t, c.want, must(a.qp.Query()).PKeyIndex, "%#x", c.keys)
		exchange(t, a, b)
	}
	limited := partitioned(t, 0x7fff, 0x0001)
	require.Zero(t, must(limited.prepared(t).qp.Query()).PKeyIndex)
}

func TestPKeyChoosesThePartition(t *testing.T) {
	s := partitioned(t, 0x7fff, 0x0001, 0x8001, 0)
	qp := s.reset(t).qp
	for key, want := range map[sideway.PKey]uint16{0xffff: 0, 0x7fff: 0, 0x0001: 2} {
		require.NoError(t, errOf(qp.Prepare(sideway.ConnectOptions{PKey: key})))
		require.Equal(t, want, must(qp.Query()).PKeyIndex)
	}
	requireRefused(t, errOf(qp.Prepare(sideway.ConnectOptions{PKey: 0x8000})), "not in partition 0x8000", "[0x7fff 0x0001 0x8001]")
	requireRefused(t, errOf(qp.Prepare(sideway.ConnectOptions{PKey: 1, PKeyIndex: 1})), "set only one")
}
