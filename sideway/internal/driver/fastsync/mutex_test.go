package fastsync

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestMutexExcludes(t *testing.T) {
	const goroutines, rounds = 8, 5000
	var (
		mu      Mutex
		counter int
		all     sync.WaitGroup
	)
	for range goroutines {
		all.Go(func() {
			for i := range rounds {
				mu.Lock()
				seen := counter
				if i%500 == 0 {
					runtime.Gosched()
				}
				counter = seen + 1
				mu.Unlock()
			}
		})
	}
	all.Wait()
	require.Equal(t, goroutines*rounds, counter)
}

func TestWaiterGoesBeforeTheFormerHolder(t *testing.T) {
	var (
		mu     Mutex
		served atomic.Bool
	)
	mu.Lock()
	go func() {
		mu.Lock()
		served.Store(true)
		mu.Unlock()
	}()
	for mu.spinning.Load() == 0 {
		runtime.Gosched()
	}
	mu.Unlock()
	mu.Lock()
	require.True(t, served.Load())
}

// The simulated clock would never end such a sleep while a goroutine waits for a mutex of the sleeper's.
func TestWaiterOutlastsASlowHolderWithoutSleepingOnASimulatedClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu Mutex
		mu.Lock()
		go func() {
			for mu.spinning.Load() == 0 {
				runtime.Gosched()
			}
			for range 100 * spinningTries {
				runtime.Gosched()
			}
			mu.Unlock()
		}()
		began := time.Now()
		mu.Lock()
		require.Zero(t, time.Since(began))
	})
}
