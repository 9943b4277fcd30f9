package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Query is what Lookup looks for. Hosts are names, or IPv4 or IPv6 addresses; services are
// names or port numbers.
type Query struct {
	Source        string
	SourceService string
	Destination   string
	// Service is the destination's port, or with Passive the one to listen on.
	Service string
	// Passive asks for addresses to listen on: those of Source, or every address if it is empty.
	Passive   bool
	PortSpace PortSpace
	Resolver  *net.Resolver // nil is the default one
}

// AddrInfo is a pair of addresses for Bind or ResolveAddr.
type AddrInfo struct {
	Source      netip.AddrPort // the zero value leaves the choice to the routing table
	Destination netip.AddrPort // the zero value for a passive query
}

// Lookup turns names into addresses, as rdma_getaddrinfo does. It gives at least one, with
// IPv4 first, and only pairs of one family.
func Lookup(ctx context.Context, q Query) ([]AddrInfo, error) {
	infos, err := q.lookup(ctx)
	return infos, newError("look up", netip.AddrPort{}, err)
}

func (q Query) lookup(ctx context.Context) (infos []AddrInfo, err error) {
	if err := q.PortSpace.check(); err != nil {
		return nil, err
	}
	if q.Passive {
		if q.Destination != "" {
			return nil, errors.New("a passive query has no Destination; put the host to listen on in Source")
		}
		sources, err := q.addresses(ctx, cmp.Or(q.Source, "::"), cmp.Or(q.Service, q.SourceService))
		for _, source := range sources {
			infos = append(infos, AddrInfo{Source: source})
		}
		return infos, err
	}
	dests, err := q.addresses(ctx, cmp.Or(q.Destination, "127.0.0.1"), q.Service)
	if err != nil {
		return nil, err
	}
	sources := []netip.AddrPort{{}}
	switch {
	case q.Source != "":
		sources, err = q.addresses(ctx, q.Source, q.SourceService)
	case q.SourceService != "":
		var port uint16
		port, err = q.port(ctx, q.SourceService)
		sources = []netip.AddrPort{netip.AddrPortFrom(netip.IPv4Unspecified(), port), netip.AddrPortFrom(netip.IPv6Unspecified(), port)}
	}
	if err != nil {
		return nil, err
	}
	for _, dest := range dests {
		i := slices.IndexFunc(sources, func(source netip.AddrPort) bool { return canReach(source, dest) })
		if i >= 0 {
			infos = append(infos, AddrInfo{Source: sources[i], Destination: dest})
		}
	}
	if len(infos) == 0 {
		return nil, mixedFamilies(sources[0], dests[0])
	}
	return infos, nil
}

// canReach reports whether source is of the IP family of dest, or is left open.
func canReach(source, dest netip.AddrPort) bool {
	return !source.IsValid() || source.Addr().Is4() == dest.Addr().Is4()
}

func mixedFamilies(source, dest netip.AddrPort) error {
	return fmt.Errorf("the source %v and the destination %v are of different IP families", source.Addr(), dest.Addr())
}

func (q Query) port(ctx context.Context, service string) (uint16, error) {
	port, err := q.Resolver.LookupPort(ctx, q.PortSpace.network(), strings.TrimSpace(service))
	return uint16(port), err
}

// addresses looks a host and a service up, and puts IPv4 first.
func (q Query) addresses(ctx context.Context, host, service string) ([]netip.AddrPort, error) {
	port, err := q.port(ctx, service)
	if err != nil {
		return nil, err
	}
	host = strings.Trim(strings.TrimSpace(host), "[]")
	found, err := q.Resolver.LookupIPAddr(ctx, host) // LookupNetIP would drop the zones
	if err != nil {
		return nil, err
	}
	all := make([]netip.AddrPort, len(found))
	for i, ip := range found {
		addr, _ := netip.AddrFromSlice(ip.IP)
		all[i] = netip.AddrPortFrom(addr.Unmap().WithZone(ip.Zone), port)
	}
	slices.SortStableFunc(all, func(a, b netip.AddrPort) int { return cmp.Compare(a.Addr().BitLen(), b.Addr().BitLen()) })
	return all, nil
}

// lookup finds the addresses of a "host:port".
func (c Config) lookup(ctx context.Context, address string, passive bool) ([]AddrInfo, error) {
	host, service, err := net.SplitHostPort(strings.TrimSpace(address))
	if err != nil {
		return nil, newError("look up", netip.AddrPort{}, fmt.Errorf("%w; write host:port, or [host]:port for IPv6", err))
	}
	q := Query{Service: service, Passive: passive, PortSpace: c.PortSpace, Resolver: c.Resolver}
	if passive {
		q.Source = host
		return Lookup(ctx, q)
	}
	q.Destination = host
	q.Source, q.SourceService, err = net.SplitHostPort(strings.TrimSpace(c.Source))
	if err != nil {
		q.Source = strings.TrimSpace(c.Source) // it has no port
	}
	return Lookup(ctx, q)
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }
