package sideway

import (
	"sync"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// MW is a memory window of type 2: a remote key to part of an MR that works through one
// QP only, and that a posted request grants and revokes without a system call. Bind it
// with a batch's Bind; free it with Invalidate, or let the peer do so with
// Request.Invalidate. After a bind that failed, close the window and make another.
// All its methods may be called concurrently.
type MW struct {
	obj    object
	pd     *PD
	guard  guard
	handle driver.Handle

	mu     sync.Mutex
	remote RemoteBuffer
	issued RKey // the last key given out, even by a bind that was never posted
}

// AllocMW makes a window that is not bound yet. Where the device has none, the error
// matches errors.ErrUnsupported.
func (pd *PD) AllocMW() (*MW, error) {
	const op = "allocate MW"
	if err := pd.object().enter(op); err != nil {
		return nil, err
	}
	defer pd.obj.leave()
	if !pd.dev.attrs.Features.MemoryWindows {
		return nil, refuse(op, pd.dev.lacks("memory windows of type 2"))
	}
	drv, err := pd.drv.AllocMW()
	if err != nil {
		return nil, pd.dev.failed(op, err, "", nil)
	}
	mw := &MW{pd: pd, guard: guard{kind: kindMW}, handle: drv.Handle(), issued: RKey(drv.RKey())}
	mw.remote.key = mw.issued
	pd.obj.adopt(&mw.obj, kindMW, drv, func() error {
		return mw.guard.shut(func() error { return pd.dev.closeDriver(kindMW, drv, nil) })
	})
	return mw, nil
}

// Remote returns the range and key of the latest Bind, as soon as that is in a batch;
// so a send later in the same batch can carry it. A Bind that is discarded, or that Post
// does not take, no longer counts.
func (mw *MW) Remote() RemoteBuffer {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	return mw.remote
}

// binding is a Bind in a batch, and what it takes to undo it.
type binding struct {
	mw       *MW
	position int // in the batch
	key      RKey
	former   RemoteBuffer
}

// rebind gives the window a new key, so that the former one stays dead. Only the low
// byte is ours to choose: a key comes back after 256 binds.
func (mw *MW) rebind(position int, addr uint64, length int) binding {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	former := mw.remote
	for fresh := false; !fresh; fresh = mw.issued != former.key {
		mw.issued = mw.issued&^0xff | (mw.issued+1)&0xff
	}
	mw.remote = RemoteBuffer{addr: addr, length: length, key: mw.issued}
	return binding{mw: mw, position: position, key: mw.issued, former: former}
}

// undo is for a Bind that the device never saw.
func (b binding) undo() {
	b.mw.mu.Lock()
	defer b.mw.mu.Unlock()
	if b.mw.remote.key == b.key {
		b.mw.remote = b.former
	}
}

// Raw returns the struct ibv_mw*, on the terms of Device.Raw.
func (mw *MW) Raw() (unsafe.Pointer, error) { return mw.object().raw() }

// Close revokes the window's key, and frees the window.
func (mw *MW) Close() error { return mw.object().close() }
