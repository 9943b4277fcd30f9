package doctor

import (
	"cmp"
	"context"
	stderrors "errors"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/sideway/internal/perf"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	portCheck      = "port"
	raiseMemlock   = "`ulimit -l unlimited` in a shell (see memlock in /etc/security/limits.conf), LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 for a container"
	enterNamespace = "run in the network namespace that has the port's interface (for a container, --network host), or move in a macvlan or a virtual function of it and give that an address"
	readDmesg      = "read the driver's messages in dmesg"
)

// checkDevice checks the device c.device, and reports whether data went through one of its ports.
func (c *checker) checkDevice(ctx context.Context) (works bool) {
	dev, err := sideway.Open(c.device)
	if err != nil {
		c.add(Fail, "open", readDmesg+", and check that the provider's version fits the kernel", "%s", reason(err))
		return false
	}
	defer dev.Close()
	if isSoft(c.device) {
		c.checkIsolation(dev)
	} else {
		c.checkLockedMemory(dev)
	}
	return c.checkPorts(ctx, dev)
}

func (c *checker) checkPorts(ctx context.Context, dev *sideway.Device) (works bool) {
	for i := range dev.Attributes().Ports {
		c.port = i + 1
		works = c.checkPort(ctx, dev) || works
	}
	c.port = 0
	if works {
		c.downgradeDeadPorts(func(f Finding) bool { return f.Device == c.device })
	}
	return works
}

// checkPort checks the port c.port, and reports whether data went through it.
func (c *checker) checkPort(ctx context.Context, dev *sideway.Device) (works bool) {
	port, err := dev.QueryPort(c.port)
	if err != nil {
		c.add(Fail, portCheck, readDmesg, "%s", reason(err))
		return false
	}
	if !c.checkPortState(dev, port) || !c.checkAddress(dev) || ctx.Err() != nil {
		return false
	}
	if lacksRC(dev) {
		works = c.checkTransfer(ctx, dev, port, qpstate.UD)
		c.add(Warn, "rc", "use UD queue pairs, set up by package connecter",
			"the device has no RC queue pairs, so packages rsocket and endpoint will not work")
		return works
	}
	if !c.checkTransfer(ctx, dev, port, qpstate.RC) {
		return false
	}
	if _, err := perf.DefaultPath(dev); err != nil { // the transfer has made a CQ, so the setting is at fault
		c.add(Fail, directCheck, "set "+sideway.DirectEnv+" to 1 or 0, or unset it", "%s", reason(err))
		return true
	}
	c.checkConnection(ctx, dev)
	c.checkDirectPath(ctx, dev)
	return true
}

// lacksRC reports whether the device refuses an RC queue pair as unsupported, as EFA does. Any other
// failure is left for the transfer to report.
func lacksRC(dev *sideway.Device) bool {
	cq, err := dev.CQBuilder().Direct(false).Build()
	if err != nil {
		return false
	}
	defer cq.Close()
	pd, err := dev.AllocPD()
	if err != nil {
		return false
	}
	defer pd.Close()
	_, err = pd.QPBuilder().SendCQ(cq).RecvCQ(cq).BuildRC()
	return errors.Is(err, stderrors.ErrUnsupported)
}

// checkIsolation checks that the software device reaches other processes.
func (c *checker) checkIsolation(dev *sideway.Device) {
	why := dev.Attributes().Isolation
	if why != "" {
		c.add(Warn, "processes", "in every process, set SIDEWAY_SOFT_DIR to the same short path, of a folder of yours with mode 0700", "it cannot reach other processes: %s", why)
	} else {
		c.ok("processes", "it reaches this user's other processes")
	}
}

// checkPortState reports whether the port is active.
func (c *checker) checkPortState(dev *sideway.Device, port sideway.PortAttributes) bool {
	var fix string
	switch {
	case port.State == sideway.PortActive:
		c.ok(portCheck, "port %d is %v, %v, MTU %v", c.port, port.State, linkName(dev, port), port.ActiveMTU)
		return true
	case port.LinkLayer != sideway.InfiniBand:
		fix = "check the cable and the switch, and run `ip link set " + c.interfaceName(dev) + " up`; `rdma link` names the interface"
	case port.State == sideway.PortDown:
		fix = "check the cable and the switch"
	default:
		fix = "start a subnet manager on the fabric, such as opensm"
	}
	c.add(Fail, portCheck, fix, "port %d is %v", c.port, port.State)
	return false
}

func linkName(dev *sideway.Device, port sideway.PortAttributes) string {
	if isIWARP(dev) {
		return "iWARP on " + port.LinkLayer.String()
	}
	return port.LinkLayer.String()
}

// sourceGID returns the entry that the library would send from.
func (c *checker) sourceGID(dev *sideway.Device) (gid.Entry, error) {
	table, err := dev.QueryGIDs(c.port)
	if err != nil {
		return gid.Entry{}, err
	}
	return table.Select()
}

// interfaceName returns the port's network interface for use in a fix, or a placeholder.
func (c *checker) interfaceName(dev *sideway.Device) string {
	source, _ := c.sourceGID(dev) // without one, the name is not known
	return cmp.Or(InterfaceOf(dev, source), "INTERFACE")
}

func (c *checker) fixForNoAddress(dev *sideway.Device) string {
	return "give the port's interface an address in this network namespace: `ip address add ADDRESS/PREFIX dev " + c.interfaceName(dev) + "`"
}

// checkAddress reports whether the port has an address to send from.
func (c *checker) checkAddress(dev *sideway.Device) bool {
	if isIWARP(dev) {
		// Its GIDs hold no address, and nothing works without the connection manager.
		addr, usable := c.checkCMAddress(dev, Fail)
		if addr.Is6() && addr.IsLinkLocalUnicast() {
			c.add(Warn, "address", c.fixForNoAddress(dev), "only a link-local one, which crosses no router and which Soft-iWARP cannot connect from: %v", addr)
		}
		return usable
	}
	source, err := c.sourceGID(dev)
	switch {
	case errors.Is(err, gid.ErrNotFound):
		c.add(Fail, "gid", c.fixForNoAddress(dev), "port %d has no GID", c.port)
	case err != nil:
		c.add(Fail, "gid", readDmesg, "%s", reason(err))
	case source.Type != gid.IB && inOtherNamespace(dev, c.port):
		c.add(Warn, "gid", enterNamespace, "the port's addresses are on an interface in another network namespace: %v", source)
	case source.Type != gid.IB && source.GID.IsLinkLocal():
		c.add(Warn, "gid", c.fixForNoAddress(dev), "only a link-local one, which reaches no IPv4 peer and crosses no router: %v", source)
	case source.Type == gid.RoCEv1:
		c.add(Warn, "gid", "turn on RoCE v2 in the NIC's settings", "only RoCE v1, which crosses no router: %v", source)
	default:
		c.ok("gid", "%v", source)
	}
	return err == nil
}

func inOtherNamespace(dev *sideway.Device, port uint8) bool {
	_, err := cm.PortAddr(dev, port)
	return errors.Is(err, syscall.EADDRNOTAVAIL)
}

// checkTransfer moves verified messages from the port to itself, and reports whether that worked. It waits
// for completion events, to test the interrupts too. On RC each message takes more than one packet.
func (c *checker) checkTransfer(ctx context.Context, dev *sideway.Device, port sideway.PortAttributes, transport qpstate.Transport) bool {
	size := 4097
	ops := []perf.Operation{perf.Send, perf.Write, perf.Read}
	what := "send, write and read"
	if transport == qpstate.UD {
		size = port.ActiveMTU.Bytes()
		ops = ops[:1]
		what = "UD send"
	}
	side := perf.Side{Device: dev, Options: sideway.ConnectOptions{Port: c.port}, Events: true, Direct: new(false)}
	for _, op := range ops {
		plan := perf.NewPlan()
		plan.Test.Operation = op
		plan.Transport = transport
		plan.Sizes = []int{size}
		plan.Iterations = 4
		plan.TxDepth = 4
		plan.RxDepth = 32
		plan.SignalEvery = 1 // EFA takes no unsignaled send
		if err := side.Loopback(ctx, plan); err != nil {
			c.add(Fail, "transfer", fixForTransfer(err, dev.Transport()), "a %s from port %d to itself failed: %s", op, c.port, reason(err))
			return false
		}
	}
	c.ok("transfer", "%s of %d bytes from port %d to itself, verified", what, size, c.port)
	return true
}

func lacksMemory(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}

// fixForTransfer points to the network only if something was sent and did not get through.
func fixForTransfer(err error, transport sideway.Transport) string {
	var failed *sideway.CompletionError
	unanswered := errors.As(err, &failed) && failed.Status == sideway.StatusRetryExceeded
	switch {
	case lacksMemory(err):
		return raiseMemlock
	case transport == sideway.TransportIWARP && (failed != nil || errors.As(err, new(*cm.Error))):
		return fixForIWARP
	case unanswered && transport == sideway.TransportInfiniBand:
		return "check that the subnet manager has made the port a full member of a partition, and " + readDmesg
	case unanswered:
		return "let UDP port 4791 through the firewall, check the interface's address, and " + readDmesg
	}
	return readDmesg
}
