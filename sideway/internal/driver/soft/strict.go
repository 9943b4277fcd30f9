package soft

// A strict opening of a device takes the liberties that the specification gives a NIC, so
// that a program which is right only by luck fails its tests.
//
// A buffer is on loan to the device from its post until its completion is polled. Each
// queue of a QP keeps a ledger of its loans, oldest first:
//
//  1. The post of a send or write records a checksum of its buffers.
//  2. When a receive, read or atomic has landed, its bytes are moved aside and the buffers
//     get their complement, which is recorded in the same way.
//  3. A poll settles one loan for each slot that it frees. It reports a checksum that has
//     changed, unless the device itself has written there since, and it puts the bytes back.
//
// Loans are settled early wherever a right program may rely on the buffer: when its QP
// goes to ERR or RESET or is closed, when its region is closed, and, for reads and
// atomics, when a fenced request starts behind them. The loan of a send or write also ends
// when the program can see a later message from the peer, since that may be the answer to it.
//
// A ledger's lock comes after those of queues, CQs and windows; that of receives comes first.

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
	Callers []uintptr // of the post
}

// Strict returns an opener whose device holds its user to the specification. report hears
// once of each place whose posts were misused. It must not call the device.
func (d *Device) Strict(report func(Misuse)) driver.Opener {
	return func(onEvent func(driver.EventType, uint8)) (driver.Device, error) {
		return d.open(onEvent, &strictness{report: report, sites: map[callStack]*site{}})
	}
}

// strictness belongs to one strict opening. It is nil on all others.
type strictness struct {
	report func(Misuse)

	mu    sync.Mutex // taken last
	sites map[callStack]*site
}

// callStack is deep enough to lead out of the library.
type callStack [16]uintptr

// site is where a request was posted.
type site struct {
	stack    callStack
	reported atomic.Bool
}

func (s *strictness) currentSite() *site {
	var stack callStack
	runtime.Callers(3, stack[:])
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.sites[stack]
	if found == nil {
		found = &site{stack: stack}
		s.sites[stack] = found
	}
	return found
}

// maxHidden is how much of one message is kept back until its completion is polled.
const maxHidden = 16 << 20

// loan is the buffers of one request.
type loan struct {
	id     uint64
	kind   string // such as "send"
	site   *site
	pieces []piece // empty once settled
	sum    uint32
	since  uint64 // the position of deviceWrites when sum was taken
	hidden []byte // what belongs in the pieces, if anything
	// answers is, for a receive, how many sends had gone out when it landed.
	answers uint32

	// pieces and hidden start out in these, so that small requests allocate nothing.
	pieceRoom  [1]piece
	hiddenRoom [64]byte
}

// piece is memory that may be touched only while its region is pinned.
type piece struct {
	region *region
	memory []byte
}

// record makes the first n bytes of a list the loan's pieces. It leaves bad keys to
// the request, which fails on them.
func (l *loan) record(p *pd, list *scatter, n uint64) {
	l.pieces, l.hidden = l.pieces[:0], l.hidden[:0]
	for i := 0; i < list.count && n > 0; i++ {
		sge := list.at(i)
		size := min(n, uint64(sge.Len))
		n -= size
		memory, r := p.pin(sge.LKey, sge.Addr, size, 0)
		if r == nil {
			l.pieces = l.pieces[:0]
			return
		}
		l.pieces = append(l.pieces, piece{r, memory})
		r.unpin()
	}
}

// withMemory calls f, unless a region of the loan has been closed.
func (l *loan) withMemory(f func()) {
	pinned := 0
	for pinned < len(l.pieces) && l.pieces[pinned].region.pin() {
		pinned++
	}
	if pinned == len(l.pieces) {
		f()
	}
	for _, p := range l.pieces[:pinned] {
		p.region.unpin()
	}
}

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

func (l *loan) checksum() (sum uint32) {
	for _, p := range l.pieces {
		sum = crc32.Update(sum, castagnoli(), p.memory)
	}
	return sum
}

// watch remembers what the pieces hold now.
func (l *loan) watch() {
	l.since = deviceWrites.position()
	l.sum = l.checksum()
}

var allOnes = sync.OnceValue(func() []byte { return slices.Repeat([]byte{0xff}, 4096) })

// hide fills the pieces with the complement of what belongs there.
func (l *loan) hide() {
	source := l.hidden
	for _, p := range l.pieces {
		deviceWrites.add(p.memory)
		for rest := p.memory; len(rest) > 0; {
			n := subtle.XORBytes(rest, source[:len(rest)], allOnes())
			rest, source = rest[n:], source[n:]
		}
		deviceWrites.add(p.memory)
	}
	l.watch()
}

// reveal is not shown to the race detector, since a later message may rightly be landing in
// the same buffer. The detector saw this one land.
func (l *loan) reveal() {
	rest := l.hidden
	for _, p := range l.pieces {
		deviceWrites.add(p.memory)
		copyToTarget(p.memory, rest[:len(p.memory)])
		rest = rest[len(p.memory):]
		deviceWrites.add(p.memory)
	}
}

// settle ends a loan, if it has not ended yet.
func (s *strictness) settle(l *loan) {
	if len(l.pieces) == 0 {
		return
	}
	l.withMemory(func() {
		if l.checksum() != l.sum && !deviceWrites.mayHaveTouched(l.pieces, l.since) {
			s.reportChange(l)
		}
		if len(l.hidden) > 0 {
			l.reveal()
		}
	})
	clear(l.pieces)
	l.pieces, l.hidden = l.pieces[:0], l.hidden[:0]
}

func (s *strictness) reportChange(l *loan) {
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

// ledger has a loan for each request of a queue that still takes a slot. That of a receive
// queue gets it when the receive completes.
type ledger struct {
	mu    sync.Mutex
	loans fifo[loan]
	first uint32 // the number of the oldest loan
}

// add appends a loan of nothing, and returns its number. The caller holds the lock.
func (g *ledger) add(id uint64, kind string, where *site) (*loan, uint32) {
	l := g.loans.push()
	l.id, l.kind, l.site = id, kind, where
	if l.pieces == nil {
		l.pieces, l.hidden = l.pieceRoom[:0], l.hiddenRoom[:0]
	}
	return l, g.first + uint32(g.loans.len-1)
}

// loans is the strict part of a QP.
type loans struct {
	*strictness
	sends, receives ledger

	landed []byte // of the receive that is being filled; guarded by the QP's rq.mu

	sent     atomic.Uint32 // the number of the first send that has not gone out
	answered uint32        // likewise of the first that has no answer; guarded by sends.mu
}

var requestKinds = [len(completionOps)]string{
	driver.OpWrite: "write", driver.OpWriteImm: "write", driver.OpRead: "read",
	driver.OpSend: "send", driver.OpSendImm: "send", driver.OpSendInvalidate: "send",
	driver.OpCompareSwap: "atomic", driver.OpFetchAdd: "atomic",
}

// lendSends records the newest requests of the send queue.
func (q *qp) lendSends(count int) {
	g, wqes, where := &q.loans.sends, &q.sq.wqes, q.loans.currentSite()
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := wqes.len - count; i < wqes.len; i++ {
		w := wqes.at(i)
		l, number := g.add(w.ID, requestKinds[w.Op], where)
		w.loan = number
		if !fetches(w.Op) && w.Flags&driver.Inline == 0 && q.state() != qpstate.Err {
			l.record(q.pd, &w.scatter, w.total)
			l.withMemory(l.watch)
		}
	}
}

// hideFetched follows the last byte of a read or atomic.
func (q *qp) hideFetched(w *sendWQE) {
	g := &q.loans.sends
	g.mu.Lock()
	defer g.mu.Unlock()
	l := g.loans.at(int(w.loan - g.first))
	l.record(q.pd, &w.scatter, min(w.total, maxHidden))
	l.withMemory(func() {
		for _, p := range l.pieces {
			l.hidden = append(l.hidden, p.memory...)
		}
		l.hide()
	})
}

// landing keeps a copy of what goes into the receive that is held. The buffer itself will not
// do, since the poll of an earlier receive into the same one may overwrite it at any moment.
func (s *loans) landing(offset uint32, data []byte) {
	if offset == 0 {
		s.landed = s.landed[:0]
	}
	if offset < maxHidden {
		for len(s.landed) < int(offset) {
			s.landed = append(s.landed, 0) // where a datagram has no GRH
		}
		s.landed = append(s.landed, data...)
	}
}

// hideReceived precedes the completion of the receive that is held.
func (q *qp) hideReceived(outcome driver.Outcome) {
	g, w := &q.loans.receives, &q.rq.wqe
	g.mu.Lock()
	defer g.mu.Unlock()
	l, _ := g.add(w.id, "receive", w.site)
	l.answers = q.loans.sent.Load()
	if outcome.Status == driver.Success && outcome.Op == driver.DoneRecv {
		l.record(q.receives().pd, &w.scatter, min(uint64(outcome.Len), maxHidden))
		l.hidden = append(l.hidden, q.loans.landed[:min(outcome.Len, maxHidden)]...)
		l.withMemory(l.hide)
	}
}

// polled settles the loans whose slots a completion frees.
func (s *loans) polled(e *entry) {
	g := &s.sends
	if e.receive {
		g = &s.receives
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if e.receive {
		s.settleAnswered(g.loans.at(0).answers)
	}
	for range e.frees {
		s.settle(g.loans.at(0))
		g.loans.pop()
		g.first++
	}
}

// settleAnswered ends the loans of the sends and writes whose numbers are below next.
func (s *loans) settleAnswered(next uint32) {
	g := &s.sends
	g.mu.Lock()
	defer g.mu.Unlock()
	// Numbers wrap around, so their differences are compared.
	for i := max(0, int32(s.answered-g.first)); i < int32(next-g.first); i++ {
		if l := g.loans.at(int(i)); len(l.hidden) == 0 {
			s.settle(l)
		}
		s.answered = g.first + uint32(i) + 1
	}
}

// settleEarly settles the loans of a ledger that are due. They keep their places.
func (s *loans) settleEarly(g *ledger, due func(*loan) bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := range g.loans.len {
		if l := g.loans.at(i); due(l) {
			s.settle(l)
		}
	}
}

// fenced lets a request use what the reads and atomics before it have brought.
func (s *loans) fenced() {
	s.settleEarly(&s.sends, func(l *loan) bool { return len(l.hidden) > 0 })
}

// settleAll is for a QP that will touch its buffers no more.
func (s *loans) settleAll() {
	all := func(*loan) bool { return true }
	s.settleEarly(&s.sends, all)
	s.settleEarly(&s.receives, all)
}

// reset empties the ledgers, once the QP's completions have been dropped.
func (s *loans) reset() {
	s.settleAll()
	for _, g := range []*ledger{&s.sends, &s.receives} {
		g.mu.Lock()
		g.first += uint32(g.loans.len)
		g.loans = fifo[loan]{}
		g.mu.Unlock()
	}
}

// settleLoans gives a region's memory back to its owner, who is about to close it.
func (r *region) settleLoans() {
	uses := func(l *loan) bool {
		return slices.ContainsFunc(l.pieces, func(p piece) bool { return p.region == r })
	}
	for _, q := range r.dev.allQPs() {
		if q.pd == r.pd || q.srq != nil && q.srq.posted.pd == r.pd {
			q.loans.settleEarly(&q.loans.sends, uses)
			q.loans.settleEarly(&q.loans.receives, uses)
		}
	}
}

// deviceWrites is what strict devices have written lately. A program may rightly send from
// memory that a peer writes, or that a receive or read fills, and that is not its change.
// Each write is added before and after it is made, so that one in progress is never missed.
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

// mayHaveTouched is true too if the log does not go back that far.
func (w *writeLog) mayHaveTouched(pieces []piece, since uint64) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.count-since > writeLogLen {
		return true
	}
	for _, p := range pieces {
		watched := rangeOf(p.memory)
		for i := since; i < w.count; i++ {
			if written := w.entries[i%writeLogLen]; written.start < watched.end && watched.start < written.end {
				return true
			}
		}
	}
	return false
}

// writing is called before and after the device writes memory of the PD.
func (p *pd) writing(memory []byte) {
	if p.strict != nil {
		deviceWrites.add(memory)
	}
}
