package soft

import (
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func (q *qp) PostSend(list *driver.SendList) (posted int, err error) {
	if err := q.dev.enter(CallPostSend); err != nil {
		return 0, err
	}
	sq := &q.sq
	sq.mu.Lock()
	if state := q.state(); state == qpstate.Reset || state == qpstate.Init || state == qpstate.RTR {
		sq.mu.Unlock()
		return 0, syscall.EINVAL
	}
	free, sges := q.capacity.MaxSendWR-int(sq.slots.used.Load()), list.SGEs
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
	q.pumpAndUnlock()
	return posted, err
}

func (q *qp) PostSendAndPoll(list *driver.SendList, done []driver.Completion) (posted, polled int, err error) {
	if posted, err = q.PostSend(list); err == nil {
		polled, err = q.sendCQ.Poll(done)
	}
	return posted, polled, err
}

// enqueue copies a request to the send queue, unless a provider would refuse it.
func (q *qp) enqueue(wr *driver.SendWR, sges []driver.SGE) bool {
	w := q.sq.wqes.push()
	w.SendWR, w.progress = *wr, progress{}
	w.set(sges)
	if !q.prepare(w) {
		q.sq.wqes.len--
		return false
	}
	return true
}

// prepare takes what a request may not refer to later: inline data and its address handle.
func (q *qp) prepare(w *sendWQE) bool {
	switch {
	case !supports(q.transport, w.Op),
		isAtomic(w.Op) && (w.total != atomicSize || !q.dev.features.Atomics),
		w.Op == driver.OpRead && w.count > q.dev.limits.MaxReadSGE,
		isLocal(w.Op) && w.count != 0:
		return false
	}
	if fetches(w.Op) {
		w.Flags &^= driver.Inline
	}
	if w.Flags&driver.Inline != 0 {
		if w.total > uint64(q.capacity.MaxInlineData) {
			return false
		}
		if w.inline == nil {
			w.inline = make([]byte, q.capacity.MaxInlineData)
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
	if err := q.dev.enter(CallPostRecv); err != nil {
		return 0, err
	}
	q.rq.mu.Lock()
	state := q.state()
	if state == qpstate.Reset || q.srq != nil {
		q.rq.mu.Unlock()
		return 0, syscall.EINVAL
	}
	posted, err := q.rq.posted.post(list)
	if state != qpstate.Err {
		q.rq.mu.Unlock()
		return posted, err
	}
	var after aftermath
	q.flushReceives(&after)
	q.rq.mu.Unlock()
	after.run()
	return posted, err
}
