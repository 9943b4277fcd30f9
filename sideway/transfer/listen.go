package transfer

// This file is the side that listens. It accepts links and answers their requests. The reads and writes that
// come through them are served by the NICs alone.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdma/rdma/sideway/endpoint"
)

// inboundLink is a link that another agent has dialed.
type inboundLink struct {
	*link
	peer     id            // the dialer's Peer
	accepted chan struct{} // closed when the handshake is over, whether it has succeeded or not
	knows    map[id]bool   // the regions that the Peer has looked up; guarded by Agent.mu
}

// Listen lets peers open the agent, on this port of every NIC. With 0, each NIC takes a free port.
func (a *Agent) Listen(port uint16) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.life.Err() != nil:
		return fmt.Errorf("transfer: listen: %w", errAgentClosed)
	case a.addrs != nil:
		return fmt.Errorf("transfer: listen: the agent listens on %v already", a.addrs)
	}
	var listeners []*endpoint.Listener
	for _, n := range a.nics {
		listener, err := a.listenOn(n, netip.AddrPortFrom(n.addr, port))
		if err != nil {
			for _, listener := range listeners {
				_ = listener.Close() // the first error says more
			}
			return fmt.Errorf("transfer: listen: %w", err)
		}
		listeners = append(listeners, listener)
	}
	for i, listener := range listeners {
		a.addrs = append(a.addrs, listener.Addr())
		a.running.Go(func() { a.acceptLoop(a.nics[i], listener) })
	}
	return nil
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

// acceptLoop takes the requests for links on one NIC, until the agent is closed. A listener that ends, as it
// may when its address is taken away for a while, is replaced.
func (a *Agent) acceptLoop(n *nic, listener *endpoint.Listener) {
	addr := listener.Addr()
	pause := firstPause
	for a.life.Err() == nil {
		ep, err := listener.Next(a.life)
		if err == nil {
			pause = firstPause
			a.running.Go(func() {
				in := a.admit(ep)
				if in != nil {
					a.serveInbound(in)
				}
			})
			continue
		}
		pause = backOff(a.life, pause)
		if listener.Err() != nil && a.life.Err() == nil {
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

// admit adds the link of a request to the agent's. It rejects a request that it must not accept, and returns nil.
func (a *Agent) admit(ep *endpoint.Endpoint) *inboundLink {
	theirs, err := parseHello(ep.PeerData())
	in := &inboundLink{link: newLink(a.life, theirs.Link, ep), peer: theirs.Peer, accepted: make(chan struct{}), knows: map[id]bool{}}
	wantsUs := err == nil && cmp.Or(theirs.Agent, a.id) == a.id
	if wantsUs && (a.cfg.Allow == nil || a.cfg.Allow(ep.RemoteAddr().Addr())) && a.addInbound(in) {
		return in
	}
	_ = ep.Reject(hello{Agent: a.id}.encode()) // the dialer can tell from our id and version why
	in.close(net.ErrClosed)
	return nil
}

// serveInbound accepts a link that admit has added, serves it until it ends, and removes it.
func (a *Agent) serveInbound(in *inboundLink) {
	ctx, cancel := context.WithTimeout(in.life, a.cfg.Timeout)
	err := in.ep.Accept(ctx, hello{Agent: a.id}.encode())
	cancel()
	close(in.accepted)
	if err == nil {
		err = in.serve(func(r *request) reply { return a.answer(in, r) })
	}
	// A fence takes a link that it does not find for closed, so the link is closed before it is removed.
	in.close(err)
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.inbound, in.id)
	maps.DeleteFunc(a.seenNotices, func(_ id, at time.Time) bool { return time.Since(at) > noticeRetention })
}

func (a *Agent) addInbound(in *inboundLink) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.inbound[in.id] != nil {
		return false
	}
	a.inbound[in.id] = in
	return true
}

var errFenced = errors.New("the dialer has given the link up")

// answer handles a request that has come on an inbound link.
func (a *Agent) answer(from *inboundLink, r *request) (answer reply) {
	for _, name := range r.Fence {
		a.mu.Lock()
		in := a.inbound[name]
		a.mu.Unlock()
		if in != nil {
			in.close(errFenced)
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
