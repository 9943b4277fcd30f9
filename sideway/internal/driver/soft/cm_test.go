//go:build !rxe

package soft

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const cmTestPort = 7471

var cmTestAddr = netip.AddrPortFrom(cmLoopback(netip.IPv4Unspecified()), cmTestPort)

func cmTestID(t testing.TB, space driver.PortSpace, onEvent func(driver.CMEvent)) *cmID {
	id := must(cmManager{Default()}.NewID(space, onEvent))
	t.Cleanup(func() { require.NoError(t, id.Close()) })
	return id.(*cmID)
}

func cmTestListener(t testing.TB, space driver.PortSpace, onEvent func(driver.CMEvent)) *cmID {
	id := cmTestID(t, space, onEvent)
	must(id.Bind(cmTestAddr))
	require.NoError(t, id.Listen())
	return id
}

func cmTestRequest(conn uint64) cmMessage {
	return cmMessage{
		Conn: conn, Kind: cmRequest, Shared: true, Source: cmAddressOf(cmTestAddr), Dest: cmAddressOf(cmTestAddr),
		Path: cmPath{MTU: mtu.MTU1024}, Side: cmSide{GID: gid.FromAddr(cmTestAddr.Addr()), GIDType: gid.RoCEv2, QPNum: 17},
	}
}

func cmEncode(messages ...cmMessage) []byte {
	var out bytes.Buffer
	for _, m := range messages {
		if err := m.write(&out); err != nil {
			panic(err)
		}
	}
	return out.Bytes()
}

// cmSay sends data to a node, and returns once the node has hung up.
func cmSay(t testing.TB, n *cmNode, data []byte, thenEOF bool) {
	conn := must(net.DialUnix("unix", nil, n.socket(n.name)))
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		if _, err := conn.Write(data); err == nil && thenEOF { // the node may hang up first
			_ = conn.CloseWrite()
		}
	})
	_, err := io.Copy(io.Discard, conn)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

// FuzzCMSocket gives a listener any bytes. Whatever it takes for a request must be one that a real
// wire could carry, must end once its sender is gone, and must leave nothing behind.
func FuzzCMSocket(f *testing.F) {
	datagram := cmTestRequest(2)
	datagram.Datagram = true
	f.Add(cmEncode(cmTestRequest(1), cmMessage{Conn: 1, Kind: cmReady}, cmMessage{Conn: 1, Kind: cmDisconnect}))
	f.Add(cmEncode(cmTestRequest(1), cmMessage{Conn: 1, Kind: cmReject}, cmTestRequest(1), datagram))
	f.Add(cmEncode(cmTestRequest(1), cmTestRequest(1), cmMessage{Conn: 1, Kind: cmReply}))
	f.Add(cmEncode(cmTestRequest(1))[:40])
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	var requests []driver.CMEvent // under the node's lock
	onRequest := func(e driver.CMEvent) {
		e.Request.OnEvent(func(driver.CMEvent) {})
		requests = append(requests, e)
		if r := e.Request.(*cmID); r.conn%2 == 1 && !r.datagram() {
			r.setState(cmReplySent) // as if accepted, so that later messages find more states
		}
	}
	n := cmTestListener(f, driver.PortSpaceTCP, onRequest).node
	cmTestListener(f, driver.PortSpaceUDP, onRequest)
	f.Fuzz(func(t *testing.T, data []byte) {
		cmSay(t, n, data, true)
		eventually(t, func() bool { n.mu.Lock(); defer n.mu.Unlock(); return len(n.links) == 0 })

		for _, e := range requests {
			r := e.Request.(*cmID)
			assert.LessOrEqual(t, e.Params.QPNum, qpstate.QPNum(1<<24-1))
			assert.Contains(t, []int{driver.ConnectDataSize, driver.DatagramRequestDataSize}, len(e.Params.PrivateData))
			assert.EqualValues(t, cmTestPort, e.Route.Local.Port())
			assert.True(t, r.datagram() || r.in(cmEnded, cmDisconnectReceived), "state %d", r.state)
			require.NoError(t, r.Close())
		}
		requests = nil
		assert.Len(t, n.devices[Default()].ids, 2)
	})
}

// FuzzCMAnswers gives any bytes to the side that connects.
func FuzzCMAnswers(f *testing.F) {
	const conn = 1 // the first id of a new node
	f.Add(cmEncode(cmMessage{Conn: conn, Kind: cmReply}, cmMessage{Conn: conn, Kind: cmDisconnect}, cmMessage{Conn: conn, Kind: cmReject}))
	f.Add(cmEncode(cmMessage{Conn: conn, Kind: cmReject, Reason: 28}, cmMessage{Conn: conn, Kind: cmReply}))
	f.Add(cmEncode(cmTestRequest(conn)))
	f.Fuzz(func(t *testing.T, data []byte) {
		events := make(chan driver.CMEventType, 8)
		id := cmTestID(t, driver.PortSpaceTCP, func(e driver.CMEvent) { events <- e.Type })
		n, fake := id.node, cmBinding{node: cmSocketPrefix + "fake" + id.node.name, addr: cmTestAddr.Addr()}
		listener := must(net.ListenUnix("unix", n.socket(fake.node)))
		defer listener.Close()
		port := n.port(driver.PortSpaceTCP, cmTestPort)
		require.NoError(t, port.add(fake))
		defer port.remove(fake)

		require.NoError(t, id.ResolveAddr(cmTestAddr, time.Second))
		require.NoError(t, id.ResolveRoute(time.Second))
		require.NoError(t, id.Connect(driver.CMParams{}))
		peer := must(listener.Accept())
		_, _ = peer.Write(data) // the node may hang up first
		require.NoError(t, peer.Close())
		eventually(t, func() bool { n.mu.Lock(); defer n.mu.Unlock(); return len(n.links) == 0 })

		close(events)
		var got []driver.CMEventType
		for e := range events {
			got = append(got, e)
		}
		got = slices.DeleteFunc(got[2:], func(e driver.CMEventType) bool { return e == driver.CMConnectResponse })
		assert.Equal(t, []driver.CMEventType{driver.CMRejected}, got)
	})
}

func TestCMHangsUpOnAWrongMessageAndGoesOnListening(t *testing.T) {
	requests := make(chan driver.CMEvent, 1)
	n := cmTestListener(t, driver.PortSpaceTCP, func(e driver.CMEvent) {
		e.Request.OnEvent(func(driver.CMEvent) {})
		requests <- e
	}).node
	silent := must(net.DialUnix("unix", nil, n.socket(n.name)))
	defer silent.Close()
	for _, spoil := range []func(*cmMessage){
		func(m *cmMessage) { m.Kind = 99 },
		func(m *cmMessage) { m.Side.QPNum = 1 << 24 },
		func(m *cmMessage) { m.Side.PSN = 1 << 24 },
		func(m *cmMessage) { m.Path.MTU = 0 },
		func(m *cmMessage) { m.Path.AckTimeout = 32 },
	} {
		m := cmTestRequest(1)
		spoil(&m)
		cmSay(t, n, cmEncode(m), false)
		require.Empty(t, requests)
	}
	cmSay(t, n, cmEncode(cmTestRequest(1)), true)
	require.NoError(t, (<-requests).Request.Close())
}

func TestCMPortOfADeadProcessIsFreeAndSweptAway(t *testing.T) {
	id := cmTestID(t, driver.PortSpaceTCP, func(driver.CMEvent) {})
	n, dead := id.node, cmBinding{node: cmSocketPrefix + "dead", addr: netip.IPv6Unspecified()}
	socket := must(net.ListenUnix("unix", n.socket(dead.node)))
	socket.SetUnlinkOnClose(false)
	taken, other := n.port(driver.PortSpaceTCP, cmTestPort), n.port(driver.PortSpaceTCP, cmTestPort+1)
	require.NoError(t, taken.add(dead))
	require.NoError(t, other.add(dead))
	_, err := id.Bind(cmTestAddr)
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)

	require.NoError(t, socket.Close())
	must(id.Bind(cmTestAddr))
	n.removeStale()
	assert.NoDirExists(t, string(other))
	assert.NoFileExists(t, n.socket(dead.node).Name)
	assert.Equal(t, []cmBinding{id.binding}, taken.bindings())
}

func TestCMPortGoesToOneOfThoseThatRace(t *testing.T) {
	var racers sync.WaitGroup
	errs := make([]error, 8)
	for i := range errs {
		id := cmTestID(t, driver.PortSpaceTCP, func(driver.CMEvent) {})
		racers.Go(func() { _, errs[i] = id.Bind(cmTestAddr) })
	}
	racers.Wait()
	assert.Len(t, slices.DeleteFunc(errs, func(err error) bool { return err != nil }), 1)
}

func TestCMSweepsTheSocketOfADeadProcessThatHeldNoPort(t *testing.T) {
	n := cmTestID(t, driver.PortSpaceTCP, func(driver.CMEvent) {}).node
	require.NoError(t, n.publish())
	// Until it listens, a socket that is being made looks like one that was left.
	deaf := func(name string) string {
		socket := must(net.ListenUnix("unix", n.socket(cmSocketPrefix+name)))
		socket.SetUnlinkOnClose(false)
		require.NoError(t, socket.Close())
		return socket.Addr().String()
	}
	dead, newborn, live := deaf("left"), deaf("newborn"), n.socket(n.name).Name
	defer func() { require.NoError(t, os.Remove(newborn)) }()
	for _, old := range []string{dead, live} {
		require.NoError(t, os.Chtimes(old, time.Time{}, time.Now().Add(-time.Hour)))
	}
	n.removeStale()
	assert.NoFileExists(t, dead)
	assert.FileExists(t, newborn)
	assert.FileExists(t, live)
}

func TestCMTellsAnIDOfAFailureWhileItWasBeingMade(t *testing.T) {
	n := cmTestID(t, driver.PortSpaceTCP, func(driver.CMEvent) {}).node
	d := must(New(Shape{}))
	var events []driver.CMEventType
	var id driver.CMID
	var maker sync.WaitGroup
	n.mu.Lock()
	maker.Go(func() {
		id = must(cmManager{d}.NewID(driver.PortSpaceTCP, func(e driver.CMEvent) { events = append(events, e.Type) }))
	})
	eventually(t, func() bool { return n.users.Load() == 2 })
	d.Fail()
	n.mu.Unlock()
	maker.Wait()
	require.NoError(t, id.Close())
	require.Equal(t, []driver.CMEventType{driver.CMDeviceRemoval}, events)
}

func TestCMTellsAnIDOfAnAddressThatWentWhileItClaimedAPort(t *testing.T) {
	for name, call := range map[string]func(driver.CMID){
		"Bind":        func(id driver.CMID) { must(id.Bind(cmTestAddr)) },
		"ResolveAddr": func(id driver.CMID) { assert.NoError(t, id.ResolveAddr(cmTestAddr, time.Second)) },
	} {
		d := must(New(Shape{}))
		var events []driver.CMEventType
		id := must(cmManager{d}.NewID(driver.PortSpaceTCP, func(e driver.CMEvent) { events = append(events, e.Type) })).(*cmID)
		var caller sync.WaitGroup
		id.node.claiming.Lock()
		caller.Go(func() { call(id) })
		eventually(t, func() bool {
			stacks := make([]byte, 1<<20)
			return bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("(*cmNode).claim("))
		})
		require.NoError(t, d.SetGIDs(1, nil))
		id.node.claiming.Unlock()
		caller.Wait()
		require.NoError(t, id.Close())
		assert.Contains(t, events, driver.CMAddrChange, name)
	}
}
