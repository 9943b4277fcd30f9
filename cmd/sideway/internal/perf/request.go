package perf

import (
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// The id of a signaled request holds its lane, and below that how many the lane had posted with it.
const (
	countBits = 48
	countMask = 1<<countBits - 1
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
	switch op := p.Test.Operation; {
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

// turn is the memory that one request names. They are worked out before the clock starts.
type turn struct {
	local  sideway.Buffer
	remote sideway.RemoteBuffer
}

// turnOf returns the turn of a slot, given all of the peer's memory, which is laid out like ours.
func (v *verbs) turnOf(slot sideway.Buffer, peer sideway.RemoteBuffer) turn {
	switch {
	case v.op == Read:
		return turn{slot, peer.Range(v.source.Offset(), v.size)}
	case v.op == Atomic && !v.plan.Bidirectional: // where our slots would be the peer's counters
		return turn{slot, peer.Range(slot.Offset(), v.size)}
	}
	return turn{v.source, peer.Range(slot.Offset(), v.size)}
}

// add puts a lane's next request in its batch.
func (v *verbs) add(l *lane, signaled bool) {
	n := l.posted
	t := &l.turns[int(n)&(len(l.turns)-1)]
	id := l.tag | uint64(n+1)&countMask
	l.posted++
	l.unsignaled++
	var request sideway.Request
	switch v.opcode {
	case opWrite:
		request = l.sends.Write(id, t.local, t.remote)
	case opSend:
		request = l.sends.Send(id, t.local)
	case opSendTo:
		request = l.sends.SendTo(id, t.local, l.peer)
	case opRead:
		request = l.sends.Read(id, t.local, t.remote)
	case opFetchAdd:
		request = l.sends.FetchAdd(id, t.local, t.remote, 1)
	case opCompareSwap:
		earlier := uint64(n >> v.shift) // swaps of this slot
		request = l.sends.CompareSwap(id, t.local, t.remote, earlier, earlier+1)
	}
	if v.inline {
		request.Inline()
	}
	if signaled {
		l.unsignaled = 0
	} else {
		request.Unsignaled()
	}
}

// addUnsignaled is add for count requests. Most of a post list comes through here, so the usual
// kinds have loops that do nothing else.
func (v *verbs) addUnsignaled(l *lane, count int64) {
	batch, turns := l.sends, l.turns
	first, end := int(l.posted), int(l.posted+count)
	switch {
	case v.opcode == opWrite && !v.inline:
		for n := first; n != end; n++ {
			t := &turns[n&(len(turns)-1)]
			batch.Write(0, t.local, t.remote).Unsignaled()
		}
	case v.opcode == opRead:
		for n := first; n != end; n++ {
			t := &turns[n&(len(turns)-1)]
			batch.Read(0, t.local, t.remote).Unsignaled()
		}
	case v.opcode == opSend && !v.inline:
		for range count {
			batch.Send(0, v.source).Unsignaled()
		}
	default:
		for range count {
			v.add(l, false)
		}
		return
	}
	l.posted += count
	l.unsignaled += count
}

// complete books a send's completion, and returns its lane and how many requests it ends.
func (v *verbs) complete(id uint64) (*lane, int64) {
	l := &v.lanes[id>>countBits]
	ended := int64((id - uint64(l.completed)) & countMask)
	l.completed += ended
	return l, ended
}
