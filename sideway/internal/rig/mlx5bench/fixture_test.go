//go:build !rxe && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package mlx5bench_test

import (
	"cmp"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5bench"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
)

const (
	message        = mlx5bench.Message
	windowRequests = 256
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// impl is a way to do a job.
type impl struct {
	name   string
	inC    bool
	direct bool // Go writes the rings itself
	fused  bool // PostAndPoll, in place of Post and then Poll
}

var (
	inC           = impl{name: "c", inC: true}
	provider      = impl{name: "provider"}
	direct        = impl{name: "direct", direct: true}
	providerFused = impl{name: "provider-fused", fused: true}
	directFused   = impl{name: "direct-fused", direct: true, fused: true}
)

// job is work for a fixture. Its zero fields mean one piece and one QP.
type job struct {
	mlx5bench.Shape
	qps int
	srq bool
}

// fixture is QPs that are each their own peer, made through the public API, on a paused NIC.
type fixture struct {
	job
	tb                testing.TB
	mr                *sideway.MR
	sendCQ, receiveCQ *sideway.CQ
	srq               *sideway.SRQ
	qps               []*sideway.QP
	dest              sideway.Destination
	done              []sideway.Completion

	loop   mlx5bench.Loop
	rounds int // in a window
	nextQP int
}

func chooseDataPath(tb testing.TB, how impl) {
	setting := "0"
	if how.direct {
		setting = "1"
	}
	tb.Setenv("SIDEWAY_DIRECT", setting)
}

func openDevice(tb testing.TB, how impl) *sideway.Device {
	mlx5test.Require(tb)
	chooseDataPath(tb, how)
	dev := must(sideway.Open(""))
	tb.Cleanup(func() { require.NoError(tb, dev.Close()) })
	return dev
}

func newFixture(tb testing.TB, j job, how impl) *fixture {
	j.Pieces, j.qps = cmp.Or(j.Pieces, 1), cmp.Or(j.qps, 1)
	f := &fixture{job: j, tb: tb, done: make([]sideway.Completion, j.Batch)}
	f.rounds = (windowRequests + j.Batch - 1) / j.Batch
	f.build(must(openDevice(tb, how).AllocPD()))
	require.Equal(tb, how.direct, f.qps[0].DataPath() == sideway.DirectPath)
	if how.inC {
		f.loop = f.work().InC()
	} else {
		f.loop = f.inGo(how.fused)
	}
	mlx5test.Pause(tb)
	f.showTheNIC()
	return f
}

// build makes rings that hold two windows, since the NIC carries those out only afterwards.
func (f *fixture) build(pd *sideway.PD) {
	entries := 2 * f.rounds * f.Batch
	depth := max(entries/f.job.qps, 16)
	cqs := pd.Device().CQBuilder().Entries(entries).Extended(f.Extended)
	f.sendCQ, f.receiveCQ = must(cqs.Build()), must(cqs.Build())
	f.mr = must(pd.AllocMR(2*mlx5bench.MaxBatch*message, sideway.RemoteWrite|sideway.RemoteRead))

	// A round polls all that it posts, so many QPs cannot overrun the CQ.
	builder := pd.QPBuilder().SendCQ(f.sendCQ).RecvCQ(f.receiveCQ).AllowCQOverrun(true).Extended(f.Extended).
		MaxSendWR(depth).MaxSendSGE(f.Pieces)
	if f.Inline {
		builder = builder.MaxInlineData(message)
	}
	if f.job.srq {
		f.srq = must(pd.SRQBuilder().MaxWR(entries).Build())
		builder = builder.SRQ(f.srq)
	} else {
		builder = builder.MaxRecvWR(depth)
	}
	options := sideway.ConnectOptions{Access: sideway.RemoteWrite | sideway.RemoteRead}
	if f.Operation == mlx5bench.Datagram {
		builder = builder.Transport(qpstate.UD)
		options = sideway.ConnectOptions{}
	}
	for range f.job.qps {
		qp := must(builder.Build())
		address := must(qp.Prepare(options))
		if f.Operation == mlx5bench.Datagram {
			f.dest = must(qp.DestinationOf(address))
		} else {
			require.NoError(f.tb, qp.Connect(address))
		}
		f.qps = append(f.qps, qp)
	}
}

// work is the same job on the same objects, for C.
func (f *fixture) work() mlx5bench.Work {
	w := mlx5bench.Work{
		Shape: f.Shape, SendCQ: must(f.sendCQ.Raw()), ReceiveCQ: must(f.receiveCQ.Raw()),
		Local: uint64(uintptr(unsafe.Pointer(&f.mr.Bytes()[0]))), LKey: uint32(f.mr.LKey()),
		Remote: f.mr.Remote().Addr(), RKey: uint32(f.mr.Remote().Key()),
		DestQP: uint32(f.dest.QPNum), QKey: uint32(f.dest.QKey),
	}
	for _, qp := range f.qps {
		w.QPs = append(w.QPs, must(qp.Raw()))
	}
	if f.srq != nil {
		w.SRQ = must(f.srq.Raw())
	}
	if f.dest.AH != nil {
		w.AH = must(f.dest.AH.Raw())
	}
	return w
}

func (f *fixture) receivesInRound() int {
	if f.Operation == mlx5bench.SendReceive {
		return f.Batch
	}
	return 0
}

// showTheNIC does one real round on each QP, from which the NIC learns what to predict.
func (f *fixture) showTheNIC() {
	for first := 0; first < len(f.qps); first += f.rounds {
		rounds := min(f.rounds, len(f.qps)-first)
		f.loop(first, rounds) // its polls find nothing yet
		require.Equal(f.tb, rounds*f.Batch, mlx5test.Step(f.tb))
		for range rounds {
			require.Equal(f.tb, f.Batch, must(f.sendCQ.Poll(f.done)))
			require.NoError(f.tb, f.done[f.Batch-1].Err())
			require.Equal(f.tb, f.receivesInRound(), must(f.receiveCQ.Poll(f.done)))
		}
	}
}

// window does the rounds of one window, and fails unless every request completed.
func (f *fixture) window() {
	sum := f.loop(f.nextQP, f.rounds)
	f.nextQP = (f.nextQP + f.rounds) % len(f.qps)
	want := f.rounds * (f.Batch + f.receivesInRound()) * (f.Batch + 1) / 2
	if sum != uint64(want) {
		f.tb.Fatalf("the ids add up to %d, not %d", sum, want)
	}
}

// twoWindows has the NIC predict two windows, calls run to do them, and then has the NIC check them.
func (f *fixture) twoWindows(run func()) {
	qps := min(len(f.qps), 2*f.rounds)
	roundsEach := 2 * f.rounds / qps
	for i := range qps {
		qp := f.qps[(f.nextQP+i)%len(f.qps)]
		mlx5test.Predict(f.tb, qp.Num(), roundsEach*f.Batch, roundsEach*f.receivesInRound())
	}
	run()
	require.Equal(f.tb, 2*f.rounds*f.Batch, mlx5test.Step(f.tb))
}
