package sideway

import (
	"slices"
	"sync"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file keeps track of memory windows; mw_request.go has the requests that bind and invalidate them.
//
// The library records each window's binding, because devices do not agree on what happens when
// the MR or QP of a bound window closes, or when a free window is invalidated. A window is free,
// bound, or invalidating (bindState). While it is not free, it is listed in the tables of its QP and
// its MR. Closing either of those, or resetting the QP, revokes the window by freeing it on the device.
// The MW stays open, and gets a new window on the device at its next Bind.
//
// Locking: PD.windowsMu guards all the bindings and tables of a PD, and is never held across a driver
// call. MW.control is held across the calls that make and free the device's window, and is taken first.

// MW is a memory window of type 2: a remote key to part of an MR that works through one
// QP only, and that a posted request grants and revokes without a system call. Bind it
// with a batch's Bind; free it with Invalidate, or let the peer do so with
// Request.Invalidate. After a bind that failed, close the window and make another.
//
// Closing its MR, and closing or resetting its QP, revokes a window's key and leaves the
// window free for another Bind. All its methods may be called concurrently.
type MW struct {
	obj   object
	pd    *PD
	guard guard

	// control orders the calls that make and free the device's window. A window whose MR or
	// QP went away has none until its next Bind. Changing drv takes PD.windowsMu too.
	control sync.Mutex
	drv     driver.MW

	// Guarded by PD.windowsMu.
	binding     binding
	remote      RemoteBuffer // what Remote returns
	lastKey     RKey         // the last key that was issued, even to a Bind that was never posted
	wholeRegion bool         // set by AllowWholeRegion
}

// binding is the state that a window will have once the requests posted so far have run.
type binding struct {
	state bindState
	key   RKey // the one that the device knows the window by
	qp    *QP  // qp and mr are nil for a free window
	mr    *MR
}

type bindState uint8

const (
	windowFree bindState = iota
	windowBound
	// windowInvalidating follows the post of an Invalidate. That request may yet be flushed, so
	// the window's QP and MR still revoke it when they close.
	windowInvalidating
)

// index is the part of a window's key that no bind changes.
func (k RKey) index() uint32 { return uint32(k) >> 8 }

// setBinding changes the window's binding, and the tables of the QPs and MRs that it names.
func (mw *MW) setBinding(next binding) {
	old := mw.binding
	if old.state != windowFree {
		old.qp.windows.Delete(old.key.index(), mw)
		old.mr.windows.Delete(old.key.index(), mw)
	}
	mw.binding = next
	if next.state != windowFree {
		next.qp.windows.Put(next.key.index(), mw)
		next.mr.windows.Put(next.key.index(), mw)
	}
}

const opAllocMW = "allocate MW"

// AllocMW makes a window that is not bound yet. Where the device has none, the error
// matches errors.ErrUnsupported.
func (pd *PD) AllocMW() (*MW, error) {
	if err := pd.object().enter(opAllocMW); err != nil {
		return nil, err
	}
	defer pd.obj.leave()
	if !pd.dev.attrs.Features.MemoryWindows {
		return nil, refuse(opAllocMW, pd.dev.lacks("memory windows of type 2"))
	}
	mw := &MW{pd: pd, guard: guard{kind: kindMW}}
	if err := mw.allocate(); err != nil {
		return nil, err
	}
	mw.lastKey = mw.binding.key
	mw.remote.key = mw.lastKey
	pd.obj.adopt(&mw.obj, kindMW, mw.drv, func() error {
		mw.control.Lock()
		defer mw.control.Unlock()
		return mw.guard.close(mw.deallocate)
	})
	return mw, nil
}

// allocate makes the device's window, unless there is one. The caller holds control.
func (mw *MW) allocate() error {
	if mw.drv != nil {
		return nil
	}
	drv, err := mw.pd.drv.AllocMW()
	if err != nil {
		return mw.pd.dev.failed(opAllocMW, err, "", nil)
	}
	mw.pd.windowsMu.Lock()
	defer mw.pd.windowsMu.Unlock()
	mw.drv, mw.obj.drv = drv, drv
	mw.binding.key = RKey(drv.RKey())
	// The key's low byte goes on counting from where it was, so that the old keys stay invalid even
	// if the device has given out the same index again.
	mw.lastKey = mw.binding.key&^0xff | mw.lastKey&0xff
	return nil
}

// deallocate frees the device's window, if there is one. The caller holds control, and has closed the guard.
func (mw *MW) deallocate() error {
	if mw.drv == nil {
		return nil
	}
	if err := mw.pd.dev.closeDriver(kindMW, mw.drv); err != nil {
		return err
	}
	mw.pd.windowsMu.Lock()
	defer mw.pd.windowsMu.Unlock()
	mw.drv = nil
	mw.setBinding(binding{})
	return nil
}

// reallocate gives a window that was revoked a new one on the device.
func (mw *MW) reallocate() error {
	if err := mw.object().enter(opAllocMW); err != nil {
		return err
	}
	defer mw.obj.leave()
	mw.control.Lock()
	defer mw.control.Unlock()
	return mw.allocate()
}

// revokeWindows revokes the windows in the table of a QP or an MR, on which nothing can be posted any
// more. It frees them on the device, since that works in every state and an Invalidate does not.
func (pd *PD) revokeWindows(bound *driver.Table[MW]) error {
	return pd.revokeWindowsExcept(bound, func(*MW) bool { return false })
}

// isBeingRebound reports whether the window's Invalidate has been posted, and its next Bind is in a batch.
func (mw *MW) isBeingRebound() bool {
	return mw.binding.state == windowInvalidating && mw.remote.key != mw.binding.key
}

// deregister revokes the MR's windows, and deregisters it. At first it spares a window that is being
// rebound, since revoking that would make its new Bind fail. If the device then refuses, the window is
// still bound here, and is revoked after all.
func (mr *MR) deregister() error {
	pd := mr.pd
	if err := pd.revokeWindowsExcept(&mr.windows, (*MW).isBeingRebound); err != nil {
		return err
	}
	err := pd.dev.closeDriver(kindMR, mr.drv)
	pd.windowsMu.Lock()
	spared := mr.windows.Len()
	pd.windowsMu.Unlock()
	if err == nil || spared == 0 {
		return err
	}
	if err := pd.revokeWindows(&mr.windows); err != nil {
		return err
	}
	return pd.dev.closeDriver(kindMR, mr.drv)
}

func (pd *PD) revokeWindowsExcept(bound *driver.Table[MW], spare func(*MW) bool) error {
	pd.windowsMu.Lock()
	all := slices.DeleteFunc(bound.All(), spare)
	pd.windowsMu.Unlock()
	for _, mw := range all {
		if err := mw.revokeIfIn(bound); err != nil {
			return err
		}
	}
	return nil
}

// revokeIfIn revokes the window, if it is still in the given table once the posts that use it have ended.
func (mw *MW) revokeIfIn(bound *driver.Table[MW]) error {
	mw.control.Lock()
	defer mw.control.Unlock()
	isBound := func() bool {
		mw.pd.windowsMu.Lock()
		defer mw.pd.windowsMu.Unlock()
		return bound.Get(mw.binding.key.index()) == mw
	}
	if !isBound() {
		return nil // it has been closed or bound anew
	}
	err := mw.guard.close(func() error {
		if !isBound() {
			return nil
		}
		return mw.deallocate()
	})
	if err == nil {
		mw.guard.reopen()
	}
	return err
}

// invalidatedByPeer records that a send with invalidate has arrived.
func (qp *QP) invalidatedByPeer(key RKey) {
	qp.pd.windowsMu.Lock()
	defer qp.pd.windowsMu.Unlock()
	mw := qp.windows.Get(key.index())
	if mw != nil && mw.binding.key == key {
		mw.setBinding(binding{key: key})
	}
}

// AllowWholeRegion accepts that the window's key may reach all of the region behind it, as it
// does on Soft-RoCE. Without it, a Bind to part of a region is refused there. Other devices
// check the window's bounds, whatever is set here.
func (mw *MW) AllowWholeRegion(on bool) {
	mw.pd.windowsMu.Lock()
	defer mw.pd.windowsMu.Unlock()
	mw.wholeRegion = on
}

// Remote returns the range and key of the latest Bind, as soon as that is in a batch;
// so a send later in the same batch can carry it. A Bind that is discarded, or that Post
// does not take, no longer counts.
func (mw *MW) Remote() RemoteBuffer {
	if mw.pd == nil {
		return RemoteBuffer{}
	}
	mw.pd.windowsMu.Lock()
	defer mw.pd.windowsMu.Unlock()
	return mw.remote
}

// Raw returns the struct ibv_mw*, on the terms of Device.Raw. It is valid until the window is
// closed, or is revoked with its MR or QP.
func (mw *MW) Raw() (unsafe.Pointer, error) {
	if err := mw.reallocate(); err != nil {
		return nil, err
	}
	mw.control.Lock()
	defer mw.control.Unlock()
	if mw.drv == nil {
		return nil, refuse(opAllocMW, kindMW.closed())
	}
	return mw.obj.raw()
}

// Close revokes the window's key, and frees the window.
func (mw *MW) Close() error { return mw.object().close() }
