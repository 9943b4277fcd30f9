package endpoint

import (
	"math/bits"
	"sync"
)

// scratch is heap memory that holds a message for a short while. All endpoints share the pools,
// so an idle one keeps none. No device ever sees it, and its user reads only what it has written.
type scratch struct{ bytes []byte }

// scratchPools has a pool for each power of two.
var scratchPools [bits.UintSize]sync.Pool

// newScratch returns size bytes, which must be at least one, with any content.
func newScratch(size int) *scratch {
	class := bits.Len(uint(size - 1))
	s, ok := scratchPools[class].Get().(*scratch)
	if !ok {
		s = &scratch{make([]byte, 1<<class)}
	}
	s.bytes = s.bytes[:size]
	return s
}

// free gives the memory back. It does nothing on nil.
func (s *scratch) free() {
	if s != nil {
		scratchPools[bits.Len(uint(cap(s.bytes)-1))].Put(s)
	}
}
