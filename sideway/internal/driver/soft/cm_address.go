package soft

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// A loopback address stands for whichever software device listens there. Any other address
// must be in a device's GID table.

const (
	cmDefaultAckTimeout = 17 // the kernel's default on RoCE
	cmBindTries         = 4
)

func cmLoopback(like netip.Addr) netip.Addr {
	if like.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// cmSource returns the best GID that passes the filters, on a port that is up if there is one.
func (d *Device) cmSource(filters ...gid.Filter) (best gid.Entry, ok bool) {
	for _, p := range d.ports {
		entry, err := p.gids.Load().Select(filters...)
		if err == nil && !p.down.Load() {
			return entry, true
		}
		if err == nil && !ok {
			best = entry
			ok = true
		}
	}
	return best, ok
}

func cmExactly(addr netip.Addr) gid.Filter {
	return gid.InSubnet(netip.PrefixFrom(addr.WithZone(""), addr.BitLen()))
}

// cmSourceAt returns the GID that an IP address of the device stands for.
func (d *Device) cmSourceAt(addr netip.Addr, filters ...gid.Filter) (gid.Entry, bool) {
	for _, p := range d.ports {
		if p.shape.InfiniBand && p.ipoib == addr {
			entry, err := p.gids.Load().Select(filters...)
			return entry, err == nil
		}
	}
	if d.nic.port.InfiniBand {
		return gid.Entry{}, false // as on a NIC, a GID is no IP address there
	}
	return d.cmSource(append(slices.Clip(filters), cmExactly(addr))...)
}

// IPoIB returns the IP address of an InfiniBand or iWARP port, which its GIDs do not tell.
func (m cmManager) IPoIB(port uint8) netip.Addr {
	p := m.dev.port(port)
	if !m.dev.nic.iwarp {
		return p.ipoib
	}
	entry, err := p.gids.Load().Select()
	if err != nil {
		return netip.Addr{}
	}
	return entry.GID.Addr()
}

// addressStatus reports whether an open device of this process has an address, and whether such a device can
// answer.
func addressStatus(addr netip.Addr) (exist, answer bool) {
	for key := range openDevices.Range {
		dev := key.(*Device)
		source, ok := dev.cmSourceAt(addr)
		if ok {
			exist = true
			answer = answer || dev.port(source.Port).up()
		}
	}
	return exist, answer
}

func (id *cmID) Bind(addr netip.AddrPort) (driver.CMRoute, error) {
	ip := addr.Addr().WithZone("")
	source, ok := id.dev.cmSourceAt(ip)
	if !ok && ip.IsLoopback() {
		source, ok = id.dev.cmSource()
	}
	if !ok && !ip.IsUnspecified() {
		return driver.CMRoute{}, syscall.ENODEV
	}
	port, err := id.claim(ip, addr.Port())
	if err != nil {
		return driver.CMRoute{}, err
	}
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	id.state = cmBound
	id.source = source
	id.local = netip.AddrPortFrom(ip, port)
	id.reportRemoval()
	return id.route(), nil
}

// claim reserves a port, or any free one for 0. It works on files, and so runs without the lock. That is
// safe, since other goroutines read only the binding of a listener.
func (id *cmID) claim(ip netip.Addr, port uint16) (_ uint16, err error) {
	n := id.node
	id.binding.addr = ip
	if port == 0 {
		port, err = n.claimAny(id.space, id.binding)
	} else {
		err = n.claim(n.port(id.space, port), id.binding, cmBindTries)
	}
	if err == nil {
		id.claimed = n.port(id.space, port)
	}
	return port, err
}

func (id *cmID) Listen() error {
	shared := id.binding
	if shared.reuse { // a listener cannot share its port
		alone := shared
		alone.reuse = false
		if err := id.node.claim(id.claimed, alone, cmBindTries); err != nil {
			return err
		}
		id.claimed.remove(shared)
		id.binding = alone
	}
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	id.state = cmListening
	id.node.listeners[id] = struct{}{}
	return nil
}

func (id *cmID) ResolveAddr(dest netip.AddrPort, _ time.Duration) error {
	ip := dest.Addr().WithZone("")
	if ip.IsUnspecified() {
		ip = cmLoopback(ip)
	}
	source, errno := id.sourceFor(ip)
	local := id.local
	if errno == 0 && (!local.IsValid() || local.Addr().IsUnspecified()) {
		from := source.GID.Addr()
		if from.Is4() != ip.Is4() {
			from = cmLoopback(ip)
		}
		port := local.Port()
		if !local.IsValid() {
			var err error
			port, err = id.claim(from, 0)
			if err != nil {
				return err
			}
		}
		local = netip.AddrPortFrom(from, port)
	}
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	if errno != 0 {
		id.onEvent(driver.CMEvent{Type: driver.CMAddrError, Errno: errno})
		return nil
	}
	id.state = cmAddrResolved
	id.source = source
	id.local = local
	id.remote = netip.AddrPortFrom(ip, dest.Port())
	id.onEvent(driver.CMEvent{Type: driver.CMAddrResolved, Route: id.route()})
	id.reportRemoval()
	return nil
}

// sourceFor chooses the GID from which the id will reach dest.
func (id *cmID) sourceFor(dest netip.Addr) (gid.Entry, syscall.Errno) {
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	known, _ := addressStatus(dest)
	if !known && !dest.IsLoopback() && !(id.datagram() && dest.IsMulticast()) {
		return gid.Entry{}, syscall.ENODEV
	}
	source := id.source
	ok := id.source.Port != 0
	if !ok && !dest.IsLoopback() {
		source, ok = id.dev.cmSource(gid.ForPeer(gid.FromAddr(dest)))
	}
	if !ok {
		source, ok = id.dev.cmSource()
	}
	if !ok || id.dev.port(source.Port).down.Load() {
		return source, syscall.ENETUNREACH
	}
	return source, 0
}

func (id *cmID) ResolveRoute(time.Duration) error {
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	id.path.MTU = id.dev.port(id.source.Port).shape.MTU
	id.path.AckTimeout = cmp.Or(id.ackTimeoutOr(0), cmDefaultAckTimeout)
	id.path.FlowLabel = rand.Uint32N(uint32(ah.MaxFlowLabel)) + 1
	id.state = cmRouteResolved
	id.onEvent(driver.CMEvent{Type: driver.CMRouteResolved})
	return nil
}

func (id *cmID) ackTimeoutOr(fallback uint8) uint8 {
	if id.ackTimeout != nil {
		return *id.ackTimeout
	}
	return fallback
}

// pathTo returns the address of a port or a group, as seen from this id.
func (id *cmID) pathTo(to gid.GID, lid ah.LID) ah.Address {
	return ah.Address{
		Port: id.source.Port, DestLID: lid, Global: true, DestGID: to,
		SourceGIDIndex: id.source.Index, SourceGIDSet: true, HopLimit: ah.DefaultHopLimit,
		TrafficClass: ah.TrafficClass(id.path.TrafficClass), FlowLabel: ah.FlowLabel(id.path.FlowLabel),
	}
}

func (id *cmID) QPAttributes(state qpstate.State) (qpstate.Attributes, error) {
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	attrs := qpstate.Attributes{State: state, Port: id.source.Port}
	port := id.dev.port(id.source.Port)
	if port != nil {
		// Like the kernel, prefer full membership of the default partition.
		attrs.PKeyIndex = uint16(max(0, slices.Index(port.shape.PKeys, 0xffff)))
	}
	hasPeer := id.in(cmRequestReceived, cmReplySent, cmReplyReceived, cmEstablished)
	switch {
	case id.dev.nic.iwarp:
		attrs.Access = qpstate.RemoteWrite | qpstate.RemoteRead
	case id.datagram():
		attrs.QKey = driver.UDPQKey
	case id.state > cmEstablished, !hasPeer && state != qpstate.Init:
		return attrs, syscall.EINVAL
	case state == qpstate.RTR:
		attrs.AddressVector = id.pathTo(id.peer.GID, id.peer.LID)
		attrs.PathMTU = id.path.MTU
		attrs.DestQPNum = id.peer.QPNum
		attrs.RQPSN = id.self.PSN
		attrs.MaxDestReadAtomic = id.peer.InitiatorDepth
	case state == qpstate.RTS:
		attrs.SQPSN = id.peer.PSN
		attrs.MaxReadAtomic = id.peer.ResponderResources
		attrs.Timeout = qpstate.Timeout(id.ackTimeoutOr(id.path.AckTimeout))
		attrs.RetryCount = qpstate.RetryCount(id.path.RetryCount)
		attrs.RNRRetry = qpstate.RNRRetry(id.peer.RNRRetry)
	}
	return attrs, nil
}

// Join only reports the group's address, since there is no switch to tell.
func (id *cmID) Join(group netip.Addr, _ bool) error {
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	mgid := gid.FromAddr(group)
	mlid := ah.LID(0)
	if id.source.Type != gid.RoCEv2 && group.Is4() {
		mgid[0] = 0xff
		mgid[1] = 0x0e
	}
	if id.dev.port(id.source.Port).shape.InfiniBand {
		mlid = firstGroupLID
	}
	id.onEvent(driver.CMEvent{
		Type: driver.CMMulticastJoin, Group: group, Address: id.pathTo(mgid, mlid),
		Params: driver.CMParams{QPNum: qpstate.QPNum(multicastQP)}, QKey: driver.UDPQKey,
	})
	return nil
}

func (id *cmID) Leave(netip.Addr) error { return nil }
