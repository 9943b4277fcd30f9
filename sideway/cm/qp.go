package cm

// This file makes an id's QP, and moves it to INIT, RTR and RTS with the attributes that the
// connection manager has found.

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

const (
	defaultQueueDepth  = 64
	defaultMinRNRTimer = qpstate.RNRTimer(12) // 0.64 ms; the kernel says 0, which is 655 ms
)

// statesWithDevice are those in which an id may have a device and can still take a QP.
var statesWithDevice = []idState{stateRouteResolved, stateRequested, stateAddrResolved, stateResolvingRoute, stateBound}

// QPConfig describes the QP that an id makes. The zero value works.
type QPConfig struct {
	// PD is by default the id's own, so that no peer can use another connection's keys. Give one,
	// and memory registered in it serves every connection.
	PD *sideway.PD
	// SendCQ and RecvCQ are by default two new ones, as large as their queues.
	SendCQ, RecvCQ *sideway.CQ
	// SRQ takes the place of the QP's receive queue. Its PD is then the default.
	SRQ *sideway.SRQ

	MaxSendWR, MaxRecvWR   int // 64 by default
	MaxSendSGE, MaxRecvSGE int // 1 by default
	MaxInlineData          int
}

// device returns the device that the caller's objects are on, or nil if there are none.
func (c QPConfig) device() *sideway.Device {
	switch {
	case c.PD != nil:
		return c.PD.Device()
	case c.SRQ != nil:
		return c.SRQ.PD().Device()
	case c.SendCQ != nil || c.RecvCQ != nil:
		return cmp.Or(c.SendCQ, c.RecvCQ).Device()
	}
	return nil
}

// managedQP is the QP that an id moves, and what came with it.
type managedQP struct {
	qp     *sideway.QP
	owned  bool          // the id made the QP, and closes it
	cqs    []*sideway.CQ // those that the id made
	handle bridge.Handle // it spares a QP that the caller has reset for another connection

	// These are the batches of PostSend, PostRecv and the like, made on first use.
	sendMu sync.Mutex
	sends  *sideway.Batch
	recvMu sync.Mutex
	recvs  *sideway.RecvBatch
}

// moveToErr does nothing on nil. The move fails only if the caller has closed or reset the QP, or
// the device is gone.
func (q *managedQP) moveToErr() {
	if q != nil {
		_ = q.handle.ToErr()
	}
}

// close closes what the id made. It does nothing on nil.
func (q *managedQP) close() error {
	if q == nil || !q.owned {
		return nil
	}
	var errs []error
	if q.qp != nil {
		errs = append(errs, q.qp.Close())
	}
	for _, cq := range q.cqs {
		errs = append(errs, cq.Close())
	}
	return errors.Join(errs...)
}

// QP returns the id's queue pair, or nil. Its Query tells what the two sides agreed on.
func (id *ID) QP() *sideway.QP {
	q := id.qp.Load()
	if q != nil {
		return q.qp
	}
	return nil
}

// PD returns the protection domain of the id's QP. Before there is one, it returns the PD that
// a QP would get by default: that of Config.QP, or else one that it makes and that the id closes.
func (id *ID) PD() (pd *sideway.PD, err error) {
	qp := id.QP()
	if qp != nil {
		return qp.PD(), nil
	}
	err = id.do("get PD", func() error {
		pd, err = id.defaultPD(QPConfig{})
		return err
	})
	return pd, err
}

func (id *ID) requireDevice() (*sideway.Device, error) {
	dev := id.Device()
	if dev != nil {
		return dev, nil
	}
	return nil, errors.New("the id has no device yet; resolve an address, or bind to one of a device")
}

// defaultPD returns the PD that cfg or the id's Config names, or else the id's own.
func (id *ID) defaultPD(cfg QPConfig) (*sideway.PD, error) {
	dev, err := id.requireDevice()
	if err != nil {
		return nil, err
	}
	for _, c := range []QPConfig{cfg, id.cfg.QP} {
		switch {
		case c.PD != nil:
			return c.PD, nil
		case c.SRQ != nil:
			return c.SRQ.PD(), nil
		}
	}
	if id.ownPD == nil {
		id.ownPD, err = dev.AllocPD()
	}
	return id.ownPD, err
}

// CreateQP makes the id's queue pair: RC and in INIT, where it takes receives, or UD and in RTS.
// The id moves it from then on, and closes it.
func (id *ID) CreateQP(cfg QPConfig) (*sideway.QP, error) {
	if err := id.do("create QP", func() error { return id.createQP(cfg) }, statesWithDevice...); err != nil {
		return nil, err
	}
	return id.QP(), nil
}

func (id *ID) createQP(cfg QPConfig) error {
	if err := id.checkNewQP(cfg.device()); err != nil {
		return err
	}
	pd, err := id.defaultPD(cfg)
	if err != nil {
		return err
	}
	q := &managedQP{owned: true}
	err = q.build(pd, id.cfg.PortSpace.transport(), cfg)
	if err == nil {
		err = id.initQP(q)
	}
	if err != nil {
		_ = q.close() // the first error says more
	}
	return err
}

// build makes the QP, and the CQs that cfg does not give.
func (q *managedQP) build(pd *sideway.PD, transport qpstate.Transport, cfg QPConfig) error {
	limits := pd.Device().Attributes().Limits
	depth := min(defaultQueueDepth, limits.MaxWR, limits.MaxCQEntries)
	sends := cmp.Or(cfg.MaxSendWR, depth)
	recvs := cmp.Or(cfg.MaxRecvWR, depth)
	b := pd.QPBuilder().Transport(transport).MaxInlineData(cfg.MaxInlineData).
		MaxSendWR(sends).MaxSendSGE(cmp.Or(cfg.MaxSendSGE, 1)).
		MaxRecvWR(recvs).MaxRecvSGE(cmp.Or(cfg.MaxRecvSGE, 1))
	if cfg.SRQ != nil {
		attrs, err := cfg.SRQ.Query()
		if err != nil {
			return err
		}
		b = b.SRQ(cfg.SRQ)
		recvs = attrs.MaxWR
	}
	sendCQ, err := q.givenOrNewCQ(cfg.SendCQ, pd.Device(), sends)
	if err != nil {
		return err
	}
	recvCQ, err := q.givenOrNewCQ(cfg.RecvCQ, pd.Device(), recvs)
	if err != nil {
		return err
	}
	q.qp, err = b.SendCQ(sendCQ).RecvCQ(recvCQ).Build()
	return err
}

func (q *managedQP) givenOrNewCQ(given *sideway.CQ, dev *sideway.Device, entries int) (*sideway.CQ, error) {
	if given != nil {
		return given, nil
	}
	// A wrong depth is cut to fit here, so that the QP's builder reports it under the name of its setting.
	entries = min(max(entries, 1), dev.Attributes().Limits.MaxCQEntries)
	cq, err := dev.CQBuilder().Entries(entries).Build()
	if err != nil {
		return nil, err
	}
	q.cqs = append(q.cqs, cq)
	return cq, nil
}

// AttachQP makes the caller's queue pair the id's. It must be in RESET, on the id's Device, and
// RC or UD as the port space says. The id moves it as it does one from CreateQP, and leaves it in ERR
// when it ends, but never closes it.
func (id *ID) AttachQP(qp *sideway.QP) error {
	return id.do("attach QP", func() error {
		if qp == nil || qp.PD() == nil {
			return errors.New("the QP is nil or a zero value; check the error of its Build")
		}
		want := id.cfg.PortSpace.transport()
		if qp.Transport() != want {
			return fmt.Errorf("the QP is %v, but the %v port space takes %v", qp.Transport(), id.cfg.PortSpace, want)
		}
		if err := id.checkNewQP(qp.PD().Device()); err != nil {
			return err
		}
		if !bridge.IsReset(qp) {
			state, err := qp.QueryState()
			return cmp.Or(err, fmt.Errorf("the QP is in %v; move it to RESET first", state))
		}
		return id.initQP(&managedQP{qp: qp})
	}, statesWithDevice...)
}

// checkNewQP refuses a second QP, or one on another device. A nil device stands for the id's own.
func (id *ID) checkNewQP(on *sideway.Device) error {
	dev, err := id.requireDevice()
	switch {
	case err != nil:
		return err
	case id.qp.Load() != nil:
		return errors.New("the id has a QP already")
	case on != nil && on != dev:
		return errors.New("the QP's objects are of another Device than the id's; make them on ID.Device, or set Config.Device")
	}
	return nil
}

// initQP makes a new QP the id's, and takes it as far as it can go without a peer.
func (id *ID) initQP(q *managedQP) error {
	states := []qpstate.State{qpstate.Init}
	if id.isDatagram() {
		states = append(states, qpstate.RTR, qpstate.RTS)
	}
	if id.passive {
		if err := id.applyPeerECE(q.qp); err != nil {
			return err
		}
	}
	if err := id.move(q.qp, states...); err != nil {
		return err
	}
	for _, m := range id.groups {
		if err := m.attach(q.qp); err != nil {
			return err
		}
	}
	q.handle = bridge.HandleOf(q.qp)
	id.qp.Store(q)
	return nil
}

// moveToRTS takes the id's QP, if it has one, from INIT to RTS. On iWARP the device does that as
// it connects, and the QP only has to learn its state.
func (id *ID) moveToRTS() error {
	qp := id.QP()
	switch {
	case qp == nil:
		return nil
	case id.onIWARP():
		_, err := qp.QueryState()
		return err
	}
	return id.move(qp, qpstate.RTR, qpstate.RTS)
}

func (id *ID) move(qp *sideway.QP, states ...qpstate.State) error {
	for _, state := range states {
		attr, err := id.attributes(state)
		if err == nil {
			err = qp.Modify(attr)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// QPAttributes returns what takes a QP of the caller's to INIT, RTR or RTS, for QP.Modify, with any
// change that the caller likes. INIT is known once the id has a device. For RC the other two are
// known in a request, and after the peer has answered Connect. On iWARP those two are empty, and
// change nothing: the device moves the QP as it connects.
func (id *ID) QPAttributes(state qpstate.State) (attr qpstate.QueuePairAttribute, err error) {
	err = id.do("get QP attributes", func() error {
		if _, err := id.requireDevice(); err != nil {
			return err
		}
		if state != qpstate.Init && state != qpstate.RTR && state != qpstate.RTS {
			return fmt.Errorf("there are none for %v, only for INIT, RTR and RTS", state)
		}
		reached := id.currentState()
		if state != qpstate.Init && !id.isDatagram() && reached < stateResponded {
			return fmt.Errorf("those for %v need the peer's answer, but the id %v", state, reached)
		}
		attr, err = id.attributes(state)
		return err
	})
	return attr, err
}

// attributes returns the move of a QP to INIT, RTR or RTS.
func (id *ID) attributes(state qpstate.State) (qpstate.QueuePairAttribute, error) {
	switch {
	case id.onIWARP():
		return id.iwarpAttributes(state), nil
	case id.isDatagram():
		return id.udAttributes(state)
	}
	return id.rcAttributes(state)
}

func (id *ID) rcAttributes(state qpstate.State) (qpstate.QueuePairAttribute, error) {
	attr := qpstate.NewQueuePairAttribute().State(state)
	given, err := id.drv.QPAttributes(state)
	if err != nil {
		return attr, id.explainEINVAL(err)
	}
	responder, initiator := id.readDepths()
	switch state {
	case qpstate.Init:
		return attr.PKeyIndex(given.PKeyIndex).Port(given.Port).Access(0), nil
	case qpstate.RTR:
		// The rights follow from the read depth. Granting them here spares a second move to INIT.
		responder = min(responder, given.MaxDestReadAtomic)
		return attr.Access(id.access(responder)).AddressVector(given.AddressVector).PathMTU(given.PathMTU).
			DestQPNum(given.DestQPNum).RQPSN(given.RQPSN & qpstate.MaxPSN).
			MaxDestReadAtomic(responder).MinRNRTimer(defaultMinRNRTimer), nil
	default:
		return attr.SQPSN(given.SQPSN & qpstate.MaxPSN).Timeout(given.Timeout).RetryCount(given.RetryCount).
			RNRRetry(given.RNRRetry).MaxReadAtomic(min(initiator, given.MaxReadAtomic)), nil
	}
}

// udAttributes asks the driver only for INIT. For the other states the kernel would give those of
// INIT again, and then refuse them.
func (id *ID) udAttributes(state qpstate.State) (qpstate.QueuePairAttribute, error) {
	attr := qpstate.NewQueuePairAttribute().State(state)
	switch state {
	case qpstate.Init:
		given, err := id.drv.QPAttributes(state)
		if err != nil {
			return attr, id.explainEINVAL(err)
		}
		return attr.PKeyIndex(given.PKeyIndex).Port(given.Port).QKey(given.QKey), nil
	case qpstate.RTS:
		return attr.SQPSN(qpstate.RandomPSN()), nil
	default:
		return attr, nil
	}
}

// iwarpAttributes grants the QP's rights at INIT, since the device makes the other moves itself.
func (id *ID) iwarpAttributes(state qpstate.State) qpstate.QueuePairAttribute {
	attr := qpstate.NewQueuePairAttribute()
	if state != qpstate.Init {
		return attr
	}
	return attr.State(state).PKeyIndex(0).Port(id.Port()).Access(sideway.RemoteWrite | sideway.RemoteRead)
}

// readDepths returns the largest read depths that this side will have, whatever the peer says.
func (id *ID) readDepths() (responder, initiator uint8) {
	if id.ownParams.set {
		return id.ownParams.value.ResponderResources, id.ownParams.value.InitiatorDepth
	}
	r, i := readLimits(id.Device())
	return uint8(r), uint8(i)
}

// access returns the QP's rights. A peer still reaches only memory that allows it too.
func (id *ID) access(responder uint8) qpstate.Access {
	if responder == 0 {
		return sideway.RemoteWrite
	}
	access := sideway.RemoteWrite | sideway.RemoteRead
	features := id.Device().Attributes().Features
	if features.Atomics {
		access |= sideway.RemoteAtomic
	}
	if features.FlushAccess {
		access |= qpstate.FlushGlobal | qpstate.FlushPersistent
	}
	return access
}
