package soft

import (
	"slices"
	"syscall"
	"time"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	// cmTimeout is about how long the kernel retransmits a message that gets no answer.
	cmTimeout = 64 * time.Second

	cmRejectInvalidGID = 12
)

// update calls change under the lock, and then sends the message that it returned, if any.
func (id *cmID) update(change func() (*cmMessage, error)) error {
	id.node.mu.Lock()
	m, err := change()
	link := id.link
	sends := m != nil && id.reachable()
	if sends {
		delete(link.pending, cmDirection{conn: m.Conn, out: true})
	} else if m != nil {
		link.retransmitLater(m, id)
	}
	id.node.mu.Unlock()
	if sends {
		link.send(m)
	}
	return err
}

func (id *cmID) in(states ...cmState) bool { return slices.Contains(states, id.state) }

// setState changes the state, and starts a timeout if the new state waits for an answer.
func (id *cmID) setState(state cmState) {
	id.state = state
	if id.timer != nil {
		id.timer.Stop()
		id.timer = nil
	}
	switch state {
	case cmRequestSent, cmReplySent:
		id.startTimeout(driver.CMUnreachable)
	case cmDisconnectSent:
		id.startTimeout(driver.CMDisconnected)
	case cmEnded:
		id.releaseQP(true)
		if id.link != nil && id.link.ids[id.conn] == id {
			delete(id.link.ids, id.conn)
		}
	}
}

// startTimeout ends the id with that event if it is still in the same state after cmTimeout.
func (id *cmID) startTimeout(event driver.CMEventType) {
	waiting := id.state
	id.timer = time.AfterFunc(cmTimeout, func() {
		id.node.mu.Lock()
		defer id.node.mu.Unlock()
		if id.state == waiting {
			id.setState(cmEnded)
			id.onEvent(driver.CMEvent{Type: event, Errno: syscall.ETIMEDOUT})
		}
	})
}

func (id *cmID) message(kind cmKind) *cmMessage {
	return &cmMessage{Conn: id.conn, Kind: kind, Datagram: id.datagram(), IWARP: id.dev.nic.iwarp}
}

// requestOrReply builds a request or a reply, in which this side describes itself.
func (id *cmID) requestOrReply(kind cmKind, p driver.CMParams) (*cmMessage, error) {
	m := id.message(kind)
	if !m.setData(p.PrivateData) {
		return nil, syscall.EINVAL
	}
	s := &id.self
	s.GID = id.source.GID
	s.GIDType = id.source.Type
	s.LID = id.dev.port(id.source.Port).shape.LID
	s.QPNum = p.QPNum
	s.RNRRetry = p.RNRRetry
	s.FlowControl = p.FlowControl
	s.SRQ = p.SRQ
	s.ResponderResources = p.ResponderResources
	s.InitiatorDepth = p.InitiatorDepth
	m.Side = *s
	return m, nil
}

func (id *cmID) Connect(p driver.CMParams) error {
	link, err := id.findListener()
	if err != nil {
		return err
	}
	return id.update(func() (*cmMessage, error) {
		id.conn = id.binding.serial
		id.path.RetryCount = p.RetryCount
		m, err := id.requestOrReply(cmRequest, p)
		if err != nil {
			return nil, err
		}
		if m.IWARP {
			if err := id.attachQP(p.QPNum); err != nil {
				return nil, err
			}
		}
		m.Source = cmAddressOf(id.local)
		m.Dest = cmAddressOf(id.remote)
		m.Path = id.path
		m.IBSpace = id.space == driver.PortSpaceIB
		m.Process = cmProcessToken
		m.Shared = id.dev.shared
		id.setState(cmRequestSent)
		if link.ids == nil {
			id.receive(m.rejection(driver.RejectNoListener))
			return nil, nil
		}
		id.link = link
		link.ids[id.conn] = id
		return m, nil
	})
}

// findListener returns the link to the process that holds the peer's port. It prefers one whose address
// matches too. If no process holds the port, this process gets the request, and rejects it.
func (id *cmID) findListener() (*cmLink, error) {
	holders := id.node.port(id.space, id.remote.Port()).bindings()
	for _, covering := range []bool{true, false} {
		for _, b := range holders {
			if b.reuse || b.covers(id.remote.Addr()) != covering {
				continue
			}
			link, err := id.node.linkTo(b.node)
			if !nobodyListens(err) {
				return link, err
			}
		}
	}
	return id.node.linkTo(id.node.name)
}

// dispatch gives a request to its listener, or returns its rejection.
func (l *cmLink) dispatch(m *cmMessage) (*cmMessage, error) {
	exist, answer := addressStatus(m.Dest.addrPort().Addr())
	if exist && !answer {
		return nil, errCMUndelivered
	}
	reason := uint8(driver.RejectNoListener)
	for listener := range l.node.listeners {
		if !listener.hasPortOf(m) {
			continue
		}
		if listener.binding.covers(m.Dest.addrPort().Addr()) {
			return listener.newRequest(l, m)
		}
		if !m.IWARP {
			reason = driver.RejectByPeer // the kernel finds the port first, and the address only then
		}
	}
	return m.rejection(reason), nil
}

// hasPortOf reports whether a listener has the port that a request asks for, and can be reached by its
// sender.
func (id *cmID) hasPortOf(m *cmMessage) bool {
	inReach := m.Process == cmProcessToken || m.Shared && id.dev.shared
	if id.dev.nic.iwarp != m.IWARP {
		return false
	}
	if m.IWARP && id.local.Addr().Is4() != m.Dest.addrPort().Addr().Is4() {
		return false // a listener on [::] takes no IPv4 there
	}
	sameSpace := id.datagram() == m.Datagram && (id.space == driver.PortSpaceIB) == m.IBSpace
	return inReach && !id.removed && sameSpace && id.local.Port() == m.Dest.Port
}

// newRequest makes the id of a request and gives it to the listener, or returns the request's rejection.
func (id *cmID) newRequest(link *cmLink, m *cmMessage) (*cmMessage, error) {
	if id.dev.silent.Load() {
		return nil, errCMUndelivered
	}
	dest := m.Dest.addrPort()
	suits := []gid.Filter{gid.ForPeer(m.Side.GID), gid.OfType(m.Side.GIDType)}
	source, ok := id.dev.cmSourceAt(dest.Addr(), suits...)
	if !ok && dest.Addr().IsLoopback() {
		source, ok = id.dev.cmSource(suits...)
	}
	if !ok {
		return m.rejection(cmRejectInvalidGID), nil
	}
	if !id.dev.port(source.Port).up() {
		return nil, errCMUndelivered
	}
	id.node.users.Add(1) // the listener keeps the count above 0, so cmProcess.mu is not needed
	r := id.node.newID(id.dev, id.space)
	r.state = cmRequestReceived
	r.source = source
	r.local = dest
	r.remote = m.Source.addrPort()
	r.link = link
	r.conn = m.Conn
	r.path = m.Path
	r.peer = m.Side
	link.ids[m.Conn] = r
	id.onEvent(driver.CMEvent{Type: driver.CMConnectRequest, Request: r, Route: r.route(), Params: m.params(), ECE: m.ece()})
	return nil, nil
}

func (m *cmMessage) ece() driver.ECE {
	if m.Datagram || m.IWARP {
		return driver.ECE{}
	}
	return m.Side.ECE
}

func (id *cmID) Accept(p driver.CMParams) error {
	return id.update(func() (*cmMessage, error) {
		if id.dev.nic.iwarp {
			return id.acceptIWARP(p)
		}
		if id.state != cmRequestReceived {
			return nil, syscall.EINVAL
		}
		id.self.ECE.VendorID = id.peer.ECE.VendorID
		m, err := id.requestOrReply(cmReply, p)
		switch {
		case err != nil:
		case id.datagram():
			id.setState(cmEnded)
		default:
			id.setState(cmReplySent)
		}
		return m, err
	})
}

func (id *cmID) Establish() error {
	return id.update(func() (*cmMessage, error) {
		if id.state != cmReplyReceived {
			return nil, syscall.EINVAL
		}
		id.setState(cmEstablished)
		return id.message(cmReady), nil
	})
}

func (id *cmID) Reject(data []byte) error {
	return id.update(func() (*cmMessage, error) {
		m := id.message(cmReject).rejection(driver.RejectByPeer)
		if m.IWARP && id.state == cmEnded {
			return nil, syscall.ECONNRESET
		}
		if !id.in(cmRequestReceived, cmReplyReceived) || !m.setData(data) {
			return nil, syscall.EINVAL
		}
		id.setState(cmEnded)
		return m, nil
	})
}

func (id *cmID) Notify() error {
	return id.update(func() (*cmMessage, error) {
		switch id.state {
		case cmEstablished:
			return nil, syscall.EISCONN
		case cmReplySent:
			id.receive(id.message(cmReady))
			return nil, nil
		}
		return nil, syscall.EINVAL
	})
}

func (id *cmID) Disconnect() error {
	return id.update(func() (*cmMessage, error) {
		if id.dev.nic.iwarp {
			return id.disconnectIWARP(), nil
		}
		switch id.state {
		case cmEstablished:
			id.setState(cmDisconnectSent)
			return id.message(cmDisconnect), nil
		case cmDisconnectReceived:
			id.setState(cmEnded)
			return id.message(cmDisconnectReply), nil
		}
		return nil, nil
	})
}

// closingMessage returns the message that the kernel sends when an id is destroyed in this state, if any.
func (id *cmID) closingMessage() *cmMessage {
	switch id.state {
	case cmRequestSent:
		return id.message(cmReject).rejection(driver.RejectTimeout)
	case cmRequestReceived, cmReplySent, cmReplyReceived:
		return id.message(cmReject).rejection(driver.RejectByPeer)
	case cmEstablished:
		return id.message(cmDisconnect)
	case cmDisconnectReceived:
		return id.message(cmDisconnectReply)
	}
	return nil
}

// peerExited delivers the message that the peer's kernel would send for a process that has ended.
func (id *cmID) peerExited() {
	if id.in(cmEstablished, cmDisconnectSent, cmDisconnectReceived) {
		id.receive(id.message(cmDisconnect))
		return
	}
	id.receive(id.message(cmReject).rejection(driver.RejectByPeer))
}

// receive handles a message from the peer. Like the kernel, it ignores one that does not suit the state.
func (id *cmID) receive(m *cmMessage) {
	if id.dev.nic.iwarp {
		id.receiveIWARP(m)
		return
	}
	var event driver.CMEvent
	switch {
	case m.Kind == cmReply && id.state == cmRequestSent && id.datagram():
		id.setState(cmEnded)
		event = driver.CMEvent{Type: driver.CMEstablished, Params: m.params(), Address: id.pathTo(m.Side.GID, m.Side.LID), QKey: driver.UDPQKey}
	case m.Kind == cmReply && id.state == cmRequestSent:
		id.peer = m.Side
		id.setState(cmReplyReceived)
		event = driver.CMEvent{Type: driver.CMConnectResponse, Params: m.params(), ECE: m.ece()}
	case m.Kind == cmReady && id.state == cmReplySent:
		id.setState(cmEstablished)
		event.Type = driver.CMEstablished
	case m.Kind == cmReject && id.state == cmRequestReceived:
		if !id.datagram() { // a datagram request cannot be taken back
			id.setState(cmEnded)
		}
		return
	case m.Kind == cmReject && id.in(cmRequestSent, cmReplySent, cmReplyReceived, cmEstablished, cmDisconnectSent):
		id.setState(cmEnded)
		event = driver.CMEvent{Type: driver.CMRejected, Reason: int(m.Reason), Params: m.params()}
		if id.datagram() {
			event.Type = driver.CMUnreachable
		}
	case m.Kind == cmDisconnect && id.in(cmReplySent, cmEstablished, cmDisconnectSent):
		id.setState(cmDisconnectReceived)
		event.Type = driver.CMDisconnected
	case m.Kind == cmDisconnectReply && id.state == cmDisconnectSent:
		id.setState(cmEnded)
		event.Type = driver.CMDisconnected
	default:
		return
	}
	id.onEvent(event)
}
