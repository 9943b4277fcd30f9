package sideway

import (
	"fmt"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Completion reports the end of one request, whose buffers are the caller's again.
// ID, QPNum and Status are always valid. A device leaves the rest undefined when the
// request failed, and the methods then return zero values.
//
// The methods take a pointer, so that a loop over polled completions copies none.
type Completion struct {
	// ID is the one that the request was given.
	ID  uint64
	raw driver.Outcome
}

// rawCompletions lets the driver write straight into the caller's slice.
func rawCompletions(done []Completion) []driver.Completion {
	const _ = -(unsafe.Sizeof(Completion{}) ^ unsafe.Sizeof(driver.Completion{})) // compiles only if equal
	return unsafe.Slice((*driver.Completion)(unsafe.Pointer(unsafe.SliceData(done))), len(done))
}

// Opcode is what a completed request did, with its value in the verbs ABI.
type Opcode uint32

// The opcodes of completions.
const (
	OpSend            = Opcode(driver.DoneSend)
	OpWrite           = Opcode(driver.DoneWrite)
	OpRead            = Opcode(driver.DoneRead)
	OpCompareSwap     = Opcode(driver.DoneCompareSwap)
	OpFetchAdd        = Opcode(driver.DoneFetchAdd)
	OpBind            = Opcode(driver.DoneBind)
	OpLocalInvalidate = Opcode(driver.DoneLocalInvalidate)
	OpFlush           = Opcode(driver.DoneFlush)
	OpAtomicWrite     = Opcode(driver.DoneAtomicWrite)
	OpRecv            = Opcode(driver.DoneRecv)
	// OpRecvWriteImm is a receive used up by a write with immediate data. Its buffer is untouched.
	OpRecvWriteImm = Opcode(driver.DoneRecvWriteImm)
	// OpUnknown is the opcode of every failed completion.
	OpUnknown = ^Opcode(0)
)

var opcodeNames = map[Opcode]string{
	OpSend: "send", OpWrite: "write", OpRead: "read", OpCompareSwap: "compare and swap", OpFetchAdd: "fetch and add",
	OpBind: "bind", OpLocalInvalidate: "local invalidate", OpRecv: "receive", OpRecvWriteImm: "write with immediate received",
	OpFlush: "flush", OpAtomicWrite: "atomic write", OpUnknown: "unknown",
}

func (o Opcode) String() string { return nameOf(o, opcodeNames) }

// Status returns how the request ended.
func (c *Completion) Status() Status { return Status(c.raw.Status) }

// QPNum returns the number of the QP that the request ran on.
func (c *Completion) QPNum() qpstate.QPNum { return qpstate.QPNum(c.raw.QPNum) }

// Err returns nil for a request that succeeded, and otherwise a *CompletionError.
func (c *Completion) Err() error {
	if c.raw.Status == driver.Success {
		return nil
	}
	return c.failure()
}

func (c *Completion) failure() error {
	return &CompletionError{ID: c.ID, QPNum: c.QPNum(), Status: c.Status(), VendorError: c.raw.VendorError}
}

// Opcode returns what the request did.
func (c *Completion) Opcode() Opcode {
	if c.raw.Status != driver.Success {
		return OpUnknown
	}
	return Opcode(c.raw.Op)
}

func (c *Completion) isRecv() bool {
	return c.raw.Status == driver.Success && c.raw.Op&driver.DoneRecv != 0
}

// Len returns the number of bytes that arrived: by a receive (on UD, with the 40 of the
// header), a write with immediate data, a read or an atomic. For the rest it is 0.
func (c *Completion) Len() int {
	if c.raw.Status != driver.Success {
		return 0
	}
	switch c.raw.Op {
	case driver.DoneRecv, driver.DoneRecvWriteImm, driver.DoneRead:
		return int(c.raw.Len)
	case driver.DoneCompareSwap, driver.DoneFetchAdd:
		return atomicLen
	}
	return 0
}

// Imm returns the immediate data of a receive, in host byte order, if it has any.
func (c *Completion) Imm() (imm uint32, ok bool) {
	if !c.isRecv() || c.raw.Flags&driver.HasImm == 0 {
		return 0, false
	}
	return driver.NetworkOrder(c.raw.Imm), true
}

// Invalidated returns the key that the sender of a receive revoked, if it did.
func (c *Completion) Invalidated() (key RKey, ok bool) {
	if !c.isRecv() || c.raw.Flags&driver.HasInvalidated == 0 {
		return 0, false
	}
	return RKey(c.raw.Imm), true
}

func (c Completion) String() string {
	if err := c.Err(); err != nil {
		return err.Error()
	}
	text := fmt.Sprintf("request %d on QP %d: %v", c.ID, c.QPNum(), c.Opcode())
	if c.Len() > 0 {
		text += fmt.Sprintf(", %d bytes", c.Len())
	}
	imm, ok := c.Imm()
	if ok {
		text += fmt.Sprintf(", immediate %#x", imm)
	}
	return text
}

// Datagram is a UD receive, taken apart. QP.ReplyTo gives the Destination of its sender.
type Datagram struct {
	// Payload is what the sender sent, still in the receive buffer.
	Payload []byte
	// Header tells the sender's GID. It is there on RoCE and for multicast, and
	// otherwise if the sender addressed us by GID.
	Header    ah.GRH
	HasHeader bool

	SourceQPNum  qpstate.QPNum
	SourceLID    ah.LID // InfiniBand only, like the two below
	ServiceLevel ah.ServiceLevel
	PathBits     uint8
}

// Datagram splits buf, the buffer of a completed UD receive, into header and payload.
// The device always keeps the first ah.GRHLen bytes for the header.
func (c *Completion) Datagram(buf []byte) (Datagram, error) {
	const op = "read datagram"
	if err := c.Err(); err != nil {
		return Datagram{}, err
	}
	n := c.Len()
	switch {
	case c.Opcode() != OpRecv || n < ah.GRHLen:
		return Datagram{}, refusef(op, "this is not the completion of a UD receive: %v", c.String())
	case n > len(buf):
		return Datagram{}, refusef(op, "%d bytes arrived, but the buffer given has %d; pass the one that was posted, header included", n, len(buf))
	}
	d := Datagram{
		Payload:      buf[ah.GRHLen:n:n],
		HasHeader:    c.raw.Flags&driver.HasGRH != 0,
		SourceQPNum:  qpstate.QPNum(c.raw.SourceQPNum),
		SourceLID:    ah.LID(c.raw.SourceLID),
		ServiceLevel: ah.ServiceLevel(c.raw.ServiceLevel),
		PathBits:     c.raw.PathBits,
	}
	if d.HasHeader {
		var err error
		d.Header, err = ah.ParseGRH(buf[:ah.GRHLen])
		if err != nil {
			return Datagram{}, refuse(op, err)
		}
	}
	return d, nil
}
