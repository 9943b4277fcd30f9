package sideway

import (
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// maxRequestLen is the longest message that verbs can describe.
const maxRequestLen = 1 << 31

// cacheLine and leastEntries keep what a batch writes away from its neighbours on the heap,
// which may be the batches of other goroutines.
type cacheLine [64]byte

const leastEntries = 8

// notes are what makes a batch need more at Post than the routine check.
type notes uint8

const (
	noteMistake    notes = 1 << iota // err is set
	noteLateChange                   // a Request was used after its time
	noteRegions                      // more than one MR, or one that is not ours to keep
	noteUnsignaled
	noteGuards
	noteDestinations // more than one AH
	noteShort        // a receive with no room for a UD header
)

// noCopy makes go vet report a copy. That of a batch would share the descriptors, but not
// their count or the note of their links, so either might post the other's buffers.
type noCopy struct{}

func (*noCopy) Lock()   {}
func (*noCopy) Unlock() {}

// gather is the part of a batch that checks local buffers and turns them into SGEs.
type gather struct {
	_ noCopy

	// The region of the latest buffer. Buffers mostly share one, from batch to batch,
	// so what depends only on the region is checked when it changes.
	mr    *MR
	addr  uint64
	size  int // 0 without a region, so that no buffer is usual
	lkey  uint32
	notes notes
	since int // the index of the region's first SGE

	// first is the serial number of the batch's first request. None is used twice, so a
	// Request knows whether it is still the latest.
	first   uint64
	earlier []*MR // the batch's other regions, kept alive until the post
	pd      *PD
	err     error // the first mistake, which Post reports
}

// usual is the quick check of a buffer: of the latest region, in bounds, and not empty.
func (g *gather) usual(buf Buffer) bool {
	return buf.mr == g.mr && uint(buf.offset) < uint(g.size) && uint(buf.length-1) < uint(g.size-buf.offset)
}

func (g *gather) sge(buf Buffer) driver.SGE {
	return driver.SGE{Addr: g.addr + uint64(buf.offset), Len: uint32(buf.length), LKey: g.lkey}
}

// take checks any buffer, and appends its SGE. An empty buffer gets none, since devices
// take a length of 0 to mean 2 GiB.
func (g *gather) take(sges *[]driver.SGE, buf Buffer, written bool) (added bool, err error) {
	if !g.usual(buf) {
		if err := g.checkBuffer(buf); err != nil || buf.length == 0 {
			return false, err
		}
		g.switchTo(buf.mr, len(*sges))
	}
	if written && buf.mr.access&LocalWrite == 0 {
		return false, errNotWritable
	}
	*sges = append(*sges, g.sge(buf))
	return true, nil
}

const errNotWritable = cause("the device would write to a buffer whose MR lacks LocalWrite; register it with that access")

func (g *gather) checkBuffer(buf Buffer) error {
	switch {
	case buf.mr == nil || !buf.fits():
		return buf.Err()
	case buf.mr.pd != g.pd:
		return errors.New("the buffer's MR is of another PD than the queue; register the memory in the queue's PD")
	}
	return nil
}

func (g *gather) switchTo(mr *MR, sges int) {
	if sges > g.since {
		g.earlier = append(g.earlier, g.mr)
		g.notes |= noteRegions
	}
	if mr.origin != allocated {
		g.notes |= noteRegions
	}
	g.mr, g.addr, g.size, g.lkey, g.since = mr, mr.addr, mr.length, mr.lkey, sges
}

func tooManySGEs(setter string, limit int) error {
	return fmt.Errorf("%w: the queue was granted %d; raise %s, or split the request", ErrTooManySGEs, limit, setter)
}

// failAt keeps the first mistake, with the position of the request that made it.
func (g *gather) failAt(position int, err error) {
	if g.err == nil && err != nil {
		g.err = fmt.Errorf("request %d of the batch: %w", position, err)
		g.notes |= noteMistake
	}
}

// plain is the routine check of a batch: it has no notes but those allowed, and its one region is open.
func (g *gather) plain(allowed notes) bool {
	return g.notes&^allowed == 0 && g.mr != nil && !g.mr.guard.isShut()
}

// check returns the first mistake of a batch that has so many SGEs. It leaves all the
// batch's regions in earlier.
func (g *gather) check(sges int) error {
	if sges > g.since {
		g.earlier, g.since = append(g.earlier, g.mr), sges
	}
	switch {
	case g.err != nil:
		return g.err
	case g.notes&noteLateChange != 0:
		return errors.New("a request was changed after the next one was added, or after Post; finish each request before going on")
	}
	for _, mr := range g.earlier {
		if mr.guard.isShut() {
			return fmt.Errorf("a buffer of the batch cannot be used: %w", kindMR.closed())
		}
	}
	return nil
}

// forget undoes what a batch that was not plain has left.
func (g *gather) forget() {
	for i := range g.earlier {
		g.earlier[i] = nil
	}
	g.earlier, g.since, g.notes, g.err = g.earlier[:0], 0, 0, nil
	// An idle batch must not keep the caller's memory alive.
	if g.mr != nil && g.mr.origin != allocated {
		g.mr, g.size = nil, 0
	}
}

func refusedPost(op string, requests int, reason error) error {
	return &PostError{Total: requests, Err: &RefusedError{Op: op, Err: reason}}
}

const errNoQueue = cause("the batch has no queue; get it from the Batch or RecvBatch method of a live handle")
