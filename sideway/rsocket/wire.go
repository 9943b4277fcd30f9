package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/rdma/rdma/sideway"
)

// ErrProtocol is the cause when the peer has sent something that the protocol does not allow.
var ErrProtocol = errors.New("the peer does not follow the rsockets protocol")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// message is the immediate data of a write: a kind in the top three bits, and a value below.
type message uint32

const (
	valueBits         = 29
	valueMask message = 1<<valueBits - 1

	kindData    message = 0 << valueBits // the value is the write's length
	kindCredit  message = 4 << valueBits // it is the new limit of data messages; the write may fill a slot
	kindMapping message = 6 << valueBits // for riowrite, which this package lacks
	kindControl message = 7 << valueBits

	msgDisconnect = kindControl
	msgKeepAlive  = kindControl | 1
	msgShutdown   = kindControl | 2
)

func (m message) kind() message { return m &^ valueMask }
func (m message) value() int    { return int(m & valueMask) }

const (
	protocolVersion = 1
	flagBigEndian   = 1 << 0

	// A slot is where an end learns of a part of the peer's buffer: address, key and length,
	// in the byte order of the end that owns the slot.
	slotSize = 16
	// slotCount is how many we have, and how many parts we offer at a time.
	slotCount = 2

	helloSize = 8 + 2*slotSize
)

var hostIsBigEndian = binary.NativeEndian.Uint16([]byte{0, 1}) == 1

func putSlot(p []byte, order binary.ByteOrder, r sideway.RemoteBuffer) {
	order.PutUint64(p, r.Addr())
	order.PutUint32(p[8:], uint32(r.Key()))
	order.PutUint32(p[12:], uint32(r.Len()))
}

// parseSlot reads a range whose length counts units of so many bytes.
func parseSlot(p []byte, order binary.ByteOrder, unit int) (sideway.RemoteBuffer, error) {
	addr, size := order.Uint64(p), uint64(order.Uint32(p[12:]))*uint64(unit)
	r := sideway.NewRemoteBuffer(addr, int(size), sideway.RKey(order.Uint32(p[8:])))
	if size == 0 || size > math.MaxInt32 || r.Err() != nil {
		return r, violation("it offers %d bytes at %#x", size, addr)
	}
	return r, nil
}

// hello is the private data of a request and of its answer. Its own numbers are big-endian.
type hello struct {
	bigEndian bool
	credits   int                  // data messages that may be sent before any more are granted
	slots     sideway.RemoteBuffer // where to offer parts of the buffer, from the second slot on
	buffer    sideway.RemoteBuffer // the first part
}

func (h hello) order() binary.ByteOrder {
	if h.bigEndian {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

func (h hello) marshal() []byte {
	p := make([]byte, helloSize)
	p[0] = protocolVersion
	if h.bigEndian {
		p[1] = flagBigEndian
	}
	binary.BigEndian.PutUint16(p[2:], uint16(h.credits))
	putSlot(p[8:], binary.BigEndian, h.slots.Range(0, h.slots.Len()/slotSize))
	putSlot(p[8+slotSize:], binary.BigEndian, h.buffer)
	return p
}

func parseHello(p []byte) (h hello, err error) {
	if len(p) < helloSize || p[0] != protocolVersion {
		return h, violation("its greeting is not one of version %d; another kind of program may have that port", protocolVersion)
	}
	h.bigEndian, h.credits = p[1]&flagBigEndian != 0, int(binary.BigEndian.Uint16(p[2:]))
	if h.slots, err = parseSlot(p[8:], binary.BigEndian, slotSize); err != nil {
		return h, err
	}
	if h.credits == 0 || h.slots.Len() < slotCount*slotSize {
		return h, violation("it grants %d credits and has %d slots", h.credits, h.slots.Len()/slotSize)
	}
	h.buffer, err = parseSlot(p[8+slotSize:], binary.BigEndian, 1)
	return h, err
}
