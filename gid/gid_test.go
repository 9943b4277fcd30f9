package gid_test

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
)

var mapped = gid.GID{10: 0xff, 0xff, 192, 0, 2, 1}

func TestParseTakesWhatTheToolsPrint(t *testing.T) {
	for _, text := range []string{
		"192.0.2.1",
		" [::FFFF:192.0.2.1]\n",
		"0000:0000:0000:0000:0000:ffff:c000:0201",            // sysfs
		"00000000000000000000ffffc0000201",                   // the pingpong tools' exchange
		"0x00000000000000000000FFFFC0000201",                 // as one number
		"00:00:00:00:00:00:00:00:00:00:255:255:192:00:02:01", // perftest
	} {
		got, err := gid.Parse(text)
		require.NoError(t, err, text)
		require.Equal(t, mapped, got, text)
	}
	require.Equal(t, gid.GID{0xfe, 0x80, 15: 1}, gid.MustParse("fe80::1%eth0"))
}

func TestParseRefusesOtherText(t *testing.T) {
	for _, text := range []string{"", "3", "eth0", "192.0.2", "192.0.2.1:4791", "192.0.2.0/24", "ffffc0000201", strings.Repeat("256:", 15) + "1", "a\nb"} {
		_, err := gid.Parse(text)
		require.ErrorContains(t, err, "write it as an IP address", text)
		require.NotContains(t, err.Error(), "\n")
	}
	_, err := gid.Parse(strings.Repeat(":", 1<<20))
	require.ErrorContains(t, err, "over the limit")
	require.Panics(t, func() { gid.MustParse("eth0") })
}

func TestKindsOfAddress(t *testing.T) {
	type kind struct{ zero, unspecified, ipv4, multicast, linkLocal bool }
	for text, want := range map[string]kind{
		"::":          {zero: true, unspecified: true},
		"0.0.0.0":     {unspecified: true, ipv4: true},
		"fe80::":      {unspecified: true, linkLocal: true},
		"fe80::1":     {linkLocal: true},
		"fd00::1":     {},
		"192.0.2.1":   {ipv4: true},
		"169.254.0.1": {ipv4: true, linkLocal: true},
		"239.1.2.3":   {ipv4: true, multicast: true},
		"ff0e::1":     {multicast: true},
	} {
		g := gid.MustParse(text)
		require.Equal(t, want, kind{g.IsZero(), g.IsUnspecified(), g.IsIPv4(), g.IsMulticast(), g.IsLinkLocal()}, text)
	}
	require.Equal(t, netip.MustParseAddr("192.0.2.1"), mapped.Addr())
	require.True(t, gid.FromAddr(netip.Addr{}).IsZero())
}

func TestJSONTakesAStringOrSixteenBytes(t *testing.T) {
	var got []gid.GID
	require.NoError(t, json.Unmarshal([]byte(`["192.0.2.1", [0,0,0,0,0,0,0,0,0,0,255,255,192,0,2,1], null]`), &got))
	require.Equal(t, []gid.GID{mapped, mapped, {}}, got)

	for _, bad := range []string{`[1,2,3]`, `[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,256]`, `[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0]`, `7`, `{}`} {
		kept := mapped
		require.ErrorContains(t, json.Unmarshal([]byte(bad), &kept), "is not a GID", bad)
		require.Equal(t, mapped, kept)
	}
}

func TestParseTypeTakesWhatTheToolsPrint(t *testing.T) {
	for text, want := range map[string]gid.Type{
		"InfiniBand": gid.IB, "IB/RoCE v1": gid.RoCEv1, "v1": gid.RoCEv1,
		"RoCE v2\n": gid.RoCEv2, "rocev2": gid.RoCEv2, "2": gid.RoCEv2, "IBV_GID_TYPE_ROCE_V2": gid.RoCEv2,
	} {
		got, err := gid.ParseType(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	_, err := gid.ParseType("RoCE")
	require.EqualError(t, err, `gid: unknown Type "RoCE": use one of IB, RoCE v1, RoCE v2`)
}
