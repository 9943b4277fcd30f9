package rsocket

import (
	"container/list"
	"context"
	"net"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway/internal/link"
)

// handshakeTimeout is how long a dialer may take to confirm the answer to its request.
const handshakeTimeout = 30 * time.Second

// Listener is a net.Listener over RDMA. It completes connections in the background, so a slow or
// silent dialer holds up no other. All its methods may be called concurrently.
type Listener struct {
	link *link.Listener
	cfg  Config

	life    context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup
	closing sync.Once
	ready   chan *Conn // with room for the backlog
	trouble chan error // what kept a request from being answered

	mu       sync.Mutex
	halfOpen list.List // of the context.CancelFunc of each handshake, oldest first
}

var _ net.Listener = (*Listener)(nil)

// Listen listens on a "host:port", with the zero Config.
func Listen(address string) (*Listener, error) { return Config{}.Listen(context.Background(), address) }

// Listen listens on a "host:port". An empty host stands for every address of every device, and
// port 0 for a free port. The context bounds only the look-up of a name.
func (c Config) Listen(ctx context.Context, address string) (*Listener, error) {
	c, err := c.complete()
	if err != nil {
		return nil, setupError(ctx, "listen", err)
	}
	hostPort, _ := CutPrefix(address)
	requests, err := link.Listen(ctx, c.link(), hostPort)
	if err != nil {
		return nil, setupError(ctx, "listen", err)
	}
	l := &Listener{link: requests, cfg: c, ready: make(chan *Conn, c.Backlog), trouble: make(chan error, 1)}
	l.life, l.end = context.WithCancelCause(context.Background())
	l.running.Go(l.serve)
	return l, nil
}

// Addr returns the listener's Addr.
func (l *Listener) Addr() net.Addr { return Addr{l.link.Addr()} }

// Accept waits for a connection, which is a *Conn.
func (l *Listener) Accept() (net.Conn, error) {
	conn, err := l.AcceptContext(context.Background())
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// AcceptContext is Accept that also ends with the context.
//
// If a dialer had to be refused for want of resources, such as locked memory, the error says so
// and is Temporary, like that of a TCP listener with no descriptor left. The listener still works.
func (l *Listener) AcceptContext(ctx context.Context) (*Conn, error) {
	err := context.Cause(l.life)
	if err == nil {
		select {
		case conn := <-l.ready:
			return conn, nil
		case cause := <-l.trouble:
			err = temporaryError{cause}
		case <-l.life.Done():
			err = context.Cause(l.life)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return nil, l.opError("accept", err)
}

type temporaryError struct{ error }

func (temporaryError) Temporary() bool { return true }
func (e temporaryError) Unwrap() error { return e.error }

func (l *Listener) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}

// Close frees the port, ends calls of Accept, and resets the connections that it has not given out.
func (l *Listener) Close() error {
	if l == nil {
		return nil
	}
	err := net.ErrClosed
	l.closing.Do(func() {
		l.end(net.ErrClosed)
		err = l.link.Close()
		l.running.Wait()
		for {
			select {
			case conn := <-l.ready:
				_ = conn.link.Close() // it was never the caller's
			default:
				return
			}
		}
	})
	return l.opError("close", err)
}

func (l *Listener) serve() {
	for l.life.Err() == nil {
		request, err := l.link.Next(l.life)
		if err == nil {
			err = l.answer(request)
		}
		if ended := l.link.Err(); ended != nil {
			l.end(ended)
		} else if err != nil && l.life.Err() == nil {
			select {
			case l.trouble <- err:
			default: // one is enough to tell
			}
		}
	}
}

// answer begins a handshake or refuses the request. Its error is a fault of this side.
func (l *Listener) answer(request *link.Conn) error {
	peer, wrong := parseHello(request.Peer().PrivateData)
	if wrong != nil || !l.makeRoom() {
		_ = request.Reject(nil) // fails only if the dialer has left
		return nil
	}
	conn, err := newConn(request, l.cfg)
	if err != nil {
		left := request.PeerLeft()
		if _ = request.Reject(nil); left {
			return nil
		}
		return err
	}
	ctx, cancel := context.WithTimeout(l.life, handshakeTimeout)
	l.mu.Lock()
	place := l.halfOpen.PushBack(cancel)
	l.mu.Unlock()
	l.running.Go(func() {
		defer cancel()
		made := request.Accept(ctx, conn.hello()) == nil && conn.start(peer) == nil
		if !l.settle(ctx, place, conn, made) {
			_ = request.Close() // there is nobody to tell
		}
	})
	return nil
}

// makeRoom reports whether the backlog can take one more. The oldest handshake gives way.
func (l *Listener) makeRoom() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ready)+l.halfOpen.Len() < l.cfg.Backlog {
		return true
	}
	oldest := l.halfOpen.Front()
	if oldest != nil {
		l.halfOpen.Remove(oldest).(context.CancelFunc)()
	}
	return oldest != nil
}

// settle ends a handshake, and reports whether its connection now waits for Accept.
func (l *Listener) settle(ctx context.Context, place *list.Element, conn *Conn, made bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.halfOpen.Remove(place)
	if !made || ctx.Err() != nil {
		return false
	}
	l.ready <- conn
	return true
}
