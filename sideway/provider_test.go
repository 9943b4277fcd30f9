//go:build rxe || model

package sideway_test

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
)

func openNamed(t *testing.T, name string) *sideway.Device {
	dev := must(sideway.Open(name))
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	return dev
}

func TestKernelHoldsNothingAfterRandomCloses(t *testing.T) {
	before := testbed.Resources(t, testbed.Device)
	t.Run("owner", func(t *testing.T) { // whose end closes the ids that connect QPs on iWARP
		a, _ := setup{}.pair(t)
		require.Equal(t, before.QPs+2, testbed.Resources(t, testbed.Device).QPs)
		require.NoError(t, a.pd.Device().Close())
		for round := range uint64(*stressRounds) {
			closeBesideTraffic(t, rand.New(rand.NewPCG(2, round)))
		}
	})
	testbed.AwaitResources(t, testbed.Device, before)
}

func TestLinkThatGoesDownIsAnnouncedAndNamed(t *testing.T) {
	link := testbed.NewLink(t)
	s := setup{dev: openNamed(t, link.A.Device)}
	prepare := func() error { return errOf(s.reset(t).qp.Prepare(sideway.ConnectOptions{})) }
	if !onIWARP(s.dev) {
		require.NoError(t, prepare())
	}
	link.Down()
	require.EqualValues(t, 1, awaitEvent(t, s.dev, sideway.EventPortError).Port)
	require.Equal(t, sideway.PortDown, must(s.dev.QueryPort(1)).State)
	if !onIWARP(s.dev) {
		requireRefused(t, prepare(), "port 1 of "+link.A.Device+" is DOWN")
	}
	link.Up()
	awaitEvent(t, s.dev, sideway.EventPortActive)
	if !onIWARP(s.dev) {
		require.NoError(t, prepare())
	}
}

func TestRawPointersAreTheLibrarysObjects(t *testing.T) {
	a, _ := setup{}.pair(t)
	// Each of these structs starts with its context.
	for _, raw := range []unsafe.Pointer{must(a.pd.Raw()), must(a.mr.Raw()), must(a.sendCQ.Raw()), must(a.qp.Raw())} {
		require.Equal(t, must(a.pd.Device().Raw()), *(*unsafe.Pointer)(raw))
	}
}
