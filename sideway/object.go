package sideway

import (
	"cmp"
	stderrors "errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file keeps the lifetime of verbs objects, so that any call may race with any Close.
//
// The objects of a device form a tree: the device holds PDs, CQs and completion channels, and a PD
// holds MRs, MWs, AHs, SRQs and QPs. An object may also use others, as a QP does its CQs, and those
// refuse to close before it.
//
// A control call runs between enter and leave, which count it on its object and on all those above.
// Close takes three steps:
//
//  1. beginClose refuses new calls on the object and below it, and waits for those in progress.
//  2. The descendants are closed in the order of their kinds, and then the object's destroy runs.
//  3. endClose takes the object out of the tree. If step 2 failed, it opens the object again.
//
// Posts and polls do not enter objects. queue.go says how destroy keeps them away.
//
// Locking: one mutex guards a device's whole tree. It is never held across a driver call.

// kind is a sort of verbs object. Kinds are listed in the order in which they close.
type kind uint8

const (
	kindMW kind = iota // a bound window holds both its QP and its MR
	kindQP
	kindSRQ
	kindAH
	kindMR
	kindCQ
	kindChannel
	kindDefaultChannel
	kindPD
	kindDevice
)

func (k kind) String() string {
	return [...]string{"MW", "QP", "SRQ", "AH", "MR", "CQ", "completion channel", "completion channel", "PD", "device"}[k]
}

func (k kind) closed() error { return fmt.Errorf("the %v is %w", k, ErrClosed) }

// phase says how far the Close of an object has come.
type phase uint8

const (
	phaseOpen phase = iota
	phaseClosing
	phaseClosed
)

// tree is what the objects of one device share.
type tree struct {
	mu      sync.Mutex
	changed sync.Cond   // signaled when a call has left, or a Close has ended
	tracked atomic.Bool // new objects record where they were made, for leak reports
}

// object is the node of one verbs object in its tree.
type object struct {
	tree    *tree
	kind    kind
	parent  *object
	drv     driver.Object
	destroy func() error
	uses    []*object // the objects that cannot close before this one, such as a QP's CQs
	callers []uintptr // where it was made, if the tree is tracked

	// Guarded by tree.mu.
	phase    phase
	calls    int // the control calls in progress on this object or below it
	users    int // the objects that have this one in their uses
	children map[*object]struct{}
}

const errUnmade = cause("the object is a nil pointer or a zero value; check the error of the call that made it")

// enter starts a control call, unless the object or a parent is closed or closing.
func (o *object) enter(op string) error {
	if o == nil || o.tree == nil {
		return refuse(op, errUnmade)
	}
	o.tree.mu.Lock()
	defer o.tree.mu.Unlock()
	for up := o; up != nil; up = up.parent {
		if up.phase != phaseOpen {
			return refuse(op, up.kind.closed())
		}
	}
	for up := o; up != nil; up = up.parent {
		up.calls++
	}
	return nil
}

// leave ends a control call.
func (o *object) leave() {
	o.tree.mu.Lock()
	defer o.tree.mu.Unlock()
	for up := o; up != nil; up = up.parent {
		up.calls--
	}
	if o.calls == 0 {
		o.tree.changed.Broadcast()
	}
}

// enterAll enters every object or none.
func enterAll(op string, objects []*object) error {
	for i, o := range objects {
		if err := o.enter(op); err != nil {
			leaveAll(objects[:i])
			return err
		}
	}
	return nil
}

func leaveAll(objects []*object) {
	for _, o := range objects {
		o.leave()
	}
}

// adopt makes child an open object below o. The caller has entered o and all of uses.
func (o *object) adopt(child *object, k kind, drv driver.Object, destroy func() error, uses ...*object) {
	*child = object{tree: o.tree, kind: k, parent: o, drv: drv, destroy: destroy, uses: uses}
	if o.tree.tracked.Load() {
		var callers [32]uintptr
		child.callers = callers[:runtime.Callers(2, callers[:])]
	}
	o.tree.mu.Lock()
	defer o.tree.mu.Unlock()
	if o.children == nil {
		o.children = map[*object]struct{}{}
	}
	o.children[child] = struct{}{}
	for _, used := range uses {
		used.users++
	}
}

// close closes the descendants of o, and then o. If that fails, o stays open.
func (o *object) close() error {
	if o == nil || o.tree == nil {
		return nil
	}
	mustClose, err := o.beginClose()
	if !mustClose {
		return err
	}
	err = o.destroyWithDescendants()
	o.endClose(err == nil)
	return err
}

func (o *object) destroyWithDescendants() error {
	for _, descendant := range o.descendants() {
		if err := descendant.close(); err != nil {
			return err
		}
	}
	return o.destroy()
}

// beginClose reports whether it is the caller's job to close o. If so, no control
// call is left on o or below it.
func (o *object) beginClose() (bool, error) {
	o.tree.mu.Lock()
	defer o.tree.mu.Unlock()
	for o.phase == phaseClosing {
		o.tree.changed.Wait()
	}
	if o.phase == phaseClosed {
		return false, nil
	}
	if err := o.checkUnused(); err != nil {
		return false, err
	}
	o.phase = phaseClosing
	if o.calls == 0 {
		return true, nil
	}
	for o.calls > 0 {
		o.tree.changed.Wait()
	}
	// One of those calls may have made an object that uses this one.
	if err := o.checkUnused(); err != nil {
		o.phase = phaseOpen
		o.tree.changed.Broadcast()
		return false, err
	}
	return true, nil
}

// checkUnused refuses if an object outside o depends on o or on something that it holds.
func (o *object) checkUnused() error {
	op := "close " + o.kind.String()
	if o.users > 0 {
		user := kindQP
		if o.kind == kindChannel {
			user = kindCQ
		}
		return refusef(op, "it is %w by a %v; close that first", ErrInUse, user)
	}
	if o.kind != kindPD {
		return nil
	}
	// Count the users of the PD's objects, less those that are in the PD themselves.
	foreign := 0
	for child := range o.children {
		foreign += child.users
		for _, used := range child.uses {
			if used.parent == o {
				foreign--
			}
		}
	}
	if foreign > 0 {
		return refusef(op, "its SRQ is %w by a QP of another PD; close that QP first", ErrInUse)
	}
	return nil
}

func (o *object) endClose(closed bool) {
	o.tree.mu.Lock()
	defer o.tree.mu.Unlock()
	defer o.tree.changed.Broadcast()
	if !closed {
		o.phase = phaseOpen
		return
	}
	o.phase = phaseClosed
	for _, used := range o.uses {
		used.users--
	}
	if o.parent != nil {
		delete(o.parent.children, o)
	}
}

// descendants lists everything below o, in closing order.
func (o *object) descendants() []*object {
	o.tree.mu.Lock()
	defer o.tree.mu.Unlock()
	var all []*object
	for child := range o.children {
		all = append(all, child)
		for grandchild := range child.children {
			all = append(all, grandchild)
		}
	}
	slices.SortFunc(all, func(a, b *object) int { return cmp.Compare(a.kind, b.kind) })
	return all
}

// raw is the Raw method of every object.
func (o *object) raw() (unsafe.Pointer, error) {
	const op = "get the libibverbs pointer"
	if err := o.enter(op); err != nil {
		return nil, err
	}
	defer o.leave()
	p := o.drv.Raw()
	if p == nil {
		return nil, refusef(op, "the software device has none: %w", stderrors.ErrUnsupported)
	}
	return p, nil
}

// Control calls reach their object through the methods below, so that enter and close can answer
// for a nil pointer.

func (d *Device) object() *object {
	if d == nil {
		return nil
	}
	return &d.obj
}

func (pd *PD) object() *object {
	if pd == nil {
		return nil
	}
	return &pd.obj
}

func (mr *MR) object() *object {
	if mr == nil {
		return nil
	}
	return &mr.obj
}

func (mw *MW) object() *object {
	if mw == nil {
		return nil
	}
	return &mw.obj
}

func (a *AH) object() *object {
	if a == nil {
		return nil
	}
	return &a.obj
}

func (ch *CompletionChannel) object() *object {
	if ch == nil {
		return nil
	}
	return &ch.obj
}

func (cq *CQ) object() *object {
	if cq == nil {
		return nil
	}
	return &cq.obj
}

func (s *SRQ) object() *object {
	if s == nil {
		return nil
	}
	return &s.obj
}

func (qp *QP) object() *object {
	if qp == nil {
		return nil
	}
	return &qp.obj
}
