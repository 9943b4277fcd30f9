package soft

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/pkg/errors"
)

// DirVariable names the environment variable that moves the private folder.
const DirVariable = "SIDEWAY_SOFT_DIR"

// maxDirLen leaves 32 bytes for a name in the shortest socket path, macOS's 103.
const maxDirLen = 70

// privateDir returns the folder where this user's processes find each other, and makes
// it if need be. Only this user can enter it, and a name of 32 bytes in it fits a socket address.
func privateDir() (string, error) {
	dir := os.Getenv(DirVariable)
	if dir == "" {
		dir = defaultDir()
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = makePrivate(dir)
	}
	return dir, errors.Wrapf(err, "%s needs a private folder to reach other processes (set $%s to choose another)", Name, DirVariable)
}

func makePrivate(dir string) error {
	if len(dir) > maxDirLen {
		return fmt.Errorf("%s is longer than the %d bytes that a socket path leaves", dir, maxDirLen)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeDir {
		return fmt.Errorf("%s is a link, not a folder", dir)
	}
	return checkPrivate(dir, info)
}
