package engine

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/throttle"
)

// Handler is the protocol on a connection. Its methods are called with the lock held.
type Handler interface {
	// Completed takes completions in their order, failed ones too, and must not keep the slice.
	// After a failed one Err is set, and there is no point in posting more.
	Completed(done []sideway.Completion)
	// InFlight reports whether a completion is still to come from the send queue. The keepalive
	// then posts no probe, which would only queue behind that request.
	InFlight() bool
	// Ended is the last call, with Err. The device no longer touches the memory of any request.
	// One that has had no completion, because it was unsignaled or the device failed, gets none.
	// It reports, for the log, whether the connection has ended as the protocol intends.
	Ended(err error) (orderly bool)
}

// Queues describes the QP of a connection.
type Queues struct {
	// PD is by default one of the connection's own.
	PD *sideway.PD
	// Sends is the size of the send queue in all, and should be a power of two, to which devices
	// round it up. Open returns how many of those the handler may use: one is the keepalive's.
	Sends int
	// Recvs is how many receives the handler may have posted.
	Recvs int
	// Inline is a wish: a device that refuses it gives less.
	Inline int
}

// state is how far a connection has come.
type state uint8

const (
	settingUp    state = iota // nothing has been said to the peer
	shakingHands              // from Connect or Accept until Start
	running
	ending // Err is set, and the handler still gets completions
	ended
	// The other ends, of a connection that was never started:
	rejected  // by Reject
	refused   // by Refuse
	unused    // closed before any handshake
	abandoned // closed in mid-handshake
)

// Conn is one end of a connection. The steps that set it up are taken by one goroutine, and
// Close may interrupt Connect and Accept. Methods that need the lock say so.
type Conn struct {
	sync.Mutex
	// Counters are the protocol's to add to, with the lock held.
	Counters Counters

	// These are fixed once the connection is set up.
	engine      *engine
	listener    *Listener // nil on the side that dials
	cfg         Config
	id          *cm.ID
	pd          *sideway.PD
	ownsPD      bool
	cq          *sideway.CQ
	qp          *sideway.QP
	stopLogging func()
	peerLeft    bool // as Open has learned from the driver, perhaps before the id has had its event

	// These are what the device's notification touches, which can take no lock.
	armed       atomic.Bool
	polled      atomic.Bool // a caller has polled lately, so the connection is on the unarmedList
	pollers     atomic.Int32
	firstParked atomic.Pointer[waiter]
	kick        chan struct{}

	// These need the lock.
	state       state
	err         error
	handler     Handler
	inHandler   bool
	attended    bool
	completions [pollBatch]sideway.Completion
	early       []sideway.Completion // taken by Accept, for Start
	parked      []*waiter
	spare       []*waiter
	backoff     backoff
	keepAlive   keepAlive
	stall       stopwatch
	path        path

	unanswered atomic.Bool // Connect has had no answer

	done    chan struct{} // closed once the state is ended
	closing sync.Once
}

func newConn(id *cm.ID, cfg Config, listener *Listener) *Conn {
	c := &Conn{engine: engineOf(id.Device()), listener: listener, cfg: cfg, id: id, kick: make(chan struct{}, 1), done: make(chan struct{})}
	c.keepAlive.KeepAlive = cfg.KeepAlive
	c.stopLogging = c.engine.logEventsTo(cfg.Logger)
	return c
}

// Device returns the device that the address has led to. It may be used until Close.
func (c *Conn) Device() *sideway.Device { return c.engine.dev }

func (c *Conn) onIWARP() bool { return c.Device().Transport() == sideway.TransportIWARP }

// Port returns the number of the device's port.
func (c *Conn) Port() uint8 { return c.id.Port() }

// PD returns the protection domain, after Open.
func (c *Conn) PD() *sideway.PD { return c.pd }

// QP returns the queue pair, after Open. Requests may have any id but math.MaxUint64.
func (c *Conn) QP() *sideway.QP { return c.qp }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.id.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.id.RemoteAddr() }

// Peer returns what the peer said in its request, or in its answer to Connect. The private
// data is padded with zeros.
func (c *Conn) Peer() cm.Peer { return c.id.Peer() }

// PeerLeft reports whether the dialer of a request has given up, which makes Open fail.
func (c *Conn) PeerLeft() bool { return c.peerLeft || c.id.Err() != nil }

// Window returns how many bytes should be in flight to fill the port, and at least least. It is
// smaller where the locked-memory limit would otherwise leave room for few connections.
func (c *Conn) Window(least int) int {
	lockable, limited := bridge.LockedMemoryLimit()
	return window(least, c.engine.rate(c.Port()), lockable, limited)
}

// Control runs f, which makes or frees objects of the connection's device, on the terms of throttle.Do.
// It must not take a step of a Conn.
func (c *Conn) Control(ctx context.Context, f func() error) error {
	return throttle.Do(ctx, c.Device(), f)
}

// Open makes the CQ and the QP, which then takes receives. It returns what the device granted.
func (c *Conn) Open(ctx context.Context, wish Queues) (granted Queues, err error) {
	err = c.Control(ctx, func() (err error) {
		granted, err = c.makeQueues(wish)
		if err != nil {
			return err
		}
		return c.id.AttachQP(c.qp)
	})
	c.peerLeft = errors.Is(err, syscall.ECONNABORTED)
	return granted, err
}

func (c *Conn) makeQueues(q Queues) (_ Queues, err error) {
	dev := c.Device()
	limits := dev.Attributes().Limits
	q.Sends = min(q.Sends, limits.MaxWR, limits.MaxCQEntries/2)
	q.Recvs = min(q.Recvs, limits.MaxWR, limits.MaxCQEntries-q.Sends)
	if q.PD == nil {
		q.PD, err = dev.AllocPD()
		if err != nil {
			return q, err
		}
		c.ownsPD = true
	}
	c.pd = q.PD
	// A device may grant nearly twice the sends that were asked for, and resizing the CQ for that is slow.
	entries := min(2*q.Sends-1+ceilPowerOfTwo(q.Recvs), limits.MaxCQEntries)
	c.cq, err = dev.CQBuilder().Entries(entries).CompletionVector(c.engine.nextVector()).OnNotify(c.notify).Build()
	if err != nil {
		return q, err
	}
	b := c.pd.QPBuilder().SendCQ(c.cq).RecvCQ(c.cq).MaxSendWR(q.Sends).MaxRecvWR(q.Recvs).MaxSendSGE(1).MaxRecvSGE(1)
	c.qp, err = c.engine.buildQP(b, q.Inline)
	if err != nil {
		return q, err
	}
	q.Sends-- // for the probe
	q.Inline = c.qp.Capacity().MaxInlineData
	return q, nil
}

// beginHandshake returns the Params of either side, which ask for as many retries as there are.
func (c *Conn) beginHandshake(data []byte) cm.Params {
	c.Lock()
	defer c.Unlock()
	if c.state == settingUp {
		c.state = shakingHands
	}
	return cm.Params{}.PrivateData(data).RetryCount(7)
}

// Connect sends a request with data, and waits for the answer. A refusal is a *cm.RejectError.
func (c *Conn) Connect(ctx context.Context, data []byte) error {
	params := c.beginHandshake(data)
	c.unanswered.Store(true)
	err := c.id.Connect(ctx, params)
	c.unanswered.Store(err != nil && !errors.As(err, new(*cm.RejectError)))
	return err
}

// confirmationDelay is how long Accept waits for the peer's confirmation once the peer's data has
// come, before it tells the kernel that the confirmation is lost. It must not tell while that is
// only queued: if a disconnect is queued behind it, Linux never cancels its reply
// (cm_establish_handler), and closing the id blocks for the minute of that reply's retries.
const confirmationDelay = time.Second

// Accept answers a request with data, and waits until the peer is ready. If it is cut short after
// the device has acknowledged data of the peer's, it succeeds, so that the data is not lost. That
// connection ends as soon as it is started.
func (c *Conn) Accept(ctx context.Context, data []byte) error {
	// If the peer's confirmation is lost, its first data says as much, and seconds sooner.
	if err := c.cq.Arm(); err != nil {
		return err
	}
	returned := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case <-c.kick:
			woken.Add(-1)
			defer c.Kick() // it was not ours to keep, if Close has made it
		case <-returned:
			return
		}
		select {
		case <-time.After(confirmationDelay):
			_ = c.id.Notify() // if this fails, so does the accept
		case <-returned:
		}
	})
	err := c.id.Accept(ctx, c.beginHandshake(data))
	close(returned)
	watcher.Wait()
	if err != nil && c.hasEarlyData() {
		return nil
	}
	return err
}

// hasEarlyData looks at the first completion of a QP that has been stopped, and keeps it for Start.
func (c *Conn) hasEarlyData() bool {
	// Soft-RoCE may still be taking a message, and acknowledge it, after the move to ERR has returned.
	if c.id.Err() != nil {
		_ = c.drainQP() // what has not completed by then was not acknowledged
	}
	first := make([]sideway.Completion, 1)
	n, _ := c.cq.Poll(first) // a CQ that fails has nothing to give
	if n == 0 || first[0].Status() != sideway.StatusSuccess {
		return false
	}
	c.Lock()
	defer c.Unlock()
	c.early = first
	return true
}

// Start hands the completions to h, from the first one on, and starts the keepalive. If it
// fails, h is never called.
func (c *Conn) Start(h Handler) error {
	c.Lock()
	defer c.Unlock()
	switch {
	case c.err != nil:
		return c.err
	case c.state != shakingHands:
		return errors.New("a connection is started once, after Connect or Accept")
	}
	c.handler, c.state = h, running
	c.keepAlive.start(c.qp)
	c.listener.adopt(c)
	if c.early != nil {
		c.dispatch(c.early)
		c.Fail(errHandshakeCut)
	}
	c.armed.Store(false) // Accept may have taken the notification
	c.armIfNeeded()
	go c.run()
	return nil
}

// Err returns why the connection is ending, or nil. It needs the lock.
//
// The cause matches syscall.ECONNRESET and cm.ErrDisconnected if the peer has disconnected or
// died, syscall.ETIMEDOUT if it is silent, syscall.ENETDOWN if the device has stopped for
// want of a link, and net.ErrClosed after Close.
func (c *Conn) Err() error { return c.err }

// Fail begins to end the connection, unless that has begun, and disconnects the peer. Sends
// that have not completed may be lost. It needs the lock, and a Handler may call it.
func (c *Conn) Fail(err error) {
	if c.err != nil {
		return
	}
	c.err = c.explainRefusedPost(err)
	if c.state == running {
		c.state = ending
		c.Kick()
	}
}

// Disconnect stops the QP, and tells the peer. Once the connection is started, Fail does it.
func (c *Conn) Disconnect() { _ = c.id.Disconnect() } // fails only if there is no connection to end

// Reject refuses a request with data, and closes the connection. Data that is too long leaves
// the request as it was.
func (c *Conn) Reject(data []byte) error {
	if len(data) > cm.MaxRejectData {
		return c.id.Reject(data)
	}
	return c.close(rejected, func() error { return c.id.Reject(data) })
}

// Refuse turns a request down because this side has failed with why, and closes the connection.
// The dialer learns the kind of cause, as in cm.ID.Refuse.
func (c *Conn) Refuse(why error) error {
	return c.close(refused, func() error {
		c.listener.countRefusal(why)
		return c.id.Refuse(why)
	})
}

// Close ends the connection, waits for Handler.Ended, and frees the QP, the CQ and a PD of the
// connection's own, with all that was made on it. The lock must not be held.
func (c *Conn) Close() error { return c.close(unused, func() error { return nil }) }

// close leaves a connection that is still setting up in the state early.
func (c *Conn) close(early state, tellPeer func() error) (err error) {
	c.closing.Do(func() {
		c.stop(early)
		// The id holds the device, so what was made on that goes first.
		free := func() error { return cmp.Or(c.closeQueues(), tellPeer(), c.id.Close()) }
		switch {
		case c.handler == nil && c.unanswered.Load() && c.onIWARP():
			// The kernel frees the QP only when the peer answers, or the request times out.
			go func() { _ = free() }()
		case c.handler == nil:
			err = free() // without waiting in line, since a dial whose context has ended comes this way
		default:
			err = c.Control(context.Background(), free)
		}
		c.stopLogging()
		c.Lock()
		defer c.Unlock()
		c.Counters.LockedBytes = 0
		c.listener.retire(c)
	})
	return err
}

// stop takes the connection to its last state.
func (c *Conn) stop(early state) {
	c.Lock()
	c.Fail(net.ErrClosed)
	started := c.handler != nil
	switch c.state {
	case settingUp:
		c.state = early
	case shakingHands:
		c.state = abandoned
	}
	c.Unlock()
	if started {
		<-c.done
	} else {
		c.refuseKicks()
	}
}

func (c *Conn) closeQueues() (err error) {
	switch {
	case c.ownsPD:
		err = c.pd.Close()
	case c.qp != nil:
		err = c.qp.Close()
	}
	if c.cq != nil {
		err = cmp.Or(err, c.cq.Close())
	}
	return err
}
