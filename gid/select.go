package gid

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

// ErrNotFound is wrapped by the errors of [Table.Select].
var ErrNotFound = errors.New("gid: no usable source GID")

// MaxSourceIndex is the last slot that an address can name. Some tables are longer.
const MaxSourceIndex = 255

// Select chooses the entry to send from. Among the filled slots up to [MaxSourceIndex] that pass
// every filter it prefers, in this order:
//
//  1. an entry whose interface is visible;
//  2. with [ForPeer], the peer's own address, then its subnet, then its IP family;
//  3. RoCE v2 to RoCE v1;
//  4. a routable address to a link-local one, and then IPv4 to IPv6;
//  5. the lowest port and index, which on InfiniBand is slot 0.
//
// The order of the table does not matter. When nothing passes, Select never falls back to slot 0:
// its error wraps [ErrNotFound] and lists the filled slots.
func (t Table) Select(filters ...Filter) (Entry, error) {
	var peer GID
	for _, f := range filters {
		if f.kind == byPeer {
			peer = f.peer
		}
	}
	var best Entry
	for _, e := range t {
		filteredOut := slices.ContainsFunc(filters, func(f Filter) bool { return !f.keeps(e) })
		if filteredOut || e.IsEmpty() || e.Index > MaxSourceIndex {
			continue
		}
		if best.IsEmpty() || compare(e, best, peer) < 0 {
			best = e
		}
	}
	if best.IsEmpty() {
		return Entry{}, t.notFound(filters)
	}
	return best, nil
}

// compare is negative when a is the better source.
func compare(a, b Entry, peer GID) int {
	rankA, rankB := rank(a, peer), rank(b, peer)
	return cmp.Or(slices.Compare(rankA[:], rankB[:]), bySlot(a, b))
}

// rank scores e on each of Select's preferences; lower is better.
func rank(e Entry, peer GID) [5]int {
	if e.Type == IB {
		return [5]int{2} // below every RoCE entry; among InfiniBand entries, the slot decides
	}
	var hidden, version, scope, family int
	if e.Netdev == "" {
		hidden = 1
	}
	if e.Type != RoCEv2 {
		version = 1
	}
	if e.GID.IsLinkLocal() {
		scope = 1
	}
	if !e.GID.IsIPv4() {
		family = 1
	}
	return [5]int{hidden, distance(e, peer), version, scope, family}
}

// distance scores how near e is to the peer: its own address, its subnet, its IP family, or none of those.
func distance(e Entry, peer GID) int {
	switch {
	case peer.IsZero(), e.GID == peer:
		return 0
	case contains(e.Subnet, peer), e.GID.IsLinkLocal() && peer.IsLinkLocal():
		return 1
	case e.GID.IsIPv4() == peer.IsIPv4():
		return 2
	default:
		return 3
	}
}

func (t Table) notFound(filters []Filter) error {
	if !slices.ContainsFunc(t, func(e Entry) bool { return !e.IsEmpty() }) {
		return errors.WithStack(fmt.Errorf("%w: no RoCE address in this network namespace; "+
			"bring the device's network interface up here and give it an IP address", ErrNotFound))
	}
	var wanted []string
	for _, f := range filters {
		if f.kind != keepAll {
			wanted = append(wanted, f.String())
		}
	}
	if slices.ContainsFunc(t, func(e Entry) bool { return e.Index > MaxSourceIndex }) {
		wanted = append(wanted, fmt.Sprintf("in a slot up to %d", MaxSourceIndex))
	}
	return errors.WithStack(fmt.Errorf("%w: none is %s; add such an address or use one of the filled slots: %v",
		ErrNotFound, strings.Join(wanted, " and "), t.String()))
}
