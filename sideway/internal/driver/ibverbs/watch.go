//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import "C"

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// watcher is a goroutine that waits in Go's poller for one of a library's descriptors.
type watcher struct {
	fd       *C.int
	file     *os.File
	stopping atomic.Bool
	running  sync.WaitGroup
}

// watch takes over the descriptor at fd, and calls drain whenever it may be readable.
// drain reads until EAGAIN and returns nil. Any other failure, as when the device is
// removed, ends the watch and calls ended, which may be nil.
func watch(fd *C.int, drain func() error, ended func()) (*watcher, error) {
	if _, err := unix.FcntlInt(uintptr(*fd), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	w := &watcher{fd: fd, file: os.NewFile(uintptr(*fd), "rdma events")}
	conn, err := w.file.SyscallConn()
	// NewFile keeps quiet when the poller refuses a descriptor, but then deadlines fail.
	if err != nil || w.file.SetReadDeadline(time.Time{}) != nil {
		w.stop()
		return nil, syscall.ENOMEM
	}
	w.running.Go(func() {
		_ = conn.Read(func(uintptr) bool { return drain() != nil }) // Read returns only when drain fails, or at stop
		if ended != nil && !w.stopping.Load() {
			ended()
		}
	})
	return w, nil
}

// stop ends the goroutine and closes the descriptor. It leaves -1 in its place, so that
// the library's own close cannot hit a descriptor that has since got the same number.
func (w *watcher) stop() {
	w.stopping.Store(true)
	_ = w.file.Close() // nothing was written, so no data can be lost
	w.running.Wait()
	*w.fd = -1
}
