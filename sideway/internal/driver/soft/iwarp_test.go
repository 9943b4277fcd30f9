//go:build !rxe

package soft

import (
	"net/netip"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// iwarpEnd is a QP on an iWARP device of its own, and the id that connects it.
type iwarpEnd struct {
	*end
	dev      *Device
	id       driver.CMID
	cmEvents chan driver.CMEvent
}

func newIWARPEnd(t *testing.T) *iwarpEnd {
	p, dev := shaped(t, Shape{Profile: IWARP})
	config := driver.QPConfig{
		Transport: qpstate.RC, SendCQ: p.cq, RecvCQ: p.cq,
		Capacity: qpstate.Capacity{MaxSendWR: 4, MaxRecvWR: 4, MaxSendSGE: 1, MaxRecvSGE: 1},
	}
	q := keep(p.Host, must(p.pd.CreateQP(config)))
	e := &iwarpEnd{end: &end{peer: p}, dev: dev, cmEvents: make(chan driver.CMEvent, 8)}
	e.Num = q.Num()
	p.qps[e.Num] = q
	t.Cleanup(func() { delete(p.qps, e.Num) })
	e.setID(must(cmManager{dev}.NewID(driver.PortSpaceTCP, e.onCMEvent)))
	return e
}

func (e *iwarpEnd) setID(id driver.CMID) {
	e.id = id
	e.t.Cleanup(func() { require.NoError(e.t, id.Close()) })
}

func (e *iwarpEnd) onCMEvent(event driver.CMEvent) {
	if event.Request != nil {
		event.Request.OnEvent(e.onCMEvent)
	}
	e.cmEvents <- event
}

func (e *iwarpEnd) expectCM(want driver.CMEventType) driver.CMEvent {
	e.t.Helper()
	select {
	case event := <-e.cmEvents:
		require.Equal(e.t, want, event.Type)
		return event
	case <-time.After(time.Minute):
		e.t.Fatalf("no event %d", want)
		return driver.CMEvent{}
	}
}

func (e *iwarpEnd) params(data string) driver.CMParams {
	return driver.CMParams{QPNum: e.Num, PrivateData: []byte(data), InitiatorDepth: 1, ResponderResources: 1}
}

func (e *iwarpEnd) dial(to netip.AddrPort) {
	require.NoError(e.t, e.id.ResolveAddr(to, 0))
	e.expectCM(driver.CMAddrResolved)
	require.NoError(e.t, e.id.ResolveRoute(0))
	e.expectCM(driver.CMRouteResolved)
	require.NoError(e.t, e.id.Connect(e.params("hello")))
}

// iwarpRequest returns a client that has dialed, and a server whose id is that request.
func iwarpRequest(t *testing.T) (client, server *iwarpEnd) {
	client = newIWARPEnd(t)
	server = newIWARPEnd(t)
	route := must(server.id.Bind(netip.AddrPortFrom(cmManager{server.dev}.IPoIB(1), 0)))
	require.NoError(t, server.id.Listen())
	client.dial(route.Local)
	request := server.expectCM(driver.CMConnectRequest)
	server.setID(request.Request)
	require.Equal(t, "hello", string(request.Params.PrivateData))
	return client, server
}

func iwarpPair(t *testing.T) (client, server *iwarpEnd) {
	client, server = iwarpRequest(t)
	require.Equal(t, qpstate.Init, server.query().State)
	require.NoError(t, server.id.Accept(server.params("welcome")))
	server.expectCM(driver.CMEstablished)
	require.Equal(t, "welcome", string(client.expectCM(driver.CMEstablished).Params.PrivateData))
	require.Equal(t, qpstate.RTS, client.query().State)
	require.Equal(t, qpstate.RTS, server.query().State)
	return client, server
}

func requireDisconnected(t *testing.T, ends ...*iwarpEnd) {
	for _, e := range ends {
		e.expectCM(driver.CMDisconnected)
		require.Equal(t, qpstate.Err, e.query().State)
	}
}

func TestIWARPReadNeedsRemoteWriteOnItsLocalBuffer(t *testing.T) {
	client, server := iwarpPair(t)
	read := func(access qpstate.Access) {
		mr := keep(client.Host, must(client.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&client.memory[0]), Len: 8, Access: access})))
		wr := driver.SendWR{Op: driver.OpRead, Flags: driver.Signaled, NumSGE: 1}
		wr.SetRemote(server.addr(0), server.mr.RKey())
		sge := driver.SGE{Addr: client.addr(0), Len: 8, LKey: mr.LKey()}
		must(client.qp().PostSend(&driver.SendList{WRs: []driver.SendWR{wr}, SGEs: []driver.SGE{sge}}))
	}
	read(qpstate.LocalWrite | qpstate.RemoteWrite)
	client.expect(driver.Success)
	read(qpstate.LocalWrite)
	client.expect(driver.LocalProtectionError)
	requireDisconnected(t, client, server)
}

func TestIWARPSendThatFindsNoReceiveSucceedsAndEndsTheConnection(t *testing.T) {
	client, server := iwarpPair(t)
	client.receive(Span{0, 8})
	client.send(Span{8, 8})
	requireDisconnected(t, client, server)
	var statuses []driver.Status
	for _, c := range client.await(2) {
		statuses = append(statuses, c.Status)
	}
	require.ElementsMatch(t, []driver.Status{driver.Success, driver.Flushed}, statuses)

	client.send(Span{8, 8})
	client.receive(Span{0, 8})
	client.expectNone() // what is posted in ERR is never flushed
}

func TestIWARPRefusalsHaveAnErrno(t *testing.T) {
	client, server := iwarpRequest(t)
	require.NoError(t, server.id.Reject([]byte("no")))
	rejection := client.expectCM(driver.CMRejected)
	require.Equal(t, syscall.ECONNRESET, rejection.Errno)
	require.Equal(t, "no", string(rejection.Params.PrivateData))

	other := newIWARPEnd(t)
	other.dial(netip.AddrPortFrom(cmManager{server.dev}.IPoIB(1), cmTestPort))
	require.Equal(t, syscall.ECONNREFUSED, other.expectCM(driver.CMRejected).Errno)
	require.Equal(t, qpstate.Init, other.query().State)
}
