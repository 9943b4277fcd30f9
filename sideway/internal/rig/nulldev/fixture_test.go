//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev_test

import (
	"cmp"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/nulldev"
)

const message = nulldev.Message

// job is work for a fixture. Its zero fields mean one piece and one QP.
type job struct {
	nulldev.Shape
	qps     int
	srq     bool
	dynamic bool // ours: through Batch, not RCBatch or UDBatch
	fused   bool // ours: PostAndPoll
}

// fixture is QPs on one CQ, each its own peer, made through the public API.
type fixture struct {
	job
	pd   *sideway.PD
	mr   *sideway.MR
	cq   *sideway.CQ
	srq  *sideway.SRQ
	qps  []*sideway.QP
	dest sideway.Destination
	done []sideway.Completion
}

func openDevice(tb testing.TB) *sideway.PD {
	dev := must(sideway.Open(nulldev.Name))
	tb.Cleanup(func() { require.NoError(tb, dev.Close()) })
	return must(dev.AllocPD())
}

func newFixture(pd *sideway.PD, j job) *fixture {
	j.Pieces, j.qps = cmp.Or(j.Pieces, 1), cmp.Or(j.qps, 1)
	f := &fixture{job: j, pd: pd, done: make([]sideway.Completion, j.Batch, 2*nulldev.MaxBatch)}
	f.mr = must(pd.AllocMR(2*nulldev.MaxBatch*message, sideway.RemoteWrite|sideway.RemoteRead|sideway.RemoteAtomic|sideway.WindowBind))
	f.cq = must(pd.Device().CQBuilder().Entries(2 * nulldev.MaxBatch).Extended(j.Extended).Build())
	// A round polls all that it posts, so many QPs cannot overrun the CQ.
	builder := pd.QPBuilder().SendCQ(f.cq).RecvCQ(f.cq).AllowCQOverrun(true).Extended(j.Extended).
		MaxSendWR(max(j.Batch, 16)).MaxSendSGE(j.Pieces).MaxInlineData(0)
	if j.Inline {
		builder = builder.MaxInlineData(message)
	}
	if j.srq {
		f.srq = must(pd.SRQBuilder().MaxWR(nulldev.MaxBatch).MaxSGE(j.Pieces).Build())
		builder = builder.SRQ(f.srq)
	} else {
		builder = builder.MaxRecvWR(max(j.Batch, 16)).MaxRecvSGE(j.Pieces)
	}
	switch j.Operation {
	case nulldev.SendReceive:
		f.done = f.done[:2*j.Batch]
	case nulldev.Datagram:
		builder = builder.Transport(qpstate.UD)
	}
	for range j.qps {
		qp := must(builder.Build())
		address := must(qp.Prepare(sideway.ConnectOptions{}))
		if j.Operation == nulldev.Datagram {
			f.dest = must(qp.DestinationOf(address))
		} else {
			must(0, qp.Connect(address))
		}
		f.qps = append(f.qps, qp)
	}
	return f
}

// want is what a Runner returns after some rounds.
func (f *fixture) want(rounds int) uint64 { return uint64(rounds * len(f.done) * (f.Batch + 1) / 2) }

// work is the same job on the same objects, for the baselines.
func (f *fixture) work() nulldev.Work {
	w := nulldev.Work{
		Shape: f.Shape, CQ: must(f.cq.Raw()),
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

// ours is nulldev.Work as a user of package sideway would write it.
func (f *fixture) ours() nulldev.Runner {
	switch {
	case f.dynamic:
		return f.dynamicRunner()
	case f.Operation == nulldev.Datagram:
		return f.datagrams()
	case f.Operation == nulldev.SendReceive:
		return f.sends()
	default:
		return f.writes()
	}
}

func each[T any](qps []*sideway.QP, get func(*sideway.QP) T) []T {
	var all []T
	for _, qp := range qps {
		all = append(all, get(qp))
	}
	return all
}

func rcBatch(qp *sideway.QP) *sideway.RCBatch { return must(sideway.As[sideway.RCRTS](qp)).Batch() }
func udBatch(qp *sideway.QP) *sideway.UDBatch { return must(sideway.As[sideway.UDRTS](qp)).Batch() }

func (f *fixture) recvBatches() []*sideway.RecvBatch {
	if f.srq == nil {
		return each(f.qps, (*sideway.QP).RecvBatch)
	}
	shared := f.srq.RecvBatch()
	return each(f.qps, func(*sideway.QP) *sideway.RecvBatch { return shared })
}

func (f *fixture) next(q int) int {
	if q++; q == len(f.qps) {
		return 0
	}
	return q
}

// tally takes a poll's results, and returns the sum of the ids, or 0 after a failure.
func (f *fixture) tally(polled int, err error) (sum uint64) {
	if err != nil || polled != len(f.done) {
		return 0
	}
	for i := range f.done {
		c := &f.done[i]
		if c.Status() != sideway.StatusSuccess {
			return 0
		}
		sum += c.ID
	}
	return sum
}

func (f *fixture) writes() nulldev.Runner {
	batches, mr, remote := each(f.qps, rcBatch), f.mr, f.mr.Remote()
	return func(rounds int) (sum uint64) {
		for q := 0; rounds > 0; q, rounds = f.next(q), rounds-1 {
			batch := batches[q]
			switch count := f.Batch; {
			case f.Inline:
				for id := 1; id <= count; id++ {
					batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, message)).Inline()
				}
			case f.Pieces > 1:
				for id := 1; id <= count; id++ {
					request := batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, f.Pieces*message))
					for piece := 1; piece < f.Pieces; piece++ {
						request.Add(mr.Range((id+piece)*message, message))
					}
				}
			default:
				addWrites(batch, count, mr, remote)
			}
			if f.fused {
				sum += f.tally(batch.PostAndPoll(f.done))
			} else if batch.Post() == nil {
				sum += f.tally(f.cq.Poll(f.done))
			}
		}
		return sum
	}
}

// addWrites stands alone, as its twin in C does: inside a runner, each request would reload all
// the runner's variables.
//
//go:noinline
func addWrites(batch *sideway.RCBatch, count int, mr *sideway.MR, remote sideway.RemoteBuffer) {
	for id := 1; id <= count; id++ {
		batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, message))
	}
}

func (f *fixture) receive(batch *sideway.RecvBatch) bool {
	for id, count, mr := 1, f.Batch, f.mr; id <= count; id++ {
		batch.Recv(uint64(id), mr.Range(id*message, message))
	}
	return batch.Post() == nil
}

func (f *fixture) sends() nulldev.Runner {
	batches, receives, mr := each(f.qps, rcBatch), f.recvBatches(), f.mr
	return func(rounds int) (sum uint64) {
		for q := 0; rounds > 0 && f.receive(receives[q]); q, rounds = f.next(q), rounds-1 {
			batch := batches[q]
			for id, count := 1, f.Batch; id <= count; id++ {
				batch.Send(uint64(id), mr.Range(id*message, message))
			}
			if f.fused {
				sum += f.tally(batch.PostAndPoll(f.done))
			} else if batch.Post() == nil {
				sum += f.tally(f.cq.Poll(f.done))
			}
		}
		return sum
	}
}

func (f *fixture) datagrams() nulldev.Runner {
	batch, mr, dest := udBatch(f.qps[0]), f.mr, f.dest
	return func(rounds int) (sum uint64) {
		for range rounds {
			for id, count := 1, f.Batch; id <= count; id++ {
				batch.Send(uint64(id), mr.Range(id*message, message), dest)
			}
			if f.fused {
				sum += f.tally(batch.PostAndPoll(f.done))
			} else if batch.Post() == nil {
				sum += f.tally(f.cq.Poll(f.done))
			}
		}
		return sum
	}
}

func (f *fixture) dynamicRunner() nulldev.Runner {
	batch, receives, mr, remote, dest := f.qps[0].Batch(), f.qps[0].RecvBatch(), f.mr, f.mr.Remote(), f.dest
	return func(rounds int) (sum uint64) {
		for range rounds {
			switch count := f.Batch; f.Operation {
			case nulldev.Write:
				for id := 1; id <= count; id++ {
					batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, message))
				}
			case nulldev.SendReceive:
				f.receive(receives) // a failure shows in the sends
				for id := 1; id <= count; id++ {
					batch.Send(uint64(id), mr.Range(id*message, message))
				}
			case nulldev.Datagram:
				for id := 1; id <= count; id++ {
					batch.SendTo(uint64(id), mr.Range(id*message, message), dest)
				}
			}
			if batch.Post() == nil {
				sum += f.tally(f.cq.Poll(f.done))
			}
		}
		return sum
	}
}
