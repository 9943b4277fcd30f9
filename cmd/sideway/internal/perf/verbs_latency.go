package perf

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
)

const (
	// latencySignalEvery is how many sends of a latency test share one completion, which is needed only to free
	// the send queue.
	latencySignalEvery = 16
	// loadsPerPoll is how often write_lat reads the memory that the peer writes, between two polls of the CQ.
	loadsPerPoll = 64
)

// writeCounter lets write_lat see each write arrive, though a write gives the receiver no completion.
// The last byte of each message counts the messages, from 1 to 255 and round again.
type writeCounter struct{ sent, seen byte }

func nextCount(count byte) byte { return count%255 + 1 }

// postOne posts one message.
func (v *verbsTest) postOne() error {
	q := &v.qps[0]
	if v.op == Write {
		v.writeCounter.sent = nextCount(v.writeCounter.sent)
		v.source.Bytes()[v.size-1] = v.writeCounter.sent
	}
	signaled := q.unsignaled+1 == min(latencySignalEvery, v.signalEvery) || v.plan.Test.isReadOrAtomic() || v.warmingUp
	v.addRequest(q, signaled)
	return q.sends.Post()
}

// awaitPeer returns when the peer's message or answer has come, and the send queue has room.
func (v *verbsTest) awaitPeer(ctx context.Context) error {
	q := &v.qps[0]
	// The receive that the last message used is posted again only now, so that it did not delay our send.
	if q.receives.Len() > 0 {
		if err := q.receives.Post(); err != nil {
			return err
		}
	}
	arrived := false
	for !arrived || q.posted-q.completed == v.depth {
		if v.op == Write && !arrived && v.peerHasWritten() {
			arrived = true
			continue
		}
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			if done[i].Opcode() != sideway.OpRecv {
				v.recordSend(done[i].ID)
				arrived = arrived || v.plan.Test.isReadOrAtomic()
				continue
			}
			if err := v.recordReceive(q, &done[i]); err != nil {
				return err
			}
			arrived = true
		}
	}
	if v.plan.RxDepth == 1 { // no other receive is posted, so this one cannot wait until after our send
		return q.receives.Post()
	}
	return nil
}

// peerHasWritten watches briefly for the counter of the peer's next write. The loads are atomic so that the
// compiler keeps each of them. They read the aligned word that holds the counter, which lies in the slot
// since that is padded to a cache line.
func (v *verbsTest) peerHasWritten() bool {
	at := v.slots[0].Offset() + v.size - 1
	want := nextCount(v.writeCounter.seen)
	word := (*uint32)(unsafe.Pointer(&v.mr.Bytes()[at&^3]))
	for range loadsPerPoll {
		now := atomic.LoadUint32(word)
		if (*[4]byte)(unsafe.Pointer(&now))[at&3] == want {
			v.writeCounter.seen = want
			return true
		}
	}
	return false
}

// echo answers each message, until the peer has finished the round.
func (v *verbsTest) echo(ctx context.Context, peer *peerMessage) error {
	err := v.answerAll(peer.waiting)
	if !errors.Is(err, errPeerDone) {
		return err
	}
	return v.awaitSignaled(ctx)
}

// answerAll answers each message, until the context ends.
func (v *verbsTest) answerAll(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := v.awaitPeer(ctx); err != nil {
			return err
		}
		if err := v.postOne(); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// awaitSignaled waits until the signaled answers have completed. In the warm-up that is all of them,
// since their buffer is the device's until then, and is about to be filled for the timed round.
func (v *verbsTest) awaitSignaled(ctx context.Context) error {
	q := &v.qps[0]
	for q.completed < q.posted-q.unsignaled {
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			if done[i].Opcode() != sideway.OpRecv {
				v.recordSend(done[i].ID)
			}
		}
	}
	return nil
}
