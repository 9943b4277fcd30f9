//go:build !rxe && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package mlx5bench_test

import (
	"fmt"
	"testing"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
)

func TestEveryBenchmarkedLoopDoesItsWorkWithoutAllocating(t *testing.T) {
	mlx5test.Require(t)
	check := func(name string, j job, how impl) {
		t.Run(fmt.Sprintf("%s/queue=%s/batch=%d/impl=%s", name, queueNames[j.Extended], j.Batch, how.name), func(t *testing.T) {
			alloctest.RequireZero(t, newFixture(t, j, how).allocations())
		})
	}
	jobs := map[string]job{
		"write": writeJob, "read": readJob, "send": sendJob, "datagram": datagramJob,
		"scatter": scatterJob, "inline": inlineJob, "SRQ": srqJob,
	}
	for name, j := range jobs {
		for _, j.Extended = range []bool{false, true} {
			j.Batch = 3
			for _, how := range mainImpls {
				check(name, j, how)
			}
		}
	}
	single, many := writeJob, writeJob
	single.Batch = 1
	many.Batch, many.qps = 16, 50
	check("write", single, providerFused)
	check("write", single, directFused)
	for _, how := range mainImpls {
		check("many QPs", many, how)
	}
}
