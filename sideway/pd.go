package sideway

import (
	"maps"
	"slices"
	"sync"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// PD is a protection domain: the memory, queue pairs and addresses that may be used
// together. A remote key works from every QP of its PD, so a PD is the unit of trust.
// All its methods may be called concurrently.
type PD struct {
	obj object
	dev *Device
	drv driver.PD

	recvCQs recvCQSet
	// udQueues are the send queues of the PD's UD queue pairs. There are few of those, so closing an AH can
	// wait for each, and a post needs no guard for its AH.
	udQueues queueSet
	// windowsMu guards the bindings of the PD's windows.
	windowsMu sync.Mutex
}

// recvCQSet holds the CQs that get the receives into a PD's memory, each with its number of QPs. It is for
// devices with the quirk CopiesOnPoll.
type recvCQSet struct {
	mu  sync.Mutex
	cqs map[*CQ]int
}

// count adds a QP if sign is 1, and removes it if sign is -1.
func (r *recvCQSet) count(cq *CQ, sign int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cqs == nil {
		r.cqs = map[*CQ]int{}
	}
	r.cqs[cq] += sign
	if r.cqs[cq] == 0 {
		delete(r.cqs, cq)
	}
}

// pollIntoBacklogs polls all the CQs. The provider then copies the small messages that it holds in
// completions, before the memory of their buffers goes away.
func (r *recvCQSet) pollIntoBacklogs() {
	r.mu.Lock()
	cqs := slices.Collect(maps.Keys(r.cqs))
	r.mu.Unlock()
	for _, cq := range cqs {
		_ = cq.pollIntoBacklog() // a CQ that has failed says so at the next poll
	}
}

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	const op = "allocate PD"
	if err := d.object().enter(op); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	drv, err := d.drv.AllocPD()
	if err != nil {
		return nil, d.failed(op, err, "", nil)
	}
	pd := &PD{dev: d, drv: drv}
	d.obj.adopt(&pd.obj, kindPD, drv, func() error { return d.closeDriver(kindPD, drv) })
	return pd, nil
}

// Device returns the device that the PD was made on.
func (pd *PD) Device() *Device { return pd.dev }

// Raw returns the struct ibv_pd*, on the terms of Device.Raw.
func (pd *PD) Raw() (unsafe.Pointer, error) { return pd.object().raw() }

// Close closes the PD's windows, queue pairs, SRQs, address handles and memory regions,
// and then the PD.
func (pd *PD) Close() error { return pd.object().close() }
