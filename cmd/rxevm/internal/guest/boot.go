//go:build linux

// Package guest is the init process of the virtual machine. It is rxevm's own
// executable, copied into the initramfs.
//
// At boot it loads the modules, adds the RDMA device and tells the host that it is ready. The host takes
// its snapshot there. Each run resumes at that point: init receives a job, mounts the host's files over
// 9p (mount.go), runs the command and relays its streams (run.go), and sends the exit status.
package guest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

const maxOpenFiles = 1 << 20

// IsInit reports whether this process is the guest's init.
func IsInit() bool {
	return os.Getpid() == 1 && os.Getenv(protocol.GuestVariable) != ""
}

// Main boots the guest and serves one job. The host ends the machine when it has
// the result, so Main returns only after a failure, which it prints on the console.
func Main() {
	fmt.Fprintln(os.Stderr, "init:", serve())
	_ = unix.IoctlSetInt(int(os.Stderr.Fd()), unix.TCSBRK, 1) // tcdrain
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
}

func serve() error {
	for _, step := range []func() error{mountKernelFiles, loadModules, raiseLimits, addDevice, sendFirstPackets} {
		if err := step(); err != nil {
			return err
		}
	}
	port, err := openPort()
	if err != nil {
		return err
	}
	if _, err := port.Write([]byte{protocol.Ready}); err != nil {
		return errors.Wrap(err, "report to the host")
	}

	// Every run starts here, from the snapshot.
	conn := protocol.NewConn(port)
	job, err := conn.ReceiveJob()
	if err != nil {
		return errors.Wrap(err, "receive the command")
	}
	exit := protocol.Message{Kind: protocol.Exit}
	exit.Code, err = run(conn, job)
	if err != nil {
		exit.Data = []byte(err.Error())
	}
	if err := conn.Send(exit); err != nil {
		return errors.Wrap(err, "send the exit status")
	}
	for { // init must not exit, so wait for the host to end the machine
		time.Sleep(time.Hour)
	}
}

func loadModules() error {
	dir := "/" + protocol.ModuleDir
	entries, err := os.ReadDir(dir)
	if err != nil {
		return errors.WithStack(err)
	}
	for _, entry := range entries {
		image, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return errors.WithStack(err)
		}
		// ENODEV comes from an accelerated variant that this CPU cannot run.
		if err := unix.InitModule(image, ""); err != nil && !errors.Is(err, unix.ENODEV) {
			return errors.Wrapf(err, "load module %s", entry.Name())
		}
	}
	return errors.WithStack(os.RemoveAll(dir))
}

func raiseLimits() error {
	for resource, limit := range map[int]uint64{
		unix.RLIMIT_MEMLOCK: unix.RLIM_INFINITY,
		unix.RLIMIT_NOFILE:  maxOpenFiles,
	} {
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
			return errors.Wrapf(err, "raise limit %d", resource)
		}
	}
	return nil
}

// addDevice makes the network and the RDMA device with the host's iproute2. It
// unmounts the host's files afterwards: QEMU cannot snapshot a mounted export.
func addDevice() error {
	// With duplicate address detection, IPv6 addresses are unusable for a second.
	if err := os.WriteFile("/proc/sys/net/ipv6/conf/default/accept_dad", []byte("0"), 0); err != nil {
		return errors.WithStack(err)
	}
	if err := unix.Sethostname([]byte("localhost")); err != nil {
		return errors.Wrap(err, "set the host name")
	}
	if err := mountHost(); err != nil {
		return err
	}
	device := protocol.Device(os.Getenv(protocol.GuestVariable))
	cmd := exec.Command("/bin/sh", "-exc", `
		ip link set lo up
		ip link del dummy0
		ip link add eth0 address 02:00:00:00:00:01 type dummy
		ip address add 192.0.2.1/24 dev eth0
		ip link set eth0 up
		rdma link add `+string(device)+` type `+device.Driver()+` netdev eth0`)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: hostRoot}
	out, err := cmd.CombinedOutput()
	if err != nil {
		return errors.Wrapf(err, "add %s:\n%s", device, out)
	}
	if device == protocol.SoftRoCE {
		// The kernel fills RoCE's GID table in the background.
		err := waitFor("the IPv4 GID", func() bool {
			_, err := os.ReadFile("/sys/class/infiniband/" + string(device) + "/ports/1/gid_attrs/types/1")
			return err == nil
		})
		if err != nil {
			return err
		}
	}
	return errors.Wrap(unix.Unmount(hostRoot, 0), "unmount the host's files")
}

// sendFirstPackets sends one TCP and one UDP packet of each IP version to a closed port on loopback. After
// the first such packet the kernel patches its own code. QEMU can miss that patch on another processor,
// which ends in an oops. Done here, the risk is taken once for a snapshot, and not in every run.
func sendFirstPackets() error {
	const discard = 9
	for family, address := range map[int]unix.Sockaddr{
		unix.AF_INET:  &unix.SockaddrInet4{Port: discard, Addr: [4]byte{127, 0, 0, 1}},
		unix.AF_INET6: &unix.SockaddrInet6{Port: discard, Addr: [16]byte{15: 1}},
	} {
		for _, kind := range []int{unix.SOCK_STREAM, unix.SOCK_DGRAM} {
			fd, err := unix.Socket(family, kind, 0)
			if err != nil {
				return errors.Wrap(err, "make a socket")
			}
			if unix.Connect(fd, address) == nil { // TCP is refused, and has sent its packet by then
				_, _ = unix.Write(fd, []byte{0})
			}
			_ = unix.Close(fd)
		}
	}
	return nil
}

func openPort() (port *os.File, err error) {
	err = waitFor("the serial port", func() bool {
		names, _ := filepath.Glob("/dev/vport*p1")
		if len(names) > 0 {
			port, _ = os.OpenFile(names[0], os.O_RDWR, 0)
		}
		return port != nil
	})
	return port, err
}

// waitFor polls done for up to a minute.
func waitFor(what string, done func() bool) error {
	deadline := time.Now().Add(time.Minute)
	for !done() {
		if time.Now().After(deadline) {
			return errors.Errorf("%s did not appear", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}
