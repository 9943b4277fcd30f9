package sideway

import (
	"errors"
	"fmt"
	"slices"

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
	noteRest         // it is what a full queue did not take
)

// noCopy makes go vet report a copy of a batch, which Post would refuse.
type noCopy struct{}

func (*noCopy) Lock()   {}
func (*noCopy) Unlock() {}

// gather is the part of a batch that checks local buffers and turns them into SGEs.
type gather struct {
	_ noCopy

	// ready points to the gather itself while the batch may take the fast paths. It does not in
	// a copy, in a zero value, and while the batch keeps what a full queue did not take.
	ready *gather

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

	// self is where the batch was made. A copy shares the descriptors of its original, but
	// not their count, so either might post or overwrite the other's requests.
	self *gather
}

func (g *gather) init(pd *PD) { g.pd, g.self, g.ready = pd, g, g }

// unusable says why nothing can ever be posted from the batch, or returns nil.
func (g *gather) unusable() error {
	switch g.self {
	case g:
		return nil
	case nil:
		return errNoQueue
	}
	return errCopied
}

// keepsRest reports whether the batch holds the requests that a full queue did not take.
func (g *gather) keepsRest() bool { return g.self == g && g.ready == nil }

// keepRest sets aside a batch of so many requests, of which a full queue took only some. The
// others stay for PostRest until the batch is discarded or gets a new request. It returns the
// batch's SGEs without the first ones, whose regions the caller may now close.
func (g *gather) keepRest(requests int, sges []driver.SGE, posted int) []driver.SGE {
	g.ready = nil
	g.notes |= noteRest
	g.first += uint64(requests) + 1
	g.listLatest(len(sges))
	sges = slices.Delete(sges, 0, posted)
	g.since = len(sges)
	g.earlier = stillUsed(g.earlier, sges, func(mr *MR, sge *driver.SGE) bool { return mr.lkey == sge.LKey })
	return sges
}

// stillUsed shortens a list of objects, in the order of their use, to those that the last uses need.
func stillUsed[Object, Use any](objects []Object, uses []Use, matches func(Object, *Use) bool) []Object {
	first := len(objects)
	for i := range slices.Backward(uses) {
		for first > 0 && (first == len(objects) || !matches(objects[first], &uses[i])) {
			first--
		}
	}
	return slices.Delete(objects, 0, first)
}

// listLatest adds the latest region to earlier, if one of the batch's SGEs is in it.
func (g *gather) listLatest(sges int) {
	if sges > g.since {
		g.earlier, g.since = append(g.earlier, g.mr), sges
	}
}

func refusedForRest(op string, rest int) error {
	reason := fmt.Errorf("the batch is empty, but its last Post left %d requests that the full queue did not take; "+
		"call PostRest to post them, or Discard to drop them", rest)
	return refusedPost(op, rest, reason)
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
	g.listLatest(sges)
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
	clear(g.earlier)
	g.earlier, g.since, g.notes, g.err = g.earlier[:0], 0, 0, nil
	// An idle batch must not keep the caller's memory alive.
	if g.mr != nil && g.mr.origin != allocated {
		g.mr, g.size = nil, 0
	}
}

func refusedPost(op string, requests int, reason error) error {
	return &PostError{Total: requests, Err: &RefusedError{Op: op, Err: reason}}
}

const (
	errNoQueue = cause("the batch has no queue; get it from the Batch or RecvBatch method of a live handle")
	errCopied  = cause("the batch is a copy of another; keep the pointer that Batch or RecvBatch returned, and pass that around")
	errNoRest  = cause("requests were added since the queue was full, which dropped the rest of that batch; call Post for the new ones")
)
