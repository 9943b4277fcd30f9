package connecter_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// withGIDs makes a device from slots such as "v2 10.0.0.1/24, v1 fe80::1/64".
func withGIDs(t *testing.T, slots string) *sideway.Device {
	var table gid.Table
	for slot := range strings.SplitSeq(slots, ", ") {
		version, address, _ := strings.Cut(slot, " ")
		prefix := netip.MustParsePrefix(address)
		table = append(table, gid.Entry{
			Port: 1, Index: len(table), GID: gid.FromAddr(prefix.Addr()), Type: must(gid.ParseType(version)), Netdev: "eth0", Subnet: prefix,
		})
	}
	return sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{GIDs: table}}}).Device
}

func TestSidesFindAMatchingRoCEVersionAndIPFamily(t *testing.T) {
	const full = "v1 fe80::1/64, v2 fe80::1/64, v1 10.0.0.1/24, v2 10.0.0.1/24, v2 fd00::1/64"
	for name, c := range map[string]struct {
		one, other string
		want       string // one's GID
		version    gid.Type
	}{
		"both have all":         {full, "v1 fe80::2/64, v2 fe80::2/64, v1 10.0.0.2/24, v2 10.0.0.2/24", "10.0.0.1", gid.RoCEv2},
		"v1 only":               {full, "v1 fe80::2/64, v1 10.0.0.2/24", "10.0.0.1", gid.RoCEv1},
		"IPv6 only":             {full, "v2 fe80::2/64, v2 fd00::2/64", "fd00::1", gid.RoCEv2},
		"routed IPv6":           {full, "v2 fe80::2/64, v2 fd77::2/64", "fd00::1", gid.RoCEv2},
		"link-local only":       {full, "v2 fe80::2/64", "fe80::1", gid.RoCEv2},
		"neither's best":        {"v2 10.0.0.1/24, v1 fe80::1/64", "v2 fd00::2/64, v1 fe80::2/64", "fe80::1", gid.RoCEv1},
		"one subnet of several": {"v2 10.0.0.1/24, v2 10.5.0.1/24", "v2 10.9.0.2/24, v2 10.5.0.2/24", "10.5.0.1", gid.RoCEv2},
	} {
		t.Run(name, func(t *testing.T) {
			devOne, devOther := withGIDs(t, c.one), withGIDs(t, c.other)
			for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UD} {
				for _, oneListens := range []bool{true, false} {
					one, other := newEnd(devOne, transport), newEnd(devOther, transport)
					if oneListens {
						meet(t, one, other)
					} else {
						meet(t, other, one)
					}
					requireTalk(t, one, other)
					require.Equal(t, gid.MustParse(c.want), one.link.Local.GID)
					require.Equal(t, c.version, one.link.Local.GIDType)
					require.Equal(t, c.version, other.link.Local.GIDType)
					require.Equal(t, one.link.Local, other.link.Remote)
					require.Equal(t, other.link.Local, one.link.Remote)
				}
			}
		})
	}
}

func TestPortsWithNothingInCommonAreRefusedOnBothSides(t *testing.T) {
	for name, other := range map[string]*sideway.Device{
		"version":    withGIDs(t, "v1 10.0.0.2/24"),
		"family":     withGIDs(t, "v2 fd00::2/64"),
		"link layer": infiniBand(t, 7),
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newEnd(withGIDs(t, "v2 10.0.0.1/24"), qpstate.RC), newEnd(other, qpstate.RC)
			meet(t, a, b)
			words := []string{"share no RoCE version and IP family", "10.0.0.1 (RoCE v2)", must(other.QueryGIDs(1)).String()}
			requireTold(t, a.err, words...)
			requireWords(t, b.err, words...)
		})
	}
}

func TestOneSidesGIDFilterSteersBoth(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
		for filtered := range 2 {
			a, b := newEnds(t, transport)
			[]*end{a, b}[filtered].opts.GIDFilters = []gid.Filter{gid.AtIndex(0)}
			meet(t, a, b)
			requireTalk(t, a, b)
			require.True(t, a.link.Local.GID.IsLinkLocal() && b.link.Local.GID.IsLinkLocal())
		}
	})
}

func infiniBand(t *testing.T, lid ah.LID) *sideway.Device {
	return sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{InfiniBand: true, LID: lid}}}).Device
}

func TestInfiniBandPortsConnectByLID(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
		a, b := newEnd(infiniBand(t, 5), transport), newEnd(infiniBand(t, 6), transport)
		meet(t, a, b)
		requireTalk(t, a, b)
		require.EqualValues(t, 6, a.link.Remote.LID)
	})
}
