package soft

// This file posts work requests. It refuses what a provider would refuse, and leaves the rest to
// the requester and the responder.

import (
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func (q *qp) PostSend(list *driver.SendList) (posted int, err error) {
	if err := q.dev.beginCall(CallPostSend); err != nil {
		return 0, err
	}
	sq := &q.sq
	sq.mu.Lock()
	ignored := false
	state := q.state()
	if state != qpstate.RTS {
		if err := q.sendError(state); err != nil {
			sq.mu.Unlock()
			return 0, err
		}
		ignored = state == qpstate.Err && sq.wqes.len == 0 && q.neverCompletes(sq.slots, &sq.flushing)
	}
	free := q.capacity.MaxSendWR - int(sq.slots.used.Load())
	sges := list.SGEs
	for ; posted < len(list.WRs); posted++ {
		wr := &list.WRs[posted]
		if posted == free {
			err = syscall.ENOMEM
			break
		}
		if !within(int(wr.NumSGE), 0, min(q.capacity.MaxSendSGE, len(sges))) || !q.enqueue(wr, sges[:wr.NumSGE]) {
			err = syscall.EINVAL
			break
		}
		sges = sges[wr.NumSGE:]
	}
	sq.slots.used.Add(int32(posted))
	if ignored {
		sq.wqes.len -= posted
	} else if q.tracker != nil {
		q.trackSends(posted)
	}
	q.processSendsAndUnlock()
	return posted, err
}

// sendError returns the error, if any, with which the provider refuses sends in a state other than RTS.
func (q *qp) sendError(state qpstate.State) error {
	switch {
	case q.dev.nic.fullUntilRTS && !q.reachedRTS:
		return syscall.ENOMEM
	case state == qpstate.Reset, state == qpstate.Init, state == qpstate.RTR, q.refusesInErr():
		return syscall.EINVAL
	}
	return nil
}

func (q *qp) refusesInErr() bool {
	return q.providerState == qpstate.Err && q.dev.nic.postInErr == refusedInErr
}

// neverCompletes reports whether a request that is now posted to a queue in ERR will keep its slot and never
// complete. flushing says whether the queue's last request was flushed.
func (q *qp) neverCompletes(queue *slots, flushing *bool) bool {
	if q.dev.nic.postInErr != flushedIfIdle {
		return q.dev.nic.postInErr == neverFlushed
	}
	if queue.used.Load() == 0 {
		*flushing = q.providerState == qpstate.Err // the provider asks for another flush if it knows the state
	}
	return !*flushing
}

func (q *qp) PostSendAndPoll(list *driver.SendList, done []driver.Completion) (posted, polled int, err error) {
	posted, err = q.PostSend(list)
	if err == nil {
		polled, err = q.sendCQ.Poll(done)
	}
	return posted, polled, err
}

// enqueue copies a request to the send queue, unless a provider would refuse it.
func (q *qp) enqueue(wr *driver.SendWR, sges []driver.SGE) bool {
	w := q.sq.wqes.push()
	w.SendWR = *wr
	w.progress = progress{}
	w.set(sges)
	if !q.prepare(w) {
		q.sq.wqes.len--
		return false
	}
	return true
}

// prepare reports whether a provider would take a request. It also copies the inline data and looks up the
// address handle, since both may be gone once the post has returned.
func (q *qp) prepare(w *sendWQE) bool {
	nic := q.dev.nic
	switch {
	case !supports(q.transport, w.Op),
		isAtomic(w.Op) && (w.total != atomicSize || !q.dev.features.Atomics),
		w.Op == driver.OpRead && w.count > q.dev.limits.MaxReadSGE,
		isLocal(w.Op) && w.count != 0,
		isPlacement(w.Op) && (w.count != 0 || !q.dev.postsPlacement(w.Op)),
		nic.iwarp && (hasImm(w.Op) || isLocal(w.Op)),
		w.Op == driver.OpBind && nic.maxBind > 0 && w.Bind.Len > nic.maxBind,
		nic.onlySignaled && w.Flags&^driver.Inline != driver.Signaled:
		return false
	}
	if isReadOrAtomic(w.Op) || nic.ignoresInline {
		w.Flags &^= driver.Inline
	}
	if w.Flags&driver.Inline != 0 {
		if w.total > uint64(q.capacity.MaxInlineData) {
			return false
		}
		if w.inline == nil {
			w.inline = make([]byte, q.capacity.MaxInlineData)
		}
		if q.pd.hasChosenAddresses.Load() {
			w.toRegionAddresses(q.pd)
		}
		if !w.gather(q.pd, w.inline[:w.total]) {
			return false
		}
	}
	if q.transport == qpstate.UD {
		handle, _, _ := w.Destination()
		w.to = addressHandles.get(uint32(handle))
	}
	return true
}

func (q *qp) PostRecv(list *driver.RecvList) (int, error) {
	if err := q.dev.beginCall(CallPostRecv); err != nil {
		return 0, err
	}
	q.rq.mu.Lock()
	state := q.state()
	if state == qpstate.Reset || q.srq != nil || q.refusesInErr() {
		q.rq.mu.Unlock()
		return 0, syscall.EINVAL
	}
	ignored := state == qpstate.Err && q.neverCompletes(q.rq.posted.slots, &q.rq.flushing)
	posted, err := q.rq.posted.post(list)
	if ignored {
		q.rq.posted.wqes.len -= posted
	}
	if state != qpstate.Err || ignored {
		q.rq.mu.Unlock()
		return posted, err
	}
	var deferred deferredWork
	q.flushReceives(&deferred)
	q.rq.mu.Unlock()
	deferred.run()
	return posted, err
}
