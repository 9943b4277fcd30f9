//go:build rxe

package proptest_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/rdma/rdma/qpstate"
)

// Each mutant meets a part of TestEveryBitOfEveryEdgeGetsTheKernelsVerdict, and counts as caught only
// if the kernel contradicts it.
func TestTableMutants(t *testing.T) {
	o, counts := openOracle(t), map[string]int{}
	try := func(kind string, transport qpstate.Transport, from, to qpstate.State, rule *qpstate.Rule, bit qpstate.Mask) {
		defer qpstate.Mutate(transport, from, to, rule)()
		moves := o.neighbours(transport, from, to, bit)
		moves[0], moves[1] = moves[1], moves[0] // the flipped bit first
		const needsPort = qpstate.MaskPKeyIndex | qpstate.MaskAddressVector | qpstate.MaskPathMTU
		switch err := o.tryEach(transport, from, moves); {
		case errors.Is(err, errVerdict):
			counts["caught: "+kind]++
			counts["caught in all"]++
		// In these two, the library goes on refusing for another reason, and so does the kernel.
		case bit == qpstate.MaskAltPath && err == nil:
			counts["not judged, as RoCE has no alternate path: "+kind]++
		case from == qpstate.Reset && (to == qpstate.Reset && bit&needsPort != 0 || to == qpstate.Init && bit == qpstate.MaskPort):
			counts["not judged, as a QP in RESET has no port: "+kind]++
		default:
			t.Errorf("%v %v -> %v, %v %s: survives (%v)", transport, from, to, bit, kind, err)
		}
	}
	for _, transport := range walkTransports {
		for _, from := range kernelStates {
			for _, to := range qpstate.States() {
				rule, isEdge := qpstate.Lookup(transport, from, to)
				if !isEdge {
					try("edge added", transport, from, to, &qpstate.Rule{}, 0)
					continue
				}
				try("edge removed", transport, from, to, nil, 0)
				for bit := range (qpstate.MaskAll &^ qpstate.MaskState).Bits() {
					without := qpstate.Rule{Required: rule.Required &^ bit, Optional: rule.Optional &^ bit}
					choices := map[qpstate.Rule]string{
						without: "forbidden",
						{Required: without.Required, Optional: without.Optional | bit}: "optional",
						{Required: without.Required | bit, Optional: without.Optional}: "required",
					}
					for mutant, name := range choices {
						if mutant != rule {
							try(fmt.Sprintf("%s made %s", choices[rule], name), transport, from, to, &mutant, bit)
						}
					}
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%6d %s", counts[name], name)
	}
}
