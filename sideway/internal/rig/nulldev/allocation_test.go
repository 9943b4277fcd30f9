//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/nulldev"
)

func TestEveryBenchmarkedLoopDoesItsWorkWithoutAllocating(t *testing.T) {
	pd := openDevice(t)
	manyQPs := writeJob
	manyQPs.qps = 5
	for name, j := range map[string]job{
		"write": writeJob, "send": sendJob, "datagram": datagramJob, "scatter": scatterJob, "inline": inlineJob, "SRQ": srqJob, "many QPs": manyQPs,
	} {
		for _, j.Extended = range []bool{false, true} {
			for _, j.Batch = range batchSizes {
				for _, impl := range everyImpl {
					if impl == "dynamic" && j.srq {
						continue // that loop posts receives to its QP
					}
					f, run := runner(pd, j, impl)
					label := fmt.Sprintf("%s, %s, batch %d, %s", name, queueNames[j.Extended], j.Batch, impl)
					require.Equal(t, f.want(7), run(7), label)
					require.Zero(t, testing.AllocsPerRun(10, func() { run(7) }), label)
				}
			}
		}
	}
}

func TestTenThousandQPsShareOneCQ(t *testing.T) {
	j := sendJob
	j.qps, j.Batch, j.srq = 10000, 2, true
	f, run := runner(openDevice(t), j, "ours")
	require.Equal(t, f.want(2*j.qps), run(2*j.qps))
}

// requireNoAllocation runs a round that returns how many completions it got.
func requireNoAllocation(t *testing.T, want int, round func() (int, error)) {
	t.Helper()
	require.Zero(t, testing.AllocsPerRun(100, func() {
		if got, err := round(); got != want || err != nil {
			t.Fatalf("%d completions of %d: %v", got, want, err)
		}
	}))
}

func TestNoOtherDataPathAllocates(t *testing.T) {
	for extended, name := range queueNames {
		pd := openDevice(t)
		f := newFixture(pd, job{Shape: nulldev.Shape{Pieces: 3, Inline: true, Extended: extended}})
		batch, receives, done := rcBatch(f.qps[0]), f.qps[0].RecvBatch(), make([]sideway.Completion, 32)
		buf, remote := f.mr.Range(0, 8), f.mr.Remote()

		t.Run(name+"/every operation", func(t *testing.T) {
			window, registered := must(pd.AllocMW()), must(pd.RegisterMR(make([]byte, 64), sideway.LocalWrite))
			requireNoAllocation(t, 11, func() (int, error) {
				for id := range uint64(3) {
					receives.Recv(id, buf).Add(registered.All())
				}
				must(0, receives.Post())
				batch.Write(1, buf, remote).Unsignaled()
				batch.Write(2, registered.Slice(registered.Bytes()[:8]), remote).Imm(7).Inline().Solicited()
				batch.Send(3, buf).Add(registered.Range(0, 8)).Imm(8).Inline()
				batch.Read(4, buf, remote).Add(registered.All())
				batch.FetchAdd(5, buf, remote, 1).Fence()
				batch.CompareSwap(6, buf, remote, 1, 2)
				batch.Bind(7, window, buf, sideway.RemoteWrite)
				batch.Invalidate(8, window.Remote().Key())
				batch.Send(9, sideway.Buffer{}).Invalidate(window.Remote().Key())
				return batch.PostAndPoll(done)
			})
		})
		t.Run(name+"/empty poll", func(t *testing.T) {
			requireNoAllocation(t, 0, func() (int, error) { return f.cq.Poll(done) })
		})
		t.Run(name+"/wait", func(t *testing.T) {
			requireNoAllocation(t, 1, func() (int, error) {
				batch.Write(1, buf, remote)
				must(0, batch.Post())
				return f.cq.Wait(t.Context(), done)
			})
		})
		t.Run(name+"/datagram taken apart", func(t *testing.T) {
			ud := newFixture(pd, job{Shape: nulldev.Shape{Operation: nulldev.Datagram, Extended: extended}})
			sends, receives, landing := udBatch(ud.qps[0]), ud.qps[0].RecvBatch(), ud.mr.Range(0, ah.GRHLen+8)
			copy(landing.Bytes(), []byte{0: 0x60, 6: 0x1b}) // the device moves no data, so this header stays
			requireNoAllocation(t, 8, func() (int, error) {
				receives.Recv(1, landing)
				must(0, receives.Post())
				sends.Send(2, buf, ud.dest)
				must(sends.PostAndPoll(done))
				datagram, err := done[0].Datagram(landing.Bytes())
				return len(datagram.Payload), err
			})
		})
	}
}
