package proptest_test

import (
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

var (
	walkTransports = []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD}
	attributeBits  = slices.Collect(qpstate.MaskAll.Bits())
)

// move is one attempt at a transition.
type move struct {
	mask qpstate.Mask
	// attr is what the library is given. State is the target, even if mask leaves it out.
	attr qpstate.Attributes
	// complete is attr with the parts of its address that the library fills in.
	complete qpstate.Attributes
	// bad is the one value that is wrong, if any.
	bad *badValue
}

func (m move) String() string {
	if m.bad != nil {
		return fmt.Sprintf("{%s} with %s", m.attr.Describe(m.mask), m.bad.name)
	}
	return "{" + m.attr.Describe(m.mask) + "}"
}

// randomMove mostly follows an edge, with a valid mask or one that is a bit or two away.
func (s *testDevice) randomMove(d chooser, transport qpstate.Transport, from qpstate.State) move {
	to := pick(d, qpstate.States()...)
	if !d.oneIn(5) {
		to = pick(d, onward[from]...)
	}
	rule, ok := qpstate.Lookup(transport, from, to)
	if !ok { // bring what another way into that state would take
		rule, _ = qpstate.Lookup(transport, pick(d, qpstate.States()...), to)
		rule.Required |= qpstate.MaskState
	}
	mask := rule.Required | rule.Optional&^qpstate.MaskAltPath&qpstate.Mask(d.Uint32())
	for d.oneIn(4) {
		mask ^= pick(d, attributeBits...)
	}
	m := s.move(d, from, to, mask)
	bad := &badValues[d.IntN(len(badValues))]
	if mask.Has(bad.attribute) && d.oneIn(2) {
		m.makeBad(s, bad)
	}
	return m
}

// onward weights the next state, so that walks get far and seldom start over.
var onward = map[qpstate.State][]qpstate.State{
	qpstate.Reset: {qpstate.Init},
	qpstate.Init:  {qpstate.Init, qpstate.RTR, qpstate.RTR},
	qpstate.RTR:   {qpstate.RTS},
	qpstate.RTS:   {qpstate.RTS, qpstate.SQD},
	qpstate.SQD:   {qpstate.RTS, qpstate.SQD},
	qpstate.SQE:   {qpstate.RTS},
	qpstate.Err:   {qpstate.Reset},
}

// move gives every attribute a good value, most often at an end of its range.
func (s *testDevice) move(d chooser, from, to qpstate.State, mask qpstate.Mask) move {
	if !mask.Has(qpstate.MaskState) {
		to = from
	}
	const rights = qpstate.LocalWrite | qpstate.RemoteWrite | qpstate.RemoteRead | qpstate.RemoteAtomic | qpstate.WindowBind |
		qpstate.OnDemand | qpstate.FlushGlobal | qpstate.FlushPersistent | qpstate.RelaxedOrdering
	maxQKey := qpstate.QKey(math.MaxInt32)
	if os.Geteuid() == 0 { // the rest are privileged
		maxQKey = math.MaxUint32
	}
	limits := s.dev.Attributes().Limits
	m := move{mask: mask, attr: qpstate.Attributes{
		State:              to,
		CurrentState:       from,
		SQDAsyncNotify:     d.oneIn(2),
		Access:             rights & qpstate.Access(d.Uint32()),
		PKeyIndex:          upTo(d, uint16(s.pkeys()-1)),
		Port:               s.port.Num,
		QKey:               upTo(d, maxQKey),
		PathMTU:            mtu.MTU256 + upTo(d, s.port.ActiveMTU-mtu.MTU256),
		Timeout:            upTo(d, qpstate.MaxTimeout),
		RetryCount:         upTo(d, qpstate.MaxRetryCount),
		RNRRetry:           upTo(d, qpstate.RNRRetryForever),
		RQPSN:              upTo(d, qpstate.MaxPSN),
		SQPSN:              upTo(d, qpstate.MaxPSN),
		MaxReadAtomic:      upTo(d, uint8(limits.MaxReadAtomic)),
		MaxDestReadAtomic:  upTo(d, uint8(limits.MaxDestReadAtomic)),
		MinRNRTimer:        upTo(d, qpstate.MaxRNRTimer),
		PathMigrationState: upTo(d, qpstate.Armed),
		DestQPNum:          upTo(d, qpstate.MaxQPNum),
		AltPath:            qpstate.AltPath{Address: s.self, Port: s.port.Num},
	}}
	m.complete = m.attr
	m.attr.AddressVector, m.complete.AddressVector = s.address(d)
	return m
}

// pkeys returns how many P_Key indices the library takes. On iWARP, which has no table, it takes index 0.
func (s *testDevice) pkeys() int { return max(1, s.port.PKeyTableLen) }

// address leads to one of the port's own GIDs, which needs no answer to ARP.
func (s *testDevice) address(d chooser) (given, complete ah.Address) {
	own := pick(d, s.gids...)
	complete = ah.Address{
		Port: s.port.Num, DestLID: s.port.LID, Global: true, DestGID: own.GID, DestGIDType: own.Type,
		SourceGIDSet: true, SourceGIDIndex: own.Index, SourceGID: own.GID,
		ServiceLevel: upTo(d, ah.MaxServiceLevel), StaticRate: pick(d, ah.RateMax, ah.Rate1200Gbps),
		HopLimit: 1 + upTo[uint8](d, 254), TrafficClass: upTo[ah.TrafficClass](d, 255), FlowLabel: upTo(d, ah.MaxFlowLabel),
	}
	given = complete
	if d.oneIn(2) {
		given.Port = 0
		given.HopLimit = 0
		complete.HopLimit = ah.DefaultHopLimit
		given.SourceGIDSet = false
		given.SourceGIDIndex = 0
		given.SourceGID = gid.GID{}
	}
	return given, complete
}

// badValue is a value just outside what the library takes.
type badValue struct {
	name      string
	attribute qpstate.Mask
	set       func(*testDevice, *qpstate.Attributes)
	// exception says why Soft-RoCE takes the value all the same.
	exception exception
}

func (m *move) makeBad(s *testDevice, bad *badValue) {
	good := m.complete
	bad.set(s, &m.complete)
	if m.complete != good { // else it is not wrong on this port
		m.attr = m.complete
		m.bad = bad
	}
}

var badValues = []badValue{
	{"a false current state", qpstate.MaskCurrentState, func(_ *testDevice, a *qpstate.Attributes) {
		a.CurrentState = map[bool]qpstate.State{false: qpstate.RTS, true: qpstate.SQD}[a.CurrentState == qpstate.RTS]
	}, falseCurrentState},
	{"a region's access flag", qpstate.MaskAccess, func(_ *testDevice, a *qpstate.Attributes) { a.Access |= qpstate.ZeroBased }, regionAccessOnQP},
	{"an unknown access flag", qpstate.MaskAccess, func(_ *testDevice, a *qpstate.Attributes) { a.Access |= 1 << 12 }, regionAccessOnQP},
	{"a P_Key past the table", qpstate.MaskPKeyIndex, func(s *testDevice, a *qpstate.Attributes) { a.PKeyIndex = uint16(s.pkeys()) }, beyondTheDevice},
	{"port 0", qpstate.MaskPort, func(_ *testDevice, a *qpstate.Attributes) { a.Port = 0 }, noException},
	{"a port too many", qpstate.MaskPort, func(s *testDevice, a *qpstate.Attributes) { a.Port = s.dev.Attributes().Ports + 1 }, noException},
	{"MTU code 0", qpstate.MaskPathMTU, func(_ *testDevice, a *qpstate.Attributes) { a.PathMTU = 0 }, beyondTheField},
	{"MTU code 6", qpstate.MaskPathMTU, func(_ *testDevice, a *qpstate.Attributes) { a.PathMTU = mtu.MTU4096 + 1 }, noException},
	{"an MTU above the port's", qpstate.MaskPathMTU, func(s *testDevice, a *qpstate.Attributes) { a.PathMTU = s.port.ActiveMTU + 1 }, beyondTheDevice},
	{"timeout 32", qpstate.MaskTimeout, func(_ *testDevice, a *qpstate.Attributes) { a.Timeout = 32 }, noException},
	{"8 retries", qpstate.MaskRetryCount, func(_ *testDevice, a *qpstate.Attributes) { a.RetryCount = 8 }, beyondTheField},
	{"8 RNR retries", qpstate.MaskRNRRetry, func(_ *testDevice, a *qpstate.Attributes) { a.RNRRetry = 8 }, beyondTheField},
	{"RNR timer 32", qpstate.MaskMinRNRTimer, func(_ *testDevice, a *qpstate.Attributes) { a.MinRNRTimer = 32 }, beyondTheField},
	{"a 25-bit receive PSN", qpstate.MaskRQPSN, func(_ *testDevice, a *qpstate.Attributes) { a.RQPSN = 1 << 24 }, beyondTheField},
	{"a 25-bit send PSN", qpstate.MaskSQPSN, func(_ *testDevice, a *qpstate.Attributes) { a.SQPSN = 1 << 24 }, beyondTheField},
	{"a 25-bit QP number", qpstate.MaskDestQPNum, func(_ *testDevice, a *qpstate.Attributes) { a.DestQPNum = 1 << 24 }, beyondTheField},
	{"migration state 3", qpstate.MaskPathMigrationState, func(_ *testDevice, a *qpstate.Attributes) { a.PathMigrationState = 3 }, beyondTheField},
	{"too many reads", qpstate.MaskMaxReadAtomic, func(s *testDevice, a *qpstate.Attributes) {
		a.MaxReadAtomic = uint8(s.dev.Attributes().Limits.MaxReadAtomic + 1)
	}, noException},
	{"too many reads to serve", qpstate.MaskMaxDestReadAtomic, func(s *testDevice, a *qpstate.Attributes) {
		a.MaxDestReadAtomic = uint8(s.dev.Attributes().Limits.MaxDestReadAtomic + 1)
	}, beyondTheDevice},
	{"service level 16", qpstate.MaskAddressVector, func(_ *testDevice, a *qpstate.Attributes) { a.AddressVector.ServiceLevel = 16 }, beyondTheField},
	{"a 21-bit flow label", qpstate.MaskAddressVector, func(_ *testDevice, a *qpstate.Attributes) { a.AddressVector.FlowLabel = 1 << 20 }, beyondTheField},
	{"an unknown rate", qpstate.MaskAddressVector, func(_ *testDevice, a *qpstate.Attributes) { a.AddressVector.StaticRate = 200 }, beyondTheField},
	{"an address of another port", qpstate.MaskAddressVector, func(_ *testDevice, a *qpstate.Attributes) { a.AddressVector.Port++ }, noException},
	{"an empty source slot", qpstate.MaskAddressVector, func(_ *testDevice, a *qpstate.Attributes) { a.AddressVector.SourceGIDIndex = 255 }, noException},
	{"a LID alone on RoCE", qpstate.MaskAddressVector, func(s *testDevice, a *qpstate.Attributes) {
		if s.port.LinkLayer == sideway.Ethernet {
			a.AddressVector = ah.Address{Port: s.port.Num, DestLID: 1}
		}
	}, noException},
	{"two IP families", qpstate.MaskAddressVector, func(s *testDevice, a *qpstate.Attributes) {
		for _, own := range s.gids {
			if own.GID.IsIPv4() != a.AddressVector.SourceGID.IsIPv4() {
				a.AddressVector.DestGID = own.GID
			}
		}
	}, noException},
}
