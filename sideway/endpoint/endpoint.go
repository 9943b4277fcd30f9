package endpoint

// These words are used throughout the package:
//
//   - A frame is one RDMA send. It holds records, each of which is a message, a part of one, or a control
//     record such as the answer to a rendezvous request.
//   - A credit is room at the peer. There are three kinds: for frames, for the bytes of messages that have
//     no receive yet, and for notices.
//   - A notice is the value of Op.Notify, which tells the peer that a read or write has ended.
//   - A task is one of the program's operations while it is in progress.
//
// How an endpoint works, and where to read on:
//
//   - connect.go and listener.go set a connection up, and shutdown.go ends it.
//   - calls.go has the calls that start an operation. task.go follows an operation from its start to its
//     report, and cancel.go ends one early.
//   - send.go turns messages into records, and frames.go packs the records into RDMA sends as the peer's
//     credits allow.
//   - receive.go takes the peer's frames apart, and matches their messages with receives.
//   - rma.go posts RDMA reads and writes.
//   - queues.go has the queues and counters on which the program gets its completions and events. The
//     QP's own queues are in frames.go (sendQueue) and receive.go (receiver).
//   - buffers.go grows and shrinks the frames, memory.go registers memory, and wire.go has the wire format.
//
// One lock, that of the engine's connection, guards all that changes. Nothing blocks while it holds the lock:
// a step that cannot go on leaves its task in a queue. Each call, and each batch of completions, ends by
// calling progress, which takes every step that has become possible.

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
	conn *engine.Conn
	cfg  Config
	side side
	done chan struct{}

	// setup is held while the device's objects are made or freed. It is taken before the connection's lock.
	setup   sync.RWMutex
	closing sync.Once
	refusal error // why a peer's request could not be enabled; guarded by setup

	phase       phase
	bindings    Bindings
	pd          *sideway.PD
	self        hello // the limits of this side
	peer        hello // the limits of the peer
	peerData    []byte
	eagerLimit  int // the smaller of the two sides' limits, once connected
	maxMessage  int // likewise
	stopConnect context.CancelFunc

	pool          taskPool
	live          taskList // every task that has not been reported yet
	liveTransmits int      // how many live tasks are sends, reads or writes
	liveUnawaited int      // how many live tasks have no caller that waits for them
	byID          cancelIndex

	out      outbox      // messages and control records that wait for a frame
	tx       transmitter // frames on their way out
	sq       sendQueue   // work requests in the QP's send queue
	rx       receiver    // posted receives for the peer's frames
	in       inbox       // messages that have arrived, and receives that wait
	rma      rmaQueue
	resize   resizer
	shutdown shutdownState
	mem      memory
	grants   grants
}

// side says which end of the connection an endpoint is.
type side uint8

const (
	sideDialer   side = iota
	sideAcceptor      // a listener has made it for a peer's request
)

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
	e.live.links = liveLinks
	e.in.matched.links = matchedLinks
	return e
}

// checkPhase refuses a call outside the phases from first to last.
func (e *Endpoint) checkPhase(call string, first, last phase) error {
	switch {
	case e.shutdown.isClosed():
		return sideway.ErrClosed
	case e.phase < first && first == enabled:
		return fmt.Errorf("%w: cannot %s, for the endpoint is %v; call Enable first", ErrWrongPhase, call, e.phase)
	case e.phase < first:
		return fmt.Errorf("%w: cannot %s, for the endpoint is %v; finish Connect or Accept first", ErrWrongPhase, call, e.phase)
	case e.phase == ended && last < ended:
		return fmt.Errorf("%w: cannot %s, for the endpoint has ended: %w", ErrWrongPhase, call, e.shutdown.cause())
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
	if err := e.checkPhase("bind", created, created); err != nil {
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

// handler implements engine.Handler for an Endpoint, which keeps those methods out of the public API.
type handler Endpoint

func (h *handler) Completed(done []sideway.Completion) {
	e := (*Endpoint)(h)
	e.noteConnected()
	for i := range done {
		d := &done[i]
		switch {
		case d.Status() != sideway.StatusSuccess:
			// The engine is ending the connection, and will call Ended.
		case d.ID&recvID != 0:
			e.handleReceive(d)
		default:
			e.handleSendCompletion(d.ID)
		}
	}
	e.progress()
}

func (h *handler) InFlight() bool { return h.sq.lastSignaled > h.sq.completed }

func (h *handler) Ended(err error) (orderly bool) {
	e := (*Endpoint)(h)
	e.noteConnected()
	e.end(err)
	return e.shutdown.err == nil
}

// progress takes every step that is possible now. Whatever may have made one possible calls it before the
// lock is released.
func (e *Endpoint) progress() {
	if e.mayMatch() {
		e.match()
	}
	switch {
	case e.phase == ended:
		e.announceEnd()
	case !e.canPost():
		// The connection is not up yet, or it is failing.
	case e.out.hasWork() || e.rma.queue.head != nil || e.shutdown.hasWork() || e.resize.state == sizeSwitching:
		e.transmit()
	default:
		e.flush()
	}
	e.conn.Wake()
}

// canPost reports whether work requests can be posted.
func (e *Endpoint) canPost() bool { return e.phase == connected && e.conn.Err() == nil }
