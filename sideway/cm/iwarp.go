package cm

// On iWARP the device makes the connection, over TCP, and itself moves the QP to RTS. This file
// makes that look as it does on InfiniBand and RoCE: private data is padded, the side that dials
// gets a response, and a rejection has a reason.
// The greeting, by which either side may speak first, is in greeting.go.

import (
	"errors"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

// iwarpState is what an id has only on iWARP. It is guarded by ID.mu.
type iwarpState struct {
	greeting greeting

	// The side that dials:
	connectReturned chan struct{} // closed when the driver's Connect has
	unanswered      bool
}

func isIWARP(dev *sideway.Device) bool {
	return dev != nil && dev.Transport() == sideway.TransportIWARP
}

func (id *ID) onIWARP() bool { return isIWARP(id.Device()) }

// readRequest completes the private data of a request, on any transport. Nobody else has the id yet.
func (id *ID) readRequest() {
	if !id.datagram() {
		id.peer.PrivateData = id.iwarp.greeting.readOffer(id.peer.PrivateData, MaxConnectData)
	}
}

// translateIWARP turns an event of iWARP's into the one that InfiniBand would give, and reports
// whether there is one. The caller holds id.mu.
func (id *ID) translateIWARP(e *driver.CMEvent) bool {
	p, g := &e.Params, &id.iwarp.greeting
	id.iwarp.unanswered = false
	switch {
	case e.Type == driver.CMDisconnected && g.held != nil && g.arrived():
		id.releaseHeldEvent() // the peer may have sent data before it left
	case e.Type == driver.CMDisconnected && g.held != nil:
		e.Type, e.Errno = driver.CMConnectError, syscall.ECONNABORTED
	case e.Type == driver.CMEstablished && !id.passive:
		e.Type = driver.CMConnectResponse
		p.PrivateData = id.iwarp.greeting.readOffer(p.PrivateData, MaxAcceptData)
		if bridge.QuirksOf(id.Device()).SwapsReadDepths {
			p.InitiatorDepth, p.ResponderResources = p.ResponderResources, p.InitiatorDepth
		}
	case e.Type == driver.CMRejected:
		e.Reason = driver.RejectByPeer
		if e.Errno == syscall.ECONNREFUSED && len(p.PrivateData) == 0 {
			e.Reason = driver.RejectNoListener
		}
		p.PrivateData = padded(p.PrivateData, MaxRejectData)
	}
	if (e.Type == driver.CMEstablished || e.Type == driver.CMConnectResponse) && g.agreed() {
		id.startGreeting(e)
		return false
	}
	return true
}

// connectIWARP is the driver's Connect. A device may open the TCP connection within that call,
// which no context can end. So it runs aside, and its failure becomes an event.
func (id *ID) connectIWARP(asked driver.CMParams) error {
	drv, qp, returned := id.drv, id.QP(), make(chan struct{})
	connect := func() error { return drv.Connect(asked) }
	if qp != nil {
		var err error
		asked.PrivateData, err = id.offerGreeting(asked.PrivateData, MaxConnectData)
		if err != nil {
			return err
		}
		// The QP is kept open meanwhile, or its number could come to name another.
		connect = func() error { return bridge.UseQP(qp, func(driver.QP) error { return drv.Connect(asked) }) }
	}
	id.mu.Lock()
	id.iwarp.connectReturned, id.iwarp.unanswered = returned, true
	id.mu.Unlock()
	go func() {
		err := connect()
		close(returned)
		if err != nil {
			id.onConnectFailed(err)
		}
	}()
	return nil
}

// onConnectFailed turns the error of the driver's Connect into the event that ends the id.
func (id *ID) onConnectFailed(err error) {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.ECONNREFUSED, syscall.ECONNRESET:
		id.onEvent(driver.CMEvent{Type: driver.CMRejected, Errno: errno})
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH:
		id.onEvent(driver.CMEvent{Type: driver.CMUnreachable, Errno: errno})
	default:
		id.mu.Lock()
		defer id.mu.Unlock()
		id.iwarp.unanswered = false
		if id.err == nil {
			id.endWithEvent(ConnectError, opConnect, err)
		}
	}
}

// letGo runs f, which frees objects of the id. iWARP cannot take a request back, and the kernel
// frees neither the id nor its QP until the peer answers or the request times out. So while the
// request is unanswered, f runs in the background.
func (id *ID) letGo(f func() error) error {
	id.mu.Lock()
	returned, unanswered := id.iwarp.connectReturned, id.iwarp.unanswered
	id.mu.Unlock()
	free := func() error {
		if returned != nil {
			<-returned
		}
		return f()
	}
	if !unanswered {
		return free()
	}
	go func() { _ = free() }() // there is nobody left to tell of a failure
	return nil
}

// portTries is how often a free port is chosen, since iWARP may then find it taken in TCP.
const portTries = 8

// metTCPSocket reports whether the id has failed on iWARP for want of its local TCP port.
func (id *ID) metTCPSocket(err error) bool {
	return id.onIWARP() && (errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL))
}

// hasIWARP reports whether one of the devices that the manager's ids may use is an iWARP device.
func (m manager) hasIWARP() bool {
	if m.device != nil {
		return isIWARP(m.device)
	}
	return ibverbs.HasIWARP()
}

// bindIPv4Too gives an id on every IPv6 address a twin for IPv4, which iWARP does not map to IPv6.
func (id *ID) bindIPv4Too(port uint16) (err error) {
	id.ipv4Twin, err = id.manager.NewID(driver.PortSpaceTCP, id.onEvent)
	if err != nil {
		return err
	}
	_, err = id.ipv4Twin.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	return err
}

// linkLocalSource returns the link-local address of an interface, or the zero value. The source that
// the kernel would choose has no zone, and iWARP cannot bind its TCP socket to that.
func linkLocalSource(zone string) netip.AddrPort {
	for _, local := range localAddrs() {
		if needsZone(local.addr) && (zone == local.link || zone == strconv.Itoa(local.index)) {
			return netip.AddrPortFrom(local.addr.WithZone(zone), 0)
		}
	}
	return netip.AddrPort{}
}

// finishConnectIWARP follows the peer's answer.
func (id *ID) finishConnectIWARP() error {
	if err := id.bringUp(); err != nil {
		return err
	}
	if err := id.setUpProbe(); err != nil {
		return err
	}
	return id.establish()
}

// acceptIWARP is the driver's Accept.
func (id *ID) acceptIWARP(asked driver.CMParams) (err error) {
	g := id.currentGreeting()
	if g.peerOffered() && id.QP() != nil {
		asked.PrivateData, err = id.offerGreeting(asked.PrivateData, MaxAcceptData)
		if err != nil {
			return err
		}
		if err := id.setUpProbe(); err != nil {
			return err
		}
	}
	err = id.drv.Accept(asked)
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return errPeerLeft
	}
	if err == nil && id.QP() != nil {
		_, err = id.QP().QueryState() // which the device has changed
	}
	return err
}
