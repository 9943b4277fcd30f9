//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/nulldev"
)

// Benchmarks are named Case/parameters/impl=name, and those that differ only in impl are
// meant to be compared. An op is one request, posted and polled; a send with its receive
// counts as one.
//
//	ours     the typed API: Post, then Poll
//	fused    the typed API: PostAndPoll
//	dynamic  the dynamic API: Post, then Poll
//	c        the same loop in C
//	plain    one cgo call for each request, and a batched poll
//	cgo      a cgo call that does nothing

var (
	batchSizes = []int{1, 3, 16, 64, 100}
	queueNames = map[bool]string{false: "classic", true: "extended"}
)

// runner builds a job's fixture, and returns one implementation's loop.
func runner(pd *sideway.PD, j job, impl string) (*fixture, nulldev.Runner) {
	j.fused, j.dynamic = impl == "fused", impl == "dynamic"
	f := newFixture(pd, j)
	switch impl {
	case "c":
		return f, f.work().InC()
	case "plain":
		return f, f.work().Plain()
	default:
		return f, f.ours()
	}
}

// measure shares b.N requests among goroutines, each with its own QPs and CQ.
func measure(b *testing.B, j job, impl string, goroutines int) {
	pd := openDevice(b)
	rounds := (b.N + j.Batch*goroutines - 1) / (j.Batch * goroutines)
	var ready, running sync.WaitGroup
	start := make(chan struct{})
	for range goroutines {
		f, run := runner(pd, j, impl)
		ready.Add(1)
		running.Go(func() {
			run(len(f.qps)) // batches grow, and pages are touched
			ready.Done()
			<-start
			if got := run(rounds); got != f.want(rounds) {
				b.Errorf("the ids add up to %d, not %d", got, f.want(rounds))
			}
		})
	}
	ready.Wait()
	b.ReportAllocs()
	b.ResetTimer()
	close(start)
	running.Wait()
	b.StopTimer()
	b.ReportMetric(float64(b.Elapsed())/float64(rounds*j.Batch*goroutines), "ns/op")
}

// compare runs a job on both kinds of queue, at each batch size, in each implementation.
func compare(b *testing.B, j job, batches []int, impls ...string) {
	for _, j.Extended = range []bool{false, true} {
		for _, j.Batch = range batches {
			for _, impl := range impls {
				b.Run(fmt.Sprintf("queue=%s/batch=%d/impl=%s", queueNames[j.Extended], j.Batch, impl), func(b *testing.B) {
					measure(b, j, impl, 1)
				})
			}
		}
	}
}

var (
	everyImpl = []string{"ours", "fused", "dynamic", "c", "plain"}
	mainImpls = []string{"ours", "c", "plain"}

	writeJob    = job{Shape: nulldev.Shape{Operation: nulldev.Write}}
	sendJob     = job{Shape: nulldev.Shape{Operation: nulldev.SendReceive}}
	datagramJob = job{Shape: nulldev.Shape{Operation: nulldev.Datagram}}
	scatterJob  = job{Shape: nulldev.Shape{Operation: nulldev.Write, Pieces: 3}}
	inlineJob   = job{Shape: nulldev.Shape{Operation: nulldev.Write, Inline: true}}
	srqJob      = job{Shape: nulldev.Shape{Operation: nulldev.SendReceive}, srq: true}
)

func BenchmarkWrite(b *testing.B)       { compare(b, writeJob, batchSizes, everyImpl...) }
func BenchmarkSendReceive(b *testing.B) { compare(b, sendJob, batchSizes, everyImpl...) }
func BenchmarkDatagram(b *testing.B)    { compare(b, datagramJob, batchSizes, everyImpl...) }
func BenchmarkScatter(b *testing.B)     { compare(b, scatterJob, []int{1, 16, 64}, mainImpls...) }
func BenchmarkInline(b *testing.B)      { compare(b, inlineJob, []int{1, 16, 64}, mainImpls...) }
func BenchmarkSRQ(b *testing.B)         { compare(b, srqJob, []int{1, 16, 64}, mainImpls...) }

// BenchmarkManyQPs writes on each QP of one CQ in turn.
func BenchmarkManyQPs(b *testing.B) {
	j := writeJob
	for _, j.qps = range []int{1, 100, 10000} {
		for _, j.Batch = range []int{1, 16} {
			for _, impl := range mainImpls {
				b.Run(fmt.Sprintf("qps=%d/batch=%d/impl=%s", j.qps, j.Batch, impl), func(b *testing.B) { measure(b, j, impl, 1) })
			}
		}
	}
}

// BenchmarkGoroutines gives wall time over all requests: two goroutines at best halve it.
func BenchmarkGoroutines(b *testing.B) {
	j := writeJob
	for _, j.Batch = range []int{1, 16} {
		for _, goroutines := range []int{1, 2} {
			for _, impl := range []string{"ours", "c"} {
				b.Run(fmt.Sprintf("batch=%d/goroutines=%d/impl=%s", j.Batch, goroutines, impl), func(b *testing.B) {
					measure(b, j, impl, goroutines)
				})
			}
		}
	}
}

// BenchmarkEmptyPoll counts polls.
func BenchmarkEmptyPoll(b *testing.B) {
	for _, extended := range []bool{false, true} {
		b.Run("queue="+queueNames[extended]+"/impl=ours", func(b *testing.B) {
			cq, done := must(openDevice(b).Device().CQBuilder().Extended(extended).Build()), make([]sideway.Completion, 16)
			b.ReportAllocs()
			b.ResetTimer()
			for range b.N {
				if n, err := cq.Poll(done); n != 0 || err != nil {
					b.Fatal(n, err)
				}
			}
			b.StopTimer()
		})
		b.Run("queue="+queueNames[extended]+"/impl=cgo", func(b *testing.B) { nulldev.BareCalls(b.N) })
	}
}
