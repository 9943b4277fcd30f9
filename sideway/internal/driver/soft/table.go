package soft

import (
	"sync"
	"sync/atomic"
)

// An index into a table has 24 bits: 12 for a block, and 12 for a place in that block.
const (
	blockBits = 12
	blockSize = 1 << blockBits
	blocks    = 1 << (24 - blockBits)
)

// block is the upper half of an index. A process owns QP numbers in whole blocks.
type block uint16

func blockOf(index uint32) block { return block(index >> blockBits) }

// indexRange is a range of indices to allocate from. They are given out in rotation, so that a stale number
// or key does not soon name a new object.
type indexRange struct {
	first, size uint32
	next        uint32 // guarded by the table's lock
}

// table finds objects by number. Only adding and removing take its lock.
type table[T any] struct {
	mu     sync.Mutex
	blocks [blocks]atomic.Pointer[[blockSize]atomic.Pointer[T]]
	used   [blocks]uint16
	// idle is the block that became empty last. It is not freed, or a single object that comes and goes would
	// allocate a block each time.
	idle block
}

func (t *table[T]) get(index uint32) *T {
	if index >= blocks*blockSize {
		return nil
	}
	b := t.blocks[blockOf(index)].Load()
	if b == nil {
		return nil
	}
	return b[index%blockSize].Load()
}

// add stores v at a free index of s, and reports whether there was one. It passes the index to named before
// others can find v.
func (t *table[T]) add(s *indexRange, v *T, named func(index uint32)) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for range s.size {
		index := s.first + s.next
		s.next = (s.next + 1) % s.size
		if t.get(index) != nil {
			continue
		}
		b := &t.blocks[blockOf(index)]
		if b.Load() == nil {
			b.Store(new([blockSize]atomic.Pointer[T]))
		}
		t.used[blockOf(index)]++
		named(index)
		b.Load()[index%blockSize].Store(v)
		return true
	}
	return false
}

func (t *table[T]) remove(index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b := blockOf(index)
	t.blocks[b].Load()[index%blockSize].Store(nil)
	t.used[b]--
	if t.used[b] > 0 || b == t.idle {
		return
	}
	if t.used[t.idle] == 0 {
		t.blocks[t.idle].Store(nil)
	}
	t.idle = b
}
