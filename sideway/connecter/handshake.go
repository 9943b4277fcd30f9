package connecter

import (
	"net/netip"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// handshake is the queue pair's side of one Connect. It does no I/O.
type handshake struct {
	Link
	qp     *sideway.QP
	opts   Options
	shared bool // a UD queue pair that serves others too, and must not change

	moved   bool // we have changed the QP's state
	posted  bool // BeforeReady has been called
	port    uint8
	sources gid.Table // the GIDs that the QP may send from, best first
}

// begin gives the QP a first address, and finds the others that it could take.
func (h *handshake) begin() error {
	attrs, err := h.qp.Query()
	if err != nil {
		return err
	}
	transport := h.qp.Transport()
	switch {
	case h.shared && (transport != qpstate.UD || attrs.State != qpstate.RTS):
		return errors.Errorf("QP %d is %v in %v, but Introduce takes UD in RTS; use Connect", h.qp.Num(), transport, attrs.State)
	case h.shared:
		h.Local, err = h.qp.Address()
		h.port, h.sources = attrs.Port, gid.Table{{Port: attrs.Port, GID: h.Local.GID, Type: h.Local.GIDType}}
		return err
	case transport == qpstate.UD && attrs.State != qpstate.Reset:
		return errors.Errorf("UD queue pair %d is in %v, not in RESET; for one that is up already, use Introduce", h.qp.Num(), attrs.State)
	}
	h.moved = attrs.State == qpstate.Reset || attrs.State == qpstate.Init
	if h.Local, err = h.qp.Prepare(h.opts.ConnectOptions); err != nil {
		return err
	}
	if attrs, err = h.qp.Query(); err != nil {
		return err
	}
	table, err := h.qp.PD().Device().QueryGIDs(attrs.Port)
	h.port, h.sources = attrs.Port, ranked(table, h.opts.GIDFilters)
	return err
}

// choose is the dialer's choice of both sides' GIDs. It puts the peer's in Remote.
func (h *handshake) choose(offers []offer) (gid.Entry, error) {
	if h.Plain {
		return h.sources.Select(gid.ForPeer(h.Remote.GID)) // its RoCE version is unknown
	}
	if len(offers) == 0 {
		offers = []offer{{h.Remote.GID, h.Remote.GIDType}}
	}
	source, chosen, err := match(h.sources, offers)
	h.Remote.GID, h.Remote.GIDType = chosen.GID, chosen.Type
	return source, err
}

// finish takes the QP from begin to where it can send to Remote.
func (h *handshake) finish(source gid.Entry) (err error) {
	want := h.Local
	want.GID, want.GIDType = source.GID, source.Type
	if h.Plain {
		if want, err = h.fitPlain(want); err != nil {
			return err
		}
	}
	if want != h.Local {
		if err := h.prepareAgain(want, source); err != nil {
			return err
		}
	}
	if h.opts.BeforeReady != nil {
		h.posted = true
		if err := h.opts.BeforeReady(h.qp); err != nil {
			return err
		}
	}
	if h.Local.Transport == qpstate.UD {
		h.Destination, err = h.qp.DestinationOf(h.Remote)
		return err
	}
	return h.qp.Connect(h.Remote)
}

// fitPlain gives our address the values that a plain peer assumes, unless the caller ruled them out.
func (h *handshake) fitPlain(addr sideway.QPAddress) (sideway.QPAddress, error) {
	if addr.Transport == qpstate.UD {
		if addr.QKey != plainQKey && (h.shared || h.opts.QKey != 0) {
			return addr, errors.Errorf("our Q_Key is %v, but a peer with rrddmma's plain frames sends with %v; set QKey to that", addr.QKey, plainQKey)
		}
		addr.QKey = plainQKey
		return addr, nil
	}
	if addr.ReadDepth < plainReadDepth && h.opts.Access&(sideway.RemoteRead|sideway.RemoteAtomic) != 0 {
		return addr, errors.Errorf("our read depth is %d, but a peer with rrddmma's plain frames may have %d reads in flight; "+
			"raise ReadDepth, or allow no remote reads and atomics", addr.ReadDepth, plainReadDepth)
	}
	addr.PSN = plainPSN
	return addr, nil
}

func (h *handshake) prepareAgain(want sideway.QPAddress, source gid.Entry) (err error) {
	opts := h.opts.ConnectOptions
	opts.Port, opts.PSN, opts.QKey, opts.GIDFilters = h.port, &want.PSN, want.QKey, byAddress(source)
	if h.Local, err = h.qp.Prepare(opts); err != nil {
		return err
	}
	if h.Local != want {
		return errors.Errorf("the address or MTU of port %d changed during the exchange; connect again", h.port)
	}
	return nil
}

// byAddress finds an entry again, in whichever slot it is by then.
func byAddress(e gid.Entry) []gid.Filter {
	addr := e.GID.Addr()
	filters := []gid.Filter{gid.InSubnet(netip.PrefixFrom(addr, addr.BitLen())), gid.OfType(e.Type)}
	if e.Netdev != "" {
		filters = append(filters, gid.OnInterface(e.Netdev))
	}
	return filters
}

// undo puts the QP out of the peer's reach. It can fail only on a QP or device that is gone.
func (h *handshake) undo() {
	if h.Destination.AH != nil {
		_ = h.Destination.AH.Close()
	}
	if h.moved && !h.keepsInit() {
		_ = h.qp.Modify(qpstate.NewQueuePairAttribute().State(qpstate.Reset))
	}
}

// keepsInit reports whether the QP must stay in INIT to be fit for another try, as on a device
// that has no way back from RESET. No peer can reach it there.
func (h *handshake) keepsInit() bool {
	if h.posted || !bridge.QuirksOf(h.qp.PD().Device()).NoInitAfterReset {
		return false
	}
	state, err := h.qp.QueryState()
	return err == nil && state == qpstate.Init
}
