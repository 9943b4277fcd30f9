//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "cm.h"
import "C"

import "github.com/rdma/rdma/sideway/internal/driver"

var _ driver.ECEQP = (*qp)(nil)

func (q *qp) QueryECE() (driver.ECE, error) {
	var ece C.struct_sw_ibv_ece
	err := errnoOf(C.sw_cm_query_qp_ece(q.raw, &ece))
	return eceFromC(ece), err
}

func (q *qp) SetECE(ece driver.ECE) error {
	return errnoOf(C.sw_cm_set_qp_ece(q.raw, eceToC(ece)))
}

func (id *cmID) SetECE(ece driver.ECE) error {
	return errnoOf(C.sw_cm_set_ece(id.c, eceToC(ece)))
}

func eceToC(ece driver.ECE) C.struct_sw_ibv_ece {
	return C.struct_sw_ibv_ece{vendor_id: C.uint32_t(ece.VendorID), options: C.uint32_t(ece.Options)}
}

func eceFromC(ece C.struct_sw_ibv_ece) driver.ECE {
	return driver.ECE{VendorID: uint32(ece.vendor_id), Options: uint32(ece.options)}
}
