package sideway

import (
	"context"
	"sync"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func init() {
	bridge.Open = func(name string, open driver.Opener) (bridge.Device, error) {
		dev, err := openDriver(name, open)
		if err != nil {
			return nil, err
		}
		return dev, nil
	}
	bridge.DriverOf = func(dev bridge.Device) driver.Device { return dev.(*Device).drv }
	bridge.QuirksOf = func(dev bridge.Device) driver.Quirks { return dev.(*Device).quirks }
	bridge.InlineUpTo = func(dev bridge.Device, wish int) (int, error) { return dev.(*Device).inlineUpTo(wish) }
	bridge.AllocUnmappable = func(pd bridge.PD, size int, access Access) (bridge.MR, func(), error) {
		return pd.(*PD).allocUnmappable(size, access)
	}
	bridge.Use = func(dev bridge.Device, f func(driver.Device) error) error {
		d := dev.(*Device)
		if err := d.obj.enter("use device"); err != nil {
			return err
		}
		defer d.obj.leave()
		return f(d.drv)
	}
	bridge.UseQP = func(of bridge.QP, f func(driver.QP) error) error {
		qp := of.(*QP)
		if err := qp.obj.enter("use QP"); err != nil {
			return err
		}
		defer qp.obj.leave()
		return f(qp.drv)
	}
	bridge.IsReset = func(of bridge.QP) bool {
		qp := of.(*QP)
		if qp.lock("query QP") != nil {
			return false
		}
		defer qp.unlock()
		return qp.state == qpstate.Reset
	}
	bridge.HandleOf = func(qp bridge.QP) bridge.Handle { return bridgeHandle{qp.(*QP).handle()} }
	bridge.AwaitSends = func(ctx context.Context, qp bridge.QP) { qp.(*QP).awaitSends(ctx) }
	bridge.WriteUnseen = func(ctx context.Context, qp bridge.QP, from bridge.MR, offset, length int, addr uint64, rkey uint32) error {
		buf := from.(*MR).Range(offset, length)
		return qp.(*QP).writeUnseen(ctx, buf, NewRemoteBuffer(addr, buf.Len(), RKey(rkey)))
	}
	bridge.Works = func(dev bridge.Device) bool {
		return !dev.(*Device).fatal.Load() && bridge.Use(dev, func(driver.Device) error { return nil }) == nil
	}
	bridge.Attachments = func(dev bridge.Device) *sync.Map { return &dev.(*Device).attachments }
	bridge.WatchEvents = func(dev bridge.Device, f func(driver.EventType, uint8)) { dev.(*Device).watcher.Store(&f) }
	bridge.LockedMemoryLimit = func() (uint64, bool) {
		bytes, limited := lockedMemoryLimit()
		return bytes, limited && !mayLockAnyAmount()
	}
	bridge.Track = func(dev bridge.Device) { dev.(*Device).tree.tracked.Store(true) }
	bridge.OpenObjects = func(dev bridge.Device) []bridge.Object {
		var open []bridge.Object
		for _, o := range dev.(*Device).obj.descendants() {
			if o.kind != kindDefaultChannel {
				open = append(open, bridge.Object{Kind: o.kind.String(), Callers: o.callers})
			}
		}
		return open
	}
}

// bridgeHandle is a bridge.Handle.
type bridgeHandle struct{ handle }

func (h bridgeHandle) ToErr() error {
	_, err := h.moveTo(qpstate.Err)
	return err
}
