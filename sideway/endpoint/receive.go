package endpoint

import (
	"bytes"
	"encoding/binary"

	"github.com/rdma/rdma/sideway"
)

// This file is the way of a message in. send.go says how messages travel.
//
//  1. The receiver keeps RDMA receives posted for the peer's frames. handleReceive gets each completion, and
//     handleRecord each record of its frame.
//  2. An eager message goes to the oldest waiting receive of the program's (deliver). A rendezvous request
//     does too (claim), and the receive then gets its bytes from data records or by RDMA read (fetch).
//  3. A message or request that finds no receive waits in the unexpected queue, on the heap, and so do the
//     pushed bytes of such a request. A later receive takes it from there (recvAtOnce, match).
//
// So frames are emptied as they come, and a slow program never holds up control records. Receives are matched
// with messages in order, and are reported in that order even if a later one has its bytes first.

// receiver keeps receives posted for the peer's frames. They complete in their order, so receive
// number n has buffer n modulo the number of frames.
type receiver struct {
	batch    *sideway.RecvBatch
	base     *slab // the small buffers that the endpoint starts with
	buffers  *slab // the buffers of the receives from number switchAt on: base, or larger ones
	former   *slab // the buffers of the receives before that, while any of those is posted
	switchAt uint64
	posted   uint64  // how many receives were ever posted
	received uint64  // how many frames were ever received
	granted  credits // the credits that the peer was granted and has not spent yet
	owed     credits // room that was made, of which the peer has not been told
	violated bool    // the peer has broken the protocol, so its further frames are ignored
}

// unposted returns the number of receives that have completed and were not posted again yet.
func (rx *receiver) unposted() int { return rx.base.count - int(rx.posted-rx.received) }

// freeFrames counts the receives for which the peer has no credit, whether they are posted again or not.
func (rx *receiver) freeFrames() int { return rx.owed.frames + rx.unposted() }

// post posts all the receives that are not posted. The id of each is its buffer's index.
func (rx *receiver) post() error {
	index := int(rx.posted % uint64(rx.base.count))
	for range rx.unposted() {
		rx.batch.Recv(recvID|uint64(index), rx.buffers.buffer(index).whole())
		rx.posted++
		index++
		if index == rx.base.count {
			index = 0
		}
	}
	return rx.batch.Post()
}

// creditsDue reports whether the peer is owed enough to deserve a frame for that alone.
func (e *Endpoint) creditsDue() bool {
	rx := &e.rx
	return rx.freeFrames() >= e.self.frames/2 || rx.owed.bytes >= e.self.recvBuffer/4 || rx.owed.notices >= maxNotices/4
}

// repostReceives posts the completed receives again, for which the peer is then owed credits.
func (e *Endpoint) repostReceives() {
	e.rx.owed.frames += e.rx.unposted()
	if err := e.rx.post(); err != nil {
		e.conn.Fail(err)
	}
}

// handleReceive handles the completion of a receive, which holds one frame.
func (e *Endpoint) handleReceive(d *sideway.Completion) {
	rx := &e.rx
	if rx.violated {
		return
	}
	buffers := rx.buffers
	if rx.received < rx.switchAt {
		buffers = rx.former
	}
	var err error
	_, invalidated := d.Invalidated()
	if invalidated || d.Opcode() != sideway.OpRecv {
		err = protocolErrorf("the peer sent something other than a plain send")
	} else {
		err = e.handleFrame(buffers.buffer(int(d.ID &^ recvID)).bytes()[:d.Len()])
	}
	rx.received++
	if rx.former != nil {
		e.retireFormerReceives()
	}
	if err != nil {
		rx.violated = true
		e.conn.Fail(err)
	}
}

// handleFrame takes the credits in a frame's header, and handles its records.
func (e *Endpoint) handleFrame(frame []byte) error {
	returned, records, err := parseFrame(frame)
	if err != nil {
		return err
	}
	have := &e.tx.credits
	have.add(returned)
	if have.frames > e.peer.frames || have.notices > maxNotices || have.bytes > e.peer.recvBuffer {
		return protocolErrorf("the peer returns credits that were never spent: %+v", returned)
	}
	e.rx.granted.frames--
	if e.rx.granted.frames < 0 {
		return protocolErrorf("the peer sent a frame without a credit")
	}
	for len(records) > 0 {
		r, err := parseRecord(records)
		if err != nil {
			return err
		}
		if err := e.handleRecord(r); err != nil {
			return err
		}
		records = records[len(r):]
	}
	return nil
}

// inbox holds what has arrived, and the receives that wait for it.
type inbox struct {
	unexpected  bytes.Buffer // the message and rendezvous records that have no receive yet
	consumed    uint64       // how many bytes have ever left the unexpected queue
	partial     *scratch     // the parts so far of a long eager message, or nil
	slots       [maxRendezvous]incomingRendezvous
	pushedBytes int    // the size of the pushed messages that have no answer yet
	fetched     uint64 // how many bytes of large messages have ever arrived; the timers watch it for progress
	notices     fifo[uint64]
	lost        bool // a message that the peer has sent can no longer be received

	recvs       taskList // receives that wait for a message
	noticeRecvs taskList // receives that wait for a notice
	matched     taskList // receives that have their message and are not reported yet, in the messages' order
	watch       senderWatch
}

// slotState is the state of a slot for the peer's rendezvous requests.
type slotState uint8

const (
	slotFree     slotState = iota
	slotOpen               // the request is in the unexpected queue
	slotClaimed            // a receive has it, so it is too late to withdraw it
	slotAnswered           // our answer waits for room in a frame
)

// incomingRendezvous is a large message that the peer has announced.
type incomingRendezvous struct {
	state    slotState
	mode     rendezvousMode
	from     sideway.RemoteBuffer
	at       uint64   // the place of its record among all the bytes that have ever entered the unexpected queue
	expected int      // how many bytes are to come in data records
	arrived  int      // how many of those have come
	early    *scratch // what has arrived before a receive has claimed it
	recv     *task
}

// pending reports whether the rendezvous still needs our answer.
func (o *incomingRendezvous) pending() bool { return o.state == slotOpen || o.state == slotClaimed }

// handleRecord acts on a record of the peer's.
func (e *Endpoint) handleRecord(r record) error {
	typ := r.typ()
	if e.shutdown.peer == peerEnded && !typ.isAnswer() {
		return protocolErrorf("the peer sent a record of type %d after its end", typ)
	}
	switch typ {
	case recordMessage, recordPart:
		return e.handleEager(r)
	case recordRendezvous:
		return e.handleRendezvous(r)
	case recordData:
		return e.handleData(r.slot(), r.afterSlot())
	case recordPull:
		return e.handlePull(r.slot(), binary.BigEndian.Uint64(r.afterSlot()))
	case recordTaken, recordDropped:
		return e.handleAnswer(r.slot(), typ == recordTaken)
	case recordWithdraw:
		e.handleWithdraw(r.slot())
		return nil
	case recordNotice:
		return e.handleNotice(binary.BigEndian.Uint64(r.body()))
	case recordResize:
		return e.handleResize(readUint(r.body()))
	case recordResized:
		return e.handleResized(readUint(r.body()[:4]), readUint(r.body()[4:]))
	}
	return e.handleShutdownRecord(typ)
}

// checkIncoming checks a message or rendezvous request of the peer's, and charges cost bytes to its credits.
func (e *Endpoint) checkIncoming(size, cost int) error {
	e.rx.granted.bytes -= cost
	switch {
	case e.rx.granted.bytes < 0:
		return protocolErrorf("the peer sent %d bytes more than its credits allow", -e.rx.granted.bytes)
	case size > e.maxMessage:
		return protocolErrorf("the peer sent a message of %d bytes, where the limit is %d", size, e.maxMessage)
	case e.shutdown.peerSends != sendsOpen:
		return protocolErrorf("the peer sent a message after its last")
	}
	// The peer is talking back, so our next message may be an answer, which must not be held for coalescing.
	e.tx.burstLen = 0
	e.tx.coalesceUntil = 0
	return nil
}

// handleEager handles an eager message, or one part of it.
func (e *Endpoint) handleEager(r record) error {
	in := &e.in
	message := r.body()
	size := len(message)
	if in.partial != nil {
		size += len(in.partial.bytes)
	}
	if size > e.eagerLimit {
		return protocolErrorf("the peer sent an eager message of %d bytes, where the limit is %d", size, e.eagerLimit)
	}
	if in.partial == nil && r.typ() == recordMessage {
		return e.handleMessage(message)
	}
	if in.partial == nil {
		in.partial = newScratch(e.eagerLimit)
		in.partial.bytes = in.partial.bytes[:0]
	}
	in.partial.bytes = append(in.partial.bytes, message...)
	if r.typ() == recordPart {
		return nil
	}
	err := e.handleMessage(in.partial.bytes)
	in.partial.free()
	in.partial = nil
	return err
}

// handleMessage gives a whole eager message to a receive, or else to the unexpected queue.
func (e *Endpoint) handleMessage(message []byte) error {
	in := &e.in
	cost := recordHeaderLen + len(message)
	if err := e.checkIncoming(len(message), cost); err != nil {
		return err
	}
	if in.unexpected.Len() == 0 {
		t := e.nextRecv()
		if t != nil {
			e.rx.owed.bytes += cost
			e.deliver(t, message)
			return nil
		}
	}
	var header [recordHeaderLen]byte
	putRecordHeader(header[:], recordMessage, len(message))
	in.unexpected.Write(header[:])
	in.unexpected.Write(message)
	return nil
}

// handleRendezvous puts a rendezvous request in its slot and in the unexpected queue, from which a waiting
// receive claims it.
func (e *Endpoint) handleRendezvous(r record) error {
	in := &e.in
	mode, from, err := parseRendezvous(r)
	if err != nil {
		return err
	}
	if err := e.checkIncoming(from.Len(), len(r)); err != nil {
		return err
	}
	o := &in.slots[r.slot()]
	switch {
	case o.state != slotFree:
		return protocolErrorf("the peer made two rendezvous requests in slot %d", r.slot())
	case in.partial != nil:
		return protocolErrorf("the peer made a rendezvous request in the middle of a message")
	case mode == modePushed && from.Len() > e.self.recvBuffer-in.pushedBytes:
		return protocolErrorf("the peer pushes more bytes than the receive buffer of %d", e.self.recvBuffer)
	}
	*o = incomingRendezvous{state: slotOpen, mode: mode, from: from, at: in.consumed + uint64(in.unexpected.Len())}
	if mode == modePushed {
		o.expected = from.Len()
		in.pushedBytes += o.expected
	}
	in.unexpected.Write(r)
	e.matchUnexpected() // at once, so that the data behind the request goes straight to the receive
	return nil
}

// handleData copies the next bytes of a large message to its receive, or keeps them until it has one.
func (e *Endpoint) handleData(slot int, p []byte) error {
	o := &e.in.slots[slot]
	if !o.pending() {
		return nil // the data has crossed our answer to a withdrawal
	}
	if len(p) > o.expected-o.arrived {
		return protocolErrorf("the peer sent more data for slot %d than is due", slot)
	}
	t := o.recv
	switch {
	case t == nil:
		if o.early == nil {
			o.early = newScratch(o.expected)
		}
		copy(o.early.bytes[o.arrived:], p)
	case o.arrived < t.size: // what a short receive cannot hold is dropped
		copy(t.bytes[o.arrived:t.size], p)
	}
	o.arrived += len(p)
	e.in.fetched += uint64(len(p))
	if t != nil && o.arrived == o.expected {
		e.finishRendezvous(t)
	}
	return nil
}

// handleWithdraw drops a rendezvous that the sender has canceled, unless a receive has it or our answer is on
// its way.
func (e *Endpoint) handleWithdraw(slot int) {
	in := &e.in
	o := &in.slots[slot]
	if o.state == slotOpen {
		in.unexpected.Bytes()[o.at-in.consumed] = byte(recordVoid)
		e.answer(slot, recordDropped)
	}
}

// dropFromFirstRendezvous drops the first rendezvous that has no receive, and all that is behind it, so that
// what is received stays a prefix of what was sent.
func (e *Endpoint) dropFromFirstRendezvous() {
	in := &e.in
	keep := uint64(in.unexpected.Len())
	for slot := range in.slots {
		if in.slots[slot].state == slotOpen {
			keep = min(keep, in.slots[slot].at-in.consumed)
			e.answer(slot, recordDropped)
		}
	}
	in.unexpected.Truncate(int(keep))
}

// answer queues the answer to a rendezvous request, which is recordTaken or recordDropped.
func (e *Endpoint) answer(slot int, typ recordType) {
	o := &e.in.slots[slot]
	if o.mode == modePushed {
		e.in.pushedBytes -= o.expected
	}
	o.early.free()
	*o = incomingRendezvous{state: slotAnswered}
	e.out.control.push(control{typ: typ, slot: slot})
}

func (e *Endpoint) handleNotice(value uint64) error {
	e.rx.granted.notices--
	if e.rx.granted.notices < 0 {
		return protocolErrorf("the peer sent a notice without a credit")
	}
	e.in.notices.push(value)
	return nil
}

// mayMatch reports whether there is anything for match to give.
func (e *Endpoint) mayMatch() bool {
	return e.in.unexpected.Len() > 0 || e.in.notices.count > 0 || e.shutdown.local != localOpen || e.shutdown.peerSends != sendsOpen
}

// match gives the waiting receives what has arrived, in order. Once nothing more can arrive, it fails the
// rest with the reason.
func (e *Endpoint) match() {
	in := &e.in
	e.matchUnexpected()
	for in.notices.count > 0 && in.noticeRecvs.head != nil {
		t := in.noticeRecvs.head
		t.notice = in.notices.pop()
		e.rx.owed.notices++
		e.finish(t, nil)
	}
	if e.shutdown.local == localOpen && e.shutdown.peerSends == sendsOpen {
		return
	}
	cause := e.recvCause(KindNotice)
	for cause != nil && in.noticeRecvs.head != nil {
		e.finish(in.noticeRecvs.head, cause)
	}
	cause = e.recvCause(KindRecv)
	for cause != nil && in.unexpected.Len() == 0 && in.recvs.head != nil {
		t := in.recvs.head
		e.markMatched(t)
		e.finish(t, cause)
	}
	e.announceEOF()
}

// matchUnexpected gives the records of the unexpected queue to the waiting receives.
func (e *Endpoint) matchUnexpected() {
	in := &e.in
	for in.unexpected.Len() > 0 {
		r := in.first()
		if r.typ() == recordRendezvous && !e.canPost() {
			// The message can no longer be fetched, and none may be received past a lost one.
			if e.phase == ended {
				e.dropUnexpected()
			}
			return
		}
		if r.typ() != recordVoid {
			t := e.nextRecv()
			if t == nil {
				return
			}
			if r.typ() == recordMessage {
				e.deliver(t, r.body())
			} else {
				e.claim(t, r.slot())
			}
		}
		e.consume(r)
	}
}

// first returns the oldest record of the unexpected queue, which must not be empty.
func (in *inbox) first() record {
	p := in.unexpected.Bytes()
	return p[:recordLen(p)]
}

// consume removes the first record of the unexpected queue, for whose room the peer is then owed credits.
func (e *Endpoint) consume(first record) {
	e.in.unexpected.Next(len(first))
	e.in.consumed += uint64(len(first))
	e.rx.owed.bytes += len(first)
}

// recvAtOnce receives an eager message that has arrived already, if it fits and no other receive is ahead,
// and reports whether it could. This is the usual receive in a burst, and needs no task.
func (e *Endpoint) recvAtOnce(p []byte) (n int, ok bool) {
	in := &e.in
	if in.unexpected.Len() == 0 || in.recvs.head != nil || in.matched.head != nil {
		return 0, false
	}
	r := in.first()
	if r.typ() != recordMessage || len(r.body()) > len(p) {
		return 0, false
	}
	n = copy(p, r.body())
	e.consume(r)
	e.count(KindRecv, n)
	e.bindings.Recvs.count(nil)
	e.progress()
	return n, true
}

// nextRecv takes the receive whose turn it is, if there is one.
func (e *Endpoint) nextRecv() *task {
	if e.bindings.Shared == nil || e.shutdown.isClosed() {
		return e.in.recvs.pop()
	}
	t := e.bindings.Shared.take(e)
	if t != nil {
		e.addLive(t)
	}
	return t
}

// markMatched makes a receive be reported after those that were matched before it.
func (e *Endpoint) markMatched(t *task) {
	t.matched = true
	e.in.matched.push(t)
}

// fit sets the size of a receive to that of its message, or notes that the message is truncated.
func (t *task) fit(size int) {
	if size > t.size && !t.allocates {
		t.err = &TruncatedError{Len: size, Cap: t.size}
	} else {
		t.size = size
	}
}

// deliver copies an eager message to its receive.
func (e *Endpoint) deliver(t *task, message []byte) {
	t.fit(len(message))
	if t.allocates {
		t.bytes = bytes.Clone(message)
	} else {
		copy(t.bytes, message)
	}
	if e.in.matched.head == nil {
		e.report(t) // it holds nothing, and no receive is before it
	} else {
		e.markMatched(t)
		e.finish(t, nil)
	}
}

// claim gives a rendezvous to a receive, and decides how to get its bytes.
func (e *Endpoint) claim(t *task, slot int) {
	o := &e.in.slots[slot]
	o.state = slotClaimed
	o.recv = t
	t.slot = slot
	t.remote = o.from
	e.markMatched(t)
	t.fit(o.from.Len())
	if t.shared != nil {
		e.watchSender()
	}
	if t.allocates {
		t.bytes = make([]byte, t.size)
	}
	switch {
	case o.mode == modePushed:
		t.state = taskArriving
		if o.early != nil {
			copy(t.bytes[:t.size], o.early.bytes[:o.arrived])
		}
		if o.arrived == o.expected {
			e.finishRendezvous(t)
		}
	case t.size == 0:
		e.finishRendezvous(t)
	case o.mode == modeReadable && t.buffer.MR() != nil && t.buffer.MR().PD() == e.pd:
		t.route = routeInPlace
		t.buffer = subBuffer(t.buffer, 0, t.size)
		e.fetch(t)
	case o.mode == modeReadable && t.size > copyLimit:
		e.register(t, e.readTargetAccess()) // this calls fetch when it is done
	default:
		t.route = routeCopied
		e.fetch(t)
	}
}

// fetch begins to get the bytes of a receive's message: by RDMA read if the route is in place, and otherwise
// by a pull.
func (e *Endpoint) fetch(t *task) {
	if t.route == routeInPlace {
		e.beginRMA(t)
		return
	}
	t.state = taskArriving
	e.in.slots[t.slot].expected = t.size
	e.out.control.push(control{typ: recordPull, slot: t.slot, size: t.size})
}

// finishRendezvous ends a receive that has all the bytes of its large message, and tells the sender.
func (e *Endpoint) finishRendezvous(t *task) {
	e.answer(t.slot, recordTaken)
	e.finish(t, nil)
}

// failMatched fails the first matched receive whose message the end of the connection has cut off, and all
// receives behind it. So none succeeds past a lost message.
func (e *Endpoint) failMatched(cause error) {
	list := &e.in.matched
	t := list.head
	for t != nil && t.state >= taskReleasing {
		t = list.next(t)
	}
	if t != nil {
		e.dropUnexpected()
	}
	for ; t != nil; t = list.next(t) {
		t.err = cause
	}
}

// dropUnexpected drops the messages that have no receive.
func (e *Endpoint) dropUnexpected() {
	e.in.unexpected = bytes.Buffer{}
	e.in.lost = true
}

// subBuffer returns a range of a Buffer.
func subBuffer(b sideway.Buffer, offset, length int) sideway.Buffer {
	return b.MR().Range(b.Offset()+offset, length)
}
