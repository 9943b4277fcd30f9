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

func TestSpinBeginsWithAYieldOnlyForDeviceThreadsAndWhileItsTimeIsTrusted(t *testing.T) {
	defer threads.busy.Store(threads.busy.Swap(false))
	const interrupted, quick, slice = time.Millisecond, 2 * time.Microsecond, 3 * time.Millisecond
	var usual offers
	usual.polled(quick)
	require.False(t, usual.due(0))
	require.True(t, usual.due(threadPolls))

	o := offers{early: true}
	require.False(t, o.due(0))
	o.polled(interrupted)
	require.True(t, o.due(0))
	o.took(slice)
	require.False(t, o.slow)
	require.False(t, o.due(0), "the spin must be timed again")

	o.polled(quick)
	o.polled(interrupted)
	o.took(quick)
	require.True(t, o.due(0))
	o.took(slice)
	require.True(t, o.slow)
	require.False(t, o.due(threadPolls))
}
