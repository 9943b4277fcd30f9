package testbed

// The tests with no build tag also run on real NICs, through make nic-report. There the functions
// that know the model and the virtual machine are of no use, so these ask sysfs.

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
)

// OnNIC reports whether $SIDEWAY_DEVICE is a piece of hardware.
func OnNIC() bool { return isNIC(os.Getenv("SIDEWAY_DEVICE")) }

// isNIC relies on the kernel's software devices having no PCI vendor.
func isNIC(device string) bool { return vendor(device) != "" && !OnModel() }

// ConnectX reports whether $SIDEWAY_DEVICE is a ConnectX NIC, or the model of one.
func ConnectX() bool { return vendor(os.Getenv("SIDEWAY_DEVICE")) == "0x15b3" }

// vendor returns a device's PCI vendor id, or "" if it has none.
func vendor(device string) string {
	id, _ := os.ReadFile(sysfsPath(device, "device/vendor"))
	return strings.TrimSpace(string(id))
}

func sysfsPath(device, file string) string {
	return filepath.Join(cmp.Or(os.Getenv("SYSFS_PATH"), "/sys"), "class/infiniband", device, file)
}

// interfaceAddr returns the first IPv4 address on a network interface of a NIC. On InfiniBand and
// iWARP, no GID holds it.
func interfaceAddr(device string) (netip.Addr, error) {
	interfaces, err := os.ReadDir(sysfsPath(device, "device/net"))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("%s has no network interface: %w", device, err)
	}
	for _, entry := range interfaces {
		netdev, err := net.InterfaceByName(entry.Name())
		if err != nil {
			return netip.Addr{}, err
		}
		subnets, err := netdev.Addrs()
		if err != nil {
			return netip.Addr{}, err
		}
		for _, subnet := range subnets {
			prefix, err := netip.ParsePrefix(subnet.String())
			if err == nil && prefix.Addr().Is4() {
				return prefix.Addr(), nil
			}
		}
	}
	return netip.Addr{}, fmt.Errorf("the tests need an IPv4 address on a network interface of %s", device)
}
