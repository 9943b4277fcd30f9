package transfer

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/sideway"
)

// Region is memory that is registered with all the NICs of an agent.
type Region struct {
	agent     *Agent
	id        id
	mrs       []*sideway.MR // by NIC
	preferred atomic.Uint64 // a nicSet
	isDMABuf  bool

	// inUse is held for reading by each local transfer that names the region.
	inUse  sync.RWMutex
	closed bool
}

// Register pins p, and registers it with every NIC. Peers get the rights sideway.RemoteRead and
// sideway.RemoteWrite, if access has them. A Read into the region needs sideway.LocalWrite, which
// RemoteWrite implies; without those two, p may be read-only.
//
// If p lies on one NUMA node, the NICs of that node are preferred.
func (a *Agent) Register(p []byte, access sideway.Access) (*Region, error) {
	return a.register(func(pd *sideway.PD) (*sideway.MR, error) { return pd.RegisterMR(p, access) })
}

// RegisterUncheckedDMABuf is Register for a range of a dma-buf, such as GPU memory, on the terms of
// sideway.PD.RegisterUncheckedDMABuf. Name the NICs beside the GPU with Region.Prefer. If the agent
// has an iWARP NIC, a Read into the region needs sideway.RemoteWrite.
func (a *Agent) RegisterUncheckedDMABuf(buf sideway.DMABuf, access sideway.Access) (*Region, error) {
	r, err := a.register(func(pd *sideway.PD) (*sideway.MR, error) { return pd.RegisterUncheckedDMABuf(buf, access) })
	if err == nil {
		r.isDMABuf = true
	}
	return r, err
}

// checkReadTarget says why a Read cannot land in the region, or returns nil.
func (r *Region) checkReadTarget() error {
	access := r.mrs[0].Access()
	if access&sideway.LocalWrite == 0 {
		return fmt.Errorf("%w: the local region cannot be read into; register it with sideway.LocalWrite", ErrBadBlock)
	}
	// iWARP delivers the data of a read as a remote write. Other memory is registered with that
	// right for the length of each read, but a dma-buf cannot be registered again.
	if r.isDMABuf && access&sideway.RemoteWrite == 0 && slices.ContainsFunc(r.agent.nics, (*nic).isIWARP) {
		return fmt.Errorf("%w: %w: on iWARP a dma-buf is read into only if it is registered with sideway.RemoteWrite",
			ErrBadBlock, errors.ErrUnsupported)
	}
	return nil
}

// RegisterUnchecked is RegisterUncheckedDMABuf for GPU memory that the kernel knows by its address.
func (a *Agent) RegisterUnchecked(addr unsafe.Pointer, size int, access sideway.Access) (*Region, error) {
	return a.register(func(pd *sideway.PD) (*sideway.MR, error) { return pd.RegisterUncheckedMR(addr, size, access) })
}

// register registers memory with all NICs at the same time, since a large region takes each of them seconds.
func (a *Agent) register(with func(*sideway.PD) (*sideway.MR, error)) (*Region, error) {
	r := &Region{agent: a, id: newID(), mrs: make([]*sideway.MR, len(a.nics))}
	errs := make([]error, len(a.nics))
	var registering sync.WaitGroup
	for i, n := range a.nics {
		registering.Go(func() { r.mrs[i], errs[i] = with(n.pd) })
	}
	registering.Wait()
	for i, err := range errs {
		if err != nil {
			return nil, errors.Join(fmt.Errorf("transfer: register with %s, one of %d NICs: %w", a.nics[i].name, len(a.nics), err), r.Close())
		}
	}
	node := -1
	if r.Bytes() != nil && r.mrs[0].Access()&sideway.OnDemand == 0 {
		node = numaNodeOf(r.Bytes())
	}
	r.preferred.Store(uint64(a.nicsWhere(func(n *nic) bool { return node >= 0 && n.numaNode == node })))
	if err := a.ifOpen(func() { a.regions[r.id] = r }); err != nil {
		return nil, errors.Join(fmt.Errorf("transfer: register: %w", err), r.Close())
	}
	return r, nil
}

// Bytes returns the memory, or nil for an unchecked region.
func (r *Region) Bytes() []byte { return r.mrs[0].Bytes() }

// Len returns the size of the region in bytes.
func (r *Region) Len() int { return r.mrs[0].Len() }

// Descriptor returns the name by which peers read and write the region.
func (r *Region) Descriptor() Descriptor { return Descriptor{r.agent.id, r.id, r.Len()} }

// Prefer names the devices that are nearest to the memory. The others carry it only while none of
// these has a path. With no name, all are used. Call it before the descriptor is sent to peers.
func (r *Region) Prefer(devices ...string) error {
	var known []string
	for _, n := range r.agent.nics {
		known = append(known, n.name)
	}
	for _, name := range devices {
		if !slices.Contains(known, name) {
			return fmt.Errorf("transfer: cannot prefer %q, for the agent's devices are %v", name, known)
		}
	}
	r.preferred.Store(uint64(r.agent.nicsWhere(func(n *nic) bool { return slices.Contains(devices, n.name) })))
	return nil
}

// acquire keeps the region open until the caller unlocks inUse. It reports false once Close has begun.
func (r *Region) acquire() bool {
	if !r.inUse.TryRLock() {
		return false
	}
	closed := r.closed
	if closed {
		r.inUse.RUnlock()
	}
	return !closed
}

// Close waits for this agent's transfers that name the region, tells the peers that have used it,
// and deregisters it. Their transfers fail with ErrNoRegion from then on. A peer that does not
// answer within Config.Timeout is disconnected. A second Close does nothing.
func (r *Region) Close() (err error) {
	r.inUse.Lock()
	defer r.inUse.Unlock()
	if r.closed {
		return nil
	}
	r.closed = true
	r.agent.revoke(r)
	for _, mr := range r.mrs {
		if mr != nil {
			err = errors.Join(err, mr.Close())
		}
	}
	return err
}
