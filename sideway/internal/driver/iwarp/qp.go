package iwarp

import (
	"errors"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type qp struct {
	driver.QP
	pd       *pd
	sends    queue
	receives queue
	inReset  atomic.Bool   // the device reports INIT for a QP in RESET, so this tells the two apart
	leftInit atomic.Bool   // it has been seen connected or closing; see Quirks.ClosesToInit
	port     atomic.Uint32 // as it was last set
	exposed  atomic.Bool   // Raw has been called, so others may post to it
	probe    atomic.Pointer[Probe]

	// The device gets copies of the caller's lists, each under its queue's posting lock.
	sendList driver.SendList
	recvList driver.RecvList
}

func (p *pd) CreateQP(config driver.QPConfig) (driver.QP, error) {
	sendCQ, recvCQ := config.SendCQ.(*cq), config.RecvCQ.(*cq)
	config.SendCQ, config.RecvCQ = sendCQ.CQ, recvCQ.CQ
	if config.SRQ != nil {
		config.SRQ = config.SRQ.(*srq).SRQ
	}
	inner, err := p.PD.CreateQP(config)
	if err != nil {
		return nil, err
	}
	q := &qp{QP: inner, pd: p}
	q.inReset.Store(true)
	granted := inner.Capacity()
	q.sends.init(p, sendCQ, uint32(inner.Num()), granted.MaxSendWR, !p.quirks.CompletesOutOfOrder)
	q.receives.init(p, recvCQ, uint32(inner.Num()), granted.MaxRecvWR, false)
	return q, nil
}

func (q *qp) Raw() unsafe.Pointer {
	q.exposed.Store(true)
	return q.QP.Raw()
}

// isExposed reports whether others may post to one of the QP's queues, or poll it. Requests then
// go to the device as they are.
func (q *qp) isExposed(of *queue) bool { return q.exposed.Load() || of.cq.exposed.Load() }

// Query returns only the attributes that iWARP has. In the others, siw leaves stale kernel memory.
func (q *qp) Query() (qpstate.Attributes, error) {
	wasConnected := q.leftInit.Load()
	all, err := q.QP.Query()
	if q.pd.quirks.SwapsReadDepths {
		all.MaxReadAtomic, all.MaxDestReadAtomic = all.MaxDestReadAtomic, all.MaxReadAtomic
	}
	return qpstate.Attributes{
		State:             q.stateFor(all.State, wasConnected),
		Access:            all.Access,
		Port:              uint8(q.port.Load()),
		PathMTU:           all.PathMTU,
		MaxReadAtomic:     all.MaxReadAtomic,
		MaxDestReadAtomic: all.MaxDestReadAtomic,
		Capacity:          q.Capacity(),
	}, err
}

func (q *qp) QueryState() (qpstate.State, error) {
	wasConnected := q.leftInit.Load()
	state, err := q.QP.QueryState()
	return q.stateFor(state, wasConnected), err
}

// stateFor translates the state that the device reports. wasConnected is leftInit from before the
// query, since another query may see RTS between this one's INIT and its translation.
func (q *qp) stateFor(reported qpstate.State, wasConnected bool) qpstate.State {
	switch {
	case reported == qpstate.Init && q.inReset.Load():
		return qpstate.Reset
	case !q.pd.quirks.ClosesToInit:
	case reported == qpstate.SQD, reported == qpstate.SQE:
		q.leftInit.Store(true)
		return qpstate.Err
	case reported == qpstate.RTS:
		q.leftInit.Store(true)
	case reported == qpstate.Init && wasConnected:
		return qpstate.Err
	}
	return reported
}

// modifyDevice is the device's Modify. But it takes a QP that is closing, and so has stopped, as being in ERR.
func (q *qp) modifyDevice(attrs *qpstate.Attributes, mask qpstate.Mask) error {
	err := q.QP.Modify(attrs, mask)
	toErr := mask.Has(qpstate.MaskState) && attrs.State == qpstate.Err
	if !toErr || !q.pd.quirks.ClosesToInit || !errors.Is(err, syscall.EINVAL) {
		return err
	}
	state, queryErr := q.QP.QueryState() // which also has the provider flush the QP
	if queryErr != nil || state == qpstate.RTS {
		return err
	}
	q.leftInit.Store(true)
	return nil
}

func (q *qp) Modify(attrs *qpstate.Attributes, mask qpstate.Mask) error {
	mask &^= qpstate.MaskPKeyIndex // iWARP has no partitions
	if mask == 0 {
		return nil
	}
	for _, each := range q.queues() {
		each.posting.Lock()
		defer each.posting.Unlock()
	}
	if err := q.modifyDevice(attrs, mask); err != nil {
		return err
	}
	if mask.Has(qpstate.MaskPort) {
		q.port.Store(uint32(attrs.Port))
	}
	if !mask.Has(qpstate.MaskState) {
		return nil
	}
	q.inReset.Store(attrs.State == qpstate.Reset)
	for _, each := range q.queues() {
		switch {
		case attrs.State == qpstate.Reset:
			each.drop()
			q.probe.Store(nil)
		case attrs.State == qpstate.Err && q.pd.quirks.FlushesOnce:
			each.flush()
		}
	}
	return nil
}

func (q *qp) queues() [2]*queue { return [2]*queue{&q.sends, &q.receives} }

func (q *qp) Close() error {
	if err := q.QP.Close(); err != nil {
		return err
	}
	q.sends.close()
	q.receives.close()
	return nil
}

func (q *qp) PostSend(list *driver.SendList) (int, error) {
	if q.isExposed(&q.sends) {
		return q.QP.PostSend(list)
	}
	q.sends.posting.Lock()
	defer q.sends.posting.Unlock()
	out := &q.sendList
	*out = driver.SendList{WRs: out.WRs[:0], SGEs: out.SGEs[:0], Fits: list.Fits}
	var stopped error
	sges := list.SGEs
	for _, wr := range list.WRs[:min(len(list.WRs), q.sends.room())] {
		stopped = q.addSend(wr, sges[:wr.NumSGE])
		if stopped != nil {
			break
		}
		sges = sges[wr.NumSGE:]
	}
	posted, err := q.sends.post(len(out.WRs), func() (int, error) { return q.postToDevice(out) })
	return posted, firstFailure(err, stopped, posted < len(list.WRs))
}

// fusedSendLen is the length of the sends that Quirks.FusesWriteAndSend applies to.
const fusedSendLen = 16

// postToDevice posts a list, and cuts it wherever the device might fuse two requests.
func (q *qp) postToDevice(list *driver.SendList) (posted int, err error) {
	if !q.pd.quirks.FusesWriteAndSend {
		return q.QP.PostSend(list)
	}
	wrs, sges := list.WRs, list.SGEs
	defer func() { list.WRs, list.SGEs = wrs, sges }()
	for firstSGE := 0; posted < len(wrs) && err == nil; {
		wrCount, sgeCount := unfusedPrefix(wrs[posted:], sges[firstSGE:])
		list.WRs = wrs[posted : posted+wrCount]
		list.SGEs = sges[firstSGE : firstSGE+sgeCount]
		list.Linked = 0
		var n int
		n, err = q.QP.PostSend(list)
		posted += n
		firstSGE += sgeCount
	}
	return posted, err
}

// unfusedPrefix counts the requests, and their buffers, before the first send that might be fused.
func unfusedPrefix(wrs []driver.SendWR, sges []driver.SGE) (wrCount, sgeCount int) {
	for i, wr := range wrs {
		isSend := wr.Op == driver.OpSend || wr.Op == driver.OpSendInvalidate
		if i > 0 && wrs[i-1].Op == driver.OpWrite && isSend && wr.NumSGE == 1 && sges[sgeCount].Len == fusedSendLen {
			return i, sgeCount
		}
		sgeCount += int(wr.NumSGE)
	}
	return len(wrs), sgeCount
}

const errSendImmediate Refusal = "on iWARP this device has no send with immediate data; put the value in the message"

// addSend remembers a request, and puts it on the device's list in a form that the device gets right.
func (q *qp) addSend(wr driver.SendWR, sges []driver.SGE) (err error) {
	out, quirks := &q.sendList, q.pd.quirks
	r := request{id: wr.ID, signaled: wr.Flags&driver.Signaled != 0}
	out.SGEs = append(out.SGEs, sges...)
	switch {
	case wr.Op == driver.OpSendImm && quirks.NoSendImmediate:
		err = errSendImmediate
	case wr.Op != driver.OpRead || q.sends.flushed:
		// Only a read that will reach the device needs a probe or keys.
	case len(sges) == 0:
		r.emptyRead = true
		err = q.replaceEmptyRead(&wr)
	default:
		r.keys, err = q.pd.openForRead(out.SGEs[len(out.SGEs)-len(sges):])
	}
	if err != nil {
		return err
	}
	if quirks.CompletesOutOfOrder {
		wr.Flags |= driver.Signaled
	}
	if quirks.RefusesFencedReads && wr.Op == driver.OpRead {
		wr.Flags &^= driver.Fence // the peer answers reads in order in any case
	}
	if quirks.InvalidatesRemoteKey && wr.Op == driver.OpSendInvalidate {
		wr.SetRemote(0, wr.Imm)
	}
	wr.ID = q.sends.add(r)
	out.WRs = append(out.WRs, wr)
	return nil
}

func (q *qp) PostSendAndPoll(list *driver.SendList, done []driver.Completion) (posted, polled int, err error) {
	posted, err = q.PostSend(list)
	if err == nil {
		polled, err = q.sends.cq.Poll(done)
	}
	return posted, polled, err
}

func (q *qp) PostRecv(list *driver.RecvList) (int, error) {
	if q.isExposed(&q.receives) {
		return q.QP.PostRecv(list)
	}
	q.receives.posting.Lock()
	defer q.receives.posting.Unlock()
	out := &q.recvList
	copyReceives(out, list.WRs[:min(len(list.WRs), q.receives.room())], list.SGEs, q.pd.quirks)
	for i := range out.WRs {
		wr := &out.WRs[i]
		wr.ID = q.receives.add(request{id: wr.ID, signaled: true})
	}
	posted, err := q.receives.post(len(out.WRs), func() (int, error) { return q.QP.PostRecv(out) })
	return posted, firstFailure(err, nil, posted < len(list.WRs))
}

// post hands the requests that were just added to the device, or flushes them if that has stopped.
func (q *queue) post(added int, toDevice func() (int, error)) (int, error) {
	if added == 0 {
		return 0, nil
	}
	if q.flushed {
		q.flush()
		return added, nil
	}
	posted, err := toDevice()
	q.withdraw(added - posted)
	if posted == added && errors.Is(err, syscall.ENOTCONN) {
		err = nil // the doorbell met a connection that is just ending, and its end flushes them
	}
	return posted, err
}

// firstFailure says why a post stopped: the device refused, we did, or else the queue is full.
func firstFailure(device, ours error, short bool) error {
	switch {
	case device != nil:
		return device
	case ours == nil && short:
		return syscall.ENOMEM
	}
	return ours
}
