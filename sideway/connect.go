package sideway

import (
	"cmp"
	"fmt"
	"math"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

// This file sets up a connection with default attributes, for peers that exchange their addresses themselves:
//
//  1. Each side calls Prepare. That chooses the port, source GID, partition and first PSN, moves the
//     QP to INIT, and returns a QPAddress.
//  2. The sides exchange their QPAddresses by any means. Package connecter uses TCP.
//  3. Each side calls Connect. That makes the address vector, takes the smaller path MTU and read
//     depth of the two sides, and moves the QP through RTR to RTS.
//
// A UD queue pair has no peer, so Prepare takes it all the way to RTS. Package cm does not come
// through here: it gets the attributes from the connection manager. Each transition goes through
// qp_modify.go, and QP.mu is held for the whole of Prepare or Connect.

const (
	opPrepare = "prepare QP"
	opConnect = "connect QP"
)

const errUnprepared = cause("the QP has no address of its own yet; call Prepare first")

// preparation is what Prepare chose, and Connect must keep to.
type preparation struct {
	QPAddress
	source    gid.Entry // the table may have changed since, so use portFacts.currentEntry
	pkeyIndex uint16
	opts      ConnectOptions
}

// Prepare chooses the QP's port, source GID and first PSN, and returns the address to
// give to the peer. An RC or UC queue pair is then in INIT, where receives can be posted,
// and waits for Connect. A UD one needs no peer, and is in RTS.
//
// It takes a QP in RESET or INIT, so it can be repeated with other options. The PSN then stays
// unless they set one, so a peer that has the first address is not left out of step. On a UD
// queue pair that it has brought up, it can be repeated to change the source GID or the Q_Key.
func (qp *QP) Prepare(opts ConnectOptions) (QPAddress, error) {
	if err := qp.lock(opPrepare); err != nil {
		return QPAddress{}, err
	}
	defer qp.unlock()
	return qp.prepare(opts)
}

// Address returns again what Prepare did, until the next RESET. A Q_Key is the present one.
func (qp *QP) Address() (QPAddress, error) {
	const op = "give the QP's address"
	if err := qp.lock(op); err != nil {
		return QPAddress{}, err
	}
	defer qp.unlock()
	if qp.epoch.prepared == nil {
		return QPAddress{}, refuse(op, errUnprepared)
	}
	addr := qp.epoch.prepared.QPAddress
	addr.QKey = qp.epoch.qkey
	return addr, nil
}

func (qp *QP) prepare(opts ConnectOptions) (QPAddress, error) {
	if err := qp.pd.dev.checkConnectsByHand(); err != nil {
		return QPAddress{}, refuse(opPrepare, err)
	}
	if qp.transport == qpstate.UD && qp.state == qpstate.RTS && qp.epoch.prepared != nil {
		return qp.prepareUDAgain(opts)
	}
	if qp.state != qpstate.Reset && qp.state != qpstate.Init {
		return QPAddress{}, refusef(opPrepare, "QP %d is in %v; %s", qp.num, qp.state, qp.reuseRemedy())
	}
	prep, err := qp.choosePreparation(opts)
	if err != nil {
		return QPAddress{}, refuse(opPrepare, err)
	}
	next := qpstate.NewQueuePairAttribute()
	steps := []qpstate.QueuePairAttribute{next.State(qpstate.Init).Port(prep.source.Port).PKeyIndex(prep.pkeyIndex)}
	if qp.transport == qpstate.UD {
		steps[0] = steps[0].QKey(prep.QKey)
		steps = append(steps, next.State(qpstate.RTR), next.State(qpstate.RTS).SQPSN(prep.PSN))
	} else {
		steps[0] = steps[0].Access(opts.Access)
	}
	if err := qp.applySteps(opPrepare, steps); err != nil {
		return QPAddress{}, err
	}
	qp.epoch.prepared = prep
	return prep.QPAddress, nil
}

// prepareUDAgain prepares a UD queue pair that is in RTS already. It avoids a RESET, after which some NICs
// cannot use a QP again. That works because the source GID is kept in the address handles, and not in the
// QP.
func (qp *QP) prepareUDAgain(opts ConnectOptions) (QPAddress, error) {
	former := qp.epoch.prepared
	opts.Port = cmp.Or(opts.Port, former.source.Port)
	prep, err := qp.choosePreparation(opts)
	if err != nil {
		return QPAddress{}, refuse(opPrepare, err)
	}
	if prep.source.Port != former.source.Port || prep.pkeyIndex != former.pkeyIndex || prep.PSN != former.PSN {
		return QPAddress{}, refusef(opPrepare, "QP %d is in RTS, where its port, partition and PSN stay; %s", qp.num, qp.reuseRemedy())
	}
	if prep.QKey != qp.epoch.qkey {
		step := qpstate.NewQueuePairAttribute().State(qpstate.RTS).QKey(prep.QKey)
		if err := qp.applySteps(opPrepare, []qpstate.QueuePairAttribute{step}); err != nil {
			return QPAddress{}, err
		}
	}
	qp.epoch.prepared = prep
	return prep.QPAddress, nil
}

// choosePreparation makes all the choices of Prepare, and changes nothing.
func (qp *QP) choosePreparation(opts ConnectOptions) (prep *preparation, err error) {
	dev := qp.pd.dev
	// Without a port in the options, the QP keeps the one that the caller gave it before. One that
	// an earlier Prepare chose by itself is chosen anew.
	former := qp.epoch.prepared
	if former != nil {
		opts.Port = cmp.Or(opts.Port, former.opts.Port)
	} else {
		opts.Port = cmp.Or(opts.Port, qp.epoch.port)
	}
	err = dev.withActivePort(opts.Port, func(p *portFacts) (err error) {
		if p.cannotChoose != nil {
			return p.cannotChoose
		}
		prep, err = p.localAddress(opts.GIDFilters)
		if err == nil {
			prep.pkeyIndex, err = dev.choosePKeyIndex(p, &opts)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	prep.opts = opts
	prep.Transport = qp.transport
	prep.QPNum = qp.num
	psn := qpstate.RandomPSN()
	if former != nil {
		psn = former.PSN
	}
	prep.PSN = valueOr(opts.PSN, psn)
	if opts.MTU != 0 {
		if !opts.MTU.Valid() {
			return nil, fmt.Errorf("MTU is %d, which is no MTU code; use a constant such as mtu.MTU1024", uint8(opts.MTU))
		}
		prep.MTU = mtu.Min(prep.MTU, opts.MTU)
	}
	switch qp.transport {
	case qpstate.RC:
		limits := &dev.attrs.Limits
		most := min(limits.MaxReadAtomic, limits.MaxDestReadAtomic, math.MaxUint8)
		bad := problems{}.atMost("ReadDepth", int(opts.ReadDepth), most, dev)
		if len(bad) > 0 {
			return nil, bad
		}
		prep.ReadDepth = cmp.Or(opts.ReadDepth, uint8(min(defaultReadDepth, most)))
	case qpstate.UD:
		prep.QKey = cmp.Or(opts.QKey, defaultQKey)
	}
	return prep, nil
}

// localAddress gives the port's part of a QP's address.
func (p *portFacts) localAddress(filters []gid.Filter) (*preparation, error) {
	source, err := p.gids.Select(filters...)
	if err != nil {
		return nil, err
	}
	return &preparation{source: source, QPAddress: QPAddress{LID: p.LID, GID: source.GID, GIDType: source.Type, MTU: p.ActiveMTU}}, nil
}

// Connect brings an RC or UC queue pair from Prepare up to RTS, towards the address that
// the peer's Prepare gave. Both sides arrive at the same path MTU and read depth.
//
// The peer must have connected too before anything is sent to it; package connecter
// makes sure of that, and carries the addresses.
func (qp *QP) Connect(peer QPAddress) error {
	if err := qp.lock(opConnect); err != nil {
		return err
	}
	defer qp.unlock()
	return qp.connect(peer)
}

func (qp *QP) connect(peer QPAddress) error {
	if err := qp.pd.dev.checkConnectsByHand(); err != nil {
		return refuse(opConnect, err)
	}
	if qp.transport == qpstate.UD {
		return refusef(opConnect, "a UD queue pair has no connection; use DestinationOf for each peer")
	}
	addr, err := qp.pathTo(peer)
	switch {
	case err != nil:
		return refuse(opConnect, err)
	case qp.state != qpstate.Init:
		return refusef(opConnect, "QP %d is in %v, not in INIT; %s", qp.num, qp.state, qp.reuseRemedy())
	case !peer.MTU.Valid():
		return refusef(opConnect, "the peer's address has no valid MTU; pass what its Prepare returned")
	}
	prep := qp.epoch.prepared
	opts := &prep.opts
	next := qpstate.NewQueuePairAttribute()
	rtr := next.State(qpstate.RTR).AddressVector(addr).PathMTU(mtu.Min(prep.MTU, peer.MTU)).DestQPNum(peer.QPNum).RQPSN(peer.PSN)
	rts := next.State(qpstate.RTS).SQPSN(prep.PSN)
	if qp.transport == qpstate.RC {
		depth := min(prep.ReadDepth, peer.ReadDepth)
		rtr = rtr.MaxDestReadAtomic(depth).MinRNRTimer(valueOr(opts.MinRNRTimer, defaultMinRNRTimer))
		rts = rts.MaxReadAtomic(depth).
			Timeout(valueOr(opts.Timeout, defaultTimeout)).
			RetryCount(valueOr(opts.RetryCount, defaultRetryCount)).
			RNRRetry(valueOr(opts.RNRRetry, defaultRNRRetry))
	}
	return qp.applySteps(opConnect, []qpstate.QueuePairAttribute{rtr, rts})
}

// applySteps builds every step before it applies the first, so a wrong value changes nothing.
func (qp *QP) applySteps(op string, steps []qpstate.QueuePairAttribute) error {
	transitions := make([]qpstate.Transition, len(steps))
	state := qp.state
	for i, step := range steps {
		t, err := step.Build(qp.transport, state)
		if err != nil {
			return refuse(op, err)
		}
		transitions[i] = t
		state = t.To()
	}
	for _, t := range transitions {
		if err := qp.apply(t); err != nil {
			return err
		}
	}
	return nil
}

// pathTo gives the address vector from a prepared QP to its peer.
func (qp *QP) pathTo(peer QPAddress) (addr ah.Address, err error) {
	prep := qp.epoch.prepared
	switch {
	case prep == nil:
		return addr, errUnprepared
	case peer.Transport != qp.transport:
		return addr, fmt.Errorf("the peer's QP is %v, but ours is %v; both sides need the same transport", peer.Transport, qp.transport)
	case peer.QPNum == 0 || peer.QPNum > MulticastQPNum:
		return addr, fmt.Errorf("the peer's QP number is %d, but must be from 1 to 2^24-1", peer.QPNum)
	}
	err = qp.pd.dev.withPort(prep.source.Port, func(p *portFacts) (err error) {
		addr, err = prep.pathTo(p, peer, &prep.opts)
		return err
	})
	return addr, err
}

func (prep *preparation) pathTo(p *portFacts, peer QPAddress, opts *ConnectOptions) (ah.Address, error) {
	b := ah.NewAddressHandleAttribute().Port(p.Num).ServiceLevel(opts.ServiceLevel).DestLID(peer.LID)
	// Within an InfiniBand subnet the LID is enough, unless a header is needed to carry something.
	sameSubnet := peer.GID.IsZero() || [8]byte(peer.GID[:8]) == [8]byte(prep.GID[:8])
	wantsHeader := opts.TrafficClass != 0 || opts.FlowLabel != 0 || opts.HopLimit != 0
	if p.LinkLayer == Ethernet || p.GRHRequired || !sameSubnet || wantsHeader {
		source, err := p.currentEntry(prep.source)
		if err != nil {
			return ah.Address{}, err
		}
		b = b.SourceGID(source).DestGID(peer.GID).TrafficClass(opts.TrafficClass).FlowLabel(opts.FlowLabel)
		if peer.GIDType != gid.IB {
			b = b.DestGIDType(peer.GIDType)
		}
		if opts.HopLimit != 0 {
			b = b.HopLimit(opts.HopLimit)
		}
	}
	addr, err := b.Build()
	if err != nil {
		return addr, err
	}
	return p.resolve(addr)
}

// currentEntry returns the slot of the GID table that holds a source address now. The kernel gives an
// address that is removed and added again another slot, if some QP still uses the old one.
func (p *portFacts) currentEntry(source gid.Entry) (gid.Entry, error) {
	for _, e := range p.gids {
		isSame := e.GID == source.GID && e.Type == source.Type
		if isSame && (e.Index == source.Index || e.Netdev == source.Netdev) {
			return e, nil
		}
	}
	if p.cannotChoose != nil {
		return source, p.cannotChoose
	}
	return source, fmt.Errorf("the GID table has changed: port %d no longer has %v, which Prepare chose; add that address again, "+
		"or Prepare again and tell the peer; filled slots: %v", p.Num, source.GID, p.gids)
}

// ConnectPair connects two RC or UC queue pairs of this process to each other, from
// RESET or INIT to RTS. They may be of different devices, or one and the same. For typed
// handles, pass their QP, and take the handles in RTS from As.
func ConnectPair(a, b *QP, opts ConnectOptions) error {
	switch {
	case a == nil || b == nil:
		return refuse(opConnect, errNoQP)
	case a.transport == qpstate.UD || b.transport == qpstate.UD:
		return refusef(opConnect, "UD queue pairs have no connection; use Prepare and DestinationOf")
	case a.transport != b.transport:
		return refusef(opConnect, "one QP is %v and the other %v; both need the same transport", a.transport, b.transport)
	}
	addrA, err := a.Prepare(opts)
	if err != nil {
		return err
	}
	if a == b {
		return a.Connect(addrA)
	}
	addrB, err := b.Prepare(opts)
	if err != nil {
		return err
	}
	if err := a.Connect(addrB); err != nil {
		return err
	}
	return b.Connect(addrA)
}
