package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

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

	errno syscall.Errno // of an AddrError or RouteError; explaining it is too slow for a callback
}

// onEvent is the driver's callback. It notes the event and queues it; whatever takes a call
// to the driver is left to Channel.Next and the janitor.
func (id *ID) onEvent(e driver.CMEvent) {
	if e.Type == driver.CMConnectRequest {
		id.onRequest(&e)
		return
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.closed || id.onIWARP() && !id.translateIWARP(&e) {
		return
	}
	id.record(&e)
}

// record applies an event to the id's state, and queues it. The caller holds id.mu.
func (id *ID) record(e *driver.CMEvent) {
	event := Event{Type: EventType(e.Type), ID: id, Group: e.Group}
	switch event.Type {
	case AddrResolved:
		id.route = zoned(e.Route, cmp.Or(id.route.Remote.Addr().Zone(), id.route.Local.Addr().Zone()))
	case RouteResolved:
		id.phase = routeResolved
	case AddrError, RouteError:
		event.errno = cmp.Or(e.Errno, syscall.EHOSTUNREACH)
	case ConnectResponse:
		id.stopAnswerTimer()
		id.peer = peerOf(e)
		event.Peer = id.peer
	case Established:
		id.stopAnswerTimer()
		if id.datagram() {
			id.peer = peerOf(e)
		}
		id.phase, event.Peer = established, id.peer
		if errors.Is(id.err, ErrDisconnected) {
			// Disconnect came too early to tell the peer, which hears none until it is ready.
			janitor.add(id, id.tellDisconnect)
		}
	case MulticastJoin:
		event.Peer = peerOf(e)
	case MulticastError:
		event.Err = groupFailure(opJoin, e.Group, cmp.Or(e.Errno, syscall.EIO))
	case TimewaitExit:
	default:
		op, why := id.ending(e)
		if why == nil {
			return // from a newer library, and nothing that we asked for
		}
		if event.Type == Disconnected && id.phase == accepting {
			// Only a peer that was connected disconnects. Its last word was lost, but its data may be here.
			id.phase = established
			id.channel.push(Event{Type: Established, ID: id, Peer: id.peer})
		}
		event.Err = id.endLocked(op, why)
		janitor.add(id, id.settle)
	}
	id.channel.push(event)
}

// setUpOp names the step by which this side connects.
func (id *ID) setUpOp() string {
	if id.passive {
		return opAccept
	}
	return opConnect
}

// endWithEvent ends the id for a reason of our own, as an event of the driver's would. The caller holds id.mu.
func (id *ID) endWithEvent(as EventType, op string, why error) {
	id.channel.push(Event{Type: as, ID: id, Err: id.endLocked(op, why)})
	janitor.add(id, id.settle)
}

// ending returns the cause of an event that ends the id.
func (id *ID) ending(e *driver.CMEvent) (op string, why error) {
	op = id.setUpOp()
	switch EventType(e.Type) {
	case Rejected:
		return op, rejection(RejectReason(e.Reason), e.Params.PrivateData)
	case Unreachable:
		if e.Errno == 0 {
			return op, rejection(datagramReason(e.Reason), e.Params.PrivateData)
		}
		return op, hinted(e.Errno, "the peer does not answer; check that its host is up and has an RDMA device on that address")
	case ConnectError:
		if e.Errno == syscall.EINVAL && id.onIWARP() && !id.passive {
			return op, hinted(e.Errno, "the device got no valid iWARP reply; check that it is not a plain TCP server that holds the port")
		}
		return op, cmp.Or(e.Errno, syscall.ECONNABORTED)
	case Disconnected:
		return opConnection, ErrDisconnected
	case DeviceRemoval:
		if e.Errno != 0 {
			return id.role(), fmt.Errorf("the connection manager's events can no longer be read: %w; close the id and make a new one", explainAccess(e.Errno))
		}
		return id.role(), errRemoved
	case AddrChange:
		return id.role(), ErrAddrChanged
	}
	return "", nil
}

// deliver does what is due before the caller of Next sees an event, and reports whether it should.
func (id *ID) deliver(ctx context.Context, event *Event) (bool, error) {
	if event.Type == ConnectRequest {
		return event.Listener.handOver(id)
	}
	id.op.Lock()
	defer id.op.Unlock()
	if id.isClosed() {
		return false, nil
	}
	fail := func(as EventType, op string, why error) {
		if why != nil {
			event.Type, event.Err = as, id.fail(op, why)
		}
	}
	switch event.Type {
	case AddrResolved:
		fail(AddrError, opResolve, id.takeDevice())
		id.setPhase(addrResolved)
	case AddrError:
		fail(AddrError, opResolve, id.manager.explainResolve(id.RemoteAddr().Addr(), event.errno))
	case RouteError:
		fail(RouteError, opResolve, id.explainRoute(event.errno))
	case ConnectResponse:
		// On iWARP the peer may have sent its data and left already.
		if id.ended() != nil && !(id.onIWARP() && errors.Is(id.ended(), ErrDisconnected)) {
			return false, nil // the event that ended it comes next
		}
		id.setPhase(responded)
		if id.queues.Load() != nil {
			event.Type = Established
			if !id.blocking {
				ctx = context.WithoutCancel(ctx) // it bounds Channel.Next, and not the id
			}
			fail(ConnectError, opConnect, throttle.Do(ctx, id.Device(), id.finishConnect))
		}
	case MulticastJoin, MulticastError:
		return id.deliverGroup(event), nil
	case Established, RouteResolved, TimewaitExit:
	default:
		id.settle()
	}
	return true, nil
}
