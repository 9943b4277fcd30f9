//go:build rxe

// Package probe sends queue pair transitions to the kernel unchecked, as a C program would. It is
// built on the real libibverbs headers and imports nothing of the library, so the two share no mistake.
package probe

/*
#cgo LDFLAGS: -libverbs
#include <infiniband/verbs.h>
*/
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"
)

// Device is an open device, with what its queue pairs need.
type Device struct {
	context *C.struct_ibv_context
	pd      *C.struct_ibv_pd
	cq      *C.struct_ibv_cq
}

// Open opens the device of that name.
func Open(name string) (*Device, error) {
	var count C.int
	list, err := C.ibv_get_device_list(&count)
	if list == nil {
		return nil, fmt.Errorf("ibv_get_device_list: %w", err)
	}
	defer C.ibv_free_device_list(list)
	for _, device := range unsafe.Slice(list, count) {
		if C.GoString(C.ibv_get_device_name(device)) == name {
			return open(device)
		}
	}
	return nil, fmt.Errorf("libibverbs has no device %s", name)
}

func open(device *C.struct_ibv_device) (d *Device, err error) {
	d = new(Device)
	d.context, err = C.ibv_open_device(device)
	if d.context == nil {
		return nil, fmt.Errorf("ibv_open_device: %w", err)
	}
	d.pd, err = C.ibv_alloc_pd(d.context)
	if d.pd != nil {
		d.cq, err = C.ibv_create_cq(d.context, 1, nil, nil, 0)
	}
	if d.cq == nil {
		C.ibv_close_device(d.context)
		return nil, fmt.Errorf("make a PD and a CQ: %w", err)
	}
	return d, nil
}

// Close frees the device, after its queue pairs.
func (d *Device) Close() error {
	return errors.Join(errno(C.ibv_destroy_cq(d.cq)), errno(C.ibv_dealloc_pd(d.pd)), errno(C.ibv_close_device(d.context)))
}

func errno(rc C.int) error {
	if rc == 0 {
		return nil
	}
	return syscall.Errno(rc)
}

// QP is a queue pair that carries no traffic.
type QP struct{ qp *C.struct_ibv_qp }

var transports = map[string]C.enum_ibv_qp_type{"RC": C.IBV_QPT_RC, "UC": C.IBV_QPT_UC, "UD": C.IBV_QPT_UD}

// NewQP makes a queue pair of transport "RC", "UC" or "UD".
func (d *Device) NewQP(transport string) (QP, error) {
	qp, err := C.ibv_create_qp(d.pd, &C.struct_ibv_qp_init_attr{
		send_cq: d.cq, recv_cq: d.cq, qp_type: transports[transport],
		cap: C.struct_ibv_qp_cap{max_send_wr: 1, max_recv_wr: 1},
	})
	if qp == nil {
		return QP{}, fmt.Errorf("ibv_create_qp: %w", err)
	}
	return QP{qp}, nil
}

// Close frees the queue pair.
func (q QP) Close() error { return errno(C.ibv_destroy_qp(q.qp)) }

// Attr is struct ibv_qp_attr, less what the kernel takes in no transition.
type Attr struct {
	State, CurState, PathMTU, PathMigState   uint32
	QKey, RQPSN, SQPSN, DestQPN, AccessFlags uint32
	AH, AltAH                                AH
	PKeyIndex                                uint16
	Port, AltPort                            uint8
	MaxRdAtomic, MaxDestRdAtomic             uint8
	MinRNRTimer, Timeout, RetryCnt, RNRRetry uint8
	EnSQDAsyncNotify, SQDraining             bool
}

// AH is struct ibv_ah_attr.
type AH struct {
	IsGlobal                          bool
	DGID                              [16]byte
	FlowLabel                         uint32
	SGIDIndex, HopLimit, TrafficClass uint8
	DLID                              uint16
	SL, SrcPathBits, StaticRate, Port uint8
}

// Modify is ibv_modify_qp.
func (q QP) Modify(a Attr, mask uint32) error {
	return errno(C.ibv_modify_qp(q.qp, &C.struct_ibv_qp_attr{
		qp_state: a.State, cur_qp_state: a.CurState, path_mtu: a.PathMTU, path_mig_state: a.PathMigState,
		qkey: C.uint32_t(a.QKey), rq_psn: C.uint32_t(a.RQPSN), sq_psn: C.uint32_t(a.SQPSN),
		dest_qp_num: C.uint32_t(a.DestQPN), qp_access_flags: C.uint(a.AccessFlags),
		ah_attr: a.AH.toC(), alt_ah_attr: a.AltAH.toC(),
		pkey_index: C.uint16_t(a.PKeyIndex), port_num: C.uint8_t(a.Port), alt_port_num: C.uint8_t(a.AltPort),
		max_rd_atomic: C.uint8_t(a.MaxRdAtomic), max_dest_rd_atomic: C.uint8_t(a.MaxDestRdAtomic),
		min_rnr_timer: C.uint8_t(a.MinRNRTimer), timeout: C.uint8_t(a.Timeout),
		retry_cnt: C.uint8_t(a.RetryCnt), rnr_retry: C.uint8_t(a.RNRRetry),
		en_sqd_async_notify: bit(a.EnSQDAsyncNotify),
	}, C.int(mask)))
}

// Query is ibv_query_qp, without the alternate path.
func (q QP) Query() (Attr, error) {
	var a C.struct_ibv_qp_attr
	var created C.struct_ibv_qp_init_attr
	err := errno(C.ibv_query_qp(q.qp, &a, C.IBV_QP_DEST_QPN<<1-1, &created))
	return Attr{
		State: a.qp_state, CurState: a.cur_qp_state, PathMTU: a.path_mtu, PathMigState: a.path_mig_state,
		QKey: uint32(a.qkey), RQPSN: uint32(a.rq_psn), SQPSN: uint32(a.sq_psn),
		DestQPN: uint32(a.dest_qp_num), AccessFlags: uint32(a.qp_access_flags),
		AH: ahFromC(&a.ah_attr), PKeyIndex: uint16(a.pkey_index), Port: uint8(a.port_num),
		MaxRdAtomic: uint8(a.max_rd_atomic), MaxDestRdAtomic: uint8(a.max_dest_rd_atomic),
		MinRNRTimer: uint8(a.min_rnr_timer), Timeout: uint8(a.timeout),
		RetryCnt: uint8(a.retry_cnt), RNRRetry: uint8(a.rnr_retry),
		EnSQDAsyncNotify: a.en_sqd_async_notify != 0, SQDraining: a.sq_draining != 0,
	}, err
}

func (a AH) toC() C.struct_ibv_ah_attr {
	return C.struct_ibv_ah_attr{
		is_global: bit(a.IsGlobal), dlid: C.uint16_t(a.DLID), sl: C.uint8_t(a.SL),
		src_path_bits: C.uint8_t(a.SrcPathBits), static_rate: C.uint8_t(a.StaticRate), port_num: C.uint8_t(a.Port),
		grh: C.struct_ibv_global_route{
			dgid: a.DGID, flow_label: C.uint32_t(a.FlowLabel), sgid_index: C.uint8_t(a.SGIDIndex),
			hop_limit: C.uint8_t(a.HopLimit), traffic_class: C.uint8_t(a.TrafficClass),
		},
	}
}

func ahFromC(a *C.struct_ibv_ah_attr) AH {
	return AH{
		IsGlobal: a.is_global != 0, DLID: uint16(a.dlid), SL: uint8(a.sl),
		SrcPathBits: uint8(a.src_path_bits), StaticRate: uint8(a.static_rate), Port: uint8(a.port_num),
		DGID: a.grh.dgid, FlowLabel: uint32(a.grh.flow_label), SGIDIndex: uint8(a.grh.sgid_index),
		HopLimit: uint8(a.grh.hop_limit), TrafficClass: uint8(a.grh.traffic_class),
	}
}

func bit(set bool) C.uint8_t {
	if set {
		return 1
	}
	return 0
}
