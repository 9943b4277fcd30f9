package gid_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
)

// slot makes an entry of port 1 from an address with its prefix length.
func slot(index int, address string, version gid.Type, netdev string) gid.Entry {
	subnet := netip.MustParsePrefix(address)
	return gid.Entry{Port: 1, Index: index, GID: gid.FromAddr(subnet.Addr()), Type: version, Netdev: netdev, Subnet: subnet}
}

// usual is what Linux gives an interface with one IPv4 address.
func usual(first int) gid.Table {
	return gid.Table{
		slot(first, "fe80::1/64", gid.RoCEv1, "eth0"),
		slot(first+1, "fe80::1/64", gid.RoCEv2, "eth0"),
		slot(first+2, "192.0.2.1/24", gid.RoCEv1, "eth0"),
		slot(first+3, "192.0.2.1/24", gid.RoCEv2, "eth0"),
	}
}

func Example() {
	table := gid.Table{
		{Port: 1, Index: 0, GID: gid.MustParse("fe80::1"), Type: gid.RoCEv2, Netdev: "eth0"},
		{Port: 1, Index: 1, GID: gid.MustParse("192.0.2.1"), Type: gid.RoCEv2, Netdev: "eth0"},
	}
	best, _ := table.Select()
	fmt.Println(best)
	best, _ = table.Select(gid.ForPeer(gid.MustParse("fe80::2")))
	fmt.Println(best)
	// Output:
	// port 1 slot 1 (::ffff:192.0.2.1, RoCE v2, eth0)
	// port 1 slot 0 (fe80::1, RoCE v2, eth0)
}

func TestSelectChoosesTheSlotThatWorks(t *testing.T) {
	peer := func(text string) gid.Filter { return gid.ForPeer(gid.MustParse(text)) }
	macvlan := make(gid.Table, 256)
	copy(macvlan[4:], usual(4))
	multihomed := append(usual(0),
		slot(5, "198.51.100.1/24", gid.RoCEv2, "eth1"),
		slot(6, "198.51.100.2/24", gid.RoCEv2, "eth1"),
		slot(7, "fd00::1/64", gid.RoCEv2, "eth1"))
	infiniband := gid.Table{slot(1, "fec0::2/64", gid.IB, ""), slot(0, "fe80::2:c903:0:1/64", gid.IB, "")}

	for name, c := range map[string]struct {
		table   gid.Table
		filters []gid.Filter
		want    int
	}{
		"v2 IPv4 first":             {usual(0), nil, 3},
		"macvlan":                   {macvlan, nil, 7},
		"routable before local":     {gid.Table{slot(0, "fe80::1/64", gid.RoCEv2, "eth0"), slot(1, "fd00::1/8", gid.RoCEv2, "eth0")}, nil, 1},
		"visible interface":         {gid.Table{slot(3, "192.0.2.1/24", gid.RoCEv2, ""), slot(7, "192.0.2.2/24", gid.RoCEv2, "net1")}, nil, 7},
		"hidden if nothing else":    {gid.Table{slot(3, "192.0.2.1/24", gid.RoCEv2, "")}, nil, 3},
		"v2 link-local before v1":   {usual(0)[:3], nil, 1},
		"lowest index":              {multihomed, nil, 3},
		"peer's version":            {usual(0), []gid.Filter{peer("192.0.2.9"), gid.OfType(gid.RoCEv1)}, 2},
		"peer's family":             {usual(0), []gid.Filter{peer("fd00::9")}, 1},
		"peer's subnet":             {multihomed, []gid.Filter{peer("198.51.100.9")}, 5},
		"peer behind a router":      {multihomed, []gid.Filter{peer("2001:db8::9")}, 7},
		"peer is this port":         {multihomed, []gid.Filter{peer("198.51.100.2")}, 6},
		"peer is link-local":        {multihomed, []gid.Filter{peer("fe80:1::9")}, 1},
		"peer is an IPv4 group":     {multihomed, []gid.Filter{peer("239.1.2.3")}, 3},
		"peer is an IPv6 group":     {multihomed, []gid.Filter{peer("ff0e::1")}, 7},
		"peer is unknown":           {multihomed, []gid.Filter{peer("::"), {}}, 3},
		"subnet":                    {multihomed, []gid.Filter{gid.InSubnet(netip.MustParsePrefix("198.51.100.0/24"))}, 5},
		"subnet in mapped form":     {multihomed, []gid.Filter{gid.InSubnet(netip.MustParsePrefix("::ffff:198.51.100.0/120"))}, 5},
		"interface":                 {multihomed, []gid.Filter{gid.OnInterface("eth1")}, 5},
		"index":                     {multihomed, []gid.Filter{gid.AtIndex(0)}, 0},
		"InfiniBand":                {infiniband, nil, 0},
		"InfiniBand, whatever peer": {infiniband, []gid.Filter{peer("fec0::9")}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := c.table.Select(c.filters...)
			require.NoError(t, err)
			require.Equal(t, c.want, got.Index)
		})
	}
}

func TestSelectNeverFallsBackToSlotZero(t *testing.T) {
	_, err := usual(0)[:2].Select(gid.OnPort(1), gid.ForPeer(gid.MustParse("192.0.2.9")))
	require.ErrorIs(t, err, gid.ErrNotFound)
	require.EqualError(t, err, "gid: no usable source GID: none is on port 1 and in the IP family of peer ::ffff:192.0.2.9; "+
		"add such an address or use one of the filled slots: port 1 slot 0 (fe80::1, RoCE v1, eth0), port 1 slot 1 (fe80::1, RoCE v2, eth0)")

	for want, filter := range map[string]gid.Filter{
		`on interface "eth9"`: gid.OnInterface("eth9"), "at index -1": gid.AtIndex(-1), "on port 2": gid.OnPort(2),
		"of type IB": gid.OfType(gid.IB), "in subnet invalid Prefix": gid.InSubnet(netip.Prefix{}),
	} {
		_, err := usual(0).Select(filter)
		require.ErrorContains(t, err, want)
	}
}

func TestSelectFromAnEmptyTableNamesTheNamespace(t *testing.T) {
	for _, table := range []gid.Table{nil, make(gid.Table, 256)} {
		_, err := table.Select()
		require.ErrorIs(t, err, gid.ErrNotFound)
		require.ErrorContains(t, err, "no RoCE address in this network namespace")
		require.Equal(t, "none", table.String())
	}
}

func TestLookupGoesByIndexAndSkipsEmptySlots(t *testing.T) {
	table := append(usual(4), gid.Entry{Port: 1, Index: 8}, gid.Entry{Port: 1, Index: 9, GID: gid.MustParse("fe80::")})
	got, ok := table.Lookup(1, 7)
	require.True(t, ok)
	require.Equal(t, table[3], got)
	for _, index := range []int{-1, 0, 8, 9} {
		_, ok := table.Lookup(1, index)
		require.False(t, ok, index)
	}
	_, ok = table.Lookup(2, 7)
	require.False(t, ok)
}

// Soft-RoCE has 1,024 slots, but an address has 8 bits for the index.
func TestSlotThatNoAddressCanNameIsNotChosen(t *testing.T) {
	table := gid.Table{
		{Port: 1, Index: 255, GID: gid.MustParse("198.51.100.1"), Type: gid.RoCEv2},
		{Port: 1, Index: 256, GID: gid.MustParse("192.0.2.1"), Type: gid.RoCEv2},
	}
	chosen, err := table.Select(gid.ForPeer(table[1].GID))
	require.NoError(t, err)
	require.Equal(t, 255, chosen.Index)
	_, err = table.Select(gid.AtIndex(256))
	require.ErrorContains(t, err, "at index 256 and in a slot up to 255")
}

func TestLinkLocalComesLastInBothFamilies(t *testing.T) {
	var table gid.Table
	for i, address := range []string{"fe80::1", "169.254.3.4", "fd00::1", "192.0.2.1"} {
		table = append(table, gid.Entry{Port: 1, Index: i, GID: gid.MustParse(address), Type: gid.RoCEv2})
	}
	for i := range table { // each is better than all before it
		best, err := table[:i+1].Select()
		require.NoError(t, err)
		require.Equal(t, table[i], best)
	}
	for peer, want := range map[string]int{"198.51.100.1": 3, "169.254.9.9": 1, "fe80::2": 0} {
		best, err := table.Select(gid.ForPeer(gid.MustParse(peer)))
		require.NoError(t, err)
		require.Equal(t, table[want], best)
	}
}
