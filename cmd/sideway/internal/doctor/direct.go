package doctor

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/rdma/rdma/cmd/sideway/internal/perf"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

const (
	directCheck = "direct"
	// trialTime is long enough for a NIC to go round its rings some thousand times.
	trialTime = 25 * time.Millisecond
	// The direct path is advised if the mean ratio of the rates is at least leastGain, and no single
	// ratio is under greatestLoss. Runs this short cannot tell smaller differences from noise.
	leastGain    = 1.05
	greatestLoss = 0.85
)

// trial is one short run, which is made on both paths.
type trial struct {
	name   string
	plan   perf.Plan
	events bool
}

// trials returns a trial for each opcode and transport, and for each way to reach the NIC: a list rings the
// doorbell, a single request may be copied to the BlueFlame register, and a wait for events arms the CQ.
func trials(atomics bool) []trial {
	plan := func(op perf.Operation, size, list int) perf.Plan {
		p := perf.NewPlan()
		p.Test.Operation = op
		p.Sizes = []int{size}
		p.PostList = list
		p.SignalEvery = 16
		p.Duration = trialTime
		return p
	}
	inline := plan(perf.Write, 64, 1)
	uc := plan(perf.Write, 64, 16)
	ud := plan(perf.Send, 64, 16)
	swap := plan(perf.Atomic, 8, 16)
	inline.Inline = 64
	uc.Transport = qpstate.UC
	// With a receive for each datagram, none is lost.
	ud.Transport = qpstate.UD
	ud.Duration = 0
	ud.Iterations = 4000
	ud.RxDepth = 4096
	swap.CompareSwap = true
	all := []trial{
		{name: "write", plan: plan(perf.Write, 64, 16)},
		{name: "lone write", plan: plan(perf.Write, 64, 1)},
		{name: "inline write", plan: inline},
		{name: "read", plan: plan(perf.Read, 64, 16)},
		{name: "send", plan: plan(perf.Send, 64, 16)},
		{name: "send of 4 KiB, on events", plan: plan(perf.Send, 4097, 1), events: true},
		{name: "UC write", plan: uc},
		{name: "UD send", plan: ud},
	}
	if atomics {
		all = append(all, trial{name: "fetch and add", plan: plan(perf.Atomic, 8, 16)}, trial{name: "compare and swap", plan: swap})
	}
	return all
}

// checkDirectPath tries the direct path beside the provider's, if the device can have it, and gives advice.
func (c *checker) checkDirectPath(ctx context.Context, dev *sideway.Device) {
	path, _ := perf.DefaultPath(dev) // checkPort has seen that it works
	cq, err := dev.CQBuilder().Direct(true).Build()
	if err != nil {
		if path != sideway.SoftwarePath {
			c.ok(directCheck, "not used: %s", reason(err))
		}
		return
	}
	_ = cq.Close() // it was never used
	c.compare(ctx, trials(dev.Attributes().Features.Atomics), path == sideway.DirectPath, func(t trial, direct bool) (rate float64, err error) {
		side := perf.Side{Device: dev, Options: sideway.ConnectOptions{Port: c.port}, Events: t.events, Direct: &direct}
		side.Finished = func(r perf.Result) { rate = r.MessageRate }
		err = side.Loopback(ctx, t.plan)
		return rate, err
	})
}

// compare runs each trial on both paths, and records advice if all passed. run returns the rate of verified
// messages.
func (c *checker) compare(ctx context.Context, trials []trial, inUse bool, run func(t trial, direct bool) (float64, error)) {
	var gains []float64
	for _, t := range trials {
		provider, err := run(t, false)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			fix := readDmesg
			if lacksMemory(err) {
				fix = raiseMemlock
			}
			c.add(Warn, directCheck, fix, "%s: not compared, since it fails on the provider's path: %s", t.name, reason(err))
			continue
		}
		direct, err := run(t, true)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			status := Warn
			if inUse {
				status = Fail
			}
			c.add(status, directCheck, "keep "+sideway.DirectEnv+" unset on this NIC, and report this with the output of `sideway devices -v`",
				"%s: passes on the provider's path, but fails on the direct one: %s", t.name, reason(err))
			return
		}
		c.ok(directCheck, "%s: verified; %.2f million a second, and %.2f on the provider's path", t.name, direct/1e6, provider/1e6)
		c.findings[len(c.findings)-1].Rates = &Rates{Provider: provider, Direct: direct}
		gains = append(gains, direct/provider)
	}
	if len(gains) < len(trials) {
		c.add(Warn, directCheck, "mend the above, and run this again", "only %d of %d operations could be compared, so there is no advice", len(gains), len(trials))
		return
	}
	c.ok(directCheck, "%s", advice(gains, inUse))
}

// advice returns the verdict on a direct path that passed every trial. gains are the ratios of its rates to
// the provider's.
func advice(gains []float64, inUse bool) string {
	gain := 1.0 // their geometric mean
	for _, g := range gains {
		gain *= math.Pow(g, 1/float64(len(gains)))
	}
	verdict := fmt.Sprintf("the direct path passed, at %.2f times the provider's rate: ", gain)
	switch {
	case gain >= leastGain && slices.Min(gains) < greatestLoss:
		return verdict + "some operations gained and others lost, so run this again on an idle machine, or measure your own program with " + sideway.DirectEnv + "=1"
	case gain >= leastGain && inUse:
		return verdict + "keep " + sideway.DirectEnv + "=1"
	case gain >= leastGain:
		return verdict + "set " + sideway.DirectEnv + "=1 to use it"
	}
	return verdict + "this run shows no gain, so set " + sideway.DirectEnv + "=1 only if your own program does"
}
