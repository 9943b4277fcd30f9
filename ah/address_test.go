package ah_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
)

var (
	local4, peer4 = gid.MustParse("192.0.2.1"), gid.MustParse("192.0.2.2")
	local6, peer6 = gid.MustParse("fe80::1"), gid.MustParse("fe80::2")

	roce = ah.PortFacts{Num: 1, Ethernet: true, GIDs: gid.Table{
		{Port: 1, Index: 0, GID: local6, Type: gid.RoCEv1, Netdev: "eth0"},
		{Port: 1, Index: 1, GID: local6, Type: gid.RoCEv2, Netdev: "eth0"},
		{Port: 1, Index: 2, GID: local4, Type: gid.RoCEv1, Netdev: "eth0"},
		{Port: 1, Index: 3, GID: local4, Type: gid.RoCEv2, Netdev: "eth0"},
	}}
	infiniband = ah.PortFacts{Num: 2, GIDs: gid.Table{{Port: 2, GID: local6}}}

	blank = ah.NewAddressHandleAttribute()
)

//sidewayvet:ignore badattribute It shows the refusal.
func Example() {
	address, err := ah.NewAddressHandleAttribute().DestGID(gid.MustParse("192.0.2.2")).TrafficClass(106).Build()
	fmt.Println(address, err)

	_, err = ah.NewAddressHandleAttribute().ServiceLevel(16).Build()
	fmt.Println(err)
	// Output:
	// to ::ffff:192.0.2.2, hop limit 64, traffic class 106 <nil>
	// ah: no destination: set DestGID (RoCE) or a DestLID other than 0 (InfiniBand); ServiceLevel 16 is out of range: use 0 to 15
}

func TestBuildKeepsEveryValue(t *testing.T) {
	got, err := blank.SourceGID(roce.GIDs[3]).DestGID(peer4).DestGIDType(gid.RoCEv2).DestLID(9).ServiceLevel(15).
		TrafficClass(106).FlowLabel(0xfffff).HopLimit(1).StaticRate(ah.Rate100Gbps).SourcePathBits(127).Build()
	require.NoError(t, err)
	require.Equal(t, ah.Address{
		Port: 1, DestLID: 9, ServiceLevel: 15, SourcePathBits: 127, StaticRate: 16, Global: true, DestGID: peer4,
		SourceGIDIndex: 3, SourceGIDSet: true, SourceGID: local4, DestGIDType: gid.RoCEv2, HopLimit: 1, TrafficClass: 106, FlowLabel: 0xfffff,
	}, got)
	require.Equal(t, "to ::ffff:192.0.2.2, RoCE v2, LID 9, from slot 3 (::ffff:192.0.2.1), port 1, service level 15, "+
		"source path bits 127, rate 100 Gb/s, hop limit 1, traffic class 106, flow label 0xfffff", got.String())
}

func TestTheLastSourceSetCounts(t *testing.T) {
	got, err := blank.DestGID(peer4).SourceGID(gid.Entry{Port: 2}).SourceGIDIndex(1).Build()
	require.NoError(t, err)
	require.Equal(t, ah.Address{Global: true, DestGID: peer4, SourceGIDIndex: 1, SourceGIDSet: true, HopLimit: 64}, got)
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestBuildRefusesWhatNoDeviceTakes(t *testing.T) {
	good := blank.DestGID(peer4)
	for want, builder := range map[string]ah.AddressHandleAttribute{
		"no destination":                         blank.DestLID(0),
		"DestGID :: is zero":                     blank.DestGID(gid.GID{}).DestLID(1),
		"DestGID ::ffff:0.0.0.0 is zero":         blank.DestGID(gid.MustParse("0.0.0.0")),
		"SourceGID is zero":                      good.SourceGID(gid.Entry{}),
		"SourceGID ff0e::1 is a multicast group": good.SourceGID(gid.Entry{GID: gid.MustParse("ff0e::1")}),
		"entry of port 1, but Port is 2":         good.Port(2).SourceGID(roce.GIDs[3]),
		"SourceGIDIndex -1 is out of range":      good.SourceGIDIndex(-1),
		"SourceGIDIndex 256 is out of range":     good.SourceGIDIndex(256),
		"DestGIDType 3 is unknown":               good.DestGIDType(3),
		"ServiceLevel 16 is out of range":        good.ServiceLevel(16),
		"FlowLabel 0x100000 is out of range":     good.FlowLabel(1 << 20),
		"SourcePathBits 128 is out of range":     good.SourcePathBits(128),
		"StaticRate 100 is not a rate code":      good.StaticRate(100),
	} {
		got, err := builder.Build()
		require.ErrorContains(t, err, want)
		require.Zero(t, got)
	}
}

func TestValidateRefusesFieldsThatWouldBeIgnored(t *testing.T) {
	require.ErrorContains(t, ah.Address{DestLID: 1, DestGID: peer4}.Validate(), "set Global too")
	require.ErrorContains(t, ah.Address{Global: true, DestGID: peer4, SourceGIDIndex: 3}.Validate(), "set SourceGIDSet too")
}

func TestParseRateTellsSpeedsFromCodes(t *testing.T) {
	for text, want := range map[string]ah.Rate{
		"10": ah.Rate10Gbps, "100G": ah.Rate100Gbps, "400 Gb/sec": ah.Rate400Gbps, "0": ah.RateMax, "IBV_RATE_MAX": ah.RateMax,
		"2.5": ah.Rate2500Mbps, "IBV_RATE_2_5_GBPS": ah.Rate2500Mbps, "ibv_rate_25_gbps": ah.Rate25Gbps,
	} {
		got, err := ah.ParseRate(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "16", "fast"} {
		_, err := ah.ParseRate(text)
		require.ErrorContains(t, err, "use one of max, 2.5 Gb/s", text)
	}
}
