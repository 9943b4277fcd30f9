package rsocket

// Dial (dial.go) and the listener (listen.go) set a connection up in the same three steps:
// newConn, an exchange of hellos in the connection manager's private data, and start.

import (
	"cmp"
	"context"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

// queues are the sizes of a connection's QP. They fill the rings that devices make, whose sizes
// are powers of two. Some devices keep one entry of the receive ring empty.
var queues = engine.Queues{Sends: 64, Recvs: 255, Inline: 64}

// role is a connection's side of the handshake.
type role uint8

const (
	dialer role = iota
	acceptor
)

// newConn makes the QP and the buffers, and posts the receives. A connection has a PD and fresh
// memory of its own, so that no other peer's key reaches it, and no former connection's bytes are in it.
func newConn(ctx context.Context, transport *engine.Conn, cfg Config) (*Conn, error) {
	granted, err := transport.Open(ctx, queues)
	if err != nil {
		return nil, err
	}
	c := &Conn{
		transport: transport,
		sends:     transport.QP().Batch(),
		recvs:     transport.QP().RecvBatch(),
		maxPosted: granted.Sends,
		maxInline: granted.Inline,
		linger:    *cfg.Linger,
	}
	c.reading.init(c, (*readable)(c))
	c.writing.init(c, (*writable)(c))
	c.out.noDelay = cfg.NoDelay
	return c, transport.Control(ctx, func() error { return c.initBuffers(cfg, granted) })
}

// initBuffers registers the two MRs of a connection, which have these parts:
//
//	send MR:     the send ring     our two offers   on iWARP, a word for each send
//	receive MR:  the receive ring  our two slots    on iWARP, a word for each receive
//
// The peer can write to all of the second, and to none of the first.
func (c *Conn) initBuffers(cfg Config, granted engine.Queues) error {
	window := c.transport.Window(DefaultBuffer)
	sendRing := cmp.Or(cfg.WriteBuffer, window)
	recvRing := cmp.Or(cfg.ReadBuffer, window)
	recvRing += recvRing % slotCount // so that its halves are equal
	sendWordsAt := sendRing + slotCount*slotSize
	recvWordsAt := alignToSlot(recvRing) + slotCount*slotSize
	var sendWords, recvWords int
	onIWARP := c.transport.Device().Transport() == sideway.TransportIWARP
	if onIWARP {
		sendWords = granted.Sends * wordSize
		recvWords = granted.Recvs * wordSize
	}

	sendMR, err := c.register(sendWordsAt+sendWords, 0)
	if err != nil {
		return err
	}
	recvMR, err := c.register(recvWordsAt+recvWords, sideway.RemoteWrite)
	if err != nil {
		return err
	}
	c.out.init(sendMR, sendRing)
	c.in.init(recvMR, recvRing, granted.Recvs)
	if onIWARP {
		c.iwarp = newIWARPState(sendMR.Range(sendWordsAt, sendWords), recvMR.Range(recvWordsAt, recvWords))
	}
	return c.postReceives(1)
}

// register makes one of a connection's MRs. Its memory is on the Go heap, where it stays valid
// after Close for a caller that is still copying, and for an io.Reader or io.Writer that was lent
// a part. Ordering can be relaxed, since no byte is used before its completion.
func (c *Conn) register(size int, access sideway.Access) (*sideway.MR, error) {
	mr, err := c.transport.PD().RegisterMR(make([]byte, size), access|sideway.RelaxedOrdering)
	if err != nil {
		return nil, err
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	c.transport.Counters.Registrations++
	c.transport.Counters.LockedBytes += int64(size)
	return mr, nil
}

// hello returns the private data of our request or reply.
func (c *Conn) hello() []byte {
	return hello{
		bigEndian: hostIsBigEndian,
		credits:   c.in.credits,
		slots:     c.in.mr.Remote().Range(c.in.slotsAt(), slotCount*slotSize),
		buffer:    c.in.half(0),
	}.marshal()
}

// start begins the stream, after the handshake.
func (c *Conn) start(peer hello, side role) error {
	c.local = Addr{c.transport.LocalAddr()}
	c.remote = Addr{c.transport.RemoteAddr()}
	c.out.start(peer)
	c.in.peerSlots = peer.slots
	if c.iwarp != nil {
		c.startIWARP(peer, side)
	}
	for i := range slotCount {
		putSlot(c.offer(i).Bytes(), peer.order(), c.in.half(i))
	}
	if err := c.transport.Start((*handler)(c)); err != nil {
		return err
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	if c.maxPosted == 0 {
		time.AfterFunc(dialerTimeout, c.stopWaitingForDialer) // see iwarp.go
	}
	c.transmit(whenDue) // This offers the second half of our ring. The hello has offered the first.
	return nil
}

// offer returns the bytes that describe a half of our receive ring to the peer. They never change.
func (c *Conn) offer(half int) sideway.Buffer {
	return c.out.mr.Range(len(c.out.ring)+half*slotSize, slotSize)
}
