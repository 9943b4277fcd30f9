//go:build linux

package vm

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

const (
	qemuProgram = "qemu-system-x86_64"
	rxeProvider = "/etc/libibverbs.d/rxe.driver"
	siwProvider = "/etc/libibverbs.d/siw.driver"
	elfLibrary  = "/usr/lib/x86_64-linux-gnu/libelf.so.1"
	cmLibrary   = "/usr/lib/x86_64-linux-gnu/librdmacm.so.1"
)

// What the host must have for every run, to fetch a kernel, and to build the driver of a device.
var (
	neededToRun   = []string{qemuProgram, "ip", "rdma", cmLibrary}
	neededToFetch = []string{"apt-cache", "apt-get", "dpkg-deb", "depmod", "modprobe", "xz"}
	providerOf    = map[protocol.Device]string{protocol.SoftRoCE: rxeProvider, protocol.SoftIWARP: siwProvider}
	neededToBuild = map[protocol.Device][]string{protocol.SoftIWARP: {"make", "gcc", "tar", elfLibrary}}
)

// packageOf gives the Debian package of each program and file that rxevm needs.
var packageOf = map[string]string{
	qemuProgram: "qemu-system-x86",
	rxeProvider: "ibverbs-providers",
	siwProvider: "ibverbs-providers",
	elfLibrary:  "libelf1",
	"make":      "make",
	"gcc":       "gcc",
	"tar":       "tar",
	cmLibrary:   "librdmacm1",
	"ip":        "iproute2",
	"rdma":      "iproute2",
	"apt-cache": "apt",
	"apt-get":   "apt",
	"dpkg-deb":  "dpkg",
	"depmod":    "kmod",
	"modprobe":  "kmod",
	"xz":        "xz-utils",
}

// findProgram is exec.LookPath, but also looks in the folders that only root has in its PATH.
func findProgram(program string) (path string, err error) {
	for _, dir := range []string{"", "/usr/sbin", "/sbin"} {
		path, err = exec.LookPath(filepath.Join(dir, program))
		if err == nil {
			break
		}
	}
	return path, err
}

// checkInstalled returns one error that names all the missing programs and files, and the command that
// installs them.
func checkInstalled(names ...string) error {
	var missing, packages []string
	for _, name := range names {
		_, err := findProgram(name)
		if filepath.IsAbs(name) {
			_, err = os.Stat(name)
		}
		if err != nil {
			missing = append(missing, name)
			packages = append(packages, packageOf[name])
		}
	}
	if len(missing) == 0 {
		return nil
	}
	slices.Sort(packages)
	return errors.Errorf("cannot find %s; run: sudo apt-get install %s",
		strings.Join(missing, ", "), strings.Join(slices.Compact(packages), " "))
}

// output runs a program in dir and returns its stdout.
func output(dir, program string, args ...string) ([]byte, error) {
	path, err := findProgram(program)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	var stderr bytes.Buffer
	cmd := exec.Command(path, args...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "LC_ALL=C", "MAKEFLAGS=") // if make has started us, its flags must not reach the kernel's build
	cmd.Stderr = &stderr
	cmd.SysProcAttr = dieWithParent()
	out, err := cmd.Output()
	return out, errors.Wrapf(err, "%s %s: %s", program, strings.Join(args, " "), bytes.TrimSpace(stderr.Bytes()))
}
