package endpoint

// This file sets a connection up. An endpoint is created with a device and a route. Enable makes
// its QP and buffers, and posts its receives. The handshake then exchanges each side's limits in
// the connection manager's private data, and the engine begins to hand it completions.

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
	// sendQueueSize is the size of the QP's send queue in all. It is the least with which
	// blocks of 4 KiB fill a link of 400 Gb/s that has a round trip of 5 µs.
	sendQueueSize = 128
	// wantInline is what most devices grant. On mlx5 a request then takes 512 bytes, and the ring 64 KiB.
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
	err := e.needPhase("enable", created, connected)
	fresh := e.phase == created
	e.conn.Unlock()
	if err != nil || !fresh {
		return err
	}
	granted, err := e.open(ctx)
	if e.requested && ctx.Err() == nil && !e.conn.PeerLeft() {
		e.refusal = err
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	err = cmp.Or(err, e.needPhase("enable", created, created))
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
	maxRequest int // the port's longest message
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
	frames, frameSize := r.Recvs, baseFrameSize(r.Recvs)
	window := (e.cfg.RecvBuffer + windowUnit - 1) / windowUnit * windowUnit
	e.phase, e.pd = enabled, r.PD
	e.self = hello{frames: frames, eagerLimit: e.cfg.EagerLimit, window: window, maxMessage: uint64(e.cfg.MaxMessageSize)}
	e.countRegistration(e.mem.base.MR.Len())
	e.mem.maxBind = maxBindOf(e.Device())
	e.transfers.chunk = min(r.maxRequest, maxChunk)
	e.growth.limit = min(r.maxRequest, max(maxDataPayload, e.cfg.EagerLimit)+frameOverhead+cacheLine-1) &^ (cacheLine - 1)
	e.sq = sendQueue{batch: e.conn.QP().Batch(), depth: r.Sends}
	if e.Device().Transport() == sideway.TransportIWARP {
		e.sq.confirms, e.sq.depth = true, r.Sends/2
	}

	sendBuffers := newSlab(e.mem.base, 0, frameSize, frames)
	e.tx = transmitter{base: sendBuffers, buffers: sendBuffers, inline: r.Inline}
	recvBuffers := newSlab(e.mem.base, frames*frameSize, frameSize, frames)
	e.rx = receiver{
		batch: e.conn.QP().RecvBatch(), base: recvBuffers, buffers: recvBuffers,
		granted: credits{frames: frames, notices: maxNotices, bytes: window},
	}
	e.bindings.Shared.add(e)
	return e.rx.post()
}

// Connect asks the listener for a connection, with up to MaxConnectData bytes of data, and waits
// for the answer. A refusal is a *RejectError. Data that is too long, or a wrong phase, leaves the
// endpoint as it was; any other failure ends it.
func (e *Endpoint) Connect(ctx context.Context, data []byte) error {
	return e.shakeHands(ctx, false, data, false)
}

// Accept answers a request from Listener.Next, with up to MaxAcceptData bytes of data, and waits
// until the peer is ready. It fails on the terms of Connect.
func (e *Endpoint) Accept(ctx context.Context, data []byte) error {
	return e.shakeHands(ctx, true, data, false)
}

// StartConnect is Connect that does not wait. Unless it fails, the bound event queue gets
// EventConnected or EventError.
func (e *Endpoint) StartConnect(data []byte) error {
	return e.shakeHands(context.Background(), false, data, true)
}

// StartAccept is Accept that does not wait, on the terms of StartConnect.
func (e *Endpoint) StartAccept(data []byte) error {
	return e.shakeHands(context.Background(), true, data, true)
}

func (e *Endpoint) shakeHands(ctx context.Context, accepts bool, data []byte, inBackground bool) error {
	call, limit, exchange := "connect", MaxConnectData, e.conn.Connect
	if accepts {
		call, limit, exchange = "accept", MaxAcceptData, e.conn.Accept
	}
	e.conn.Lock()
	err := cmp.Or(e.needSide(call, accepts), checkData(data, limit))
	if err == nil && inBackground && e.bindings.Events == nil {
		err = errors.Errorf("cannot start to %s with no event queue to tell the outcome; bind one first", call)
	}
	e.conn.Unlock()
	if err != nil {
		return err
	}
	if err := e.enable(ctx); err != nil {
		return err
	}

	e.conn.Lock()
	if err := e.needSide(call, accepts); err != nil {
		e.conn.Unlock()
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	e.phase, e.stopConnect, e.ending.announces = connecting, stop, inBackground
	greeting := e.self.encode(data)
	e.conn.Unlock()

	finish := func() error {
		defer stop()
		return e.start(exchange(ctx, greeting))
	}
	if !inBackground {
		return finish()
	}
	go func() { _ = finish() }() // the event tells
	return nil
}

// needSide refuses a call that is for the other side of a connection, or comes too late.
func (e *Endpoint) needSide(call string, requested bool) error {
	switch {
	case requested == e.requested:
		return e.needPhase(call, created, enabled)
	case requested:
		return fmt.Errorf("%w: cannot %s, for the endpoint is no request from a listener; call Connect", ErrWrongPhase, call)
	}
	return fmt.Errorf("%w: cannot %s, for the endpoint is a peer's request; call Accept or Reject", ErrWrongPhase, call)
}

// start takes the outcome of the handshake.
func (e *Endpoint) start(err error) error {
	peer, data := e.peer, e.peerData
	if err != nil {
		err = explainRejection(err)
	} else if !e.requested {
		peer, data, err = parseHello(e.conn.Peer().PrivateData)
		if err != nil {
			e.conn.Disconnect()
		}
	}
	started := false
	if err == nil {
		// The handler may be called as soon as the connection is started.
		e.conn.Lock()
		e.peer, e.peerData = peer, data
		e.eagerLimit, e.maxMessage = min(e.self.eagerLimit, peer.eagerLimit), int(min(e.self.maxMessage, peer.maxMessage))
		e.tx.credits = credits{frames: peer.frames, notices: maxNotices, bytes: peer.window}
		e.tx.peerSize = baseFrameSize(peer.frames)
		e.conn.Unlock()
		err = e.conn.Start((*handler)(e))
		started = err == nil
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	if started {
		e.connect()
		return nil
	}
	if e.ending.closed {
		err = sideway.ErrClosed
	} else if e.ending.local != localOpen {
		err = ErrShutdown
	}
	e.end(err)
	return err
}

// connect enters the connected phase. The first completion may come before start gets to it.
func (e *Endpoint) connect() {
	if e.phase == connecting {
		e.becomeConnected()
	}
}

// becomeConnected stands apart so that connect, which each completion passes, is inlined.
func (e *Endpoint) becomeConnected() {
	e.phase, e.ending.announces = connected, true
	e.bindings.Events.put(Event{Type: EventConnected, Endpoint: e})
	e.advance()
}

// rejection keeps the connection manager's error behind ours, for Dial to try no further address.
type rejection struct {
	ours   error
	theirs *cm.RejectError
}

func (r rejection) Error() string   { return r.ours.Error() }
func (r rejection) Unwrap() []error { return []error{r.ours, r.theirs} }

func explainRejection(err error) error {
	var refusal *cm.RejectError
	if !errors.As(err, &refusal) || refusal.Reason != cm.RejectByPeer {
		return err
	}
	if refusal.Refusal != 0 {
		// The listener could not take the connection, and has said why.
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, err)
	}
	data, err := parseGreeting(refusal.PrivateData, greetingLen)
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
	err := cmp.Or(e.needSide("reject", true), checkData(data, MaxRejectData))
	if err == nil {
		e.ending.closed = true
		e.end(sideway.ErrClosed)
	}
	e.conn.Unlock()
	if err != nil {
		return err
	}
	return e.free(func() error { return e.conn.Reject(encodeRejection(data)) })
}
