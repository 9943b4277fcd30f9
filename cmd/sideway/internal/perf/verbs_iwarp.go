package perf

// A bandwidth test on iWARP needs two things that InfiniBand and RoCE do in hardware.
//
// Flow control. iWARP has no RNR retry: a send that finds no receive ends the connection. So the
// sender may have only RxDepth messages outstanding, and the receiver returns credits as it posts
// new receives. A credit is an empty send, and stands for creditSize receives. Credits need receives
// too. The sender keeps maxCredits of them posted, which is as many as its messages can earn.
//
// Proof of delivery. A send or write completes as soon as TCP has its bytes. So a round ends with an
// empty read on each QP, which the peer answers only after it has placed everything before it.

import (
	"context"
	"math"

	"github.com/rdma/rdma/sideway"
)

// creditsPerWindow is about how many credits the receiver sends for one full receive queue.
const creditsPerWindow = 4

// chooseCreditSize returns how many receives one credit stands for, or 0 if the test needs no credits.
func (v *verbsTest) chooseCreditSize() int {
	if !v.onIWARP() || v.op != Send || v.plan.Test.Latency {
		return 0
	}
	return max(v.plan.RxDepth/creditsPerWindow, 1)
}

// maxCredits returns how many credits can be on their way to the sender at once.
func (v *verbsTest) maxCredits() int {
	if v.creditSize == 0 {
		return 0
	}
	return v.plan.RxDepth / v.creditSize
}

// firstWindow returns how many requests a new QP may post before it needs a credit.
func (v *verbsTest) firstWindow() int64 {
	if v.creditSize == 0 {
		return math.MaxInt64
	}
	return int64(v.plan.RxDepth)
}

// sendCredits sends the credits that are due and fit in the send queue. Every receive that
// q.uncredited counts must have been posted.
func (v *verbsTest) sendCredits(q *queuePair) error {
	for q.uncredited >= v.creditSize && q.creditsInFlight < v.maxCredits() {
		q.uncredited -= v.creditSize
		q.creditsInFlight++
		q.sends.Send(creditID|q.tag, sideway.Buffer{})
	}
	return q.sends.Post()
}

// creditSent handles the completion of a credit, which makes room for another.
func (v *verbsTest) creditSent(id uint64) error {
	q := &v.qps[(id&^creditID)>>countBits]
	q.creditsInFlight--
	return v.sendCredits(q)
}

// creditReceived replaces the receive that a credit has used, and posts the requests that it allows.
func (v *verbsTest) creditReceived(q *queuePair, slot int) error {
	v.addReceive(q, slot)
	if err := v.postReceives(q); err != nil {
		return err
	}
	q.window += int64(v.creditSize)
	return v.refill(q)
}

// confirmDelivery waits until the peer has placed the data of all requests, which have completed.
func (v *verbsTest) confirmDelivery(ctx context.Context) error {
	if !v.onIWARP() || v.op == Read {
		return nil
	}
	for i := range v.qps {
		v.qps[i].sends.Read(confirmationID, sideway.Buffer{}, sideway.RemoteBuffer{})
		if err := v.qps[i].sends.Post(); err != nil {
			return err
		}
	}
	for pending := len(v.qps); pending > 0; {
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			if done[i].ID == confirmationID {
				pending--
			} else if err := v.handleOther(done, i); err != nil {
				return err
			}
		}
	}
	return nil
}
