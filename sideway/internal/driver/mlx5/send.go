package mlx5

// This file posts sends. A WQE is a control segment, then the headers of its operation, such as the
// remote address, and then its data segments or inline data. It takes a whole number of blocks.
//
// The table of operations says how each opcode is encoded. From it comes a template of the control
// segment for each opcode and set of flags. Two loops use those templates:
//
//   - writeAny can write every request.
//   - writeSimple takes only a send, write or read of one buffer, which always fills one block. It
//     is there for speed alone: it needs no wrap-around inside a WQE, and no branch on the opcode.

import (
	"math"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// SendQueue is the send ring of a QP.
type SendQueue struct {
	ring     unsafe.Pointer
	requests []request // for each block of the ring, the request whose WQE starts there
	mask     uint32    // the number of blocks, less 1
	next     uint32    // the block at which the next WQE starts, counted from the last RESET

	// The queue is full when depth requests are posted and not finished. The ring has
	// room for that many of the largest WQEs.
	depth    uint32
	posted   uint32
	finished uint32 // the poll writes it

	num      uint32
	last     uint32 // the block of the last WQE
	fence    uint8  // the fence that the next WQE must have, unless it has its own
	datagram bool

	blueFlame    BlueFlame
	record       *uint32        // the doorbell record
	register     unsafe.Pointer // the doorbell register
	registerSize uint32
	registerHalf uint32 // the offset of the half that is next
}

// request is what the poll must know of a posted request.
type request struct {
	id    uint64
	count uint32 // the value of SendQueue.posted, once this request was counted
	op    driver.CompletionOp
}

func (q *SendQueue) init(layout *QPLayout, num uint32, transport qpstate.Transport, depth int) {
	*q = SendQueue{
		ring:         layout.Send.Start,
		requests:     make([]request, layout.Send.Entries),
		mask:         layout.Send.Entries - 1,
		depth:        uint32(depth),
		num:          num,
		datagram:     transport == qpstate.UD,
		blueFlame:    layout.BlueFlame,
		record:       &layout.Record[1],
		register:     layout.Register,
		registerSize: layout.RegisterSize,
	}
}

// reset empties the ring after a move to RESET. libmlx5 has cleared the doorbell record.
func (q *SendQueue) reset() { q.next, q.posted, q.finished = 0, 0, 0 }

// operation says how the requests of one opcode are encoded.
type operation struct {
	opcode uint8
	// headers is the number of segments before the data, with the control segment. It is 0 for
	// the operations that writeOtherHeaders encodes.
	headers uint8
	hasImm  bool
	done    driver.CompletionOp
}

var operations = [...]operation{
	driver.OpWrite:           {opcode: opcodeWrite, headers: 2, done: driver.DoneWrite},
	driver.OpWriteImm:        {opcode: opcodeWriteImm, headers: 2, hasImm: true, done: driver.DoneWrite},
	driver.OpSend:            {opcode: opcodeSend, headers: 1, done: driver.DoneSend},
	driver.OpSendImm:         {opcode: opcodeSendImm, headers: 1, hasImm: true, done: driver.DoneSend},
	driver.OpRead:            {opcode: opcodeRead, headers: 2, done: driver.DoneRead},
	driver.OpSendInvalidate:  {opcode: opcodeSendInvalidate, done: driver.DoneSend},
	driver.OpCompareSwap:     {opcode: opcodeCompareSwap, done: driver.DoneCompareSwap},
	driver.OpFetchAdd:        {opcode: opcodeFetchAdd, done: driver.DoneFetchAdd},
	driver.OpBind:            {opcode: opcodeUMR, done: driver.DoneBind},
	driver.OpLocalInvalidate: {opcode: opcodeUMR, done: driver.DoneLocalInvalidate},
}

// The places of the fields of a struct mlx5_wqe_ctrl_seg. Its first 8 bytes are a big-endian number
// whose lowest byte is the WQE's size in segments. The other 8 bytes are kept as they lie in memory.
const (
	qpNumShift  = 8
	opcodeShift = 32
	blockShift  = 40

	flagsShift = 24
	immShift   = 32
)

// template is the part of a WQE that depends only on the request's operation and flags.
type template struct {
	opcodeAndSize uint64 // the size is that of a WQE with one data segment at dataAt
	flags         uint64
	immMask       uint32 // all ones if the descriptor's immediate data counts
	done          driver.CompletionOp
	dataAt        uintptr // the offset of the data; 0 for a request that writeSimple cannot take
}

// templates has no entries for inline requests. writeAny looks those up without the Inline flag.
var templates [256]template

// templateIndex fits a byte, so a look-up needs no bounds check. That holds while both the opcodes
// and the flags stay below 16.
func templateIndex(op driver.SendOp, flags driver.SendFlags) uint8 {
	return uint8(op)<<4 + uint8(flags)
}

func init() {
	for code, op := range operations {
		for flags := range driver.Inline {
			t := &templates[templateIndex(driver.SendOp(code), flags)]
			t.opcodeAndSize = uint64(op.opcode)<<opcodeShift | uint64(op.headers+1)
			t.flags = controlFlags(flags) << flagsShift
			t.done = op.done
			t.dataAt = uintptr(op.headers) * segmentSize
			if op.hasImm {
				t.immMask = math.MaxUint32
			}
		}
	}
}

// controlFlags turns the flags of a request into those of its control segment.
func controlFlags(flags driver.SendFlags) (control uint64) {
	if flags&driver.Fence != 0 {
		control |= controlFence
	}
	if flags&driver.Signaled != 0 {
		control |= controlSignaled
	}
	if flags&driver.Solicited != 0 {
		control |= controlSolicited
	}
	return control
}

// position returns the next WQE's block number and the QP number, in their places in a control segment.
func (q *SendQueue) position() uint64 {
	return uint64(uint16(q.next))<<blockShift | uint64(q.num<<qpNumShift)
}

// writeControl writes the control segment of a WQE. The immediate data is in network order already.
// For a WQE of another size than the template's, the caller adds the difference to position.
func (t *template) writeControl(control *segment, position uint64, imm uint32) {
	control.low = swap64(t.opcodeAndSize + position)
	control.high = t.flags | uint64(imm)<<immShift
}

// PostSend implements driver.Sender.
func (q *SendQueue) PostSend(list *driver.SendList) (int, error) {
	wrs := list.WRs
	room := q.depth - (q.posted - atomic.LoadUint32(&q.finished))
	if len(wrs) > int(room) {
		return q.postFirst(list, int(room))
	}

	// Step 1: the WQEs.
	simple := 0
	if wrs[0].NumSGE == 1 && wrs[0].Flags < driver.Inline && !q.datagram && q.fence == 0 {
		simple = q.writeSimple(wrs, list.SGEs)
	}
	if simple < len(wrs) {
		q.writeAny(wrs[simple:], list.SGEs[simple:])
	}

	// Step 2: the doorbell record.
	raceOrder()
	toDeviceBarrier()
	*q.record = swap32(q.next & 0xffff)

	// Step 3: the doorbell register, whose two halves are used in turn.
	register := unsafe.Add(q.register, q.registerHalf)
	q.registerHalf ^= q.registerSize
	offset := uintptr(q.last&q.mask) * blockSize
	control := (*segment)(unsafe.Add(q.ring, offset)).low
	segments := uint32(control >> 56)
	if len(wrs) == 1 && segments > 1 && segments*segmentSize <= q.registerSize && q.prefersBlueFlame(&wrs[0]) {
		copyToRegister(register, q.ring, offset, uintptr(q.mask)*blockSize+blockSize-1, uintptr(q.next-q.last))
	} else {
		writeRegister(register, control)
	}
	return len(wrs), nil
}

func (q *SendQueue) prefersBlueFlame(wr *driver.SendWR) bool {
	if q.blueFlame == BlueFlameInline {
		return wr.Flags&driver.Inline != 0 && wr.NumSGE > 0
	}
	return q.blueFlame == BlueFlameAlways
}

// postFirst posts the part of a list for which the queue has room.
func (q *SendQueue) postFirst(list *driver.SendList, room int) (int, error) {
	if room > 0 {
		_, _ = q.PostSend(&driver.SendList{WRs: list.WRs[:room], SGEs: list.SGEs}) // it fits
	}
	return room, syscall.ENOMEM
}

// writeSimple is the fast path of writeAny, for a connected QP. It stops at the end of the ring, or
// at the first request that is not a send, write or read of one buffer, or that is inline.
// It returns how many requests it has written.
func (q *SendQueue) writeSimple(wrs []driver.SendWR, sges []driver.SGE) int {
	index := q.next & q.mask
	count := min(len(wrs), len(sges), len(q.requests)-int(index))
	requests := q.request(index)
	wqes := unsafe.Add(q.ring, uintptr(index)*blockSize)
	// The size of the ring divides 65536, so the 16 bits of the block number do not overflow in the loop.
	position := q.position()
	posted := q.posted
	n := 0
	for ; n < count; n++ {
		wr := at(unsafe.SliceData(wrs), n)
		t := &templates[templateIndex(wr.Op, wr.Flags)]
		if wr.NumSGE != 1 || t.dataAt == 0 {
			break
		}
		posted++
		at(requests, n).set(wr.ID, posted, t.done)
		wqe := (*segment)(unsafe.Add(wqes, n*blockSize))
		t.writeControl(wqe, position, wr.Imm&t.immMask)
		wqe.after(1).setRemote(wr.Remote()) // for a send, the data segment overwrites this
		(*segment)(unsafe.Add(unsafe.Pointer(wqe), t.dataAt)).setData(at(unsafe.SliceData(sges), n))
		position += 1 << blockShift
	}
	q.posted = posted
	q.next += uint32(n)
	q.last = q.next - 1
	return n
}

func (r *request) set(id uint64, count uint32, op driver.CompletionOp) {
	r.id = id
	r.count = count
	r.op = op
}

// request returns what is known of the WQE that starts at a block. The index must lie in the ring.
func (q *SendQueue) request(index uint32) *request {
	return at(unsafe.SliceData(q.requests), int(index))
}

// segment returns a segment of the ring, counted from the last RESET.
func (q *SendQueue) segment(n uint32) *segment {
	return (*segment)(q.ring).after(n & (q.mask*segmentsPerBlock + segmentsPerBlock - 1))
}

// writeAny writes the WQEs of any requests. A WQE may wrap around the ring, but never inside a block.
func (q *SendQueue) writeAny(wrs []driver.SendWR, sges []driver.SGE) {
	for i := range wrs {
		wr := &wrs[i]
		t := &templates[templateIndex(wr.Op, wr.Flags&^driver.Inline)]
		imm := wr.Imm & t.immMask
		fence := q.fence
		q.fence = 0

		// Start and end count segments from the last RESET.
		start := q.next * segmentsPerBlock
		control := q.segment(start)
		end := start + 1
		switch {
		case q.datagram:
			control.setAddressVector(wr)
			end += 3
		case t.dataAt == 2*segmentSize:
			control.after(1).setRemote(wr.Remote())
			end++
		case t.dataAt == 0:
			end, imm = q.writeOtherHeaders(wr, start)
		}

		buffers := sges[:wr.NumSGE]
		sges = sges[len(buffers):]
		dataStart := end
		inlineLen := uint32(0)
		if wr.Flags&driver.Inline == 0 || len(buffers) == 0 {
			for j := range buffers {
				q.segment(end).setData(&buffers[j])
				end++
			}
		} else {
			for j := range buffers {
				inlineLen += buffers[j].Len
			}
			*(*uint32)(unsafe.Pointer(q.segment(end))) = swap32(inlineLen | inlineSegmentFlag)
			end += (inlineHeaderSize + inlineLen + segmentSize - 1) / segmentSize
		}

		size := end - start
		t.writeControl(control, q.position()+uint64(size)-uint64(uint8(t.opcodeAndSize)), imm)
		if fence != 0 && wr.Flags&driver.Fence == 0 {
			control.high |= uint64(fence) << flagsShift
		}
		q.posted++
		q.request(q.next&q.mask).set(wr.ID, q.posted, t.done)
		q.last = q.next
		q.next += (size + segmentsPerBlock - 1) / segmentsPerBlock

		// The copy comes last, so that few values must be kept in registers across its call.
		offset := dataStart*segmentSize + inlineHeaderSize
		for j := 0; inlineLen > 0 && j < len(buffers); j++ {
			q.copyInline(offset, &buffers[j])
			offset += buffers[j].Len
		}
	}
}

// setAddressVector writes a struct mlx5_wqe_datagram_seg into the three segments after a control segment.
func (s *segment) setAddressVector(wr *driver.SendWR) {
	_, qpNum, qkey := wr.Destination()
	from := (*[3]segment)(pointerTo(wr.AddressVector()))
	to := (*[3]segment)(unsafe.Pointer(s.after(1)))
	const secondHalf = 0xffffffff << 32
	to[0].low = from[0].low&secondHalf | uint64(swap32(qkey))
	to[0].high = from[0].high&secondHalf | uint64(swap32(qpNum|extendedVectorFlag))
	to[1], to[2] = from[1], from[2]
}

// copyInline copies a buffer into the ring, at an offset that is counted from the last RESET.
func (q *SendQueue) copyInline(offset uint32, sge *driver.SGE) {
	size := (q.mask + 1) * blockSize
	offset &= size - 1
	from := pointerTo(uintptr(sge.Addr))
	length := sge.Len
	beforeEnd := size - offset
	if length > beforeEnd {
		copyBytes(q.ring, unsafe.Add(from, beforeEnd), length-beforeEnd)
		length = beforeEnd
	}
	copyBytes(unsafe.Add(q.ring, offset), from, length)
}

// writeOtherHeaders writes what follows the control segment of an atomic, a send with invalidate
// or a bind or local invalidate. It returns the segment after those headers, and the value for the
// control segment's field of immediate data, which these requests use for a key.
func (q *SendQueue) writeOtherHeaders(wr *driver.SendWR, start uint32) (end, imm uint32) {
	switch wr.Op {
	case driver.OpSendInvalidate:
		return start + 1, swap32(wr.Imm)
	case driver.OpLocalInvalidate:
		q.fence = controlSmallFence
		return q.writeInvalidate(start), swap32(wr.Imm)
	case driver.OpBind:
		q.fence = controlSmallFence
		former, _ := wr.BindKeys()
		return q.writeBind(wr, start), swap32(former)
	}
	addr, rkey, compareOrAdd, swap := wr.Atomic()
	q.segment(start+1).setRemote(addr, rkey)
	if wr.Op == driver.OpCompareSwap {
		q.segment(start+2).set(swap, compareOrAdd)
	} else {
		q.segment(start+2).set(compareOrAdd, 0)
	}
	return start + 3, 0
}
