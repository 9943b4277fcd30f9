package link

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestYieldingPausesAfterManySlowYieldsButNotAfterRareOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c courtesy
		for spin := range 100 {
			c.record(spin%10 == 0)
		}
		require.False(t, c.busy.Load())
		for spin := range 12 {
			c.record(spin%2 == 0)
		}
		require.True(t, c.busy.Load())
		time.Sleep(busyTime)
		synctest.Wait()
		require.False(t, c.busy.Load())
	})
}
