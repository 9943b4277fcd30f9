package link

import (
	"cmp"
	"context"
	"math/bits"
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
	"github.com/rdma/rdma/sideway/internal/turns"
)

// Handler is the protocol on a connection. Its methods are called with the lock held.
type Handler interface {
	// Completed takes completions in their order, failed ones too, and must not keep the slice.
	// After a failed one Err is set, and there is no point in posting more.
	Completed(done []sideway.Completion)
	// Ended is the last call, with Err. The device no longer touches the memory of any request.
	// One that has had no completion, because it was unsignaled or the device failed, gets none.
	Ended(err error)
}

// Queues describes the QP of a connection.
type Queues struct {
	// PD is by default one of the connection's own.
	PD *sideway.PD
	// Sends and Recvs are how many requests the handler may have posted and not yet seen
	// complete. The device may allow fewer.
	Sends, Recvs int
	// Inline is a wish: a device that refuses it gives less.
	Inline int
}

const (
	pollBatch = 32
	// The link's own requests: a probe, and a marker in each queue while it drains.
	ownSends       = 1
	ownCompletions = ownSends + 2
)

// Conn is one end of a connection. The steps that set it up are taken by one goroutine, and
// Close may interrupt Connect and Accept. Methods that need the lock say so.
type Conn struct {
	id     *cm.ID
	pd     *sideway.PD
	ownsPD bool
	cq     *sideway.CQ
	qp     *sideway.QP
	// peerLeft is what Open has learned from the driver, perhaps before the id has had its event.
	peerLeft bool

	// What the device's notification touches, which can take no lock.
	armed    atomic.Bool
	listener atomic.Pointer[waiter] // a parked caller, to be woken in place of the goroutine
	kicked   atomic.Bool            // the goroutine is on its way
	kick     chan struct{}

	mu     sync.Mutex
	wanted atomic.Int32 // goroutines that are waiting for mu

	handler Handler
	live    bool // from Start until the drain is over
	err     error
	done    [pollBatch]sideway.Completion
	parked  []*waiter
	spare   []*waiter
	spinner spinner
	attend  bool
	visited bool // by a caller that polled, since the nap began
	napping bool
	napTime time.Duration
	nap     *time.Timer
	watch   watchdog

	ended   chan struct{}
	closing sync.Once
}

func newConn(id *cm.ID, keepAlive KeepAlive) *Conn {
	c := &Conn{id: id, kick: make(chan struct{}, 1), ended: make(chan struct{}), napTime: minNap}
	c.watch.KeepAlive = keepAlive
	return c
}

// Device returns the device that the address has led to. It may be used until Close.
func (c *Conn) Device() *sideway.Device { return c.id.Device() }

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

// Open makes the CQ and the QP, which then takes receives. It returns what the device granted.
func (c *Conn) Open(q Queues) (Queues, error) {
	err := Control(func() error { return c.open(&q) })
	if err == nil {
		err = c.id.AttachQP(c.qp)
	}
	c.peerLeft = errors.Is(err, syscall.ECONNABORTED)
	return q, err
}

func (c *Conn) open(q *Queues) (err error) {
	dev := c.Device()
	limits := dev.Attributes().Limits
	room := limits.MaxCQEntries - ownCompletions
	q.Sends = min(q.Sends, limits.MaxWR-ownSends, room/2)
	q.Recvs = min(q.Recvs, limits.MaxWR, room-q.Sends)
	if q.PD == nil {
		if q.PD, err = dev.AllocPD(); err != nil {
			return err
		}
		c.ownsPD = true
	}
	c.pd = q.PD
	// Devices round queues up to a power of two, and a CQ too small for that is resized, which is slow.
	entries := min(1<<bits.Len(uint(q.Sends+ownSends))+1<<bits.Len(uint(q.Recvs))+ownCompletions, limits.MaxCQEntries)
	if c.cq, err = dev.CQBuilder().Entries(entries).OnNotify(c.notify).Build(); err != nil {
		return err
	}
	b := c.pd.QPBuilder().SendCQ(c.cq).RecvCQ(c.cq).MaxSendWR(q.Sends + ownSends).MaxRecvWR(q.Recvs).MaxSendSGE(1).MaxRecvSGE(1)
	// No device tells its inline limit.
	for c.qp, err = b.MaxInlineData(q.Inline).Build(); err != nil; c.qp, err = b.MaxInlineData(q.Inline).Build() {
		if q.Inline == 0 {
			return err
		}
		q.Inline /= 2
	}
	q.Inline = c.qp.Capacity().MaxInlineData
	return nil
}

// params leave it to the keepalive to give up on a peer, as far as the device allows.
func params(data []byte) cm.Params { return cm.Params{}.PrivateData(data).RetryCount(7) }

// Connect sends a request with data, and waits for the answer. A refusal is a *cm.RejectError.
func (c *Conn) Connect(ctx context.Context, data []byte) error {
	return c.id.Connect(ctx, params(data))
}

// Accept answers a request with data, and waits until the peer is ready.
func (c *Conn) Accept(ctx context.Context, data []byte) error {
	if err := c.cq.Arm(); err != nil {
		return err
	}
	// If the peer's last word is lost, its first data says as much, and seconds sooner.
	accepted := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case <-c.kick:
			_ = c.id.Notify() // if this fails, so does the accept
		case <-accepted:
		}
	})
	defer watcher.Wait()
	defer close(accepted)
	return c.id.Accept(ctx, params(data))
}

// Disconnect stops the QP, and tells the peer. Once the connection is started, Fail does it.
func (c *Conn) Disconnect() { _ = c.id.Disconnect() } // fails only if there is no connection to end

// Reject refuses a request with data, and closes the connection. Data that is too long leaves
// the request as it was.
func (c *Conn) Reject(data []byte) error {
	if len(data) > cm.MaxRejectData {
		return c.id.Reject(data)
	}
	// The id holds the device, so what was made on that goes first.
	var err error
	c.closing.Do(func() { err = c.release(func() error { return c.id.Reject(data) }) })
	return err
}

// Start hands the completions to h, from the first one on, and starts the keepalive. If it
// fails, h is never called.
func (c *Conn) Start(h Handler) error {
	c.Lock()
	defer c.Unlock()
	switch {
	case c.err != nil:
		return c.err
	case c.handler != nil || c.qp == nil:
		return errors.New("a connection is started once, after Open")
	}
	c.handler, c.live = h, true
	c.spinner.offers.early = bridge.QuirksOf(c.Device()).UsesThreads
	c.kicked.Store(false) // Accept may have taken the kick
	c.nap = time.NewTimer(time.Hour)
	c.nap.Stop()
	c.watch.start(c.qp)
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
	if c.err == nil {
		c.err = err
		c.Kick()
	}
}

// Close ends the connection, waits for Handler.Ended, and frees the QP, the CQ and a PD of the
// connection's own, with all that was made on it. In the caller's PD, windows that are bound
// through the QP must be closed first. The lock must not be held.
func (c *Conn) Close() error {
	var err error
	c.closing.Do(func() { err = c.release(func() error { return nil }) })
	return err
}

func (c *Conn) release(lastWord func() error) error {
	c.Lock()
	c.Fail(net.ErrClosed)
	started := c.handler != nil
	c.Unlock()
	if !started {
		close(c.ended)
	}
	<-c.ended
	err := Control(func() (err error) {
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
	})
	return cmp.Or(err, lastWord(), Control(c.id.Close))
}

// Control runs f, which makes or frees a device's objects, in turn with others that do, so that a
// burst of connections does not become a burst of threads. It must not wait for a peer, or take
// a step of a Conn.
func Control(f func() error) error { return turns.Do(f) }
