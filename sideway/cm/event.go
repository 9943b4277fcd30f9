package cm

// An event of the driver's reaches the program in two stages:
//
//  1. onEvent runs on the driver's goroutine, which serves every id. It changes the id's state and
//     queues an Event on the id's Channel. It must not block or call the driver.
//  2. deliver runs on the goroutine that takes the Event from the Channel, which is the caller of
//     Next or of a blocking step. It does what takes calls into the driver, such as opening the
//     device or moving the QP.
//
// An event that ends the id must take effect even if nobody takes it, so stage 1 also has the id
// torn down in the background (close.go).

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/throttle"
)

// EventType says what happened to an id, with its value in librdmacm's ABI.
type EventType uint32

// The events of an id. Those that end it say so; it must still be closed.
const (
	// AddrResolved follows StartResolveAddr. The id now has a device.
	AddrResolved = EventType(driver.CMAddrResolved)
	// AddrError ends the id.
	AddrError = EventType(driver.CMAddrError)
	// RouteResolved follows StartResolveRoute.
	RouteResolved = EventType(driver.CMRouteResolved)
	// RouteError ends the id.
	RouteError = EventType(driver.CMRouteError)
	// ConnectRequest brings a new id, to accept or reject.
	ConnectRequest = EventType(driver.CMConnectRequest)
	// ConnectResponse follows StartConnect with Params.QPNum: move the QP to RTS, then Establish.
	ConnectResponse = EventType(driver.CMConnectResponse)
	// ConnectError ends an id whose QP could not be brought up.
	ConnectError = EventType(driver.CMConnectError)
	// Unreachable ends an id whose peer did not answer or, in the UDP port space, said no.
	Unreachable = EventType(driver.CMUnreachable)
	// Rejected ends the id, with a *RejectError.
	Rejected = EventType(driver.CMRejected)
	// Established follows StartConnect, and StartAccept in the TCP port space.
	Established = EventType(driver.CMEstablished)
	// Disconnected ends the id. It comes when the peer disconnects, or answers Disconnect.
	Disconnected = EventType(driver.CMDisconnected)
	// DeviceRemoval ends the id.
	DeviceRemoval = EventType(driver.CMDeviceRemoval)
	// MulticastJoin follows StartJoin.
	MulticastJoin = EventType(driver.CMMulticastJoin)
	// MulticastError tells that the id is not, or no longer, in a group.
	MulticastError = EventType(driver.CMMulticastError)
	// AddrChange ends the id.
	AddrChange = EventType(driver.CMAddrChange)
	// TimewaitExit may follow Disconnected. Nothing needs to wait for it.
	TimewaitExit = EventType(driver.CMTimewaitExit)
)

var eventNames = [...]string{
	"address resolved", "address error", "route resolved", "route error", "connect request", "connect response",
	"connect error", "unreachable", "rejected", "established", "disconnected", "device removal",
	"multicast join", "multicast error", "address change", "timewait exit",
}

func (t EventType) String() string {
	if int(t) < len(eventNames) {
		return eventNames[t]
	}
	return fmt.Sprintf("EventType(%d)", uint32(t))
}

// Event is something that happened to an id.
type Event struct {
	Type EventType
	// ID is the id concerned. With ConnectRequest it is new, and the caller's to close.
	ID *ID
	// Listener is the id that got a ConnectRequest.
	Listener *ID
	// Err is set with MulticastError and every event that ends the id.
	Err error
	// Peer is set with ConnectRequest, ConnectResponse, Established and MulticastJoin.
	Peer Peer
	// Group is set with MulticastJoin and MulticastError.
	Group netip.Addr

	cause error // of an AddrError or RouteError; deliver explains it, which is too slow for onEvent
}

// onEvent is the driver's callback.
func (id *ID) onEvent(e driver.CMEvent) {
	if e.Type == driver.CMConnectRequest {
		id.onRequest(&e)
		return
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case id.closed:
	case id.onIWARP():
		id.recordIWARPEvent(&e)
	default:
		id.recordEvent(&e)
	}
}

// recordEvent applies an event to the id's state, and queues it. The caller holds id.mu.
func (id *ID) recordEvent(e *driver.CMEvent) {
	event := Event{Type: EventType(e.Type), ID: id, Group: e.Group}
	switch event.Type {
	case AddrResolved:
		id.route = routeWithZone(e.Route, cmp.Or(id.route.Remote.Addr().Zone(), id.route.Local.Addr().Zone()))
	case RouteResolved:
		id.state = stateRouteResolved
	case AddrError, RouteError:
		event.cause = cmp.Or[error](e.Cause, cmp.Or(e.Errno, syscall.EHOSTUNREACH))
	case ConnectResponse:
		id.stopAnswerTimer()
		id.peer = peerOf(e)
		event.Peer = id.peer
	case Established:
		id.stopAnswerTimer()
		if id.isDatagram() {
			id.peer = peerOf(e)
		}
		id.state = stateEstablished
		event.Peer = id.peer
		if errors.Is(id.err, ErrDisconnected) {
			// Disconnect was called before the peer was ready, when the driver could not send it yet.
			background.add(id, id.sendDisconnect)
		}
	case MulticastJoin:
		event.Peer = peerOf(e)
	case MulticastError:
		event.Err = groupError(opJoin, e.Group, cmp.Or(e.Errno, syscall.EIO))
	case TimewaitExit:
	default:
		id.recordEnd(e)
		return
	}
	id.channel.push(event)
}

// recordEnd is recordEvent for the events that end the id.
func (id *ID) recordEnd(e *driver.CMEvent) {
	op, why := id.causeOfEnd(e)
	if why == nil {
		return // the event is from a newer library, and is nothing that we asked for
	}
	if e.Type == driver.CMDisconnected && id.state == stateAccepting {
		// Only a peer that was connected disconnects. Its "ready to use" message was lost, but its
		// data may have arrived, so Accept must succeed.
		id.state = stateEstablished
		id.channel.push(Event{Type: Established, ID: id, Peer: id.peer})
	}
	qp := id.QP()
	if e.Type == driver.CMDisconnected && id.err == nil && qp != nil && bridge.QuirksOf(id.Device()).AnswersLate {
		id.endAfterLateAnswers(qp)
		return
	}
	id.endWithEvent(EventType(e.Type), op, why)
}

// causeOfEnd returns the Op and the cause of the error with which an event ends the id.
func (id *ID) causeOfEnd(e *driver.CMEvent) (op string, why error) {
	switch EventType(e.Type) {
	case Rejected:
		return id.setUpOp(), newRejectError(RejectReason(e.Reason), e.Params.PrivateData)
	case Unreachable:
		if e.Errno == 0 { // which is how the UDP port space rejects
			return id.setUpOp(), newRejectError(datagramReason(e.Reason), e.Params.PrivateData)
		}
		return id.setUpOp(), withHint(e.Errno, "the peer does not answer; check that its host is up and has an RDMA device on that address")
	case ConnectError:
		if e.Errno == syscall.EINVAL && id.onIWARP() && !id.passive {
			return opConnect, withHint(e.Errno, "the device got no valid iWARP reply; check that it is not a plain TCP server that holds the port")
		}
		return id.setUpOp(), cmp.Or(e.Errno, syscall.ECONNABORTED)
	case Disconnected:
		return opConnection, ErrDisconnected
	case DeviceRemoval:
		if e.Errno != 0 {
			return id.idleOp(), fmt.Errorf("the connection manager's events can no longer be read: %w; close the id and make a new one", explainAccess(e.Errno))
		}
		return id.idleOp(), errRemoved
	case AddrChange:
		return id.idleOp(), ErrAddrChanged
	}
	return "", nil
}

// deliver finishes an event that has been taken from the channel, and reports whether the program
// should get it. If the work fails, it ends the id and turns the event into the matching error.
func (id *ID) deliver(ctx context.Context, event *Event) (bool, error) {
	if event.Type == ConnectRequest {
		return event.Listener.takeRequest(id)
	}
	id.callMu.Lock()
	defer id.callMu.Unlock()
	if id.isClosed() {
		return false, nil
	}
	switch event.Type {
	case AddrResolved:
		return id.deliverAddress(event), nil
	case AddrError:
		event.Err = id.abort(opResolve, id.manager.explainResolve(id.RemoteAddr().Addr(), event.cause))
	case RouteError:
		event.Err = id.abort(opResolve, id.explainRoute(event.cause))
	case ConnectResponse:
		return id.deliverResponse(ctx, event), nil
	case MulticastJoin, MulticastError:
		return id.deliverGroup(event), nil
	case Established, RouteResolved, TimewaitExit:
	default: // the id has ended, and its QP must be in ERR before the program hears of it
		id.tearDown()
	}
	return true, nil
}

// deliverAddress is deliver for a resolved address. It opens the device that the address leads to.
func (id *ID) deliverAddress(event *Event) bool {
	var startedAgain bool
	err := id.attachDevice()
	if err == nil {
		startedAgain, err = id.resolveFromAnotherPort()
	}
	if startedAgain {
		return false
	}
	if err != nil {
		event.Type = AddrError
		event.Err = id.abort(opResolve, err)
	}
	id.setState(stateAddrResolved)
	return true
}

// deliverResponse is deliver for the peer's reply. If the id has a QP, it completes the connection,
// and the program gets Established.
func (id *ID) deliverResponse(ctx context.Context, event *Event) bool {
	ended := id.Err()
	// On iWARP the peer may have sent its data and left already, and the connection still counts.
	connectedAndLeft := id.onIWARP() && errors.Is(ended, ErrDisconnected)
	if ended != nil && !connectedAndLeft {
		return false // the event that ended it comes next
	}
	id.setState(stateResponded)
	if id.QP() == nil {
		return true
	}
	if !id.blocking {
		ctx = context.WithoutCancel(ctx) // it bounds Channel.Next, and not the id
	}
	event.Type = Established
	if err := throttle.Do(ctx, id.Device(), id.finishConnect); err != nil {
		event.Type = ConnectError
		event.Err = id.abort(opConnect, err)
	}
	return true
}
