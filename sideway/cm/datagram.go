package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/sideway"
)

const opJoin = "join"

// Destination returns where to send datagrams for a peer of the UDP port space: the one that answered
// Connect, which is ID.Peer, or a multicast group. Its AH is in the id's PD, and closes with that at
// the latest. A listener's side learns its destination from the first datagram, with QP.ReplyTo.
func (id *ID) Destination(peer Peer) (sideway.Destination, error) {
	const op = "make a destination for"
	if peer.Address == (ah.Address{}) {
		return sideway.Destination{}, id.wrapError(op, errors.New("the Peer has no address; it comes from Connect or Join in the UDP port space"))
	}
	pd, err := id.PD()
	if err != nil {
		return sideway.Destination{}, err
	}
	handle, err := pd.CreateAH(peer.Address)
	if err != nil {
		return sideway.Destination{}, id.wrapError(op, err)
	}
	return sideway.Destination{AH: handle, QPNum: peer.QPNum, QKey: peer.QKey}, nil
}

// Membership is how an id takes part in a multicast group.
type Membership uint8

// The kinds of membership.
const (
	// FullMember sends and receives.
	FullMember Membership = iota
	// SendOnly gets none of the group's traffic.
	SendOnly
)

// membership is an id's part in one multicast group.
type membership struct {
	sendOnly bool
	address  optional[ah.Address] // once it has joined
	attached *sideway.QP
}

// attach attaches the QP of a full member to the group, once there is a QP and the join is complete.
func (m *membership) attach(qp *sideway.QP) error {
	if qp == nil || m.sendOnly || !m.address.set {
		return nil
	}
	if err := qp.AttachMulticast(m.address.value.DestGID, m.address.value.DestLID); err != nil {
		return err
	}
	m.attached = qp
	return nil
}

// Join enters a multicast group, and returns it as a Peer for Destination. The id must be of the UDP
// port space, and bound to a device's address or resolved to the group's, with no route. A full
// member's QP is attached to the group, now or when it is made.
func (id *ID) Join(ctx context.Context, group netip.Addr, as Membership) (Peer, error) {
	group = group.Unmap()
	event, err := id.runBlocking(ctx, opJoin, func() error { return id.join(group, as) }, func(e Event) bool { return e.Group == group })
	if err != nil {
		return Peer{}, err
	}
	return event.Peer, event.Err
}

// StartJoin is Join in the event style. It ends in MulticastJoin or MulticastError.
func (id *ID) StartJoin(group netip.Addr, as Membership) error {
	return id.runAsync(opJoin, func() error { return id.join(group.Unmap(), as) })
}

func (id *ID) join(group netip.Addr, as Membership) error {
	return id.do(opJoin, func() error { return groupError(opJoin, group, id.tryJoin(group, as)) }, stateAddrResolved, stateBound)
}

func (id *ID) tryJoin(group netip.Addr, as Membership) error {
	_, err := id.requireDevice()
	switch {
	case !id.isDatagram():
		return errors.New("multicast needs an id of the UDP port space; set Config.PortSpace")
	case !group.IsMulticast():
		return errors.New("that is no multicast address; use one in 224.0.0.0/4 or ff00::/8")
	case as > SendOnly:
		return fmt.Errorf("the membership %d is neither FullMember nor SendOnly", as)
	case id.groups[group] != nil:
		return errors.New("the id is in that group already")
	case err != nil:
		return err
	}
	if err := id.drv.Join(group, as == SendOnly); err != nil {
		return err
	}
	if id.groups == nil {
		id.groups = map[netip.Addr]*membership{}
	}
	id.groups[group] = &membership{sendOnly: as == SendOnly}
	return nil
}

func groupError(op string, group netip.Addr, err error) error {
	return newError(op+" "+group.String(), netip.AddrPort{}, err)
}

// deliverGroup is deliver for a multicast event. It attaches the QP to a group that was joined, and
// forgets one that was not.
func (id *ID) deliverGroup(event *Event) bool {
	m := id.groups[event.Group]
	if m == nil {
		return false // the id has left the group meanwhile
	}
	if event.Err == nil {
		m.address = some(event.Peer.Address)
		event.Err = groupError(opJoin, event.Group, m.attach(id.QP()))
	}
	if event.Err != nil {
		event.Type = MulticastError
		_ = id.leave(event.Group) // the first error says more
	}
	return true
}

// Leave detaches the id's QP from a group, and leaves it. Close leaves every group.
func (id *ID) Leave(group netip.Addr) error {
	const op = "leave"
	group = group.Unmap()
	return id.do(op, func() error {
		m := id.groups[group]
		switch {
		case m == nil:
			return groupError(op, group, errors.New("the id is not in that group"))
		case !m.address.set && id.blocking:
			return groupError(op, group, errors.New("a Join of that group is waiting; cancel its context instead"))
		}
		return groupError(op, group, id.leave(group))
	})
}

func (id *ID) leave(group netip.Addr) error {
	m := id.groups[group]
	delete(id.groups, group)
	var detachErr error
	if m.attached != nil {
		detachErr = m.attached.DetachMulticast(m.address.value.DestGID, m.address.value.DestLID)
	}
	if errors.Is(detachErr, sideway.ErrClosed) {
		detachErr = nil // closing the QP has detached it
	}
	return errors.Join(detachErr, id.drv.Leave(group))
}
