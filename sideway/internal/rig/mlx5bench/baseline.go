//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package mlx5bench

// #cgo CFLAGS: -I${SRCDIR}/../../driver/ibverbs
// #include "baseline.h"
import "C"

import "unsafe"

// Operation is what each request of some Work does.
type Operation int

// The operations. Each moves Message bytes for each of its pieces.
const (
	Write       Operation = C.WRITE
	Read        Operation = C.READ
	SendReceive Operation = C.SEND_RECEIVE // a QP sends to itself
	Datagram    Operation = C.DATAGRAM     // nobody receives it
)

// The sizes of Work.
const (
	Message  = C.MESSAGE
	MaxBatch = C.MAX_BATCH
)

// Shape is the kind of Work.
type Shape struct {
	Operation Operation
	Batch     int
	Pieces    int  // more than 1 only for writes
	Inline    bool // only for writes of one piece
	Extended  bool
}

// Work is a benchmark's job, on libibverbs objects. A round takes the next QP, posts a batch
// of signaled requests with ids from 1, polls their completions, and checks each status.
// Request n uses the memory from n*Message on, at both ends.
type Work struct {
	Shape
	QPs                        []unsafe.Pointer
	SendCQ, ReceiveCQ, SRQ, AH unsafe.Pointer
	Local, Remote              uint64
	LKey, RKey, DestQP, QKey   uint32
}

// Loop does some rounds from a QP on, and returns the sum of the ids that it polled with success.
type Loop func(firstQP, rounds int) uint64

func address(object unsafe.Pointer) C.uintptr_t { return C.uintptr_t(uintptr(object)) }

func flag(set bool) C.int {
	if set {
		return 1
	}
	return 0
}

// InC does the work wholly in C.
func (w Work) InC() Loop {
	qps := make([]C.uintptr_t, len(w.QPs))
	for i, qp := range w.QPs {
		qps[i] = address(qp)
	}
	work := &C.struct_work{
		operation: C.int(w.Operation), batch: C.int(w.Batch), pieces: C.int(w.Pieces),
		inlined: flag(w.Inline), extended: flag(w.Extended), qp_count: C.int(len(qps)),
		send_cq: address(w.SendCQ), receive_cq: address(w.ReceiveCQ), srq: address(w.SRQ), ah: address(w.AH),
		local: C.uint64_t(w.Local), remote: C.uint64_t(w.Remote),
		lkey: C.uint32_t(w.LKey), rkey: C.uint32_t(w.RKey), dest_qp: C.uint32_t(w.DestQP), qkey: C.uint32_t(w.QKey),
	}
	return func(firstQP, rounds int) uint64 {
		return uint64(C.c_loop(work, &qps[0], C.int(firstQP), C.long(rounds)))
	}
}

// EmptyPollsInC polls an ibv_cq that many times, and returns how many polls found nothing.
func EmptyPollsInC(cq unsafe.Pointer, extended bool, polls int) int {
	return int(C.c_empty_polls(address(cq), flag(extended), C.long(polls)))
}
