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

// generator writes a program step by step. It reads the results of each step to know which steps may come
// next, but it predicts no result.
type generator struct {
	chooser
	layout
	link
	iwarp  bool
	serial int
	timed  bool // a timer may have been set since the last connect
	sides  [2]sideState
}

// sideState is what the generator knows of one side.
type sideState struct {
	observation
	sends    []request // not complete yet
	receives []receive
	window   windowInfo
	posted   int  // sends since RESET
	wasInRTS bool // since RESET
}

type windowInfo struct {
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

func newGenerator(d chooser) *generator {
	g := &generator{chooser: d}
	g.transport = pick(d, qpstate.RC, qpstate.RC, qpstate.RC, qpstate.UC, qpstate.UD)
	g.shared = g.transport != qpstate.UC && d.oneIn(5)
	g.extended = d.oneIn(4)
	g.pollLen = pick(d, 1, 3, 32)
	g.sides[0].state = closed
	g.sides[1].state = closed
	return g
}

func (g *generator) connect() op {
	if g.iwarp {
		return g.dial()
	}
	// Connecting resets one side after the other. A short timeout could end the second side's sends
	// between the two, or not, so a side that has sends is reset in a step of its own.
	for s, own := range g.sides {
		if g.timeout != 0 && own.state == qpstate.RTS && len(own.sends) > 0 {
			g.dropQueues(side(s))
			return modify{side(s), qpstate.Reset}
		}
	}
	o := connect{link: link{
		mtu:      pick(g.chooser, mtu.MTU256, mtu.MTU512, mtu.MTU1024),
		rnrRetry: pick(g.chooser, 0, 2, qpstate.RNRRetryForever, qpstate.RNRRetryForever),
		retries:  qpstate.MaxRetryCount,
		reads:    pick[uint8](g.chooser, 1, 2, 16),
	}}
	for s := range g.sides {
		o.psn[s] = qpstate.MaxPSN - pick(g.chooser, upTo[qpstate.PSN](g.chooser, 20), upTo(g.chooser, qpstate.MaxPSN))
		o.served[s] = rarely(g.chooser, o.reads, 0)
		o.access[s] = rarely(g.chooser, remoteRights, remoteRights&qpstate.Access(g.Uint32()))
		o.upTo[s] = rarely(g.chooser, qpstate.RTS, pick(g.chooser, qpstate.Init, qpstate.RTR))
		g.dropQueues(side(s))
	}
	if noPause.applies() && g.oneIn(4) {
		o.timeout = 1
		o.retries = upTo[qpstate.RetryCount](g.chooser, 2)
	}
	o.waitInReset = timerOutlivesReset.covers(g.timed)
	g.link = o.link
	g.timed = false
	return o
}

// rarely returns rare one time in 12. It keeps most requests correct, since one fault ends a connection.
func rarely[T any](d chooser, usual, rare T) T {
	if d.oneIn(12) {
		return rare
	}
	return usual
}

// dropQueues notes that a side's queues were emptied without completions, and its window revoked.
func (g *generator) dropQueues(s side) {
	g.sides[s].window = windowInfo{}
	g.sides[s].wasInRTS = false
	g.sides[s].sends = nil
	g.sides[s].posted = 0
	if !g.shared {
		g.sides[s].receives = nil
	}
}

// next returns a step that the library will take.
func (g *generator) next(d chooser) op {
	g.chooser = d
	for {
		o := g.attempt(side(d.IntN(2)))
		if o != nil {
			return o
		}
	}
}

// attempt picks a kind of step at random, and returns nil if that does not suit the state.
func (g *generator) attempt(s side) op {
	if g.iwarp {
		return g.attemptIWARP(s)
	}
	own := &g.sides[s]
	gone := own.state == qpstate.Err || own.state == qpstate.Reset || own.state == closed
	roll := g.IntN(100)
	switch {
	case gone && !g.oneIn(3), roll < 1:
		return g.connect()
	case own.state == closed:
	case roll < 50:
		return g.postSends(s)
	case roll < 80:
		return g.postReceives(s)
	case roll < 85:
		return g.replaceSpare(s)
	case roll < 91:
		return g.advance(s)
	case roll < 93 && own.state == qpstate.RTS && g.transport != qpstate.UD:
		return grant{s, pick(g.chooser, remoteRights, remoteRights&qpstate.Access(g.Uint32()))}
	case roll < 97 && g.transport != qpstate.UD:
		return g.replaceWindow(s)
	case roll == 97 && own.state != qpstate.Reset:
		return modify{s, qpstate.Err}
	case roll == 98:
		g.dropQueues(s)
		return modify{s, qpstate.Reset}
	case roll == 99:
		g.dropQueues(s)
		return closeQP{s}
	}
	return nil
}

// advance moves a side one state further, up to SQD. A step of postSends leads back from there.
func (g *generator) advance(s side) op {
	own := &g.sides[s]
	peer := &g.sides[s.peer()]
	switch {
	case own.state < qpstate.Init || own.state > qpstate.RTS,
		lostWithoutTimeout.covers(own.state == qpstate.Init && len(peer.sends) > 0 && peer.state == qpstate.RTS),
		own.state == qpstate.RTS && !own.mayPause():
		return nil
	}
	return modify{s, own.state + 1}
}

func (r *sideState) mayPause() bool {
	const slots = 2 * queueDepth // in rxe's ring
	return !noPause.applies() && !pauseUnderWay.covers(len(r.sends) > 0) && !neverDrains.covers(r.posted >= slots)
}

// replaceSpare is the only way to get a request with a bad local key, since the library refuses one at the
// post.
func (g *generator) replaceSpare(s side) op {
	sends := g.sides[s].sends
	for i, r := range sends {
		if r.spare && !r.inline && (localErrorFlushes.covers(i > 0) || readsAhead.covers(r.fetches())) {
			return nil
		}
	}
	if !g.mayRevoke(s, keySpare) {
		return nil
	}
	return replaceSpare{s}
}

func (g *generator) replaceWindow(s side) op {
	own := &g.sides[s]
	for i, r := range own.sends {
		if localErrorFlushes.covers(r.verb == verbBind && i > 0) {
			return nil
		}
	}
	if !g.mayRevoke(s, keyWindow) {
		return nil
	}
	own.window = windowInfo{}
	return replaceWindow{s}
}

func (g *generator) mayRevoke(s side, key keyName) bool {
	return !revokedMidway.covers(slices.ContainsFunc(g.sides[s.peer()].sends, func(r request) bool {
		return r.key == key && g.isLongWriteImm(r)
	}))
}

// isLongWriteImm reports whether a request has written something by the time that it needs a receive.
func (g *generator) isLongWriteImm(r request) bool {
	return r.verb == verbWriteImm && r.total() > g.mtu.Bytes()
}

func (g *generator) id(s side, q queue) uint64 {
	g.serial++
	return makeID(g.serial, s, q)
}

// size is most often beside a multiple of the MTU.
func (g *generator) size(limit int) int {
	packets := g.IntN(4) + 1
	return min(limit, pick(g.chooser, 0, 1+g.IntN(maxInline), 1+g.IntN(maxInline), packets*g.mtu.Bytes()+g.IntN(3)-1, g.IntN(limit+1)))
}

// scatter cuts size bytes into pieces, which lie in any order in room.
func (g *generator) scatter(size int, room piece) buffers {
	b := buffers{spare: g.oneIn(4)}
	for left := pick(g.chooser, 1, 1, 2, maxPieces); size > 0; left-- {
		n := size
		if left > 1 {
			n = 1 + upTo(g.chooser, size-1)
		}
		b.pieces = append(b.pieces, piece{len: n})
		size = size - n
	}
	slack := room.len - b.total()
	for _, i := range g.Perm(len(b.pieces)) {
		gap := upTo(g.chooser, slack)
		b.pieces[i].at = room.at + gap
		room.at = room.at + gap + b.pieces[i].len
		slack = slack - gap
	}
	return b
}

func (g *generator) postReceives(s side) op {
	own := &g.sides[s]
	depth := queueDepth
	least := 0
	if g.transport == qpstate.UD {
		depth = 4
		least = ah.GRHLen
	}
	if own.state == qpstate.Reset || len(own.receives) == depth {
		return nil
	}
	// A send of the peer's that is being retried can fail the QP in the middle of the post.
	mayFail := own.state == qpstate.Err || len(g.sides[s.peer()].sends) > 0
	o := postReceives{side: s, flush: noFlushInErr.covers(mayFail && !g.shared)}
	for range 1 + g.IntN(depth-len(own.receives)) {
		room := piece{sinkAt, areaLen}
		if g.transport == qpstate.UD { // no datagram may land on another's header
			room.len /= depth
			n := len(own.receives)
			if n > 0 {
				room.at += ((own.receives[n-1].pieces[0].at-sinkAt)/room.len + 1) % depth * room.len
			}
		}
		r := receive{g.id(s, recvQueue), g.scatter(rarely(g.chooser, room.len-g.IntN(30), least+g.size(room.len-least)), room)}
		o.receives = append(o.receives, r)
		own.receives = append(own.receives, r)
	}
	return o
}

func (g *generator) postSends(s side) op {
	own := &g.sides[s]
	peer := &g.sides[s.peer()]
	room := queueDepth - len(own.sends)
	if own.state == qpstate.SQD && !g.oneIn(2) {
		return g.batch(postSends{side: s, resume: true}, room)
	}
	unreachable := peer.state < qpstate.RTR || peer.state >= qpstate.Err
	giveUp := g.transport == qpstate.RC && own.state == qpstate.RTS && unreachable && g.oneIn(2) && own.mayPause()
	if own.state < qpstate.RTS || noSendBeforeRTS.covers(!own.wasInRTS) || room < 2 { // one place is kept for the post that resumes
		return nil
	}
	return g.batch(postSends{side: s, giveUp: giveUp, retries: upTo[qpstate.RetryCount](g.chooser, 2)}, room-1)
}

func (g *generator) batch(o postSends, room int) op {
	own := &g.sides[o.side]
	g.timed = g.timed || o.giveUp
	sendsIdleAfterSQD.covers(o.resume && len(own.sends) > 0)
	for left := 1 + g.IntN(min(room, 4)); left > 0; {
		r, ok := g.request(o.side)
		r.fence = r.fence || g.oneIn(8)
		if !ok || !g.survivesRetry(o, r) {
			continue
		}
		g.claimWindow(o.side, r)
		left = left - 1
		own.posted = own.posted + 1
		// The last one's completion tells when all are done.
		r.id = g.id(o.side, sendQueue)
		r.unsignaled = left > 0 && r.verb != verbBind && r.verb != verbInvalidate && g.oneIn(3)
		o.requests = append(o.requests, r)
		own.sends = append(own.sends, r)
	}
	return o
}

// withoutReceive returns the rest of a side's send queue, with next added, from the first request that will
// find no receive.
func (g *generator) withoutReceive(s side, next request) []request {
	queue := append(slices.Clone(g.sides[s].sends), next)
	receives := len(g.sides[s.peer()].receives)
	for i, r := range queue {
		if r.takesReceive() {
			receives--
			if receives < 0 {
				return queue[i:]
			}
		}
	}
	return nil
}

// survivesRetry reports whether the real device handles r correctly if r, or a request before it, has to be
// retried.
func (g *generator) survivesRetry(o postSends, r request) bool {
	failing := g.withoutReceive(o.side, r)
	switch {
	case wholeMessages.covers(len(failing) > 0 && g.isLongWriteImm(r)):
		return false
	case g.transport == qpstate.UC:
		return !brokenMessage.covers(len(failing) > 0 && g.isLongWriteImm(r))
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

// request picks a request at random, and reports false if it does not suit the state.
func (g *generator) request(s side) (r request, ok bool) {
	own := &g.sides[s]
	peer := &g.sides[s.peer()]
	r = request{verb: pick(g.chooser, verbsOf[g.transport]...), key: rarely(g.chooser, keyRight, keyWrong), value: g.Uint64()}
	size := g.size(areaLen - 32)
	switch {
	case r.verb == verbBind:
		return r, g.bind(own, &r)
	case r.verb == verbInvalidate:
		return r, !noInvalidateOnUC.covers(g.transport == qpstate.UC) && g.invalidate(own, &r) && g.mayRevoke(s, keyWindow)
	case r.takesReceive() && len(peer.receives) == 0 && !g.oneIn(4),
		r.verb == verbSendInvalidate && !g.invalidate(peer, &r):
		return r, false
	case g.transport == qpstate.UD:
		size = min(size, mtu.MTU1024.Bytes())
	case r.atomic():
		size = 8
	}
	if !r.sends() && !g.chooseTarget(peer, &r, size) {
		return r, false
	}
	from := sourceAt
	// Only a fence makes it safe to send what a read brings.
	r.fence = (r.verb == verbWrite || r.verb == verbSend) && g.oneIn(6)
	if r.fence || r.fetches() {
		from = sinkAt
	}
	r.buffers = g.scatter(size, piece{from, areaLen})
	if r.atomic() {
		r.pieces = []piece{{from + upTo(g.chooser, areaLen-size), size}}
	}
	r.inline = from == sourceAt && size <= maxInline && g.oneIn(2)
	r.solicited = r.takesReceive() && g.oneIn(8)
	return r, true
}

// chooseTarget chooses the key and the range of a read, write or atomic.
func (g *generator) chooseTarget(peer *sideState, r *request, size int) bool {
	r.key = rarely(g.chooser, pick(g.chooser, keyRight, keyRight, keySpare), pick(g.chooser,
		keyWrong, keyReadOnly, keyWriteOnly, keyAtomicOnly, keyOtherPD, keyClosed, keyWindow, keyWrongWindow))
	if peer.window.state == windowBound && g.oneIn(2) {
		r.key = keyWindow
	}
	room := areaLen
	unit := 1
	if r.atomic() {
		unit = 8
	}
	if r.key == keyWindow {
		if peer.window.state == windowInDoubt || outsideWindow.covers(peer.window.state == windowBound && size > peer.window.len) {
			return false
		}
		room = max(peer.window.len, size)
	}
	r.offset = upTo(g.chooser, room-size) / unit * unit
	if r.key != keyWindow && g.oneIn(30) {
		r.offset = pick(g.chooser, -unit, room-size+unit)
	}
	if r.verb == verbCompareSwap && r.offset >= 0 && r.offset+size <= room && g.oneIn(2) {
		r.compare = binary.NativeEndian.Uint64(peer.memory[targetAt+r.offset:])
	}
	return true
}

func (g *generator) bind(own *sideState, r *request) bool {
	at := 8 * upTo(g.chooser, 100)
	r.pieces = []piece{{targetAt + at, areaLen - at - upTo(g.chooser, 1000)}}
	r.access = rarely(g.chooser, remoteRights, remoteRights&qpstate.Access(g.Uint32())) | pick(g.chooser, 0, qpstate.ZeroBased)
	return own.window.state == windowFree // the library refuses any other
}

// invalidate chooses a key of the owner's to revoke. The library lets only the peer name a wrong one.
func (g *generator) invalidate(owner *sideState, r *request) bool {
	r.key = keyWindow
	if r.verb == verbSendInvalidate && g.oneIn(20) && !wrongKeyFailsSender.covers(true) {
		r.key = pick(g.chooser, keyWrongWindow, keySpare)
		return true
	}
	return !freeWindow.covers(owner.window.state != windowBound) && g.oneIn(2)
}

// claimWindow notes that a request may change a window.
func (g *generator) claimWindow(s side, r request) {
	switch {
	case r.verb == verbBind, r.verb == verbInvalidate && r.key == keyWindow:
		g.sides[s].window.state = windowInDoubt
	case r.verb == verbSendInvalidate && r.key == keyWindow:
		g.sides[s.peer()].window.state = windowInDoubt
	}
}

// update brings the generator's view up to date with the results of a step.
func (g *generator) update(seen [2]observation) {
	for s := range g.sides {
		own := &g.sides[s]
		own.observation = seen[s]
		own.wasInRTS = own.wasInRTS || own.state == qpstate.RTS
		for _, o := range own.done[sendQueue] {
			for len(own.sends) > 0 && own.sends[0].id <= o.ID {
				if o.Opcode == sideway.OpBind && own.sends[0].id == o.ID {
					own.window = windowInfo{windowBound, own.sends[0].total()}
				}
				own.sends = own.sends[1:]
			}
			if o.Opcode == sideway.OpLocalInvalidate {
				own.window = windowInfo{}
			}
		}
		g.timed = g.timed || g.transport == qpstate.RC && g.rnrRetry == qpstate.RNRRetryForever && slices.ContainsFunc(own.sends, request.takesReceive)
		for _, o := range own.done[recvQueue] {
			own.receives = slices.DeleteFunc(own.receives, func(r receive) bool { return r.id == o.ID })
			if o.Invalidated {
				own.window = windowInfo{}
			}
		}
	}
}
