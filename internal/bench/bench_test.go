//go:build !rxe && unix

package main

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	// logEnv names a file in which BenchmarkPosed notes its runs.
	logEnv = "BENCH_TEST_LOG"
	// The nth run of BenchmarkPosed reports the nth of these.
	posedTimes = "10 4000 30 1000 11 2000"
)

// BenchmarkPosed is what the tests have the runner run. It measures nothing.
func BenchmarkPosed(b *testing.B) {
	path := os.Getenv(logEnv)
	if path == "" {
		return
	}
	for _, impl := range []string{"ours", "c", "cgo", "broken"} {
		b.Run("size=6/impl="+impl, func(b *testing.B) {
			require.NotEqual(b, "broken", impl)
			before, _ := os.ReadFile(path) // empty at first
			require.NoError(b, os.WriteFile(path, append(before, impl+" "...), 0o600))
			ns, err := strconv.ParseFloat(strings.Fields(posedTimes)[len(strings.Fields(string(before)))%6], 64)
			require.NoError(b, err)
			b.ReportMetric(ns, "ns/op")
		})
	}
}

func posed(baseline string, g target) row {
	return row{"path", baseline, g, suite{".", soft}, []pair{versus(baseline, "Posed/size=6", "ours", "1x")}}
}

func reportOf(t *testing.T, rows ...row) (out, order string, err error) {
	r := &runner{options: options{count: 3}, dir: t.TempDir()}
	self, err := os.Executable()
	require.NoError(t, err)
	require.NoError(t, os.Symlink(self, r.binary(rows[0].suite)))
	path := filepath.Join(r.dir, "log")
	t.Setenv(logEnv, path)
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var text strings.Builder
	err = r.report(t.Context(), rows, &text)
	ran, _ := os.ReadFile(path) // missing if nothing ran
	return text.String(), string(ran), err
}

func TestPairsTakeTurnsAndTheirMedianRatioCounts(t *testing.T) {
	out, order, err := reportOf(t, posed("c", showTime), posed("c", rateAtLeast(200)), posed("c", timeAtMost(0.01)))
	require.NoError(t, err, "a missed target is no failure")
	require.Equal(t, strings.Repeat("ours c ", 9), order)
	require.Contains(t, out, heading+
		"| soft0 | path | c | 11 ns | 2 µs | 0.01x time | 0.00 to 0.02 |  |\n"+
		"| soft0 | path | c | 11 ns | 2 µs | 181.82x rate | 107.58 to 290.91 | at least 200x: **missed** |\n"+
		"| soft0 | path | c | 11 ns | 2 µs | 0.01x time | 0.00 to 0.02 | at most 0.01x: met |\n"+
		"\n1 of 2 targets met.")
}

func TestRowShowsItsWorstPair(t *testing.T) {
	pairs := batches("Write", "ours", 1, 16)
	got := samples{pairs[0].ours: {10}, pairs[0].baseline: {20}, pairs[1].ours: {6}, pairs[1].baseline: {3}}
	for _, g := range []target{rateAtLeast(1), timeAtMost(1)} {
		require.Regexp(t, `write \(batch 16\) .* 6 ns .*missed`, compare(verbs("write", g, pairs), got, 1))
	}
}

func TestAMissingOrBrokenBenchmarkFailsTheRunAndHidesNoOther(t *testing.T) {
	out, _, err := reportOf(t, posed("absent", timeAtMost(1)), posed("broken", timeAtMost(1)), posed("c", timeAtMost(1000)))
	require.EqualError(t, err, "2 of 3 rows are missing or broken")
	require.Equal(t, 2, strings.Count(out, "**BROKEN**"))
	require.Contains(t, out, "1 of 3 targets met")
}

func TestFilter(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), options{filter: "MODEL.*empty poll", list: true}, allRows(), &out))
	require.Equal(t, "model: direct: empty poll vs C\n", out.String())
	require.ErrorContains(t, run(t.Context(), options{filter: "nothing"}, allRows(), &out), "no row matches")
	require.ErrorContains(t, run(t.Context(), options{filter: "("}, allRows(), &out), "no regular expression")
}

func TestANICRunsItsOwnRowsOnTheHost(t *testing.T) {
	var out strings.Builder
	plain, connectX := &nic{name: "irdma0"}, &nic{name: "mlx5_0", hasDirect: true}
	require.ErrorContains(t, run(t.Context(), options{filter: "direct", list: true}, plain.rows(), &out), "no row matches")
	require.NoError(t, run(t.Context(), options{filter: "direct.*send_lat", list: true}, connectX.rows(), &out))
	require.Equal(t, "mlx5_0: direct: `sideway perf send_lat`, 64 B vs `ib_send_lat`\n", out.String())
	r := &runner{dir: t.TempDir()}
	for _, row := range connectX.rows() {
		first := r.jobs(row)[0]
		require.Equal(t, r.binary(row.suite), first.Command[0], row.label())
		require.Contains(t, first.Env, "SIDEWAY_DEVICE=mlx5_0")
	}
	_, err := openNIC("nope0")
	require.ErrorContains(t, err, "nope0")
}

func TestRowsAreDistinctAndNoneOnSoftRoCEHasATarget(t *testing.T) {
	seen := map[string]bool{}
	for _, r := range allRows() {
		require.False(t, seen[r.label()], r.label())
		seen[r.label()] = true
		require.False(t, r.suite.device == rxe && r.target.limit != 0, r.label())
		require.DirExists(t, filepath.Join("../..", r.suite.dir))
	}
}
