//go:build rxe || model

package proptest_test

import (
	"fmt"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// A program runs on two queue pairs that talk to each other. It names no address, key or number, so
// it means the same on any device.

// side is 0 or 1.
type side int

func (s side) peer() side { return 1 - s }

// Each side's memory has three areas, so that no result depends on how far a device reads ahead.
const (
	areaLen  = 4400
	sourceAt = 0           // what is sent; never written
	sinkAt   = areaLen     // takes receives, and the results of reads and atomics
	targetAt = 2 * areaLen // what the peer reads and writes
)

const (
	queueDepth = 8
	maxPieces  = 4
	maxInline  = 64
)

// layout is what is fixed when the queue pairs are made.
type layout struct {
	transport qpstate.Transport
	shared    bool // receives go through SRQs
	extended  bool // the extended calls, to post and to poll
	pollLen   int  // completions in one poll
}

// link is what the two sides agree on when they connect.
type link struct {
	mtu      mtu.MTU
	psn      [2]qpstate.PSN
	rnrRetry qpstate.RNRRetry
	reads    uint8
	// The timeout is 0, which is for ever, unless the device has no SQD in which to set it later.
	timeout qpstate.Timeout
	retries qpstate.RetryCount
	served  [2]uint8
	access  [2]qpstate.Access
}

// op is one step of a program: any of the types below.
type op interface{ run(*machine) error }

type (
	// connect takes both sides through RESET up to a state, and replaces a closed queue pair.
	connect struct {
		link
		upTo        [2]qpstate.State
		waitInReset bool // in RESET, until a timer that was running has run out
	}
	// modify moves one side to a state, with what that edge requires.
	modify struct {
		side
		to qpstate.State
	}
	// grant changes, in RTS, what the peer may do.
	grant struct {
		side
		access qpstate.Access
	}
	postSends struct {
		side
		requests []request
		resume   bool // from SQD, first
		// giveUp sets a short timeout first. It is otherwise for ever, so that a slow machine resends nothing.
		giveUp  bool
		retries qpstate.RetryCount
	}
	postReceives struct {
		side
		receives []receive
		flush    bool // repeat the move to ERR afterwards, if the QP is there
	}
	closeQP struct{ side }
	// replaceSpare closes the spare MR and registers another.
	replaceSpare  struct{ side }
	replaceWindow struct{ side }
)

// piece is a range of a side's memory.
type piece struct{ at, len int }

// buffers is a scatter list.
type buffers struct {
	pieces []piece
	spare  bool // named through the spare MR
}

func (b buffers) total() (n int) {
	for _, p := range b.pieces {
		n += p.len
	}
	return n
}

type receive struct {
	id uint64
	buffers
}

type verb string

const (
	verbSend           verb = "send"
	verbSendImm        verb = "send+imm"
	verbSendInvalidate verb = "send+invalidate"
	verbWrite          verb = "write"
	verbWriteImm       verb = "write+imm"
	verbRead           verb = "read"
	verbFetchAdd       verb = "fetch-add"
	verbCompareSwap    verb = "compare-swap"
	verbBind           verb = "bind"
	verbInvalidate     verb = "invalidate"
)

func (v verb) sends() bool        { return v == verbSend || v == verbSendImm || v == verbSendInvalidate }
func (v verb) writes() bool       { return v == verbWrite || v == verbWriteImm }
func (v verb) atomic() bool       { return v == verbFetchAdd || v == verbCompareSwap }
func (v verb) fetches() bool      { return v == verbRead || v.atomic() }
func (v verb) takesReceive() bool { return v.sends() || v == verbWriteImm }

// keyName stands for a remote key of one side, or on UD for a Q_Key.
type keyName string

const (
	keyRight       keyName = "right" // with every right
	keyWrong       keyName = "wrong"
	keyReadOnly    keyName = "read-only"
	keyWriteOnly   keyName = "write-only"
	keyAtomicOnly  keyName = "atomic-only"
	keyOtherPD     keyName = "other-PD"
	keySpare       keyName = "spare"
	keyClosed      keyName = "closed" // the spare MR before this one
	keyWindow      keyName = "window"
	keyWrongWindow keyName = "wrong-window"
)

type request struct {
	id uint64
	verb
	buffers // of a bind: the window's range
	key     keyName
	offset  int            // from the start of the target area, or of the window
	value   uint64         // immediate data, addend or swap
	compare uint64         // of a compare and swap
	access  qpstate.Access // of a bind

	inline, fence, solicited, unsignaled bool
}

func (r request) String() string {
	text := fmt.Sprintf("\n\t\t#%d %s %v key %s%+d", r.id, r.verb, r.pieces, r.key, r.offset)
	for _, flag := range []struct {
		set  bool
		name string
	}{
		{r.spare, "spare"}, {r.inline, "inline"}, {r.fence, "fence"}, {r.solicited, "solicited"},
		{r.unsignaled, "unsignaled"}, {r.verb == verbBind, r.access.String()},
	} {
		if flag.set {
			text += " " + flag.name
		}
	}
	return text
}

func (o postSends) String() string {
	return fmt.Sprintf("{side:%d resume:%t giveUp:%t retries:%d}%v", o.side, o.resume, o.giveUp, o.retries, o.requests)
}

func (o postReceives) String() string { return fmt.Sprintf("{side:%d}%v", o.side, o.receives) }

// A request's id says which queue it is of, since a failed completion does not.
type queue int

const (
	sendQueue queue = iota
	recvQueue
)

func makeID(serial int, s side, q queue) uint64 { return uint64(serial*100 + int(s)*10 + int(q)) }

func queueOf(id uint64) (side, queue) { return side(id / 10 % 10), queue(id % 10) }

// outcome is what a completion tells, less the numbers that differ between devices.
type outcome struct {
	ID          uint64
	Status      sideway.Status
	Opcode      sideway.Opcode
	Len         int
	Imm         uint32
	HasImm      bool
	Invalidated bool
	// WireLen is the length that a datagram's header gives.
	WireLen uint16
}

func failure(id uint64, status sideway.Status) outcome {
	return outcome{ID: id, Status: status, Opcode: sideway.OpUnknown}
}

// closed stands for the state of a queue pair that is closed.
const closed = qpstate.Err + 1

// observation is all that can be seen of one side after a step.
type observation struct {
	done   [2][]outcome // by queue, since the step before
	state  qpstate.State
	memory []byte // nil if the two devices may differ in it

	connected bool // on iWARP, whether its id has not ended
}

type step struct {
	op   op
	want [2]observation
}

func (s step) String() string {
	return fmt.Sprintf("%T%+v\n\t  => 0: %v %v\n\t     1: %v %v", s.op, s.op, s.want[0].state, s.want[0].done, s.want[1].state, s.want[1].done)
}
