package endpoint

// This file is the way of a message out. Sends leave in the order in which they were begun, and each after
// the writes that were begun before it.
//
//  1. sendAtOnce copies a small message straight into a frame, if nothing is ahead of it. Any other send
//     becomes a task, which beginSend queues.
//  2. transmit, which progress calls, turns what is queued into records as far as the peer's credits allow.
//  3. frames.go packs the records into frames, and posts each frame as one RDMA send.
//
// An eager message is copied into frames, in parts if one frame cannot hold it, and its send ends there. A
// larger message goes by rendezvous: a rendezvous request takes its place among the messages, and the send
// ends when the peer answers that a receive has taken the message, or that it was dropped. The bytes go in
// one of three modes:
//
//   - Pushed. If the peer has room to keep them, they follow the request at once in data records.
//   - Held. Otherwise the data records follow when the peer has a receive, and pulls them.
//   - Readable. If the message is large enough for that to pay, the request has a remote key to its memory.
//     The peer fetches it by RDMA read, or pulls it if it cannot register its own memory.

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

// bufferCopyLimit is the longest Buffer that is always copied. It is lower than copyLimit, since reading a
// Buffer in place takes only a memory window and one more round trip.
const bufferCopyLimit = 32 << 10

// outbox holds what waits for room in a frame, and the large messages that wait for an answer.
type outbox struct {
	control       fifo[control]
	notices       taskList // reads and writes whose notice is due
	sends         taskList // sends that have not had their turn
	pushing       taskList // rendezvous sends whose data records are due
	invalidations taskList // answered rendezvous sends whose memory window is still bound

	// partial is a copy of an eager message that is too long for one frame, or nil. unsent is the
	// part of it that has not entered a frame yet.
	partial *scratch
	unsent  source

	slots       [maxRendezvous]outgoingRendezvous
	usedSlots   uint64 // has a bit for each slot
	pushedBytes int    // the size of the pushed messages that have no answer yet
	eagerCount  uint64 // how many eager messages were ever sent
}

// outgoingRendezvous is a large message of ours whose rendezvous request has no answer yet.
type outgoingRendezvous struct {
	send        *task
	mode        rendezvousMode
	pulled      bool   // the peer has asked for the bytes, which it may do once
	abandoned   bool   // the peer was told to drop it and all behind it, unless a receive has it
	eagerBefore uint64 // outbox.eagerCount when the request was made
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
		s.first = s.first[n:]
		p = p[n:]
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
func (out *outbox) hasMessages() bool { return out.sends.head != nil || out.partial != nil }

func (out *outbox) hasWork() bool {
	return out.hasMessages() || out.control.count > 0 || out.notices.head != nil || out.pushing.head != nil || out.invalidations.head != nil
}

// controlWaits reports whether a control record waits for nothing but room in a frame.
func (e *Endpoint) controlWaits() bool {
	return e.out.control.count > 0 || e.out.notices.head != nil && e.tx.credits.notices > 0
}

// sendAtOnce sends an eager message if nothing is ahead of it, and reports whether it could. This
// is the usual send, and needs no task.
func (e *Endpoint) sendAtOnce(message source, size int) bool {
	if size > e.eagerLimit || !e.canPost() {
		return false
	}
	if e.out.hasMessages() || e.controlWaits() || !e.rma.hasPosted(e.rma.lastWrite) {
		return false
	}
	if !e.putEager(&message, size) {
		return false
	}
	e.count(KindSend, size)
	e.bindings.Sends.count(nil)
	if e.out.partial != nil {
		e.transmit()
	} else {
		e.flush()
	}
	return true
}

// beginSend queues a send behind the earlier sends and writes.
func (e *Endpoint) beginSend(t *task) {
	t.source = source{t.bytes, t.ownParts}
	t.serial = e.rma.lastWrite
	e.out.sends.push(t)
}

// transmit posts all that there is room for. Control records go first, so that data cannot starve them.
func (e *Endpoint) transmit() {
	e.invalidateWindows()
	e.postRMA()
	if e.putControl() && e.putNotices() {
		e.putMessages()
		e.putData()
		e.putShutdownRecords()
		e.padFrames()
	}
	e.flush()
	e.conn.Stall(e.stalled())
	if e.shutdown.isComplete(e.sq.completed) {
		e.conn.Fail(ErrShutdown)
	}
}

// stalled reports whether a message waits for the peer to return credits.
func (e *Endpoint) stalled() bool {
	out, credits := &e.out, &e.tx.credits
	if credits.frames <= 1 && (out.hasMessages() || out.pushing.head != nil) {
		return true
	}
	t := out.sends.head
	return t != nil && t.size <= e.eagerLimit && credits.bytes < recordHeaderLen+t.size
}

// putControl puts the waiting control records into frames, and reports whether all found room.
func (e *Endpoint) putControl() bool {
	queue := &e.out.control
	for queue.count > 0 {
		c := queue.at(0)
		body, ok := e.putUrgent(c.typ, layouts[c.typ].length)
		if !ok {
			return false
		}
		c.encode(body)
		// The peer may repeat a request only once our answer has left this queue, so the queue is bounded.
		switch c.typ {
		case recordTaken, recordDropped:
			e.in.slots[c.slot].state = slotFree
		case recordResized:
			e.resize.answerDue = false
		}
		queue.pop()
	}
	return true
}

// putNotices puts the waiting notices into frames while there are notice credits. It reports false if it has
// run out of frames.
func (e *Endpoint) putNotices() bool {
	for e.out.notices.head != nil {
		t := e.out.notices.head
		if e.tx.credits.notices == 0 {
			if e.shutdown.peer == peerOpen {
				break
			}
			e.finish(t, ErrShutdown) // a peer that is closing may never return a credit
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

// putMessages puts the queued sends into frames in their order, until one has to wait.
func (e *Endpoint) putMessages() {
	for e.putParts() && e.out.sends.head != nil {
		t := e.out.sends.head
		switch {
		case !e.rma.hasPosted(t.serial):
			return
		case t.size > e.eagerLimit:
			if !e.putRendezvous(t) {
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
		tx.open.hasMessage = true
	} else {
		e.wantFrames(size, size)
		out.partial = newScratch(size)
		message.read(out.partial.bytes)
		out.unsent = source{first: out.partial.bytes}
	}
	tx.credits.bytes -= cost
	out.eagerCount++
	return true
}

// putParts puts the rest of a long eager message into frames, and reports whether none of it is left.
func (e *Endpoint) putParts() bool {
	out := &e.out
	for out.partial != nil {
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
			out.partial.free()
			out.partial = nil
			out.unsent = source{}
		}
	}
	return true
}

// putRendezvous puts the rendezvous request of a large message into a frame, and reports whether it could.
func (e *Endpoint) putRendezvous(t *task) bool {
	const cost = recordHeaderLen + rendezvousLen
	out := &e.out
	if out.usedSlots == math.MaxUint64 || !e.routeSend(t) || e.tx.credits.bytes < cost || !e.reserve(cost) {
		return false
	}
	mode := modeHeld
	from := sideway.NewRemoteBuffer(0, t.size, 0)
	switch {
	case t.temporary != nil:
		mode = modeReadable
		from = t.temporary.Remote()
	case t.route == routeInPlace:
		if e.sq.dataRoom() <= 0 {
			return false
		}
		mode = modeReadable
		from = e.bindWindow(t)
	case out.pushedBytes+t.size <= e.peer.recvBuffer:
		mode = modePushed
	}

	t.dequeue()
	t.state = taskAwaitingAnswer
	t.slot = bits.TrailingZeros64(^out.usedSlots)
	out.usedSlots |= 1 << t.slot
	out.slots[t.slot] = outgoingRendezvous{send: t, mode: mode, eagerBefore: out.eagerCount}
	e.tx.credits.bytes -= cost
	body, _ := e.putUrgent(recordRendezvous, rendezvousLen)
	encodeRendezvous(body, t.slot, mode, from)
	if mode == modePushed {
		out.pushedBytes += t.size
		t.left = t.size
		out.pushing.push(t)
	}
	return true
}

// routeSend decides whether a large message is copied or read in place. It reports false while the memory
// worker is making the registration or the window that the message needs.
func (e *Endpoint) routeSend(t *task) bool {
	switch {
	case t.withWorker:
		return false
	case t.route != routeUndecided:
		return true
	case t.size > bufferCopyLimit && e.canBindWindow(t.buffer) && len(e.mem.messageWindows) > 0:
		t.route = routeInPlace
		return true
	case t.size > bufferCopyLimit && e.canBindWindow(t.buffer) && !e.mem.outOfWindows:
		e.allocMessageWindow(t)
	case t.size > copyLimit && len(t.ownParts) == 0:
		e.register(t, sideway.RemoteRead)
	default:
		t.route = routeCopied
		return true
	}
	return false
}

// bindWindow opens a message to the peer through a free memory window, which routeSend has made sure of.
func (e *Endpoint) bindWindow(t *task) sideway.RemoteBuffer {
	q := &e.sq
	last := len(e.mem.messageWindows) - 1
	t.window = e.mem.messageWindows[last]
	e.mem.messageWindows = e.mem.messageWindows[:last]
	q.track(q.batch.Bind(q.nextID(), t.window, t.buffer, sideway.RemoteRead), request{}, unsignaled)
	return t.window.Remote()
}

// putData puts the data records that are due, for one message after the other.
func (e *Endpoint) putData() {
	for e.out.pushing.head != nil {
		t := e.out.pushing.head
		n := min(t.left, e.roomForPayload(1))
		if n == 0 {
			return
		}
		body, _ := e.putUrgent(recordData, 1+n)
		body[0] = byte(t.slot)
		t.source.read(body[1:])
		t.left -= n
		if t.left == 0 {
			e.out.pushing.pop()
		}
		e.wantFrames(min(t.size, maxDataPayload), n)
	}
}

// handlePull starts the data records of a message that the peer has asked for.
func (e *Endpoint) handlePull(slot int, length uint64) error {
	o := &e.out.slots[slot]
	if o.send == nil || o.mode == modePushed || o.pulled || length == 0 || length > uint64(o.send.size) {
		return protocolErrorf("the peer pulls %d bytes from slot %d, which has no such rendezvous", length, slot)
	}
	o.pulled = true
	o.send.left = int(length)
	e.out.pushing.push(o.send)
	return nil
}

// handleAnswer ends a rendezvous send, whose message the peer has either taken or dropped.
func (e *Endpoint) handleAnswer(slot int, taken bool) error {
	out := &e.out
	o := out.slots[slot]
	t := o.send
	if t == nil || !taken && t.canceled == nil && !o.abandoned {
		return protocolErrorf("the peer answers for slot %d, which has no such rendezvous", slot)
	}
	if taken && t.left > 0 {
		return protocolErrorf("the peer has taken the message in slot %d before all its data", slot)
	}
	out.slots[slot] = outgoingRendezvous{}
	out.usedSlots &^= 1 << slot
	if o.mode == modePushed {
		out.pushedBytes -= t.size
	}
	if taken {
		e.finish(t, nil)
		return nil
	}
	if o.abandoned && out.eagerCount > o.eagerBefore {
		e.shutdown.loss = errDropped
	}
	e.finish(t, cmp.Or(t.canceled, ErrShutdown))
	return nil
}

// invalidateWindows revokes the keys of the messages that the peer has answered for. Only this side ever
// invalidates a window, and only once for each bind.
func (e *Endpoint) invalidateWindows() {
	q := &e.sq
	for e.out.invalidations.head != nil && !q.full() {
		t := e.out.invalidations.pop()
		q.track(q.batch.Invalidate(q.nextID(), t.window.Remote().Key()), request{task: t}, signaled)
	}
}

// windowInvalidated frees the window of a send, once its invalidation has completed.
func (e *Endpoint) windowInvalidated(t *task) {
	e.mem.messageWindows = append(e.mem.messageWindows, t.window)
	t.window = nil
	e.release(t)
}
