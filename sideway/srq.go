package sideway

import (
	"cmp"
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
)

// SRQBuilder describes a shared receive queue. It is a value: each setter returns a
// changed copy, and a wrong value is reported by Build.
type SRQBuilder struct {
	pd     *PD
	maxWR  int
	maxSGE int
	direct directChoice
	bad    problems
}

// SRQBuilder starts a shared receive queue of 64 receives, with one buffer each.
func (pd *PD) SRQBuilder() SRQBuilder { return SRQBuilder{pd: pd} }

// MaxWR sets how many receives may be posted at once.
func (b SRQBuilder) MaxWR(n int) SRQBuilder {
	b.maxWR = n
	b.bad = b.bad.atLeast("MaxWR", n, 1)
	return b
}

// MaxSGE sets how many buffers one receive may scatter to.
func (b SRQBuilder) MaxSGE(n int) SRQBuilder {
	b.maxSGE = n
	b.bad = b.bad.atLeast("MaxSGE", n, 1)
	return b
}

// Direct chooses the SRQ's data path, as CQBuilder.Direct does. The receive CQs of its QPs need the same.
func (b SRQBuilder) Direct(on bool) SRQBuilder {
	b.direct = chooseDirect(on)
	return b
}

// Build makes the SRQ, or reports every problem with the builder.
func (b SRQBuilder) Build() (*SRQ, error) {
	const op = "create SRQ"
	pd := b.pd
	if pd == nil {
		return nil, refusef(op, "the builder has no PD; start from PD.SRQBuilder")
	}
	if err := pd.object().enter(op); err != nil {
		return nil, err
	}
	defer pd.obj.leave()
	dev := pd.dev
	limits := &dev.attrs.Limits
	if limits.MaxSRQ <= 0 {
		return nil, refuse(op, dev.lacks("shared receive queues"))
	}
	cfg := driver.SRQConfig{MaxWR: cmp.Or(b.maxWR, min(defaultDepth, limits.MaxSRQWR)), MaxSGE: cmp.Or(b.maxSGE, 1)}
	bad := b.bad.atMost("MaxWR", cfg.MaxWR, limits.MaxSRQWR, dev).atMost("MaxSGE", cfg.MaxSGE, limits.MaxSRQSGE, dev)
	if len(bad) > 0 {
		return nil, refuse(op, bad)
	}
	direct, err := b.direct.resolve(dev)
	if err != nil {
		return nil, refuse(op, err)
	}

	srq := &SRQ{}
	cfg.OnEvent = func(event driver.EventType) { dev.events.push(Event{Type: EventType(event), SRQ: srq}) }
	drv, err := pd.drv.CreateSRQ(cfg)
	if err != nil {
		return nil, dev.failed(op, err, fmt.Sprintf("MaxWR %d, MaxSGE %d", cfg.MaxWR, cfg.MaxSGE), lockedMemoryHints("the queue's memory"))
	}
	granted, err := drv.Query()
	if err != nil {
		_ = drv.Close() // the query's error says more
		return nil, dev.failed("query SRQ", err, "", nil)
	}
	srq.drv = drv
	srq.depth = depth{asked: cfg.MaxWR, granted: granted.MaxWR}
	srq.queue = recvQueue{receiver: drv, workQueue: workQueue{pd: pd, ready: true, depth: granted.MaxWR, maxSGE: granted.MaxSGE}}
	if direct {
		if err := srq.takeOverRing(); err != nil {
			_ = drv.Close() // closing an SRQ that was never used cannot fail
			return nil, refuse(op, noDirectPath(dev, err))
		}
	}
	if dev.quirks.FreesSlotsEarly {
		srq.queue.countSlots()
	}
	pd.obj.adopt(&srq.obj, kindSRQ, drv, srq.destroy)
	return srq, nil
}

// SRQ is a shared receive queue: one pool of receives for many QPs. Each completion goes
// to the receive CQ of the QP that the message came in on. All its methods may be called
// concurrently.
type SRQ struct {
	queue recvQueue
	drv   driver.SRQ
	ring  *mlx5.SRQ // set on the direct path
	obj   object

	// depthMu is held by Resize, and by whoever relies on the depth. It is taken before the
	// queue's lock and the CQs'.
	depthMu sync.RWMutex
	depth   depth
}

// SRQAttributes are the sizes that an SRQ was granted, and its limit.
type SRQAttributes struct {
	MaxWR  int
	MaxSGE int
	Limit  int // 0 when not set, or once its event has fired
}

// RecvBatch returns a new batch of receives for this queue.
func (s *SRQ) RecvBatch() *RecvBatch { return s.queue.newBatch(0) }

// SetLimit asks for one EventSRQLimitReached, when fewer than n receives are left. 0 cancels it.
func (s *SRQ) SetLimit(n int) error {
	const op = "set SRQ limit"
	if err := s.object().enter(op); err != nil {
		return err
	}
	defer s.obj.leave()
	s.depthMu.RLock()
	defer s.depthMu.RUnlock()
	if n < 0 || n > s.depth.granted {
		return refusef(op, "the limit is %d, but must be from 0 to the SRQ's MaxWR, %d", n, s.depth.granted)
	}
	if err := s.drv.SetLimit(n); err != nil {
		return s.PD().dev.failed(op, err, fmt.Sprintf("limit %d", n), nil)
	}
	return nil
}

// Query returns the SRQ's sizes and limit.
func (s *SRQ) Query() (SRQAttributes, error) {
	const op = "query SRQ"
	if err := s.object().enter(op); err != nil {
		return SRQAttributes{}, err
	}
	defer s.obj.leave()
	s.depthMu.RLock()
	defer s.depthMu.RUnlock()
	attrs, err := s.drv.Query()
	if err != nil {
		return SRQAttributes{}, s.PD().dev.failed(op, err, "", nil)
	}
	attrs.MaxWR = s.depth.granted
	return SRQAttributes(attrs), nil
}

// Resize makes the SRQ hold exactly maxWR receives, and keeps those that are posted. It cannot go
// below their number or below the limit, and the receive CQs of its QPs must have room for the
// new size. The device needs Features.SRQResize, which ConnectX NICs lack.
func (s *SRQ) Resize(maxWR int) error {
	const op = "resize SRQ"
	if err := s.object().enter(op); err != nil {
		return err
	}
	defer s.obj.leave()
	dev := s.PD().dev
	if !dev.attrs.Features.SRQResize || s.ring != nil {
		return refuse(op, dev.lacks("way to resize an SRQ; build it with the largest MaxWR that it will need"))
	}
	bad := problems{}.atLeast("MaxWR", maxWR, 1).atMost("MaxWR", maxWR, dev.attrs.Limits.MaxSRQWR, dev)
	if len(bad) > 0 {
		return refuse(op, bad)
	}

	s.depthMu.Lock()
	defer s.depthMu.Unlock()
	// In the end the CQs count the depth that the SRQ has, whether that is the new one or the old.
	defer func() { s.countInCQs(s.depth) }()
	size := depth{asked: maxWR, granted: maxWR}
	if maxWR > s.depth.granted {
		for _, cq := range s.countInCQs(size) {
			if cq.fitReservations() != nil {
				return refusef(op, "with %d receives in the SRQ, the receive CQ of one of its QPs could overrun its %d entries; "+
					"resize that CQ first", maxWR, cq.Entries())
			}
		}
	}
	if err := s.resizeQueue(op, maxWR); err != nil {
		return err
	}
	s.depth = size
	return nil
}

// resizeQueue resizes the device's queue, while no receive can be posted.
func (s *SRQ) resizeQueue(op string, maxWR int) error {
	q := &s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.slots != nil && int(q.slots.inUse.Load()) > maxWR {
		return refusef(op, "%w: MaxWR is %d, but %d receives are posted or not yet polled", syscall.EINVAL, maxWR, q.slots.inUse.Load())
	}
	if err := s.drv.Resize(maxWR); err != nil {
		likely := hints{syscall.EINVAL: "more receives than that may be posted or not yet polled, or the SRQ's limit may be higher"}
		return q.pd.dev.failed(op, err, fmt.Sprintf("MaxWR %d", maxWR), likely)
	}
	q.depth = maxWR
	if q.slots != nil {
		q.slots.depth = int32(maxWR)
	}
	return nil
}

// PD returns the protection domain that the SRQ's buffers must be of.
func (s *SRQ) PD() *PD { return s.queue.pd }

// Raw returns the struct ibv_srq*, on the terms of Device.Raw.
func (s *SRQ) Raw() (unsafe.Pointer, error) { return s.object().raw() }

// Close frees the SRQ; receives still posted give no completion. It is refused while a
// QP uses the SRQ.
func (s *SRQ) Close() error { return s.object().close() }

func (s *SRQ) destroy() error {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	if err := s.PD().dev.closeDriver(kindSRQ, s.drv); err != nil {
		return err
	}
	s.queue.markClosed(kindSRQ)
	return nil
}
