package cm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// The most private data that each message carries. It arrives padded with zeros to this
// size, so data of varying length must say its own.
const (
	MaxConnectData         = driver.ConnectDataSize
	MaxAcceptData          = driver.AcceptDataSize
	MaxRejectData          = driver.RejectDataSize
	MaxDatagramConnectData = driver.DatagramRequestDataSize
	MaxDatagramReplyData   = driver.DatagramReplyDataSize // of Accept and Reject
)

const (
	defaultReadDepth  = 16
	maxReadDepth      = 254 // the field is one byte, and librdmacm reserves 255
	defaultRetryCount = 6   // Soft-RoCE takes 7 as for ever
)

// Params are what one side asks for in Connect or Accept. They are a value: each setter
// returns a changed copy, and a wrong value is reported by the call that takes them.
// The zero value has good defaults.
type Params struct {
	data               []byte
	responderResources optional[int]
	initiatorDepth     optional[int]
	retryCount         optional[qpstate.RetryCount]
	rnrRetry           optional[qpstate.RNRRetry]
	qpNum              optional[qpstate.QPNum]
	noFlowControl      bool
	srq                bool
}

// optional is a value that tells whether it has been set.
type optional[T any] struct {
	value T
	set   bool
}

func some[T any](value T) optional[T] { return optional[T]{value, true} }

func (o optional[T]) or(fallback T) T {
	if o.set {
		return o.value
	}
	return fallback
}

// PrivateData sends a copy of data to the peer: up to MaxConnectData or MaxAcceptData bytes,
// or their datagram forms. It travels in the clear.
func (p Params) PrivateData(data []byte) Params {
	p.data = bytes.Clone(data)
	return p
}

// ResponderResources is how many of the peer's reads and atomics this side serves at once;
// 0 forbids them. Connect offers 16 by default and Accept what the peer asked for, as far
// as the device goes. The two sides settle on the smaller number.
func (p Params) ResponderResources(n int) Params {
	p.responderResources = some(n)
	return p
}

// InitiatorDepth is how many reads and atomics this side has in flight at once. Defaults
// and agreement are those of ResponderResources.
func (p Params) InitiatorDepth(n int) Params {
	p.initiatorDepth = some(n)
	return p
}

// RetryCount is how often, from 0 to 7, both QPs send again for want of an acknowledgement.
// The default is 6. Only the side that connects chooses it.
func (p Params) RetryCount(n qpstate.RetryCount) Params {
	p.retryCount = some(n)
	return p
}

// RNRRetry is how often, from 0 to 7, the peer's QP sends again when this side has posted
// no receive. The default, 7, means for ever. iWARP never does: there such a send ends the connection.
func (p Params) RNRRetry(n qpstate.RNRRetry) Params {
	p.rnrRetry = some(n)
	return p
}

// FlowControl tells the peer whether this side's device does end-to-end flow control. It is on by default.
func (p Params) FlowControl(on bool) Params {
	p.noFlowControl = !on
	return p
}

// QPNum names a QP that the caller moves itself, with ID.QPAttributes. The id must have none.
func (p Params) QPNum(num qpstate.QPNum) Params {
	p.qpNum = some(num)
	return p
}

// SRQ tells the peer that the QP named by QPNum takes its receives from a shared queue.
// An id knows that of its own QP.
func (p Params) SRQ(on bool) Params {
	p.srq = on
	return p
}

// dataLimit returns the one of two limits on private data that applies in the id's port space.
func (id *ID) dataLimit(connected, datagram int) int {
	if id.isDatagram() {
		return datagram
	}
	return connected
}

// prepareMessage returns the content of the id's request or reply. It first makes a QP, unless the
// id has one or the caller moves its own. The peer's request is nil on the side that dials.
func (id *ID) prepareMessage(params Params, maxData int, request *Peer) (driver.CMParams, error) {
	if err := params.check(id.Device(), maxData); err != nil {
		return driver.CMParams{}, err
	}
	message := params.withDefaults(id.Device(), request)
	if id.QP() == nil && !params.qpNum.set {
		if err := id.createQP(id.cfg.QP); err != nil {
			return message, err
		}
	}
	qp := id.QP()
	if qp != nil {
		if params.qpNum.or(qp.Num()) != qp.Num() {
			return message, errors.New("QPNum names another QP than the id's own; leave it out")
		}
		message.QPNum = qp.Num()
		message.SRQ = qp.SRQ() != nil
		if err := id.offerECE(qp); err != nil {
			return message, err
		}
	}
	id.ownParams = some(message)
	return message, nil
}

func (p Params) check(dev *sideway.Device, maxData int) error {
	maxResponder, maxInitiator := readLimits(dev)
	err := cmp.Or(
		checkData(p.data, maxData),
		inRange("ResponderResources", p.responderResources, maxResponder, dev.Name()),
		inRange("InitiatorDepth", p.initiatorDepth, maxInitiator, dev.Name()),
		inRange("RetryCount", p.retryCount, qpstate.MaxRetryCount, "the protocol"),
		inRange("RNRRetry", p.rnrRetry, qpstate.RNRRetryForever, "the protocol"),
	)
	if err == nil && p.qpNum.value > qpstate.MaxQPNum {
		return fmt.Errorf("QPNum is %d, but QP numbers have 24 bits", uint32(p.qpNum.value))
	}
	return err
}

// withDefaults fills in what p leaves open. The read depths are cut to what the device has and,
// on the side that accepts, to what the request asks for.
func (p Params) withDefaults(dev *sideway.Device, request *Peer) driver.CMParams {
	maxResponder, maxInitiator := readLimits(dev)
	depth := defaultReadDepth
	if request != nil {
		depth = maxReadDepth
		maxResponder = min(maxResponder, request.InitiatorDepth)
		maxInitiator = min(maxInitiator, request.ResponderResources)
	}
	if bridge.QuirksOf(dev).StallsAtReadDepth {
		depth = maxReadDepth
	}
	return driver.CMParams{
		PrivateData:        p.data,
		ResponderResources: uint8(min(p.responderResources.or(depth), maxResponder)),
		InitiatorDepth:     uint8(min(p.initiatorDepth.or(depth), maxInitiator)),
		FlowControl:        !p.noFlowControl,
		RetryCount:         uint8(p.retryCount.or(defaultRetryCount)),
		RNRRetry:           uint8(p.rnrRetry.or(qpstate.RNRRetryForever)),
		SRQ:                p.srq,
		QPNum:              p.qpNum.value,
	}
}

// readLimits returns the largest read depths that the device and the protocol allow.
func readLimits(dev *sideway.Device) (responder, initiator int) {
	limits := dev.Attributes().Limits
	return min(limits.MaxDestReadAtomic, maxReadDepth), min(limits.MaxReadAtomic, maxReadDepth)
}

func inRange[T ~int | ~uint8](setter string, n optional[T], limit T, whose string) error {
	if n.value < 0 || n.value > limit {
		return fmt.Errorf("%s is %d, but %s allows 0 to %d", setter, n.value, whose, limit)
	}
	return nil
}

func checkData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("the private data has %d bytes, but this message carries at most %d; send the rest over the QP", len(data), limit)
	}
	return nil
}

// Peer is what the other side said in its request or its answer, in the words of its own Params.
// iWARP carries only PrivateData and the two read depths.
type Peer struct {
	// PrivateData is padded with zeros to the full size of its message.
	PrivateData []byte
	QPNum       qpstate.QPNum

	// In the TCP and IB port spaces:
	ResponderResources int                // how many of our reads and atomics it serves at once
	InitiatorDepth     int                // how many of its own it has in flight
	RetryCount         qpstate.RetryCount // in a request only
	RNRRetry           qpstate.RNRRetry   // for our QP
	FlowControl        bool
	SRQ                bool
	ECE                ECE // zero if it sent none

	// In the UDP port space, in an answer or for a multicast group; see ID.Destination:
	Address ah.Address
	QKey    qpstate.QKey
}

// peerOf returns what the peer says in an event. The driver gives the two read depths as this
// side should set its own, so they are swapped back here.
func peerOf(e *driver.CMEvent) Peer {
	return Peer{
		PrivateData:        e.Params.PrivateData,
		QPNum:              e.Params.QPNum,
		ResponderResources: int(e.Params.InitiatorDepth),
		InitiatorDepth:     int(e.Params.ResponderResources),
		RetryCount:         qpstate.RetryCount(e.Params.RetryCount),
		RNRRetry:           qpstate.RNRRetry(e.Params.RNRRetry),
		FlowControl:        e.Params.FlowControl,
		SRQ:                e.Params.SRQ,
		ECE:                ECE(e.ECE),
		Address:            e.Address,
		QKey:               qpstate.QKey(e.QKey),
	}
}
