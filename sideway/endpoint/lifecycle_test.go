package endpoint_test

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func resolve(t *testing.T, cfg endpoint.Config, l *endpoint.Listener) *endpoint.Endpoint {
	e, err := patient(cfg).Resolve(enginetest.Context(t), l.Addr().String())
	require.NoError(t, err)
	return closeLater(t, e)
}

func request(t *testing.T, l *endpoint.Listener) *endpoint.Endpoint {
	e, err := l.Next(enginetest.Context(t))
	require.NoError(t, err)
	return closeLater(t, e)
}

func TestDataOfConnectAcceptAndRejectKeepsItsLength(t *testing.T) {
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	for _, data := range []func(limit int) []byte{
		func(int) []byte { return []byte{} },
		func(int) []byte { return []byte{1, 0, 0} },
		func(limit int) []byte { return pattern(1, limit) },
	} {
		client := resolve(t, endpoint.Config{}, l)
		require.ErrorIs(t, client.Connect(ctx, make([]byte, endpoint.MaxConnectData+1)), endpoint.ErrTooLarge)
		connected := start(func() error { return client.Connect(ctx, data(endpoint.MaxConnectData)) })
		server := request(t, l)
		require.Equal(t, data(endpoint.MaxConnectData), server.PeerData())
		require.ErrorIs(t, server.Accept(ctx, make([]byte, endpoint.MaxAcceptData+1)), endpoint.ErrTooLarge)
		require.NoError(t, server.Accept(ctx, data(endpoint.MaxAcceptData)))
		require.NoError(t, <-connected)
		require.Equal(t, data(endpoint.MaxAcceptData), client.PeerData())
		require.Equal(t, l.Addr(), client.RemoteAddr())
		require.Equal(t, l.Addr(), server.LocalAddr())
		require.Equal(t, client.LocalAddr(), server.RemoteAddr())

		dialed := start(func() error { _, err := endpoint.Dial(ctx, l.Addr().String()); return err })
		server = request(t, l)
		require.ErrorIs(t, server.Reject(make([]byte, endpoint.MaxRejectData+1)), endpoint.ErrTooLarge)
		require.NoError(t, server.Reject(data(endpoint.MaxRejectData)))
		var rejection *endpoint.RejectError
		require.ErrorAs(t, <-dialed, &rejection)
		require.Equal(t, data(endpoint.MaxRejectData), rejection.Data)
		require.ErrorIs(t, rejection, syscall.ECONNREFUSED)
	}
}

func TestClosedRequestsAndListenersRefuse(t *testing.T) {
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	dial := func() error { _, err := endpoint.Dial(ctx, l.Addr().String()); return err }
	dialed := start(dial)
	require.NoError(t, request(t, l).Close())
	require.ErrorIs(t, <-dialed, syscall.ECONNREFUSED)

	accepted := start(func() error { _, err := l.Accept(ctx); return err })
	require.NoError(t, l.Close())
	require.ErrorIs(t, <-accepted, net.ErrClosed)
	require.ErrorIs(t, dial(), syscall.ECONNREFUSED)
}

func TestAcceptPassesOverAPeerThatGaveUp(t *testing.T) {
	l := listen(t, endpoint.Config{})
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := endpoint.Dial(ctx, l.Addr().String())
	require.ErrorIs(t, err, context.DeadlineExceeded)

	a, b, err := dial(enginetest.Context(t), endpoint.Config{}, l)
	require.NoError(t, err)
	requireAlive(t, closeLater(t, a), closeLater(t, b))
}

func TestCallsInTheWrongPhaseAreRefused(t *testing.T) {
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	e, q := resolve(t, endpoint.Config{}, l), new(endpoint.CompletionQueue)
	wrong := func(err error, remedy string) {
		t.Helper()
		require.ErrorIs(t, err, endpoint.ErrWrongPhase)
		require.ErrorContains(t, err, remedy)
	}
	got := make([]byte, 5)
	require.NoError(t, e.Bind(endpoint.Bindings{Receive: q}))
	require.ErrorContains(t, e.Bind(endpoint.Bindings{Receive: new(endpoint.CompletionQueue)}), "Receive is bound already")
	wrong(e.Post(1, endpoint.Recv(got)), "call Enable")
	_, err := e.Alloc(1)
	wrong(err, "call Enable")
	wrong(e.Accept(ctx, nil), "call Connect")
	wrong(e.Reject(nil), "call Connect")
	require.ErrorContains(t, e.StartConnect(nil), "no event queue")

	require.NoError(t, e.Enable())
	require.NoError(t, e.Enable())
	wrong(e.Bind(endpoint.Bindings{Transmit: q}), "cannot bind")
	wrong(e.Send(ctx, nil), "finish Connect or Accept")
	require.NoError(t, e.Post(1, endpoint.Recv(got)))

	connected := start(func() error { return e.Connect(ctx, nil) })
	server := request(t, l)
	wrong(e.Connect(ctx, nil), "cannot connect")
	wrong(server.Connect(ctx, nil), "call Accept or Reject")
	require.NoError(t, server.Accept(ctx, nil))
	require.NoError(t, <-connected)
	require.NoError(t, e.Enable())
	wrong(server.Reject(nil), "cannot reject")
	require.ErrorContains(t, e.Post(2, endpoint.Send(got)), "bind a completion queue")
	require.NoError(t, server.Send(ctx, []byte("early")))
	require.NoError(t, next(t, q).Err)
	require.Equal(t, "early", string(got))

	require.NoError(t, e.Err())
	require.NoError(t, e.Shutdown(ctx))
	require.NoError(t, e.Shutdown(ctx))
	require.ErrorIs(t, e.Err(), endpoint.ErrShutdown)
	require.ErrorIs(t, e.Send(ctx, nil), endpoint.ErrShutdown)
	wrong(e.Connect(ctx, nil), "has ended")

	require.NoError(t, e.Close())
	_, recvErr := e.Recv(ctx, nil)
	_, exportErr := e.Export(got, sideway.RemoteRead)
	for _, err := range []error{recvErr, exportErr, e.Send(ctx, nil), e.Enable(), e.Shutdown(ctx), e.Bind(endpoint.Bindings{})} {
		require.ErrorIs(t, err, net.ErrClosed)
	}
}

func TestShuttingDownEarlySucceeds(t *testing.T) {
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	require.NoError(t, resolve(t, endpoint.Config{}, l).Shutdown(ctx))

	cfg, q := queued(endpoint.Config{})
	e := resolve(t, cfg, l)
	require.NoError(t, e.Enable())
	require.NoError(t, e.Post(1, endpoint.Recv([]byte{0})))
	connected := start(func() error { return e.Connect(ctx, nil) })
	request(t, l)
	require.NoError(t, e.Shutdown(ctx))
	require.ErrorIs(t, <-connected, endpoint.ErrShutdown)
	require.Equal(t, io.EOF, next(t, q).Err)
}

func TestEventsTellAConnectionsLife(t *testing.T) {
	var serverEvents, clientEvents endpoint.EventQueue
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{Bindings: endpoint.Bindings{Events: &serverEvents}})
	require.NoError(t, l.Bind(&serverEvents))
	_, err := l.Next(ctx)
	require.ErrorIs(t, err, endpoint.ErrWrongPhase)
	ask := func() *endpoint.Endpoint {
		client := resolve(t, endpoint.Config{Bindings: endpoint.Bindings{Events: &clientEvents}}, l)
		require.NoError(t, client.StartConnect(nil))
		return client
	}
	connect := func() (client, server *endpoint.Endpoint) {
		client = ask()
		event := nextEvent(t, &serverEvents, endpoint.EventRequest)
		require.Same(t, l, event.Listener)
		server = closeLater(t, event.Endpoint)
		require.NoError(t, server.StartAccept(nil))
		require.Same(t, client, nextEvent(t, &clientEvents, endpoint.EventConnected).Endpoint)
		require.Same(t, server, nextEvent(t, &serverEvents, endpoint.EventConnected).Endpoint)
		return client, server
	}

	client, server := connect()
	require.NoError(t, client.Send(ctx, []byte("bye")))
	require.NoError(t, client.Shutdown(ctx))
	nextEvent(t, &clientEvents, endpoint.EventShutdown)
	<-server.Done()
	_, err = serverEvents.Next(canceled())
	require.ErrorIs(t, err, context.Canceled, "the end must wait for the last message")
	requireMessage(t, server, []byte("bye"))
	nextEvent(t, &serverEvents, endpoint.EventShutdown)

	client, _ = connect()
	require.ErrorIs(t, client.Shutdown(canceled()), context.Canceled)
	require.ErrorIs(t, nextEvent(t, &clientEvents, endpoint.EventError).Err, syscall.ECONNABORTED)
	require.ErrorIs(t, nextEvent(t, &serverEvents, endpoint.EventError).Err, syscall.ECONNRESET)

	ask()
	require.NoError(t, nextEvent(t, &serverEvents, endpoint.EventRequest).Endpoint.Reject([]byte("no")))
	require.ErrorContains(t, nextEvent(t, &clientEvents, endpoint.EventError).Err, `"no"`)

	ask()
	require.Eventually(t, func() bool { return endpoint.Waiting(&serverEvents) == 1 }, enginetest.Patience, time.Millisecond)
	require.NoError(t, l.Close())
	require.Zero(t, endpoint.Waiting(&serverEvents))
	require.ErrorIs(t, nextEvent(t, &clientEvents, endpoint.EventError).Err, syscall.ECONNREFUSED)
}

func TestCloseDeliversWhatWasSentAndCancelsWhatWaits(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	waiting := start(func() error { _, err := a.Recv(ctx, nil); return err })
	await(t, a, hasReceive)
	for i := range 100 {
		require.NoError(t, a.Send(ctx, pattern(i, i)))
	}
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, large))))
	closed := start(a.Close)
	require.ErrorIs(t, <-waiting, net.ErrClosed)
	for i := range 100 {
		requireMessage(t, b, pattern(i, i))
	}
	requireMessage(t, b, pattern(1, large))
	_, err := b.Recv(ctx, nil)
	require.Equal(t, io.EOF, err)
	require.NoError(t, <-closed)
	require.NoError(t, next(t, q).Err)
	require.ErrorIs(t, b.Send(ctx, nil), endpoint.ErrShutdown)
	require.NoError(t, b.Close())
}

func TestCloseIsBoundedAndTellsOfWhatWasNotTaken(t *testing.T) {
	cfg, q := queued(endpoint.Config{Linger: new(50 * time.Millisecond)})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, large))))
	require.ErrorIs(t, a.Close(), syscall.ECONNABORTED)
	require.Equal(t, 1, q.Poll(make([]endpoint.Completion, 2)))
	<-b.Done()
	_, err := b.Recv(t.Context(), nil)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestPeersShutdownFailsASendThatItWillNotTake(t *testing.T) {
	ctx := enginetest.Context(t)
	a, b := pair(t)
	sent := start(func() error { return a.Send(ctx, pattern(1, large)) })
	await(t, b, hasRendezvous)
	require.NoError(t, b.Shutdown(ctx))
	require.ErrorIs(t, <-sent, endpoint.ErrShutdown)
	_, err := b.Recv(ctx, nil)
	require.Equal(t, io.EOF, err)
}

func TestWrongConfigIsRefused(t *testing.T) {
	for field, cfg := range map[string]endpoint.Config{
		"MaxMessageSize": {MaxMessageSize: -1},
		"EagerLimit":     {EagerLimit: 2 << 20},
		"RecvBuffer":     {RecvBuffer: eager},
		"Frames":         {Frames: 256},
		"Polling":        {Polling: 9},
		"Linger":         {Linger: new(-time.Second)},
		"CancelTimeout":  {CancelTimeout: -1},
		"Idle":           {KeepAlive: endpoint.KeepAlive{Idle: -1}},
	} {
		_, err := cfg.Listen(t.Context(), enginetest.Address(t))
		require.ErrorContains(t, err, field)
	}
}

func TestPeersShutdownFailsANoticeThatHasNoRoom(t *testing.T) {
	var writes endpoint.Counter
	a, b := pairOf(t, endpoint.Config{Bindings: endpoint.Bindings{Writes: &writes}}, endpoint.Config{})
	for range 257 {
		require.NoError(t, a.Post(0, endpoint.WriteBlocks(nil).Notify(1)))
	}
	require.NoError(t, b.Shutdown(enginetest.Context(t)))
	require.ErrorIs(t, writes.Wait(enginetest.Context(t), 257), endpoint.ErrShutdown)
}

func TestSidesThatBothCloseDoNotWaitForEachOthersReceives(t *testing.T) {
	cfg, q := queued(endpoint.Config{Linger: new(20 * time.Second), EagerLimit: 64, RecvBuffer: 1024})
	for name, op := range map[string]endpoint.Op{
		"rendezvous":     endpoint.Send(pattern(1, 65)),
		"a full window":  endpoint.Send(pattern(1, 64)),
		"unread notices": endpoint.WriteBlocks(nil).Notify(1),
	} {
		a, b := pairOf(t, cfg, cfg)
		count := map[bool]int{true: 257, false: 20}[name == "unread notices"]
		for id := range uint64(count) {
			require.NoError(t, errors.Join(a.Post(id, op), b.Post(id, op)))
		}
		closed := start(a.Close)
		require.NoError(t, errors.Join(b.Close(), <-closed), name)
		for range 2 * count {
			if done := next(t, q); done.Err != nil || done.ID == uint64(count-1) {
				require.ErrorIs(t, done.Err, endpoint.ErrShutdown, name)
			}
		}
	}
}

func TestPeerThatAnswersInAnotherProtocolIsShutOut(t *testing.T) {
	ctx := enginetest.Context(t)
	l, err := cm.Listen(enginetest.Address(t))
	require.NoError(t, err)
	defer l.Close()
	e, err := endpoint.Config{}.Resolve(ctx, l.Addr().String())
	require.NoError(t, err)
	defer e.Close()
	connected := start(func() error { return e.Connect(ctx, nil) })
	id, err := l.Next(ctx)
	require.NoError(t, err)
	defer id.Close()
	require.NoError(t, id.Accept(ctx, cm.Params{}))
	require.ErrorIs(t, <-connected, endpoint.ErrProtocol)
	require.Eventually(t, func() bool { return id.Err() != nil }, enginetest.Patience, time.Millisecond)
}

func TestListenersCloseEndsAnAcceptInMidHandshake(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	accepted := start(func() error { _, err := l.Accept(ctx); return err })
	dialWithoutConfirming(t, l)
	require.NoError(t, l.Close())
	require.ErrorIs(t, <-accepted, net.ErrClosed)
	require.NoError(t, ctx.Err())
}

// A deferred Close may run after the call that should have made the value has failed.
func TestClosingNilDoesNothing(t *testing.T) {
	require.NoError(t, (*endpoint.Endpoint)(nil).Close())
	require.NoError(t, (*endpoint.Listener)(nil).Close())
	require.NoError(t, (*endpoint.SharedReceiver)(nil).Close())
}
