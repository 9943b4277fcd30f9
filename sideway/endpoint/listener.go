package endpoint

import (
	"context"
	"net/netip"
	"sync"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/link"
)

// Listener gives connection requests. All its methods may be called concurrently.
type Listener struct {
	link *link.Listener
	cfg  Config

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
	l, err := link.Listen(ctx, c.link(), address)
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancel(context.Background())
	return &Listener{link: l, cfg: c, life: life, end: end}, nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.link.Addr() }

// Err returns why the listener has ended, or nil. While it is nil, a call that failed can be repeated.
func (l *Listener) Err() error { return l.link.Err() }

// Accept waits for a request, and accepts it with no data. It passes over a handshake that
// fails, which any peer can cause. To see why one fails, or to keep a slow peer from holding up
// the others, call Next, and Endpoint.Accept on a goroutine of its own.
func (l *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	for {
		e, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		if err := e.Enable(); err != nil && !e.link.PeerLeft() {
			_ = e.Close() // the first error says more
			return nil, err
		}
		if l.accept(ctx, e) == nil {
			return e, nil
		}
		_ = e.Close() // there is nobody to tell
	}
}

// accept gives the handshake up when the listener is closed.
func (l *Listener) accept(ctx context.Context, e *Endpoint) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.life, cancel)()
	return e.Accept(ctx, nil)
}

// Next waits for a request, and returns its endpoint to Accept, Reject or Close. That has its
// addresses and PeerData, and lives on when the listener is closed. Peers that speak another
// protocol are rejected, and passed over.
func (l *Listener) Next(ctx context.Context) (*Endpoint, error) {
	l.mu.Lock()
	bound := l.bound
	l.mu.Unlock()
	if bound {
		return nil, errors.Wrap(ErrWrongPhase, "the listener's requests go to its event queue; take them from there")
	}
	for {
		if e, err := l.next(ctx); !errors.Is(err, ErrProtocol) {
			return e, err
		}
	}
}

func (l *Listener) next(ctx context.Context) (*Endpoint, error) {
	conn, err := l.link.Next(ctx)
	if err != nil {
		return nil, err
	}
	e := newEndpoint(conn, l.cfg)
	e.requested = true
	if e.peer, e.peerData, err = parseHello(conn.Peer().PrivateData); err != nil {
		err = errors.Wrapf(err, "request from %v", conn.RemoteAddr())
		_ = conn.Reject(encodeRejection(nil)) // which tells our version, if the peer is still there
		return nil, err
	}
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

func (l *Listener) forwardTo(events *EventQueue) {
	for alive := true; alive; {
		e, err := l.next(context.Background())
		alive = err == nil || l.Err() == nil
		event := Event{Type: EventRequest, Listener: l, Endpoint: e, Err: err, taken: make(chan struct{})}
		if err != nil {
			if event.Type = EventError; l.life.Err() != nil {
				return
			}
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
	return l.link.Close()
}
