package ah_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
)

func resolve(t *testing.T, builder ah.AddressHandleAttribute, port ah.PortFacts) (ah.Address, error) {
	t.Helper()
	address, err := builder.Build()
	require.NoError(t, err)
	return address.Resolve(port)
}

func TestResolveFillsInPortSourceAndHopLimit(t *testing.T) {
	got, err := ah.Address{Global: true, DestGID: peer4}.Resolve(roce)
	require.NoError(t, err)
	require.Equal(t, ah.Address{Port: 1, Global: true, DestGID: peer4, SourceGIDIndex: 3, SourceGIDSet: true, SourceGID: local4, HopLimit: 64}, got)

	got, err = resolve(t, blank.DestLID(7), infiniband)
	require.NoError(t, err)
	require.Equal(t, ah.Address{Port: 2, DestLID: 7}, got)
}

func TestResolveAcceptsWhatDevicesDo(t *testing.T) {
	for name, c := range map[string]struct {
		builder ah.AddressHandleAttribute
		port    ah.PortFacts
		slot    int
	}{
		"the peer's RoCE version": {blank.DestGID(peer4).DestGIDType(gid.RoCEv1), roce, 2},
		"the peer's family":       {blank.DestGID(peer6), roce, 1},
		"a LID on RoCE":           {blank.DestGID(local6).SourceGIDIndex(0).DestLID(1).ServiceLevel(1).HopLimit(64), roce, 0},
		"an IPv4 group":           {blank.DestGID(gid.MustParse("239.1.2.3")).DestLID(0xc001), roce, 3},
		"an IPv4 group on v1":     {blank.DestGID(gid.MustParse("ff0e::ffff:239.1.2.3")).SourceGIDIndex(2), roce, 2},
		"an InfiniBand group":     {blank.DestGID(gid.MustParse("ff12:401b:ffff::1")).DestLID(0xc001), infiniband, 0},
		"a GID on InfiniBand":     {blank.DestGID(peer6).DestLID(7), infiniband, 0},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := resolve(t, c.builder, c.port)
			require.NoError(t, err)
			require.Equal(t, c.slot, got.SourceGIDIndex)
		})
	}
}

func TestResolveRefusesWhatCannotWork(t *testing.T) {
	needsGRH, onlyLinkLocal := infiniband, roce
	needsGRH.GRHRequired, onlyLinkLocal.GIDs = true, roce.GIDs[:2]
	stale := gid.Entry{Port: 1, Index: 3, GID: gid.MustParse("192.0.2.77"), Type: gid.RoCEv2}

	for name, c := range map[string]struct {
		builder ah.AddressHandleAttribute
		port    ah.PortFacts
		want    []string
	}{
		"only a LID on RoCE":          {blank.DestLID(1), roce, []string{"port 1 is RoCE and needs a destination GID", "set DestGID"}},
		"no GRH where one is needed":  {blank.DestLID(1), needsGRH, []string{"requires a GRH", "set DestGID"}},
		"LID 0 on InfiniBand":         {blank.DestGID(peer6), infiniband, []string{"destination LID 0", "subnet manager"}},
		"a RoCE peer from InfiniBand": {blank.DestGID(peer4).DestGIDType(gid.RoCEv2), infiniband, []string{"is InfiniBand, but peer ::ffff:192.0.2.2 is RoCE v2"}},
		"another port":                {blank.DestGID(peer4).Port(2), roce, []string{"for port 2, but the queue pair is on port 1"}},
		"mixed families":              {blank.DestGID(peer4).SourceGIDIndex(0), roce, []string{"fe80::1", "192.0.2.2", "different IP families", "use port 1 slot 3"}},
		"mixed families, no way out":  {blank.DestGID(peer4).SourceGIDIndex(0), onlyLinkLocal, []string{"no slot would do", "slot 1 (fe80::1"}},
		"no source of the family":     {blank.DestGID(peer4), onlyLinkLocal, []string{"no usable source GID", "slot 1 (fe80::1"}},
		"mixed versions":              {blank.DestGID(peer4).DestGIDType(gid.RoCEv1).SourceGIDIndex(3), roce, []string{"RoCE v2", "speaks RoCE v1", "use port 1 slot 2"}},
		"an empty slot":               {blank.DestGID(peer4).SourceGIDIndex(9), roce, []string{"slot 9 of port 1 is empty", "slot 3 (::ffff:192.0.2.1"}},
		"a changed table":             {blank.DestGID(peer4).SourceGID(stale), roce, []string{"has changed", "holds ::ffff:192.0.2.1, not ::ffff:192.0.2.77"}},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := resolve(t, c.builder, c.port)
			for _, want := range c.want {
				require.ErrorContains(t, err, want)
			}
			require.Zero(t, got)
		})
	}
}

func TestResolveChecksAnAddressThatSkippedBuild(t *testing.T) {
	_, err := ah.Address{Global: true}.Resolve(roce)
	require.ErrorContains(t, err, "DestGID :: is zero")
	require.ErrorContains(t, err, "slot 3 (::ffff:192.0.2.1")
}

func TestBuildAndResolveDoNotAllocate(t *testing.T) {
	var err error
	allocs := testing.AllocsPerRun(10, func() {
		address, _ := blank.DestGID(peer4).Build()
		_, err = address.Resolve(roce)
	})
	require.NoError(t, err)
	require.Zero(t, allocs)
}
