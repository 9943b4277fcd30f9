package soft

// This file keeps the port spaces, which all of a user's processes share.
//
// A port that is in use is a folder, with one empty file for each id that is bound to it. The
// file's name holds the id's address, and the name of its process's socket. If nobody listens on
// that socket, the process has ended, and any other may remove the file.

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// The ports that an id gets when it asks for none, as on Linux.
const cmFirstPort, cmLastPort = 32768, 60999

// cmBinding is the address that an id is bound to, and the options that say how it may be shared.
type cmBinding struct {
	node     string // the name of its process's socket
	serial   uint64
	addr     netip.Addr
	reuse    bool
	ipv6Only bool
}

func (b cmBinding) fileName() string {
	addr := strings.ReplaceAll(b.addr.String(), ":", "+") // Windows allows no colon
	return fmt.Sprintf("%s %d %s %t %t", b.node, b.serial, addr, b.reuse, b.ipv6Only)
}

func parseCMBinding(name string) (b cmBinding, ok bool) {
	var addr string
	if _, err := fmt.Sscanf(name, "%s %d %s %t %t", &b.node, &b.serial, &addr, &b.reuse, &b.ipv6Only); err != nil {
		return b, false
	}
	var err error
	b.addr, err = netip.ParseAddr(strings.ReplaceAll(addr, "+", ":"))
	return b, err == nil && strings.HasPrefix(b.node, cmSocketPrefix)
}

// covers reports whether a request for dest belongs to this binding.
func (b cmBinding) covers(dest netip.Addr) bool {
	if !b.addr.IsUnspecified() {
		return b.addr == dest
	}
	return b.addr.Is4() == dest.Is4() || b.addr.Is6() && !b.ipv6Only
}

// conflict returns the error that the kernel gives to b while other holds the same port, if any.
func (b cmBinding) conflict(other cmBinding) error {
	oneFamily := func(b cmBinding) bool { return b.addr.Is4() || b.ipv6Only }
	switch {
	case b.reuse && other.reuse:
	case b.addr.Is4() != other.addr.Is4() && oneFamily(b) && oneFamily(other):
	case b.addr.IsUnspecified() || other.addr.IsUnspecified():
		return syscall.EADDRNOTAVAIL
	case b.addr == other.addr:
		return syscall.EADDRINUSE
	}
	return nil
}

// cmPort is the folder of one port.
type cmPort string

func (n *cmNode) portsDir() string { return filepath.Join(n.dir, "ports") }

func (n *cmNode) port(space driver.PortSpace, number uint16) cmPort {
	return cmPort(filepath.Join(n.portsDir(), strconv.Itoa(int(space))+"-"+strconv.Itoa(int(number))))
}

func (p cmPort) bindings() []cmBinding {
	entries, _ := os.ReadDir(string(p)) // a port that nobody holds has no folder
	var all []cmBinding
	for _, entry := range entries {
		b, ok := parseCMBinding(entry.Name())
		if ok {
			all = append(all, b)
		}
	}
	return all
}

func (p cmPort) add(b cmBinding) error {
	for {
		if err := os.MkdirAll(string(p), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		err := os.WriteFile(filepath.Join(string(p), b.fileName()), nil, 0o600)
		if !errors.Is(err, fs.ErrNotExist) { // ErrNotExist means that the last holder has just removed the folder
			return err
		}
	}
}

func (p cmPort) remove(b cmBinding) {
	_ = os.Remove(filepath.Join(string(p), b.fileName())) // another process may have removed it
	_ = os.Remove(string(p))                              // fails while others hold the port
}

// claim adds b to a port, and only then looks for conflicts. So if two processes race, at least one sees the
// other. Both may, and so it tries again after a random pause.
func (n *cmNode) claim(p cmPort, b cmBinding, tries int) error {
	n.claiming.Lock()
	defer n.claiming.Unlock()
	if err := n.publish(); err != nil {
		return err
	}
	for {
		if err := p.add(b); err != nil {
			return err
		}
		err := n.findConflict(p, b)
		if err == nil {
			return nil
		}
		p.remove(b)
		tries--
		if tries == 0 {
			return err
		}
		time.Sleep(rand.N(2 * time.Millisecond))
	}
}

// findConflict returns the error for the first live binding that conflicts with b. It removes dead ones.
func (n *cmNode) findConflict(p cmPort, b cmBinding) error {
	for _, other := range p.bindings() {
		if other.node == b.node && other.serial == b.serial {
			continue
		}
		if err := b.conflict(other); err != nil {
			if n.alive(other.node) {
				return err
			}
			p.remove(other)
		}
	}
	return nil
}

// claimAny finds a free port.
func (n *cmNode) claimAny(space driver.PortSpace, b cmBinding) (uint16, error) {
	const count = cmLastPort - cmFirstPort + 1
	start := rand.N(count)
	for i := range count {
		number := uint16(cmFirstPort + (start+i)%count)
		p := n.port(space, number)
		if len(p.bindings()) > 0 {
			continue
		}
		err := n.claim(p, b, 1)
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			return number, err
		}
	}
	return 0, syscall.EADDRNOTAVAIL
}

// alive reports whether the process behind a socket still runs, even if it is too busy to accept.
func (n *cmNode) alive(node string) bool {
	// publish renames the socket from the first name to the second, so this order cannot miss it.
	return node == n.name || n.listens(node+cmPrivateSuffix) || n.listens(node)
}

func (n *cmNode) listens(socket string) bool {
	conn, err := net.DialUnix("unix", nil, n.socket(socket))
	if err != nil {
		return !nobodyListens(err)
	}
	_ = conn.Close()
	return true
}

func nobodyListens(err error) bool {
	const wsaeConnRefused = syscall.Errno(10061)
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, wsaeConnRefused)
}

// cmStartupTime is far longer than a node takes between making its socket and listening on it.
const cmStartupTime = time.Minute

// removeStale removes what killed processes left behind.
func (n *cmNode) removeStale() {
	alive := map[string]bool{}
	entries, _ := os.ReadDir(n.portsDir())
	for _, entry := range entries {
		p := cmPort(filepath.Join(n.portsDir(), entry.Name()))
		for _, b := range p.bindings() {
			_, known := alive[b.node]
			if !known {
				alive[b.node] = n.alive(b.node)
			}
			if !alive[b.node] {
				// A node that has claimed a port was listening by then, so it is dead, and not just starting.
				_ = os.Remove(filepath.Join(n.dir, b.node))
				_ = os.Remove(filepath.Join(n.dir, b.node+cmPrivateSuffix))
				p.remove(b)
			}
		}
	}
	// Other dead nodes hold no port. Only its age tells such a socket from that of a node that is about to listen.
	entries, _ = os.ReadDir(n.dir)
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, cmSocketPrefix) && !alive[name] {
			info, err := entry.Info()
			if err == nil && time.Since(info.ModTime()) > cmStartupTime && !n.alive(name) {
				_ = os.Remove(filepath.Join(n.dir, name))
			}
		}
	}
}
