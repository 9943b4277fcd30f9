package analyzers

import (
	"fmt"
	"go/ast"
	"go/types"
)

// DroppedSetter reports a setter whose result is dropped.
var DroppedSetter = newCheck(droppedSetterName, `report a builder's setter whose result is dropped

Builders are values, and a setter returns a changed copy. So b.MaxSendWR(1024) on a line of
its own does nothing; write b = b.MaxSendWR(1024).`, checkDroppedSetters)

func checkDroppedSetters(c *checker) {
	for _, file := range c.Files {
		for node := range ast.Preorder(file) {
			statement, ok := node.(*ast.ExprStmt)
			if ok {
				c.checkDropped(statement.X)
			}
		}
	}
}

func (c *checker) checkDropped(expr ast.Expr) {
	last := c.setterCall(expr)
	if last == nil {
		return
	}
	builder := last.X
	for inner := last; inner != nil; inner = c.setterCall(builder) {
		builder = inner.X
	}
	problem := fmt.Sprintf("the result of %s is dropped, so the call does nothing", last.Sel.Name)
	target := types.ExprString(builder)
	targetType := c.TypesInfo.TypeOf(builder)
	pointer, isPointer := targetType.Underlying().(*types.Pointer)
	if isPointer {
		target = "*" + target
		targetType = pointer.Elem()
	}
	if !c.isVariable(builder) || !types.Identical(targetType, c.TypesInfo.TypeOf(expr)) {
		c.report(last.Sel.Pos(), problem+"; it returns a changed copy, so go on from that")
		return
	}
	c.report(last.Sel.Pos(), problem+"; assign it to "+target, replacement("Assign the result to "+target, expr.Pos(), expr.Pos(), target+" = ")...)
}

// setterCall returns x.Setter if expr calls a setter, and otherwise nil.
func (c *checker) setterCall(expr ast.Expr) *ast.SelectorExpr {
	_, selector := methodCall(expr)
	selection := c.TypesInfo.Selections[selector]
	if selection == nil || selection.Kind() != types.MethodVal || !isSetter(selection.Obj().(*types.Func)) {
		return nil
	}
	return selector
}

// isSetter reports whether fn is a method of the library that returns a changed copy of its receiver.
// The methods of a request look the same, but change the request in its batch.
func isSetter(fn *types.Func) bool {
	if fn == nil || !inLibrary(fn.Pkg()) || !fn.Exported() {
		return false
	}
	signature := fn.Signature()
	if signature.Recv() == nil || signature.Results().Len() != 1 {
		return false
	}
	receiver, ok := types.Unalias(signature.Recv().Type()).(*types.Named)
	returned, isNamed := types.Unalias(signature.Results().At(0).Type()).(*types.Named)
	if !ok || !isNamed || receiver.Origin() != returned.Origin() || isRequest(receiver) {
		return false
	}
	_, isStruct := receiver.Underlying().(*types.Struct)
	return isStruct
}

// isVariable reports whether expr can be assigned to, and evaluated twice with no effect.
func (c *checker) isVariable(expr ast.Expr) bool {
	for node := range ast.Preorder(expr) {
		switch node.(type) {
		case *ast.CallExpr, *ast.UnaryExpr:
			return false
		}
	}
	return c.TypesInfo.Types[expr].Assignable()
}
