package soft

import (
	"crypto/rand"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/windows"
)

// defaultDir lies in the user's profile, whose access list it inherits.
func defaultDir() string { return filepath.Join(os.Getenv("LOCALAPPDATA"), "sideway-soft") }

func checkPrivate(dir string, _ fs.FileInfo) error {
	descriptor, err := windows.GetNamedSecurityInfo(dir, windows.SE_FILE_OBJECT, windows.OWNER_SECURITY_INFORMATION)
	if err != nil {
		return err
	}
	owner, _, err := descriptor.Owner()
	if err != nil {
		return err
	}
	user, err := windows.GetCurrentProcessToken().GetTokenUser()
	if err != nil {
		return err
	}
	// What an elevated process makes belongs to the administrators.
	if !owner.Equals(user.User.Sid) && !owner.IsWellKnown(windows.WinBuiltinAdministratorsSid) {
		return fmt.Errorf("%s belongs to another user", dir)
	}
	return nil
}

// lockFile takes a lock that ends with the process, or fails at once. unlock removes the file.
func lockFile(path string) (unlock func(), err error) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	file, err := windows.CreateFile(name, windows.GENERIC_WRITE, 0, nil, windows.OPEN_ALWAYS, 0, 0)
	if errors.Is(err, windows.ERROR_SHARING_VIOLATION) {
		return nil, errLocked
	}
	if err != nil {
		return nil, errors.Wrapf(err, "lock %s", path)
	}
	return func() {
		_ = windows.CloseHandle(file)
		_ = os.Remove(path) // fails if another process has taken it since
	}, nil
}

// A socket cannot carry a handle here, so the memory of a link is a file in the private
// folder. The greeting gives its name, and the end that accepts it removes it.
const (
	memoryPrefix  = "ring-"
	memoryNameLen = 16
)

// offerMemory makes the memory of a link, and sends it with the greeting.
func offerMemory(conn *net.UnixConn, dir string) ([]byte, error) {
	name := rand.Text()[:memoryNameLen]
	path := filepath.Join(dir, memoryPrefix+name)
	memory, err := mapMemory(path, windows.CREATE_NEW, windows.FILE_ATTRIBUTE_TEMPORARY)
	if err != nil {
		return nil, err
	}
	if _, err := io.WriteString(conn, greeting+name); err != nil {
		unmapMemory(memory)
		_ = os.Remove(path) // it blocks nothing if it stays
		return nil, err
	}
	return memory, nil
}

// acceptMemory reads a greeting and maps the memory that it names.
func acceptMemory(conn *net.UnixConn) ([]byte, error) {
	said := make([]byte, len(greeting)+memoryNameLen)
	if _, err := io.ReadFull(conn, said); err != nil {
		return nil, err
	}
	name, ok := strings.CutPrefix(string(said), greeting)
	if !ok || strings.ContainsAny(name, `/\.:`) {
		return nil, errBadGreeting
	}
	path := filepath.Join(filepath.Dir(conn.LocalAddr().String()), memoryPrefix+name)
	return mapMemory(path, windows.OPEN_EXISTING, windows.FILE_FLAG_DELETE_ON_CLOSE)
}

func mapMemory(path string, disposition, flags uint32) ([]byte, error) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	const share = windows.FILE_SHARE_READ | windows.FILE_SHARE_WRITE | windows.FILE_SHARE_DELETE
	file, err := windows.CreateFile(name, windows.GENERIC_READ|windows.GENERIC_WRITE, share, nil, disposition, flags, 0)
	if err != nil {
		return nil, errors.Wrapf(err, "open %s", path)
	}
	defer func() { _ = windows.CloseHandle(file) }()
	mapping, err := windows.CreateFileMapping(file, nil, windows.PAGE_READWRITE, 0, uint32(sharedSize), nil)
	if err != nil {
		return nil, errors.Wrapf(err, "map %s", path)
	}
	defer func() { _ = windows.CloseHandle(mapping) }()
	addr, err := windows.MapViewOfFile(mapping, windows.FILE_MAP_WRITE, 0, 0, uintptr(sharedSize))
	if err != nil {
		return nil, errors.Wrapf(err, "map %s", path)
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), sharedSize), nil
}

func unmapMemory(memory []byte) {
	_ = windows.UnmapViewOfFile(uintptr(unsafe.Pointer(&memory[0]))) // fails only for what is not a mapping
}

// doorbell wakes the other end of a socket, without waiting long for it.
type doorbell struct {
	conn *net.UnixConn
}

func newDoorbell(conn *net.UnixConn) *doorbell { return &doorbell{conn} }

var doorbellByte = []byte{0}

// ring ignores failure: a full socket will wake its reader anyway, and a closed one has none.
func (b *doorbell) ring() {
	_ = b.conn.SetWriteDeadline(time.Now().Add(time.Second))
	_, _ = b.conn.Write(doorbellByte)
}

// checkPeer leaves other users to the access list of the private folder.
func checkPeer(*net.UnixConn) error { return nil }

// usable trusts the caller: only Linux can be asked.
func usable([]byte, bool) bool { return true }
