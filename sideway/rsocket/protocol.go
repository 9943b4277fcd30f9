package rsocket

import (
	"encoding/binary"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/link"
)

// queues stay just below powers of two, to which devices round them up; the link adds a send.
var queues = link.Queues{Sends: 62, Recvs: 255, Inline: 64}

// recvID is the id of every receive. That of a send is its message.
const recvID = 1 << 32

// newConn readies a connection for its handshake. It has a PD and fresh memory of its own, so
// that no other peer's key reaches it, and no former connection's bytes are in it.
func newConn(l *link.Conn, cfg Config) (*Conn, error) {
	granted, err := l.Open(queues)
	if err != nil {
		return nil, err
	}
	c := &Conn{link: l, sends: l.QP().Batch(), depth: granted.Sends, inline: granted.Inline, linger: *cfg.Linger}
	c.reading.conn, c.reading.behind = c, (*readable)(c)
	c.writing.conn, c.writing.behind = c, (*writable)(c)
	c.out.noDelay = cfg.NoDelay
	return c, link.Control(func() error {
		if err := c.out.init(l, cfg.WriteBuffer); err != nil {
			return err
		}
		return c.in.init(l, cfg.ReadBuffer, granted.Recvs)
	})
}

func (c *Conn) hello() []byte {
	return hello{
		bigEndian: hostIsBigEndian,
		credits:   c.in.credits,
		slots:     c.in.mr.Remote().Range(len(c.in.ring), slotCount*slotSize),
		buffer:    c.in.half(0),
	}.marshal()
}

// start follows the handshake.
func (c *Conn) start(peer hello) error {
	c.local, c.remote = Addr{c.link.LocalAddr()}, Addr{c.link.RemoteAddr()}
	c.out.meet(peer)
	c.in.peerSlots = peer.slots
	for i := range slotCount {
		putSlot(c.offer(i).Bytes(), peer.order(), c.in.half(i))
	}
	if err := c.link.Start((*handler)(c)); err != nil {
		return err
	}
	c.link.Lock()
	defer c.link.Unlock()
	c.transmit(false) // the second half of the buffer
	return nil
}

// offer returns the constant bytes that describe a half of our buffer. They follow the send
// ring, where the peer cannot change them.
func (c *Conn) offer(half int) sideway.Buffer {
	return c.out.mr.Range(len(c.out.ring)+half*slotSize, slotSize)
}

// handler is a Conn as its link sees it.
type handler Conn

func (h *handler) Completed(done []sideway.Completion) {
	c := (*Conn)(h)
	for i := range done {
		switch d := &done[i]; {
		case d.Status() != sideway.StatusSuccess:
		case d.ID != recvID:
			c.posted--
			if m := message(d.ID); m.kind() == kindData {
				c.out.completed(m.value())
			}
		case !c.refused:
			if err := c.received(d); err != nil {
				c.refused = true
				c.link.Fail(err)
			}
		}
	}
	c.transmit(false)
}

func (h *handler) Ended(err error) {
	h.ended = err
	h.out.stop(err)
}

// received checks and takes one message of the peer's.
func (c *Conn) received(d *sideway.Completion) error {
	c.in.spent++
	imm, _ := d.Imm()
	m := message(imm)
	switch {
	case d.Opcode() != sideway.OpRecvWriteImm:
		return violation("it sent a message that is no write")
	case m.kind() == kindData:
		return c.in.arrived(m.value(), d.Len())
	case m.kind() == kindCredit:
		return c.credited(m, d.Len())
	case m == msgShutdown:
		c.in.eof = true
	case m == msgDisconnect:
		c.in.eof, c.peerClosed = true, true
		c.out.stop(errPeerClosed)
		c.out.farewell = 0
	case m != msgKeepAlive && m.kind() != kindMapping:
		return violation("it sent the unknown message %#x", imm)
	}
	return nil
}

func (c *Conn) credited(m message, written int) error {
	if err := c.out.credit(uint16(m.value())); err != nil || written == 0 {
		return err
	}
	if written != slotSize {
		return violation("it offers a buffer in %d bytes, not %d", written, slotSize)
	}
	slot := c.in.mr.Bytes()[len(c.in.ring)+c.out.nextSlot()*slotSize:]
	part, err := parseSlot(slot, binary.NativeEndian, 1)
	if err != nil {
		return err
	}
	return c.out.offered(part)
}

// flush sends what waits to be merged, and lets the next write go out at once.
func (c *Conn) flush() {
	if c.out.merging.Load() {
		c.out.merging.Store(false)
		c.transmit(true)
	}
}

// transmit posts, with one doorbell, all that is due: credits, data and the farewell.
// With now, data does not wait for what is in flight.
func (c *Conn) transmit(now bool) {
	if c.link.Err() != nil {
		c.out.stop(c.link.Err())
		return
	}
	err := c.addCredits()
	c.out.absorbOverflow()
	if !c.peerClosed && (c.out.due() || now) {
		c.addData()
	}
	if c.out.farewell != 0 && c.out.unsent() == 0 && c.posted < c.depth {
		c.add(c.out.farewell, sideway.Buffer{}, sideway.RemoteBuffer{})
		c.out.farewell = 0
	}
	if err == nil && c.sends.Len() > 0 {
		err = c.sends.Post()
	}
	if err != nil {
		c.link.Fail(err)
		c.out.stop(err)
	}
	c.out.updateLimit()
	waiting := c.out.merging.Load() || c.out.unsent() > 0 && !c.peerClosed
	c.link.Attend(waiting || c.posted == c.depth)
}

func (c *Conn) add(m message, buf sideway.Buffer, to sideway.RemoteBuffer) {
	c.posted++
	r := c.sends.Write(uint64(m), buf, to).Imm(uint32(m))
	if n := buf.Len(); n > 0 && n <= c.inline {
		r.Inline()
	}
}

func (c *Conn) addData() {
	for c.posted < c.depth {
		buf, to := c.out.next()
		if buf.Len() == 0 {
			return
		}
		c.add(kindData|message(buf.Len()), buf, to)
	}
}

// addCredits offers the halves that the reader has freed, and grants messages. Close grants them
// once more, since that tells the peer what has arrived even if the device's last ACK is lost.
func (c *Conn) addCredits() error {
	in, closed := &c.in, c.closed.Load()
	for c.posted < c.depth {
		var offer sideway.Buffer
		var slot sideway.RemoteBuffer
		switch {
		case in.halfIsFree() && !in.eof && !closed:
			half, to := in.offerHalf()
			offer, slot = c.offer(half), to
		case in.uncredited > 0 && (closed || in.uncredited >= in.credits/2):
		default:
			return in.repost(in.batchSize)
		}
		in.uncredited = 0
		c.add(kindCredit|message(in.messages+uint16(in.credits)), offer, slot)
		if err := in.repost(1); err != nil {
			return err
		}
	}
	return in.repost(in.batchSize)
}
