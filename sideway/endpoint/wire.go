package endpoint

// This file is the wire format, which docs/reference/endpoint-protocol.md describes.
// Numbers are big-endian.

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
	MaxRejectData  = cm.MaxRejectData - preambleLen
)

const (
	magic       = "SEP"
	preambleLen = len(magic) + 2 // the magic, the version, and the length of the caller's data
	helloLen    = preambleLen + 11

	frameHeaderLen  = 8
	recordHeaderLen = 4

	minFrames, maxFrames          = 4, 255
	minEagerLimit, maxEagerLimit  = 64, 1 << 20
	maxMessageSize                = 1<<40 - 1
	recvBufferUnit, maxRecvBuffer = 1 << 10, 32 << 20
	// minBufferedMessages is how many eager messages fit the smallest receive buffer. The receiver
	// may keep up to a quarter of the credits back, and the sender must still be able to send.
	minBufferedMessages = 4

	maxRendezvous = 64
	maxNotices    = 256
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

// hello is the limits of one side, which it sends as private data when it connects or accepts.
type hello struct {
	frames     int
	eagerLimit int
	recvBuffer int // the byte credits that the peer starts with; a multiple of recvBufferUnit
	maxMessage uint64
}

// preamble returns the start that all private data has: that of a request, an acceptance and a rejection.
func preamble(data []byte) []byte { return append([]byte(magic), ProtocolVersion, byte(len(data))) }

func (h hello) encode(data []byte) []byte {
	p := appendUint(preamble(data), uint64(h.frames), 1)
	p = appendUint(p, uint64(h.eagerLimit), 3)
	p = appendUint(p, uint64(h.recvBuffer/recvBufferUnit), 2)
	p = appendUint(p, h.maxMessage, 5)
	return append(p, data...)
}

func encodeRejection(data []byte) []byte { return append(preamble(data), data...) }

// parsePreamble checks the start of private data, and returns the caller's, which follows the header.
func parsePreamble(p []byte, headerLen int) ([]byte, error) {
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
	data, err := parsePreamble(p, helloLen)
	if err != nil {
		return hello{}, nil, err
	}
	p = p[preambleLen:]
	h := hello{
		frames:     int(p[0]),
		eagerLimit: int(readUint(p[1:4])),
		recvBuffer: int(readUint(p[4:6])) * recvBufferUnit,
		maxMessage: readUint(p[6:11]),
	}
	if h.frames < minFrames || h.eagerLimit < minEagerLimit || h.eagerLimit > maxEagerLimit ||
		h.recvBuffer < minBufferedMessages*h.eagerLimit || h.maxMessage == 0 {
		return hello{}, nil, protocolErrorf("the peer's limits are out of range: %+v", h)
	}
	return h, data, nil
}

// credits are what a receiver has room for. A frame's header hands them back to the sender.
type credits struct {
	frames  int
	notices int
	bytes   int // of the receive buffer, which eager messages and rendezvous requests take
}

func (c *credits) add(more credits) {
	c.frames += more.frames
	c.notices += more.notices
	c.bytes += more.bytes
}

func putFrameHeader(frame []byte, c credits) {
	frame[0] = ProtocolVersion
	frame[1] = byte(c.frames)
	binary.BigEndian.PutUint16(frame[2:], uint16(c.notices))
	binary.BigEndian.PutUint32(frame[4:], uint32(c.bytes))
}

// parseFrame returns the credits of a frame, and its records.
func parseFrame(frame []byte) (credits, []byte, error) {
	if len(frame) < frameHeaderLen || frame[0] != ProtocolVersion {
		return credits{}, nil, protocolErrorf("a frame of %d bytes has no header of version %d", len(frame), ProtocolVersion)
	}
	byteCredits := binary.BigEndian.Uint32(frame[4:])
	if byteCredits >= 1<<16*recvBufferUnit {
		return credits{}, nil, protocolErrorf("a frame returns %d bytes, which is more than any receive buffer", byteCredits)
	}
	returned := credits{frames: int(frame[1]), notices: int(binary.BigEndian.Uint16(frame[2:])), bytes: int(byteCredits)}
	return returned, frame[frameHeaderLen:], nil
}

type recordType uint8

const (
	recordVoid       recordType = iota // never sent: it marks a withdrawn rendezvous request in the unexpected queue
	recordMessage                      // an eager message, or the last part of one
	recordPart                         // a part of an eager message, with more to follow
	recordRendezvous                   // a rendezvous request, which announces a large message
	recordData                         // the next bytes of a large message
	recordPull                         // the receiver asks for so many bytes of a large message
	recordTaken                        // the receiver has the large message
	recordWithdraw                     // the sender cancels a rendezvous request
	recordDropped                      // the receiver has not taken the large message, and will not
	recordNotice                       // the value of Op.Notify
	recordEOF                          // no message follows, but the connection goes on
	recordClosed                       // the sender of this will begin no more receives
	recordAbandon                      // drop the first rendezvous that has no receive, and all behind it
	recordEnd                          // nothing follows but answers
	recordResize                       // the sender asks for receives of another size
	recordResized                      // the size of the receives, and the first frame that finds that size
	recordTypes
)

const rendezvousLen = 2 + sideway.RemoteBufferSize

// layouts gives the body of each type of record. A body starts with a slot if hasSlot is set. It
// has exactly length bytes or, if hasPayload is set, at least as many.
var layouts = [recordTypes]struct {
	length     int
	hasSlot    bool
	hasPayload bool
}{
	recordMessage:    {hasPayload: true},
	recordPart:       {length: 1, hasPayload: true},
	recordRendezvous: {length: rendezvousLen, hasSlot: true},
	recordData:       {length: 2, hasSlot: true, hasPayload: true},
	recordPull:       {length: 9, hasSlot: true},
	recordTaken:      {length: 1, hasSlot: true},
	recordWithdraw:   {length: 1, hasSlot: true},
	recordDropped:    {length: 1, hasSlot: true},
	recordNotice:     {length: 8},
	recordResize:     {length: 4},
	recordResized:    {length: 12},
}

// isAnswer reports whether the record answers one of the peer's, and so may follow the end.
func (t recordType) isAnswer() bool {
	return t == recordPull || t == recordTaken || t == recordDropped || t == recordResized
}

// rendezvousMode says how the bytes of a large message get to the receiver.
type rendezvousMode uint8

const (
	modePushed   rendezvousMode = iota // they follow in data records, unasked
	modeHeld                           // they follow once the receiver has pulled them
	modeReadable                       // the receiver may pull them, or fetch them by RDMA read
	rendezvousModes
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
	if layout.hasSlot && r.slot() >= maxRendezvous {
		return nil, protocolErrorf("a record names slot %d of %d", r.slot(), maxRendezvous)
	}
	return r, nil
}

// encodeRendezvous fills the body of a rendezvous request. Unless the mode is readable, only the length of
// from counts.
func encodeRendezvous(body []byte, slot int, mode rendezvousMode, from sideway.RemoteBuffer) {
	body[0] = byte(slot)
	body[1] = byte(mode)
	_, _ = from.AppendBinary(body[:2]) // fails only for a wrong range
}

func parseRendezvous(r record) (mode rendezvousMode, from sideway.RemoteBuffer, err error) {
	mode = rendezvousMode(r.afterSlot()[0])
	if mode >= rendezvousModes {
		return 0, from, protocolErrorf("a rendezvous request has the unknown mode %d", mode)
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
