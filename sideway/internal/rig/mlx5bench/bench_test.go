//go:build !rxe && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package mlx5bench_test

import (
	"fmt"
	"math"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5bench"
)

// Benchmarks are named Case/parameters/impl=name, and those that differ only in impl are meant
// to be compared. An iteration is one window of about 256 requests. ns/op is the time for one
// request, posted and polled, in the quickest window; a send with its receive counts as one.

var (
	queueNames = map[bool]string{false: "classic", true: "extended"}
	mainImpls  = []impl{inC, provider, direct}
	everyImpl  = []impl{inC, provider, direct, providerFused, directFused}

	writeJob    = job{Shape: mlx5bench.Shape{Operation: mlx5bench.Write}}
	readJob     = job{Shape: mlx5bench.Shape{Operation: mlx5bench.Read}}
	sendJob     = job{Shape: mlx5bench.Shape{Operation: mlx5bench.SendReceive}}
	datagramJob = job{Shape: mlx5bench.Shape{Operation: mlx5bench.Datagram}}
	scatterJob  = job{Shape: mlx5bench.Shape{Operation: mlx5bench.Write, Pieces: 3}}
	inlineJob   = job{Shape: mlx5bench.Shape{Operation: mlx5bench.Write, Inline: true}}
	srqJob      = job{Shape: mlx5bench.Shape{Operation: mlx5bench.SendReceive}, srq: true}
)

// stopwatch keeps the least time of some work, and the least time of no work, which it takes off.
type stopwatch struct {
	least, leastIdle time.Duration
}

func newStopwatch() *stopwatch { return &stopwatch{math.MaxInt64, math.MaxInt64} }

func elapsed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func (s *stopwatch) time(work, idle func()) {
	s.least = min(s.least, elapsed(work))
	s.leastIdle = min(s.leastIdle, elapsed(idle))
}

func (s *stopwatch) report(b *testing.B, operations int) {
	b.ReportMetric(float64(s.least-s.leastIdle)/float64(operations), "ns/op")
}

func mallocs() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

// allocations returns how many there are for each request.
func (f *fixture) allocations() float64 {
	least := uint64(math.MaxUint64)
	for range 3 { // another goroutine may allocate meanwhile
		f.twoWindows(func() {
			f.window()
			before := mallocs()
			f.window()
			least = min(least, mallocs()-before)
		})
	}
	return float64(least) / float64(f.rounds*f.Batch)
}

func measure(b *testing.B, j job, how impl) {
	f := newFixture(b, j, how)
	watch := newStopwatch()
	for b.Loop() {
		f.twoWindows(func() {
			f.window() // warms the processor after its wait for the model
			watch.time(f.window, func() { f.loop(0, 0) })
		})
	}
	watch.report(b, f.rounds*f.Batch)
	b.ReportMetric(f.allocations(), "allocs/op")
}

// compare runs a job on both kinds of queue, at each batch size, in each way.
func compare(b *testing.B, j job, batches []int, impls []impl) {
	for _, j.Extended = range []bool{false, true} {
		for _, j.Batch = range batches {
			for _, how := range impls {
				name := fmt.Sprintf("queue=%s/batch=%d/impl=%s", queueNames[j.Extended], j.Batch, how.name)
				b.Run(name, func(b *testing.B) { measure(b, j, how) })
			}
		}
	}
}

func BenchmarkWrite(b *testing.B) {
	compare(b, writeJob, []int{1}, everyImpl)
	compare(b, writeJob, []int{3, 16, 64, 100}, mainImpls)
}

func BenchmarkRead(b *testing.B)        { compare(b, readJob, []int{1, 16}, mainImpls) }
func BenchmarkSendReceive(b *testing.B) { compare(b, sendJob, []int{1, 16}, mainImpls) }
func BenchmarkDatagram(b *testing.B)    { compare(b, datagramJob, []int{1, 16}, mainImpls) }
func BenchmarkScatter(b *testing.B)     { compare(b, scatterJob, []int{1, 16}, mainImpls) }
func BenchmarkInline(b *testing.B)      { compare(b, inlineJob, []int{1, 16}, mainImpls) }
func BenchmarkSRQ(b *testing.B)         { compare(b, srqJob, []int{1, 16}, mainImpls) }

// BenchmarkManyQPs writes on each of 10,000 QPs of one CQ in turn.
func BenchmarkManyQPs(b *testing.B) {
	j := writeJob
	j.qps = 10000
	for _, j.Batch = range []int{1, 16} {
		for _, how := range mainImpls {
			b.Run(fmt.Sprintf("batch=%d/impl=%s", j.Batch, how.name), func(b *testing.B) { measure(b, j, how) })
		}
	}
}

// emptyPolls returns a function that polls an empty CQ, and counts the polls that found nothing.
func emptyPolls(b *testing.B, extended bool, how impl) func(polls int) int {
	cq := must(openDevice(b, how).CQBuilder().Extended(extended).Build())
	require.Equal(b, how.direct, cq.DataPath() == sideway.DirectPath)
	if how.inC {
		raw := must(cq.Raw())
		return func(polls int) int { return mlx5bench.EmptyPollsInC(raw, extended, polls) }
	}
	done := make([]sideway.Completion, 16)
	return func(polls int) (empty int) {
		for range polls {
			polled, err := cq.Poll(done)
			if polled == 0 && err == nil {
				empty++
			}
		}
		return empty
	}
}

func BenchmarkEmptyPoll(b *testing.B) {
	const polls = 4096
	for _, extended := range []bool{false, true} {
		for _, how := range mainImpls {
			b.Run(fmt.Sprintf("queue=%s/impl=%s", queueNames[extended], how.name), func(b *testing.B) {
				poll, watch := emptyPolls(b, extended, how), newStopwatch()
				var empty int
				for b.Loop() {
					watch.time(func() { empty = poll(polls) }, func() { poll(0) })
					if empty != polls {
						b.Fatalf("%d polls of %d found nothing", empty, polls)
					}
				}
				watch.report(b, polls)
				b.ReportMetric(testing.AllocsPerRun(100, func() { poll(1) }), "allocs/op")
			})
		}
	}
}
