//go:build !rxe && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package mlx5bench_test

import (
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5bench"
)

// inGo is mlx5bench.Work as a user of package sideway would write it.
func (f *fixture) inGo(fused bool) mlx5bench.Loop {
	switch {
	case f.Operation == mlx5bench.Datagram:
		return f.datagrams()
	case f.Operation == mlx5bench.SendReceive:
		return f.sends()
	case f.Operation == mlx5bench.Read:
		return f.oneSided(addReads)
	case f.Inline:
		return f.oneSided(addInlineWrites)
	case f.Pieces == 3:
		return f.oneSided(addWritesOfThreePieces)
	case fused:
		return f.fusedWrites()
	default:
		return f.writes()
	}
}

func (f *fixture) rcBatches() []*sideway.RCBatch {
	var batches []*sideway.RCBatch
	for _, qp := range f.qps {
		batches = append(batches, must(sideway.As[sideway.RCRTS](qp)).Batch())
	}
	return batches
}

// tally returns the sum of the ids of the completions that succeeded.
func tally(done []sideway.Completion) (sum uint64) {
	for i := range done {
		if done[i].Status() != sideway.StatusSuccess {
			break
		}
		sum += done[i].ID
	}
	return sum
}

func following(qp, count int) int {
	if qp+1 == count {
		return 0
	}
	return qp + 1
}

func addWrites(batch *sideway.RCBatch, count int, mr *sideway.MR, remote sideway.RemoteBuffer) {
	for id := 1; id <= count; id++ {
		batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, message))
	}
}

func addReads(batch *sideway.RCBatch, count int, mr *sideway.MR, remote sideway.RemoteBuffer) {
	for id := 1; id <= count; id++ {
		batch.Read(uint64(id), mr.Range(id*message, message), remote.Range(id*message, message))
	}
}

func addInlineWrites(batch *sideway.RCBatch, count int, mr *sideway.MR, remote sideway.RemoteBuffer) {
	for id := 1; id <= count; id++ {
		batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, message)).Inline()
	}
}

func addWritesOfThreePieces(batch *sideway.RCBatch, count int, mr *sideway.MR, remote sideway.RemoteBuffer) {
	for id := 1; id <= count; id++ {
		batch.Write(uint64(id), mr.Range(id*message, message), remote.Range(id*message, 3*message)).
			Add(mr.Range((id+1)*message, message)).
			Add(mr.Range((id+2)*message, message))
	}
}

// writes is oneSided(addWrites) without the indirect call, which shows in a batch of one.
func (f *fixture) writes() mlx5bench.Loop {
	batches, remote := f.rcBatches(), f.mr.Remote()
	return func(qp, rounds int) (sum uint64) {
		for range rounds {
			addWrites(batches[qp], f.Batch, f.mr, remote)
			if batches[qp].Post() != nil {
				return 0
			}
			polled, err := f.sendCQ.Poll(f.done)
			if err != nil {
				return 0
			}
			sum += tally(f.done[:polled])
			qp = following(qp, len(batches))
		}
		return sum
	}
}

func (f *fixture) fusedWrites() mlx5bench.Loop {
	batches, remote := f.rcBatches(), f.mr.Remote()
	return func(qp, rounds int) (sum uint64) {
		for range rounds {
			addWrites(batches[qp], f.Batch, f.mr, remote)
			polled, err := batches[qp].PostAndPoll(f.done)
			if err != nil {
				return 0
			}
			sum += tally(f.done[:polled])
			qp = following(qp, len(batches))
		}
		return sum
	}
}

// poll returns the tally of one poll, or 0 after a failure.
func (f *fixture) poll(cq *sideway.CQ) uint64 {
	polled, err := cq.Poll(f.done)
	if err != nil {
		return 0
	}
	return tally(f.done[:polled])
}

func (f *fixture) oneSided(add func(*sideway.RCBatch, int, *sideway.MR, sideway.RemoteBuffer)) mlx5bench.Loop {
	batch, remote := f.rcBatches()[0], f.mr.Remote()
	return func(_, rounds int) (sum uint64) {
		for range rounds {
			add(batch, f.Batch, f.mr, remote)
			if batch.Post() != nil {
				return 0
			}
			sum += f.poll(f.sendCQ)
		}
		return sum
	}
}

func (f *fixture) sends() mlx5bench.Loop {
	batch, mr, count := f.rcBatches()[0], f.mr, f.Batch
	var receives *sideway.RecvBatch
	if f.srq != nil {
		receives = f.srq.RecvBatch()
	} else {
		receives = f.qps[0].RecvBatch()
	}
	return func(_, rounds int) (sum uint64) {
		for range rounds {
			for id := 1; id <= count; id++ {
				receives.Recv(uint64(id), mr.Range(id*message, message))
			}
			for id := 1; id <= count; id++ {
				batch.Send(uint64(id), mr.Range(id*message, message))
			}
			if receives.Post() != nil || batch.Post() != nil {
				return 0
			}
			sum += f.poll(f.sendCQ) + f.poll(f.receiveCQ)
		}
		return sum
	}
}

func (f *fixture) datagrams() mlx5bench.Loop {
	batch, mr, count, dest := must(sideway.As[sideway.UDRTS](f.qps[0])).Batch(), f.mr, f.Batch, f.dest
	return func(_, rounds int) (sum uint64) {
		for range rounds {
			for id := 1; id <= count; id++ {
				batch.Send(uint64(id), mr.Range(id*message, message), dest)
			}
			if batch.Post() != nil {
				return 0
			}
			sum += f.poll(f.sendCQ)
		}
		return sum
	}
}
