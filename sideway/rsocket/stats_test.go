package rsocket_test

import (
	"errors"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// logBook keeps what is logged, at every level.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBook) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(b, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (b *logBook) count(words string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.text.String(), words)
}

func (b *logBook) await(t *testing.T, words string) {
	t.Helper()
	require.Eventually(t, func() bool { return b.count(words) > 0 }, patience, tick, "nothing was logged with %q", words)
}

func TestStatsCountWhatAConnectionDid(t *testing.T) {
	l := listen(t, calm)
	client, server := dial(t, calm, l.Addr().String()), accept(t, l)
	for range 3 {
		must(client.Write(noise(100)))
		readN(t, server, 100)
		must(server.Write(noise(7)))
		readN(t, client, 7)
	}
	stats := client.Stats()
	require.InDelta(t, 2*rsocket.DefaultBuffer, stats.LockedBytes, 2000)
	require.Equal(t, rsocket.Counters{
		BytesSent: 300, MessagesSent: 3, BytesReceived: 21, MessagesReceived: 3, Registrations: 2, LockedBytes: stats.LockedBytes,
	}, stats.Counters)

	dev := sidewaytest.Open(t)
	require.Equal(t, dev.Name(), stats.Device)
	require.Equal(t, must(dev.QueryPort(stats.Port)).ActiveMTU, stats.MTU)
	require.False(t, stats.GID.IsZero())
	require.Equal(t, rsocket.ListenerStats{Device: dev.Name(), Accepted: 1, Open: 1, Counters: server.Stats().Counters}, l.Stats())

	require.NoError(t, errors.Join(client.Close(), server.Close(), rsocket.Probe(t.Context(), l.Addr().String())))
	stats.LockedBytes = 0
	require.Equal(t, stats, client.Stats())
	require.NoError(t, l.Close())
	require.Equal(t, rsocket.ListenerStats{Device: dev.Name(), Accepted: 1, Rejected: 1, Counters: server.Stats().Counters}, l.Stats())
}

func TestStalledIsTheTimeThatTheReaderHeldTheWriterUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFaultyPair(t, calm, sidewaytest.Shape{})
		must(p.client.Write(noise(rsocket.DefaultBuffer)))
		time.Sleep(time.Second)
		require.Zero(t, p.client.Stats().Stalled, "nothing waits")

		written := inBackground(func() error { return errOf(p.client.Write([]byte{1})) })
		time.Sleep(time.Second)
		require.Equal(t, time.Second, p.client.Stats().Stalled)
		readN(t, p.server, rsocket.DefaultBuffer+1)
		require.NoError(t, written())
		time.Sleep(time.Second)
		require.Equal(t, time.Second, p.client.Stats().Stalled)
	})
}

func TestCloseDoesNotWaitLongForAPeerThatHasJustStoppedCalling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := calm
		cfg.NoDelay, cfg.Polling = true, rsocket.PollNever
		p := newFaultyPair(t, cfg, sidewaytest.Shape{})
		for start := time.Now(); time.Since(start) < 150*time.Millisecond; time.Sleep(200 * time.Microsecond) {
			require.Equal(t, rsocket.ErrWouldBlock, errOf(p.server.TryRead(make([]byte, 1))))
		}
		start := time.Now()
		for range 1000 { // far more messages than the peer has granted
			must(p.client.Write([]byte{1}))
		}
		require.NoError(t, p.client.Close())
		require.Less(t, time.Since(start), 2*time.Millisecond)
		require.Len(t, must(io.ReadAll(p.server)), 1000)
	})
}

func TestLoggerHearsWhatHasNoCallerToTell(t *testing.T) {
	log := new(logBook)
	near, far := sidewaytest.NewDevice(t, sidewaytest.Shape{}), sidewaytest.NewDevice(t, sidewaytest.Shape{})
	dialer := rsocket.Config{Device: near.Device}
	l := listen(t, rsocket.Config{Device: far.Device, Logger: log.logger()})
	address := l.Addr().String()

	require.NoError(t, dialer.Probe(t.Context(), address))
	log.await(t, "greeting is not one of version 1")

	require.NoError(t, dial(t, dialer, address).Close())
	log.await(t, `level=DEBUG msg="RDMA connection closed"`)

	client := dial(t, dialer, address)
	reset(client)
	log.await(t, `level=WARN msg="RDMA connection broken" local=`+address+" remote="+client.LocalAddr().String())
	log.await(t, "the peer disconnected or died")

	require.NoError(t, far.SetLink(1, false))
	log.await(t, `event="port down"`)
	require.Equal(t, 1, log.count(`event="port down"`), "once, though the listener and two connections share the logger")
	require.NoError(t, far.SetGIDs(1, nil))
	log.await(t, `event="GID table changed"`)
}
