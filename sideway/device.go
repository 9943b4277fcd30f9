package sideway

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/iwarp"
)

// Device is an open RDMA device, and the root of everything made on it. All its methods
// may be called concurrently.
type Device struct {
	obj       object
	tree      tree
	drv       driver.Device
	info      DeviceInfo
	attrs     DeviceAttributes
	quirks    driver.Quirks
	transport Transport
	opener    credentials
	inline    inlineLimit
	ports     portCache
	events    eventQueue
	cqs       sync.Map    // its keys are the open CQs
	fatal     atomic.Bool // it has had its fatal event

	// For the packages over this one, through the bridge.
	attachments sync.Map
	watcher     atomic.Pointer[func(driver.EventType, uint8)]

	channelMu sync.Mutex
	channel   *CompletionChannel // the default channel, for CQs that were given none; made on first use
}

// openDevices keeps every open object reachable: the garbage collector would panic
// at the Pinner of a forgotten MR, and no finalizer may release what a device still uses.
var openDevices sync.Map

// DeviceAttributes are the fixed facts of a device.
type DeviceAttributes struct {
	Firmware        string
	VendorID        uint32
	PartID          uint32
	HardwareVersion uint32
	Ports           uint8  // numbered from 1
	ClockKHz        uint64 // the rate of completion timestamps; 0 when unknown
	Limits          Limits
	Features        Features
	// Isolation says why a software device cannot reach other processes. It is empty on
	// one that can, and on every real device.
	Isolation string
}

// Limits are the largest sizes and counts that a device takes.
type Limits struct {
	MaxMRSize          uint64 // bytes in one MR
	MaxQP              int
	MaxWR              int // requests in one send or receive queue
	MaxSGE             int // buffers in one request
	MaxReadSGE         int // buffers in one read
	MaxCQ              int
	MaxCQEntries       int
	MaxMR              int
	MaxPD              int
	MaxMW              int
	MaxAH              int
	MaxSRQ             int
	MaxSRQWR           int
	MaxSRQSGE          int
	MaxReadAtomic      int // reads and atomics that one QP may have in flight
	MaxDestReadAtomic  int // reads and atomics that one QP may serve at once
	MaxMulticastGroups int
	CompletionVectors  int
}

// Features are what only some devices can do.
type Features struct {
	Atomics        bool
	MemoryWindows  bool // of type 2
	OnDemandPaging bool
	Timestamps     bool // on completions
	ImmediateData  bool // on sends and writes; but on iWARP, Chelsio's and Intel's NICs refuse it on sends
	AtomicWrite    bool // RC queue pairs can post AtomicWrite
	Flush          bool // RC queue pairs can post Flush and FlushRegion
	FlushAccess    bool // an MR can let peers flush it, which needs no support from the provider
	SRQResize      bool
	ChosenAddress  bool // AllocMRAt, RegisterMRAt and ZeroBased MRs
}

func openDriver(name string, open driver.Opener) (*Device, error) {
	d := &Device{opener: currentCredentials()}
	d.tree.changed.L = &d.tree.mu
	d.events.waiters.init()
	drv, err := open(d.onEvent)
	if err != nil {
		return nil, driverError(name, "open device", err, "", nil)
	}
	raw, err := drv.Query()
	if err != nil {
		_ = drv.Close() // the query's error says more
		return nil, driverError(name, "query device", err, "", nil)
	}
	if raw.Quirks.MisreportsWindows {
		raw.Features.MemoryWindows = probeWindows(drv)
	}
	raw.Features.ImmediateData = !raw.Quirks.NoImmediateData
	d.transport = transportOf(drv, &raw)
	if raw.IWARP {
		drv = iwarp.Wrap(drv.(iwarp.Device), raw.Quirks)
	}
	d.drv = drv
	d.info = deviceInfo(drv.Info())
	d.quirks = raw.Quirks
	d.attrs = DeviceAttributes{
		Firmware:        raw.Firmware,
		Isolation:       raw.Isolation,
		VendorID:        raw.VendorID,
		PartID:          raw.PartID,
		HardwareVersion: raw.HardwareVersion,
		Ports:           raw.Ports,
		ClockKHz:        raw.ClockKHz,
		Limits:          Limits(raw.Limits),
		Features:        Features(raw.Features),
	}
	d.obj = object{tree: &d.tree, kind: kindDevice, drv: drv, destroy: d.destroy}
	openDevices.Store(d, struct{}{})
	return d, nil
}

// Name returns the device's name, such as "mlx5_0".
func (d *Device) Name() string { return d.info.Name }

// Info returns the device's name, GUID, NUMA node and PCI address.
func (d *Device) Info() DeviceInfo { return d.info }

// Attributes returns the limits and features that the device reported when it was opened.
func (d *Device) Attributes() DeviceAttributes { return d.attrs }

// Raw returns the struct ibv_context*, for code that mixes in vendor libraries. It is
// valid until Close, and what is done through it escapes every check of this package.
// On the software device the error matches errors.ErrUnsupported.
func (d *Device) Raw() (unsafe.Pointer, error) { return d.object().raw() }

// Close closes everything made on the device, in order, wakes its waiters, and closes
// the device. Like every Close here, it does nothing the second time.
func (d *Device) Close() error { return d.object().close() }

func (d *Device) destroy() error {
	if err := d.closeDriver(kindDevice, d.drv); err != nil {
		return err
	}
	d.events.close()
	openDevices.Delete(d)
	return nil
}

func (d *Device) closeDriver(k kind, drv driver.Object) error {
	if err := drv.Close(); err != nil {
		return d.failed("close "+k.String(), err, "", nil)
	}
	return nil
}

// failed makes the DriverError of a call on this device.
func (d *Device) failed(op string, err error, sent string, likely hints) error {
	if errors.Is(err, syscall.EACCES) && likely[syscall.EACCES] == "" {
		likely = hints{syscall.EACCES: d.credentialsHint()}
	}
	return driverError(d.Name(), op, err, sent, likely)
}
