//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #cgo noescape sw_modify_qp
// #cgo nocallback sw_modify_qp
// #cgo noescape sw_query_qp
// #cgo nocallback sw_query_qp
// #include "datapath.h"
// #include "verbs.h"
import "C"

import (
	"cmp"
	"errors"
	"syscall"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type qp struct {
	sender        C.struct_sw_sender
	classicSender C.struct_sw_sender // posts to the same QP, but always through ibv_post_send
	sendCQ        *cq
	object[C.struct_sw_ibv_qp]
	owner    owner
	capacity qpstate.Capacity
	domain   C.struct_sw_thread_domain // gives the QP a doorbell register of its own, for the direct path
}

func (p *pd) CreateQP(config driver.QPConfig) (driver.QP, error) {
	device, err := p.device.attributes()
	if err != nil {
		return nil, err
	}
	q := &qp{sendCQ: config.SendCQ.(*cq), owner: newOwner()}
	q.device = p.device
	recvCQ := config.RecvCQ.(*cq)
	attr := C.struct_sw_ibv_qp_init_attr_ex{
		qp_context: q.owner,
		send_cq:    q.sendCQ.raw,
		recv_cq:    recvCQ.raw,
		cap:        capacityToC(config.Capacity),
		qp_type:    C.uint32_t(config.Transport),
		pd:         p.raw,
	}
	if config.SRQ != nil {
		attr.srq = config.SRQ.(*srq).raw
	}
	if config.OwnRegister {
		q.domain = p.allocThreadDomain()
		attr.pd = cmp.Or(q.domain.pd, p.raw)
	}
	if config.Extended || placementOps(config.Transport, device.Features) != 0 {
		err = q.createExtended(&attr, device)
	} else {
		err = q.createClassic(&attr, device)
	}
	if err != nil {
		p.device.freeThreadDomain(q.domain)
		return nil, err
	}
	if !config.Extended {
		q.sender.extended_ops = 0
	}
	q.sender.qp = addressOf(q.raw)
	q.classicSender.qp = q.sender.qp
	q.capacity = capacityFromC(attr.cap)
	if config.Transport == qpstate.UD {
		q.sender.datagram = 1
		recvCQ.expectDatagrams()
	}
	p.device.listeners.add(q.owner, config.OnEvent)
	return q, nil
}

// createClassic makes a QP that has only ibv_post_send.
func (q *qp) createClassic(attr *C.struct_sw_ibv_qp_init_attr_ex, attrs driver.DeviceAttributes) error {
	raw, err := C.sw_create_qp(attr, C._Bool(attrs.Quirks.HasMLX5DV))
	if raw == nil {
		return refusal(err)
	}
	q.raw = raw
	return nil
}

// The operations that an extended QP declares. Bit n stands for opcode n.
const (
	sendOps   = C.SW_IBV_QP_EX_WITH_SEND | C.SW_IBV_QP_EX_WITH_SEND_WITH_IMM
	writeOps  = C.SW_IBV_QP_EX_WITH_RDMA_WRITE | C.SW_IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
	atomicOps = C.SW_IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | C.SW_IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
	windowOps = C.SW_IBV_QP_EX_WITH_BIND_MW | C.SW_IBV_QP_EX_WITH_SEND_WITH_INV | C.SW_IBV_QP_EX_WITH_LOCAL_INV
)

// extendedOps returns all the operations that a QP of a transport may need on a device.
func extendedOps(transport qpstate.Transport, features driver.Features) C.uint64_t {
	var ops C.uint64_t
	switch transport {
	case qpstate.RC:
		ops = sendOps | writeOps | C.SW_IBV_QP_EX_WITH_RDMA_READ | atomicOps | windowOps
	case qpstate.UC:
		ops = sendOps | writeOps | windowOps&^C.SW_IBV_QP_EX_WITH_LOCAL_INV // rxe refuses that one on UC
	default:
		ops = sendOps
	}
	if !features.Atomics {
		ops &^= atomicOps
	}
	if !features.MemoryWindows {
		ops &^= windowOps
	}
	return ops | placementOps(transport, features)
}

// createExtended makes a QP that has the ibv_wr_* calls too, and notes which opcodes may go through them.
func (q *qp) createExtended(attr *C.struct_sw_ibv_qp_init_attr_ex, attrs driver.DeviceAttributes) error {
	mlx5dv := C._Bool(attrs.Quirks.HasMLX5DV)
	attr.comp_mask = C.SW_IBV_QP_INIT_ATTR_PD | C.SW_IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
	attr.send_ops_flags = extendedOps(qpstate.Transport(attr.qp_type), attrs.Features)
	raw, err := C.sw_create_qp_ex(attr, mlx5dv)
	if raw == nil && attr.send_ops_flags&windowOps != 0 && errors.Is(refusal(err), syscall.EOPNOTSUPP) {
		// A provider may have windows only through ibv_post_send.
		attr.send_ops_flags &^= windowOps
		raw, err = C.sw_create_qp_ex(attr, mlx5dv)
	}
	if raw == nil {
		return refusal(err)
	}
	q.raw = &raw.qp_base
	if attrs.Quirks.BrokenBuilders {
		return nil // every request goes through ibv_post_send
	}
	// These are declared, but a list that has one of them is posted in parts.
	const postedInParts = C.SW_IBV_QP_EX_WITH_BIND_MW | C.SW_IBV_QP_EX_WITH_FLUSH | C.SW_IBV_QP_EX_WITH_ATOMIC_WRITE
	q.sender.extended_ops = C.uint32_t(attr.send_ops_flags&^postedInParts) &^ C.sw_missing_builders(raw)
	q.sender.max_list = C.SW_MAX_LIST
	if attrs.Quirks.BrokenListSetters {
		q.sender.max_list = 1
	}
	return nil
}

func (q *qp) Num() qpstate.QPNum         { return qpstate.QPNum(q.raw.qp_num) }
func (q *qp) Capacity() qpstate.Capacity { return q.capacity }

func (q *qp) Modify(attrs *qpstate.Attributes, mask qpstate.Mask) error {
	attr := attributesToC(attrs)
	err := errnoOf(C.sw_modify_qp(q.raw, &attr, C.int(mask)))
	if err != nil || !mask.Has(qpstate.MaskState) {
		return err
	}
	device, err := q.device.attributes()
	switch {
	case err != nil:
		return err
	case attrs.State == qpstate.Reset && device.Quirks.NeedsRepeatedReset:
		// Soft-RoCE records the start of its send queue before it drops the unfinished sends, so
		// the record is stale. A second RESET corrects it.
		return errnoOf(C.sw_modify_qp(q.raw, &attr, C.int(mask)))
	case (attrs.State == qpstate.SQD || attrs.State == qpstate.RTS) && device.Quirks.PauseNeedsDoorbell:
		C.sw_ring_rxe_doorbell(q.raw)
	}
	return nil
}

// everyAttribute leaves out the rate limit, which a query refuses.
const everyAttribute = qpstate.MaskAll &^ qpstate.MaskRateLimit

// datagramAttributes are all that a UD queue pair has. EFA refuses a query for others.
const datagramAttributes = qpstate.MaskState | qpstate.MaskPKeyIndex | qpstate.MaskPort | qpstate.MaskQKey |
	qpstate.MaskSQPSN | qpstate.MaskCapacity

func (q *qp) Query() (qpstate.Attributes, error) {
	mask := everyAttribute
	if q.sender.datagram != 0 {
		mask = datagramAttributes
	}
	var attr C.struct_sw_ibv_qp_attr
	if err := errnoOf(C.sw_query_qp(q.raw, &attr, C.int(mask))); err != nil {
		return qpstate.Attributes{}, err
	}
	return attributesFromC(&attr), nil
}

func (q *qp) QueryState() (qpstate.State, error) {
	var attr C.struct_sw_ibv_qp_attr
	err := errnoOf(C.sw_query_qp(q.raw, &attr, C.int(qpstate.MaskState)))
	return qpstate.State(attr.qp_state), err
}

// DataOrder first asks only whether the whole message is in order. An older libmlx5 answers 0 to
// any query that has a flag.
func (q *qp) DataOrder(op driver.SendOp) driver.DataOrder {
	if C.sw_query_data_in_order(q.raw, C.uint32_t(op), 0) != 0 {
		return driver.OrderWhole
	}
	capabilities := C.sw_query_data_in_order(q.raw, C.uint32_t(op), C.SW_IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS)
	if capabilities&C.SW_IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES != 0 {
		return driver.OrderBlocks
	}
	return driver.OrderNone
}

func (q *qp) AttachMulticast(group gid.GID, lid ah.LID) error {
	return errnoOf(C.sw_attach_mcast(q.raw, (*C.union_sw_ibv_gid)(&group), C.uint16_t(lid)))
}

func (q *qp) DetachMulticast(group gid.GID, lid ah.LID) error {
	return q.device.released(C.sw_detach_mcast(q.raw, (*C.union_sw_ibv_gid)(&group), C.uint16_t(lid)))
}

func (q *qp) Close() error {
	if err := q.device.released(C.sw_destroy_qp(q.raw)); err != nil {
		return err
	}
	q.device.freeThreadDomain(q.domain)
	q.device.listeners.remove(q.owner)
	return nil
}
