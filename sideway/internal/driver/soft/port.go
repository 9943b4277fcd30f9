package soft

import (
	"cmp"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type port struct {
	// shape is how the port was made. Its Down and GIDs are only the first values of down and gids.
	shape PortShape
	dev   *Device
	down  atomic.Bool
	gids  atomic.Pointer[gid.Table]
	// ipoib is the IP address of an InfiniBand port.
	ipoib netip.Addr
	wire  wire

	// counts is the counters that have been moved here from QPs, and the port's own. The device's lock guards
	// them.
	counts counts
}

func (p *port) attributes() driver.PortAttributes {
	attr := driver.PortAttributes{
		State:          driver.PortActive,
		Ethernet:       !p.shape.InfiniBand,
		GRHRequired:    p.needsGRH(),
		MaxMTU:         mtu.MTU4096,
		ActiveMTU:      p.shape.MTU,
		MaxMessageSize: p.shape.MaxMessageSize,
		LID:            p.shape.LID,
		GIDTableLen:    p.shape.GIDTableLen,
		PKeyTableLen:   len(p.shape.PKeys),
	}
	nic := p.dev.nic
	_, limit := p.wire.settings()
	attr.RateMbps = cmp.Or(limit, nic.reportedMbps)
	attr.OtherLink = nic.unspecifiedLink
	if p.shape.InfiniBand && !attr.OtherLink {
		attr.SMLID = 1
	}
	if nic.iwarp {
		attr.GRHRequired = false
		attr.GIDTableLen = 1
		attr.PKeyTableLen = 0
	}
	if nic.hidesMessageLimit {
		attr.MaxMessageSize = 0
	}
	if p.down.Load() {
		attr.State = driver.PortDown
	}
	return attr
}

func (p *port) needsGRH() bool { return p.shape.GRHRequired || !p.shape.InfiniBand }

// route checks an address as the kernel would, and returns what packets to it carry.
func (p *port) route(to ah.Address) (route, error) {
	r := route{serviceLevel: to.ServiceLevel}
	if p.shape.InfiniBand {
		r.sourceLID = p.shape.LID
		r.destLID = to.DestLID
	}
	if !to.Global {
		if p.needsGRH() {
			return r, syscall.EINVAL
		}
		return r, nil
	}
	if !within(to.SourceGIDIndex, 0, p.shape.GIDTableLen-1) {
		return r, syscall.EINVAL
	}
	source, ok := p.gids.Load().Lookup(to.Port, to.SourceGIDIndex)
	if !ok {
		return r, syscall.ENODATA
	}
	if !p.shape.InfiniBand && (to.DestGID.IsZero() || !source.Reaches(to.DestGID)) {
		return r, syscall.EINVAL
	}
	r.global = 1
	r.gidType = source.Type
	r.source = source.GID
	r.dest = to.DestGID
	r.hopLimit = to.HopLimit
	r.trafficClass = to.TrafficClass
	r.flowLabel = to.FlowLabel
	return r, nil
}

// up reports whether packets pass the port.
func (p *port) up() bool { return !p.down.Load() && !p.dev.silent.Load() }

func (p *port) hasGID(address *gid.GID, t gid.Type) bool {
	table := *p.gids.Load()
	for i := range table {
		e := &table[i]
		if e.GID == *address && e.Type == t {
			return true
		}
	}
	return false
}

// canSend reports whether a packet can leave by a route, and its reply can come back.
func (p *port) canSend(r *route) bool {
	return p.up() && (r.global == 0 || p.hasGID(&r.source, r.gidType))
}

// onSameNetwork reports whether the port is up, and has the link layer and header that a packet's route uses.
func (p *port) onSameNetwork(r *route) bool {
	return p.up() && p.shape.InfiniBand == (r.gidType == gid.IB) && (r.global != 0 || !p.needsGRH())
}

// isDestination reports whether a unicast packet is addressed to the port.
func (p *port) isDestination(r *route) bool {
	return r.destLID == p.shape.LID && (r.global == 0 || p.hasGID(&r.dest, r.gidType))
}

// counter indexes counts.
type counter int

const (
	sentPackets counter = iota
	sentBytes
	receivedPackets
	receivedBytes
	sends
	received
	duplicates
	outOfSequence
	sentRNR
	receivedRNR
	retries
	retriesExceeded
	rnrRetriesExceeded
	linkDowned
	discarded
	counters
)

// counts is a set of counters. Each queue keeps its own under its lock, so that QPs share no cache line.
type counts [counters]uint64

func (c *counts) add(other *counts) {
	for i, n := range other {
		c[i] += n
	}
}

// named returns the counters under the names that sysfs has for Soft-RoCE.
func (c *counts) named() map[string]uint64 {
	const word = 4 // the unit of the data counters
	return map[string]uint64{
		"port_xmit_packets":      c[sentPackets],
		"port_rcv_packets":       c[receivedPackets],
		"port_xmit_data":         c[sentBytes] / word,
		"port_rcv_data":          c[receivedBytes] / word,
		"port_xmit_discards":     c[discarded],
		"sent_pkts":              c[sentPackets],
		"rcvd_pkts":              c[receivedPackets],
		"rdma_sends":             c[sends],
		"rdma_recvs":             c[received],
		"duplicate_request":      c[duplicates],
		"out_of_seq_request":     c[outOfSequence],
		"send_rnr_err":           c[sentRNR],
		"rcvd_rnr_err":           c[receivedRNR],
		"completer_retry_err":    c[retries],
		"retry_exceeded_err":     c[retriesExceeded],
		"retry_rnr_exceeded_err": c[rnrRetriesExceeded],
		"link_downed":            c[linkDowned],
	}
}
