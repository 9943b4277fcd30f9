package endpoint

import (
	"github.com/rdma/rdma/sideway"
)

// burst is how many frames go out in a row before messages are held, and packed, until the
// peer's device has acknowledged the last one.
const burst = 4

// transmitter packs records into frames, and sends those as the peer's credits allow.
type transmitter struct {
	credits  credits
	frames   []sideway.Buffer // used in turn
	inline   int
	current  int // the open frame, or the next one
	inFlight int // frames before it that the device may still read

	open    []byte // what the open frame holds so far, with its capacity; nil if there is none
	hasData bool   // it has a message
	urgent  bool   // somebody waits for it
	streak  int    // frames with messages since we last received one, or saw the queue empty
	pacer   uint64 // the request whose completion the open frame waits for
}

// reserve makes room for n more bytes in the open frame, if it can.
func (e *Endpoint) reserve(n int) bool {
	tx := &e.tx
	if tx.open != nil && (len(tx.open)+n <= cap(tx.open) || !e.seal()) {
		return len(tx.open)+n <= cap(tx.open)
	}
	if tx.inFlight == len(tx.frames) {
		return false
	}
	tx.open = tx.frames[tx.current].Bytes()[: frameHeaderLen : frameOverhead+e.eagerLimit]
	return true
}

// putRecord adds a record to the open frame, if there is room, and returns its body to fill.
func (e *Endpoint) putRecord(t recordType, bodyLen int) ([]byte, bool) {
	tx, size, cost := &e.tx, recordHeaderLen+bodyLen, 0
	if t.isData() {
		cost = size
	}
	if tx.credits.bytes < cost || !e.reserve(size) {
		return nil, false
	}
	tx.credits.bytes -= cost
	start := len(tx.open)
	tx.open = tx.open[:start+size]
	putRecordHeader(tx.open[start:], t, bodyLen)
	if t == recordMessage {
		tx.hasData = true
	} else {
		tx.urgent = true
	}
	return tx.open[start+recordHeaderLen:], true
}

// flush sends the open frame unless it is worth holding, and posts the batch.
func (e *Endpoint) flush() {
	tx := &e.tx
	due := e.creditsDue()
	if due && e.reserve(0) || tx.open != nil && (tx.urgent || e.sq.retired >= tx.pacer) {
		e.seal()
	}
	if e.sq.batch.Len() > 0 {
		e.ring()
	}
	e.link.Expect(e.rma.inFlight > 0)
	e.link.Attend(tx.open != nil || e.posts > 0 || due && e.creditsDue() || e.controlWaits() || e.exit.leaving || e.bindings.Shared != nil)
}

// beforeWait sends what is held, since the wait may be for the answer to it, and does what would
// otherwise delay the next send.
func (e *Endpoint) beforeWait() {
	if !e.working() {
		return
	}
	if e.tx.open != nil {
		e.tx.urgent = true
		e.flush()
	}
	if len(e.in.emptied) >= e.self.frames/4 {
		e.restock()
	}
}

// seal sends the open frame, and reports whether it could. The last frame credit is spent only on
// a frame that returns some, so that the two sides never both run out.
func (e *Endpoint) seal() bool {
	tx, q := &e.tx, &e.sq
	last := tx.credits.frames == 1
	if tx.credits.frames == 0 || last && e.in.freeFrames() == 0 || q.full() {
		return false
	}
	if last || len(e.in.emptied) >= e.self.frames/3 {
		e.restock()
	}
	putFrameHeader(tx.open, e.in.returnCredits())
	tx.credits.frames--

	id, frame := q.nextID(), tx.frames[tx.current]
	send := q.batch.Send(id, frame.MR().Range(frame.Offset(), len(tx.open)))
	inline, signal := len(tx.open) <= tx.inline, false
	if inline {
		send.Inline()
	} else {
		tx.current, tx.inFlight = (tx.current+1)%len(tx.frames), tx.inFlight+1
		signal = tx.inFlight >= len(tx.frames)/2
	}
	if tx.hasData {
		if tx.streak++; tx.streak >= burst {
			tx.pacer, signal = id, true
		}
	}
	if e.exit.endPut && e.exit.endAt == 0 {
		e.exit.endAt, signal = id, true
	}
	q.track(send, request{frame: !inline}, signal || id == e.exit.lastAt)
	tx.open, tx.hasData, tx.urgent = nil, false, false
	e.ring() // an inline frame is free once it is posted
	return true
}

// creditsDue reports whether the peer is owed enough to deserve a frame for that alone.
func (e *Endpoint) creditsDue() bool {
	in := &e.in
	return in.freeFrames() >= e.self.frames/2 || in.owed.bytes >= e.self.window/4 || in.owed.notices >= maxNotices/4
}

// restock posts the emptied frames again. A quarter of them is worth that before a wait, where it
// delays no message, and a third before a send, which spares their credits a frame of their own.
func (e *Endpoint) restock() {
	e.in.owed.frames += len(e.in.emptied)
	if err := e.in.repost(); err != nil {
		e.link.Fail(err)
	}
}

func (c *credits) add(more credits) {
	c.frames += more.frames
	c.notices += more.notices
	c.bytes += more.bytes
}
