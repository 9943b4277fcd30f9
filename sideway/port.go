package sideway

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// PortState is the logical state of a port.
type PortState uint8

// The states of a port. Only an active one carries traffic.
const (
	PortDown        = PortState(driver.PortDown)
	PortInit        = PortState(driver.PortInit)
	PortArmed       = PortState(driver.PortArmed)
	PortActive      = PortState(driver.PortActive)
	PortActiveDefer = PortState(driver.PortActiveDefer)
)

func (s PortState) String() string {
	return nameOf(s, map[PortState]string{
		PortDown: "DOWN", PortInit: "INIT", PortArmed: "ARMED", PortActive: "ACTIVE", PortActiveDefer: "ACTIVE_DEFER",
	})
}

// MarshalText gives the state's name.
func (s PortState) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// nameOf gives an enum's name, or its number if a newer device has brought a new one.
func nameOf[E ~uint8 | ~uint32](value E, names map[E]string) string {
	name, ok := names[value]
	if ok {
		return name
	}
	return fmt.Sprintf("unknown (%d)", uint32(value))
}

// LinkLayer is the link layer of a port.
type LinkLayer uint8

// The link layers. RoCE runs on Ethernet.
const (
	InfiniBand LinkLayer = iota + 1
	Ethernet
	// OtherLink is a vendor's own, such as that of EFA. It routes by GID alone.
	OtherLink
)

func (l LinkLayer) String() string {
	return nameOf(l, map[LinkLayer]string{InfiniBand: "InfiniBand", Ethernet: "Ethernet", OtherLink: "other"})
}

// MarshalText gives the link layer's name.
func (l LinkLayer) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// PortAttributes are the facts of a port at one moment.
type PortAttributes struct {
	Num            uint8
	State          PortState
	LinkLayer      LinkLayer
	GRHRequired    bool // every address needs a GID, even on InfiniBand
	MaxMTU         mtu.MTU
	ActiveMTU      mtu.MTU
	MaxMessageSize int64  // bytes in one request; 2 GiB where the device does not say
	LID            ah.LID // 0 on Ethernet
	SMLID          ah.LID // of the subnet manager
	LMC            uint8  // low LID bits that select a path
	GIDTableLen    int
	PKeyTableLen   int
	RateMbps       int // 0 when unknown
}

// checkActive says why a port carries no traffic, if it does not.
func (p *PortAttributes) checkActive(device string) error {
	remedy := "check the cable and bring its interface up"
	switch p.State {
	case PortActive, PortActiveDefer:
		return nil
	case PortInit, PortArmed:
		remedy = "it waits for a subnet manager, such as opensm"
	}
	return fmt.Errorf("port %d of %s is %v: %s", p.Num, device, p.State, remedy)
}

// QueryPort returns the current attributes of a port. Ports are numbered from 1.
func (d *Device) QueryPort(port uint8) (PortAttributes, error) {
	const op = "query port"
	if err := d.enterPort(op, port); err != nil {
		return PortAttributes{}, err
	}
	defer d.obj.leave()
	raw, err := d.drv.QueryPort(port)
	if err != nil {
		return PortAttributes{}, d.failed(op, err, sentPort(port), nil)
	}
	link := InfiniBand
	switch {
	case raw.Ethernet:
		link = Ethernet
	case raw.OtherLink:
		link = OtherLink
	}
	return PortAttributes{
		Num:            port,
		State:          PortState(raw.State),
		LinkLayer:      link,
		GRHRequired:    raw.GRHRequired,
		MaxMTU:         raw.MaxMTU,
		ActiveMTU:      raw.ActiveMTU,
		MaxMessageSize: cmp.Or(raw.MaxMessageSize, maxRequestLen),
		LID:            raw.LID,
		SMLID:          raw.SMLID,
		LMC:            raw.LMC,
		GIDTableLen:    raw.GIDTableLen,
		PKeyTableLen:   raw.PKeyTableLen,
		RateMbps:       raw.RateMbps,
	}, nil
}

// QueryGIDs returns the filled slots of a port's GID table. Its Select picks a source GID.
func (d *Device) QueryGIDs(port uint8) (gid.Table, error) {
	table, err := d.readGIDs(port)
	if err != nil {
		return nil, err
	}
	return table, nil
}

// readGIDs is QueryGIDs, but with an error it also returns what the driver could read.
func (d *Device) readGIDs(port uint8) (gid.Table, error) {
	const op = "query GIDs"
	if err := d.enterPort(op, port); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	table, err := d.drv.QueryGIDs(port)
	if err != nil {
		return table, d.failed(op, err, sentPort(port), nil)
	}
	addSubnets(table)
	return table, nil
}

// QueryAllGIDs returns the filled GID slots of every port.
func (d *Device) QueryAllGIDs() (gid.Table, error) {
	if err := d.object().enter("query GIDs"); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	var all gid.Table
	for i := range d.attrs.Ports {
		table, err := d.QueryGIDs(i + 1)
		if err != nil {
			return nil, err
		}
		all = append(all, table...)
	}
	return all, nil
}

// addSubnets gives each entry the prefix of the interface address behind it. A prefix
// only breaks ties between GIDs, so one that cannot be read is left out.
func addSubnets(table gid.Table) {
	addrs, _ := net.InterfaceAddrs()
	for _, addr := range addrs {
		prefix, err := netip.ParsePrefix(addr.String())
		if err != nil {
			continue
		}
		for i := range table {
			e := &table[i]
			// Every address in a loopback prefix is local.
			isBehind := e.GID.Addr() == prefix.Addr() || prefix.Addr().IsLoopback() && prefix.Contains(e.GID.Addr())
			if isBehind && e.Type != gid.IB && !e.Subnet.IsValid() {
				e.Subnet = prefix.Masked()
			}
		}
	}
}

// QueryCounters returns a port's standard and vendor counters, under their sysfs names.
func (d *Device) QueryCounters(port uint8) (map[string]uint64, error) {
	const op = "query counters"
	if err := d.enterPort(op, port); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	counters, err := d.drv.Counters(port)
	if err != nil {
		return nil, d.failed(op, err, sentPort(port), nil)
	}
	return counters, nil
}

func sentPort(port uint8) string { return fmt.Sprintf("port %d", port) }

// enterPort starts a control call on the device, if it has that port.
func (d *Device) enterPort(op string, port uint8) error {
	if err := d.object().enter(op); err != nil {
		return err
	}
	if err := d.checkPortNum(port); err != nil {
		d.obj.leave()
		return refuse(op, err)
	}
	return nil
}

func (d *Device) checkPortNum(port uint8) error {
	if port < 1 || port > d.attrs.Ports {
		return fmt.Errorf("%s has no port %d; its ports are numbered 1 to %d", d.Name(), port, d.attrs.Ports)
	}
	return nil
}

// withActivePort runs check on the given port, which must be active. For port 0, it tries the
// active ports in order until one passes, and otherwise gives the reason of each.
func (d *Device) withActivePort(port uint8, check func(*portFacts) error) error {
	anyActive := false
	checkActive := func(p *portFacts) error {
		if err := p.checkActive(d.Name()); err != nil {
			return err
		}
		anyActive = true
		return check(p)
	}
	if port != 0 {
		return d.withPort(port, checkActive)
	}
	var reasons problems
	for i := range d.attrs.Ports {
		err := d.withPort(i+1, checkActive)
		if err == nil {
			return nil
		}
		reasons = reasons.with(err)
	}
	switch {
	case !anyActive:
		return fmt.Errorf("no port is active: %w", reasons)
	case len(reasons) == 1:
		return reasons[0]
	}
	for i, reason := range reasons {
		reasons[i] = fmt.Errorf("[port %d] %w", i+1, reason)
	}
	return fmt.Errorf("no port will do: %w", reasons)
}
