//go:build !rxe

package analyzers_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/analysis/analysistest"

	"github.com/rdma/rdma/cmd/sidewayvet/analyzers"
)

// The cases import the real library. Loading that is the slow part, so one analyzer runs every
// check, which also shows that each is silent on the cases of the others.
func TestReportsAndFixes(t *testing.T) {
	checks := analyzers.All()
	require.NoError(t, analysis.Validate(checks))
	all := &analysis.Analyzer{
		Name:     "all",
		Doc:      "run every check",
		Requires: checks[0].Requires,
		Run: func(pass *analysis.Pass) (any, error) {
			for _, check := range checks {
				own := *pass
				own.Analyzer = check
				own.Report = func(d analysis.Diagnostic) {
					if filepath.Base(pass.Fset.Position(d.Pos).Filename) != "fixes.go" {
						d.SuggestedFixes = nil // only that file has a golden one
					}
					pass.Report(d)
				}
				if _, err := check.Run(&own); err != nil {
					return nil, err
				}
			}
			return nil, nil
		},
	}
	root, err := filepath.Abs(filepath.Join("..", "..", ".."))
	require.NoError(t, err)
	analysistest.RunWithSuggestedFixes(t, root, all, "./cmd/sidewayvet/analyzers/testdata/mistakes")
}
