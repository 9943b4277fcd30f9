package analyzers

// A chain of QueuePairAttribute setters is checked where it ends, at Build or QP.Modify. Branches give
// it several possible masks, and the transport and the starting state may have several possible
// values too. It is reported only if qpstate.Check refuses every combination.

import (
	"errors"
	"go/ast"
	"math"
	"math/bits"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ssa"

	"github.com/rdma/rdma/qpstate"
)

// chain is one set of attributes that a QueuePairAttribute may hold.
type chain struct {
	mask qpstate.Mask
	to   qpstate.State // if mask has MaskState
}

func (c *checker) checkChain(call *ssa.Call) {
	var (
		arguments  = call.Call.Args
		builder    ssa.Value
		transports []qpstate.Transport
		states     []qpstate.State
	)
	switch {
	case methodName(&call.Call, qpstatePath) == "Build" && len(arguments) == 3:
		if result(call, 0) == nil && errorResult(call) != nil && isOnlyPrinted(errorResult(call)) {
			return // the program only wants to show the error
		}
		builder = arguments[0]
		transports = constantOr(arguments[1], qpstate.Transports())
		states = constantOr(arguments[2], qpstate.States())
	case methodName(&call.Call, sidewayPath) == "Modify" && typeName(arguments[0].Type(), sidewayPath) == "QP":
		builder = arguments[1]
		transports = transportsOf(arguments[0])
		states = statesBefore(call)
	default:
		return
	}
	chains := chainsOf(builder)
	refusal := nearestRefusal(chains, transports, states)
	if refusal == nil {
		return
	}
	if len(transports) > 1 || len(states) > 1 {
		c.report(call.Pos(), "these attributes suit no transition that the QP can make; the nearest is "+refusal.Error())
		return
	}
	c.report(call.Pos(), refusal.Error(), c.removeSurplus(call, refusal.Surplus)...)
}

// constantOr returns the value of v if it is a constant, and otherwise all.
func constantOr[T ~uint8](v ssa.Value, all []T) []T {
	value, ok := constantInt(v)
	if ok {
		return []T{T(value)}
	}
	return all
}

// nearestRefusal returns the error with the fewest mistakes among all combinations, or nil if any
// combination is accepted.
func nearestRefusal(chains []chain, transports []qpstate.Transport, states []qpstate.State) *qpstate.Error {
	var nearest *qpstate.Error
	for _, chain := range chains {
		for _, transport := range transports {
			for _, from := range states {
				to := from
				if chain.mask.Has(qpstate.MaskState) {
					to = chain.to
				}
				refusal, refused := errors.AsType[*qpstate.Error](qpstate.Check(transport, from, to, chain.mask))
				if !refused {
					return nil
				}
				if nearest == nil || countMistakes(refusal) < countMistakes(nearest) {
					nearest = refusal
				}
			}
		}
	}
	return nearest
}

func countMistakes(refusal *qpstate.Error) int {
	if refusal.IllegalEdge {
		return math.MaxInt8 + len(refusal.Route)
	}
	return bits.OnesCount32(uint32(refusal.Missing | refusal.Surplus))
}

// maxChains bounds the possible contents of one builder. Past it the check is silent.
const maxChains = 1024

// chainsOf returns every possible content of a builder, or nil if that is not known.
func chainsOf(builder ssa.Value) []chain {
	// Walk back from the end of the chain to its start. A position holds what the setters after it have
	// set and unset, since the last call for an attribute decides.
	type position struct {
		builder ssa.Value
		later   chain
		unset   qpstate.Mask
	}
	var chains []chain
	seen := map[position]bool{}
	pending := []position{{builder: builder}}
	for len(pending) > 0 {
		p := pending[0]
		pending = pending[1:]
		if seen[p] {
			continue
		}
		seen[p] = true
		if len(chains) > maxChains || len(pending) >= maxChains {
			return nil
		}
		switch v := origin(p.builder).(type) {
		case *ssa.Const:
			chains = append(chains, p.later)
		case *ssa.Phi:
			for _, edge := range v.Edges {
				pending = append(pending, position{edge, p.later, p.unset})
			}
		case *ssa.Call:
			fn := callee(&v.Call)
			if fn != nil && fn.FullName() == qpstatePath+".NewQueuePairAttribute" {
				chains = append(chains, p.later)
				continue
			}
			name := methodName(&v.Call, qpstatePath)
			if name == "" || !isSetter(fn) {
				return nil
			}
			value, isConstant := constantInt(v.Call.Args[1])
			bit, err := qpstate.ParseMask(name)
			switch {
			case name == "Without" && isConstant:
				p.unset |= qpstate.Mask(value)
			case err != nil:
				return nil
			case (p.later.mask | p.unset).Has(bit): // a later call has decided
			case bit != qpstate.MaskState:
				p.later.mask |= bit
			case isConstant:
				p.later = chain{mask: p.later.mask | bit, to: qpstate.State(value)}
			default:
				return nil
			}
			pending = append(pending, position{v.Call.Args[0], p.later, p.unset})
		default:
			return nil
		}
	}
	return chains
}

// sidewayCall returns the call of a method of package sideway that gave v, and the method's name.
func sidewayCall(v ssa.Value) (*ssa.Call, string) {
	v = origin(v)
	extract, ok := v.(*ssa.Extract)
	if ok {
		v = extract.Tuple
	}
	call, ok := v.(*ssa.Call)
	if !ok {
		return nil, ""
	}
	return call, methodName(&call.Call, sidewayPath)
}

// transportsOf returns the transports that a *QP can have, going by the builder or handle that gave it.
func transportsOf(qp ssa.Value) []qpstate.Transport {
	call, name := sidewayCall(qp)
	if name == "QP" {
		transport, _, ok := handleType(origin(call.Call.Args[0]).Type())
		if ok {
			return []qpstate.Transport{transport}
		}
	}
	for name == "Build" || (name != "" && isSetter(callee(&call.Call))) {
		if name == "Transport" {
			return constantOr(call.Call.Args[1], qpstate.Transports())
		}
		call, name = sidewayCall(call.Call.Args[0])
	}
	if name == "QPBuilder" {
		return []qpstate.Transport{qpstate.RC}
	}
	return qpstate.Transports()
}

// statesBefore returns the states in which a call of Modify can find its QP. That is every state, unless
// this function has built the QP and only its other calls of Modify can have moved it.
func statesBefore(modify *ssa.Call) []qpstate.State {
	qp := modify.Call.Args[0]
	build, name := sidewayCall(qp)
	if name != "Build" {
		return qpstate.States()
	}
	states := []qpstate.State{qpstate.Reset}
	// The QP is one value, or several if a helper such as must has passed it on.
	for v, next := qp, ssa.Value(nil); v != nil; v, next = forwardedValue(v), v {
		for _, user := range users(v) {
			userValue, _ := user.(ssa.Value)
			if (next != nil && userValue == next) || !reaches(user, modify, build) {
				continue
			}
			targets, known := statesAfter(user)
			if !known {
				return qpstate.States()
			}
			states = append(states, targets...)
		}
		if loadAddress(v) != nil {
			return qpstate.States() // a closure can reach it
		}
	}
	return states
}

// statesAfter returns the states in which a use of a QP can leave it, besides the one it was in.
func statesAfter(use ssa.Instruction) (states []qpstate.State, known bool) {
	call, ok := use.(ssa.CallInstruction)
	if !ok {
		return nil, false
	}
	name := methodName(call.Common(), sidewayPath)
	if name != "Modify" {
		return nil, slices.Contains([]string{"Close", "Num", "Capacity", "Query", "QueryState", "Transport"}, name)
	}
	chains := chainsOf(call.Common().Args[1])
	for _, chain := range chains {
		states = append(states, chain.to, qpstate.Err) // the device enters ERR and SQE on its own
		if chain.to == qpstate.RTS {
			states = append(states, qpstate.SQE)
		}
	}
	return states, chains != nil
}

// removeSurplus suggests deleting the surplus setters, if all are in the expression of the call itself.
func (c *checker) removeSurplus(sink *ssa.Call, surplus qpstate.Mask) []analysis.SuggestedFix {
	call, selector := methodCall(c.callAt(sink.Pos()))
	if call == nil || surplus == 0 {
		return nil
	}
	expr := selector.X
	if selector.Sel.Name == "Modify" {
		expr = call.Args[0]
	}
	fix := analysis.SuggestedFix{Message: "Remove " + surplus.String()}
	var removed qpstate.Mask
	for setter := c.setterCall(expr); setter != nil; setter = c.setterCall(expr) {
		bit, err := qpstate.ParseMask(setter.Sel.Name)
		if err == nil && surplus.Has(bit) && c.TypesInfo.Types[ast.Unparen(expr).(*ast.CallExpr).Args[0]].Value != nil {
			removed |= bit
			fix.TextEdits = append(fix.TextEdits, analysis.TextEdit{Pos: setter.X.End(), End: ast.Unparen(expr).End()})
		}
		expr = setter.X
	}
	if removed != surplus {
		return nil
	}
	return []analysis.SuggestedFix{fix}
}
