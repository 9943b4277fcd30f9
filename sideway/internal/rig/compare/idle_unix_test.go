//go:build unix

package compare

import (
	"runtime/metrics"
	"syscall"
	"testing"
	"time"
)

func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkIdle holds 2,000 connections, both ends of each in this process and the server's in a
// read. One op is the keepalive's 2 s. It reports the process's CPU use and its threads.
func BenchmarkIdle(b *testing.B) {
	for _, t := range transports {
		b.Run("connections=2000/impl="+t.name, func(b *testing.B) {
			address := startServer(b, t, 1)
			for range 2000 {
				connect(b, t, address, 64, 1)
			}
			before := cpuTime()
			for b.Loop() {
				time.Sleep(2 * time.Second)
			}
			b.ReportMetric(100*float64(cpuTime()-before)/float64(b.Elapsed()), "cpu-%")
			threads := []metrics.Sample{{Name: "/sched/threads/total:threads"}}
			metrics.Read(threads)
			b.ReportMetric(float64(threads[0].Value.Uint64()), "threads")
		})
	}
}
