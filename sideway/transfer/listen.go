package transfer

// This file is the side that listens. Its NICs serve the reads and writes, and it answers calls.
// It remembers which peers have looked a region up, and has them forget its keys before those die.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway/endpoint"
)

const (
	// MaxNoticeSize is the most bytes that a notice carries.
	MaxNoticeSize = 4096
	// maxNotices is how many may wait for NextNotice.
	maxNotices = 4096
	// noticeMemory is how long the id of a notice is kept for a peer that never says to forget it.
	noticeMemory = time.Hour
)

// Notice tells that a peer's transfer has moved all its data.
type Notice struct {
	// Data is what the peer passed to WriteNotify or ReadNotify.
	Data []byte
	// From is the address of one of the peer's NICs.
	From netip.Addr
}

// guest is a link that another agent has dialed.
type guest struct {
	*link
	peer     id
	accepted chan struct{} // closed when the handshake is over, whether it has succeeded or not
	knows    map[id]bool   // the regions that its Peer has looked up; guarded by Agent.mu
}

// Listen lets peers open the agent, on this port of every NIC. With 0, each NIC takes a free port.
func (a *Agent) Listen(port uint16) error {
	var listeners []*endpoint.Listener
	var addrs []netip.AddrPort
	var err error
	for _, n := range a.nics {
		var listener *endpoint.Listener
		listener, err = a.listenOn(n, netip.AddrPortFrom(n.addr, port))
		if err != nil {
			break
		}
		listeners, addrs = append(listeners, listener), append(addrs, listener.Addr())
	}
	closed := a.ifOpen(func() {
		if a.addrs != nil {
			err = fmt.Errorf("the agent listens on %v already", a.addrs)
		}
		if err != nil {
			return
		}
		a.addrs = addrs
		for i, listener := range listeners {
			a.running.Go(func() { a.accept(a.nics[i], listener) })
		}
	})
	err = cmp.Or(closed, err)
	if err == nil {
		return nil
	}
	for _, listener := range listeners {
		_ = listener.Close() // the first error says more
	}
	return fmt.Errorf("transfer: listen: %w", err)
}

func (a *Agent) listenOn(n *nic, addr netip.AddrPort) (*endpoint.Listener, error) {
	return a.endpointConfig(n).Listen(a.life, addr.String())
}

// Addrs returns the address on which each NIC listens, or nil before Listen. Any of them opens the agent.
func (a *Agent) Addrs() []netip.AddrPort {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.addrs)
}

// accept serves a NIC until the agent is closed. A listener that ends, as it may when its address
// is taken away for a while, is replaced.
func (a *Agent) accept(n *nic, listener *endpoint.Listener) {
	addr := listener.Addr()
	for pause := firstPause; a.life.Err() == nil; {
		ep, err := listener.Next(a.life)
		if err == nil {
			pause = firstPause
			a.running.Go(func() { a.host(ep) })
			continue
		}
		pause = backOff(a.life, pause)
		if listener.Err() != nil {
			_ = listener.Close() // it has failed already
			next, err := a.listenOn(n, addr)
			if err != nil {
				a.cfg.Logger.Warn("RDMA device does not listen", "device", n.name, "error", err.Error())
			}
			listener = cmp.Or(next, listener)
		}
	}
	_ = listener.Close() // there is nobody to tell
}

// host answers a request for a link, and serves that until it ends.
func (a *Agent) host(ep *endpoint.Endpoint) {
	g := a.admit(ep)
	if g != nil {
		a.serveGuest(g)
	}
}

// admit adds the link of a request to the agent's. It rejects a request that it must not accept, and returns nil.
func (a *Agent) admit(ep *endpoint.Endpoint) *guest {
	theirs, err := parseHello(ep.PeerData())
	g := &guest{link: newLink(a.life, theirs.Link, ep), peer: theirs.Peer, accepted: make(chan struct{}), knows: map[id]bool{}}
	wantsUs := err == nil && cmp.Or(theirs.Agent, a.id) == a.id
	if wantsUs && (a.cfg.Allow == nil || a.cfg.Allow(ep.RemoteAddr().Addr())) && a.addGuest(g) {
		return g
	}
	_ = ep.Reject(hello{Agent: a.id}.encode()) // from which the dialer can tell why
	g.close(net.ErrClosed)
	return nil
}

// serveGuest accepts a link that admit has added, serves it until it ends, and removes it.
func (a *Agent) serveGuest(g *guest) {
	ctx, cancel := context.WithTimeout(g.life, a.cfg.Timeout)
	err := g.ep.Accept(ctx, hello{Agent: a.id}.encode())
	cancel()
	close(g.accepted)
	if err == nil {
		err = g.serve(func(r *request) reply { return a.answer(g, r) })
	}
	// A fence takes a link that it does not find for closed, so the link is closed before it is removed.
	g.close(err)
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.guests, g.id)
	maps.DeleteFunc(a.taken, func(_ id, at time.Time) bool { return time.Since(at) > noticeMemory })
}

func (a *Agent) addGuest(g *guest) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.guests[g.id] != nil {
		return false
	}
	a.guests[g.id] = g
	return true
}

var errFenced = errors.New("the dialer has given the link up")

func (a *Agent) answer(from *guest, r *request) (answer reply) {
	for _, name := range r.Fence {
		a.mu.Lock()
		g := a.guests[name]
		a.mu.Unlock()
		if g != nil {
			g.close(errFenced)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if r.ListNICs {
		for i, n := range a.nics {
			answer.NICs = append(answer.NICs, remoteNIC{n.name, a.addrs[i], n.rateMbps})
		}
	}
	if len(r.LookUp) > 0 {
		answer.Regions = a.lookUp(from.peer, r.LookUp[:min(len(r.LookUp), maxLookUp)])
	}
	if r.Notice != nil {
		answer.Full = !a.takeNotice(from, r.Notice)
	}
	return answer
}

func (a *Agent) lookUp(peer id, names []id) map[id]*remoteRegion {
	found := map[id]*remoteRegion{}
	for _, name := range names {
		if a.regions[name] != nil {
			found[name] = a.regions[name].describe()
		}
	}
	for _, g := range a.guests {
		if g.peer == peer {
			for name := range found {
				g.knows[name] = true
			}
		}
	}
	return found
}

// withdraw ends look-ups of a region. Each link whose Peer knows its keys then either confirms that
// they are forgotten, or is closed.
func (a *Agent) withdraw(r *Region) {
	ctx, cancel := context.WithTimeout(a.life, a.cfg.Timeout)
	defer cancel()
	var revoking sync.WaitGroup
	defer revoking.Wait()
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.regions, r.id)
	for _, g := range a.guests {
		if g.knows[r.id] {
			delete(g.knows, r.id)
			revoking.Go(func() {
				// The dialer may be using the link already, but this side cannot send on it before it is accepted.
				<-g.accepted
				if _, err := g.call(ctx, request{Revoke: r.id}); err != nil {
					g.close(err)
				}
			})
		}
	}
}

// takeNotice queues a notice, unless it came before by another link. It reports false if it cannot.
func (a *Agent) takeNotice(from *guest, n *notice) bool {
	if len(n.Data) > MaxNoticeSize {
		from.fail(endpoint.ErrProtocol)
	}
	if from.life.Err() != nil {
		return false // the link may have been fenced, and the notice sent again and forgotten
	}
	for _, name := range n.Forget {
		delete(a.taken, name)
	}
	if !a.taken[n.ID].IsZero() {
		return true
	}
	select {
	case a.notices <- Notice{n.Data, from.ep.RemoteAddr().Addr()}:
		a.taken[n.ID] = time.Now()
		return true
	default:
		return false
	}
}

// NextNotice waits for a notice from any peer. Each goes to one caller. While 4,096 are waiting,
// the transfers that bring further ones wait too.
func (a *Agent) NextNotice(ctx context.Context) (Notice, error) {
	var err error
	select {
	case n := <-a.notices:
		return n, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-a.life.Done():
		err = fmt.Errorf("transfer: the agent is closed: %w", net.ErrClosed)
	}
	select {
	case n := <-a.notices:
		return n, nil
	default:
		return Notice{}, err
	}
}
