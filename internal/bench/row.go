package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// device is where a benchmark runs.
type device struct {
	name    string
	tag     string // to build with
	repeats int    // by default
}

var (
	model = device{name: "model", tag: "model", repeats: 5}
	soft  = device{name: "soft0", repeats: 11}
	rxe   = device{name: "rxe0", tag: "rxe", repeats: 5}
)

// suite is a package's test binary, and where it runs.
type suite struct {
	dir    string
	device device
}

// benchmark is one leaf of a Go benchmark, and how to run it.
type benchmark struct {
	Name string // without "Benchmark"
	Time string // for -benchtime
}

// pair is two benchmarks that give ns/op for the same unit of work.
type pair struct {
	name           string // tells it from the other pairs of its row
	ours, baseline benchmark
}

// goal bounds a ratio. With no limit, it only says which ratio to show.
type goal struct {
	rate  bool // ours' rate over the baseline's, at least limit; otherwise its time, at most limit
	limit float64
}

var showTime = goal{}

func timeAtMost(limit float64) goal  { return goal{limit: limit} }
func rateAtLeast(limit float64) goal { return goal{rate: true, limit: limit} }

func (g goal) ratio(ours, baseline float64) float64 {
	if g.rate {
		return baseline / ours
	}
	return ours / baseline
}

func (g goal) isWorse(ratio, than float64) bool {
	if g.rate {
		return ratio < than
	}
	return ratio > than
}

// row is one line of the table. If it has several pairs, it shows the worst.
type row struct {
	path, against string
	goal          goal
	suite         suite
	pairs         []pair
}

func (r row) label() string { return r.suite.device.name + ": " + r.path + " vs " + r.against }

// samples are the ns/op of each repeat.
type samples map[benchmark][]float64

type result struct {
	row
	shown              pair
	broken             bool
	oursNs, baselineNs float64
	// The quartiles of the ratios of single repeats. A slow spell of the machine hits both
	// halves of a repeat, so their ratio is steadier than either.
	low, ratio, high float64
}

func compare(r row, got samples, repeats int) (worst result) {
	for i, p := range r.pairs {
		ours, baseline := got[p.ours], got[p.baseline]
		if len(ours) != repeats || len(baseline) != repeats {
			return result{row: r, broken: true}
		}
		ratios := make([]float64, repeats)
		for repeat := range ratios {
			ratios[repeat] = r.goal.ratio(ours[repeat], baseline[repeat])
		}
		this := result{
			row: r, shown: p, oursNs: quantile(ours, 0.5), baselineNs: quantile(baseline, 0.5),
			low: quantile(ratios, 0.25), ratio: quantile(ratios, 0.5), high: quantile(ratios, 0.75),
		}
		if i == 0 || r.goal.isWorse(this.ratio, worst.ratio) {
			worst = this
		}
	}
	return worst
}

func quantile(values []float64, q float64) float64 {
	sorted, at := slices.Sorted(slices.Values(values)), q*float64(len(values)-1)
	return (sorted[int(math.Floor(at))] + sorted[int(math.Ceil(at))]) / 2
}

func (r result) met() bool {
	return !r.broken && r.goal.limit != 0 && !r.goal.isWorse(r.ratio, r.goal.limit)
}

const heading = "| Device | Path | Baseline | Ours | Theirs | Ratio | Quartiles | Target |\n|---|---|---|--:|--:|--:|--:|---|\n"

// String gives a line of the table.
func (r result) String() string {
	kind, bound := "time", "at most"
	if r.goal.rate {
		kind, bound = "rate", "at least"
	}
	path := r.path
	if len(r.pairs) > 1 && !r.broken {
		path += " (" + r.shown.name + ")"
	}
	figures := []string{"", "", "**BROKEN**", ""}
	if !r.broken {
		figures = []string{
			duration(r.oursNs), duration(r.baselineNs),
			fmt.Sprintf("%.2fx %s", r.ratio, kind), fmt.Sprintf("%.2f to %.2f", r.low, r.high),
		}
	}
	var target string
	if r.goal.limit != 0 {
		verdict := "**missed**"
		if r.met() {
			verdict = "met"
		}
		target = fmt.Sprintf("%s %gx: %s", bound, r.goal.limit, verdict)
	}
	cells := slices.Concat([]string{r.suite.device.name, path, r.against}, figures, []string{target})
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
