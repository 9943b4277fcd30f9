//go:build !rxe && !model

package proptest_test

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/qpstate"
)

// typedStep is what all steps have in common. Their setters differ in type, so reflection calls those.
type typedStep interface {
	Build() (qpstate.Transition, error)
}

type stepEdge struct {
	transport qpstate.Transport
	from, to  qpstate.State
}

func stepsByEdge() map[stepEdge]typedStep {
	all := map[stepEdge]typedStep{}
	add := func(from, to qpstate.State, rc, uc, ud typedStep) {
		all[stepEdge{qpstate.RC, from, to}], all[stepEdge{qpstate.UC, from, to}], all[stepEdge{qpstate.UD, from, to}] = rc, uc, ud
	}
	add(qpstate.Reset, qpstate.Init, qpstate.RCToInit(), qpstate.UCToInit(), qpstate.UDToInit())
	add(qpstate.Init, qpstate.Init, qpstate.RCInitToInit(), qpstate.UCInitToInit(), qpstate.UDInitToInit())
	add(qpstate.Init, qpstate.RTR, qpstate.RCToRTR(), qpstate.UCToRTR(), qpstate.UDToRTR())
	add(qpstate.RTR, qpstate.RTS, qpstate.RCToRTS(), qpstate.UCToRTS(), qpstate.UDToRTS())
	add(qpstate.RTS, qpstate.RTS, qpstate.RCRTSToRTS(), qpstate.UCRTSToRTS(), qpstate.UDRTSToRTS())
	add(qpstate.RTS, qpstate.SQD, qpstate.RCRTSToSQD(), qpstate.UCRTSToSQD(), qpstate.UDRTSToSQD())
	add(qpstate.SQD, qpstate.SQD, qpstate.RCSQDToSQD(), qpstate.UCSQDToSQD(), qpstate.UDSQDToSQD())
	add(qpstate.SQD, qpstate.RTS, qpstate.RCSQDToRTS(), qpstate.UCSQDToRTS(), qpstate.UDSQDToRTS())
	add(qpstate.SQE, qpstate.RTS, qpstate.RCSQEToRTS(), qpstate.UCSQEToRTS(), qpstate.UDSQEToRTS())
	return all
}

// forEachStep visits every RC, UC and UD edge that should have a step.
func forEachStep(t *testing.T, visit func(qpstate.Transport, qpstate.Edge, typedStep)) {
	t.Helper()
	steps := stepsByEdge()
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD} {
		for _, edge := range qpstate.Edges(transport) {
			if edge.To != qpstate.Reset && edge.To != qpstate.Err {
				step := steps[stepEdge{transport, edge.From, edge.To}]
				require.NotNil(t, step, "%v %v -> %v has no step", transport, edge.From, edge.To)
				visit(transport, edge, step)
			}
		}
	}
}

// callSetters calls the setter of each attribute in order, with its value from attr.
func callSetters[B any](builder B, attr qpstate.Attributes, order []qpstate.Mask) B {
	b := reflect.ValueOf(builder)
	values := reflect.ValueOf(attr)
	for _, bit := range order {
		b = b.MethodByName(bit.String()).Call([]reflect.Value{values.FieldByName(bit.String())})[0]
	}
	return b.Interface().(B)
}

func refusalOf(t require.TestingT, err error) *qpstate.Error {
	var refusal *qpstate.Error
	require.ErrorAs(t, err, &refusal)
	return refusal
}

func TestStepsHaveASetterForEachAllowedAttributeAndNoOther(t *testing.T) {
	forEachStep(t, func(_ qpstate.Transport, edge qpstate.Edge, step typedStep) {
		want := []string{"Build"}
		for bit := range (edge.Allowed() &^ qpstate.MaskState).Bits() {
			want = append(want, bit.String())
		}
		var got []string
		for method := range reflect.TypeOf(step).Methods() {
			got = append(got, method.Name)
		}
		require.ElementsMatch(t, want, got, "%T", step)
	})
}

func TestNoStepConvertsToAnother(t *testing.T) {
	var types []reflect.Type
	forEachStep(t, func(_ qpstate.Transport, edge qpstate.Edge, step typedStep) {
		types = append(types, reflect.TypeOf(step))
		for bit := range (edge.Required &^ qpstate.MaskState).Bits() {
			step = callSetters(step, qpstate.Attributes{}, []qpstate.Mask{bit})
			types = append(types, reflect.TypeOf(step))
		}
	})
	for i, a := range types {
		for _, b := range types[:i] {
			require.False(t, a.ConvertibleTo(b), "%v converts to %v", a, b)
		}
	}
}

func TestZeroStepsAreRefused(t *testing.T) {
	forEachStep(t, func(transport qpstate.Transport, edge qpstate.Edge, step typedStep) {
		complete := callSetters(step, qpstate.Attributes{}, slices.Collect((edge.Required &^ qpstate.MaskState).Bits()))
		transition, err := reflect.Zero(reflect.TypeOf(complete)).Interface().(typedStep).Build()
		require.ErrorContains(t, err, "zero value: start from qpstate."+transport.String())
		require.Equal(t, edge.To, refusalOf(t, err).To)
		require.True(t, transition.IsZero())
	})
}

func TestTypedAndDynamicBuildersAgreeInAnyOrder(t *testing.T) {
	type edgeCase struct {
		transport qpstate.Transport
		edge      qpstate.Edge
		step      typedStep
	}
	var cases []edgeCase
	forEachStep(t, func(transport qpstate.Transport, edge qpstate.Edge, step typedStep) {
		cases = append(cases, edgeCase{transport, edge, step})
	})
	rapid.Check(t, func(t *rapid.T) {
		values := genAttributes(0, 0).Draw(t, "values")
		for _, c := range cases {
			values.CurrentState = c.edge.From
			values.State = c.edge.To
			mask := genSubmask(c.edge.Allowed()).Draw(t, "mask") | qpstate.MaskState
			if rapid.Bool().Draw(t, "complete") {
				mask |= c.edge.Required
			}
			step := callSetters(c.step, values, genOrder(mask&^qpstate.MaskState).Draw(t, "typed order"))
			builder := callSetters(qpstate.NewQueuePairAttribute(), values, genOrder(mask).Draw(t, "dynamic order"))
			require.Equal(t, qpstate.FromAttributes(values, mask), builder)

			missing := c.edge.Required &^ mask
			typeName := reflect.TypeOf(step).String()
			for bit := range c.edge.Required.Bits() {
				require.Equal(t, missing.Has(bit), strings.Contains(typeName, "Missing"+bit.String()), "%v in %s", bit, typeName)
			}

			typed, typedErr := step.Build()
			dynamic, dynamicErr := builder.Build(c.transport, c.edge.From)
			require.Equal(t, dynamic, typed)
			if missing != 0 {
				require.Equal(t, missing, refusalOf(t, typedErr).Missing)
				require.Equal(t, refusalOf(t, dynamicErr), refusalOf(t, typedErr))
				continue
			}
			require.NoError(t, typedErr)
			require.NoError(t, dynamicErr)
			require.Equal(t, stepEdge{c.transport, c.edge.From, c.edge.To}, stepEdge{typed.Transport(), typed.From(), typed.To()})
			require.Equal(t, mask, typed.Mask())
			requireOnlyMasked(t, values, mask, typed.Attributes())
		}
	})
}

// requireOnlyMasked holds got to values within mask, and to zero outside it.
func requireOnlyMasked(t *rapid.T, values qpstate.Attributes, mask qpstate.Mask, got qpstate.Attributes) {
	var want qpstate.Attributes
	for bit := range mask.Bits() {
		reflect.ValueOf(&want).Elem().FieldByName(bit.String()).Set(reflect.ValueOf(values).FieldByName(bit.String()))
	}
	require.Equal(t, want, got)
}

func TestEverySetterSetsItsOwnAttributeAndWithoutUndoesIt(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := genAttributes(genState.Draw(t, "from"), genState.Draw(t, "to")).Draw(t, "values")
		set := genSubmask(qpstate.MaskAll).Draw(t, "set")
		removed := genSubmask(qpstate.MaskAll).Draw(t, "removed")
		builder := callSetters(qpstate.NewQueuePairAttribute(), values, genOrder(set).Draw(t, "order"))
		smaller := builder.Without(removed)

		require.Equal(t, set, builder.Mask())
		requireOnlyMasked(t, values, set, builder.Attributes())
		require.Equal(t, set&^removed, smaller.Mask())
		requireOnlyMasked(t, values, set&^removed, smaller.Attributes())
	})
}

func TestDoingWhatAnErrorSaysMakesTheTransitionValid(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		transport := genTransport.Draw(t, "transport")
		edge := rapid.SampledFrom(qpstate.Edges(transport)).Draw(t, "edge")
		values := genAttributes(edge.From, edge.To).Draw(t, "values")
		mask := genSubmask(qpstate.MaskAll).Draw(t, "mask") | qpstate.MaskState
		builder := qpstate.FromAttributes(values, mask)

		_, err := builder.Build(transport, edge.From)
		if err == nil {
			require.NoError(t, qpstate.Check(transport, edge.From, edge.To, mask))
			return
		}
		refusal := refusalOf(t, err)
		require.Equal(t, refusal, refusalOf(t, qpstate.Check(transport, edge.From, edge.To, mask)))

		mended := callSetters(builder.Without(refusal.Surplus), values, genOrder(refusal.Missing).Draw(t, "order"))
		_, err = mended.Build(transport, edge.From)
		require.NoError(t, err)

		// Nothing is asked for in vain: each piece of advice is in the message, and is needed.
		for bit := range (refusal.Missing | refusal.Surplus).Bits() {
			require.ErrorContains(t, refusal, bit.String())
			require.Error(t, qpstate.Check(transport, edge.From, edge.To, mended.Mask()^bit))
		}
	})
}

// There are few enough pairs of states to try them all.
func TestSuggestedRoutesAreLegal(t *testing.T) {
	for _, transport := range qpstate.Transports() {
		for _, from := range qpstate.States() {
			for _, to := range qpstate.States() {
				_, legal := qpstate.Lookup(transport, from, to)
				if legal {
					require.Equal(t, []qpstate.State{from, to}, qpstate.Route(transport, from, to))
					continue
				}
				refusal := refusalOf(t, qpstate.Check(transport, from, to, qpstate.MaskState))
				require.True(t, refusal.IllegalEdge)
				if to == qpstate.SQE {
					require.Empty(t, refusal.Route)
					continue
				}
				route := refusal.Route
				require.Equal(t, from, route[0])
				require.Equal(t, to, route[len(route)-1])
				for i, next := range route[1:] {
					rule, _ := qpstate.Lookup(transport, route[i], next)
					require.NoError(t, qpstate.Check(transport, route[i], next, rule.Required))
				}
			}
		}
	}
}
