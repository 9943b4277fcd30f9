package throttle_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/throttle"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func nothing() error { return nil }

// busyDevice returns a device whose slots are all taken until the test ends.
func busyDevice(t *testing.T) *sideway.Device {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device
	for range throttle.Slots {
		go func() {
			_ = throttle.Do(t.Context(), dev, func() error { // it only holds the slot
				<-t.Context().Done()
				return nil
			})
		}()
	}
	synctest.Wait()
	return dev
}

func TestContextEndsTheWaitAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev := busyDevice(t)
		start := time.Now()
		errs := make(chan error)
		// The first waits for a slot, and the second waits behind it.
		for _, timeout := range []time.Duration{2 * time.Millisecond, time.Millisecond} {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			go func() { errs <- throttle.Do(ctx, dev, nothing) }()
			synctest.Wait()
		}
		for _, elapsed := range []time.Duration{time.Millisecond, 2 * time.Millisecond} {
			require.ErrorIs(t, <-errs, context.DeadlineExceeded)
			require.Equal(t, elapsed, time.Since(start))
		}
	})
}

func TestSlowDeviceHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		busyDevice(t)
		start := time.Now()
		require.NoError(t, throttle.Do(t.Context(), sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device, nothing))
		require.Zero(t, time.Since(start))
	})
}

func TestSlowCallsHoldUpTheirDeviceOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev := busyDevice(t)
		start := time.Now()
		for range 10 {
			require.NoError(t, throttle.Do(t.Context(), dev, nothing))
		}
		require.Equal(t, throttle.SlowCall, time.Since(start))
	})
}
