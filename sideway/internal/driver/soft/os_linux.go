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
	err = f.Truncate(int64(sharedSize))
	if err == nil {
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

// usable reports whether memory is mapped, and writable if asked. The
// kernel's devices refuse what is not, where this one would crash on first use.
func usable(memory []byte, write bool) bool {
	advice := unix.MADV_POPULATE_READ
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	if canPopulate() && (!populate(&memory[0], advice) || !populate(&memory[len(memory)-1], advice)) {
		return false
	}
	return len(memory) <= os.Getpagesize() || !hasHole(rangeOf(memory), write)
}

// mappingQuery is the start of the kernel's struct procmap_query.
type mappingQuery struct {
	size, rights, addr uint64
	start, end         uint64 // of the mapping that holds addr
}

const (
	procmapQuery    = 0xc0686611 // the ioctl PROCMAP_QUERY
	mappingReadable = 1
	mappingWritable = 2
)

// hasHole reports whether a part of the range lacks the rights. It asks once for each mapping, and
// touches no page, so its cost does not grow with the size. Before Linux 6.11 it finds nothing.
func hasHole(r addressRange, write bool) bool {
	maps, err := unix.Open("/proc/self/maps", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(maps)
	query := mappingQuery{size: uint64(unsafe.Sizeof(mappingQuery{})), rights: mappingReadable}
	if write {
		query.rights |= mappingWritable
	}
	for query.addr = uint64(r.start); query.addr < uint64(r.end); query.addr = query.end {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(maps), procmapQuery, uintptr(unsafe.Pointer(&query)))
		if errno != 0 {
			return errno == unix.ENOENT
		}
	}
	return false
}

// canPopulate is false before Linux 5.14.
var canPopulate = sync.OnceValue(func() bool { return populate(&doorbellByte[0], unix.MADV_POPULATE_WRITE) })

func populate(b *byte, advice int) bool {
	page := uintptr(unsafe.Pointer(b)) &^ uintptr(os.Getpagesize()-1)
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, page, 1, uintptr(advice))
	return errno == 0
}
