//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import "golang.org/x/sys/unix"

// listingDescriptors is more than libibverbs holds open at once while it lists devices or opens one.
const listingDescriptors = 4

// checkSpareDescriptors returns the shortage, if the process cannot open so many more files. It serves
// calls that would report a file that they could not open as something that is missing.
func checkSpareDescriptors(count int) error {
	for range count {
		fd, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
		if Exhausted(err) {
			return err
		}
		if err == nil {
			defer unix.Close(fd)
		}
	}
	return nil
}
