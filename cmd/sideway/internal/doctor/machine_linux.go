package doctor

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/sideway"
)

const nodeFolder = "/dev/infiniband"

// sysfs returns a path under /sys/class. Like libibverbs, it follows $SYSFS_PATH unless the program is setuid.
func sysfs(path ...string) string {
	root := os.Getenv("SYSFS_PATH")
	if root == "" || os.Getuid() != os.Geteuid() {
		root = "/sys"
	}
	return filepath.Join(append([]string{root, "class"}, path...)...)
}

// readSysfs returns "" for a file that cannot be read.
func readSysfs(path ...string) string {
	text, _ := os.ReadFile(sysfs(path...))
	return strings.TrimSpace(string(text))
}

// softRoCEParent names the interface under a Soft-RoCE device. Other devices have no such file.
func softRoCEParent(device string) string { return readSysfs("infiniband", device, "parent") }

// KernelDevices names the devices that the kernel has, also those that libibverbs leaves out.
func KernelDevices() (names []string) {
	entries, _ := os.ReadDir(sysfs("infiniband")) // without the folder there are none
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// checkMachine checks what all devices need, and reports whether libibverbs is loaded. listErr is the error
// of sideway.Devices, which has tried to load it.
func (c *checker) checkMachine(listErr error) (loaded bool) {
	const softRoCE = "for Soft-RoCE, `modprobe rdma_rxe` and `rdma link add rxe0 type rxe netdev INTERFACE`"
	names := KernelDevices()
	if _, err := os.Stat(sysfs("infiniband")); err != nil {
		c.add(Fail, "kernel", "load the NIC's RDMA driver with modprobe; "+softRoCE, "no RDMA support is loaded")
	} else if len(names) == 0 {
		c.add(Fail, "kernel", "load the NIC's RDMA driver, or give this network namespace a device; "+softRoCE, "there is no RDMA device")
	} else {
		c.ok("kernel", "has %s", strings.Join(names, ", "))
	}
	maps, _ := os.ReadFile("/proc/self/maps") // without it, a device that is listed still proves the library
	path := regexp.MustCompile(`/\S*/libibverbs\.so\S*`).Find(maps)
	switch {
	case path != nil:
		c.ok("library", "%s", path)
	case listErr == nil:
		c.ok("library", "libibverbs is loaded")
	default:
		c.add(Fail, "library", "install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (RHEL, Fedora), and build with CGO_ENABLED=1",
			"libibverbs is not loaded: %s", reason(listErr))
		return false
	}
	return true
}

// checkAccess reports whether this process can reach the device: the kernel has it, its node opens, and
// libibverbs has a provider for it.
func (c *checker) checkAccess(listed []sideway.DeviceInfo, loaded bool) bool {
	known := KernelDevices()
	if !slices.Contains(known, c.device) {
		i := slices.IndexFunc(known, func(name string) bool { return strings.EqualFold(name, strings.TrimSpace(c.device)) })
		if i < 0 {
			c.add(Fail, "kernel", "name one of "+strings.Join(append(known, sideway.SoftDevice), ", "), "there is no device %q", c.device)
			return false
		}
		c.device = known[i]
	}
	if !c.checkNode() || !loaded {
		return false
	}
	if !slices.ContainsFunc(listed, func(info sideway.DeviceInfo) bool { return info.Name == c.device }) {
		driver, _ := os.Readlink(sysfs("infiniband", c.device, "device/driver")) // a software device has none
		c.add(Fail, "provider", "install ibverbs-providers (Debian, Ubuntu), libibverbs (RHEL, Fedora) or the vendor's package, of the same version as libibverbs",
			"libibverbs has none for the driver of %s", filepath.Base(cmp.Or(driver, c.device)))
		return false
	}
	c.ok("provider", "libibverbs has one")
	return true
}

// checkNode reports whether the device has a node in /dev that this process may open.
func (c *checker) checkNode() bool {
	nodes, _ := os.ReadDir(sysfs("infiniband_verbs")) // without the folder there are none
	i := slices.IndexFunc(nodes, func(node os.DirEntry) bool { return readSysfs("infiniband_verbs", node.Name(), "ibdev") == c.device })
	if i < 0 {
		c.add(Fail, "node", "run `modprobe ib_uverbs`, and read the driver's messages in dmesg", "the kernel offers the device to no program")
		return false
	}
	node := filepath.Join(nodeFolder, nodes[i].Name())
	err := c.openNode(node)
	if errors.Is(err, os.ErrNotExist) {
		c.add(Fail, "node", "in a container, pass it in with --device "+node+"; otherwise run `udevadm trigger`", "%s is missing", node)
		return false
	}
	c.ok("node", "%s", node)
	switch {
	case errors.Is(err, unix.EACCES):
		c.add(Fail, "permission", fmt.Sprintf("run `chmod a+rw %s`, or install rdma-core for its udev rules", node), "user %d may not open %s", os.Geteuid(), node)
	case err != nil:
		c.add(Fail, "permission", "allow the node with --device for a container, or DeviceAllow= for a service", "%v", err)
	default:
		c.ok("permission", "user %d may open it", os.Geteuid())
	}
	return err == nil
}

// openNode returns why this process cannot open the device's node. libibverbs may find the node under
// another name, so a device that it opens is proof enough.
func (c *checker) openNode(node string) error {
	file, err := os.OpenFile(node, os.O_RDWR, 0)
	if err == nil {
		return file.Close()
	}
	dev, openErr := sideway.Open(c.device)
	if openErr == nil {
		return dev.Close()
	}
	return err
}

// checkLockedMemory checks the limit on locked memory. If that is small, it tries to register more, since a
// capability may lift it.
func (c *checker) checkLockedMemory(dev *sideway.Device) {
	const (
		check = "memlock"
		ample = 256 << 20
	)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		c.add(Warn, check, raiseMemlock, "the limit cannot be read: %v", err)
		return
	}
	switch {
	case limit.Cur == unix.RLIM_INFINITY:
		c.ok(check, "unlimited")
	case limit.Cur >= ample:
		c.ok(check, "%d MiB can be registered", limit.Cur>>20)
	case canRegister(dev, int(limit.Cur)+os.Getpagesize()):
		c.ok(check, "a capability lifts the limit of %d KiB", limit.Cur>>10)
	default:
		c.add(Warn, check, raiseMemlock, "only %d KiB can be registered, queues included", limit.Cur>>10)
	}
}

func canRegister(dev *sideway.Device, size int) bool {
	pd, err := dev.AllocPD()
	if err != nil {
		return false
	}
	defer pd.Close()
	_, err = pd.AllocMR(size, sideway.LocalWrite)
	return err == nil
}
