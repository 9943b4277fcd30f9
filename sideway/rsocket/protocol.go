package rsocket

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"net"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// queues fill the rings that devices make, whose sizes are powers of two. Some keep one receive's place empty.
var queues = engine.Queues{Sends: 64, Recvs: 255, Inline: 64}

// recvID is the id of every receive. That of a send is its message.
const recvID = 1 << 32

// newConn readies a connection for its handshake. It has a PD and fresh memory of its own, so
// that no other peer's key reaches it, and no former connection's bytes are in it.
func newConn(ctx context.Context, l *engine.Conn, cfg Config) (*Conn, error) {
	granted, err := l.Open(ctx, queues)
	if err != nil {
		return nil, err
	}
	c := &Conn{rc: l, sends: l.QP().Batch(), depth: granted.Sends, inline: granted.Inline, linger: *cfg.Linger}
	c.reading.conn, c.reading.behind = c, (*readable)(c)
	c.writing.conn, c.writing.behind = c, (*writable)(c)
	c.out.noDelay = cfg.NoDelay
	return c, l.Control(ctx, func() error {
		window := l.Window(DefaultBuffer)
		if err := c.out.init(l, cmp.Or(cfg.WriteBuffer, window)); err != nil {
			return err
		}
		if l.Device().Transport() == sideway.TransportIWARP {
			c.words, err = newWords(l, granted.Sends, granted.Recvs)
			if err != nil {
				return err
			}
			c.in.words = c.words
		}
		return c.in.init(l, cmp.Or(cfg.ReadBuffer, window), granted.Recvs)
	})
}

// register makes one of a connection's buffers. It is on the heap, where it stays valid after
// Close for a caller that is just copying, and for an io.Reader or io.Writer that was lent a part.
// Ordering can be relaxed, since no byte is used before its completion.
func register(l *engine.Conn, size int, access sideway.Access) (*sideway.MR, error) {
	mr, err := l.PD().RegisterMR(make([]byte, size), access|sideway.RelaxedOrdering)
	if err != nil {
		return nil, err
	}
	l.Lock()
	defer l.Unlock()
	l.Counters.Registrations++
	l.Counters.LockedBytes += int64(size)
	return mr, nil
}

func (c *Conn) hello() []byte {
	return hello{
		bigEndian: hostIsBigEndian,
		credits:   c.in.credits,
		slots:     c.in.mr.Remote().Range(c.in.slotsAt(), slotCount*slotSize),
		buffer:    c.in.half(0),
	}.marshal()
}

// start follows the handshake.
func (c *Conn) start(peer hello) error {
	c.local, c.remote = Addr{c.rc.LocalAddr()}, Addr{c.rc.RemoteAddr()}
	c.out.meet(peer)
	if c.words != nil {
		c.meetOnIWARP(peer)
	}
	c.in.peerSlots = peer.slots
	for i := range slotCount {
		putSlot(c.offer(i).Bytes(), peer.order(), c.in.half(i))
	}
	if err := c.rc.Start((*handler)(c)); err != nil {
		return err
	}
	c.rc.Lock()
	defer c.rc.Unlock()
	c.transmit(false) // the second half of the buffer
	return nil
}

// offer returns the constant bytes that describe a half of our buffer. They follow the send
// ring, where the peer cannot change them.
func (c *Conn) offer(half int) sideway.Buffer {
	return c.out.mr.Range(len(c.out.ring)+half*slotSize, slotSize)
}

// handler is a Conn as the engine sees it.
type handler Conn

func (h *handler) Completed(done []sideway.Completion) {
	c := (*Conn)(h)
	for i := range done {
		switch d := &done[i]; {
		case d.Status() != sideway.StatusSuccess:
		case d.ID != recvID:
			c.posted--
			m := message(d.ID)
			if m.kind() == kindData {
				c.out.completed(m.value())
			}
		case !c.refused:
			if err := c.received(d); err != nil {
				c.refused = true
				c.rc.Fail(err)
			}
		}
	}
	c.transmit(false)
}

func (h *handler) InFlight() bool { return h.posted > 0 }

func (h *handler) Ended(err error) (orderly bool) {
	h.ended = err
	h.out.stop(err)
	return (h.peerClosed || errors.Is(err, net.ErrClosed)) && h.out.undelivered() == 0
}

// received checks and takes one message of the peer's. It does not use the completion's length,
// which a device need not report for a write.
func (c *Conn) received(d *sideway.Completion) error {
	c.in.spent++
	m, err := c.messageOf(d)
	switch {
	case err != nil:
		return err
	case m.kind() == kindData:
		c.rc.Counters.MessagesReceived++
		c.rc.Counters.BytesReceived += uint64(m.value())
		return c.in.arrived(m.value())
	case m.kind() == kindCredit:
		return c.credited(m)
	case m == msgShutdown:
		c.in.eof = true
	case m == msgDisconnect:
		c.in.eof, c.peerClosed = true, true
		c.out.stop(errPeerClosed)
		c.out.farewell = 0
	case m != msgKeepAlive && m.kind() != kindMapping:
		return violation("it sent the unknown message %#x", uint32(m))
	}
	return nil
}

func (c *Conn) messageOf(d *sideway.Completion) (message, error) {
	if c.words != nil {
		return c.words.take(d)
	}
	if d.Opcode() != sideway.OpRecvWriteImm {
		return 0, violation("it sent a message that is no write")
	}
	imm, _ := d.Imm()
	return message(imm), nil
}

// credited takes a grant, and the offer that may have come with it.
func (c *Conn) credited(m message) error {
	if err := c.out.credit(uint16(m.value())); err != nil {
		return err
	}
	slot, filled := c.in.takeSlot(c.out.nextSlot())
	if !filled {
		return nil
	}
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
	if c.rc.Err() != nil {
		c.out.pause()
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
		c.rc.Fail(err)
		c.out.pause()
		return
	}
	c.out.updateLimit()
	c.rc.Stall(c.out.stalled())
	waiting := c.out.merging.Load() || c.out.unsent() > 0 && !c.peerClosed
	c.rc.Attend(waiting || c.posted == c.depth)
}

func (c *Conn) add(m message, buf sideway.Buffer, to sideway.RemoteBuffer) {
	c.posted++
	if c.words != nil {
		c.addAsSend(m, buf, to)
		return
	}
	r := c.sends.Write(uint64(m), buf, to).Imm(uint32(m))
	if buf.Len() > 0 && buf.Len() <= c.inline {
		r.Inline()
	}
}

func (c *Conn) addData() {
	for c.posted < c.depth {
		buf, to := c.out.next()
		if buf.Len() == 0 {
			return
		}
		c.rc.Counters.MessagesSent++
		c.rc.Counters.BytesSent += uint64(buf.Len())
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
