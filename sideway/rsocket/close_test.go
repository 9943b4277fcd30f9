package rsocket_test

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestDataAndEOFSurviveTheDisconnectThatOvertakesThem(t *testing.T) {
	l := listen(t, calm)
	for i := range scaled(50, 6) {
		data := noise(1 + i*997)
		client := dial(t, calm, l.Addr().String())
		require.NoError(t, writeOddly(client, data))
		require.NoError(t, client.Close(), "before the server has even called Accept")
		server := accept(t, l)
		requireSame(t, data, must(io.ReadAll(server)))
		require.ErrorIs(t, errOf(server.Write([]byte{1})), syscall.EPIPE)
		require.NoError(t, server.CloseWrite())
		require.NoError(t, server.Close())
	}
}

func TestWriteAfterACleanCloseIsABrokenPipe(t *testing.T) {
	for range scaled(30, 2) {
		client, server := pair(t)
		// A caller that keeps polling leaves the CQ unarmed, so the disconnect is heard of first.
		for range scaled(1000, 10) {
			require.NoError(t, errors.Join(errOf(client.Write([]byte{1})), errOf(server.Read(make([]byte, 1)))))
		}
		require.NoError(t, client.Close())
		require.Eventually(t, func() bool { return errOf(server.Write([]byte{1})) != nil }, patience, tick)
		require.ErrorIs(t, errOf(server.Write([]byte{1})), syscall.EPIPE)
	}
}

func TestHalfClosedConnectionStillReads(t *testing.T) {
	client, server := pair(t)
	require.NoError(t, client.CloseWrite())
	require.NoError(t, client.CloseWrite())
	require.Empty(t, must(io.ReadAll(server)))
	data := noise(300001)
	sent := inBackground(func() error { return writeOddly(server, data) })
	requireSame(t, data, readN(t, client, len(data)))
	require.NoError(t, sent())
}

func TestResetIsAnErrorAfterWhatArrived(t *testing.T) {
	client, server := pair(t)
	must(client.Write([]byte("partial")))
	require.NoError(t, server.WaitReadable(t.Context()))
	reset(client)
	got, err := io.ReadAll(server)
	require.Equal(t, "partial", string(got))
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.ErrorIs(t, errOf(server.Write([]byte{1})), syscall.ECONNRESET)
	require.ErrorIs(t, server.CloseWrite(), syscall.ECONNRESET)
	require.NoError(t, server.Close(), "it has lost nothing of its own")
}

func TestCloseEndsCallsThatWait(t *testing.T) {
	client, server := pair(t)
	data := noise(1 << 20)
	var written int
	read := inBackground(func() error { return errOf(client.Read(make([]byte, 1))) })
	write := inBackground(func() (err error) { written, err = client.Write(data); return err })
	require.NoError(t, server.WaitReadable(t.Context()))
	require.NoError(t, client.Close())
	require.ErrorIs(t, read(), net.ErrClosed)
	require.ErrorIs(t, write(), net.ErrClosed)
	requireSame(t, data[:written], must(io.ReadAll(server)))
}

func TestCloseWaitsForTheDevice(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{})
	release, data := p.near.Hold(), noise(20000)
	require.NoError(t, writeOddly(p.client, data))
	closed := inBackground(p.client.Close)
	require.Eventually(t, func() bool { return p.client.SetDeadline(time.Time{}) != nil }, patience, tick)
	release()
	require.NoError(t, closed())
	requireSame(t, data, must(io.ReadAll(p.server)))
}

func TestCloseSaysWhatDidNotArrive(t *testing.T) {
	for _, linger := range []time.Duration{0, 10 * time.Millisecond} {
		p := newFaultyPair(t, calm, sidewaytest.Shape{})
		require.NoError(t, p.client.SetLinger(linger))
		release := p.near.Hold()
		must(p.client.Write(noise(1000)))
		err := p.client.Close()
		release()
		require.ErrorContains(t, err, "the last 1000 bytes")
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
		require.ErrorIs(t, errOf(io.ReadAll(p.server)), syscall.ECONNRESET)
	}
}

func TestCloseSaysThatThePeerLeftFirst(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{})
	defer p.near.Hold()()
	must(p.client.Write(noise(10)))
	reset(p.server)
	require.ErrorIs(t, p.client.Close(), syscall.ECONNRESET)
}

func TestDeviceFailureEndsCallsThatWait(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{})
	read := inBackground(func() error { return errOf(p.client.Read(make([]byte, 1))) })
	p.near.Fail()
	require.ErrorIs(t, read(), sideway.ErrDeviceFailed)
}

func TestClosingTheDeviceEndsCallsThatWait(t *testing.T) {
	cfg := calm
	cfg.Device = sidewaytest.Open(t)
	client, _ := pairWith(t, cfg, calm)
	read := inBackground(func() error { return errOf(client.Read(make([]byte, 1))) })
	require.NoError(t, cfg.Device.Close())
	require.ErrorIs(t, read(), net.ErrClosed)
}

func TestFailedPostBreaksTheConnection(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{})
	require.NoError(t, p.client.SetKeepAlive(rsocket.KeepAlive{Disable: true}))
	p.near.FailNext(sidewaytest.PostSend, syscall.EIO)
	must(p.client.Write(noise(10)))
	require.ErrorIs(t, errOf(p.client.Write(noise(10))), syscall.EIO)
	require.ErrorIs(t, p.client.Close(), syscall.EIO)
	require.ErrorIs(t, errOf(io.ReadAll(p.server)), syscall.ECONNRESET)
}

var brisk = rsocket.KeepAlive{Idle: 20 * time.Millisecond, Interval: 100 * time.Millisecond, Count: 3}

func TestSilentPeerIsDeadByOurOwnClock(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{})
	defer p.near.Hold()() // so the device itself never gives up
	start := time.Now()
	require.NoError(t, p.client.SetKeepAlive(brisk))
	err := errOf(p.client.Read(make([]byte, 1)))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.GreaterOrEqual(t, time.Since(start), brisk.Idle+3*brisk.Interval)
}

func TestSlowReaderIsNotDead(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{})
	data := fill(t, p.client, rsocket.DefaultBuffer)
	before := p.near.Calls(sidewaytest.PostSend)
	require.NoError(t, p.client.SetKeepAlive(rsocket.KeepAlive{Idle: tick, Interval: tick, Count: 1}))
	require.Eventually(t, func() bool { return p.near.Calls(sidewaytest.PostSend) > before+20 }, patience, tick)
	require.NoError(t, p.client.Close())
	requireSame(t, data, must(io.ReadAll(p.server)))
}

func TestIdleConnectionLeavesTheDeviceAlone(t *testing.T) {
	cfg := calm
	cfg.KeepAlive.Disable = true
	p := newFaultyPair(t, cfg, sidewaytest.Shape{})
	read := inBackground(func() error { return errOf(io.ReadAll(p.client)) })
	must(p.server.Write([]byte{1}))
	require.Eventually(t, func() bool {
		polls := p.near.Calls(sidewaytest.Poll) + p.far.Calls(sidewaytest.Poll)
		time.Sleep(100 * time.Millisecond)
		return p.near.Calls(sidewaytest.Poll)+p.far.Calls(sidewaytest.Poll) == polls
	}, patience, tick)
	require.NoError(t, p.server.Close())
	require.NoError(t, read())
}

// A deferred Close may run after the call that should have made the value has failed.
func TestClosingNilDoesNothing(t *testing.T) {
	require.NoError(t, (*rsocket.Conn)(nil).Close())
	require.NoError(t, (*rsocket.Listener)(nil).Close())
}
