package soft

import (
	"os"
	"sync"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

func peerUser(fd int) (int, error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, errors.Wrap(err, "ask who the peer is")
	}
	return int(cred.Uid), nil
}

func newMemoryFile(string) (*os.File, error) {
	fd, err := unix.MemfdCreate(Name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, errors.Wrap(err, "make shared memory")
	}
	f := os.NewFile(uintptr(fd), Name)
	if err = f.Truncate(int64(sharedSize)); err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	}
	if err != nil {
		_ = f.Close() // nothing was written
		return nil, errors.Wrap(err, "size shared memory")
	}
	return f, nil
}

func sizeIsFixed(fd int) bool {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && seals&unix.F_SEAL_SHRINK != 0
}

// usable reports whether both ends of memory are mapped, and writable if asked. The
// kernel's devices refuse what is not, where this one would crash on first use.
func usable(memory []byte, write bool) bool {
	advice := unix.MADV_POPULATE_READ
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	return !canPopulate() || populate(&memory[0], advice) && populate(&memory[len(memory)-1], advice)
}

// canPopulate is false before Linux 5.14.
var canPopulate = sync.OnceValue(func() bool { return populate(&chime[0], unix.MADV_POPULATE_WRITE) })

func populate(b *byte, advice int) bool {
	page := uintptr(unsafe.Pointer(b)) &^ uintptr(os.Getpagesize()-1)
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, page, 1, uintptr(advice))
	return errno == 0
}
