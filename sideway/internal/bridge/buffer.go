package bridge

import "github.com/rdma/rdma/qpstate"

// MR is always a *sideway.MR.
type MR interface {
	Bytes() []byte
	Close() error
}

// PD is always a *sideway.PD.
type PD interface {
	Close() error
}

// AllocUnmappable is what NewBuffer calls. Only unmap frees the memory.
var AllocUnmappable func(pd PD, size int, access qpstate.Access) (mr MR, unmap func(), err error)

// Buffer is registered memory of the library's own, outside the Go heap. M is *sideway.MR.
//
// Closing the MR, its PD or its device leaves the memory mapped, since a caller may do that
// while the buffer's owner is copying. Only Buffer.Close unmaps it.
type Buffer[M MR] struct {
	MR    M
	unmap func()
}

// NewBuffer allocates and registers size zeroed, page-aligned bytes on a *sideway.PD.
// They have relaxed ordering: what a peer writes is certain to be there only once a
// completion says so, and not because a later write has arrived.
func NewBuffer[M MR](pd interface {
	PD
	AllocMR(int, qpstate.Access) (M, error)
}, size int, access qpstate.Access,
) (*Buffer[M], error) {
	mr, unmap, err := AllocUnmappable(pd, size, access)
	if err != nil {
		return nil, err
	}
	return &Buffer[M]{MR: mr.(M), unmap: unmap}, nil
}

// Close deregisters the buffer and unmaps it. Touching its bytes afterwards crashes the
// process, so the owner must be done with them, and must never have lent them to a caller.
// Close does nothing on a nil Buffer, or the second time.
func (b *Buffer[M]) Close() error {
	if b == nil {
		return nil
	}
	if err := b.MR.Close(); err != nil {
		return err
	}
	b.unmap()
	return nil
}
