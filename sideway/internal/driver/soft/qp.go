package soft

// This file makes, modifies, queries and closes QPs.
//
// A QP has two locks: sq.mu for its requester, and rq.mu for its responder. A goroutine that needs
// both takes sq.mu first. A requester holds its own sq.mu while it takes the rq.mu of its peer.

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type qp struct {
	object
	pd        *pd
	node      *node
	num       uint32
	transport qpstate.Transport
	capacity  qpstate.Capacity
	sendCQ    *cq
	recvCQ    *cq
	srq       *srq
	onEvent   func(driver.EventType)
	// tracker is nil unless the device is strict.
	tracker *bufferTracker

	// current is the state. It is written under rq.mu, because the responder can move the QP to ERR without
	// sq.mu.
	current atomic.Uint32
	// windows counts the memory windows that are bound to the QP.
	windows atomic.Int32

	connection *cmID // on iWARP, the id that the QP is tied to; guarded by rq.mu
	// shownForErr is the state that a Chelsio QP reports once its connection has been closed, or
	// else RESET. It is guarded by rq.mu.
	shownForErr qpstate.State

	// These are written under both locks.
	attr   qpstate.Attributes // its state and PSNs are not kept up to date
	port   *port
	route  route // UD uses only its P_Key
	closed bool
	// providerState is the state as a provider knows it, which is that of the last modify or query.
	providerState qpstate.State
	reachedRTS    bool // since the last RESET
	wasReset      bool // a modify has moved it to RESET

	_  cacheLine
	sq requester
	_  cacheLine
	rq responder
	_  cacheLine
}

func (p *pd) CreateQP(config driver.QPConfig) (driver.QP, error) {
	d := p.dev
	size := config.Capacity
	if err := d.beginCall(CallCreateQP); err != nil {
		return nil, err
	}
	if !slices.Contains(d.nic.transports, config.Transport) {
		return nil, syscall.EOPNOTSUPP
	}
	q := &qp{object: p.object, pd: p, node: p.node, transport: config.Transport, onEvent: config.OnEvent}
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*srq)
	if q.srq != nil {
		size.MaxRecvWR = 0
		size.MaxRecvSGE = 0
	}
	if q.sendCQ == nil || q.recvCQ == nil || !d.validCapacity(size) {
		return nil, syscall.EINVAL
	}
	grant := d.nic.grantQP
	if grant != nil {
		var fits bool
		size, fits = grant(q.transport, size)
		if !fits {
			return nil, syscall.EINVAL
		}
	}
	q.capacity = size
	if p.strict != nil {
		q.tracker = &bufferTracker{strictMode: p.strict}
	}
	q.sq.attempt = rand.Uint32()
	q.reset()
	if d.nic.iwarp {
		q.setState(qpstate.Init)
	}

	d.mu.Lock()
	full := len(d.qps) >= d.limits.MaxQP
	if !full {
		d.qps[q] = struct{}{}
	}
	d.mu.Unlock()
	q.lock() // packets find the QP as soon as it has a number, and must wait until it is ready
	defer q.unlock()
	if full || !q.node.assignNumber(q) {
		d.dropQP(q)
		return nil, syscall.ENOMEM
	}
	return q, nil
}

func (d *Device) validCapacity(size qpstate.Capacity) bool {
	return within(size.MaxSendWR, 0, d.limits.MaxWR) && within(size.MaxRecvWR, 0, d.limits.MaxWR) &&
		within(size.MaxSendSGE, 0, d.limits.MaxSGE) && within(size.MaxRecvSGE, 0, d.limits.MaxSGE) &&
		within(size.MaxInlineData, 0, d.maxInline)
}

func (d *Device) dropQP(q *qp) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.qps, q)
}

func (q *qp) Close() error {
	if err := q.dev.beginCall(CallClose); err != nil {
		return err
	}
	if q.windows.Load() > 0 && !q.dev.nic.closesUnderWindows || groups.has(q) {
		return syscall.EBUSY
	}
	q.lock()
	q.dropConnection()
	q.dropCompletions()
	q.reset()
	q.closed = true
	q.unlock()
	qps.remove(q.num)
	q.dev.dropQP(q)
	return nil
}

func (q *qp) Num() qpstate.QPNum         { return qpstate.QPNum(q.num) }
func (q *qp) Capacity() qpstate.Capacity { return q.capacity }

func (q *qp) state() qpstate.State         { return qpstate.State(q.current.Load()) }
func (q *qp) setState(state qpstate.State) { q.current.Store(uint32(state)) }

func (q *qp) lock() {
	q.sq.mu.Lock()
	q.rq.mu.Lock()
}

func (q *qp) unlock() {
	q.rq.mu.Unlock()
	q.sq.mu.Unlock()
}

func (q *qp) Query() (qpstate.Attributes, error) {
	if err := q.dev.beginCall(CallQueryQP); err != nil {
		return qpstate.Attributes{}, err
	}
	if q.dev.nic.noQPQuery {
		return qpstate.Attributes{}, syscall.EOPNOTSUPP
	}
	q.lock()
	q.providerState = q.state()
	attr := q.attr
	attr.State = q.state()
	if q.shownForErr != qpstate.Reset {
		attr.State = q.shownForErr
	}
	attr.CurrentState = q.state()
	attr.Draining = q.sq.draining && q.state() == qpstate.SQD
	attr.SQPSN = qpstate.PSN(q.sq.psn)
	attr.RQPSN = qpstate.PSN(q.rq.psn)
	attr.Capacity = q.capacity
	q.rq.mu.Unlock()
	q.processSendsAndUnlock() // so that a caller who sees ERR finds the sends flushed
	if q.dev.nic.iwarp {
		return q.dev.iwarpAttributes(attr), nil
	}
	return attr, nil
}

func (q *qp) QueryState() (qpstate.State, error) {
	attr, err := q.Query()
	return attr.State, err
}

func (q *qp) Modify(attr *qpstate.Attributes, mask qpstate.Mask) error {
	if err := q.dev.beginCall(CallModifyQP); err != nil {
		return err
	}
	if mask.Has(qpstate.MaskState) && attr.State == qpstate.Err {
		q.node.drainLinks() // otherwise requests that the peer has acknowledged would be flushed
	}
	q.lock()
	err := q.modify(attr, mask)
	if err == nil && mask.Has(qpstate.MaskState) {
		q.providerState = attr.State
	}
	q.rq.mu.Unlock()
	q.processSendsAndUnlock()
	return err
}

func (q *qp) modify(attr *qpstate.Attributes, mask qpstate.Mask) error {
	from := q.state()
	to := from
	if mask.Has(qpstate.MaskState) {
		to = attr.State
	}
	if q.dev.nic.iwarp && to != qpstate.Err {
		return q.modifyIWARP(to)
	}
	if q.shownForErr == qpstate.SQD {
		return syscall.EINVAL
	}
	q.shownForErr = qpstate.Reset
	leaving := to == qpstate.Err || to == qpstate.Reset
	if qpstate.Check(q.transport, from, to, mask) != nil ||
		mask.Has(qpstate.MaskCurrentState) && attr.CurrentState != from ||
		from == qpstate.SQD && q.sq.draining && !leaving ||
		to == qpstate.SQD && q.dev.nic.noSQD ||
		to == qpstate.Init && q.wasReset && q.dev.nic.noInitAfterReset {
		return syscall.EINVAL
	}
	switch to {
	case qpstate.Reset:
		if from == qpstate.Err {
			q.flushSends()
		}
		q.dropCompletions()
		q.reset()
		q.wasReset = true
	case qpstate.Err:
		q.enterError(&q.sq.deferred)
		if q.tracker != nil {
			q.tracker.releaseAll()
		}
	default:
		if err := q.apply(attr, mask); err != nil {
			return err
		}
		if from == qpstate.RTS && to == qpstate.SQD {
			q.sq.draining = true
			q.attr.SQDAsyncNotify = mask.Has(qpstate.MaskSQDAsyncNotify) && attr.SQDAsyncNotify
		}
		q.setState(to)
		q.reachedRTS = q.reachedRTS || to == qpstate.RTS
	}
	return nil
}

// apply sets the attributes in mask, or none if the device refuses one.
func (q *qp) apply(attr *qpstate.Attributes, mask qpstate.Mask) error {
	next := q.attr.Merge(*attr, mask)
	route := q.route
	port := q.dev.port(next.Port)
	if port == nil || !q.dev.validAttributes(port, &next, mask) {
		return syscall.EINVAL
	}
	if mask.Has(qpstate.MaskAddressVector) {
		var err error
		route, err = port.route(next.AddressVector)
		if err != nil {
			return err
		}
	}
	route.pkey = port.shape.PKeys[next.PKeyIndex]
	next.DestQPNum &= qpstate.MaxQPNum
	if port != q.port {
		q.moveCountsToPort()
	}
	q.attr = next
	q.port = port
	q.route = route
	if mask.Has(qpstate.MaskSQPSN) {
		q.sq.psn = uint32(next.SQPSN) & psnMask
	}
	if mask.Has(qpstate.MaskRQPSN) {
		q.rq.psn = uint32(next.RQPSN) & psnMask
	}
	return nil
}

// validAttributes checks the values of a modify. attr is what the QP would have after it, on port p.
func (d *Device) validAttributes(p *port, attr *qpstate.Attributes, mask qpstate.Mask) bool {
	if mask.Has(qpstate.MaskAltPath) {
		alt := d.port(attr.AltPath.Port)
		if alt == nil || !alt.shape.InfiniBand || attr.AltPath.Address.Port != attr.AltPath.Port {
			return false
		}
	}
	return int(attr.PKeyIndex) < len(p.shape.PKeys) &&
		(!mask.Has(qpstate.MaskAddressVector) || attr.AddressVector.Port == attr.Port) &&
		(!mask.Has(qpstate.MaskPathMTU) || attr.PathMTU.Valid()) &&
		attr.Access&(qpstate.ZeroBased|qpstate.HugeTLB) == 0 &&
		attr.Timeout <= qpstate.MaxTimeout && attr.MinRNRTimer <= qpstate.MaxRNRTimer &&
		attr.RetryCount <= qpstate.MaxRetryCount && attr.RNRRetry <= qpstate.RNRRetryForever &&
		int(attr.MaxReadAtomic) <= d.limits.MaxReadAtomic && int(attr.MaxDestReadAtomic) <= d.limits.MaxDestReadAtomic
}

// dropCompletions takes the QP's completions out of its CQs, as the providers of NICs do. On a
// device that is neither strict nor has a profile they stay, as on Soft-RoCE.
func (q *qp) dropCompletions() {
	if q.tracker == nil && q.dev.nic == plainNIC {
		return
	}
	q.sendCQ.drop(q.num)
	q.recvCQ.drop(q.num)
	if q.tracker != nil {
		q.tracker.reset()
	}
}

// reset drops all work without completions. The queues get new slot counters, so completions that are still
// in a CQ free none of their slots.
func (q *qp) reset() {
	q.moveCountsToPort()
	q.setState(qpstate.Reset)
	q.attr = qpstate.Attributes{}
	q.port = nil
	q.route = route{}
	q.reachedRTS = false
	q.resetRequester()
	q.resetResponder()
}

// moveCountsToPort adds the QP's counters to those of its port, and clears them. The caller holds both locks.
func (q *qp) moveCountsToPort() {
	if q.port != nil {
		q.dev.mu.Lock()
		q.port.counts.add(&q.sq.counts)
		q.port.counts.add(&q.rq.counts)
		q.dev.mu.Unlock()
	}
	q.sq.counts = counts{}
	q.rq.counts = counts{}
}

// enterError moves the QP to ERR and flushes the receives. The caller holds rq.mu, and must see to it that
// processSends runs afterwards, which flushes the sends.
func (q *qp) enterError(deferred *deferredWork) {
	if q.closed || q.state() == qpstate.Err {
		return
	}
	q.setState(qpstate.Err)
	q.flushReceives(deferred)
	q.dropConnection()
	if q.srq != nil {
		raise(q.onEvent, driver.EventQPLastWQEReached)
	}
}
