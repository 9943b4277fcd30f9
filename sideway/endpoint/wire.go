package endpoint

// This file is the wire format, which docs/endpoint-protocol.md describes. Numbers are big-endian.

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// ProtocolVersion is the version of the protocol that this package speaks.
const ProtocolVersion = 2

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

	minFrames, maxFrames         = 4, 255
	minEagerLimit, maxEagerLimit = 64, 1 << 20
	maxMessageSize               = 1<<40 - 1
	windowUnit, maxWindow        = 1 << 10, 32 << 20
	// minWindowMessages is how many eager messages fit the smallest window, so that credits can
	// wait for a quarter of it without stopping a sender for good.
	minWindowMessages = 4

	maxOffers  = 64
	maxNotices = 256
)

// baseFrameSize returns the size of each receive that a side with so many frames starts with.
func baseFrameSize(frames int) int {
	const total, largest = 32 << 10, 2 << 10
	return min(total/frames, largest) &^ (cacheLine - 1)
}

func appendUint(p []byte, value uint64, width int) []byte {
	var field [8]byte
	binary.BigEndian.PutUint64(field[:], value)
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
	p := appendUint(greeting(data), uint64(h.frames), 1)
	p = appendUint(p, uint64(h.eagerLimit), 3)
	p = appendUint(p, uint64(h.window/windowUnit), 2)
	p = appendUint(p, h.maxMessage, 5)
	return append(p, data...)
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
	h := hello{
		frames:     int(p[0]),
		eagerLimit: int(readUint(p[1:4])),
		window:     int(readUint(p[4:6])) * windowUnit,
		maxMessage: readUint(p[6:11]),
	}
	if h.frames < minFrames || h.eagerLimit < minEagerLimit || h.eagerLimit > maxEagerLimit ||
		h.window < minWindowMessages*h.eagerLimit || h.maxMessage == 0 {
		return hello{}, nil, protocolErrorf("the peer's limits are out of range: %+v", h)
	}
	return h, data, nil
}

// credits are what a receiver has room for. A frame's header hands them back to the sender.
type credits struct {
	frames  int
	notices int
	bytes   int // of the window, which eager messages and offers take
}

func (c *credits) add(more credits) {
	c.frames += more.frames
	c.notices += more.notices
	c.bytes += more.bytes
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
	returned := credits{frames: int(frame[1]), notices: int(binary.BigEndian.Uint16(frame[2:])), bytes: int(window)}
	return returned, frame[frameHeaderLen:], nil
}

type recordType uint8

const (
	recordVoid     recordType = iota // never sent: it marks a withdrawn offer in the backlog
	recordMessage                    // an eager message, or the last part of one
	recordPart                       // a part of an eager message, with more to follow
	recordOffer                      // announces a large message
	recordData                       // the next bytes of a large message
	recordPull                       // the receiver asks for so many bytes of an offer
	recordTaken                      // the receiver has the large message
	recordWithdraw                   // the sender asks to have an offer back
	recordDropped                    // the receiver has not taken the offer, and will not
	recordNotice                     // the value of Op.Notify
	recordEOF                        // no message follows, but the connection goes on
	recordClosed                     // the sender of this will begin no more receives
	recordAbandon                    // drop the first offer that has no receive, and all behind it
	recordEnd                        // nothing follows but answers
	recordResize                     // the sender asks for receives of another size
	recordResized                    // the size of the receives, and the first frame that it holds for
	recordTypes
)

const offerLen = 2 + sideway.RemoteBufferSize

// layouts gives the body of each type of record. A body starts with a slot if hasSlot is set. It
// has exactly length bytes or, if hasPayload is set, at least as many.
var layouts = [recordTypes]struct {
	length     int
	hasSlot    bool
	hasPayload bool
}{
	recordMessage:  {hasPayload: true},
	recordPart:     {length: 1, hasPayload: true},
	recordOffer:    {length: offerLen, hasSlot: true},
	recordData:     {length: 2, hasSlot: true, hasPayload: true},
	recordPull:     {length: 9, hasSlot: true},
	recordTaken:    {length: 1, hasSlot: true},
	recordWithdraw: {length: 1, hasSlot: true},
	recordDropped:  {length: 1, hasSlot: true},
	recordNotice:   {length: 8},
	recordResize:   {length: 4},
	recordResized:  {length: 12},
}

// isAnswer reports whether the record answers one of the peer's, and so may follow the end.
func (t recordType) isAnswer() bool {
	return t == recordPull || t == recordTaken || t == recordDropped || t == recordResized
}

// offerMode says how the bytes of a large message get to the receiver.
type offerMode uint8

const (
	offerPushed   offerMode = iota // they follow in data records, unasked
	offerHeld                      // they follow once the receiver has pulled them
	offerReadable                  // the receiver may pull them, or fetch them by RDMA read
	offerModes
)

// record is a type, a length of 3 bytes, and a body.
type record []byte

func putRecordHeader(p []byte, t recordType, bodyLen int) {
	binary.BigEndian.PutUint32(p, uint32(t)<<24|uint32(bodyLen))
}

func recordLen(p []byte) int { return recordHeaderLen + int(binary.BigEndian.Uint32(p)&(1<<24-1)) }

func (r record) typ() recordType { return recordType(r[0]) }
func (r record) body() []byte    { return r[recordHeaderLen:] }
func (r record) slot() int       { return int(r[recordHeaderLen]) }

// afterSlot returns the rest of the body of a record that has a slot.
func (r record) afterSlot() []byte { return r[recordHeaderLen+1:] }

// parseRecord returns the record that p starts with.
func parseRecord(p []byte) (record, error) {
	if len(p) < recordHeaderLen || recordLen(p) > len(p) {
		return nil, protocolErrorf("a record runs past the end of its frame")
	}
	r := record(p[:recordLen(p)])
	t, n := r.typ(), len(r.body())
	if t == recordVoid || t >= recordTypes {
		return nil, protocolErrorf("a record has the unknown type %d", t)
	}
	layout := &layouts[t]
	if n < layout.length || n > layout.length && !layout.hasPayload {
		return nil, protocolErrorf("a record of type %d has %d bytes, not %d", t, n, layout.length)
	}
	if layout.hasSlot && r.slot() >= maxOffers {
		return nil, protocolErrorf("a record names slot %d of %d", r.slot(), maxOffers)
	}
	return r, nil
}

// encodeOffer fills the body of an offer. Unless the offer is readable, only the length of from counts.
func encodeOffer(body []byte, slot int, mode offerMode, from sideway.RemoteBuffer) {
	body[0], body[1] = byte(slot), byte(mode)
	_, _ = from.AppendBinary(body[:2]) // fails only for a wrong range
}

func parseOffer(r record) (mode offerMode, from sideway.RemoteBuffer, err error) {
	mode = offerMode(r.afterSlot()[0])
	if mode >= offerModes {
		return 0, from, protocolErrorf("an offer has the unknown mode %d", mode)
	}
	if err := from.UnmarshalBinary(r.afterSlot()[1:]); err != nil {
		return 0, from, fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	return mode, from, nil
}

// control is a record that waits for room in a frame. Its type says which fields it uses.
type control struct {
	typ       recordType
	slot      int
	size      int    // the bytes of a pull, or the frame size of a resize or its answer
	fromFrame uint64 // in the answer to a resize
}

func (c control) encode(body []byte) {
	switch c.typ {
	case recordPull:
		body[0] = byte(c.slot)
		binary.BigEndian.PutUint64(body[1:], uint64(c.size))
	case recordTaken, recordWithdraw, recordDropped:
		body[0] = byte(c.slot)
	case recordResize:
		binary.BigEndian.PutUint32(body, uint32(c.size))
	case recordResized:
		binary.BigEndian.PutUint32(body, uint32(c.size))
		binary.BigEndian.PutUint64(body[4:], c.fromFrame)
	}
}
