package compare

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// sizes has both sides of the default EagerLimit of an endpoint.
var sizes = []int{64, 4 << 10, 16 << 10, 17 << 10, 64 << 10, 1 << 20, 16 << 20}

// atOnce is how many connections are set up together.
const atOnce = 100

// compare runs a benchmark on each transport, with the server in this process and in another.
func compare(b *testing.B, name string, run func(b *testing.B, t transport, address string)) {
	for _, processes := range []int{1, 2} {
		for _, t := range transports {
			b.Run(fmt.Sprintf("%s/processes=%d/impl=%s", name, processes, t.name), func(b *testing.B) {
				run(b, t, startServer(b, t, processes))
			})
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, size := range sizes {
		compare(b, fmt.Sprintf("size=%d", size), func(b *testing.B, t transport, address string) {
			c, p := connect(b, t, address, size, 1), make([]byte, size)
			startHogs(b)
			for b.Loop() {
				check(c.send(p))
				check(c.recv(p))
			}
		})
	}
}

// BenchmarkStreaming sends one way. One op is one message.
func BenchmarkStreaming(b *testing.B) {
	for _, size := range sizes {
		compare(b, fmt.Sprintf("size=%d", size), func(b *testing.B, t transport, address string) {
			c, p := connect(b, t, address, size, b.N), make([]byte, size)
			startHogs(b)
			b.ResetTimer()
			for range b.N {
				check(c.send(p))
			}
			check(c.recv(p))
		})
	}
}

// BenchmarkManyConnections plays ping-pong with 64 bytes on 64 connections at once. One op is one
// call on any of them. It also reports the calls of the worst served as a share of the mean, and
// the 99th percentile and the longest of the calls' times.
func BenchmarkManyConnections(b *testing.B) {
	const connections = 64
	compare(b, fmt.Sprintf("connections=%d", connections), func(b *testing.B, t transport, address string) {
		var callers sync.WaitGroup
		var calls atomic.Int64
		start := make(chan struct{})
		times := make([][]time.Duration, connections)
		for i := range times {
			c, p := connect(b, t, address, 64, 1), make([]byte, 64)
			own := make([]time.Duration, 0, 2*b.N/connections)
			callers.Go(func() {
				<-start
				began := time.Now()
				for last := time.Duration(0); calls.Add(1) <= int64(b.N); {
					check(c.send(p))
					check(c.recv(p))
					now := time.Since(began)
					own = append(own, now-last)
					last = now
				}
				times[i] = own
			})
		}
		startHogs(b)
		b.ResetTimer()
		close(start)
		callers.Wait()
		b.StopTimer()

		fewest := b.N
		for _, own := range times {
			fewest = min(fewest, len(own))
		}
		all := slices.Concat(times...)
		slices.Sort(all)
		b.ReportMetric(100*float64(fewest*connections)/float64(b.N), "worst-share-%")
		b.ReportMetric(float64(all[len(all)*99/100].Microseconds()), "p99-µs")
		b.ReportMetric(float64(all[len(all)-1].Microseconds()), "longest-µs")
	})
}

// BenchmarkConnectAndClose does what cmtime does: it makes 100 connections at once, and then closes
// them. One op is one connection.
func BenchmarkConnectAndClose(b *testing.B) {
	compare(b, fmt.Sprintf("connections=%d", atOnce), func(b *testing.B, t transport, address string) {
		connect(b, t, address, 64, 1) // which keeps the device open, as cmtime does
		b.ResetTimer()
		for left := b.N; left > 0; left -= atOnce {
			conns := make([]conn, min(left, atOnce))
			inParallel(len(conns), func(i int) { conns[i] = must(t.dial(address)) })
			inParallel(len(conns), func(i int) { check(conns[i].Close()) })
		}
	})
}

func inParallel(n int, f func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { f(i) })
	}
	all.Wait()
}
