package sideway

import (
	"sync"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
)

// QP is a queue pair whose transport and state are checked at run time. The typed
// handles, such as RCInit, are views of one: their QP method leads here, and As leads back.
// All its methods may be called concurrently.
type QP struct {
	send sendQueue
	recv recvQueue

	pd           *PD
	drv          driver.QP
	num          qpstate.QPNum
	transport    qpstate.Transport
	capacity     qpstate.Capacity
	sendCQ       *CQ
	recvCQ       *CQ
	srq          *SRQ
	reservations []reservation
	rings        *mlx5.QP // set if one of its CQs is direct
	obj          object
	windows      driver.Table[MW] // those bound through it; guarded by PD.windowsMu

	// mu orders control calls, and is taken before the queues' locks. It may be held for
	// the second that address resolution takes, so the data path never asks for it.
	mu     sync.Mutex
	state  qpstate.State // as last seen; the device may since have moved to SQE or ERR
	epoch  qpEpoch
	groups map[multicastGroup]struct{}
}

// qpEpoch is what a QP has been told since it was last in RESET.
type qpEpoch struct {
	number   uint64 // counts the returns to RESET
	port     uint8
	qkey     qpstate.QKey
	prepared *preparation
	attrs    qpstate.Attributes // the answer to Query on a device that has none
}

func (qp *QP) init(drv driver.QP) {
	c := drv.Capacity()
	if qp.srq != nil {
		c.MaxRecvWR, c.MaxRecvSGE = 0, 0
	}
	if splitsReads(&qp.pd.dev.quirks, qp.transport) {
		c.MaxSendWR /= 2
	}
	if qp.pd.dev.quirks.IgnoresInline {
		c.MaxInlineData = 0
	}
	qp.drv, qp.num, qp.capacity = drv, drv.Num(), c
	qp.send = sendQueue{sender: drv, cq: qp.sendCQ, workQueue: workQueue{pd: qp.pd, qp: qp, depth: c.MaxSendWR, maxSGE: c.MaxSendSGE}}
	qp.send.signalEvery = c.MaxSendWR
	if qp.pd.dev.quirks.NoUnsignaled {
		qp.send.signalEvery = 1
	}
	qp.recv = recvQueue{receiver: drv, workQueue: workQueue{pd: qp.pd, qp: qp, depth: c.MaxRecvWR, maxSGE: max(c.MaxRecvSGE, 1)}}
	if qp.transport == qpstate.UD {
		qp.recv.minLen = ah.GRHLen
	}
}

// lock starts a control call. Unless it fails, unlock must follow.
func (qp *QP) lock(op string) error {
	if qp == nil {
		return refuse(op, errNoQP)
	}
	if err := qp.obj.enter(op); err != nil {
		return err
	}
	qp.mu.Lock()
	return nil
}

func (qp *QP) unlock() {
	qp.mu.Unlock()
	qp.obj.leave()
}

const errNoQP = cause("there is no QP: this is a zero handle or a nil pointer; check the error that came with it")

// Num returns the number by which peers address the QP.
func (qp *QP) Num() qpstate.QPNum {
	if qp == nil {
		return 0
	}
	return qp.num
}

// Transport returns RC, UC or UD.
func (qp *QP) Transport() qpstate.Transport { return qp.transport }

// Capacity returns the sizes that the device granted, which are at least those asked for.
// The exception is MaxInlineData, which is 0 on a device that cannot send inline.
func (qp *QP) Capacity() qpstate.Capacity {
	if qp == nil {
		return qpstate.Capacity{}
	}
	return qp.capacity
}

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// SendCQ returns the CQ that gets the completions of sends.
func (qp *QP) SendCQ() *CQ { return qp.sendCQ }

// RecvCQ returns the CQ that gets the completions of receives.
func (qp *QP) RecvCQ() *CQ { return qp.recvCQ }

// SRQ returns the QP's shared receive queue, or nil.
func (qp *QP) SRQ() *SRQ { return qp.srq }

// Batch returns a new batch of sends. It can be posted from RTS on, until the next RESET.
func (qp *QP) Batch() *Batch {
	b := &Batch{}
	qp.handle().initBatch(&b.sendBatch)
	return b
}

// RecvBatch returns a new batch of receives. It can be posted from INIT on, until the next RESET.
func (qp *QP) RecvBatch() *RecvBatch { return qp.handle().recvBatch() }

// handle returns a handle for the QP's present life.
func (qp *QP) handle() handle {
	if qp == nil {
		return handle{}
	}
	qp.send.lock()
	defer qp.send.mu.Unlock()
	return handle{qp: qp, epoch: qp.send.epoch}
}

// Query asks the device for the QP's state and attributes. Devices may round read depths up.
// Where the device cannot be asked, as on MANA, Query and QueryState give what was last set.
func (qp *QP) Query() (qpstate.Attributes, error) {
	const op = "query QP"
	if err := qp.lock(op); err != nil {
		return qpstate.Attributes{}, err
	}
	defer qp.unlock()
	if qp.pd.dev.quirks.NoQPQuery {
		attrs := qp.epoch.attrs
		attrs.State, attrs.Capacity = qp.state, qp.capacity
		return attrs, nil
	}
	attrs, err := qp.drv.Query()
	if err != nil {
		return qpstate.Attributes{}, qp.pd.dev.failed(op, err, "", nil)
	}
	if splitsReads(&qp.pd.dev.quirks, qp.transport) {
		attrs.Capacity.MaxSendWR = qp.capacity.MaxSendWR
	}
	qp.updateState(attrs.State)
	return attrs, nil
}

// QueryState asks the device for the QP's state, which a failure changes without a call of ours.
func (qp *QP) QueryState() (qpstate.State, error) {
	if err := qp.lock("query QP"); err != nil {
		return 0, err
	}
	defer qp.unlock()
	err := qp.refreshState()
	return qp.state, err
}

func (qp *QP) refreshState() error {
	if qp.pd.dev.quirks.NoQPQuery {
		return nil
	}
	state, err := qp.drv.QueryState()
	if err != nil {
		return qp.pd.dev.failed("query QP", err, "", nil)
	}
	qp.updateState(state)
	return nil
}

func (qp *QP) updateState(state qpstate.State) {
	if state != qp.state {
		qp.lockQueues()
		defer qp.unlockQueues()
		qp.setState(state)
	}
}

// setState opens or shuts the queues to suit a state. The caller holds all three locks.
func (qp *QP) setState(state qpstate.State) {
	if state == qpstate.Reset && qp.state != qpstate.Reset {
		qp.epoch = qpEpoch{number: qp.epoch.number + 1}
		qp.send.epoch, qp.recv.epoch = qp.epoch.number, qp.epoch.number
		qp.send.unsignaled, qp.send.limits = 0, sendLimits{}
		qp.send.reachedRTS = false
		qp.emptyQueues()
	}
	qp.state = state
	if takesSends(state) && state != qpstate.Err {
		qp.send.reachedRTS = true
	}
	qp.send.ready = takesSends(state) && !qp.send.refusesSendsInErr()
	qp.recv.ready = state != qpstate.Reset && qp.srq == nil
	strands := qp.neverFlushesIn(state)
	qp.send.neverFlushes, qp.recv.neverFlushes = strands, strands
	if strands {
		qp.send.ready, qp.recv.ready = false, false
	}
}

// neverFlushesIn reports whether the device takes a post in that state, and may never complete it.
func (qp *QP) neverFlushesIn(state qpstate.State) bool {
	return state == qpstate.Err && qp.pd.dev.quirks.MayNotFlushPostInErr
}

// beforeTransition does what must come before the device is told to move the QP to a state.
// For RESET, the caller has locked the queues.
func (qp *QP) beforeTransition(state qpstate.State) error {
	switch {
	case state == qpstate.Reset:
		return qp.pd.revokeWindows(&qp.windows)
	case state == qpstate.Err && qp.send.slots != nil:
		qp.send.slots.flushing.Store(true)
	}
	return nil
}

// emptyQueues empties the queues after the device has reset or destroyed the QP.
func (qp *QP) emptyQueues() {
	qp.purgeRings()
	qp.sendCQ.saveCompletions(qp)
	qp.recvCQ.saveCompletions(qp)
	qp.freeSlots()
}

// takesSends includes the states in which a send waits or is flushed.
func takesSends(state qpstate.State) bool {
	return state != qpstate.Reset && state != qpstate.Init && state != qpstate.RTR
}

func (qp *QP) lockQueues() {
	qp.send.lock()
	qp.recv.mu.Lock()
}

func (qp *QP) unlockQueues() {
	qp.recv.mu.Unlock()
	qp.send.mu.Unlock()
}

// Raw returns the struct ibv_qp*, on the terms of Device.Raw. After changing its state
// that way, call QueryState. Requests may then be posted behind our back, so the QP gives up
// what relies on seeing them all; see docs/verbs.md.
func (qp *QP) Raw() (unsafe.Pointer, error) {
	raw, err := qp.object().raw()
	if err == nil {
		qp.stopCounting()
	}
	return raw, err
}

// Close leaves the QP's multicast groups and frees it. Once it returns, the device
// touches none of its buffers. Requests still posted give no completion, and a NIC also
// drops the QP's completions that have not been polled; Drain first to get them all.
// The keys of windows that are bound through the QP are revoked.
func (qp *QP) Close() error { return qp.object().close() }

func (qp *QP) destroy() error {
	for group := range qp.groups {
		_ = qp.detach(group) // if this matters, the driver refuses the Close below
	}
	qp.lockQueues()
	defer qp.unlockQueues()
	if err := qp.pd.revokeWindows(&qp.windows); err != nil {
		return err
	}
	if err := qp.pd.dev.closeDriver(kindQP, qp.drv, nil); err != nil {
		return err
	}
	qp.send.markClosed(kindQP)
	qp.recv.markClosed(kindQP)
	qp.pd.udQueues.remove(&qp.send)
	qp.emptyQueues()
	qp.leaveDirectCQs()
	qp.sendCQ.unwatch(qp)
	qp.recvCQ.unwatch(qp)
	qp.countRecvCQ(-1)
	releaseCQEntries(qp.reservations)
	return nil
}

func (qp *QP) countRecvCQ(sign int) {
	buffers := qp.pd
	if qp.srq != nil {
		buffers = qp.srq.PD()
	}
	buffers.recvCQs.count(qp.recvCQ, sign)
}
