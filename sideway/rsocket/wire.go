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
	kindCredit  message = 4 << valueBits // the value is the new limit of data messages; the write may fill a slot
	kindMapping message = 6 << valueBits // for riowrite, which this package lacks
	kindControl message = 7 << valueBits

	msgDisconnect = kindControl // the sender has closed
	msgKeepAlive  = kindControl | 1
	msgShutdown   = kindControl | 2 // the sender will write no more, but still reads
)

func (m message) kind() message { return m &^ valueMask }
func (m message) value() int    { return int(m & valueMask) }

const (
	protocolVersion = 1
	flagBigEndian   = 1 << 0

	// slotSize is the size of a slot, into which the peer writes its offer of a buffer: address, key
	// and length, in the byte order of the slot's owner. C calls the slots the target SGL.
	slotSize = 16
	// slotCount is how many slots we have, and how many buffers we offer at a time.
	slotCount = 2

	helloSize = 8 + 2*slotSize
)

var hostIsBigEndian = binary.NativeEndian.Uint16([]byte{0, 1}) == 1

func putSlot(p []byte, order binary.ByteOrder, r sideway.RemoteBuffer) {
	order.PutUint64(p, r.Addr())
	order.PutUint32(p[8:], uint32(r.Key()))
	order.PutUint32(p[12:], uint32(r.Len()))
}

// parseSlot reads an address, a key and a length. The length is in units of that many bytes.
func parseSlot(p []byte, order binary.ByteOrder, unit int) (sideway.RemoteBuffer, error) {
	addr := order.Uint64(p)
	size := uint64(order.Uint32(p[12:])) * uint64(unit)
	r := sideway.NewRemoteBuffer(addr, int(size), sideway.RKey(order.Uint32(p[8:])))
	if size == 0 || size > math.MaxInt32 || r.Err() != nil {
		return r, violation("it offers %d bytes at %#x", size, addr)
	}
	return r, nil
}

// hello is the private data of a connection request and of its reply (rs_conn_data in C). Its own
// numbers are always big-endian.
type hello struct {
	bigEndian bool
	credits   int                  // data messages that may be sent before any more are granted
	slots     sideway.RemoteBuffer // the sender's slots, for the other end's offers
	buffer    sideway.RemoteBuffer // the sender's first offer, which stands for slot 0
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
	h.bigEndian = p[1]&flagBigEndian != 0
	h.credits = int(binary.BigEndian.Uint16(p[2:]))
	h.slots, err = parseSlot(p[8:], binary.BigEndian, slotSize)
	if err != nil {
		return h, err
	}
	if h.credits == 0 || h.slots.Len() < slotCount*slotSize {
		return h, violation("it grants %d credits and has %d slots", h.credits, h.slots.Len()/slotSize)
	}
	h.buffer, err = parseSlot(p[8+slotSize:], binary.BigEndian, 1)
	return h, err
}
