package endpoint

// This file is the way of a message out. Sends leave in the order in which they were begun, and
// each after the writes that were begun before it.
//
// An eager message is copied into frames, in parts if one frame cannot hold it, and its send ends
// there. A larger message goes by rendezvous: an offer takes its place among the messages, and its
// send ends when the peer answers that a receive has taken it, or that it was dropped. Its bytes
// go in one of three ways:
//
//   - Pushed. If the peer has room to keep them, they follow the offer at once in data records.
//   - Pulled. Otherwise the data records follow when the peer has a receive, and asks for them.
//   - Read. If the message is large enough for that to pay, the offer has a key to its memory.
//     The peer may then fetch it by RDMA read, or pull it if it cannot register its own memory.

import (
	"cmp"
	"encoding/binary"
	"math"
	"math/bits"
	"slices"

	"github.com/rdma/rdma/sideway"
)

// copyLimit is the longest []byte that is always copied. The copies at the two ends overlap with
// each other and with the wire, while registrations come one after the other, so those pay only
// for very long messages.
var copyLimit = 8 << 20

// bufferCopyLimit is the same for a Buffer, which needs only a window and one more round trip.
const bufferCopyLimit = 32 << 10

// outbox is what waits for room in a frame, and the large messages that wait for an answer.
type outbox struct {
	control       fifo[control]
	notices       taskList // reads and writes whose data is there, or ahead of the notice
	sends         taskList // that have not had their turn
	streams       taskList // offered sends whose data records are due
	invalidations taskList // answered sends whose window is still bound

	// unsent is the rest of an eager message that did not fit its frame. It lies in spill.
	unsent source
	spill  *scratch

	offers      [maxOffers]outgoingOffer
	usedSlots   uint64 // a bit for each
	pushedBytes int    // in offers that have no answer yet
	eagerCount  uint64 // eager messages, ever
}

// outgoingOffer is a large message of ours that the peer knows of.
type outgoingOffer struct {
	send        *task
	mode        offerMode
	pulled      bool
	abandoned   bool   // the peer was told to drop it and all behind it, unless a receive has it
	eagerBefore uint64 // the outbox's eagerCount when it was made
}

// source is the rest of a message, which may lie in several parts.
type source struct {
	first []byte
	rest  [][]byte
}

// read fills p, which must be no longer than what is left.
func (s *source) read(p []byte) {
	for {
		n := copy(p, s.first)
		s.first, p = s.first[n:], p[n:]
		if len(p) == 0 {
			return
		}
		s.first, s.rest = s.rest[0], s.rest[1:]
	}
}

func (s *source) clone() source {
	return source{first: slices.Concat(append([][]byte{s.first}, s.rest...)...)}
}

// hasMessages reports whether a message that was begun earlier has yet to enter a frame.
func (out *outbox) hasMessages() bool { return out.sends.head != nil || out.spill != nil }

func (out *outbox) hasWork() bool {
	return out.hasMessages() || out.control.count > 0 || out.notices.head != nil || out.streams.head != nil || out.invalidations.head != nil
}

// controlWaits reports whether a control record waits for nothing but room in a frame.
func (e *Endpoint) controlWaits() bool {
	return e.out.control.count > 0 || e.out.notices.head != nil && e.tx.credits.notices > 0
}

// sendAtOnce sends an eager message if nothing is ahead of it, and reports whether it could. This
// is the usual send, and needs no task.
func (e *Endpoint) sendAtOnce(message source, size int) bool {
	if size > e.eagerLimit || e.out.hasMessages() || e.controlWaits() || !e.transfers.hasPosted(e.transfers.lastWrite) || !e.working() {
		return false
	}
	if !e.putEager(&message, size) {
		return false
	}
	e.count(KindSend, size)
	e.bindings.Sends.count(nil)
	if e.out.spill != nil {
		e.transmit()
	} else {
		e.flush()
	}
	return true
}

func (e *Endpoint) beginSend(t *task) {
	t.source = source{t.bytes, t.ownParts}
	t.serial = e.transfers.lastWrite
	e.out.sends.push(t)
}

// transmit posts all that there is room for. Control goes first, so that data cannot starve it.
func (e *Endpoint) transmit() {
	e.invalidateWindows()
	e.postTransfers()
	if e.putControl() && e.putNotices() {
		e.putMessages()
		e.putStreams()
		e.putEnding()
		e.padFrames()
	}
	e.flush()
	e.conn.Stall(e.stalled())
	if e.ending.agreed(e.sq.retired) {
		e.conn.Fail(ErrShutdown)
	}
}

// stalled reports whether a message waits for the peer to return credits.
func (e *Endpoint) stalled() bool {
	out, credits := &e.out, &e.tx.credits
	if credits.frames <= 1 && (out.hasMessages() || out.streams.head != nil) {
		return true
	}
	t := out.sends.head
	return t != nil && t.size <= e.eagerLimit && credits.bytes < recordHeaderLen+t.size
}

// putControl puts the control records that wait, and reports whether all found room.
func (e *Endpoint) putControl() bool {
	for queue := &e.out.control; queue.count > 0; {
		c := queue.at(0)
		body, ok := e.putUrgent(c.typ, layouts[c.typ].length)
		if !ok {
			return false
		}
		c.encode(body)
		// Only now may the peer ask again, which bounds the queue.
		switch c.typ {
		case recordTaken, recordDropped:
			e.in.offers[c.slot].state = slotFree
		case recordResized:
			e.growth.owesAnswer = false
		}
		queue.pop()
	}
	return true
}

// putNotices is putControl for the notices that have a credit.
func (e *Endpoint) putNotices() bool {
	for list := &e.out.notices; list.head != nil; {
		t := list.head
		if e.tx.credits.notices == 0 {
			if e.ending.peer == peerOpen {
				break
			}
			e.finish(t, ErrShutdown)
			continue
		}
		body, ok := e.putUrgent(recordNotice, layouts[recordNotice].length)
		if !ok {
			return false
		}
		binary.BigEndian.PutUint64(body, t.notice)
		e.tx.credits.notices--
		e.finish(t, nil)
	}
	return true
}

// putMessages gives the sends their turns, until one has to wait.
func (e *Endpoint) putMessages() {
	for sends := &e.out.sends; e.putUnsent() && sends.head != nil; {
		t := sends.head
		switch {
		case !e.transfers.hasPosted(t.serial):
			return
		case t.size > e.eagerLimit:
			if !e.putOffer(t) {
				return
			}
		case e.putEager(&t.source, t.size):
			e.finish(t, nil)
		default:
			return
		}
	}
}

// putEager copies an eager message, if there is room for it, and reports whether there was.
// What one frame cannot hold is kept in the outbox, so the message is copied whole or not at all.
func (e *Endpoint) putEager(message *source, size int) bool {
	tx, out := &e.tx, &e.out
	cost := recordHeaderLen + size
	if tx.credits.bytes < cost {
		return false
	}
	if frameHeaderLen+cost <= tx.frameSize() {
		body, ok := e.putRecord(recordMessage, size)
		if !ok {
			return false
		}
		message.read(body)
		tx.hasMessage = true
	} else {
		e.wantFrames(size, size)
		out.spill = newScratch(size)
		message.read(out.spill.bytes)
		out.unsent = source{first: out.spill.bytes}
	}
	tx.credits.bytes -= cost
	out.eagerCount++
	return true
}

// putUnsent puts the parts of an eager message that wait, and reports whether none is left.
func (e *Endpoint) putUnsent() bool {
	out := &e.out
	for out.spill != nil {
		left := len(out.unsent.first)
		n := min(left, e.roomForPayload(0))
		if n == 0 {
			return false
		}
		typ := recordPart
		if n == left {
			typ = recordMessage
		}
		body, _ := e.putUrgent(typ, n)
		out.unsent.read(body)
		if n == left {
			out.spill.free()
			out.spill, out.unsent = nil, source{}
		}
	}
	return true
}

// putOffer offers a large message to the peer, and reports whether it could yet.
func (e *Endpoint) putOffer(t *task) bool {
	const cost = recordHeaderLen + offerLen
	out := &e.out
	if out.usedSlots == math.MaxUint64 || !e.routeSend(t) || e.tx.credits.bytes < cost || !e.reserve(cost) {
		return false
	}
	mode, from := offerHeld, sideway.NewRemoteBuffer(0, t.size, 0)
	switch {
	case t.temporary != nil:
		mode, from = offerReadable, t.temporary.Remote()
	case t.route == routeInPlace:
		if e.sq.dataRoom() <= 0 {
			return false
		}
		mode, from = offerReadable, e.bindWindow(t)
	case out.pushedBytes+t.size <= e.peer.window:
		mode = offerPushed
	}

	t.dequeue()
	t.state = taskOffered
	t.slot = bits.TrailingZeros64(^out.usedSlots)
	out.usedSlots |= 1 << t.slot
	out.offers[t.slot] = outgoingOffer{send: t, mode: mode, eagerBefore: out.eagerCount}
	e.tx.credits.bytes -= cost
	body, _ := e.putUrgent(recordOffer, offerLen)
	encodeOffer(body, t.slot, mode, from)
	if mode == offerPushed {
		out.pushedBytes += t.size
		t.left = t.size
		out.streams.push(t)
	}
	return true
}

// routeSend decides whether a large message is copied or read in place, and reports whether what
// that takes is at hand. If it is not, the registrar is at work.
func (e *Endpoint) routeSend(t *task) bool {
	switch {
	case t.withRegistrar:
	case t.route != routeUndecided:
		return true
	case t.size > bufferCopyLimit && e.suitsWindow(t.buffer) && len(e.mem.offerWindows) > 0:
		t.route = routeInPlace
		return true
	case t.size > bufferCopyLimit && e.suitsWindow(t.buffer) && !e.mem.outOfWindows:
		e.allocOfferWindow(t)
	case t.size > copyLimit && len(t.ownParts) == 0:
		e.register(t, sideway.RemoteRead)
	default:
		t.route = routeCopied
		return true
	}
	return false
}

// bindWindow opens a message to the peer through a window that routeSend has found at hand.
func (e *Endpoint) bindWindow(t *task) sideway.RemoteBuffer {
	q, last := &e.sq, len(e.mem.offerWindows)-1
	t.window, e.mem.offerWindows = e.mem.offerWindows[last], e.mem.offerWindows[:last]
	q.track(q.batch.Bind(q.nextID(), t.window, t.buffer, sideway.RemoteRead), request{}, unsignaled)
	return t.window.Remote()
}

// putStreams puts the data records that are due, for one message after the other.
func (e *Endpoint) putStreams() {
	for streams := &e.out.streams; streams.head != nil; {
		t := streams.head
		n := min(t.left, e.roomForPayload(1))
		if n == 0 {
			return
		}
		body, _ := e.putUrgent(recordData, 1+n)
		body[0] = byte(t.slot)
		t.source.read(body[1:])
		t.left -= n
		if t.left == 0 {
			streams.pop()
		}
		e.wantFrames(min(t.size, maxDataPayload), n)
	}
}

// takePull takes the peer's request for the bytes of an offer.
func (e *Endpoint) takePull(slot int, length uint64) error {
	o := &e.out.offers[slot]
	if o.send == nil || o.mode == offerPushed || o.pulled || length == 0 || length > uint64(o.send.size) {
		return protocolErrorf("the peer pulls %d bytes from slot %d, which has no such offer", length, slot)
	}
	o.pulled = true
	o.send.left = int(length)
	e.out.streams.push(o.send)
	return nil
}

// takeAnswer takes the peer's last word on an offer.
func (e *Endpoint) takeAnswer(slot int, taken bool) error {
	out := &e.out
	o := out.offers[slot]
	t := o.send
	if t == nil || !taken && t.canceled == nil && !o.abandoned {
		return protocolErrorf("the peer answers for slot %d, which has no such offer", slot)
	}
	if taken && t.left > 0 {
		return protocolErrorf("the peer has taken the offer in slot %d before all its data", slot)
	}
	out.offers[slot] = outgoingOffer{}
	out.usedSlots &^= 1 << slot
	if o.mode == offerPushed {
		out.pushedBytes -= t.size
	}
	if taken {
		e.finish(t, nil)
		return nil
	}
	if o.abandoned && out.eagerCount > o.eagerBefore {
		e.ending.loss = errDropped
	}
	e.finish(t, cmp.Or(t.canceled, ErrShutdown))
	return nil
}

// invalidateWindows kills the keys of the messages that the peer is done with. Only this side
// ever invalidates a window, and only once for each bind.
func (e *Endpoint) invalidateWindows() {
	for q, list := &e.sq, &e.out.invalidations; list.head != nil && !q.full(); {
		t := list.pop()
		q.track(q.batch.Invalidate(q.nextID(), t.window.Remote().Key()), request{task: t}, signaled)
	}
}

// windowInvalidated takes the completion of a send's invalidation.
func (e *Endpoint) windowInvalidated(t *task) {
	e.mem.offerWindows = append(e.mem.offerWindows, t.window)
	t.window = nil
	e.release(t)
}
