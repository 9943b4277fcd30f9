package sideway

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	defaultDepth = 64
	// maxInlineData is far above any device's, whose limit cannot be queried.
	maxInlineData = 1 << 16
)

// QPBuilder describes a queue pair. It is a value: each setter returns a changed copy,
// and a wrong value is reported by Build.
type QPBuilder struct {
	pd           *PD
	transport    qpstate.Transport // 0 until set
	sendCQ       *CQ
	recvCQ       *CQ
	srq          *SRQ
	capacity     qpstate.Capacity
	extended     bool
	allowOverrun bool
	bad          problems
}

// QPBuilder starts a queue pair. It needs SendCQ and RecvCQ. By default it is RC, takes
// 64 sends and 64 receives of one buffer each, and no inline data.
func (pd *PD) QPBuilder() QPBuilder { return QPBuilder{pd: pd} }

// Transport chooses RC, UC or UD for Build.
func (b QPBuilder) Transport(t qpstate.Transport) QPBuilder {
	if t != qpstate.RC && t != qpstate.UC && t != qpstate.UD {
		b.bad = b.bad.withf("%w: Transport is %v, but only RC, UC and UD queue pairs can be made", errors.ErrUnsupported, t)
	}
	b.transport = t
	return b
}

// SendCQ sets where the completions of sends go.
func (b QPBuilder) SendCQ(cq *CQ) QPBuilder {
	b.sendCQ = cq
	b.bad = b.bad.with(b.checkCQ("SendCQ", cq))
	return b
}

// RecvCQ sets where the completions of receives go. It may be the send CQ.
func (b QPBuilder) RecvCQ(cq *CQ) QPBuilder {
	b.recvCQ = cq
	b.bad = b.bad.with(b.checkCQ("RecvCQ", cq))
	return b
}

func (b QPBuilder) checkCQ(setter string, cq *CQ) error {
	switch {
	case cq == nil:
		return fmt.Errorf("%s is nil; make one with Device.CQBuilder", setter)
	case b.pd != nil && cq.dev != b.pd.dev:
		return foreign(setter)
	}
	return nil
}

// SRQ makes the QP take its receives from a shared queue. MaxRecvWR and MaxRecvSGE are then ignored.
func (b QPBuilder) SRQ(srq *SRQ) QPBuilder {
	switch {
	case srq == nil || srq.PD() == nil:
		b.bad = b.bad.withf("SRQ is nil; leave it out if none is wanted")
	case b.pd != nil && srq.PD().dev != b.pd.dev:
		b.bad = b.bad.with(foreign("SRQ"))
	}
	b.srq = srq
	return b
}

// MaxSendWR sets how many sends may be outstanding.
func (b QPBuilder) MaxSendWR(n int) QPBuilder {
	b.capacity.MaxSendWR = n
	b.bad = b.bad.atLeast("MaxSendWR", n, 1)
	return b
}

// MaxRecvWR sets how many receives may be posted at once.
func (b QPBuilder) MaxRecvWR(n int) QPBuilder {
	b.capacity.MaxRecvWR = n
	b.bad = b.bad.atLeast("MaxRecvWR", n, 1)
	return b
}

// MaxSendSGE sets how many buffers one send, write or read may have.
func (b QPBuilder) MaxSendSGE(n int) QPBuilder {
	b.capacity.MaxSendSGE = n
	b.bad = b.bad.atLeast("MaxSendSGE", n, 1)
	return b
}

// MaxRecvSGE sets how many buffers one receive may scatter to.
func (b QPBuilder) MaxRecvSGE(n int) QPBuilder {
	b.capacity.MaxRecvSGE = n
	b.bad = b.bad.atLeast("MaxRecvSGE", n, 1)
	return b
}

// MaxInlineData sets how many bytes Request.Inline may carry. Devices allow a few hundred.
func (b QPBuilder) MaxInlineData(n int) QPBuilder {
	b.capacity.MaxInlineData = n
	b.bad = b.bad.atLeast("MaxInlineData", n, 0)
	return b
}

// Extended posts through the ibv_wr_* calls rather than ibv_post_send. The API stays the same.
func (b QPBuilder) Extended(on bool) QPBuilder {
	b.extended = on
	return b
}

// AllowCQOverrun skips the check that the CQs can hold every completion of their QPs.
// It is for callers that bound their outstanding requests themselves. Remember that a
// QP in ERR completes all its requests at once, unsignaled ones too.
func (b QPBuilder) AllowCQOverrun(on bool) QPBuilder {
	b.allowOverrun = on
	return b
}

// buildTyped is Build for BuildRC and its like.
func (b QPBuilder) buildTyped(t qpstate.Transport) (handle, error) {
	if b.transport != 0 && b.transport != t {
		b.bad = b.bad.withf("Transport is %v, but Build%v was called", b.transport, t)
	}
	qp, err := b.Transport(t).Build()
	return handle{qp: qp}, err
}

// Build makes a dynamic QP in RESET, or reports every problem with the builder.
// BuildRC, BuildUC and BuildUD give a typed handle instead.
func (b QPBuilder) Build() (*QP, error) {
	const op = "create QP"
	if b.pd == nil || b.pd.dev == nil {
		return nil, refusef(op, "the builder has no PD; start from PD.QPBuilder")
	}
	b = b.withDefaults()
	bad := b.check()
	if len(bad) > 0 {
		return nil, refuse(op, bad)
	}
	needed := []*object{b.pd.object(), b.sendCQ.object(), b.recvCQ.object()}
	cfg := driver.QPConfig{Transport: b.transport, SendCQ: b.sendCQ.drv, RecvCQ: b.recvCQ.drv, Capacity: b.capacity, Extended: b.extended}
	if b.srq != nil {
		needed = append(needed, b.srq.object())
		cfg.SRQ = b.srq.drv
	}
	if err := enterAll(op, needed); err != nil {
		return nil, err
	}
	defer leaveAll(needed)

	dev := b.pd.dev
	qp := &QP{pd: b.pd, transport: b.transport, sendCQ: b.sendCQ, recvCQ: b.recvCQ, srq: b.srq}
	cfg.OnEvent = func(event driver.EventType) { dev.events.push(Event{Type: EventType(event), QP: qp}) }
	if splitsReads(&dev.quirks, b.transport) {
		cfg.Capacity.MaxSendWR *= 2
	}
	if b.sendCQ.direct {
		cfg.Extended = false // the direct path never calls ibv_wr_*
		cfg.OwnRegister = true
	}
	drv, err := b.pd.drv.CreateQP(cfg)
	if err != nil {
		return nil, dev.failed(op, err, fmt.Sprintf("%v, %v, extended %t", b.transport, b.capacity, b.extended), b.createHints(cfg, err))
	}
	qp.init(drv)
	if b.srq != nil {
		b.srq.depthMu.RLock() // until the receive CQ has counted that depth
		defer b.srq.depthMu.RUnlock()
	}
	qp.reservations = b.reservations(qp.capacity)
	err = qp.takeOverRings()
	if err == nil {
		err = reserveCQEntries(qp.reservations)
	}
	if err != nil {
		_ = drv.Close() // closing a QP that was never used cannot fail
		return nil, refuse(op, err)
	}
	qp.joinDirectCQs()
	qp.countSlots(cfg.Extended)
	qp.countRecvCQ(1)
	if qp.transport == qpstate.UD {
		b.pd.udQueues.add(&qp.send)
	}
	b.pd.obj.adopt(&qp.obj, kindQP, drv, qp.destroy, needed[1:]...)
	return qp, nil
}

func (b QPBuilder) withDefaults() QPBuilder {
	c := &b.capacity
	depth := min(defaultDepth, b.pd.dev.attrs.Limits.MaxWR)
	b.transport = cmp.Or(b.transport, qpstate.RC)
	c.MaxSendWR = cmp.Or(c.MaxSendWR, depth)
	c.MaxSendSGE = cmp.Or(c.MaxSendSGE, 1)
	c.MaxRecvWR = cmp.Or(c.MaxRecvWR, depth)
	c.MaxRecvSGE = cmp.Or(c.MaxRecvSGE, 1)
	if b.srq != nil {
		c.MaxRecvWR, c.MaxRecvSGE = 0, 0
	}
	return b
}

func (b QPBuilder) check() problems {
	dev := b.pd.dev
	c := &b.capacity
	bad := b.bad
	limits := &dev.attrs.Limits
	if b.sendCQ == nil {
		bad = bad.withf("SendCQ is missing")
	}
	if b.recvCQ == nil {
		bad = bad.withf("RecvCQ is missing")
	}
	if dev.transport == TransportIWARP && b.transport != qpstate.RC {
		bad = bad.with(dev.lacks(b.transport.String() + " queue pairs, since iWARP has only RC"))
	}
	if b.srq != nil && b.transport == qpstate.UC {
		bad = bad.withf("SRQ is set, but only RC and UD queue pairs can share receives")
	}
	if b.srq != nil && b.recvCQ != nil && (b.srq.ring != nil) != b.recvCQ.direct {
		bad = bad.withf("the SRQ is on %v and RecvCQ on %v; build both with the same Direct", b.srq.DataPath(), b.recvCQ.DataPath())
	}
	if c.MaxInlineData > maxInlineData {
		bad = bad.withf("MaxInlineData is %d, but devices allow only a few hundred bytes", c.MaxInlineData)
	}
	return bad.
		atMost("MaxSendWR", c.MaxSendWR, limits.MaxWR, dev).
		atMost("MaxRecvWR", c.MaxRecvWR, limits.MaxWR, dev).
		atMost("MaxSendSGE", c.MaxSendSGE, limits.MaxSGE, dev).
		atMost("MaxRecvSGE", c.MaxRecvSGE, limits.MaxSGE, dev)
}

// reservations returns the entries that the new QP needs in its CQs; see cq_size.go.
func (b QPBuilder) reservations(granted qpstate.Capacity) []reservation {
	send := reservation{cq: b.sendCQ}
	if splitsReads(&b.pd.dev.quirks, b.transport) {
		send.splitReads = granted.MaxSendWR
	}
	if b.allowOverrun {
		return []reservation{send}
	}
	send.depth = depth{b.capacity.MaxSendWR, granted.MaxSendWR}
	recv := reservation{cq: b.recvCQ, depth: depth{b.capacity.MaxRecvWR, granted.MaxRecvWR}}
	if b.srq != nil {
		recv.srq = b.srq
		recv.depth = b.srq.depth
	}
	return []reservation{send, recv}
}

// createHints returns the likely causes for which the driver refused a QP. After EINVAL it finds the size
// that was too large by making smaller QPs, since the inline limit cannot be queried and the other limits
// depend on each other.
func (b QPBuilder) createHints(cfg driver.QPConfig, err error) hints {
	likely := lockedMemoryHints("the queues' memory")
	if !errors.Is(err, syscall.EINVAL) {
		return likely
	}
	cfg.OnEvent = ignoreEvent
	c := &cfg.Capacity
	for _, field := range []struct {
		setter string
		value  *int
		least  int
	}{
		{"MaxInlineData", &c.MaxInlineData, 0},
		{"MaxSendSGE", &c.MaxSendSGE, 1},
		{"MaxRecvSGE", &c.MaxRecvSGE, 1},
		{"MaxSendWR", &c.MaxSendWR, 1},
		{"MaxRecvWR", &c.MaxRecvWR, 1},
	} {
		asked := *field.value
		try := func(value int) error {
			*field.value = value
			return tryQP(b.pd.drv, cfg)
		}
		if asked > field.least && try(field.least) == nil {
			most, err := largestAccepted(field.least, asked, try)
			if err == nil && most < asked {
				likely[syscall.EINVAL] = fmt.Sprintf("%s is %d, but the device takes at most %d for such a QP", field.setter, asked, most)
			}
			break
		}
		*field.value = asked
	}
	return likely
}
