// Package analyzers holds the checks of sidewayvet, for other drivers such as golangci-lint. Start
// from [All].
//
// A false report costs more than a missed one, so a check is silent wherever it cannot know. Each
// looks at one package at a time, and does no work in a package that does not use the library.
//
// All checks but droppedsetter work on the package's SSA form, which program.go builds once. Each has
// its own file: stale.go, setter.go, batch.go, status.go and attribute.go.
//
// # Deliberate mistakes
//
// A comment silences the checks that it names, or all of them if it names none:
//
//	//sidewayvet:ignore stalehandle,badattribute The test wants the refusal.
//
// At the end of a line it covers that line. On a line of its own it covers the statement or
// declaration that follows, such as a whole function. Above the package clause it covers the file.
package analyzers

import (
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
)

// The names of the checks, in flags and in markers.
const (
	staleHandleName     = "stalehandle"
	droppedSetterName   = "droppedsetter"
	unpostedBatchName   = "unpostedbatch"
	uncheckedStatusName = "uncheckedstatus"
	badAttributeName    = "badattribute"
)

var checkNames = []string{staleHandleName, droppedSetterName, unpostedBatchName, uncheckedStatusName, badAttributeName}

// All returns every check.
func All() []*analysis.Analyzer {
	return []*analysis.Analyzer{StaleHandle, DroppedSetter, UnpostedBatch, UncheckedStatus, BadAttribute}
}

// The import paths of the library.
const (
	modulePath    = "github.com/rdma/rdma"
	ahPath        = modulePath + "/ah"
	qpstatePath   = modulePath + "/qpstate"
	sidewayPath   = modulePath + "/sideway"
	cmPath        = sidewayPath + "/cm"
	connecterPath = sidewayPath + "/connecter"
	endpointPath  = sidewayPath + "/endpoint"
)

// newCheck makes an analyzer that runs check on each package that uses the library.
func newCheck(name, doc string, check func(*checker)) *analysis.Analyzer {
	return &analysis.Analyzer{
		Name:     name,
		Doc:      doc,
		URL:      "https://pkg.go.dev/" + modulePath + "/cmd/sidewayvet/analyzers",
		Requires: []*analysis.Analyzer{programAnalyzer},
		Run: func(pass *analysis.Pass) (any, error) {
			prog := pass.ResultOf[programAnalyzer].(*program)
			if prog != nil {
				check(&checker{Pass: pass, program: prog})
			}
			return nil, nil
		},
	}
}

// checker is the state of one check while it runs on one package.
type checker struct {
	*analysis.Pass
	*program
}

// inLibrary reports whether pkg is one of the library's packages.
func inLibrary(pkg *types.Package) bool {
	return pkg != nil && strings.HasPrefix(pkg.Path(), modulePath+"/")
}

// typeName returns the name of t, or of what t points to, if the package at path declares it.
// Otherwise it returns "".
func typeName(t types.Type, path string) string {
	pointer, ok := types.Unalias(t).(*types.Pointer)
	if ok {
		t = pointer.Elem()
	}
	named, ok := types.Unalias(t).(*types.Named)
	if !ok || named.Obj().Pkg() == nil || named.Obj().Pkg().Path() != path {
		return ""
	}
	return named.Obj().Name()
}

// isRequest reports whether t refers to a request in a batch.
func isRequest(t types.Type) bool {
	return slices.Contains([]string{"Request", "RecvRequest"}, typeName(t, sidewayPath))
}
