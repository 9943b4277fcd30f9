package endpoint

import (
	"context"
	"net/netip"
	"sync"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// Listener gives connection requests. All its methods may be called concurrently.
type Listener struct {
	requests *engine.Listener
	acceptor *engine.Acceptor[*Endpoint]
	cfg      Config

	mu      sync.Mutex
	bound   bool
	life    context.Context // ends with Close
	end     context.CancelFunc
	forward sync.WaitGroup
}

// Listen listens on a "host:port", with the zero Config.
func Listen(address string) (*Listener, error) {
	return Config{}.Listen(context.Background(), address)
}

// Listen listens on a "host:port". An empty host stands for every address, and port 0 for a free
// port. The context bounds only the look-up of a name. The endpoints inherit the Config.
func (c Config) Listen(ctx context.Context, address string) (*Listener, error) {
	c, err := c.complete()
	if err != nil {
		return nil, err
	}
	requests, err := engine.Listen(ctx, c.engine(), address)
	if err != nil {
		return nil, err
	}
	l := &Listener{requests: requests, cfg: c}
	l.acceptor = engine.NewAcceptor(requests, engine.Protocol[*Endpoint]{Handshake: l.handshake, Discard: discard})
	l.life, l.end = context.WithCancel(context.Background())
	return l, nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.requests.Addr() }

// Err returns why the listener has ended, or nil. While it is nil, a call that failed can be repeated.
func (l *Listener) Err() error { return l.requests.Err() }

// Accept waits for a connection, which it accepts with no data. Handshakes run concurrently, so a
// slow dialer holds up no other, and one that fails is logged and passed over. If a dialer has to
// be refused for a failure of this side's, such as a want of locked memory, both are told; Err is
// then nil, and the listener still works.
func (l *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	if err := l.checkUnbound(); err != nil {
		return nil, err
	}
	return l.acceptor.Accept(ctx)
}

func (l *Listener) handshake(ctx context.Context, request *engine.Conn) (*Endpoint, error) {
	e, err := l.endpointFor(request)
	if err != nil {
		return nil, err
	}
	if err := e.Accept(ctx, nil); err != nil {
		_ = e.Close() // the first error says more
		return nil, err
	}
	return e, nil
}

// discard breaks a connection that Accept never gave out, so that its dialer sees no orderly end.
func discard(e *Endpoint) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, _ = e.Shutdown(ctx), e.Close() // there is nobody to tell
}

// Next waits for a request, and returns its endpoint to Accept, Reject or Close. That has its
// addresses and PeerData, and lives on when the listener is closed. Peers that speak another
// protocol are rejected, and passed over.
func (l *Listener) Next(ctx context.Context) (*Endpoint, error) {
	if err := l.checkUnbound(); err != nil {
		return nil, err
	}
	for {
		e, err := l.next(ctx)
		if !errors.Is(err, ErrProtocol) {
			return e, err
		}
		if l.cfg.Logger != nil {
			l.cfg.Logger.InfoContext(ctx, "RDMA connection rejected", "local", l.Addr().String(), "error", err.Error())
		}
	}
}

func (l *Listener) checkUnbound() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.bound {
		return errors.Wrap(ErrWrongPhase, "the listener's requests go to its event queue; take them from there")
	}
	return nil
}

func (l *Listener) next(ctx context.Context) (*Endpoint, error) {
	request, err := l.requests.Next(ctx)
	if err != nil {
		return nil, err
	}
	return l.endpointFor(request)
}

// endpointFor makes the endpoint of a request, or rejects a dialer that speaks something else.
func (l *Listener) endpointFor(request *engine.Conn) (*Endpoint, error) {
	peer, data, err := parseHello(request.Peer().PrivateData)
	if err != nil {
		err = errors.Wrapf(err, "request from %v", request.RemoteAddr())
		_ = request.Reject(encodeRejection(nil)) // which tells our version, if the peer is still there
		return nil, err
	}
	e := newEndpoint(request, l.cfg)
	e.side = sideAcceptor
	e.peer = peer
	e.peerData = data
	return e, nil
}

// Bind sends the listener's requests to an event queue, in place of Next. The queue holds one of
// them at a time, and the others wait in the backlog.
func (l *Listener) Bind(events *EventQueue) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case events == nil:
		return errors.New("cannot bind a nil event queue; make one with new(EventQueue)")
	case l.life.Err() != nil:
		return sideway.ErrClosed
	case l.bound:
		return errors.Wrap(ErrWrongPhase, "the listener has an event queue already")
	}
	l.bound = true
	l.forward.Go(func() { l.forwardTo(events) })
	return nil
}

// forwardTo puts the listener's requests on an event queue, one at a time, until the listener ends.
func (l *Listener) forwardTo(events *EventQueue) {
	alive := true
	for alive {
		e, err := l.next(context.Background())
		alive = err == nil || l.Err() == nil
		event := Event{Type: EventRequest, Listener: l, Endpoint: e, Err: err, taken: make(chan struct{})}
		if err != nil {
			if l.life.Err() != nil {
				return
			}
			event.Type = EventError
		}
		events.put(event)
		select {
		case <-event.taken:
		case <-l.life.Done():
			if events.retract(event) && e != nil {
				_ = e.Close() // there is nobody to tell
			}
			return
		}
	}
}

// Close frees the port, rejects the requests that were not given out, and wakes those who wait.
func (l *Listener) Close() error {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	l.end()
	l.mu.Unlock()
	defer l.forward.Wait()
	return l.acceptor.Close()
}
