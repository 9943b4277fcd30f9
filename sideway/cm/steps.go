package cm

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/throttle"
)

// answerLimit bounds the wait for a peer where no context's deadline does. The kernel gives up on a silent peer
// within 100 s, but never once its own QP for such messages has failed, as Soft-RoCE's does when it sends
// on a link that is down.
var answerLimit = 2 * time.Minute

// start begins a step of the event style.
func (id *ID) start(op string, step func() error) error {
	if id.blocking {
		return id.failure(op, errors.New("the id has no Channel for the event; use the method without Start, or Channel.NewID"))
	}
	return step()
}

// await takes a step of the blocking style, and waits for the event that ends it, if one does.
// A step that was begun cannot be taken back, so a context that ends meanwhile ends the id.
func (id *ID) await(ctx context.Context, op string, step func() error, ends func(Event) bool) (Event, error) {
	if !id.blocking {
		return Event{}, id.failure(op, errors.New("the id's events go to its Channel; use the Start method, or Config.NewID"))
	}
	if !id.waiting.CompareAndSwap(false, true) {
		return Event{}, id.failure(op, errors.New("another call is waiting on the id; take one step at a time"))
	}
	defer id.waiting.Store(false)
	if err := ctx.Err(); err != nil {
		return Event{}, id.failure(op, err)
	}
	if err := throttle.Do(ctx, id.Device(), step); err != nil || ends == nil {
		return Event{}, id.failure(op, err)
	}
	ctx, cancel := id.backstop(ctx, op)
	defer cancel()
	for {
		event, err := id.channel.next(ctx)
		switch {
		case err != nil:
			if why := context.Cause(ctx); errors.As(why, new(noAnswerError)) {
				err = why
			}
			id.op.Lock()
			defer id.op.Unlock()
			return Event{}, id.fail(op, err)
		case ends(event):
			return event, nil
		case event.Err != nil && event.Type != MulticastError:
			return Event{}, event.Err
		}
	}
}

func (id *ID) backstop(ctx context.Context, op string) (context.Context, context.CancelFunc) {
	if _, bounded := ctx.Deadline(); bounded {
		return ctx, func() {}
	}
	limit := answerLimit
	if op == opResolve {
		limit += id.cfg.ResolveTimeout
	}
	return context.WithTimeoutCause(ctx, limit, noAnswerError(limit))
}

// limitWait is backstop for the event style: it ends an id that is still in the phase after answerLimit.
func (id *ID) limitWait(op string, waiting phase) {
	if id.blocking {
		return
	}
	limit := answerLimit
	id.mu.Lock()
	defer id.mu.Unlock()
	id.answerTimer = time.AfterFunc(limit, func() {
		id.mu.Lock()
		defer id.mu.Unlock()
		if id.err == nil && id.phase == waiting {
			id.endWithEvent(Unreachable, op, noAnswerError(limit))
		}
	})
}

// stopAnswerTimer needs id.mu.
func (id *ID) stopAnswerTimer() {
	if id.answerTimer != nil {
		id.answerTimer.Stop()
	}
}

func is(types ...EventType) func(Event) bool {
	return func(e Event) bool { return slices.Contains(types, e.Type) }
}

// Bind gives the id a local address. Port 0 takes a free one, which LocalAddr then tells. An
// address other than the unspecified one ties the id to its device.
func (id *ID) Bind(addr netip.AddrPort) error {
	addr = unmap(addr)
	return id.call("bind", func() error { return failure("bind", addr, id.bind(addr)) }, idle)
}

func (id *ID) bind(addr netip.AddrPort) error {
	ip := addr.Addr()
	needsTwin := false
	switch {
	case !addr.IsValid():
		return errors.New("the address is the zero value; for any address use 0.0.0.0 or ::")
	case ip.Is6() && ip.IsUnspecified():
		needsTwin = !id.cfg.IPv6Only && id.cfg.PortSpace == TCP && id.manager.hasIWARP()
		if err := id.drv.SetOption(driver.OptionIPv6Only, flag(id.cfg.IPv6Only || needsTwin)); err != nil {
			return err
		}
	}
	route, err := id.drv.Bind(addr)
	if err != nil {
		return id.manager.explainBind(addr, err)
	}
	if ip.IsLoopback() && route.Device == "" {
		// The kernel has taken it as any address, and a listener would let the whole network in.
		why := hinted(syscall.EADDRNOTAVAIL, fmt.Sprintf("no RDMA device has the address %v; %s", ip, id.manager.whatToUse()))
		return id.fail("bind", failure("bind", addr, why))
	}
	if needsTwin {
		if err := id.bindIPv4Too(route.Local.Port()); err != nil {
			return id.fail("bind", failure("bind", addr, id.manager.explainBind(addr, err)))
		}
	}
	route.Remote = netip.AddrPort{} // the kernel gives the unspecified address
	id.mu.Lock()
	id.phase, id.route = bound, zoned(route, ip.Zone())
	id.mu.Unlock()
	if err := id.takeDevice(); err != nil {
		return id.fail("bind", err)
	}
	return nil
}

// ResolveAddr finds the device that leads to dest, which Device then returns. The source may be
// the zero value; any other is bound first.
func (id *ID) ResolveAddr(ctx context.Context, source, dest netip.AddrPort) error {
	_, err := id.await(ctx, opResolve, func() error { return id.resolveAddr(source, dest) }, is(AddrResolved))
	return err
}

// StartResolveAddr is ResolveAddr in the event style. It ends in AddrResolved or AddrError.
func (id *ID) StartResolveAddr(source, dest netip.AddrPort) error {
	return id.start(opResolve, func() error { return id.resolveAddr(source, dest) })
}

func (id *ID) resolveAddr(source, dest netip.AddrPort) error {
	source, dest = unmap(source), unmap(dest)
	return id.call(opResolve, func() error {
		local := id.LocalAddr()
		if !local.IsValid() && !source.IsValid() && needsZone(dest.Addr()) && id.manager.hasIWARP() {
			source = linkLocalSource(dest.Addr().Zone())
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
			if err := id.bind(source); err != nil {
				return failure("bind", source, err)
			}
		}
		id.mu.Lock()
		id.route.Remote = dest
		id.mu.Unlock()
		if err := id.advance(resolvingAddr, func() error { return id.drv.ResolveAddr(dest, id.cfg.ResolveTimeout) }); err != nil {
			return id.fail(opResolve, id.manager.explainResolve(dest.Addr(), err))
		}
		return nil
	}, idle, bound)
}

// ResolveRoute finds the path to the resolved address. The id can then connect.
func (id *ID) ResolveRoute(ctx context.Context) error {
	_, err := id.await(ctx, opResolve, id.resolveRoute, is(RouteResolved))
	return err
}

// StartResolveRoute is ResolveRoute in the event style. It ends in RouteResolved or RouteError.
func (id *ID) StartResolveRoute() error { return id.start(opResolve, id.resolveRoute) }

func (id *ID) resolveRoute() error {
	return id.call(opResolve, func() error {
		if err := id.advance(resolvingRoute, func() error { return id.drv.ResolveRoute(id.cfg.ResolveTimeout) }); err != nil {
			return id.fail(opResolve, id.explainRoute(err))
		}
		return nil
	}, addrResolved)
}
