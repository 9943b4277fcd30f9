package cm

// This file and accept.go are the side that accepts, in the order of its steps:
//
//  1. Bind and Listen take an address.
//  2. A request arrives. onRequest makes an id for it, and queues it if the backlog has room.
//  3. Next takes it from the queue. takeRequest opens its device, and the caller gets the id.
//  4. Accept makes a QP if the id has none, moves it to RTS, and sends the reply (accept.go).
//  5. The peer's "ready to use" message arrives, as the Established event that Accept waits for.
//
// On iWARP, steps 4 and 5 differ as iwarp.go says.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Listener gives the connection requests for an address. All its methods may be called concurrently.
type Listener struct {
	id *ID
}

// Listen listens on a "host:port", with the zero Config.
func Listen(address string) (*Listener, error) { return Config{}.Listen(context.Background(), address) }

// Listen listens on a "host:port". An empty host stands for every address of every device, in both
// IP families, and port 0 for a free port. The context bounds only the look-up of a name.
func (c Config) Listen(ctx context.Context, address string) (*Listener, error) {
	infos, err := c.lookup(ctx, address, true)
	if err != nil {
		return nil, err
	}
	addr := infos[0].Source
	for try := 1; ; try++ {
		l, err := c.listenOn(addr)
		// On iWARP, a TCP socket may just have taken the free port that the kernel chose.
		mayRetry := addr.Port() == 0 && try < maxPortTries
		if !mayRetry || !errors.Is(err, syscall.EADDRINUSE) {
			return l, err
		}
	}
}

func (c Config) listenOn(addr netip.AddrPort) (*Listener, error) {
	id, err := c.NewID()
	if err != nil {
		return nil, err
	}
	err = id.Bind(addr)
	if err == nil {
		err = id.listen(0)
	}
	if err != nil {
		_ = id.Close() // the step's error says more
		return nil, err
	}
	return &Listener{id}, nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.id.LocalAddr() }

// Device returns the listener's device, on the terms of ID.Device; nil if it listens on every address.
func (l *Listener) Device() *sideway.Device { return l.id.Device() }

// Err returns why the listener has ended, or nil.
func (l *Listener) Err() error { return l.id.Err() }

// Close frees the port, rejects the requests that Next has not given out, and wakes those who wait.
func (l *Listener) Close() error {
	if l == nil {
		return nil
	}
	return l.id.Close()
}

// Bind gives the id a local address. Port 0 takes a free one, which LocalAddr then tells. An
// address other than the unspecified one ties the id to its device.
func (id *ID) Bind(addr netip.AddrPort) error {
	addr = unmap(addr)
	return id.do("bind", func() error { return newError("bind", addr, id.bind(addr)) }, stateIdle)
}

func (id *ID) bind(addr netip.AddrPort) error {
	if !addr.IsValid() {
		return errors.New("the address is the zero value; use 0.0.0.0 or :: for any address")
	}
	ip := addr.Addr()
	needsIPv4Listener, err := id.chooseFamilies(ip)
	if err != nil {
		return err
	}
	route, err := id.bindDriverID(addr)
	if err != nil && route.Local.IsValid() {
		// librdmacm failed after the kernel had bound the id, so a second try would be refused.
		return id.abort("bind", newError("bind", addr, err))
	}
	if err != nil {
		return id.manager.explainBind(addr, err)
	}
	// The driver's id is bound for good now, so a failure ends the id.
	if ip.IsLoopback() && route.Device == "" {
		// The kernel has taken it as any address, and a listener would let the whole network in.
		why := withHint(syscall.EADDRNOTAVAIL, fmt.Sprintf("no RDMA device has the address %v; %s", ip, id.manager.suggestAddress()))
		return id.abort("bind", newError("bind", addr, why))
	}
	if needsIPv4Listener {
		if err := id.bindIPv4Too(route.Local.Port()); err != nil {
			return id.abort("bind", newError("bind", addr, id.manager.explainBind(addr, err)))
		}
	}
	route.Remote = netip.AddrPort{} // the kernel gives the unspecified address
	id.mu.Lock()
	id.state = stateBound
	id.route = routeWithZone(route, ip.Zone())
	id.mu.Unlock()
	if err := id.attachDevice(); err != nil {
		return id.abort("bind", err)
	}
	return nil
}

// chooseFamilies sets which IP families an id takes if it is about to be bound to every IPv6 address.
// It reports whether IPv4 needs a listener of its own, as it does on iWARP.
func (id *ID) chooseFamilies(ip netip.Addr) (needsIPv4Listener bool, err error) {
	if !ip.Is6() || !ip.IsUnspecified() {
		return false, nil
	}
	if !id.cfg.IPv6Only && id.cfg.PortSpace == TCP {
		needsIPv4Listener, err = id.manager.hasIWARP()
		if err != nil {
			return false, err
		}
	}
	return needsIPv4Listener, id.setOption(driver.OptionIPv6Only, boolToInt(id.cfg.IPv6Only || needsIPv4Listener))
}

// Listen makes a bound id of the event style give a ConnectRequest for each request. Up to backlog
// of them may wait in the channel, and further ones are rejected; 0 takes that of the Config.
func (id *ID) Listen(backlog int) error {
	return id.runAsync(opListen, func() error { return id.listen(backlog) })
}

func (id *ID) listen(backlog int) error {
	return id.do(opListen, func() error {
		if backlog < 0 {
			return fmt.Errorf("the backlog of %d is negative; 0 takes the default", backlog)
		}
		id.mu.Lock()
		id.backlog = cmp.Or(backlog, id.cfg.Backlog)
		id.pending = map[*ID]struct{}{}
		id.mu.Unlock()
		if err := id.enterState(stateListening, id.drv.Listen); err != nil {
			return id.manager.explainBind(id.LocalAddr(), err)
		}
		if id.ipv4Listener != nil {
			if err := id.ipv4Listener.Listen(); err != nil {
				return id.abort(opListen, id.manager.explainBind(id.LocalAddr(), err))
			}
		}
		return nil
	}, stateBound)
}

// onRequest runs in the listener's event callback. It makes the id of a request, and queues or rejects it.
func (id *ID) onRequest(e *driver.CMEvent) {
	ch := id.channel
	if id.blocking {
		ch = nil // the request gets a channel of its own
	}
	request := allocID(id.cfg, id.manager, ch)
	request.passive = true
	request.drv = e.Request
	request.state = stateRequested
	request.route = e.Route
	request.peer = peerOf(e)
	if !request.isDatagram() {
		// The request has no device yet, so this runs on every transport. It changes nothing but on iWARP.
		request.peer.PrivateData = request.iwarp.greeting.readOffer(request.peer.PrivateData, MaxConnectData)
	}
	e.Request.OnEvent(request.onEvent)

	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case id.manager.checkDevice(e.Route) != nil:
		request.noteFailure(errOtherDevice)
	case len(id.pending) >= id.backlog:
		request.noteFailure(ErrBacklogFull)
	case id.err == nil:
		id.pending[request] = struct{}{}
		id.channel.push(Event{Type: ConnectRequest, ID: request, Listener: id, Peer: request.peer})
		return
	}
	// Closing the driver's id rejects the request. There is nobody to tell of a failure.
	background.add(request, func() { _ = request.closeDriverID() })
}

// Next waits for a request, and returns its id to Accept, Reject or Close. The id has its Device,
// addresses and Peer, and lives on when the listener is closed.
//
// If Err is nil after a failure, the listener still works: the context ended, or a request's
// device could not be opened.
func (l *Listener) Next(ctx context.Context) (*ID, error) {
	for {
		if err := l.id.Err(); err != nil {
			return nil, err
		}
		// The listener's end is only one event, so the context is what wakes every caller that waits.
		wait, stop := l.id.untilEnd(ctx)
		event, err := l.id.channel.next(wait)
		stop()
		switch {
		case err != nil:
			return nil, cmp.Or(l.id.Err(), l.id.wrapError(opListen, cmp.Or(ctx.Err(), err)))
		case event.Type == ConnectRequest:
			return event.ID, nil
		}
	}
}

// takeRequest takes a request out of the backlog, and reports whether the caller of Next may have it.
// It may not if the listener has ended meanwhile, or if the request cannot be served.
func (id *ID) takeRequest(request *ID) (bool, error) {
	id.callMu.Lock()
	defer id.callMu.Unlock()
	id.mu.Lock()
	_, isPending := id.pending[request]
	delete(id.pending, request)
	id.mu.Unlock()
	if !isPending {
		return false, nil
	}
	ok, err := id.initRequest(request)
	if !ok {
		_ = request.Refuse(err) // it was never the caller's
	}
	return ok, request.wrapError(opAccept, err)
}

// initRequest gives a request what the event callback could not: its device, zones and options.
func (id *ID) initRequest(request *ID) (bool, error) {
	request.callMu.Lock()
	defer request.callMu.Unlock()
	if err := request.channel.add(request); err != nil {
		return false, err
	}
	if request.Err() != nil { // it lost its device or address while it waited
		return false, nil
	}
	if err := request.attachDevice(); err != nil {
		return false, err
	}
	request.findZone(id.LocalAddr().Addr())
	// Each keeps the device open for itself: the request may outlive the listener, and the listener
	// should not open it anew for each of a run of short connections.
	copyDeviceRef(id, request, request.Device())
	copyDeviceRef(request, id, request.Device())
	err := request.applyOptions()
	return err == nil, err
}

// rejectPending rejects the requests in the backlog of a listener that has ended.
func (id *ID) rejectPending() {
	id.mu.Lock()
	requests := id.pending
	id.pending = nil
	id.mu.Unlock()
	for request := range requests {
		_ = request.Close() // it was never the caller's
	}
}
