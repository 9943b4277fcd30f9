//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// host is the root of a machine's /sys and /dev. libibverbs leaves out every device that
// it cannot use and gives no reason, so we look for the reason there.
type host string

const thisHost host = "/"

func (h host) path(name ...string) string {
	return filepath.Join(append([]string{string(h)}, name...)...)
}

// whyNone explains an empty list. library is why libibverbs did not load, if it did not.
func (h host) whyNone(library error) error {
	var reasons []string
	if library != nil {
		reasons = append(reasons, library.Error())
	}
	devices, err := os.ReadDir(h.path("sys/class/infiniband"))
	switch {
	case err != nil:
		reasons = append(reasons, "the kernel has no RDMA support loaded: load the NIC's RDMA driver with modprobe, or rdma_rxe for Soft-RoCE")
	case len(devices) == 0:
		reasons = append(reasons, "the kernel has no RDMA device: load the NIC's RDMA driver, or add Soft-RoCE with `rdma link add rxe0 type rxe netdev INTERFACE`")
	case library == nil:
		reasons = append(reasons, h.whyHidden(devices[0].Name()).Error())
		if len(devices) > 1 {
			reasons[0] += fmt.Sprintf(" (the first of %d unusable devices)", len(devices))
		}
	}
	return missing("%s", strings.Join(reasons, "; also, "))
}

// WhyUnlisted explains why List lacks a device that the kernel has. It returns nil if the
// kernel has none of that name.
func WhyUnlisted(name string) error {
	if !thisHost.has(name) {
		return nil
	}
	return thisHost.whyHidden(name)
}

// whyUnlisted explains why a list of some length lacks a name.
func (h host) whyUnlisted(name string, listed int) error {
	switch {
	case h.has(name):
		return h.whyHidden(name)
	case listed == 0:
		return h.whyNone(nil)
	}
	return syscall.ENODEV
}

// has reports whether sysfs shows the device. The name is the user's, so it goes into no path.
func (h host) has(name string) bool {
	devices, _ := os.ReadDir(h.path("sys/class/infiniband"))
	return slices.ContainsFunc(devices, func(device os.DirEntry) bool { return device.Name() == name })
}

// whyHidden explains why libibverbs does not list a device that the kernel has.
func (h host) whyHidden(name string) error {
	if err := h.checkNode(name); err != nil {
		return err
	}
	kind := ""
	if link, err := os.Readlink(h.path("sys/class/infiniband", name, "device/driver")); err == nil {
		kind = " (driver " + filepath.Base(link) + ")"
	}
	return missing("libibverbs has no provider for %s%s: install ibverbs-providers (Debian, Ubuntu), libibverbs (RHEL, Fedora) or the vendor's package", name, kind)
}

// whyNotOpened explains the errno of a failed open, where it can.
func (h host) whyNotOpened(name string, errno error) error {
	if Exhausted(errno) || !h.has(name) {
		return errno // where we cannot read sysfs, everything would seem missing
	}
	if err := h.checkNode(name); err != nil {
		return err
	}
	return errno
}

// checkNode returns what keeps this process from the device's node, if anything does.
func (h host) checkNode(name string) error {
	uverbs := h.nodeName(name)
	if uverbs == "" {
		if _, err := os.Stat(h.path("sys/class/infiniband_verbs")); err != nil {
			return missing("the kernel offers %s to no program: run `modprobe ib_uverbs`", name)
		}
		return missing("the kernel's driver offers %s to no program: check `rdma link` and the driver's messages in dmesg", name)
	}
	node := "/dev/infiniband/" + uverbs
	fd, err := unix.Open(h.path(node), unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch {
	case err == nil:
		_ = unix.Close(fd) // nothing was written
	case errors.Is(err, syscall.ENOENT):
		return missing("%s has no device node %s: in a container pass it in (--device %s), otherwise run `udevadm trigger`", name, node, node)
	case errors.Is(err, syscall.EACCES):
		return &problem{fmt.Sprintf("user %d has no permission for %s, the node of %s: run `chmod a+rw %s`, or install rdma-core's udev rules", os.Geteuid(), node, name, node), syscall.EACCES}
	case errors.Is(err, syscall.EPERM):
		return &problem{fmt.Sprintf("this container or service has no permission for %s, the node of %s: allow it with --device or DeviceAllow=", node, name), syscall.EPERM}
	}
	return nil
}

// nodeName returns the device's name under /dev/infiniband, or nothing if the kernel gave it none.
func (h host) nodeName(name string) string {
	class := h.path("sys/class/infiniband_verbs")
	nodes, _ := os.ReadDir(class)
	for _, node := range nodes {
		if readAttribute(class, node.Name(), "ibdev") == name {
			return node.Name()
		}
	}
	return ""
}
