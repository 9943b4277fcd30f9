//go:build linux

package vm

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

const kernelFile = "vmlinuz"

// modulesFor lists the modules that are loaded at boot, together with their dependencies. The guest can load
// no others.
func modulesFor(device protocol.Device) []string {
	modules := []string{
		"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay",
		"dummy", "veth", "sch_netem", "inet_diag", "tcp_diag",
	}
	if device == protocol.SoftIWARP {
		return append(modules, "crc32c_generic", "ib_uverbs", "rdma_ucm", "siw")
	}
	return append(modules, "crc32_generic", "ib_uverbs", "rdma_ucm", "rdma_rxe")
}

// fetchKernel puts Debian's newest kernel of a series, and its modules for device, in dir.
func fetchKernel(dir, series string, device protocol.Device) error {
	// apt-cache fails only when it knows neither name, which the check below reports more clearly.
	depends, _ := output(dir, "apt-cache", "depends", "linux-image-"+series+"-amd64", "linux-image-amd64")
	release := kernelRelease(string(depends), series)
	if release == "" {
		return errors.Errorf("apt has no kernel %s; run sudo apt-get update (Debian 12 has 6.1 and 6.12)", series)
	}

	tree := filepath.Join(dir, "tree")
	if err := unpack(tree, "linux-image-"+release); err != nil {
		return err
	}
	if err := os.Rename(filepath.Join(tree, "boot", "vmlinuz-"+release), filepath.Join(dir, kernelFile)); err != nil {
		return errors.WithStack(err)
	}
	if device == protocol.SoftIWARP {
		if err := buildSIW(tree, series, release); err != nil {
			return err
		}
	}
	if err := copyModules(filepath.Join(dir, protocol.ModuleDir), tree, release, modulesFor(device)); err != nil {
		return err
	}
	return errors.WithStack(os.RemoveAll(tree))
}

// kernelRelease finds a release of the series in the output of apt-cache depends.
func kernelRelease(depends, series string) string {
	pattern := regexp.MustCompile(`Depends: linux-image-(` + regexp.QuoteMeta(series) + `\.\S+)`)
	match := pattern.FindStringSubmatch(depends)
	if match != nil {
		return match[1]
	}
	return ""
}

// unpack downloads packages, and puts their files under tree.
func unpack(tree string, names ...string) error {
	if err := os.MkdirAll(tree, 0o700); err != nil {
		return errors.WithStack(err)
	}
	if _, err := output(tree, "apt-get", append([]string{"download"}, names...)...); err != nil {
		return errors.Wrap(err, "download the kernel (sudo apt-get update may help)")
	}
	entries, err := os.ReadDir(tree)
	if err != nil || len(entries) != len(names) {
		return errors.Errorf("apt-get download did not leave one file for each of %s", strings.Join(names, ", "))
	}
	for _, entry := range entries {
		if _, err := output(tree, "dpkg-deb", "-x", entry.Name(), "."); err != nil {
			return err
		}
	}
	// Packages since Debian 13 have only /usr/lib; older ones already have /lib.
	_ = os.Symlink("usr/lib", filepath.Join(tree, "lib"))
	return nil
}

// copyModules writes the modules to dir, uncompressed and numbered in load order.
func copyModules(dir, tree, release string, modules []string) error {
	if _, err := output(tree, "depmod", "-b", tree, release); err != nil {
		return err
	}
	args := []string{"-C", os.DevNull, "-d", tree, "-S", release, "--show-depends", "-a"}
	plan, err := output(tree, "modprobe", append(args, modules...)...)
	if err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return errors.WithStack(err)
	}
	for i, path := range loadOrder(string(plan)) {
		// With --force, xz copies a file that is not compressed.
		image, err := output(tree, "xz", "--decompress", "--force", "--stdout", path)
		if err != nil {
			return err
		}
		name := fmt.Sprintf("%03d-%s", i, strings.TrimSuffix(filepath.Base(path), ".xz"))
		if err := os.WriteFile(filepath.Join(dir, name), image, 0o600); err != nil {
			return errors.WithStack(err)
		}
	}
	return nil
}

// loadOrder lists the files in the output of modprobe --show-depends, each once.
func loadOrder(plan string) []string {
	var paths []string
	for _, match := range regexp.MustCompile(`(?m)^insmod (.*\.ko(?:\.xz)?)`).FindAllStringSubmatch(plan, -1) {
		if !slices.Contains(paths, match[1]) {
			paths = append(paths, match[1])
		}
	}
	return paths
}
