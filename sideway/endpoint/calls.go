package endpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// Send sends a message. Up to the eager limit it returns once the message is copied, and above
// that once the peer has received it.
//
// If the error is the context's, the peer never gets the message. Send may need the peer's answer
// to know that. For a message of up to 1 MiB it waits 20 ms for the answer, and then returns
// ErrUnconfirmed. For a longer one it waits as Cancel does.
func (e *Endpoint) Send(ctx context.Context, message []byte) error {
	_, err := e.do(ctx, &Op{kind: KindSend, bytes: message}, nil)
	return err
}

// SendParts is Send for one message that lies in several slices, such as a header and a body.
func (e *Endpoint) SendParts(ctx context.Context, parts ...[]byte) error {
	_, err := e.do(ctx, &Op{kind: KindSend}, parts)
	return err
}

// Recv receives the next message into p, and returns its length. A longer one fills p and gives a
// *TruncatedError. After the last message of a peer that has shut down, the error is io.EOF.
// A context that ends loses no message: one that has begun to arrive is finished and returned.
func (e *Endpoint) Recv(ctx context.Context, p []byte) (int, error) {
	return e.do(ctx, &Op{kind: KindRecv, bytes: p}, nil)
}

// RecvMessage is Recv into new memory of the message's size, which the peer chooses, up to
// MaxMessageSize.
func (e *Endpoint) RecvMessage(ctx context.Context) ([]byte, error) {
	op := Op{kind: KindRecv, allocates: true}
	_, err := e.do(ctx, &op, nil)
	if err != nil {
		return nil, err
	}
	return op.bytes, nil
}

// Read fills p from the start of memory that the peer has exported. With up to 1 MiB it returns as
// soon as the context ends.
func (e *Endpoint) Read(ctx context.Context, p []byte, from sideway.RemoteBuffer) error {
	_, err := e.Do(ctx, Read(p, from))
	return err
}

// Write writes p to the start of memory that the peer has exported. After the context's error
// nothing more of it lands. With up to 1 MiB it waits 20 ms to be sure of that, and then returns
// ErrUnconfirmed.
func (e *Endpoint) Write(ctx context.Context, p []byte, to sideway.RemoteBuffer) error {
	_, err := e.Do(ctx, Write(p, to))
	return err
}

// RecvNotice waits for the value of the peer's next read or write with Op.Notify.
func (e *Endpoint) RecvNotice(ctx context.Context) (uint64, error) {
	op := RecvNotice()
	_, err := e.do(ctx, &op, nil)
	return op.notice, err
}

// Do runs an operation, and returns the number of bytes that it moved. A context that ends
// cancels it as Cancel does, so Do may return later than that, and may yet succeed. With a []byte
// of up to 1 MiB, a send, read or write returns on time, as Send, Read and Write say.
func (e *Endpoint) Do(ctx context.Context, op Op) (int, error) { return e.do(ctx, &op, op.parts) }

// do runs an operation and waits for it. It leaves in op the memory that RecvMessage has allocated, and the
// value of a notice. taskPool.get says why parts is passed apart from op.
func (e *Endpoint) do(ctx context.Context, op *Op, parts [][]byte) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	size, err := e.checkOp(op, parts)
	if err != nil {
		return 0, err
	}
	// The usual send, and a receive whose message has arrived, need no task.
	if op.kind == KindSend && e.sendAtOnce(source{op.bytes, parts}, size) {
		return size, nil
	}
	if op.kind == KindRecv && !op.allocates {
		n, ok := e.recvAtOnce(op.bytes)
		if ok {
			return n, nil
		}
	}
	t := e.pool.get(op, parts, size)
	e.begin(t)
	if !t.Ready() {
		e.beforeWait()
	}
	if !e.wait(ctx, t) && !e.awaitCancel(t, ctx.Err()) {
		return 0, e.detach(t)
	}
	n, err := t.moved(), t.err
	op.bytes = t.bytes
	op.notice = t.notice
	e.pool.put(t)
	return n, err
}

// wait makes progress until cond is ready, and reports false if the context ends first. It asks
// for ctx.Done, which may allocate, only if it has to park.
func (e *Endpoint) wait(ctx context.Context, cond engine.Condition) bool {
	return cond.Ready() || e.conn.Spin(cond) || e.conn.Park(cond, ctx.Done())
}

// condition adapts a function for wait, where an allocation does not matter.
type condition func() bool

func (c condition) Ready() bool { return c() }

var (
	errNoBinding = errors.New("nothing would tell when the operation has ended; bind a completion queue or a counter for it, or use Do")
	errShared    = errors.New("the endpoint's messages go to its SharedReceiver; receive them there")
)

// Post starts an operation, and never waits. Unless Post fails, the operation ends exactly once,
// with a Completion on the bound queue and a count on the bound counter; one of the two must be
// there. Receives complete in their order. The id is the caller's to choose.
func (e *Endpoint) Post(id uint64, op Op) error {
	e.conn.Lock()
	defer e.conn.Unlock()
	size, err := e.checkOp(&op, op.parts)
	if err != nil {
		return err
	}
	if e.bindings.queue(op.kind) == nil && e.bindings.counter(op.kind) == nil {
		return errNoBinding
	}
	t := e.pool.get(&op, op.parts, size)
	t.id = id
	t.caller = callerPosted
	e.begin(t)
	return nil
}

// checkOp returns the size of an operation, or the reason why it cannot begin.
func (e *Endpoint) checkOp(op *Op, parts [][]byte) (int, error) {
	if e.phase != connected || e.shutdown.local != localOpen {
		if err := e.checkNotOpen(op.kind); err != nil {
			return 0, err
		}
	}
	size, err := op.check(e.pd)
	for _, p := range parts {
		size += len(p)
	}
	switch {
	case err != nil:
		return 0, err
	case op.kind == KindRecv && e.bindings.Shared != nil:
		return 0, errShared
	case op.kind != KindSend:
		return size, nil
	case e.shutdown.sends != sendsOpen:
		return 0, errNoSends
	case e.shutdown.peer != peerOpen:
		return 0, ErrShutdown
	case size > e.maxMessage:
		return 0, fmt.Errorf("%w: a message of %d bytes, where both ends take %d; split it, or raise MaxMessageSize", ErrTooLarge, size, e.maxMessage)
	}
	return size, nil
}

// checkNotOpen is checkOp for a connection that is not up yet, or is ending. Only a receive may begin then.
func (e *Endpoint) checkNotOpen(kind Kind) error {
	if !kind.receives() {
		return cmp.Or(e.checkPhase(kind.String(), connected, ended), e.shutdown.cause())
	}
	if err := e.checkPhase(kind.String(), enabled, ended); err != nil {
		return err
	}
	hasMessage := e.in.unexpected.Len() > 0 || e.in.matched.head != nil
	if kind == KindRecv && hasMessage || kind == KindNotice && e.in.notices.count > 0 {
		return nil
	}
	return e.recvCause(kind)
}
