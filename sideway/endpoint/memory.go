package endpoint

// This file registers memory: regions for the caller, and temporary regions and memory windows for single
// operations.
//
// Registering and releasing are slow calls to the kernel. For operations they are jobs of the memory worker,
// a goroutine that makes them one after the other, outside the lock, while the connection goes on. It runs
// only while it has jobs.

import (
	"cmp"
	"math"
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// BufferAccess is the access with which to register memory for operations in a shared PD.
// It gives peers no right.
const BufferAccess = sideway.LocalWrite | sideway.WindowBind

// Alloc returns zeroed, registered memory for the endpoint's operations, which the peer cannot
// reach. The endpoint must be enabled. The region closes with it, or earlier by its own Close.
func (e *Endpoint) Alloc(size int) (*sideway.MR, error) {
	return e.newRegion(func() (*sideway.MR, error) { return e.pd.AllocMR(size, e.bufferAccess()) })
}

// Register is Alloc for the caller's memory, which must be writable.
func (e *Endpoint) Register(p []byte) (*sideway.MR, error) {
	return e.newRegion(func() (*sideway.MR, error) { return e.pd.RegisterMR(p, e.bufferAccess()) })
}

// Export is Register that also opens p to the peer, with sideway.RemoteRead, sideway.RemoteWrite
// or both. With RemoteRead alone p may be read-only, such as a mapped file. Send the peer the
// region's Remote. Closing the region revokes it. To open memory for a short while, Grant is cheaper.
func (e *Endpoint) Export(p []byte, access sideway.Access) (*sideway.MR, error) {
	if access == 0 || access&^(sideway.RemoteRead|sideway.RemoteWrite) != 0 {
		return nil, errors.Errorf("cannot export with access %v; give RemoteRead, RemoteWrite or both", access)
	}
	// Memory that is only read need not be writable, as the kernel wants it to be for WindowBind.
	if access&sideway.RemoteWrite != 0 {
		access |= e.bufferAccess()
	}
	return e.newRegion(func() (*sideway.MR, error) { return e.pd.RegisterMR(p, access) })
}

func (e *Endpoint) bufferAccess() sideway.Access {
	if e.Device().Attributes().Features.MemoryWindows {
		return BufferAccess
	}
	return sideway.LocalWrite
}

// newRegion registers memory for the caller, and keeps the region for Close.
func (e *Endpoint) newRegion(register func() (*sideway.MR, error)) (*sideway.MR, error) {
	e.setup.RLock()
	defer e.setup.RUnlock()
	e.conn.Lock()
	err := e.checkPhase("register memory", enabled, ended)
	if err == nil && (e.pd == nil || e.mem.closed) {
		err = e.shutdown.cause()
	}
	e.conn.Unlock()
	if err != nil {
		return nil, err
	}
	mr, err := register()
	if err != nil {
		return nil, err
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	e.countRegistration(0) // its bytes are not counted as locked, since nothing tells when the caller closes it
	e.mem.keep(mr)
	return mr, nil
}

// memory is what an endpoint has registered.
type memory struct {
	base    *bridge.Buffer[*sideway.MR] // holds the two base slabs
	slabs   []*slab                     // the grown slabs
	regions []*sideway.MR               // from Alloc, Register and Export
	closed  bool                        // guarded by Endpoint.setup

	maxBind        int           // the most bytes that a memory window can have; 0 if windows are not used
	messageWindows []*sideway.MW // the free windows for large messages
	outOfWindows   bool          // the device has refused a window, so no more are asked for

	jobs    fifo[job]
	running bool // the worker has been started, and has not yet found jobs empty
	worker  sync.WaitGroup
}

// trustsWindows reports whether a window confines a peer to its range, and survives packet loss.
var trustsWindows = func(dev *sideway.Device) bool {
	return dev.Attributes().Features.MemoryWindows && !bridge.QuirksOf(dev).LooseWindows
}

// maxBindOf returns the most bytes that one of the device's windows can have, or 0 for no windows.
func maxBindOf(dev *sideway.Device) int {
	if !trustsWindows(dev) {
		return 0
	}
	return int(min(cmp.Or(bridge.QuirksOf(dev).MaxBindLength, math.MaxInt), math.MaxInt))
}

// canBindWindow reports whether a memory window can be bound to the buffer.
func (e *Endpoint) canBindWindow(b sideway.Buffer) bool {
	return b.MR() != nil && b.MR().Access()&sideway.WindowBind != 0 && b.Len() <= e.mem.maxBind
}

// keep remembers a region for closeMemory. Before the list grows, it drops the regions that the caller has
// closed.
func (m *memory) keep(mr *sideway.MR) {
	if len(m.regions) == cap(m.regions) {
		m.regions = slices.DeleteFunc(m.regions, func(mr *sideway.MR) bool { return mr.All().Err() != nil })
		m.regions = slices.Grow(m.regions, len(m.regions))
	}
	m.regions = append(m.regions, mr)
}

// closeMemory frees what the endpoint has registered, once its QP is closed and the memory worker has ended.
func (e *Endpoint) closeMemory() (err error) {
	m := &e.mem
	e.conn.Lock()
	m.closed = true
	windows := append(e.grants.takeWindows(), m.messageWindows...)
	base, slabs, regions := m.base, m.slabs, m.regions
	m.base, m.slabs, m.regions, m.messageWindows = nil, nil, nil, nil
	e.conn.Unlock()
	for _, mw := range windows {
		err = cmp.Or(err, mw.Close())
	}
	for _, mr := range regions {
		err = cmp.Or(err, mr.Close())
	}
	for _, s := range slabs {
		err = cmp.Or(err, s.close())
	}
	return cmp.Or(err, base.Close())
}

// job is work for the memory worker.
type job struct {
	slow func() // runs without the lock
	then func() // runs after that, with it
}

// runInWorker has the memory worker call slow without the lock, and after that then with it.
func (e *Endpoint) runInWorker(slow, then func()) {
	m := &e.mem
	m.jobs.push(job{slow, then})
	if !m.running {
		m.running = true
		m.worker.Go(e.runWorker)
	}
}

func (e *Endpoint) runWorker() {
	e.conn.Lock()
	defer e.conn.Unlock()
	for e.mem.jobs.count > 0 {
		j := e.mem.jobs.pop()
		e.conn.Unlock()
		j.slow()
		e.conn.Lock()
		j.then()
		e.progress()
	}
	e.mem.running = false
}

// runInWorkerFor is runInWorker for a task, which cannot be reported until the job is done.
func (e *Endpoint) runInWorkerFor(t *task, slow, then func()) {
	t.withWorker = true
	e.runInWorker(slow, func() {
		t.withWorker = false
		then()
		if t.state == taskReleasing {
			e.release(t)
		}
	})
}

// register has the memory worker register a task's bytes. If that fails for any reason, the task is copied.
func (e *Endpoint) register(t *task, access sideway.Access) {
	var mr *sideway.MR
	p := t.bytes[:t.size]
	e.runInWorkerFor(t, func() {
		if !lockedMemory.take(len(p)) {
			return
		}
		mr, _ = e.pd.RegisterMR(p, access)
		if mr == nil {
			lockedMemory.give(len(p))
		}
	}, func() {
		t.route = routeCopied
		if mr != nil {
			t.route = routeInPlace
			t.temporary = mr
			t.buffer = mr.All()
			e.countRegistration(len(p))
		}
		if t.kind == KindRecv && t.state != taskReleasing {
			e.fetch(t)
		}
	})
}

// readTargetAccess is the access of a temporary region that a read lands in. iWARP delivers the
// data as a remote write. Without that right each chunk would be registered once more, outside the budget.
func (e *Endpoint) readTargetAccess() sideway.Access {
	if e.Device().Transport() == sideway.TransportIWARP {
		return sideway.LocalWrite | sideway.RemoteWrite
	}
	return sideway.LocalWrite
}

// deregister closes a task's temporary region, or a window whose invalidation was flushed or
// never posted.
func (e *Endpoint) deregister(t *task) {
	var err error
	mr, mw := t.temporary, t.window
	e.runInWorkerFor(t, func() {
		if mr == nil {
			err = mw.Close()
			return
		}
		err = mr.Close()
		lockedMemory.give(mr.Len())
	}, func() {
		if err != nil {
			e.conn.Fail(err) // the key lives on, so the connection must not
			t.err = err
		}
		if mr != nil {
			e.countRelease(mr.Len())
		}
		t.temporary, t.window = nil, nil
	})
}

// allocMessageWindow has a window made for a large message that has found none free.
func (e *Endpoint) allocMessageWindow(t *task) {
	var mw *sideway.MW
	e.runInWorkerFor(t, func() {
		mw, _ = e.pd.AllocMW() // with no window, the message is sent like a []byte
	}, func() {
		if mw == nil {
			e.mem.outOfWindows = true
		} else {
			e.mem.messageWindows = append(e.mem.messageWindows, mw)
		}
	})
}

// budget bounds the memory that all the endpoints of the process lock only for speed: grown
// buffers and temporary registrations. They get at most half of the locked-memory limit, and each
// at most half of what is left of that. So however busy some peers are, there is memory for new
// connections and for the program's own regions, and a connection that gets none is only slower.
type budget struct {
	mu    sync.Mutex
	taken int64
	// limit returns how much memory the process may lock, if there is a limit.
	limit func() (bytes uint64, limited bool)
}

var lockedMemory = budget{limit: bridge.LockedMemoryLimit}

// take reserves n bytes, and reports whether it could.
func (b *budget) take(n int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	limit, limited := b.limit()
	if limited && int64(n) > (int64(limit/2)-b.taken)/2 {
		return false
	}
	b.taken += int64(n)
	return true
}

func (b *budget) give(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.taken -= int64(n)
}
