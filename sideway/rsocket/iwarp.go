package rsocket

// iWARP changes the protocol in four ways.
//
//  1. It has no write with immediate data. So, as in C rsockets, a message is an RDMA write, if it
//     has data, and then a send of the word that would have been the immediate data. The word is
//     in the sender's byte order.
//  2. A send completes when the local TCP has it, which says nothing about its arrival. So an empty
//     read follows each message but a credit, and the read's completion stands for the message's.
//     That is not safe with a C peer. There, Close waits until the peer has disconnected.
//  3. The side that accepts must not send first. Package cm sees to that if the dialer uses it too.
//     Otherwise we post nothing until the dialer's first message, which C sends in its first call,
//     or until dialerTimeout has passed.
//  4. A send that finds no receive ends the connection, so more credits are left unused.

import (
	"encoding/binary"
	"errors"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

const (
	wordSize = 4
	// dialerTimeout is how long the side that accepts waits for a C dialer's first message. The
	// dialer is ready by then. It may be idle, or Soft-iWARP may have overlooked its message, as it
	// does with data that arrives while its accept call is still running, until more arrives.
	dialerTimeout = time.Second
)

// iwarpState is what a connection has only on iWARP. It needs the connection's lock.
type iwarpState struct {
	sendWords wordRing
	// recvWords has the buffers of the receives as they are posted, and arrivedWords the same
	// buffers as they complete.
	recvWords, arrivedWords wordRing
	peerOrder               binary.ByteOrder

	confirmsByRead bool
	maxPosted      int // what Conn.maxPosted is once we may send
	peerBuffer     uint64
	endSent        bool // TCP has the whole stream, and the message that ends it
}

// wordRing gives out the words of a buffer in turn. Work requests complete in order, so a word is
// free again by its next turn.
type wordRing struct {
	words sideway.Buffer
	next  int
}

func (r *wordRing) take() sideway.Buffer {
	word := r.words.MR().Range(r.words.Offset()+r.next, wordSize)
	r.next = (r.next + wordSize) % r.words.Len()
	return word
}

func newIWARPState(sendWords, recvWords sideway.Buffer) *iwarpState {
	return &iwarpState{
		sendWords:    wordRing{words: sendWords},
		recvWords:    wordRing{words: recvWords},
		arrivedWords: wordRing{words: recvWords},
	}
}

// startIWARP applies what the handshake has shown of the peer.
func (c *Conn) startIWARP(peer hello, side role) {
	s := c.iwarp
	s.peerOrder = peer.order()
	s.peerBuffer = slotCount * uint64(peer.buffer.Len())
	s.confirmsByRead = bridge.CanProbe(c.transport.QP())
	if s.confirmsByRead {
		// A message is up to three work requests. One of the peer's read resources is left for the keepalive.
		s.maxPosted = min(c.maxPosted/3, max(c.transport.Peer().ResponderResources-1, 1))
	} else {
		s.maxPosted = c.maxPosted / 2
	}
	if side == dialer || s.confirmsByRead {
		c.maxPosted = s.maxPosted
	} else {
		c.maxPosted = 0 // until the dialer's first message
	}
	// The other half of the peer's receives is for our credit messages. Half is also the most that
	// can be spared, since the peer grants more only after that many data messages.
	c.out.spareCredits = peer.credits / 2
}

// stopWaitingForDialer lets the side that accepts send, though the dialer has not.
func (c *Conn) stopWaitingForDialer() {
	c.transport.Lock()
	defer c.transport.Unlock()
	if c.maxPosted == 0 {
		c.maxPosted = c.iwarp.maxPosted
		c.transmit(atOnce)
		c.transport.Wake()
	}
}

// addIWARPMessage is addMessage on iWARP. Only the last work request of a message is signaled.
func (c *Conn) addIWARPMessage(m message, buf sideway.Buffer, to sideway.RemoteBuffer) {
	if buf.Len() > 0 {
		write := c.sends.Write(uint64(m), buf, to).Unsignaled()
		if buf.Len() <= c.maxInline {
			write.Inline()
		}
	}
	word := c.iwarp.sendWords.take()
	binary.NativeEndian.PutUint32(word.Bytes(), uint32(m))
	send := c.sends.Send(uint64(m), word)
	if wordSize <= c.maxInline {
		send.Inline()
	}
	if c.iwarp.confirmsByRead && m.kind() != kindCredit {
		send.Unsignaled()
		c.sends.Read(uint64(m), sideway.Buffer{}, sideway.RemoteBuffer{})
	}
}

// takeIWARPMessage returns the message that a receive has brought.
func (c *Conn) takeIWARPMessage(recv *sideway.Completion) (message, error) {
	s := c.iwarp
	c.maxPosted = s.maxPosted // the peer has sent, so we may
	word := s.arrivedWords.take()
	if recv.Opcode() != sideway.OpRecv || recv.Len() != wordSize {
		return 0, violation("it sent a message that is no send of %d bytes, as iWARP needs", wordSize)
	}
	return message(s.peerOrder.Uint32(word.Bytes())), nil
}

// unconfirmed returns how many of the bytes that were sent may still be on their way, where their
// completions do not tell. That is at most what the peer's buffer holds.
//
// A peer that closes, or disconnects after the end of our stream was sent, has either received
// everything or would never have read it. So that counts as confirmation.
func (c *Conn) unconfirmed() uint64 {
	s := c.iwarp
	if s == nil || s.confirmsByRead || c.out.uncredited == 0 || c.peerClosed {
		return 0
	}
	if s.endSent && errors.Is(c.transport.Err(), syscall.ECONNRESET) {
		return 0
	}
	return min(c.out.sent.Load(), s.peerBuffer)
}
