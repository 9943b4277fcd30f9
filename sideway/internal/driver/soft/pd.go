package soft

import (
	"sync/atomic"
	"syscall"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type pd struct {
	object
	node   *node
	strict *strictMode

	hasChosenAddresses atomic.Bool // a region has been registered at another address than that of its memory
}

func (c *context) AllocPD() (driver.PD, error) {
	d := c.dev
	if err := d.beginCall(CallAllocPD); err != nil {
		return nil, err
	}
	if !d.pds.acquire(d.limits.MaxPD) {
		return nil, syscall.ENOMEM
	}
	return &pd{object: c.object, node: c.node, strict: c.strict}, nil
}

func (p *pd) Close() error {
	if err := p.dev.beginCall(CallClose); err != nil {
		return err
	}
	p.dev.pds.release()
	return nil
}

var (
	addressHandles table[addressHandle]
	addressIndices = indexRange{first: 1, size: 1 << 20}
)

type addressHandle struct {
	object
	pd    *pd
	index uint32
	route route
}

func (p *pd) CreateAH(to ah.Address) (driver.AH, error) {
	d := p.dev
	if err := d.beginCall(CallCreateAH); err != nil {
		return nil, err
	}
	if d.limits.MaxAH == 0 {
		return nil, syscall.EOPNOTSUPP
	}
	port := d.port(to.Port)
	if port == nil {
		return nil, syscall.EINVAL
	}
	route, err := port.route(to)
	if err != nil {
		return nil, err
	}
	h := &addressHandle{object: p.object, pd: p, route: route}
	if !d.ahs.acquireFor(d.limits.MaxAH, func() bool {
		return addressHandles.add(&addressIndices, h, func(index uint32) { h.index = index })
	}) {
		return nil, syscall.ENOMEM
	}
	return h, nil
}

func (h *addressHandle) Handle() driver.Handle { return driver.Handle(h.index) }

func (h *addressHandle) Close() error {
	if err := h.dev.beginCall(CallClose); err != nil {
		return err
	}
	addressHandles.remove(h.index)
	h.dev.ahs.release()
	return nil
}
