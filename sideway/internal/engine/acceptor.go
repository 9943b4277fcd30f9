package engine

// An Acceptor shakes hands with each dialer on a goroutine of its own, so that a slow or silent one
// holds up no other. Its memory is bounded by the backlog, which counts both the handshakes and the
// connections that wait for Accept:
//
//   - If connections fill the backlog, a request is refused.
//   - If handshakes fill the rest of it, the request waits for one of them to end, and the oldest is
//     canceled once it has lasted for handshakeGrace.
//
// A handshake that succeeds is always kept, even if it was being canceled, since its dialer may
// have been told already that its data has arrived.

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway/cm"
)

const (
	// handshakeTimeout is how long a dialer may take to confirm the answer to its request.
	handshakeTimeout = 30 * time.Second
	// handshakeGrace is how long it may take while another request waits for its place.
	handshakeGrace = 250 * time.Millisecond
)

var (
	errHandshakeTimeout = fmt.Errorf("the dialer did not confirm the connection within %v", handshakeTimeout)
	errEvicted          = fmt.Errorf("the dialer did not confirm the connection within %v, and the backlog is full", handshakeGrace)
)

// Protocol tells an Acceptor how to make connections of type T.
type Protocol[T any] struct {
	// Handshake takes a request through Open, Accept and Start, or rejects it. If it fails, the
	// acceptor closes the request, and refuses it first if it has had no answer.
	Handshake func(ctx context.Context, request *Conn) (T, error)
	// Discard closes a connection that Accept never gave out.
	Discard func(T)
}

// Acceptor completes a Listener's connections. All its methods may be called concurrently.
type Acceptor[T any] struct {
	listener *Listener
	protocol Protocol[T]
	life     context.Context // ends with the acceptor, and its cause is Err
	end      context.CancelCauseFunc
	running  sync.WaitGroup

	mu         sync.Mutex
	background bool          // requests are taken even while no Accept waits
	handshakes list.List     // of *handshake, oldest first
	ready      []T           // the connections that wait for Accept
	failure    error         // why this side last had to refuse a dialer, until Accept returns that
	changed    chan struct{} // closed and replaced when a handshake ends, or there is a failure
}

type handshake struct {
	began  time.Time
	cancel context.CancelCauseFunc
}

// NewAcceptor makes an acceptor that takes requests only while a call of Accept waits, so that the
// listener's Next can be used too. Close closes the listener.
func NewAcceptor[T any](l *Listener, protocol Protocol[T]) *Acceptor[T] {
	a := &Acceptor[T]{listener: l, protocol: protocol, changed: make(chan struct{})}
	a.life, a.end = context.WithCancelCause(context.Background())
	return a
}

// ServeInBackground makes the acceptor take all requests as they come, as a TCP listener does.
func (a *Acceptor[T]) ServeInBackground() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.background = true
	a.running.Go(func() { a.serve(a.life) })
}

// Accept waits for a connection. If a dialer had to be refused for a failure of this side's own,
// such as a want of locked memory, it returns that; Err is then nil, and the listener still works.
func (a *Acceptor[T]) Accept(ctx context.Context) (conn T, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	serving := a.background
	for {
		switch {
		case a.Err() != nil:
			return conn, a.Err()
		case len(a.ready) > 0:
			conn = a.ready[0]
			clear(a.ready[:1])
			a.ready = a.ready[1:]
			return conn, nil
		case a.failure != nil:
			err = a.failure
			a.failure = nil
			return conn, err
		case ctx.Err() != nil:
			return conn, ctx.Err()
		case !serving:
			serving = true
			var stop context.CancelFunc
			ctx, stop = context.WithCancel(ctx)
			defer stop()
			a.running.Go(func() { a.serve(ctx) })
		}
		a.awaitChange(ctx.Done(), nil)
	}
}

// Err returns why the acceptor has ended, or nil.
func (a *Acceptor[T]) Err() error { return context.Cause(a.life) }

// Close frees the port, ends the calls of Accept and the handshakes, and discards the connections
// that were not given out.
func (a *Acceptor[T]) Close() error {
	a.mu.Lock()
	a.end(net.ErrClosed)
	a.mu.Unlock()
	err := a.listener.Close()
	a.running.Wait()

	a.mu.Lock()
	unclaimed := a.ready
	a.ready = nil
	a.mu.Unlock()
	for _, conn := range unclaimed {
		a.protocol.Discard(conn)
	}
	return err
}

// awaitChange releases the lock until update is called, the acceptor ends, or either channel is ready.
func (a *Acceptor[T]) awaitChange(cancel <-chan struct{}, timeout <-chan time.Time) {
	changed := a.changed
	a.mu.Unlock()
	defer a.mu.Lock()
	select {
	case <-changed:
	case <-cancel:
	case <-timeout:
	case <-a.life.Done():
	}
}

// update runs f with the lock, and wakes the calls of awaitChange.
func (a *Acceptor[T]) update(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
	close(a.changed)
	a.changed = make(chan struct{})
}

// serve takes requests from the listener until the context or the acceptor ends.
func (a *Acceptor[T]) serve(ctx context.Context) {
	for ctx.Err() == nil && a.Err() == nil {
		request, err := a.listener.Next(ctx)
		switch {
		case err == nil:
			a.answer(request)
		case a.listener.Err() != nil:
			a.end(a.listener.Err())
		case ctx.Err() == nil:
			a.listener.countRefusal(err)
			a.listener.cfg.Logger.Warn("RDMA connection refused", "local", a.listener.Addr().String(), "error", err.Error())
			a.update(func() { a.failure = err })
		}
	}
}

// answer starts the handshake of a request, or refuses it if the backlog is full.
func (a *Acceptor[T]) answer(request *Conn) {
	ctx, cancel := context.WithCancelCause(a.life)
	place := a.admit(cancel)
	if place == nil {
		cancel(nil)
		if a.Err() != nil {
			_ = request.Close() // there is nobody to tell
			return
		}
		request.log(slog.LevelWarn, "RDMA connection refused", cm.ErrBacklogFull)
		_ = request.Refuse(cm.ErrBacklogFull) // there is nobody to tell
		return
	}
	a.running.Go(func() {
		defer cancel(nil)
		ctx, stopTimer := context.WithTimeoutCause(ctx, handshakeTimeout, errHandshakeTimeout)
		defer stopTimer()
		conn, err := a.protocol.Handshake(ctx, request)
		var failure error
		if err != nil {
			failure = a.abandon(ctx, request, err)
		}
		a.update(func() {
			a.handshakes.Remove(place)
			if err == nil {
				a.ready = append(a.ready, conn)
			} else if failure != nil {
				a.failure = failure
			}
		})
	})
}

// admit waits for a place in the backlog, and enters a handshake there. It returns nil if finished
// connections fill the backlog, or the acceptor has ended.
func (a *Acceptor[T]) admit(cancel context.CancelCauseFunc) *list.Element {
	a.mu.Lock()
	defer a.mu.Unlock()
	backlog := a.listener.cfg.Backlog
	for len(a.ready) < backlog && a.Err() == nil {
		if len(a.ready)+a.handshakes.Len() < backlog {
			return a.handshakes.PushBack(&handshake{time.Now(), cancel})
		}
		oldest := a.handshakes.Front().Value.(*handshake)
		left := handshakeGrace - time.Since(oldest.began)
		if left <= 0 {
			oldest.cancel(errEvicted)
			left = handshakeGrace
		}
		a.awaitChange(nil, time.After(left))
	}
	return nil
}

// abandon closes a request whose handshake has failed, and returns err if that is this side's fault.
func (a *Acceptor[T]) abandon(ctx context.Context, request *Conn, err error) error {
	request.Lock()
	reached := request.state
	request.Unlock()
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		err = context.Cause(ctx)
	}
	// If the protocol failed before it replied, with the dialer still waiting, the fault is this side's.
	failedLocally := reached == settingUp && !request.PeerLeft() && ctx.Err() == nil
	switch {
	case reached == rejected:
		request.log(slog.LevelInfo, "RDMA connection rejected", err)
	case reached == refused, failedLocally:
		request.log(slog.LevelWarn, "RDMA connection refused", err)
		_ = request.Refuse(err) // the first error says more
		return err
	case a.Err() == nil:
		request.log(slog.LevelWarn, "RDMA handshake failed", err)
	}
	_ = request.Close() // the first error says more
	return nil
}
