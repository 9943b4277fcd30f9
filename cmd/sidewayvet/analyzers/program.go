package analyzers

import (
	"go/ast"
	"go/constant"
	"go/token"
	"go/types"
	"iter"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ssa"
)

// programAnalyzer builds the SSA form that the checks share. The stock buildssa would have the driver
// analyze every dependency from source, the standard library included.
var programAnalyzer = &analysis.Analyzer{
	Name:       "sidewayprogram",
	Doc:        "build the SSA form of a package that uses the RDMA library",
	Run:        buildProgram,
	ResultType: reflect.TypeFor[*program](),
}

// program is a package in SSA form. It is not changed once built, since checks run concurrently.
type program struct {
	functions []*ssa.Function // with function literals, and the initializer of package variables
}

func buildProgram(pass *analysis.Pass) (any, error) {
	if !usesLibrary(pass.TypesInfo) {
		return (*program)(nil), nil
	}
	builder := ssa.NewProgram(pass.Fset, 0)
	for _, imported := range pass.Pkg.Imports() {
		builder.CreatePackage(imported, nil, nil, true)
	}
	pkg := builder.CreatePackage(pass.Pkg, pass.Files, pass.TypesInfo, false)
	pkg.Build()

	prog := &program{}
	prog.add(pkg.Func("init"))
	for _, file := range pass.Files {
		for _, decl := range file.Decls {
			function, ok := decl.(*ast.FuncDecl)
			if ok {
				prog.add(builder.FuncValue(pass.TypesInfo.Defs[function.Name].(*types.Func)))
			}
		}
	}
	return prog, nil
}

// usesLibrary reports whether a package names anything of the library. Its imports would not tell, since a
// value can come through another package's API.
func usesLibrary(info *types.Info) bool {
	for _, object := range info.Uses {
		if inLibrary(object.Pkg()) {
			return true
		}
	}
	return false
}

func (p *program) add(fn *ssa.Function) {
	p.functions = append(p.functions, fn)
	for _, literal := range fn.AnonFuncs {
		p.add(literal)
	}
}

// instructionsOf yields the instructions of type T in the functions.
func instructionsOf[T ssa.Instruction](functions ...*ssa.Function) iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, fn := range functions {
			for _, block := range fn.Blocks {
				for _, instruction := range block.Instrs {
					match, ok := instruction.(T)
					if ok && !yield(match) {
						return
					}
				}
			}
		}
	}
}

// users returns the instructions that have v as an operand.
func users(v ssa.Value) []ssa.Instruction {
	if v == nil || v.Referrers() == nil {
		return nil
	}
	return *v.Referrers()
}

// result returns one of several results of a call, or nil if nothing uses it.
func result(call *ssa.Call, index int) ssa.Value {
	for _, user := range users(call) {
		extract, ok := user.(*ssa.Extract)
		if ok && extract.Index == index && len(users(extract)) > 0 {
			return extract
		}
	}
	return nil
}

// errorResult returns the last result of a call, or nil if nothing uses it.
func errorResult(call *ssa.Call) ssa.Value {
	count := call.Call.Signature().Results().Len()
	if count == 1 && len(users(call)) > 0 {
		return call
	}
	return result(call, count-1)
}

// callee returns the function or method that a call names, or nil.
func callee(call *ssa.CallCommon) *types.Func {
	if call.IsInvoke() {
		return call.Method
	}
	fn := call.StaticCallee()
	if fn == nil {
		return nil
	}
	object, _ := fn.Object().(*types.Func)
	return object
}

// body returns the function that a call runs, if its source is in this package.
func body(call *ssa.CallCommon) *ssa.Function {
	fn := call.StaticCallee()
	if fn != nil && fn.Origin() != nil {
		fn = fn.Origin()
	}
	if fn == nil || fn.Synthetic != "" || len(fn.Blocks) == 0 {
		return nil
	}
	return fn
}

// methodName returns the name of the exported method of the package at path that a call runs, or "".
// The receiver is then the call's first argument.
func methodName(call *ssa.CallCommon, path string) string {
	fn := callee(call)
	if fn == nil || call.IsInvoke() || call.Signature().Recv() == nil || !fn.Exported() || fn.Pkg() == nil || fn.Pkg().Path() != path {
		return ""
	}
	return fn.Name()
}

// origin returns the value that v is just a copy of. It looks through the selection of an embedded receiver,
// a variable that is assigned once, and a helper such as must.
func origin(v ssa.Value) ssa.Value {
	// The bound ends a cycle of variables that are assigned from each other.
	for range 100 {
		source := forwardedValue(v)
		if source == nil {
			break
		}
		v = source
	}
	return v
}

// forwardedValue is one step of origin. It returns nil if v is not a copy of another value.
func forwardedValue(v ssa.Value) ssa.Value {
	switch v := v.(type) {
	case *ssa.ChangeType:
		return v.X
	case *ssa.Field:
		if isLibraryEmbedding(fieldOf(v.X, v.Field)) {
			return v.X
		}
	case *ssa.FieldAddr:
		if isLibraryEmbedding(fieldOf(v.X, v.Field)) {
			return v.X
		}
	case *ssa.UnOp:
		if v.Op == token.MUL {
			return onlyValueAt(v.X, v)
		}
	case *ssa.Call:
		return returnedArgument(&v.Call, 0)
	case *ssa.Extract:
		call, ok := v.Tuple.(*ssa.Call)
		if ok {
			return returnedArgument(&call.Call, v.Index)
		}
	}
	return nil
}

func isLibraryEmbedding(field *types.Var) bool {
	return field != nil && field.Embedded() && !field.Exported() && inLibrary(field.Pkg())
}

// fieldOf returns a field of the struct that v is or points to. It returns nil for a type parameter.
func fieldOf(v ssa.Value, index int) *types.Var {
	t := v.Type().Underlying()
	pointer, ok := t.(*types.Pointer)
	if ok {
		t = pointer.Elem().Underlying()
	}
	fields, ok := t.(*types.Struct)
	if !ok {
		return nil
	}
	return fields.Field(index).Origin()
}

// onlyValueAt returns what a local variable holds when reader runs, if it is assigned once, before
// that, and is otherwise only read. SSA keeps such a variable in memory when a closure captures it.
func onlyValueAt(address ssa.Value, reader ssa.Instruction) ssa.Value {
	variable, ok := address.(*ssa.Alloc)
	if !ok {
		return nil
	}
	var assignment *ssa.Store
	for _, user := range users(variable) {
		store, ok := user.(*ssa.Store)
		switch {
		case user == reader:
		case ok && store.Addr == variable && assignment == nil:
			assignment = store
		case !onlyReads(user, variable):
			return nil
		}
	}
	if assignment == nil || !dominates(assignment, reader) {
		return nil
	}
	return assignment.Val
}

// onlyReads reports whether an instruction only loads a variable, or makes a closure that only loads it.
func onlyReads(user ssa.Instruction, variable ssa.Value) bool {
	switch user := user.(type) {
	case *ssa.UnOp:
		return true
	case *ssa.MakeClosure:
		inner := captured(user, variable)
		return !slices.ContainsFunc(users(inner), func(user ssa.Instruction) bool { return !onlyReads(user, inner) })
	}
	return false
}

// captured returns what stands for a variable inside a closure that captures it.
func captured(closure *ssa.MakeClosure, variable ssa.Value) ssa.Value {
	return closure.Fn.(*ssa.Function).FreeVars[slices.Index(closure.Bindings, variable)]
}

// returnedArgument returns the argument that a call always gives back untouched as the result at
// index, or nil.
func returnedArgument(call *ssa.CallCommon, index int) ssa.Value {
	fn := body(call)
	if fn == nil {
		if isMust(call) && index < len(call.Args)-1 && index < call.Signature().Results().Len() &&
			types.Identical(call.Args[index].Type(), call.Signature().Results().At(index).Type()) {
			return call.Args[index]
		}
		return nil
	}
	var argument ssa.Value
	for exit := range instructionsOf[*ssa.Return](fn) {
		if index >= len(exit.Results) {
			return nil
		}
		parameter, _ := exit.Results[index].(*ssa.Parameter)
		position := slices.Index(fn.Params, parameter)
		if position < 0 || (argument != nil && argument != call.Args[position]) {
			return nil
		}
		for _, user := range users(parameter) {
			_, isReturn := user.(*ssa.Return)
			if !isReturn {
				return nil
			}
		}
		argument = call.Args[position]
	}
	return argument
}

// isMust reports whether a call is to a generic function named Must, or Must2 and so on. By
// convention that returns its other arguments, and panics if its error is not nil.
func isMust(call *ssa.CallCommon) bool {
	fn := callee(call)
	return fn != nil && strings.TrimRight(fn.Name(), "0123456789") == "Must" && fn.Origin().Signature().TypeParams().Len() > 0
}

// constantInt returns the value of v, if that is a constant integer that conversions leave as it is.
func constantInt(v ssa.Value) (int64, bool) {
	switch v := origin(v).(type) {
	case *ssa.Const:
		if v.Value != nil && v.Value.Kind() == constant.Int {
			return constant.Int64Val(v.Value)
		}
	case *ssa.Convert:
		value, ok := constantInt(v.X)
		target, isBasic := v.Type().Underlying().(*types.Basic)
		if ok && isBasic && target.Info()&types.IsInteger != 0 {
			bits := 8 * types.SizesFor("gc", "amd64").Sizeof(target)
			return value, value >= 0 && value>>(bits-1) == 0
		}
	}
	return 0, false
}

// dominates reports whether every path to the second instruction goes through the first.
func dominates(first, second ssa.Instruction) bool {
	block := first.Block()
	if block == second.Block() {
		return slices.Index(block.Instrs, first) < slices.Index(block.Instrs, second)
	}
	return block.Dominates(second.Block())
}

// reaches reports whether a path leads from one instruction to another without passing barrier,
// which may be nil.
func reaches(from, to, barrier ssa.Instruction) bool {
	seen := map[*ssa.BasicBlock]bool{}
	var search func(block *ssa.BasicBlock, start int) bool
	search = func(block *ssa.BasicBlock, start int) bool {
		for _, instruction := range block.Instrs[start:] {
			if instruction == to || instruction == barrier {
				return instruction == to
			}
		}
		for _, next := range block.Succs {
			if !seen[next] {
				seen[next] = true
				if search(next, 0) {
					return true
				}
			}
		}
		return false
	}
	return search(from.Block(), slices.Index(from.Block().Instrs, from)+1)
}
