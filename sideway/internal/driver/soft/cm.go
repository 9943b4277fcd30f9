package soft

// The files cm*.go are the connection manager. They follow the protocol of InfiniBand:
//
//  1. Bind and ResolveAddr give an id a local address and a port (cm_address.go). Ports are claimed
//     by files in the private folder, so all processes of a user share them (cm_ports.go).
//  2. Connect finds the process that holds the peer's port, and sends it a request. Accept sends a
//     reply, and Establish sends "ready" (cm_connect.go).
//  3. Messages (cm_message.go) travel on a Unix socket between the two processes (cm_link.go).
//
// The connection manager only exchanges addresses and numbers. Its user moves the QP, except on
// iWARP (iwarp.go).
//
// One lock, that of the process's cmNode, guards every id. Events are delivered under it. Sockets
// and files are used without it.

import (
	"net/netip"
	"syscall"
	"time"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// CM returns the device's connection manager.
func (c *context) CM() driver.CM { return cmManager{c.dev} }

type cmManager struct{ dev *Device }

// cmState follows the states of InfiniBand's connection protocol.
type cmState uint8

const (
	cmIdle cmState = iota
	cmBound
	cmListening
	cmAddrResolved
	cmRouteResolved
	cmRequestSent
	cmRequestReceived
	cmReplySent
	cmReplyReceived
	cmEstablished
	cmDisconnectSent
	cmDisconnectReceived
	cmEnded
)

// cmID is an id of the connection manager. Its node's lock guards all but the first three fields.
type cmID struct {
	node  *cmNode
	dev   *Device
	space driver.PortSpace

	onEvent       func(driver.CMEvent)
	state         cmState
	binding       cmBinding
	claimed       cmPort // empty until the id is bound; the id of a request claims no port
	local, remote netip.AddrPort
	source        gid.Entry // its Port is 0 until an address ties the id to a port
	removed       bool      // the id has been told that its device or address is gone
	ackTimeout    *uint8

	link       *cmLink
	conn       uint64
	path       cmPath
	self, peer cmSide
	timer      *time.Timer
	qp         *qp // on iWARP, where the connection manager moves it
}

// cmDeviceIDs is the ids of one device.
type cmDeviceIDs struct {
	ids     map[*cmID]struct{}
	unwatch func()
}

func (m cmManager) NewID(space driver.PortSpace, onEvent func(driver.CMEvent)) (driver.CMID, error) {
	if m.dev.failed.Load() || m.dev.nic.noCM {
		return nil, syscall.ENODEV
	}
	node, err := acquireCMNode()
	if err != nil {
		return nil, err
	}
	node.mu.Lock()
	defer node.mu.Unlock()
	id := node.newID(m.dev, space)
	id.onEvent = onEvent
	id.reportRemoval()
	return id, nil
}

func (n *cmNode) newID(dev *Device, space driver.PortSpace) *cmID {
	n.serial++
	id := &cmID{node: n, dev: dev, space: space, binding: cmBinding{node: n.name, serial: n.serial}}
	id.self.PSN = qpstate.RandomPSN()
	if n.devices[dev] == nil {
		n.devices[dev] = &cmDeviceIDs{map[*cmID]struct{}{}, dev.watch(&watcher{onChange: func() { n.deviceChanged(dev) }})}
	}
	n.devices[dev].ids[id] = struct{}{}
	return id
}

func (n *cmNode) deviceChanged(dev *Device) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.devices[dev] == nil {
		return
	}
	for id := range n.devices[dev].ids {
		id.reportRemoval()
	}
}

// reportRemoval tells the id, once, if its device or its address has gone. A call that has chosen an address
// without the lock ends with this, since deviceChanged may have run in between.
func (id *cmID) reportRemoval() {
	switch {
	case id.removed:
	case id.dev.failed.Load():
		id.removed = true
		id.onEvent(driver.CMEvent{Type: driver.CMDeviceRemoval})
	case id.source.Port != 0 && !id.dev.port(id.source.Port).hasGID(&id.source.GID, id.source.Type):
		id.removed = true
		id.onEvent(driver.CMEvent{Type: driver.CMAddrChange})
	}
}

func (id *cmID) datagram() bool { return id.space == driver.PortSpaceUDP }

// reachable reports whether the id's messages get in and out.
func (id *cmID) reachable() bool { return !id.dev.failed.Load() && id.dev.port(id.source.Port).up() }

// OnEvent takes no lock: it is called from a listener's callback, where the lock is held.
func (id *cmID) OnEvent(onEvent func(driver.CMEvent)) { id.onEvent = onEvent }

func (id *cmID) SetOption(option driver.CMOption, value int) error {
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	switch option {
	case driver.OptionTOS:
		id.path.TrafficClass = uint8(value)
	case driver.OptionReuseAddr:
		id.binding.reuse = value != 0
	case driver.OptionIPv6Only:
		id.binding.ipv6Only = value != 0
	case driver.OptionAckTimeout:
		id.ackTimeout = new(uint8(value))
	}
	return nil
}

func (id *cmID) SetECE(ece driver.ECE) error {
	id.node.mu.Lock()
	defer id.node.mu.Unlock()
	id.self.ECE = ece
	return nil
}

func (id *cmID) route() driver.CMRoute {
	route := driver.CMRoute{Port: id.source.Port, Local: id.local, Remote: id.remote}
	if route.Port != 0 {
		route.Device = id.dev.info.Name
		route.GUID = id.dev.info.GUID
	}
	return route
}

func (id *cmID) Close() error {
	id.dev.currentNode().drainLinks() // otherwise the disconnect could overtake our acknowledgements
	n := id.node
	_ = id.update(func() (*cmMessage, error) {
		last := id.closingMessage()
		id.setState(cmEnded)
		delete(n.listeners, id)
		users := n.devices[id.dev]
		delete(users.ids, id)
		if len(users.ids) == 0 {
			users.unwatch()
			delete(n.devices, id.dev)
		}
		return last, nil
	})
	if id.claimed != "" {
		id.claimed.remove(id.binding)
	}
	n.release()
	return nil
}
