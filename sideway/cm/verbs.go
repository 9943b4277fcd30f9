package cm

// These are the helpers of librdmacm's rdma_verbs.h. Each is one call into package sideway; for
// batches, inline data and the rest, use ID.QP.

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway"
)

// RegisterMessages registers p for sends and receives, and as the local side of reads and writes.
// Like the two below it uses the id's PD, and the MR closes with that at the latest.
func (id *ID) RegisterMessages(p []byte) (*sideway.MR, error) { return id.register(p, 0) }

// RegisterRead is RegisterMessages that also lets a peer with the key read p.
func (id *ID) RegisterRead(p []byte) (*sideway.MR, error) { return id.register(p, sideway.RemoteRead) }

// RegisterWrite is RegisterMessages that also lets a peer with the key write p.
func (id *ID) RegisterWrite(p []byte) (*sideway.MR, error) {
	return id.register(p, sideway.RemoteWrite)
}

func (id *ID) register(p []byte, remote sideway.Access) (*sideway.MR, error) {
	pd, err := id.PD()
	if err != nil {
		return nil, err
	}
	mr, err := pd.RegisterMR(p, sideway.LocalWrite|remote)
	id.noteFailure(err)
	return mr, err
}

// requireQP returns the QP of an id that has not ended. Some devices never complete a request posted in ERR.
func (id *ID) requireQP(op string) (*managedQP, error) {
	if err := id.Err(); err != nil {
		return nil, err
	}
	q := id.qp.Load()
	if q != nil {
		return q, nil
	}
	return nil, id.wrapError(op, errors.New("the id has no QP; call CreateQP first"))
}

// PostRecv posts one receive, to the QP or its SRQ. Its completion will carry request as its ID.
// On iWARP it must be posted before the peer sends, or the connection ends.
func (id *ID) PostRecv(request uint64, buf sideway.Buffer) error {
	q, err := id.requireQP("receive from")
	if err != nil {
		return err
	}
	q.recvMu.Lock()
	defer q.recvMu.Unlock()
	switch {
	case q.recvs != nil:
	case q.qp.SRQ() != nil:
		q.recvs = q.qp.SRQ().RecvBatch()
	default:
		q.recvs = q.qp.RecvBatch()
	}
	q.recvs.Recv(request, buf)
	return q.recvs.Post()
}

// PostSend posts one send. Like the three below, it is signaled.
func (id *ID) PostSend(request uint64, buf sideway.Buffer) error {
	return id.post(func(b *sideway.Batch) { b.Send(request, buf) })
}

// PostRead posts one read of the peer's memory into buf.
func (id *ID) PostRead(request uint64, buf sideway.Buffer, from sideway.RemoteBuffer) error {
	return id.post(func(b *sideway.Batch) { b.Read(request, buf, from) })
}

// PostWrite posts one write of buf to the peer's memory.
func (id *ID) PostWrite(request uint64, buf sideway.Buffer, to sideway.RemoteBuffer) error {
	return id.post(func(b *sideway.Batch) { b.Write(request, buf, to) })
}

// PostSendTo posts one datagram.
func (id *ID) PostSendTo(request uint64, buf sideway.Buffer, to sideway.Destination) error {
	return id.post(func(b *sideway.Batch) { b.SendTo(request, buf, to) })
}

func (id *ID) post(add func(*sideway.Batch)) error {
	q, err := id.requireQP("send to")
	if err != nil {
		return err
	}
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	if q.sends == nil {
		q.sends = q.qp.Batch()
	}
	add(q.sends)
	return q.sends.Post()
}

// WaitSend waits for the next completion of the QP's send CQ, on the terms of WaitRecv.
func (id *ID) WaitSend(ctx context.Context) (sideway.Completion, error) {
	return id.wait(ctx, (*sideway.QP).SendCQ)
}

// WaitRecv waits for the next completion of the QP's receive CQ; if others share that, it may be
// theirs. A request that failed gives its completion and its error.
//
// Once the id has ended, the messages that arrived come first. After them, and for each request that the
// end has flushed, the error is that of Err. When the context ends instead, requests stay posted.
func (id *ID) WaitRecv(ctx context.Context) (sideway.Completion, error) {
	return id.wait(ctx, (*sideway.QP).RecvCQ)
}

// completions keeps wait from allocating, since a slice that is passed to Poll escapes to the heap.
var completions = sync.Pool{New: func() any { return new([1]sideway.Completion) }}

func (id *ID) wait(ctx context.Context, cqOf func(*sideway.QP) *sideway.CQ) (sideway.Completion, error) {
	qp := id.QP()
	if qp == nil {
		_, err := id.requireQP("wait on")
		return sideway.Completion{}, err
	}
	done := completions.Get().(*[1]sideway.Completion)
	defer completions.Put(done)
	cq := cqOf(qp)
	n, err := cq.Poll(done[:])
	if n == 0 && err == nil {
		_, err = id.waitOnCQ(ctx, cq, done[:])
	}
	if err != nil {
		ended := id.Err()
		if ended != nil && ctx.Err() == nil {
			err = ended
		}
		return sideway.Completion{}, err
	}
	flushed := done[0].Status() == sideway.StatusFlushed && done[0].QPNum() == qp.Num()
	if flushed && id.onIWARP() && id.currentState() >= stateResponded {
		// On iWARP a QP in ERR always ends its connection, but that event comes after the flush.
		select {
		case <-id.Done():
		case <-ctx.Done():
		}
	}
	if flushed && id.Err() != nil {
		return done[0], id.Err()
	}
	return done[0], done[0].Err()
}

// waitOnCQ waits for a completion, until the context or the id ends.
func (id *ID) waitOnCQ(ctx context.Context, cq *sideway.CQ, done []sideway.Completion) (int, error) {
	wait, stop := id.untilEnd(ctx)
	defer stop()
	n, err := cq.Wait(wait, done)
	if err != nil && id.ctx.Err() != nil {
		id.awaitFlush(ctx)
		if n, _ := cq.Poll(done); n > 0 {
			return n, nil
		}
	}
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	return n, err
}

// flushLimit bounds the wait for a device that no longer flushes its queues.
const flushLimit = 2 * time.Second

// awaitFlush waits until every request on the QP of an id that has ended has completed. A device
// goes on writing those completions after the move to ERR has returned.
func (id *ID) awaitFlush(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, flushLimit)
	defer cancel()
	_ = id.qp.Load().handle.Drain(ctx) // the caller reports why the id has ended, which says more
}
