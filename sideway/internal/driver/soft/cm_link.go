package soft

// A cmLink carries the messages of all the connections that one process makes to another.
//
// The kernel retransmits a message until it is answered. A socket loses nothing, so here a message
// is kept as pending wherever a port is down or a device is silent, and is tried again from there.
// As in the kernel, only the latest message of a connection is retransmitted. So a disconnect
// replaces a "ready" that did not get through.

import (
	"bufio"
	"net"
	"os"
	"sync"
	"time"

	"github.com/pkg/errors"
)

// cmLink is one end of the socket between two nodes.
type cmLink struct {
	node   *cmNode
	conn   net.Conn
	callee string // the name of the node that was dialed; empty on that node's side

	sending sync.Mutex // taken before the node's lock

	ids             map[uint64]*cmID // by connection number; nil once the link is closed
	pending         map[cmDirection]cmPending
	retransmitTimer *time.Timer // set while messages are pending
}

func (n *cmNode) serve(conn net.Conn, callee string) *cmLink {
	link := &cmLink{node: n, conn: conn, callee: callee, ids: map[uint64]*cmID{}, pending: map[cmDirection]cmPending{}}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		_ = conn.Close()
	}
	n.links[link] = struct{}{}
	if callee != "" {
		n.called[callee] = link
	}
	n.routines.Go(link.read)
	return link
}

func (l *cmLink) read() {
	defer l.close()
	in := bufio.NewReader(l.conn)
	for {
		m, err := readCMMessage(in)
		if err != nil {
			return
		}
		l.node.mu.Lock()
		delete(l.pending, cmDirection{conn: m.Conn})
		answer, err := l.receive(m)
		if errors.Is(err, errCMUndelivered) {
			l.retransmitLater(m, nil)
		}
		l.node.mu.Unlock()
		if errors.Is(err, errCMMalformed) {
			return
		}
		if answer != nil {
			l.send(answer)
		}
	}
}

// receive passes a message to its id or listener. It fails with errCMUndelivered or errCMMalformed. Only the
// side that was dialed ever answers from here, so two readers never wait for each other.
func (l *cmLink) receive(m *cmMessage) (answer *cmMessage, err error) {
	id := l.ids[m.Conn]
	switch {
	case m.Kind == cmRequest && (id != nil || l.callee != ""):
		return nil, errCMMalformed
	case m.Kind == cmRequest:
		return l.dispatch(m)
	case id == nil || id.datagram() != m.Datagram:
	case !id.reachable():
		return nil, errCMUndelivered
	default:
		id.receive(m)
	}
	return nil, nil
}

func (l *cmLink) send(m *cmMessage) {
	l.sending.Lock()
	defer l.sending.Unlock()
	l.write(m)
}

// write ignores a closed socket. The reader will notice that, after it has handled what the peer had sent.
func (l *cmLink) write(m *cmMessage) {
	_ = l.conn.SetWriteDeadline(time.Now().Add(cmWriteTimeout))
	err := m.write(l.conn)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		_ = l.conn.Close()
	}
}

// close ends the link's connections, as the peer's kernel would for a process that has ended.
func (l *cmLink) close() {
	_ = l.conn.Close()
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	for _, id := range l.ids {
		id.peerExited()
	}
	l.ids = nil
	l.pending = nil
	delete(l.node.links, l)
	delete(l.node.called, l.callee)
}

const cmRetransmitInterval = 10 * time.Millisecond

var errCMUndelivered = errors.New("the port is down or silent")

// cmPending is a message that did not get through.
type cmPending struct {
	*cmMessage
	sender *cmID // nil if it is on its way in
	until  time.Time
}

// cmDirection is one direction of one connection.
type cmDirection struct {
	conn uint64
	out  bool
}

// retransmitLater keeps a message that did not get through. sender is nil for one that is coming in. The
// caller holds the node's lock.
func (l *cmLink) retransmitLater(m *cmMessage, sender *cmID) {
	if l.ids == nil {
		return
	}
	l.pending[cmDirection{m.Conn, sender != nil}] = cmPending{m, sender, time.Now().Add(cmTimeout)}
	if l.retransmitTimer == nil {
		l.retransmitTimer = time.AfterFunc(cmRetransmitInterval, l.retransmit)
	}
}

func (l *cmLink) retransmit() {
	l.sending.Lock() // taken first, or a later message could overtake a pending one
	defer l.sending.Unlock()
	for _, m := range l.retryPending() {
		l.write(m)
	}
}

// retryPending delivers the incoming messages that can get through now, and returns the messages that are to
// be sent.
func (l *cmLink) retryPending() (out []*cmMessage) {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	for way, h := range l.pending {
		switch {
		case time.Now().After(h.until):
		case way.out && !h.sender.reachable():
			continue
		case way.out:
			out = append(out, h.cmMessage)
		default:
			answer, err := l.receive(h.cmMessage)
			if errors.Is(err, errCMUndelivered) {
				continue
			}
			if answer != nil {
				out = append(out, answer)
			}
		}
		delete(l.pending, way)
	}
	if len(l.pending) > 0 {
		l.retransmitTimer.Reset(cmRetransmitInterval)
	} else {
		l.retransmitTimer = nil
	}
	return out
}
