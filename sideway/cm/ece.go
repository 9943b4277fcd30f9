package cm

// Enhanced connection establishment (ECE) lets two NICs of one vendor agree on options such as
// selective repeat. An id that moves its own RC queue pair negotiates them as librdmacm does:
//
//  1. The side that connects offers the options of its new QP in the request.
//  2. The side that accepts asks its device for those options. The device answers at the move to
//     INIT with the ones that it grants, and these go into the reply.
//  3. The side that connects asks its device for the granted ones, before the move to RTR.
//
// Options travel with modifies that are made anyway. A device without ECE makes no offer.

import (
	"errors"
	"fmt"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// ECE is enhanced connection establishment: options of a vendor's, which the two sides
// agree on while they connect.
type ECE struct {
	VendorID uint32 // an IEEE OUI, of 24 bits
	Options  uint32
}

// SetECE offers ece to the peer, before the id connects or accepts, in place of the id's own
// negotiation; Peer.ECE is the peer's offer. An answer carries the request's VendorID. Applying the
// options to a QP is then up to the caller, through QP.Raw. On iWARP, and with rdma-core before 31, the error
// matches errors.ErrUnsupported.
func (id *ID) SetECE(ece ECE) error {
	return id.do("set ECE", func() error {
		if id.onIWARP() {
			return fmt.Errorf("%w: iWARP's connection messages do not carry ECE", errors.ErrUnsupported)
		}
		if ece.VendorID == 0 || ece.VendorID >= 1<<24 {
			return fmt.Errorf("the VendorID %#x is not an OUI, from 1 to 0xffffff", ece.VendorID)
		}
		if err := id.drv.SetECE(driver.ECE(ece)); err != nil {
			return err
		}
		id.callerSetsECE = true
		return nil
	}, statesBeforeConnecting...)
}

// offerECE puts the options that qp has now into the id's request or reply.
func (id *ID) offerECE(qp *sideway.QP) error {
	if id.passive && id.Peer().ECE.VendorID == 0 {
		return nil // the peer made no offer to answer
	}
	return id.useECE(qp, func(_ driver.ECEQP, own driver.ECE) error { return id.drv.SetECE(own) })
}

// applyPeerECE asks qp's device for the peer's options, which apply from the next modify. A peer
// of another vendor, or one that made no offer, gets none.
func (id *ID) applyPeerECE(qp *sideway.QP) error {
	peer := id.Peer().ECE
	return id.useECE(qp, func(drv driver.ECEQP, own driver.ECE) error {
		wanted := driver.ECE{VendorID: own.VendorID}
		if peer.VendorID == own.VendorID {
			wanted.Options = peer.Options
		}
		return drv.SetECE(wanted)
	})
}

// useECE calls f with the QP's driver and options, if the id negotiates and the device has ECE.
func (id *ID) useECE(qp *sideway.QP, f func(drv driver.ECEQP, own driver.ECE) error) error {
	if id.callerSetsECE || id.isDatagram() {
		return nil
	}
	err := bridge.UseQP(qp, func(plain driver.QP) error {
		drv, ok := plain.(driver.ECEQP)
		if !ok {
			return nil
		}
		own, err := drv.QueryECE()
		if err != nil || own.VendorID == 0 {
			return err
		}
		return f(drv, own)
	})
	if err == nil || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return fmt.Errorf("negotiate ECE: %w", err)
}
