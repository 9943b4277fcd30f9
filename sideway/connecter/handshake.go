package connecter

import (
	"net/netip"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// handshake moves the queue pair during one Connect. It does no I/O.
type handshake struct {
	Link
	qp          *sideway.QP
	opts        Options
	introducing bool // the call is Introduce, whose UD queue pair serves others too and must not change

	port    uint8
	sources gid.Table // the GIDs that the QP may send from, best first

	// These tell rollBack what there is to undo.
	mayHaveMoved      bool
	calledBeforeReady bool
}

// prepare gives the QP a first address, and finds the other GIDs that it could take.
func (h *handshake) prepare() error {
	attrs, err := h.qp.Query()
	if err != nil {
		return err
	}
	transport := h.qp.Transport()
	switch {
	case h.introducing && (transport != qpstate.UD || attrs.State != qpstate.RTS):
		return errors.Errorf("QP %d is %v in %v, but Introduce takes UD in RTS; use Connect", h.qp.Num(), transport, attrs.State)
	case h.introducing:
		h.Local, err = h.qp.Address()
		h.port = attrs.Port
		h.sources = gid.Table{{Port: attrs.Port, GID: h.Local.GID, Type: h.Local.GIDType}}
		return err
	case transport == qpstate.UD && attrs.State != qpstate.Reset:
		return errors.Errorf("UD queue pair %d is in %v, not in RESET; for one that is up already, use Introduce", h.qp.Num(), attrs.State)
	}
	h.mayHaveMoved = attrs.State == qpstate.Reset || attrs.State == qpstate.Init
	h.Local, err = h.qp.Prepare(h.opts.ConnectOptions)
	if err != nil {
		return err
	}
	attrs, err = h.qp.Query()
	if err != nil {
		return err
	}
	table, err := h.qp.PD().Device().QueryGIDs(attrs.Port)
	h.port = attrs.Port
	h.sources = rankSources(table, h.opts.GIDFilters)
	return err
}

// chooseGIDs runs on the dialer. It returns the GID that we send from, and puts the peer's in Remote.
func (h *handshake) chooseGIDs(offers []offer) (gid.Entry, error) {
	if h.Plain {
		return h.sources.Select(gid.ForPeer(h.Remote.GID)) // its RoCE version is unknown
	}
	if len(offers) == 0 {
		offers = []offer{{h.Remote.GID, h.Remote.GIDType}}
	}
	source, chosen, err := matchOffer(h.sources, offers)
	h.Remote.GID = chosen.GID
	h.Remote.GIDType = chosen.Type
	return source, err
}

// connect takes a prepared QP to where it can send to Remote, from the GID source.
func (h *handshake) connect(source gid.Entry) (err error) {
	want := h.Local
	want.GID = source.GID
	want.GIDType = source.Type
	if h.Plain {
		want, err = h.adaptToPlainPeer(want)
		if err != nil {
			return err
		}
	}
	if want != h.Local {
		if err := h.prepareAgain(want, source); err != nil {
			return err
		}
	}
	if h.opts.BeforeReady != nil {
		h.calledBeforeReady = true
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

// adaptToPlainPeer gives our address the values that a plain peer assumes, unless the caller ruled them out.
func (h *handshake) adaptToPlainPeer(addr sideway.QPAddress) (sideway.QPAddress, error) {
	if addr.Transport == qpstate.UD {
		if addr.QKey != plainQKey && (h.introducing || h.opts.QKey != 0) {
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

// prepareAgain gives the QP another address than its first, when the exchange has called for that.
func (h *handshake) prepareAgain(want sideway.QPAddress, source gid.Entry) (err error) {
	opts := h.opts.ConnectOptions
	opts.Port = h.port
	opts.PSN = &want.PSN
	opts.QKey = want.QKey
	opts.GIDFilters = filtersFor(source)
	h.Local, err = h.qp.Prepare(opts)
	if err != nil {
		return err
	}
	if h.Local != want {
		return errors.Errorf("the address or MTU of port %d changed during the exchange; connect again", h.port)
	}
	return nil
}

// filtersFor returns filters that select an entry by its address, since its slot may have changed.
func filtersFor(e gid.Entry) []gid.Filter {
	addr := e.GID.Addr()
	filters := []gid.Filter{gid.InSubnet(netip.PrefixFrom(addr, addr.BitLen())), gid.OfType(e.Type)}
	if e.Netdev != "" {
		filters = append(filters, gid.OnInterface(e.Netdev))
	}
	return filters
}

// rollBack moves the QP to RESET after a failure, so that the peer cannot reach it. That can fail
// only if the QP or the device is gone.
func (h *handshake) rollBack() {
	if h.Destination.AH != nil {
		_ = h.Destination.AH.Close()
	}
	if h.mayHaveMoved && !h.keepsInit() {
		_ = h.qp.Modify(qpstate.NewQueuePairAttribute().State(qpstate.Reset))
	}
}

// keepsInit reports whether the QP must stay in INIT to be fit for another try, as on a device
// that has no way back from RESET. No peer can reach it there.
func (h *handshake) keepsInit() bool {
	if h.calledBeforeReady || !bridge.QuirksOf(h.qp.PD().Device()).NoInitAfterReset {
		return false
	}
	state, err := h.qp.QueryState()
	return err == nil && state == qpstate.Init
}
