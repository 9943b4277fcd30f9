package doctor

import (
	"cmp"
	"context"
	"net/netip"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	checkCM = "cm"
	// connectLimit outlasts the resolution of an address and of a route, at 2 s each.
	connectLimit = 5 * time.Second
	cmUnusable   = "packages cm, rsocket and endpoint will not work: %s"
)

// connectionManager connects the port to itself. A part that is not installed or set up is a
// warning, since many programs need none of it. A connection that then cannot be made is a failure.
func (e *exam) connectionManager(ctx context.Context, dev *sideway.Device, link sideway.LinkLayer) {
	cfg := cm.Config{Device: dev}
	probe, err := cfg.NewID()
	if err != nil {
		fix := "install librdmacm1 (Debian, Ubuntu) or librdmacm (RHEL, Fedora), run `modprobe rdma_ucm`, and give this user /dev/infiniband/rdma_cm"
		if isSoft(e.device) {
			fix = "see the check of processes"
		}
		e.add(Warn, checkCM, fix, cmUnusable, reason(err))
		return
	}
	defer probe.Close()

	addr, err := cm.PortAddr(dev, e.port)
	switch {
	case errors.Is(err, syscall.EADDRNOTAVAIL) && link == sideway.InfiniBand:
		e.add(Warn, checkCM, "run `modprobe ib_ipoib`, then `ip address add ADDRESS/PREFIX dev ib0` and `ip link set ib0 up`, with the port's own interface for ib0",
			cmUnusable, "the port has no IPoIB address in this network namespace")
		return
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		e.add(Warn, checkCM, enterNamespace, cmUnusable, "the port has no address in this network namespace")
		return
	case err != nil:
		e.add(Warn, checkCM, readDmesg, cmUnusable, reason(err))
		return
	}
	listener, err := cfg.Listen(ctx, netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		e.add(Warn, checkCM, "give the port's interface an address, and check that `ip address` lists it", cmUnusable, reason(err))
		return
	}
	defer listener.Close()

	cfg.Source = addr.String()
	switch err := connectToItself(ctx, cfg, listener); {
	case err == nil:
		e.ok(checkCM, "connected to itself at %v", addr)
	case ctx.Err() != nil:
	case lacksMemory(err):
		e.add(Fail, checkCM, raiseMemlock, "a connection to itself at %v failed: %s", addr, reason(err))
	case errors.Is(err, context.DeadlineExceeded):
		e.add(Fail, checkCM, e.fixForSilence(link), "a connection to itself at %v got no answer in %v", addr, connectLimit)
	default:
		e.add(Fail, checkCM, e.fixForSilence(link), "a connection to itself at %v failed: %s", addr, reason(err))
	}
}

func connectToItself(ctx context.Context, cfg cm.Config, listener *cm.Listener) error {
	ctx, cancel := context.WithTimeout(ctx, connectLimit)
	defer cancel()
	var server *cm.ID
	accepted := make(chan error, 1)
	go func() {
		var err error
		server, err = listener.Next(ctx)
		if err == nil {
			err = server.Accept(ctx, cm.Params{})
		}
		if err != nil {
			_ = server.Close() // which tells the client why
		}
		accepted <- err
	}()
	client, err := cfg.Dial(ctx, listener.Addr().String(), cm.Params{})
	if err != nil {
		cancel()
	}
	refused := <-accepted
	if errors.Is(refused, context.Canceled) {
		refused = nil // the client's error is the cause
	}
	return cmp.Or(refused, err, client.Close(), server.Close())
}

// fixForSilence is for a port that moves data, but whose connection messages do not arrive.
func (e *exam) fixForSilence(link sideway.LinkLayer) string {
	parent := softRoCEParent(e.device)
	switch {
	case parent != "":
		return "Soft-RoCE makes no connection once its interface has been down: stop the programs that use it, then run `rdma link delete " +
			e.device + "` and `rdma link add " + e.device + " type rxe netdev " + parent + "`"
	case link == sideway.InfiniBand:
		return "check with `sminfo` that a subnet manager answers, and that the IPoIB interface is up"
	}
	return "check that `ip route get` for the address stays on this machine, and " + readDmesg
}
