package cm

// This file is the side that dials, in the order of its steps:
//
//  1. ResolveAddr finds the device that leads to the peer's IP address.
//  2. ResolveRoute finds the path to the peer.
//  3. Connect makes a QP in INIT if the id has none (prepareMessage, in params.go), and sends the request.
//  4. The peer's reply arrives. finishConnect moves the QP to RTR and RTS, and tells the peer that
//     it is ready. With Params.QPNum the caller does that, and calls Establish.
//
// Each of the first three only starts the driver's work, and ends with an event (event.go). The
// blocking method waits for that event, and the Start method leaves it to Channel.Next (step.go).
// On iWARP, steps 3 and 4 differ as iwarp.go says.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdma/rdma/sideway/internal/throttle"
)

// Dial connects to a "host:port", with the zero Config and Params.
func Dial(ctx context.Context, address string) (*ID, error) {
	return Config{}.Dial(ctx, address, Params{})
}

// Dial is Resolve and then Connect. It tries each address of the host until one answers.
func (c Config) Dial(ctx context.Context, address string, params Params) (*ID, error) {
	return c.DialFunc(ctx, address, func(id *ID) error { return id.Connect(ctx, params) })
}

// Resolve makes an id and finds the device and the route to a "host:port", without a word to the
// peer. The caller can then make its PD, CQs and QP on the id's Device, post receives, and Connect.
// It takes the first of the host's addresses that has a route.
func (c Config) Resolve(ctx context.Context, address string) (*ID, error) {
	return c.DialFunc(ctx, address, func(*ID) error { return nil })
}

// DialFunc is Dial with the caller's own last step: connect gets a resolved id for each address
// in turn, until it succeeds or a program rejects the request. Ids for which it fails are closed.
func (c Config) DialFunc(ctx context.Context, address string, connect func(*ID) error) (*ID, error) {
	infos, err := c.lookup(ctx, address, false)
	if err != nil {
		return nil, err
	}
	var firstErr error
	for _, info := range infos {
		id, err := c.dialAddr(ctx, info, connect)
		if err == nil || ctx.Err() != nil || refusedByPeer(err) {
			return id, err
		}
		if firstErr == nil {
			firstErr = err
		}
	}
	return nil, firstErr
}

// dialAddr dials one address. If iWARP finds the local port that the kernel chose taken by a TCP
// socket, it starts again from another.
func (c Config) dialAddr(ctx context.Context, info AddrInfo, connect func(*ID) error) (*ID, error) {
	for try := 1; ; try++ {
		var id *ID
		err := throttle.Do(ctx, nil, func() (err error) {
			id, err = c.NewID()
			return err
		})
		if err != nil {
			return nil, newError(opConnect, info.Destination, err)
		}
		err = id.ResolveAddr(ctx, info.Source, info.Destination)
		if err == nil {
			err = id.ResolveRoute(ctx)
		}
		if err == nil {
			err = connect(id)
		}
		if err == nil {
			return id, nil
		}
		_ = id.Close() // the step's error says more
		mayRetry := info.Source.Port() == 0 && try < maxPortTries
		if !mayRetry || !id.localPortTakenInTCP(err) {
			return nil, err
		}
	}
}

// refusedByPeer reports whether a program heard the request and said why not. A rejection without
// data is also what the kernel gives when the port's listener is on another address.
func refusedByPeer(err error) bool {
	var rejected *RejectError
	return errors.As(err, &rejected) && slices.ContainsFunc(rejected.PrivateData, func(b byte) bool { return b != 0 })
}

// ResolveAddr finds the device that leads to dest, which Device then returns. The source may be
// the zero value; any other is bound first.
func (id *ID) ResolveAddr(ctx context.Context, source, dest netip.AddrPort) error {
	_, err := id.runBlocking(ctx, opResolve, func() error { return id.resolveAddr(source, dest) }, eventIs(AddrResolved))
	return err
}

// StartResolveAddr is ResolveAddr in the event style. It ends in AddrResolved or AddrError.
func (id *ID) StartResolveAddr(source, dest netip.AddrPort) error {
	return id.runAsync(opResolve, func() error { return id.resolveAddr(source, dest) })
}

func (id *ID) resolveAddr(source, dest netip.AddrPort) error {
	source = unmap(source)
	dest = unmap(dest)
	return id.do(opResolve, func() error {
		if err := id.bindSource(source, dest); err != nil {
			return err
		}
		if id.currentState() == stateIdle {
			id.portTriesLeft = maxPortTries - 1
		}
		id.mu.Lock()
		id.route.Remote = dest
		id.mu.Unlock()
		err := id.enterState(stateResolvingAddr, func() error { return id.drv.ResolveAddr(dest, id.cfg.ResolveTimeout) })
		if err != nil {
			return id.abort(opResolve, id.manager.explainResolve(dest.Addr(), err))
		}
		return nil
	}, stateIdle, stateBound)
}

// bindSource checks the two addresses of ResolveAddr, and binds the id to the source if there is one.
func (id *ID) bindSource(source, dest netip.AddrPort) error {
	local := id.LocalAddr()
	if !local.IsValid() && !source.IsValid() && needsZone(dest.Addr()) {
		var err error
		source, err = id.manager.linkLocalSource(dest.Addr().Zone())
		if err != nil {
			return err
		}
	}
	switch {
	case !dest.IsValid():
		return errors.New("the destination is the zero value")
	case local.IsValid() && source.IsValid() && source != local:
		return fmt.Errorf("the id is bound to %v already; leave the source out", local)
	case !canReach(source, dest):
		return mixedFamilies(source, dest)
	case !canReach(local, dest):
		return mixedFamilies(local, dest)
	case !local.IsValid() && source.IsValid():
		return newError("bind", source, id.bind(source))
	}
	return nil
}

// ResolveRoute finds the path to the resolved address. The id can then connect.
func (id *ID) ResolveRoute(ctx context.Context) error {
	_, err := id.runBlocking(ctx, opResolve, id.resolveRoute, eventIs(RouteResolved))
	return err
}

// StartResolveRoute is ResolveRoute in the event style. It ends in RouteResolved or RouteError.
func (id *ID) StartResolveRoute() error { return id.runAsync(opResolve, id.resolveRoute) }

func (id *ID) resolveRoute() error {
	return id.do(opResolve, func() error {
		err := id.enterState(stateResolvingRoute, func() error { return id.drv.ResolveRoute(id.cfg.ResolveTimeout) })
		if err != nil {
			return id.abort(opResolve, id.explainRoute(err))
		}
		return nil
	}, stateAddrResolved)
}

// Connect asks the peer for a connection, and returns with the id's QP in RTS. Peer then has the
// answer. A refusal is a *RejectError. Wrong Params leave the id as it was; any other failure ends it.
// A peer that does not answer gives syscall.ETIMEDOUT after about a minute. Like every blocking step,
// Connect waits two minutes at most unless the context has a deadline.
//
// With Params.QPNum it returns at the answer: move that QP to RTS and call Establish. In the UDP
// port space it only asks where the peer's QP is, for Destination.
func (id *ID) Connect(ctx context.Context, params Params) error {
	_, err := id.runBlocking(ctx, opConnect, func() error { return id.connect(params) }, eventIs(Established, ConnectResponse))
	return err
}

// StartConnect is Connect in the event style. It ends in Established (ConnectResponse with
// Params.QPNum), Rejected, Unreachable or ConnectError.
func (id *ID) StartConnect(params Params) error {
	return id.runAsync(opConnect, func() error { return id.connect(params) })
}

// connect sends the request.
func (id *ID) connect(params Params) error {
	return id.do(opConnect, func() error {
		request, err := id.prepareMessage(params, id.dataLimit(MaxConnectData, MaxDatagramConnectData), nil)
		if err != nil {
			return err
		}
		id.startAnswerTimer(opConnect, stateConnecting)
		err = id.enterState(stateConnecting, func() error {
			if id.onIWARP() {
				return id.connectIWARP(request)
			}
			return id.drv.Connect(request)
		})
		if err != nil {
			return id.abort(opConnect, err)
		}
		return nil
	}, stateRouteResolved)
}

// finishConnect takes the id's QP to RTS once the peer's reply has arrived, and completes the
// connection. The caller holds id.callMu.
func (id *ID) finishConnect() error {
	var err error
	if id.onIWARP() {
		err = id.setUpProbe()
	} else {
		err = id.applyPeerECE(id.QP())
	}
	if err != nil {
		return err
	}
	if err := id.moveToRTS(); err != nil {
		return err
	}
	return id.establish()
}

// Establish tells the peer that the QP named by Params.QPNum is ready, which completes Connect.
func (id *ID) Establish() error {
	return id.do(opConnect, func() error {
		if err := id.establish(); err != nil {
			return id.abort(opConnect, err)
		}
		return nil
	}, stateResponded)
}

// establish sends InfiniBand's "ready to use" message. iWARP has none.
func (id *ID) establish() error {
	if id.onIWARP() {
		id.setState(stateEstablished)
		return nil
	}
	return id.explainEINVAL(id.enterState(stateEstablished, id.drv.Establish))
}
