package sideway

import (
	"context"
	"errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
)

const opDrain = "drain QP"

// WaitPaused waits until a QP in SQD has finished the sends that it had begun. Only then
// may it be changed, or return to RTS. Soft-RoCE in Linux 6.12 may not report the end of the
// pause until another send is posted, so give ctx a deadline.
func (qp *QP) WaitPaused(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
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
func (qp *QP) Drain(ctx context.Context) error {
	h := qp.handle()
	life, err := h.flush()
	if err != nil || life.port == 0 {
		return err // in RESET, nothing is posted
	}
	// Queues complete in order, so a marker that has come out of one proves it empty.
	// ERR takes sends, so even a QP that never reached RTS may have some.
	if err := h.drainSends(ctx, life.port); err != nil {
		return err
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

// flush moves the QP to ERR, unless it is in RESET or has been there since h was made.
func (h handle) flush() (life, error) {
	qp := h.qp
	if err := h.lock(opDrain); err != nil {
		return life{}, err
	}
	defer qp.unlock()
	if qp.state == qpstate.Reset {
		return life{}, nil
	}
	return qp.life, qp.modify(qpstate.NewQueuePairAttribute().State(qpstate.Err))
}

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

func (h handle) drainQueue(ctx context.Context, cq *CQ, post func(marker uint64) error) error {
	marker, posted := cq.expectMarker(h.qp), false
	defer func() {
		if !posted {
			cq.forgetMarker(marker)
		}
	}()
	if cq.dev.quirks.FreesSlotsEarly {
		cq.fitMarkers()
		if _, err := cq.sweep(marker); err != nil {
			return err
		}
	}
	return until(ctx, func() (bool, error) {
		if !posted {
			err := post(marker)
			if posted = err == nil; !posted && !errors.Is(err, ErrQueueFull) {
				return false, err
			}
		}
		// Soft-RoCE flushes only when told to move to ERR. This also notices a Close or RESET.
		if _, err := h.flush(); err != nil {
			return false, err
		}
		return cq.sweep(marker)
	})
}

func (qp *QP) forgetMarkers() {
	qp.sendCQ.forgetMarkersOf(qp)
	qp.recvCQ.forgetMarkersOf(qp)
}

// selfAH makes a handle that leads to the port itself, whatever state that is in.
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
