package ah_test

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
)

const (
	ipv4Header = "456a 003c 0000 4000 3f11 b743 c0000202 c0000201"
	ipv6GIDs   = "fe800000000000000000000000000002 fe800000000000000000000000000001"
)

func fromHex(t *testing.T, text string) []byte {
	t.Helper()
	raw, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return raw
}

func TestHeadersHaveTheirWireLayout(t *testing.T) {
	for wire, header := range map[string]ah.GRH{
		strings.Repeat("00", 20) + ipv4Header: {Type: gid.RoCEv2, SourceGID: peer4, DestGID: local4, TrafficClass: 0x6a, HopLimit: 63, PayloadLength: 40},
		"66a12345 0028 11 3f" + ipv6GIDs:      {Type: gid.RoCEv2, SourceGID: peer6, DestGID: local6, TrafficClass: 0x6a, FlowLabel: 0x12345, HopLimit: 63, PayloadLength: 40},
		"66a12345 0028 1b 3f" + ipv6GIDs:      {Type: gid.IB, SourceGID: peer6, DestGID: local6, TrafficClass: 0x6a, FlowLabel: 0x12345, HopLimit: 63, PayloadLength: 40},
	} {
		got, err := ah.ParseGRH(fromHex(t, wire+"ffff"))
		require.NoError(t, err)
		require.Equal(t, header, got)

		buf := fromHex(t, strings.Repeat("ff", ah.GRHLen+2))
		header.Put(buf)
		require.Equal(t, fromHex(t, wire+"ffff"), buf)
	}
}

// These are receive buffers from Soft-RoCE. A looped-back datagram has no valid IPv4 checksum.
func TestParseGRHReadsWhatTheKernelWrites(t *testing.T) {
	linkLocal := gid.MustParse("fe80::ff:fe00:1")
	for wire, self := range map[string]gid.GID{
		"00000000000000000000000000000000000000004568003cb984400040110000c0000201c0000201": local4,
		"00000000000000000000000000000000000000004568003c1603400040110900c0000201c0000201": local4,
		"6680000000281140fe80000000000000000000fffe000001fe80000000000000000000fffe000001": linkLocal,
	} {
		got, err := ah.ParseGRH(fromHex(t, wire))
		require.NoError(t, err)
		require.Equal(t, ah.GRH{Type: gid.RoCEv2, SourceGID: self, DestGID: self, TrafficClass: 0x68, HopLimit: 64, PayloadLength: 40}, got)
	}
}

func TestTheChecksumSettlesAHeaderThatLooksLikeBoth(t *testing.T) {
	buf := fromHex(t, "60000000 0028 11 3f fe80 0000 0000 0000 0000 0000"+ipv4Header)
	got, err := ah.ParseGRH(buf)
	require.NoError(t, err)
	require.Equal(t, peer4, got.SourceGID)

	buf[30]++
	got, err = ah.ParseGRH(buf)
	require.NoError(t, err)
	require.Equal(t, gid.MustParse("fe80::456a:3c"), got.SourceGID)
}

func TestParseGRHRefusesOtherBytes(t *testing.T) {
	_, err := ah.ParseGRH(make([]byte, ah.GRHLen-1))
	require.ErrorContains(t, err, "takes 40 bytes, got 39")
	for _, text := range []string{strings.Repeat("\x00", 40), "a payload, with no header in front of it at all"} {
		_, err = ah.ParseGRH([]byte(text))
		require.ErrorContains(t, err, "no GRH or IP header")
	}
}

func TestReplyLeavesFromTheGIDThatWasAddressed(t *testing.T) {
	for name, c := range map[string]struct {
		header ah.GRH
		port   ah.PortFacts
		slot   int
	}{
		"v2 IPv4":    {ah.GRH{Type: gid.RoCEv2, SourceGID: peer4, DestGID: local4}, roce, 3},
		"v2 IPv6":    {ah.GRH{Type: gid.RoCEv2, SourceGID: peer6, DestGID: local6}, roce, 1},
		"v1":         {ah.GRH{SourceGID: peer4, DestGID: local4}, roce, 2},
		"v2 group":   {ah.GRH{Type: gid.RoCEv2, SourceGID: peer4, DestGID: gid.MustParse("239.1.2.3")}, roce, 3},
		"v1 group":   {ah.GRH{SourceGID: peer4, DestGID: gid.MustParse("ff0e::ffff:239.1.2.3")}, roce, 2},
		"InfiniBand": {ah.GRH{SourceGID: peer6, DestGID: local6}, infiniband, 0},
	} {
		t.Run(name, func(t *testing.T) {
			c.header.TrafficClass, c.header.FlowLabel, c.header.HopLimit = 106, 5, 1
			builder, err := c.header.Reply(c.port.GIDs, c.port.Num)
			require.NoError(t, err)
			got, err := resolve(t, builder.DestLID(7), c.port)
			require.NoError(t, err)

			source := c.port.GIDs[c.slot]
			require.Equal(t, ah.Address{
				Port: c.port.Num, DestLID: 7, Global: true, DestGID: c.header.SourceGID, DestGIDType: source.Type,
				SourceGIDIndex: c.slot, SourceGIDSet: true, SourceGID: source.GID, HopLimit: 64, TrafficClass: 106, FlowLabel: 5,
			}, got)
		})
	}
}

func TestReplyRefusesADatagramForAnotherPort(t *testing.T) {
	_, err := ah.GRH{Type: gid.RoCEv2, SourceGID: peer4, DestGID: gid.MustParse("192.0.2.77")}.Reply(roce.GIDs, 1)
	require.ErrorContains(t, err, "port 1 has no GID to answer a datagram from ::ffff:192.0.2.2 to ::ffff:192.0.2.77")
	_, err = ah.GRH{Type: gid.RoCEv2, SourceGID: peer4, DestGID: local4}.Reply(roce.GIDs, 2)
	require.ErrorContains(t, err, "port 2 has no GID")
}

func TestReplyDoesNotAllocate(t *testing.T) {
	var err error
	allocs := testing.AllocsPerRun(10, func() {
		_, err = ah.GRH{Type: gid.RoCEv2, SourceGID: peer4, DestGID: local4}.Reply(roce.GIDs, 1)
	})
	require.NoError(t, err)
	require.Zero(t, allocs)
}
