//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/rdma/rdma/gid"
)

// sysfs is a device's folder, such as /sys/class/infiniband/mlx5_0.
type sysfs string

// readAttribute returns nothing for a file that cannot be read, as many in sysfs cannot.
func readAttribute(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// pciAddressAndNode returns the PCI function that the device is, or is part of, and its NUMA node.
func (s sysfs) pciAddressAndNode() (address string, node int) {
	parent := filepath.Join(string(s), "device")
	if _, err := os.Readlink(parent); err != nil {
		return "", -1 // a virtual device, found out in one system call
	}
	dir, _ := filepath.EvalSymlinks(parent)
	for ; len(dir) > 1; dir = filepath.Dir(dir) {
		if pciAddress.MatchString(filepath.Base(dir)) {
			if node, err := strconv.Atoi(readAttribute(dir, "numa_node")); err == nil {
				return filepath.Base(dir), node
			}
			return filepath.Base(dir), -1
		}
	}
	return "", -1
}

// pciVendor returns the vendor id of the device's PCI function, or 0.
func (s sysfs) pciVendor() uint32 {
	id, _ := strconv.ParseUint(readAttribute(string(s), "device/vendor"), 0, 32)
	return uint32(id)
}

func (s sysfs) port(port uint8) string {
	return filepath.Join(string(s), "ports", strconv.Itoa(int(port)))
}

func (s sysfs) counters(port uint8) (map[string]uint64, error) {
	if _, err := os.Stat(s.port(port)); err != nil {
		return nil, syscall.ENODEV
	}
	counters := make(map[string]uint64)
	for _, group := range []string{"counters", "hw_counters"} {
		files, _ := os.ReadDir(filepath.Join(s.port(port), group)) // a device may have either
		for _, file := range files {
			value, err := strconv.ParseUint(readAttribute(s.port(port), group, file.Name()), 10, 64)
			if err == nil && file.Name() != "lifespan" { // that file is a setting, not a counter
				counters[file.Name()] = value
			}
		}
	}
	return counters, nil
}

// netdev returns the name of a slot's interface, in whichever namespace that is.
func (s sysfs) netdev(port uint8, index int) string {
	return readAttribute(s.port(port), "gid_attrs/ndevs", strconv.Itoa(index))
}

// gids reads every slot of a port's GID table. That is slow, but works with any version of the library.
func (s sysfs) gids(port uint8, ethernet bool) (gid.Table, error) {
	slots, err := os.ReadDir(filepath.Join(s.port(port), "gids"))
	if err != nil {
		return nil, syscall.ENODEV
	}
	var table gid.Table
	for _, slot := range slots {
		index, _ := strconv.Atoi(slot.Name())
		value, err := gid.Parse(readAttribute(s.port(port), "gids", slot.Name()))
		if err != nil || value.IsUnspecified() {
			continue
		}
		entry := gid.Entry{Port: port, Index: index, GID: value, Type: gid.IB}
		if ethernet {
			entry.Type = gid.RoCEv1
			if readAttribute(s.port(port), "gid_attrs/types", slot.Name()) == "RoCE v2" {
				entry.Type = gid.RoCEv2
			}
			name := s.netdev(port, index)
			if hasInterface(name) {
				entry.Netdev = name
			}
		}
		table = append(table, entry)
	}
	slices.SortFunc(table, func(a, b gid.Entry) int { return a.Index - b.Index })
	return table, nil
}
