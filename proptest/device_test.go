package proptest_test

import (
	"cmp"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const (
	softDevice = "soft0"
	// waitTimeout bounds every wait. Emulation on a busy host is slow.
	waitTimeout = 30 * time.Second
)

// testDevice is an open device and its first port. All the cases of a test share it.
type testDevice struct {
	dev    *sideway.Device
	pd     *sideway.PD
	cq     *sideway.CQ
	port   sideway.PortAttributes
	gids   gid.Table
	self   ah.Address // leads back to the port
	selfAH *sideway.AH

	listenAddr string // on iWARP, which has no use for self and selfAH
}

func deviceName() string { return cmp.Or(os.Getenv("SIDEWAY_DEVICE"), softDevice) }

func openDevice(t *testing.T, name string) *sideway.Device {
	dev := must(sideway.Open(name))(t)
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	return dev
}

// openTestDevice is for the tests that connect by hand. It skips them on a device that cannot.
func openTestDevice(t *testing.T, name string) *testDevice {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	return newTestDevice(t, openDevice(t, name))
}

func newTestDevice(t *testing.T, dev *sideway.Device) *testDevice {
	s := &testDevice{dev: dev}
	s.pd = must(s.dev.AllocPD())(t)
	s.cq = must(s.dev.CQBuilder().Entries(1024).Build())(t)
	s.port = must(s.dev.QueryPort(1))(t)
	s.gids = must(s.dev.QueryGIDs(1))(t)
	if dev.Transport() == sideway.TransportIWARP {
		s.listenAddr = sidewaytest.HostPort(t, dev)
		return s
	}
	own := must(s.gids.Select())(t)
	s.self = must(ah.NewAddressHandleAttribute().SourceGID(own).DestGID(own.GID).DestLID(s.port.LID).Build())(t)
	s.selfAH = must(s.pd.CreateAH(s.self))(t)
	return s
}

func (s *testDevice) isSoft() bool { return s.dev.Name() == softDevice }

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}
