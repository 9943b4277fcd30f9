//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
)

func TestPodSeesOnlyItsOwnGIDs(t *testing.T) {
	ours := &netInterface{
		prefixes: []netip.Prefix{netip.MustParsePrefix("192.0.2.6/24"), netip.MustParsePrefix("fe80::6/64")},
		mac:      net.HardwareAddr{2, 0, 0, 0, 0, 6},
	}
	var table gid.Table
	for i, address := range []string{"fe80::ff:fe00:5", "192.0.2.5", "fd00::5", "fe80::ff:fe00:6", "192.0.2.6", "fe80::6"} {
		table = append(table, gid.Entry{Port: 1, Index: i, GID: gid.MustParse(address), Type: gid.RoCEv2, Netdev: "net1"})
	}
	netdevs := func() (names []string) {
		for _, entry := range table {
			names = append(names, entry.Netdev)
		}
		return names
	}

	hideForeign(table, func(string) (*netInterface, error) { return nil, syscall.EAFNOSUPPORT })
	require.NotContains(t, netdevs(), "")

	hideForeign(table, func(string) (*netInterface, error) { return ours, nil })
	require.Equal(t, []string{"", "", "", "net1", "net1", "net1"}, netdevs())
	source, err := table.Select(gid.ForPeer(gid.MustParse("192.0.2.9")))
	require.NoError(t, err)
	require.Equal(t, 4, source.Index)
}

func TestLoopbackOwnsItsWholePrefix(t *testing.T) {
	loopback, err := readInterface("lo")
	require.NoError(t, err)
	require.True(t, loopback.owns(gid.MustParse("127.5.0.1")))
	require.False(t, loopback.owns(gid.MustParse("192.0.2.1")))
}
