package mlx5

import (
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
	finished uint32 // written by the poll

	num      uint32
	last     uint32 // the block of the last WQE
	fence    uint8  // what the next WQE needs, unless it has a fence of its own
	datagram bool

	blueFlame    BlueFlame
	record       *uint32
	register     unsafe.Pointer
	registerSize uint32
	registerHalf uint32 // the offset of the half that is next
}

// request is what the poll must know of a posted request.
type request struct {
	id    uint64
	count uint32 // the value of posted with it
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

// reset follows a move to RESET, at which libmlx5 clears the doorbell record.
func (q *SendQueue) reset() { q.next, q.posted, q.finished = 0, 0, 0 }

// operation is how a kind of request is encoded.
type operation struct {
	opcode uint8
	// headers is the number of segments before the data, for the kinds that writeSimple takes.
	headers uint8
	immMask uint32 // all ones if the descriptor's immediate data counts
	done    driver.CompletionOp
	_       uint32 // makes the size a power of two
}

const allBits = ^uint32(0)

var operations = [16]operation{
	driver.OpWrite:           {opcode: opcodeWrite, headers: 2, done: driver.DoneWrite},
	driver.OpWriteImm:        {opcode: opcodeWriteImm, headers: 2, immMask: allBits, done: driver.DoneWrite},
	driver.OpSend:            {opcode: opcodeSend, headers: 1, done: driver.DoneSend},
	driver.OpSendImm:         {opcode: opcodeSendImm, headers: 1, immMask: allBits, done: driver.DoneSend},
	driver.OpRead:            {opcode: opcodeRead, headers: 2, done: driver.DoneRead},
	driver.OpSendInvalidate:  {opcode: opcodeSendInvalidate, done: driver.DoneSend},
	driver.OpCompareSwap:     {opcode: opcodeCompareSwap, done: driver.DoneCompareSwap},
	driver.OpFetchAdd:        {opcode: opcodeFetchAdd, done: driver.DoneFetchAdd},
	driver.OpBind:            {opcode: opcodeUMR, done: driver.DoneBind},
	driver.OpLocalInvalidate: {opcode: opcodeUMR, done: driver.DoneLocalInvalidate},
}

// controlFlags maps the flags of a request, but for Inline, to those of its control segment.
var controlFlags = [8]uint8{
	driver.Fence:                                      controlFence,
	driver.Signaled:                                   controlSignaled,
	driver.Signaled | driver.Fence:                    controlSignaled | controlFence,
	driver.Solicited:                                  controlSolicited,
	driver.Solicited | driver.Fence:                   controlSolicited | controlFence,
	driver.Solicited | driver.Signaled:                controlSolicited | controlSignaled,
	driver.Solicited | driver.Signaled | driver.Fence: controlSolicited | controlSignaled | controlFence,
}

// setControl makes it a struct mlx5_wqe_ctrl_seg, for a WQE at that block and of so many segments.
// The immediate data is in network order already.
func (s *segment) setControl(block uint32, opcode uint8, qpNum, segments uint32, flags uint8, imm uint32) {
	s.low = swap64(uint64(uint16(block))<<40 | uint64(opcode)<<32 | uint64(qpNum<<8|segments))
	s.high = uint64(flags)<<24 | uint64(imm)<<32
}

// PostSend implements driver.Sender.
func (q *SendQueue) PostSend(list *driver.SendList) (int, error) {
	wrs := list.WRs
	if room := q.depth - (q.posted - atomic.LoadUint32(&q.finished)); len(wrs) > int(room) {
		return q.postFirst(list, int(room))
	}
	simple := 0
	if wrs[0].NumSGE == 1 && wrs[0].Flags < driver.Inline && !q.datagram && q.fence == 0 {
		simple = q.writeSimple(wrs, list.SGEs)
	}
	if simple < len(wrs) {
		q.writeAll(wrs[simple:], list.SGEs[simple:])
	}

	raceOrder()
	toDeviceBarrier()
	*q.record = swap32(q.next & 0xffff)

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

// template is the part of a simple WQE that depends only on the request's operation and flags.
// A request is simple if it is a send, write or read of one buffer that is not inline.
type template struct {
	control segment // without the index, the QP number and the immediate data
	immMask uint32
	done    driver.CompletionOp
	dataAt  uintptr // the offset of the data segment; 0 if the request is not simple
}

// templateIndex is below 256 for every request.
func templateIndex(op driver.SendOp, flags driver.SendFlags) uint8 {
	return uint8(op)<<4 + uint8(flags)
}

var templates [256]template

func init() {
	for code, op := range operations {
		for flags, control := range controlFlags {
			t := &templates[templateIndex(driver.SendOp(code), driver.SendFlags(flags))]
			t.control.setControl(0, op.opcode, 0, uint32(op.headers)+1, control, 0)
			t.immMask, t.done, t.dataAt = op.immMask, op.done, uintptr(op.headers)*segmentSize
		}
	}
}

// writeSimple is the fast path of writeAll, for a connected QP. It takes simple requests, each
// of which fills one block, up to the end of the ring. It returns how many it took.
func (q *SendQueue) writeSimple(wrs []driver.SendWR, sges []driver.SGE) int {
	index := q.next & q.mask
	count := min(len(wrs), len(sges), len(q.requests)-int(index))
	requests, wqes := q.request(index), unsafe.Add(q.ring, uintptr(index)*blockSize)
	// The size of the ring divides 65536, so the 16 bits of the index do not overflow here.
	indexAndQP := uint64(uint16(q.next))<<40 | uint64(q.num<<8)
	posted := q.posted
	n := 0
	for ; n < count; n++ {
		wr := at(unsafe.SliceData(wrs), n)
		t := &templates[templateIndex(wr.Op, wr.Flags)]
		if wr.NumSGE != 1 || t.dataAt == 0 {
			break
		}
		posted++
		r := at(requests, n)
		r.id, r.count, r.op = wr.ID, posted, t.done
		wqe := (*segment)(unsafe.Add(wqes, n*blockSize))
		wqe.low = t.control.low | swap64(indexAndQP)
		wqe.high = t.control.high | uint64(wr.Imm&t.immMask)<<32
		wqe.after(1).setRemote(wr.Remote()) // a send's data takes its place
		(*segment)(unsafe.Add(unsafe.Pointer(wqe), t.dataAt)).setData(at(unsafe.SliceData(sges), n))
		indexAndQP += 1 << 40
	}
	q.posted = posted
	q.next += uint32(n)
	q.last = q.next - 1
	return n
}

// request returns the entry for an index that has been masked.
func (q *SendQueue) request(index uint32) *request {
	return at(unsafe.SliceData(q.requests), int(index))
}

// segment returns a segment of the ring, counted from the last RESET.
func (q *SendQueue) segment(n uint32) *segment {
	return (*segment)(q.ring).after(n & (q.mask*segmentsPerBlock + segmentsPerBlock - 1))
}

// writeAll writes the WQEs of any requests. A WQE may wrap around the ring, but never inside a block.
func (q *SendQueue) writeAll(wrs []driver.SendWR, sges []driver.SGE) {
	for i := range wrs {
		wr := &wrs[i]
		op := &operations[wr.Op&15]
		flags, imm := controlFlags[wr.Flags&7], wr.Imm&op.immMask
		if flags&controlFence == 0 {
			flags |= q.fence
		}
		q.fence = 0

		start := q.next * segmentsPerBlock
		control := q.segment(start)
		end := start + 1
		switch {
		case q.datagram:
			control.setAddressVector(wr)
			end += 3
		case op.headers == 2:
			control.after(1).setRemote(wr.Remote())
			end++
		case op.headers == 1:
		default:
			end, imm = q.writeRareHeaders(wr, start)
		}

		own := sges[:wr.NumSGE]
		sges = sges[len(own):]
		dataAt, inlineLen := end, uint32(0)
		if wr.Flags&driver.Inline == 0 || len(own) == 0 {
			for j := range own {
				q.segment(end).setData(&own[j])
				end++
			}
		} else {
			for j := range own {
				inlineLen += own[j].Len
			}
			*(*uint32)(unsafe.Pointer(q.segment(end))) = swap32(inlineLen | inlineSegmentFlag)
			end += (inlineHeaderSize + inlineLen + segmentSize - 1) / segmentSize
		}

		control.setControl(q.next, op.opcode, q.num, end-start, flags, imm)
		q.posted++
		r := q.request(q.next & q.mask)
		r.id, r.count, r.op = wr.ID, q.posted, op.done
		q.last = q.next
		q.next += (end - start + segmentsPerBlock - 1) / segmentsPerBlock

		// The copy comes last, so that few values must be kept across its call.
		offset := dataAt*segmentSize + inlineHeaderSize
		for j := 0; inlineLen > 0 && j < len(own); j++ {
			q.copyInline(offset, &own[j])
			offset += own[j].Len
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
	from, length := pointerTo(uintptr(sge.Addr)), sge.Len
	if beforeEnd := size - offset; length > beforeEnd {
		copyBytes(q.ring, unsafe.Add(from, beforeEnd), length-beforeEnd)
		length = beforeEnd
	}
	copyBytes(unsafe.Add(q.ring, offset), from, length)
}

// writeRareHeaders writes what follows the control segment of an atomic, a send with invalidate
// or a window's request. It returns the segment after that, and the control segment's last field.
func (q *SendQueue) writeRareHeaders(wr *driver.SendWR, start uint32) (end, imm uint32) {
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
