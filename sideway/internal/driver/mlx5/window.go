package mlx5

import (
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// A window is bound and invalidated by a UMR request. Its first block holds the control segment
// and a struct mlx5_wqe_umr_ctrl_seg, which says what to change. The second is a struct
// mlx5_wqe_mkey_context_seg with the new values. A bind has a third, with one struct
// mlx5_wqe_umr_klm_seg that names the memory.

// writeUMR writes the UMR control segment, and clears the rest of a WQE of that many blocks.
// Like the functions below, it takes and returns segment numbers.
func (q *SendQueue) writeUMR(start, blocks uint32, flags uint8, listSegments uint16, changes uint64) (end uint32) {
	end = start + blocks*segmentsPerBlock
	for n := start + 2; n != end; n++ {
		*q.segment(n) = segment{}
	}
	flags |= umrInline | umrTranslationOffset
	changes |= umrSetsFree | umrSetsKey | umrSetsQPNum
	q.segment(start+1).set(uint64(flags)<<56|uint64(listSegments)<<16, changes)
	return end
}

func (q *SendQueue) writeInvalidate(start uint32) (end uint32) {
	const noQP = 0xffffff
	end = q.writeUMR(start, 2, umrCheckQPNum, 0, 0)
	q.segment(start+segmentsPerBlock).set(keyFree<<56|noQP<<8, 0)
	return end
}

func (q *SendQueue) writeBind(wr *driver.SendWR, start uint32) (end uint32) {
	const changes = umrSetsLength | umrSetsStart | umrSetsLocalWrite | umrSetsRemoteRead | umrSetsRemoteWrite | umrSetsAtomic
	end = q.writeUMR(start, 3, umrCheckFree, segmentsPerBlock, changes)

	bind := &wr.Bind
	access := qpstate.Access(bind.Access)
	seenAt := bind.Addr // the address by which the peer names the window
	if access&qpstate.ZeroBased != 0 {
		seenAt = 0
	}
	key := start + segmentsPerBlock
	q.segment(key).set(keyRights(access)<<40|uint64(q.num<<8|bind.RKey&0xff), 0)
	q.segment(key+1).set(seenAt, bind.Len)

	_, lkey := wr.BindKeys()
	q.segment(key+segmentsPerBlock).set(bind.Len<<32|uint64(lkey), bind.Addr)
	return end
}

func keyRights(access qpstate.Access) (rights uint64) {
	if access&qpstate.RemoteRead != 0 {
		rights |= keyRemoteRead
	}
	if access&qpstate.RemoteWrite != 0 {
		rights |= keyRemoteWrite
	}
	if access&qpstate.RemoteAtomic != 0 {
		rights |= keyAtomic
	}
	return rights
}
