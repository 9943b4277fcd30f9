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
// handles, such as RCInit, are views of one: their QP method returns it, and As does the reverse.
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
	rings        *mlx5.QP // set if one of its CQs is on the direct path
	obj          object
	windows      driver.Table[MW] // the windows that are bound through it; guarded by PD.windowsMu

	// mu orders control calls, and is taken before the queues' locks. It may be held for
	// the second that address resolution takes, so the data path never asks for it.
	mu     sync.Mutex
	state  qpstate.State // as last seen; the device may since have moved to SQE or ERR
	epoch  qpEpoch
	groups map[multicastGroup]struct{}
}

// qpEpoch is what has been set on a QP since its last RESET. Each RESET starts a new epoch, in which the
// QP may have another peer, so handles and batches from an earlier one are refused.
type qpEpoch struct {
	number   uint64 // counts the RESETs
	port     uint8
	qkey     qpstate.QKey
	prepared *preparation       // set by Prepare
	attrs    qpstate.Attributes // the answer to Query on a device that has none
}

// init sets up the queues of a QP that the driver has just made.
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
	qp.drv = drv
	qp.num = drv.Num()
	qp.capacity = c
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

// handle returns a handle for the QP's present epoch.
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
		attrs.State = qp.state
		attrs.Capacity = qp.capacity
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

// QueryState asks the device for the QP's state, which a failure can change at any time.
func (qp *QP) QueryState() (qpstate.State, error) {
	if err := qp.lock("query QP"); err != nil {
		return 0, err
	}
	defer qp.unlock()
	err := qp.refreshState()
	return qp.state, err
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
// that way, call QueryState. Other code may then post to the QP, so it stops counting
// its slots; see docs/verbs.md.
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
	if err := qp.pd.dev.closeDriver(kindQP, qp.drv); err != nil {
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

// countRecvCQ adds the QP's receive CQ to the recvCQSet of the PD that holds its receive buffers if sign
// is 1, and removes it if sign is -1.
func (qp *QP) countRecvCQ(sign int) {
	pd := qp.pd
	if qp.srq != nil {
		pd = qp.srq.PD()
	}
	pd.recvCQs.count(qp.recvCQ, sign)
}
