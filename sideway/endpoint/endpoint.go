package endpoint

// How an endpoint works, and where to read on:
//
//   - calls.go checks an operation and makes it a task, whose life task.go describes.
//   - send.go, receive.go and transfer.go take messages, reads and writes through the protocol.
//   - frames.go packs records into sends as the peer's credits allow, and buffers.go sizes those.
//   - connect.go and shutdown.go begin and end the connection.
//
// One lock, that of the engine's connection, guards all that changes. Nothing blocks while it
// holds the lock: a step that cannot go on leaves its task in a queue. Each call, and each batch of
// completions, ends with advance, which takes every step that has become possible.

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"sync"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// Endpoint is one end of a connection. All its methods may be called concurrently.
type Endpoint struct {
	conn      *engine.Conn
	cfg       Config
	requested bool // by a peer, through a listener
	done      chan struct{}

	// setup is taken before the connection's lock, while the device's objects are made or freed.
	setup   sync.RWMutex
	closing sync.Once
	refusal error // why a request could not be enabled; guarded by setup

	phase    phase
	bindings Bindings
	pd       *sideway.PD
	self     hello
	peer     hello
	peerData []byte
	// The smaller of the two sides' limits, once connected.
	eagerLimit, maxMessage int
	stopConnect            context.CancelFunc

	pool      taskPool
	live      taskList // every task that was not reported yet
	transmits int      // those of them that are no receives
	posts     int      // those of them that no caller waits for
	byID      cancelIndex

	sq        sendQueue
	tx        transmitter
	rx        receiver
	growth    growth
	out       outbox
	transfers transfers
	ending    ending
	in        inbox
	mem       memory
	grants    grants
}

// phase is a step in an endpoint's life.
type phase uint8

const (
	created phase = iota
	enabled
	connecting
	connected
	ended
)

func (p phase) String() string {
	return [...]string{"not enabled", "not connected", "connecting", "connected", "ended"}[p]
}

func newEndpoint(conn *engine.Conn, cfg Config) *Endpoint {
	e := &Endpoint{conn: conn, cfg: cfg, bindings: cfg.Bindings, done: make(chan struct{})}
	e.live.links, e.in.matched.links = liveLinks, matchedLinks
	return e
}

// needPhase refuses a call outside the phases from first to last.
func (e *Endpoint) needPhase(call string, first, last phase) error {
	switch {
	case e.ending.closed:
		return sideway.ErrClosed
	case e.phase < first && first == enabled:
		return fmt.Errorf("%w: cannot %s, for the endpoint is %v; call Enable first", ErrWrongPhase, call, e.phase)
	case e.phase < first:
		return fmt.Errorf("%w: cannot %s, for the endpoint is %v; finish Connect or Accept first", ErrWrongPhase, call, e.phase)
	case e.phase == ended && last < ended:
		return fmt.Errorf("%w: cannot %s, for the endpoint has ended: %w", ErrWrongPhase, call, e.ending.cause())
	case e.phase > last:
		return fmt.Errorf("%w: cannot %s once the endpoint is past the phase %q", ErrWrongPhase, call, last)
	}
	return nil
}

// Bind gives the endpoint the queues and counters that are set in b. It must come before Enable,
// Connect and Accept.
func (e *Endpoint) Bind(b Bindings) error {
	e.conn.Lock()
	defer e.conn.Unlock()
	if err := e.needPhase("bind", created, created); err != nil {
		return err
	}
	b, err := e.bindings.with(b)
	if err == nil {
		e.bindings = b
	}
	return err
}

// Device returns the device that the address has led to. It may be used until Close.
func (e *Endpoint) Device() *sideway.Device { return e.conn.Device() }

// PD returns the endpoint's protection domain, or nil before Enable.
func (e *Endpoint) PD() *sideway.PD {
	e.conn.Lock()
	defer e.conn.Unlock()
	return e.pd
}

// LocalAddr returns this end's address.
func (e *Endpoint) LocalAddr() netip.AddrPort { return e.conn.LocalAddr() }

// RemoteAddr returns the peer's address.
func (e *Endpoint) RemoteAddr() netip.AddrPort { return e.conn.RemoteAddr() }

// PeerData returns what the peer passed to Connect, or to Accept once that is known.
func (e *Endpoint) PeerData() []byte {
	e.conn.Lock()
	defer e.conn.Unlock()
	return bytes.Clone(e.peerData)
}

// MaxMessageSize returns the longest message that both ends take, or 0 before they are connected.
func (e *Endpoint) MaxMessageSize() int {
	e.conn.Lock()
	defer e.conn.Unlock()
	return e.maxMessage
}

// EagerLimit returns the longest message that is sent without waiting for the peer's receive,
// or 0 before the endpoint is connected.
func (e *Endpoint) EagerLimit() int {
	e.conn.Lock()
	defer e.conn.Unlock()
	return min(e.eagerLimit, e.maxMessage)
}

// handler is the endpoint as the engine sees it.
type handler Endpoint

func (h *handler) Completed(done []sideway.Completion) {
	e := (*Endpoint)(h)
	e.connect()
	for i := range done {
		d := &done[i]
		switch {
		case d.Status() != sideway.StatusSuccess: // Ended follows
		case d.ID&recvID != 0:
			e.received(d)
		default:
			e.retire(d.ID)
		}
	}
	e.advance()
}

func (h *handler) InFlight() bool { return h.sq.lastSignaled > h.sq.retired }

func (h *handler) Ended(err error) (orderly bool) {
	e := (*Endpoint)(h)
	e.connect()
	e.end(err)
	return e.ending.err == nil
}

// advance does all that can be done now. It follows every change that may give it work,
// before the lock is released.
func (e *Endpoint) advance() {
	if e.mayMatch() {
		e.match()
	}
	switch {
	case e.phase == ended:
		e.announceEnd()
	case !e.working():
	case e.out.hasWork() || e.transfers.queue.head != nil || e.ending.hasWork() || e.growth.state == sizeSwitching:
		e.transmit()
	default:
		e.flush()
	}
	e.conn.Wake()
}

// working reports whether requests can be posted.
func (e *Endpoint) working() bool { return e.phase == connected && e.conn.Err() == nil }
