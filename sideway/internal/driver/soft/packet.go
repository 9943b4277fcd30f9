package soft

// This file defines the packets that a requester sends, and the replies that a responder gives.
// Within a process they are passed by pointer. Between processes their bytes are copied into a
// ring, so the structs hold no pointer, and what comes from a ring is checked by wellFormed.

import (
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	multicastQP = uint32(qpstate.MaxQPNum)
	psnMask     = uint32(qpstate.MaxPSN)
	maxMessage  = 1 << 31
	atomicSize  = 8

	requestSize = int(unsafe.Sizeof(request{}) + unsafe.Sizeof(route{}))
	replySize   = int(unsafe.Sizeof(reply{}))
)

// request is the header of a packet. A packet holds any run of a message's bytes, however long. PSNs are
// still counted as if the message had been cut at the path MTU.
type request struct {
	addr    uint64 // the remote address of the message's first byte
	operand uint64 // the value that an atomic compares or adds
	swap    uint64
	dest    uint32
	src     uint32
	attempt uint32 // the reply repeats it; see requester.attempt
	psn     uint32 // the first PSN of the message
	total   uint32 // bytes in the message
	offset  uint32
	size    uint32
	imm     uint32 // immediate data, or the key to invalidate
	key     uint32 // remote key or Q_Key
	op      driver.SendOp
	flags   driver.SendFlags

	transport uint8
	mtu       mtu.MTU
	_         uint16
}

// route is the addresses that a packet carries.
type route struct {
	source, dest       gid.GID // set only if global is 1
	flowLabel          ah.FlowLabel
	sourceLID, destLID ah.LID
	pkey               uint16
	gidType            gid.Type // gid.IB on InfiniBand, even if not global
	global             uint8
	hopLimit           uint8
	trafficClass       ah.TrafficClass
	serviceLevel       ah.ServiceLevel
	_                  uint8
}

type packet struct {
	request
	route *route
	// data is the payload or, for a read, where the responder puts it.
	data []byte
}

// isReadOrAtomic reports whether an operation is answered with data, and so counts against the
// read depth. That includes an atomic write and a flush, whose answer is empty.
func isReadOrAtomic(op driver.SendOp) bool {
	return op == driver.OpRead || isAtomic(op) || isPlacement(op)
}

func isAtomic(op driver.SendOp) bool { return op == driver.OpCompareSwap || op == driver.OpFetchAdd }

func isLocal(op driver.SendOp) bool { return op == driver.OpBind || op == driver.OpLocalInvalidate }

func isWrite(op driver.SendOp) bool { return op == driver.OpWrite || op == driver.OpWriteImm }

func hasImm(op driver.SendOp) bool { return op == driver.OpSendImm || op == driver.OpWriteImm }

// supports reports whether a transport has an operation.
func supports(t qpstate.Transport, op driver.SendOp) bool {
	switch t {
	case qpstate.RC:
		return op <= driver.OpSendInvalidate || isPlacement(op)
	case qpstate.UC:
		return op <= driver.OpSendImm || isLocal(op)
	case qpstate.UD:
		return op == driver.OpSend || op == driver.OpSendImm
	}
	return false
}

func (r *request) isReadOrAtomic() bool { return isReadOrAtomic(r.op) }

// last reports whether the packet ends its message.
func (r *request) last() bool { return r.offset+r.size == r.total || isAtomic(r.op) }

// packets returns how many PSNs a message takes.
func packets(total uint32, m mtu.MTU) uint32 {
	size := uint32(m.Bytes())
	if total <= size {
		return 1
	}
	return (total + size - 1) / size
}

// psnBefore reports whether a comes before b.
func psnBefore(a, b uint32) bool { return (b-a-1)&psnMask <= psnMask/2 }

// wellFormed checks a packet from another process for all that the responder takes for granted.
func (p *packet) wellFormed() bool {
	transport := qpstate.Transport(p.transport)
	carried := uint32(len(p.data))
	switch {
	case !supports(transport, p.op), isLocal(p.op), !p.mtu.Valid(), p.src|p.psn > psnMask:
		return false
	case p.total > maxMessage, p.offset > p.total, p.size > min(p.total-p.offset, maxPayload):
		return false
	case p.size == 0 && p.total > 0 && !isAtomic(p.op): // it could complete a message whose length was never checked
		return false
	case transport == qpstate.UD:
		return p.size == p.total && carried == p.size
	case p.dest == multicastQP:
		return false
	case isAtomic(p.op):
		return p.total == atomicSize && p.offset|p.size|carried == 0
	case isPlacement(p.op):
		return p.total|carried == 0
	case p.op == driver.OpRead:
		return carried == 0
	}
	return carried == p.size
}

// replyKind says what a responder did with a packet.
type replyKind uint8

const (
	replyMore      replyKind = iota // accepted, and more of the message must follow; no link carries this
	replyAck                        // this message and those before it are done
	replyDuplicate                  // executed earlier; value is the PSN now expected
	replyData                       // part of a read, or an atomic's old value
	replyRNR                        // no receive is posted; value is the RNR timer
	replyNAK                        // refused; value is the status of the requester's completion
	replyLost                       // dropped; a real requester would hear nothing
)

type reply struct {
	value   uint64
	dest    uint32
	attempt uint32
	psn     uint32
	offset  uint32
	size    uint32 // bytes read
	kind    replyKind
	_       [3]byte
}

func (r *request) answer(v replyKind) reply {
	return reply{dest: r.src, attempt: r.attempt, psn: r.psn, offset: r.offset, kind: v}
}

func (r *request) answerWith(v replyKind, value uint64) reply {
	a := r.answer(v)
	a.value = value
	return a
}

// wellFormed checks a reply from another process. carried is the size of the data that came with it.
func (r *reply) wellFormed(carried int) bool {
	switch r.kind {
	case replyData:
		return uint32(carried) == r.size
	case replyRNR:
		return r.value <= uint64(qpstate.MaxRNRTimer)
	case replyNAK:
		return r.value >= uint64(driver.RemoteInvalidRequest) && r.value <= uint64(driver.RemoteOperationError)
	}
	return r.kind == replyAck || r.kind == replyDuplicate || r.kind == replyLost
}
