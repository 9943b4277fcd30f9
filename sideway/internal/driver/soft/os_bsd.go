//go:build unix && !linux

package soft

import "os"

// peerUser leaves other users to the mode of the private folder.
func peerUser(int) (int, error) { return os.Geteuid(), nil }

func newMemoryFile(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, "ring")
	if err != nil {
		return nil, err
	}
	err = os.Remove(f.Name())
	if err == nil {
		err = f.Truncate(int64(sharedSize))
	}
	if err != nil {
		_ = f.Close() // nothing was written
		return nil, err
	}
	return f, nil
}

// sizeIsFixed trusts the peer: only Linux can seal a file.
func sizeIsFixed(int) bool { return true }

// usable trusts the caller: only Linux can be asked.
func usable([]byte, bool) bool { return true }
