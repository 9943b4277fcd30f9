//go:build unix

package soft

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// defaultDir ignores $TMPDIR, which can differ between two terminals of one user.
func defaultDir() string { return fmt.Sprintf("/tmp/sideway-soft-%d", os.Geteuid()) }

func checkPrivate(dir string, info fs.FileInfo) error {
	stat, ok := info.Sys().(*syscall.Stat_t)
	if !ok || int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to another user", dir)
	}
	perm := info.Mode().Perm()
	if perm != 0o700 {
		return fmt.Errorf("%s has mode %#o: chmod it to 0700", dir, perm)
	}
	return nil
}

// lockFile takes a lock that ends with the process, or fails at once. unlock removes the file.
func lockFile(path string) (unlock func(), err error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil || !isAt(f, path) {
		_ = f.Close() // nothing was written
		return nil, errLocked
	}
	return func() {
		_ = os.Remove(path) // or else the next process sweeps it
		_ = f.Close()
	}, nil
}

// isAt reports whether f is still the file at path, which its last holder may have removed.
func isAt(f *os.File, path string) bool {
	opened, err1 := f.Stat()
	named, err2 := os.Stat(path)
	return err1 == nil && err2 == nil && os.SameFile(opened, named)
}

// offerMemory makes the memory of a link, and sends it with the greeting.
func offerMemory(conn *net.UnixConn, dir string) ([]byte, error) {
	f, err := newMemoryFile(dir)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	memory, err := mapMemory(int(f.Fd()))
	if err != nil {
		return nil, err
	}
	if _, _, err := conn.WriteMsgUnix([]byte(greeting), unix.UnixRights(int(f.Fd())), nil); err != nil {
		unmapMemory(memory)
		return nil, err
	}
	return memory, nil
}

// acceptMemory reads a greeting and maps the memory that came with it.
func acceptMemory(conn *net.UnixConn) ([]byte, error) {
	said := make([]byte, len(greeting))
	control := make([]byte, unix.CmsgSpace(4))
	n, controlLen, _, _, err := conn.ReadMsgUnix(said, control)
	if err != nil {
		return nil, err
	}
	var fds []int
	messages, err := unix.ParseSocketControlMessage(control[:controlLen])
	if err == nil && len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0]) // none, if it is something else
	}
	for _, fd := range fds {
		defer unix.Close(fd)
	}
	if string(said[:n]) != greeting || len(fds) != 1 {
		return nil, errBadGreeting
	}
	// Touching a mapping beyond the end of its file would kill this process.
	var stat unix.Stat_t
	if !sizeIsFixed(fds[0]) || unix.Fstat(fds[0], &stat) != nil || stat.Size != int64(sharedSize) {
		return nil, errBadGreeting
	}
	return mapMemory(fds[0])
}

func mapMemory(fd int) ([]byte, error) {
	memory, err := unix.Mmap(fd, 0, sharedSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return memory, errors.Wrap(err, "map shared memory")
}

func unmapMemory(memory []byte) { _ = unix.Munmap(memory) } // fails only for what is not a mapping

// doorbell wakes the other end of a socket, without ever waiting for it.
type doorbell struct {
	conn syscall.RawConn
}

func newDoorbell(conn *net.UnixConn) *doorbell {
	raw, _ := conn.SyscallConn() // fails only for a nil conn
	return &doorbell{raw}
}

var doorbellByte = []byte{0}

// ring ignores failure: a full socket will wake its reader anyway, and a closed one has none.
func (b *doorbell) ring() {
	_ = b.conn.Control(func(fd uintptr) { _, _ = unix.Write(int(fd), doorbellByte) })
}

// checkPeer refuses a connection whose other end belongs to another user.
func checkPeer(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var uid int
	var asked error
	if err := raw.Control(func(fd uintptr) { uid, asked = peerUser(int(fd)) }); err != nil {
		return err
	}
	if asked == nil && uid != os.Geteuid() {
		return errors.Errorf("the peer belongs to user %d, and %s joins only processes of one user", uid, Name)
	}
	return asked
}
