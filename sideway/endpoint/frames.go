package endpoint

// This file carries records in frames, and keeps the credits. A frame is one RDMA send, into a
// receive that the peer has posted already. One frame at a time is open for records. It is sent
// when it is full, or at the next flush unless it holds only the eager messages of a flood, which
// are packed until the peer's device has acknowledged the frame before.

import (
	"github.com/rdma/rdma/sideway"
)

// burst is how many frames of eager messages go out in a row before later ones are packed.
const burst = 4

// transmitter packs records into frames, and sends those as the peer's credits allow.
type transmitter struct {
	credits  credits
	base     *slab
	buffers  *slab  // in use: base, or a larger one
	peerSize int    // of the receive that the next frame lands in
	sent     uint64 // frames, ever
	inline   int

	open       []byte // what the open frame holds so far, with its capacity; nil if there is none
	openBuffer buffer
	hasMessage bool   // the open frame has an eager message
	urgent     bool   // it must not be held back
	signal     bool   // its completion is needed
	streak     int    // frames with eager messages since we last received one, or saw the queue empty
	pacer      uint64 // the request whose completion the open frame waits for
}

// frameSize returns the capacity of the next frame to be opened.
func (tx *transmitter) frameSize() int { return min(tx.buffers.size, tx.peerSize) }

// receiver keeps receives posted for the peer's frames. They complete in their order, so receive
// number n has buffer n modulo the number of frames.
type receiver struct {
	batch    *sideway.RecvBatch
	base     *slab
	buffers  *slab   // of the receives from number switchAt on: base, or a larger one
	former   *slab   // of those before it, while any is posted
	switchAt uint64  // the number of the first receive in buffers
	posted   uint64  // receives, ever
	received uint64  // frames, ever
	granted  credits // what the peer may still send
	owed     credits // room that was made, unknown to the peer
	broken   bool    // the peer has broken the protocol, so nothing more is believed
}

// emptied returns the number of receives that are to be posted again.
func (rx *receiver) emptied() int { return rx.base.count - int(rx.posted-rx.received) }

// freeFrames counts the frames that the peer has no credit for, posted again or not.
func (rx *receiver) freeFrames() int { return rx.owed.frames + rx.emptied() }

// post posts all the receives that are empty. The id of each is its buffer's index.
func (rx *receiver) post() error {
	index := int(rx.posted % uint64(rx.base.count))
	for range rx.emptied() {
		rx.batch.Recv(recvID|uint64(index), rx.buffers.buffer(index).whole())
		rx.posted++
		index++
		if index == rx.base.count {
			index = 0
		}
	}
	return rx.batch.Post()
}

// reserve makes room for n more bytes in the open frame, if it can.
func (e *Endpoint) reserve(n int) bool {
	tx := &e.tx
	if tx.open != nil {
		if len(tx.open)+n <= cap(tx.open) {
			return true
		}
		filled, packed := len(tx.open), tx.hasMessage
		if !e.seal() {
			return false
		}
		if packed {
			e.wantFrames(min(filled+n, maxDataPayload), filled)
		}
	}
	if len(tx.buffers.free) == 0 {
		return false
	}
	tx.openBuffer = tx.buffers.take()
	tx.open = tx.openBuffer.bytes()[:frameHeaderLen:tx.frameSize()]
	return true
}

// roomForPayload opens a frame for a record that can be cut anywhere, and returns how many bytes
// fit after a prefix of its body. It returns 0 if there is no room now.
func (e *Endpoint) roomForPayload(prefix int) int {
	const worthARecord = 64
	if !e.reserve(recordHeaderLen + prefix + worthARecord) {
		return 0
	}
	return cap(e.tx.open) - len(e.tx.open) - recordHeaderLen - prefix
}

// putRecord adds a record to the open frame, if there is room, and returns its body to fill.
func (e *Endpoint) putRecord(typ recordType, bodyLen int) ([]byte, bool) {
	tx, size := &e.tx, recordHeaderLen+bodyLen
	if !e.reserve(size) {
		return nil, false
	}
	start := len(tx.open)
	tx.open = tx.open[:start+size]
	putRecordHeader(tx.open[start:], typ, bodyLen)
	return tx.open[start+recordHeaderLen:], true
}

// putUrgent is putRecord for a record that the next flush must send.
func (e *Endpoint) putUrgent(typ recordType, bodyLen int) ([]byte, bool) {
	body, ok := e.putRecord(typ, bodyLen)
	if ok {
		e.tx.urgent = true
	}
	return body, ok
}

// flush sends the open frame unless it is worth holding, and posts the batch.
func (e *Endpoint) flush() {
	tx := &e.tx
	due := e.creditsDue() || tx.signal
	if due && e.reserve(0) || tx.open != nil && (tx.urgent || e.sq.retired >= tx.pacer) {
		e.seal()
	}
	if e.sq.batch.Len() > 0 {
		e.postBatch()
	}
	// These wait for completions while no caller may be polling.
	e.conn.Attend(tx.hasMessage || e.posts > 0 || e.bindings.Shared != nil)
}

// beforeWait sends what is held, since the wait may be for the answer to it, and posts the emptied
// receives now if that would otherwise delay the next send.
func (e *Endpoint) beforeWait() {
	if !e.working() {
		return
	}
	if e.tx.open != nil {
		e.tx.urgent = true
		e.flush()
	}
	if e.rx.emptied() >= e.self.frames/4 {
		e.restock()
	}
}

// seal sends the open frame, and reports whether it could. The last frame credit is spent only on
// a frame that returns some, so that the two sides never both run out.
func (e *Endpoint) seal() bool {
	tx, rx, q := &e.tx, &e.rx, &e.sq
	lastCredit := tx.credits.frames == 1
	if tx.credits.frames == 0 || lastCredit && rx.freeFrames() == 0 || q.full() {
		return false
	}
	// Posting a third of the receives now spares their credits a frame of their own.
	if lastCredit || rx.emptied() >= e.self.frames/3 {
		e.restock()
	}
	putFrameHeader(tx.open, rx.owed)
	rx.granted.add(rx.owed)
	rx.owed = credits{}
	tx.credits.frames--
	tx.sent++

	id, frame := q.nextID(), tx.openBuffer
	send := q.batch.Send(id, frame.prefix(len(tx.open)))
	inline := len(tx.open) <= tx.inline
	var holds request
	signal := tx.signal
	if inline {
		send.Inline()
	} else {
		holds.buffer = frame
		signal = signal || frame.slab.halfUsed()
		e.growth.noteUse(len(tx.open), tx.base)
	}
	if tx.hasMessage {
		tx.streak++
		if tx.streak >= burst {
			tx.pacer, signal = id, true
		}
	}
	if q.retired < e.transfers.lastAbandoned {
		// The message may tell the peer to revoke a key that a canceled read has yet to use.
		send.Fence()
	}
	e.ending.frameSealed(id)
	q.track(send, holds, signal)
	tx.open, tx.hasMessage, tx.urgent, tx.signal = nil, false, false, false
	e.postBatch()
	if inline {
		e.freeBuffer(frame)
	}
	return true
}

// creditsDue reports whether the peer is owed enough to deserve a frame for that alone.
func (e *Endpoint) creditsDue() bool {
	rx := &e.rx
	return rx.freeFrames() >= e.self.frames/2 || rx.owed.bytes >= e.self.window/4 || rx.owed.notices >= maxNotices/4
}

// restock posts the emptied receives again, for which the peer is then owed credits.
func (e *Endpoint) restock() {
	e.rx.owed.frames += e.rx.emptied()
	if err := e.rx.post(); err != nil {
		e.conn.Fail(err)
	}
}

// received takes the completion of a receive.
func (e *Endpoint) received(d *sideway.Completion) {
	rx := &e.rx
	if rx.broken {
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
		err = e.takeFrame(buffers.buffer(int(d.ID &^ recvID)).bytes()[:d.Len()])
	}
	rx.received++
	if rx.former != nil {
		e.retireFormerReceives()
	}
	if err != nil {
		rx.broken = true
		e.conn.Fail(err)
	}
}

func (e *Endpoint) takeFrame(frame []byte) error {
	returned, records, err := parseFrame(frame)
	if err != nil {
		return err
	}
	have := &e.tx.credits
	have.add(returned)
	if have.frames > e.peer.frames || have.notices > maxNotices || have.bytes > e.peer.window {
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
		if err := e.takeRecord(r); err != nil {
			return err
		}
		records = records[len(r):]
	}
	return nil
}
