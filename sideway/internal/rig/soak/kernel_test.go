//go:build linux && (rxe || model)

package soak

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
)

func openDevice(t *testing.T, name string) *sideway.Device {
	dev, err := sideway.Open(name)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	return dev
}

func newNetwork(t *testing.T) *network {
	link := testbed.NewLink(t)
	lose := func(on bool, percent float64) {
		if !on {
			percent = 0
		}
		link.SetLoss(percent)
	}
	return &network{
		near: openDevice(t, link.A.Device), far: openDevice(t, link.B.Device),
		setLoss: func(on bool) { lose(on, 2) },
		setLink: func(up bool) {
			if up {
				link.Up()
			} else {
				link.Down()
			}
		},
		// After a management packet was sent on a link that is down, Soft-RoCE makes no connection again.
		cut:     func(up bool) { lose(!up, 100) },
		dropped: link.Dropped,
		kernel: func() string {
			return fmt.Sprint(testbed.Resources(t, testbed.Device), testbed.Resources(t, link.A.Device), testbed.Resources(t, link.B.Device))
		},
	}
}
