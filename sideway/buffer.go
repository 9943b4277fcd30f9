package sideway

import (
	"fmt"
	"math"
	"math/bits"
	"unsafe"
)

// Buffer is a range of an MR, as a request names it. A range that does not fit its MR is
// refused when its batch is posted. The zero Buffer is empty, for messages without data.
type Buffer struct {
	mr     *MR
	offset int
	length int
}

// foreignSlice is the offset of a Buffer made from bytes that are not its MR's.
const foreignSlice = math.MinInt

// Range returns length bytes of the region, from offset on.
func (mr *MR) Range(offset, length int) Buffer { return Buffer{mr, offset, length} }

// All returns the whole region.
func (mr *MR) All() Buffer { return Buffer{mr, 0, mr.length} }

// Slice returns the range that p, a sub-slice of Bytes, covers.
func (mr *MR) Slice(p []byte) Buffer {
	if len(p) == 0 {
		return Buffer{mr: mr}
	}
	offset := uint64(uintptr(unsafe.Pointer(&p[0]))) - mr.cpuAddr()
	if offset >= uint64(len(mr.bytes)) {
		return Buffer{mr, foreignSlice, len(p)}
	}
	return Buffer{mr, int(offset), len(p)}
}

// MR returns the region that the buffer lies in.
func (b Buffer) MR() *MR { return b.mr }

// Offset returns where in its region the buffer starts.
func (b Buffer) Offset() int { return b.offset }

// Len returns the buffer's size in bytes.
func (b Buffer) Len() int { return b.length }

// Bytes returns the buffer's memory, or nil if its range is wrong or its MR is unchecked.
func (b Buffer) Bytes() []byte {
	if b.mr == nil || b.mr.bytes == nil || !b.fits() {
		return nil
	}
	return b.mr.bytes[b.offset:][:b.length:b.length]
}

// Err says why the buffer cannot be posted: its range is wrong, or its MR is closed.
func (b Buffer) Err() error {
	switch {
	case b == Buffer{}:
		return nil
	case b.mr == nil:
		return fmt.Errorf("the buffer of %d bytes has a nil MR", b.length)
	case b.offset == foreignSlice:
		return fmt.Errorf("the slice of %d bytes is not part of its MR; cut it from MR.Bytes, or register it", b.length)
	case !b.fits():
		return fmt.Errorf("the buffer of %d bytes at offset %d lies outside its MR of %d bytes", b.length, b.offset, b.mr.length)
	case b.mr.guard.isClosed():
		return kindMR.closed()
	}
	return nil
}

func (b Buffer) fits() bool { return outside(b.offset, b.length, b.mr.length) == 0 }

// outside returns 0 if a range lies within size bytes, and else -1. It takes no branch: a range is wrong
// if any of four numbers is negative, and the shift spreads the sign bit of their OR.
func outside(offset, length, size int) int {
	rest := size - offset
	return (offset | length | rest | (rest - length)) >> (bits.UintSize - 1)
}
