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
	place   place
	tag     string // the build tag of its benchmarks
	repeats int    // how often each pair runs, unless -count is given
}

// place is what must be started around a benchmark to give it its device.
type place int

const (
	onHost place = iota
	underModel
	inVM
)

var (
	model = device{name: "model", place: underModel, tag: "model", repeats: 5}
	soft  = device{name: "soft0", repeats: 11}
	rxe   = device{name: "rxe0", place: inVM, tag: "rxe", repeats: 5}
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
	name           string // needed only in a row with several pairs
	ours, baseline benchmark
}

// target is the bound that a ratio should keep. With a limit of 0 it only says which ratio to show.
type target struct {
	rate  bool // the ratio is of rates, and limit is its least; otherwise it is of times, and limit is its most
	limit float64
}

var (
	showTime = target{}
	showRate = target{rate: true}
)

func timeAtMost(limit float64) target  { return target{limit: limit} }
func rateAtLeast(limit float64) target { return target{rate: true, limit: limit} }

func (g target) ratio(ours, baseline float64) float64 {
	if g.rate {
		return baseline / ours
	}
	return ours / baseline
}

func (g target) isWorse(ratio, than float64) bool {
	if g.rate {
		return ratio < than
	}
	return ratio > than
}

// row is one line of the table. If it has several pairs, it shows the worst.
type row struct {
	path, baseline string
	target         target
	suite          suite
	pairs          []pair
}

func (r row) label() string { return r.suite.device.name + ": " + r.path + " vs " + r.baseline }

// samples are the ns/op of each repeat.
type samples map[benchmark][]float64

// result is a row with its figures.
type result struct {
	row
	shown              pair
	broken             bool
	oursNs, baselineNs float64
	// These are the quartiles of the ratios within single repeats. When the machine is slow for a
	// while, it slows both halves of a repeat, so their ratio is steadier than either time.
	low, ratio, high float64
}

// compare works out the figures of each pair of a row, and returns those of the worst.
func compare(r row, got samples, repeats int) (worst result) {
	for i, p := range r.pairs {
		ours := got[p.ours]
		baseline := got[p.baseline]
		if len(ours) != repeats || len(baseline) != repeats {
			return result{row: r, broken: true}
		}
		ratios := make([]float64, repeats)
		for repeat := range ratios {
			ratios[repeat] = r.target.ratio(ours[repeat], baseline[repeat])
		}
		this := result{
			row: r, shown: p, oursNs: quantile(ours, 0.5), baselineNs: quantile(baseline, 0.5),
			low: quantile(ratios, 0.25), ratio: quantile(ratios, 0.5), high: quantile(ratios, 0.75),
		}
		if i == 0 || r.target.isWorse(this.ratio, worst.ratio) {
			worst = this
		}
	}
	return worst
}

func quantile(values []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	at := q * float64(len(values)-1)
	return (sorted[int(math.Floor(at))] + sorted[int(math.Ceil(at))]) / 2
}

func (r result) met() bool {
	return !r.broken && r.target.limit != 0 && !r.target.isWorse(r.ratio, r.target.limit)
}

const heading = "| Device | Path | Baseline | Ours | Theirs | Ratio | Quartiles | Target |\n|---|---|---|--:|--:|--:|--:|---|\n"

// String gives a line of the table.
func (r result) String() string {
	kind := "time"
	bound := "at most"
	if r.target.rate {
		kind = "rate"
		bound = "at least"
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
	var verdictText string
	if r.target.limit != 0 {
		verdict := "**missed**"
		if r.met() {
			verdict = "met"
		}
		verdictText = fmt.Sprintf("%s %gx: %s", bound, r.target.limit, verdict)
	}
	cells := slices.Concat([]string{r.suite.device.name, path, r.baseline}, figures, []string{verdictText})
	return "| " + strings.Join(cells, " | ") + " |"
}

// duration formats nanoseconds with three digits and a unit.
func duration(ns float64) string {
	for _, unit := range []string{"ns", "µs", "ms"} {
		if ns < 999.5 {
			return fmt.Sprintf("%.3g %s", ns, unit)
		}
		ns /= 1000
	}
	return fmt.Sprintf("%.3g s", ns)
}
