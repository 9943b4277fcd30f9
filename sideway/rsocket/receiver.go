package rsocket

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// receiver is the state of the stream from the peer. Positions count bytes from its start:
// consumed ≤ received ≤ offered ≤ consumed + len(ring).
type receiver struct {
	ring []byte
	mr   *sideway.MR // the ring, then our slots

	consumed atomic.Uint64 // moved by the reader, without the lock
	received atomic.Uint64
	halves   uint64 // offered so far
	eof      bool

	slot       [slotSize]byte // a copy of ours, which the peer cannot change
	peerSlots  sideway.RemoteBuffer
	credits    int    // data messages that the peer may send ahead
	messages   uint16 // that it has sent
	uncredited int    // of those, since the last grant

	words     *words // on iWARP, where receives have buffers
	recvs     *sideway.RecvBatch
	spent     int // receives to be posted again
	batchSize int
}

func (r *receiver) init(l *engine.Conn, size, depth int) (err error) {
	size += size % slotCount
	r.mr, err = register(l, alignSlots(size)+slotCount*slotSize, sideway.RemoteWrite)
	if err != nil {
		return err
	}
	r.ring, r.halves = r.mr.Bytes()[:size:size], 1
	// What is not granted is for control messages, and for receives that wait to make a batch.
	r.credits, r.batchSize = depth-depth/8, max(depth/16, 1)
	r.recvs, r.spent = l.QP().RecvBatch(), depth
	return r.repost(1)
}

func alignSlots(offset int) int { return (offset + slotSize - 1) / slotSize * slotSize }

func (r *receiver) slotsAt() int { return alignSlots(len(r.ring)) }

// takeSlot empties a slot of ours if the peer has filled it. The write of a later message may be
// landing just now. A device writes each aligned half whole, so the slot is filled once both are.
func (r *receiver) takeSlot(i int) (slot []byte, filled bool) {
	place := r.mr.Bytes()[r.slotsAt()+i*slotSize:][:slotSize]
	r.slot = [slotSize]byte(place)
	slot = r.slot[:]
	if binary.NativeEndian.Uint64(slot[:8]) == 0 || binary.NativeEndian.Uint64(slot[8:]) == 0 {
		return slot, false
	}
	clear(place)
	return slot, true
}

// repost posts the spent receives again, if there are at least so many. They need no buffer
// for the data: the peer's writes bring their own place.
func (r *receiver) repost(least int) error {
	if r.spent < least {
		return nil
	}
	for ; r.spent > 0; r.spent-- {
		var buf sideway.Buffer
		if r.words != nil {
			buf = r.words.nextReceive()
		}
		r.recvs.Recv(recvID, buf)
	}
	return r.recvs.Post()
}

func (r *receiver) halfSize() uint64 { return uint64(len(r.ring) / slotCount) }

func (r *receiver) half(i int) sideway.RemoteBuffer {
	size := int(r.halfSize())
	return r.mr.Remote().Range(i*size, size)
}

func (r *receiver) offered() uint64 { return r.halves * r.halfSize() }

func (r *receiver) halfIsFree() bool { return r.offered() <= r.consumed.Load()+r.halfSize() }

// offerHalf returns the half that is free, and the peer's slot for it.
func (r *receiver) offerHalf() (half int, slot sideway.RemoteBuffer) {
	n := r.halves
	r.halves++
	place := n % uint64(r.peerSlots.Len()/slotSize)
	return int(n % slotCount), r.peerSlots.Range(int(place)*slotSize, slotSize)
}

// arrived takes a data message.
func (r *receiver) arrived(written int) error {
	room := r.offered() - r.received.Load()
	switch {
	case r.eof:
		return violation("it sent data after the end of its stream")
	case uint64(written) > room:
		return violation("it wrote %d bytes, where it had room for %d", written, room)
	}
	r.received.Add(uint64(written))
	r.messages++
	r.uncredited++
	return nil
}

// unread returns the bytes that are next, up to the end of their half. It needs no lock.
func (r *receiver) unread() []byte {
	from := r.consumed.Load()
	count := r.received.Load() - from
	start := from % uint64(len(r.ring))
	end := r.halfSize()
	if start >= end {
		end = uint64(len(r.ring))
	}
	return r.ring[start:min(start+count, end):end]
}
