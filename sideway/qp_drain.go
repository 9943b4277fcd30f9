package sideway

import (
	"context"
	"errors"
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file drains a QP: it moves the QP to ERR, and waits until every posted request has completed.
// There are two ways to know that.
//
//   - By marker, on most devices. Drain posts one more request of its own to each queue. Queues
//     complete in order, so once that marker is flushed, so is everything before it.
//   - By count, where a request that is posted in ERR is refused or may never complete. Such a QP
//     counts its slots (slots.go), and Drain waits until all are free.
//
// Either way Drain polls the CQs itself. The completions that it finds wait in the CQ's backlog for the
// caller, who never sees a marker (poll.go). No lock is held while it waits, so each round checks
// that the QP has not been closed or reset.

const opDrain = "drain QP"

// WaitPaused waits until a QP in SQD has finished the sends that it had begun. Only then
// may it be changed, or return to RTS.
func (qp *QP) WaitPaused(ctx context.Context) error {
	return pollUntil(ctx, func() (bool, error) {
		attrs, err := qp.Query()
		if err == nil && attrs.State != qpstate.SQD {
			err = refusef("wait for the pause", "QP %d is in %v, not in SQD", qp.num, attrs.State)
		}
		return !attrs.Draining, err
	})
}

// Drain takes the QP to ERR, and returns once the device can touch none of its posted
// buffers. Each request has then completed, and its completion, most often StatusFlushed,
// can be polled as usual. Receives on an SRQ are the SRQ's, and stay posted.
//
// If Drain fails, the promise does not hold; Close always keeps it.
func (qp *QP) Drain(ctx context.Context) error { return qp.handle().drain(ctx) }

func (h handle) drain(ctx context.Context) error {
	qp := h.qp
	epoch, err := h.moveToErr()
	if err != nil {
		return err
	}
	if epoch.port == 0 {
		return nil // a QP gets its port on leaving RESET, and before that nothing can be posted
	}
	if drainsByCount(&qp.pd.dev.quirks) && !qp.send.slots.stopped.Load() {
		return h.drainByCount(ctx)
	}
	if qp.mayHaveSends() {
		if err := h.drainSends(ctx, epoch.port); err != nil {
			return err
		}
	}
	if qp.srq != nil {
		return nil
	}
	recvs := h.recvBatch()
	recvs.minLen = 0 // nothing will land in the marker
	return h.drainQueue(ctx, qp.recvCQ, func(marker uint64) error {
		recvs.Recv(marker, Buffer{})
		return recvs.Post()
	})
}

// drainsByCount reports whether a marker that is posted in ERR may never complete.
func drainsByCount(quirks *driver.Quirks) bool {
	return quirks.RefusesPostInErr || quirks.MayNotFlushPostInErr
}

// mayHaveSends reports whether the QP can have taken a send. Most devices take them in ERR
// even on a QP that never reached RTS.
func (qp *QP) mayHaveSends() bool {
	qp.send.lock()
	defer qp.send.mu.Unlock()
	return !qp.send.refusesSendsInErr()
}

// moveToErr moves the QP to ERR, unless it is in RESET or ERR. It fails if the QP has been closed
// or reset since h was made.
func (h handle) moveToErr() (qpEpoch, error) {
	qp := h.qp
	if err := h.lock(opDrain); err != nil {
		return qpEpoch{}, err
	}
	defer qp.unlock()
	switch {
	case qp.state == qpstate.Reset:
		return qpEpoch{}, nil
	case qp.state == qpstate.Err && !qp.pd.dev.quirks.NeedsRepeatedErr:
		return qp.epoch, nil
	}
	return qp.epoch, qp.modify(qpstate.NewQueuePairAttribute().State(qpstate.Err))
}

// unsignaledFlushTime is how long drainByCount waits for the flush of unsignaled requests at the
// end of a queue. One that had finished before the move to ERR gives no completion, so nothing
// but time tells it from one whose flush is on its way.
const unsignaledFlushTime = 50 * time.Millisecond

func (h handle) drainByCount(ctx context.Context) error {
	qp := h.qp
	var signaledDone time.Time // when all but the unsignaled sends at the end had completed
	return pollUntil(ctx, func() (bool, error) {
		if _, err := h.moveToErr(); err != nil {
			return false, err
		}
		failure := errors.Join(qp.sendCQ.pollIntoBacklog(), qp.recvCQ.pollIntoBacklog())
		sends, unsignaled := qp.sendsInUse()
		if sends > unsignaled || (qp.srq == nil && qp.recv.slots.inUse.Load() > 0) {
			return false, failure
		}
		if signaledDone.IsZero() {
			signaledDone = time.Now()
		}
		return sends == 0 || time.Since(signaledDone) >= unsignaledFlushTime, nil
	})
}

// sendsInUse returns how many sends hold a slot on a QP that counts them, and how many of those
// follow the last signaled one.
func (qp *QP) sendsInUse() (sends, unsignaled int) {
	qp.send.lock()
	defer qp.send.mu.Unlock()
	return int(qp.send.slots.inUse()), qp.send.unsignaled
}

// awaitSends waits until the signaled sends of a QP that counts its slots have completed. It gives up
// when the context ends or the CQ fails, and at once if Raw has turned the count off.
func (qp *QP) awaitSends(ctx context.Context) {
	_ = pollUntil(ctx, func() (bool, error) {
		sends, unsignaled := qp.sendsInUse()
		if sends <= unsignaled || qp.send.slots.stopped.Load() {
			return true, nil
		}
		return false, qp.sendCQ.pollIntoBacklog()
	})
}

// drainSends drains the send queue by a marker. On UD that needs an address, though it is never sent.
func (h handle) drainSends(ctx context.Context, port uint8) error {
	var sends Batch
	h.initBatch(&sends.sendBatch)
	add := func(marker uint64) { sends.Send(marker, Buffer{}) }
	if h.qp.transport == qpstate.UD {
		self, err := h.qp.pd.selfAH(port)
		if err != nil {
			return refusef(opDrain, "a UD queue pair needs an address to be drained; close it instead: %w", err)
		}
		defer self.Close()
		add = func(marker uint64) { sends.SendTo(marker, Buffer{}, Destination{AH: self, QPNum: h.qp.num}) }
	}
	return h.drainQueue(ctx, h.qp.sendCQ, func(marker uint64) error {
		add(marker)
		return sends.Post()
	})
}

// drainQueue posts a marker as soon as the queue has room for it, and waits for its completion.
func (h handle) drainQueue(ctx context.Context, cq *CQ, post func(marker uint64) error) error {
	marker := cq.expectMarker(h.qp)
	posted := false
	defer func() {
		if !posted {
			cq.forgetMarker(marker)
		}
	}()
	return pollUntil(ctx, func() (bool, error) {
		if !posted {
			err := post(marker)
			posted = err == nil
			if !posted && !errors.Is(err, ErrQueueFull) {
				return false, err
			}
		}
		// Soft-RoCE flushes only when told to move to ERR. This also notices a Close or RESET.
		if _, err := h.moveToErr(); err != nil {
			return false, err
		}
		failure := cq.pollIntoBacklog()
		if !cq.awaitsMarker(marker) {
			return true, nil
		}
		return false, failure
	})
}

// selfAH makes an address handle that leads to the port itself. It works even if the port is down.
func (pd *PD) selfAH(port uint8) (*AH, error) {
	var addr ah.Address
	err := pd.dev.withPort(port, func(p *portFacts) error {
		self, err := p.localAddress(nil)
		if err == nil {
			addr, err = self.pathTo(p, self.QPAddress, &ConnectOptions{})
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return pd.createAH(addr, func(_ *Device, addr ah.Address) (ah.Address, error) { return addr, nil })
}
