package cm

import (
	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

var beforeConnecting = []phase{routeResolved, requested, idle, bound, resolvingAddr, addrResolved, resolvingRoute}

// applyOptions passes on the options of the Config. A request has its path from the peer,
// and takes only the ACK timeout.
func (id *ID) applyOptions() (err error) {
	set := func(option driver.CMOption, wanted bool, value int) {
		if wanted && err == nil {
			err = id.drv.SetOption(option, value)
		}
	}
	cfg := &id.cfg
	set(driver.OptionAckTimeout, cfg.AckTimeout != 0 && !id.datagram(), int(cfg.AckTimeout))
	if !id.passive {
		set(driver.OptionTOS, cfg.TOS != 0, int(cfg.TOS))
		set(driver.OptionReuseAddr, cfg.ReuseAddr, 1)
	}
	return err
}

func flag(on bool) int {
	if on {
		return 1
	}
	return 0
}

// SetAckTimeout is Config.AckTimeout for one id, before it connects or accepts. Here 0 means for ever.
func (id *ID) SetAckTimeout(timeout qpstate.Timeout) error {
	return id.call("set ACK timeout", func() error {
		if id.datagram() {
			return errors.New("datagrams are not acknowledged; this is for the TCP port space")
		}
		if err := checkAckTimeout(timeout); err != nil {
			return err
		}
		return id.drv.SetOption(driver.OptionAckTimeout, int(timeout))
	}, beforeConnecting...)
}

// SetTOS is Config.TOS for one id, before it resolves its route.
func (id *ID) SetTOS(tos uint8) error {
	return id.call("set type of service", func() error {
		return id.drv.SetOption(driver.OptionTOS, int(tos))
	}, addrResolved, idle, bound, resolvingAddr)
}

// SetReuseAddr is Config.ReuseAddr for one id, before it binds.
func (id *ID) SetReuseAddr(on bool) error {
	return id.call("set address reuse", func() error { return id.drv.SetOption(driver.OptionReuseAddr, flag(on)) }, idle)
}
