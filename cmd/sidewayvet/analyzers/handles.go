package analyzers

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
	fresh     staleness = iota
	awayState           // the QP is in another state, but can come back, as from SQD to RTS
	pastState           // the QP has left the handle's state for the rest of this life
	pastLife            // the QP has been through RESET
	never               // no handle is this stale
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

// asHandleCall describes a call, or returns nil if it neither moves a QP nor minds a stale handle.
func asHandleCall(call *ssa.Call) *handleCall {
	h := &handleCall{Call: call, name: methodName(&call.Call, sidewayPath)}
	connecter := methodName(&call.Call, connecterPath)
	switch {
	case connecter == "ConnectRC" || connecter == "ConnectUC" || connecter == "ConnectUD":
		// These take the handle's QP, whatever life it is in.
		h.name, h.subject, h.failsAt = connecter, origin(call.Call.Args[2]), never
		h.moves, h.to = true, qpstate.RTS
		return h
	case h.name == "":
		return nil
	}
	h.subject = origin(call.Call.Args[0])
	_, state, isHandle := handleType(h.subject.Type())
	switch {
	case !isHandle && strings.HasPrefix(h.name, "Post") && parent(h.subject) != nil:
		h.failsAt = pastLife
	case !isHandle:
		return nil
	case h.name == "Batch" || h.name == "RecvBatch":
		h.failsAt = pastLife
	case h.name == "Drain":
		h.failsAt, h.moves, h.to = pastLife, state != qpstate.Reset, qpstate.Err
	case call.Call.Signature().Results().Len() < 2:
		return nil
	default:
		_, h.to, h.moves = handleType(call.Call.Signature().Results().At(0).Type())
		if !h.moves {
			return nil
		}
		h.failsAt = awayState
		if h.to == qpstate.Reset || h.to == qpstate.Err {
			h.failsAt = pastLife // any state will do
		}
	}
	return h
}

// parent returns the handle whose method made a handle or batch, or nil.
func parent(v ssa.Value) ssa.Value {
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

// lineage returns v and the handles that it descends from, nearest first. All are of one QP.
func lineage(v ssa.Value) []ssa.Value {
	var line []ssa.Value
	for ; v != nil && !slices.Contains(line, v); v = parent(v) {
		line = append(line, v)
	}
	return line
}

// place returns the address from which v was loaded, or nil if it was not.
func place(v ssa.Value) ssa.Value {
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
	if place(a) != nil && place(b) != nil {
		return sameExpression(place(a), place(b))
	}
	fieldA, okA := a.(*ssa.FieldAddr)
	fieldB, okB := b.(*ssa.FieldAddr)
	return okA && okB && fieldA.Field == fieldB.Field && sameExpression(fieldA.X, fieldB.X)
}

// base returns the value from which a chain of loads and field selections starts.
func base(v ssa.Value) ssa.Value {
	field, ok := v.(*ssa.FieldAddr)
	switch {
	case ok:
		return base(field.X)
	case place(v) != nil:
		return base(place(v))
	}
	return v
}

// effectOn returns how stale the subject of another call is once h has succeeded. It reports false
// if h is no transition of the same QP, or that subject did not exist before it.
func (h *handleCall) effectOn(other *handleCall) (staleness, bool) {
	if !h.moves || (other.readsVariable() && !h.sameSubject(other)) {
		return fresh, false
	}
	subject, line := other.subject, lineage(h.subject)
	isAncestor := h.sameSubject(other) || slices.Contains(line, subject)
	if !isAncestor {
		definition, ok := subject.(ssa.Instruction)
		if !ok || !dominates(definition, h.Call) || !slices.Contains(lineage(subject), line[len(line)-1]) {
			return fresh, false
		}
	}
	_, from, _ := handleType(h.subject.Type())
	_, state, isHandle := handleType(subject.Type())
	canReturn := h.to == qpstate.RTS || h.to == qpstate.SQD
	switch {
	case h.to == qpstate.Reset && isHandle && state == qpstate.Reset && (from == qpstate.Reset || !isAncestor):
		return fresh, true // RESET to RESET begins no new life
	case h.to == qpstate.Reset:
		return pastLife, true
	case !isHandle || h.to == state:
		return fresh, true
	case canReturn && state == qpstate.SQE:
		return fresh, true // the device can return to SQE at any time
	case canReturn && (state == qpstate.RTS || state == qpstate.SQD):
		return awayState, true
	}
	return pastState, true
}
