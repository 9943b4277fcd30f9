package engine

// This file has the steps that set a connection up, in their order: Dial or Resolve, Open,
// Connect or Accept, and Start.

import (
	"context"
	"sync"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// Resolve finds the device and the route to a "host:port". It sends nothing to the peer.
func Resolve(ctx context.Context, cfg Config, address string) (*Conn, error) {
	return Dial(ctx, cfg, address, func(*Conn) error { return nil })
}

// Dial calls connect with a resolved Conn for each address of the host, until it succeeds or
// the listening program rejects the request. It closes each Conn for which connect fails.
func Dial(ctx context.Context, cfg Config, address string, connect func(*Conn) error) (*Conn, error) {
	cfg, err := cfg.Complete()
	if err != nil {
		return nil, err
	}
	var c *Conn
	_, err = cfg.cm().DialFunc(ctx, address, func(id *cm.ID) error {
		c = newConn(id, cfg, nil)
		err := connect(c)
		if err != nil {
			_ = c.Close() // the first error says more
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Queues describes the QP of a connection.
type Queues struct {
	// PD is the protection domain to use. If it is nil, the connection allocates its own.
	PD *sideway.PD
	// Sends is the size of the send queue. It should be a power of two, since devices round it up
	// to one. Open returns how many the handler may use, which leaves one for the keepalive.
	Sends int
	// Recvs is how many receives the handler may have posted.
	Recvs int
	// Inline is how many bytes of inline data to ask for. The device may grant fewer.
	Inline int
}

// Open makes the CQ and the QP, to which receives can then be posted. It returns what the device granted.
func (c *Conn) Open(ctx context.Context, wanted Queues) (granted Queues, err error) {
	err = c.Control(ctx, func() (err error) {
		granted, err = c.makeQueues(wanted)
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
	// A device may grant nearly twice the sends that were asked for. The CQ has room for that from
	// the start, because resizing it is slow.
	entries := min(2*q.Sends-1+ceilPowerOfTwo(q.Recvs), limits.MaxCQEntries)
	c.cq, err = dev.CQBuilder().Entries(entries).CompletionVector(c.engine.nextVector()).OnNotify(c.notify).Build()
	if err != nil {
		return q, err
	}
	builder := c.pd.QPBuilder().SendCQ(c.cq).RecvCQ(c.cq).MaxSendWR(q.Sends).MaxRecvWR(q.Recvs).MaxSendSGE(1).MaxRecvSGE(1)
	c.qp, err = c.engine.buildQP(builder, q.Inline)
	if err != nil {
		return q, err
	}
	q.Sends-- // for the keepalive's probe
	q.Inline = c.qp.Capacity().MaxInlineData
	return q, nil
}

// beginHandshake returns the Params for Connect or Accept, with the highest retry count.
func (c *Conn) beginHandshake(data []byte) cm.Params {
	c.Lock()
	defer c.Unlock()
	if c.state == settingUp {
		c.state = shakingHands
	}
	return cm.Params{}.PrivateData(data).RetryCount(7)
}

// Connect sends a connection request with that private data, and waits for the reply. If the
// peer turns it down, the error is a *cm.RejectError.
func (c *Conn) Connect(ctx context.Context, data []byte) error {
	params := c.beginHandshake(data)
	c.awaitsReply.Store(true)
	err := c.id.Connect(ctx, params)
	answered := err == nil || errors.As(err, new(*cm.RejectError))
	c.awaitsReply.Store(!answered)
	return err
}

// Accept replies to a connection request with that private data, and waits until the dialer confirms.
//
// If the handshake is interrupted after the device has acknowledged data from the dialer, Accept
// still succeeds, so that the data is not lost. That connection ends as soon as it is started.
func (c *Conn) Accept(ctx context.Context, data []byte) error {
	if err := c.cq.Arm(); err != nil {
		return err
	}
	returned := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() { c.establishOnFirstData(returned) })
	err := c.id.Accept(ctx, c.beginHandshake(data))
	close(returned)
	watcher.Wait()
	if err != nil && c.keepEarlyData() {
		return nil
	}
	return err
}

// confirmationDelay is how long Accept waits for the dialer's confirmation once its data has
// arrived. The confirmation may only be waiting in the kernel's queue, and rdma_notify must not be
// called then: if a disconnect is queued behind it, Linux never cancels its reply
// (cm_establish_handler), and closing the id blocks for the minute of that reply's retries.
const confirmationDelay = time.Second

// establishOnFirstData completes a handshake whose last message, the dialer's confirmation (RTU),
// was lost. Data from the dialer proves the same, and seconds before the reply is sent again.
// It returns when stop is closed.
func (c *Conn) establishOnFirstData(stop <-chan struct{}) {
	select {
	case <-c.kick:
		wokenGoroutines.Add(-1)
		defer c.Kick() // The kick is put back, because disableKicks may have made it.
	case <-stop:
		return
	}
	select {
	case <-time.After(confirmationDelay):
		_ = c.id.Notify() // if this fails, so does the accept
	case <-stop:
	}
}

// keepEarlyData reports whether the QP of a failed handshake has received a message. If so, it
// keeps that completion for Start.
func (c *Conn) keepEarlyData() bool {
	// Soft-RoCE may still receive and acknowledge a message after the move to ERR has returned.
	if c.id.Err() != nil {
		_ = c.drainQP() // what has not completed by then was not acknowledged
	}
	first := make([]sideway.Completion, 1)
	n, _ := c.cq.Poll(first) // a CQ that fails has no completions
	if n == 0 || first[0].Status() != sideway.StatusSuccess {
		return false
	}
	c.Lock()
	defer c.Unlock()
	c.earlyCompletions = first
	return true
}

// Start passes all completions to h, from the first one on, and starts the keepalive. If it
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
	c.handler = h
	c.state = running
	c.keepAlive.start(c.qp)
	c.listener.countStarted(c)
	if c.earlyCompletions != nil {
		c.dispatch(c.earlyCompletions)
		c.Fail(errHandshakeInterrupted)
	}
	c.armed.Store(false) // Accept may have used up the notification
	c.armIfNeeded()
	go c.run()
	return nil
}
