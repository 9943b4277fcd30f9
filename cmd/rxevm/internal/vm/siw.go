//go:build linux

package vm

import (
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// buildSIW compiles Soft-iWARP, which Debian leaves out of its kernels, and puts it among the
// modules of the kernel that is unpacked in tree. The source, headers and build scripts are
// Debian's packages of that kernel's version, unpacked and never installed.
func buildSIW(tree, series, release string) error {
	version, err := output(tree, "apt-cache", "show", "--no-all-versions", "linux-image-"+release)
	if err != nil {
		return err
	}
	headers := "linux-headers-" + release
	depends, err := output(tree, "apt-cache", "depends", headers)
	if err != nil {
		return err
	}
	common := aptField(string(depends), "Depends: linux-headers-")
	kbuild := aptField(string(depends), "Depends: linux-kbuild-")
	source := "linux-source-" + series

	// The kernel's Makefiles cannot work in a path with a space, which the cache's may have.
	work, err := os.MkdirTemp("", "rxevm-siw")
	if err != nil {
		return errors.WithStack(err)
	}
	defer func() { _ = os.RemoveAll(work) }()
	err = unpack(work, headers, "linux-headers-"+common, "linux-kbuild-"+kbuild, source+"="+aptField(string(version), "Version: "))
	if err != nil {
		return err
	}
	src := filepath.Join(work, "usr", "src")
	driver := filepath.Join(source, "drivers", "infiniband", "sw", "siw")
	// With --occurrence, tar stops after the folder, half way through the archive.
	if _, err := output(src, "tar", "--extract", "--occurrence", "--file", source+".tar.xz", driver); err != nil {
		return err
	}

	// The Makefile of the headers includes the common one by the path where it would be installed.
	makefile := filepath.Join(src, headers, "Makefile")
	if err := os.WriteFile(makefile, []byte("include "+filepath.Join(src, "linux-headers-"+common, "Makefile")+"\n"), 0o600); err != nil {
		return errors.WithStack(err)
	}
	_, err = output(filepath.Join(src, headers), "make", "-j"+strconv.Itoa(runtime.NumCPU()), "M="+filepath.Join(src, driver),
		"CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0", "modules")
	if err != nil {
		return errors.Wrap(err, "build siw")
	}
	module, err := os.ReadFile(filepath.Join(src, driver, "siw.ko"))
	if err != nil {
		return errors.WithStack(err)
	}
	return errors.WithStack(os.WriteFile(filepath.Join(tree, "lib", "modules", release, "kernel", "siw.ko"), module, 0o600))
}

// aptField returns the rest of the first line of apt-cache's output that has label.
func aptField(text, label string) string {
	_, rest, _ := strings.Cut(text, label)
	value, _, _ := strings.Cut(rest, "\n")
	return value
}
