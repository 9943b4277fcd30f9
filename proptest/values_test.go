//go:build !rxe && !model

package proptest_test

import (
	"net/netip"
	"slices"

	"pgregory.net/rapid"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

// Generators of values that pass Build. They know nothing of a device.
var (
	genTransport = rapid.SampledFrom(qpstate.Transports())
	genState     = rapid.SampledFrom(qpstate.States())
	genMTU       = genUpTo(mtu.MTU256, mtu.MTU4096)
	genGIDType   = genUpTo(gid.IB, gid.RoCEv2)
	genRate      = genUpTo(ah.RateMax, ah.Rate1200Gbps).Filter(ah.Rate.Valid)
	genAnyGID    = rapid.OneOf(genHostGID, rapid.Map(rapid.SliceOfN(rapid.Byte(), 16, 16), func(b []byte) gid.GID { return gid.GID(b) }))
)

func genUpTo[T ~uint8 | ~uint16 | ~uint32](low, high T) *rapid.Generator[T] {
	return rapid.Map(rapid.Uint32Range(uint32(low), uint32(high)), func(v uint32) T { return T(v) })
}

// genSubmask draws each bit of mask with even odds.
func genSubmask(mask qpstate.Mask) *rapid.Generator[qpstate.Mask] {
	return rapid.Custom(func(t *rapid.T) (sub qpstate.Mask) {
		rapid.Bool().Draw(t, "") // a generator must draw something, even for an empty mask
		for bit := range mask.Bits() {
			if rapid.Bool().Draw(t, "") {
				sub |= bit
			}
		}
		return sub
	})
}

// genHostGID draws from few subnets and hosts, so that tables and peers often share them.
var genHostGID = rapid.Custom(func(t *rapid.T) gid.GID {
	g := gid.MustParse(rapid.SampledFrom([]string{"192.0.2.0", "198.51.100.0", "fd00::", "2001:db8::", "fe80::"}).Draw(t, "subnet"))
	g[15] = rapid.ByteRange(1, 3).Draw(t, "host")
	return g
})

// genRoCETable draws the table of two RoCE ports, with gaps and empty slots.
var genRoCETable = rapid.Custom(func(t *rapid.T) (table gid.Table) {
	for _, slot := range rapid.SliceOfNDistinct(rapid.IntRange(0, 15), 0, 12, rapid.ID).Draw(t, "slots") {
		e := gid.Entry{
			Port:   uint8(1 + slot%2),
			Index:  slot / 2,
			GID:    rapid.OneOf(genHostGID, genHostGID, genHostGID, rapid.Just(gid.GID{})).Draw(t, "gid"),
			Type:   genUpTo(gid.RoCEv1, gid.RoCEv2).Draw(t, "type"),
			Netdev: rapid.SampledFrom([]string{"eth0", "eth1", ""}).Draw(t, "netdev"),
		}
		if e.Netdev != "" {
			e.Subnet = netip.PrefixFrom(e.GID.Addr(), e.GID.Addr().BitLen()-8)
		}
		table = append(table, e)
	}
	return table
})

// genAddress draws a valid address that leaves its port to be inherited.
var genAddress = rapid.Custom(func(t *rapid.T) ah.Address {
	b := ah.NewAddressHandleAttribute().
		DestLID(genUpTo[ah.LID](1, 0xffff).Draw(t, "lid")).
		ServiceLevel(genUpTo(0, ah.MaxServiceLevel).Draw(t, "level")).
		SourcePathBits(rapid.ByteMax(ah.MaxSourcePathBits).Draw(t, "bits")).
		StaticRate(genRate.Draw(t, "rate"))
	if rapid.Bool().Draw(t, "global") {
		b = b.DestGID(genHostGID.Draw(t, "dest")).
			DestGIDType(genGIDType.Draw(t, "type")).
			HopLimit(rapid.Byte().Draw(t, "hops")).
			TrafficClass(genUpTo[ah.TrafficClass](0, 255).Draw(t, "class")).
			FlowLabel(genUpTo(0, ah.MaxFlowLabel).Draw(t, "label"))
	}
	if rapid.Bool().Draw(t, "source") {
		b = b.SourceGID(gid.Entry{Index: rapid.IntRange(0, ah.MaxSourceGIDIndex).Draw(t, "index"), GID: genHostGID.Draw(t, "gid")})
	}
	address, err := b.Build()
	if err != nil {
		t.Fatal(err)
	}
	return address
})

// genAttributes draws a value in range for every attribute of a transition.
func genAttributes(from, to qpstate.State) *rapid.Generator[qpstate.Attributes] {
	return rapid.Custom(func(t *rapid.T) qpstate.Attributes {
		return qpstate.Attributes{
			State:             to,
			CurrentState:      from,
			SQDAsyncNotify:    rapid.Bool().Draw(t, "notify"),
			Access:            genUpTo[qpstate.Access](0, 0xf).Draw(t, "access"),
			PKeyIndex:         rapid.Uint16().Draw(t, "pkey"),
			Port:              rapid.ByteMin(1).Draw(t, "port"),
			QKey:              qpstate.QKey(rapid.Uint32().Draw(t, "qkey")),
			AddressVector:     genAddress.Draw(t, "address"),
			PathMTU:           genMTU.Draw(t, "mtu"),
			Timeout:           genUpTo(0, qpstate.MaxTimeout).Draw(t, "timeout"),
			RetryCount:        genUpTo(0, qpstate.MaxRetryCount).Draw(t, "retries"),
			RNRRetry:          genUpTo(0, qpstate.RNRRetryForever).Draw(t, "rnr retries"),
			RQPSN:             genUpTo(0, qpstate.MaxPSN).Draw(t, "rq psn"),
			SQPSN:             genUpTo(0, qpstate.MaxPSN).Draw(t, "sq psn"),
			MaxReadAtomic:     rapid.Byte().Draw(t, "reads"),
			MaxDestReadAtomic: rapid.Byte().Draw(t, "dest reads"),
			AltPath: qpstate.AltPath{
				Address: genAddress.Draw(t, "alt address"),
				Port:    rapid.ByteMin(1).Draw(t, "alt port"),
				Timeout: genUpTo(0, qpstate.MaxTimeout).Draw(t, "alt timeout"),
			},
			MinRNRTimer:        genUpTo(0, qpstate.MaxRNRTimer).Draw(t, "rnr timer"),
			PathMigrationState: genUpTo(qpstate.Migrated, qpstate.Armed).Draw(t, "migration"),
			Capacity:           qpstate.Capacity{MaxSendWR: rapid.IntRange(1, 4096).Draw(t, "depth")},
			DestQPNum:          genUpTo(0, qpstate.MaxQPNum).Draw(t, "dest qp"),
			RateLimit:          rapid.Uint32().Draw(t, "rate limit"),
		}
	})
}

// genOrder draws an order in which to set the attributes of mask.
func genOrder(mask qpstate.Mask) *rapid.Generator[[]qpstate.Mask] {
	return rapid.Permutation(slices.Collect(mask.Bits()))
}
