package sideway

import (
	"fmt"
	"syscall"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
)

// lockUD starts a control call that only a UD queue pair has.
func (qp *QP) lockUD(op string) error {
	if err := qp.lock(op); err != nil {
		return err
	}
	if qp.transport != qpstate.UD {
		qp.unlock()
		return refusef(op, "QP %d is %v, and this needs UD", qp.num, qp.transport)
	}
	return nil
}

// ReplyTo returns the Destination of the sender of a datagram that this QP received, with this QP's own
// Q_Key. The caller closes its AH. Making one is slow, so keep one for each peer.
func (qp *QP) ReplyTo(d Datagram) (Destination, error) {
	const op = "reply"
	if err := qp.lockUD(op); err != nil {
		return Destination{}, err
	}
	epoch := qp.epoch
	qp.unlock()
	if epoch.port == 0 {
		return Destination{}, refusef(op, "QP %d is in RESET, and so on no port", qp.num)
	}
	var addr ah.Address
	err := qp.pd.dev.withPort(epoch.port, func(p *portFacts) (err error) {
		back := ah.NewAddressHandleAttribute().Port(p.Num)
		if d.HasHeader {
			back, err = d.Header.Reply(p.gids, p.Num)
			if err != nil {
				return err
			}
		}
		if p.LinkLayer == InfiniBand {
			back = back.DestLID(d.SourceLID).ServiceLevel(d.ServiceLevel).SourcePathBits(d.PathBits)
		}
		addr, err = back.Build()
		return err
	})
	if err != nil {
		return Destination{}, refuse(op, err)
	}
	return qp.pd.destination(addr, d.SourceQPNum, epoch.qkey)
}

// DestinationOf returns the Destination of a peer, for a UD queue pair that Prepare has set up. The caller
// closes its AH.
func (qp *QP) DestinationOf(peer QPAddress) (Destination, error) {
	const op = "address the peer"
	if err := qp.lockUD(op); err != nil {
		return Destination{}, err
	}
	addr, err := qp.pathTo(peer)
	qp.unlock()
	if err != nil {
		return Destination{}, refuse(op, err)
	}
	return qp.pd.destination(addr, peer.QPNum, peer.QKey)
}

func (pd *PD) destination(addr ah.Address, num qpstate.QPNum, key qpstate.QKey) (Destination, error) {
	handle, err := pd.CreateAH(addr)
	if err != nil {
		return Destination{}, err
	}
	return Destination{AH: handle, QPNum: num, QKey: key}, nil
}

type multicastGroup struct {
	gid gid.GID
	lid ah.LID // 0 on RoCE
}

func (g multicastGroup) String() string {
	return fmt.Sprintf("group %v, LID %#x", g.gid, uint16(g.lid))
}

// AttachMulticast makes a UD queue pair receive a group's datagrams. The LID is 0 on
// RoCE. Switches forward a group only once it is joined, which package cm does.
func (qp *QP) AttachMulticast(group gid.GID, lid ah.LID) error {
	const op = "attach to multicast group"
	if err := qp.lockUD(op); err != nil {
		return err
	}
	defer qp.unlock()
	switch {
	case !group.IsMulticast():
		return refusef(op, "%v is not a multicast address; those start with ff, or lie in 224.0.0.0/4", group)
	case qp.pd.dev.attrs.Limits.MaxMulticastGroups <= 0:
		return refuse(op, qp.pd.dev.lacks("multicast"))
	}
	g := multicastGroup{group, lid}
	_, attached := qp.groups[g]
	if attached {
		return nil
	}
	if err := qp.drv.AttachMulticast(group, lid); err != nil {
		return qp.pd.dev.failed(op, err, g.String(), hints{syscall.EINVAL: "on InfiniBand the LID must be the group's, from 0xc000 to 0xfffe"})
	}
	if qp.groups == nil {
		qp.groups = map[multicastGroup]struct{}{}
	}
	qp.groups[g] = struct{}{}
	return nil
}

const opDetach = "detach from multicast group"

// DetachMulticast undoes AttachMulticast. Close does so too.
func (qp *QP) DetachMulticast(group gid.GID, lid ah.LID) error {
	if err := qp.lockUD(opDetach); err != nil {
		return err
	}
	defer qp.unlock()
	g := multicastGroup{group, lid}
	_, attached := qp.groups[g]
	if !attached {
		return refusef(opDetach, "QP %d is not attached to %v", qp.num, g)
	}
	return qp.detach(g)
}

func (qp *QP) detach(g multicastGroup) error {
	if err := qp.drv.DetachMulticast(g.gid, g.lid); err != nil {
		return qp.pd.dev.failed(opDetach, err, g.String(), nil)
	}
	delete(qp.groups, g)
	return nil
}
