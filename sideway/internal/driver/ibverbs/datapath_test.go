//go:build (rxe || model) && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"encoding/binary"
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func TestListsOfUnequalPiecesArriveWhole(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC} {
			qp := r.looped(r.qpConfig(transport))
			pieces := []driver.SGE{r.sge(100, 5), r.sge(300, 41), r.sge(0, 17)}
			whole := slices.Concat(r.memory[100:105], r.memory[300:341], r.memory[:17])
			for count, length := range []int{0, 5, 46, 63} {
				for _, inline := range []driver.SendFlags{0, driver.Inline} {
					clear(r.memory[secondHalf:])
					r.receive(qp, 1, r.sge(secondHalf+100, 3), r.sge(secondHalf+200, 100))
					write, send := r.request(2, driver.OpWrite, 1), r.request(3, driver.OpSend, count)
					write.Flags |= inline
					send.Flags |= inline
					r.post(qp, append([]driver.SGE{r.sge(500, 9)}, pieces[:count]...), write, send)

					require.EqualValues(t, length, r.succeeded(3)[1].Len)
					got := slices.Concat(r.memory[secondHalf+100:][:3], r.memory[secondHalf+200:][:100])
					require.Equal(t, slices.Concat(whole[:length], make([]byte, 103-length)), got)
					require.Equal(t, r.memory[500:509], r.memory[secondHalf:][:9])
				}
			}
		}
	})
}

func TestImmediatesReadsAndAtomicsWork(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		qp := r.looped(r.qpConfig(qpstate.RC))
		r.receive(qp, 10)
		r.receive(qp, 11, r.sge(secondHalf+64, 64))
		write, send := r.request(1, driver.OpWriteImm, 1), r.request(2, driver.OpSendImm, 1)
		write.Imm, send.Imm = 0x01020304, 0x05060708
		r.post(qp, []driver.SGE{r.sge(0, 32), r.sge(32, 8), r.sge(secondHalf+200, 32)}, write, send, r.request(3, driver.OpRead, 1))
		done := r.succeeded(5)
		for id, op := range map[uint64]driver.CompletionOp{1: driver.DoneWrite, 2: driver.DoneSend, 3: driver.DoneRead, 10: driver.DoneRecvWriteImm, 11: driver.DoneRecv} {
			require.Equal(t, op, done[id].Op)
			require.EqualValues(t, qp.Num(), done[id].QPNum)
		}
		require.Equal(t, []uint32{write.Imm, send.Imm}, []uint32{done[10].Imm, done[11].Imm})
		require.NotZero(t, done[10].Flags&done[11].Flags&driver.HasImm)
		require.Equal(t, r.memory[:32], r.memory[secondHalf+200:][:32])

		const counter = secondHalf + 1024
		add, swap := r.request(4, driver.OpFetchAdd, 1), r.request(5, driver.OpCompareSwap, 1)
		add.SetAtomic(r.addr(counter), r.mr.RKey(), 7, 0)
		swap.SetAtomic(r.addr(counter), r.mr.RKey(), 7, 99)
		r.post(qp, []driver.SGE{r.sge(0, 8), r.sge(8, 8)}, add, swap)
		r.succeeded(2)
		for offset, want := range map[int]uint64{0: 0, 8: 7, counter: 99} {
			require.Equal(t, want, binary.LittleEndian.Uint64(r.memory[offset:]))
		}
	})
}

func TestDatagramsNameTheirSenderAndReachAGroup(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		from, to := r.looped(r.qpConfig(qpstate.UD)), r.looped(r.qpConfig(qpstate.UD))
		handle := own(t, func() (driver.AH, error) { return r.pd.CreateAH(r.address) })
		r.receive(to, 1, r.sge(secondHalf, 140))
		send := r.request(2, driver.OpSend, 1)
		send.SetDestination(handle.Handle(), uint32(to.Num()), rigQKey)
		r.post(from, []driver.SGE{r.sge(0, 100)}, send)
		got := r.succeeded(2)[1]
		require.EqualValues(t, from.Num(), got.SourceQPNum)
		require.NotZero(t, got.Flags&driver.HasGRH)
		require.Equal(t, r.memory[:100], r.memory[secondHalf+40:][:100])

		group, lid := gid.MustParse("239.1.2.3"), ah.LID(0)
		if testbed.InfiniBand() {
			group, lid = gid.MustParse("ff12:401b:ffff::1"), 0xc001
		}
		require.NoError(t, to.AttachMulticast(group, lid))
		require.Equal(t, syscall.EBUSY, to.Close(), "the kernel holds the membership")
		require.NoError(t, to.DetachMulticast(group, lid))
	})
}

func TestEveryCompletionComesOnceAsTheCQRunsDryAndWraps(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		r.cq = r.newCQ(15)
		qp := r.looped(r.qpConfig(qpstate.RC))
		next := uint64(0)
		for round := range 40 {
			var wrs []driver.SendWR
			for i := range round%7 + 1 {
				wrs = append(wrs, r.request(next+uint64(i), driver.OpWrite, 0))
			}
			done := make([]driver.Completion, 16)
			posted, polled, err := qp.PostSendAndPoll(&driver.SendList{WRs: wrs}, done)
			require.NoError(t, err)
			require.Len(t, wrs, posted)
			for _, c := range append(done[:polled], r.poll(posted-polled)...) {
				require.Equal(t, next, c.ID)
				next++
			}
		}
	})
}

func TestFullQueueTakesWhatFitsWhereverItsRingStands(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		qp := r.looped(r.qpConfig(qpstate.RC))
		depth := qp.Capacity().MaxSendWR
		for range depth + 2 {
			// One too many must not overwrite the oldest.
			for _, count := range []int{depth, depth + 1, 2} {
				var wrs []driver.SendWR
				for i := range count {
					wrs = append(wrs, r.request(uint64(i), driver.OpWrite, 0))
				}
				posted, err := qp.PostSend(&driver.SendList{WRs: wrs})
				require.Equal(t, count > depth, errors.Is(err, syscall.ENOMEM), "%v", err)
				require.Equal(t, min(count, depth), posted)
				r.succeeded(posted)
			}
			r.post(qp, nil, r.request(0, driver.OpWrite, 0)) // an odd number in all, to visit every place
			r.succeeded(1)
		}
		posted, err := qp.PostRecv(&driver.RecvList{WRs: make([]driver.RecvWR, 40)})
		require.Equal(t, syscall.ENOMEM, err)
		require.Equal(t, qp.Capacity().MaxRecvWR, posted)
	})
}

func TestWindowIsBoundTwiceInOneBatch(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		qp := r.looped(r.qpConfig(qpstate.RC))
		window := own(t, r.pd.AllocMW)
		key := func(n uint32) uint32 { return window.RKey()&^0xff | (window.RKey()+n)&0xff }
		bind := func(n uint32) driver.SendWR {
			wr := r.request(uint64(n), driver.OpBind, 0)
			wr.Bind = driver.Bind{MW: window.Handle(), RKey: key(n), MR: r.mr.Handle(), Addr: r.addr(secondHalf), Len: 64, Access: uint32(qpstate.RemoteWrite)}
			wr.SetBindKeys(key(n-1), r.mr.LKey())
			return wr
		}
		invalidate, write := r.request(10, driver.OpLocalInvalidate, 0), r.request(11, driver.OpWrite, 1)
		invalidate.Imm = key(1)
		write.SetRemote(r.addr(secondHalf), key(2))
		r.post(qp, []driver.SGE{r.sge(0, 64)}, bind(1), invalidate, bind(2), write)
		require.Equal(t, driver.DoneBind, r.succeeded(4)[2].Op)
		require.Equal(t, r.memory[:64], r.memory[secondHalf:][:64])

		r.receive(qp, 12)
		send := r.request(13, driver.OpSendInvalidate, 0)
		send.Imm = key(2)
		r.post(qp, nil, send)
		got := r.succeeded(2)[12]
		require.Equal(t, key(2), got.Imm)
		require.NotZero(t, got.Flags&driver.HasInvalidated)

		r.post(qp, nil, bind(3))
		r.succeeded(1)
		invalidate.Imm = key(3)
		r.post(qp, nil, invalidate)
		r.succeeded(1)
		write.SetRemote(r.addr(secondHalf), key(3))
		r.post(qp, []driver.SGE{r.sge(0, 64)}, write)
		failed := r.poll(1)[0]
		// The QP is its own peer, and on 6.12 the responder fails it before the refusal arrives.
		require.Contains(t, []driver.Status{driver.RemoteAccessError, driver.Flushed}, failed.Status)
		require.EqualValues(t, 11, failed.ID)
		require.EqualValues(t, qp.Num(), failed.QPNum)
	})
}
