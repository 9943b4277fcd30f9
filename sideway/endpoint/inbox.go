package endpoint

import (
	"bytes"
	"encoding/binary"

	"github.com/rdma/rdma/sideway"
)

// inbox is what has arrived, and the receives that wait for it. Frames are emptied as they come,
// whether or not there is a receive, so a slow program never holds up control records.
type inbox struct {
	frames  []sideway.Buffer
	emptied []int // frames that are to be posted again
	batch   *sideway.RecvBatch
	granted credits // what the peer may still send
	owed    credits // room that was made, unknown to the peer
	broken  bool    // by the peer, so that nothing more is believed

	backlog  bytes.Buffer // message and offer records that have no receive yet
	consumed uint64       // bytes that have left it
	// cut is set once the end has dropped an offer. Nothing from cutAt on may then be received.
	cut     bool
	cutAt   uint64
	offers  [maxOffers]offer
	offered slotSet
	notices fifo[uint64]

	recvs       taskList
	noticeRecvs taskList
	matched     taskList // receives that have their message, in its order
	claimer     *task    // the receive that is being registered for the backlog's first offer
}

// offer is a large message of the peer's.
type offer struct {
	from      sideway.RemoteBuffer
	at        uint64 // the place of its record among all that entered the backlog
	claimed   bool   // by a receive, so that it is too late to withdraw
	withdrawn bool
}

// freeFrames counts those that the peer has no credit for, posted again or not.
func (in *inbox) freeFrames() int { return in.owed.frames + len(in.emptied) }

func (in *inbox) repost() error {
	for _, frame := range in.emptied {
		in.batch.Recv(recvID|uint64(frame), in.frames[frame])
	}
	in.emptied = in.emptied[:0]
	return in.batch.Post()
}

// returnCredits hands back what is owed.
func (in *inbox) returnCredits() credits {
	c := in.owed
	in.owed = credits{}
	in.granted.add(c)
	return c
}

// received takes a frame.
func (e *Endpoint) received(d *sideway.Completion) {
	in := &e.in
	if in.broken {
		return
	}
	frame := int(d.ID &^ recvID)
	var err error
	if _, revoked := d.Invalidated(); revoked || d.Opcode() != sideway.OpRecv {
		err = protocolErrorf("the peer sent something other than a plain send")
	} else {
		err = e.takeFrame(in.frames[frame].Bytes()[:d.Len()])
	}
	if in.emptied = append(in.emptied, frame); err != nil {
		in.broken = true
		e.link.Fail(err)
	}
}

func (e *Endpoint) takeFrame(frame []byte) error {
	returned, records, err := parseFrame(frame)
	if err != nil {
		return err
	}
	have := &e.tx.credits
	if have.add(returned); have.frames > e.peer.frames || have.notices > maxNotices || have.bytes > e.peer.window {
		return protocolErrorf("the peer returns credits that were never spent: %+v", returned)
	}
	if e.in.granted.frames--; e.in.granted.frames < 0 {
		return protocolErrorf("the peer sent a frame without a credit")
	}
	for len(records) > 0 {
		r, err := parseRecord(records)
		switch {
		case err != nil:
		case e.exit.peerEnded && !r.typ().settlesOffer():
			err = protocolErrorf("the peer sent a record of type %d after its end", r.typ())
		case r.typ().isData():
			err = e.takeData(r)
		default:
			err = e.takeControl(r)
		}
		if err != nil {
			return err
		}
		records = records[len(r):]
	}
	return nil
}

func (e *Endpoint) takeControl(r record) error {
	in := &e.in
	switch r.typ() {
	case recordTaken, recordDropped:
		return e.answered(r.slot(), r.typ() == recordTaken)
	case recordWithdraw:
		// It may have crossed our answer.
		if in.offered.has(r.slot()) {
			in.offers[r.slot()].withdrawn = true
			e.dropIfWithdrawn(r.slot())
		}
	case recordEnd:
		if in.offered != 0 {
			return protocolErrorf("the peer ended with an offer open")
		}
		e.exit.peerEnded, e.exit.leaving = true, true
		e.abandonSends()
	case recordClosed:
		e.exit.peerClosed = true
		e.abandonSends()
	case recordNotice:
		if in.granted.notices--; in.granted.notices < 0 {
			return protocolErrorf("the peer sent a notice without a credit")
		}
		in.notices.push(binary.BigEndian.Uint64(r.body()))
	}
	return nil
}

// takeData takes a message or an offer.
func (e *Endpoint) takeData(r record) error {
	in := &e.in
	if in.granted.bytes -= len(r); in.granted.bytes < 0 {
		return protocolErrorf("the peer sent %d bytes more than its credits allow", -in.granted.bytes)
	}
	size := len(r.body())
	var from sideway.RemoteBuffer
	if r.typ() == recordOffer {
		var err error
		if from, err = r.offered(); err != nil {
			return err
		}
		if size = from.Len(); in.offered.has(r.slot()) {
			return protocolErrorf("the peer made two offers in slot %d", r.slot())
		}
	}
	if size > e.maxMessage {
		return protocolErrorf("the peer sent a message of %d bytes, where the limit is %d", size, e.maxMessage)
	}
	// The peer talks back, so what we send next is not part of a flood.
	e.tx.streak, e.tx.pacer = 0, 0
	if r.typ() == recordOffer {
		in.offers[r.slot()] = offer{from: from, at: in.consumed + uint64(in.backlog.Len())}
		in.offered.add(r.slot())
	} else if in.backlog.Len() == 0 && !in.cut {
		if t := e.nextRecv(); t != nil {
			in.owed.bytes += len(r)
			e.deliver(t, r.body())
			return nil
		}
	}
	in.backlog.Write(r)
	return nil
}

// dropIfWithdrawn gives an offer back, if the peer has asked for that and no receive has it.
func (e *Endpoint) dropIfWithdrawn(slot int) {
	in := &e.in
	if o := &in.offers[slot]; o.withdrawn && !o.claimed {
		in.backlog.Bytes()[o.at-in.consumed] = byte(recordVoid)
		in.offered.remove(slot)
		e.out.dropped.add(slot)
		if e.exit.endPut && (!in.cut || o.at < in.cutAt) {
			in.cut, in.cutAt = true, o.at
		}
	}
}

func (e *Endpoint) offerTaken(slot int) {
	e.in.offered.remove(slot)
	e.out.taken.add(slot)
}
