package sidewaytest

import (
	"errors"
	"testing"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// Ability is something that only some devices have.
type Ability string

// The abilities that a test can ask for.
const (
	RC            Ability = "RC queue pairs"
	UC            Ability = "UC queue pairs"
	UD            Ability = "UD queue pairs"
	SRQs          Ability = "shared receive queues"
	Multicast     Ability = "multicast"
	Atomics       Ability = "atomics"
	Windows       Ability = "memory windows"
	ImmediateData Ability = "immediate data"
	AtomicWrite   Ability = "atomic write"
	Flush         Ability = "flush"
	SRQResize     Ability = "way to resize a shared receive queue"
	ChosenAddress Ability = "way to register memory at a chosen address"
	// ManualConnect is Prepare, Connect, package connecter and the steps to RTR and RTS, which iWARP lacks.
	ManualConnect Ability = "way to connect but package cm"
	// Retries are those of InfiniBand and RoCE, with their counts and timers. On iWARP a send that
	// finds no receive ends the connection.
	Retries Ability = "retry counts and timers"
	RoCE    Ability = "RoCE on port 1"
	QPReuse Ability = "way to use a queue pair again after RESET"
	QPQuery Ability = "way to query a queue pair"
)

// Needs skips the test unless the device of Open has all of these. It lets one suite run on
// every NIC and profile.
func Needs(t testing.TB, abilities ...Ability) {
	t.Helper()
	dev := open(t)
	defer dev.Close()
	for _, ability := range abilities {
		if !has(t, dev, ability) {
			t.Skipf("this device has no %s", ability)
		}
	}
}

// Has reports whether the device of Open has an ability, for a test of which only a part needs it.
func Has(t testing.TB, ability Ability) bool {
	t.Helper()
	dev := open(t)
	defer dev.Close()
	return has(t, dev, ability)
}

func has(t testing.TB, dev *sideway.Device, ability Ability) bool {
	t.Helper()
	attrs := dev.Attributes()
	switch ability {
	case RC:
		return hasTransport(t, dev, qpstate.RC)
	case UC:
		return hasTransport(t, dev, qpstate.UC)
	case UD:
		return hasTransport(t, dev, qpstate.UD)
	case SRQs:
		return attrs.Limits.MaxSRQ > 0
	case Multicast:
		return attrs.Limits.MaxMulticastGroups > 0
	case Atomics:
		return attrs.Features.Atomics
	case Windows:
		return attrs.Features.MemoryWindows
	case RoCE:
		return dev.Transport() == sideway.TransportRoCE
	case ImmediateData:
		return attrs.Features.ImmediateData
	case AtomicWrite:
		return attrs.Features.AtomicWrite
	case Flush:
		return attrs.Features.Flush
	case SRQResize:
		return attrs.Features.SRQResize
	case ChosenAddress:
		return attrs.Features.ChosenAddress
	case ManualConnect, Retries:
		return dev.Transport() != sideway.TransportIWARP
	case QPReuse:
		quirks := bridge.QuirksOf(dev)
		return !quirks.NoInitAfterReset && !quirks.IgnoresReset
	case QPQuery:
		return !bridge.QuirksOf(dev).NoQPQuery
	}
	t.Fatalf("sidewaytest: %q is no ability: use a constant such as sidewaytest.UD", ability)
	return false
}

// hasTransport tries to build a queue pair, since no attribute lists the transports. What it makes is closed
// with the device.
func hasTransport(t testing.TB, dev *sideway.Device, transport qpstate.Transport) bool {
	t.Helper()
	pd, err := dev.AllocPD()
	check(t, err)
	cq, err := dev.CQBuilder().Build()
	check(t, err)
	_, err = pd.QPBuilder().Transport(transport).SendCQ(cq).RecvCQ(cq).Build()
	if errors.Is(err, errors.ErrUnsupported) {
		return false
	}
	check(t, err)
	return true
}
