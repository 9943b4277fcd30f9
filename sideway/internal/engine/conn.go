package engine

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/throttle"
)

// Handler is the protocol on a connection. Its methods are called with the lock held.
type Handler interface {
	// Completed receives completions in order, failed ones too, and must not keep the slice.
	// After a failed one, Err is set and there is no point in posting more.
	Completed(done []sideway.Completion)
	// InFlight reports whether the send queue still owes a completion. The keepalive then posts
	// no probe, which would only wait behind that work request.
	InFlight() bool
	// Ended is the last call, and err is the connection's Err. The device no longer touches the
	// memory of any work request. One that has had no completion, because it was unsignaled or the
	// device failed, will not get one. The result only chooses the log message: it is true if the
	// connection has ended as the protocol intends.
	Ended(err error) (orderly bool)
}

// state is how far a connection has come. One that is started passes through the first five
// states in order. One that is closed before Start ends in one of the last four.
type state uint8

const (
	settingUp    state = iota // Nothing has been sent to the peer.
	shakingHands              // Connect or Accept has been called, and Start has not.
	running                   // The handler gets completions.
	ending                    // Err is set, and the handler gets the remaining completions.
	ended                     // Handler.Ended has been called.

	rejected  // Reject has closed it.
	refused   // Refuse has closed it.
	unused    // It was closed before the handshake began.
	abandoned // It was closed during the handshake.
)

// Conn is one end of a connection. One goroutine takes the steps that set it up, and Close may
// interrupt Connect and Accept. Methods that need the lock say so.
type Conn struct {
	sync.Mutex
	// Counters are updated by the protocol, with the lock held.
	Counters Counters

	// These fields do not change once the connection is set up.
	engine      *engine
	listener    *Listener // nil on the side that dials
	cfg         Config
	id          *cm.ID
	pd          *sideway.PD
	ownsPD      bool
	cq          *sideway.CQ
	qp          *sideway.QP
	stopLogging func()
	peerLeft    bool // Open has found the dialer gone, perhaps before the id has had that event

	// These fields are shared with the CQ's notification and the device's timer, which do not
	// take the lock. See progress.go.
	armed         atomic.Bool
	onUnarmedList atomic.Bool
	pollers       atomic.Int32 // the callers that are polling now
	firstParked   atomic.Pointer[waiter]
	kick          chan struct{} // wakes the connection's goroutine

	// These fields need the lock.
	state            state
	err              error
	handler          Handler
	inHandler        bool // Handler.Completed is running
	armsPromptly     bool // as set by ArmPromptly
	completions      [pollBatch]sideway.Completion
	earlyCompletions []sideway.Completion // polled by Accept, and kept for Start
	parked           []*waiter
	freeWaiters      []*waiter
	backoff          backoff
	keepAlive        keepAlive
	stall            stopwatch
	path             path

	awaitsReply atomic.Bool // Connect has sent a request that the peer has not answered

	done    chan struct{} // closed once the state is ended
	closing sync.Once
}

func newConn(id *cm.ID, cfg Config, listener *Listener) *Conn {
	c := &Conn{
		engine:   engineOf(id.Device()),
		listener: listener,
		cfg:      cfg,
		id:       id,
		kick:     make(chan struct{}, 1),
		done:     make(chan struct{}),
	}
	c.keepAlive.KeepAlive = cfg.KeepAlive
	c.stopLogging = c.engine.logEventsTo(cfg.Logger)
	return c
}

// Device returns the device that the address has resolved to. It may be used until Close.
func (c *Conn) Device() *sideway.Device { return c.engine.dev }

func (c *Conn) onIWARP() bool { return c.Device().Transport() == sideway.TransportIWARP }

// Port returns the number of the device's port.
func (c *Conn) Port() uint8 { return c.id.Port() }

// PD returns the protection domain, after Open.
func (c *Conn) PD() *sideway.PD { return c.pd }

// QP returns the queue pair, after Open. Work requests may have any id but math.MaxUint64.
func (c *Conn) QP() *sideway.QP { return c.qp }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.id.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.id.RemoteAddr() }

// Peer returns the parameters of the peer's connection request, or of its reply to Connect. The
// private data is padded with zeros.
func (c *Conn) Peer() cm.Peer { return c.id.Peer() }

// PeerLeft reports whether the dialer of a request has given up, which makes Open fail.
func (c *Conn) PeerLeft() bool { return c.peerLeft || c.id.Err() != nil }

// Window returns how many bytes must be in flight to keep the port busy, or least if that is more.
// It is smaller where the locked-memory limit would otherwise leave room for few connections.
func (c *Conn) Window(least int) int {
	lockable, limited := bridge.LockedMemoryLimit()
	return window(least, c.engine.rate(c.Port()), lockable, limited)
}

// Control runs f, which creates or destroys objects of the connection's device, under the
// device's limit on control calls (see throttle.Do). f must not call Open, Connect, Accept or Close.
func (c *Conn) Control(ctx context.Context, f func() error) error {
	return throttle.Do(ctx, c.Device(), f)
}

// log must be called without the lock, since the logger is the user's code.
func (c *Conn) log(level slog.Level, message string, cause error) {
	ctx := context.Background()
	if !c.cfg.Logger.Enabled(ctx, level) {
		return
	}
	args := []any{"local", c.LocalAddr().String(), "remote", c.RemoteAddr().String(), "device", c.Device().Name(), "port", c.Port()}
	if cause != nil {
		args = append(args, "error", cause.Error())
	}
	c.cfg.Logger.Log(ctx, level, message, args...)
}
