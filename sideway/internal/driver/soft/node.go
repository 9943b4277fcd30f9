package soft

// This file connects soft0 to the same user's other processes. Each process that has soft0 open is
// a node, and the nodes meet in a private folder (folder.go):
//
//  1. A node owns blocks of QP numbers. For each it holds a lock file, and listens on a Unix socket.
//  2. So the number of a QP names the socket of its process, and no other routing is needed.
//  3. The first packet to a block dials that socket, and passes it shared memory. The result is a
//     link (link.go).
//
// A lock ends with its process. The next node to start removes the files of the dead ones.

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
)

// Every process may use the private blocks, for the devices that reach no other process. A shared
// block has one owner. The lowest blocks are unused, so that a made-up QP number names no QP.
const (
	firstPrivateBlock block = 0x020
	firstSharedBlock  block = 0x100
	lastSharedBlock   block = 0xffe // the next holds multicastQP
)

// greeting is the first message on a link's socket. Its version must change with the layout of the frames.
const greeting = "sideway soft 1\n"

const (
	greetingTimeout = 30 * time.Second
	maxAccepted     = 4096
)

var (
	errLocked      = errors.New("locked by another process")
	errBadGreeting = errors.New("the peer does not speak this version of the protocol")
)

// A block's files in the private folder are its name and one of these.
const (
	lockSuffix   = "lock"
	socketSuffix = "sock"
)

func (b block) file(dir, suffix string) string {
	return filepath.Join(dir, fmt.Sprintf("qp%03x.%s", uint16(b), suffix))
}

// blocksWith returns in order the blocks that have a file with the suffix.
func blocksWith(dir, suffix string) []block {
	files, _ := os.ReadDir(dir) // what cannot be listed cannot be reached
	var found []block
	for _, f := range files {
		var b block
		_, err := fmt.Sscanf(f.Name(), "qp%3x."+suffix, &b)
		if err == nil && b.shared() {
			found = append(found, b)
		}
	}
	return found
}

func (b block) shared() bool { return b >= firstSharedBlock && b <= lastSharedBlock }

// lock takes a block, and removes what its last owner left if it was killed.
func (b block) lock(dir string) (unlock func(), err error) {
	lock := b.file(dir, lockSuffix)
	unlock, err = lockFile(lock)
	if err != nil {
		return nil, err
	}
	files, _ := os.ReadDir(dir) // if a socket stays, listening fails and says so
	for _, f := range files {
		path := filepath.Join(dir, f.Name())
		if path != lock && strings.HasPrefix(path, b.file(dir, "")) {
			_ = os.Remove(path)
		}
	}
	return unlock, nil
}

// ownedBlock is a block that this process owns.
type ownedBlock struct {
	block    block
	numbers  indexRange
	listener *net.UnixListener
	unlock   func()
}

// node is this process among the others that use the private folder. A private device has a nil node, on
// which the methods that QPs and CQs call do nothing.
type node struct {
	dir        string
	dev        *Device
	links      atomic.Pointer[[]*link] // the dialed ones come first; the list is replaced under mu
	membership membership
	closed     atomic.Bool // set under mu
	running    sync.WaitGroup

	mu       sync.Mutex // taken after a QP's lock
	owned    []*ownedBlock
	current  int // the index of the block that new QPs get their numbers from
	accepted map[*net.UnixConn]struct{}
}

func newNode(dev *Device) (*node, error) {
	dir, err := privateDir()
	if err != nil {
		return nil, err
	}
	for _, b := range blocksWith(dir, lockSuffix) {
		unlock, err := b.lock(dir)
		if err == nil {
			unlock()
		}
	}
	n := &node{dir: dir, dev: dev, accepted: map[*net.UnixConn]struct{}{}}
	n.links.Store(new([]*link))
	if err := n.acquireBlock(); err != nil {
		return nil, err
	}
	n.membership.dir = dir
	n.membership.home = n.owned[0].block
	return n, nil
}

// acquireBlock takes one more block. It starts its search at a random one, so that a new process is unlikely
// to get the numbers that the peers of a dead one still send to.
func (n *node) acquireBlock() error {
	const count = lastSharedBlock - firstSharedBlock + 1
	start := rand.N(count)
	for i := range count {
		b := firstSharedBlock + (start+i)%count
		unlock, err := b.lock(n.dir)
		if errors.Is(err, errLocked) {
			continue
		}
		if err != nil {
			return err
		}
		listener, err := net.ListenUnix("unix", b.address(n.dir))
		if err != nil {
			unlock()
			return err
		}
		n.owned = append(n.owned, &ownedBlock{b, indexRange{first: uint32(b) << blockBits, size: blockSize}, listener, unlock})
		n.running.Go(func() { acceptAll(listener, n.accept) })
		return nil
	}
	return errors.Errorf("other processes hold all %d blocks of QP numbers in %s", count, n.dir)
}

func (b block) address(dir string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: b.file(dir, socketSuffix)}
}

var (
	qps            table[qp]
	privateNumbers = indexRange{
		first: uint32(firstPrivateBlock) << blockBits,
		size:  uint32(firstSharedBlock-firstPrivateBlock) << blockBits,
	}
)

// assignNumber gives q a number, and reports whether one was free.
func (n *node) assignNumber(q *qp) bool {
	named := func(num uint32) { q.num = num }
	if n == nil {
		return qps.add(&privateNumbers, q, named)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for range n.owned {
		if qps.add(&n.owned[n.current].numbers, q, named) {
			return true
		}
		n.current = (n.current + 1) % len(n.owned)
	}
	if n.acquireBlock() != nil {
		return false
	}
	n.current = len(n.owned) - 1
	return qps.add(&n.owned[n.current].numbers, q, named)
}

// qp returns this node's QP with that number, or nil. Other processes can reach no other QP.
func (n *node) qp(num uint32) *qp {
	q := qps.get(num)
	if q != nil && q.node == n {
		return q
	}
	return nil
}

func (n *node) allLinks() []*link {
	if n == nil {
		return nil
	}
	return *n.links.Load()
}

func (n *node) dialedLink(to block) *link {
	for _, l := range n.allLinks() {
		if l.dialed && l.to == to {
			return l
		}
	}
	return nil
}

// linkTo returns a link to the process that owns a block, or nil if no other process does. It does not wait
// for that process.
func (n *node) linkTo(to block) *link {
	l := n.dialedLink(to)
	if l != nil || n == nil || !to.shared() {
		return l
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	l = n.dialedLink(to)
	if l != nil || slices.ContainsFunc(n.owned, func(h *ownedBlock) bool { return h.block == to }) {
		return l
	}
	conn, err := dial(to.address(n.dir))
	if err != nil {
		return nil
	}
	memory, err := offerMemory(conn, n.dir)
	if err != nil {
		_ = conn.Close() // to the QP, this is a peer that does not answer
		return nil
	}
	l = newLink(n, conn, memory, true)
	l.to = to
	n.setLinks(slices.Concat([]*link{l}, n.allLinks()))
	n.running.Go(l.run)
	return l
}

func (n *node) setLinks(links []*link) { n.links.Store(&links) }

func (n *node) accept(conn *net.UnixConn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed.Load() || len(n.accepted) == maxAccepted {
		_ = conn.Close()
		return
	}
	n.accepted[conn] = struct{}{}
	n.running.Go(func() { n.serve(conn) })
}

func (n *node) serve(conn *net.UnixConn) {
	defer func() {
		_ = conn.Close() // possibly for the second time
		n.mu.Lock()
		delete(n.accepted, conn)
		n.mu.Unlock()
	}()
	_ = conn.SetReadDeadline(time.Now().Add(greetingTimeout)) // fails only once closed
	memory, err := acceptMemory(conn)
	if err != nil {
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	l := newLink(n, conn, memory, false)
	n.mu.Lock()
	n.setLinks(slices.Concat(n.allLinks(), []*link{l}))
	n.mu.Unlock()
	l.run()
}

// dropLink forgets a closed link, and tells the QPs that sent through it.
func (n *node) dropLink(l *link) {
	n.mu.Lock()
	n.setLinks(slices.DeleteFunc(slices.Clone(n.allLinks()), func(other *link) bool { return other == l }))
	n.mu.Unlock()
	if l.dialed {
		for _, q := range n.dev.allQPs() {
			q.linkClosed(l)
		}
	}
}

// close ends every goroutine of the node. All its QPs have been closed.
func (n *node) close() {
	n.mu.Lock()
	n.closed.Store(true)
	for _, h := range n.owned {
		_ = h.listener.Close() // which removes the socket
		h.unlock()
	}
	for conn := range n.accepted {
		_ = conn.Close()
	}
	for _, l := range n.allLinks() {
		_ = l.conn.Close()
	}
	n.mu.Unlock()
	n.running.Wait()
	n.membership.close()
}
