package rsocket_test

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestProbeSaysWhetherAListenerAnswers(t *testing.T) {
	l := listen(t, calm)
	address := l.Addr().String()
	require.NoError(t, rsocket.Probe(t.Context(), rsocket.Prefix+address))
	client := dial(t, calm, address)
	require.Equal(t, client.LocalAddr(), accept(t, l).RemoteAddr(), "Accept does not see the probe")

	require.NoError(t, l.Close())
	require.ErrorIs(t, rsocket.Probe(t.Context(), address), syscall.ECONNREFUSED)
	conn, err := rsocket.DialContext(t.Context(), "tcp", address)
	require.True(t, conn == nil)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "dial rdma "+address+": ")
}

func TestPrefixChoosesBetweenRDMAAndTCP(t *testing.T) {
	for prefix, network := range map[string]string{"": "tcp", "RDMA@": "rdma", " rdma@ ": "rdma"} {
		address := map[string]string{"tcp": "127.0.0.1:0", "rdma": enginetest.Address(t)}[network]
		l := must(rsocket.ListenAuto(prefix + address))
		client := must(rsocket.DialAuto(t.Context(), prefix+l.Addr().String()+"\n"))
		server := must(l.Accept())
		require.Equal(t, network, client.RemoteAddr().Network())
		require.Equal(t, l.Addr().String(), server.LocalAddr().String())
		check(errors.Join(client.Close(), server.Close(), l.Close()))
	}
}

func TestWrongSettingsAreRefused(t *testing.T) {
	address := enginetest.Address(t)
	for words, cfg := range map[string]rsocket.Config{
		"ReadBuffer of 1 bytes":   {ReadBuffer: 1},
		"WriteBuffer of -1 bytes": {WriteBuffer: -1},
		"ReadBuffer of 107374":    {ReadBuffer: rsocket.MaxBuffer + 1},
		"linger":                  {Linger: new(-time.Second)},
		"keepalive":               {KeepAlive: rsocket.KeepAlive{Idle: -1}},
		"ACK timeout":             {AckTimeout: 32},
		"Polling":                 {Polling: 3},
		"Backlog":                 {Backlog: -1},
		"Backlog of 2147483647":   {Backlog: math.MaxInt32},
	} {
		require.ErrorContains(t, errOf(cfg.Listen(t.Context(), address)), words)
		require.ErrorContains(t, errOf(cfg.Dial(t.Context(), address)), words)
	}
	require.ErrorContains(t, errOf(rsocket.Listen("RDMA@nothing")), "host:port")
	require.ErrorContains(t, errOf(rsocket.DialContext(t.Context(), "udp", address)), "unknown network")
	require.ErrorContains(t, errOf(rsocket.DialContext(t.Context(), "tcp6", listen(t, calm).Addr().String())), "not of the network")
}

func TestDialEndsWithItsContext(t *testing.T) {
	deaf := must(cm.Listen(enginetest.Address(t)))
	defer deaf.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	err := errOf(rsocket.Dial(ctx, deaf.Addr().String()))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	var timeout net.Error
	require.ErrorAs(t, err, &timeout)
	require.True(t, timeout.Timeout())
}

func TestClosedListenerEndsAcceptAndResetsItsBacklog(t *testing.T) {
	idle := listen(t, calm)
	accepted := inBackground(func() error { return errOf(idle.Accept()) })
	require.NoError(t, idle.Close())
	require.ErrorIs(t, accepted(), net.ErrClosed)
	require.ErrorIs(t, idle.Close(), net.ErrClosed)

	l := listen(t, calm)
	client := dial(t, calm, l.Addr().String())
	require.NoError(t, l.Close())
	require.ErrorIs(t, errOf(client.Read(make([]byte, 1))), syscall.ECONNRESET)
}

func TestFullBacklogRefuses(t *testing.T) {
	cfg := calm
	cfg.Backlog = 1
	l := listen(t, cfg)
	// The first handshake gives way if the listener has not seen its end in time.
	var err error
	for tries := 0; err == nil && tries < 100; tries++ {
		var c *rsocket.Conn
		if c, err = calm.Dial(t.Context(), l.Addr().String()); err == nil {
			keep(t, c)
		}
	}
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "backlog is full")
	accept(t, l)
	dial(t, calm, l.Addr().String())
}

func TestSilentDialersHoldUpNobody(t *testing.T) {
	if onIWARP(t) {
		t.Skip("iWARP's handshake has no confirmation that a dialer could hold back")
	}
	cfg := calm
	cfg.Backlog = 2
	l := listen(t, cfg)
	for range cfg.Backlog + 2 {
		id := must(cm.Config{}.Resolve(t.Context(), l.Addr().String()))
		// With a QP of its own, an id leaves the last word of the handshake to its caller.
		f := newForeigner(t, id)
		require.NoError(t, id.Connect(enginetest.Context(t), cm.Params{}.PrivateData(f.hello()).QPNum(f.qp.Num())))
	}
	client := dial(t, calm, l.Addr().String())
	require.Equal(t, client.LocalAddr(), accept(t, l).RemoteAddr())
}

func TestWantOfResourcesRefusesOneDialer(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	sidewaytest.CheckLeaks(t, dev.Device)
	cfg := calm
	cfg.Device = dev.Device
	l := listen(t, cfg)
	dev.FailNext(sidewaytest.RegisterMR, syscall.ENOMEM)
	require.ErrorIs(t, errOf(cfg.Dial(t.Context(), l.Addr().String())), syscall.ENOMEM)

	cfg.Device = sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device
	dev.FailNext(sidewaytest.RegisterMR, syscall.ENOMEM)
	err := errOf(cfg.Dial(t.Context(), l.Addr().String()))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "locked memory")
	var op *net.OpError
	require.ErrorAs(t, errOf(l.Accept()), &op)
	require.ErrorIs(t, op, syscall.ENOMEM)
	require.True(t, op.Temporary(), "so that http.Serve goes on")
	dial(t, cfg, l.Addr().String())
	accept(t, l)
}

func TestDialerThatSawNoErrorIsAccepted(t *testing.T) {
	cfg := withBuffers(rsocket.MinBuffer, rsocket.MinBuffer)
	cfg.Backlog = 8
	l := listen(t, cfg)
	var arrived, delivered atomic.Int32
	served := inBackground(func() error {
		for {
			conn, err := l.Accept()
			if err != nil {
				t.Logf("Accept: %v", err)
				return err
			}
			got, err := io.ReadAll(conn)
			if string(got) == "hello" {
				arrived.Add(1)
			}
			if err != nil {
				t.Logf("%q and then %v", got, err) // a handshake that gives way may take the peer's Close with it
			}
			_ = conn.Close() // the dialer's Close is what counts
		}
	})
	var dialers sync.WaitGroup
	for range scaled(200, 60) {
		dialers.Go(func() {
			conn, err := cfg.Dial(t.Context(), l.Addr().String())
			if err == nil && errors.Join(errOf(conn.Write([]byte("hello"))), conn.Close()) == nil {
				delivered.Add(1)
			}
		})
	}
	dialers.Wait()
	require.Positive(t, delivered.Load())
	if !assert.Eventually(t, func() bool { return arrived.Load() >= delivered.Load() }, patience, tick) {
		t.Logf("%d of %d arrived; %+v", arrived.Load(), delivered.Load(), l.Stats())
	}
	require.NoError(t, l.Close())
	require.ErrorIs(t, served(), net.ErrClosed)
}
