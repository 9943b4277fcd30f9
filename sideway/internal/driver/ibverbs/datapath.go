//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "datapath.h"
import "C"

import (
	"math"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// The descriptors of package driver are cast, not copied. The ABI test checks every field.
//
// These calls are not marked noescape and nocallback. Their arguments have come through an
// interface and so are on the heap already, and the marks would add two runtime calls to each.

func completions(done []driver.Completion) *C.struct_sw_ibv_wc {
	return (*C.struct_sw_ibv_wc)(unsafe.Pointer(unsafe.SliceData(done)))
}

func sends(list *driver.SendList) *C.struct_sw_ibv_send_wr {
	return (*C.struct_sw_ibv_send_wr)(unsafe.Pointer(unsafe.SliceData(list.WRs)))
}

func receives(list *driver.RecvList) *C.struct_sw_ibv_recv_wr {
	return (*C.struct_sw_ibv_recv_wr)(unsafe.Pointer(unsafe.SliceData(list.WRs)))
}

func elements(sges []driver.SGE) *C.struct_sw_ibv_sge {
	return (*C.struct_sw_ibv_sge)(unsafe.Pointer(unsafe.SliceData(sges)))
}

// entriesIn returns the length of done as a C int.
func entriesIn(done []driver.Completion) C.int { return C.int(min(len(done), math.MaxInt32)) }

// unpack splits a result into its count and its error. An errno below 256 becomes an error without an allocation.
func unpack(r C.sw_result) (int, error) {
	if r>>32 != 0 {
		return int(uint32(r)), syscall.Errno(r >> 32)
	}
	return int(r), nil
}

// senderFor keeps a list that may not fit away from the ibv_wr_* calls.
func (q *qp) senderFor(list *driver.SendList) *C.struct_sw_sender {
	if list.Fits {
		return &q.sender
	}
	return &q.classicSender
}

func (q *qp) PostSend(list *driver.SendList) (int, error) {
	return unpack(C.sw_post_send(q.senderFor(list), sends(list), C.int(len(list.WRs)), elements(list.SGEs), (*C.int)(&list.Linked)))
}

func (q *qp) PostSendAndPoll(list *driver.SendList, done []driver.Completion) (posted, polled int, err error) {
	r := C.sw_post_and_poll(q.senderFor(list), sends(list), C.int(len(list.WRs)), elements(list.SGEs), (*C.int)(&list.Linked),
		&q.sendCQ.poller, completions(done), entriesIn(done))
	posted, err = unpack(r.posted)
	if err == nil {
		polled, err = unpack(r.polled)
	}
	return posted, polled, err
}

func (q *qp) PostRecv(list *driver.RecvList) (int, error) {
	return unpack(C.sw_post_recv(q.sender.qp, receives(list), C.int(len(list.WRs)), elements(list.SGEs), (*C.int)(&list.Linked)))
}

func (s *srq) PostRecv(list *driver.RecvList) (int, error) {
	return unpack(C.sw_post_srq_recv(addressOf(s.raw), receives(list), C.int(len(list.WRs)), elements(list.SGEs), (*C.int)(&list.Linked)))
}
