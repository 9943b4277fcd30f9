package endpoint_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests are of what a service needs beside plain messages.

func TestPartsArriveAsOneMessage(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.SendParts(ctx))
	requireMessage(t, b, nil)
	for _, size := range []int{8, 3000, eager, eager + 1, pulled, inPlace} {
		want := pattern(size, size)
		parts := [][]byte{nil, want[:7], {}, want[7 : size-1], want[size-1:], nil}
		sent := start(func() error { return a.SendParts(ctx, parts...) })
		requireMessage(t, b, want)
		require.NoError(t, <-sent)

		require.NoError(t, a.Post(1, endpoint.SendParts(parts...)))
		requireMessage(t, b, want)
		require.True(t, endpoint.Completion{ID: 1, Kind: endpoint.KindSend, Endpoint: a, Len: size} == next(t, q))
	}
}

func TestPartsAreSentWithNoAllocationAndCountAgainstTheLimit(t *testing.T) {
	ctx := enginetest.Context(t)
	a, b := pairOf(t, endpoint.Config{MaxMessageSize: 100}, endpoint.Config{})
	header, body, got := make([]byte, 8), make([]byte, 92), make([]byte, 100)
	var failed error
	alloctest.RequireNone(t, 50, func() {
		failed = errors.Join(failed, a.SendParts(ctx, header, body))
		_, err := b.Recv(ctx, got)
		failed = errors.Join(failed, err)
	})
	require.NoError(t, failed)
	require.ErrorIs(t, a.SendParts(ctx, header, body, header[:1]), endpoint.ErrTooLarge)
}

func TestClientThatHasNoMoreToAskGetsItsAnswers(t *testing.T) {
	ctx, sizes := enginetest.Context(t), []int{10, pulled, eager, large}
	var events endpoint.EventQueue
	cfg, q := queued(endpoint.Config{})
	client, server := pairOf(t, cfg, endpoint.Config{Bindings: endpoint.Bindings{Events: &events}})
	nextEvent(t, &events, endpoint.EventConnected)
	for _, size := range sizes {
		require.NoError(t, client.Post(0, endpoint.Send(pattern(size, size))))
	}
	require.NoError(t, errors.Join(client.CloseSend(), client.CloseSend()))
	require.ErrorIs(t, client.Send(ctx, nil), endpoint.ErrShutdown)
	for _, size := range sizes {
		require.Zero(t, endpoint.Waiting(&events))
		requireMessage(t, server, pattern(size, size))
		require.NoError(t, next(t, q).Err)
	}
	for range 2 {
		_, err := server.Recv(ctx, nil)
		require.Equal(t, io.EOF, err)
	}
	nextEvent(t, &events, endpoint.EventEOF)

	requireAlive(t, server, client)
	_, err := client.Do(ctx, endpoint.Write([]byte{1}, export(t, server, []byte{0})).Notify(7))
	require.NoError(t, err)
	value, err := server.RecvNotice(ctx)
	require.NoError(t, err)
	require.EqualValues(t, 7, value)

	require.NoError(t, server.CloseSend())
	_, err = client.Recv(ctx, nil)
	require.Equal(t, io.EOF, err)
	require.NoError(t, client.Err())
	require.NoError(t, client.Shutdown(ctx))
	nextEvent(t, &events, endpoint.EventShutdown)
}

func TestMessageLostAfterCloseSendIsNoEOF(t *testing.T) {
	cfg, _ := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, errors.Join(a.Post(1, endpoint.Send(pattern(1, pulled))), a.CloseSend()))
	await(t, b, hasRendezvous)
	requireAlive(t, b, a) // by now the EOF record is there too
	require.Error(t, a.Shutdown(canceled()))
	<-b.Done()
	_, err := b.Recv(t.Context(), nil)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestStatsCountWhatAnEndpointAndItsListenerDo(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(tight(endpoint.Config{}))
	l := listen(t, tight(endpoint.Config{}))
	a, b, err := dial(ctx, cfg, l)
	require.NoError(t, err)
	closeLater(t, a)
	closeLater(t, b)
	remote := export(t, b, make([]byte, 10))
	require.NoError(t, errors.Join(a.Write(ctx, make([]byte, 10), remote), a.Read(ctx, make([]byte, 3), remote)))
	require.Zero(t, a.Stats().Stalled)

	const count = 5 // one more than the window holds
	for i := range count {
		require.NoError(t, a.Post(0, endpoint.Send(pattern(i, 1000))))
	}
	require.Eventually(t, func() bool { return a.Stats().Stalled > 0 }, enginetest.Patience, time.Millisecond)
	for i := range count {
		requireMessage(t, b, pattern(i, 1000))
		require.NoError(t, next(t, q).Err)
	}
	stats := a.Stats()
	require.Equal(t, stats.Stalled, a.Stats().Stalled, "the stall is over")
	want := endpoint.Counters{BytesSent: 5010, BytesReceived: 3, MessagesSent: count, Registrations: 1, LockedBytes: 16 << 10, Stalled: stats.Stalled}
	require.Equal(t, want, stats.Counters)
	require.Equal(t, a.Device().Name(), stats.Device)
	require.NotZero(t, stats.Port)
	require.NotZero(t, stats.MTU)

	require.NoError(t, errors.Join(a.Close(), b.Close()))
	want = endpoint.Counters{BytesReceived: 5000, MessagesReceived: count, Registrations: 2}
	require.Equal(t, want, l.Stats().Counters)
	require.EqualValues(t, 1, l.Stats().Accepted)
	require.Zero(t, l.Stats().Open)
}

// logBook is a log that a test can read while it is written.
type logBook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBook) await(t *testing.T, words string) {
	t.Helper()
	require.Eventually(t, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return strings.Contains(l.text.String(), words)
	}, enginetest.Patience, time.Millisecond, words)
}

func TestLoggerHearsWhatNoCallerDoes(t *testing.T) {
	var book logBook
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{Logger: slog.New(slog.NewTextHandler(&book, nil))})
	accepted := make(chan *endpoint.Endpoint, 1)
	go func() {
		e, _ := l.Accept(ctx)
		accepted <- e
	}()
	_, err := cm.Config{}.Dial(ctx, l.Addr().String(), cm.Params{})
	require.Error(t, err)
	book.await(t, "does not speak the endpoint protocol")
	require.EqualValues(t, 1, l.Stats().Rejected)

	a, err := endpoint.Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	closeLater(t, <-accepted)
	require.Error(t, closeLater(t, a).Shutdown(canceled()))
	book.await(t, "RDMA connection broken")
}

func TestEachPollingSettingCarriesMessagesAndKeepsDeadlines(t *testing.T) {
	for _, polling := range []endpoint.Polling{endpoint.PollNever, endpoint.PollAlways} {
		a, b := pairOf(t, endpoint.Config{Polling: polling}, endpoint.Config{})
		requireAlive(t, a, b)
		requireAlive(t, b, a)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		_, err := a.Recv(ctx, nil)
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
}

func TestDialerThatNeverConfirmsHoldsUpNobody(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	var server *endpoint.Endpoint
	accepted := start(func() (err error) { server, err = l.Accept(ctx); return err })
	silent := dialWithoutConfirming(t, l)

	client, err := endpoint.Dial(ctx, l.Addr().String())
	require.NoError(t, errors.Join(err, <-accepted))
	requireAlive(t, closeLater(t, client), closeLater(t, server))
	require.NoError(t, silent.Err(), "its handshake is still open")
}

// dialWithoutConfirming returns once the listener has answered. It needs sidewaytest.ManualConnect.
func dialWithoutConfirming(t *testing.T, l *endpoint.Listener) *cm.ID {
	ctx := enginetest.Context(t)
	id, err := cm.Config{}.Resolve(ctx, l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, id.Close()) })
	// With a QP number of its own, the id leaves the confirmation to a call of Establish.
	hello := []byte{'S', 'E', 'P', endpoint.ProtocolVersion, 0, 4, 0, 0, 64, 0, 1, 0, 0, 0, 1, 0}
	require.NoError(t, id.Connect(ctx, cm.Params{}.PrivateData(hello).QPNum(77)))
	return id
}
