//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package nulldev

// #cgo CFLAGS: -I${SRCDIR}/../../driver/ibverbs
// #include "baseline.h"
import "C"

import "unsafe"

// Operation is what each request of some Work does.
type Operation int

// The operations. Each moves Message bytes for each of its pieces.
const (
	Write       Operation = C.WRITE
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
	QPs                      []unsafe.Pointer
	CQ, SRQ, AH              unsafe.Pointer
	Local, Remote            uint64
	LKey, RKey, DestQP, QKey uint32
}

// Runner does some rounds, and returns the sum of the completions' ids, or 0 after a failure.
type Runner func(rounds int) uint64

func (w Work) toC() (*C.struct_work, []C.uintptr_t) {
	number := map[bool]C.int{true: 1}
	qps := make([]C.uintptr_t, len(w.QPs))
	for i, qp := range w.QPs {
		qps[i] = C.uintptr_t(uintptr(qp))
	}
	return &C.struct_work{
		operation: C.int(w.Operation), batch: C.int(w.Batch), pieces: C.int(w.Pieces),
		inlined: number[w.Inline], extended: number[w.Extended], qp_count: C.int(len(qps)),
		cq: C.uintptr_t(uintptr(w.CQ)), srq: C.uintptr_t(uintptr(w.SRQ)), ah: C.uintptr_t(uintptr(w.AH)),
		local: C.uint64_t(w.Local), remote: C.uint64_t(w.Remote),
		lkey: C.uint32_t(w.LKey), rkey: C.uint32_t(w.RKey), dest_qp: C.uint32_t(w.DestQP), qkey: C.uint32_t(w.QKey),
	}, qps
}

// InC does the work wholly in C.
func (w Work) InC() Runner {
	work, qps := w.toC()
	return func(rounds int) uint64 { return uint64(C.c_loop(work, &qps[0], C.long(rounds))) }
}

// Plain does the work as a plain binding at its best: one cgo call for each request and
// one for each batch of completions, with no check, lock or allocation.
func (w Work) Plain() Runner {
	work, qps := w.toC()
	receives := C.int(0)
	if w.Operation == SendReceive {
		receives = work.batch
	}
	done := make([]C.struct_sw_ibv_wc, work.batch+receives)
	return func(rounds int) (sum uint64) {
		for q := 0; rounds > 0; rounds-- {
			for id := range receives {
				if C.plain_receive(work, qps[q], id+1) != 0 {
					return 0
				}
			}
			for id := range work.batch {
				if C.plain_send(work, qps[q], id+1) != 0 {
					return 0
				}
			}
			if int(C.plain_poll(work, &done[0], C.int(len(done)))) != len(done) {
				return 0
			}
			for i := range done {
				if done[i].status != 0 {
					return 0
				}
				sum += uint64(done[i].wr_id)
			}
			if q++; q == len(qps) {
				q = 0
			}
		}
		return sum
	}
}

// BareCalls makes cgo calls to a function that does nothing.
func BareCalls(count int) {
	for range count {
		C.nothing()
	}
}
