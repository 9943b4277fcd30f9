//go:build linux && !rxe && !model

package soak

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/sidewaytest"
)

func newNetwork(t *testing.T) *network {
	near, far := sidewaytest.NewDevice(t, sidewaytest.Shape{}), sidewaytest.NewDevice(t, sidewaytest.Shape{})
	var (
		losing sync.WaitGroup
		stop   = make(chan struct{})
	)
	// The software device loses packets while it is silent: here, 2% of the time.
	lose := func() {
		for {
			far.SetSilent(true)
			time.Sleep(time.Millisecond)
			far.SetSilent(false)
			select {
			case <-stop:
				return
			case <-time.After(49 * time.Millisecond):
			}
		}
	}
	return &network{
		near: near.Device, far: far.Device,
		setLoss: func(on bool) {
			if on {
				losing.Go(lose)
				return
			}
			stop <- struct{}{}
			losing.Wait()
		},
		setLink: func(up bool) { require.NoError(t, far.SetLink(1, up)) },
		dropped: func() int { return 0 },
		kernel:  func() string { return "not used" },
	}
}
