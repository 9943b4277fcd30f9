package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const opListen = "listen on"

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
	l, err := c.listenOn(addr)
	for tries := 1; tries < portTries && addr.Port() == 0 && errors.Is(err, syscall.EADDRINUSE); tries++ {
		l, err = c.listenOn(addr)
	}
	return l, err
}

func (c Config) listenOn(addr netip.AddrPort) (*Listener, error) {
	id, err := c.NewID()
	if err != nil {
		return nil, err
	}
	if err = id.Bind(addr); err == nil {
		err = id.listen(0)
	}
	if err != nil {
		_ = id.Close() // the step's error says more
		return nil, err
	}
	return &Listener{id}, nil
}

// Next waits for a request, and returns its id to Accept, Reject or Close. The id has its Device,
// addresses and Peer, and lives on when the listener is closed.
//
// If Err is nil after a failure, the listener still works: the context ended, or a request's
// device could not be opened.
func (l *Listener) Next(ctx context.Context) (*ID, error) {
	for {
		if err := l.id.ended(); err != nil {
			return nil, err
		}
		// The end of the listener is one event, and there may be many who wait.
		wait, stop := l.id.whileAlive(ctx)
		event, err := l.id.channel.next(wait)
		stop()
		switch {
		case err != nil:
			return nil, cmp.Or(l.id.ended(), l.id.failure(opListen, cmp.Or(ctx.Err(), err)))
		case event.Type == ConnectRequest:
			return event.ID, nil
		}
	}
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.id.LocalAddr() }

// Device returns the listener's device, on the terms of ID.Device; nil if it listens on every address.
func (l *Listener) Device() *sideway.Device { return l.id.Device() }

// Err returns why the listener has ended, or nil.
func (l *Listener) Err() error { return l.id.ended() }

// Close frees the port, rejects the requests that Next has not given out, and wakes those who wait.
func (l *Listener) Close() error {
	if l == nil {
		return nil
	}
	return l.id.Close()
}

// Listen makes a bound id of the event style give a ConnectRequest for each request. Up to backlog
// of them may wait in the channel, and further ones are rejected; 0 takes that of the Config.
func (id *ID) Listen(backlog int) error {
	return id.start(opListen, func() error { return id.listen(backlog) })
}

func (id *ID) listen(backlog int) error {
	return id.call(opListen, func() error {
		if backlog < 0 {
			return fmt.Errorf("the backlog of %d is negative; 0 takes the default", backlog)
		}
		id.mu.Lock()
		id.backlog, id.unclaimed = cmp.Or(backlog, id.cfg.Backlog), map[*ID]struct{}{}
		id.mu.Unlock()
		if err := id.advance(listening, id.drv.Listen); err != nil {
			return id.manager.explainBind(id.LocalAddr(), err)
		}
		if id.ipv4Twin != nil {
			if err := id.ipv4Twin.Listen(); err != nil {
				return id.fail(opListen, id.manager.explainBind(id.LocalAddr(), err))
			}
		}
		return nil
	}, bound)
}

// onRequest is the callback's part of a request.
func (id *ID) onRequest(e *driver.CMEvent) {
	ch := id.channel
	if id.blocking {
		ch = nil
	}
	request := blankID(id.cfg, id.manager, ch)
	request.passive, request.drv = true, e.Request
	request.phase, request.route, request.peer = requested, e.Route, peerOf(e)
	request.readRequest()
	e.Request.OnEvent(request.onEvent)

	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case id.manager.allows(e.Route) != nil:
		request.noteFailure(errOtherDevice)
	case len(id.unclaimed) >= id.backlog:
		request.noteFailure(ErrBacklogFull)
	case id.err == nil:
		id.unclaimed[request] = struct{}{}
		id.channel.push(Event{Type: ConnectRequest, ID: request, Listener: id, Peer: request.peer})
		return
	}
	janitor.add(request, func() { _ = request.release() }) // which rejects it; there is nobody to tell of a failure
}

// handOver readies a request for the caller, unless the listener's end has taken it.
func (id *ID) handOver(request *ID) (bool, error) {
	id.op.Lock()
	defer id.op.Unlock()
	id.mu.Lock()
	_, waiting := id.unclaimed[request]
	delete(id.unclaimed, request)
	id.mu.Unlock()
	if !waiting {
		return false, nil
	}
	ok, err := id.equip(request)
	if !ok {
		_ = request.Refuse(err) // it was never the caller's
	}
	return ok, request.failure(opAccept, err)
}

func (id *ID) equip(request *ID) (bool, error) {
	request.op.Lock()
	defer request.op.Unlock()
	if err := request.channel.add(request); err != nil {
		return false, err
	}
	if request.ended() != nil { // it lost its device or address while it waited
		return false, nil
	}
	if err := request.takeDevice(); err != nil {
		return false, err
	}
	request.findZone(id.LocalAddr().Addr())
	// Each holds the device for itself: the request may outlive the listener, and the listener
	// should not open it anew for each of a run of short connections.
	shareHold(id, request, request.Device())
	shareHold(request, id, request.Device())
	err := request.applyOptions()
	return err == nil, err
}

func shareHold(from, to *ID, dev *sideway.Device) {
	holds := func(s *sharedDevice) bool { return s.dev == dev }
	if i := slices.IndexFunc(from.holds, holds); i >= 0 && !slices.ContainsFunc(to.holds, holds) {
		to.holds = append(to.holds, from.holds[i].again())
	}
}

func (id *ID) rejectUnclaimed() {
	id.mu.Lock()
	requests := id.unclaimed
	id.unclaimed = nil
	id.mu.Unlock()
	for request := range requests {
		_ = request.Close() // it was never the caller's
	}
}
