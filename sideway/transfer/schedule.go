package transfer

// This file spreads transfers over the paths. A path is a pair of NICs (peer.go), and a link is the connection
// that a path has at the moment (link.go). A slice is a part of a transfer that one path carries in one go.
//
//  1. split puts a transfer's blocks into groups, by the NICs that their memory prefers, and enqueue queues
//     the groups.
//  2. dispatch lets the groups of all transfers take turns. At its turn, a group gives one slice to the path
//     that would finish it first, among the preferred paths that are up (choose).
//  3. A slice is one operation of the path's endpoint, with any number of blocks (postSlice). It is no larger
//     than the path's share of all that is left, so the paths finish together.
//  4. One goroutine for each Peer takes the completions (takeCompletions), and dispatches again. A slice that
//     has failed goes back into its group, and stops its transfer until transfer.go has dealt with the
//     failure.
//
// Peer.mu guards all of this. Transfers, groups and slices are reused, so that a transfer allocates nothing.

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/rdma/rdma/sideway/endpoint"
)

const (
	// A slice is what its path moves in sliceTime, within these sizes.
	minSlice  = 64 << 10
	maxSlice  = 1 << 20
	sliceTime = time.Millisecond
	// slicesInFlight is how many such slices a path has in flight. Calls and cancels wait behind them.
	slicesInFlight = 8
)

var errNoPath = errors.New("no path is up")

// piece is a Block, or a part of one, whose remote region is known.
type piece struct {
	local                             *Region
	remote                            *remoteRegion
	localOffset, remoteOffset, length int
}

// group has those pieces of a transfer that prefer the same NICs.
type group struct {
	transfer                        *transfer
	localPreferred, remotePreferred nicSet
	pieces                          []piece
	next                            int // the first piece that was not given out in full
	left                            int // how many bytes were not given out
}

// slice is a part of a group that is in flight on one path.
type slice struct {
	id     uint64 // its index in scheduler.slices, and the id of its operation
	group  *group // nil while it is free
	path   *path
	link   *link
	size   int
	pieces []piece
	blocks []endpoint.Block // the same pieces, with the keys of the path's NICs
}

// scheduler is the part of a Peer that this file keeps.
type scheduler struct {
	queue  []*group // the groups that have bytes to give out
	turn   int      // the index in queue of the group that is next
	slices []*slice // all that were ever made
	free   []*slice
}

// split puts the blocks into groups, and joins those that follow each other on both sides.
func (t *transfer) split(blocks []Block) {
	var g *group
	var remote *remoteRegion
	for i := range blocks {
		b := &blocks[i]
		if i == 0 || b.Local != blocks[i-1].Local || b.Remote != blocks[i-1].Remote {
			remote = t.remotes[b.Remote]
			g = t.groupFor(nicSet(b.Local.preferred.Load()), remote.Preferred)
		}
		if b.Len > 0 {
			g.add(piece{b.Local, remote, b.LocalOffset, b.RemoteOffset, b.Len})
		}
	}
}

func (t *transfer) groupFor(localPreferred, remotePreferred nicSet) *group {
	for _, g := range t.groups {
		if g.localPreferred == localPreferred && g.remotePreferred == remotePreferred {
			return g
		}
	}
	// The array may still hold a group of an earlier transfer past its length, whose memory is reused.
	n := len(t.groups)
	t.groups = slices.Grow(t.groups, 1)[:n+1]
	if t.groups[n] == nil {
		t.groups[n] = new(group)
	}
	g := t.groups[n]
	*g = group{transfer: t, localPreferred: localPreferred, remotePreferred: remotePreferred, pieces: g.pieces[:0]}
	return g
}

func (g *group) add(p piece) {
	g.left += p.length
	if g.next < len(g.pieces) {
		last := &g.pieces[len(g.pieces)-1]
		follows := last.localOffset+last.length == p.localOffset && last.remoteOffset+last.length == p.remoteOffset
		if follows && last.local == p.local && last.remote == p.remote {
			last.length += p.length
			return
		}
	}
	g.pieces = append(g.pieces, p)
}

// cut moves the group's next s.size bytes into a slice.
func (g *group) cut(s *slice) {
	g.left -= s.size
	s.pieces, s.blocks = s.pieces[:0], s.blocks[:0]
	for need := s.size; need > 0; {
		rest := &g.pieces[g.next]
		p := *rest
		p.length = min(p.length, need)
		s.pieces = append(s.pieces, p)
		s.blocks = append(s.blocks, endpoint.Block{
			Local:  p.local.mrs[s.path.local].Range(p.localOffset, p.length),
			Remote: p.remote.Buffers[s.path.remote].Range(p.remoteOffset, p.length),
		})
		need -= p.length
		rest.localOffset += p.length
		rest.remoteOffset += p.length
		rest.length -= p.length
		if rest.length == 0 {
			g.next++
		}
	}
}

// distance counts the ends of a path that the group's memory does not prefer.
func (g *group) distance(path *path) int {
	return oneIf(!g.localPreferred.has(path.local)) + oneIf(!g.remotePreferred.has(path.remote))
}

// enqueue queues the groups of a transfer that have bytes left. The transfer's stopped channel later gets one
// value.
func (p *Peer) enqueue(t *transfer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t.failure = nil
	t.moving = true
	if t.revoked {
		p.stopTransfer(t, ErrNoRegion)
		return
	}
	for _, g := range t.groups {
		if g.left > 0 {
			p.queue = append(p.queue, g)
		}
	}
	p.dispatch()
}

// stopTransfer gives out no more slices of a transfer, which stops once those in flight have ended.
func (p *Peer) stopTransfer(t *transfer, cause error) {
	t.failure = cause
	p.queue = slices.DeleteFunc(p.queue, func(g *group) bool { return g.transfer == t })
	t.stopIfOver()
}

// stopIfOver wakes the transfer's caller if it has nothing in flight, and has either failed or moved
// everything.
func (t *transfer) stopIfOver() {
	if t.moving && t.inFlight == 0 && (t.failure != nil || t.moved == t.size) {
		t.moving = false
		t.stopped <- struct{}{}
	}
}

// cancel stops a transfer, and cancels its slices in flight.
func (p *Peer) cancel(t *transfer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopTransfer(t, context.Canceled)
	for _, s := range p.slices {
		if s.group != nil && s.group.transfer == t {
			s.link.ep.Cancel(s.id)
		}
	}
}

// dispatch gives out slices until every group has to wait.
func (p *Peer) dispatch() {
	now := time.Now()
	waiting := 0 // how many groups in a row have found their path full
	for waiting < len(p.queue) {
		p.turn %= len(p.queue)
		g := p.queue[p.turn]
		path, size := p.choose(g, now)
		if path == nil {
			p.stopTransfer(g.transfer, errNoPath)
			continue
		}
		if size == g.left {
			p.queue = slices.Delete(p.queue, p.turn, p.turn+1)
		} else {
			p.turn++
		}
		if size == 0 {
			waiting++
			continue
		}
		waiting = 0
		p.postSlice(g, path, size, now)
	}
}

// choose returns the path for a group's next slice and the size of that slice. The path is nil if none is up,
// and the size is 0 while the path is full.
func (p *Peer) choose(g *group, now time.Time) (best *path, size int) {
	// Only the paths at the least distance count. backlog and totalRate are sums over those.
	nearest := math.MaxInt
	var backlog int
	var totalRate float64
	for _, path := range p.paths {
		distance := g.distance(path)
		if !path.isUp() || distance > nearest {
			continue
		}
		path.meter.resetIfStale(now)
		if distance < nearest {
			best = path
			nearest = distance
			backlog = g.left
			totalRate = 0
		}
		if path.meter.drainTime(now) < best.meter.drainTime(now) {
			best = path
		}
		backlog += path.meter.inFlight
		totalRate += path.meter.rate(now)
	}
	if best == nil {
		return nil, 0
	}
	rate := best.meter.rate(now)
	inFlight := best.meter.inFlight
	fullSize := int(min(max(rate*sliceTime.Seconds(), minSlice), maxSlice))
	if inFlight >= slicesInFlight*fullSize {
		return best, 0
	}
	share := int(float64(backlog)*rate/totalRate) - inFlight
	return best, min(max(share, minSlice), fullSize, g.left)
}

// quickestLink returns the link on which a call would wait the least, or nil.
func (p *Peer) quickestLink() *link {
	now := time.Now()
	var best *path
	for _, path := range p.paths {
		if path.isUp() && (best == nil || path.meter.drainTime(now) < best.meter.drainTime(now)) {
			best = path
		}
	}
	if best == nil {
		return nil
	}
	return best.link
}

// postSlice cuts a slice from a group, and posts it on a path.
func (p *Peer) postSlice(g *group, path *path, size int, now time.Time) {
	if len(p.free) == 0 {
		s := &slice{id: uint64(len(p.slices))}
		p.slices = append(p.slices, s)
		p.free = append(p.free, s)
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	s.group = g
	s.path = path
	s.link = path.link
	s.size = size
	g.cut(s)
	t := g.transfer
	t.inFlight++
	path.meter.started(size, now)
	if size >= minSlice {
		path.largeSlices = max(path.largeSlices, largePosted)
	}
	op := endpoint.ReadBlocks(s.blocks)
	if t.kind == endpoint.KindWrite {
		op = endpoint.WriteBlocks(s.blocks)
	}
	if err := s.link.ep.Post(s.id, op); err != nil {
		s.link.fail(err)
		p.finishSlice(s, err, now)
	}
}

// takeCompletions takes the completions of all the peer's links.
func (p *Peer) takeCompletions(ctx context.Context) {
	done := make([]endpoint.Completion, 64)
	for {
		n, err := p.completions.Wait(ctx, done)
		if err != nil {
			return
		}
		p.mu.Lock()
		now := time.Now()
		for _, c := range done[:n] {
			s := p.slices[c.ID]
			// A cancel is no failure while the link lives: the peer has acknowledged all that was posted of the slice.
			if c.Err != nil && (!errors.Is(c.Err, context.Canceled) || s.link.ep.Err() != nil) {
				p.sliceFailed(s, c.Err)
			}
			p.finishSlice(s, c.Err, now)
		}
		p.dispatch()
		p.mu.Unlock()
	}
}

// sliceFailed fails the link of a slice. After a write some of the data may still land, so the peer must
// also be asked to close its end of the link. That request is called a fence, and is not the fence of verbs.
func (p *Peer) sliceFailed(s *slice, err error) {
	s.link.fail(err)
	// The cause may be a region that the peer has closed, so the next look-up must be a new one.
	p.forgetRegions()
	t := s.group.transfer
	if t.kind == endpoint.KindWrite {
		p.abandon(s.link, err)
		t.needsFence = true
	}
}

// finishSlice counts a slice that has succeeded, or puts one that has not back in its group.
func (p *Peer) finishSlice(s *slice, err error, now time.Time) {
	g, t, path := s.group, s.group.transfer, s.path
	defer p.freeSlice(s)
	t.inFlight--
	if t.revoked && t.inFlight == 0 {
		p.wakeWaiters()
	}
	if err != nil {
		path.meter.inFlight -= s.size
		for _, piece := range s.pieces {
			g.add(piece)
		}
		p.stopTransfer(t, err)
		return
	}
	path.meter.finished(s.size, now)
	if s.size >= minSlice {
		path.largeSlices = largeCarried
	}
	t.moved += s.size
	if t.kind == endpoint.KindRead {
		path.stats.BytesRead += int64(s.size)
	} else {
		path.stats.BytesWritten += int64(s.size)
		if !slices.Contains(t.wroteOn, s.link) {
			t.wroteOn = append(t.wroteOn, s.link)
		}
	}
	t.stopIfOver()
}

// freeSlice keeps a slice for reuse. It clears it, so that the regions' memory can be collected.
func (p *Peer) freeSlice(s *slice) {
	s.group = nil
	clear(s.pieces)
	clear(s.blocks)
	p.free = append(p.free, s)
}
