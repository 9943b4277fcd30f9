package sideway

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdma/rdma/qpstate"
)

// This file is the way of a QP's transition. Modify, Apply, the typed handles, Prepare and Connect all
// end in apply.
//
//  1. Package qpstate checks the edge, the mask and the ranges of the values, with no device.
//  2. checkTransportRules and checkAgainstDevice check the values against the device's limits,
//     the port and its GID table, and complete the addresses.
//  3. The driver modifies the QP. If it refuses, modifyHints finds the likely cause.
//  4. recordTransition and setState update what posts check (queue.go).
//
// Locking: QP.mu is held throughout. The queues' locks are held for step 4. They are held for step 3
// only where a post in between would be lost, since that step can block for a second.

const opModify = "modify QP"

// Modify builds the attributes for this QP's transport and state, and applies them.
// A refused call changes nothing. On RoCE, setting an address may block for a second.
func (qp *QP) Modify(attr qpstate.QueuePairAttribute) error {
	if err := qp.lock(opModify); err != nil {
		return err
	}
	defer qp.unlock()
	return qp.modify(attr)
}

func (qp *QP) modify(attr qpstate.QueuePairAttribute) error {
	var t qpstate.Transition
	err := qp.checkInState(func(state qpstate.State) (err error) {
		t, err = attr.Build(qp.transport, state)
		return err
	})
	if err != nil {
		return refuse(opModify, err)
	}
	return qp.apply(t)
}

// Apply carries out a transition that was built for this QP's transport and state. One
// Transition may serve many QPs.
func (qp *QP) Apply(t qpstate.Transition) error {
	if err := qp.lock(opModify); err != nil {
		return err
	}
	defer qp.unlock()
	switch {
	case t.IsZero():
		return refusef(opModify, "the Transition is a zero value; check the error of its Build")
	case t.Transport() != qp.transport:
		return refusef(opModify, "the transition was built for %v, but the QP is %v", t.Transport(), qp.transport)
	}
	if err := qp.expectState("transition", t.From()); err != nil {
		return refuse(opModify, err)
	}
	return qp.apply(t)
}

// checkInState runs check on the QP's state as last seen. A QP can fall to SQE or ERR on its own, so if
// the check fails, it asks the device for the state and checks again.
func (qp *QP) checkInState(check func(qpstate.State) error) error {
	known := qp.state
	err := check(known)
	if err == nil || known == qpstate.Reset || known == qpstate.Err {
		return err
	}
	if qp.refreshState() != nil || qp.state == known {
		return err
	}
	return check(qp.state)
}

// expectState refuses a handle or transition that is for another state than the QP is in.
func (qp *QP) expectState(what string, want qpstate.State) error {
	return qp.checkInState(func(state qpstate.State) error {
		if state != want {
			return fmt.Errorf("the %s is %w: it is for %v, but QP %d is in %v; %s", what, ErrStale, want, qp.num, state, qp.stateRemedy(state))
		}
		return nil
	})
}

func (qp *QP) stateRemedy(state qpstate.State) string {
	switch state {
	case qpstate.Err:
		return "its first failed completion tells why; " + qp.reuseRemedy()
	case qpstate.SQE:
		return "a send has failed; move it from SQE to RTS to go on"
	}
	return "go on from that state"
}

const noReuse = "this device cannot use a QP again after RESET, so close it and build another"

// reuseRemedy says how to start again.
func (qp *QP) reuseRemedy() string {
	if qp.pd.dev.quirks.NoInitAfterReset || qp.pd.dev.quirks.IgnoresReset {
		return noReuse
	}
	return "to use it again, move it to RESET first"
}

// apply carries out steps 2 to 4, for a transition that starts from the QP's state.
func (qp *QP) apply(t qpstate.Transition) error {
	if t.From() == qpstate.Reset && t.To() == qpstate.Reset {
		return nil // there is nothing to undo, and some devices would refuse INIT afterwards
	}
	if err := qp.pd.dev.checkTransportRules(t); err != nil {
		return refuse(opModify, err)
	}
	attrs, mask := t.Attributes(), t.Mask()
	limits, err := qp.checkAgainstDevice(&attrs, mask)
	if err != nil {
		return refuse(opModify, err)
	}
	// A post must not reach the device just after a RESET, or after a flush that would miss it.
	stopsPosts := t.To() == qpstate.Reset || qp.neverFlushesIn(t.To())
	if stopsPosts {
		qp.lockQueues()
	}
	err = qp.beforeTransition(t.To())
	if err == nil {
		err = qp.drv.Modify(&attrs, mask)
	}
	if !stopsPosts {
		qp.lockQueues()
	}
	if err == nil {
		qp.recordTransition(&attrs, mask, limits)
		qp.setState(t.To())
	}
	qp.unlockQueues()
	if err != nil {
		return qp.pd.dev.failed(opModify, err, t.String(), qp.modifyHints(t, &attrs))
	}
	return nil
}

// needsPort are the attributes whose values depend on the port.
const needsPort = qpstate.MaskPort | qpstate.MaskPKeyIndex | qpstate.MaskAddressVector | qpstate.MaskPathMTU

// checkAgainstDevice checks the values of a transition against the device and the port, and completes its
// addresses. It returns the limits that sends will have after the transition.
func (qp *QP) checkAgainstDevice(attrs *qpstate.Attributes, mask qpstate.Mask) (sendLimits, error) {
	dev := qp.pd.dev
	limits := qp.send.limits
	var bad problems
	if mask&qpstate.MaskMaxReadAtomic != 0 {
		bad = bad.atMost("MaxReadAtomic", int(attrs.MaxReadAtomic), dev.attrs.Limits.MaxReadAtomic, dev)
		limits.noReads = attrs.MaxReadAtomic == 0
	}
	if mask&qpstate.MaskMaxDestReadAtomic != 0 {
		bad = bad.atMost("MaxDestReadAtomic", int(attrs.MaxDestReadAtomic), dev.attrs.Limits.MaxDestReadAtomic, dev)
	}
	if mask&qpstate.MaskAltPath != 0 {
		bad = bad.with(dev.checkAltPath(&attrs.AltPath))
	}
	if mask&needsPort != 0 {
		limits.port = qp.epoch.port
		if mask&qpstate.MaskPort != 0 {
			limits.port = attrs.Port
		}
		bad = bad.with(dev.withPort(limits.port, func(p *portFacts) error {
			limits.maxLen = p.MaxMessageSize
			if qp.transport == qpstate.UD {
				limits.maxLen = int64(p.ActiveMTU.Bytes())
			}
			return dev.checkOnPort(p, attrs, mask)
		}))
	}
	if len(bad) > 0 {
		return limits, bad
	}
	return limits, nil
}

// checkOnPort checks the attributes that depend on the port. It changes attrs only if it finds nothing
// wrong, because withPort runs it again after a failure.
func (d *Device) checkOnPort(p *portFacts, attrs *qpstate.Attributes, mask qpstate.Mask) error {
	var bad problems
	if mask&qpstate.MaskPKeyIndex != 0 {
		bad = bad.with(p.checkPKeyIndex(attrs.PKeyIndex))
	}
	if mask&qpstate.MaskPathMTU != 0 && attrs.PathMTU > p.ActiveMTU {
		bad = bad.withf("PathMTU is %d bytes, but the active MTU of port %d is %d; use the smaller of the two sides' active MTUs",
			attrs.PathMTU.Bytes(), p.Num, p.ActiveMTU.Bytes())
	}
	addr := attrs.AddressVector
	if mask&qpstate.MaskAddressVector != 0 {
		err := p.checkActive(d.Name())
		if err == nil {
			addr, err = p.resolve(addr)
		}
		bad = bad.with(err)
	}
	if len(bad) > 0 {
		return bad
	}
	attrs.AddressVector = addr
	return nil
}

func (p *portFacts) checkPKeyIndex(index uint16) error {
	if int(index) < max(p.PKeyTableLen, 1) { // iWARP has no table, and ignores index 0
		return nil
	}
	return problems{}.withf("PKeyIndex is %d, but the P_Key table of port %d has a length of %d; 0 is the default partition", index, p.Num, p.PKeyTableLen)
}

// checkAltPath checks and completes an alternate path. Its port need not be active, since it may be needed
// only later.
func (d *Device) checkAltPath(alt *qpstate.AltPath) error {
	return d.withPort(alt.Port, func(p *portFacts) error {
		if p.LinkLayer == Ethernet {
			return errors.New("AltPath is set, but RoCE has no alternate paths; leave it out, and bond the interfaces instead")
		}
		if err := p.checkPKeyIndex(alt.PKeyIndex); err != nil {
			return err
		}
		addr, err := p.resolve(alt.Address)
		if err == nil {
			alt.Address = addr
		}
		return err
	})
}

// recordTransition keeps the values that the device has accepted. The caller holds QP.mu and the queues'
// locks.
func (qp *QP) recordTransition(attrs *qpstate.Attributes, mask qpstate.Mask, limits sendLimits) {
	qp.send.limits = limits
	qp.epoch.attrs = qp.epoch.attrs.Merge(*attrs, mask)
	if mask&qpstate.MaskPort != 0 {
		qp.epoch.port = attrs.Port
	}
	if mask&qpstate.MaskQKey != 0 {
		qp.epoch.qkey = attrs.QKey
	}
}

// refreshState asks the device for the QP's state, and records it. The caller holds qp.mu.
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

// setState records a state, and makes the queues take or refuse posts to suit it. A move to RESET starts a
// new epoch. The caller holds qp.mu and the queues' locks.
func (qp *QP) setState(state qpstate.State) {
	if state == qpstate.Reset && qp.state != qpstate.Reset {
		qp.epoch = qpEpoch{number: qp.epoch.number + 1}
		qp.send.epoch, qp.recv.epoch = qp.epoch.number, qp.epoch.number
		qp.send.unsignaled = 0
		qp.send.limits = sendLimits{}
		qp.send.reachedRTS = false
		qp.emptyQueues()
	}
	qp.state = state
	if takesSends(state) && state != qpstate.Err {
		qp.send.reachedRTS = true
	}
	qp.send.ready = takesSends(state) && !qp.send.refusesSendsInErr()
	qp.recv.ready = state != qpstate.Reset && qp.srq == nil
	neverFlushes := qp.neverFlushesIn(state)
	qp.send.neverFlushes, qp.recv.neverFlushes = neverFlushes, neverFlushes
	if neverFlushes {
		qp.send.ready, qp.recv.ready = false, false
	}
}

// neverFlushesIn reports whether the device takes a post in that state, and may never complete it.
func (qp *QP) neverFlushesIn(state qpstate.State) bool {
	return state == qpstate.Err && qp.pd.dev.quirks.MayNotFlushPostInErr
}

// takesSends reports whether sends can be posted in a state. That includes the states in which they wait
// or are flushed.
func takesSends(state qpstate.State) bool {
	return state != qpstate.Reset && state != qpstate.Init && state != qpstate.RTR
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

// emptyQueues drops what the library knows of the posted requests, after the device has reset or destroyed
// the QP.
func (qp *QP) emptyQueues() {
	qp.purgeRings()
	qp.sendCQ.saveCompletions(qp)
	qp.recvCQ.saveCompletions(qp)
	qp.freeSlots()
}

// modifyHints returns the likely causes for which the driver refused a transition.
func (qp *QP) modifyHints(t qpstate.Transition, attrs *qpstate.Attributes) hints {
	likely := hints{}
	if t.Mask()&qpstate.MaskAddressVector != 0 {
		likely = qp.pd.dev.addressHints(attrs.AddressVector)
	}
	if t.Mask()&qpstate.MaskQKey != 0 && attrs.QKey>>31 != 0 {
		likely[syscall.EPERM] = "a Q_Key with its top bit set needs CAP_NET_RAW; choose a smaller one"
	}
	switch {
	case qp.refreshState() == nil && qp.state != t.From():
		likely[syscall.EINVAL] = fmt.Sprintf("the QP had left %v for %v on its own; %s", t.From(), qp.state, qp.stateRemedy(qp.state))
	case t.From() == qpstate.Reset && qp.epoch.number > 0 && qp.pd.dev.quirks.NoInitAfterReset:
		likely[syscall.EINVAL] = noReuse
	case t.From() == qpstate.SQD:
		likely[syscall.EINVAL] = "the send queue may still be draining; call WaitPaused first"
	case t.To() == qpstate.SQD:
		likely[syscall.EINVAL] = "many NICs have no SQD state; stop posting and wait for the completions instead"
	case likely[syscall.EINVAL] == "":
		likely[syscall.EINVAL] = "the edge and its mask are legal, so the device rejects one of the values; its driver may say which in `dmesg`"
	}
	return likely
}
