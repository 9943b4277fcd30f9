package sideway

import "github.com/rdma/rdma/sideway/internal/driver"

// When a late acknowledgement arrives in the middle of the answer to a read, Soft-RoCE gives the
// read up and moves the QP to ERR, but completes the read with success and its tail missing
// (check_ack in rxe_comp.c). A read that fits one packet cannot go wrong that way.
//
// So there each longer read is posted as two: first all but its last packet's worth,
// unsignaled, and then the rest. If the first part is given up, the second is flushed, and
// so a success of the second proves both. The caller sees one completion. An unsignaled read
// needs none of this, since whatever follows it is flushed.
//
// The device's send queue is made twice as deep as the one that the caller sees, and the CQ
// grows to hold a flush of both parts.

// smallestPacket is the payload of a packet at the smallest path MTU.
const smallestPacket = 256

// postSplit posts requests that have slots and our ids, and returns how many were taken whole.
func (s *sendSlots) postSplit(wrs []driver.SendWR, sges []driver.SGE) (int, error) {
	parts := s.parts
	parts.WRs, parts.SGEs, parts.Linked = parts.WRs[:0], parts.SGEs[:0], 0
	for i := range wrs {
		wr := &wrs[i]
		own := sges[:wr.NumSGE]
		sges = sges[wr.NumSGE:]
		parts.WRs = append(parts.WRs, *wr)
		parts.SGEs = append(parts.SGEs, own...)
		length := uint32(totalLen(own))
		if wr.Op == driver.OpRead && wr.Flags&driver.Signaled != 0 && length > smallestPacket {
			s.request(uint32(wr.ID)).readLen = length
			splitLastRead(parts, length)
		}
	}
	taken, err := s.device.PostSend(parts)
	posted := 0
	for i := range taken {
		if parts.WRs[i].ID&firstPartBit == 0 {
			posted++
		}
	}
	return posted, err
}

// splitLastRead moves the end of the list's last request, a read of that length, into a request of its own.
func splitLastRead(list *driver.SendList, length uint32) {
	first, lastSGE := &list.WRs[len(list.WRs)-1], &list.SGEs[len(list.SGEs)-1]
	endLen := min((length-1)%smallestPacket+1, lastSGE.Len)

	second := *first
	addr, rkey := first.Remote()
	second.SetRemote(addr+uint64(length-endLen), rkey)
	second.NumSGE = 1
	second.Flags &^= driver.Fence
	first.ID |= firstPartBit
	first.Flags &^= driver.Signaled

	if endLen == lastSGE.Len {
		first.NumSGE--
	} else {
		lastSGE.Len -= endLen
		list.SGEs = append(list.SGEs, driver.SGE{Addr: lastSGE.Addr + uint64(lastSGE.Len), Len: endLen, LKey: lastSGE.LKey})
	}
	list.WRs = append(list.WRs, second)
}

// completeSplit turns the completion of a read's second part into that of the whole read, and
// reports whether it is for the caller.
func (s *sendSlots) completeSplit(r *sendRequest, c *Completion) bool {
	c.raw.Len = r.readLen
	if c.raw.Status == driver.Flushed && !s.flushing.Load() {
		// The first part ended without an error, and yet the QP stopped behind it.
		c.raw.Status = driver.BadResponse
	}
	return !r.reported
}
