package cm

import (
	"context"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	opConnect = "connect to"
	opAccept  = "accept from"
)

// Connect asks the peer for a connection, and returns with the id's QP in RTS. Peer then has the
// answer. A refusal is a *RejectError. Wrong Params leave the id as it was; any other failure ends it.
// A peer that does not answer gives syscall.ETIMEDOUT after about a minute. Like every blocking step,
// Connect waits two minutes at most unless the context has a deadline.
//
// With Params.QPNum it returns at the answer: move that QP to RTS and call Establish. In the UDP
// port space it only asks where the peer's QP is, for Destination.
func (id *ID) Connect(ctx context.Context, params Params) error {
	_, err := id.await(ctx, opConnect, func() error { return id.connect(params) }, is(Established, ConnectResponse))
	return err
}

// StartConnect is Connect in the event style. It ends in Established (ConnectResponse with
// Params.QPNum), Rejected, Unreachable or ConnectError.
func (id *ID) StartConnect(params Params) error {
	return id.start(opConnect, func() error { return id.connect(params) })
}

func (id *ID) connect(params Params) error {
	return id.call(opConnect, func() error {
		asked, err := id.prepare(params, id.dataLimit(MaxConnectData, MaxDatagramConnectData), nil)
		if err != nil {
			return err
		}
		id.limitWait(opConnect, connecting)
		connect := id.drv.Connect
		if id.onIWARP() {
			connect = id.connectIWARP
		}
		if err := id.advance(connecting, func() error { return connect(asked) }); err != nil {
			return id.fail(opConnect, err)
		}
		return nil
	}, routeResolved)
}

func (id *ID) dataLimit(connected, datagram int) int {
	if id.datagram() {
		return datagram
	}
	return connected
}

// prepare settles what the id asks of its peer, and makes a QP if one is due.
func (id *ID) prepare(params Params, maxData int, request *Peer) (driver.CMParams, error) {
	asked, err := params.resolve(id.Device(), maxData, request)
	if err != nil {
		return asked, err
	}
	if id.queues.Load() == nil && !params.qpNum.set {
		if err := id.createQP(id.cfg.QP); err != nil {
			return asked, err
		}
	}
	if q := id.queues.Load(); q != nil {
		if params.qpNum.or(q.qp.Num()) != q.qp.Num() {
			return asked, errors.New("QPNum names another QP than the id's own; leave it out")
		}
		asked.QPNum, asked.SRQ = q.qp.Num(), q.qp.SRQ() != nil
		if err := id.offerECE(q.qp); err != nil {
			return asked, err
		}
	}
	id.asked = some(asked)
	return asked, nil
}

func (id *ID) finishConnect() error {
	if id.onIWARP() {
		return id.finishConnectIWARP()
	}
	if err := id.takeECE(id.QP()); err != nil {
		return err
	}
	if err := id.bringUp(); err != nil {
		return err
	}
	return id.establish()
}

func (id *ID) establish() error {
	if id.onIWARP() {
		id.setPhase(established) // the device has done it
		return nil
	}
	return id.orPeerLeft(id.advance(established, id.drv.Establish))
}

// orPeerLeft explains the EINVAL of a driver whose half-made connection is gone.
func (id *ID) orPeerLeft(err error) error {
	if p := id.currentPhase(); errors.Is(err, syscall.EINVAL) && (p == requested || p == responded) {
		return errPeerLeft
	}
	return err
}

// Establish tells the peer that the QP named by Params.QPNum is ready, which completes Connect.
func (id *ID) Establish() error {
	return id.call(opConnect, func() error {
		if err := id.establish(); err != nil {
			return id.fail(opConnect, err)
		}
		return nil
	}, responded)
}

// Accept takes the id's QP to RTS, answers the request, and waits until the peer is ready too.
// The peer's data may arrive before that, into receives posted earlier; it is never lost. Accept
// succeeds for a peer that connects, sends and disconnects at once.
//
// Wrong Params leave the id as it was; any other failure ends it. If the peer has given up, the
// error matches syscall.ECONNABORTED or is a *RejectError. With Params.QPNum, move that QP to RTS first.
func (id *ID) Accept(ctx context.Context, params Params) error {
	ends := is(Established)
	if id.datagram() {
		ends = nil
	}
	_, err := id.await(ctx, opAccept, func() error { return id.accept(params) }, ends)
	return err
}

// StartAccept is Accept in the event style. It ends in Established, Rejected or Unreachable; in the
// UDP port space it is complete when it returns.
func (id *ID) StartAccept(params Params) error {
	return id.start(opAccept, func() error { return id.accept(params) })
}

func (id *ID) accept(params Params) error {
	return id.call(opAccept, func() error {
		asked, err := id.prepare(params, id.dataLimit(MaxAcceptData, MaxDatagramReplyData), new(id.Peer()))
		if err != nil {
			return err
		}
		next := established
		if !id.datagram() {
			next, err = accepting, id.bringUp()
			id.limitWait(opAccept, accepting)
		}
		accept := id.drv.Accept
		if id.onIWARP() {
			accept = id.acceptIWARP
		}
		if err == nil {
			err = id.orPeerLeft(id.advance(next, func() error { return accept(asked) }))
		}
		if err != nil {
			return id.fail(opAccept, err)
		}
		return nil
	}, requested)
}

// Reject refuses a request, or the answer to a Connect with Params.QPNum, and closes the id. The
// peer gets data, up to MaxRejectData or MaxDatagramReplyData bytes, in its RejectError. Longer data
// leaves the id as it was.
func (id *ID) Reject(data []byte) error {
	err := id.call("reject", func() error {
		if err := checkData(data, id.dataLimit(MaxRejectData, MaxDatagramReplyData)); err != nil {
			return err
		}
		if err := id.drv.Reject(data); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, syscall.ECONNRESET) { // else the peer has left already
			return err
		}
		return nil
	}, requested, responded)
	if err != nil {
		return err
	}
	return id.Close()
}

// Notify completes an accept whose last message was lost. Call it when a QP that the caller moves
// itself has had data, or the event sideway.EventCommEstablished, before the id is established.
func (id *ID) Notify() error { return id.call("notify", id.notify, accepting, established) }

func (id *ID) notify() error {
	if id.currentPhase() != accepting || id.onIWARP() { // TCP loses no message
		return nil
	}
	if err := id.drv.Notify(); !errors.Is(err, syscall.EISCONN) {
		return err
	}
	return nil
}

// Disconnect ends the connection: the id's QP goes to ERR, which flushes what is posted, and the peer
// is told. It does not wait for the peer, and does nothing on an id that has ended. Wait for the
// completions of sends first, or they may be lost. An Accept that waits fails with ErrDisconnected.
func (id *ID) Disconnect() error {
	const op = "disconnect from"
	err := id.call(op, func() error {
		if id.datagram() {
			return errors.New("an id in the UDP port space has no connection; close it")
		}
		why := id.fail(opConnection, ErrDisconnected) // which is no failure of this call
		if id.blocking && id.currentPhase() == accepting {
			// No event comes until the peer is ready, which it may never be.
			id.channel.push(Event{Type: Disconnected, ID: id, Err: why})
		}
		return nil
	}, established, accepting)
	if id.ended() != nil {
		return nil
	}
	return err
}
