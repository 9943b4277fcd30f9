package endpoint

// This file sets a connection up, in these steps:
//
//  1. Config.Resolve or a Listener creates the endpoint, which then has a device and a route.
//  2. enable makes its QP and buffers, and posts its receives.
//  3. beginHandshake puts this side's limits in the connection manager's private data, and the engine
//     exchanges those with the peer's.
//  4. finishHandshake takes the peer's limits, and has the engine hand over completions from then on.

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/engine"
)

const (
	// sendQueueSize is the size of the QP's send queue. It is the smallest with which
	// blocks of 4 KiB fill a link of 400 Gb/s that has a round trip of 5 µs.
	sendQueueSize = 128
	// wantInline is the inline size to ask for, which most devices grant.
	// On mlx5 a request then takes 512 bytes, and the ring 64 KiB.
	wantInline = 256
	minSends   = 4
)

// Dial connects to a "host:port", with the zero Config and no data.
func Dial(ctx context.Context, address string) (*Endpoint, error) {
	return Config{}.Dial(ctx, address, nil)
}

// Dial is Resolve and then Connect. It tries each address of the host until one answers.
func (c Config) Dial(ctx context.Context, address string, data []byte) (*Endpoint, error) {
	c, err := c.complete()
	if err := cmp.Or(err, checkData(data, MaxConnectData)); err != nil {
		return nil, err
	}
	var e *Endpoint
	_, err = engine.Dial(ctx, c.engine(), address, func(conn *engine.Conn) error {
		e = newEndpoint(conn, c)
		err := e.Connect(ctx, data)
		if err != nil {
			_ = e.Close() // the first error says more
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return e, nil
}

// Resolve makes an endpoint for a "host:port". It finds the device and the route, without a
// word to the peer.
func (c Config) Resolve(ctx context.Context, address string) (*Endpoint, error) {
	c, err := c.complete()
	if err != nil {
		return nil, err
	}
	conn, err := engine.Resolve(ctx, c.engine(), address)
	if err != nil {
		return nil, err
	}
	return newEndpoint(conn, c), nil
}

func checkData(data []byte, limit int) error {
	if len(data) > limit {
		return errors.Wrapf(ErrTooLarge, "%d bytes of data for the peer, where %d fit; send the rest as a message", len(data), limit)
	}
	return nil
}

// Enable makes the endpoint's queues and buffers. It then takes memory and receives, and no more
// bindings. Connect and Accept call it, and a second call does nothing. A failure ends the endpoint.
func (e *Endpoint) Enable() error { return e.enable(context.Background()) }

func (e *Endpoint) enable(ctx context.Context) error {
	e.setup.Lock()
	defer e.setup.Unlock()
	e.conn.Lock()
	err := e.checkPhase("enable", created, connected)
	isEnabled := e.phase != created
	e.conn.Unlock()
	if err != nil || isEnabled {
		return err
	}
	granted, err := e.open(ctx)
	if e.side == sideAcceptor && ctx.Err() == nil && !e.conn.PeerLeft() {
		e.refusal = err
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	err = cmp.Or(err, e.checkPhase("enable", created, created))
	if err == nil {
		err = e.install(granted)
	}
	if err != nil {
		e.end(err)
	}
	return err
}

// resources are what the device has granted.
type resources struct {
	engine.Queues
	maxRequest     int // the port's longest message
	confirmsByRead bool
}

// open makes the device's objects, without the lock.
func (e *Endpoint) open(ctx context.Context) (r resources, err error) {
	port, err := e.Device().QueryPort(e.conn.Port())
	if err != nil {
		return r, err
	}
	r.maxRequest = int(min(cmp.Or(port.MaxMessageSize, math.MaxInt32), math.MaxInt32)) // 0 is unknown
	r.Queues, err = e.conn.Open(ctx, engine.Queues{PD: e.cfg.PD, Sends: sendQueueSize, Recvs: e.cfg.Frames, Inline: wantInline})
	if err != nil {
		return r, err
	}
	r.confirmsByRead = e.Device().Transport() == sideway.TransportIWARP
	if r.confirmsByRead {
		r.Sends /= 2 // any request may need a read behind it
	}
	frameSize := baseFrameSize(max(r.Recvs, minFrames))
	if r.Sends < minSends || r.Recvs < minFrames || r.maxRequest < frameSize {
		return r, errors.Errorf("%s grants %d sends and %d receives of %d bytes, but an endpoint needs %d and %d of %d",
			e.Device().Name(), r.Sends, r.Recvs, r.maxRequest, minSends, minFrames, frameSize)
	}
	return r, e.conn.Control(ctx, func() (err error) {
		e.mem.base, err = bridge.NewBuffer(r.PD, 2*r.Recvs*frameSize, sideway.LocalWrite)
		return err
	})
}

// install puts the resources to use, and posts the receives.
func (e *Endpoint) install(r resources) error {
	frames := r.Recvs
	frameSize := baseFrameSize(frames)
	recvBuffer := (e.cfg.RecvBuffer + recvBufferUnit - 1) / recvBufferUnit * recvBufferUnit
	e.phase = enabled
	e.pd = r.PD
	e.self = hello{frames: frames, eagerLimit: e.cfg.EagerLimit, recvBuffer: recvBuffer, maxMessage: uint64(e.cfg.MaxMessageSize)}
	e.countRegistration(e.mem.base.MR.Len())
	e.mem.maxBind = maxBindOf(e.Device())
	e.rma.chunk = min(r.maxRequest, maxChunk)
	e.resize.limit = min(r.maxRequest, max(maxDataPayload, e.cfg.EagerLimit)+frameOverhead+cacheLine-1) &^ (cacheLine - 1)
	e.sq = sendQueue{batch: e.conn.QP().Batch(), depth: r.Sends, confirmsByRead: r.confirmsByRead}

	sendBuffers := newSlab(e.mem.base, 0, frameSize, frames)
	e.tx = transmitter{base: sendBuffers, buffers: sendBuffers, inline: r.Inline}
	recvBuffers := newSlab(e.mem.base, frames*frameSize, frameSize, frames)
	e.rx = receiver{
		batch: e.conn.QP().RecvBatch(), base: recvBuffers, buffers: recvBuffers,
		granted: credits{frames: frames, notices: maxNotices, bytes: recvBuffer},
	}
	e.bindings.Shared.add(e)
	return e.rx.post()
}

// Connect asks the listener for a connection, with up to MaxConnectData bytes of data, and waits
// for the answer. A refusal is a *RejectError. Data that is too long, or a wrong phase, leaves the
// endpoint as it was; any other failure ends it.
func (e *Endpoint) Connect(ctx context.Context, data []byte) error {
	return e.handshake(ctx, sideDialer, data)
}

// Accept answers a request from Listener.Next, with up to MaxAcceptData bytes of data, and waits
// until the peer is ready. It fails on the terms of Connect.
func (e *Endpoint) Accept(ctx context.Context, data []byte) error {
	return e.handshake(ctx, sideAcceptor, data)
}

// StartConnect is Connect that does not wait. Unless it fails, the bound event queue gets
// EventConnected or EventError.
func (e *Endpoint) StartConnect(data []byte) error {
	return e.startHandshake(sideDialer, data)
}

// StartAccept is Accept that does not wait, on the terms of StartConnect.
func (e *Endpoint) StartAccept(data []byte) error {
	return e.startHandshake(sideAcceptor, data)
}

// outcomeTo says who is told the outcome of a handshake.
type outcomeTo uint8

const (
	toCaller outcomeTo = iota
	toEventQueue
)

func (e *Endpoint) handshake(ctx context.Context, as side, data []byte) error {
	exchange, err := e.beginHandshake(ctx, as, data, toCaller)
	if err != nil {
		return err
	}
	return exchange()
}

func (e *Endpoint) startHandshake(as side, data []byte) error {
	exchange, err := e.beginHandshake(context.Background(), as, data, toEventQueue)
	if err != nil {
		return err
	}
	go func() { _ = exchange() }() // the event queue gets the outcome
	return nil
}

// beginHandshake checks the call, enables the endpoint, and enters the connecting phase. It
// returns the rest of the handshake, which blocks until the peer has answered.
func (e *Endpoint) beginHandshake(ctx context.Context, as side, data []byte, outcome outcomeTo) (exchange func() error, err error) {
	call, dataLimit, send := "connect", MaxConnectData, e.conn.Connect
	if as == sideAcceptor {
		call, dataLimit, send = "accept", MaxAcceptData, e.conn.Accept
	}
	e.conn.Lock()
	err = cmp.Or(e.checkSide(call, as), checkData(data, dataLimit))
	if err == nil && outcome == toEventQueue && e.bindings.Events == nil {
		err = errors.Errorf("cannot start to %s with no event queue to tell the outcome; bind one first", call)
	}
	e.conn.Unlock()
	if err != nil {
		return nil, err
	}
	if err := e.enable(ctx); err != nil {
		return nil, err
	}

	e.conn.Lock()
	defer e.conn.Unlock()
	// Another call may have come in between, while the lock was released.
	if err := e.checkSide(call, as); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(ctx)
	e.phase = connecting
	e.stopConnect = stop
	e.shutdown.eventDue = outcome == toEventQueue
	privateData := e.self.encode(data)
	return func() error {
		defer stop()
		return e.finishHandshake(send(ctx, privateData))
	}, nil
}

// checkSide refuses a call that is for the other side of a connection, or comes too late.
func (e *Endpoint) checkSide(call string, as side) error {
	switch {
	case as == e.side:
		return e.checkPhase(call, created, enabled)
	case as == sideAcceptor:
		return fmt.Errorf("%w: cannot %s, for the endpoint is no request from a listener; call Connect", ErrWrongPhase, call)
	}
	return fmt.Errorf("%w: cannot %s, for the endpoint is a peer's request; call Accept or Reject", ErrWrongPhase, call)
}

// finishHandshake takes the outcome of the exchange with the peer, and either enters the connected
// phase or ends the endpoint.
func (e *Endpoint) finishHandshake(err error) error {
	if err == nil {
		err = e.startConnection()
	} else {
		err = explainRejection(err)
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	switch {
	case err == nil:
		e.noteConnected()
		return nil
	case e.shutdown.isClosed():
		err = sideway.ErrClosed
	case e.shutdown.local != localOpen:
		err = ErrShutdown
	}
	e.end(err)
	return err
}

// startConnection applies the peer's limits, and has the engine start to hand over completions.
func (e *Endpoint) startConnection() error {
	// The side that accepts has had the peer's hello since the request.
	peer, data := e.peer, e.peerData
	if e.side == sideDialer {
		var err error
		peer, data, err = parseHello(e.conn.Peer().PrivateData)
		if err != nil {
			e.conn.Disconnect()
			return err
		}
	}
	e.conn.Lock()
	e.peer = peer
	e.peerData = data
	e.eagerLimit = min(e.self.eagerLimit, peer.eagerLimit)
	e.maxMessage = int(min(e.self.maxMessage, peer.maxMessage))
	e.tx.credits = credits{frames: peer.frames, notices: maxNotices, bytes: peer.recvBuffer}
	e.tx.peerSize = baseFrameSize(peer.frames)
	e.conn.Unlock()
	return e.conn.Start((*handler)(e))
}

// noteConnected enters the connected phase, unless that has been done. The handler calls it too, since the
// first completion may come before finishHandshake has got the lock.
func (e *Endpoint) noteConnected() {
	if e.phase == connecting {
		e.becomeConnected()
	}
}

// becomeConnected is a function of its own so that noteConnected, which every batch of completions calls, is
// inlined.
func (e *Endpoint) becomeConnected() {
	e.phase = connected
	e.shutdown.eventDue = true
	e.bindings.Events.put(Event{Type: EventConnected, Endpoint: e})
	e.progress()
}

// rejection has our message for a refused dial, and also wraps the connection manager's error, which tells
// Dial to try no further address.
type rejection struct {
	ours   error
	theirs *cm.RejectError
}

func (r rejection) Error() string   { return r.ours.Error() }
func (r rejection) Unwrap() []error { return []error{r.ours, r.theirs} }

// explainRejection turns the connection manager's error for a request that the peer has rejected into a
// *RejectError, or into the reason why the rejection cannot be read.
func explainRejection(err error) error {
	var refusal *cm.RejectError
	if !errors.As(err, &refusal) || refusal.Reason != cm.RejectByPeer {
		return err
	}
	if refusal.Refusal != 0 {
		// The listener could not take the connection, and has said why.
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, err)
	}
	data, err := parsePreamble(refusal.PrivateData, preambleLen)
	// A request that is closed is rejected with nothing but zeros.
	if err == nil || !slices.ContainsFunc(refusal.PrivateData, func(b byte) bool { return b != 0 }) {
		err = &RejectError{data}
	}
	return rejection{err, refusal}
}

// Reject refuses a request from Listener.Next, with up to MaxRejectData bytes for the peer's
// RejectError, and closes the endpoint. Longer data leaves it as it was.
func (e *Endpoint) Reject(data []byte) error {
	e.conn.Lock()
	err := cmp.Or(e.checkSide("reject", sideAcceptor), checkData(data, MaxRejectData))
	if err == nil {
		e.shutdown.close = closeCalled
		e.end(sideway.ErrClosed)
	}
	e.conn.Unlock()
	if err != nil {
		return err
	}
	return e.free(func() error { return e.conn.Reject(encodeRejection(data)) })
}
