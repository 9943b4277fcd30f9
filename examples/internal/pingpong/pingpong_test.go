package pingpong

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
)

func TestAddressesHaveTheFormOfTheCTools(t *testing.T) {
	const wire = "001a:000011:0abcde:00000000000000000000ffffc0000201\x00"
	addr := sideway.QPAddress{LID: 0x1a, QPNum: 0x11, PSN: 0xabcde, GID: gid.MustParse("192.0.2.1")}
	var sent strings.Builder
	require.NoError(t, writeAddress(&sent, addr))
	require.Equal(t, wire, sent.String())
	got, err := readAddress(strings.NewReader(wire), sideway.QPAddress{})
	require.NoError(t, err)
	require.Equal(t, addr, got)

	for text, words := range map[string]string{
		wire[:20]:                                    "sent no address",
		strings.Repeat("\x1b", len(wire)):            `\x1b`,
		"00" + wire[:49] + "\x00":                    "is it a pingpong?",
		wire[:19] + strings.Repeat("0", 32) + "\x00": "start it with -g",
	} {
		_, err := readAddress(strings.NewReader(text), sideway.QPAddress{GIDType: gid.RoCEv2})
		require.ErrorContains(t, err, words)
	}
}

func TestGapsBetweenTimestamps(t *testing.T) {
	var g gaps
	g.add(100)
	require.Empty(t, g.String())
	g.add(130)
	g.add(145)
	require.Equal(t, "Max receive completion clock cycles = 30\nMin receive completion clock cycles = 15\n"+
		"Average receive completion clock cycles = 22.500000\n", g.String())
}
