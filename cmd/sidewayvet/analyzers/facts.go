package analyzers

// This file lets stale.go follow only the paths that can happen. Along a path it remembers which
// conditions are known, such as that an error is nil, and takes only the branches that agree. It also
// recognises the calls that end a path, such as log.Fatal, or check(err) with an error that is not nil.

import (
	"go/constant"
	"go/token"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// facts is what one path through a function has established: for a boolean whether it is true, and
// for an error whether it is not nil. Paths share it, so it is copied before any change.
type facts map[ssa.Value]bool

func (f facts) with(v ssa.Value, holds bool) facts {
	changed := facts{}
	maps.Copy(changed, f)
	changed[v] = holds
	return changed
}

// without returns the facts without that about v. It is for a value whose instruction runs again in a loop.
func (f facts) without(v ssa.Value) facts {
	_, known := f[v]
	if !known {
		return f
	}
	changed := maps.Clone(f)
	delete(changed, v)
	return changed
}

// key returns a string that is the same for equal facts about one function.
func (f facts) key() string {
	var parts []string
	for v, holds := range f {
		if holds {
			parts = append(parts, v.Name())
		} else {
			parts = append(parts, "!"+v.Name())
		}
	}
	slices.Sort(parts)
	return strings.Join(parts, " ")
}

// evaluate reports whether a boolean is true, or an error is not nil, and whether that is known at all.
func (f facts) evaluate(v ssa.Value) (holds, known bool) {
	holds, known = f[v]
	if known {
		return holds, true
	}
	switch v := v.(type) {
	case *ssa.Const:
		if v.Value != nil && v.Value.Kind() == constant.Bool {
			return constant.BoolVal(v.Value), true
		}
		return false, v.IsNil() && isError(v.Type())
	case *ssa.ChangeInterface:
		return f.evaluate(v.X)
	case *ssa.UnOp:
		if v.Op == token.NOT {
			holds, known = f.evaluate(v.X)
			return !holds, known
		}
	case *ssa.BinOp:
		tested := comparedWithNil(v)
		if tested != nil {
			holds, known = f.evaluate(tested)
			return holds == (v.Op == token.NEQ), known
		}
	}
	return false, false
}

// comparedWithNil returns x if v is x == nil or x != nil.
func comparedWithNil(v ssa.Value) ssa.Value {
	comparison, ok := v.(*ssa.BinOp)
	switch {
	case !ok:
		return nil
	case isNil(comparison.Y):
		return comparison.X
	case isNil(comparison.X):
		return comparison.Y
	}
	return nil
}

func isNil(v ssa.Value) bool {
	c, ok := v.(*ssa.Const)
	return ok && c.IsNil()
}

func isError(t types.Type) bool { return types.Identical(t, types.Universe.Lookup("error").Type()) }

// after returns the facts once an instruction has run. It follows an error through a variable that
// lives in memory, such as a named result that a deferred function captures.
func (f facts) after(instruction ssa.Instruction) facts {
	switch instruction := instruction.(type) {
	case *ssa.Phi:
		return f // entering has handled it
	case *ssa.Store:
		holds, known := f.evaluate(instruction.Val)
		if known && isVariable(instruction.Addr) {
			return f.with(instruction.Addr, holds)
		}
		return f.withoutVariables()
	case *ssa.UnOp:
		holds, known := f[instruction.X]
		if known && instruction.Op == token.MUL {
			return f.with(instruction, holds)
		}
	case *ssa.Extract:
		holds, known := f[instruction.Tuple] // a fact about a call is a fact about its error result
		if known && isError(instruction.Type()) {
			return f.with(instruction, holds)
		}
	case *ssa.Call:
		f = f.withoutVariables()
		holds, known := f.evaluate(forwardedValue(instruction))
		if known && isError(instruction.Type()) {
			return f.with(instruction, holds)
		}
	}
	v, ok := instruction.(ssa.Value)
	if ok {
		return f.without(v)
	}
	return f
}

func isVariable(v ssa.Value) bool {
	switch v.(type) {
	case *ssa.Alloc, *ssa.FreeVar:
		return true
	}
	return false
}

func (f facts) withoutVariables() facts {
	for v := range f {
		if isVariable(v) {
			f = f.without(v)
		}
	}
	return f
}

// entering returns the facts at the start of a block that is entered from another.
func (f facts) entering(block, from *ssa.BasicBlock) facts {
	edge := slices.Index(block.Preds, from)
	next := f
	for _, instruction := range block.Instrs {
		phi, ok := instruction.(*ssa.Phi)
		if !ok {
			break
		}
		holds, known := f.evaluate(phi.Edges[edge])
		if known {
			next = next.with(phi, holds)
		} else {
			next = next.without(phi)
		}
	}
	return next
}

// successors returns the blocks that can follow block.
func (f facts) successors(block *ssa.BasicBlock) []*ssa.BasicBlock {
	holds, known := f.evaluate(condition(block))
	switch {
	case !known:
		return block.Succs
	case holds:
		return block.Succs[:1]
	}
	return block.Succs[1:]
}

// condition returns what the branch at the end of a block tests, or nil if there is none.
func condition(block *ssa.BasicBlock) ssa.Value {
	branch, ok := block.Instrs[len(block.Instrs)-1].(*ssa.If)
	if !ok {
		return nil
	}
	return branch.Cond
}

// The functions of other packages that are known by name, since their source is not at hand.
var (
	fatalFunction = regexp.MustCompile(`^(os\.Exit|runtime\.Goexit|testing\.Skip(f|Now)?|.*\.(FailNow|(Fatal|Panic)(f|ln)?))$`)
	needsNilError = regexp.MustCompile(`^github\.com/stretchr/testify/require\.(NoError|Nil)f?$`)
)

// printsArguments matches the functions of fmt, log and testing that show a value and carry on.
var printsArguments = regexp.MustCompile(`^(Print|Fprint|Log)(f|ln)?$`)

// helperDepth is how many levels of helpers are searched for one that stops the program or test.
const helperDepth = 3

// isFatal reports whether a call cannot return. That is always so for log.Fatal, and for a helper such as
// check(err) if the error is known not to be nil. depth limits how many levels of helpers are searched.
func (f facts) isFatal(call *ssa.CallCommon, depth int) bool {
	fn := body(call)
	if fn != nil {
		parameters := facts{}
		for i, argument := range call.Args {
			holds, known := f.evaluate(argument)
			if known {
				parameters[fn.Params[i]] = holds
			}
		}
		return depth > 0 && fn.Recover == nil && !parameters.returns(fn.Blocks[0], map[*ssa.BasicBlock]bool{}, depth-1)
	}
	object := callee(call)
	if object == nil || object.Pkg() == nil {
		return false
	}
	name := object.Pkg().Path() + "." + object.Name()
	if isMust(call) || needsNilError.MatchString(name) {
		return slices.ContainsFunc(call.Args, func(argument ssa.Value) bool {
			failed, known := f.evaluate(argument)
			return known && failed && types.IsInterface(argument.Type())
		})
	}
	return call.Signature().Results().Len() == 0 && fatalFunction.MatchString(name)
}

// returns reports whether a function can return from block on, given facts about its parameters.
func (f facts) returns(block *ssa.BasicBlock, seen map[*ssa.BasicBlock]bool, depth int) bool {
	if seen[block] {
		return false
	}
	seen[block] = true
	for _, instruction := range block.Instrs {
		switch instruction := instruction.(type) {
		case *ssa.Return:
			return true
		case *ssa.Call:
			if f.isFatal(&instruction.Call, depth) {
				return false
			}
		}
	}
	return slices.ContainsFunc(f.successors(block), func(next *ssa.BasicBlock) bool { return f.returns(next, seen, depth) })
}
