//go:build rxe

package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOneCommandLineGivesAFigureWithBothTools(t *testing.T) {
	w := workload{"write_bw", 4096, 16}
	require.Positive(t, w.runOurs(t, 32))
	require.Positive(t, w.runPerftest(t, 32))
}
