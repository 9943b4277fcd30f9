package turns

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestCallsThatBlockAreLetInSlowly(t *testing.T) {
	const calls = 3 * atOnce
	var inside atomic.Int32
	var all sync.WaitGroup
	release, start := make(chan struct{}), time.Now()
	for range calls {
		all.Go(func() {
			_ = Do(func() error {
				inside.Add(1)
				<-release
				return nil
			})
		})
	}
	require.Eventually(t, func() bool { return inside.Load() == calls }, time.Minute, time.Millisecond)
	require.GreaterOrEqual(t, time.Since(start), 2*longest)
	close(release)
	all.Wait()
	require.Empty(t, *current.Load())
}
