package cm

// An id has two locks.
//
//   - callMu is held for the whole of each call into the driver, so that these come one at a time.
//     The driver's event callback never takes it.
//   - mu guards what that callback changes: the state, the addresses, the peer and the error. It is
//     never held across a call into the driver.
//
// callMu is taken before mu, and a listener's locks before those of its requests.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// idState is how far an id has come. It stays as it was when the id ends; ID.err tells that.
type idState uint8

const (
	stateIdle idState = iota
	stateBound
	stateListening

	// The side that dials goes through these.
	stateResolvingAddr
	stateAddrResolved
	stateResolvingRoute
	stateRouteResolved
	stateConnecting // the request has been sent
	stateResponded  // the peer has accepted, and waits to hear that our QP is ready

	// The side that accepts goes through these.
	stateRequested // the request has come, and has no answer yet
	stateAccepting // the reply has been sent, and the peer is not ready yet

	stateEstablished
)

// String completes the sentence "the id ...".
func (s idState) String() string {
	return [...]string{
		stateIdle:           "is new",
		stateBound:          "is bound",
		stateListening:      "is listening",
		stateResolvingAddr:  "is resolving its address",
		stateAddrResolved:   "has resolved its address but no route",
		stateResolvingRoute: "is resolving its route",
		stateRouteResolved:  "has resolved its route",
		stateConnecting:     "is connecting",
		stateResponded:      "has the peer's answer",
		stateRequested:      "is a request",
		stateAccepting:      "is accepting",
		stateEstablished:    "is connected",
	}[s]
}

// These are the values of Error.Op that several methods use.
const (
	opListen     = "listen on"
	opResolve    = "resolve"
	opConnect    = "connect to"
	opAccept     = "accept from"
	opConnection = "connection with"
)

// ID is one end of a connection, a listener, or a member of multicast groups. All its methods
// may be called concurrently.
type ID struct {
	// These never change.
	cfg      Config
	manager  manager
	channel  *Channel // where its events queue; in the blocking style, one of its own
	blocking bool     // it is of the blocking style, not of the event style
	passive  bool     // a listener made it for a request
	ctx      context.Context
	cancel   context.CancelCauseFunc

	inBlockingCall atomic.Bool
	dev            atomic.Pointer[sideway.Device]
	qp             atomic.Pointer[managedQP]

	// callMu guards these.
	callMu        sync.Mutex
	drv           driver.CMID             // nil once it is closed
	ipv4Listener  driver.CMID             // a second one, for a listener on iWARP; see bindIPv4Too
	options       map[driver.CMOption]int // those that drv has been given
	portTriesLeft int                     // see resolveFromAnotherPort; 0 if the id was bound before it resolved
	deviceRefs    []*sharedDevice
	ownPD         *sideway.PD
	ownParams     optional[driver.CMParams] // what this side has told the peer
	groups        map[netip.Addr]*membership
	callerSetsECE bool // SetECE has turned the id's own negotiation off
	tornDown      bool // see tearDown

	// mu guards these.
	mu          sync.Mutex
	state       idState
	route       driver.CMRoute
	peer        Peer
	iwarp       iwarpState
	err         error            // why the id has ended; nil until then
	closed      bool             // Close has been called, which also ends it
	lastFailure error            // that of the latest call, for sendRefusal
	answerTimer *time.Timer      // see startAnswerTimer
	backlog     int              // the most that pending may hold
	pending     map[*ID]struct{} // a listener's requests that Next has not returned yet
}

// NewID makes an id for the blocking style, to take step by step. Dial, Resolve and Listen
// cover the usual steps.
func (c Config) NewID() (*ID, error) { return c.newID(nil) }

// newID makes an id of the event style on ch, or of the blocking style if that is nil.
func (c Config) newID(ch *Channel) (*ID, error) {
	const op = "create id"
	c, err := c.complete()
	if err != nil {
		return nil, newError(op, netip.AddrPort{}, err)
	}
	m, ref, err := findManager(c.Device)
	if err != nil {
		return nil, newError(op, netip.AddrPort{}, err)
	}
	id := allocID(c, m, ch)
	if ref != nil {
		id.deviceRefs = append(id.deviceRefs, ref)
	}
	if err := id.open(); err != nil {
		_ = id.Close() // the first error says more
		return nil, newError(op, netip.AddrPort{}, err)
	}
	return id, nil
}

// allocID makes an id that has no id of the driver's yet.
func allocID(cfg Config, m manager, ch *Channel) *ID {
	id := &ID{cfg: cfg, manager: m, channel: ch, blocking: ch == nil}
	if id.blocking {
		id.channel = NewChannel()
	}
	id.ctx, id.cancel = context.WithCancelCause(context.Background())
	return id
}

func (id *ID) open() error {
	id.callMu.Lock()
	defer id.callMu.Unlock()
	if err := id.channel.add(id); err != nil {
		return err
	}
	drv, err := id.manager.NewID(id.cfg.PortSpace.driver(), id.onEvent)
	if err != nil {
		return id.manager.explainNewID(err)
	}
	id.drv = drv
	return id.applyOptions()
}

// Device returns the device that the id's address has led to, or nil while there is none.
// Unless the caller passed it in, it is shared: do not close it, or use it after the id's Close.
func (id *ID) Device() *sideway.Device { return id.dev.Load() }

// Port returns the number of the device's port that the id uses, or 0 while there is none.
func (id *ID) Port() uint8 { return id.currentRoute().Port }

// PortSpace returns the id's port space.
func (id *ID) PortSpace() PortSpace { return id.cfg.PortSpace }

// LocalAddr returns the id's own address, once it is bound or resolved.
func (id *ID) LocalAddr() netip.AddrPort { return id.currentRoute().Local }

// RemoteAddr returns the peer's address, if there is a peer.
func (id *ID) RemoteAddr() netip.AddrPort { return id.currentRoute().Remote }

// Peer returns what the peer said: in its request, or in its answer to Connect.
func (id *ID) Peer() Peer {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.peer
}

// Context returns a context that ends when the id does, with Err as its cause. By then the id's
// QP is in ERR or closed. Pass it to waits, or to context.AfterFunc to be called with no goroutine
// waiting meanwhile.
func (id *ID) Context() context.Context { return id.ctx }

// Done returns the Done channel of Context.
func (id *ID) Done() <-chan struct{} { return id.ctx.Done() }

// Err returns why the id has ended, or nil. It is set before the QP goes to ERR, so a caller
// that meets a flushed request can ask here whether the connection's end is the reason. On iWARP
// the device flushes first, so wait for Done.
func (id *ID) Err() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.err
}

func (id *ID) isDatagram() bool { return id.cfg.PortSpace == UDP }

func (id *ID) currentRoute() driver.CMRoute {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.route
}

func (id *ID) currentState() idState {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.state
}

func (id *ID) setState(state idState) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.state = state
}

func (id *ID) isClosed() bool {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.closed
}

// do runs the body f of nearly every method under callMu, and makes an Error of a failure. The states
// that follow f in a call are those in which the method may begin, and not those that it leads to. With
// none given, all are allowed. An id that has ended is refused in any case.
func (id *ID) do(op string, f func() error, allowed ...idState) error {
	id.callMu.Lock()
	defer id.callMu.Unlock()
	if err := id.checkState(allowed); err != nil {
		return id.wrapError(op, err)
	}
	err := f()
	id.noteFailure(err)
	return id.wrapError(op, err)
}

// checkState refuses a call. Its error names the first of the allowed states, which is the usual one.
func (id *ID) checkState(allowed []idState) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case id.closed:
		return errClosed
	case id.err != nil:
		return id.err
	case id.drv == nil:
		return errors.New("the id is a zero value; make it with NewID, Dial or Listen")
	case len(allowed) > 0 && !slices.Contains(allowed, id.state):
		return fmt.Errorf("the id %v, and this takes one that %v", id.state, allowed[0])
	}
	return nil
}

// enterState makes the driver call that leads to a state. It sets the state first, because the
// call's event may arrive before the call returns, and sets it back if the call fails.
func (id *ID) enterState(next idState, call func() error) error {
	previous := id.currentState()
	id.setState(next)
	err := call()
	if err != nil {
		id.setState(previous)
	}
	return err
}

// wrapError makes an Error with the id's address, unless why is nil.
func (id *ID) wrapError(op string, why error) error {
	if why == nil {
		return nil
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	return newError(op, id.errorAddr(), why)
}

// errorAddr returns the address that errors name. The caller holds id.mu.
func (id *ID) errorAddr() netip.AddrPort {
	if id.route.Remote.IsValid() {
		return id.route.Remote
	}
	return id.route.Local
}

// idleOp is the Op of an error that no call caused. The caller holds id.mu.
func (id *ID) idleOp() string {
	switch {
	case id.route.Remote.IsValid():
		return opConnection
	case id.state == stateListening:
		return opListen
	}
	return "id"
}

// setUpOp is the Op of the step by which this side connects.
func (id *ID) setUpOp() string {
	if id.passive {
		return opAccept
	}
	return opConnect
}
