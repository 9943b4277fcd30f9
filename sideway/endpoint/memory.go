package endpoint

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
	err := e.needPhase("register memory", enabled, ended)
	if err == nil && (e.pd == nil || e.mem.closed) {
		err = e.ending.cause()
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
	e.countRegistration(0) // nothing tells when the caller closes it
	e.mem.keep(mr)
	return mr, nil
}

// memory is what an endpoint has registered.
type memory struct {
	base    *bridge.Buffer[*sideway.MR] // holds the two base slabs
	slabs   []*slab                     // grown ones
	regions []*sideway.MR               // the caller's
	closed  bool                        // guarded by the endpoint's setup

	maxBind      int           // the most bytes that a window can have; 0 if windows are not used
	offerWindows []*sideway.MW // that are free for large messages
	outOfWindows bool          // the device has refused one, so large messages make do with those

	jobs      fifo[job]
	running   bool
	registrar sync.WaitGroup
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

func (e *Endpoint) suitsWindow(b sideway.Buffer) bool {
	return b.MR() != nil && b.MR().Access()&sideway.WindowBind != 0 && b.Len() <= e.mem.maxBind
}

// keep notes a region for close, and forgets those that the caller has closed.
func (m *memory) keep(mr *sideway.MR) {
	if len(m.regions) == cap(m.regions) {
		m.regions = slices.DeleteFunc(m.regions, func(mr *sideway.MR) bool { return mr.All().Err() != nil })
		m.regions = slices.Grow(m.regions, len(m.regions))
	}
	m.regions = append(m.regions, mr)
}

// closeMemory frees what the endpoint has registered, once its QP is closed and the registrar has ended.
func (e *Endpoint) closeMemory() (err error) {
	m := &e.mem
	e.conn.Lock()
	m.closed = true
	windows := append(e.grants.takeWindows(), m.offerWindows...)
	base, slabs, regions := m.base, m.slabs, m.regions
	m.base, m.slabs, m.regions, m.offerWindows = nil, nil, nil, nil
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

// job is work for the registrar. Registering and releasing memory are slow calls to the kernel, so
// a goroutine makes them one after the other, outside the lock, while the connection goes on.
type job struct {
	slow func() // runs without the lock
	then func() // runs after that, with it
}

func (e *Endpoint) offload(slow, then func()) {
	m := &e.mem
	m.jobs.push(job{slow, then})
	if !m.running {
		m.running = true
		m.registrar.Go(e.runRegistrar)
	}
}

func (e *Endpoint) runRegistrar() {
	e.conn.Lock()
	defer e.conn.Unlock()
	for e.mem.jobs.count > 0 {
		j := e.mem.jobs.pop()
		e.conn.Unlock()
		j.slow()
		e.conn.Lock()
		j.then()
		e.advance()
	}
	e.mem.running = false
}

// offloadFor is offload for a task, which cannot end meanwhile.
func (e *Endpoint) offloadFor(t *task, slow, then func()) {
	t.withRegistrar = true
	e.offload(slow, func() {
		t.withRegistrar = false
		then()
		if t.state == taskReleasing {
			e.release(t)
		}
	})
}

// register has a task's bytes registered. If that fails for any reason, the task copies them.
func (e *Endpoint) register(t *task, access sideway.Access) {
	var mr *sideway.MR
	p := t.bytes[:t.size]
	e.offloadFor(t, func() {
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
			t.route, t.temporary, t.buffer = routeInPlace, mr, mr.All()
			e.countRegistration(len(p))
		}
		if t.kind == KindRecv && t.state != taskReleasing {
			e.fetch(t)
		}
	})
}

// deregister closes a task's temporary region, or a window whose invalidation was flushed or
// never posted.
func (e *Endpoint) deregister(t *task) {
	var err error
	mr, mw := t.temporary, t.window
	e.offloadFor(t, func() {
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

// allocOfferWindow has a window made for a large message that has found none free.
func (e *Endpoint) allocOfferWindow(t *task) {
	var mw *sideway.MW
	e.offloadFor(t, func() {
		mw, _ = e.pd.AllocMW() // the message can do without
	}, func() {
		if mw == nil {
			e.mem.outOfWindows = true
		} else {
			e.mem.offerWindows = append(e.mem.offerWindows, mw)
		}
	})
}
