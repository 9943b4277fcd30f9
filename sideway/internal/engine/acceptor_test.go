package engine_test

import (
	"context"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/engine"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

type acceptorRig struct {
	*engine.Acceptor[*counter]
	t         *testing.T
	listener  *engine.Listener
	near, far *sidewaytest.Device
}

// needsConfirmation skips a test of the handshake's third message.
func needsConfirmation(t *testing.T) {
	if newDevice(t, sidewaytest.Shape{}).Transport() == sideway.TransportIWARP {
		t.Skip("iWARP's handshake has no confirmation that a dialer could hold back")
	}
}

func newAcceptorRig(t *testing.T, backlog int) acceptorRig {
	r := acceptorRig{t: t, near: newDevice(t, sidewaytest.Shape{}), far: newDevice(t, sidewaytest.Shape{})}
	l := listen(t, engine.Config{Device: r.far.Device, Backlog: backlog, QueuesRequests: true})
	r.listener = l
	r.Acceptor = engine.NewAcceptor(l, engine.Protocol[*counter]{Handshake: acceptCounter, Discard: func(c *counter) { _ = c.Close() }})
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func (r acceptorRig) dial() (*counter, error) {
	c, err := dialCounter(r.t.Context(), engine.Config{Device: r.near.Device}, r.listener)
	if err == nil {
		r.t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

func (r acceptorRig) accept() *counter {
	c := must(r.Accept(r.t.Context()))
	r.t.Cleanup(func() { _ = c.Close() })
	return c
}

// dialSilently gets the listener's answer and brings its QP up, but never confirms.
func (r acceptorRig) dialSilently() *sideway.QP {
	id := must(cm.Config{Device: r.near.Device}.Resolve(r.t.Context(), r.listener.Addr().String()))
	cq := must(r.near.CQBuilder().Build())
	qp := must(must(id.PD()).QPBuilder().SendCQ(cq).RecvCQ(cq).Build())
	r.t.Cleanup(func() { _, _ = id.Close(), cq.Close() })
	require.NoError(r.t, id.Connect(r.t.Context(), cm.Params{}.QPNum(qp.Num())))
	for _, state := range []qpstate.State{qpstate.Init, qpstate.RTR, qpstate.RTS} {
		require.NoError(r.t, qp.Modify(must(id.QPAttributes(state))))
	}
	return qp
}

func TestDialerThatNeverConfirmsHoldsUpNobody(t *testing.T) {
	needsConfirmation(t)
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 0)
		start := time.Now()
		accepted := make(chan *counter)
		go func() { accepted <- r.accept() }()
		r.dialSilently()
		client := must(r.dial())
		require.Equal(t, client.LocalAddr(), (<-accepted).RemoteAddr())
		require.Zero(t, time.Since(start))

		time.Sleep(engine.HandshakeTimeout - time.Second)
		require.Zero(t, r.listener.Stats().FailedHandshakes)
		time.Sleep(2 * time.Second)
		require.EqualValues(t, 1, r.listener.Stats().FailedHandshakes)
	})
}

func TestSilentDialersThatFillTheBacklogGiveWayAfterTheirGrace(t *testing.T) {
	needsConfirmation(t)
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 2)
		r.ServeInBackground()
		start := time.Now()
		r.dialSilently()
		r.dialSilently()
		client := must(r.dial())
		require.Equal(t, client.LocalAddr(), r.accept().RemoteAddr())
		require.WithinDuration(t, start.Add(engine.HandshakeGrace), time.Now(), time.Millisecond)
	})
}

func TestFullBacklogIsTheReasonThatADialerHears(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 1)
		r.ServeInBackground()
		must(r.dial())
		_, err := r.dial()
		var rejection *cm.RejectError
		require.ErrorAs(t, err, &rejection)
		require.Equal(t, cm.RefusedBacklog, rejection.Refusal)
		require.EqualValues(t, 1, r.listener.Stats().RefusedBacklog)
	})
}

func TestOwnFailureReachesBothTheDialerAndAccept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 0)
		r.ServeInBackground()
		r.far.FailNext(sidewaytest.CreateCQ, syscall.ENOMEM)
		_, err := r.dial()
		var rejection *cm.RejectError
		require.ErrorAs(t, err, &rejection)
		require.Equal(t, cm.RefusedMemory, rejection.Refusal)
		_, err = r.Accept(t.Context())
		require.ErrorIs(t, err, syscall.ENOMEM)
		require.NoError(t, r.Err())
		require.EqualValues(t, 1, r.listener.Stats().RefusedResources)
	})
}

func TestAcknowledgedDataSurvivesAHandshakeThatIsCutShort(t *testing.T) {
	needsConfirmation(t)
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 0)
		ctx, cut := context.WithCancel(t.Context())
		accepted := make(chan *counter)
		go func() {
			c := must(openCounter(ctx, must(r.listener.Next(ctx))))
			restore := c.IgnoreNotifications() // so that the data does not finish the handshake before the cut
			err := c.Accept(ctx, nil)
			restore()
			if err == nil {
				_ = c.Start(c) // a failure shows in the count
			}
			accepted <- c
		}()
		qp := r.dialSilently()
		sends := qp.Batch()
		sends.Send(0, sideway.Buffer{})
		require.NoError(t, sends.Post())
		done := sidewaytest.Next(t, qp.SendCQ())
		require.NoError(t, done.Err())
		cut()
		server := <-accepted
		defer server.Close()
		require.Equal(t, 1, server.count())
		require.ErrorIs(t, server.awaitEnd(), syscall.ECONNRESET)
	})
}

func TestRequestsAreLeftToNextWhileNoAcceptWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 0)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := r.Accept(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		go func() { _ = must(r.listener.Next(t.Context())).Reject(nil) }()
		_, err = r.dial()
		require.ErrorAs(t, err, new(*cm.RejectError))

		require.NoError(t, r.Close())
		_, err = r.Accept(t.Context())
		require.ErrorIs(t, err, net.ErrClosed)
	})
}
