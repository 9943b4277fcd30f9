package link_test

import (
	"errors"
	"net"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/link"
	"github.com/rdma/rdma/sideway/internal/link/linktest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { linktest.Main(m) }

const depth = 8

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// counter is a protocol of empty messages, which it may echo.
type counter struct {
	*link.Conn
	sends                   *sideway.Batch
	recvs                   *sideway.RecvBatch
	echo                    bool
	received, flushed, goal int
	end                     error
}

func (c *counter) open(conn *link.Conn) error {
	c.Conn = conn
	if _, err := conn.Open(link.Queues{Sends: depth, Recvs: depth, Inline: 1024}); err != nil {
		return err
	}
	c.sends, c.recvs = conn.QP().Batch(), conn.QP().RecvBatch()
	for range depth {
		c.recvs.Recv(0, sideway.Buffer{})
	}
	return c.recvs.Post()
}

func (c *counter) send() {
	c.sends.Send(0, sideway.Buffer{})
	if err := c.sends.Post(); err != nil {
		c.Fail(err)
	}
}

func (c *counter) Completed(done []sideway.Completion) {
	for i := range done {
		switch done[i].Opcode() {
		case sideway.OpUnknown:
			c.flushed++
		case sideway.OpRecv:
			c.received++
			c.recvs.Recv(0, sideway.Buffer{})
			if err := c.recvs.Post(); err != nil {
				c.Fail(err)
			} else if c.echo {
				c.send()
			}
		}
	}
}

func (c *counter) Ended(err error) { c.end = err }

func (c *counter) Ready() bool { return c.received >= c.goal || c.end != nil }

func (c *counter) awaitEnd(t *testing.T) error {
	require.Eventually(t, func() bool {
		c.Lock()
		defer c.Unlock()
		return c.end != nil
	}, linktest.Patience, time.Millisecond, "the connection has not ended")
	return c.end
}

// pair connects a client to a server that echoes.
func pair(t *testing.T, clientCfg, serverCfg link.Config, address string) (client, server *counter) {
	ctx := linktest.Context(t)
	l := must(link.Listen(ctx, serverCfg, address))
	defer l.Close()
	client, server = &counter{}, &counter{echo: true}
	var accepting errgroup.Group
	accepting.Go(func() error {
		return errors.Join(server.open(must(l.Next(ctx))), server.Accept(ctx, []byte("answer")), server.Start(server))
	})
	must(link.Dial(ctx, clientCfg, l.Addr().String(), func(c *link.Conn) error {
		return errors.Join(client.open(c), c.Connect(ctx, []byte("request")), c.Start(client))
	}))
	require.NoError(t, accepting.Wait())
	t.Cleanup(func() { require.NoError(t, errors.Join(client.Close(), server.Close())) })
	return client, server
}

func plainPair(t *testing.T) (client, server *counter) {
	return pair(t, link.Config{}, link.Config{}, linktest.Address(t))
}

func TestPrivateDataTravelsBothWays(t *testing.T) {
	client, server := plainPair(t)
	require.Equal(t, "request", string(server.Peer().PrivateData[:7]))
	require.Equal(t, "answer", string(client.Peer().PrivateData[:6]))
	require.Equal(t, client.RemoteAddr(), server.LocalAddr())
}

func TestRejectionCarriesItsData(t *testing.T) {
	ctx := linktest.Context(t)
	l := must(link.Listen(ctx, link.Config{}, linktest.Address(t)))
	defer l.Close()
	var rejecting errgroup.Group
	rejecting.Go(func() error {
		var c counter
		err := c.open(must(l.Next(ctx)))
		if c.Reject(make([]byte, cm.MaxRejectData+1)) == nil {
			return errors.New("too much data was taken")
		}
		return errors.Join(err, c.Reject([]byte("no")))
	})
	_, err := link.Dial(ctx, link.Config{}, l.Addr().String(), func(c *link.Conn) error {
		return errors.Join(new(counter).open(c), c.Connect(ctx, nil))
	})
	var rejected *cm.RejectError
	require.ErrorAs(t, err, &rejected)
	require.Equal(t, "no", string(rejected.PrivateData[:2]))
	require.NoError(t, rejecting.Wait())
}

// Each echo is the only completion to come, so a lost wake-up on either side stops the test.
func TestPeerMakesProgressWithNoCaller(t *testing.T) {
	client, server := plainPair(t)
	cancel := linktest.Context(t).Done()
	for round := range 500 {
		if round%50 == 0 { // a caller comes and goes, and leaves the CQ unarmed
			server.Lock()
			server.Poll()
			server.Unlock()
		}
		client.Lock()
		client.send()
		client.goal++
		ready, end := client.Wait(client, cancel), client.end
		client.Unlock()
		require.True(t, ready)
		require.NoError(t, end)
	}
}

func TestCancelEndsAWait(t *testing.T) {
	client, _ := plainPair(t)
	cancel := make(chan struct{})
	time.AfterFunc(time.Millisecond, func() { close(cancel) })
	client.Lock()
	defer client.Unlock()
	client.goal = 1
	require.False(t, client.Wait(client, cancel))
}

func TestEveryRequestCompletesBeforeTheEnd(t *testing.T) {
	client, server := plainPair(t)
	require.NoError(t, client.Close())
	require.ErrorIs(t, client.end, net.ErrClosed)
	require.ErrorIs(t, server.awaitEnd(t), syscall.ECONNRESET)
	require.Equal(t, depth, client.flushed)
	require.Equal(t, depth, server.flushed)
}

func TestKeepAliveFindsASilentPeer(t *testing.T) {
	near, far := sidewaytest.NewDevice(t, sidewaytest.Shape{}), sidewaytest.NewDevice(t, sidewaytest.Shape{})
	sidewaytest.CheckLeaks(t, near.Device)
	keepAlive := link.KeepAlive{Idle: 10 * time.Millisecond, Interval: 50 * time.Millisecond}
	const never = 30
	client, _ := pair(t, link.Config{CM: cm.Config{Device: near.Device, AckTimeout: never}, KeepAlive: keepAlive},
		link.Config{CM: cm.Config{Device: far.Device}}, linktest.AddressOf(t, far.Device))
	require.Eventually(t, func() bool { return near.Calls(sidewaytest.PostSend) > 3 }, linktest.Patience, time.Millisecond)
	far.SetSilent(true)
	err := client.awaitEnd(t)
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.ErrorContains(t, err, "has not answered")
}

func TestIntervalInWhichWeStoodStillDoesNotCount(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	cfg := link.Config{CM: cm.Config{Device: dev.Device}, KeepAlive: link.KeepAlive{Disable: true}}
	client, _ := pair(t, cfg, cfg, linktest.AddressOf(t, dev.Device))
	defer dev.Hold()() // no probe is ever answered
	const interval = 200 * time.Millisecond
	client.Lock()
	require.NoError(t, client.SetKeepAlive(link.KeepAlive{Idle: time.Millisecond, Interval: interval, Count: 1}))
	client.Unlock()
	require.Eventually(t, func() bool { return dev.Calls(sidewaytest.PostSend) > 0 }, linktest.Patience, time.Millisecond)

	client.Lock()                // which stops the connection's goroutine as SIGSTOP would
	early := client.Err() != nil // on a machine so busy that the interval has passed already
	time.Sleep(2 * interval)
	resumed := time.Now()
	client.Unlock()
	require.ErrorIs(t, client.awaitEnd(t), syscall.ETIMEDOUT)
	require.True(t, early || time.Since(resumed) >= interval)
}

// pollsPerWait counts the polls of both ends, on a device of the test's own.
func pollsPerWait(t *testing.T, wait func(client *counter)) int {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	cfg := link.Config{CM: cm.Config{Device: dev.Device}}
	client, _ := pair(t, cfg, cfg, linktest.AddressOf(t, dev.Device))
	const waits = 200
	client.Lock()
	defer client.Unlock()
	for range waits {
		client.goal++
		wait(client)
	}
	return dev.Calls(sidewaytest.Poll) / waits
}

// A full spin is some 4,000 polls.
func TestSpinYieldsToTheGoroutineThatItWaitsFor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	require.Less(t, pollsPerWait(t, func(client *counter) {
		client.send()
		require.True(t, client.Wait(client, nil))
	}), 30)
}

func TestSpinsInVainBecomeRare(t *testing.T) {
	canceled := make(chan struct{})
	close(canceled)
	require.Less(t, pollsPerWait(t, func(client *counter) { require.False(t, client.Wait(client, canceled)) }), 400)
}
