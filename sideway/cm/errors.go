package cm

import (
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Causes that end an id, for errors.Is. The others are a *RejectError, sideway.ErrDeviceFailed
// when the device was removed, sideway.ErrClosed (which matches net.ErrClosed), a context's
// error, and errnos such as syscall.ETIMEDOUT.
var (
	// ErrDisconnected is the cause when either side has disconnected, or the peer has closed or died.
	ErrDisconnected error = sentinelError("disconnected")
	// ErrAddrChanged is the cause when the id's address has moved to another device.
	ErrAddrChanged error = sentinelError("the local address moved to another device; connect or listen again")
)

// sentinelError is an error without a stack, which would only point at package initialisation.
type sentinelError string

func (e sentinelError) Error() string { return string(e) }

var (
	errClosed   = fmt.Errorf("the id is %w", sideway.ErrClosed)
	errRemoved  = fmt.Errorf("%w; close the id", sideway.ErrDeviceFailed)
	errPeerLeft = fmt.Errorf("the peer gave up before the connection was made: %w", syscall.ECONNABORTED)
)

// noAnswerError ends a step that has had no event for this long.
type noAnswerError time.Duration

func (e noAnswerError) Error() string {
	return fmt.Sprintf("no answer in %v: the peer neither accepts nor rejects, or the device has stopped sending; "+
		"give a blocking call's context a deadline to wait longer, or run `sideway doctor`", time.Duration(e))
}

func (noAnswerError) Unwrap() error { return syscall.ETIMEDOUT }

// Error is the type of this package's errors.
type Error struct {
	Op   string         // such as "connect"
	Addr netip.AddrPort // the peer's, or a listener's own; the zero value if there is none yet
	Err  error
}

func (e *Error) Error() string {
	if e.Addr.IsValid() {
		return fmt.Sprintf("cm: %s %v: %v", e.Op, e.Addr, e.Err)
	}
	return fmt.Sprintf("cm: %s: %v", e.Op, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// newError makes an Error with a stack. It returns err itself if that is nil, or an Error already.
func newError(op string, addr netip.AddrPort, err error) error {
	_, isError := errors.Cause(err).(*Error) //nolint:errorlint // only the outermost counts
	if isError || err == nil {
		return err
	}
	return errors.WithStack(&Error{Op: op, Addr: addr, Err: explainAccess(err)})
}

// RejectReason is why a request was rejected, with its number in the InfiniBand specification.
type RejectReason uint16

// The reasons that programs meet. Those of the UDP port space are mapped to these.
const (
	RejectNoResources RejectReason = 3
	RejectTimeout     RejectReason = driver.RejectTimeout
	RejectUnsupported RejectReason = 5
	RejectNoListener  RejectReason = driver.RejectNoListener
	RejectStale       RejectReason = 10
	RejectInvalidMTU  RejectReason = 26
	RejectByPeer      RejectReason = driver.RejectByPeer
	RejectECE         RejectReason = 35
)

var rejectTexts = map[RejectReason]string{
	RejectNoResources: "the peer is out of resources",
	RejectTimeout:     "the peer gave up waiting",
	RejectUnsupported: "the peer does not support this request",
	RejectNoListener:  "nobody listens on that address and port",
	RejectStale:       "the peer still has a connection to this QP number; try again with a new QP",
	RejectInvalidMTU:  "the peer cannot take the path MTU; give both interfaces the same MTU",
	RejectByPeer:      "the peer's program refused or closed, has a full backlog, or listens on another address",
	RejectECE:         "the peer does not support the ECE options",
}

func (r RejectReason) String() string {
	text, ok := rejectTexts[r]
	if ok {
		return text
	}
	return fmt.Sprintf("reason %d", uint16(r))
}

// datagramReason maps the status of a rejection in the UDP port space.
func datagramReason(status int) RejectReason {
	switch status {
	case driver.DatagramNoListener:
		return RejectNoListener
	case driver.DatagramRejected:
		return RejectByPeer
	case int(RejectNoResources): // no QP
		return RejectNoResources
	}
	return RejectUnsupported
}

// RejectError reports a rejected request. With RejectNoListener it matches syscall.ECONNREFUSED.
type RejectError struct {
	Reason RejectReason
	// PrivateData is what the peer passed to Reject, padded with zeros to the full size.
	PrivateData []byte
	// Refusal is set, with RejectByPeer, if the peer uses this package and could not take the connection.
	Refusal Refusal

	portMTU, pathMTU mtu.MTU // with RefusedMTU
}

func (e *RejectError) Error() string {
	switch {
	case e.Refusal == RefusedMTU && e.portMTU.Valid() && e.pathMTU.Valid():
		return fmt.Sprintf("rejected: this side's MTU is %v, but that of the peer's port is %v; give both interfaces the same MTU", e.pathMTU, e.portMTU)
	case e.Refusal != 0:
		return "rejected: " + e.Refusal.String()
	}
	return "rejected: " + e.Reason.String()
}

// Unwrap returns syscall.ECONNREFUSED if nobody listens, and otherwise nil.
func (e *RejectError) Unwrap() error {
	if e.Reason == RejectNoListener {
		return syscall.ECONNREFUSED
	}
	return nil
}
