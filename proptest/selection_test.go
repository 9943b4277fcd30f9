//go:build !rxe && !model

package proptest_test

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
)

// filterCase is a filter, and what it should keep.
type filterCase struct {
	gid.Filter
	keeps func(gid.Entry) bool
}

var genFilterCases = rapid.Custom(func(t *rapid.T) []filterCase {
	peer := genHostGID.Draw(t, "peer")
	version := genUpTo(gid.RoCEv1, gid.RoCEv2).Draw(t, "type")
	subnet := netip.MustParsePrefix(rapid.SampledFrom([]string{"192.0.2.0/24", "fd00::/8"}).Draw(t, "subnet"))
	index := rapid.IntRange(0, 7).Draw(t, "index")
	port := rapid.ByteRange(1, 2).Draw(t, "port")
	all := []filterCase{
		{gid.ForPeer(peer), func(e gid.Entry) bool { return e.GID.IsIPv4() == peer.IsIPv4() }},
		{gid.OfType(version), func(e gid.Entry) bool { return e.Type == version }},
		{gid.InSubnet(subnet), func(e gid.Entry) bool { return subnet.Contains(e.GID.Addr()) }},
		{gid.OnInterface("eth1"), func(e gid.Entry) bool { return e.Netdev == "eth1" }},
		{gid.AtIndex(index), func(e gid.Entry) bool { return e.Index == index }},
		{gid.OnPort(port), func(e gid.Entry) bool { return e.Port == port }},
	}
	return rapid.Permutation(all).Draw(t, "filters")[:rapid.IntRange(0, 3).Draw(t, "count")]
})

func TestSelectionObeysItsFiltersInAnyOrderOfTheTable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		table := genRoCETable.Draw(t, "table")
		eligible := slices.DeleteFunc(slices.Clone(table), func(e gid.Entry) bool { return e.GID.IsZero() })
		var filters []gid.Filter
		for _, c := range genFilterCases.Draw(t, "filters") {
			filters = append(filters, c.Filter)
			eligible = slices.DeleteFunc(eligible, func(e gid.Entry) bool { return !c.keeps(e) })
		}

		chosen, err := table.Select(filters...)
		again, errAgain := rapid.Permutation(table).Draw(t, "shuffled").Select(filters...)
		require.Equal(t, chosen, again)
		if len(eligible) == 0 {
			require.ErrorIs(t, err, gid.ErrNotFound)
			require.EqualError(t, errAgain, err.Error())
			return
		}
		require.NoError(t, err)
		require.Contains(t, eligible, chosen)
	})
}

func TestResolveSucceedsExactlyWhenASourceSuitsTheDestination(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		port := ah.PortFacts{Num: 1, Ethernet: true, GIDs: genRoCETable.Draw(t, "table")}
		dest := genHostGID.Draw(t, "dest")
		version := genGIDType.Draw(t, "type")
		builder := ah.NewAddressHandleAttribute().DestGID(dest).DestGIDType(version)
		index := rapid.IntRange(-8, 7).Draw(t, "index")
		if index >= 0 {
			builder = builder.SourceGIDIndex(index)
		}
		suits := func(e gid.Entry) bool {
			return e.Port == 1 && !e.GID.IsZero() && e.GID.IsIPv4() == dest.IsIPv4() &&
				(version == gid.IB || version == e.Type) && (index < 0 || index == e.Index)
		}
		address, err := builder.Build()
		require.NoError(t, err)

		resolved, err := address.Resolve(port)
		if !slices.ContainsFunc(port.GIDs, suits) {
			require.Error(t, err)
			return
		}
		require.NoError(t, err)
		source, _ := port.GIDs.Lookup(resolved.Port, resolved.SourceGIDIndex)
		require.True(t, suits(source), "%v", source)
		again, err := resolved.Resolve(port)
		require.NoError(t, err)
		require.Equal(t, resolved, again)
	})
}
