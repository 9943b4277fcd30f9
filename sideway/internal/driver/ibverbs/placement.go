//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// Atomic write and flush come from the Memory Placement Extensions of InfiniBand. They differ
// from the other operations in two ways:
//
//   - The kernel says whether the device has them, but nothing says whether the provider can
//     post them. So we try to make a QP that declares them.
//   - Only the ibv_wr_* calls can post them. So on a device that has them, every RC QP is made
//     as an extended one, even if its other requests go through ibv_post_send (see datapath.c).

// #include "verbs.h"
import "C"

import (
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const flushCapabilities = C.SW_IB_UVERBS_DEVICE_FLUSH_GLOBAL | C.SW_IB_UVERBS_DEVICE_FLUSH_PERSISTENT

// placementOps returns those of the two operations that a QP must declare when it is made.
func placementOps(transport qpstate.Transport, features driver.Features) C.uint64_t {
	var ops C.uint64_t
	if transport == qpstate.RC && features.AtomicWrite {
		ops |= C.SW_IBV_QP_EX_WITH_ATOMIC_WRITE
	}
	if transport == qpstate.RC && features.Flush {
		ops |= C.SW_IBV_QP_EX_WITH_FLUSH
	}
	return ops
}

// providerPosts reports whether the provider makes an RC QP that declares an operation.
func (d *device) providerPosts(op C.uint64_t) bool {
	pd := C.sw_alloc_pd(d.context)
	if pd == nil {
		return false
	}
	defer C.sw_dealloc_pd(pd)
	cq := C.sw_create_cq(d.context, &C.struct_sw_ibv_cq_init_attr_ex{cqe: 1})
	if cq == nil {
		return false
	}
	defer C.sw_destroy_cq(cq)
	qp := C.sw_create_qp_ex(&C.struct_sw_ibv_qp_init_attr_ex{
		pd:             pd,
		send_cq:        cq,
		recv_cq:        cq,
		cap:            capacityToC(qpstate.Capacity{MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1}),
		qp_type:        C.uint32_t(qpstate.RC),
		comp_mask:      C.SW_IBV_QP_INIT_ATTR_PD | C.SW_IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		send_ops_flags: op,
	}, false)
	if qp == nil {
		return false
	}
	C.sw_destroy_qp(&qp.qp_base)
	return true
}
