//go:build rxe || model

package rsocket_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/rsocket"
)

func init() { baseline = implementation{"rstream", runRstream} }

var lastPort uint16 = 7470

// freeAddr returns a new address each time, for a C program, which cannot tell a port of its own choice.
func freeAddr() netip.AddrPort {
	lastPort++
	return netip.AddrPortFrom(testbed.Addr, lastPort)
}

// rstreamArgs are those of either side. As a socket does, an rsocket doubles the buffer size that it is given.
func (w workload) rstreamArgs(port uint16, more string) []string {
	return strings.Fields(fmt.Sprintf("-p %d -S %d -C %d -I %d -B %d %s", port, w.size, w.count, w.rounds, w.buffer/2, more))
}

func (w workload) startRstreamServer(t testing.TB, more string) (*testbed.Peer, netip.AddrPort) {
	addr := freeAddr()
	server := testbed.Start(t, "rstream", w.rstreamArgs(addr.Port(), "-b "+addr.Addr().String()+" "+more)...)
	server.AwaitCM(addr.Port())
	return server, addr
}

func (w workload) startRstreamClient(t testing.TB, addr netip.AddrPort, more string) *testbed.Peer {
	if dialerNeedsKeepAlive() {
		more += " -k 1"
	}
	args := w.rstreamArgs(addr.Port(), "-s "+addr.Addr().String()+" "+more)
	return testbed.Start(t, "stdbuf", append([]string{"-oL", "rstream"}, args...)...)
}

// runRstream reports the time that rstream measures itself, in its default and fastest mode, in
// which both sides spin.
func runRstream(b *testing.B, w workload) {
	server, addr := w.startRstreamServer(b, "")
	client := w.startRstreamClient(b, addr, "")
	client.AwaitOutput("usec/xfer")
	b.ResetTimer() // which only serves to choose b.N
	client.AwaitOutput("custom")
	b.StopTimer()
	output := strings.Fields(client.Wait())
	server.Wait()
	microsPerMessage := must(strconv.ParseFloat(output[len(output)-1], 64))
	b.ReportMetric(2*1000*microsPerMessage, "ns/op")
}

// counting is rstream's verified data: in each direction, bytes that count up from 0.
type counting struct {
	t              *testing.T
	conn           net.Conn
	sent, received byte
}

func (c *counting) send(size int) {
	p := make([]byte, size)
	for i := range p {
		p[i] = c.sent
		c.sent++
	}
	require.NoError(c.t, errOf(c.conn.Write(p)))
}

func (c *counting) receive(size int) {
	for i, got := range readN(c.t, c.conn, size) {
		if got != c.received {
			require.Failf(c.t, "wrong data", "byte %d of a message is %d, not %d", i, got, c.received)
		}
		c.received++
	}
}

func (c *counting) play(w workload, first, second func(size int), peer *testbed.Peer) {
	c.exchange(w, first, second)
	require.ErrorIs(c.t, errOf(c.conn.Read(make([]byte, 1))), io.EOF)
	require.NoError(c.t, c.conn.Close())
	require.Contains(c.t, peer.Wait(), "custom", "rstream prints its result only if the data was right")
}

func (c *counting) exchange(w workload, first, second func(size int)) {
	const greeting = 16
	first(greeting)
	second(greeting)
	for range w.rounds {
		for _, step := range []func(int){first, second} {
			for range w.count {
				step(w.size)
			}
		}
	}
}

func TestRstreamVerifiesOurData(t *testing.T) {
	for name, test := range map[string]struct {
		workload
		flags string
	}{
		"many small":    {workload{size: 61, count: 700, rounds: 1, buffer: 1 << 20}, ""},
		"round trips":   {workload{size: 3, count: 1, rounds: 250, buffer: rsocket.DefaultBuffer}, "-T b -k 1"},
		"large":         {workload{size: 600001, count: 1, rounds: 1, buffer: 1 << 20}, "-T a"},
		"small buffers": {workload{size: 5003, count: 6, rounds: 2, buffer: 4102}, "-T b"},
	} {
		t.Run(name+"/as server", func(t *testing.T) {
			server, addr := test.startRstreamServer(t, "-T v "+test.flags)
			require.NoError(t, rsocket.Probe(t.Context(), addr.String()), "and rstream, which accepts once, does not see it")
			c := counting{t: t, conn: dial(t, calm, addr.String())}
			c.play(test.workload, c.send, c.receive, server)
		})
		t.Run(name+"/as client", func(t *testing.T) {
			l := listen(t, calm)
			client := test.startRstreamClient(t, l.Addr().(rsocket.Addr).AddrPort, "-T v "+test.flags)
			c := counting{t: t, conn: accept(t, l)}
			c.play(test.workload, c.receive, c.send, client)
		})
	}
}

// On iWARP a send completes while its bytes are still in the local TCP, which drops them if the
// peer sends anything after we have disconnected.
func TestCloseRightAfterTheLastWriteLosesNothingForACPeer(t *testing.T) {
	testbed.RequireVM(t) // whose routes send a C dialer over the link
	link := testbed.NewLink(t)
	w := workload{size: 100001, count: 1, rounds: 1, buffer: rsocket.DefaultBuffer}
	l := listenAt(t, calm, netip.AddrPortFrom(link.B.Addr, 0).String())
	client := w.startRstreamClient(t, l.Addr().(rsocket.Addr).AddrPort, "-T v -T b")
	c := counting{t: t, conn: accept(t, l)}
	defer link.SetLoss(0)
	c.exchange(w, c.receive, func(size int) {
		if size == w.size {
			link.SetLoss(100)
		}
		c.send(size)
	})
	closed := inBackground(c.conn.Close)
	link.SetLoss(0)
	require.NoError(t, closed())
	require.Positive(t, link.Dropped())
	require.Contains(t, client.Wait(), "custom", "rstream prints its result only if the data was right")
}
