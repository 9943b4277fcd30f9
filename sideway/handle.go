package sideway

import (
	"context"

	"github.com/rdma/rdma/qpstate"
)

//go:generate go run ./internal/genhandles handles_gen.go

// handle is what every typed handle is made of: a QP, and the epoch that it was in when the handle was
// made. Each RESET starts a new epoch, and so makes the earlier handles stale.
type handle struct {
	qp    *QP
	epoch uint64
}

// QP returns the dynamic QP, for storage and for code that serves any transport. As does the reverse.
func (h handle) QP() *QP { return h.qp }

// Num returns the number by which peers address the QP.
func (h handle) Num() qpstate.QPNum { return h.qp.Num() }

// Capacity returns the sizes that the device granted; see QP.Capacity.
func (h handle) Capacity() qpstate.Capacity { return h.qp.Capacity() }

// Address returns the address to give to a peer; see QP.Address.
func (h handle) Address() (QPAddress, error) { return h.qp.Address() }

// Query asks the device for the QP's state and attributes.
func (h handle) Query() (qpstate.Attributes, error) { return h.qp.Query() }

// QueryState asks the device for the QP's state.
func (h handle) QueryState() (qpstate.State, error) { return h.qp.QueryState() }

// Close frees the QP, whatever its state; see QP.Close.
func (h handle) Close() error { return h.qp.Close() }

// lock starts a control call, unless the handle is from an earlier epoch of its QP.
func (h handle) lock(op string) error {
	if err := h.qp.lock(op); err != nil {
		return err
	}
	if h.epoch != h.qp.epoch.number {
		h.qp.unlock()
		return refusef(op, "the handle is %w: QP %d has been through RESET since; go on from the handle that ToReset returned, or get a new one with As", ErrStale, h.qp.num)
	}
	return nil
}

// runInState runs f if the QP is still in the handle's state. It returns a zero handle with any error.
func (h handle) runInState(op string, state qpstate.State, f func() error) (handle, error) {
	if err := h.lock(op); err != nil {
		return handle{}, err
	}
	defer h.qp.unlock()
	if err := h.qp.expectState("handle", state); err != nil {
		return handle{}, refuse(op, err)
	}
	if err := f(); err != nil {
		return handle{}, err
	}
	return h, nil
}

// advance applies a typed step. Its arguments are the results of the step's Build.
func (h handle) advance(t qpstate.Transition, err error) (handle, error) {
	if err != nil {
		return handle{}, refuse(opModify, err)
	}
	return h.runInState(opModify, t.From(), func() error { return h.qp.apply(t) })
}

// moveTo moves the QP to ERR or RESET, which a handle may do whatever its state.
func (h handle) moveTo(to qpstate.State) (handle, error) {
	qp := h.qp
	if err := h.lock(opModify); err != nil {
		return handle{}, err
	}
	defer qp.unlock()
	if err := qp.modify(qpstate.NewQueuePairAttribute().State(to)); err != nil {
		return handle{}, err
	}
	return handle{qp: qp, epoch: qp.epoch.number}, nil
}

// Drain takes the QP to ERR, and returns once the device can touch none of its buffers; see QP.Drain.
// A handle from before a RESET is refused with ErrStale.
func (h handle) Drain(ctx context.Context) error { return h.drain(ctx) }

func (h handle) prepare(opts ConnectOptions) (next handle, addr QPAddress, err error) {
	next, err = h.runInState(opPrepare, qpstate.Reset, func() (err error) {
		addr, err = h.qp.prepare(opts)
		return err
	})
	return next, addr, err
}

func (h handle) connect(peer QPAddress) (handle, error) {
	return h.runInState(opConnect, qpstate.Init, func() error { return h.qp.connect(peer) })
}

func (h handle) recvBatch() *RecvBatch {
	if h.qp == nil || h.qp.pd == nil {
		return &RecvBatch{}
	}
	return h.qp.recv.newBatch(h.epoch)
}

func (h *handle) set(to handle) { *h = to }

// typedHandle is a pointer to one of the typed handles.
type typedHandle[H any] interface {
	*H
	set(handle)
	transportAndState() (qpstate.Transport, qpstate.State)
}

// As returns the typed handle H of a QP, if the device says that the QP has that
// transport and state:
//
//	rts, err := sideway.As[sideway.RCRTS](qp)
//
// It is also the way to the handle of a state that a QP reaches on its own, such as UDSQE.
func As[H any, P typedHandle[H]](qp *QP) (H, error) {
	const op = "give a typed handle"
	var typed H
	if err := qp.lock(op); err != nil {
		return typed, err
	}
	defer qp.unlock()
	if err := qp.refreshState(); err != nil {
		return typed, err
	}
	transport, state := P(&typed).transportAndState()
	if transport != qp.transport || state != qp.state {
		return typed, refusef(op, "QP %d is %v in %v, not %v in %v", qp.num, qp.transport, qp.state, transport, state)
	}
	P(&typed).set(handle{qp: qp, epoch: qp.epoch.number})
	return typed, nil
}
