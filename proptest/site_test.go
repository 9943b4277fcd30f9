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
	// patience bounds every wait. Emulation on a busy host is slow.
	patience = 30 * time.Second
)

// site is an open device and its first port. All the cases of a test share it.
type site struct {
	dev  *sideway.Device
	pd   *sideway.PD
	cq   *sideway.CQ
	port sideway.PortAttributes
	gids gid.Table
	self ah.Address // leads back to the port
	home *sideway.AH

	listenAddr string // on iWARP, which has no use for self and home
}

func deviceName() string { return cmp.Or(os.Getenv("SIDEWAY_DEVICE"), softDevice) }

func openDevice(t *testing.T, name string) *sideway.Device {
	dev := must(sideway.Open(name))(t)
	t.Cleanup(func() { require.NoError(t, dev.Close()) })
	return dev
}

// openSite is for the tests that connect by hand. It skips them on a device that cannot.
func openSite(t *testing.T, name string) *site {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	return newSite(t, openDevice(t, name))
}

func newSite(t *testing.T, dev *sideway.Device) *site {
	s := &site{dev: dev}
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
	s.home = must(s.pd.CreateAH(s.self))(t)
	return s
}

func (s *site) isSoft() bool { return s.dev.Name() == softDevice }

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}
