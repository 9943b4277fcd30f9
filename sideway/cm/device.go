package cm

import (
	stderrors "errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

// manager is the connection manager that an id belongs to.
type manager struct {
	driver.CM
	soft   bool
	device *sideway.Device // the only one that the id may use, or nil for any
}

// findManager chooses the connection manager for a Config. The hold is nil unless that took a device.
func findManager(dev *sideway.Device) (m manager, hold *sharedDevice, err error) {
	if dev == nil {
		if !strings.EqualFold(strings.TrimSpace(os.Getenv(sideway.DeviceEnv)), sideway.SoftDevice) {
			return manager{CM: ibverbs.CM{}}, nil, nil
		}
		if hold, err = holdDevice(deviceKey{name: sideway.SoftDevice}); err != nil {
			return m, nil, err
		}
		dev = hold.dev
	}
	err = bridge.Use(dev, func(drv driver.Device) error {
		provider, ok := drv.(driver.CMDevice)
		if !ok {
			return fmt.Errorf("%w: %s has no connection manager", stderrors.ErrUnsupported, dev.Name())
		}
		_, isReal := provider.CM().(ibverbs.CM)
		m = manager{CM: provider.CM(), soft: !isReal, device: dev}
		return nil
	})
	if err != nil && hold != nil {
		return m, nil, stderrors.Join(err, hold.release())
	}
	return m, hold, err
}

// explainNewID says why there can be no id.
func (m manager) explainNewID(err error) error {
	if m.device != nil {
		return err
	}
	if _, none := sideway.Devices(); none != nil {
		return none
	}
	return err
}

// allows refuses a route through another device than the caller's.
func (m manager) allows(route driver.CMRoute) error {
	if m.device == nil || isDevice(m.device, route) {
		return nil
	}
	return fmt.Errorf("the address %v belongs to %s, not to %s; pass that device, or use a local address of this one",
		route.Local.Addr(), route.Device, m.device.Name())
}

// isDevice goes by GUID, which survives a renaming. Virtual functions may all have GUID 0.
func isDevice(dev *sideway.Device, route driver.CMRoute) bool {
	return uint64(dev.Info().GUID) == route.GUID && (route.GUID != 0 || dev.Name() == route.Device)
}

type deviceKey struct {
	name string
	guid uint64
}

// sharedDevice is a device that was opened for ids that were given none.
type sharedDevice struct {
	key   deviceKey
	dev   *sideway.Device
	users int // under shared.mu
}

var shared = struct {
	mu      sync.Mutex
	devices map[deviceKey]*sharedDevice
}{devices: map[deviceKey]*sharedDevice{}}

func holdDevice(key deviceKey) (*sharedDevice, error) {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	s := shared.devices[key]
	// Ids may go on holding a device that is closed or has failed: a listener on every address
	// never hears of a removal. Later ids open its successor.
	if s == nil || !bridge.Works(s.dev) {
		dev, err := sideway.Open(key.name)
		if err != nil {
			return nil, err
		}
		s = &sharedDevice{key: key, dev: dev}
		shared.devices[key] = s
	}
	s.users++
	return s, nil
}

// again takes one more hold on a device that the caller holds.
func (s *sharedDevice) again() *sharedDevice {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	s.users++
	return s
}

// retire keeps later ids from the device, so that they open its successor.
func (s *sharedDevice) retire() {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	s.retireLocked()
}

func (s *sharedDevice) retireLocked() {
	if shared.devices[s.key] == s {
		delete(shared.devices, s.key)
	}
}

func (s *sharedDevice) release() error {
	shared.mu.Lock()
	s.users--
	last := s.users == 0
	if last {
		s.retireLocked()
	}
	shared.mu.Unlock()
	if last {
		return s.dev.Close()
	}
	return nil
}

// takeDevice opens the device that the id's address has led to. The caller holds id.op.
func (id *ID) takeDevice() error {
	route := id.currentRoute()
	if route.Device == "" || id.Device() != nil {
		return nil
	}
	if err := id.manager.allows(route); err != nil {
		return err
	}
	dev := id.manager.device
	if dev == nil {
		hold, err := holdDevice(deviceKey{route.Device, route.GUID})
		if err != nil {
			return err
		}
		id.holds = append(id.holds, hold)
		if dev = hold.dev; !isDevice(dev, route) {
			return fmt.Errorf("%s was replaced by another device of that name: %w", route.Device, sideway.ErrDeviceFailed)
		}
	}
	if id.cfg.PortSpace != TCP && isIWARP(dev) {
		return fmt.Errorf("%w: %s is an iWARP device, which has no %v port space; use the TCP one", stderrors.ErrUnsupported, dev.Name(), id.cfg.PortSpace)
	}
	id.dev.Store(dev)
	return nil
}
