package analyzers

import (
	"errors"
	"go/token"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
)

// BadAttribute reports what Build is certain to refuse.
var BadAttribute = newCheck(badAttributeName, `report attributes that Build would refuse

These are a constant out of range, such as a retry count of 8, and a chain of
QueuePairAttribute setters whose edge and mask are known and wrong. The verdict and the message
come from the library's own Build. A Build whose only purpose is to print its error is not reported.`, checkAttributes)

func checkAttributes(c *checker) {
	for call := range instructionsOf[*ssa.Call](c.functions...) {
		c.checkSetterArgument(call)
		c.checkChain(call)
	}
	for store := range instructionsOf[*ssa.Store](c.functions...) {
		c.checkConnectOption(store)
	}
}

// checkSetterArgument reports a constant that is out of range for the setter that it is passed to.
func (c *checker) checkSetterArgument(call *ssa.Call) {
	fn := callee(&call.Call)
	if !isSetter(fn) || call.Call.Signature().Recv() == nil || len(call.Call.Args) != 2 {
		return
	}
	value, ok := constantInt(call.Call.Args[1])
	if !ok || mayBeReplaced(call, fn.Name(), map[ssa.Value]bool{}) {
		return
	}
	path := fn.Pkg().Path()
	switch {
	case path == qpstatePath, path == cmPath && typeName(call.Call.Args[1].Type(), qpstatePath) != "":
		c.reportValue(call.Pos(), queuePairProblem(fn.Name(), value))
	case path == ahPath:
		c.reportValue(call.Pos(), addressProblem(fn.Name(), value))
	}
}

// checkConnectOption checks the assignment of a field of ConnectOptions, most of which are pointers.
func (c *checker) checkConnectOption(store *ssa.Store) {
	field, ok := store.Addr.(*ssa.FieldAddr)
	if !ok || typeName(field.X.Type(), sidewayPath) != "ConnectOptions" {
		return
	}
	assigned := onlyValueAt(store.Val, store)
	if assigned == nil {
		assigned = store.Val
	}
	value, ok := constantInt(assigned)
	if !ok || value == 0 { // zero asks for the default
		return
	}
	name := fieldOf(field.X, field.Field).Name()
	setter := name
	switch name {
	case "PSN":
		setter = "SQPSN"
	case "MTU":
		setter = "PathMTU"
	}
	problem := queuePairProblem(setter, value) + addressProblem(setter, value)
	c.reportValue(store.Pos(), strings.Replace(problem, setter, name, 1))
}

func (c *checker) reportValue(pos token.Pos, problem string) {
	if problem != "" {
		c.report(pos, problem)
	}
}

// mayBeReplaced reports whether the code goes on to set the same attribute of a builder again, or to unset
// it.
func mayBeReplaced(builder ssa.Value, setter string, seen map[ssa.Value]bool) bool {
	if seen[builder] {
		return false
	}
	seen[builder] = true
	for _, user := range users(builder) {
		switch user := user.(type) {
		case *ssa.Phi:
			if mayBeReplaced(user, setter, seen) {
				return true
			}
		case *ssa.Call:
			fn := callee(&user.Call)
			if isSetter(fn) && (fn.Name() == setter || fn.Name() == "Without" || mayBeReplaced(user, setter, seen)) {
				return true
			}
		}
	}
	return false
}

// set calls a builder's setter by name. It reports false if there is none that takes an integer.
func set[Builder any](builder Builder, setter string, value int64) (Builder, bool) {
	method := reflect.ValueOf(builder).MethodByName(setter)
	if !method.IsValid() || method.Type().NumIn() != 1 {
		return builder, false
	}
	argument := reflect.Zero(method.Type().In(0))
	if !argument.CanInt() && !argument.CanUint() {
		return builder, false
	}
	argument = reflect.ValueOf(value).Convert(argument.Type())
	changed, ok := method.Call([]reflect.Value{argument})[0].Interface().(Builder)
	return changed, ok
}

// queuePairProblem returns why qpstate refuses a value on every edge, or "".
func queuePairProblem(setter string, value int64) string {
	builder, ok := set(qpstate.NewQueuePairAttribute(), setter, value)
	if !ok {
		return ""
	}
	_, err := builder.Build(qpstate.RC, builder.Attributes().CurrentState)
	refusal, ok := errors.AsType[*qpstate.Error](err)
	if !ok {
		return ""
	}
	index := slices.IndexFunc(refusal.Invalid, func(v qpstate.InvalidValue) bool { return v.Attribute == builder.Mask() })
	if index < 0 {
		return ""
	}
	return setter + " " + refusal.Invalid[index].Reason
}

// addressProblem returns why ah refuses a value in every address, or "".
func addressProblem(setter string, value int64) string {
	builder, ok := set(ah.NewAddressHandleAttribute(), setter, value)
	if !ok {
		return ""
	}
	_, err := builder.DestLID(1).Build()
	if err == nil {
		return ""
	}
	return strings.TrimPrefix(err.Error(), "ah: ")
}
