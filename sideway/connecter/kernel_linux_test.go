//go:build rxe || model

package connecter_test

import (
	"testing"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// watchKernel returns a check that the kernel holds as many objects as now.
func watchKernel(t *testing.T, dev *sideway.Device) (check func()) {
	before := testbed.Resources(t, dev.Name())
	return func() { testbed.AwaitResources(t, dev.Name(), before) }
}

func TestTwoDevicesConnectAcrossALink(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	link := testbed.NewLink(t)
	devA, devB := must(sideway.Open(link.A.Device)), must(sideway.Open(link.B.Device))
	defer devA.Close()
	defer devB.Close()
	eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
		a, b := newEnd(devA, transport), newEnd(devB, transport)
		meet(t, a, b)
		requireTalk(t, a, b)
	})
}
