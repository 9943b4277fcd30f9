package connecter

// A queue pair is set up in four frames:
//
//  1. The listener moves its QP to INIT, and proposes its address with every GID that it could use.
//  2. The dialer chooses a GID for each side, takes its QP to RTS, and answers with its address
//     and that choice.
//  3. The listener takes its QP to RTS, and says that it is ready.
//  4. The dialer says that it is ready.
//
// A plain peer is one that sends only the fields of the Rust library rrddmma, whose frames ours extend.
// With such a peer there is no choice of GIDs, and there are no frames 3 and 4.
//
// This file sends and receives the frames, and handshake.go moves the QP.

import (
	"cmp"
	"context"
	"errors"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway"
)

// Options tune one queue pair's set-up. The zero value works, and gives the peer no access to memory.
type Options struct {
	// ConnectOptions are this side's access rights, port, GID filters, timers, traffic class,
	// flow label and service level, and its caps on MTU and read depth.
	sideway.ConnectOptions
	// BeforeReady, if set, is the place to post receives. It is called once, when the queue
	// pair takes them and the peer has not been told to send yet. Its error fails both sides.
	BeforeReady func(*sideway.QP) error
}

// Link is what two sides agreed on.
type Link struct {
	Local, Remote sideway.QPAddress
	// Destination is the way to the peer, on UD only. The caller closes its AH.
	Destination sideway.Destination
	// Plain says that the peer sent only rrddmma's fields. The rest of Remote is then assumed,
	// and the peer has not said that it is ready.
	Plain bool
}

// MTU returns the path MTU, which on UD is the longest datagram that the peer can take.
func (l Link) MTU() mtu.MTU { return mtu.Min(l.Local.MTU, l.Remote.MTU) }

const opConnect = "connect a QP with"

// Connect brings a queue pair up to RTS, together with the peer's, and returns when both
// can send. It takes a QP in RESET, or an RC or UC one in INIT, whose receives stay posted.
//
// An iWARP device connects only through package cm, and gives errors.ErrUnsupported at once.
//
// If the exchange fails, the QP is in RESET: out of the peer's reach, rid of its receives,
// and fit for another try. One in a state that Connect does not take is left alone. An Intel
// E810 has no way back from RESET: there an RC or UC queue pair stays in INIT if the exchange failed
// before BeforeReady, and after any other failure the next try needs a new one.
func (c *Conn) Connect(ctx context.Context, qp *sideway.QP, opts Options) (Link, error) {
	return c.connect(ctx, &handshake{qp: qp, opts: opts})
}

// ConnectRC is Connect for a typed RC handle.
func (c *Conn) ConnectRC(ctx context.Context, qp sideway.RCReset, opts Options) (sideway.RCRTS, error) {
	if _, err := c.Connect(ctx, qp.QP(), opts); err != nil {
		return sideway.RCRTS{}, err
	}
	return sideway.As[sideway.RCRTS](qp.QP())
}

// ConnectUC is Connect for a typed UC handle.
func (c *Conn) ConnectUC(ctx context.Context, qp sideway.UCReset, opts Options) (sideway.UCRTS, error) {
	if _, err := c.Connect(ctx, qp.QP(), opts); err != nil {
		return sideway.UCRTS{}, err
	}
	return sideway.As[sideway.UCRTS](qp.QP())
}

// ConnectUD is Connect for a typed UD handle. The caller closes the destination's AH.
func (c *Conn) ConnectUD(ctx context.Context, qp sideway.UDReset, opts Options) (sideway.UDRTS, sideway.Destination, error) {
	link, err := c.Connect(ctx, qp.QP(), opts)
	if err != nil {
		return sideway.UDRTS{}, sideway.Destination{}, err
	}
	rts, err := sideway.As[sideway.UDRTS](qp.QP())
	if err != nil {
		_ = link.Destination.AH.Close()
		return rts, sideway.Destination{}, err
	}
	return rts, link.Destination, nil
}

// Introduce is Connect for a UD queue pair that is up already, and so serves many peers.
// It must have come up through Prepare or Connect. The QP is never changed: it keeps its
// source GID, which the peer must match.
func (c *Conn) Introduce(ctx context.Context, qp *sideway.QP) (Link, error) {
	return c.connect(ctx, &handshake{qp: qp, introducing: true})
}

func (c *Conn) connect(ctx context.Context, h *handshake) (Link, error) {
	err := c.call(opConnect, func() error {
		exchange := c.exchangeAsDialer
		if c.listening {
			exchange = c.exchangeAsListener
		}
		err := exchange(ctx, h)
		if err == nil && !h.Plain {
			err = c.exchangeReady(ctx)
		}
		if err != nil {
			h.rollBack()
		}
		return err
	})
	if err != nil {
		return Link{}, err
	}
	return h.Link, nil
}

// exchangeAsListener sends frame 1, reads frame 2, and connects from the GID that the dialer chose.
func (c *Conn) exchangeAsListener(ctx context.Context, h *handshake) error {
	if err := h.prepare(); err != nil {
		return err
	}
	proposal := frameOf(h.Local, h.port)
	for _, e := range h.sources {
		proposal.Offers = append(proposal.Offers, offerOf(e))
	}
	if err := send(ctx, c, proposal); err != nil {
		return err
	}
	answer, err := receive[qpFrame](ctx, c, kindQP)
	if err != nil {
		return err
	}
	h.Remote, h.Plain, err = answer.address(h.Local)
	if err != nil {
		return err
	}
	chosen := offer{h.Local.GID, h.Local.GIDType}
	switch {
	case h.Plain: // it knows only of our first GID
	case answer.Chosen == nil:
		return badFrame("the peer's answer lacks peer_gid; one side must be the Server and the other the Client")
	case *answer.Version > version:
		return badFrame("the peer answers in version %d, but was offered %d", *answer.Version, version)
	default:
		chosen = offer{*answer.Chosen, h.Remote.GIDType}
	}
	for _, source := range h.sources {
		if offerOf(source) == chosen {
			return h.connect(source)
		}
	}
	return badFrame("the peer chose %v, which was not offered", chosen)
}

// exchangeAsDialer reads frame 1 and sends frame 2. It connects before it answers, since a plain
// peer may send at once.
func (c *Conn) exchangeAsDialer(ctx context.Context, h *handshake) error {
	// A failure of our own is told only after the proposal, when the listener reads. But a device
	// that can never connect this way says so at once.
	prepareErr := h.prepare()
	if errors.Is(prepareErr, errors.ErrUnsupported) {
		return prepareErr
	}
	proposal, err := receive[qpFrame](ctx, c, kindQP)
	if err := cmp.Or(prepareErr, err); err != nil {
		return err
	}
	h.Remote, h.Plain, err = proposal.address(h.Local)
	if err != nil {
		return err
	}
	source, err := h.chooseGIDs(proposal.Offers)
	if err != nil {
		return err
	}
	if err := h.connect(source); err != nil {
		return err
	}
	answer := frameOf(h.Local, h.port)
	answer.Chosen = &h.Remote.GID
	if h.Plain {
		// rrddmma uses the port number that it receives as that of its own port.
		answer.Port = proposal.Port
		answer.extension = extension{}
	}
	return send(ctx, c, answer)
}

// exchangeReady sends and reads frames 3 and 4.
func (c *Conn) exchangeReady(ctx context.Context) error {
	return c.inTurn(
		func() error { return send(ctx, c, statusFrame{Ready: true}) },
		func() error {
			_, err := receive[statusFrame](ctx, c, kindReady)
			return err
		})
}
