package driver

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTableAgreesWithAMap(t *testing.T) {
	const keys = 100
	random := rand.New(rand.NewPCG(1, 2))
	var table Table[int]
	want := map[uint32]*int{}
	for step := range 5000 {
		key := random.Uint32N(keys) << 8
		switch random.IntN(3) {
		case 0:
			want[key] = &step
			table.Put(key, &step)
		case 1:
			table.Delete(key, want[key])
			delete(want, key)
		default:
			table.Delete(key, new(int)) // another object, so nothing changes
		}
		require.Equal(t, len(want), table.Len())
		for key := range uint32(keys) {
			if table.Get(key<<8) != want[key<<8] {
				t.Fatalf("key %#x is wrong after step %d", key<<8, step)
			}
		}
	}
	require.Len(t, table.All(), len(want))
}
