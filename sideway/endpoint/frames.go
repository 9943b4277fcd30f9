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
	if !e.reserve(recordHeaderLen + bodyLen) {
		return nil, false
	}
	tx := &e.tx
	start := len(tx.open)
	tx.open = tx.open[:start+recordHeaderLen+bodyLen]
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
	e.ring()
	e.link.Expect(e.rma.inFlight > 0)
	e.link.Attend(tx.open != nil || e.posts > 0 || due && e.creditsDue() || e.controlWaits() || e.exit.leaving || e.bindings.Shared != nil)
}

// hurry sends what is held, for a caller that is about to wait, perhaps for the answer to it.
func (e *Endpoint) hurry() {
	if e.tx.open != nil && e.working() {
		e.tx.urgent = true
		e.flush()
	}
}

// seal sends the open frame, and reports whether it could. The last frame credit is spent only on
// a frame that returns some, so that the two sides never both run out.
func (e *Endpoint) seal() bool {
	tx, q := &e.tx, &e.sq
	last := tx.credits.frames == 1
	if tx.credits.frames == 0 || last && e.in.reposts.Len() == 0 || q.full() {
		return false
	}
	putFrameHeader(tx.open, e.returnCredits(last))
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
	return in.reposts.Len() >= e.self.frames/2 || in.owed.bytes >= e.self.window/4 || in.owed.notices >= maxNotices/4
}

// returnCredits hands back what is owed. Frames are posted again some at a time, which keeps
// that call off most round trips.
func (e *Endpoint) returnCredits(all bool) credits {
	in := &e.in
	c := in.owed
	if n := in.reposts.Len(); all || n >= e.self.frames/4 {
		if err := in.reposts.Post(); err != nil {
			e.link.Fail(err)
		}
		c.frames = n
	}
	in.owed = credits{}
	in.granted.add(c)
	return c
}

func (c *credits) add(more credits) {
	c.frames += more.frames
	c.notices += more.notices
	c.bytes += more.bytes
}
