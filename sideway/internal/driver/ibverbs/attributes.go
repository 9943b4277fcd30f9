//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "abi.h"
import "C"

import (
	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

func flag(set bool) C.uint8_t {
	if set {
		return 1
	}
	return 0
}

func addressToC(a ah.Address) C.struct_sw_ibv_ah_attr {
	return C.struct_sw_ibv_ah_attr{
		grh: C.struct_sw_ibv_global_route{
			dgid:          C.union_sw_ibv_gid(a.DestGID),
			flow_label:    C.uint32_t(a.FlowLabel),
			sgid_index:    C.uint8_t(a.SourceGIDIndex),
			hop_limit:     C.uint8_t(a.HopLimit),
			traffic_class: C.uint8_t(a.TrafficClass),
		},
		dlid:          C.uint16_t(a.DestLID),
		sl:            C.uint8_t(a.ServiceLevel),
		src_path_bits: C.uint8_t(a.SourcePathBits),
		static_rate:   C.uint8_t(a.StaticRate),
		is_global:     flag(a.Global),
		port_num:      C.uint8_t(a.Port),
	}
}

func addressFromC(c *C.struct_sw_ibv_ah_attr) ah.Address {
	a := ah.Address{
		Port:           uint8(c.port_num),
		DestLID:        ah.LID(c.dlid),
		ServiceLevel:   ah.ServiceLevel(c.sl),
		SourcePathBits: uint8(c.src_path_bits),
		StaticRate:     ah.Rate(c.static_rate),
	}
	if c.is_global != 0 {
		a.Global = true
		a.DestGID = gid.GID(c.grh.dgid)
		a.SourceGIDIndex, a.SourceGIDSet = int(c.grh.sgid_index), true
		a.HopLimit = uint8(c.grh.hop_limit)
		a.TrafficClass = ah.TrafficClass(c.grh.traffic_class)
		a.FlowLabel = ah.FlowLabel(c.grh.flow_label)
	}
	return a
}

func capacityToC(c qpstate.Capacity) C.struct_sw_ibv_qp_cap {
	return C.struct_sw_ibv_qp_cap{
		max_send_wr:     C.uint32_t(c.MaxSendWR),
		max_recv_wr:     C.uint32_t(c.MaxRecvWR),
		max_send_sge:    C.uint32_t(c.MaxSendSGE),
		max_recv_sge:    C.uint32_t(c.MaxRecvSGE),
		max_inline_data: C.uint32_t(c.MaxInlineData),
	}
}

func capacityFromC(c C.struct_sw_ibv_qp_cap) qpstate.Capacity {
	return qpstate.Capacity{
		MaxSendWR:     int(c.max_send_wr),
		MaxRecvWR:     int(c.max_recv_wr),
		MaxSendSGE:    int(c.max_send_sge),
		MaxRecvSGE:    int(c.max_recv_sge),
		MaxInlineData: int(c.max_inline_data),
	}
}

func attributesToC(a *qpstate.Attributes) C.struct_sw_ibv_qp_attr {
	return C.struct_sw_ibv_qp_attr{
		qp_state:            C.uint32_t(a.State),
		cur_qp_state:        C.uint32_t(a.CurrentState),
		path_mtu:            C.uint32_t(a.PathMTU),
		path_mig_state:      C.uint32_t(a.PathMigrationState),
		qkey:                C.uint32_t(a.QKey),
		rq_psn:              C.uint32_t(a.RQPSN),
		sq_psn:              C.uint32_t(a.SQPSN),
		dest_qp_num:         C.uint32_t(a.DestQPNum),
		qp_access_flags:     C.uint32_t(a.Access),
		cap:                 capacityToC(a.Capacity),
		ah_attr:             addressToC(a.AddressVector),
		alt_ah_attr:         addressToC(a.AltPath.Address),
		pkey_index:          C.uint16_t(a.PKeyIndex),
		alt_pkey_index:      C.uint16_t(a.AltPath.PKeyIndex),
		en_sqd_async_notify: flag(a.SQDAsyncNotify),
		max_rd_atomic:       C.uint8_t(a.MaxReadAtomic),
		max_dest_rd_atomic:  C.uint8_t(a.MaxDestReadAtomic),
		min_rnr_timer:       C.uint8_t(a.MinRNRTimer),
		port_num:            C.uint8_t(a.Port),
		timeout:             C.uint8_t(a.Timeout),
		retry_cnt:           C.uint8_t(a.RetryCount),
		rnr_retry:           C.uint8_t(a.RNRRetry),
		alt_port_num:        C.uint8_t(a.AltPath.Port),
		alt_timeout:         C.uint8_t(a.AltPath.Timeout),
		rate_limit:          C.uint32_t(a.RateLimit),
	}
}

func attributesFromC(c *C.struct_sw_ibv_qp_attr) qpstate.Attributes {
	return qpstate.Attributes{
		State:             qpstate.State(c.qp_state),
		CurrentState:      qpstate.State(c.cur_qp_state),
		SQDAsyncNotify:    c.en_sqd_async_notify != 0,
		Access:            qpstate.Access(c.qp_access_flags),
		PKeyIndex:         uint16(c.pkey_index),
		Port:              uint8(c.port_num),
		QKey:              qpstate.QKey(c.qkey),
		AddressVector:     addressFromC(&c.ah_attr),
		PathMTU:           mtu.MTU(c.path_mtu),
		Timeout:           qpstate.Timeout(c.timeout),
		RetryCount:        qpstate.RetryCount(c.retry_cnt),
		RNRRetry:          qpstate.RNRRetry(c.rnr_retry),
		RQPSN:             qpstate.PSN(c.rq_psn),
		MaxReadAtomic:     uint8(c.max_rd_atomic),
		MinRNRTimer:       qpstate.RNRTimer(c.min_rnr_timer),
		SQPSN:             qpstate.PSN(c.sq_psn),
		MaxDestReadAtomic: uint8(c.max_dest_rd_atomic),
		AltPath: qpstate.AltPath{
			Address:   addressFromC(&c.alt_ah_attr),
			PKeyIndex: uint16(c.alt_pkey_index),
			Port:      uint8(c.alt_port_num),
			Timeout:   qpstate.Timeout(c.alt_timeout),
		},
		PathMigrationState: qpstate.MigrationState(c.path_mig_state),
		Capacity:           capacityFromC(c.cap),
		DestQPNum:          qpstate.QPNum(c.dest_qp_num),
		RateLimit:          uint32(c.rate_limit),
		Draining:           c.sq_draining != 0,
	}
}
