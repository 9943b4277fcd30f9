package doctor

import (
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
	checkPort      = "port"
	raiseMemlock   = "`ulimit -l unlimited` in a shell (see memlock in /etc/security/limits.conf), LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 for a container"
	enterNamespace = "run in the network namespace that has the port's interface (for a container, --network host), or move in a macvlan or a virtual function of it and give that an address"
	readDmesg      = "read the driver's messages in dmesg"
)

// examineDevice reports whether data went through one of the device's ports.
func (e *exam) examineDevice(ctx context.Context) (works bool) {
	dev, err := sideway.Open(e.device)
	if err != nil {
		e.add(Fail, "open", readDmesg+", and check that the provider's version fits the kernel", "%s", reason(err))
		return false
	}
	defer dev.Close()
	if isSoft(e.device) {
		e.sharing(dev)
	} else {
		e.lockedMemory(dev)
	}
	return e.ports(ctx, dev)
}

func (e *exam) ports(ctx context.Context, dev *sideway.Device) (works bool) {
	for i := range dev.Attributes().Ports {
		e.port = i + 1
		works = e.examinePort(ctx, dev) || works
	}
	e.port = 0
	if works {
		e.excusePorts(func(f Finding) bool { return f.Device == e.device })
	}
	return works
}

// examinePort reports whether data went through the port.
func (e *exam) examinePort(ctx context.Context, dev *sideway.Device) (works bool) {
	port, usable := e.usablePort(dev)
	if !usable || ctx.Err() != nil {
		return false
	}
	if lacksRC(dev) {
		works = e.transfer(ctx, dev, port, qpstate.UD)
		e.add(Warn, "rc", "use UD queue pairs, set up by package connecter",
			"the device has no RC queue pairs, so packages rsocket and endpoint will not work")
		return works
	}
	if !e.transfer(ctx, dev, port, qpstate.RC) {
		return false
	}
	if _, err := perf.DefaultPath(dev); err != nil { // the transfer has made a CQ, so the setting is at fault
		e.add(Fail, checkDirect, "set "+sideway.DirectEnv+" to 1 or 0, or unset it", "%s", reason(err))
		return true
	}
	e.connectionManager(ctx, dev, port.LinkLayer)
	e.directPath(ctx, dev)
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

// sharing tells whether the software device reaches other processes.
func (e *exam) sharing(dev *sideway.Device) {
	why := dev.Attributes().Isolation
	if why != "" {
		e.add(Warn, "processes", "in every process, set SIDEWAY_SOFT_DIR to the same short path, of a folder of yours with mode 0700", "it cannot reach other processes: %s", why)
	} else {
		e.ok("processes", "it reaches this user's other processes")
	}
}

func (e *exam) usablePort(dev *sideway.Device) (port sideway.PortAttributes, usable bool) {
	port, err := dev.QueryPort(e.port)
	if err != nil {
		e.add(Fail, checkPort, readDmesg, "%s", reason(err))
		return port, false
	}
	var source gid.Entry
	table, err := dev.QueryGIDs(e.port)
	if err == nil {
		source, err = table.Select()
	}
	netdev := source.Netdev
	if netdev == "" {
		netdev = "INTERFACE"
	}
	if port.State != sideway.PortActive {
		fix := "check the cable and the switch, and run `ip link set " + netdev + " up`; `rdma link` names the interface"
		if port.LinkLayer == sideway.InfiniBand {
			fix = "check the cable and the switch"
			if port.State != sideway.PortDown {
				fix = "start a subnet manager on the fabric, such as opensm"
			}
		}
		e.add(Fail, checkPort, fix, "port %d is %v", e.port, port.State)
		return port, false
	}
	e.ok(checkPort, "port %d is %v, %v, MTU %v", e.port, port.State, port.LinkLayer, port.ActiveMTU)

	addAddress := "give the port's interface an address in this network namespace: `ip address add ADDRESS/PREFIX dev " + netdev + "`"
	switch {
	case errors.Is(err, gid.ErrNotFound):
		e.add(Fail, "gid", addAddress, "port %d has no GID", e.port)
	case err != nil:
		e.add(Fail, "gid", readDmesg, "%s", reason(err))
	case source.Type != gid.IB && inOtherNamespace(dev, e.port):
		e.add(Warn, "gid", enterNamespace, "the port's addresses are on an interface in another network namespace: %v", source)
	case source.Type != gid.IB && source.GID.IsLinkLocal():
		e.add(Warn, "gid", addAddress, "only a link-local one, which reaches no IPv4 peer and crosses no router: %v", source)
	case source.Type == gid.RoCEv1:
		e.add(Warn, "gid", "turn on RoCE v2 in the NIC's settings", "only RoCE v1, which crosses no router: %v", source)
	default:
		e.ok("gid", "%v", source)
	}
	return port, err == nil
}

func inOtherNamespace(dev *sideway.Device, port uint8) bool {
	_, err := cm.PortAddr(dev, port)
	return errors.Is(err, syscall.EADDRNOTAVAIL)
}

// transfer moves verified messages, and waits for them by interrupt. On RC they take more than one packet.
func (e *exam) transfer(ctx context.Context, dev *sideway.Device, port sideway.PortAttributes, transport qpstate.Transport) bool {
	size, ops, what := 4097, []perf.Operation{perf.Send, perf.Write, perf.Read}, "send, write and read"
	if transport == qpstate.UD {
		size, ops, what = port.ActiveMTU.Bytes(), ops[:1], "UD send"
	}
	side := perf.Side{Device: dev, Options: sideway.ConnectOptions{Port: e.port}, Events: true, Direct: new(false)}
	for _, op := range ops {
		plan := perf.NewPlan()
		plan.Test.Operation, plan.Transport, plan.Sizes = op, transport, []int{size}
		plan.Iterations, plan.TxDepth, plan.RxDepth = 4, 4, 32
		plan.SignalEvery = 1 // EFA takes no unsignaled send
		if err := side.Loopback(ctx, plan); err != nil {
			e.add(Fail, "transfer", fixForTransfer(err, port.LinkLayer), "a %s from port %d to itself failed: %s", op, e.port, reason(err))
			return false
		}
	}
	e.ok("transfer", "%s of %d bytes from port %d to itself, verified", what, size, e.port)
	return true
}

func lacksMemory(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}

// fixForTransfer speaks of the network only if a packet was sent and got no answer.
func fixForTransfer(err error, link sideway.LinkLayer) string {
	var failed *sideway.CompletionError
	unanswered := errors.As(err, &failed) && failed.Status == sideway.StatusRetryExceeded
	switch {
	case lacksMemory(err):
		return raiseMemlock
	case unanswered && link == sideway.InfiniBand:
		return "check that the subnet manager has made the port a full member of a partition, and " + readDmesg
	case unanswered:
		return "let UDP port 4791 through the firewall, check the interface's address, and " + readDmesg
	}
	return readDmesg
}
