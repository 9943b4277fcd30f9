package perf

import (
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// The low 48 bits of a request's id count the requests that its QP has posted, this one included. So
// one completion tells how many unsignaled requests have ended too. The next 14 bits hold the index
// of the QP. The top two mark the requests that only iWARP needs, which are not timed messages.
const (
	countBits = 48
	countMask = 1<<countBits - 1

	confirmationID = 1 << 62
	creditID       = 1 << 63
)

// opcode is the kind of request that a test posts.
type opcode uint8

const (
	opWrite opcode = iota
	opSend
	opSendTo
	opRead
	opFetchAdd
	opCompareSwap
)

func (p *Plan) opcode() opcode {
	op := p.Test.Operation
	switch {
	case op == Write:
		return opWrite
	case op == Read:
		return opRead
	case op == Atomic && p.CompareSwap:
		return opCompareSwap
	case op == Atomic:
		return opFetchAdd
	case p.Transport == qpstate.UD:
		return opSendTo
	}
	return opSend
}

// requestBuffers is the memory that one request names. All of these are worked out before the clock starts.
type requestBuffers struct {
	local  sideway.Buffer
	remote sideway.RemoteBuffer
}

// buffersOf returns the buffers of a request that uses a slot. peer is all of the peer's memory, which is
// laid out like ours.
func (v *verbsTest) buffersOf(slot sideway.Buffer, peer sideway.RemoteBuffer) requestBuffers {
	switch {
	case v.op == Read:
		return requestBuffers{slot, peer.Range(v.source.Offset(), v.size)}
	case v.op == Atomic && !v.plan.Bidirectional:
		// Each atomic returns its old value into a slot of its own. That is not possible in a
		// bidirectional test, where the peer's atomics count in our slots.
		return requestBuffers{slot, peer.Range(slot.Offset(), v.size)}
	}
	return requestBuffers{v.source, peer.Range(slot.Offset(), v.size)}
}

// addRequest puts a QP's next request in its batch.
func (v *verbsTest) addRequest(q *queuePair, signaled bool) {
	n := q.posted
	t := &q.buffers[int(n)&(len(q.buffers)-1)]
	id := q.tag | uint64(n+1)&countMask
	q.posted++
	q.unsignaled++
	var request sideway.Request
	switch v.opcode {
	case opWrite:
		request = q.sends.Write(id, t.local, t.remote)
	case opSend:
		request = q.sends.Send(id, t.local)
	case opSendTo:
		request = q.sends.SendTo(id, t.local, q.peer)
	case opRead:
		request = q.sends.Read(id, t.local, t.remote)
	case opFetchAdd:
		request = q.sends.FetchAdd(id, t.local, t.remote, 1)
	case opCompareSwap:
		earlier := uint64(n >> v.shift) // how often this slot has been swapped
		request = q.sends.CompareSwap(id, t.local, t.remote, earlier, earlier+1)
	}
	if v.inline {
		request.Inline()
	}
	if signaled {
		q.unsignaled = 0
	} else {
		request.Unsignaled()
	}
}

// addUnsignaled is addRequest for count unsignaled requests. Most of a post list comes through here, so the
// usual opcodes have loops that do nothing else.
func (v *verbsTest) addUnsignaled(q *queuePair, count int64) {
	batch := q.sends
	buffers := q.buffers
	first := int(q.posted)
	end := int(q.posted + count)
	switch {
	case v.opcode == opWrite && !v.inline:
		for n := first; n != end; n++ {
			t := &buffers[n&(len(buffers)-1)]
			batch.Write(0, t.local, t.remote).Unsignaled()
		}
	case v.opcode == opRead:
		for n := first; n != end; n++ {
			t := &buffers[n&(len(buffers)-1)]
			batch.Read(0, t.local, t.remote).Unsignaled()
		}
	case v.opcode == opSend && !v.inline:
		for range count {
			batch.Send(0, v.source).Unsignaled()
		}
	default:
		for range count {
			v.addRequest(q, false)
		}
		return
	}
	q.posted += count
	q.unsignaled += count
}

// recordSend records a completion of the send queue. It returns the QP, and how many requests have ended
// with it.
func (v *verbsTest) recordSend(id uint64) (*queuePair, int64) {
	q := &v.qps[id>>countBits]
	ended := int64((id - uint64(q.completed)) & countMask)
	q.completed += ended
	return q, ended
}
