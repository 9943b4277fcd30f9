package analyzers

// The check follows one handle at a time along every path through a function. A transition splits
// a path in two, one on which its error is nil and one on which it is not, and later tests of that
// error take only the branch that agrees. A call is then reported in two cases:
//
//  1. The handle is stale on every path to the call.
//  2. A successful transition leads to the call with no uncertain branch between them, and no failed
//     transition leads there, which would make the call a retry.
//
// A branch is uncertain if the program might never take it after the transition. It is not uncertain
// if the facts of the path decide it, if it tests the error of a later call, or if it repeats a loop
// around the transition.

import (
	"go/token"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// StaleHandle reports a call that would fail with sideway.ErrStale.
var StaleHandle = newCheck(staleHandleName, `report the use of a queue pair's handle after a transition from it has succeeded

A handle stands for one state. After a transition, its own transitions fail with ErrStale.
After a RESET, so do ToErr, ToReset, Drain, and the posts of its batches. A retry after a
failure, Close, the queries, and batches of the same life work, and are not reported.`, checkStaleHandles)

// maxPaths bounds the work for one handle. Past it the check is silent about that handle.
const maxPaths = 20_000

func checkStaleHandles(c *checker) {
	for _, fn := range c.functions {
		calls := map[*ssa.Call]*handleCall{}
		var firsts []*handleCall // the first call on each handle or batch
		for call := range instructionsOf[*ssa.Call](fn) {
			h := asHandleCall(call)
			if h == nil {
				continue
			}
			calls[call] = h
			if !slices.ContainsFunc(firsts, h.sameSubject) {
				firsts = append(firsts, h)
			}
		}
		for _, first := range firsts {
			search := staleSearch{
				first: first, calls: calls,
				seen: map[pathKey]bool{}, statesAtCall: map[*ssa.Call][]pathState{}, reachedOnFailure: map[*ssa.BasicBlock]bool{},
			}
			if !search.run(fn) {
				continue
			}
			for call := range instructionsOf[*ssa.Call](fn) {
				c.reportUse(calls[call], search.statesAtCall[call])
			}
		}
	}
}

// pathState is what has happened to the handle on one path.
type pathState struct {
	staleness       staleness
	cause           *handleCall     // the transition that made it so stale
	failed          bool            // whether a transition has failed
	uncertainBranch *ssa.BasicBlock // the first uncertain branch since cause, if any
}

// path is a place in a function, and how it was reached.
type path struct {
	pathState
	facts facts
	block *ssa.BasicBlock
	index int // of the next instruction
}

type pathKey struct {
	pathState
	facts string
	block *ssa.BasicBlock
	index int
}

// staleSearch finds how stale one handle or batch can be at each of its uses.
type staleSearch struct {
	first        *handleCall // the first call on the handle or batch
	calls        map[*ssa.Call]*handleCall
	pending      []path // paths with a fresh handle come first, so reachedOnFailure is complete before the others run
	seen         map[pathKey]bool
	statesAtCall map[*ssa.Call][]pathState

	// reachedOnFailure holds the blocks that a failed transition runs through. An error that is
	// tested in such a block may be the transition's own, wrapped or copied.
	reachedOnFailure map[*ssa.BasicBlock]bool
}

// run follows the paths through fn, and reports whether it got through all of them within maxPaths.
func (s *staleSearch) run(fn *ssa.Function) bool {
	s.push(path{block: fn.Blocks[0]})
	for len(s.pending) > 0 && len(s.seen) < maxPaths {
		next := s.pending[0]
		s.pending = s.pending[1:]
		s.follow(next)
	}
	return len(s.pending) == 0
}

func (s *staleSearch) push(p path) {
	key := pathKey{p.pathState, p.facts.key(), p.block, p.index}
	if s.seen[key] {
		return
	}
	s.seen[key] = true
	if p.cause == nil {
		s.pending = slices.Insert(s.pending, 0, p)
	} else {
		s.pending = append(s.pending, p)
	}
}

// follow takes a path to the next point at which it splits or ends.
func (s *staleSearch) follow(p path) {
	for _, instruction := range p.block.Instrs[p.index:] {
		p.index++
		call, isCall := instruction.(*ssa.Call)
		if isCall && p.facts.isFatal(&call.Call, helperDepth) {
			return
		}
		p.facts = p.facts.after(instruction)
		h := s.calls[call]
		if h != nil && h.sameSubject(s.first) {
			s.statesAtCall[call] = append(s.statesAtCall[call], p.pathState)
		}
		if h != nil {
			effect, related := h.effectOn(s.first)
			if related {
				s.split(p, h, effect)
				return
			}
		}
		if s.refreshes(instruction, p.staleness) {
			p.pathState = pathState{}
		}
	}
	s.branch(p)
}

// split continues a path past a transition, for its success and for its failure.
func (s *staleSearch) split(p path, h *handleCall, effect staleness) {
	// Code that drops the error and uses the new handle counts on success.
	if errorResult(h.Call) != nil || !usesNewHandle(h.Call) {
		failure := p
		failure.failed = true
		failure.facts = p.facts.with(h.Call, true)
		s.push(failure)
	}
	switch {
	case effect > p.staleness:
		p.pathState = pathState{staleness: effect, cause: h}
		p.facts = nil // earlier facts may come from branches that exclude this transition
	case effect == fresh && p.staleness == otherState && !h.sameSubject(s.first):
		p.pathState = pathState{}
	}
	p.facts = p.facts.with(h.Call, false)
	s.push(p)
}

// usesNewHandle reports whether the code does more with the handle that a transition returns than compare or
// print it.
func usesNewHandle(transition *ssa.Call) bool {
	return slices.ContainsFunc(users(result(transition, 0)), func(user ssa.Instruction) bool {
		switch user.(type) {
		case *ssa.MakeInterface, *ssa.BinOp:
			return false
		}
		return true
	})
}

// refreshes reports whether the subject may be fresh again after an instruction.
func (s *staleSearch) refreshes(instruction ssa.Instruction, current staleness) bool {
	v, isValue := instruction.(ssa.Value)
	made := s.first.subject
	inMemory := s.first.readsVariable()
	if inMemory {
		made = rootValue(made)
	}
	if isValue && v == made {
		return true // a loop has made a new one
	}
	return (inMemory || current == otherState) && mayChangeHandles(instruction, inMemory)
}

// mayChangeHandles reports whether an instruction may let other code move a QP. With storesCount it also
// reports one that may assign a variable that holds a handle.
func mayChangeHandles(instruction ssa.Instruction, storesCount bool) bool {
	switch instruction := instruction.(type) {
	case *ssa.Store:
		return storesCount && mayHoldHandle(instruction.Val.Type())
	case *ssa.Call:
		return !isHarmless(instruction)
	case *ssa.UnOp:
		return instruction.Op == token.ARROW
	case *ssa.Go, *ssa.Select, *ssa.Send:
		return true
	}
	return false
}

func mayHoldHandle(t types.Type) bool {
	switch t.Underlying().(type) {
	case *types.Struct, *types.Pointer, *types.Array:
		return true
	}
	return false
}

// passiveMethods are methods of package sideway that leave a QP in its state.
var passiveMethods = []string{"Batch", "RecvBatch", "Num", "Query", "QueryState", "WaitPaused"}

// isHarmless reports whether a call is known to move no QP and assign no handle.
func isHarmless(call *ssa.Call) bool {
	_, isBuiltin := call.Call.Value.(*ssa.Builtin)
	fn := callee(&call.Call)
	if isBuiltin || slices.Contains(passiveMethods, methodName(&call.Call, sidewayPath)) {
		return true
	}
	if fn != nil && fn.Pkg() != nil && slices.Contains([]string{qpstatePath, ahPath, "fmt", "log", "errors"}, fn.Pkg().Path()) {
		return true
	}
	// A helper such as check(err) or must(f()), unless it is also given something to change.
	assumed := facts{}
	for _, argument := range call.Call.Args {
		_, isPointer := argument.Type().Underlying().(*types.Pointer)
		if isPointer && typeName(argument.Type(), "testing") == "" {
			return false
		}
		if isError(argument.Type()) {
			assumed[argument] = true
		}
	}
	return len(assumed) > 0 && assumed.isFatal(&call.Call, helperDepth) && !callsMethodOfSideway(body(&call.Call))
}

func callsMethodOfSideway(fn *ssa.Function) bool {
	if fn == nil {
		return false
	}
	for call := range instructionsOf[*ssa.Call](fn) {
		if methodName(&call.Call, sidewayPath) != "" {
			return true
		}
	}
	return false
}

// branch continues a path into the blocks that can follow its own.
func (s *staleSearch) branch(p path) {
	if p.failed && p.cause == nil {
		s.reachedOnFailure[p.block] = true
	}
	successors := p.facts.successors(p.block)
	for i, block := range successors {
		next := path{pathState: p.pathState, facts: p.facts, block: block}
		if len(successors) > 1 && p.cause != nil && p.uncertainBranch == nil {
			tested := comparedWithNil(condition(p.block))
			switch {
			case tested != nil && !s.reachedOnFailure[p.block] && isErrorOfLaterCall(tested, p.cause.Call):
				isNotEqual := condition(p.block).(*ssa.BinOp).Op == token.NEQ
				next.facts = p.facts.with(tested, isNotEqual == (i == 0))
			case !repeatsLoopAround(p.block, p.cause.Call):
				next.uncertainBranch = p.block
			}
		}
		next.facts = next.facts.entering(block, p.block)
		if next.uncertainBranch != nil && alwaysLeadsTo(next.uncertainBranch, block) {
			// The two sides of the branch have joined, so this block runs either way. The facts that
			// were learned on one side do not hold here.
			next.uncertainBranch = nil
			next.facts = nil
		}
		s.push(next)
	}
}

func isErrorOfLaterCall(v ssa.Value, transition *ssa.Call) bool {
	if !isError(v.Type()) {
		return false
	}
	extract, ok := v.(*ssa.Extract)
	if ok {
		v = extract.Tuple
	}
	call, ok := v.(*ssa.Call)
	return ok && dominates(transition, call)
}

// repeatsLoopAround reports whether a block ends with the condition of a range loop or a counting
// loop that contains the transition.
func repeatsLoopAround(block *ssa.BasicBlock, transition *ssa.Call) bool {
	head := block
	if !strings.HasPrefix(block.Comment, "range") || !strings.HasSuffix(block.Comment, ".loop") {
		counter := loopCounter(block)
		if counter == nil {
			return false
		}
		head = counter.Block()
	}
	return block.Succs[0].Dominates(transition.Block()) && head.Dominates(transition.Block())
}

// loopCounter returns the counter that a block compares with its limit, if it is the condition of a
// loop that only steps that counter.
func loopCounter(block *ssa.BasicBlock) *ssa.Phi {
	comparison, ok := condition(block).(*ssa.BinOp)
	if !ok {
		return nil
	}
	compared := comparison.X
	step, isStepped := compared.(*ssa.BinOp) // a range over an integer compares after the step
	if isStepped {
		compared = step.X
	}
	counter, ok := compared.(*ssa.Phi)
	if !ok || (isStepped && block.Succs[0] != counter.Block()) || (!isStepped && (block != counter.Block() || block.Comment != "for.loop")) {
		return nil
	}
	for i, edge := range counter.Edges {
		step, ok := edge.(*ssa.BinOp)
		if counter.Block().Dominates(counter.Block().Preds[i]) && (!ok || step.X != counter) {
			return nil
		}
	}
	return counter
}

// alwaysLeadsTo reports whether every path from a branch comes to join, before it leaves the
// function or comes round to the branch again.
func alwaysLeadsTo(branch, join *ssa.BasicBlock) bool {
	seen := map[*ssa.BasicBlock]bool{join: true}
	var avoids func(block *ssa.BasicBlock) bool
	avoids = func(block *ssa.BasicBlock) bool {
		if seen[block] {
			return false
		}
		seen[block] = true
		return block == branch || len(block.Succs) == 0 || hasFatalCall(block) || slices.ContainsFunc(block.Succs, avoids)
	}
	return join != branch && !slices.ContainsFunc(branch.Succs, avoids)
}

// hasFatalCall reports whether a block has a call that never returns.
func hasFatalCall(block *ssa.BasicBlock) bool {
	return slices.ContainsFunc(block.Instrs, func(instruction ssa.Instruction) bool {
		call, ok := instruction.(*ssa.Call)
		return ok && facts{}.isFatal(&call.Call, helperDepth)
	})
}
