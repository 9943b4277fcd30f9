package analyzers

// This file describes typed handles for stale.go: which calls move a QP, which handles belong to the
// same QP, and how stale one transition makes each of them.

import (
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"

	"github.com/rdma/rdma/qpstate"
)

var handleName = regexp.MustCompile(`^(RC|UC|UD)(Reset|Init|RTR|RTS|SQD|SQE|Err)$`)

// handleType returns the transport and state that a typed handle stands for.
func handleType(t types.Type) (transport qpstate.Transport, state qpstate.State, ok bool) {
	match := handleName.FindStringSubmatch(typeName(t, sidewayPath))
	if match == nil {
		return 0, 0, false
	}
	transport, _ = qpstate.ParseTransport(match[1]) // the pattern admits only valid names
	state, _ = qpstate.ParseState(match[2])
	return transport, state, true
}

// staleness says which calls on a handle fail. Each level includes the one before.
type staleness int

const (
	fresh      staleness = iota
	otherState           // the QP is in another state, but can come back, as from SQD to RTS
	leftState            // the QP has left the handle's state, and can return only through RESET
	wasReset             // the QP has been through RESET
	neverStale           // a level that no handle reaches, for calls that work on any
)

// handleCall is a call that concerns a typed handle, or a batch that was made from one.
type handleCall struct {
	*ssa.Call
	name    string
	subject ssa.Value // the handle or batch
	failsAt staleness // the least staleness of the subject at which the call fails
	moves   bool      // whether it is a transition
	to      qpstate.State
}

// asHandleCall describes a call. It returns nil if the call neither moves a QP nor can fail on a stale
// handle.
func asHandleCall(call *ssa.Call) *handleCall {
	h := &handleCall{Call: call, name: methodName(&call.Call, sidewayPath)}
	connecter := methodName(&call.Call, connecterPath)
	switch {
	case connecter == "ConnectRC" || connecter == "ConnectUC" || connecter == "ConnectUD":
		// These use the handle's QP directly, so they work even after a RESET.
		h.name = connecter
		h.subject = origin(call.Call.Args[2])
		h.failsAt = neverStale
		h.moves = true
		h.to = qpstate.RTS
		return h
	case h.name == "":
		return nil
	}
	h.subject = origin(call.Call.Args[0])
	_, state, isHandle := handleType(h.subject.Type())
	switch {
	case !isHandle && strings.HasPrefix(h.name, "Post") && parentHandle(h.subject) != nil:
		h.failsAt = wasReset
	case !isHandle:
		return nil
	case h.name == "Batch" || h.name == "RecvBatch":
		h.failsAt = wasReset
	case h.name == "Drain":
		h.failsAt = wasReset
		h.moves = state != qpstate.Reset
		h.to = qpstate.Err
	case call.Call.Signature().Results().Len() < 2:
		return nil
	default:
		_, h.to, h.moves = handleType(call.Call.Signature().Results().At(0).Type())
		if !h.moves {
			return nil
		}
		h.failsAt = otherState
		if h.to == qpstate.Reset || h.to == qpstate.Err {
			h.failsAt = wasReset // these transitions work from any state
		}
	}
	return h
}

// parentHandle returns the handle whose method made a handle or batch, or nil.
func parentHandle(v ssa.Value) ssa.Value {
	extract, ok := v.(*ssa.Extract)
	if ok {
		v = extract.Tuple
	}
	call, ok := v.(*ssa.Call)
	if !ok || methodName(&call.Call, sidewayPath) == "QP" {
		return nil
	}
	made := asHandleCall(call)
	if made == nil {
		return nil
	}
	return made.subject
}

// ancestors returns v and the handles that it was made from, nearest first. All belong to one QP.
func ancestors(v ssa.Value) []ssa.Value {
	var family []ssa.Value
	for ; v != nil && !slices.Contains(family, v); v = parentHandle(v) {
		family = append(family, v)
	}
	return family
}

// loadAddress returns the address from which v was loaded, or nil if it was not.
func loadAddress(v ssa.Value) ssa.Value {
	load, ok := v.(*ssa.UnOp)
	if !ok || load.Op != token.MUL {
		return nil
	}
	return load.X
}

// readsVariable reports whether the subject comes from a variable or field in memory just before
// the call. The check then follows that variable, and not the one value.
func (h *handleCall) readsVariable() bool {
	load, ok := h.subject.(*ssa.UnOp)
	if !ok || load.Op != token.MUL || load.Block() != h.Block() {
		return false
	}
	instructions := h.Block().Instrs
	between := instructions[slices.Index(instructions, ssa.Instruction(load)):slices.Index(instructions, ssa.Instruction(h.Call))]
	return !slices.ContainsFunc(between, func(instruction ssa.Instruction) bool { return mayChangeHandles(instruction, true) })
}

// sameSubject reports whether two calls are on one value, or on one variable.
func (h *handleCall) sameSubject(other *handleCall) bool {
	if h.readsVariable() || other.readsVariable() {
		return h.readsVariable() && other.readsVariable() && sameExpression(h.subject, other.subject)
	}
	return h.subject == other.subject
}

// sameExpression reports whether two values are one, or are read from the same variable or field.
func sameExpression(a, b ssa.Value) bool {
	if a == b {
		return true
	}
	if loadAddress(a) != nil && loadAddress(b) != nil {
		return sameExpression(loadAddress(a), loadAddress(b))
	}
	fieldA, okA := a.(*ssa.FieldAddr)
	fieldB, okB := b.(*ssa.FieldAddr)
	return okA && okB && fieldA.Field == fieldB.Field && sameExpression(fieldA.X, fieldB.X)
}

// rootValue returns the value from which a chain of loads and field selections starts.
func rootValue(v ssa.Value) ssa.Value {
	field, ok := v.(*ssa.FieldAddr)
	switch {
	case ok:
		return rootValue(field.X)
	case loadAddress(v) != nil:
		return rootValue(loadAddress(v))
	}
	return v
}

// effectOn returns how stale the subject of another call is once h has succeeded. It reports false if h is
// not a transition of the same QP, or if that subject did not exist before h.
func (h *handleCall) effectOn(other *handleCall) (staleness, bool) {
	if !h.moves || (other.readsVariable() && !h.sameSubject(other)) {
		return fresh, false
	}
	subject := other.subject
	family := ancestors(h.subject)
	isAncestor := h.sameSubject(other) || slices.Contains(family, subject)
	if !isAncestor {
		definition, ok := subject.(ssa.Instruction)
		if !ok || !dominates(definition, h.Call) || !slices.Contains(ancestors(subject), family[len(family)-1]) {
			return fresh, false
		}
	}
	_, from, _ := handleType(h.subject.Type())
	_, state, isHandle := handleType(subject.Type())
	canReturn := h.to == qpstate.RTS || h.to == qpstate.SQD
	switch {
	case h.to == qpstate.Reset && isHandle && state == qpstate.Reset && (from == qpstate.Reset || !isAncestor):
		return fresh, true // RESET to RESET makes no handle stale
	case h.to == qpstate.Reset:
		return wasReset, true
	case !isHandle || h.to == state:
		return fresh, true
	case canReturn && state == qpstate.SQE:
		return fresh, true // the device can return to SQE at any time
	case canReturn && (state == qpstate.RTS || state == qpstate.SQD):
		return otherState, true
	}
	return leftState, true
}
