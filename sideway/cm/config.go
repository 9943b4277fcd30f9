package cm

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	defaultBacklog        = 1024
	defaultResolveTimeout = 2 * time.Second
	maxResolveTimeout     = math.MaxInt32 * time.Millisecond
)

// PortSpace says what an id is for. Each space has its own ports. They are separate from those of
// sockets, except on iWARP.
type PortSpace uint8

// The port spaces.
const (
	// TCP is for connections, over RC queue pairs.
	TCP PortSpace = iota
	// UDP is for finding a peer's UD queue pair, and for multicast.
	UDP
	// IB is RDMA_PS_IB: connections as in TCP, under InfiniBand's own range of service ids. It is for
	// peers that listen there. Addresses are IP addresses all the same, and iWARP does not have it.
	IB
)

func (s PortSpace) String() string {
	switch s {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case IB:
		return "ib"
	}
	return fmt.Sprintf("PortSpace(%d)", uint8(s))
}

func (s PortSpace) check() error {
	if s > IB {
		return fmt.Errorf("%v is not TCP, UDP or IB", s)
	}
	return nil
}

func (s PortSpace) driver() driver.PortSpace {
	switch s {
	case UDP:
		return driver.PortSpaceUDP
	case IB:
		return driver.PortSpaceIB
	default:
		return driver.PortSpaceTCP
	}
}

// network names the list of services in which a port's name is looked up.
func (s PortSpace) network() string {
	if s == UDP {
		return "udp"
	}
	return "tcp"
}

func (s PortSpace) transport() qpstate.Transport {
	if s == UDP {
		return qpstate.UD
	}
	return qpstate.RC
}

// Config describes ids. The zero value works, and a listener's requests inherit its Config.
type Config struct {
	// Device is the only device that the ids may use; they never close it. A listener rejects
	// requests that arrive on another. If nil it is that of the objects in QP, or else the address decides.
	Device *sideway.Device
	// PortSpace is TCP unless set.
	PortSpace PortSpace
	// QP describes the queue pair that Connect and Accept make for an id that has none.
	QP QPConfig

	// Source is the local "host" or "host:port" of Dial and Resolve. The routing table
	// decides if it is empty.
	Source string
	// Resolver looks up names; nil is the default one.
	Resolver *net.Resolver
	// ResolveTimeout bounds the search for an address, and for a route. The default is 2 s.
	ResolveTimeout time.Duration

	// Backlog is how many requests may wait for Next; further ones are rejected. The default is 1,024.
	Backlog int

	// AckTimeout is how long a QP waits before it sends again. Zero takes it from the route.
	AckTimeout qpstate.Timeout
	// TOS is the type of service of the side that connects. It becomes the traffic class of both
	// sides, and selects their service level. Zero takes the system's default.
	TOS uint8
	// ReuseAddr lets ids that do not listen bind to the same address and port.
	ReuseAddr bool
	// IPv6Only keeps IPv4 requests from a listener on the unspecified IPv6 address.
	IPv6Only bool
}

// complete checks c and fills in its defaults.
func (c Config) complete() (Config, error) {
	switch {
	case c.Backlog < 0:
		return c, fmt.Errorf("the Backlog of %d is negative; 0 takes the default", c.Backlog)
	case c.ResolveTimeout < 0 || c.ResolveTimeout > maxResolveTimeout:
		return c, fmt.Errorf("the ResolveTimeout of %v is outside 0 to %v", c.ResolveTimeout, maxResolveTimeout)
	}
	c.Device = cmp.Or(c.Device, c.QP.device())
	c.Backlog = cmp.Or(c.Backlog, defaultBacklog)
	c.ResolveTimeout = max(cmp.Or(c.ResolveTimeout, defaultResolveTimeout), time.Millisecond)
	return c, cmp.Or(c.PortSpace.check(), checkAckTimeout(c.AckTimeout))
}

func checkAckTimeout(timeout qpstate.Timeout) error {
	if timeout > qpstate.MaxTimeout {
		return fmt.Errorf("the ACK timeout is a code from 0 to %d, not %d", qpstate.MaxTimeout, uint8(timeout))
	}
	return nil
}

// applyOptions passes on the options of the Config. A request has its path from the peer,
// and takes only the ACK timeout.
func (id *ID) applyOptions() error {
	cfg := &id.cfg
	for _, o := range []struct {
		option driver.CMOption
		value  int
		wanted bool
	}{
		{driver.OptionAckTimeout, int(cfg.AckTimeout), cfg.AckTimeout != 0 && !id.isDatagram()},
		{driver.OptionTOS, int(cfg.TOS), cfg.TOS != 0 && !id.passive},
		{driver.OptionReuseAddr, 1, cfg.ReuseAddr && !id.passive},
	} {
		if !o.wanted {
			continue
		}
		if err := id.setOption(o.option, o.value); err != nil {
			return err
		}
	}
	return nil
}

// setOption sets an option of the driver's id, and remembers it for replaceDriverID.
func (id *ID) setOption(option driver.CMOption, value int) error {
	if err := id.drv.SetOption(option, value); err != nil {
		return err
	}
	if id.options == nil {
		id.options = map[driver.CMOption]int{}
	}
	id.options[option] = value
	return nil
}

// statesBeforeConnecting are those in which an id has sent neither a request nor a reply.
var statesBeforeConnecting = []idState{
	stateRouteResolved, stateRequested, stateIdle, stateBound, stateResolvingAddr, stateAddrResolved, stateResolvingRoute,
}

// SetAckTimeout is Config.AckTimeout for one id, before it connects or accepts. Here 0 means for ever.
func (id *ID) SetAckTimeout(timeout qpstate.Timeout) error {
	return id.do("set ACK timeout", func() error {
		if id.isDatagram() {
			return errors.New("datagrams are not acknowledged; this is for the TCP port space")
		}
		if err := checkAckTimeout(timeout); err != nil {
			return err
		}
		return id.setOption(driver.OptionAckTimeout, int(timeout))
	}, statesBeforeConnecting...)
}

// SetTOS is Config.TOS for one id, before it resolves its route.
func (id *ID) SetTOS(tos uint8) error {
	return id.do("set type of service", func() error {
		return id.setOption(driver.OptionTOS, int(tos))
	}, stateAddrResolved, stateIdle, stateBound, stateResolvingAddr)
}

// SetReuseAddr is Config.ReuseAddr for one id, before it binds.
func (id *ID) SetReuseAddr(on bool) error {
	return id.do("set address reuse", func() error { return id.setOption(driver.OptionReuseAddr, boolToInt(on)) }, stateIdle)
}

func boolToInt(on bool) int {
	if on {
		return 1
	}
	return 0
}
