//go:build linux

package vm

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// cached makes sure that the folder dir exists, and calls build to fill it if it does not. The folder
// appears complete or not at all. If several processes call at once, one builds and the others wait.
func cached(dir string, build func(dir string) error) error {
	if touch(dir) {
		return nil
	}
	parent := filepath.Dir(dir)
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return errors.Wrap(err, "make the cache (XDG_CACHE_HOME moves it)")
	}
	lock, err := os.OpenFile(dir+".lock", os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return errors.WithStack(err)
	}
	defer lock.Close()
	touch(lock.Name()) // or prune could remove it while it is held
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return errors.Wrapf(err, "lock %s", lock.Name())
	}
	if touch(dir) {
		return nil
	}

	partial := dir + ".partial"
	if err := os.RemoveAll(partial); err != nil { // left by a run that was killed
		return errors.WithStack(err)
	}
	if err := os.Mkdir(partial, 0o700); err != nil {
		return errors.WithStack(err)
	}
	if err := build(partial); err != nil {
		_ = os.RemoveAll(partial)
		return err
	}
	if err := filepath.WalkDir(partial, syncFile); err != nil {
		return errors.WithStack(err)
	}
	return errors.WithStack(os.Rename(partial, dir))
}

// syncFile writes a file to disk, so that a crash of the host cannot leave a cache entry with empty files.
func syncFile(path string, _ fs.DirEntry, err error) error {
	if err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

// touch reports whether path exists, and marks it as used.
func touch(path string) bool {
	now := time.Now()
	_ = os.Chtimes(path, now, now)
	_, err := os.Stat(path)
	return err == nil
}

// prune removes the entries of dir that have been unused for maxAge.
func prune(dir string, maxAge time.Duration) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		info, err := entry.Info()
		if err == nil && time.Since(info.ModTime()) > maxAge {
			_ = os.RemoveAll(filepath.Join(dir, entry.Name()))
		}
	}
}

// digest returns a short hash of everything that went into a cache entry, for its name.
func digest(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return fmt.Sprintf("%x", sum[:8])
}
