package cm

// This file chooses an id's connection manager, and opens the device that its address leads to.
// Ids that were given no device share one Device for each, which is counted by references.

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

// manager is the connection manager that an id belongs to: the kernel's, or a software device's.
type manager struct {
	driver.CM
	soft   bool
	device *sideway.Device // the only one that the id may use, or nil for any
}

// findManager chooses the connection manager for a Config's device, which may be nil. If it opens
// the software device for that, it returns a reference, which the caller must release.
func findManager(dev *sideway.Device) (m manager, ref *sharedDevice, err error) {
	if dev == nil {
		if !strings.EqualFold(strings.TrimSpace(os.Getenv(sideway.DeviceEnv)), sideway.SoftDevice) {
			return manager{CM: ibverbs.CM{}}, nil, nil
		}
		ref, err = acquireDevice(deviceKey{name: sideway.SoftDevice})
		if err != nil {
			return m, nil, err
		}
		dev = ref.dev
	}
	err = bridge.Use(dev, func(drv driver.Device) error {
		provider, ok := drv.(driver.CMDevice)
		if !ok {
			return fmt.Errorf("%w: %s has no connection manager", errors.ErrUnsupported, dev.Name())
		}
		_, isReal := provider.CM().(ibverbs.CM)
		m = manager{CM: provider.CM(), soft: !isReal, device: dev}
		return nil
	})
	if err != nil && ref != nil {
		return m, nil, errors.Join(err, ref.release())
	}
	return m, ref, err
}

// checkDevice refuses a route through another device than the caller's.
func (m manager) checkDevice(route driver.CMRoute) error {
	if m.device == nil || isDevice(m.device, route) {
		return nil
	}
	return fmt.Errorf("the address %v belongs to %s, not to %s; pass that device, or use a local address of this one",
		route.Local.Addr(), route.Device, m.device.Name())
}

// isDevice reports whether a route goes through dev. It compares GUIDs, which survive a renaming.
// Virtual functions may all have GUID 0, and then the names decide.
func isDevice(dev *sideway.Device, route driver.CMRoute) bool {
	return uint64(dev.Info().GUID) == route.GUID && (route.GUID != 0 || dev.Name() == route.Device)
}

// attachDevice gives the id the device that its address has led to, if there is one.
// The caller holds id.callMu.
func (id *ID) attachDevice() error {
	route := id.currentRoute()
	if route.Device == "" || id.Device() != nil {
		return nil
	}
	if err := id.manager.checkDevice(route); err != nil {
		return err
	}
	dev := id.manager.device
	if dev == nil {
		ref, err := acquireDevice(deviceKey{route.Device, route.GUID})
		if err != nil {
			return err
		}
		id.deviceRefs = append(id.deviceRefs, ref)
		dev = ref.dev
		if !isDevice(dev, route) {
			return fmt.Errorf("%s was replaced by another device of that name: %w", route.Device, sideway.ErrDeviceFailed)
		}
	}
	if id.cfg.PortSpace != TCP && isIWARP(dev) {
		return fmt.Errorf("%w: %s is an iWARP device, which has no %v port space; use the TCP one", errors.ErrUnsupported, dev.Name(), id.cfg.PortSpace)
	}
	id.dev.Store(dev)
	return nil
}

type deviceKey struct {
	name string
	guid uint64
}

// sharedDevice is a device that was opened for ids that were given none.
type sharedDevice struct {
	key  deviceKey
	dev  *sideway.Device
	refs int // guarded by shared.mu
}

// shared has the devices that new ids may share.
var shared = struct {
	mu      sync.Mutex
	devices map[deviceKey]*sharedDevice
}{devices: map[deviceKey]*sharedDevice{}}

// acquireDevice returns a new reference to a device, which it opens if nobody has.
func acquireDevice(key deviceKey) (*sharedDevice, error) {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	s := shared.devices[key]
	// Ids may still refer to a device that is closed or has failed, since a listener on every
	// address never hears of a removal. Later ids open it anew.
	if s == nil || !bridge.Works(s.dev) {
		dev, err := sideway.Open(key.name)
		if err != nil {
			return nil, err
		}
		s = &sharedDevice{key: key, dev: dev}
		shared.devices[key] = s
	}
	s.refs++
	return s, nil
}

// copyDeviceRef gives one id a reference to dev, if the other has one and it has none itself.
// The caller holds the callMu of both.
func copyDeviceRef(from, to *ID, dev *sideway.Device) {
	isDev := func(s *sharedDevice) bool { return s.dev == dev }
	i := slices.IndexFunc(from.deviceRefs, isDev)
	if i < 0 || slices.ContainsFunc(to.deviceRefs, isDev) {
		return
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	from.deviceRefs[i].refs++
	to.deviceRefs = append(to.deviceRefs, from.deviceRefs[i])
}

// stopSharing makes later ids open the device anew.
func (s *sharedDevice) stopSharing() {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	s.stopSharingLocked()
}

func (s *sharedDevice) stopSharingLocked() {
	if shared.devices[s.key] == s {
		delete(shared.devices, s.key)
	}
}

// release drops one reference, and closes the device with the last.
func (s *sharedDevice) release() error {
	shared.mu.Lock()
	s.refs--
	last := s.refs == 0
	if last {
		s.stopSharingLocked()
	}
	shared.mu.Unlock()
	if last {
		return s.dev.Close()
	}
	return nil
}
