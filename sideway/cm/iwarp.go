package cm

// On iWARP the device makes the connection, over TCP, and itself moves the QP to RTS. This file
// makes that look as it does on InfiniBand and RoCE:
//
//   - The driver's Connect may block while TCP connects, so it runs on a goroutine of its own.
//   - The side that dials gets an Established event with the peer's reply, where InfiniBand gives
//     a ConnectResponse. A rejection has an errno and no reason. Private data is not padded.
//   - A request cannot be taken back, so an id that is closed while it dials is freed later.
//   - Ports are TCP's (port.go), and an IPv6 listener takes no IPv4 requests.
//
// The greeting, by which either side may send first, is in greeting.go.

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

	// These are for the side that dials.
	connectReturned chan struct{} // closed when the driver's Connect has returned
	unanswered      bool          // the request has been sent, and no event has ended it
}

func isIWARP(dev *sideway.Device) bool {
	return dev != nil && dev.Transport() == sideway.TransportIWARP
}

func (id *ID) onIWARP() bool { return isIWARP(id.Device()) }

// hasIWARP reports whether one of the devices that the manager's ids may use is an iWARP device.
func (m manager) hasIWARP() (bool, error) {
	if m.device != nil {
		return isIWARP(m.device), nil
	}
	return ibverbs.HasIWARP()
}

// connectIWARP sends the request. The driver's Connect may open the TCP connection before it
// returns, and no context can end that. So it runs on a goroutine, and its failure becomes an event.
func (id *ID) connectIWARP(request driver.CMParams) error {
	drv := id.drv
	connect := func() error { return drv.Connect(request) }
	qp := id.QP()
	if qp != nil {
		var err error
		request.PrivateData, err = id.offerGreeting(request.PrivateData, MaxConnectData)
		if err != nil {
			return err
		}
		// The QP is kept open meanwhile, or its number could come to name another.
		connect = func() error { return bridge.UseQP(qp, func(driver.QP) error { return drv.Connect(request) }) }
	}
	returned := make(chan struct{})
	id.mu.Lock()
	id.iwarp.connectReturned = returned
	id.iwarp.unanswered = true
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

// acceptIWARP sends the reply, with our half of the greeting if the dialer has offered its own.
func (id *ID) acceptIWARP(reply driver.CMParams) (err error) {
	qp := id.QP()
	g := id.currentGreeting()
	if qp != nil && g.peerOffered() {
		reply.PrivateData, err = id.offerGreeting(reply.PrivateData, MaxAcceptData)
		if err != nil {
			return err
		}
		if err := id.setUpProbe(); err != nil {
			return err
		}
	}
	err = id.drv.Accept(reply)
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return errPeerLeft
	}
	if err == nil && qp != nil {
		_, err = qp.QueryState() // so that the QP learns that the device has moved it to RTS
	}
	return err
}

// recordIWARPEvent turns an event of iWARP's into the one that InfiniBand would give, and records
// that. The event of a new connection waits for the greeting, if there is one. The caller holds id.mu.
func (id *ID) recordIWARPEvent(e *driver.CMEvent) {
	id.iwarp.unanswered = false
	g := &id.iwarp.greeting
	params := &e.Params
	switch e.Type {
	case driver.CMEstablished:
		if !id.passive {
			e.Type = driver.CMConnectResponse
			params.PrivateData = g.readOffer(params.PrivateData, MaxAcceptData)
			if bridge.QuirksOf(id.Device()).SwapsReadDepths {
				params.InitiatorDepth, params.ResponderResources = params.ResponderResources, params.InitiatorDepth
			}
		}
		if g.agreed() {
			id.startGreeting(e)
			return
		}
	case driver.CMRejected:
		e.Reason = driver.RejectByPeer
		noListener := syscall.ECONNREFUSED
		if bridge.QuirksOf(id.Device()).SwapsRefusals {
			noListener = syscall.ECONNRESET
		}
		if e.Errno == noListener && len(params.PrivateData) == 0 {
			e.Reason = driver.RejectNoListener
		}
		params.PrivateData = padded(params.PrivateData, MaxRejectData)
	case driver.CMDisconnected:
		switch {
		case g.held == nil:
		case g.arrived():
			id.releaseHeldEvent() // the peer was connected, and may have sent data before it left
		default: // the peer gave up during the greeting
			e.Type = driver.CMConnectError
			e.Errno = syscall.ECONNABORTED
		}
	default:
	}
	id.recordEvent(e)
}

// freeWhenAnswered runs free, which closes objects of the id. On iWARP the kernel frees neither an
// id nor its QP until the peer answers the request or that times out. So while the request is
// unanswered, free runs in the background.
func (id *ID) freeWhenAnswered(free func() error) error {
	id.mu.Lock()
	state := id.iwarp
	id.mu.Unlock()
	freeAfterConnect := func() error {
		if state.connectReturned != nil {
			<-state.connectReturned
		}
		return free()
	}
	if !state.unanswered {
		return freeAfterConnect()
	}
	go func() { _ = freeAfterConnect() }() // there is nobody left to tell of a failure
	return nil
}

// bindIPv4Too gives an id that is bound to every IPv6 address a second id of the driver's, for
// IPv4. The requests of both go to the same callback.
func (id *ID) bindIPv4Too(port uint16) (err error) {
	id.ipv4Listener, err = id.manager.NewID(driver.PortSpaceTCP, id.onEvent)
	if err != nil {
		return err
	}
	_, err = id.ipv4Listener.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	return err
}

// linkLocalSource returns the link-local address of an interface if an iWARP device may need it, and
// otherwise the zero value. The source that the kernel would choose has no zone, and iWARP cannot
// bind its TCP socket to that. It fails only with a shortage.
func (m manager) linkLocalSource(zone string) (netip.AddrPort, error) {
	needed, err := m.hasIWARP()
	if !needed {
		return netip.AddrPort{}, err
	}
	locals, err := localAddrs()
	if ibverbs.Exhausted(err) {
		return netip.AddrPort{}, err
	}
	for _, local := range locals {
		if needsZone(local.addr) && (zone == local.link || zone == strconv.Itoa(local.index)) {
			return netip.AddrPortFrom(local.addr.WithZone(zone), 0), nil
		}
	}
	return netip.AddrPort{}, nil
}
