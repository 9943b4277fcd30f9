package sideway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file has the two requests for memory windows. A Bind changes its window in two steps:
//
//  1. It is announced when it is added to a batch. The window gets a new key, which MW.Remote
//     returns at once, so that a send in the same batch can carry it. withdrawBinds undoes this.
//  2. It is recorded in the window's binding when the batch is posted. undoWindowRequests undoes this.
//
// An Invalidate has only the second step. Both steps are undone for a request that the device does
// not take, and both run under PD.windowsMu.

// windowRequest is a Bind or an Invalidate in a batch.
type windowRequest struct {
	position int // the request's index in the batch
	key      RKey
	mw       *MW       // for an Invalidate, nil until Post finds it by its key
	drv      driver.MW // the device's window when the Bind was added

	// Only a Bind has these.
	mr             *MR
	remote, former RemoteBuffer // what MW.Remote returns with the Bind, and without it

	before, after binding // the window's binding before and after the request is recorded
}

func (r *windowRequest) isBind() bool { return r.mr != nil }

// Bind adds the binding of a free window to buf, whose MR needs WindowBind. Access is
// any of RemoteRead, RemoteWrite, RemoteAtomic and ZeroBased. MW.Remote then gives what
// the peer needs. The key works through this QP only.
func (b *connectedBatch) Bind(id uint64, mw *MW, buf Buffer, access Access) Request {
	request := b.add(id, driver.OpBind, Buffer{}, noRemoteBuffer())
	if err := b.checkBind(mw, buf, access); err != nil {
		b.fail(err)
		return request
	}
	addr := buf.mr.addr + uint64(buf.offset)
	r := windowRequest{position: len(b.list.WRs) - 1, mw: mw, mr: buf.mr, remote: RemoteBuffer{addr: addr, length: buf.length}}
	if access&ZeroBased != 0 {
		r.remote.addr = 0
	}
	// A window that was revoked needs a new one on the device first.
	for !r.issueKey() {
		if err := mw.reallocate(); err != nil {
			b.fail(err)
			return request
		}
	}
	b.windowRequests = append(b.windowRequests, r)
	b.lastWR().Bind = driver.Bind{
		MW: r.drv.Handle(), RKey: uint32(r.key),
		MR: buf.mr.drv.Handle(), Addr: addr, Len: uint64(buf.length), Access: uint32(access),
	}
	b.addGuard(&mw.guard)
	b.addGuard(&buf.mr.guard)
	return request
}

func (b *connectedBatch) checkBind(mw *MW, buf Buffer, access Access) error {
	const allowed = RemoteRead | RemoteWrite | RemoteAtomic | ZeroBased
	if err := b.checkBuffer(buf); err != nil {
		return err
	}
	switch {
	case mw == nil || mw.pd == nil || mw.pd != b.pd:
		return errors.New("the window is nil or of another PD; make it with the queue's PD")
	case buf.length == 0:
		return errors.New("a window needs a buffer of at least one byte")
	case buf.mr.access&WindowBind == 0:
		return errors.New("the buffer's MR lacks WindowBind; register it with that access")
	case access&^allowed != 0:
		return fmt.Errorf("access %v does not apply to a window", access&^allowed)
	case access&(RemoteWrite|RemoteAtomic) != 0 && buf.mr.access&LocalWrite == 0:
		return errNotWritable
	}
	dev := b.pd.dev
	limit := dev.quirks.MaxBindLength
	if limit > 0 && int64(buf.length) > limit {
		return fmt.Errorf("a window of %d bytes exceeds the %d that %s can bind; register the range as an MR of its own", buf.length, limit, dev.Name())
	}
	if dev.quirks.LooseWindows && buf.length < buf.mr.length && !mw.allowsWholeRegion() {
		return fmt.Errorf("%w: the kernel's driver for %s does not check a window's bounds, so the peer could reach all %d bytes of the MR "+
			"and not only these %d; register the range as an MR of its own, or accept that with MW.AllowWholeRegion",
			errors.ErrUnsupported, dev.Name(), buf.mr.length, buf.length)
	}
	return nil
}

func (mw *MW) allowsWholeRegion() bool {
	mw.pd.windowsMu.Lock()
	defer mw.pd.windowsMu.Unlock()
	return mw.wholeRegion
}

// issueKey announces a Bind with a new key, so that the former key stays invalid. Only the low byte is
// ours to choose, so a key comes back after 256 binds. It reports false if the window has been revoked,
// and so does not exist on the device.
func (r *windowRequest) issueKey() bool {
	mw := r.mw
	mw.pd.windowsMu.Lock()
	defer mw.pd.windowsMu.Unlock()
	if mw.drv == nil {
		return false
	}
	key := mw.lastKey.next()
	for key == mw.remote.key || key == mw.binding.key {
		key = key.next()
	}
	mw.lastKey = key
	r.drv = mw.drv
	r.key = key
	r.remote.key = key
	r.announce()
	return true
}

// next returns the key with its low byte counted up by one.
func (k RKey) next() RKey { return k&^0xff | (k+1)&0xff }

// announce makes MW.Remote return the Bind's range and key.
func (r *windowRequest) announce() {
	r.former = r.mw.remote
	r.mw.remote = r.remote
}

// Invalidate adds the revoking of the key of one of our own windows, which frees it for another
// Bind. Post refuses it unless a window is bound with that key through this QP.
func (b *connectedBatch) Invalidate(id uint64, key RKey) Request {
	request := b.add(id, driver.OpLocalInvalidate, Buffer{}, noRemoteBuffer())
	b.lastWR().Imm = uint32(key)
	b.windowRequests = append(b.windowRequests, windowRequest{position: len(b.list.WRs) - 1, key: key})
	b.flags |= flagGuards
	return request
}

// withdrawBinds takes back the announcements of the binds from a position on.
func (b *sendBatch) withdrawBinds(from int) {
	if len(b.windowRequests) == 0 {
		return
	}
	b.pd.windowsMu.Lock()
	defer b.pd.windowsMu.Unlock()
	for i := range slices.Backward(b.windowRequests) {
		r := &b.windowRequests[i]
		if r.position >= from && r.isBind() && r.mw.remote == r.remote {
			r.mw.remote = r.former
		}
	}
}

// announceBinds undoes withdrawBinds, for PostRest.
func (b *sendBatch) announceBinds() {
	b.pd.windowsMu.Lock()
	defer b.pd.windowsMu.Unlock()
	for i := range b.windowRequests {
		r := &b.windowRequests[i]
		if r.isBind() {
			r.announce()
		}
	}
}

// recordWindowRequests records all of the batch's binds and invalidations, or refuses the batch.
// The caller holds the queue's lock, and has acquired the guards.
func (b *sendBatch) recordWindowRequests() error {
	if len(b.windowRequests) == 0 {
		return nil
	}
	qp := b.queue.qp
	if qp.transport == qpstate.RC && !b.queue.hasBoundWindow {
		b.queue.hasBoundWindow = true
		qp.recvCQ.watch(qp) // for the peer's sends with invalidate
	}
	if qp.pd.dev.quirks.LooseWindows {
		// Invalidating a window that the peer has just invalidated would fault this device's kernel
		// driver, so look at the receives that have not been polled yet.
		_ = qp.recvCQ.pollIntoBacklog() // a CQ that has failed says so at the next poll
	}
	b.pd.windowsMu.Lock()
	defer b.pd.windowsMu.Unlock()
	for i := range b.windowRequests {
		r := &b.windowRequests[i]
		if err := r.record(qp, &b.list.WRs[r.position]); err != nil {
			undoRecords(b.windowRequests[:i], 0)
			return fmt.Errorf("request %d of the batch: %w", r.position+1, err)
		}
	}
	return nil
}

// record checks the request against its window's binding, and then changes that.
func (r *windowRequest) record(qp *QP, wr *driver.SendWR) error {
	if r.isBind() {
		switch {
		case r.mw.drv != r.drv:
			return errors.New("the window was revoked with its former MR or QP after this Bind was added; add the Bind again")
		case r.mw.binding.state == windowBound:
			return fmt.Errorf("the window is still bound, with key %#x; post an Invalidate first, or poll the receive by which the peer invalidated it", uint32(r.mw.binding.key))
		}
		wr.SetBindKeys(uint32(r.mw.binding.key), r.mr.lkey)
		r.after = binding{state: windowBound, key: r.key, qp: qp, mr: r.mr}
	} else {
		r.mw = qp.windows.Get(r.key.index())
		if r.mw == nil || r.mw.binding.state != windowBound || r.mw.binding.key != r.key {
			return fmt.Errorf("no window is bound with key %#x through QP %d; invalidate a window once for each Bind, "+
				"through the QP that bound it, with the key from MW.Remote", uint32(r.key), qp.num)
		}
		r.after = r.mw.binding
		r.after.state = windowInvalidating
	}
	r.before = r.mw.binding
	r.mw.setBinding(r.after)
	return nil
}

// undoWindowRequests takes back the records of the requests that the device did not take.
func (b *sendBatch) undoWindowRequests(posted int) {
	if len(b.windowRequests) == 0 || posted == len(b.list.WRs) {
		return
	}
	b.pd.windowsMu.Lock()
	defer b.pd.windowsMu.Unlock()
	undoRecords(b.windowRequests, posted)
}

func undoRecords(requests []windowRequest, from int) {
	for i := range slices.Backward(requests) {
		r := &requests[i]
		if r.position >= from && r.mw.binding == r.after {
			r.mw.setBinding(r.before)
		}
	}
}
