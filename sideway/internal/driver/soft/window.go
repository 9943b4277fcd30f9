package soft

import (
	"sync"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

var (
	windowTable   table[window]
	windowIndices = indexRange{first: keysPerKind, size: keysPerKind}
)

// window is a type 2 memory window.
type window struct {
	object
	pd       *pd
	firstKey uint32

	// mu is held while a peer reads or writes through the window.
	mu sync.Mutex
	extent
	key    uint32
	region *region // nil while free
	qp     *qp
	closed bool
}

func (p *pd) AllocMW() (driver.MW, error) {
	d := p.dev
	if err := d.beginCall(CallAllocMW); err != nil {
		return nil, err
	}
	if !d.features.MemoryWindows {
		return nil, syscall.EOPNOTSUPP
	}
	w := &window{object: p.object, pd: p}
	if !d.mws.acquireFor(d.limits.MaxMW, func() bool {
		return windowTable.add(&windowIndices, w, func(index uint32) {
			w.key = newKey(index)
			w.firstKey = w.key
		})
	}) {
		return nil, syscall.ENOMEM
	}
	return w, nil
}

func (w *window) Handle() driver.Handle { return driver.Handle(w.firstKey) }
func (w *window) RKey() uint32          { return w.firstKey }

func (w *window) Close() error {
	if err := w.dev.beginCall(CallClose); err != nil {
		return err
	}
	windowTable.remove(w.firstKey >> keyShift)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unbind()
	w.closed = true
	w.dev.mws.release()
	return nil
}

func (w *window) unbind() {
	if w.region == nil {
		return
	}
	w.region.mu.Lock()
	w.region.windows--
	w.region.mu.Unlock()
	w.qp.windows.Add(-1)
	w.extent = extent{}
	w.region = nil
	w.qp = nil
}

// lockWindow finds the window of the QP's PD that has the index of a key, and locks it. It returns nil if
// there is none.
func (q *qp) lockWindow(key uint32) *window {
	w := windowTable.get(key >> keyShift)
	if w == nil || w.pd != q.pd {
		return nil
	}
	w.mu.Lock()
	return w
}

// bind executes a bind request, and reports whether it was valid.
func (q *qp) bind(b *driver.Bind) bool {
	w := q.lockWindow(uint32(b.MW))
	if w == nil {
		return false
	}
	defer w.mu.Unlock()
	r := q.pd.region(uint32(b.MR))
	access := qpstate.Access(b.Access)
	if w.closed || w.region != nil || r == nil || b.Len == 0 || access&^(regionRights|qpstate.ZeroBased) != 0 {
		return false
	}
	need := qpstate.WindowBind
	if access&writeRights != 0 {
		need |= qpstate.LocalWrite
	}
	memory, ok := r.slice(b.Addr, b.Len, need)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !ok || r.pins.Load() >= closing {
		return false
	}
	r.windows++
	q.windows.Add(1)
	w.extent = extent{memory, b.Addr, access}
	w.region = r
	w.qp = q
	if access.Has(qpstate.ZeroBased) {
		w.base = 0
	}
	const low = 1<<keyShift - 1
	w.key = w.key&^low | b.RKey&low
	return true
}

// invalidate unbinds the window that has a key, and reports whether that was allowed. A peer may invalidate
// only a window that is bound to the QP that it talks to.
func (q *qp) invalidate(key uint32, byPeer bool) bool {
	w := q.lockWindow(key)
	if w == nil {
		return false
	}
	defer w.mu.Unlock()
	if w.key != key || byPeer && w.qp != nil && w.qp != q {
		return false
	}
	w.unbind()
	return true
}

// target is the memory that a peer's request names. Until release, its region cannot be closed and its window
// cannot be invalidated.
type target struct {
	memory []byte
	region *region
	window *window
}

// find checks the peer's key against the whole message, and reports whether it allows the access. An empty
// message needs no key.
func (t *target) find(q *qp, p *packet, need qpstate.Access) bool {
	if p.total == 0 {
		return true
	}
	if p.key>>keyShift < windowIndices.first {
		t.memory, t.region = q.pd.pin(p.key, p.addr, uint64(p.total), need)
		return t.region != nil
	}
	w := q.lockWindow(p.key)
	if w == nil {
		return false
	}
	memory, ok := w.slice(p.addr, uint64(p.total), need)
	if !ok || w.key != p.key || w.qp != q || !w.region.pin() {
		w.mu.Unlock()
		return false
	}
	t.memory = memory
	t.region = w.region
	t.window = w
	return true
}

func (t *target) release() {
	if t.region != nil {
		t.region.unpin()
	}
	if t.window != nil {
		t.window.mu.Unlock()
	}
}
