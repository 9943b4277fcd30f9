package transfer

// This file spreads transfers over the paths.
//
// A transfer's blocks are put into groups, by the NICs that their memory prefers. The groups of all
// transfers take turns. At its turn, a group gives one slice to the path that would finish it
// first, among the nearest that are up. A slice is one operation of the path's endpoint, with any
// number of blocks. It is no larger than the path's share of all that is left, so the paths end together.
//
// One goroutine for each Peer takes the completions, and gives out further slices. Peer.mu guards it all.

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
	// window is how many such slices a path has in flight. Calls and cancels wait behind them.
	window = 8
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
	transfer              *transfer
	localNear, remoteNear nicSet
	pieces                []piece
	next                  int // the first piece that was not given out in full
	left                  int // bytes
}

type slice struct {
	id     uint64 // its place in scheduler.slices
	group  *group // nil while it is free
	path   *path
	link   *link
	size   int
	pieces []piece
	blocks []endpoint.Block // the same, with the keys of the path
}

type scheduler struct {
	queue        []*group
	turn         int
	slices, free []*slice
}

// split puts the blocks into groups, and joins those that follow each other on both sides.
func (t *transfer) split(blocks []Block) {
	var g *group
	var remote *remoteRegion
	for i := range blocks {
		b := &blocks[i]
		if i == 0 || b.Local != blocks[i-1].Local || b.Remote != blocks[i-1].Remote {
			remote = t.remotes[b.Remote]
			g = t.groupFor(nicSet(b.Local.near.Load()), remote.Near)
		}
		if b.Len > 0 {
			g.add(piece{b.Local, remote, b.LocalOffset, b.RemoteOffset, b.Len})
		}
	}
}

func (t *transfer) groupFor(localNear, remoteNear nicSet) *group {
	for _, g := range t.groups {
		if g.localNear == localNear && g.remoteNear == remoteNear {
			return g
		}
	}
	// An earlier transfer may have left a group behind the end, with room for pieces.
	n := len(t.groups)
	t.groups = slices.Grow(t.groups, 1)[:n+1]
	if t.groups[n] == nil {
		t.groups[n] = new(group)
	}
	g := t.groups[n]
	*g = group{transfer: t, localNear: localNear, remoteNear: remoteNear, pieces: g.pieces[:0]}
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
	return oneIf(!g.localNear.has(path.local)) + oneIf(!g.remoteNear.has(path.remote))
}

func (p *Peer) enqueue(t *transfer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t.failure, t.moving = nil, true
	if t.revoked {
		p.halt(t, ErrNoRegion)
		return
	}
	for _, g := range t.groups {
		if g.left > 0 {
			p.queue = append(p.queue, g)
		}
	}
	p.dispatch()
}

// halt gives out no more of a transfer, which stops once its slices have ended.
func (p *Peer) halt(t *transfer, cause error) {
	t.failure = cause
	p.queue = slices.DeleteFunc(p.queue, func(g *group) bool { return g.transfer == t })
	t.stopIfOver()
}

func (t *transfer) stopIfOver() {
	if t.moving && t.inFlight == 0 && (t.failure != nil || t.moved == t.size) {
		t.moving = false
		t.stopped <- struct{}{}
	}
}

func (p *Peer) cancel(t *transfer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.halt(t, context.Canceled)
	for _, s := range p.slices {
		if s.group != nil && s.group.transfer == t {
			s.link.ep.Cancel(s.id)
		}
	}
}

// dispatch gives out slices until every group has to wait.
func (p *Peer) dispatch() {
	now := time.Now()
	for waiting := 0; waiting < len(p.queue); {
		p.turn %= len(p.queue)
		g := p.queue[p.turn]
		path, size := p.choose(g, now)
		switch {
		case path == nil:
			p.halt(g.transfer, errNoPath)
		case size == 0:
			waiting++
			p.turn++
		case size == g.left:
			waiting = 0
			p.queue = slices.Delete(p.queue, p.turn, p.turn+1)
			p.post(g, path, size, now)
		default:
			waiting = 0
			p.turn++
			p.post(g, path, size, now)
		}
	}
}

// choose returns the path for a group's next slice, or nil if none is up. The size is 0 while that path is full.
func (p *Peer) choose(g *group, now time.Time) (best *path, size int) {
	nearest, backlog, totalRate := math.MaxInt, 0, 0.0
	for _, path := range p.paths {
		distance := g.distance(path)
		if !path.isUp() || distance > nearest {
			continue
		}
		path.meter.resetIfStale(now)
		if distance < nearest {
			best, nearest, backlog, totalRate = path, distance, g.left, 0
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
	rate, inFlight := best.meter.rate(now), best.meter.inFlight
	full := int(min(max(rate*sliceTime.Seconds(), minSlice), maxSlice))
	if inFlight >= window*full {
		return best, 0
	}
	share := int(float64(backlog)*rate/totalRate) - inFlight
	return best, min(max(share, minSlice), full, g.left)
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

func (p *Peer) post(g *group, path *path, size int, now time.Time) {
	if len(p.free) == 0 {
		s := &slice{id: uint64(len(p.slices))}
		p.slices, p.free = append(p.slices, s), append(p.free, s)
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	s.group, s.path, s.link, s.size = g, path, path.link, size
	g.cut(s)
	t := g.transfer
	t.inFlight++
	path.meter.started(size, now)
	if size >= minSlice {
		path.trial = max(path.trial, tried)
	}
	op := endpoint.ReadBlocks(s.blocks)
	if t.kind == endpoint.KindWrite {
		op = endpoint.WriteBlocks(s.blocks)
	}
	if err := s.link.ep.Post(s.id, op); err != nil {
		s.link.fail(err)
		p.retire(s, err, now)
	}
}

// collect takes the completions of all the peer's links.
func (p *Peer) collect(ctx context.Context) {
	done := make([]endpoint.Completion, 64)
	for {
		n, err := p.finished.Wait(ctx, done)
		if err != nil {
			return
		}
		p.mu.Lock()
		now := time.Now()
		for _, c := range done[:n] {
			s := p.slices[c.ID]
			// A slice that was canceled on a link that lives has been acknowledged as far as it was posted.
			if c.Err != nil && (!errors.Is(c.Err, context.Canceled) || s.link.ep.Err() != nil) {
				p.sliceFailed(s, c.Err)
			}
			p.retire(s, c.Err, now)
		}
		p.dispatch()
		p.mu.Unlock()
	}
}

func (p *Peer) sliceFailed(s *slice, err error) {
	s.link.fail(err)
	// The cause may be a region that the peer has closed, so the next look-up must be a new one.
	p.regions = map[id]*remoteRegion{}
	t := s.group.transfer
	if t.kind == endpoint.KindWrite {
		p.abandon(s.link, err)
		t.unfenced = true
	}
}

// retire counts a slice that has ended, or puts it back in its group.
func (p *Peer) retire(s *slice, err error, now time.Time) {
	g, t, path := s.group, s.group.transfer, s.path
	defer p.release(s)
	t.inFlight--
	if t.revoked && t.inFlight == 0 {
		p.announce()
	}
	if err != nil {
		path.meter.inFlight -= s.size
		for _, piece := range s.pieces {
			g.add(piece)
		}
		p.halt(t, err)
		return
	}
	path.meter.finished(s.size, now)
	if s.size >= minSlice {
		path.trial = proven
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

// release frees a slice, which must not keep its regions' memory from the garbage collector.
func (p *Peer) release(s *slice) {
	s.group = nil
	clear(s.pieces)
	clear(s.blocks)
	p.free = append(p.free, s)
}
