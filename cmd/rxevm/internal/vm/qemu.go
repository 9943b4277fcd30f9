//go:build linux

package vm

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

var kernelOptions = []string{
	"console=ttyS0", "loglevel=5",
	// Any oops ends the machine, through -no-reboot.
	"oops=panic", "panic=-1",
	// A busy host stalls the guest, which must not report that as a lock-up of its own.
	"nowatchdog", "no_timer_check", "tsc=reliable", "rcupdate.rcu_cpu_stall_suppress=1",
	// QEMU 7.2 can leave junk in the flags after a cmpxchg16b, and an interrupt just then is a double fault.
	"clearcpuid=cx16",
	// Hardening costs much under emulation, and this guest is not a sandbox.
	"mitigations=off", "nokaslr", "init_on_alloc=0", "randomize_kstack_offset=off", "audit=0", "cryptomgr.notests",
}

// hostCPU returns the processor's model and flags. A snapshot is valid only on the same processor, since it
// holds its features and clock rate.
func hostCPU() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	return strings.Join(regexp.MustCompile(`(?m)^(model name|flags)\s*:.*`).FindAllString(string(info), 2), "\n")
}

// hardware is the part of QEMU's arguments that a snapshot depends on.
func hardware(cfg Config, kernelDir, cpu string) []string {
	// Emulated, "rep movsb" copies a byte at a time, and five-level paging slows every TLB miss.
	accel := "tcg,thread=multi"
	model := "max,erms=off,fsrm=off,la57=off"
	if regexp.MustCompile(`\b(vmx|svm)\b`).MatchString(cpu) && unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) == nil {
		accel = "kvm"
		model = "host"
	}
	return []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none",
		"-machine", "pc,memory-backend=ram", "-accel", accel, "-cpu", model,
		"-smp", strconv.Itoa(cfg.CPUs), "-m", fmt.Sprintf("%dM", cfg.MemoryMiB),
		"-kernel", filepath.Join(kernelDir, kernelFile), "-append", strings.Join(kernelOptions, " ") + " " + protocol.GuestVariable + "=" + string(cfg.Device),
		"-chardev", "socket,id=monitor,fd=3", "-mon", "monitor,mode=control",
		"-chardev", "socket,id=port,fd=4", "-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=port,nr=1",
		"-chardev", "socket,id=console,fd=5", "-serial", "chardev:console",
		"-virtfs", "local,path=/,security_model=none,multidevs=remap,readonly=on,mount_tag=" + protocol.ReadOnlyTag,
		"-virtfs", "local,path=/,security_model=none,multidevs=remap,mount_tag=" + protocol.WritableTag,
	}
}

// machine is a running QEMU.
type machine struct {
	cmd         *exec.Cmd
	monitor     *os.File
	replies     *json.Decoder
	port        *os.File
	console     console       // read it only after stop
	faulted     chan struct{} // closed when the kernel reports a fault
	consoleDone chan struct{} // closed when all of the console has been read
}

// dieWithParent returns attributes with which a child is killed when rxevm dies, and gets no signals from
// the terminal. The kernel sends Pdeathsig when the parent's thread ends. Go ends only a locked thread, and
// rxevm locks none.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}

// startMachine runs QEMU in dir and copies its console to echo.
func startMachine(dir string, args []string, echo io.Writer) (*machine, error) {
	path, err := findProgram(qemuProgram)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	var ours, theirs [3]*os.File // monitor, port, console
	for i := range ours {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, errors.Wrap(err, "make a socket for QEMU")
		}
		ours[i] = os.NewFile(uintptr(pair[0]), "qemu")
		theirs[i] = os.NewFile(uintptr(pair[1]), "rxevm")
		defer theirs[i].Close()
	}
	m := &machine{
		cmd:         exec.Command(path, args...),
		monitor:     ours[0],
		replies:     json.NewDecoder(ours[0]),
		port:        ours[1],
		faulted:     make(chan struct{}),
		consoleDone: make(chan struct{}),
	}
	m.cmd.Dir = dir
	m.cmd.ExtraFiles = theirs[:]
	m.cmd.Stderr = theirs[2]
	m.cmd.SysProcAttr = dieWithParent()
	if err := m.cmd.Start(); err != nil {
		return nil, errors.WithStack(err)
	}
	go func() {
		defer close(m.consoleDone)
		defer ours[2].Close()
		m.console.read(ours[2], echo, func() { close(m.faulted) })
	}()
	return m, nil
}

func (m *machine) kill() { _ = m.cmd.Process.Kill() }

// stop ends the machine. If the kernel has reported a fault it returns that, and otherwise cause, which may
// be nil. The end of the console's log is added to either.
func (m *machine) stop(cause error) error {
	m.kill()
	_ = m.cmd.Wait()
	<-m.consoleDone
	_ = m.monitor.Close()
	_ = m.port.Close()
	if m.console.fault != "" {
		cause = errors.Errorf("the guest kernel failed: %s", m.console.fault)
	}
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%w%s", cause, m.console.tail())
}

// qmp sends one command to QEMU's monitor, with its arguments as a JSON object and any file descriptors. It
// returns the status field of the answer.
func (m *machine) qmp(command, arguments string, fds ...int) (status string, err error) {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	request := fmt.Appendf(nil, `{"execute":%q,"arguments":%s}`, command, arguments)
	if err := unix.Sendmsg(int(m.monitor.Fd()), request, rights, nil, unix.MSG_NOSIGNAL); err != nil {
		return "", errors.Wrap(err, "QEMU stopped")
	}
	for {
		var reply struct {
			Return *struct{ Status string }
			Error  *struct{ Desc string }
		}
		switch err := m.replies.Decode(&reply); {
		case err != nil:
			return "", errors.Wrap(err, "QEMU stopped")
		case reply.Error != nil:
			return "", errors.Errorf("QEMU refused %s: %s", command, reply.Error.Desc)
		case reply.Return != nil: // anything else is the greeting or an event
			return reply.Return.Status, nil
		}
	}
}
