package endpoint

// This file is the way of a message in. send.go says how messages travel.
//
// Frames are emptied as they come, whether or not there is a receive, so a slow program never
// holds up control records. An eager message or an offer that finds no receive waits in the
// backlog, on the heap, and so do the pushed bytes of such an offer. Receives are matched with
// messages in order, and are reported in that order even if a later one has its bytes first.

import (
	"bytes"
	"encoding/binary"

	"github.com/rdma/rdma/sideway"
)

// inbox is what has arrived, and the receives that wait for it.
type inbox struct {
	backlog     bytes.Buffer // message and offer records that have no receive yet
	consumed    uint64       // bytes that have left the backlog
	partial     *scratch     // the parts so far of an eager message
	offers      [maxOffers]incomingOffer
	pushedBytes int    // in offers that have no answer yet
	fetched     uint64 // bytes of large messages, ever
	notices     fifo[uint64]
	lost        bool // a message that the peer has sent can no longer be received

	recvs       taskList
	noticeRecvs taskList
	matched     taskList // receives that have their message, in its order
	watch       senderWatch
}

// offerState is the state of a slot for the peer's offers.
type offerState uint8

const (
	slotFree     offerState = iota
	slotOpen                // the offer is in the backlog
	slotClaimed             // a receive has it, so it is too late to withdraw it
	slotAnswered            // our answer waits for room in a frame
)

// incomingOffer is a large message of the peer's.
type incomingOffer struct {
	state    offerState
	mode     offerMode
	from     sideway.RemoteBuffer
	at       uint64   // the place of its record among all the bytes that have entered the backlog
	expected int      // bytes of data records
	arrived  int      // of those
	early    *scratch // what has arrived before a receive has claimed it
	recv     *task
}

func (o *incomingOffer) pending() bool { return o.state == slotOpen || o.state == slotClaimed }

// takeRecord acts on a record of the peer's.
func (e *Endpoint) takeRecord(r record) error {
	typ := r.typ()
	if e.ending.peer == peerEnded && !typ.isAnswer() {
		return protocolErrorf("the peer sent a record of type %d after its end", typ)
	}
	switch typ {
	case recordMessage, recordPart:
		return e.takeEager(r)
	case recordOffer:
		return e.takeOffer(r)
	case recordData:
		return e.takeData(r.slot(), r.afterSlot())
	case recordPull:
		return e.takePull(r.slot(), binary.BigEndian.Uint64(r.afterSlot()))
	case recordTaken, recordDropped:
		return e.takeAnswer(r.slot(), typ == recordTaken)
	case recordWithdraw:
		e.takeWithdraw(r.slot())
		return nil
	case recordNotice:
		return e.takeNotice(binary.BigEndian.Uint64(r.body()))
	case recordResize:
		return e.takeResize(readUint(r.body()))
	case recordResized:
		return e.takeResized(readUint(r.body()[:4]), readUint(r.body()[4:]))
	}
	return e.takeEnding(typ)
}

// admitMessage checks a message of the peer's that takes cost bytes of the window.
func (e *Endpoint) admitMessage(size, cost int) error {
	e.rx.granted.bytes -= cost
	switch {
	case e.rx.granted.bytes < 0:
		return protocolErrorf("the peer sent %d bytes more than its credits allow", -e.rx.granted.bytes)
	case size > e.maxMessage:
		return protocolErrorf("the peer sent a message of %d bytes, where the limit is %d", size, e.maxMessage)
	case e.ending.peerSends != sendsOpen:
		return protocolErrorf("the peer sent a message after its last")
	}
	// The peer talks back, so what we send next is not part of a flood.
	e.tx.streak, e.tx.pacer = 0, 0
	return nil
}

// takeEager takes an eager message, or a part of one.
func (e *Endpoint) takeEager(r record) error {
	in, message := &e.in, r.body()
	size := len(message)
	if in.partial != nil {
		size += len(in.partial.bytes)
	}
	if size > e.eagerLimit {
		return protocolErrorf("the peer sent an eager message of %d bytes, where the limit is %d", size, e.eagerLimit)
	}
	if in.partial == nil && r.typ() == recordMessage {
		return e.takeMessage(message)
	}
	if in.partial == nil {
		in.partial = newScratch(e.eagerLimit)
		in.partial.bytes = in.partial.bytes[:0]
	}
	in.partial.bytes = append(in.partial.bytes, message...)
	if r.typ() == recordPart {
		return nil
	}
	err := e.takeMessage(in.partial.bytes)
	in.partial.free()
	in.partial = nil
	return err
}

// takeMessage gives a whole eager message to a receive, or else keeps it.
func (e *Endpoint) takeMessage(message []byte) error {
	in, cost := &e.in, recordHeaderLen+len(message)
	if err := e.admitMessage(len(message), cost); err != nil {
		return err
	}
	if in.backlog.Len() == 0 {
		t := e.nextRecv()
		if t != nil {
			e.rx.owed.bytes += cost
			e.deliver(t, message)
			return nil
		}
	}
	var header [recordHeaderLen]byte
	putRecordHeader(header[:], recordMessage, len(message))
	in.backlog.Write(header[:])
	in.backlog.Write(message)
	return nil
}

func (e *Endpoint) takeOffer(r record) error {
	in := &e.in
	mode, from, err := parseOffer(r)
	if err != nil {
		return err
	}
	if err := e.admitMessage(from.Len(), len(r)); err != nil {
		return err
	}
	o := &in.offers[r.slot()]
	switch {
	case o.state != slotFree:
		return protocolErrorf("the peer made two offers in slot %d", r.slot())
	case in.partial != nil:
		return protocolErrorf("the peer made an offer in the middle of a message")
	case mode == offerPushed && from.Len() > e.self.window-in.pushedBytes:
		return protocolErrorf("the peer pushes more bytes than the window of %d", e.self.window)
	}
	*o = incomingOffer{state: slotOpen, mode: mode, from: from, at: in.consumed + uint64(in.backlog.Len())}
	if mode == offerPushed {
		o.expected = from.Len()
		in.pushedBytes += o.expected
	}
	in.backlog.Write(r)
	e.matchBacklog() // now, so that the data behind the offer goes straight to the receive
	return nil
}

// takeData takes the next bytes of a large message.
func (e *Endpoint) takeData(slot int, p []byte) error {
	o := &e.in.offers[slot]
	if !o.pending() {
		return nil // it has crossed our answer to a withdrawal
	}
	if len(p) > o.expected-o.arrived {
		return protocolErrorf("the peer sent more data for slot %d than is due", slot)
	}
	t := o.recv
	switch {
	case t == nil && o.early == nil:
		o.early = newScratch(o.expected)
		fallthrough
	case t == nil:
		copy(o.early.bytes[o.arrived:], p)
	case o.arrived < t.size:
		copy(t.bytes[o.arrived:t.size], p)
	}
	o.arrived += len(p)
	e.in.fetched += uint64(len(p))
	if t != nil && o.arrived == o.expected {
		e.offerTaken(t)
	}
	return nil
}

// takeWithdraw gives an offer back, unless a receive has it or our answer has crossed the request.
func (e *Endpoint) takeWithdraw(slot int) {
	in := &e.in
	o := &in.offers[slot]
	if o.state == slotOpen {
		in.backlog.Bytes()[o.at-in.consumed] = byte(recordVoid)
		e.answer(slot, recordDropped)
	}
}

// dropFromFirstOffer drops the first offer that has no receive, and all that is behind it, so that
// what is received stays a prefix of what was sent.
func (e *Endpoint) dropFromFirstOffer() {
	in := &e.in
	keep := uint64(in.backlog.Len())
	for slot := range in.offers {
		if in.offers[slot].state == slotOpen {
			keep = min(keep, in.offers[slot].at-in.consumed)
			e.answer(slot, recordDropped)
		}
	}
	in.backlog.Truncate(int(keep))
}

// answer queues our last word on an offer.
func (e *Endpoint) answer(slot int, typ recordType) {
	o := &e.in.offers[slot]
	if o.mode == offerPushed {
		e.in.pushedBytes -= o.expected
	}
	o.early.free()
	*o = incomingOffer{state: slotAnswered}
	e.out.control.push(control{typ: typ, slot: slot})
}

func (e *Endpoint) takeNotice(value uint64) error {
	e.rx.granted.notices--
	if e.rx.granted.notices < 0 {
		return protocolErrorf("the peer sent a notice without a credit")
	}
	e.in.notices.push(value)
	return nil
}

// mayMatch reports whether there is anything for match to give.
func (e *Endpoint) mayMatch() bool {
	return e.in.backlog.Len() > 0 || e.in.notices.count > 0 || e.ending.local != localOpen || e.ending.peerSends != sendsOpen
}

// match gives the receives that wait what has arrived, in order, and after that the end.
func (e *Endpoint) match() {
	in := &e.in
	e.matchBacklog()
	for in.notices.count > 0 && in.noticeRecvs.head != nil {
		t := in.noticeRecvs.head
		t.notice = in.notices.pop()
		e.rx.owed.notices++
		e.finish(t, nil)
	}
	if e.ending.local == localOpen && e.ending.peerSends == sendsOpen {
		return
	}
	cause := e.recvCause(KindNotice)
	for cause != nil && in.noticeRecvs.head != nil {
		e.finish(in.noticeRecvs.head, cause)
	}
	cause = e.recvCause(KindRecv)
	for cause != nil && in.backlog.Len() == 0 && in.recvs.head != nil {
		e.finish(e.inTurn(in.recvs.head), cause)
	}
	e.announceEOF()
}

func (e *Endpoint) matchBacklog() {
	in := &e.in
	for in.backlog.Len() > 0 {
		r := in.first()
		if r.typ() == recordOffer && !e.working() {
			// Its send fails, and no message may be received past a lost one.
			if e.phase == ended {
				e.dropBacklog()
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

// first returns the oldest record of a backlog that is not empty.
func (in *inbox) first() record {
	p := in.backlog.Bytes()
	return p[:recordLen(p)]
}

// consume removes the backlog's first record, whose room the peer is then owed.
func (e *Endpoint) consume(first record) {
	e.in.backlog.Next(len(first))
	e.in.consumed += uint64(len(first))
	e.rx.owed.bytes += len(first)
}

// recvAtOnce receives an eager message that is there already, if it fits and no other receive is
// ahead, and reports whether it could. This is the usual receive of a flood, and needs no task.
func (e *Endpoint) recvAtOnce(p []byte) (n int, ok bool) {
	in := &e.in
	if in.backlog.Len() == 0 || in.recvs.head != nil || in.matched.head != nil {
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
	e.advance()
	return n, true
}

// nextRecv takes the receive whose turn it is, if there is one.
func (e *Endpoint) nextRecv() *task {
	if e.bindings.Shared == nil || e.ending.closed {
		return e.in.recvs.pop()
	}
	t := e.bindings.Shared.take(e)
	if t != nil {
		e.adopt(t)
	}
	return t
}

// inTurn makes a receive end after those that were matched before it.
func (e *Endpoint) inTurn(t *task) *task {
	t.matched = true
	e.in.matched.push(t)
	return t
}

// fit sizes a receive for a message.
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
		e.finish(e.inTurn(t), nil)
	}
}

// claim gives an offer to a receive, and decides how to get its bytes.
func (e *Endpoint) claim(t *task, slot int) {
	o := &e.in.offers[slot]
	o.state, o.recv = slotClaimed, t
	t.slot, t.remote = slot, o.from
	e.inTurn(t).fit(o.from.Len())
	if t.shared != nil {
		e.watchSender()
	}
	if t.allocates {
		t.bytes = make([]byte, t.size)
	}
	switch {
	case o.mode == offerPushed:
		t.state = taskArriving
		if o.early != nil {
			copy(t.bytes[:t.size], o.early.bytes[:o.arrived])
		}
		if o.arrived == o.expected {
			e.offerTaken(t)
		}
	case t.size == 0:
		e.offerTaken(t)
	case o.mode == offerReadable && t.buffer.MR() != nil && t.buffer.MR().PD() == e.pd:
		t.route, t.buffer = routeInPlace, part(t.buffer, 0, t.size)
		e.fetch(t)
	case o.mode == offerReadable && t.size > copyLimit:
		e.register(t, sideway.LocalWrite) // which goes on with fetch
	default:
		t.route = routeCopied
		e.fetch(t)
	}
}

// fetch begins to get the bytes of a receive's offer, by the route that the receive has.
func (e *Endpoint) fetch(t *task) {
	if t.route == routeInPlace {
		e.beginTransfer(t)
		return
	}
	t.state = taskArriving
	e.in.offers[t.slot].expected = t.size
	e.out.control.push(control{typ: recordPull, slot: t.slot, size: t.size})
}

// offerTaken ends a receive that has all the bytes of its offer.
func (e *Endpoint) offerTaken(t *task) {
	e.answer(t.slot, recordTaken)
	e.finish(t, nil)
}

// failMatched sees to it that no receive succeeds after one whose message the end has cut off.
func (e *Endpoint) failMatched(cause error) {
	list := &e.in.matched
	t := list.head
	for t != nil && t.state >= taskReleasing {
		t = list.next(t)
	}
	if t != nil {
		e.dropBacklog()
	}
	for ; t != nil; t = list.next(t) {
		t.err = cause
	}
}

func (e *Endpoint) dropBacklog() {
	e.in.backlog, e.in.lost = bytes.Buffer{}, true
}

func part(b sideway.Buffer, offset, length int) sideway.Buffer {
	return b.MR().Range(b.Offset()+offset, length)
}
