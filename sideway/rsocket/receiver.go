package rsocket

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/rdma/rdma/sideway"
)

// receiver is the state of the stream from the peer. Its positions count bytes from the start of
// the stream, and keep this order:
//
//	consumed ≤ received ≤ offered() ≤ consumed + len(ring)
//
// The fields that are not atomic need the connection's lock.
type receiver struct {
	ring []byte
	mr   *sideway.MR

	consumed      atomic.Uint64 // what the reader has taken; it advances this without the lock
	received      atomic.Uint64 // what the peer's data messages have announced
	halvesOffered uint64
	eof           bool // the peer has ended its stream

	slotCopy   [slotSize]byte // the slot that is being parsed, where the peer cannot change it
	peerSlots  sideway.RemoteBuffer
	credits    int    // how many data messages the peer may send after a grant
	messages   uint16 // the data messages received, modulo 2^16
	uncredited int    // the data messages received since our last grant

	usedReceives int // the receives that have to be posted again
	repostBatch  int // how many of those are worth a post of their own
}

func (r *receiver) init(mr *sideway.MR, ringSize, receives int) {
	r.mr = mr
	r.ring = mr.Bytes()[:ringSize:ringSize]
	r.halvesOffered = 1 // by the hello
	// An eighth of the receives is not granted. It is for the peer's credit and control messages,
	// and covers the used receives that wait to make a batch.
	r.credits = receives - receives/8
	r.repostBatch = max(receives/16, 1)
	r.usedReceives = receives
}

func alignToSlot(offset int) int { return (offset + slotSize - 1) / slotSize * slotSize }

// slotsAt returns the offset of our slots in the MR.
func (r *receiver) slotsAt() int { return alignToSlot(len(r.ring)) }

// takeSlot copies and clears a slot of ours, if the peer has filled it. The write of a later
// message may be landing just now. A device writes each aligned 8 bytes at once, so the slot is
// filled when neither of its two words is zero.
func (r *receiver) takeSlot(i int) (slot []byte, filled bool) {
	shared := r.mr.Bytes()[r.slotsAt()+i*slotSize:][:slotSize]
	r.slotCopy = [slotSize]byte(shared)
	slot = r.slotCopy[:]
	if binary.NativeEndian.Uint64(slot[:8]) == 0 || binary.NativeEndian.Uint64(slot[8:]) == 0 {
		return slot, false
	}
	clear(shared)
	return slot, true
}

func (r *receiver) halfSize() uint64 { return uint64(len(r.ring) / slotCount) }

func (r *receiver) half(i int) sideway.RemoteBuffer {
	size := int(r.halfSize())
	return r.mr.Remote().Range(i*size, size)
}

// offered returns the position up to which the peer may write.
func (r *receiver) offered() uint64 { return r.halvesOffered * r.halfSize() }

// halfIsFree reports whether the reader has emptied a half that is not on offer.
func (r *receiver) halfIsFree() bool { return r.offered() <= r.consumed.Load()+r.halfSize() }

// offerHalf counts the free half as offered. It returns that half, and the peer's slot for the offer.
func (r *receiver) offerHalf() (half int, slot sideway.RemoteBuffer) {
	n := r.halvesOffered
	r.halvesOffered++
	index := n % uint64(r.peerSlots.Len()/slotSize)
	return int(n % slotCount), r.peerSlots.Range(int(index)*slotSize, slotSize)
}

// onData takes a data message, which says that the peer has written that many bytes.
func (r *receiver) onData(written int) error {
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

// unread returns the next bytes for the reader, from one half of the ring. The slice's capacity
// reaches to the end of that half. It needs no lock.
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
