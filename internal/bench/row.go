package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// suite is a package's test binary, and where it runs.
type suite struct {
	dir   string
	guest bool // built with the tag rxe, and run in the virtual machine
	// slowStart says that the binary takes long to start, so rows share its processes.
	slowStart bool
}

// benchmark is one leaf of a Go benchmark, and how to run it.
type benchmark struct {
	Name string // without "Benchmark"
	Time string // for -benchtime
	Env  string // variables, separated by spaces
	Side string // what precedes "ns/op" in the unit, where one benchmark gives both sides
}

// goal bounds a ratio. With no limit, it only says which ratio to show.
type goal struct {
	rate  bool // ours' rate over the baseline's, at least limit; otherwise its time, at most limit
	limit float64
}

func timeAtMost(limit float64) goal  { return goal{limit: limit} }
func rateAtLeast(limit float64) goal { return goal{rate: true, limit: limit} }

// row is one comparison. Both benchmarks give ns/op for the same unit of work.
type row struct {
	path, against  string
	goal           goal
	suite          suite
	ours, baseline benchmark
}

func (r row) label() string { return r.path + " vs " + r.against }

// batches groups the rows that are measured together.
func batches(rows []row) (all [][]row) {
	const most = 16
	for _, r := range rows {
		if n := len(all) - 1; n >= 0 && r.suite.slowStart && all[n][0].suite == r.suite && len(all[n]) < most {
			all[n] = append(all[n], r)
		} else {
			all = append(all, []row{r})
		}
	}
	return all
}

// samples are the ns/op of each repeat.
type samples map[benchmark][]float64

type result struct {
	row
	broken             bool
	oursNs, baselineNs float64
	// The quartiles of the ratios of single repeats. A slow spell of the machine hits both
	// halves of a repeat, so their ratio is steadier than either.
	low, ratio, high float64
}

func compare(r row, got samples, repeats int) result {
	ours, baseline := got[r.ours], got[r.baseline]
	if len(ours) != repeats || len(baseline) != repeats {
		return result{row: r, broken: true}
	}
	ratios := make([]float64, repeats)
	for i := range ratios {
		ratios[i] = r.goal.ratio(ours[i], baseline[i])
	}
	return result{
		row: r, oursNs: quantile(ours, 0.5), baselineNs: quantile(baseline, 0.5),
		low: quantile(ratios, 0.25), ratio: quantile(ratios, 0.5), high: quantile(ratios, 0.75),
	}
}

func quantile(values []float64, q float64) float64 {
	sorted, at := slices.Sorted(slices.Values(values)), q*float64(len(values)-1)
	return (sorted[int(math.Floor(at))] + sorted[int(math.Ceil(at))]) / 2
}

func (g goal) ratio(ours, baseline float64) float64 {
	if g.rate {
		return baseline / ours
	}
	return ours / baseline
}

func (r result) met() bool {
	return !r.broken && r.goal.limit != 0 && (r.goal.rate && r.ratio >= r.goal.limit || !r.goal.rate && r.ratio <= r.goal.limit)
}

func heading(targeted bool) string {
	if targeted {
		return "\n### Targets\n\n| Path | Baseline | Ours | Theirs | Ratio | Quartiles | Target | Met |\n|---|---|--:|--:|--:|--:|---|---|\n"
	}
	return "\n### Without a target\n\n| Path | Baseline | Ours | Theirs | Ratio | Quartiles |\n|---|---|--:|--:|--:|--:|\n"
}

// String gives a line of the table.
func (r result) String() string {
	kind, bound, verdict := "time", "at most", "**no**"
	if r.goal.rate {
		kind, bound = "rate", "at least"
	}
	if r.met() {
		verdict = "yes"
	}
	cells := []string{r.path, r.against, "", "", "**BROKEN**", ""}
	if !r.broken {
		cells = append(cells[:2], duration(r.oursNs), duration(r.baselineNs),
			fmt.Sprintf("%.2fx %s", r.ratio, kind), fmt.Sprintf("%.2f to %.2f", r.low, r.high))
	}
	if r.goal.limit != 0 {
		cells = append(cells, fmt.Sprintf("%s %gx", bound, r.goal.limit), verdict)
	}
	return "| " + strings.Join(cells, " | ") + " |"
}

// duration has three digits.
func duration(ns float64) string {
	for _, unit := range []string{"ns", "µs", "ms"} {
		if ns < 999.5 {
			return fmt.Sprintf("%.3g %s", ns, unit)
		}
		ns /= 1000
	}
	return fmt.Sprintf("%.3g s", ns)
}
