package testbed

import (
	"net/netip"
	"testing"
)

// End is one end of a Link.
type End struct {
	Device    string     // the RDMA device
	Interface string     // the network interface under it
	Addr      netip.Addr // its address, which on RoCE is also its GID at GIDIndex

	// These are for the virtual machine.
	mac   string
	table int // routes the traffic that leaves through this end
}

// Link is two devices, other than Device, with a cable between them that a test can spoil.
type Link struct {
	A, B End
	Cable
}

// Cable is what a test can do to a Link.
type Cable interface {
	// SetLoss drops that percentage of the packets in each direction, at random. At
	// 100 each end sees what it would if the other's host had died.
	SetLoss(percent float64)
	// Dropped counts the packets that SetLoss has dropped, both directions together.
	// A test of loss should require that it rose.
	Dropped() int
	// Down takes both ports down, and waits until they say so.
	Down()
	// Up undoes Down, and waits until both ports are active and have their GIDs.
	Up()
}

// NewLink makes a link with no loss, for the length of the test.
func NewLink(t testing.TB) *Link {
	t.Helper()
	Require(t)
	if OnModel() {
		return newModelLink(t)
	}
	pair := newVeth(t)
	return &Link{A: pair.A, B: pair.B, Cable: pair}
}
