//go:build rxe || model

package rsocket_test

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/rsocket/internal/cecho"
)

// dialerNeedsKeepAlive reports whether a C dialer must send keepalives. Soft-iWARP overlooks data that
// arrives while its accept call is still running, until more arrives (siw_accept).
func dialerNeedsKeepAlive() bool { return testbed.IWARP() }

func init() {
	for role, listens := range map[string]bool{"C server": true, "C client": false} {
		roles[role] = func(j job) {
			check(cecho.Run(listens, netip.MustParseAddrPort(j.Address), j.Buffer, j.Count, !listens && dialerNeedsKeepAlive()))
		}
	}
}

func dialC(t *testing.T, cfg rsocket.Config, buffer, queue int) (*rsocket.Conn, *testbed.Peer) {
	addr := freeAddr()
	peer := testbed.StartCommand(t, job{Role: "C server", Address: addr.String(), Buffer: buffer, Count: queue}.command())
	peer.AwaitCM(addr.Port())
	return dial(t, cfg, addr.String()), peer
}

func TestEchoInCWithOddSizesAndHalfClose(t *testing.T) {
	for _, c := range []struct{ buffer, queue, ours, size int }{
		{128 << 10, 384, 0, 400001},
		{4102, 17, 1 << 20, 30001},
		{1 << 20, 2000, 2051, 60001},
	} {
		name, cfg := fmt.Sprintf("buffer=%d/queue=%d", c.buffer, c.queue), withBuffers(c.ours, c.ours)
		t.Run(name+"/as server", func(t *testing.T) {
			conn, peer := dialC(t, cfg, c.buffer, c.queue)
			requireEcho(t, conn, c.size)
			peer.Wait()
		})
		t.Run(name+"/as client", func(t *testing.T) {
			l := listen(t, cfg)
			peer := testbed.StartCommand(t, job{Role: "C client", Address: l.Addr().String(), Buffer: c.buffer, Count: c.queue}.command())
			requireEcho(t, accept(t, l), c.size)
			peer.Wait()
		})
	}
}

func TestTheKeepAliveFreesBytesThatOvertookACServersAccept(t *testing.T) {
	testbed.ProvokeAcceptRace(t)
	addr := freeAddr()
	cmd := job{Role: "C server", Address: addr.String(), Buffer: rsocket.DefaultBuffer, Count: 384}.command()
	slow := exec.Command("nice", append([]string{"-n", "19"}, cmd.Args...)...)
	slow.Env = cmd.Env
	testbed.StartCommand(t, slow).AwaitCM(addr.Port())
	conn := dial(t, calm, addr.String())
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	require.NoError(t, exchange(conn, []byte{1}, 1, write, io.ReadFull))
}

// A C program posts receives only within its calls, so a stopped one is the slowest of readers.
func TestStoppedCPeerIsNotDeadButAKilledOneIs(t *testing.T) {
	cfg := calm
	cfg.NoDelay = true
	conn, peer := dialC(t, cfg, rsocket.DefaultBuffer, 16)
	require.NoError(t, exchange(conn, []byte{1}, 1, write, io.ReadFull))
	peer.Signal(syscall.SIGSTOP)
	keepAlive := rsocket.KeepAlive{Idle: 50 * time.Millisecond, Interval: 500 * time.Millisecond, Count: 2}
	require.NoError(t, conn.SetKeepAlive(keepAlive))
	data := noise(100)
	for i := range data {
		must(conn.Write(data[i : i+1]))
	}
	time.Sleep(3 * keepAlive.Interval)
	peer.Signal(syscall.SIGCONT)
	require.Equal(t, data, readN(t, conn, len(data)))
	peer.Kill()
	require.ErrorIs(t, errOf(io.ReadAll(conn)), syscall.ECONNRESET)
}

func TestCloseDoesNotVouchForBytesThatACPeerNeverGot(t *testing.T) {
	testbed.RequireVM(t) // whose routes send a C dialer over the link
	link := testbed.NewLink(t)
	l := listenAt(t, calm, netip.AddrPortFrom(link.B.Addr, 0).String())
	testbed.StartCommand(t, job{Role: "C client", Address: l.Addr().String(), Buffer: rsocket.DefaultBuffer, Count: 384}.command())
	conn := accept(t, l)
	require.NoError(t, exchange(conn, []byte{1}, 1, write, io.ReadFull), "the side that accepts speaks first")
	link.SetLoss(100)
	defer link.SetLoss(0)
	must(conn.Write(noise(100)))
	require.NoError(t, conn.SetLinger(200*time.Millisecond))
	err := conn.Close()
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.ErrorContains(t, err, "may not have reached the peer")
}

func pairOver(t *testing.T, link *testbed.Link, cfg rsocket.Config) (client, server *rsocket.Conn) {
	l := listenAt(t, cfg, netip.AddrPortFrom(link.B.Addr, 0).String())
	cfg.Source = link.A.Addr.String()
	return dial(t, cfg, l.Addr().String()), accept(t, l)
}

func TestBadLink(t *testing.T) {
	link := testbed.NewLink(t)
	t.Run("transfers survive loss", func(t *testing.T) {
		client, server := pairOver(t, link, rsocket.Config{})
		link.SetLoss(2)
		defer link.SetLoss(0)
		echoed := inBackground(func() error { return echo(server) })
		requireEcho(t, client, *lossBytes)
		require.NoError(t, echoed())
		require.Positive(t, link.Dropped())
		t.Logf("%d packets were dropped", link.Dropped())
	})
	t.Run("a lost last ACK does not fail Close", func(t *testing.T) {
		var clients, servers [8]*rsocket.Conn
		for i := range clients {
			clients[i], servers[i] = pairOver(t, link, rsocket.Config{KeepAlive: calm.KeepAlive, Linger: new(5 * time.Second), AckTimeout: 14})
			check(errors.Join(errOf(servers[i].Write([]byte{0})), errOf(clients[i].Read(make([]byte, 1)))))
		}
		link.SetLoss(20)
		defer link.SetLoss(0)
		var ends errgroup.Group
		for i := range clients {
			ends.Go(func() error { return errors.Join(errOf(servers[i].Read(make([]byte, 1))), servers[i].Close()) })
			ends.Go(func() error {
				return errors.Join(errOf(clients[i].Write([]byte{1})), errOf(io.ReadAll(clients[i])), clients[i].Close())
			})
		}
		require.NoError(t, ends.Wait())
	})
	for _, fault := range []struct {
		name        string
		begin, undo func()
		causes      []error
	}{
		{"dead host", func() { link.SetLoss(100) }, func() { link.SetLoss(0) }, []error{syscall.ETIMEDOUT}},
		// Kernel 6.12 stops every QP as its interface begins to go down, with the port still active.
		{"link down", link.Down, func() {}, []error{syscall.ETIMEDOUT, syscall.ENETDOWN, syscall.ECONNRESET}},
	} {
		t.Run(fault.name+" is an error", func(t *testing.T) {
			idle, busy := pairOver(t, link, calm)
			fault.begin()
			defer fault.undo()
			start := time.Now()
			require.NoError(t, errors.Join(idle.SetKeepAlive(brisk), busy.SetKeepAlive(brisk)))
			taken, writeErr := busy.Write(make([]byte, 1<<20))
			for _, err := range []error{writeErr, errOf(io.ReadAll(idle))} {
				require.True(t, slices.ContainsFunc(fault.causes, func(cause error) bool { return errors.Is(err, cause) }), err)
			}
			t.Logf("after %v", time.Since(start))
			require.Equal(t, taken > 0, busy.Close() != nil, "Close fails if it has lost bytes")
		})
	}
}

var lossBytes = flag.Int("loss-bytes", 500001, "how much is echoed over the lossy link")

func TestKernelKeepsNothingOfClosedConnections(t *testing.T) {
	use := func() {
		client, server := pair(t)
		echoed := inBackground(func() error { return echo(server) })
		requireEcho(t, client, 100)
		require.NoError(t, echoed())
	}
	use() // librdmacm keeps a context from its first use
	before := testbed.Resources(t, testbed.Device)
	use()
	testbed.AwaitResources(t, testbed.Device, before)
}
