package driver

import "math/bits"

// Table finds an object by a number that a device gave it, such as a QP number. The data path
// uses it in place of a map, since a look-up is a multiplication and nearly always one
// comparison. The zero value is empty. The caller does the locking.
type Table[T any] struct {
	slots []tableSlot[T] // open addressing with linear probing, at most half full
	shift uint8
	count int
}

type tableSlot[T any] struct {
	key   uint32
	value *T // nil in an empty slot
}

const minTableSlots = 8

// Len returns the number of objects in the table.
func (t *Table[T]) Len() int { return t.count }

// home returns the slot at which the search for a key starts, by Fibonacci hashing.
func (t *Table[T]) home(key uint32) int { return int(key * 0x9e3779b1 >> (t.shift & 31)) }

// find returns the slot that holds a key, or else the empty one where it belongs.
func (t *Table[T]) find(key uint32) int {
	i := t.home(key)
	for t.slots[i].key != key && t.slots[i].value != nil {
		i = (i + 1) & (len(t.slots) - 1)
	}
	return i
}

// Get returns the object that has a key, or nil.
func (t *Table[T]) Get(key uint32) *T {
	if t.count == 0 {
		return nil
	}
	return t.slots[t.find(key)].value
}

// Put adds an object, in place of any other that has its key.
func (t *Table[T]) Put(key uint32, value *T) {
	if 2*(t.count+1) > len(t.slots) {
		t.grow()
	}
	slot := &t.slots[t.find(key)]
	if slot.value == nil {
		t.count++
	}
	*slot = tableSlot[T]{key, value}
}

func (t *Table[T]) grow() {
	old := t.slots
	size := max(minTableSlots, 2*len(old))
	t.slots = make([]tableSlot[T], size)
	t.shift = uint8(32 - bits.TrailingZeros(uint(size)))
	for _, slot := range old {
		if slot.value != nil {
			t.slots[t.find(slot.key)] = slot
		}
	}
}

// Delete removes an object, unless its key has since been given to another.
func (t *Table[T]) Delete(key uint32, value *T) {
	if value == nil || t.Get(key) != value {
		return
	}
	t.count--
	// A search stops at an empty slot. So each later entry whose search would cross the
	// emptied slot moves back into it.
	hole := t.find(key)
	mask := len(t.slots) - 1
	for i := (hole + 1) & mask; t.slots[i].value != nil; i = (i + 1) & mask {
		if (i-t.home(t.slots[i].key))&mask >= (i-hole)&mask {
			t.slots[hole] = t.slots[i]
			hole = i
		}
	}
	t.slots[hole] = tableSlot[T]{}
}

// All returns the objects in a new slice, in no particular order.
func (t *Table[T]) All() []*T {
	var all []*T
	for _, slot := range t.slots {
		if slot.value != nil {
			all = append(all, slot.value)
		}
	}
	return all
}
