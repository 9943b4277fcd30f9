package endpoint

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway"
)

// Send sends a message. Up to the eager limit it returns once the message is copied, and above
// that once the peer has received it. If the error is the context's, the peer never gets it.
func (e *Endpoint) Send(ctx context.Context, message []byte) error {
	_, err := e.do(ctx, &Op{kind: KindSend, bytes: message})
	return err
}

// Recv receives the next message into p, and returns its length. A longer one fills p and gives a
// *TruncatedError. After the last message of a peer that has shut down, the error is io.EOF.
// A context that ends loses no message: one that has begun to arrive is finished and returned.
func (e *Endpoint) Recv(ctx context.Context, p []byte) (int, error) {
	return e.do(ctx, &Op{kind: KindRecv, bytes: p})
}

// RecvMessage is Recv into new memory of the message's size, which the peer chooses, up to
// MaxMessageSize.
func (e *Endpoint) RecvMessage(ctx context.Context) ([]byte, error) {
	op := Op{kind: KindRecv, allocates: true}
	if _, err := e.do(ctx, &op); err != nil {
		return nil, err
	}
	return op.bytes, nil
}

// Read fills p from the start of memory that the peer has exported.
func (e *Endpoint) Read(ctx context.Context, p []byte, from sideway.RemoteBuffer) error {
	_, err := e.Do(ctx, Read(p, from))
	return err
}

// Write writes p to the start of memory that the peer has exported.
func (e *Endpoint) Write(ctx context.Context, p []byte, to sideway.RemoteBuffer) error {
	_, err := e.Do(ctx, Write(p, to))
	return err
}

// RecvNotice waits for the value of the peer's next read or write with Op.Notify.
func (e *Endpoint) RecvNotice(ctx context.Context) (uint64, error) {
	op := RecvNotice()
	_, err := e.do(ctx, &op)
	return op.notice, err
}

// Do runs an operation, and returns the number of bytes that it moved. A context that ends
// cancels it as Cancel does, so Do may return later than that, and may yet succeed.
func (e *Endpoint) Do(ctx context.Context, op Op) (int, error) { return e.do(ctx, &op) }

// do leaves in op what the operation has made or learned.
func (e *Endpoint) do(ctx context.Context, op *Op) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	e.link.Lock()
	defer e.link.Unlock()
	size, err := e.admit(op)
	if err != nil {
		return 0, err
	}
	// The usual send needs no task.
	if op.kind == KindSend && size <= e.eagerLimit && e.out.sends.head == nil && e.rma.hasPosted(e.rma.lastWrite) && !e.controlWaits() && e.working() && e.putMessage(op.bytes) {
		e.bindings.Sends.count(nil)
		e.flush()
		return size, nil
	}
	t := e.pool.get(op, size)
	if e.begin(t); !t.done {
		e.beforeWait()
	}
	if !t.done && !e.link.Spin(t) {
		e.await(ctx, t)
	}
	n, err := t.moved(), t.err
	op.bytes, op.notice = t.bytes, t.notice
	e.pool.put(t)
	return n, err
}

// await parks until a task has ended. Only this asks for ctx.Done, which may allocate.
func (e *Endpoint) await(ctx context.Context, t *task) {
	if !e.link.Park(t, ctx.Done()) {
		e.cancel(t, ctx.Err())
		e.advance()
		e.link.Wait(t, nil)
	}
}

var (
	errNowhere = errors.New("nothing would tell when the operation has ended; bind a completion queue or a counter for it, or use Do")
	errShared  = errors.New("the endpoint's messages go to its SharedReceiver; receive them there")
)

// Post starts an operation, and never waits. Unless Post fails, the operation ends exactly once,
// with a Completion on the bound queue and a count on the bound counter; one of the two must be
// there. Receives complete in their order. The id is the caller's to choose.
func (e *Endpoint) Post(id uint64, op Op) error {
	e.link.Lock()
	defer e.link.Unlock()
	size, err := e.admit(&op)
	if err != nil {
		return err
	}
	if e.bindings.queue(op.kind) == nil && e.bindings.counter(op.kind) == nil {
		return errNowhere
	}
	t := e.pool.get(&op, size)
	t.id, t.posted = id, true
	e.begin(t)
	return nil
}

// Cancel asks for the end of the oldest posted operation with this id, and reports whether there
// was one. It completes with context.Canceled, and then a send was not received, and a receive
// has taken no message. One that is too far along completes as it would have. What the device or
// the peer holds is waited for; after Config.CancelTimeout the connection is broken.
func (e *Endpoint) Cancel(id uint64) bool { return e.cancelPosted(nil, id) }

func (e *Endpoint) cancelPosted(of *SharedReceiver, id uint64) bool {
	e.link.Lock()
	defer e.link.Unlock()
	t := e.byID.take(&e.live, cancelKey{id, of != nil})
	if t != nil {
		e.cancel(t, context.Canceled)
		e.advance()
	}
	return t != nil
}

// admit returns the size of an operation that can begin.
func (e *Endpoint) admit(op *Op) (int, error) {
	if e.phase != connected || e.exit.leaving {
		if err := e.admitLateOrEarly(op.kind); err != nil {
			return 0, err
		}
	}
	size, err := op.check(e.pd)
	switch {
	case err != nil:
		return 0, err
	case op.kind == KindRecv && e.bindings.Shared != nil:
		return 0, errShared
	case op.kind == KindSend && e.exit.peerClosed:
		return 0, ErrShutdown
	case op.kind == KindSend && size > e.maxMessage:
		return 0, fmt.Errorf("%w: a message of %d bytes, where both ends take %d; split it, or raise MaxMessageSize", ErrTooLarge, size, e.maxMessage)
	}
	return size, nil
}

func (e *Endpoint) admitLateOrEarly(kind Kind) error {
	if !kind.receives() {
		if err := e.needPhase(kind.String(), connected, ended); err != nil {
			return err
		}
		return e.exit.cause()
	}
	if err := e.needPhase(kind.String(), enabled, ended); err != nil {
		return err
	}
	if kind == KindRecv && (e.in.backlog.Len() > 0 || e.in.matched.head != nil) || kind == KindNotice && e.in.notices.count > 0 {
		return nil
	}
	return e.recvCause()
}
