package soft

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

// The port spaces are shared by all of a user's processes. A port in use is a folder with
// one empty file for each id that is bound to it. The file's name says whose socket serves
// the id, so a claim ends with its process, and anyone may remove it then without a race.

// The ports that an id gets when it asks for none, as on Linux.
const cmFirstPort, cmLastPort = 32768, 60999

// cmBinding is an id's hold on an address.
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

// conflict returns what the kernel says to b while other holds the same port.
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
		if b, ok := parseCMBinding(entry.Name()); ok {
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
		if !errors.Is(err, fs.ErrNotExist) { // else its last holder removed the folder just now
			return err
		}
	}
}

func (p cmPort) remove(b cmBinding) {
	_ = os.Remove(filepath.Join(string(p), b.fileName())) // someone else may have swept it
	_ = os.Remove(string(p))                              // fails while others hold the port
}

// claim adds b and then looks for rivals, so of two that race at least one sees the other.
// Both may, if they are different processes, hence the further tries.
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

// alive reports whether the process behind a socket still runs. A busy one counts.
func (n *cmNode) alive(node string) bool {
	// The socket's name only ever changes from the first to the second.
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

// cmStartupTime is far longer than a node takes between making its socket and listening.
const cmStartupTime = time.Minute

// removeStale removes what killed processes left behind.
func (n *cmNode) removeStale() {
	alive := map[string]bool{}
	entries, _ := os.ReadDir(n.portsDir())
	for _, entry := range entries {
		p := cmPort(filepath.Join(n.portsDir(), entry.Name()))
		for _, b := range p.bindings() {
			if _, known := alive[b.node]; !known {
				alive[b.node] = n.alive(b.node)
			}
			if !alive[b.node] {
				// A node that has claimed a port was listening by then, so this is no newborn.
				_ = os.Remove(filepath.Join(n.dir, b.node))
				_ = os.Remove(filepath.Join(n.dir, b.node+cmPrivateSuffix))
				p.remove(b)
			}
		}
	}
	// Others held no port, or lost it to a rival. Only their age tells them from a node that is about to listen.
	entries, _ = os.ReadDir(n.dir)
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, cmSocketPrefix) && !alive[name] {
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > cmStartupTime && !n.alive(name) {
				_ = os.Remove(filepath.Join(n.dir, name))
			}
		}
	}
}
