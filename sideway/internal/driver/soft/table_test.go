//go:build !rxe

package soft

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTableFreesTheBlocksThatRotationLeavesEmpty(t *testing.T) {
	objects, indices := new(table[int]), indexRange{first: 1, size: 10 * blockSize}
	add := func(v *int) (index uint32) {
		require.True(t, objects.add(&indices, v, func(i uint32) { index = i }))
		return index
	}
	lasting := new(int)
	at := add(lasting)
	for range 8 * blockSize {
		objects.remove(add(new(int)))
	}
	held := 0
	for i := range objects.blocks {
		if objects.blocks[i].Load() != nil {
			held++
		}
	}
	require.Equal(t, 2, held, "that of the lasting object, and the one in use")
	require.Same(t, lasting, objects.get(at))
}
