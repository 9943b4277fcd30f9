package soft

import (
	"bufio"
	"net"
	"os"
	"sync"
	"time"

	"github.com/pkg/errors"
)

// cmLink carries the connections that one node makes to another.
type cmLink struct {
	node   *cmNode
	conn   net.Conn
	callee string // empty on the side that was called

	sending sync.Mutex // comes before the node's lock

	ids             map[uint64]*cmID // nil once the link is lost
	pending         map[cmDirection]cmPending
	retransmitTimer *time.Timer // set while messages are held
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

// receive fails with errCMUnheard or errCMMalformed. Only the side that was called answers
// from here, so two readers never wait for each other.
func (l *cmLink) receive(m *cmMessage) (answer *cmMessage, err error) {
	switch id := l.ids[m.Conn]; {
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

// write leaves failure to the reader, which first takes what the peer had already said.
func (l *cmLink) write(m *cmMessage) {
	_ = l.conn.SetWriteDeadline(time.Now().Add(cmWriteTimeout))
	if err := m.write(l.conn); errors.Is(err, os.ErrDeadlineExceeded) {
		_ = l.conn.Close()
	}
}

// close does what the peer's kernel would for a process that has ended.
func (l *cmLink) close() {
	_ = l.conn.Close()
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	for _, id := range l.ids {
		id.peerExited()
	}
	l.ids, l.pending = nil, nil
	delete(l.node.links, l)
	delete(l.node.called, l.callee)
}

// The kernel repeats a message until it is answered. Sockets lose nothing, so here a message is held
// wherever a link is down or a device silent, and tried again from there. As in the kernel, only a
// connection's latest message is repeated: a disconnect overtakes a "ready" that did not get through.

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

// retransmitLater needs the node's lock.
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
	l.sending.Lock() // from here, or a later message could get ahead of one that was just released
	defer l.sending.Unlock()
	for _, m := range l.retryPending() {
		l.write(m)
	}
}

// retryPending lets in the held messages that are heard now, and returns those that are due out.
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
