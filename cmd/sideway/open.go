package main

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
	"github.com/rdma/rdma/sideway"
)

func (a *app) noteFallback() {
	a.notef("no usable RDMA device, so using the software device %s; `sideway doctor` tells why", sideway.SoftDevice)
}

// open opens a device as sideway.Open does, but falls back to the software device if there is no other.
func (a *app) open(name string) (*sideway.Device, error) {
	dev, err := sideway.Open(name)
	if errors.Is(err, sideway.ErrNoDevice) {
		a.noteFallback()
		return sideway.Open(sideway.SoftDevice)
	}
	return dev, err
}

func deviceFromEnv() string { return strings.TrimSpace(os.Getenv(sideway.DeviceEnv)) }

// withDeviceArguments lets a command name devices by arguments, or by -d as the C tools do.
func withDeviceArguments(command *cobra.Command, run func(*cobra.Command, []string) error) *cobra.Command {
	flagged := command.Flags().StringSliceP("device", "d", nil, "only the device of this `name`, as an argument does")
	command.RunE = func(_ *cobra.Command, args []string) error {
		names := append(*flagged, args...)
		if slices.ContainsFunc(names, func(name string) bool { return strings.TrimSpace(name) == "" }) {
			return usageError{errors.New("a device's name is empty")}
		}
		return run(command, names)
	}
	return command
}

// allDevices names the devices of the kernel, usable or not, and the software device if
// there is no usable one or the environment asks for it.
func (a *app) allDevices() []string {
	names := doctor.KernelDevices()
	listed, _ := sideway.Devices() // doctor explains why there are none
	for _, info := range listed {
		if !slices.Contains(names, info.Name) {
			names = append(names, info.Name)
		}
	}
	switch {
	case strings.EqualFold(deviceFromEnv(), sideway.SoftDevice):
	case len(listed) == 0:
		a.noteFallback()
	default:
		return names
	}
	return append(names, sideway.SoftDevice)
}

// eachDevice opens each named device, or every device, and calls visit. If that fails it calls broken, and
// goes on to the next.
func (a *app) eachDevice(names []string, visit func(*sideway.Device) error, broken func(name string, err error)) error {
	if len(names) == 0 {
		names = a.allDevices()
	}
	var failures []string
	for _, name := range names {
		dev, err := sideway.Open(name)
		if err == nil {
			name = dev.Name()
			err = cmp.Or(visit(dev), dev.Close())
		}
		if err != nil {
			broken(name, err)
			failures = append(failures, reason(err))
		}
	}
	if len(failures) > 0 {
		return errors.Errorf("%s; `sideway doctor` tells more", strings.Join(failures, "; "))
	}
	return nil
}
