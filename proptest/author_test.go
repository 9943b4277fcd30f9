//go:build rxe || model

package proptest_test

import (
	"encoding/binary"
	"slices"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// author writes a program step by step, and learns from each step's results what may come next. It
// predicts no result.
type author struct {
	dice
	layout
	link
	iwarp  bool
	serial int
	timed  bool // a timer may have been set since the last connect
	sides  [2]record
}

// record is what the author knows of one side.
type record struct {
	sight
	sends    []request // not complete yet
	receives []receive
	window   windowRecord
	posted   int  // sends since RESET
	wasInRTS bool // since RESET
}

type windowRecord struct {
	state windowState
	len   int
}

type windowState int

const (
	windowFree windowState = iota
	windowBound
	// windowInDoubt has a bind or an invalidation on the way, or had one that did not succeed.
	windowInDoubt
)

func newAuthor(d dice) *author {
	a := &author{dice: d}
	a.transport = pick(d, qpstate.RC, qpstate.RC, qpstate.RC, qpstate.UC, qpstate.UD)
	a.shared = a.transport != qpstate.UC && d.oneIn(5)
	a.extended, a.pollLen = d.oneIn(4), pick(d, 1, 3, 32)
	a.sides[0].state, a.sides[1].state = closed, closed
	return a
}

func (a *author) connect() op {
	if a.iwarp {
		return a.dial()
	}
	o := connect{link: link{
		mtu:      pick(a.dice, mtu.MTU256, mtu.MTU512, mtu.MTU1024),
		rnrRetry: pick(a.dice, 0, 2, qpstate.RNRRetryForever, qpstate.RNRRetryForever),
		retries:  qpstate.MaxRetryCount,
		reads:    pick[uint8](a.dice, 1, 2, 16),
	}}
	for s := range a.sides {
		o.psn[s] = qpstate.MaxPSN - pick(a.dice, upTo[qpstate.PSN](a.dice, 20), upTo(a.dice, qpstate.MaxPSN))
		o.served[s] = rarely(a.dice, o.reads, 0)
		o.access[s] = rarely(a.dice, remoteRights, remoteRights&qpstate.Access(a.Uint32()))
		o.upTo[s] = rarely(a.dice, qpstate.RTS, pick(a.dice, qpstate.Init, qpstate.RTR))
		a.forget(side(s))
	}
	if noPause.applies() && a.oneIn(4) {
		o.timeout, o.retries = 1, upTo[qpstate.RetryCount](a.dice, 2)
	}
	o.linger = timerOutlivesReset.covers(a.timed)
	a.link, a.timed = o.link, false
	return o
}

// rarely keeps most requests healthy, as one fault ends a connection.
func rarely[T any](d dice, usual, rare T) T {
	if d.oneIn(12) {
		return rare
	}
	return usual
}

// forget notes that a side's queues were dropped without completions, and its window revoked.
func (a *author) forget(s side) {
	a.sides[s].window, a.sides[s].wasInRTS = windowRecord{}, false
	if a.sides[s].sends, a.sides[s].posted = nil, 0; !a.shared {
		a.sides[s].receives = nil
	}
}

// next returns a step that the library will take.
func (a *author) next(d dice) op {
	a.dice = d
	for {
		if o := a.attempt(side(d.IntN(2))); o != nil {
			return o
		}
	}
}

// attempt returns nil if what the dice say does not suit the state.
func (a *author) attempt(s side) op {
	if a.iwarp {
		return a.attemptIWARP(s)
	}
	own := &a.sides[s]
	gone := own.state == qpstate.Err || own.state == qpstate.Reset || own.state == closed
	switch roll := a.IntN(100); {
	case gone && !a.oneIn(3), roll < 1:
		return a.connect()
	case own.state == closed:
	case roll < 50:
		return a.postSends(s)
	case roll < 80:
		return a.postReceives(s)
	case roll < 85:
		return a.replaceSpare(s)
	case roll < 91:
		return a.advance(s)
	case roll < 93 && own.state == qpstate.RTS && a.transport != qpstate.UD:
		return grant{s, pick(a.dice, remoteRights, remoteRights&qpstate.Access(a.Uint32()))}
	case roll < 97 && a.transport != qpstate.UD:
		return a.replaceWindow(s)
	case roll == 97 && own.state != qpstate.Reset:
		return modify{s, qpstate.Err}
	case roll == 98:
		a.forget(s)
		return modify{s, qpstate.Reset}
	case roll == 99:
		a.forget(s)
		return closeQP{s}
	}
	return nil
}

// advance moves a side on towards SQD. postSends leads back from there.
func (a *author) advance(s side) op {
	own, peer := &a.sides[s], &a.sides[s.peer()]
	switch {
	case own.state < qpstate.Init || own.state > qpstate.RTS,
		lostWithoutTimeout.covers(own.state == qpstate.Init && len(peer.sends) > 0 && peer.state == qpstate.RTS),
		own.state == qpstate.RTS && !own.mayPause():
		return nil
	}
	return modify{s, own.state + 1}
}

func (r *record) mayPause() bool {
	const slots = 2 * queueDepth // in rxe's ring
	return !noPause.applies() && !pauseUnderWay.covers(len(r.sends) > 0) && !neverDrains.covers(r.posted >= slots)
}

// replaceSpare is the only way to a bad local key, since the library refuses one at the post.
func (a *author) replaceSpare(s side) op {
	sends := a.sides[s].sends
	for i, r := range sends {
		if r.spare && !r.inline && (localErrorFlushes.covers(i > 0) || readsAhead.covers(r.fetches())) {
			return nil
		}
	}
	if !a.mayRevoke(s, keySpare) {
		return nil
	}
	return replaceSpare{s}
}

func (a *author) replaceWindow(s side) op {
	own := &a.sides[s]
	for i, r := range own.sends {
		if localErrorFlushes.covers(r.verb == verbBind && i > 0) {
			return nil
		}
	}
	if !a.mayRevoke(s, keyWindow) {
		return nil
	}
	own.window = windowRecord{}
	return replaceWindow{s}
}

func (a *author) mayRevoke(s side, key keyName) bool {
	return !revokedMidway.covers(slices.ContainsFunc(a.sides[s.peer()].sends, func(r request) bool {
		return r.key == key && a.isLongWriteImm(r)
	}))
}

// isLongWriteImm reports whether a request has written something by the time that it needs a receive.
func (a *author) isLongWriteImm(r request) bool {
	return r.verb == verbWriteImm && r.total() > a.mtu.Bytes()
}

func (a *author) id(s side, q queue) uint64 {
	a.serial++
	return makeID(a.serial, s, q)
}

// size is most often beside a multiple of the MTU.
func (a *author) size(limit int) int {
	packets := a.IntN(4) + 1
	return min(limit, pick(a.dice, 0, 1+a.IntN(maxInline), 1+a.IntN(maxInline), packets*a.mtu.Bytes()+a.IntN(3)-1, a.IntN(limit+1)))
}

// scatter cuts size bytes into pieces, which lie in any order in room.
func (a *author) scatter(size int, room piece) buffers {
	b := buffers{spare: a.oneIn(4)}
	for left := pick(a.dice, 1, 1, 2, maxPieces); size > 0; left-- {
		n := size
		if left > 1 {
			n = 1 + upTo(a.dice, size-1)
		}
		b.pieces, size = append(b.pieces, piece{len: n}), size-n
	}
	slack := room.len - b.total()
	for _, i := range a.Perm(len(b.pieces)) {
		gap := upTo(a.dice, slack)
		b.pieces[i].at = room.at + gap
		room.at, slack = room.at+gap+b.pieces[i].len, slack-gap
	}
	return b
}

func (a *author) postReceives(s side) op {
	own := &a.sides[s]
	depth, least := queueDepth, 0
	if a.transport == qpstate.UD {
		depth, least = 4, ah.GRHLen
	}
	if own.state == qpstate.Reset || len(own.receives) == depth {
		return nil
	}
	// A send of the peer's that is being retried can fail the QP in the middle of the post.
	mayFail := own.state == qpstate.Err || len(a.sides[s.peer()].sends) > 0
	o := postReceives{side: s, flush: noFlushInErr.covers(mayFail && !a.shared)}
	for range 1 + a.IntN(depth-len(own.receives)) {
		room := piece{sinkAt, areaLen}
		if a.transport == qpstate.UD { // no datagram may land on another's header
			room.len /= depth
			if n := len(own.receives); n > 0 {
				room.at += ((own.receives[n-1].pieces[0].at-sinkAt)/room.len + 1) % depth * room.len
			}
		}
		r := receive{a.id(s, recvQueue), a.scatter(rarely(a.dice, room.len-a.IntN(30), least+a.size(room.len-least)), room)}
		o.receives, own.receives = append(o.receives, r), append(own.receives, r)
	}
	return o
}

func (a *author) postSends(s side) op {
	own, peer := &a.sides[s], &a.sides[s.peer()]
	room := queueDepth - len(own.sends)
	if own.state == qpstate.SQD && !a.oneIn(2) {
		return a.batch(postSends{side: s, resume: true}, room)
	}
	deaf := peer.state < qpstate.RTR || peer.state >= qpstate.Err
	giveUp := a.transport == qpstate.RC && own.state == qpstate.RTS && deaf && a.oneIn(2) && own.mayPause()
	if own.state < qpstate.RTS || noSendBeforeRTS.covers(!own.wasInRTS) || room < 2 { // one place is kept for the post that resumes
		return nil
	}
	return a.batch(postSends{side: s, giveUp: giveUp, retries: upTo[qpstate.RetryCount](a.dice, 2)}, room-1)
}

func (a *author) batch(o postSends, room int) op {
	own := &a.sides[o.side]
	a.timed = a.timed || o.giveUp
	sendsIdleAfterSQD.covers(o.resume && len(own.sends) > 0)
	for left := 1 + a.IntN(min(room, 4)); left > 0; {
		r, ok := a.request(o.side)
		if r.fence = r.fence || a.oneIn(8); !ok || !a.recovers(o, r) {
			continue
		}
		a.claimWindow(o.side, r)
		left, own.posted = left-1, own.posted+1
		// The last one's completion tells when all are done.
		r.id = a.id(o.side, sendQueue)
		r.unsignaled = left > 0 && r.verb != verbBind && r.verb != verbInvalidate && a.oneIn(3)
		o.requests, own.sends = append(o.requests, r), append(own.sends, r)
	}
	return o
}

// starved returns the end of a side's send queue, from the first request that finds no receive.
func (a *author) starved(s side, next request) []request {
	queue, receives := append(slices.Clone(a.sides[s].sends), next), len(a.sides[s.peer()].receives)
	for i, r := range queue {
		if r.takesReceive() {
			if receives--; receives < 0 {
				return queue[i:]
			}
		}
	}
	return nil
}

// recovers reports whether the device copes with r at the end of the queue, if the peer does not take it at once.
func (a *author) recovers(o postSends, r request) bool {
	failing := a.starved(o.side, r)
	switch {
	case wholeMessages.covers(len(failing) > 0 && a.isLongWriteImm(r)):
		return false
	case a.transport == qpstate.UC:
		return !brokenMessage.covers(len(failing) > 0 && a.isLongWriteImm(r))
	case o.giveUp && len(o.requests) == 0 && (r.verb == verbBind || r.verb == verbInvalidate):
		return false // it needs no peer, so the short timeout could outlast the batch, and resend later ones
	case o.giveUp:
		failing = append(slices.Clone(o.requests), r)
	}
	fenced := slices.ContainsFunc(failing, func(r request) bool { return r.fence })
	return !bindIsRepeated.covers(r.verb == verbBind && len(failing) > 0) && !fenceDeadlock.covers(r.fetches() && fenced)
}

var verbsOf = map[qpstate.Transport][]verb{
	qpstate.UD: {verbSend, verbSendImm},
	qpstate.UC: {verbSend, verbSendImm, verbWrite, verbWriteImm, verbBind, verbInvalidate},
	qpstate.RC: {
		verbSend, verbSendImm, verbSendInvalidate, verbWrite, verbWrite, verbWriteImm, verbRead, verbRead,
		verbFetchAdd, verbCompareSwap, verbBind, verbInvalidate,
	},
}

// request reports false if what the dice say does not suit the state.
func (a *author) request(s side) (r request, ok bool) {
	own, peer := &a.sides[s], &a.sides[s.peer()]
	r = request{verb: pick(a.dice, verbsOf[a.transport]...), key: rarely(a.dice, keyRight, keyWrong), value: a.Uint64()}
	size := a.size(areaLen - 32)
	switch {
	case r.verb == verbBind:
		return r, a.bind(own, &r)
	case r.verb == verbInvalidate:
		return r, !noInvalidateOnUC.covers(a.transport == qpstate.UC) && a.invalidate(own, &r) && a.mayRevoke(s, keyWindow)
	case r.takesReceive() && len(peer.receives) == 0 && !a.oneIn(4),
		r.verb == verbSendInvalidate && !a.invalidate(peer, &r):
		return r, false
	case a.transport == qpstate.UD:
		size = min(size, mtu.MTU1024.Bytes())
	case r.atomic():
		size = 8
	}
	if !r.sends() && !a.aim(peer, &r, size) {
		return r, false
	}
	from := sourceAt
	// Only a fence makes it safe to send what a read brings.
	if r.fence = (r.verb == verbWrite || r.verb == verbSend) && a.oneIn(6); r.fence || r.fetches() {
		from = sinkAt
	}
	if r.buffers = a.scatter(size, piece{from, areaLen}); r.atomic() {
		r.pieces = []piece{{from + upTo(a.dice, areaLen-size), size}}
	}
	r.inline = from == sourceAt && size <= maxInline && a.oneIn(2)
	r.solicited = r.takesReceive() && a.oneIn(8)
	return r, true
}

// aim chooses the key and the range of a read, write or atomic.
func (a *author) aim(peer *record, r *request, size int) bool {
	r.key = rarely(a.dice, pick(a.dice, keyRight, keyRight, keySpare), pick(a.dice,
		keyWrong, keyReadOnly, keyWriteOnly, keyAtomicOnly, keyOtherPD, keyClosed, keyWindow, keyWrongWindow))
	if peer.window.state == windowBound && a.oneIn(2) {
		r.key = keyWindow
	}
	room, unit := areaLen, 1
	if r.atomic() {
		unit = 8
	}
	if r.key == keyWindow {
		if peer.window.state == windowInDoubt || outsideWindow.covers(peer.window.state == windowBound && size > peer.window.len) {
			return false
		}
		room = max(peer.window.len, size)
	}
	if r.offset = upTo(a.dice, room-size) / unit * unit; r.key != keyWindow && a.oneIn(30) {
		r.offset = pick(a.dice, -unit, room-size+unit)
	}
	if r.verb == verbCompareSwap && r.offset >= 0 && r.offset+size <= room && a.oneIn(2) {
		r.compare = binary.NativeEndian.Uint64(peer.memory[targetAt+r.offset:])
	}
	return true
}

func (a *author) bind(own *record, r *request) bool {
	at := 8 * upTo(a.dice, 100)
	r.pieces = []piece{{targetAt + at, areaLen - at - upTo(a.dice, 1000)}}
	r.access = rarely(a.dice, remoteRights, remoteRights&qpstate.Access(a.Uint32())) | pick(a.dice, 0, qpstate.ZeroBased)
	return own.window.state == windowFree // the library refuses any other
}

// invalidate chooses a key of the owner's to revoke. The library lets only the peer name a wrong one.
func (a *author) invalidate(owner *record, r *request) bool {
	r.key = keyWindow
	if r.verb == verbSendInvalidate && a.oneIn(20) && !wrongKeyFailsSender.covers(true) {
		r.key = pick(a.dice, keyWrongWindow, keySpare)
		return true
	}
	return !freeWindow.covers(owner.window.state != windowBound) && a.oneIn(2)
}

// claimWindow notes that a request may change a window.
func (a *author) claimWindow(s side, r request) {
	switch {
	case r.verb == verbBind, r.verb == verbInvalidate && r.key == keyWindow:
		a.sides[s].window.state = windowInDoubt
	case r.verb == verbSendInvalidate && r.key == keyWindow:
		a.sides[s.peer()].window.state = windowInDoubt
	}
}

// learn takes in the results of a step.
func (a *author) learn(seen [2]sight) {
	for s := range a.sides {
		own := &a.sides[s]
		own.sight = seen[s]
		own.wasInRTS = own.wasInRTS || own.state == qpstate.RTS
		for _, o := range own.done[sendQueue] {
			for len(own.sends) > 0 && own.sends[0].id <= o.ID {
				if o.Opcode == sideway.OpBind && own.sends[0].id == o.ID {
					own.window = windowRecord{windowBound, own.sends[0].total()}
				}
				own.sends = own.sends[1:]
			}
			if o.Opcode == sideway.OpLocalInvalidate {
				own.window = windowRecord{}
			}
		}
		a.timed = a.timed || a.transport == qpstate.RC && a.rnrRetry == qpstate.RNRRetryForever && slices.ContainsFunc(own.sends, request.takesReceive)
		for _, o := range own.done[recvQueue] {
			own.receives = slices.DeleteFunc(own.receives, func(r receive) bool { return r.id == o.ID })
			if o.Invalidated {
				own.window = windowRecord{}
			}
		}
	}
}
