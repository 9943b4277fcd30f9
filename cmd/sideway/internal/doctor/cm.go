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
	cmCheck = "cm"
	// connectLimit is longer than the resolution of an address and of a route, which may take 2 s each.
	connectLimit = 5 * time.Second
	cmUnusable   = "packages cm, rsocket and endpoint will not work: %s"
)

// checkCMAddress returns the port's address for the connection manager. If that is not installed, or
// the port has no address, it records a finding with the given status.
func (c *checker) checkCMAddress(dev *sideway.Device, status Status) (addr netip.Addr, usable bool) {
	id, err := cm.Config{Device: dev}.NewID()
	if err != nil {
		fix := "install librdmacm1 (Debian, Ubuntu) or librdmacm (RHEL, Fedora), run `modprobe rdma_ucm`, and give this user /dev/infiniband/rdma_cm"
		if isSoft(c.device) {
			fix = "see the check of processes"
		}
		c.add(status, cmCheck, fix, cmUnusable, reason(err))
		return addr, false
	}
	defer id.Close()

	addr, err = cm.PortAddr(dev, c.port)
	noAddress := errors.Is(err, syscall.EADDRNOTAVAIL)
	switch {
	case noAddress && dev.Transport() == sideway.TransportInfiniBand:
		c.add(status, cmCheck, "run `modprobe ib_ipoib`, then `ip address add ADDRESS/PREFIX dev ib0` and `ip link set ib0 up`, with the port's own interface for ib0",
			cmUnusable, "the port has no IPoIB address in this network namespace")
	case noAddress && isIWARP(dev):
		c.add(status, cmCheck, c.fixForNoAddress(dev)+"; or "+enterNamespace, cmUnusable, "the port has no address in this network namespace")
	case noAddress:
		c.add(status, cmCheck, enterNamespace, cmUnusable, "the port has no address in this network namespace")
	case err != nil:
		c.add(status, cmCheck, readDmesg, cmUnusable, reason(err))
	}
	return addr, err == nil
}

// checkConnection connects the port to itself through the connection manager. If that is not set up,
// it only warns, since many programs do without it. If it is set up and does not connect, the check fails.
func (c *checker) checkConnection(ctx context.Context, dev *sideway.Device) {
	addr, usable := c.checkCMAddress(dev, Warn)
	if !usable {
		return
	}
	cfg := cm.Config{Device: dev}
	listener, err := cfg.Listen(ctx, netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		c.add(Warn, cmCheck, "give the port's interface an address, and check that `ip address` lists it", cmUnusable, reason(err))
		return
	}
	defer listener.Close()

	cfg.Source = addr.String()
	err = connectToItself(ctx, cfg, listener)
	switch {
	case err == nil:
		c.ok(cmCheck, "connected to itself at %v", addr)
	case ctx.Err() != nil: // the user has interrupted us
	case lacksMemory(err):
		c.add(Fail, cmCheck, raiseMemlock, "a connection to itself at %v failed: %s", addr, reason(err))
	case errors.Is(err, context.DeadlineExceeded):
		c.add(Fail, cmCheck, c.fixForConnection(dev), "a connection to itself at %v got no answer in %v", addr, connectLimit)
	default:
		c.add(Fail, cmCheck, c.fixForConnection(dev), "a connection to itself at %v failed: %s", addr, reason(err))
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
	acceptErr := <-accepted
	if errors.Is(acceptErr, context.Canceled) {
		acceptErr = nil // the client's error is the cause
	}
	return cmp.Or(acceptErr, err, client.Close(), server.Close())
}

// fixForConnection is the fix for a port that moves data, but makes no connection.
func (c *checker) fixForConnection(dev *sideway.Device) string {
	parent := softRoCEParent(c.device)
	switch {
	case isIWARP(dev):
		return fixForIWARP
	case parent != "":
		return "Soft-RoCE makes no connection once its interface has been down: stop the programs that use it, then run `rdma link delete " +
			c.device + "` and `rdma link add " + c.device + " type rxe netdev " + parent + "`"
	case dev.Transport() == sideway.TransportInfiniBand:
		return "check with `sminfo` that a subnet manager answers, and that the IPoIB interface is up"
	}
	return "check that `ip route get` for the address stays on this machine, and " + readDmesg
}
