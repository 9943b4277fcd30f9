package cm

// The kernel chooses a free port among those of the connection manager. iWARP then needs the same
// port of TCP, where a socket may have it, and would fail only in Connect or Listen. So a port is
// checked as soon as it is chosen. An id cannot be bound twice, so another port takes a new id of
// the driver's.
//
// A socket can still take the port after the check. Dial and Listen then start again.

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

// maxPortTries is how often the kernel is asked to choose a port.
const maxPortTries = 8

// bindDriverID binds the driver's id. For port 0 it avoids the ports that iWARP could not use.
func (id *ID) bindDriverID(addr netip.AddrPort) (driver.CMRoute, error) {
	for try := 1; ; try++ {
		route, err := id.drv.Bind(addr)
		mayRetry := err == nil && addr.Port() == 0 && try < maxPortTries
		if !mayRetry || !id.collidesWithTCP(route.Local) || id.replaceDriverID() != nil {
			return route, err
		}
	}
}

// resolveFromAnotherPort starts ResolveAddr again if the port that it has chosen is one that iWARP
// could not use, and reports whether it did. The caller holds id.callMu.
func (id *ID) resolveFromAnotherPort() (bool, error) {
	route := id.currentRoute()
	mayRetry := id.onIWARP() && id.portTriesLeft > 0 && id.Err() == nil
	if !mayRetry || !id.collidesWithTCP(route.Local) {
		return false, nil
	}
	id.portTriesLeft--
	err := id.replaceDriverID()
	if err == nil {
		err = id.drv.ResolveAddr(route.Remote, id.cfg.ResolveTimeout)
	}
	return err == nil, err
}

// collidesWithTCP reports whether a TCP socket has a local port that an iWARP device may need.
func (id *ID) collidesWithTCP(local netip.AddrPort) bool {
	if id.manager.soft || id.cfg.PortSpace != TCP || !ibverbs.TCPPortTaken(local) {
		return false
	}
	needed, _ := id.manager.hasIWARP() // after a failure the port is kept, and will be refused if it is needed
	return needed
}

// replaceDriverID gives the id an unbound id of the driver's, with the same options. After a failure
// it keeps the old one.
func (id *ID) replaceDriverID() error {
	fresh, err := id.manager.NewID(id.cfg.PortSpace.driver(), id.onEvent)
	if err != nil {
		return err
	}
	for option, value := range id.options {
		if err := fresh.SetOption(option, value); err != nil {
			return errors.Join(err, fresh.Close())
		}
	}
	_ = id.drv.Close() // it fails only if the device is gone, which the next step reports
	id.drv = fresh
	return nil
}

// localPortTakenInTCP reports whether a dial has failed on iWARP because a TCP socket has its local port.
func (id *ID) localPortTakenInTCP(err error) bool {
	return id.onIWARP() && (errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL))
}
