package endpoint

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/link"
)

const (
	// wantSends keeps a NIC busy with small blocks; wantInline is what most devices grant.
	wantSends, wantInline = 256, 256
	minSends              = 4
)

// Dial connects to a "host:port", with the zero Config and no data.
func Dial(ctx context.Context, address string) (*Endpoint, error) {
	return Config{}.Dial(ctx, address, nil)
}

// Dial is Resolve and then Connect. It tries each address of the host until one answers.
func (c Config) Dial(ctx context.Context, address string, data []byte) (*Endpoint, error) {
	c, err := c.complete()
	if err = cmp.Or(err, checkData(data, MaxConnectData)); err != nil {
		return nil, err
	}
	var e *Endpoint
	_, err = link.Dial(ctx, c.link(), address, func(conn *link.Conn) error {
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
	conn, err := link.Resolve(ctx, c.link(), address)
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
func (e *Endpoint) Enable() error {
	e.setup.Lock()
	defer e.setup.Unlock()
	e.link.Lock()
	err := e.needPhase("enable", created, connected)
	fresh := e.phase == created
	e.link.Unlock()
	if err != nil || !fresh {
		return err
	}
	plan, err := e.open()
	e.link.Lock()
	defer e.link.Unlock()
	if err = cmp.Or(err, e.needPhase("enable", created, created)); err == nil {
		err = e.install(plan)
	}
	if err != nil {
		e.end(err)
	}
	return err
}

// plan is what the device has granted.
type plan struct {
	link.Queues
	eagerLimit int
	chunk      int
}

// open makes the device's objects.
func (e *Endpoint) open() (p plan, err error) {
	port, err := e.Device().QueryPort(e.link.Port())
	if err != nil {
		return p, err
	}
	if p.Queues, err = e.link.Open(link.Queues{PD: e.cfg.PD, Sends: wantSends, Recvs: e.cfg.Frames, Inline: wantInline}); err != nil {
		return p, err
	}
	p.chunk = int(min(port.MaxMessageSize, maxChunk))
	p.eagerLimit = int(min(port.MaxMessageSize-frameOverhead, int64(e.cfg.EagerLimit)))
	if p.Sends < minSends || p.Recvs < minFrames || p.eagerLimit < minEagerLimit {
		return p, errors.Errorf("%s grants %d sends and %d receives of %d bytes, but an endpoint needs %d and %d of %d",
			e.Device().Name(), p.Sends, p.Recvs, port.MaxMessageSize, minSends, minFrames, minEagerLimit+frameOverhead)
	}
	return p, link.Control(func() (err error) {
		e.mem.buffers, err = bridge.NewBuffer(e.link.PD(), (2*p.Recvs+bounceBuffers)*stride(p.eagerLimit), sideway.LocalWrite)
		return err
	})
}

// stride keeps frames on cache lines of their own.
func stride(eagerLimit int) int { return (eagerLimit + frameOverhead + 63) &^ 63 }

func (e *Endpoint) install(p plan) error {
	cut := 0
	buffers := func(n int) (all []sideway.Buffer) {
		for range n {
			all = append(all, e.mem.buffers.MR.Range(cut, p.eagerLimit+frameOverhead))
			cut += stride(p.eagerLimit)
		}
		return all
	}
	e.phase, e.pd = enabled, p.PD
	window := (e.cfg.RecvBuffer + windowUnit - 1) / windowUnit * windowUnit
	e.self = hello{p.Recvs, p.eagerLimit, window, uint64(e.cfg.MaxMessageSize)}
	e.sq = sendQueue{batch: e.link.QP().Batch(), depth: p.Sends}
	e.tx = transmitter{frames: buffers(p.Recvs), inline: p.Inline}
	e.rma.chunk, e.rma.bounce = p.chunk, buffers(bounceBuffers)
	e.mem.useWindows = trustsWindows(e.Device())
	if bridge.QuirksOf(e.Device()).CutsReads {
		e.rma.witness = part(e.rma.bounce[0], p.eagerLimit, 1) // a bounce buffer needs no room for headers
	}
	e.in.frames, e.in.batch = buffers(p.Recvs), e.link.QP().RecvBatch()
	e.in.granted = credits{p.Recvs, maxNotices, window}
	for i := range e.in.frames {
		e.in.emptied = append(e.in.emptied, i)
	}
	e.bindings.Shared.add(e)
	return e.in.repost()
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
	call, limit, exchange := "connect", MaxConnectData, e.link.Connect
	if accepts {
		call, limit, exchange = "accept", MaxAcceptData, e.link.Accept
	}
	e.link.Lock()
	err := cmp.Or(e.needSide(call, accepts), checkData(data, limit))
	if err == nil && inBackground && e.bindings.Events == nil {
		err = errors.Errorf("cannot start to %s with no event queue to tell the outcome; bind one first", call)
	}
	e.link.Unlock()
	if err != nil {
		return err
	}
	if err := e.Enable(); err != nil {
		return err
	}

	e.link.Lock()
	if err := e.needSide(call, accepts); err != nil {
		e.link.Unlock()
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	e.phase, e.stopConnect, e.exit.announces = connecting, stop, inBackground
	greeting := e.self.encode(data)
	e.link.Unlock()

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
		if peer, data, err = parseHello(e.link.Peer().PrivateData); err != nil {
			e.link.Disconnect()
		}
	}
	started := false
	if err == nil {
		// The handler may be called as soon as the link is started.
		e.link.Lock()
		e.peer, e.peerData = peer, data
		e.eagerLimit, e.maxMessage = min(e.self.eagerLimit, peer.eagerLimit), int(min(e.self.maxMessage, peer.maxMessage))
		e.tx.credits = credits{peer.frames, maxNotices, peer.window}
		e.link.Unlock()
		err = e.link.Start((*handler)(e))
		started = err == nil
	}
	e.link.Lock()
	defer e.link.Unlock()
	if started {
		e.connect()
		return nil
	}
	if e.exit.closed {
		err = sideway.ErrClosed
	} else if e.exit.leaving {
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
	e.phase, e.exit.announces = connected, true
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
	data, err := parseGreeting(refusal.PrivateData, greetingLen)
	// A request that is closed, or finds the backlog full, is rejected with nothing but zeros.
	if err == nil || !slices.ContainsFunc(refusal.PrivateData, func(b byte) bool { return b != 0 }) {
		err = &RejectError{data}
	}
	return rejection{err, refusal}
}

// Reject refuses a request from Listener.Next, with up to MaxRejectData bytes for the peer's
// RejectError, and closes the endpoint. Longer data leaves it as it was.
func (e *Endpoint) Reject(data []byte) error {
	e.link.Lock()
	err := cmp.Or(e.needSide("reject", true), checkData(data, MaxRejectData))
	if err == nil {
		e.exit.closed = true
		e.end(sideway.ErrClosed)
	}
	e.link.Unlock()
	if err != nil {
		return err
	}
	return e.release(func() error { return e.link.Reject(encodeRejection(data)) })
}
