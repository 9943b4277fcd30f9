package qpstate_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
)

// The kernel judges RC, UC and UD in the property tests. Soft-RoCE has no other transport, so every
// rule that takes an attribute is also written out here, in the numbers that C would pass.
func TestRulesAreThoseOfLinux(t *testing.T) {
	type rule struct{ required, optional qpstate.Mask } // less MaskState
	type rules [6]rule                                  // in the order of Transports
	want := map[[2]qpstate.State]rules{
		{qpstate.Reset, qpstate.Init}: {{0x38, 0}, {0x38, 0}, {0x70, 0}, {0x20, 0}, {0x38, 0}, {0x38, 0}},
		{qpstate.Init, qpstate.Init}:  {{0, 0x38}, {0, 0x38}, {0, 0x70}, {0, 0}, {0, 0x38}, {0, 0x38}},
		{qpstate.Init, qpstate.RTR}:   {{0x129180, 0x4018}, {0x101180, 0x4018}, {0, 0x50}, {0, 0}, {0x101180, 0x4018}, {0x129180, 0x4018}},
		{qpstate.RTR, qpstate.RTS}:    {{0x12e00, 0x4c00a}, {0x10000, 0x4400a}, {0x10000, 0x42}, {0, 0x2000000}, {0x12e00, 0x4400a}, {0x10200, 0x4c00a}},
		{qpstate.RTS, qpstate.RTS}:    {{0, 0x4c00a}, {0, 0x4400a}, {0, 0x42}, {0, 0x2000000}, {0, 0x4400a}, {0, 0x4c00a}},
		{qpstate.RTS, qpstate.SQD}:    {{0, 0x4}, {0, 0x4}, {0, 0x4}, {0, 0}, {0, 0x4}, {0, 0x4}},
		{qpstate.SQD, qpstate.RTS}:    {{0, 0x4c00a}, {0, 0x4400a}, {0, 0x42}, {0, 0}, {0, 0x4400a}, {0, 0x4c00a}},
		{qpstate.SQD, qpstate.SQD}:    {{0, 0x6eeb8}, {0, 0x44018}, {0, 0x50}, {0, 0}, {0, 0x46eb8}, {0, 0x6c2b8}},
		{qpstate.SQE, qpstate.RTS}:    {{0, 0}, {0, 0xa}, {0, 0x42}, {0, 0}, {0, 0}, {0, 0}},
	}
	for i, transport := range qpstate.Transports() {
		for _, edge := range qpstate.Edges(transport) {
			got := rule{edge.Required &^ qpstate.MaskState, edge.Optional &^ qpstate.MaskState}
			require.Equal(t, want[[2]qpstate.State{edge.From, edge.To}][i], got, "%v %v -> %v", transport, edge.From, edge.To)
			require.Equal(t, edge.From != edge.To, edge.Required.Has(qpstate.MaskState))
			require.Equal(t, edge.From == edge.To, edge.Optional.Has(qpstate.MaskState))
		}
	}
}

func TestEveryTransportHasTheSameEdges(t *testing.T) {
	targets := map[qpstate.State][]qpstate.State{
		qpstate.Reset: {qpstate.Reset, qpstate.Init},
		qpstate.Init:  {qpstate.Reset, qpstate.Init, qpstate.RTR, qpstate.Err},
		qpstate.RTR:   {qpstate.Reset, qpstate.RTS, qpstate.Err},
		qpstate.RTS:   {qpstate.Reset, qpstate.RTS, qpstate.SQD, qpstate.Err},
		qpstate.SQD:   {qpstate.Reset, qpstate.RTS, qpstate.SQD, qpstate.Err},
		qpstate.SQE:   {qpstate.Reset, qpstate.RTS, qpstate.Err},
		qpstate.Err:   {qpstate.Reset, qpstate.Err},
	}
	for _, transport := range qpstate.Transports() {
		for _, from := range qpstate.States() {
			for _, to := range qpstate.States() {
				_, ok := qpstate.Lookup(transport, from, to)
				require.Equal(t, slices.Contains(targets[from], to), ok, "%v %v -> %v", transport, from, to)
			}
		}
	}
}

func TestCheckSaysWhatToDo(t *testing.T) {
	for want, err := range map[string]error{
		"RC ERR -> RTS: illegal transition: go ERR -> RESET -> INIT -> RTR -> RTS": qpstate.Check(qpstate.RC, qpstate.Err, qpstate.RTS, qpstate.MaskState),
		"UD RESET -> ERR: illegal transition: go RESET -> INIT -> ERR":             qpstate.Check(qpstate.UD, qpstate.Reset, qpstate.Err, qpstate.MaskState),
		"RC RTR -> RTR: illegal transition: set State to RTS":                      qpstate.Check(qpstate.RC, qpstate.RTR, qpstate.RTR, qpstate.MaskAccess),
		"only the device enters SQE":                                               qpstate.Check(qpstate.UD, qpstate.RTS, qpstate.SQE, qpstate.MaskState),
		"UD INIT -> RTR: missing State (set it)":                                   qpstate.Check(qpstate.UD, qpstate.Init, qpstate.RTR, 0),
		"surplus Port, 0x200000 (remove them)":                                     qpstate.Check(qpstate.RC, qpstate.RTS, qpstate.RTS, qpstate.MaskPort|1<<21),
		"Transport(0) RESET -> INIT: unknown transport: use one of RC, UC":         qpstate.Check(0, qpstate.Reset, qpstate.Init, qpstate.MaskState),
		"Transport(200) RESET -> INIT: unknown transport":                          qpstate.Check(200, qpstate.Reset, qpstate.Init, qpstate.MaskState),
		"RC State(7) -> INIT: unknown state: use one of RESET, INIT":               qpstate.Check(qpstate.RC, 7, qpstate.Init, qpstate.MaskState),
		"RC INIT -> State(255): unknown state":                                     qpstate.Check(qpstate.RC, qpstate.Init, 255, qpstate.MaskState),
	} {
		require.ErrorContains(t, err, want)
	}
}

func TestPausedUCTakesNoNewAddress(t *testing.T) {
	require.ErrorContains(t, qpstate.Check(qpstate.UC, qpstate.SQD, qpstate.SQD, qpstate.MaskAddressVector), "surplus AddressVector")
	require.NoError(t, qpstate.Check(qpstate.RC, qpstate.SQD, qpstate.SQD, qpstate.MaskAddressVector))
}
