package endpoint

// This file sizes the buffers that frames, and copied reads and writes, go through.
//
// An endpoint starts with 64 KiB: one slab of small buffers to send from, and one to receive into. It keeps
// those, and they can carry anything, so resizing is only for speed. It takes these steps, which resizeState
// names:
//
//  1. A sender that has had to cut enough bytes into small pieces allocates a slab of larger buffers.
//  2. It asks the peer to resize its receives. The answer names the first frame that will find the new size.
//  3. It uses up the receives before that one, with empty frames if it has no others.
//
// When the larger buffers have not been used for a while, it goes back the same way.
//
// Each slab belongs to one endpoint and is registered with no remote access.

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

// shrinkAfter is how often an endpoint with grown buffers checks whether they were used.
var shrinkAfter = time.Second

// slab is registered memory, cut into buffers of one size.
type slab struct {
	region      *bridge.Buffer[*sideway.MR]
	offset      int // where memory starts in the region, which the two base slabs share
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
	sizeAllocating             // the memory worker is making a slab
	sizeAsked                  // the sender waits for the answer
	sizeSwitching              // frames are using up the receives of the former size
)

// resizer is the state of an endpoint's resizing.
type resizer struct {
	limit int // the size of the largest buffer

	// The sending side. The timer clears fragmented, memoryShort and usedLately at each check.
	state       resizeState
	fragmented  int  // how many bytes were cut into pieces that larger buffers would have held whole
	memoryShort bool // this side or the peer could not get the size that was wanted, so it is not tried again
	usedLately  bool // a grown buffer was needed
	timer       *time.Timer
	nextSize    int // the size of the peer's receives from frame switchAt on
	switchAt    uint64

	// answerDue is set on the receiving side, from a request until its answer is in a frame.
	answerDue bool
}

// noteUse records that n bytes went through one buffer.
func (g *resizer) noteUse(n int, base *slab) {
	if n > base.size {
		g.usedLately = true
	}
}

// bufferSizeFor returns the size of a grown buffer that holds a payload.
func (g *resizer) bufferSizeFor(payload int) int {
	return min(1<<bits.Len(uint(payload-1))+frameOverhead, g.limit)
}

// wantFrames is called after n bytes were sent, for which frames with room for payload bytes would have
// been best. If the frames are smaller, it counts those bytes, and grows the frames at growAfter of them.
func (e *Endpoint) wantFrames(payload, n int) {
	if payload+frameOverhead > e.tx.frameSize() && e.resize.isDue(payload, n, e.tx.frameSize()) {
		e.grow(payload, e.askResize)
	}
}

// wantSendBuffers is wantFrames for a copied read or write, in which the peer's receives play no part.
func (e *Endpoint) wantSendBuffers(payload, n int) {
	if payload > e.tx.buffers.size && e.resize.isDue(payload, n, e.tx.buffers.size) {
		e.grow(payload, func(int) {})
	}
}

// isDue counts n more bytes that buffers of the present size have cut up, and reports whether it is time to
// grow.
func (g *resizer) isDue(payload, n, size int) bool {
	if g.state != sizeSteady || g.memoryShort || g.bufferSizeFor(payload) <= size {
		return false
	}
	g.fragmented += n
	return g.fragmented >= growAfter
}

// grow gets send buffers for a payload, or the largest that memory allows, and then calls next
// with their size.
func (e *Endpoint) grow(payload int, next func(size int)) {
	g, tx := &e.resize, &e.tx
	size := g.bufferSizeFor(payload)
	g.fragmented = 0
	g.usedLately = true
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
		g.memoryShort = s == nil || s.size < size
		if s != nil {
			e.switchSendBuffers(s)
		}
		next(tx.buffers.size)
	})
}

// switchSendBuffers sends from another slab from now on. A grown slab that it replaces is closed once its
// buffers are free.
func (e *Endpoint) switchSendBuffers(s *slab) {
	tx := &e.tx
	former := tx.buffers
	tx.buffers = s
	if former == s {
		return
	}
	if len(former.free) < former.count {
		tx.signalNext = true // only a completion frees its buffers, and its last frames may be unsignaled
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
		e.queueResize(size)
	}
}

// queueResize queues a request for receives of that size, unless the shutdown has reached its last frame.
func (e *Endpoint) queueResize(size int) {
	if e.shutdown.local < localLastFrameDue {
		e.resize.state = sizeAsked
		e.resize.nextSize = size
		e.out.control.push(control{typ: recordResize, size: size})
	}
}

// handleResized handles the peer's answer to a resize request.
func (e *Endpoint) handleResized(size, fromFrame uint64) error {
	g, tx := &e.resize, &e.tx
	if g.state != sizeAsked || size < uint64(tx.peerSize) || size > uint64(g.nextSize) || fromFrame > tx.sent+uint64(e.peer.frames) {
		return protocolErrorf("the peer has receives of %d bytes from frame %d on, which nobody asked for", size, fromFrame)
	}
	if int(size) < g.nextSize {
		g.memoryShort = true
	}
	g.state = sizeSwitching
	g.nextSize = int(size)
	g.switchAt = fromFrame
	return nil
}

// padFrames uses up the peer's receives of the former size, and then ends the change.
func (e *Endpoint) padFrames() {
	g, tx := &e.resize, &e.tx
	if g.state != sizeSwitching || e.shutdown.local >= localLastFrameDue {
		return
	}
	for tx.sent < g.switchAt {
		if !e.reserve(0) || !e.sendFrame() {
			return
		}
	}
	g.state = sizeSteady
	tx.peerSize = g.nextSize
}

// shrinkIfUnused goes back to the small buffers if the grown ones were not needed since the timer last called
// it.
func (e *Endpoint) shrinkIfUnused() {
	e.conn.Lock()
	defer e.conn.Unlock()
	g, tx := &e.resize, &e.tx
	if !e.canPost() {
		return
	}
	defer e.progress()
	g.memoryShort = false
	g.fragmented = 0
	if g.usedLately || g.state != sizeSteady {
		g.usedLately = false
		g.timer.Reset(shrinkAfter)
		return
	}
	g.timer = nil
	e.switchSendBuffers(tx.base)
	base := baseFrameSize(e.peer.frames)
	if tx.peerSize > base {
		tx.peerSize = base
		e.queueResize(base)
	}
}

// handleResize handles the peer's request for receives of another size.
func (e *Endpoint) handleResize(asked uint64) error {
	g, rx := &e.resize, &e.rx
	if g.answerDue || rx.former != nil {
		return protocolErrorf("the peer asks for a resize before the last one is over")
	}
	g.answerDue = true
	size := int(min(asked, uint64(g.limit))) &^ (cacheLine - 1)
	switch {
	case size <= rx.base.size:
		e.switchReceives(rx.base)
		if e.in.unexpected.Len() == 0 {
			e.in.unexpected = bytes.Buffer{} // the burst is over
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
		rx.former = rx.buffers
		rx.buffers = s
		rx.switchAt = rx.posted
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

// allocSlab has the memory worker make a slab of buffers of the size or, if locked memory is short, of a
// smaller size above the floor. It then calls done, with nil if there is no slab.
func (e *Endpoint) allocSlab(size, floor int, done func(*slab)) {
	var s *slab
	e.runInWorker(func() {
		for s == nil && size > floor {
			s = e.tryAllocSlab(size)
			halfPayload := (size - frameOverhead) / 2
			size = halfPayload&^(cacheLine-1) + frameOverhead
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

// closeSlab has the memory worker free a grown slab that is no longer in use.
func (e *Endpoint) closeSlab(s *slab) {
	var err error
	e.runInWorker(func() { err = e.conn.Control(context.Background(), s.close) }, func() {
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
