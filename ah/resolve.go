package ah

import (
	"fmt"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
)

// PortFacts is what [Address.Resolve] needs to know about the local port.
type PortFacts struct {
	Num         uint8
	Ethernet    bool      // the link layer is Ethernet, so the port speaks RoCE
	NoLIDs      bool      // the link layer is a vendor's own, such as EFA's, and routes by GID alone
	GRHRequired bool      // an InfiniBand port that takes global addresses only
	GIDs        gid.Table // entries of other ports are ignored
}

// Resolve checks a against the port that will use it, and returns it complete: with the port, and
// if it is global with a hop limit and the source's slot and GID. It refuses addresses that the kernel
// would answer with a bare errno, and those that it would accept though no packet could arrive.
func (a Address) Resolve(port PortFacts) (Address, error) {
	a = a.withDefaults(port.Num)
	if err := a.Validate(); err != nil {
		if a.Global && a.DestGID.IsUnspecified() {
			// The peer has probably read an empty slot. Its table is often like ours, so list our filled ones.
			err = errors.Errorf("%v; filled slots here: %v", err, port.GIDs)
		}
		return Address{}, err
	}
	if err := a.checkLinkLayer(port); err != nil {
		return Address{}, err
	}
	if !a.Global {
		return a, nil
	}
	source, err := a.source(port)
	if err != nil {
		return Address{}, err
	}
	a.SourceGIDIndex = source.Index
	a.SourceGIDSet = true
	a.SourceGID = source.GID
	return a, nil
}

func (a Address) checkLinkLayer(port PortFacts) error {
	switch {
	case a.Port != port.Num:
		return errors.Errorf("ah: the address is for port %d, but the queue pair is on port %d: leave Port unset to inherit it", a.Port, port.Num)
	case port.Ethernet && !a.Global:
		return errors.Errorf("ah: port %d is RoCE and needs a destination GID, not only LID %d: set DestGID", port.Num, a.DestLID)
	case port.Ethernet:
		return nil
	case (port.GRHRequired || port.NoLIDs) && !a.Global:
		return errors.Errorf("ah: port %d requires a GRH and so needs a destination GID, not only LID %d: set DestGID", port.Num, a.DestLID)
	case port.NoLIDs:
		return nil
	case a.Global && a.DestGIDType != gid.IB:
		return errors.Errorf("ah: port %d is InfiniBand, but peer %v is %v: use an Ethernet port", port.Num, a.DestGID, a.DestGIDType)
	case a.DestLID == 0:
		return errors.Errorf("ah: port %d is InfiniBand and cannot reach destination LID 0: "+
			"set DestLID to the peer's; if that is 0, start a subnet manager", port.Num)
	}
	return nil
}

// source returns the entry that a names, if it suits the destination, or else chooses one.
func (a Address) source(port PortFacts) (gid.Entry, error) {
	if !a.SourceGIDSet {
		return a.bestSource(port)
	}
	entry, ok := port.GIDs.Lookup(port.Num, a.SourceGIDIndex)
	switch {
	case !ok:
		return entry, errors.Errorf("ah: source GID slot %d of port %d is empty: leave the source unset, or use one of the filled slots: %v",
			a.SourceGIDIndex, port.Num, port.GIDs)
	case !a.SourceGID.IsZero() && a.SourceGID != entry.GID:
		return entry, errors.Errorf("ah: the GID table has changed: slot %d holds %v, not %v; select again from the filled slots: %v",
			entry.Index, entry.GID, a.SourceGID, port.GIDs)
	case !entry.Reaches(a.DestGID):
		return entry, errors.Errorf("ah: source %v and destination %v are of different IP families: %s", entry, a.DestGID, a.advice(port))
	case a.DestGIDType != gid.IB && a.DestGIDType != entry.Type:
		return entry, errors.Errorf("ah: source %v cannot reach %v, which speaks %v: %s", entry, a.DestGID, a.DestGIDType, a.advice(port))
	}
	return entry, nil
}

func (a Address) bestSource(port PortFacts) (gid.Entry, error) {
	var version gid.Filter
	if a.DestGIDType != gid.IB {
		version = gid.OfType(a.DestGIDType)
	}
	return port.GIDs.Select(gid.OnPort(port.Num), gid.ForPeer(a.DestGID), version)
}

func (a Address) advice(port PortFacts) string {
	if best, err := a.bestSource(port); err == nil {
		return fmt.Sprintf("use %v, or leave the source unset", best)
	}
	return fmt.Sprintf("no slot would do, so add such an address or use another of the peer's; filled slots: %v", port.GIDs)
}
