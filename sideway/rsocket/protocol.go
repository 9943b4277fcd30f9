package rsocket

// Each direction of a stream has a send ring at one end (sender.go) and a receive ring at the other
// (receiver.go). Every message is an RDMA write with immediate data; docs/reference/rsockets.md
// has the layouts, and iwarp.go has what differs on iWARP.
//
// Bytes take this way:
//
//  1. Write copies them into the send ring, and calls transmit (write.go).
//  2. transmit posts a data message: a write into the peer's receive ring, whose immediate data is the length.
//  3. At the peer, the write uses up a receive. Completed takes its completion, and counts the bytes as received.
//  4. Read copies them out of the receive ring (read.go).
//
// Two kinds of flow control hold the sender back:
//
//   - It writes only into memory that the receiver has offered. The receiver offers each half of
//     its ring when the reader has emptied it, by writing the half's address, key and length into
//     one of the sender's slots.
//   - It needs a credit for each data message, since each uses up a receive. The receiver grants
//     credits with every offer, and also when half of them are used.
//
// Everything in this file needs the connection's lock. Only the copies of steps 1 and 4 run without
// it, which is why the positions in the rings are atomic.

import (
	"encoding/binary"
	"errors"
	"net"

	"github.com/rdma/rdma/sideway"
)

// recvID is the work request id of every receive. The id of a send is its message, which has 32 bits.
const recvID = 1 << 32

// urgency says whether transmit sends the bytes that are being merged.
type urgency bool

const (
	whenDue urgency = false // They wait until the messages in flight have completed.
	atOnce  urgency = true
)

// transmit posts, with one doorbell, all that may be sent now: credits, data, and the message that
// ends the stream.
func (c *Conn) transmit(when urgency) {
	if c.transport.Err() != nil {
		c.out.pause()
		return
	}
	err := c.addCredits()
	c.out.absorbOverflow()
	if !c.peerClosed && (c.out.due() || when == atOnce) {
		c.addData()
	}
	if c.out.endMessage != 0 && c.out.unsent() == 0 && c.posted < c.maxPosted {
		c.addMessage(c.out.endMessage, sideway.Buffer{}, sideway.RemoteBuffer{})
		c.out.endMessage = 0
	}
	if err == nil && c.sends.Len() > 0 {
		err = c.sends.Post()
	}
	if err != nil {
		c.transport.Fail(err)
		c.out.pause()
		return
	}
	c.out.updateLimit()
	c.transport.Stall(c.out.stalled())
	// What is left waits for a completion, which must be handled even if no caller polls.
	dataWaits := c.out.merging.Load() || c.out.unsent() > 0 && !c.peerClosed
	c.transport.ArmPromptly(dataWaits || c.posted == c.maxPosted)
}

// flush sends the bytes that are being merged, and lets the next write go out at once.
func (c *Conn) flush() {
	if c.out.merging.Load() {
		c.out.merging.Store(false)
		c.transmit(atOnce)
	}
}

// addMessage adds a message to the batch that transmit posts.
func (c *Conn) addMessage(m message, buf sideway.Buffer, to sideway.RemoteBuffer) {
	c.posted++
	if c.iwarp != nil {
		c.addIWARPMessage(m, buf, to)
		return
	}
	write := c.sends.Write(uint64(m), buf, to).Imm(uint32(m))
	if buf.Len() > 0 && buf.Len() <= c.maxInline {
		write.Inline()
	}
}

func (c *Conn) addData() {
	for c.posted < c.maxPosted {
		buf, to := c.out.next()
		if buf.Len() == 0 {
			return
		}
		c.transport.Counters.MessagesSent++
		c.transport.Counters.BytesSent += uint64(buf.Len())
		c.addMessage(kindData|message(buf.Len()), buf, to)
	}
}

// addCredits offers the halves that the reader has emptied, and grants credits. Close grants them
// once more, since that tells the peer what has arrived even if the device's last ACK is lost.
func (c *Conn) addCredits() error {
	in := &c.in
	closed := c.closed.Load()
	for c.posted < c.maxPosted {
		offerIsDue := in.halfIsFree() && !in.eof && !closed
		grantIsDue := in.uncredited > 0 && (closed || in.uncredited >= in.credits/2)
		if !offerIsDue && !grantIsDue {
			break
		}
		var offer sideway.Buffer
		var slot sideway.RemoteBuffer
		if offerIsDue {
			var half int
			half, slot = in.offerHalf()
			offer = c.offer(half)
		}
		in.uncredited = 0
		c.addMessage(kindCredit|message(in.messages+uint16(in.credits)), offer, slot)
		// Each credit stands for a receive, so all must be posted before the grant is.
		if err := c.postReceives(1); err != nil {
			return err
		}
	}
	return c.postReceives(in.repostBatch)
}

// postReceives replaces the receives that were used up, if there are at least that many. Except
// on iWARP they have no buffer, since each of the peer's writes names its own destination.
func (c *Conn) postReceives(least int) error {
	if c.in.usedReceives < least {
		return nil
	}
	for range c.in.usedReceives {
		var buf sideway.Buffer
		if c.iwarp != nil {
			buf = c.iwarp.recvWords.take()
		}
		c.recvs.Recv(recvID, buf)
	}
	c.in.usedReceives = 0
	return c.recvs.Post()
}

// handler is a Conn as an engine.Handler. It is a type of its own so that Conn does not export these methods.
type handler Conn

func (h *handler) Completed(done []sideway.Completion) {
	c := (*Conn)(h)
	for i := range done {
		completion := &done[i]
		switch {
		case completion.Status() != sideway.StatusSuccess:
			// The engine is already ending the connection.
		case completion.ID != recvID:
			c.onSent(message(completion.ID))
		case !c.peerBrokeProtocol:
			if err := c.onReceived(completion); err != nil {
				c.peerBrokeProtocol = true
				c.transport.Fail(err)
			}
		}
	}
	c.transmit(whenDue)
}

func (h *handler) InFlight() bool { return h.posted > 0 }

func (h *handler) Ended(err error) (orderly bool) {
	c := (*Conn)(h)
	c.ended = err
	c.out.stop(err)
	return (c.peerClosed || errors.Is(err, net.ErrClosed)) && c.undelivered() == 0
}

// onSent takes the completion of a message of ours.
func (c *Conn) onSent(m message) {
	c.posted--
	if m.kind() == kindData {
		c.out.onCompleted(m.value())
	} else if m.kind() == kindControl && c.iwarp != nil {
		c.iwarp.endSent = true
	}
}

// onReceived checks and applies one message from the peer. It does not use the completion's
// length, which a device need not report for a write.
func (c *Conn) onReceived(recv *sideway.Completion) error {
	c.in.usedReceives++
	m, err := c.takeMessage(recv)
	switch {
	case err != nil:
		return err
	case m.kind() == kindData:
		c.transport.Counters.MessagesReceived++
		c.transport.Counters.BytesReceived += uint64(m.value())
		return c.in.onData(m.value())
	case m.kind() == kindCredit:
		return c.onCredit(m)
	case m == msgShutdown:
		c.in.eof = true
	case m == msgDisconnect:
		c.in.eof = true
		c.peerClosed = true
		c.out.stop(errPeerClosed)
		c.out.endMessage = 0
	case m != msgKeepAlive && m.kind() != kindMapping:
		return violation("it sent the unknown message %#x", uint32(m))
	}
	return nil
}

func (c *Conn) takeMessage(recv *sideway.Completion) (message, error) {
	if c.iwarp != nil {
		return c.takeIWARPMessage(recv)
	}
	if recv.Opcode() != sideway.OpRecvWriteImm {
		return 0, violation("it sent a message that is no write")
	}
	imm, _ := recv.Imm()
	return message(imm), nil
}

// onCredit takes a grant, and the offer that may have come with it.
func (c *Conn) onCredit(m message) error {
	if err := c.out.onGrant(uint16(m.value())); err != nil {
		return err
	}
	slot, filled := c.in.takeSlot(c.out.nextSlot())
	if !filled {
		return nil
	}
	offered, err := parseSlot(slot, binary.NativeEndian, 1)
	if err != nil {
		return err
	}
	return c.out.onOffer(offered)
}
