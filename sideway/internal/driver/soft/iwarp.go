package soft

// This file holds what a device does differently under the iWARP profile. It follows the
// kernel's Soft-iWARP driver, siw.
//
// On iWARP a connection is a TCP connection, and a QP lives and dies with it:
//
//  1. A new QP is in INIT, and no modify can connect it.
//  2. The connection manager moves it to RTS: in Accept on one side, and when the reply arrives
//     on the other. Both sides then get the event "established". There is no third message.
//  3. A request that the responder refuses ends the connection. A send or write still completes
//     with success, since TCP has delivered it. A read is flushed.
//  4. When a QP enters ERR or is closed, its connection ends. When a connection ends, both ids
//     get the event "disconnected", and both QPs enter ERR.
//
// The Chelsio profile differs as cxgb4 does. A QP whose connection is closed is flushed, but does not
// report ERR. It is in SQD while TCP closes, where it refuses the move to ERR, and then in INIT. Here
// the side that disconnects stays in SQD, and its peer is in INIT at once, so that tests meet both.
//
// Packets travel as they do on RoCE. The port keeps a GID table and a P_Key for that purpose,
// where the GIDs stand for the addresses of its interface, but it reports neither.
//
// The connection manager calls a QP with its own lock held. So a QP never calls the connection
// manager directly, but starts a goroutine that does.

import (
	"encoding/binary"
	"syscall"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	// iwarpDataSize is the most private data that librdmacm passes on.
	iwarpDataSize = 255
	// iwarpAckTimeout, which is 17 ms, stands for TCP's retransmission timer.
	iwarpAckTimeout qpstate.Timeout = 12
	// iwarpAccess is what every QP allows, whatever its modifies have asked for.
	iwarpAccess = qpstate.LocalWrite | qpstate.RemoteWrite | qpstate.RemoteRead
)

// iwarpGIDs returns the table that an iWARP port reports. Its one GID begins with a MAC address.
func (d *Device) iwarpGIDs(port uint8) gid.Table {
	mac := gid.GID{0x02, port}
	binary.BigEndian.PutUint32(mac[2:], uint32(d.info.GUID))
	return gid.Table{{Port: port, GID: mac}}
}

// iwarpAttributes reduces the attributes of a QP to those that siw reports. It rounds the
// read depths up to a power of two, and swaps them.
func (d *Device) iwarpAttributes(all qpstate.Attributes) qpstate.Attributes {
	return qpstate.Attributes{
		State:             all.State,
		Access:            iwarpAccess,
		PathMTU:           d.ports[0].shape.MTU,
		MaxReadAtomic:     uint8(powerOfTwo(int(all.MaxDestReadAtomic))),
		MaxDestReadAtomic: uint8(powerOfTwo(int(all.MaxReadAtomic))),
		Capacity:          all.Capacity,
	}
}

// modifyIWARP handles a modify to any state but ERR. None of them changes anything.
func (q *qp) modifyIWARP(to qpstate.State) error {
	if to == qpstate.RTS && q.state() == qpstate.Init {
		return syscall.EINVAL // it has no TCP connection
	}
	return nil
}

// terminate ends the connection over a packet that the responder cannot accept. The caller holds rq.mu.
func (q *qp) terminate(p *packet, deferred *deferredWork) reply {
	q.enterError(deferred)
	deferred.failed = append(deferred.failed, q)
	if p.isReadOrAtomic() {
		return p.answer(replyLost) // the end of the connection flushes it
	}
	return p.answer(replyAck)
}

// dropConnection tells the QP's id, if it has one, that the QP has stopped. The caller holds rq.mu.
func (q *qp) dropConnection() {
	if q.connection != nil {
		go q.connection.qpStopped()
		q.connection = nil
	}
}

// attachQP ties the id to the QP with that number, which must never have been connected.
func (id *cmID) attachQP(num qpstate.QPNum) error {
	q := qps.get(uint32(num))
	if q == nil || q.dev != id.dev {
		return syscall.EINVAL
	}
	q.rq.mu.Lock()
	defer q.rq.mu.Unlock()
	if q.state() != qpstate.Init || q.connection != nil {
		return syscall.EINVAL
	}
	q.connection = id
	id.qp = q
	return nil
}

// startQP moves the id's QP to RTS. If it reports false, the QP has stopped, and qpStopped follows.
func (id *cmID) startQP(initiatorDepth, responderResources uint8) bool {
	const mask = qpstate.MaskPort | qpstate.MaskAccess | qpstate.MaskAddressVector | qpstate.MaskPathMTU |
		qpstate.MaskDestQPNum | qpstate.MaskRQPSN | qpstate.MaskSQPSN | qpstate.MaskTimeout |
		qpstate.MaskMaxReadAtomic | qpstate.MaskMaxDestReadAtomic
	attr := qpstate.Attributes{
		Port:              id.source.Port,
		Access:            iwarpAccess,
		AddressVector:     id.pathTo(id.peer.GID, id.peer.LID),
		PathMTU:           id.path.MTU,
		DestQPNum:         id.peer.QPNum,
		RQPSN:             id.self.PSN,
		SQPSN:             id.peer.PSN,
		Timeout:           iwarpAckTimeout,
		MaxReadAtomic:     initiatorDepth,
		MaxDestReadAtomic: responderResources,
	}
	q := id.qp
	q.lock()
	started := q.connection == id && q.apply(&attr, mask) == nil
	if started {
		q.setState(qpstate.RTS)
	} else {
		q.enterError(&q.sq.deferred)
	}
	q.rq.mu.Unlock()
	q.processSendsAndUnlock()
	return started
}

// releaseQP unties the id from its QP, if it has one. With flush, the QP also enters ERR.
func (id *cmID) releaseQP(flush bool) {
	q := id.qp
	if q == nil {
		return
	}
	id.qp = nil
	q.node.drainLinks() // TCP delivers what was sent before the connection ended
	q.lock()
	q.connection = nil
	if flush {
		q.enterError(&q.sq.deferred)
	}
	q.rq.mu.Unlock()
	q.processSendsAndUnlock()
}

// acceptIWARP is Accept. Like siw, it fits the read depths to those of the request.
func (id *cmID) acceptIWARP(p driver.CMParams) (*cmMessage, error) {
	switch id.state {
	case cmRequestReceived:
	case cmEnded:
		return nil, syscall.ECONNRESET
	default:
		return nil, syscall.EINVAL
	}
	p.InitiatorDepth = min(p.InitiatorDepth, id.peer.ResponderResources)
	p.ResponderResources = max(p.ResponderResources, id.peer.InitiatorDepth)
	m, err := id.requestOrReply(cmReply, p)
	if err != nil {
		return nil, err
	}
	if err := id.attachQP(p.QPNum); err != nil {
		return nil, err
	}
	if !id.startQP(p.InitiatorDepth, p.ResponderResources) {
		return nil, syscall.EINVAL
	}
	id.establishIWARP(nil, p.InitiatorDepth, p.ResponderResources)
	return m, nil
}

// establishIWARP reports a new connection. The event has the two read depths swapped, as on siw.
func (id *cmID) establishIWARP(data []byte, initiatorDepth, responderResources uint8) {
	id.setState(cmEstablished)
	params := driver.CMParams{PrivateData: data, InitiatorDepth: responderResources, ResponderResources: initiatorDepth}
	if id.dev.nic.chelsio { // which does not swap them
		params.InitiatorDepth, params.ResponderResources = initiatorDepth, responderResources
	}
	id.onEvent(driver.CMEvent{Type: driver.CMEstablished, Params: params})
}

// disconnectIWARP closes the connection from this side, and returns the message for the peer.
func (id *cmID) disconnectIWARP() *cmMessage {
	if id.state != cmEstablished {
		return nil
	}
	id.closeChelsioQP(qpstate.SQD)
	id.endIWARP(driver.CMEvent{Type: driver.CMDisconnected})
	return id.message(cmDisconnect)
}

// closeChelsioQP has the id's QP, which is about to be flushed, report that state in place of ERR.
func (id *cmID) closeChelsioQP(shown qpstate.State) {
	q := id.qp
	if q == nil || !id.dev.nic.chelsio {
		return
	}
	q.node.drainLinks()
	q.lock()
	if q.state() == qpstate.RTS {
		q.connection = nil
		q.enterError(&q.sq.deferred)
		q.shownForErr = shown
		q.providerState = qpstate.Err
	}
	q.rq.mu.Unlock()
	q.processSendsAndUnlock()
}

// endIWARP flushes the QP, and gives the id its last event.
func (id *cmID) endIWARP(event driver.CMEvent) {
	id.setState(cmEnded)
	id.onEvent(event)
}

// qpStopped ends the connection of a QP that has entered ERR or has been closed.
func (id *cmID) qpStopped() {
	_ = id.update(func() (*cmMessage, error) {
		if id.state != cmRequestSent {
			return id.disconnectIWARP(), nil
		}
		id.endIWARP(driver.CMEvent{Type: driver.CMConnectError, Errno: syscall.EINVAL})
		return id.message(cmDisconnect), nil
	})
}

// receiveIWARP handles a message from the peer. Any but a reply means that TCP's connection has ended.
func (id *cmID) receiveIWARP(m *cmMessage) {
	data := m.params().PrivateData
	noListener, rejected := syscall.ECONNREFUSED, syscall.ECONNRESET
	if id.dev.nic.chelsio {
		noListener, rejected = rejected, noListener
	}
	switch {
	case id.state == cmRequestSent && m.Kind == cmReply:
		id.peer = m.Side
		if id.startQP(m.Side.ResponderResources, m.Side.InitiatorDepth) {
			id.establishIWARP(data, m.Side.ResponderResources, m.Side.InitiatorDepth)
		}
	case id.state == cmRequestSent && m.Reason == driver.RejectNoListener:
		id.releaseQP(false) // TCP never connected, so the QP can be used again
		id.endIWARP(driver.CMEvent{Type: driver.CMRejected, Errno: noListener})
	case id.state == cmRequestSent:
		id.endIWARP(driver.CMEvent{Type: driver.CMRejected, Errno: rejected, Params: driver.CMParams{PrivateData: data}})
	case id.state == cmRequestReceived:
		id.setState(cmEnded) // there is no event; Accept and Reject will fail
	case id.state == cmEstablished:
		id.closeChelsioQP(qpstate.Init)
		id.endIWARP(driver.CMEvent{Type: driver.CMDisconnected})
	}
}
