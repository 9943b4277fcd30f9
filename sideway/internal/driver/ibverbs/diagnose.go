//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// host holds the folders in which a machine shows its devices. libibverbs leaves out every device that it
// cannot use and gives no reason, so we look for the reason in those folders.
type host struct {
	sys       string
	dev       string
	providers func() (providers, error)
	noNetlink func() bool
}

// thisHost finds sysfs where libibverbs does.
func thisHost() host {
	return host{sys: cmp.Or(os.Getenv("SYSFS_PATH"), "/sys"), dev: "/dev", providers: loadProviders, noNetlink: forbidsNetlink}
}

// class returns a path under /sys/class.
func (h host) class(name ...string) string {
	return filepath.Join(append([]string{h.sys, "class"}, name...)...)
}

// countOffered returns how many devices the kernel offers to programs. It fails only with a shortage.
func (h host) countOffered() (int, error) {
	entries, err := os.ReadDir(h.class("infiniband_verbs"))
	if Exhausted(err) {
		return 0, errnoIn(err)
	}
	isOther := func(entry os.DirEntry) bool { return !strings.HasPrefix(entry.Name(), "uverbs") }
	return len(slices.DeleteFunc(entries, isOther)), nil
}

// whyNone explains an empty list. library is why libibverbs did not load, if it did not.
func (h host) whyNone(library error) error {
	var reasons []string
	if library != nil {
		reasons = append(reasons, library.Error())
	}
	devices, err := os.ReadDir(h.class("infiniband"))
	switch {
	case Exhausted(err):
		return errnoIn(err)
	case errors.Is(err, os.ErrPermission):
		reasons = append(reasons, fmt.Sprintf("the kernel's devices cannot be seen (%v): allow this process to read that folder", err))
	case err != nil:
		reasons = append(reasons, "the kernel has no RDMA support loaded: load the NIC's RDMA driver with modprobe, or rdma_rxe for Soft-RoCE")
	case len(devices) == 0:
		reasons = append(reasons, "the kernel has no RDMA device: load the NIC's RDMA driver, or add Soft-RoCE with `rdma link add rxe0 type rxe netdev INTERFACE`")
	case library == nil:
		why := h.whyHidden(devices[0].Name())
		if Exhausted(why) {
			return why
		}
		reasons = append(reasons, why.Error())
		if len(devices) > 1 {
			reasons[0] += fmt.Sprintf(" (the first of %d unusable devices)", len(devices))
		}
	}
	return missing("%s", strings.Join(reasons, "; also, "))
}

// WhyUnlisted explains why List lacks a device that the kernel has. It returns nil if the
// kernel has none of that name.
func WhyUnlisted(name string) error {
	h := thisHost()
	if !h.has(name) {
		return nil
	}
	return h.whyHidden(name)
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

// has reports whether sysfs shows the device. The name comes from the user, so it is never made part of a path.
func (h host) has(name string) bool {
	devices, _ := os.ReadDir(h.class("infiniband"))
	return slices.ContainsFunc(devices, func(device os.DirEntry) bool { return device.Name() == name })
}

// whyHidden explains why libibverbs does not list a device that the kernel has.
func (h host) whyHidden(name string) error {
	if err := h.checkNode(name); err != nil {
		return err
	}
	kind := ""
	if link, err := os.Readlink(h.class("infiniband", name, "device/driver")); err == nil {
		kind = " (driver " + filepath.Base(link) + ")"
	}
	found, err := h.providers()
	switch {
	case err != nil:
		return err
	case len(found.broken) > 0:
		return missing("no provider that loads accepts %s%s, and %d installed ones do not load (%v): install providers of the same release as libibverbs, and the libraries that they need",
			name, kind, len(found.broken), found.broken[0])
	case len(found.loaded) > 0 && h.noNetlink():
		return missing("this process may not use netlink, without which some providers do not recognise their device, and none accepts %s%s: "+
			"allow AF_NETLINK, as in a service's RestrictAddressFamilies=", name, kind)
	case len(found.loaded) > 0:
		return missing("none of the installed providers (%s) accepts %s%s: install a newer rdma-core, or the vendor's provider for this device and kernel driver",
			strings.Join(found.loaded, ", "), name, kind)
	}
	return missing("libibverbs has no provider for %s%s: install ibverbs-providers (Debian, Ubuntu), libibverbs (RHEL, Fedora) or the vendor's package", name, kind)
}

// forbidsNetlink reports whether a sandbox keeps this process from the kernel's RDMA netlink.
func forbidsNetlink() bool {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_RDMA)
	if err == nil {
		_ = unix.Close(fd) // nothing was written
	}
	return errors.Is(err, syscall.EAFNOSUPPORT) || errors.Is(err, os.ErrPermission)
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
		if err := checkSpareDescriptors(listingDescriptors); err != nil {
			return err
		}
		if _, err := os.Stat(h.class("infiniband_verbs")); err != nil {
			return missing("the kernel offers %s to no program: run `modprobe ib_uverbs`", name)
		}
		return missing("the kernel's driver offers %s to no program: check `rdma link` and the driver's messages in dmesg", name)
	}
	node := "/dev/infiniband/" + uverbs
	fd, err := unix.Open(filepath.Join(h.dev, "infiniband", uverbs), unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch {
	case err == nil:
		_ = unix.Close(fd) // nothing was written
	case Exhausted(err):
		return err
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
	class := h.class("infiniband_verbs")
	nodes, _ := os.ReadDir(class)
	for _, node := range nodes {
		if readAttribute(class, node.Name(), "ibdev") == name {
			return node.Name()
		}
	}
	return ""
}
