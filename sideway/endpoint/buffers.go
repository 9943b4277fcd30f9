package endpoint

// This file sizes the buffers that frames and copied transfers go through.
//
// An endpoint starts with 64 KiB: one slab of small buffers to send from, and one to receive into.
// It keeps those, and they can carry anything, so all that follows is only for speed. A sender
// that has had to cut enough bytes into small pieces takes a slab of larger buffers, and asks the
// peer to resize its receives. The peer's answer names the first frame that will find the new
// size, and the sender uses up the receives before that one, with empty frames if it has no
// others. When the larger buffers have not been used for a while, it goes back the same way.
//
// Each slab belongs to one endpoint and has no remote access, so a peer can reach none of it.

import (
	"bytes"
	"cmp"
	"context"
	"math/bits"
	"slices"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

const (
	cacheLine = 64
	// frameOverhead is the room that a grown frame has for headers, beside a power of two of payload.
	frameOverhead = 64
	// maxDataPayload is the most that buffers grow to, unless the eager limit is higher. Sixteen
	// of them hold what a link of 400 Gb/s carries in 10 µs.
	maxDataPayload = 32 << 10
	// growAfter is how many bytes must have been cut up before buffers grow.
	growAfter = 64 << 10
)

// shrinkAfter is how often an endpoint with grown buffers looks whether they were used.
var shrinkAfter = time.Second

// slab is registered memory, cut into buffers of one size.
type slab struct {
	region      *bridge.Buffer[*sideway.MR]
	offset      int // of memory in the region, which the two base slabs share
	memory      []byte
	size, count int
	free        []int // the indices of a send slab's free buffers; the last one is warm in the cache
	retired     bool  // it is to be closed once all its buffers are free
}

// buffer is one of a slab's buffers.
type buffer struct {
	slab  *slab
	index int
}

func newSlab(region *bridge.Buffer[*sideway.MR], offset, size, count int) *slab {
	s := &slab{region: region, offset: offset, memory: region.MR.Bytes()[offset:][:size*count], size: size, count: count}
	for i := range count {
		s.free = append(s.free, i)
	}
	return s
}

func (s *slab) buffer(index int) buffer { return buffer{s, index} }

func (s *slab) take() buffer {
	last := len(s.free) - 1
	index := s.free[last]
	s.free = s.free[:last]
	return buffer{s, index}
}

// halfUsed reports whether it is time to ask for a completion, which frees the buffers before it.
func (s *slab) halfUsed() bool { return len(s.free) <= s.count/2 }

func (b buffer) bytes() []byte { return b.slab.memory[b.index*b.slab.size:][:b.slab.size] }

func (b buffer) prefix(n int) sideway.Buffer {
	return b.slab.region.MR.Range(b.slab.offset+b.index*b.slab.size, n)
}

func (b buffer) whole() sideway.Buffer { return b.prefix(b.slab.size) }

// freeBuffer takes back a send buffer.
func (e *Endpoint) freeBuffer(b buffer) {
	s := b.slab
	s.free = append(s.free, b.index)
	if s.retired && len(s.free) == s.count {
		e.closeSlab(s)
	}
}

// resizeState is how far the sender has come with a change of size.
type resizeState uint8

const (
	sizeSteady     resizeState = iota
	sizeAllocating             // the registrar is making a slab
	sizeAsked                  // the sender waits for the answer
	sizeSwitching              // frames are using up the receives of the former size
)

// growth is the state of an endpoint's resizing.
type growth struct {
	limit int // the largest buffer

	// The sending side.
	state    resizeState
	cut      int  // bytes that larger buffers would have spared being cut up
	refused  bool // memory is short here or at the peer, so there is no point in trying before the next look
	used     bool // a grown buffer was needed since the last look
	timer    *time.Timer
	nextSize int // of the peer's receives, from frame switchAt on
	switchAt uint64

	// owesAnswer is set on the receiving side, from a request until its answer is in a frame.
	owesAnswer bool
}

// noteUse records that n bytes went through one buffer.
func (g *growth) noteUse(n int, base *slab) {
	if n > base.size {
		g.used = true
	}
}

// bufferSizeFor returns the size of a grown buffer that holds a payload.
func (g *growth) bufferSizeFor(payload int) int {
	return min(1<<bits.Len(uint(payload-1))+frameOverhead, g.limit)
}

// wantFrames says that n bytes were sent that would have gone best in frames with room for payload.
func (e *Endpoint) wantFrames(payload, n int) {
	if payload+frameOverhead > e.tx.frameSize() && e.growth.isDue(payload, n, e.tx.frameSize()) {
		e.grow(payload, e.askResize)
	}
}

// wantSendBuffers is wantFrames for a copied transfer, in which the peer's receives play no part.
func (e *Endpoint) wantSendBuffers(payload, n int) {
	if payload > e.tx.buffers.size && e.growth.isDue(payload, n, e.tx.buffers.size) {
		e.grow(payload, func(int) {})
	}
}

func (g *growth) isDue(payload, n, size int) bool {
	if g.state != sizeSteady || g.refused || g.bufferSizeFor(payload) <= size {
		return false
	}
	g.cut += n
	return g.cut >= growAfter
}

// grow gets send buffers for a payload, or the largest that memory allows, and then calls next
// with their size.
func (e *Endpoint) grow(payload int, next func(size int)) {
	g, tx := &e.growth, &e.tx
	size := g.bufferSizeFor(payload)
	g.cut, g.used = 0, true
	if g.timer == nil {
		g.timer = time.AfterFunc(shrinkAfter, e.shrinkIfUnused)
	}
	if size <= tx.buffers.size {
		next(size)
		return
	}
	g.state = sizeAllocating
	e.allocSlab(size, tx.buffers.size, func(s *slab) {
		g.state = sizeSteady
		g.refused = s == nil || s.size < size
		if s != nil {
			e.switchSendBuffers(s)
		}
		next(tx.buffers.size)
	})
}

func (e *Endpoint) switchSendBuffers(s *slab) {
	tx := &e.tx
	former := tx.buffers
	tx.buffers = s
	if former == s {
		return
	}
	if len(former.free) < former.count {
		tx.signal = true // the last frames from it may be unsignaled
	}
	if former != tx.base {
		former.retired = true
		if len(former.free) == former.count {
			e.closeSlab(former)
		}
	}
}

// askResize asks the peer for receives of a larger size.
func (e *Endpoint) askResize(size int) {
	if size > e.tx.peerSize {
		e.putResize(size)
	}
}

func (e *Endpoint) putResize(size int) {
	if e.ending.local < localFlushing {
		e.growth.state, e.growth.nextSize = sizeAsked, size
		e.out.control.push(control{typ: recordResize, size: size})
	}
}

// takeResized takes the peer's answer to a resize.
func (e *Endpoint) takeResized(size, fromFrame uint64) error {
	g, tx := &e.growth, &e.tx
	if g.state != sizeAsked || size < uint64(tx.peerSize) || size > uint64(g.nextSize) || fromFrame > tx.sent+uint64(e.peer.frames) {
		return protocolErrorf("the peer has receives of %d bytes from frame %d on, which nobody asked for", size, fromFrame)
	}
	if int(size) < g.nextSize {
		g.refused = true
	}
	g.state, g.nextSize, g.switchAt = sizeSwitching, int(size), fromFrame
	return nil
}

// padFrames uses up the peer's receives of the former size, and then ends the change.
func (e *Endpoint) padFrames() {
	g, tx := &e.growth, &e.tx
	if g.state != sizeSwitching || e.ending.local >= localFlushing {
		return
	}
	for tx.sent < g.switchAt {
		if !e.reserve(0) || !e.seal() {
			return
		}
	}
	g.state, tx.peerSize = sizeSteady, g.nextSize
}

// shrinkIfUnused is the timer's look at whether the grown buffers are still needed.
func (e *Endpoint) shrinkIfUnused() {
	e.conn.Lock()
	defer e.conn.Unlock()
	g, tx := &e.growth, &e.tx
	if !e.working() {
		return
	}
	defer e.advance()
	g.refused, g.cut = false, 0
	if g.used || g.state != sizeSteady {
		g.used = false
		g.timer.Reset(shrinkAfter)
		return
	}
	g.timer = nil
	e.switchSendBuffers(tx.base)
	base := baseFrameSize(e.peer.frames)
	if tx.peerSize > base {
		tx.peerSize = base
		e.putResize(base)
	}
}

// takeResize takes the peer's request for receives of another size.
func (e *Endpoint) takeResize(asked uint64) error {
	g, rx := &e.growth, &e.rx
	if g.owesAnswer || rx.former != nil {
		return protocolErrorf("the peer asks for a resize before the last one is over")
	}
	g.owesAnswer = true
	size := int(min(asked, uint64(g.limit))) &^ (cacheLine - 1)
	switch {
	case size <= rx.base.size:
		e.switchReceives(rx.base)
		if e.in.backlog.Len() == 0 {
			e.in.backlog = bytes.Buffer{} // the burst is over
		}
	case size <= rx.buffers.size:
		e.switchReceives(rx.buffers)
	default:
		e.allocSlab(size, rx.buffers.size, func(s *slab) { e.switchReceives(cmp.Or(s, rx.buffers)) })
	}
	return nil
}

// switchReceives posts the receives from now on in a slab, and tells the peer.
func (e *Endpoint) switchReceives(s *slab) {
	rx := &e.rx
	if s != rx.buffers {
		rx.former, rx.buffers, rx.switchAt = rx.buffers, s, rx.posted
		e.retireFormerReceives()
	}
	e.out.control.push(control{typ: recordResized, size: s.size, fromFrame: rx.switchAt})
}

// retireFormerReceives closes the slab of the former size, if no receive is left in it.
func (e *Endpoint) retireFormerReceives() {
	rx := &e.rx
	if rx.received < rx.switchAt {
		return
	}
	if rx.former != rx.base {
		e.closeSlab(rx.former)
	}
	rx.former = nil
}

// allocSlab has the registrar make a slab of buffers of the size or, if locked memory is short, of
// a smaller one above the floor. It then calls done, with nil if there is none.
func (e *Endpoint) allocSlab(size, floor int, done func(*slab)) {
	var s *slab
	e.offload(func() {
		for ; s == nil && size > floor; size = (size-frameOverhead)/2&^(cacheLine-1) + frameOverhead {
			s = e.tryAllocSlab(size)
		}
	}, func() {
		if s != nil {
			e.mem.slabs = append(e.mem.slabs, s)
			e.countRegistration(len(s.memory))
		}
		done(s)
	})
}

func (e *Endpoint) tryAllocSlab(size int) *slab {
	total := size * e.self.frames
	if !lockedMemory.take(total) {
		return nil
	}
	var region *bridge.Buffer[*sideway.MR]
	err := e.conn.Control(context.Background(), func() (err error) {
		region, err = bridge.NewBuffer(e.pd, total, sideway.LocalWrite)
		return err
	})
	if err != nil {
		lockedMemory.give(total)
		return nil
	}
	return newSlab(region, 0, size, e.self.frames)
}

// closeSlab has the registrar free a grown slab that is no longer in use.
func (e *Endpoint) closeSlab(s *slab) {
	var err error
	e.offload(func() { err = e.conn.Control(context.Background(), s.close) }, func() {
		if err == nil { // otherwise Close tries again, and reports it
			e.mem.slabs = slices.DeleteFunc(e.mem.slabs, func(other *slab) bool { return other == s })
			e.countRelease(len(s.memory))
		}
	})
}

// close frees a grown slab.
func (s *slab) close() error {
	if err := s.region.Close(); err != nil {
		return err
	}
	lockedMemory.give(len(s.memory))
	return nil
}
