package connecter

import (
	"fmt"
	"slices"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
)

// offer is an address under which the listener's queue pair can be reached. The listener
// speaks first, so it offers all that it has, and the dialer chooses for both.
type offer struct {
	GID  gid.GID  `json:"gid"`
	Type gid.Type `json:"gid_type"`
}

func offerOf(e gid.Entry) offer { return offer{e.GID, e.Type} }

func (o offer) String() string { return fmt.Sprintf("%v (%v)", o.GID, o.Type) }

// rankSources returns the entries that pass the filters, best first.
func rankSources(table gid.Table, filters []gid.Filter) (best gid.Table) {
	table = slices.Clone(table)
	for len(best) < maxOffers {
		next, err := table.Select(filters...)
		if err != nil {
			break // none is left
		}
		best = append(best, next)
		table = slices.DeleteFunc(table, func(e gid.Entry) bool { return e == next })
	}
	return best
}

// matchOffer chooses a source and an offer of the same RoCE version and IP family.
func matchOffer(sources gid.Table, offers []offer) (source gid.Entry, chosen offer, err error) {
	var lowest []int
	for _, o := range offers {
		e, err := sources.Select(gid.OfType(o.Type), gid.ForPeer(o.GID))
		if err != nil {
			continue
		}
		cost := pairCost(e, o)
		if lowest == nil || slices.Compare(cost, lowest) < 0 {
			source = e
			chosen = o
			lowest = cost
		}
	}
	if lowest == nil {
		const shown = 8
		return source, chosen, errors.Errorf("the two ports share no RoCE version and IP family, or link layer; "+
			"add an address, or widen GIDFilters: the listener has %v, and the dialer %v",
			offers[:min(len(offers), shown)], sources[:min(len(sources), shown)])
	}
	return source, chosen, nil
}

// pairCost ranks a source and an offer, lowest first: RoCE v2 comes before v1, and then the pairs
// come in the order of how likely it is that a route joins the two.
func pairCost(e gid.Entry, o offer) []int {
	var v1, distance int
	if o.Type == gid.RoCEv1 {
		v1 = 1
	}
	switch {
	case e.GID.IsLinkLocal() != o.GID.IsLinkLocal():
		distance = 3
	case e.GID.IsLinkLocal():
		distance = 2
	case !e.Subnet.Contains(o.GID.Addr()):
		distance = 1
	}
	return []int{v1, distance}
}
