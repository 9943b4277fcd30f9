package cm

import (
	"context"
	stderrors "errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// phase is how far an id has come. It stays as it was when the id ends.
type phase uint8

const (
	idle phase = iota
	bound
	listening
	resolvingAddr
	addrResolved
	resolvingRoute
	routeResolved
	connecting
	responded
	requested
	accepting
	established
)

func (p phase) String() string {
	return [...]string{
		"is new", "is bound", "is listening", "is resolving its address", "has resolved its address but no route",
		"is resolving its route", "has resolved its route", "is connecting", "has the peer's answer",
		"is a request", "is accepting", "is connected",
	}[p]
}

const (
	opConnection = "connection with"
	opResolve    = "resolve"
)

// ID is one end of a connection, a listener, or a member of multicast groups. All its methods
// may be called concurrently.
type ID struct {
	cfg      Config
	manager  manager
	channel  *Channel // its own in the blocking style
	blocking bool
	passive  bool // made by a listener
	life     context.Context
	die      context.CancelCauseFunc
	waiting  atomic.Bool // in a blocking call
	dev      atomic.Pointer[sideway.Device]
	queues   atomic.Pointer[queues]

	// op puts calls to the driver in turn. Callbacks never take it, and it comes before mu.
	op       sync.Mutex
	drv      driver.CMID // nil once released
	ipv4Twin driver.CMID // see bindIPv4Too
	holds    []*sharedDevice
	ownPD    *sideway.PD
	asked    optional[driver.CMParams]
	groups   map[netip.Addr]*membership
	settled  bool
	// callerSetsECE turns the id's own negotiation off.
	callerSetsECE bool

	// mu guards what callbacks touch, and is never held across a call to the driver.
	mu          sync.Mutex
	phase       phase
	route       driver.CMRoute
	peer        Peer
	iwarp       iwarpState
	err         error
	lastFailure error       // of a call of this side's, for sendRefusal
	answerTimer *time.Timer // see limitWait
	closed      bool
	backlog     int
	unclaimed   map[*ID]struct{} // a listener's requests that Next has yet to hand over
}

// NewID makes an id for the blocking style, to take step by step. Dial, Resolve and Listen
// cover the usual steps.
func (c Config) NewID() (*ID, error) { return c.newID(nil) }

func (c Config) newID(ch *Channel) (*ID, error) {
	const op = "create id"
	c, err := c.complete()
	if err != nil {
		return nil, failure(op, netip.AddrPort{}, err)
	}
	m, hold, err := findManager(c.Device)
	if err != nil {
		return nil, failure(op, netip.AddrPort{}, err)
	}
	id := blankID(c, m, ch)
	if hold != nil {
		id.holds = append(id.holds, hold)
	}
	if err := id.open(); err != nil {
		_ = id.Close() // the first error says more
		return nil, failure(op, netip.AddrPort{}, err)
	}
	return id, nil
}

func blankID(cfg Config, m manager, ch *Channel) *ID {
	id := &ID{cfg: cfg, manager: m, channel: ch, blocking: ch == nil}
	if id.blocking {
		id.channel = NewChannel()
	}
	id.life, id.die = context.WithCancelCause(context.Background())
	return id
}

func (id *ID) open() error {
	id.op.Lock()
	defer id.op.Unlock()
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
func (id *ID) Context() context.Context { return id.life }

// Done returns the Done channel of Context.
func (id *ID) Done() <-chan struct{} { return id.life.Done() }

// Err returns why the id has ended, or nil. It is set before the QP goes to ERR, so a caller
// that meets a flushed request can ask here whether the connection's end is the reason. On iWARP
// the device flushes first, so wait for Done.
func (id *ID) Err() error { return id.ended() }

func (id *ID) datagram() bool { return id.cfg.PortSpace == UDP }

func (id *ID) currentRoute() driver.CMRoute {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.route
}

func (id *ID) currentPhase() phase {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.phase
}

func (id *ID) setPhase(p phase) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.phase = p
}

func (id *ID) isClosed() bool {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.closed
}

func (id *ID) ended() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.err
}

// role names the id in errors that no call caused. The caller holds id.mu.
func (id *ID) role() string {
	if id.route.Remote.IsValid() {
		return opConnection
	}
	if id.phase == listening {
		return opListen
	}
	return "id"
}

// subject returns the address that errors name. The caller holds id.mu.
func (id *ID) subject() netip.AddrPort {
	if id.route.Remote.IsValid() {
		return id.route.Remote
	}
	return id.route.Local
}

func (id *ID) failure(op string, why error) error {
	if why == nil {
		return nil
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	return failure(op, id.subject(), why)
}

// call runs f under id.op if the id is alive and, if any are given, in one of the phases.
func (id *ID) call(op string, f func() error, phases ...phase) error {
	id.op.Lock()
	defer id.op.Unlock()
	if err := id.check(phases); err != nil {
		return id.failure(op, err)
	}
	err := f()
	id.noteFailure(err)
	return id.failure(op, err)
}

func (id *ID) check(phases []phase) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case id.closed:
		return errClosed
	case id.err != nil:
		return id.err
	case id.drv == nil:
		return errors.New("the id is a zero value; make it with NewID, Dial or Listen")
	case len(phases) > 0 && !slices.Contains(phases, id.phase):
		return fmt.Errorf("the id %v, and this takes one that %v", id.phase, phases[0])
	}
	return nil
}

// advance makes a driver call whose event may come before it returns.
func (id *ID) advance(to phase, call func() error) error {
	from := id.currentPhase()
	id.setPhase(to)
	err := call()
	if err != nil {
		id.setPhase(from)
	}
	return err
}

// endLocked records why the id ends, and returns the first such reason.
func (id *ID) endLocked(op string, why error) error {
	id.stopAnswerTimer()
	if id.err == nil {
		id.err = failure(op, id.subject(), why)
	}
	return id.err
}

// fail ends the id. The caller holds id.op.
func (id *ID) fail(op string, why error) error {
	id.mu.Lock()
	err := id.endLocked(op, why)
	id.lastFailure = why
	id.mu.Unlock()
	id.settle()
	return err
}

// settle stops the QP of an id that has ended, and tells the peer. Nobody could act on a
// failure here: the device is gone, or the caller has closed the QP. The caller holds id.op.
func (id *ID) settle() {
	if id.settled {
		return
	}
	id.settled = true
	why := id.ended()
	if id.onIWARP() && errors.Is(why, ErrDisconnected) {
		id.tellDisconnect() // first, since the move to ERR may reset the TCP connection
	}
	id.queues.Load().stop()
	if errors.Is(why, ErrDisconnected) {
		id.tellDisconnect()
	} else {
		_ = id.release()
	}
	if errors.Is(why, sideway.ErrDeviceFailed) {
		for _, hold := range id.holds {
			hold.retire()
		}
	}
	id.die(why)
}

func (id *ID) tellDisconnect() {
	if id.drv != nil {
		_ = id.drv.Disconnect() // it fails only if the peer or the device is gone
	}
}

// release gives up the driver's id, which rejects or disconnects the peer and frees the port.
func (id *ID) release() error {
	if id.drv == nil {
		return nil
	}
	for group := range id.groups {
		_ = id.leave(group) // closing the id leaves them in any case
	}
	id.sendRefusal()
	err := id.letGo(id.drv.Close)
	if id.ipv4Twin != nil {
		err = stderrors.Join(err, id.ipv4Twin.Close())
	}
	id.drv, id.ipv4Twin = nil, nil
	id.rejectUnclaimed()
	return err
}

// Close ends the id, and closes the QP, CQs and PD that it made, with all that was made on
// that PD. It rejects or disconnects the peer, but does not wait for it; sends that have not
// completed may be lost. Calls that wait on the id return.
func (id *ID) Close() error {
	if id == nil || id.channel == nil {
		return nil
	}
	id.mu.Lock()
	id.closed = true
	why := id.endLocked(id.role(), errClosed)
	id.mu.Unlock()
	id.channel.remove(id)

	id.op.Lock()
	defer id.op.Unlock()
	q := id.queues.Load()
	if !id.settled && q != nil && !q.owned {
		q.stop()
	}
	id.settled = true
	pd, holds := id.ownPD, id.holds
	control := id.currentGreeting().control
	id.holds = nil
	err := stderrors.Join(id.release(), id.letGo(func() error {
		errs := []error{q.close(), control.Close()}
		if pd != nil {
			errs = append(errs, pd.Close())
		}
		for _, hold := range holds {
			errs = append(errs, hold.release())
		}
		return stderrors.Join(errs...)
	}))
	id.die(why)
	return id.failure("close", err)
}
