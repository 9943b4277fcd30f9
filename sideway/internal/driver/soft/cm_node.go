package soft

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
)

const (
	cmSocketPrefix = "cm-"
	// cmPrivateSuffix ends the socket's name while only private devices have had ids. Such a socket
	// shows that the process lives, but takes no calls. So no goroutine waits in the network, and
	// private devices work under testing/synctest.
	cmPrivateSuffix = "~"

	// cmWriteTimeout is how long a process may leave its socket full before it counts as dead.
	cmWriteTimeout = 10 * time.Second
)

// cmNode is this process's part of the connection manager: one socket, and one link to
// each process that it has called, itself included. It lives while the process has ids.
type cmNode struct {
	dir      string
	name     string
	listener *net.UnixListener
	routines sync.WaitGroup
	users    atomic.Int64 // it leaves and reaches 0 only under cmProcess.mu

	dialing, claiming sync.Mutex

	// mu guards the fields below, every link's ids and held messages, and every id's state.
	// Callbacks run under it; socket writes never do.
	mu        sync.Mutex
	closed    bool
	public    bool // other processes can call
	serial    uint64
	links     map[*cmLink]struct{}
	called    map[string]*cmLink
	listeners map[*cmID]struct{}
	devices   map[*Device]*cmUsers
}

// cmProcessToken tells this process from others, whatever namespaces they are in.
var cmProcessToken = rand.Uint64()

var cmProcess struct {
	mu    sync.Mutex
	node  *cmNode
	swept sync.Once
}

func holdCMNode() (*cmNode, error) {
	cmProcess.mu.Lock()
	defer cmProcess.mu.Unlock()
	if cmProcess.node == nil {
		node, err := startCMNode()
		if err != nil {
			return nil, err
		}
		cmProcess.node = node
		cmProcess.swept.Do(node.sweep)
	}
	cmProcess.node.users.Add(1)
	return cmProcess.node, nil
}

func startCMNode() (*cmNode, error) {
	dir, err := privateDir()
	if err != nil {
		return nil, err
	}
	n := &cmNode{
		dir:       dir,
		name:      fmt.Sprintf("%s%012x", cmSocketPrefix, rand.Uint64()>>16),
		links:     map[*cmLink]struct{}{},
		called:    map[string]*cmLink{},
		listeners: map[*cmID]struct{}{},
		devices:   map[*Device]*cmUsers{},
	}
	n.listener, err = net.ListenUnix("unix", n.socket(n.name+cmPrivateSuffix))
	if err != nil {
		return nil, err
	}
	return n, nil
}

// publish lets other processes call, once a device that they share has an id.
func (n *cmNode) publish() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for dev := range n.devices {
		if !dev.shared || n.public {
			continue
		}
		if err := os.Rename(n.socket(n.name+cmPrivateSuffix).Name, n.socket(n.name).Name); err != nil {
			return err
		}
		n.public = true
		n.routines.Go(func() { acceptAll(n.listener, func(conn *net.UnixConn) { n.serve(conn, "") }) })
	}
	return nil
}

func (n *cmNode) socket(name string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: filepath.Join(n.dir, name)}
}

func (n *cmNode) release() {
	cmProcess.mu.Lock()
	defer cmProcess.mu.Unlock()
	if n.users.Add(-1) > 0 {
		return
	}
	cmProcess.node = nil
	_ = n.listener.Close()
	_ = os.Remove(n.socket(n.name).Name) // the listener knows only its private name
	n.mu.Lock()
	n.closed = true
	for link := range n.links {
		_ = link.conn.Close()
	}
	n.mu.Unlock()
	n.routines.Wait()
}

// call returns the link to another node.
func (n *cmNode) call(name string) (*cmLink, error) {
	n.dialing.Lock()
	defer n.dialing.Unlock()
	n.mu.Lock()
	link := n.called[name]
	n.mu.Unlock()
	if link != nil {
		return link, nil
	}
	if name == n.name {
		caller, callee := net.Pipe()
		n.serve(callee, "")
		return n.serve(caller, name), nil
	}
	conn, err := dial(n.socket(name))
	if err != nil {
		return nil, err
	}
	return n.serve(conn, name), nil
}

// cmLink carries the connections that one node makes to another.
type cmLink struct {
	node   *cmNode
	conn   net.Conn
	callee string // empty on the side that was called

	sending sync.Mutex // comes before the node's lock

	ids      map[uint64]*cmID // nil once the link is lost
	held     map[cmWay]cmHeld
	repeater *time.Timer // set while messages are held
}

func (n *cmNode) serve(conn net.Conn, callee string) *cmLink {
	link := &cmLink{node: n, conn: conn, callee: callee, ids: map[uint64]*cmID{}, held: map[cmWay]cmHeld{}}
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
	defer l.lost()
	in := bufio.NewReader(l.conn)
	for {
		m, err := readCMMessage(in)
		if err != nil {
			return
		}
		l.node.mu.Lock()
		delete(l.held, cmWay{conn: m.Conn})
		answer, err := l.receive(m)
		if errors.Is(err, errCMUnheard) {
			l.hold(m, nil)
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
		return nil, errCMUnheard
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

// lost does what the peer's kernel would for a process that has ended.
func (l *cmLink) lost() {
	_ = l.conn.Close()
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	for _, id := range l.ids {
		id.peerLeft()
	}
	l.ids, l.held = nil, nil
	delete(l.node.links, l)
	delete(l.node.called, l.callee)
}
