package sideway

import (
	"fmt"
	"syscall"

	"github.com/rdma/rdma/qpstate"
)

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

// checkInState runs check on the QP's state. A QP can fall to SQE or ERR on its own, so
// nothing is refused before the device has been asked.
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

// apply takes a transition that suits the QP's state through the device's facts, and to the device.
func (qp *QP) apply(t qpstate.Transition) error {
	if t.From() == qpstate.Reset && t.To() == qpstate.Reset {
		return nil // there is nothing to undo, and some devices would refuse INIT afterwards
	}
	if err := qp.pd.dev.checkTransportRules(t); err != nil {
		return refuse(opModify, err)
	}
	attrs, mask := t.Attributes(), t.Mask()
	path, err := qp.checkAgainstDevice(&attrs, mask)
	if err != nil {
		return refuse(opModify, err)
	}
	// No post may slip into the QP's next life, or behind a flush that would miss it. Other moves
	// can block, and hold nobody up.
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
		qp.recordTransition(&attrs, mask, path)
		qp.setState(t.To())
	}
	qp.unlockQueues()
	if err != nil {
		return qp.pd.dev.failed(opModify, err, t.String(), qp.modifyHints(t, &attrs))
	}
	return nil
}

func (qp *QP) recordTransition(attrs *qpstate.Attributes, mask qpstate.Mask, path sendLimits) {
	qp.send.limits = path
	qp.epoch.attrs = qp.epoch.attrs.Merge(*attrs, mask)
	if mask&qpstate.MaskPort != 0 {
		qp.epoch.port = attrs.Port
	}
	if mask&qpstate.MaskQKey != 0 {
		qp.epoch.qkey = attrs.QKey
	}
}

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
