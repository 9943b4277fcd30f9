package endpoint

import (
	"errors"
	"fmt"
	"runtime/debug"
	"syscall"

	"github.com/rdma/rdma/sideway"
)

// Kind says what an operation does.
type Kind uint8

// The kinds of operation.
const (
	KindSend Kind = iota + 1
	KindRecv
	KindRead
	KindWrite
	KindNotice
)

func (k Kind) String() string {
	if k < KindSend || k > KindNotice {
		return fmt.Sprintf("Kind(%d)", uint8(k))
	}
	return [...]string{"send", "receive", "read", "write", "receive notice"}[k-KindSend]
}

func (k Kind) receives() bool { return k == KindRecv || k == KindNotice }

// Memory is what an operation takes its bytes from, or leaves them in. A []byte is copied through
// the endpoint's own buffers or, above 8 MiB and if locked memory allows, registered for the length
// of the operation. A Buffer, from Endpoint.Alloc or Endpoint.Register, needs neither in a read or
// write, or in a message above 32 KiB.
type Memory interface{ []byte | sideway.Buffer }

// Op describes an operation, for Endpoint.Do or Endpoint.Post. It is a value, and can be used
// again. The memory that it names belongs to the endpoint until the operation has ended.
type Op struct {
	kind      Kind
	allocates bool // a receive that makes its own memory
	notifies  bool
	notice    uint64
	bytes     []byte
	buffer    sideway.Buffer // if the memory is registered
	remote    sideway.RemoteBuffer
	blocks    []Block
	parts     [][]byte // of a vectored send
}

// Block is a piece of a vectored read or write: all of Local, and as much from the start of Remote.
type Block struct {
	Local  sideway.Buffer
	Remote sideway.RemoteBuffer
}

func newOp[M Memory](kind Kind, m M, remote sideway.RemoteBuffer) Op {
	op := Op{kind: kind, remote: remote}
	switch m := any(m).(type) {
	case []byte:
		op.bytes = m
	case sideway.Buffer:
		op.bytes = m.Bytes()
		op.buffer = m
	}
	return op
}

// Send describes the sending of a message. Up to the eager limit it ends once the message is
// copied, and above that once the peer has received it.
func Send[M Memory](message M) Op { return newOp(KindSend, message, sideway.RemoteBuffer{}) }

// SendParts is Send for one message that lies in several slices. It is copied at any size.
func SendParts(parts ...[]byte) Op { return Op{kind: KindSend, parts: parts} }

// Recv describes the receiving of the next message. If that is too long, the error is a
// *TruncatedError.
func Recv[M Memory](into M) Op { return newOp(KindRecv, into, sideway.RemoteBuffer{}) }

// Read describes the filling of into from the start of memory that the peer has exported.
// If the peer's device refuses the key or the range, the connection breaks.
func Read[M Memory](into M, from sideway.RemoteBuffer) Op { return newOp(KindRead, into, from) }

// Write describes the writing of data to the start of memory that the peer has exported. It ends
// when the peer's device has the data, on iWARP too. If that device refuses the key or the range,
// the connection breaks.
func Write[M Memory](data M, to sideway.RemoteBuffer) Op { return newOp(KindWrite, data, to) }

// ReadBlocks describes any number of reads as one operation. The slice too is the endpoint's
// until that has ended.
func ReadBlocks(blocks []Block) Op { return Op{kind: KindRead, blocks: blocks} }

// WriteBlocks is ReadBlocks for writes.
func WriteBlocks(blocks []Block) Op { return Op{kind: KindWrite, blocks: blocks} }

// RecvNotice describes the receiving of the peer's next notice, into Completion.Notice.
func RecvNotice() Op { return Op{kind: KindNotice} }

// Notify makes a read or write give the peer a notice with this value, once all its data is in
// place. Notices travel apart from messages; when 256 wait at the peer, the operation waits too.
func (op Op) Notify(value uint64) Op {
	op.notifies = true
	op.notice = value
	return op
}

var (
	errZeroOp    = errors.New("the Op is the zero value; make it with Send, Recv, Read, Write or their like")
	errNotify    = errors.New("only a read or a write can have Notify")
	errUnchecked = errors.New("a message must lie in memory that the CPU can reach; use reads and writes for an unchecked MR")
	errOtherPD   = errors.New("the buffer is of another PD than the endpoint; get it from the endpoint's Alloc or Register, or share a PD through the Config")
	errReadOnly  = errors.New("the buffer's MR lacks LocalWrite; register it with BufferAccess")
)

// check returns the size of the operation's memory. With a nil pd, buffers may be of any.
func (op *Op) check(pd *sideway.PD) (size int, err error) {
	size = len(op.bytes)
	switch {
	case op.kind == 0:
		return 0, errZeroOp
	case op.kind == KindRead || op.kind == KindWrite:
		size, err = op.checkRMA(pd)
	case op.notifies:
		err = errNotify
	case op.buffer != sideway.Buffer{}:
		err = op.checkBuffer(op.buffer, pd)
		if err == nil && size != op.buffer.Len() {
			err = errUnchecked
		}
	}
	if err == nil && len(op.bytes) > minEagerLimit && op.buffer.MR() == nil && (op.kind == KindRecv || op.kind == KindRead) {
		err = checkWritable(&op.bytes[0])
	}
	if err != nil {
		return 0, fmt.Errorf("cannot %v: %w", op.kind, err)
	}
	return size, nil
}

func (op *Op) checkRMA(pd *sideway.PD) (size int, err error) {
	if err := op.checkBuffer(op.buffer, pd); err != nil {
		return 0, err
	}
	size = max(len(op.bytes), op.buffer.Len()) // an unchecked MR has no bytes
	if err := checkRemote(op.remote, size); err != nil {
		return 0, err
	}
	for i, b := range op.blocks {
		err = op.checkBuffer(b.Local, pd)
		if err == nil {
			err = checkRemote(b.Remote, b.Local.Len())
		}
		if err != nil {
			return 0, fmt.Errorf("block %d: %w", i, err)
		}
		size += b.Local.Len()
	}
	return size, nil
}

func (op *Op) checkBuffer(b sideway.Buffer, pd *sideway.PD) error {
	if b.Err() != nil || b.MR() == nil {
		return b.Err()
	}
	switch {
	case pd != nil && b.MR().PD() != pd:
		return errOtherPD
	case (op.kind == KindRecv || op.kind == KindRead) && b.MR().Access()&sideway.LocalWrite == 0:
		return errReadOnly
	}
	return nil
}

// checkWritable refuses memory such as a file that is mapped for reading, as registering it would.
// A copy into it would crash the process, on whichever goroutine polls. It tries only one byte.
func checkWritable(first *byte) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = fmt.Errorf("%w: the memory is read-only", syscall.EFAULT)
		}
	}()
	store(first, *first)
	return nil
}

// store is not inlined, so that the compiler cannot drop a store that changes nothing.
//
//go:noinline
func store(p *byte, value byte) { *p = value }

func checkRemote(r sideway.RemoteBuffer, size int) error {
	if r.Err() != nil || size <= r.Len() {
		return r.Err()
	}
	return fmt.Errorf("the local memory has %d bytes, but the remote buffer only %d", size, r.Len())
}

// Completion reports the end of a posted operation.
type Completion struct {
	// ID is the one given to Post.
	ID   uint64
	Kind Kind
	// Endpoint is nil for a shared receive that ended before a message came.
	Endpoint *Endpoint
	// Len is how many bytes were moved. After a failure other than a *TruncatedError it is 0,
	// though a read or write may have moved some.
	Len int
	// Notice is the value that a RecvNotice got.
	Notice uint64
	// Err is nil on success, and context.Canceled after Cancel.
	Err error
}
