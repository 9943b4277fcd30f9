package sideway

import (
	stderrors "errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

const (
	// SoftDevice names the built-in software device, which needs no NIC, library or root.
	SoftDevice = "soft0"
	// DeviceEnv names the environment variable that Open reads when given no name.
	DeviceEnv = "SIDEWAY_DEVICE"
)

// GUID is a device's globally unique id, in host byte order.
type GUID uint64

// String formats the GUID as ibv_devinfo does.
func (g GUID) String() string {
	return fmt.Sprintf("%04x:%04x:%04x:%04x", uint16(g>>48), uint16(g>>32), uint16(g>>16), uint16(g))
}

// MarshalText gives the form of String, since JSON numbers cannot hold 64 bits.
func (g GUID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// DeviceInfo identifies a device and says where it sits in the machine.
type DeviceInfo struct {
	Name       string
	GUID       GUID
	NUMANode   int    // -1 when unknown
	PCIAddress string // such as "0000:3b:00.0"; empty when there is none
}

func deviceInfo(d driver.DeviceInfo) DeviceInfo {
	return DeviceInfo{Name: d.Name, GUID: GUID(d.GUID), NUMANode: d.NUMANode, PCIAddress: d.PCIAddress}
}

// Devices lists the machine's real devices; SoftDevice is always there besides. If
// there is none, the error matches ErrNoDevice and names the missing piece.
func Devices() ([]DeviceInfo, error) {
	found, err := ibverbs.List()
	if len(found) == 0 {
		return nil, noDevice(err)
	}
	infos := make([]DeviceInfo, len(found))
	for i, d := range found {
		infos[i] = deviceInfo(d)
	}
	return infos, nil
}

func noDevice(why error) error {
	if ibverbs.Exhausted(why) {
		// There may well be a device, so this must not match ErrNoDevice, on which callers fall back to TCP.
		errno, _ := stderrors.AsType[syscall.Errno](why)
		return errors.WithStack(fmt.Errorf("sideway: cannot look for devices: %w: %s", why, generalHints[errno]))
	}
	return errors.WithStack(fmt.Errorf("sideway: %w: %w; to run without one, set %s=%s", ErrNoDevice, why, DeviceEnv, SoftDevice))
}

// Open opens the named device, such as "mlx5_0", "rxe0" or SoftDevice.
//
// With an empty name it takes $SIDEWAY_DEVICE, or else the first real device with an
// active port. It never falls back to the software device: it fails with ErrNoDevice.
func Open(name string) (*Device, error) {
	name = strings.TrimSpace(name)
	if name == "" {
		name = strings.TrimSpace(os.Getenv(DeviceEnv))
	}
	switch {
	case name == "":
		return openFirstActive()
	case strings.EqualFold(name, SoftDevice):
		return openDriver(SoftDevice, soft.Default().Open)
	}
	exact, err := findDevice(name)
	if err != nil {
		return nil, err
	}
	return openDriver(exact, ibverbs.Opener(exact))
}

// findDevice gives a real device's name as the kernel spells it.
func findDevice(name string) (string, error) {
	op := fmt.Sprintf("open device %q", name)
	found, err := ibverbs.List()
	if ibverbs.Exhausted(err) {
		return "", noDevice(err)
	}
	if len(found) == 0 {
		return "", refusef(op, "%w; the only device here is %s", err, SoftDevice)
	}
	var names []string
	sameButForCase := ""
	for _, d := range found {
		if d.Name == name {
			return name, nil
		}
		if strings.EqualFold(d.Name, name) {
			sameButForCase = d.Name
		}
		names = append(names, d.Name)
	}
	if sameButForCase != "" {
		return sameButForCase, nil
	}
	if err := ibverbs.WhyUnlisted(name); err != nil {
		return "", refuse(op, err)
	}
	return "", refusef(op, "no such device; this machine has %s and %s", strings.Join(names, ", "), SoftDevice)
}

func openFirstActive() (*Device, error) {
	infos, err := Devices()
	if err != nil {
		return nil, err
	}
	var reasons problems
	for _, info := range infos {
		dev, err := openDriver(info.Name, ibverbs.Opener(info.Name))
		if err == nil {
			err = dev.withActivePort(0, func(*portFacts) error { return nil })
			if err == nil {
				return dev, nil
			}
			reasons = reasons.with(dev.Close())
		}
		if ibverbs.Exhausted(err) { // this may be the right device, so do not settle for the next
			return nil, err
		}
		reasons = reasons.with(err)
	}
	return nil, noDevice(reasons)
}
