package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// segment is 16 bytes of a WQE, as they lie in memory.
type segment struct{ low, high uint64 }

// set stores two big-endian numbers.
func (s *segment) set(first, second uint64) { s.low, s.high = swap64(first), swap64(second) }

// setData makes the segment a struct mlx5_wqe_data_seg.
func (s *segment) setData(sge *driver.SGE) {
	// One load takes both Len and LKey, which the NIC wants in the other order.
	lengthAndKey := *(*uint64)(unsafe.Pointer(&sge.Len))
	s.set(bits.RotateLeft64(lengthAndKey, 32), sge.Addr)
}

// setRemote makes the segment a struct mlx5_wqe_raddr_seg.
func (s *segment) setRemote(addr uint64, rkey uint32) {
	s.low = swap64(addr)
	s.high = uint64(swap32(rkey))
}

// after returns the segment that lies n segments further on.
func (s *segment) after(n uint32) *segment {
	return (*segment)(unsafe.Add(unsafe.Pointer(s), uintptr(n)*segmentSize))
}

// at returns an element of an array with no check of its bounds.
func at[T any](first *T, n int) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(first), uintptr(n)*unsafe.Sizeof(*first)))
}

// setScatterList writes the buffers of a receive into a list of room segments. A list that is
// not full ends with a segment that has an invalid key.
func (s *segment) setScatterList(sges []driver.SGE, room uint32) {
	for i := range sges {
		s.after(uint32(i)).setData(&sges[i])
	}
	used := uint32(len(sges))
	if used < room {
		s.after(used).set(invalidLKey, 0)
	}
}

// These convert to and from big-endian. Both processors that we support are little-endian.
func swap16(v uint16) uint16 { return bits.ReverseBytes16(v) }
func swap32(v uint32) uint32 { return bits.ReverseBytes32(v) }
func swap64(v uint64) uint64 { return bits.ReverseBytes64(v) }

// pointerTo turns an address from a descriptor into a pointer. Such memory is pinned or is not Go's.
func pointerTo(addr uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&addr)) }

func copyBytes(to, from unsafe.Pointer, length uint32) {
	copy(unsafe.Slice((*byte)(to), length), unsafe.Slice((*byte)(from), length))
}
