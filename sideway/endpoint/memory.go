package endpoint

import (
	"cmp"
	"fmt"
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
// region's Remote. Closing the region revokes it.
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

func (e *Endpoint) newRegion(register func() (*sideway.MR, error)) (*sideway.MR, error) {
	e.setup.RLock()
	defer e.setup.RUnlock()
	e.link.Lock()
	err := e.needPhase("register memory", enabled, ended)
	if err == nil && (e.pd == nil || e.mem.closed) {
		err = e.exit.cause()
	}
	e.link.Unlock()
	if err != nil {
		return nil, err
	}
	mr, err := register()
	e.mem.keep(mr)
	return mr, err
}

// memory is what an endpoint has registered.
type memory struct {
	buffers    *bridge.Buffer[*sideway.MR] // the frames, and the bounce buffers
	useWindows bool
	windows    []*sideway.MW // that are not bound
	chores     fifo[*task]
	running    bool
	registrar  sync.WaitGroup

	mu      sync.Mutex
	regions []*sideway.MR
	closed  bool // guarded by the endpoint's setup
}

// trustsWindows reports whether a window confines a peer to its range, and survives packet loss.
var trustsWindows = func(dev *sideway.Device) bool {
	return dev.Attributes().Features.MemoryWindows && !bridge.QuirksOf(dev).LooseWindows
}

// keep notes a region for close, and forgets those that the caller has closed.
func (m *memory) keep(mr *sideway.MR) {
	if mr == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.regions) == cap(m.regions) {
		m.regions = slices.DeleteFunc(m.regions, func(mr *sideway.MR) bool { return mr.All().Err() != nil })
		m.regions = slices.Grow(m.regions, len(m.regions))
	}
	m.regions = append(m.regions, mr)
}

func (m *memory) close() (err error) {
	m.closed = true
	for _, mw := range m.windows {
		err = cmp.Or(err, mw.Close())
	}
	for _, mr := range m.regions {
		err = cmp.Or(err, mr.Close())
	}
	return cmp.Or(err, m.buffers.Close())
}

func (e *Endpoint) suitsWindow(t *task) bool {
	return e.mem.useWindows && t.kind == KindSend && t.buffer.MR() != nil && t.buffer.MR().Access()&sideway.WindowBind != 0
}

// lendWindow gives a large send a window that is at hand, if it can use one.
func (e *Endpoint) lendWindow(t *task) bool {
	last := len(e.mem.windows) - 1
	if last < 0 || !e.suitsWindow(t) {
		return false
	}
	t.window, e.mem.windows = e.mem.windows[last], e.mem.windows[:last]
	return true
}

// returnLoans takes back the window and the bounce buffer of a task that has ended.
func (e *Endpoint) returnLoans(t *task) {
	if t.window != nil {
		e.mem.windows = append(e.mem.windows, t.window)
	}
	e.returnBounce(t)
}

func (e *Endpoint) returnBounce(t *task) {
	if t.bounce.MR() != nil {
		if t.kind == KindRead && t.err == nil {
			copy(t.bytes, t.bounce.Bytes())
		}
		e.rma.bounce, t.bounce = append(e.rma.bounce, t.bounce), sideway.Buffer{}
	}
}

// askRegistrar has a task's memory registered or, if it is, released. Those are slow calls to the
// kernel, so a goroutine makes them outside the lock, while the connection goes on.
func (e *Endpoint) askRegistrar(t *task) {
	m := &e.mem
	t.busy = true
	if m.chores.push(t); !m.running {
		m.running = true
		m.registrar.Go(e.runRegistrar)
	}
}

func (e *Endpoint) runRegistrar() {
	e.link.Lock()
	defer e.link.Unlock()
	for e.mem.chores.count > 0 {
		if t := e.mem.chores.pop(); t.decided {
			e.deregister(t)
		} else {
			e.register(t)
		}
		e.advance()
	}
	e.mem.running = false
}

func (e *Endpoint) register(t *task) {
	p, access, tryWindow := t.bytes, sideway.LocalWrite, e.suitsWindow(t)
	switch t.kind {
	case KindSend:
		access = sideway.RemoteRead
	case KindWrite:
		access = 0
	}
	var mr *sideway.MR
	var mw *sideway.MW
	var err error
	e.link.Unlock()
	if t.allocates {
		p = make([]byte, t.size)
	}
	if tryWindow {
		mw, _ = e.pd.AllocMW() // a registration does as well
	}
	if mw == nil {
		if mr, err = e.pd.RegisterMR(p[:t.size], access); err != nil {
			err = fmt.Errorf("cannot %v %d bytes that are not registered: %w", t.kind, t.size, err)
		}
	}
	e.link.Lock()

	if t.bytes, t.temp, t.window, t.busy = p, mr, mw, false; mr != nil {
		t.buffer = mr.All()
	}
	switch {
	case t.decided:
		e.settle(t)
	case t.matched:
		e.claimed(t, err)
	case err != nil:
		e.fail(t, err)
	}
}

// deregister closes a task's temporary region, or a window whose invalidation was flushed or
// never posted.
func (e *Endpoint) deregister(t *task) {
	var err error
	e.link.Unlock()
	if t.temp != nil {
		err = t.temp.Close()
	} else if t.window != nil {
		err = t.window.Close()
	}
	e.link.Lock()
	if err != nil {
		e.link.Fail(err) // the key lives on, so the peer must not
		t.err = err
	}
	t.temp, t.window, t.bound, t.busy = nil, nil, false, false
	e.settle(t)
}
