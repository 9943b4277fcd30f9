package sideway_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// Descriptors keep their links between posts, so each round may meet those of any earlier shape.
func TestReusedBatchesCarryEachShapeRight(t *testing.T) {
	const piece, mostPieces, stride = 16, 3, 128
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		random := rand.New(rand.NewPCG(1, 2))
		sends, recvs := a.qp.Batch(), b.qp.RecvBatch()
		for round := range 200 {
			if round%25 == 0 { // so that they grow again
				sends, recvs = a.qp.Batch(), b.qp.RecvBatch()
			}
			pieces := make([]int, 1+random.IntN(4+round%25))
			for i := range pieces {
				pieces[i] = 1
			}
			if random.IntN(3) == 0 {
				pieces[random.IntN(len(pieces))] = random.IntN(mostPieces + 1)
			}
			a.fill(0, len(pieces)*stride)
			// The pieces lie apart, at the same offsets on both sides.
			at := func(e *side, i, p int) sideway.Buffer {
				return e.mr.Range(i*stride+2*p*piece, min(pieces[i], 1)*piece)
			}
			for i, count := range pieces {
				send, recv := sends.Send(uint64(i), at(a, i, 0)), recvs.Recv(uint64(i), at(b, i, 0))
				for p := 1; p < count; p++ {
					send.Add(at(a, i, p))
					recv.Add(at(b, i, p))
				}
			}
			if random.IntN(8) == 0 {
				sends.Discard()
				recvs.Discard()
				continue
			}
			require.NoError(t, recvs.Post())
			require.NoError(t, sends.Post())
			for i, count := range pieces {
				a.sent(uint64(i), sideway.OpSend)
				got := b.received(uint64(i))
				require.Equal(t, count*piece, got.Len(), "round %d, request %d", round, i)
				for p := range count {
					require.Equal(t, at(a, i, p).Bytes(), at(b, i, p).Bytes(), "round %d, request %d", round, i)
				}
			}
		}
	})
}
