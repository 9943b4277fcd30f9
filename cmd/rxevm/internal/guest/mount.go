//go:build linux

package guest

import (
	"fmt"
	"os"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

const (
	hostRoot     = "/host"
	writableRoot = "/writable"
	layerRoot    = "/layers"
	ninePOptions = "trans=virtio,version=9p2000.L,msize=512000"
)

func mount(source, target, fstype string, flags uintptr, options string) error {
	return errors.Wrapf(unix.Mount(source, target, fstype, flags, options), "mount %s on %s", source, target)
}

// mountNew creates the folder target if need be, and mounts on it.
func mountNew(source, target, fstype string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return errors.WithStack(err)
	}
	return mount(source, target, fstype, flags, options)
}

func mountKernelFiles() error {
	for _, m := range []struct{ fstype, target string }{
		{"proc", "/proc"},
		{"sysfs", "/sys"},
		{"devtmpfs", "/dev"},
		{"devpts", "/dev/pts"},
		{"tmpfs", "/dev/shm"},
		{"tmpfs", layerRoot},
	} {
		if err := mountNew(m.fstype, m.target, m.fstype, 0, ""); err != nil {
			return err
		}
	}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		if err := os.Symlink("/proc/self/fd"+target, "/dev/"+name); err != nil {
			return errors.WithStack(err)
		}
	}
	return nil
}

func mountHost() error {
	return mountNew(protocol.ReadOnlyTag, hostRoot, "9p", unix.MS_RDONLY, ninePOptions+",cache=loose")
}

// enterHost makes the host's files this process's root.
func enterHost(job protocol.Job) error {
	if err := mountHost(); err != nil {
		return err
	}
	for i, dir := range job.Scratch {
		if err := mountScratch(fmt.Sprintf("%s/%d", layerRoot, i), dir); err != nil {
			return err
		}
	}
	if err := mountShared(job.Shared); err != nil {
		return err
	}
	for _, dir := range []string{"/proc", "/sys", "/dev"} {
		if err := mount(dir, hostRoot+dir, "", unix.MS_MOVE, ""); err != nil {
			return err
		}
	}
	if err := os.Chdir(hostRoot); err != nil {
		return errors.WithStack(err)
	}
	// A plain chroot would be undone by entering a mount namespace.
	if err := mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	return errors.Wrap(unix.Chroot("."), "enter the host's files")
}

// mountScratch mounts an overlay on dir, with its upper layer in memory. The host's files stay visible, and
// new files, including Unix sockets, exist only in the guest.
func mountScratch(layer, dir string) error {
	for _, name := range []string{"/upper", "/work"} {
		if err := os.MkdirAll(layer+name, 0o755); err != nil {
			return errors.WithStack(err)
		}
	}
	// The overlay's top folder takes its mode from the upper layer.
	info, err := os.Stat(hostRoot + dir)
	if err != nil {
		return errors.WithStack(err)
	}
	if err := os.Chmod(layer+"/upper", info.Mode()); err != nil {
		return errors.WithStack(err)
	}
	// The link keeps commas and colons in dir out of the mount options.
	if err := os.Symlink(hostRoot+dir, layer+"/lower"); err != nil {
		return errors.WithStack(err)
	}
	options := fmt.Sprintf("lowerdir=%[1]s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work", layer)
	return mount("overlay", hostRoot+dir, "overlay", 0, options)
}

// mountShared mounts the host's writable export over each of paths.
func mountShared(paths []string) error {
	if len(paths) == 0 {
		return nil
	}
	if err := mountNew(protocol.WritableTag, writableRoot, "9p", 0, ninePOptions+",cache=mmap"); err != nil {
		return err
	}
	for _, path := range paths {
		if err := mount(writableRoot+path, hostRoot+path, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}
