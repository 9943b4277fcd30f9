package sideway

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// AH is an address handle: the path to a port or multicast group, for UD sends. All its
// methods may be called concurrently.
type AH struct {
	pd     *PD
	handle driver.Handle
	vector uintptr     // the address of its mlx5_wqe_av, on mlx5
	closed atomic.Bool // read by a post under its queue's lock
	addr   ah.Address
	obj    object
}

// Destination is where a UD send goes. A QKey with its top bit set stands for the
// sending QP's own.
type Destination struct {
	AH    *AH
	QPNum qpstate.QPNum
	QKey  qpstate.QKey
}

// MulticastQPNum is the QP number of a Destination that is a multicast group.
const MulticastQPNum qpstate.QPNum = 1<<24 - 1

// CreateAH makes an address handle. An address without a port takes the first active
// one that can use it. On RoCE this may block for a second while the peer's MAC address is found.
func (pd *PD) CreateAH(addr ah.Address) (*AH, error) {
	return pd.createAH(addr, (*Device).resolveAddress)
}

func (pd *PD) createAH(addr ah.Address, resolve func(*Device, ah.Address) (ah.Address, error)) (*AH, error) {
	const op = "create AH"
	if err := pd.object().enter(op); err != nil {
		return nil, err
	}
	defer pd.obj.leave()
	if pd.dev.transport == TransportIWARP {
		return nil, refuse(op, pd.dev.lacks("address handles, since iWARP has only RC queue pairs"))
	}
	addr, err := resolve(pd.dev, addr)
	if err != nil {
		return nil, refuse(op, err)
	}
	drv, err := pd.drv.CreateAH(addr)
	if err != nil {
		return nil, pd.dev.failed(op, err, fmt.Sprint(addr), pd.dev.addressHints(addr))
	}
	handle := &AH{pd: pd, handle: drv.Handle(), vector: addressVectorOf(drv), addr: addr}
	pd.obj.adopt(&handle.obj, kindAH, drv, func() error {
		// Later posts see the mark and refuse the AH, so only those in progress must be waited for.
		handle.closed.Store(true)
		pd.udQueues.waitForPosts()
		err := pd.dev.closeDriver(kindAH, drv)
		handle.closed.Store(err == nil)
		return err
	})
	return handle, nil
}

// usableOn reports whether a send on the queue may use the AH. The caller holds the queue's lock.
func (a *AH) usableOn(q *sendQueue) bool { return a.addr.Port == q.limits.port && !a.closed.Load() }

func (d *Device) resolveAddress(addr ah.Address) (resolved ah.Address, err error) {
	if err := addr.Validate(); err != nil {
		return addr, err
	}
	err = d.withActivePort(addr.Port, func(p *portFacts) (err error) {
		resolved, err = p.resolve(addr)
		return err
	})
	return resolved, err
}

// addressHints returns the likely causes for which the kernel refused an address that had passed our
// checks. The cached port facts may be the reason, so it drops them.
func (d *Device) addressHints(addr ah.Address) hints {
	d.ports.invalidate()
	if !addr.Global {
		return hints{}
	}
	table, err := d.QueryGIDs(addr.Port)
	if err != nil {
		return hints{}
	}
	source, filled := table.Lookup(addr.Port, addr.SourceGIDIndex)
	if !filled {
		gone := fmt.Sprintf("GID slot %d has just been emptied; choose the source again", addr.SourceGIDIndex)
		return hints{syscall.EINVAL: gone, syscall.ENODATA: gone, syscall.ENODEV: gone}
	}
	path := fmt.Sprintf("from %v to %v on interface %q", source.GID.Addr(), addr.DestGID.Addr(), source.Netdev)
	noRoute := "there is no route " + path + "; check `ip route`, or choose a source GID on the peer's network"
	silent := "address resolution timed out " + path + ": the peer does not answer ARP or neighbour discovery; check that it is up and that ping reaches it"
	return hints{
		syscall.ETIMEDOUT:     silent,
		syscall.EHOSTUNREACH:  silent,
		syscall.ENETUNREACH:   noRoute,
		syscall.EADDRNOTAVAIL: noRoute,
		syscall.ENODEV:        noRoute,
	}
}

// Address returns the path, with the port and source GID that were chosen for it.
func (a *AH) Address() ah.Address { return a.addr }

// Raw returns the struct ibv_ah*, on the terms of Device.Raw.
func (a *AH) Raw() (unsafe.Pointer, error) { return a.object().raw() }

// Close waits for posts in progress and frees the handle. Sends that are posted but
// not complete may then fail on some devices, so wait for them first.
func (a *AH) Close() error { return a.object().close() }
