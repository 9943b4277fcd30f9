package endpoint

import (
	"bytes"

	"github.com/rdma/rdma/sideway"
)

// mayMatch reports whether there is anything for match to give.
func (e *Endpoint) mayMatch() bool {
	return e.in.backlog.Len() > 0 || e.in.notices.count > 0 || e.exit.leaving
}

// match gives the receives that wait what has arrived, in order, and after that the end.
func (e *Endpoint) match() {
	in := &e.in
	for in.backlog.Len() > 0 && in.claimer == nil && e.matchFirst() {
	}
	for in.notices.count > 0 && in.noticeRecvs.head != nil {
		t := in.noticeRecvs.pop()
		t.notice = in.notices.pop()
		in.owed.notices++
		e.settle(t)
	}
	if !e.exit.leaving {
		return
	}
	cause := e.recvCause()
	for cause != nil && in.noticeRecvs.head != nil {
		e.fail(in.noticeRecvs.head, cause)
	}
	for cause != nil && in.backlog.Len() == 0 && in.recvs.head != nil {
		e.fail(e.inTurn(in.recvs.pop()), cause)
	}
}

func (in *inbox) isPastCut() bool { return in.cut && in.consumed >= in.cutAt }

func (in *inbox) first() record {
	p := in.backlog.Bytes()
	return p[:recordLen(p)]
}

func (in *inbox) consume(r record) {
	in.backlog.Next(len(r))
	in.consumed += uint64(len(r))
	in.owed.bytes += len(r)
}

// matchFirst finds a receive for the backlog's first record, and reports whether there was one.
func (e *Endpoint) matchFirst() bool {
	in := &e.in
	r := in.first()
	switch {
	case r.typ() == recordVoid, r.typ() == recordMessage && in.isPastCut():
		in.consume(r)
		return true
	case r.typ() == recordOffer && !e.working():
		// It can no longer be read, and no message may be received past a lost one.
		if e.phase == ended {
			e.dropBacklog()
		}
		return false
	case in.isPastCut():
		return false // the peer is about to withdraw this offer too
	}
	t := e.nextRecv()
	if t == nil {
		return false
	}
	if r.typ() == recordMessage {
		e.deliver(t, r.body())
		in.consume(r)
		return true
	}
	o := &in.offers[r.slot()]
	o.claimed, t.slot, t.remote = true, r.slot(), o.from
	if e.inTurn(t).fit(o.from.Len()); t.size == 0 || t.buffer.MR() != nil && t.buffer.MR().PD() == e.pd {
		e.fetch(t)
	} else {
		in.claimer = t
		e.askRegistrar(t)
	}
	return true
}

// nextRecv takes the receive whose turn it is, if there is one.
func (e *Endpoint) nextRecv() *task {
	if e.bindings.Shared == nil || e.exit.closed {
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

func (e *Endpoint) deliver(t *task, message []byte) {
	if t.fit(len(message)); t.allocates {
		t.bytes = bytes.Clone(message)
	} else {
		copy(t.bytes, message)
	}
	if t.decided = true; e.in.matched.head == nil {
		e.report(t) // it holds nothing, and no receive is before it
	} else {
		e.settle(e.inTurn(t))
	}
}

// fetch begins to read the backlog's first offer into a receive.
func (e *Endpoint) fetch(t *task) {
	e.in.consume(e.in.first())
	if t.buffer.MR() != nil {
		t.buffer = part(t.buffer, 0, t.size)
	}
	e.beginTransfer(t)
}

// claimed goes on with the receive that the registrar had. If that failed, the offer stays for the
// next, unless it would go on to fail the receives of other endpoints.
func (e *Endpoint) claimed(t *task, err error) {
	e.in.claimer = nil
	if err == nil {
		e.fetch(t)
		return
	}
	if t.shared != nil {
		e.link.Fail(err)
	}
	e.in.offers[t.slot].claimed = false
	e.dropIfWithdrawn(t.slot)
	e.fail(t, err)
}

// failMatched sees to it that no receive succeeds after one whose message the end has cut off.
func (e *Endpoint) failMatched() {
	t := e.in.matched.find(func(t *task) bool { return !t.decided })
	if t != nil {
		e.dropBacklog()
	}
	for ; t != nil; t = t.links[matched].next {
		t.decided, t.err = true, e.exit.cause()
	}
}

func (e *Endpoint) dropBacklog() {
	e.in.backlog, e.in.claimer = bytes.Buffer{}, nil
}

func part(b sideway.Buffer, offset, length int) sideway.Buffer {
	return b.MR().Range(b.Offset()+offset, length)
}
