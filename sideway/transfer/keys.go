package transfer

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/rdma/rdma/sideway"
)

// This file gives out the remote keys of regions, and takes them back.
//
// A Descriptor has no keys. A Peer looks them up at its first use of a region and keeps them, and the owner
// notes on each of that Peer's links that it knows them. Before the owner deregisters the region it sends a
// revoke request on those links, since a NIC may give the same keys to its next region. The Peer replies once
// none of its slices carries them.
//
// A link that is made later gets no such note. So a Peer also forgets all keys whenever one of its links
// comes or goes, and a transfer that is under way looks its keys up again before it uses a new link.

// remoteRegion is what an agent tells its peers of a region.
type remoteRegion struct {
	Buffers   []sideway.RemoteBuffer `json:"buffers"` // by NIC
	Read      bool                   `json:"read"`
	Write     bool                   `json:"write"`
	Preferred nicSet                 `json:"near"`
}

// describe returns what a peer is told of the region. That has no keys if the region has no remote rights.
func (r *Region) describe() *remoteRegion {
	access := r.mrs[0].Access()
	d := &remoteRegion{Read: access&sideway.RemoteRead != 0, Write: access&sideway.RemoteWrite != 0, Preferred: nicSet(r.preferred.Load())}
	for _, mr := range r.mrs {
		buffer := sideway.NewRemoteBuffer(0, mr.Len(), 0)
		if d.Read || d.Write {
			buffer = mr.Remote()
		}
		d.Buffers = append(d.Buffers, buffer)
	}
	return d
}

// lookUp asks the peer for the named regions, and enters those that exist in the transfer and in known.
func (p *Peer) lookUp(ctx context.Context, t *transfer, names []id, known map[id]*remoteRegion) error {
	for some := range slices.Chunk(names, maxLookUp) {
		answer, err := p.call(ctx, request{LookUp: some})
		if err != nil {
			return err
		}
		p.mu.Lock()
		for d := range t.remotes {
			found := answer.Regions[d.region]
			if found != nil {
				t.remotes[d] = found
				known[d.region] = found
			}
		}
		p.mu.Unlock()
	}
	return nil
}

// lookUp answers a Peer's look-up, and notes on all its links that it knows the regions. It needs the lock.
func (a *Agent) lookUp(peer id, names []id) map[id]*remoteRegion {
	found := map[id]*remoteRegion{}
	for _, name := range names {
		if a.regions[name] != nil {
			found[name] = a.regions[name].describe()
		}
	}
	for _, in := range a.inbound {
		if in.peer == peer {
			for name := range found {
				in.knows[name] = true
			}
		}
	}
	return found
}

// revoke ends the look-ups of a region. Each link whose Peer knows its keys then either confirms that they
// are forgotten, or is closed.
func (a *Agent) revoke(r *Region) {
	ctx, cancel := context.WithTimeout(a.life, a.cfg.Timeout)
	defer cancel()
	var revoking sync.WaitGroup
	defer revoking.Wait()
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.regions, r.id)
	for _, in := range a.inbound {
		if in.knows[r.id] {
			delete(in.knows, r.id)
			revoking.Go(func() {
				// The dialer may be using the link already, but this side cannot send on it before it is accepted.
				<-in.accepted
				_, err := in.call(ctx, request{Revoke: r.id})
				if err != nil {
					in.close(err)
				}
			})
		}
	}
}

// handleRevoke handles the only request that a listener makes. It stops the transfers that use the region,
// and replies once their slices have ended.
func (p *Peer) handleRevoke(r *request) reply {
	p.mu.Lock()
	p.forgetRegions()
	for t := range p.active {
		for d := range t.remotes {
			t.revoked = t.revoked || d.region == r.Revoke
		}
		if t.revoked && t.moving {
			p.stopTransfer(t, ErrNoRegion)
		}
	}
	p.mu.Unlock()
	_ = p.await(context.Background(), p.revokedHaveDrained) // every slice ends, so this cannot fail
	return reply{}
}

var errNewLink = errors.New("a path has come up")

// expireKeys sends every transfer back to its look-up, because a link has come up on which the owner would
// not revoke the keys that it holds. It needs the lock.
func (p *Peer) expireKeys() {
	for t := range p.active {
		t.revoked = true
		if t.moving && t.failure == nil {
			p.stopTransfer(t, errNewLink)
		}
	}
}

// takeKnownKeys gives a transfer the regions that are known, and returns the names of the others.
// Their look-up must go into known.
func (p *Peer) takeKnownKeys(t *transfer) (unknown []id, known map[id]*remoteRegion) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.active[t] = true
	t.revoked = false
	for d := range t.remotes {
		t.remotes[d] = p.regions[d.region]
		if t.remotes[d] == nil {
			unknown = append(unknown, d.region)
		}
	}
	return unknown, p.regions
}

// revokedHaveDrained reports whether no transfer that was stopped by a revoke has a slice in flight. It needs
// the lock.
func (p *Peer) revokedHaveDrained() bool {
	for t := range p.active {
		if t.revoked && t.inFlight > 0 {
			return false
		}
	}
	return true
}

// forgetRegions drops all that was looked up. It needs the lock. The map is replaced and not
// cleared, so that the reply to a look-up that is under way goes into the old one.
func (p *Peer) forgetRegions() { p.regions = map[id]*remoteRegion{} }
