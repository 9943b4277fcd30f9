package soft

// This file holds memory regions, and the scatter lists that name them.
//
// The device touches a region's memory only while it has the region pinned. A pin is an atomic
// count, so copies take no lock. Close adds a large number to the count, which makes new pins
// fail, and then waits for the pins that are left.

import (
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// A key is an index into a table, followed by a random byte. Regions and windows use separate
// ranges of indices.
const (
	keyShift    = 8
	keysPerKind = 1 << 20
)

var (
	regions       table[region]
	regionIndices = indexRange{first: 1, size: keysPerKind - 1}
)

func newKey(index uint32) uint32 { return index<<keyShift | rand.N[uint32](1<<keyShift) }

// extent is the memory that a key reaches, the address at which it starts, and the rights to it.
type extent struct {
	memory []byte
	base   uint64
	access qpstate.Access
}

// slice returns the n bytes at addr, if they lie within the extent and it has the rights needed.
func (e *extent) slice(addr, n uint64, need qpstate.Access) ([]byte, bool) {
	offset := addr - e.base
	size := uint64(len(e.memory))
	if offset > size || n > size-offset || e.access&need != need {
		return nil, false
	}
	return e.memory[offset:][:n], true
}

// closing is added to the pins of a region by Close.
const closing = 1 << 30

type region struct {
	object
	extent
	pd  *pd
	key uint32

	// mu guards windows. It is taken after the lock of a window.
	mu sync.Mutex
	// windows counts the windows that are bound to the region.
	windows int
	// unpinned wakes Close when the last pin has gone.
	unpinned chan struct{}

	_    cacheLine
	pins atomic.Int32 // copies in progress
	_    cacheLine
}

const (
	remoteRights = qpstate.RemoteWrite | qpstate.RemoteRead | qpstate.RemoteAtomic
	flushRights  = qpstate.FlushGlobal | qpstate.FlushPersistent
	regionRights = qpstate.LocalWrite | remoteRights | flushRights | qpstate.WindowBind | qpstate.RelaxedOrdering
	// writeRights need LocalWrite on the region.
	writeRights = qpstate.RemoteWrite | qpstate.RemoteAtomic
)

func (p *pd) RegisterMR(config driver.MRConfig) (driver.MR, error) {
	d := p.dev
	access := config.Access
	if err := d.beginCall(CallRegisterMR); err != nil {
		return nil, err
	}
	switch {
	case config.DMABuf != nil, access&(qpstate.OnDemand|qpstate.ZeroBased) != 0:
		return nil, syscall.EOPNOTSUPP
	case access&d.nic.refusedRights != 0:
		return nil, d.nic.refusalOfRight
	case config.Len <= 0, uint64(config.Len) > d.limits.MaxMRSize, access&^regionRights != 0,
		access&writeRights != 0 && !access.Has(qpstate.LocalWrite):
		return nil, syscall.EINVAL
	case access&flushRights != 0 && !d.features.FlushAccess,
		access.Has(qpstate.FlushPersistent), // no memory here is persistent
		(config.Start()-uint64(uintptr(config.Addr)))%uint64(os.Getpagesize()) != 0:
		return nil, syscall.EINVAL
	case config.Addr == nil, uintptr(config.Len) > -uintptr(config.Addr):
		return nil, syscall.EFAULT
	}
	memory := unsafe.Slice((*byte)(config.Addr), config.Len)
	if !usable(memory, access.Has(qpstate.LocalWrite)) {
		return nil, syscall.EFAULT
	}
	if config.Start() != uint64(uintptr(config.Addr)) {
		p.hasChosenAddresses.Store(true)
	}
	r := &region{object: p.object, pd: p, extent: extent{memory, config.Start(), access}}
	if !d.mrs.acquireFor(d.limits.MaxMR, func() bool {
		return regions.add(&regionIndices, r, func(index uint32) { r.key = newKey(index) })
	}) {
		return nil, syscall.ENOMEM
	}
	return r, nil
}

func (r *region) Handle() driver.Handle { return driver.Handle(r.key) }
func (r *region) LKey() uint32          { return r.key }
func (r *region) RKey() uint32          { return r.key }

// Close returns once no copy touches the memory.
func (r *region) Close() error {
	if err := r.dev.beginCall(CallClose); err != nil {
		return err
	}
	if r.pd.strict != nil {
		r.releaseBuffers()
	}
	r.mu.Lock()
	if r.windows > 0 && !r.dev.nic.closesUnderWindows {
		r.mu.Unlock()
		return syscall.EINVAL
	}
	regions.remove(r.key >> keyShift)
	r.unpinned = make(chan struct{}, 1)
	inUse := r.pins.Add(closing) != closing
	r.mu.Unlock()
	if inUse {
		<-r.unpinned
	}
	r.dev.mrs.release()
	return nil
}

// pin keeps Close waiting until unpin. It reports false if Close has begun.
func (r *region) pin() bool {
	if r.pins.Add(1) >= closing {
		r.unpin()
		return false
	}
	return true
}

func (r *region) unpin() {
	if r.pins.Add(-1) == closing {
		select {
		case r.unpinned <- struct{}{}:
		default:
		}
	}
}

// region returns the region of the PD that has a key, or nil.
func (p *pd) region(key uint32) *region {
	r := regions.get(key >> keyShift)
	if r != nil && r.key == key && r.pd == p {
		return r
	}
	return nil
}

// pin returns the n bytes at addr, and their region, which the caller must unpin. The region is nil if the
// key does not allow the access.
func (p *pd) pin(key uint32, addr, n uint64, need qpstate.Access) ([]byte, *region) {
	r := p.region(key)
	if r == nil {
		return nil, nil
	}
	memory, ok := r.slice(addr, n, need)
	if !ok || !r.pin() {
		return nil, nil
	}
	return memory, r
}

// scatter is the list of buffers of a work request. The first is kept apart, so that a list of one needs no
// allocation.
type scatter struct {
	total uint64
	count int
	first driver.SGE
	rest  []driver.SGE
}

func (s *scatter) set(list []driver.SGE) {
	s.total = 0
	s.count = len(list)
	for _, sge := range list {
		s.total += uint64(sge.Len)
	}
	if len(list) > 0 {
		s.first = list[0]
	}
	if len(list) > 1 {
		s.rest = append(s.rest[:0], list[1:]...)
	}
}

func (s *scatter) at(i int) *driver.SGE {
	if i == 0 {
		return &s.first
	}
	return &s.rest[i-1]
}

// from returns what is left of the buffer that holds the byte at offset.
func (s *scatter) from(offset uint32) driver.SGE {
	for i := range s.count {
		sge := s.at(i)
		if offset < sge.Len {
			return driver.SGE{Addr: sge.Addr + uint64(offset), Len: sge.Len - offset, LKey: sge.LKey}
		}
		offset -= sge.Len
	}
	return driver.SGE{}
}

// valid reports whether the key of every buffer allows the access.
func (s *scatter) valid(p *pd, need qpstate.Access) bool {
	for i := range s.count {
		sge := s.at(i)
		r := p.region(sge.LKey)
		if r == nil {
			return false
		}
		_, ok := r.slice(sge.Addr, uint64(sge.Len), need)
		if !ok {
			return false
		}
	}
	return true
}

// toRegionAddresses changes the CPU's addresses, which inline data has, into those of the buffers' regions.
func (s *scatter) toRegionAddresses(p *pd) {
	for i := range s.count {
		sge := s.at(i)
		r := p.region(sge.LKey)
		if r != nil {
			sge.Addr += r.base - uint64(uintptr(unsafe.Pointer(&r.memory[0])))
		}
	}
}

// fill copies data into the buffers from offset on, and reports whether it could.
func (s *scatter) fill(p *pd, offset uint32, data []byte) bool {
	return s.transfer(p, offset, data, qpstate.LocalWrite)
}

// gather copies the start of the buffers into data, and reports whether it could.
func (s *scatter) gather(p *pd, data []byte) bool { return s.transfer(p, 0, data, 0) }

// transfer copies into the buffers if need is LocalWrite, and out of them if it is 0.
func (s *scatter) transfer(p *pd, offset uint32, data []byte, need qpstate.Access) bool {
	for len(data) > 0 {
		sge := s.from(offset)
		n := min(uint64(sge.Len), uint64(len(data)))
		memory, r := p.pin(sge.LKey, sge.Addr, n, need)
		if r == nil {
			return false
		}
		if need == 0 {
			copy(data, memory)
		} else {
			p.logWrite(memory)
			copy(memory, data)
			p.logWrite(memory)
		}
		r.unpin()
		data = data[n:]
		offset = offset + uint32(n)
	}
	return true
}
