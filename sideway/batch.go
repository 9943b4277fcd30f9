package sideway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file has what a batch of sends (send.go) and a batch of receives (recv.go) have in common:
// turning local buffers into SGEs, and keeping mistakes until Post.
//
// Most programs use one MR for request after request. So a batch caches the MR of its last buffer,
// even from one post to the next, and checks what depends only on the MR when that changes.

// maxRequestLen is the longest message that verbs can describe.
const maxRequestLen = 1 << 31

// cacheLine pads the end of a batch, and initialCapacity is the least capacity of its lists. Both
// keep what a batch writes out of the cache lines of its neighbours on the heap, which may be the
// batches of other goroutines.
type cacheLine [64]byte

const initialCapacity = 8

// batchFlags record what the requests of a batch need at Post, beyond the checks of the fast path.
type batchFlags uint8

const (
	flagError      batchFlags = 1 << iota // a request has a mistake, which is in err
	flagLateChange                        // a Request was modified after the next was added, or after Post
	flagCheckMRs                          // the batch uses several MRs, or one whose memory is the caller's
	flagUnsignaled                        // a request is unsignaled
	flagGuards                            // Post must keep an MW or MR open (see guard), or record a bind or invalidation
	flagManyAHs                           // the batch uses several AHs
	flagShortRecv                         // a UD receive may have no room for the header
	flagRest                              // the requests are those that a full queue did not take
)

// noCopy makes go vet report a copy of a batch, which Post would refuse.
type noCopy struct{}

func (*noCopy) Lock() {}

func (*noCopy) Unlock() {}

// batchBase is embedded in sendBatch and RecvBatch.
//
// A batch is in one of four states. Two pointers to the batch itself tell them apart, and not a
// number, because only its address shows that a batch has been copied. The fast paths thus rule out
// the last three states in one comparison.
//
//	State                  original       selfIfReady
//	ready for requests     itself         itself
//	holds the rest         itself         nil
//	a copy                 another batch  another batch, or nil
//	a zero value           nil            nil
//
// "The rest" are the requests that a full queue did not take, which the batch keeps for PostRest.
//
// A copy is refused because it shares the lists of its original, but not their lengths, so
// either could post or overwrite the other's requests.
type batchBase struct {
	_ noCopy

	selfIfReady *batchBase

	// The cached MR, and copies of its address, length and key. With no MR, size is 0.
	mr       *MR
	addr     uint64
	size     int
	lkey     uint32
	flags    batchFlags
	firstSGE int // the index from which the batch's SGEs lie in the cached MR

	// firstSerial is the serial number of the batch's first request. No number is used twice, so a
	// Request can tell whether it is still the last one. One number is skipped whenever the batch is
	// emptied, or the last request before that would pass for the last one of the empty batch.
	firstSerial uint64
	earlierMRs  []*MR // the MRs of the SGEs before firstSGE, in the order of their use
	pd          *PD
	err         error // the first mistake, which Post reports

	original *batchBase
}

func (b *batchBase) init(pd *PD) {
	b.pd = pd
	b.original = b
	b.markReady()
}

func (b *batchBase) isReady() bool { return b.selfIfReady == b }
func (b *batchBase) markReady()    { b.selfIfReady = b }

// holdsRest reports whether the batch holds the requests that a full queue did not take.
func (b *batchBase) holdsRest() bool { return b.original == b && b.selfIfReady == nil }

// checkUsable refuses a copy and a zero value, from which nothing can ever be posted.
func (b *batchBase) checkUsable() error {
	switch b.original {
	case b:
		return nil
	case nil:
		return errNoQueue
	}
	return errCopied
}

// inCachedMR reports whether a buffer lies within the cached MR, and is not empty. The unsigned
// comparisons also rule out a negative offset or length.
func (b *batchBase) inCachedMR(buf Buffer) bool {
	return buf.mr == b.mr && uint(buf.offset) < uint(b.size) && uint(buf.length-1) < uint(b.size-buf.offset)
}

// cachedSGE returns the SGE of a buffer that lies in the cached MR.
func (b *batchBase) cachedSGE(buf Buffer) driver.SGE {
	return driver.SGE{Addr: b.addr + uint64(buf.offset), Len: uint32(buf.length), LKey: b.lkey}
}

// appendSGE checks a buffer in full, and appends its SGE. An empty buffer gets none, since devices
// take a length of 0 to mean 2 GiB.
func (b *batchBase) appendSGE(sges *[]driver.SGE, buf Buffer, deviceWrites bool) (added bool, err error) {
	if !b.inCachedMR(buf) {
		if err := b.checkBuffer(buf); err != nil {
			return false, err
		}
		if buf.length == 0 {
			return false, nil
		}
		b.cacheMR(buf.mr, len(*sges))
	}
	if deviceWrites && buf.mr.access&LocalWrite == 0 {
		return false, errNotWritable
	}
	*sges = append(*sges, b.cachedSGE(buf))
	return true, nil
}

func (b *batchBase) checkBuffer(buf Buffer) error {
	switch {
	case buf.mr == nil || !buf.fits():
		return buf.Err()
	case buf.mr.pd != b.pd:
		return errors.New("the buffer's MR is of another PD than the queue; register the memory in the queue's PD")
	}
	return nil
}

// cacheMR replaces the cached MR, in a batch that has numSGEs so far.
func (b *batchBase) cacheMR(mr *MR, numSGEs int) {
	if numSGEs > b.firstSGE {
		b.earlierMRs = append(b.earlierMRs, b.mr)
		b.flags |= flagCheckMRs
	}
	if mr.origin != allocated {
		b.flags |= flagCheckMRs
	}
	b.mr = mr
	b.addr = mr.addr
	b.size = mr.length
	b.lkey = mr.lkey
	b.firstSGE = numSGEs
}

// listCachedMR appends the cached MR to earlierMRs, if one of the batch's SGEs lies in it.
// Afterwards earlierMRs lists every MR of the batch.
func (b *batchBase) listCachedMR(numSGEs int) {
	if numSGEs > b.firstSGE {
		b.earlierMRs = append(b.earlierMRs, b.mr)
		b.firstSGE = numSGEs
	}
}

func totalLen(sges []driver.SGE) (total int64) {
	for i := range sges {
		total += int64(sges[i].Len)
	}
	return total
}

// failAt records a mistake, unless there is an earlier one. Positions count from 1.
func (b *batchBase) failAt(position int, err error) {
	if b.err == nil && err != nil {
		b.err = fmt.Errorf("request %d of the batch: %w", position, err)
		b.flags |= flagError
	}
}

// needsNoCheck reports whether Post can skip checkRequests: the batch has no flags but those
// allowed, and its one MR is open.
func (b *batchBase) needsNoCheck(allowed batchFlags) bool {
	return b.flags&^allowed == 0 && b.mr != nil && !b.mr.guard.isClosed()
}

// checkRequests returns the mistake that was recorded, if any, and refuses a batch with a closed MR.
func (b *batchBase) checkRequests(numSGEs int) error {
	b.listCachedMR(numSGEs)
	switch {
	case b.err != nil:
		return b.err
	case b.flags&flagLateChange != 0:
		return errors.New("a request was changed after the next one was added, or after Post; finish each request before going on")
	}
	for _, mr := range b.earlierMRs {
		if mr.guard.isClosed() {
			return fmt.Errorf("a buffer of the batch cannot be used: %w", kindMR.closed())
		}
	}
	return nil
}

// clearFlags clears the flags of a batch that has been emptied, and the state that goes with them.
func (b *batchBase) clearFlags() {
	clear(b.earlierMRs)
	b.earlierMRs = b.earlierMRs[:0]
	b.firstSGE = 0
	b.flags = 0
	b.err = nil
	// An idle batch must not keep the caller's memory from the garbage collector.
	if b.mr != nil && b.mr.origin != allocated {
		b.mr = nil
		b.size = 0
	}
}

// keepRest moves a batch of numRequests, of which a full queue took only some, to the state
// "holds the rest". It returns the SGEs without those that were posted, and forgets the MRs that only
// those used, since the caller may now close them.
func (b *batchBase) keepRest(numRequests int, sges []driver.SGE, postedSGEs int) []driver.SGE {
	b.selfIfReady = nil
	b.flags |= flagRest
	b.firstSerial += uint64(numRequests) + 1
	b.listCachedMR(len(sges))
	sges = slices.Delete(sges, 0, postedSGEs)
	b.firstSGE = len(sges)
	b.earlierMRs = stillUsed(b.earlierMRs, sges, func(mr *MR, sge *driver.SGE) bool { return mr.lkey == sge.LKey })
	return sges
}

// stillUsed removes the objects at the front of a list that only posted requests used. The objects
// are in the order of their use, and uses are the SGEs or work requests that were not posted.
func stillUsed[Object, Use any](objects []Object, uses []Use, matches func(Object, *Use) bool) []Object {
	first := len(objects)
	for i := range slices.Backward(uses) {
		for first > 0 && (first == len(objects) || !matches(objects[first], &uses[i])) {
			first--
		}
	}
	return slices.Delete(objects, 0, first)
}

// refusedPost returns the error of a Post that was refused before it reached the driver.
func refusedPost(op string, requests int, reason error) error {
	return &PostError{Total: requests, Err: &RefusedError{Op: op, Err: reason}}
}

func refusedForRest(op string, rest int) error {
	reason := fmt.Errorf("the batch is empty, but its last Post left %d requests that the full queue did not take; "+
		"call PostRest to post them, or Discard to drop them", rest)
	return refusedPost(op, rest, reason)
}

func tooManySGEs(setter string, limit int) error {
	return fmt.Errorf("%w: the queue was granted %d; raise %s, or split the request", ErrTooManySGEs, limit, setter)
}

const (
	errNotWritable = cause("the device would write to a buffer whose MR lacks LocalWrite; register it with that access")
	errNoQueue     = cause("the batch has no queue; get it from the Batch or RecvBatch method of a live handle")
	errCopied      = cause("the batch is a copy of another; keep the pointer that Batch or RecvBatch returned, and pass that around")
	errNoRest      = cause("requests were added since the queue was full, which dropped the rest of that batch; call Post for the new ones")
)
