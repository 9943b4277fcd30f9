package doctor

import (
	"context"
	"net/netip"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/sideway/internal/perf"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	checkPort    = "port"
	raiseMemlock = "`ulimit -l unlimited` in a shell (see memlock in /etc/security/limits.conf), LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 for a container"
	readDmesg    = "read the driver's messages in dmesg"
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
		if source, ok := e.usablePort(dev); ok && ctx.Err() == nil && e.transfer(ctx, dev) {
			works = true
			e.connectionManager(ctx, dev, source)
		}
	}
	if e.port = 0; works {
		e.excusePorts(func(f Finding) bool { return f.Device == e.device })
	}
	return works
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

func (e *exam) usablePort(dev *sideway.Device) (source gid.Entry, ok bool) {
	port, err := dev.QueryPort(e.port)
	if err != nil {
		e.add(Fail, checkPort, readDmesg, "%s", reason(err))
		return source, false
	}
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
		return source, false
	}
	e.ok(checkPort, "port %d is %v, %v, MTU %v", e.port, port.State, port.LinkLayer, port.ActiveMTU)

	addAddress := "give the port's interface an address in this network namespace: `ip address add ADDRESS/PREFIX dev " + netdev + "`"
	switch {
	case errors.Is(err, gid.ErrNotFound):
		e.add(Fail, "gid", addAddress, "port %d has no GID", e.port)
	case err != nil:
		e.add(Fail, "gid", readDmesg, "%s", reason(err))
	case source.Type != gid.IB && source.GID.IsLinkLocal():
		e.add(Warn, "gid", addAddress, "only a link-local one, which reaches no IPv4 peer and crosses no router: %v", source)
	case source.Type == gid.RoCEv1:
		e.add(Warn, "gid", "turn on RoCE v2 in the NIC's settings", "only RoCE v1, which crosses no router: %v", source)
	default:
		e.ok("gid", "%v", source)
	}
	return source, err == nil
}

// transfer moves verified messages of more than one packet, and waits for them by interrupt.
func (e *exam) transfer(ctx context.Context, dev *sideway.Device) bool {
	const size = 4097
	side := perf.Side{Device: dev, Options: sideway.ConnectOptions{Port: e.port}, Events: true}
	for _, op := range []perf.Operation{perf.Send, perf.Write, perf.Read} {
		plan := perf.NewPlan()
		plan.Test.Operation, plan.Sizes, plan.Iterations, plan.TxDepth, plan.RxDepth = op, []int{size}, 4, 4, 32
		if err := side.Loopback(ctx, plan); err != nil {
			fix := "let UDP port 4791 through the firewall on RoCE, check the interface's address, and " + readDmesg
			if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
				fix = raiseMemlock
			}
			e.add(Fail, "transfer", fix, "a %s from port %d to itself failed: %s", op, e.port, reason(err))
			return false
		}
	}
	e.ok("transfer", "send, write and read of %d bytes from port %d to itself, verified", size, e.port)
	return true
}

// connectionManager binds an address, which needs librdmacm and the kernel's half of it.
func (e *exam) connectionManager(ctx context.Context, dev *sideway.Device, source gid.Entry) {
	address := ":0"
	if source.Type != gid.IB && !source.GID.IsLinkLocal() {
		address = netip.AddrPortFrom(source.GID.Addr(), 0).String()
	}
	listener, err := cm.Config{Device: dev}.Listen(ctx, address)
	if err != nil {
		fix := "install librdmacm1 (Debian, Ubuntu) or librdmacm (RHEL, Fedora), run `modprobe rdma_ucm`, and give this user /dev/infiniband/rdma_cm"
		if isSoft(e.device) {
			fix = "see the check of processes"
		}
		e.add(Warn, "cm", fix, "packages cm, rsocket and endpoint will not work: %s", reason(err))
		return
	}
	defer listener.Close()
	e.ok("cm", "the connection manager can listen")
}
