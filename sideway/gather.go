package sideway

import (
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// maxRequestLen is the longest message that verbs can describe.
const maxRequestLen = 1 << 31

// gather is the part of a batch that checks local buffers and turns them into SGEs.
type gather struct {
	pd *PD
	// mr is the region of the latest buffer. Buffers mostly share one, so what depends
	// only on the region is checked once.
	mr  *MR
	mrs []*MR // every region named, kept alive until the post
	// serial numbers the requests, so that a Request knows whether it is the latest.
	serial uint64
	count  int   // of requests in the batch
	err    error // the first mistake, which Post reports
}

// fail keeps the first mistake, with the position of the request that made it.
func (g *gather) fail(err error) {
	if g.err == nil {
		g.err = fmt.Errorf("request %d of the batch: %w", max(g.count, 1), err)
	}
}

func (g *gather) failf(format string, args ...any) { g.fail(fmt.Errorf(format, args...)) }

// usual is the quick check of a buffer: not empty, in bounds, and of the latest region.
func (g *gather) usual(buf Buffer) bool {
	return buf.mr == g.mr && buf.length > 0 && buf.mr != nil && buf.fits()
}

// unusual checks any buffer, and reports whether it needs an SGE. An empty one gets
// none, since devices take an SGE of length 0 to mean 2 GiB.
func (g *gather) unusual(buf Buffer) bool {
	mr := buf.mr
	switch {
	case mr == nil || !buf.fits():
		if err := buf.Err(); err != nil {
			g.fail(err)
		}
		return false
	case mr.pd != g.pd:
		g.fail(errors.New("the buffer's MR is of another PD than the queue; register the memory in the queue's PD"))
		return false
	case mr != g.mr:
		g.mr, g.mrs = mr, append(g.mrs, mr)
	}
	return buf.length > 0
}

func (buf Buffer) sge() driver.SGE {
	return driver.SGE{Addr: buf.mr.addr + uint64(buf.offset), Len: uint32(buf.length), LKey: buf.mr.lkey}
}

func (g *gather) needWritable(buf Buffer) {
	if buf.mr.access&LocalWrite == 0 {
		g.fail(errNotWritable)
	}
}

const errNotWritable = cause("the device would write to a buffer whose MR lacks LocalWrite; register it with that access")

func (g *gather) needRoomForSGE(have int32, setter string, limit int) {
	if int(have) >= limit {
		g.failf("%w: the queue was granted %d; raise %s, or split the request", ErrTooManySGEs, limit, setter)
	}
}

// isLatest reports whether a request may still be changed.
func (g *gather) isLatest(serial uint64) bool {
	if serial != g.serial {
		g.fail(errors.New("a request was changed after the next one was added, or after Post; finish each request before going on"))
	}
	return serial == g.serial
}

// check returns the first mistake of the batch, or else looks for a closed MR.
func (g *gather) check() error {
	if g.err != nil {
		return g.err
	}
	for _, mr := range g.mrs {
		if mr.guard.isShut() {
			return fmt.Errorf("a buffer of the batch cannot be used: %w", kindMR.closed())
		}
	}
	return nil
}

func (g *gather) reset() {
	for i := 0; i < len(g.mrs); i++ { //nolint:intrange // clear would be a call, for mostly one element
		g.mrs[i] = nil
	}
	g.mr, g.mrs, g.count, g.err = nil, g.mrs[:0], 0, nil
	g.serial++
}

func (g *gather) refused(op string, reason error) error {
	return &PostError{Total: g.count, Err: &RefusedError{Op: op, Err: reason}}
}

// extend lengthens a slice of descriptors by one, without clearing what is reused.
func extend[T any](s *[]T) *T {
	n := len(*s)
	if n < cap(*s) {
		*s = (*s)[:n+1]
	} else {
		var zero T
		*s = append(*s, zero)
	}
	return &(*s)[n]
}

const errNoQueue = cause("the batch has no queue; get it from the Batch or RecvBatch method of a live handle")
