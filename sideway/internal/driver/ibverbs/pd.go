//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "verbs.h"
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// object is a libibverbs object of type T on a device.
type object[T any] struct {
	device *device
	raw    *T
}

func (o *object[T]) Raw() unsafe.Pointer   { return unsafe.Pointer(o.raw) }
func (o *object[T]) Handle() driver.Handle { return driver.Handle(addressOf(o.raw)) }

type pd struct{ object[C.struct_sw_ibv_pd] }

func (d *device) AllocPD() (driver.PD, error) {
	raw, err := C.sw_alloc_pd(d.context)
	if raw == nil {
		return nil, refusal(err)
	}
	return &pd{object[C.struct_sw_ibv_pd]{d, raw}}, nil
}

func (p *pd) Close() error { return p.device.released(C.sw_dealloc_pd(p.raw)) }

type mr struct {
	object[C.struct_sw_ibv_mr]
	isMovable bool // the kernel can re-register it in place
	holdsKey  bool // Close must keep its key from being reused; see keys.go
}

func (p *pd) RegisterMR(config driver.MRConfig) (driver.MR, error) {
	attrs, err := p.device.attributes()
	if err != nil {
		return nil, err
	}
	// Without on-demand paging, some kernels would say EINVAL, and some providers would pin the memory.
	if config.Access&qpstate.OnDemand != 0 && !attrs.Features.OnDemandPaging {
		return nil, syscall.EOPNOTSUPP
	}
	var raw *C.struct_sw_ibv_mr
	length := C.size_t(config.Len)
	access := C.uint(config.Access)
	buf := config.DMABuf
	if buf != nil {
		raw, err = C.sw_reg_dmabuf_mr(p.raw, C.uint64_t(buf.Offset), length, C.uint64_t(buf.IOVA), C.int(buf.FD), access)
	} else {
		raw, err = C.sw_reg_mr(p.raw, C.uintptr_t(uintptr(config.Addr)), length, C.uint64_t(config.Start()), access)
	}
	if raw == nil {
		return nil, refusal(err)
	}
	isMovable := config.DMABuf == nil && config.Access&qpstate.OnDemand == 0
	return &mr{object: object[C.struct_sw_ibv_mr]{p.device, raw}, isMovable: isMovable}, nil
}

func (m *mr) LKey() uint32 { return uint32(m.raw.lkey) }
func (m *mr) RKey() uint32 { return uint32(m.raw.rkey) }

func (m *mr) HoldKey() { m.holdsKey = m.isMovable }

func (m *mr) Close() error {
	if m.holdsKey && m.device.heldKeys.hold(m.raw) {
		return nil
	}
	return m.device.released(C.sw_dereg_mr(m.raw))
}

type mw struct {
	object[C.struct_sw_ibv_mw]
	firstKey uint32
}

func (p *pd) AllocMW() (driver.MW, error) {
	raw, err := C.sw_alloc_mw(p.raw)
	if raw == nil {
		return nil, refusal(err)
	}
	return &mw{object[C.struct_sw_ibv_mw]{p.device, raw}, uint32(raw.rkey)}, nil
}

func (w *mw) RKey() uint32 { return w.firstKey }
func (w *mw) Close() error { return w.device.released(C.sw_dealloc_mw(w.raw)) }

type addressHandle struct{ object[C.struct_sw_ibv_ah] }

func (p *pd) CreateAH(address ah.Address) (driver.AH, error) {
	attr := addressToC(address)
	raw, err := C.sw_create_ah(p.raw, &attr)
	if raw == nil {
		return nil, refusal(err)
	}
	return &addressHandle{object[C.struct_sw_ibv_ah]{p.device, raw}}, nil
}

func (a *addressHandle) Close() error { return a.device.released(C.sw_destroy_ah(a.raw)) }
