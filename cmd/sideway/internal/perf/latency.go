package perf

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/sideway"
)

const (
	// latencySignal is how many sends of a latency test share a completion, which only frees the queue.
	latencySignal = 16
	// glances is how often a side looks at memory between two polls.
	glances = 64
)

// beacon is the last byte of a write, which counts the writes so that the peer sees each arrive.
type beacon struct{ sent, seen byte }

func next(count byte) byte { return count%255 + 1 }

// serve posts one message.
func (v *verbs) serve() error {
	l := &v.lanes[0]
	if v.op == Write {
		v.beacon.sent = next(v.beacon.sent)
		v.source.Bytes()[v.size-1] = v.beacon.sent
	}
	v.add(l, l.unsignaled+1 == min(latencySignal, v.signalEvery) || v.plan.Test.fetches())
	return l.sends.Post()
}

// await returns when the peer's message or answer has come, and the send queue has room.
func (v *verbs) await(ctx context.Context) error {
	l := &v.lanes[0]
	// The receive that the last message used up is replaced only now, behind our own send.
	if l.receives.Len() > 0 {
		if err := l.receives.Post(); err != nil {
			return err
		}
	}
	for come := false; !come || l.posted-l.completed == v.depth; {
		if v.op == Write && !come && v.written() {
			come = true
			continue
		}
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			if done[i].Opcode() != sideway.OpRecv {
				v.complete(done[i].ID)
				come = come || v.plan.Test.fetches()
				continue
			}
			if _, err := v.accept(&done[i]); err != nil {
				return err
			}
			come = true
		}
	}
	if v.plan.RxDepth == 1 { // with no other receive, the peer's next message could beat it
		return l.receives.Post()
	}
	return nil
}

// written watches for the peer's next write, for a moment. The loads are atomic so that
// each reaches memory; a slot is padded to a cache line, so the word lies within it.
func (v *verbs) written() bool {
	at, want := v.slots[0].Offset()+v.size-1, next(v.beacon.seen)
	word := (*uint32)(unsafe.Pointer(&v.mr.Bytes()[at&^3]))
	for range glances {
		if now := atomic.LoadUint32(word); (*[4]byte)(unsafe.Pointer(&now))[at&3] == want {
			v.beacon.seen = want
			return true
		}
	}
	return false
}

// echo answers each message, until the context ends.
func (v *verbs) echo(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := v.await(ctx); err != nil {
			return err
		}
		if err := v.serve(); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}
