//go:build amd64 || arm64

package mlx5

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// These tests play the NIC by hand, on rings in ordinary memory. They need neither cgo nor
// libmlx5, so they run for arm64 under qemu-user. The cgo core has the tests against libmlx5.

var be = binary.BigEndian

func startOf(p []byte) unsafe.Pointer { return unsafe.Pointer(&p[0]) }

// nic is the device's side of a CQ.
type nic struct {
	ring     []byte
	produced uint32
	record   [2]uint32
	uar      [64]byte
	// duringResize runs just before the former ring is ended.
	duringResize func()
}

func newRing(entries uint32) []byte {
	ring := make([]byte, entries*CQESize)
	InitRing(startOf(ring), entries)
	return ring
}

func newCQ(t *testing.T, entries uint32) (*CQ, *nic) {
	cq, n := &CQ{}, &nic{ring: newRing(entries), duringResize: func() {}}
	require.NoError(t, cq.TakeOver(n))
	return cq, n
}

func (n *nic) entries() uint32 { return uint32(len(n.ring) / CQESize) }

func (n *nic) TakeRing() (CQLayout, error) {
	return CQLayout{Ring: startOf(n.ring), Entries: n.entries(), EntrySize: CQESize, Record: &n.record, UAR: startOf(n.uar[:]), Num: 0x42}, nil
}

func (n *nic) SwitchRing(entries uint32, move func(unsafe.Pointer)) error {
	n.duringResize()
	n.complete(cqeResized, 0, 0)
	n.ring = newRing(entries)
	move(startOf(n.ring))
	return nil
}

// complete writes the next CQE, and returns it.
func (n *nic) complete(opcode uint8, qpNum, index uint32) []byte {
	e := n.ring[n.produced%n.entries()*CQESize:][:CQESize]
	clear(e)
	be.PutUint32(e[56:], qpNum)
	be.PutUint16(e[60:], uint16(index))
	e[63] = opcode<<4 | uint8(n.produced/n.entries()%2)
	n.produced++
	return e
}

// queues is the memory of a QP.
type queues struct {
	*QP
	send, recv []byte
	record     [2]uint32
	register   [512]byte
}

const testBlocks = 32

func newQueues(t *testing.T, cq *CQ, num qpstate.QPNum, blueFlame BlueFlame, srq *SRQ) *queues {
	q := &queues{send: make([]byte, testBlocks*blockSize), recv: make([]byte, 4*2*segmentSize)}
	layout := QPLayout{
		Send: Ring{startOf(q.send), testBlocks, blockSize}, Recv: Ring{startOf(q.recv), 4, 2 * segmentSize},
		Record: &q.record, Register: startOf(q.register[:]), RegisterSize: 256, BlueFlame: blueFlame,
	}
	var err error
	q.QP, err = NewQP(layout, num, qpstate.RC, qpstate.Capacity{MaxSendWR: 4, MaxRecvSGE: 2}, srq)
	require.NoError(t, err)
	cq.Add(q.QP)
	return q
}

func (q *queues) sendEmpty(t *testing.T, id uint64) (index uint32) {
	index = q.Send.next
	_, err := q.Send.PostSend(&driver.SendList{WRs: []driver.SendWR{{ID: id, Op: driver.OpSend, Flags: driver.Signaled}}})
	require.NoError(t, err)
	return index
}

func polledIDs(t *testing.T, cq *CQ) []uint64 {
	done := make([]driver.Completion, 64)
	n, err := cq.Poll(done)
	require.NoError(t, err)
	var ids []uint64
	for _, c := range done[:n] {
		ids = append(ids, c.ID)
	}
	require.True(t, cq.IsEmpty())
	return ids
}

// payload lies outside any stack, as registered memory does.
var payload = make([]byte, 400)

// wantedWrite encodes a signaled write with immediate data, field by field.
func wantedWrite(block uint32, wr *driver.SendWR, sge driver.SGE) []byte {
	addr, rkey := wr.Remote()
	data := be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, sge.Len), sge.LKey), sge.Addr)
	if wr.Flags&driver.Inline != 0 {
		data = append(be.AppendUint32(nil, 1<<31|sge.Len), payload[:sge.Len]...)
	}
	wqe := be.AppendUint32(nil, block&0xffff<<8|0x09)
	wqe = be.AppendUint32(wqe, 0x123456<<8|uint32(2+(len(data)+15)/16))
	wqe = be.AppendUint32(append(wqe, 0, 0, 0, 0x08), 0xfeedface)
	wqe = be.AppendUint32(be.AppendUint32(be.AppendUint64(wqe, addr), rkey), 0)
	return append(wqe, data...)
}

func TestLoneWritesReachRingRecordAndRegisterAcrossEveryWrap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for i := range payload {
		payload[i] = byte(random.Uint32())
	}
	for _, blueFlame := range []BlueFlame{BlueFlameNever, BlueFlameInline, BlueFlameAlways} {
		cq, device := newCQ(t, 8)
		q := newQueues(t, cq, 0x123456, blueFlame, nil)
		// The indices start just short of where 16, 24 and 32 bits overflow.
		block := uint32(1<<32 - 3*testBlocks)
		q.Send.next, q.Send.posted, q.Send.finished = block, block, block
		cq.consumed, device.produced = 1<<32-48, 1<<32-48
		for id := range uint64(500) {
			wr := driver.SendWR{ID: id, Op: driver.OpWriteImm, NumSGE: 1, Flags: driver.Signaled, Imm: driver.NetworkOrder(0xfeedface)}
			wr.SetRemote(random.Uint64(), random.Uint32())
			inline := random.IntN(2) == 0
			if inline {
				wr.Flags |= driver.Inline
			}
			sge := driver.SGE{Addr: uint64(uintptr(startOf(payload))), Len: 1 + random.Uint32N(400), LKey: random.Uint32()}
			clear(q.register[:])
			_, err := q.Send.PostSend(&driver.SendList{WRs: []driver.SendWR{wr}, SGEs: []driver.SGE{sge}})
			require.NoError(t, err)

			want := wantedWrite(block, &wr, sge)
			blocks := (len(want) + blockSize - 1) / blockSize
			written := bytes.Repeat(q.send, 2)[block%testBlocks*blockSize:][:blocks*blockSize]
			require.Equal(t, want, written[:len(want)])
			require.Equal(t, (block+uint32(blocks))&0xffff, swap32(q.record[1]))
			if blueFlame == BlueFlameNever || (blueFlame == BlueFlameInline && !inline) || len(want) > 256 {
				written = written[:8]
			}
			var register [512]byte
			copy(register[id%2*256:], written)
			require.Equal(t, register, q.register)

			require.Empty(t, polledIDs(t, cq))
			device.complete(cqeSent, 0x123456, block)
			require.Equal(t, []uint64{id}, polledIDs(t, cq))
			require.Equal(t, device.produced&0xffffff, swap32(device.record[0]))
			block += uint32(blocks)
		}
	}
}

func TestArmingNamesTheEventsSoFar(t *testing.T) {
	cq, device := newCQ(t, 8)
	cq.consumed = 0x7abcdef
	for events := range uint32(6) {
		solicited := events % 2
		require.NoError(t, cq.Arm(solicited == 1))
		want := be.AppendUint32(nil, events%4<<28|solicited<<24|0xabcdef)
		require.Equal(t, be.Uint32(want), swap32(device.record[1]))
		require.Equal(t, be.AppendUint32(want, 0x42), device.uar[0x20:0x28])
		cq.Notified()
	}
}

func TestPurgeAndResizeKeepTheOtherCompletionsInOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	cq, device := newCQ(t, 16)
	stays, goes := newQueues(t, cq, 1, BlueFlameNever, nil), newQueues(t, cq, 2, BlueFlameNever, nil)
	for round := range uint64(300) {
		var want []uint64
		addOne := func() {
			id := 100*round + uint64(len(want))
			device.complete(cqeSent, 1, stays.sendEmpty(t, id))
			want = append(want, id)
		}
		for range random.IntN(4) {
			if random.IntN(2) == 0 {
				device.complete(cqeSent, 2, goes.sendEmpty(t, 99))
			}
			addOne()
		}
		device.duringResize = addOne
		require.NoError(t, cq.Resize(15<<random.IntN(3)))
		require.Equal(t, int(device.entries())-1, cq.Entries())
		cq.Purge(goes.QP)
		goes.Reset()
		require.Equal(t, want, polledIDs(t, cq))
		require.Equal(t, device.produced, swap32(device.record[0]))
	}
	for id := range uint64(4) {
		device.complete(cqeSent, 1, stays.sendEmpty(t, id))
	}
	require.Equal(t, syscall.EINVAL, cq.Resize(3))
	require.Len(t, polledIDs(t, cq), 4)
}

// A process may be stopped or starved for longer than the deadline.
func TestResizePastItsDeadlineKeepsTheCompletions(t *testing.T) {
	cq, device := newCQ(t, 8)
	q := newQueues(t, cq, 1, BlueFlameNever, nil)
	for id := range uint64(3) {
		device.complete(cqeSent, 1, q.sendEmpty(t, id))
	}
	passed := time.Now().Add(-time.Second)
	require.NoError(t, device.SwitchRing(16, func(start unsafe.Pointer) {
		require.NoError(t, cq.moveTo(cqRing{start, 15}, passed))
	}))
	require.Equal(t, []uint64{0, 1, 2}, polledIDs(t, cq))

	// This time the NIC never ends the former ring.
	require.Equal(t, syscall.EIO, cq.moveTo(cqRing{startOf(newRing(8)), 7}, passed))
}

func TestNumberOfADestroyedQPMayComeBackBeforeItIsRemoved(t *testing.T) {
	cq, device := newCQ(t, 8)
	former := newQueues(t, cq, 7, BlueFlameNever, nil)
	device.complete(cqeSent, 7, former.sendEmpty(t, 1))
	next := newQueues(t, cq, 7, BlueFlameNever, nil)
	device.complete(cqeSent, 7, next.sendEmpty(t, 2))
	cq.Remove(former.QP)
	require.Equal(t, []uint64{2}, polledIDs(t, cq))
}

func TestCQEThatCannotBeReadIsAnErrorAndNeverAGuess(t *testing.T) {
	cq, device := newCQ(t, 8)
	q := newQueues(t, cq, 7, BlueFlameNever, nil)
	for _, write := range []func(){
		func() { device.complete(cqeSent, 8, 0) },               // of another QP
		func() { device.complete(cqeReceived, 7, 0)[63] |= 4 },  // with the message inside
		func() { device.complete(cqeReceived, 7, 0)[63] |= 12 }, // compressed
		func() { device.complete(12, 7, 0) },                    // a signature error
	} {
		device.complete(cqeSent, 7, q.sendEmpty(t, 1))
		write()
		done := make([]driver.Completion, 4)
		n, err := cq.Poll(done)
		require.Equal(t, []any{1, nil}, []any{n, err})
		_, err = cq.Poll(done)
		require.Equal(t, syscall.EIO, err)
		require.True(t, cq.IsEmpty())
	}
}

func TestSRQGetsItsEntriesBackFromPollPurgeAndPageFault(t *testing.T) {
	const entries, stride = 4, 32
	ring, record := make([]byte, entries*stride), uint32(0)
	for i := range entries - 1 {
		be.PutUint16(ring[i*stride+2:], uint16(i+1))
	}
	srq := NewSRQ(SRQLayout{Start: startOf(ring), Stride: stride, Tail: entries - 1, Record: &record})
	cq, device := newCQ(t, 8)
	newQueues(t, cq, 1, BlueFlameNever, srq)
	closing := newQueues(t, cq, 2, BlueFlameNever, srq)

	// The NIC follows the links. Each receive's buffer lies at the address that is its id.
	head, taken := uint32(0), uint32(0)
	take := func() (index uint32, addr uint64) {
		require.Less(t, taken, swap32(record))
		index, taken = head, taken+1
		head = uint32(be.Uint16(ring[index*stride+2:]))
		return index, be.Uint64(ring[index*stride+24:])
	}
	for id := uint64(0); id < 60; id += 3 {
		list := &driver.RecvList{}
		for i := range uint64(entries) {
			list.WRs = append(list.WRs, driver.RecvWR{ID: id + i, NumSGE: 1})
			list.SGEs = append(list.SGEs, driver.SGE{Addr: id + i, Len: 1})
		}
		posted, err := srq.PostRecv(list)
		require.Equal(t, []any{entries - 1, syscall.ENOMEM}, []any{posted, err})

		faulted, _ := take()
		purged, _ := take()
		polled, addr := take()
		require.Equal(t, id+2, addr)
		device.complete(cqeReceived, 1, polled)
		device.complete(cqeReceived, 2, purged)
		fault := device.complete(cqeRecvFailed, 1, faulted)
		fault[54], fault[55] = 0x93, 0x22
		cq.Purge(closing.QP)
		require.Equal(t, []uint64{id + 2}, polledIDs(t, cq))

		again, addr := take()
		require.Equal(t, id, addr)
		device.complete(cqeReceived, 1, again)
		require.Equal(t, []uint64{id}, polledIDs(t, cq))
	}
}
