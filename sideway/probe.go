package sideway

import (
	"errors"
	"sort"
	"sync"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// This file finds out by trial what a device cannot be asked, or reports wrongly.

// probeWindows reports whether the device makes a memory window of type 2.
func probeWindows(dev driver.Device) bool {
	pd, err := dev.AllocPD()
	if err != nil {
		return false
	}
	defer pd.Close()
	mw, err := pd.AllocMW()
	return err == nil && mw.Close() == nil
}

// inlineLimit is what has been learned of the most inline data that an RC QP can have.
type inlineLimit struct {
	mu      sync.Mutex
	granted int  // the most that the device is known to take
	isExact bool // it refused one byte more
}

// inlineUpTo returns wish, or the device's limit if that is lower.
func (d *Device) inlineUpTo(wish int) (int, error) {
	const op = "find the inline limit"
	if d.quirks.IgnoresInline {
		return 0, nil
	}
	if err := d.obj.enter(op); err != nil {
		return 0, err
	}
	defer d.obj.leave()
	limit := &d.inline
	limit.mu.Lock()
	defer limit.mu.Unlock()
	if wish > limit.granted && !limit.isExact {
		most, err := d.probeInline(limit.granted, wish)
		if err != nil {
			return 0, d.failed(op, err, "", lockedMemoryHints("a queue's memory"))
		}
		limit.granted = most
		limit.isExact = most < wish
	}
	return min(wish, limit.granted), nil
}

// probeInline returns the most inline data, from known to wish, that the smallest RC QP can have.
func (d *Device) probeInline(known, wish int) (int, error) {
	pd, err := d.drv.AllocPD()
	if err != nil {
		return 0, err
	}
	defer pd.Close()
	channel, err := d.drv.CreateChannel()
	if err != nil {
		return 0, err
	}
	defer channel.Close()
	cq, err := d.drv.CreateCQ(driver.CQConfig{Entries: 2, Channel: channel, Notify: func() {}, OnEvent: ignoreEvent})
	if err != nil {
		return 0, err
	}
	defer cq.Close()

	cfg := driver.QPConfig{
		Transport: qpstate.RC,
		SendCQ:    cq,
		RecvCQ:    cq,
		Capacity:  qpstate.Capacity{MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1},
		OnEvent:   ignoreEvent,
	}
	return largestAccepted(known, wish, func(n int) error {
		cfg.Capacity.MaxInlineData = n
		return tryQP(pd, cfg)
	})
}

func ignoreEvent(driver.EventType) {}

// tryQP makes a QP and closes it.
func tryQP(pd driver.PD, cfg driver.QPConfig) error {
	qp, err := pd.CreateQP(cfg)
	if err != nil {
		return err
	}
	return qp.Close()
}

// largestAccepted returns the largest value up to high that try accepts, given that it
// accepts low. It tries high first, and then bisects. EINVAL means that a value is too
// large. Any other error says nothing about the value, and ends the search.
func largestAccepted(low, high int, try func(int) error) (int, error) {
	var failure error
	refuses := func(value int) bool {
		if failure != nil {
			return true
		}
		err := try(value)
		if !errors.Is(err, syscall.EINVAL) {
			failure = err
		}
		return err != nil
	}
	if !refuses(high) {
		return high, nil
	}
	accepted := sort.Search(high-low-1, func(i int) bool { return refuses(low + 1 + i) })
	return low + accepted, failure
}
