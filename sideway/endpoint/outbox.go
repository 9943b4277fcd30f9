package endpoint

import (
	"cmp"
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/rdma/rdma/sideway"
)

// outbox is what waits for room in a frame, and the large messages that the peer may read.
type outbox struct {
	sends   taskList
	notices taskList // reads and writes whose data is on its way, or there
	revokes taskList // sends whose window is still bound

	copied uint64 // messages, ever

	offers   [maxOffers]*task
	used     slotSet // of offers
	withdraw slotSet // of ours, to be asked back
	taken    slotSet // of the peer's, to be answered
	dropped  slotSet
}

// slotSet is a set of offers' slots.
type slotSet uint64

func (s *slotSet) add(slot int)      { *s |= 1 << slot }
func (s *slotSet) remove(slot int)   { *s &^= 1 << slot }
func (s *slotSet) has(slot int) bool { return *s&(1<<slot) != 0 }

func (out *outbox) holdsAny() bool {
	return out.sends.head != nil || out.notices.head != nil || out.revokes.head != nil || out.withdraw|out.taken|out.dropped != 0
}

func (e *Endpoint) controlWaits() bool {
	out := &e.out
	return out.withdraw|out.taken|out.dropped != 0 || out.notices.head != nil && e.tx.credits.notices > 0
}

// putControl puts the control records that wait, and reports whether all found room.
func (e *Endpoint) putControl() bool {
	out := &e.out
	return e.putSlots(recordTaken, &out.taken) && e.putSlots(recordDropped, &out.dropped) &&
		e.putSlots(recordWithdraw, &out.withdraw) && e.putNotices()
}

func (e *Endpoint) putSlots(t recordType, slots *slotSet) bool {
	for *slots != 0 {
		body, ok := e.putRecord(t, 1)
		if !ok {
			return false
		}
		slot := bits.TrailingZeros64(uint64(*slots))
		body[0] = byte(slot)
		slots.remove(slot)
	}
	return true
}

func (e *Endpoint) putNotices() bool {
	for list := &e.out.notices; list.head != nil; {
		t := list.head
		if e.tx.credits.notices == 0 {
			if !e.exit.forsaken() {
				break
			}
			e.fail(t, ErrShutdown)
			continue
		}
		body, ok := e.putRecord(recordNotice, noticeLen)
		if !ok {
			return false
		}
		binary.BigEndian.PutUint64(body, t.notice)
		e.tx.credits.notices--
		t.notifies = false
		e.settle(list.pop())
	}
	return true
}

func (e *Endpoint) putMessages() {
	for sends := &e.out.sends; sends.head != nil && e.rma.hasPosted(sends.head.afterWrite); {
		t := sends.head
		if t.size > e.eagerLimit && !e.putOffer(t) || t.size <= e.eagerLimit && !e.putMessage(t.bytes) {
			return
		}
		e.settle(sends.pop())
	}
}

// putMessage puts a small message whole, if there is room.
func (e *Endpoint) putMessage(p []byte) bool {
	body, ok := e.putRecord(recordMessage, len(p))
	if ok {
		copy(body, p)
		e.out.copied++
	}
	return ok
}

// putOffer opens a large message to the peer, under a key of its own, if there is room.
func (e *Endpoint) putOffer(t *task) bool {
	out, q := &e.out, &e.sq
	if out.used == math.MaxUint64 || t.busy {
		return false
	}
	if t.temp == nil && t.window == nil && !e.lendWindow(t) {
		e.askRegistrar(t)
		return false
	}
	// Making room in a frame may take a request too.
	if !e.hasRoomForOffer() || t.window != nil && q.dataRoom() <= 0 {
		return false
	}
	var from sideway.RemoteBuffer
	if t.window != nil {
		q.track(q.batch.Bind(q.nextID(), t.window, t.buffer, sideway.RemoteRead), request{}, false)
		t.bound, from = true, t.window.Remote()
	} else {
		from = t.temp.Remote()
	}
	t.slot, t.offered = bits.TrailingZeros64(^uint64(out.used)), true
	t.copiedBefore = out.copied
	out.offers[t.slot] = t
	out.used.add(t.slot)
	body, _ := e.putRecord(recordOffer, offerLen)
	_, _ = from.AppendBinary(append(body[:0], byte(t.slot))) // fails only for a wrong range
	return true
}

func (e *Endpoint) hasRoomForOffer() bool {
	const size = recordHeaderLen + offerLen
	return e.tx.credits.bytes >= size && e.reserve(size)
}

// answered takes the peer's last word on an offer.
func (e *Endpoint) answered(slot int, taken bool) error {
	out := &e.out
	t := out.offers[slot]
	if t == nil || !taken && t.canceled == nil && !e.exit.forsaken() {
		return protocolErrorf("the peer answers for slot %d, which has no such offer", slot)
	}
	if !taken && e.exit.peerEnded && out.copied > t.copiedBefore {
		e.exit.loss = errDropped
	}
	out.offers[slot] = nil
	out.used.remove(slot)
	out.withdraw.remove(slot)
	if t.offered, t.decided = false, true; !taken {
		t.err = cmp.Or(t.canceled, ErrShutdown)
	}
	if t.bound {
		out.revokes.push(t)
	}
	e.settle(t)
	return nil
}

// revokeWindows kills the keys of the messages that the peer is done with. Only this side ever
// invalidates a window, and only once for each bind.
func (e *Endpoint) revokeWindows() {
	for q, list := &e.sq, &e.out.revokes; list.head != nil && !q.full(); {
		t := list.pop()
		q.track(q.batch.Invalidate(q.nextID(), t.window.Remote().Key()), request{task: t, revokes: true}, true)
	}
}
