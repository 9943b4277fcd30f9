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

// machine checks what all devices need, and reports whether libibverbs is loaded.
// unlisted is the error of sideway.Devices, which has tried to load it.
func (e *exam) machine(unlisted error) (loaded bool) {
	const softRoCE = "for Soft-RoCE, `modprobe rdma_rxe` and `rdma link add rxe0 type rxe netdev INTERFACE`"
	if _, err := os.Stat(sysfs("infiniband")); err != nil {
		e.add(Fail, "kernel", "load the NIC's RDMA driver with modprobe; "+softRoCE, "no RDMA support is loaded")
	} else if names := KernelDevices(); len(names) == 0 {
		e.add(Fail, "kernel", "load the NIC's RDMA driver, or give this network namespace a device; "+softRoCE, "there is no RDMA device")
	} else {
		e.ok("kernel", "has %s", strings.Join(names, ", "))
	}
	maps, _ := os.ReadFile("/proc/self/maps") // without it, a device that is listed still proves the library
	switch path := regexp.MustCompile(`/\S*/libibverbs\.so\S*`).Find(maps); {
	case path != nil:
		e.ok("library", "%s", path)
	case unlisted == nil:
		e.ok("library", "libibverbs is loaded")
	default:
		e.add(Fail, "library", "install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (RHEL, Fedora), and build with CGO_ENABLED=1",
			"libibverbs is not loaded: %s", reason(unlisted))
		return false
	}
	return true
}

// reachable checks the way from this process to the device: its node, and a provider.
func (e *exam) reachable(listed []sideway.DeviceInfo, loaded bool) bool {
	known := KernelDevices()
	if !slices.Contains(known, e.device) {
		i := slices.IndexFunc(known, func(name string) bool { return strings.EqualFold(name, strings.TrimSpace(e.device)) })
		if i < 0 {
			e.add(Fail, "kernel", "name one of "+strings.Join(append(known, sideway.SoftDevice), ", "), "there is no device %q", e.device)
			return false
		}
		e.device = known[i]
	}
	if !e.node() || !loaded {
		return false
	}
	if !slices.ContainsFunc(listed, func(info sideway.DeviceInfo) bool { return info.Name == e.device }) {
		driver, _ := os.Readlink(sysfs("infiniband", e.device, "device/driver")) // a software device has none
		e.add(Fail, "provider", "install ibverbs-providers (Debian, Ubuntu), libibverbs (RHEL, Fedora) or the vendor's package, of the same version as libibverbs",
			"libibverbs has none for the driver of %s", filepath.Base(cmp.Or(driver, e.device)))
		return false
	}
	e.ok("provider", "libibverbs has one")
	return true
}

func (e *exam) node() bool {
	nodes, _ := os.ReadDir(sysfs("infiniband_verbs")) // without the folder there are none
	i := slices.IndexFunc(nodes, func(node os.DirEntry) bool { return readSysfs("infiniband_verbs", node.Name(), "ibdev") == e.device })
	if i < 0 {
		e.add(Fail, "node", "run `modprobe ib_uverbs`, and read the driver's messages in dmesg", "the kernel offers the device to no program")
		return false
	}
	node := filepath.Join(nodeFolder, nodes[i].Name())
	err := e.openNode(node)
	if errors.Is(err, os.ErrNotExist) {
		e.add(Fail, "node", "in a container, pass it in with --device "+node+"; otherwise run `udevadm trigger`", "%s is missing", node)
		return false
	}
	e.ok("node", "%s", node)
	switch {
	case errors.Is(err, unix.EACCES):
		e.add(Fail, "permission", fmt.Sprintf("run `chmod a+rw %s`, or install rdma-core for its udev rules", node), "user %d may not open %s", os.Geteuid(), node)
	case err != nil:
		e.add(Fail, "permission", "allow the node with --device for a container, or DeviceAllow= for a service", "%v", err)
	default:
		e.ok("permission", "user %d may open it", os.Geteuid())
	}
	return err == nil
}

// openNode returns why this process cannot open the device's node. libibverbs may find the node under
// another name, so a device that it opens is proof enough.
func (e *exam) openNode(node string) error {
	file, err := os.OpenFile(node, os.O_RDWR, 0)
	if err == nil {
		return file.Close()
	}
	dev, unopened := sideway.Open(e.device)
	if unopened == nil {
		return dev.Close()
	}
	return err
}

// lockedMemory tries to pass a small limit, since a capability may lift it.
func (e *exam) lockedMemory(dev *sideway.Device) {
	const (
		check = "memlock"
		ample = 256 << 20
	)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		e.add(Warn, check, raiseMemlock, "the limit cannot be read: %v", err)
		return
	}
	switch {
	case limit.Cur == unix.RLIM_INFINITY:
		e.ok(check, "unlimited")
	case limit.Cur >= ample:
		e.ok(check, "%d MiB can be registered", limit.Cur>>20)
	case registers(dev, int(limit.Cur)+os.Getpagesize()):
		e.ok(check, "a capability lifts the limit of %d KiB", limit.Cur>>10)
	default:
		e.add(Warn, check, raiseMemlock, "only %d KiB can be registered, queues included", limit.Cur>>10)
	}
}

func registers(dev *sideway.Device, size int) bool {
	pd, err := dev.AllocPD()
	if err != nil {
		return false
	}
	defer pd.Close()
	_, err = pd.AllocMR(size, sideway.LocalWrite)
	return err == nil
}
