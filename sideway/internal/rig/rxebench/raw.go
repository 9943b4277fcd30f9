//go:build rxe

package rxebench

/*
#cgo LDFLAGS: -libverbs
#include <string.h>
#include <infiniband/verbs.h>

static int bring_up(struct ibv_qp *qp, const void *gid, int gid_index)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .max_dest_rd_atomic = 1, .min_rnr_timer = 12,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = gid_index, .hop_limit = 64}},
		.timeout = 14, .retry_cnt = 6, .rnr_retry = 7, .max_rd_atomic = 1,
	};
	memcpy(&attr.ah_attr.grh.dgid, gid, sizeof attr.ah_attr.grh.dgid);
	int rc = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	if (rc)
		return rc;
	attr.qp_state = IBV_QPS_RTR;
	rc = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	if (rc)
		return rc;
	attr.qp_state = IBV_QPS_RTS;
	return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}
*/
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/gid"
)

// BringUp connects an RC struct ibv_qp* in RESET to itself, with three calls of
// ibv_modify_qp and no check, in one crossing into C.
func BringUp(qp unsafe.Pointer, address *gid.GID, index int) error {
	if rc := C.bring_up((*C.struct_ibv_qp)(qp), unsafe.Pointer(address), C.int(index)); rc != 0 {
		return syscall.Errno(rc)
	}
	return nil
}
