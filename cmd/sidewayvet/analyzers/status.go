package analyzers

import (
	"go/token"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// UncheckedStatus reports completions that are taken for successes.
var UncheckedStatus = newCheck(uncheckedStatusName, `report completions that are used though nobody reads their status

Poll and Wait return no error for a request that failed: that is in the completion's Err. The
check follows the slice that they fill through the package. It reports if the ID, length or
another part of a completion is used, none is asked how it ended, and none is handed on.`, checkStatuses)

func checkStatuses(c *checker) {
	fields := map[*types.Var][]ssa.Value{}
	var sources []ssa.Value
	for instruction := range instructionsOf[ssa.Instruction](c.functions...) {
		switch v := instruction.(type) {
		case *ssa.Field:
			fields[fieldOf(v.X, v.Field)] = append(fields[fieldOf(v.X, v.Field)], v)
		case *ssa.FieldAddr:
			field := fieldOf(v.X, v.Field)
			fields[field] = append(fields[field], v)
			if field != nil && !field.Exported() && isCompletionArray(field.Type()) {
				sources = append(sources, v)
			}
		case *ssa.Alloc:
			if isCompletionArray(v.Type().Underlying().(*types.Pointer).Elem()) {
				sources = append(sources, v)
			}
		case *ssa.MakeSlice:
			slice, ok := v.Type().Underlying().(*types.Slice)
			if ok && isCompletion(slice.Elem()) {
				sources = append(sources, v)
			}
		case *ssa.Extract:
			if isNextCompletion(v) {
				sources = append(sources, v)
			}
		}
	}
	reported := map[token.Pos]bool{}
	for _, source := range sources {
		flow := completionFlow{fields: fields, seen: map[ssa.Value]bool{}, filled: isNextCompletion(source)}
		_, isField := source.(*ssa.FieldAddr)
		if isField {
			flow.followStorage(source)
		} else {
			flow.follow(source)
		}
		if !flow.filled || flow.maybeChecked || len(flow.uses) == 0 {
			continue
		}
		first := slices.Min(flow.uses)
		if !reported[first] {
			reported[first] = true
			c.report(first, "the completion is used, but nobody reads its status, so a failed request passes for a success; check its Err first")
		}
	}
}

func isCompletion(t types.Type) bool {
	return typeName(t, sidewayPath) == "Completion" || typeName(t, endpointPath) == "Completion"
}

func isCompletionArray(t types.Type) bool {
	array, ok := t.Underlying().(*types.Array)
	return ok && isCompletion(array.Elem())
}

// isNextCompletion reports whether v is the completion that an endpoint's CompletionQueue.Next returns.
func isNextCompletion(v ssa.Value) bool {
	extract, ok := v.(*ssa.Extract)
	if !ok || !isCompletion(v.Type()) {
		return false
	}
	call, ok := extract.Tuple.(*ssa.Call)
	return ok && methodName(&call.Call, endpointPath) == "Next"
}

// completionFlow records what a package does with one variable or field that holds completions, regardless
// of order. It follows every value that is that storage, a part or copy of it, or a pointer to one of these.
type completionFlow struct {
	fields       map[*types.Var][]ssa.Value // every selection of each field in the package
	seen         map[ssa.Value]bool
	filled       bool // Poll or Wait writes into the storage
	maybeChecked bool // a status is read, or a completion goes where it cannot be followed
	uses         []token.Pos
}

// followStorage follows a variable or field, and gives up on any other address.
func (f *completionFlow) followStorage(address ssa.Value) {
	switch address := address.(type) {
	case *ssa.Alloc:
		f.follow(address)
	case *ssa.FieldAddr:
		field := fieldOf(address.X, address.Field)
		if field == nil || field.Exported() || field.Embedded() || isCompletion(field.Type()) {
			f.maybeChecked = true // the struct may carry it anywhere
			return
		}
		for _, selection := range f.fields[field] {
			f.follow(selection)
		}
	default:
		f.maybeChecked = true
	}
}

func (f *completionFlow) follow(v ssa.Value) {
	if f.seen[v] {
		return
	}
	f.seen[v] = true
	for _, user := range users(v) {
		switch user := user.(type) {
		case *ssa.Slice, *ssa.Index, *ssa.IndexAddr, *ssa.UnOp, *ssa.Phi, *ssa.ChangeType:
			f.follow(user.(ssa.Value))
		case *ssa.Field:
			f.selects(user, fieldOf(v, user.Field))
		case *ssa.FieldAddr:
			f.selects(user, fieldOf(v, user.Field))
		case *ssa.MakeClosure:
			f.follow(captured(user, v))
			if user.Fn.(*ssa.Function).Synthetic != "" {
				f.maybeChecked = true
			}
		case *ssa.Store:
			if user.Val == v {
				f.followStorage(user.Addr)
			}
		case ssa.CallInstruction:
			f.passes(v, user)
		default:
			f.maybeChecked = true
		}
	}
}

// selects records that a completion's field is read.
func (f *completionFlow) selects(selection ssa.Value, field *types.Var) {
	if field == nil || !field.Exported() || field.Name() == "Err" {
		f.maybeChecked = true
		return
	}
	f.uses = append(f.uses, selection.Pos())
}

// passes records a call that has v among its arguments.
func (f *completionFlow) passes(v ssa.Value, call ssa.CallInstruction) {
	common := call.Common()
	name := methodName(common, sidewayPath) + methodName(common, endpointPath)
	builtin, isBuiltin := common.Value.(*ssa.Builtin)
	switch {
	case isBuiltin && slices.Contains([]string{"len", "cap", "clear"}, builtin.Name()):
	case name != "" && isCompletion(common.Args[0].Type()):
		if tellsStatus(name, call.Value()) {
			f.maybeChecked = true
		}
		f.uses = append(f.uses, call.Pos())
	case strings.Contains(name, "Poll") || strings.HasPrefix(name, "Wait"):
		f.filled = true
	case call.Value() != nil && forwardedValue(call.Value()) == v: // by a helper such as must
		f.follow(call.Value())
	case body(common) != nil:
		for i, argument := range common.Args {
			if argument == v {
				f.follow(body(common).Params[i])
			}
		}
	default:
		f.maybeChecked = true
	}
}

// tellsStatus reports whether a call of a completion's method can tell a failure from a success.
func tellsStatus(method string, call *ssa.Call) bool {
	switch {
	case call == nil:
		return true
	case method == "Len" || method == "QPNum":
		return false
	case method == "Imm" || method == "Invalidated": // their second result is false after a failure
		return result(call, 1) != nil
	case method == "Opcode": // which is OpUnknown after a failure; it tells nothing if it is only printed
		return !isOnlyPrinted(call)
	}
	return true
}

// isOnlyPrinted reports whether all that happens to v is that it goes to functions such as fmt.Println.
func isOnlyPrinted(v ssa.Value) bool {
	for _, user := range users(v) {
		switch user := user.(type) {
		case *ssa.MakeInterface, *ssa.ChangeInterface, *ssa.Slice:
			if !isOnlyPrinted(user.(ssa.Value)) {
				return false
			}
		case *ssa.IndexAddr: // of the array that holds variadic arguments
		case *ssa.Store:
			element, ok := user.Addr.(*ssa.IndexAddr)
			if !ok {
				return false
			}
			arguments, ok := element.X.(*ssa.Alloc)
			if !ok || arguments.Comment != "varargs" || !isOnlyPrinted(arguments) {
				return false
			}
		case *ssa.Call:
			fn := callee(&user.Call)
			if fn == nil || !printsArguments.MatchString(fn.Name()) {
				return false
			}
		default:
			return false
		}
	}
	return true
}
