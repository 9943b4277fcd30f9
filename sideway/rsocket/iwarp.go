package rsocket

// iWARP has no write with immediate data. There, as in C rsockets, a message is a write, if it has
// data, and then a send of the four bytes that the immediate data would have been. They are in
// the sender's byte order.
//
// Also, a send may complete there while its bytes still wait in TCP. Close must know that they have
// arrived, so an empty read follows each message but a credit, and its completion stands for the
// message's. The peer's device answers it. A C peer that dials allows no reads, and goes without.

import (
	"encoding/binary"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

const wordSize = 4

// words are the buffers of those sends and receives. Both complete in order, so each uses a ring.
type words struct {
	sends, receives wordRing
	arrivals        wordRing // the buffers of receives again, as they complete
	confirms        bool     // the peer allows reads
	peerOrder       binary.ByteOrder
}

type wordRing struct {
	all  sideway.Buffer
	next int
}

func (r *wordRing) take() sideway.Buffer {
	word := r.all.MR().Range(r.all.Offset()+r.next, wordSize)
	r.next = (r.next + wordSize) % r.all.Len()
	return word
}

func newWords(l *engine.Conn, sends, receives int) (*words, error) {
	mr, err := register(l, (sends+receives)*wordSize, sideway.LocalWrite)
	if err != nil {
		return nil, err
	}
	in := wordRing{all: mr.Range(sends*wordSize, receives*wordSize)}
	return &words{sends: wordRing{all: mr.Range(0, sends*wordSize)}, receives: in, arrivals: in}, nil
}

func (w *words) nextReceive() sideway.Buffer { return w.receives.take() }

// take returns the message that a receive has brought.
func (w *words) take(d *sideway.Completion) (message, error) {
	word := w.arrivals.take()
	if d.Opcode() != sideway.OpRecv || d.Len() != wordSize {
		return 0, violation("it sent a message that is no send of %d bytes, as iWARP needs", wordSize)
	}
	return message(w.peerOrder.Uint32(word.Bytes())), nil
}

// meetOnIWARP sets how many messages may be in flight, now that each is several requests.
func (c *Conn) meetOnIWARP(peer hello) {
	reads := c.rc.Peer().ResponderResources
	c.words.peerOrder, c.words.confirms = peer.order(), reads > 0
	if reads > 0 {
		c.depth = min(c.depth/3, reads)
	} else {
		c.depth /= 2
	}
}

// addAsSend is add on iWARP.
func (c *Conn) addAsSend(m message, buf sideway.Buffer, to sideway.RemoteBuffer) {
	if buf.Len() > 0 {
		c.sends.Write(uint64(m), buf, to).Unsignaled()
	}
	word := c.words.sends.take()
	binary.NativeEndian.PutUint32(word.Bytes(), uint32(m))
	r := c.sends.Send(uint64(m), word)
	if c.inline >= wordSize {
		r.Inline()
	}
	if c.words.confirms && m.kind() != kindCredit {
		r.Unsignaled()
		c.sends.Read(uint64(m), sideway.Buffer{}, sideway.RemoteBuffer{})
	}
}
