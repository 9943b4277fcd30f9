package soft

import (
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Call names a call into the driver.
type Call string

// The calls that [Device.Intercept] sees. PostSendAndPoll is a PostSend, then a Poll.
const (
	CallOpen            Call = "Open"
	CallQueryDevice     Call = "QueryDevice"
	CallQueryPort       Call = "QueryPort"
	CallQueryGIDs       Call = "QueryGIDs"
	CallQueryPKey       Call = "QueryPKey"
	CallCounters        Call = "Counters"
	CallAllocPD         Call = "AllocPD"
	CallRegisterMR      Call = "RegisterMR"
	CallAllocMW         Call = "AllocMW"
	CallCreateAH        Call = "CreateAH"
	CallCreateChannel   Call = "CreateChannel"
	CallCreateCQ        Call = "CreateCQ"
	CallResizeCQ        Call = "ResizeCQ"
	CallCreateSRQ       Call = "CreateSRQ"
	CallQuerySRQ        Call = "QuerySRQ"
	CallResizeSRQ       Call = "ResizeSRQ"
	CallSetSRQLimit     Call = "SetSRQLimit"
	CallCreateQP        Call = "CreateQP"
	CallModifyQP        Call = "ModifyQP"
	CallQueryQP         Call = "QueryQP" // QueryState too
	CallPostSend        Call = "PostSend"
	CallPostRecv        Call = "PostRecv" // to a QP or an SRQ
	CallPoll            Call = "Poll"
	CallArm             Call = "Arm"
	CallAttachMulticast Call = "AttachMulticast"
	CallDetachMulticast Call = "DetachMulticast"
	CallClose           Call = "Close" // of any object
)

// Intercept runs hook before every call into the driver, with no lock of the device
// held. If it returns an error, the call does nothing but return that. Nil removes the hook.
func (d *Device) Intercept(hook func(Call) error) {
	if hook == nil {
		d.hook.Store(nil)
		return
	}
	d.hook.Store(&hook)
}

// beginCall starts every call into the driver. It returns the fault that the call must fail with, if any.
func (d *Device) beginCall(call Call) error {
	hook := d.hook.Load()
	if hook != nil {
		if err := (*hook)(call); err != nil {
			return err
		}
	}
	// A QP cannot be closed while it is attached, so detaching must work too.
	if d.failed.Load() && call != CallClose && call != CallDetachMulticast {
		return syscall.EIO
	}
	return nil
}

func (d *Device) findPort(num uint8) (*port, error) {
	p := d.port(num)
	if p != nil {
		return p, nil
	}
	return nil, errors.Errorf("%s has no port %d: use 1 to %d", d.info.Name, num, len(d.ports))
}

// SetLink takes a port down or brings it up. While it is down its traffic is lost.
func (d *Device) SetLink(port uint8, up bool) error {
	p, err := d.findPort(port)
	if err != nil || !p.down.CompareAndSwap(up, !up) {
		return err
	}
	if up {
		d.announce(driver.EventPortActive, port)
		return nil
	}
	d.mu.Lock()
	p.counts[linkDowned]++
	d.mu.Unlock()
	d.announce(driver.EventPortError, port)
	return nil
}

// SetGIDs replaces a port's GID table. The table is as in [PortShape.GIDs], but nil means an empty one.
// Traffic to or from an address that has gone is lost.
func (d *Device) SetGIDs(port uint8, table gid.Table) error {
	p, err := d.findPort(port)
	if err != nil {
		return err
	}
	table, err = p.shape.fitGIDs(port, table)
	if err != nil {
		return err
	}
	p.gids.Store(&table)
	d.announce(driver.EventGIDChange, port)
	return nil
}

// SetSilent makes the device a dead host to its peers: nothing gets in or out, and no event says so.
func (d *Device) SetSilent(silent bool) {
	if d.silent.Swap(silent) != silent {
		d.notifyWatchers()
	}
}

// Hold keeps posted sends from being executed, and their buffers from being read, until
// every hold is released. Peers' requests are still served, and a QP in error still flushes.
func (d *Device) Hold() (release func()) {
	d.holds.Add(1)
	return sync.OnceFunc(func() {
		if d.holds.Add(-1) == 0 {
			for _, q := range d.allQPs() {
				q.runSendQueue()
			}
		}
	})
}

// Fail breaks the device for good. Its QPs go to ERR, and it raises the fatal event. Every later call gives
// EIO, except those that release something.
func (d *Device) Fail() {
	if d.failed.Swap(true) {
		return
	}
	for _, q := range d.allQPs() {
		q.lock()
		q.enterError(&q.sq.deferred)
		q.rq.mu.Unlock()
		q.processSendsAndUnlock()
	}
	d.announce(driver.EventDeviceFatal, 0)
}

// watcher is told of a device's faults. It is called on the goroutine that caused the fault, with no lock of
// the device held.
type watcher struct {
	onEvent  func(driver.EventType, uint8)
	onChange func() // after each event, and after [Device.SetSilent], which has none
}

// watch adds w until stop is called. A call to w that has begun may still be running when stop returns.
func (d *Device) watch(w *watcher) (stop func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.watchers[w] = struct{}{}
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.watchers, w)
	}
}

func (d *Device) allWatchers() []*watcher {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.watchers))
}

// announce raises an event of the device or of one of its ports.
func (d *Device) announce(event driver.EventType, port uint8) {
	for _, w := range d.allWatchers() {
		if w.onEvent != nil {
			w.onEvent(event, port)
		}
	}
	d.notifyWatchers()
}

func (d *Device) notifyWatchers() {
	for _, w := range d.allWatchers() {
		if w.onChange != nil {
			w.onChange()
		}
	}
}
