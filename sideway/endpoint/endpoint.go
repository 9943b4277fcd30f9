package endpoint

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"sync"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/link"
)

// Endpoint is one end of a connection. All its methods may be called concurrently.
type Endpoint struct {
	link      *link.Conn // its lock guards all that changes
	cfg       Config
	requested bool // by a peer, through a listener
	done      chan struct{}

	// setup is held, outside the link's lock, while the device's objects are made or freed.
	setup   sync.RWMutex
	closing sync.Once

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
	byID      cancelIndex
	transmits int // those of them that are no receives
	posts     int // those of them that no caller waits for

	sq   sendQueue
	tx   transmitter
	out  outbox
	in   inbox
	rma  transfers
	mem  memory
	exit exit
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

func newEndpoint(conn *link.Conn, cfg Config) *Endpoint {
	e := &Endpoint{link: conn, cfg: cfg, bindings: cfg.Bindings, done: make(chan struct{})}
	e.live.thread, e.in.matched.thread = live, matched
	return e
}

// needPhase refuses a call outside the phases from first to last.
func (e *Endpoint) needPhase(call string, first, last phase) error {
	switch {
	case e.exit.closed:
		return sideway.ErrClosed
	case e.phase < first && first == enabled:
		return fmt.Errorf("%w: cannot %s, for the endpoint is %v; call Enable first", ErrWrongPhase, call, e.phase)
	case e.phase < first:
		return fmt.Errorf("%w: cannot %s, for the endpoint is %v; finish Connect or Accept first", ErrWrongPhase, call, e.phase)
	case e.phase == ended && last < ended:
		return fmt.Errorf("%w: cannot %s, for the endpoint has ended: %w", ErrWrongPhase, call, e.exit.cause())
	case e.phase > last:
		return fmt.Errorf("%w: cannot %s once the endpoint is past the phase %q", ErrWrongPhase, call, last)
	}
	return nil
}

// Bind gives the endpoint the queues and counters that are set in b. It must come before Enable,
// Connect and Accept.
func (e *Endpoint) Bind(b Bindings) error {
	e.link.Lock()
	defer e.link.Unlock()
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
func (e *Endpoint) Device() *sideway.Device { return e.link.Device() }

// PD returns the endpoint's protection domain, or nil before Enable.
func (e *Endpoint) PD() *sideway.PD {
	e.link.Lock()
	defer e.link.Unlock()
	return e.pd
}

// LocalAddr returns this end's address.
func (e *Endpoint) LocalAddr() netip.AddrPort { return e.link.LocalAddr() }

// RemoteAddr returns the peer's address.
func (e *Endpoint) RemoteAddr() netip.AddrPort { return e.link.RemoteAddr() }

// PeerData returns what the peer passed to Connect, or to Accept once that is known.
func (e *Endpoint) PeerData() []byte {
	e.link.Lock()
	defer e.link.Unlock()
	return bytes.Clone(e.peerData)
}

// MaxMessageSize returns the longest message that both ends take, or 0 before they are connected.
func (e *Endpoint) MaxMessageSize() int {
	e.link.Lock()
	defer e.link.Unlock()
	return e.maxMessage
}

// EagerLimit returns the longest message that is sent without waiting for the peer's receive,
// or 0 before the endpoint is connected.
func (e *Endpoint) EagerLimit() int {
	e.link.Lock()
	defer e.link.Unlock()
	return min(e.eagerLimit, e.maxMessage)
}

// handler is the endpoint as its link sees it.
type handler Endpoint

func (h *handler) Completed(done []sideway.Completion) {
	e := (*Endpoint)(h)
	e.connect()
	for i := range done {
		switch d := &done[i]; {
		case d.Status() != sideway.StatusSuccess: // Ended follows
		case d.ID&recvID != 0:
			e.received(d)
		default:
			e.retire(d.ID)
		}
	}
	e.advance()
}

func (h *handler) Ended(err error) {
	e := (*Endpoint)(h)
	e.connect()
	e.end(err)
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
	case e.out.holdsAny() || e.rma.queue.head != nil || e.exit.leaving:
		e.transmit()
	default:
		e.flush()
	}
}

// working reports whether requests can be posted.
func (e *Endpoint) working() bool { return e.phase == connected && e.link.Err() == nil }

// transmit posts what there is room for. Control comes first, so that data cannot starve it.
func (e *Endpoint) transmit() {
	e.revokeWindows()
	e.postTransfers()
	if e.putControl() {
		e.putMessages()
		e.putEnd()
	}
	e.flush()
	if e.exit.agreed(e.sq.retired) {
		e.link.Fail(ErrShutdown)
	}
}
