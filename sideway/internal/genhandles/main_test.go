//go:build !rxe

package main

import (
	"os/exec"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSharedMethodsAreDocumentedOnce(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "doc", "-all", "../..").CombinedOutput()
	require.NoError(t, err, "%s", out)
	receivers := func(method string) (names []string) {
		for _, match := range regexp.MustCompile(`(?m)^func \(h (\w+)\) `+method+`\(`).FindAllSubmatch(out, -1) {
			names = append(names, string(match[1]))
		}
		return names
	}
	require.Equal(t, []string{"Handle"}, receivers("QueryState"))
	require.Equal(t, []string{"RCHandle", "UCHandle", "UDHandle"}, receivers("ToReset"))
}
