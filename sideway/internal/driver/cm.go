package driver

import (
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
)

// ErrCMCannotOpen is the error of an address that leads to a device which the connection manager cannot open.
var ErrCMCannotOpen = fmt.Errorf("%w: the address leads to an RDMA device that this process cannot open; "+
	"`sideway doctor` says why", syscall.ENODEV)

// CMDevice is a Device that has a connection manager.
type CMDevice interface {
	CM() CM
}

// CM is a connection manager. It holds descriptors and goroutines only while it has ids.
type CM interface {
	// NewID makes an id. Its events reach onEvent one at a time and in order.
	NewID(space PortSpace, onEvent func(CMEvent)) (CMID, error)
}

// PortSpace is an rdma_port_space.
type PortSpace uint16

// The port spaces.
const (
	PortSpaceTCP PortSpace = 0x106
	PortSpaceUDP PortSpace = 0x111
	PortSpaceIB  PortSpace = 0x13f // with RC queue pairs
)

// UDPQKey is the Q_Key of every id in the UDP port space.
const UDPQKey = 0x01234567

// The sizes of private data. It always arrives at full size, padded with zeros.
const (
	ConnectDataSize         = 56
	AcceptDataSize          = 196
	RejectDataSize          = 148
	DatagramRequestDataSize = 180
	DatagramReplyDataSize   = 136
)

// CMID is an rdma_cm_id that has no QP: package cm makes and moves that. Calls on one
// id come one at a time. Those that name an event in their comment only start the work.
type CMID interface {
	SetOption(option CMOption, value int) error
	SetECE(ECE) error
	// If Bind fails and yet returns a local address, the id is bound, and of no further use.
	Bind(netip.AddrPort) (CMRoute, error)
	// Listen needs a bound id. Every request is a CMConnectRequest; the backlog is the caller's.
	Listen() error
	// ResolveAddr ends in CMAddrResolved or CMAddrError. It binds an id that is not bound.
	ResolveAddr(dest netip.AddrPort, timeout time.Duration) error
	// ResolveRoute ends in CMRouteResolved or CMRouteError.
	ResolveRoute(timeout time.Duration) error
	// QPAttributes returns what takes a QP to INIT, RTR or RTS. A datagram id knows only INIT.
	QPAttributes(qpstate.State) (qpstate.Attributes, error)
	// Connect ends in CMConnectResponse (CMEstablished for a datagram id), CMRejected or CMUnreachable.
	Connect(CMParams) error
	// Establish answers a CMConnectResponse.
	Establish() error
	// Accept ends in CMEstablished, CMRejected, CMUnreachable or CMDisconnected; for a datagram
	// id, in nothing. Until then a request gets no events: if its peer has left, calls give EINVAL.
	Accept(CMParams) error
	Reject(data []byte) error
	// Notify establishes an accepted id whose QP has had data. An established one is EISCONN.
	Notify() error
	// Disconnect ends in CMDisconnected once the peer answers. After that event it is the answer.
	Disconnect() error
	// Join ends in CMMulticastJoin or CMMulticastError.
	Join(group netip.Addr, sendOnly bool) error
	Leave(group netip.Addr) error
	// Close rejects or disconnects, as the state requires. Groups must have been left.
	Close() error
}

// CMOption is an option of level RDMA_OPTION_ID.
type CMOption int

// The options of an id.
const (
	OptionTOS CMOption = iota
	OptionReuseAddr
	OptionIPv6Only
	OptionAckTimeout
)

// CMRoute says where an id stands. Device is empty until an address has tied it to one.
type CMRoute struct {
	Device string
	GUID   uint64 // host order
	Port   uint8
	Local  netip.AddrPort
	Remote netip.AddrPort
}

// ECE converts to cm.ECE, which documents it.
type ECE struct {
	VendorID uint32
	Options  uint32
}

// ECEQP is a QP whose device may have ECE. One that does not answers EOPNOTSUPP.
type ECEQP interface {
	// QueryECE returns the options that the device granted at the QP's creation or latest modify.
	QueryECE() (ECE, error)
	// SetECE asks for options at the next modify.
	SetECE(ECE) error
}

// CMParams is an rdma_conn_param. In an event the two depths are already swapped to
// the view of the side that gets it.
type CMParams struct {
	PrivateData        []byte
	ResponderResources uint8
	InitiatorDepth     uint8
	FlowControl        bool
	RetryCount         uint8
	RNRRetry           uint8
	SRQ                bool
	QPNum              qpstate.QPNum
}

// CMEventType is an rdma_cm_event_type.
type CMEventType uint32

// The events of an id.
const (
	CMAddrResolved CMEventType = iota
	CMAddrError
	CMRouteResolved
	CMRouteError
	CMConnectRequest
	CMConnectResponse
	CMConnectError
	CMUnreachable
	CMRejected
	CMEstablished
	CMDisconnected
	CMDeviceRemoval
	CMMulticastJoin
	CMMulticastError
	CMAddrChange
	CMTimewaitExit
)

// The reasons of a CMRejected, and of a datagram id's CMUnreachable.
const (
	RejectTimeout    = 4
	RejectNoListener = 8
	RejectByPeer     = 28

	DatagramNoListener = 1
	DatagramRejected   = 2
)

// CMEvent is a copy of an event, already acknowledged.
type CMEvent struct {
	Type   CMEventType
	Errno  syscall.Errno // a negative status; with CMDeviceRemoval, why no more events can be read
	Reason int           // a positive status
	Cause  error         // with CMAddrError, in place of Errno, if the driver knows more
	Route  CMRoute       // with CMAddrResolved and CMConnectRequest
	Params CMParams
	ECE    ECE // the peer's, with CMConnectRequest and CMConnectResponse

	// Request is the new id of a CMConnectRequest. The receiver must close it.
	Request CMRequest

	// Where datagrams go, with Params.QPNum: for CMEstablished on a datagram id and CMMulticastJoin.
	Address ah.Address
	QKey    uint32
	Group   netip.Addr
}

// CMRequest is an id that a listener made.
type CMRequest interface {
	CMID
	// OnEvent sets the callback. It alone may be called from the listener's callback, and must be.
	OnEvent(func(CMEvent))
}
