package main

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/rdma/rdma/cmd/sideway/internal/perf"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

const (
	// keptRuns is how many of its latest runs a server of many clients reports.
	keptRuns = 1000
	// A line of progress is printed after firstProgress seconds, and then every progressEvery.
	firstProgress = 2
	progressEvery = 5
)

// perfReport has one run, except on a server of many clients.
type perfReport struct {
	Device string     `json:"device"`
	Runs   []*perfRun `json:"runs"`
	outcome
}

type perfRun struct {
	perf.Plan
	Results []perf.Result `json:"results"`
}

// watch makes a side fill in the report, and print each result as it comes.
func (p *perfCommand) watch(side *perf.Side, r *perfReport) {
	var run *perfRun
	side.Started = func(plan perf.Plan) {
		run = &perfRun{Plan: plan, Results: []perf.Result{}}
		r.Runs = append(r.Runs, run)
		switch {
		case side.Device.Transport() == sideway.TransportIWARP:
			p.noteIgnored(nonIWARPFlags, "on iWARP")
		case plan.CM:
			p.noteIgnored(routeFlags, "with -R, which takes it from the route")
		}
	}
	side.Finished = func(result perf.Result) {
		if len(run.Results) == 0 {
			fmt.Fprintln(p.text(), run.title(r.Device, result))
			printCells(p.text(), run.cells(result, p.gbits), true)
		}
		run.Results = append(run.Results, result)
		printCells(p.text(), run.cells(result, p.gbits), false)
		for _, share := range result.Shares {
			if share.Error != "" {
				p.notef("the path from %s to %s is down: %s", share.Device, share.RemoteDevice, share.Error)
			}
		}
	}
	side.Progress = func(now perf.Progress) {
		elapsed := now.Elapsed.Round(time.Second)
		if int(elapsed.Seconds())%progressEvery == firstProgress {
			p.notef("%d bytes: %.0f%% after %v, %d messages", now.Size, 100*now.Fraction, elapsed, now.Messages)
		}
	}
}

// noteIgnored tells the user which of these flags were given in vain.
func (p *perfCommand) noteIgnored(flags []string, when string) {
	for _, name := range flags {
		if p.set.Changed(name) {
			p.notef("--%s has no effect %s", name, when)
		}
	}
}

// title describes a run in one line.
func (r *perfRun) title(device string, first perf.Result) string {
	if len(first.Shares) > 1 {
		device = fmt.Sprint(len(first.Shares), " pairs of NICs")
	}
	parts := []string{fmt.Sprintf("%v on %s", r.Test, device)}
	if r.Test.Verbs() {
		parts = append(parts, r.Transport.String(), fmt.Sprint("MTU ", first.MTU))
	}
	if r.Test.Verbs() && !r.Test.Latency {
		parts = append(parts, fmt.Sprintf("QPs %d, depth %d, post list %d", r.QPs, r.TxDepth, r.PostList))
	}
	if r.Bidirectional {
		parts = append(parts, "both ways")
	}
	if r.CM && r.Test.Verbs() {
		parts = append(parts, "rdma_cm")
	}
	return strings.Join(append(parts, first.Path+" path"), ", ")
}

type cell struct{ heading, value string }

func (r *perfRun) cells(result perf.Result, gbits bool) []cell {
	cells := []cell{{"bytes", fmt.Sprint(result.Size)}, {"messages", fmt.Sprint(result.Messages)}}
	add := func(heading string, digits int, value float64) {
		cells = append(cells, cell{heading, fmt.Sprintf("%.*f", digits, value)})
	}
	l := result.Latency
	if l != nil {
		add("min[us]", 2, l.Min)
		add("p50[us]", 2, l.Median)
		add("p90[us]", 2, l.P90)
		add("p99[us]", 2, l.P99)
		add("p99.9[us]", 2, l.P999)
		add("max[us]", 2, l.Max)
		add("mean[us]", 2, l.Mean)
		add("stddev[us]", 2, l.StdDev)
		return cells
	}
	if gbits {
		add("Gbit/s", 4, result.GbitPerSec)
	} else {
		add("MiB/s", 2, result.MiBPerSec)
	}
	add("Mmsg/s", 6, result.MessageRate/1e6)
	if r.Test.Operation == perf.Send && r.Transport != qpstate.RC {
		add("lost", 0, float64(result.Lost))
	}
	return cells
}

// printCells uses fixed widths, since rows are printed before the later ones are known.
func printCells(w io.Writer, cells []cell, headings bool) {
	var line strings.Builder
	for _, c := range cells {
		if headings {
			c.value = c.heading
		}
		fmt.Fprintf(&line, " %10s", c.value)
	}
	fmt.Fprintln(w, line.String()[1:])
}
