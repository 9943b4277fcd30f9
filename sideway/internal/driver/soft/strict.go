package soft

// A strict opening of a device takes the liberties that the specification gives a NIC, so that a
// program which works only by luck fails its tests.
//
// A buffer belongs to the device from its post until its completion is polled. Each queue of a QP
// tracks the buffers of its requests, oldest first:
//
//  1. The post of a send or write records a checksum of its buffers.
//  2. When the data of a receive, read or atomic has arrived, it is copied aside, and the buffers are
//     scrambled: they get its complement. A checksum of that is recorded in the same way.
//  3. A poll releases one request for each slot that it frees. It reports a checksum that has
//     changed, unless the device itself has written there since. It then restores the data.
//
// Buffers are released early wherever a correct program may use them: when their QP goes to ERR or
// RESET or is closed, when their region is closed, and, for reads and atomics, when a fenced
// request starts behind them. The buffers of a send or write are also released when the program can
// see a later message from the peer, since that may be the answer to it.
//
// The lock of a trackedQueue is taken after those of work queues, CQs and windows. That of the
// receives is taken before that of the sends.

import (
	"crypto/subtle"
	"fmt"
	"hash/crc32"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Misuse is a mistake that a strict device has seen.
type Misuse struct {
	What    string
	Callers []uintptr // the call stack of the post
}

// Strict returns an opener whose device holds its user to the specification. report is called once for each
// place in the code whose buffers were misused. It must not call the device.
func (d *Device) Strict(report func(Misuse)) driver.Opener {
	return func(onEvent func(driver.EventType, uint8)) (driver.Device, error) {
		return d.open(onEvent, &strictMode{report: report, sites: map[callStack]*callSite{}})
	}
}

// strictMode is the state of one strict opening of a device.
type strictMode struct {
	report func(Misuse)

	mu    sync.Mutex // no other lock is taken under it
	sites map[callStack]*callSite
}

// callStack is deep enough to reach from the driver into the user's code.
type callStack [16]uintptr

// callSite is the place in the code where a request was posted.
type callSite struct {
	stack    callStack
	reported atomic.Bool
}

func (s *strictMode) currentCallSite() *callSite {
	var stack callStack
	runtime.Callers(3, stack[:])
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.sites[stack]
	if found == nil {
		found = &callSite{stack: stack}
		s.sites[stack] = found
	}
	return found
}

// maxScrambled is how much of one message is scrambled until its completion is polled.
const maxScrambled = 16 << 20

// trackedRequest is the buffers of one work request.
type trackedRequest struct {
	id       uint64
	kind     string // such as "send"
	site     *callSite
	segments []segment // empty once they are released
	sum      uint32
	since    uint64 // the position of deviceWrites when sum was taken
	data     []byte // what belongs in the segments, while they are scrambled
	// sentBefore is, for a receive, how many sends had gone out when its message arrived.
	sentBefore uint32

	// These are the first storage of segments and data, so that small requests allocate nothing.
	firstSegment [1]segment
	shortData    [64]byte
}

// segment is memory that may be touched only while its region is pinned.
type segment struct {
	region *region
	memory []byte
}

// record starts to track the first n bytes of a list. It tracks nothing if a key is bad, since the request
// will fail on that.
func (l *trackedRequest) record(p *pd, list *scatter, n uint64) {
	l.segments = l.segments[:0]
	l.data = l.data[:0]
	for i := 0; i < list.count && n > 0; i++ {
		sge := list.at(i)
		size := min(n, uint64(sge.Len))
		n -= size
		memory, r := p.pin(sge.LKey, sge.Addr, size, 0)
		if r == nil {
			l.segments = l.segments[:0]
			return
		}
		l.segments = append(l.segments, segment{r, memory})
		r.unpin()
	}
}

// withMemory calls f with the regions of all segments pinned. It does nothing if one has been closed.
func (l *trackedRequest) withMemory(f func()) {
	pinned := 0
	for pinned < len(l.segments) && l.segments[pinned].region.pin() {
		pinned++
	}
	if pinned == len(l.segments) {
		f()
	}
	for _, p := range l.segments[:pinned] {
		p.region.unpin()
	}
}

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

func (l *trackedRequest) checksum() (sum uint32) {
	for _, p := range l.segments {
		sum = crc32.Update(sum, castagnoli(), p.memory)
	}
	return sum
}

// takeChecksum remembers what the segments hold now.
func (l *trackedRequest) takeChecksum() {
	l.since = deviceWrites.position()
	l.sum = l.checksum()
}

var allOnes = sync.OnceValue(func() []byte { return slices.Repeat([]byte{0xff}, 4096) })

// scramble fills the segments with the complement of what belongs there.
func (l *trackedRequest) scramble() {
	source := l.data
	for _, p := range l.segments {
		deviceWrites.add(p.memory)
		for rest := p.memory; len(rest) > 0; {
			n := subtle.XORBytes(rest, source[:len(rest)], allOnes())
			rest = rest[n:]
			source = source[n:]
		}
		deviceWrites.add(p.memory)
	}
	l.takeChecksum()
}

// restore puts the data back. It hides the copy from the race detector, since a later message may rightly be
// arriving in the same buffer. The detector has seen this message arrive.
func (l *trackedRequest) restore() {
	rest := l.data
	for _, p := range l.segments {
		deviceWrites.add(p.memory)
		copyToTarget(p.memory, rest[:len(p.memory)])
		rest = rest[len(p.memory):]
		deviceWrites.add(p.memory)
	}
}

// release gives a request's buffers back to the program, unless that has been done already.
func (s *strictMode) release(l *trackedRequest) {
	if len(l.segments) == 0 {
		return
	}
	l.withMemory(func() {
		if l.checksum() != l.sum && !deviceWrites.mayHaveTouched(l.segments, l.since) {
			s.reportChange(l)
		}
		if len(l.data) > 0 {
			l.restore()
		}
	})
	clear(l.segments)
	l.segments = l.segments[:0]
	l.data = l.data[:0]
}

func (s *strictMode) reportChange(l *trackedRequest) {
	if l.site.reported.Swap(true) {
		return
	}
	stack := l.site.stack
	s.report(Misuse{
		What: fmt.Sprintf("the buffer of the %s with id %d was changed before its completion was polled, "+
			"which can corrupt data on a NIC; wait for the completion, or use another buffer", l.kind, l.id),
		Callers: slices.DeleteFunc(stack[:], func(pc uintptr) bool { return pc == 0 }),
	})
}

// trackedQueue has an entry for each request of a work queue that still takes a slot. A receive gets its
// entry only when it completes.
type trackedQueue struct {
	mu       sync.Mutex
	requests fifo[trackedRequest]
	first    uint32 // the number of the oldest request
}

// add appends a request with no buffers yet, and returns it with its number. The caller holds the lock.
func (g *trackedQueue) add(id uint64, kind string, where *callSite) (*trackedRequest, uint32) {
	l := g.requests.push()
	l.id = id
	l.kind = kind
	l.site = where
	if l.segments == nil {
		l.segments = l.firstSegment[:0]
		l.data = l.shortData[:0]
	}
	return l, g.first + uint32(g.requests.len-1)
}

// bufferTracker tracks the buffers of one QP.
type bufferTracker struct {
	*strictMode
	sends, receives trackedQueue

	// received is a copy of the message that is arriving. The QP's rq.mu guards it.
	received []byte

	// sent is the number of the first send that has not gone out.
	sent atomic.Uint32
	// answered is the number of the first send that no message of the peer has followed. sends.mu guards it.
	answered uint32
}

var requestKinds = [len(completionOps)]string{
	driver.OpWrite: "write", driver.OpWriteImm: "write", driver.OpRead: "read",
	driver.OpSend: "send", driver.OpSendImm: "send", driver.OpSendInvalidate: "send",
	driver.OpCompareSwap: "atomic", driver.OpFetchAdd: "atomic",
	driver.OpAtomicWrite: "atomic write", driver.OpFlush: "flush",
}

// trackSends starts to track the newest count requests of the send queue.
func (q *qp) trackSends(count int) {
	g := &q.tracker.sends
	wqes := &q.sq.wqes
	where := q.tracker.currentCallSite()
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := wqes.len - count; i < wqes.len; i++ {
		w := wqes.at(i)
		l, number := g.add(w.ID, requestKinds[w.Op], where)
		w.trackedAs = number
		if !isReadOrAtomic(w.Op) && w.Flags&driver.Inline == 0 && q.state() != qpstate.Err {
			l.record(q.pd, &w.scatter, w.total)
			l.withMemory(l.takeChecksum)
		}
	}
}

// scrambleResult is called when the last byte of a read or atomic has arrived.
func (q *qp) scrambleResult(w *sendWQE) {
	g := &q.tracker.sends
	g.mu.Lock()
	defer g.mu.Unlock()
	l := g.requests.at(int(w.trackedAs - g.first))
	l.record(q.pd, &w.scatter, min(w.total, maxScrambled))
	l.withMemory(func() {
		for _, p := range l.segments {
			l.data = append(l.data, p.memory...)
		}
		l.scramble()
	})
}

// keepReceived keeps a copy of what goes into the receive that is held. Reading it back from the buffer would
// not do, since the poll of an earlier receive into the same buffer may overwrite that at any moment.
func (s *bufferTracker) keepReceived(offset uint32, data []byte) {
	if offset == 0 {
		s.received = s.received[:0]
	}
	if offset < maxScrambled {
		for len(s.received) < int(offset) {
			s.received = append(s.received, 0) // where a datagram has no GRH
		}
		s.received = append(s.received, data...)
	}
}

// scrambleReceived is called just before the receive that is held completes.
func (q *qp) scrambleReceived(outcome driver.Outcome) {
	g := &q.tracker.receives
	w := &q.rq.wqe
	g.mu.Lock()
	defer g.mu.Unlock()
	l, _ := g.add(w.id, "receive", w.site)
	l.sentBefore = q.tracker.sent.Load()
	if outcome.Status == driver.Success && outcome.Op == driver.DoneRecv {
		l.record(q.receives().pd, &w.scatter, min(uint64(outcome.Len), maxScrambled))
		l.data = append(l.data, q.tracker.received[:min(outcome.Len, maxScrambled)]...)
		l.withMemory(l.scramble)
	}
}

// releasePolled releases the requests whose slots a completion frees.
func (s *bufferTracker) releasePolled(e *entry) {
	g := &s.sends
	if e.receive {
		g = &s.receives
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if e.receive {
		s.releaseAnswered(g.requests.at(0).sentBefore)
	}
	for range e.frees {
		s.release(g.requests.at(0))
		g.requests.pop()
		g.first++
	}
}

// releaseAnswered releases the sends and writes whose numbers are below next.
func (s *bufferTracker) releaseAnswered(next uint32) {
	g := &s.sends
	g.mu.Lock()
	defer g.mu.Unlock()
	// Numbers wrap around, so their differences are compared.
	for i := max(0, int32(s.answered-g.first)); i < int32(next-g.first); i++ {
		l := g.requests.at(int(i))
		if len(l.data) == 0 {
			s.release(l)
		}
		s.answered = g.first + uint32(i) + 1
	}
}

// releaseEarly releases the requests for which due is true. They stay in the queue until they are polled.
func (s *bufferTracker) releaseEarly(g *trackedQueue, due func(*trackedRequest) bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := range g.requests.len {
		l := g.requests.at(i)
		if due(l) {
			s.release(l)
		}
	}
}

// releaseResults lets a fenced request use what the reads and atomics before it have brought.
func (s *bufferTracker) releaseResults() {
	s.releaseEarly(&s.sends, func(l *trackedRequest) bool { return len(l.data) > 0 })
}

// releaseAll is for a QP that will not touch its buffers again.
func (s *bufferTracker) releaseAll() {
	all := func(*trackedRequest) bool { return true }
	s.releaseEarly(&s.sends, all)
	s.releaseEarly(&s.receives, all)
}

// reset empties both queues. The QP's completions must have been dropped.
func (s *bufferTracker) reset() {
	s.releaseAll()
	for _, g := range []*trackedQueue{&s.sends, &s.receives} {
		g.mu.Lock()
		g.first += uint32(g.requests.len)
		g.requests = fifo[trackedRequest]{}
		g.mu.Unlock()
	}
}

// releaseBuffers releases every buffer in a region that is about to be closed.
func (r *region) releaseBuffers() {
	uses := func(l *trackedRequest) bool {
		return slices.ContainsFunc(l.segments, func(p segment) bool { return p.region == r })
	}
	for _, q := range r.dev.allQPs() {
		if q.pd == r.pd || q.srq != nil && q.srq.posted.pd == r.pd {
			q.tracker.releaseEarly(&q.tracker.sends, uses)
			q.tracker.releaseEarly(&q.tracker.receives, uses)
		}
	}
}

// deviceWrites records where strict devices have written lately. A program may rightly send from memory that
// a peer writes, or that a receive or read fills, and such a change is not its mistake. Each write is
// recorded before and after it is made, so that one in progress is never missed.
var deviceWrites writeLog

const writeLogLen = 1 << 14

type writeLog struct {
	mu      sync.Mutex
	count   uint64
	entries [writeLogLen]addressRange
}

type addressRange struct{ start, end uintptr }

func rangeOf(memory []byte) addressRange {
	start := uintptr(unsafe.Pointer(unsafe.SliceData(memory)))
	return addressRange{start, start + uintptr(len(memory))}
}

func (w *writeLog) add(memory []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.entries[w.count%writeLogLen] = rangeOf(memory)
	w.count++
}

func (w *writeLog) position() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.count
}

// mayHaveTouched reports whether a device has written to the segments since that position. It also reports
// true if the log does not go back that far.
func (w *writeLog) mayHaveTouched(segments []segment, since uint64) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.count-since > writeLogLen {
		return true
	}
	for _, p := range segments {
		watched := rangeOf(p.memory)
		for i := since; i < w.count; i++ {
			written := w.entries[i%writeLogLen]
			if written.start < watched.end && watched.start < written.end {
				return true
			}
		}
	}
	return false
}

// logWrite must be called before and after the device writes memory of the PD.
func (p *pd) logWrite(memory []byte) {
	if p.strict != nil {
		deviceWrites.add(memory)
	}
}
