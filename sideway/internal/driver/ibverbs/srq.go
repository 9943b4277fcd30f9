//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "verbs.h"
import "C"

import "github.com/rdma/rdma/sideway/internal/driver"

type srq struct {
	object[C.struct_sw_ibv_srq]
	owner owner
	// granted is what creation reported. A query on mlx5 gives more, since it counts slots that cannot be used.
	granted C.struct_sw_ibv_srq_attr
}

func (p *pd) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	attr := C.struct_sw_ibv_srq_init_attr{
		srq_context: newOwner(),
		attr:        C.struct_sw_ibv_srq_attr{max_wr: C.uint32_t(config.MaxWR), max_sge: C.uint32_t(config.MaxSGE)},
	}
	raw, err := C.sw_create_srq(p.raw, &attr)
	if raw == nil {
		return nil, refusal(err)
	}
	p.device.listeners.add(attr.srq_context, config.OnEvent)
	return &srq{object[C.struct_sw_ibv_srq]{p.device, raw}, attr.srq_context, attr.attr}, nil
}

func (s *srq) Query() (driver.SRQAttributes, error) {
	var attr C.struct_sw_ibv_srq_attr
	err := errnoOf(C.sw_query_srq(s.raw, &attr))
	device, deviceErr := s.device.attributes()
	if deviceErr == nil && !device.Quirks.UnderstatesSRQ {
		attr.max_wr = s.granted.max_wr
		attr.max_sge = s.granted.max_sge
	}
	return driver.SRQAttributes{MaxWR: int(attr.max_wr), MaxSGE: int(attr.max_sge), Limit: int(attr.srq_limit)}, err
}

func (s *srq) SetLimit(limit int) error {
	attr := C.struct_sw_ibv_srq_attr{srq_limit: C.uint32_t(limit)}
	return errnoOf(C.sw_modify_srq(s.raw, &attr, C.SW_IBV_SRQ_LIMIT))
}

func (s *srq) Resize(maxWR int) error {
	attr := C.struct_sw_ibv_srq_attr{max_wr: C.uint32_t(maxWR)}
	if err := errnoOf(C.sw_modify_srq(s.raw, &attr, C.SW_IBV_SRQ_MAX_WR)); err != nil {
		return err
	}
	s.granted.max_wr = attr.max_wr
	return nil
}

func (s *srq) Close() error {
	if err := s.device.released(C.sw_destroy_srq(s.raw)); err != nil {
		return err
	}
	s.device.listeners.remove(s.owner)
	return nil
}
