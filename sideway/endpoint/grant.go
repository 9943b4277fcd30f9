package endpoint

// This file opens parts of registered memory to the peer for a while.
//
// A grant binds a memory window, and its revocation invalidates that; both are work requests. A
// window has 256 keys, and each bind takes the next. Before the first would come round again the
// window is retired, and it stays allocated so that the device cannot give its keys out either.
// Where there are no windows to trust, a grant is a registration of its own.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway"
)

const bindsPerWindow = 255

// maxRetiredWindows keeps a revoked key dead for more than a million grants on its connection.
var maxRetiredWindows = 4096

// Grant is the peer's right to a range of registered memory, until Revoke. It is a small value
// whose copies stand for the same grant. The zero Grant grants nothing.
type Grant struct {
	remote sideway.RemoteBuffer
	// Either of these is set.
	window *grantWindow
	region *sideway.MR
}

// grantWindow is a memory window for one grant after the other. Its endpoint's lock guards it.
type grantWindow struct {
	requestWait // waits for its latest bind or invalidation
	mw          *sideway.MW
	binds       int // how many of its keys have been used
	state       windowState
	local       sideway.Buffer // the memory of its latest bind
	remote      sideway.RemoteBuffer
}

type windowState uint8

const (
	windowFree windowState = iota
	windowBound
	windowInvalidating
)

// grants has an endpoint's windows for grants. They are kept apart from those for large messages,
// whose keys come round again but are never seen by a program.
type grants struct {
	free    []*grantWindow
	usable  map[*grantWindow]struct{} // free or not
	retired fifo[*sideway.MW]
}

// takeWindows returns all the windows, for the caller to close.
func (g *grants) takeWindows() (all []*sideway.MW) {
	for w := range g.usable {
		all = append(all, w.mw)
	}
	for g.retired.count > 0 {
		all = append(all, g.retired.pop())
	}
	*g = grants{}
	return all
}

// requestWait is the condition that a work request has completed, or never will.
type requestWait struct {
	e  *Endpoint
	id uint64
}

func (w *requestWait) Ready() bool { return w.e.sq.completed >= w.id || w.e.phase == ended }

// Grant opens buf to the peer, with sideway.RemoteRead, sideway.RemoteWrite or both, until the
// grant is revoked or the endpoint is closed. Send the peer its Remote. The memory must be of the
// endpoint's PD. Revoke the grant before its region is closed, or its memory is reused.
//
// On a device with memory windows this makes no system call, if the region has BufferAccess as
// those of Alloc and Register do. Elsewhere it registers the range once more.
func (e *Endpoint) Grant(ctx context.Context, buf sideway.Buffer, access sideway.Access) (Grant, error) {
	if err := ctx.Err(); err != nil {
		return Grant{}, err
	}
	e.conn.Lock()
	w, err := e.windowToGrant(buf, access)
	if err == nil && w != nil {
		defer e.conn.Unlock()
		return w.bind(ctx, buf, access)
	}
	e.conn.Unlock()
	if err != nil {
		return Grant{}, fmt.Errorf("cannot grant: %w", err)
	}
	if buf.Bytes() == nil {
		return Grant{}, fmt.Errorf("%w: a grant on an unchecked MR needs a memory window, and there is none for it; register the range with remote access", errors.ErrUnsupported)
	}
	mr, err := e.newRegion(func() (*sideway.MR, error) { return e.pd.RegisterMR(buf.Bytes(), access) })
	if err != nil {
		return Grant{}, err
	}
	return Grant{remote: mr.Remote(), region: mr}, nil
}

// windowToGrant checks a grant, and returns a free window for it, or nil if it must do without.
func (e *Endpoint) windowToGrant(buf sideway.Buffer, access sideway.Access) (*grantWindow, error) {
	if err := e.checkPhase("grant", connected, ended); err != nil {
		return nil, err
	}
	switch {
	case e.phase == ended:
		return nil, e.shutdown.cause()
	case access == 0 || access&^(sideway.RemoteRead|sideway.RemoteWrite) != 0:
		return nil, fmt.Errorf("the access is %v; give RemoteRead, RemoteWrite or both", access)
	case buf.Err() != nil:
		return nil, buf.Err()
	case buf.Len() == 0:
		return nil, errors.New("the buffer is empty")
	case buf.MR().PD() != e.pd:
		return nil, errOtherPD
	case access&sideway.RemoteWrite != 0 && buf.MR().Access()&sideway.LocalWrite == 0:
		return nil, errReadOnly
	case !e.canBindWindow(buf):
		return nil, nil
	}
	last := len(e.grants.free) - 1
	if last < 0 {
		return e.allocGrantWindow(), nil
	}
	w := e.grants.free[last]
	e.grants.free = e.grants.free[:last]
	return w, nil
}

// allocGrantWindow makes a window, or returns nil. It releases the lock meanwhile.
func (e *Endpoint) allocGrantWindow() *grantWindow {
	var oldest *sideway.MW
	if e.grants.retired.count > maxRetiredWindows {
		oldest = e.grants.retired.pop()
	}
	e.conn.Unlock()
	e.setup.RLock()
	defer e.setup.RUnlock()
	var mw *sideway.MW
	if !e.mem.closed {
		mw, _ = e.pd.AllocMW() // with no window, the grant is a registration
	}
	if oldest != nil {
		_ = oldest.Close() // it is not bound, and closes with the PD at the latest
	}
	e.conn.Lock()
	if mw == nil {
		return nil
	}
	w := &grantWindow{requestWait: requestWait{e: e}, mw: mw}
	if e.grants.usable == nil {
		e.grants.usable = map[*grantWindow]struct{}{}
	}
	e.grants.usable[w] = struct{}{}
	return w
}

// bind binds a free window, and waits until its key works.
func (w *grantWindow) bind(ctx context.Context, buf sideway.Buffer, access sideway.Access) (Grant, error) {
	e, q := w.e, &w.e.sq
	if err := w.awaitRoom(ctx); err != nil {
		e.grants.free = append(e.grants.free, w)
		return Grant{}, err
	}
	w.id = q.nextID()
	q.track(q.batch.Bind(w.id, w.mw, buf, access), request{}, signaled)
	w.state = windowBound
	w.local = buf
	w.remote = w.mw.Remote()
	w.binds++
	e.flush()
	inTime := e.wait(ctx, &w.requestWait)
	if q.completed >= w.id {
		return Grant{remote: w.remote, window: w}, nil
	}
	cause := ctx.Err()
	if inTime {
		cause = e.shutdown.cause()
	}
	return Grant{}, cmp.Or(w.invalidate(), cause)
}

// awaitRoom waits until the send queue takes another request.
func (w *grantWindow) awaitRoom(ctx context.Context) error {
	e := w.e
	for !e.canPost() || e.sq.full() {
		if e.phase == ended {
			return e.shutdown.cause()
		}
		w.id = e.sq.completed + 1
		if !e.wait(ctx, &w.requestWait) {
			return ctx.Err()
		}
	}
	return nil
}

// invalidate kills the key of a bound window, and frees or retires the window.
func (w *grantWindow) invalidate() error {
	e, q := w.e, &w.e.sq
	w.state = windowInvalidating
	// If the region has been closed, that has revoked the window already.
	if w.awaitRoom(context.Background()) == nil && w.local.Err() == nil {
		w.id = q.nextID()
		q.track(q.batch.Invalidate(w.id, w.remote.Key()), request{}, signaled)
		e.flush()
		e.wait(context.Background(), &w.requestWait)
	}
	w.state = windowFree
	w.local = sideway.Buffer{}
	e.conn.Wake() // a second Revoke may wait for that
	switch {
	case e.phase == ended:
		// The peer can no longer use the key, but the window may still hold its region.
		e.conn.Unlock()
		defer e.conn.Lock()
		return w.mw.Close()
	case w.binds < bindsPerWindow:
		e.grants.free = append(e.grants.free, w)
	default:
		delete(e.grants.usable, w)
		e.grants.retired.push(w.mw)
	}
	return nil
}

// Remote returns the range as the peer names it in a read or write.
func (g Grant) Remote() sideway.RemoteBuffer { return g.remote }

// Revoke ends the grant. Once it has returned, the peer cannot reach the memory by it, and a peer
// that tries breaks its connection. It waits for the work requests before it, and so for the
// keepalive if the peer has died. A second Revoke does nothing.
func (g Grant) Revoke() error {
	w := g.window
	if w == nil {
		return g.region.Close()
	}
	w.e.conn.Lock()
	defer w.e.conn.Unlock()
	// The window may serve a later grant by now, which has another key.
	switch {
	case w.remote != g.remote || w.state == windowFree:
		// The grant has been revoked.
	case w.state == windowBound:
		return w.invalidate()
	default:
		// Another Revoke is under way.
		w.e.wait(context.Background(), condition(func() bool { return w.remote != g.remote || w.state == windowFree }))
	}
	return nil
}
