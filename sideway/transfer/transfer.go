package transfer

// This file is a transfer, as its caller's goroutine takes it through these steps:
//
//  1. Check the blocks against this side's regions.
//  2. Fence: have the peer close the links that have failed with writes in flight, which could
//     otherwise still land. Look up the peer's regions, unless they are known, and check against those.
//  3. Move: queue the blocks for schedule.go, and wait until no slice is in flight. If a path has
//     failed, its slices are back in the queue, and the transfer goes back to step 2.
//  4. Send the notice, if there is one.

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

// Block is Len bytes at an offset in one of this agent's regions, and as many in one of the peer's.
type Block struct {
	Local        *Region
	LocalOffset  int
	Remote       Descriptor
	RemoteOffset int
	Len          int
}

// transfer is a call of Read or Write. It is reused, so that a call allocates nothing.
type transfer struct {
	kind    endpoint.Kind
	locals  map[*Region]bool // the local regions, which it keeps open
	remotes map[Descriptor]*remoteRegion
	groups  []*group
	stopped chan struct{} // gets a value when step 3 is over

	// These need Peer.mu during step 3.
	moving     bool // it is in step 3
	inFlight   int  // how many slices
	moved      int  // how many bytes, of size
	size       int
	failure    error   // why the latest step 3 was stopped early, or nil
	needsFence bool    // one of its writes has failed since the last fence
	wroteOn    []*link // the links that have carried its writes

	// revoked is set when it must look its keys up again before it posts more: the peer is closing one of its
	// regions, or a link has come up. It always needs Peer.mu.
	revoked bool
}

// Write copies the blocks to the peer, in any order, and returns when all are there. It fails with
// ErrBadBlock or ErrNoRegion before anything moves, unless the peer closes a region meanwhile.
// Any other error leaves some of the blocks written.
//
// Once Write has returned, the local memory is the caller's again. Unless the error is
// ErrUndefined, nothing more lands at the peer. So a context that ends waits for the slices in flight.
func (p *Peer) Write(ctx context.Context, blocks []Block) error {
	return p.do(ctx, endpoint.KindWrite, blocks, nil)
}

// Read copies the blocks from the peer, on the terms of Write. It never fails with ErrUndefined.
func (p *Peer) Read(ctx context.Context, blocks []Block) error {
	return p.do(ctx, endpoint.KindRead, blocks, nil)
}

// WriteNotify is Write that then gives the peer's NextNotice up to MaxNoticeSize bytes. The notice
// arrives once, after all the data. After any error but ErrUnconfirmed it never does.
func (p *Peer) WriteNotify(ctx context.Context, blocks []Block, data []byte) error {
	return p.do(ctx, endpoint.KindWrite, blocks, &notice{Data: data})
}

// ReadNotify is Read with a notice, which tells the peer that it may reuse the memory.
func (p *Peer) ReadNotify(ctx context.Context, blocks []Block, data []byte) error {
	return p.do(ctx, endpoint.KindRead, blocks, &notice{Data: data})
}

func (p *Peer) do(ctx context.Context, kind endpoint.Kind, blocks []Block, n *notice) error {
	t, err := p.newTransfer(ctx, kind, n)
	if err == nil {
		defer p.freeTransfer(t)
		err = p.checkLocal(t, blocks)
	}
	if err == nil {
		err = p.moveAll(ctx, t, blocks)
	}
	if err == nil && n != nil {
		err = p.notify(ctx, t, n)
	}
	if err != nil {
		return fmt.Errorf("transfer: %v with %s: %w", kind, p.address, err)
	}
	return nil
}

// newTransfer checks that a transfer may begin, and returns one that Close waits for until freeTransfer.
func (p *Peer) newTransfer(ctx context.Context, kind endpoint.Kind, n *notice) (*transfer, error) {
	if n != nil && len(n.Data) > MaxNoticeSize {
		return nil, fmt.Errorf("%w: a notice of %d bytes, where %d fit; write the rest as a block", endpoint.ErrTooLarge, len(n.Data), MaxNoticeSize)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.interruption(ctx); err != nil {
		return nil, err
	}
	p.transfers.Add(1)
	if len(p.freeTransfers) == 0 {
		p.freeTransfers = append(p.freeTransfers, &transfer{locals: map[*Region]bool{}, remotes: map[Descriptor]*remoteRegion{}, stopped: make(chan struct{}, 1)})
	}
	t := p.freeTransfers[len(p.freeTransfers)-1]
	p.freeTransfers = p.freeTransfers[:len(p.freeTransfers)-1]
	t.kind = kind
	return t, nil
}

// freeTransfer releases the local regions of a transfer that has ended, and keeps it for reuse.
func (p *Peer) freeTransfer(t *transfer) {
	p.mu.Lock()
	delete(p.active, t)
	p.mu.Unlock()
	for r := range t.locals {
		r.inUse.RUnlock()
	}
	for _, g := range t.groups {
		clear(g.pieces)
	}
	clear(t.wroteOn)
	clear(t.locals)
	clear(t.remotes)
	*t = transfer{locals: t.locals, remotes: t.remotes, groups: t.groups[:0], wroteOn: t.wroteOn[:0], stopped: t.stopped}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.freeTransfers = append(p.freeTransfers, t)
	p.transfers.Done()
}

// interruption returns why a transfer must not go on, or nil.
func (p *Peer) interruption(ctx context.Context) error {
	return cmp.Or(ctx.Err(), context.Cause(p.life))
}

// checkLocal is step 1. It also adds up the transfer's size.
func (p *Peer) checkLocal(t *transfer, blocks []Block) error {
	for i := range blocks {
		b := &blocks[i]
		var err error
		if i == 0 || b.Local != blocks[i-1].Local || b.Remote != blocks[i-1].Remote {
			err = p.addRegions(t, b)
		}
		switch {
		case err != nil:
			return fmt.Errorf("block %d: %w", i, err)
		case !within(b.LocalOffset, b.Len, b.Local.Len()):
			return fmt.Errorf("block %d: %w: %d bytes at offset %d lie outside the local region of %d", i, ErrBadBlock, b.Len, b.LocalOffset, b.Local.Len())
		case !within(b.RemoteOffset, b.Len, b.Remote.length):
			return fmt.Errorf("block %d: %w: %d bytes at offset %d lie outside the remote region of %d", i, ErrBadBlock, b.Len, b.RemoteOffset, b.Remote.length)
		}
		t.size += b.Len
	}
	return nil
}

func within(offset, length, size int) bool {
	return offset >= 0 && length >= 0 && length <= size-offset
}

// addRegions checks the two regions of a block, and enters them in the transfer.
func (p *Peer) addRegions(t *transfer, b *Block) error {
	if b.Local == nil || b.Local.agent != p.agent {
		return fmt.Errorf("%w: Local is no region of this agent; get one from its Register", ErrBadBlock)
	}
	if t.kind == endpoint.KindRead {
		if err := b.Local.checkReadTarget(); err != nil {
			return err
		}
	}
	switch {
	case b.Remote == Descriptor{}:
		return fmt.Errorf("%w: Remote is not set", ErrBadBlock)
	case b.Remote.agent != p.remote:
		return fmt.Errorf("%w: the descriptor is another agent's; if the peer has restarted, open it again and get its new descriptors", ErrNoRegion)
	case !t.locals[b.Local] && !b.Local.acquire():
		return fmt.Errorf("the local region is closed: %w", net.ErrClosed)
	}
	t.locals[b.Local] = true
	t.remotes[b.Remote] = nil // prepare fills it in
	return nil
}

// moveAll repeats steps 2 and 3 until all the data has moved, or none has for Config.Timeout.
func (p *Peer) moveAll(ctx context.Context, t *transfer, blocks []Block) error {
	lastProgress := time.Now()
	err := p.prepare(ctx, t, lastProgress)
	if err == nil {
		t.split(blocks)
	}
	for round := 0; err == nil; round++ {
		before := t.moved
		p.move(ctx, t)
		if t.moved == t.size {
			return nil
		}
		if t.moved > before || round == 0 { // the first round does not count, since a path may take longer than the timeout to fail
			lastProgress = time.Now()
		}
		err = p.interruption(ctx)
		if err == nil && time.Since(lastProgress) > p.agent.cfg.Timeout {
			err = fmt.Errorf("%w: its paths connect but move no data; check their MTU: %s", ErrUnreachable, t.failure.Error())
		}
		if err == nil {
			err = p.prepare(ctx, t, lastProgress)
		}
	}
	if !t.needsFence {
		return err
	}
	lastAnswer, cancel := context.WithTimeout(context.Background(), p.lastAnswerTimeout())
	defer cancel()
	if p.fence(lastAnswer) == nil {
		return err
	}
	return uncertain(ctx, ErrUndefined, err)
}

// lastAnswerTimeout is how long a transfer that must end still waits for the answer that settles its outcome.
func (p *Peer) lastAnswerTimeout() time.Duration { return p.agent.cfg.Timeout / 10 }

// uncertain wraps a cause in ErrUndefined or ErrUnconfirmed. The result never matches the context's error,
// which would promise that nothing more arrives.
func uncertain(ctx context.Context, outcome, cause error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%w: the peer had not answered after %q", outcome, ctx.Err().Error())
	}
	return fmt.Errorf("%w: %w", outcome, cause)
}

// prepare is step 2. Usually the regions are known and no link has failed, so it asks the peer nothing.
func (p *Peer) prepare(ctx context.Context, t *transfer, lastProgress time.Time) error {
	unknown, _ := p.takeKnownKeys(t)
	p.mu.Lock()
	up := p.anyUp()
	p.mu.Unlock()
	if !up || len(unknown) > 0 || len(p.unfencedLinks()) > 0 {
		bounded, cancel := p.withTimeout(ctx, lastProgress)
		defer cancel()
		err := p.await(bounded, p.anyUp)
		if err == nil {
			err = p.fence(bounded)
		}
		if err == nil {
			unknown, known := p.takeKnownKeys(t) // again, since a link may have come up meanwhile
			err = p.lookUp(bounded, t, unknown, known)
		}
		if err != nil {
			return cmp.Or(ctx.Err(), err)
		}
	}
	t.needsFence = false
	for d, r := range t.remotes {
		if err := p.checkRemote(t.kind, d, r); err != nil {
			return fmt.Errorf("descriptor %v: %w", d, err)
		}
	}
	return nil
}

// checkRemote checks a descriptor against what the peer has said of its region.
func (p *Peer) checkRemote(kind endpoint.Kind, d Descriptor, r *remoteRegion) error {
	switch {
	case r == nil:
		return fmt.Errorf("%w: it has closed it, or the descriptor is damaged", ErrNoRegion)
	case len(r.Buffers) != len(p.nics):
		return fmt.Errorf("%w: the peer has %d keys for %d NICs", endpoint.ErrProtocol, len(r.Buffers), len(p.nics))
	case slices.ContainsFunc(r.Buffers, func(b sideway.RemoteBuffer) bool { return b.Len() != d.length }):
		return fmt.Errorf("%w: the descriptor is damaged, for the region's length is not %d", ErrNoRegion, d.length)
	case kind == endpoint.KindWrite && !r.Write:
		return fmt.Errorf("%w: the peer must register the region with sideway.RemoteWrite", ErrBadBlock)
	case kind == endpoint.KindRead && !r.Read:
		return fmt.Errorf("%w: the peer must register the region with sideway.RemoteRead", ErrBadBlock)
	}
	return nil
}

// move is step 3.
func (p *Peer) move(ctx context.Context, t *transfer) {
	if t.size == 0 {
		return
	}
	p.enqueue(t)
	select {
	case <-t.stopped:
		return
	case <-ctx.Done():
	case <-p.life.Done():
	}
	p.cancel(t)
	<-t.stopped
}
