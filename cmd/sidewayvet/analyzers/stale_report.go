package analyzers

import (
	"fmt"
	"go/ast"
	"go/token"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
)

// reportUse reports a use in the two cases that the top of stale.go lists. states has one entry for each
// path to it.
func (c *checker) reportUse(use *handleCall, states []pathState) {
	var stale, good []pathState
	for _, state := range states {
		if state.staleness >= use.failsAt {
			stale = append(stale, state)
		} else {
			good = append(good, state)
		}
	}
	if len(stale) == 0 {
		return
	}
	worst := slices.MaxFunc(stale, func(a, b pathState) int { return int(a.staleness - b.staleness) })
	if len(good) == 0 {
		var fixes []analysis.SuggestedFix
		if !slices.ContainsFunc(stale, func(p pathState) bool { return p.cause != worst.cause }) {
			fixes = c.useNewHandle(use, worst.cause)
		}
		c.report(use.Pos(), c.staleMessage(use, worst, "has succeeded"), fixes...)
		return
	}
	isRetry := slices.ContainsFunc(good, func(p pathState) bool { return p.failed })
	for _, state := range stale {
		repeats := state.cause == use
		switch {
		case state.uncertainBranch != nil:
		case repeats && (!isRetry || usesNewHandle(use.Call)):
			c.report(use.Pos(), c.staleMessage(use, state, "has succeeded in an earlier round of the loop"))
			return
		case !isRetry:
			c.report(use.Pos(), c.staleMessage(use, state, "has succeeded on one way here"))
			return
		}
	}
}

func (c *checker) staleMessage(use *handleCall, p pathState, happened string) string {
	failing := use.name
	remedy := "go on from the handle that it returned"
	switch {
	case strings.HasSuffix(use.name, "Batch"):
		failing = "a post of this " + use.name
	case strings.HasPrefix(use.name, "Post"):
		remedy = "make a new batch once the QP is up again"
	case p.cause.name == "Drain":
		remedy = "call ToReset, and go on from its handle"
	case p.cause == use:
		remedy = "leave the loop, or build or reset the QP in each round"
	}
	return fmt.Sprintf("%s would fail with ErrStale: %s on line %d %s; %s", failing, p.cause.name, c.line(p.cause.Pos()), happened, remedy)
}

// useNewHandle suggests the variable that holds the result of cause, if it is in scope and has the
// same method.
func (c *checker) useNewHandle(use, cause *handleCall) []analysis.SuggestedFix {
	_, selector := methodCall(c.callAt(use.Pos()))
	variable := c.declaredBy(cause)
	if selector == nil || variable == nil {
		return nil
	}
	scope := c.Pkg.Scope().Innermost(use.Pos())
	if scope == nil {
		return nil
	}
	_, visible := scope.LookupParent(variable.Name(), use.Pos())
	method, _, _ := types.LookupFieldOrMethod(variable.Type(), true, c.Pkg, use.name)
	old, isName := selector.X.(*ast.Ident)
	if visible != variable || method == nil || !types.Identical(method.Type(), c.TypesInfo.TypeOf(selector)) || !isName || !c.isUsedElsewhere(old) {
		return nil
	}
	return replacement("Use "+variable.Name(), old.Pos(), old.End(), variable.Name())
}

// declaredBy returns the first variable of the := statement that holds a call, or nil.
func (c *checker) declaredBy(call *handleCall) types.Object {
	for _, node := range c.syntaxAt(call.Pos()) {
		statement, ok := node.(ast.Stmt)
		if !ok {
			continue
		}
		assignment, ok := statement.(*ast.AssignStmt)
		if !ok || assignment.Tok != token.DEFINE || len(assignment.Rhs) != 1 {
			return nil
		}
		variable := c.TypesInfo.Defs[assignment.Lhs[0].(*ast.Ident)]
		if variable == nil || !types.Identical(variable.Type(), call.Call.Call.Signature().Results().At(0).Type()) {
			return nil
		}
		return variable
	}
	return nil
}

// isUsedElsewhere reports whether a variable would still be used without this mention of it.
func (c *checker) isUsedElsewhere(mention *ast.Ident) bool {
	for other, object := range c.TypesInfo.Uses {
		if other != mention && object == c.TypesInfo.Uses[mention] {
			return true
		}
	}
	return false
}
