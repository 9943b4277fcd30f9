package cm

// The kernel lets a program reject with one reason only, RejectByPeer. So a side that cannot take
// a connection puts its cause into the rejection's private data: refusalMagic, the Refusal, and
// for RefusedMTU the codes of its port's MTU and of the path's. No text is sent, since the peer
// may be a stranger.

import (
	"bytes"
	"errors"
	"syscall"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

const refusalMagic = "\xffsideway-cm\x00"

// Refusal is why a peer that uses this package could not take a connection.
type Refusal uint8

// The refusals. Zero means that the peer gave none.
const (
	// RefusedBacklog says that too many requests wait. A later try may succeed.
	RefusedBacklog Refusal = iota + 1
	// RefusedDevice says that the listener is tied to another device than the request came in on.
	RefusedDevice
	// RefusedMTU says that the path MTU is above that of the listener's port.
	RefusedMTU
	// RefusedMemory says that the peer's device or kernel had no memory for the connection.
	RefusedMemory
	// RefusedOther is any other failure of the peer's own.
	RefusedOther
)

func (r Refusal) String() string {
	switch r {
	case 0:
		return "the peer gave no cause"
	case RefusedBacklog:
		return "the listener's backlog is full; try again, or have it accept faster"
	case RefusedDevice:
		return "the listener takes requests on another RDMA device only; use an address of that one"
	case RefusedMTU:
		return "the path MTU is above that of the peer's port; give both interfaces the same MTU"
	case RefusedMemory:
		return "the peer is out of memory or of locked memory; run `sideway doctor` there"
	default:
		return "the peer failed to set up its side of the connection; its own error says why"
	}
}

// ErrBacklogFull is the cause to pass to Refuse when too many requests wait.
var ErrBacklogFull error = sentinelError("the backlog is full")

var errOtherDevice error = sentinelError("the request came in on another device")

// Refuse rejects a request that this side cannot serve because of why, and closes the id. The
// peer's RejectError has the Refusal that why amounts to, and none of its text. Close does the
// same after a method of the request has failed.
func (id *ID) Refuse(why error) error {
	id.noteFailure(why)
	return id.Close()
}

// noteFailure remembers the outcome of the latest call, for sendRefusal.
func (id *ID) noteFailure(why error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.lastFailure = why
}

// sendRefusal rejects a peer that still waits for our answer, if the latest call has failed.
// The caller holds id.callMu.
func (id *ID) sendRefusal() {
	id.mu.Lock()
	why := id.lastFailure
	peerWaits := id.state == stateRequested || id.state == stateResponded
	id.mu.Unlock()
	if why != nil && peerWaits {
		_ = id.drv.Reject(id.encodeRefusal(why)) // it fails only if the peer or the device is gone
	}
}

func (id *ID) encodeRefusal(why error) []byte {
	encode := func(r Refusal) []byte { return append([]byte(refusalMagic), byte(r)) }
	_, byDriver := errors.AsType[*sideway.DriverError](why)
	switch {
	case errors.Is(why, ErrBacklogFull):
		return encode(RefusedBacklog)
	case errors.Is(why, errOtherDevice):
		return encode(RefusedDevice)
	case errors.Is(why, syscall.ENOMEM), byDriver && errors.Is(why, syscall.EPERM): // a locked-memory limit of 0 gives EPERM
		return encode(RefusedMemory)
	}
	port, path := id.mtus()
	if path > port {
		return append(encode(RefusedMTU), byte(port), byte(path))
	}
	return encode(RefusedOther)
}

// mtus returns the MTU of the id's port and that of its path, or zeros if either is not known.
func (id *ID) mtus() (port, path mtu.MTU) {
	dev := id.Device()
	if dev == nil || id.isDatagram() || id.onIWARP() {
		return 0, 0
	}
	given, err := id.drv.QPAttributes(qpstate.RTR)
	if err != nil {
		return 0, 0
	}
	attrs, err := dev.QueryPort(id.Port())
	if err != nil {
		return 0, 0
	}
	return attrs.ActiveMTU, given.PathMTU
}

// newRejectError makes the error of a rejection. A refusal is no data of the peer's program, so it
// is taken out of the private data.
func newRejectError(reason RejectReason, data []byte) *RejectError {
	e := &RejectError{Reason: reason, PrivateData: data}
	fields, found := bytes.CutPrefix(data, []byte(refusalMagic))
	if !found || len(fields) < 3 || reason != RejectByPeer {
		return e
	}
	e.PrivateData = make([]byte, len(data))
	e.Refusal = Refusal(fields[0])
	e.portMTU = mtu.MTU(fields[1])
	e.pathMTU = mtu.MTU(fields[2])
	return e
}
