//go:build !rxe

package soft

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// stop suspends the child until the function returned is called.
func (c *child) stop() (resume func()) {
	require.NoError(c.t, c.cmd.Process.Signal(unix.SIGSTOP))
	var info unix.Siginfo
	eventually(c.t, func() bool { return unix.Waitid(unix.P_PID, c.cmd.Process.Pid, &info, unix.WSTOPPED, nil) == nil })
	resume = func() { _ = c.cmd.Process.Signal(unix.SIGCONT) } // it may have been killed
	c.t.Cleanup(resume)
	return resume
}

func TestAStoppedPeerHoldsUpOnlyItsOwnConnections(t *testing.T) {
	a, slow, other := newPeer(t, Default()), startChild(t), startChild(t)
	stuck, _ := pair(a, slow.peer, qpstate.RC)
	doomed, _ := pair(a, slow.peer, qpstate.RC)
	free, _ := pair(a, other.peer, qpstate.RC)
	datagrams, _ := pair(a, slow.peer, qpstate.UD)
	_, listener := pair(a, other.peer, qpstate.UD)
	listener.receive(Span{0, 64})
	a.scramble(Span{0, ringSize})
	resume := slow.stop()

	for range 4 {
		stuck.post(Request{Op: driver.OpWrite, Spans: []Span{{0, ringSize}}})
	}
	doomed.send(word)
	doomed.moveTo(qpstate.Err)
	a.expect(driver.Flushed)
	free.post(Request{ID: 1, Op: driver.OpWrite})
	require.EqualValues(t, 1, a.succeed(1)[0].ID)
	// These take half a second, which is far longer than the retries of stuck would.
	datagrams.send(word)
	datagrams.post(Request{Op: driver.OpSend, Peer: listener.Contact})
	a.succeed(2)
	other.succeed(1)
	require.Equal(t, 1, stuck.qp().(*qp).sq.link.waiterCount(stuck, doomed))

	resume()
	a.succeed(4)
	require.Equal(t, pattern(Span{0, ringSize}), slow.read(Span{0, ringSize}))
}

func (l *link) waiterCount(among ...*end) (n int) {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	for i := range l.waiters.len {
		for _, e := range among {
			if *l.waiters.at(i) == e.qp() {
				n++
			}
		}
	}
	return n
}

func TestAPeerKilledWithRequestsUnreadExceedsTheRetries(t *testing.T) {
	a, victim := newPeer(t, Default()), startChild(t)
	inFlight, _ := pair(a, victim.peer, qpstate.RC)
	unreliable, _ := pair(a, victim.peer, qpstate.UC)
	behind, _ := pair(a, victim.peer, qpstate.RC)
	victim.stop()
	inFlight.send(word)
	unreliable.send(Span{0, 2 * ringSize})
	behind.send(word)
	victim.kill()
	got := map[uint32]driver.Status{}
	for _, c := range a.await(3) {
		got[c.QPNum] = c.Status
	}
	require.Equal(t, map[uint32]driver.Status{
		uint32(inFlight.Num): driver.RetryExceeded, uint32(behind.Num): driver.RetryExceeded, uint32(unreliable.Num): driver.Success,
	}, got)
}

func TestNoDescriptorOrMappingOutlivesTheLastClose(t *testing.T) {
	b := startChild(t).peer
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	mappings := func() int { return strings.Count(string(must(os.ReadFile("/proc/self/maps"))), "memfd:"+Name) }
	before := descriptors()
	a := newPeer(t, Default())
	x, y := pair(a, b, qpstate.RC)
	x.post(Request{Op: driver.OpWrite})
	y.post(Request{Op: driver.OpWrite})
	a.succeed(1)
	b.succeed(1)
	require.Equal(t, 2, mappings())
	require.NoError(t, a.close())
	require.Equal(t, before, descriptors())
	require.Zero(t, mappings())
}

func TestAFolderThatIsNotPrivateIsRefused(t *testing.T) {
	dir := freshDir(t)
	link := filepath.Join(dir, "link")
	require.NoError(t, os.Symlink(dir, link))
	refused := func(path, why string) {
		t.Setenv(DirVariable, path)
		_, err := privateDir()
		require.ErrorContains(t, err, why)
	}
	refused(link, "is a link")
	refused(link+"/", "is a link")
	require.NoError(t, os.Chmod(dir, 0o750))
	refused(dir, "mode 0750")
	if os.Geteuid() == 0 {
		require.NoError(t, os.Chown(dir, nobody, nobody))
		refused(dir, "another user")
	}
}

const nobody = 65534

// Intrude makes the process another user's, then tries to link to a socket. It
// returns nil if the other end takes the link.
func (h *Host) Intrude(socket string, _ *bool) error {
	if err := syscall.Setresuid(-1, nobody, -1); err != nil {
		return err
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	_ = syscall.Setresuid(-1, 0, -1) // to clean up as its owner
	if err != nil {
		return err
	}
	defer conn.Close()
	memory, err := offerMemory(conn, "")
	if err != nil {
		return fmt.Errorf("hung up: %w", err)
	}
	defer unmapMemory(memory)
	_ = conn.SetReadDeadline(time.Now().Add(generous))
	if _, err = conn.Read(make([]byte, 1)); !os.IsTimeout(err) {
		return fmt.Errorf("hung up: %w", err)
	}
	return nil
}

func TestAnotherUserCannotConnect(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can become another user")
	}
	dir := freshDir(t)
	a, intruder := newPeer(t, Default()), startChild(t)
	socket := blockOf(uint32(a.create(Spec{Transport: qpstate.RC}).Num)).file(dir, socketSuffix)
	require.ErrorContains(t, intruder.remote("Host.Intrude", socket, nil), "permission denied")

	require.NoError(t, os.Chmod(dir, 0o777))
	require.NoError(t, os.Chmod(socket, 0o777))
	require.ErrorContains(t, intruder.remote("Host.Intrude", socket, nil), "hung up")
}

func TestABadGreetingEndsOnlyItsOwnConnection(t *testing.T) {
	dir := freshDir(t)
	a := newPeer(t, Default())
	address := blockOf(uint32(a.create(Spec{Transport: qpstate.RC}).Num)).address(dir)
	good, unsealed := must(newMemoryFile(dir)), must(os.Create(filepath.Join(dir, "unsealed")))
	defer good.Close()
	defer unsealed.Close()
	require.NoError(t, unsealed.Truncate(int64(sharedSize)))
	silent := must(net.DialUnix("unix", nil, address))
	defer silent.Close()

	for _, c := range []struct {
		said  string
		files []byte
	}{
		{greeting, nil},
		{"sideway soft 0\n", unix.UnixRights(int(good.Fd()))},
		{greeting[:3], unix.UnixRights(int(good.Fd()))},
		{greeting, unix.UnixRights(int(unsealed.Fd()))},
		{greeting, unix.UnixRights(int(good.Fd()), int(good.Fd()), int(good.Fd()))},
	} {
		conn := must(net.DialUnix("unix", nil, address))
		_, _, err := conn.WriteMsgUnix([]byte(c.said), c.files, nil)
		require.NoError(t, err)
		require.NoError(t, conn.SetReadDeadline(time.Now().Add(generous)))
		_, err = conn.Read(make([]byte, 1))
		require.Equal(t, io.EOF, err)
		require.NoError(t, conn.Close())
	}
	b := startChild(t).peer
	_, y := pair(a, b, qpstate.RC)
	y.post(Request{Op: driver.OpWrite})
	b.succeed(1)
}

func TestMemoryThatCannotBeWrittenIsRefused(t *testing.T) {
	if !canPopulate() {
		t.Skip("the kernel is older than 5.14, and cannot be asked")
	}
	p, _ := shaped(t, Shape{})
	memory := must(unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON))
	defer unmapMemory(memory)
	config := driver.MRConfig{Addr: unsafe.Pointer(&memory[0]), Len: len(memory), Access: qpstate.RemoteRead}
	require.NoError(t, must(p.pd.RegisterMR(config)).Close())
	config.Access = qpstate.LocalWrite
	_, err := p.pd.RegisterMR(config)
	require.Equal(t, syscall.EFAULT, err)
}

func TestMemoryWithAHoleIsRefused(t *testing.T) {
	major, minor := 0, 0
	_, err := fmt.Sscanf(string(must(os.ReadFile("/proc/sys/kernel/osrelease"))), "%d.%d", &major, &minor)
	require.NoError(t, err)
	if major < 6 || major == 6 && minor < 11 {
		t.Skip("the kernel is older than 6.11, and cannot be asked")
	}
	p, _ := shaped(t, Shape{})
	page := os.Getpagesize()
	memory := must(unix.Mmap(-1, 0, 3*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
	defer unmapMemory(memory)
	for _, c := range []struct {
		protection int
		access     qpstate.Access
		want       error
	}{
		{unix.PROT_NONE, qpstate.RemoteRead, syscall.EFAULT},
		{unix.PROT_READ, qpstate.RemoteRead, nil},
		{unix.PROT_READ, qpstate.LocalWrite, syscall.EFAULT},
		{unix.PROT_READ | unix.PROT_WRITE, qpstate.LocalWrite, nil},
	} {
		require.NoError(t, unix.Mprotect(memory[page:2*page], c.protection))
		// This is the shortest range that has a page between its ends.
		mr, err := p.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&memory[page-1]), Len: page + 2, Access: c.access})
		if err == nil {
			require.NoError(t, mr.Close())
		}
		require.Equal(t, c.want, err)
	}
}

func TestCMDoesNotCallAnotherUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can become another user")
	}
	n := cmTestID(t, driver.PortSpaceTCP, func(driver.CMEvent) {}).node
	const name = cmSocketPrefix + "other"
	fd := must(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(fd)
	require.NoError(t, unix.Bind(fd, &unix.SockaddrUnix{Name: n.socket(name).Name}))
	defer func() { require.NoError(t, os.Remove(n.socket(name).Name)) }()
	require.NoError(t, syscall.Setresuid(-1, nobody, -1))
	err := unix.Listen(fd, 1) // which fixes whose the socket is
	require.NoError(t, syscall.Setresuid(-1, 0, -1))
	require.NoError(t, err)

	_, err = n.linkTo(name)
	require.ErrorContains(t, err, "belongs to user")
}
