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

func TestOnlyATimedSpinOnADeviceWithThreadsBeginsWithAYield(t *testing.T) {
	defer threads.busy.Store(threads.busy.Swap(false))
	early, usual := offers{early: true}, offers{}
	require.False(t, early.due(0), "nothing would tell a slow yield yet")
	for _, o := range []*offers{&early, &usual} {
		for _, took := range []time.Duration{50 * time.Microsecond, 2 * time.Microsecond, time.Millisecond} {
			o.timed(took)
		}
		require.Equal(t, 256*time.Microsecond, o.spin)
		require.False(t, o.due(1))
	}
	require.True(t, early.due(0))
	require.False(t, usual.due(0))
	require.True(t, usual.due(threadPolls))
}
