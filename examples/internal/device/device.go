// Package device chooses the device that an example runs on.
package device

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/rdma/rdma/sideway"
)

// Open is sideway.Open, but where no device was named and no real one can be used, it opens
// the software device, and says so in one line.
func Open(name string, out io.Writer) (*sideway.Device, error) {
	dev, err := sideway.Open(name)
	if errors.Is(err, sideway.ErrNoDevice) {
		return Fallback(out)
	}
	return dev, err
}

// None reports whether the machine has no real device, and the environment names none.
func None() bool {
	_, err := sideway.Devices()
	return errors.Is(err, sideway.ErrNoDevice) && strings.TrimSpace(os.Getenv(sideway.DeviceEnv)) == ""
}

// Fallback opens the software device for want of a real one, and says so in one line.
func Fallback(out io.Writer) (*sideway.Device, error) {
	fmt.Fprintf(out, "No RDMA device here, so using the software device %s (`sideway doctor` tells why).\n", sideway.SoftDevice)
	return sideway.Open(sideway.SoftDevice)
}
