package perf

// In a bandwidth test the initiator keeps every send queue full (sendAll). Only sends need work from
// the responder, which posts a new receive for each one that is used (receiveAll).

import (
	"context"
	"math"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// sendAll keeps every send queue full until the round is over and all its requests have completed.
func (v *verbsTest) sendAll(ctx context.Context, m *meter) (roundCounts, error) {
	m.start()
	for i := range v.qps {
		v.qps[i].limit = m.count
		if err := v.refill(&v.qps[i]); err != nil {
			return roundCounts{}, err
		}
	}
	var messages int64
	busy := len(v.qps)
	ending := false
	for busy > 0 {
		done, err := v.poller.poll(ctx)
		if err != nil {
			return roundCounts{}, err
		}
		if len(done) == 0 {
			continue
		}
		if !ending && m.timeUp.Load() {
			if ctx.Err() != nil {
				return roundCounts{}, context.Cause(ctx)
			}
			ending = true
			busy = v.endRound()
		}
		for i := range done {
			if done[i].Opcode() == sideway.OpRecv || done[i].ID&creditID != 0 {
				if err := v.handleOther(done, i); err != nil {
					return roundCounts{}, err
				}
				continue
			}
			q, ended := v.recordSend(done[i].ID)
			messages += ended
			if q.completed == q.limit {
				busy--
			} else if err := v.refill(q); err != nil {
				return roundCounts{}, err
			}
		}
		m.done.Store(messages)
	}
	if err := v.confirmDelivery(ctx); err != nil {
		return roundCounts{}, err
	}
	m.stop()
	sent := roundCounts{Messages: messages, FewestPerQP: math.MaxInt64}
	for i := range v.qps {
		sent.FewestPerQP = min(sent.FewestPerQP, v.qps[i].completed)
	}
	return sent, nil
}

// endRound makes every QP stop posting, and returns how many still have a completion to come. The
// last request of a QP must be signaled, so a QP whose last one was not posts one more.
func (v *verbsTest) endRound() (busy int) {
	for i := range v.qps {
		q := &v.qps[i]
		q.limit = q.posted + min(q.unsignaled, 1)
		if q.completed < q.limit {
			busy++
		}
	}
	return busy
}

// refill posts lists of requests for as long as they fit in the send queue.
//
// One request in signalEvery is signaled, and so is the last of the round. The last of a list is
// signaled too if the next list would not fit behind the unsignaled ones, since nothing would then
// ever free the queue.
func (v *verbsTest) refill(q *queuePair) error {
	list := int64(v.plan.PostList)
	stop := min(q.limit, q.window)
	for {
		end := min(q.posted+list, stop)
		if end == q.posted || end-q.completed > v.depth {
			return nil
		}
		for q.posted < end {
			// A run ends with the list, or at the next request that is due to be signaled.
			run := min(end-q.posted, v.signalEvery-q.unsignaled)
			if run > 1 {
				v.addUnsignaled(q, run-1)
			}
			pending := q.unsignaled + 1
			v.addRequest(q, pending == v.signalEvery || q.posted+1 == q.limit || pending+list > v.depth)
		}
		if err := q.sends.Post(); err != nil {
			return err
		}
	}
}

// receiveAll takes the peer's sends, and returns how many never came.
func (v *verbsTest) receiveAll(ctx context.Context, peer *peerMessage) (lost int64, err error) {
	if err := v.receiveUpTo(peer.waiting, math.MaxInt64); !errors.Is(err, errPeerDone) {
		return 0, err
	}

	// The peer has said how many it sent, and some may still be on their way.
	sent := peer.Counts.Messages
	reliable := v.plan.Transport == qpstate.RC
	timeLimit := unreliableWait
	if reliable {
		timeLimit = v.Timeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	if err := v.receiveUpTo(ctx, sent); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return 0, err
	}
	if reliable && v.received != sent {
		return 0, errors.Errorf("the %s sent %d messages, but %d arrived; suspect the device or its driver", v.peer, sent, v.received)
	}
	return max(sent-v.received, 0), nil
}

// receiveUpTo handles completions until limit messages have been received in this round.
func (v *verbsTest) receiveUpTo(ctx context.Context, limit int64) error {
	for v.received < limit {
		if ctx.Err() != nil { // poll checks only when the CQ is empty, which it may never be
			return context.Cause(ctx)
		}
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			if err := v.handleOther(done, i); err != nil {
				return err
			}
		}
	}
	return nil
}

// handleOther handles done[i], which is not the completion of one of our own timed requests. It is a
// message from the peer, or on iWARP a credit that was sent or received.
func (v *verbsTest) handleOther(done []sideway.Completion, i int) error {
	c := &done[i]
	if c.Opcode() != sideway.OpRecv {
		return v.creditSent(c.ID)
	}
	q := &v.qps[c.ID>>v.shift]
	if v.creditSize != 0 && c.Len() == 0 {
		return v.creditReceived(q, int(c.ID))
	}
	if err := v.recordReceive(q, c); err != nil {
		return err
	}
	v.received++
	q.uncredited++

	// The new receives for consecutive completions of one QP are posted in one call, at the last.
	if i+1 < len(done) && done[i+1].QPNum() == c.QPNum() && done[i+1].Opcode() == sideway.OpRecv {
		return nil
	}
	return v.postReceives(q)
}

// postReceives posts the receives in a QP's batch, and on iWARP tells the peer of them.
func (v *verbsTest) postReceives(q *queuePair) error {
	if err := q.receives.Post(); err != nil || v.creditSize == 0 {
		return err
	}
	return v.sendCredits(q)
}

// recordReceive checks a received message, and puts a new receive for its slot in the QP's batch.
func (v *verbsTest) recordReceive(q *queuePair, c *sideway.Completion) error {
	if c.Len() != v.header+v.size {
		return errors.Errorf("a message of %d bytes arrived, where the plan says %d", c.Len()-v.header, v.size)
	}
	v.filled[c.ID] = true
	v.addReceive(q, int(c.ID))
	return nil
}
