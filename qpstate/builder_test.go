package qpstate_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

var (
	blank   = qpstate.NewQueuePairAttribute()
	address = ah.Address{Global: true, DestGID: gid.MustParse("192.0.2.2"), HopLimit: 64}
)

func invalidValues(t *testing.T, b qpstate.QueuePairAttribute) []qpstate.InvalidValue {
	t.Helper()
	// An illegal edge does not hide bad values, and lets every attribute be tried in the same way.
	_, err := b.State(qpstate.RTS).Build(qpstate.RC, qpstate.Reset)
	var refusal *qpstate.Error
	require.ErrorAs(t, err, &refusal)
	return refusal.Invalid
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestValuesAreRefusedJustPastTheirRange(t *testing.T) {
	onPort2 := address
	onPort2.Port = 2
	alt := func(a ah.Address, port uint8, timeout qpstate.Timeout) qpstate.QueuePairAttribute {
		return blank.AltPath(qpstate.AltPath{Address: a, Port: port, Timeout: timeout})
	}
	for want, c := range map[string]struct{ good, bad qpstate.QueuePairAttribute }{
		"RQPSN 16777216 is out of range: use 0 to 16777215": {blank.RQPSN(1<<24 - 1), blank.RQPSN(1 << 24)},
		"SQPSN 16777216 is out of range":                    {blank.SQPSN(1<<24 - 1), blank.SQPSN(1 << 24)},
		"DestQPNum 16777216 is out of range":                {blank.DestQPNum(1<<24 - 1), blank.DestQPNum(1 << 24)},
		"Timeout 32 is out of range: use 0 to 31":           {blank.Timeout(31), blank.Timeout(32)},
		"MinRNRTimer 32 is out of range":                    {blank.MinRNRTimer(31), blank.MinRNRTimer(32)},
		"RetryCount 8 is out of range: use 0 to 7":          {blank.RetryCount(7), blank.RetryCount(8)},
		"RNRRetry 8 is out of range":                        {blank.RNRRetry(7), blank.RNRRetry(8)},
		"Port 0 is out of range":                            {blank.Port(1), blank.Port(0)},
		"PathMTU code 0 is out of range":                    {blank.PathMTU(1), blank.PathMTU(0)},
		"PathMTU code 6 is out of range":                    {blank.PathMTU(5), blank.PathMTU(6)},
		"PathMigrationState 3 is out of range":              {blank.PathMigrationState(2), blank.PathMigrationState(3)},
		"CurrentState RTR is not the state":                 {blank.CurrentState(qpstate.Reset), blank.CurrentState(qpstate.RTR)},
		"Access ZeroBased does not apply":                   {blank.Access(0x30e), blank.Access(0x30e | qpstate.ZeroBased)},
		"Access 0x400 does not apply":                       {blank.Access(qpstate.LocalWrite | qpstate.RelaxedOrdering), blank.Access(0x401)},
		"AddressVector is not valid: no destination":        {blank.AddressVector(address), blank.AddressVector(ah.Address{})},
		"AddressVector has an address for port 2":           {blank.AddressVector(onPort2).Port(2), blank.AddressVector(onPort2).Port(1)},
		"AltPath is not valid: no destination":              {alt(address, 1, 0), alt(ah.Address{}, 1, 0)},
		"AltPath Port 0 is out of range":                    {alt(address, 1, 0), alt(address, 0, 0)},
		"AltPath Timeout 32 is out of range":                {alt(address, 1, 31), alt(address, 1, 32)},
		"AltPath has an address for port 2, but Port is 1":  {alt(onPort2, 2, 0), alt(onPort2, 1, 0)},
	} {
		require.Empty(t, invalidValues(t, c.good), want)
		invalid := invalidValues(t, c.bad)
		require.Len(t, invalid, 1, want)
		require.Contains(t, invalid[0].Attribute.String()+" "+invalid[0].Reason, want)
	}
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestBuildReportsEveryProblemAtOnce(t *testing.T) {
	transition, err := blank.State(qpstate.RTS).Timeout(40).RetryCount(9).RNRRetry(7).SQPSN(1).QKey(1).Build(qpstate.RC, qpstate.RTR)
	require.EqualError(t, err, "qpstate: RC RTR -> RTS: missing MaxReadAtomic (set it); surplus QKey (remove it); "+
		"Timeout 40 is out of range: use 0 to 31; RetryCount 9 is out of range: use 0 to 7")
	require.True(t, transition.IsZero())
	require.Equal(t, "zero Transition", transition.String())
}

func TestWithNoStateTheQueuePairStays(t *testing.T) {
	transition, err := blank.MinRNRTimer(12).Build(qpstate.RC, qpstate.RTS)
	require.NoError(t, err)
	require.Equal(t, qpstate.RTS, transition.To())
	require.Equal(t, qpstate.MaskMinRNRTimer, transition.Mask())
	require.Equal(t, "RC RTS -> RTS: MinRNRTimer=12 (640µs)", transition.String())
}

func TestValuesOutsideTheMaskAreDropped(t *testing.T) {
	junk := qpstate.Attributes{State: qpstate.RTR, Timeout: 99, PathMTU: 99, Draining: true}
	transition, err := qpstate.FromAttributes(junk, qpstate.MaskState).Build(qpstate.UD, qpstate.Init)
	require.NoError(t, err)
	require.Equal(t, qpstate.Attributes{State: qpstate.RTR}, transition.Attributes())
	require.Equal(t, "UD INIT -> RTR", transition.String())
}

func TestMergeKeepsWhatIsOutsideTheMask(t *testing.T) {
	got := qpstate.Attributes{Port: 1, QKey: 2}.Merge(qpstate.Attributes{Port: 3, SQPSN: 4}, qpstate.MaskQKey|qpstate.MaskSQPSN)
	require.Equal(t, qpstate.Attributes{Port: 1, SQPSN: 4}, got)
}

func TestDescribePrintsEveryAttribute(t *testing.T) {
	attr := qpstate.Attributes{AddressVector: address, AltPath: qpstate.AltPath{Address: ah.Address{DestLID: 3}, Port: 2}}
	text := attr.Describe(1<<32 - 1)
	for bit := range qpstate.MaskAll.Bits() {
		require.Contains(t, text, bit.String()+"=")
	}
	require.Contains(t, text, "AddressVector={to ::ffff:192.0.2.2, hop limit 64}")
	require.Contains(t, text, "AltPath={{to LID 3} on port 2, P_Key index 0, timeout 0 (for ever)}")
}

func buildBringUp() error {
	if _, err := qpstate.RCToInit().PKeyIndex(0).Port(1).Access(qpstate.RemoteWrite).Build(); err != nil {
		return err
	}
	if _, err := qpstate.RCToRTR().AddressVector(address).PathMTU(mtu.MTU1024).DestQPNum(12345).RQPSN(1).
		MaxDestReadAtomic(0).MinRNRTimer(0).Build(); err != nil {
		return err
	}
	_, err := qpstate.RCToRTS().SQPSN(1).Timeout(12).RetryCount(7).RNRRetry(7).MaxReadAtomic(0).Build()
	return err
}

func TestASuccessfulBuildDoesNotAllocate(t *testing.T) {
	var err error
	require.Zero(t, testing.AllocsPerRun(10, func() { err = buildBringUp() }))
	require.NoError(t, err)
}
