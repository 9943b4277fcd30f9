package soft

// This file makes, opens and queries devices. A Device stands for the NIC, and a context for one
// opening of it.

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Name is the name of the default device.
const Name = "soft0"

// Device is a software device. All its methods may be called concurrently.
type Device struct {
	info driver.DeviceInfo
	nic  *nic
	// openErr is set if the device cannot be opened.
	openErr   error
	limits    driver.Limits
	features  driver.Features
	maxInline int
	ports     []*port
	shared    bool // it reaches other processes, as only soft0 does

	// These are the faults that a test has asked for; see faults.go and wire.go.
	hook     atomic.Pointer[func(Call) error]
	impaired atomic.Bool // a wire has been given loss, delay or a speed
	failed   atomic.Bool
	silent   atomic.Bool
	holds    atomic.Int32
	_        cacheLine

	pds, mrs, mws, ahs, cqs, srqs quota

	// openMu orders the first Open and the last Close, which start and end the node.
	openMu    sync.Mutex
	opened    int
	node      *node
	isolation error // why the device could not start its node

	mu       sync.Mutex // no other lock is taken under it
	qps      map[*qp]struct{}
	watchers map[*watcher]struct{}
}

// quota counts the objects of one kind against the device's limit.
type quota struct{ used atomic.Int64 }

func (q *quota) acquire(limit int) bool {
	if q.used.Add(1) > int64(limit) {
		q.release()
		return false
	}
	return true
}

func (q *quota) release() { q.used.Add(-1) }

// acquireFor counts one more object, and calls add to make it. It reports false, and counts nothing, if the
// limit is reached or add fails.
func (q *quota) acquireFor(limit int, add func() bool) bool {
	if !q.acquire(limit) {
		return false
	}
	if !add() {
		q.release()
		return false
	}
	return true
}

var defaultDevice = sync.OnceValue(func() *Device {
	d, err := build(Shape{Name: Name, Profile: Profile(os.Getenv(ProfileVariable))}, func() uint32 { return 0 })
	if err != nil {
		return &Device{openErr: errors.WithMessage(err, "$"+ProfileVariable)}
	}
	d.shared = true
	return d
})

// Default returns soft0. It has the same addresses in every process of a user, and reaches them all.
func Default() *Device { return defaultDevice() }

// openDevices has a key for each *Device that is open. They are the hosts that the connection manager knows
// in this process.
var openDevices sync.Map

var lastSerial atomic.Uint32

// New returns a device that reaches the software devices of this process, itself included.
func New(shape Shape) (*Device, error) {
	d, err := build(shape, func() uint32 { return lastSerial.Add(1) })
	return d, errors.WithMessage(err, "shape of a software device")
}

// build makes a device. nextSerial gives each port the number from which its default addresses are derived.
func build(shape Shape, nextSerial func() uint32) (*Device, error) {
	nic, err := shape.Profile.nic()
	if err != nil {
		return nil, err
	}
	shape, err = shape.complete(nic)
	if err != nil {
		return nil, err
	}
	d := &Device{
		nic:    nic,
		limits: shape.Limits, features: *shape.Features, maxInline: shape.MaxInlineData,
		qps: map[*qp]struct{}{}, watchers: map[*watcher]struct{}{},
	}
	for i, s := range shape.Ports {
		serial := nextSerial()
		if i == 0 {
			d.info = driver.DeviceInfo{Name: cmp.Or(shape.Name, fmt.Sprint("soft", serial)), GUID: guidOf(serial), NUMANode: -1}
		}
		s, err = s.complete(nic, serial)
		if err == nil {
			s.GIDs, err = s.fitGIDs(uint8(i+1), s.GIDs)
		}
		if err != nil {
			return nil, errors.WithMessagef(err, "port %d", i+1)
		}
		p := &port{shape: s, dev: d, ipoib: loopbackOf(serial)}
		if s.SpeedMbps > 0 {
			p.wire.mbps = s.SpeedMbps
			d.impaired.Store(true)
		}
		p.down.Store(s.Down)
		p.gids.Store(&s.GIDs)
		d.ports = append(d.ports, p)
	}
	return d, nil
}

// Info returns what is known of the device without opening it.
func (d *Device) Info() driver.DeviceInfo { return d.info }

// port returns nil if the device has no such port.
func (d *Device) port(num uint8) *port {
	if !within(int(num), 1, len(d.ports)) {
		return nil
	}
	return d.ports[num-1]
}

func (d *Device) allQPs() []*qp {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.qps))
}

// object is embedded in everything that a device makes.
type object struct{ dev *Device }

func (object) Raw() unsafe.Pointer { return nil }

// context is one opening of a device.
type context struct {
	object
	node      *node
	isolation error
	unwatch   func()
	strict    *strictMode
}

// Open is a [driver.Opener].
func (d *Device) Open(onEvent func(event driver.EventType, port uint8)) (driver.Device, error) {
	return d.open(onEvent, nil)
}

func (d *Device) open(onEvent func(driver.EventType, uint8), strict *strictMode) (driver.Device, error) {
	if d.openErr != nil {
		return nil, d.openErr
	}
	if err := d.beginCall(CallOpen); err != nil {
		return nil, err
	}
	d.openMu.Lock()
	defer d.openMu.Unlock()
	d.opened++
	if d.opened == 1 && d.shared {
		d.node, d.isolation = newNode(d)
	}
	openDevices.Store(d, nil)
	return &context{object{d}, d.node, d.isolation, d.watch(&watcher{onEvent: onEvent}), strict}, nil
}

func (c *context) Close() error {
	d := c.dev
	if err := d.beginCall(CallClose); err != nil {
		return err
	}
	c.unwatch()
	d.openMu.Lock()
	defer d.openMu.Unlock()
	d.opened--
	if d.opened > 0 {
		return nil
	}
	openDevices.Delete(d)
	if d.node != nil {
		d.node.close()
		d.node = nil
	}
	return nil
}

// currentNode returns the device's node, which is nil unless the device is shared and open.
func (d *Device) currentNode() *node {
	d.openMu.Lock()
	defer d.openMu.Unlock()
	return d.node
}

func (c *context) Info() driver.DeviceInfo { return c.dev.info }

func (c *context) Query() (driver.DeviceAttributes, error) {
	d := c.dev
	if err := d.beginCall(CallQueryDevice); err != nil {
		return driver.DeviceAttributes{}, err
	}
	attrs := driver.DeviceAttributes{
		Firmware: "software", VendorID: d.nic.vendorID, PartID: d.nic.partID, Ports: uint8(len(d.ports)),
		Limits: d.limits, Features: d.features, Provider: d.nic.provider, Quirks: d.nic.provider.Quirks(),
		IWARP: d.nic.iwarp,
	}
	// The cgo core hides these quirks of a real NIC, so the library never sees them.
	attrs.Quirks.HasMLX5DV = false
	attrs.Quirks.CopiesOnPoll = false
	attrs.Quirks.ReusesKeys = false
	attrs.Features.ChosenAddress = !attrs.Quirks.IgnoresIOVA
	if d.nic.wrongWindowsFlag {
		attrs.Features.MemoryWindows = !d.nic.features.MemoryWindows
	}
	if c.isolation != nil {
		attrs.Isolation = c.isolation.Error()
	}
	return attrs, nil
}

// beginPortCall is beginCall for a call about one port.
func (c *context) beginPortCall(call Call, num uint8) (*port, error) {
	if err := c.dev.beginCall(call); err != nil {
		return nil, err
	}
	p := c.dev.port(num)
	if p != nil {
		return p, nil
	}
	return nil, syscall.EINVAL
}

func (c *context) QueryPort(num uint8) (driver.PortAttributes, error) {
	p, err := c.beginPortCall(CallQueryPort, num)
	if err != nil {
		return driver.PortAttributes{}, err
	}
	return p.attributes(), nil
}

func (c *context) QueryGIDs(num uint8) (gid.Table, error) {
	p, err := c.beginPortCall(CallQueryGIDs, num)
	if err != nil {
		return nil, err
	}
	if c.dev.nic.iwarp {
		return c.dev.iwarpGIDs(num), nil
	}
	return slices.Clone(*p.gids.Load()), nil
}

func (c *context) QueryPKey(num uint8, index int) (uint16, error) {
	p, err := c.beginPortCall(CallQueryPKey, num)
	if err != nil {
		return 0, err
	}
	if c.dev.nic.iwarp || !within(index, 0, len(p.shape.PKeys)-1) {
		return 0, syscall.EINVAL
	}
	return p.shape.PKeys[index], nil
}

func (c *context) Counters(num uint8) (map[string]uint64, error) {
	p, err := c.beginPortCall(CallCounters, num)
	if err != nil {
		return nil, err
	}
	for _, q := range c.dev.allQPs() {
		q.lock()
		q.moveCountsToPort()
		q.unlock()
	}
	c.dev.mu.Lock()
	defer c.dev.mu.Unlock()
	return p.counts.named(), nil
}
