package sideway

import (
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
}

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	const op = "allocate PD"
	if err := d.obj.enter(op); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	drv, err := d.drv.AllocPD()
	if err != nil {
		return nil, d.failed(op, err, "", nil)
	}
	pd := &PD{dev: d, drv: drv}
	d.obj.adopt(&pd.obj, kindPD, drv, func() error { return d.closeDriver(kindPD, drv, nil) })
	return pd, nil
}

// Device returns the device that the PD was made on.
func (pd *PD) Device() *Device { return pd.dev }

// Raw returns the struct ibv_pd*, on the terms of Device.Raw.
func (pd *PD) Raw() (unsafe.Pointer, error) { return pd.obj.raw() }

// Close closes the PD's windows, queue pairs, SRQs, address handles and memory regions,
// and then the PD.
func (pd *PD) Close() error { return pd.obj.close() }
