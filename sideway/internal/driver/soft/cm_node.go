package soft

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"
)

const (
	cmSocketPrefix = "cm-"
	// cmPrivateSuffix ends the socket's name as long as only private devices have had ids. Such a socket
	// shows that the process is alive, but accepts no connection. So no goroutine waits in the network
	// poller, and private devices work under testing/synctest.
	cmPrivateSuffix = "~"

	// cmWriteTimeout is how long a process may leave its socket full before it counts as dead.
	cmWriteTimeout = 10 * time.Second
)

// cmNode is this process's part of the connection manager. It has one socket, and a link to each process that
// it has dialed, itself included. It lives as long as the process has ids.
type cmNode struct {
	dir      string
	name     string
	listener *net.UnixListener
	routines sync.WaitGroup
	users    atomic.Int64 // the count of ids; it changes to or from 0 only under cmProcess.mu

	dialing, claiming sync.Mutex

	// mu guards the fields below, every link's ids and pending messages, and every id's state. Callbacks run
	// under it, and socket writes never do.
	mu        sync.Mutex
	closed    bool
	public    bool // other processes can connect to the socket
	serial    uint64
	links     map[*cmLink]struct{}
	called    map[string]*cmLink
	listeners map[*cmID]struct{}
	devices   map[*Device]*cmDeviceIDs
}

// cmProcessToken tells this process from others, whatever namespaces they are in.
var cmProcessToken = rand.Uint64()

var cmProcess struct {
	mu    sync.Mutex
	node  *cmNode
	swept sync.Once
}

func acquireCMNode() (*cmNode, error) {
	cmProcess.mu.Lock()
	defer cmProcess.mu.Unlock()
	if cmProcess.node == nil {
		node, err := startCMNode()
		if err != nil {
			return nil, err
		}
		cmProcess.node = node
		cmProcess.swept.Do(node.removeStale)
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
		devices:   map[*Device]*cmDeviceIDs{},
	}
	n.listener, err = net.ListenUnix("unix", n.socket(n.name+cmPrivateSuffix))
	if err != nil {
		return nil, err
	}
	return n, nil
}

// publish lets other processes connect, once soft0 has an id.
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

// release is called when an id is closed. The last one stops the node.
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

// linkTo returns the link to the node of that name, and dials it if there is none yet.
func (n *cmNode) linkTo(name string) (*cmLink, error) {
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
