package cm

// This file answers a request. listen.go lists the steps of the side that accepts.

import (
	"context"
	"errors"
	"syscall"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// Accept takes the id's QP to RTS, answers the request, and waits until the peer is ready too.
// The peer's data may arrive before that, into receives posted earlier; it is never lost. Accept
// succeeds for a peer that connects, sends and disconnects at once.
//
// Wrong Params leave the id as it was; any other failure ends it. If the peer has given up, the
// error matches syscall.ECONNABORTED or is a *RejectError. With Params.QPNum, move that QP to RTS first.
func (id *ID) Accept(ctx context.Context, params Params) error {
	isLast := eventIs(Established)
	if id.isDatagram() {
		isLast = nil // the reply is the last message
	}
	_, err := id.runBlocking(ctx, opAccept, func() error { return id.accept(params) }, isLast)
	return err
}

// StartAccept is Accept in the event style. It ends in Established, Rejected or Unreachable; in the
// UDP port space it is complete when it returns.
func (id *ID) StartAccept(params Params) error {
	return id.runAsync(opAccept, func() error { return id.accept(params) })
}

func (id *ID) accept(params Params) error {
	return id.do(opAccept, func() error {
		reply, err := id.prepareMessage(params, id.dataLimit(MaxAcceptData, MaxDatagramReplyData), new(id.Peer()))
		if err != nil {
			return err
		}
		if err := id.sendReply(reply); err != nil {
			return id.abort(opAccept, err)
		}
		return nil
	}, stateRequested)
}

// sendReply takes the QP to RTS, and sends the reply that accepts the request.
func (id *ID) sendReply(reply driver.CMParams) error {
	next := stateEstablished // a UD queue pair is in RTS from the start, and nothing follows its reply
	if !id.isDatagram() {
		if err := id.moveToRTS(); err != nil {
			return err
		}
		next = stateAccepting
		id.startAnswerTimer(opAccept, stateAccepting)
	}
	err := id.enterState(next, func() error {
		if id.onIWARP() {
			return id.acceptIWARP(reply)
		}
		return id.drv.Accept(reply)
	})
	return id.explainEINVAL(err)
}

// Notify completes an accept whose last message was lost. Call it when a QP that the caller moves
// itself has had data, or the event sideway.EventCommEstablished, before the id is established.
func (id *ID) Notify() error { return id.do("notify", id.notify, stateAccepting, stateEstablished) }

func (id *ID) notify() error {
	if id.currentState() != stateAccepting || id.onIWARP() { // TCP loses no message
		return nil
	}
	err := id.drv.Notify()
	if errors.Is(err, syscall.EISCONN) { // the message has arrived after all
		return nil
	}
	return err
}

// Reject refuses a request, or the answer to a Connect with Params.QPNum, and closes the id. The
// peer gets data, up to MaxRejectData or MaxDatagramReplyData bytes, in its RejectError. Longer data
// leaves the id as it was.
func (id *ID) Reject(data []byte) error {
	err := id.do("reject", func() error {
		if err := checkData(data, id.dataLimit(MaxRejectData, MaxDatagramReplyData)); err != nil {
			return err
		}
		err := id.drv.Reject(data)
		if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ECONNRESET) { // the peer has left already
			return nil
		}
		return err
	}, stateRequested, stateResponded)
	if err != nil {
		return err
	}
	return id.Close()
}
