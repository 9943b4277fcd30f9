package endpoint

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// This file is the wire format, which docs/endpoint.md describes. Numbers are big-endian.

// ProtocolVersion is the version of the protocol that this package speaks.
const ProtocolVersion = 1

// The most data that Connect, Accept and Reject carry: 40, 180 and 143 bytes.
const (
	MaxConnectData = cm.MaxConnectData - helloLen
	MaxAcceptData  = cm.MaxAcceptData - helloLen
	MaxRejectData  = cm.MaxRejectData - greetingLen
)

const (
	magic       = "SEP"
	greetingLen = len(magic) + 2 // then the version, and the length of the caller's data
	helloLen    = greetingLen + 11

	frameHeaderLen  = 8
	recordHeaderLen = 4
	frameOverhead   = frameHeaderLen + recordHeaderLen

	minFrames, maxFrames         = 4, 255
	minEagerLimit, maxEagerLimit = 64, 1 << 20
	maxMessageSize               = 1<<40 - 1
	windowUnit, maxWindow        = 1 << 10, 32 << 20
	// windowFrames eager messages fit the smallest window, so that credits can wait for a
	// quarter of it without stopping a sender for good.
	windowFrames = 4

	maxOffers  = 64 // a bit for each in a slotSet
	maxNotices = 256
)

func appendUint(p []byte, value, width int) []byte {
	var field [8]byte
	binary.BigEndian.PutUint64(field[:], uint64(value))
	return append(p, field[8-width:]...)
}

func readUint(p []byte) (value uint64) {
	for _, b := range p {
		value = value<<8 | uint64(b)
	}
	return value
}

// hello is what each side can take, as it says when it connects or accepts.
type hello struct {
	frames     int
	eagerLimit int
	window     int // a multiple of windowUnit
	maxMessage uint64
}

func greeting(data []byte) []byte { return append([]byte(magic), ProtocolVersion, byte(len(data))) }

func (h hello) encode(data []byte) []byte {
	p := appendUint(greeting(data), h.frames, 1)
	p = appendUint(p, h.eagerLimit, 3)
	p = appendUint(p, h.window/windowUnit, 2)
	return append(appendUint(p, int(h.maxMessage), 5), data...)
}

func encodeRejection(data []byte) []byte { return append(greeting(data), data...) }

// parseGreeting checks the start of private data, and returns the caller's, which follows the header.
func parseGreeting(p []byte, headerLen int) ([]byte, error) {
	if len(p) < headerLen || string(p[:len(magic)]) != magic {
		return nil, protocolErrorf("the peer does not speak the endpoint protocol; check its address and port")
	}
	version, n := p[len(magic)], int(p[len(magic)+1])
	if version != ProtocolVersion {
		return nil, protocolErrorf("the peer speaks version %d and this side version %d; update the older one", version, ProtocolVersion)
	}
	if n > len(p)-headerLen {
		return nil, protocolErrorf("the peer claims %d bytes of data, where %d fit", n, len(p)-headerLen)
	}
	return bytes.Clone(p[headerLen:][:n]), nil
}

func parseHello(p []byte) (hello, []byte, error) {
	data, err := parseGreeting(p, helloLen)
	if err != nil {
		return hello{}, nil, err
	}
	p = p[greetingLen:]
	h := hello{int(p[0]), int(readUint(p[1:4])), int(readUint(p[4:6])) * windowUnit, readUint(p[6:11])}
	if h.frames < minFrames || h.eagerLimit < minEagerLimit || h.eagerLimit > maxEagerLimit ||
		h.window < windowFrames*h.eagerLimit || h.maxMessage == 0 {
		return hello{}, nil, protocolErrorf("the peer's limits are out of range: %+v", h)
	}
	return h, data, nil
}

// credits are what a receiver has room for. A frame's header hands them back to the sender.
type credits struct {
	frames  int
	notices int
	bytes   int // of message and offer records, with their headers
}

func putFrameHeader(frame []byte, c credits) {
	frame[0], frame[1] = ProtocolVersion, byte(c.frames)
	binary.BigEndian.PutUint16(frame[2:], uint16(c.notices))
	binary.BigEndian.PutUint32(frame[4:], uint32(c.bytes))
}

// parseFrame returns the credits of a frame, and its records.
func parseFrame(frame []byte) (credits, []byte, error) {
	if len(frame) < frameHeaderLen || frame[0] != ProtocolVersion {
		return credits{}, nil, protocolErrorf("a frame of %d bytes has no header of version %d", len(frame), ProtocolVersion)
	}
	window := binary.BigEndian.Uint32(frame[4:])
	if window >= 1<<16*windowUnit {
		return credits{}, nil, protocolErrorf("a frame returns %d bytes, which is more than any window", window)
	}
	return credits{int(frame[1]), int(binary.BigEndian.Uint16(frame[2:])), int(window)}, frame[frameHeaderLen:], nil
}

type recordType uint8

const (
	recordVoid     recordType = iota // never sent: a withdrawn offer in the backlog
	recordMessage                    // the message itself
	recordOffer                      // slot, and the remote buffer from which to read a large message
	recordTaken                      // slot: the receiver has read it
	recordWithdraw                   // slot: the sender asks to have it back
	recordDropped                    // slot: the receiver has not read it, and will not
	recordNotice                     // the 8 bytes of Op.Notify
	recordEnd                        // no message, offer or notice follows
	recordClosed                     // the sender of this will begin no more receives
)

// isData reports whether the receiver may have to keep the record, which therefore costs credits.
func (t recordType) isData() bool { return t == recordMessage || t == recordOffer }

func (t recordType) settlesOffer() bool { return t >= recordTaken && t <= recordDropped }

const (
	offerLen  = 1 + sideway.RemoteBufferSize
	noticeLen = 8
)

var bodyLens = [...]int{recordOffer: offerLen, recordTaken: 1, recordWithdraw: 1, recordDropped: 1, recordNotice: noticeLen, recordEnd: 0, recordClosed: 0}

// record is a type, a length of 3 bytes, and a body.
type record []byte

func putRecordHeader(p []byte, t recordType, bodyLen int) {
	binary.BigEndian.PutUint32(p, uint32(t)<<24|uint32(bodyLen))
}

func recordLen(p []byte) int { return recordHeaderLen + int(binary.BigEndian.Uint32(p)&(1<<24-1)) }

func (r record) typ() recordType { return recordType(r[0]) }
func (r record) body() []byte    { return r[recordHeaderLen:] }
func (r record) slot() int       { return int(r[recordHeaderLen]) }

// parseRecord returns the record that p starts with.
func parseRecord(p []byte) (record, error) {
	if len(p) < recordHeaderLen || recordLen(p) > len(p) {
		return nil, protocolErrorf("a record runs past the end of its frame")
	}
	r := record(p[:recordLen(p)])
	switch t := r.typ(); {
	case t == recordMessage:
	case t == recordVoid || t > recordClosed:
		return nil, protocolErrorf("a record has the unknown type %d", t)
	case len(r.body()) != bodyLens[t]:
		return nil, protocolErrorf("a record of type %d has %d bytes, not %d", t, len(r.body()), bodyLens[t])
	case t < recordNotice && r.slot() >= maxOffers:
		return nil, protocolErrorf("a record names slot %d of %d", r.slot(), maxOffers)
	}
	return r, nil
}

// offered returns where the message of an offer lies.
func (r record) offered() (from sideway.RemoteBuffer, err error) {
	if err := from.UnmarshalBinary(r.body()[1:]); err != nil {
		return from, fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	return from, nil
}
