package perf

import (
	"context"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/connecter"
)

// defaultAckTimeout is that of package sideway, so that -R changes nothing but the way to connect.
const defaultAckTimeout = qpstate.Timeout(16)

// connect brings every lane's QP up with its receives posted, and learns the peer's buffers.
func (v *verbs) connect(ctx context.Context, address string) (err error) {
	if v.plan.CM {
		_, err = v.step(ctx, func(ctx context.Context, _ *answer) (message, error) {
			return message{}, v.connectByCM(ctx, address)
		})
	} else {
		err = v.connectByTCP(ctx)
	}
	if err != nil {
		return err
	}
	remote, err := v.setup.SwapBuffers(ctx, v.mr.Remote())
	if err != nil {
		return err
	}
	if remote.Len() != v.mr.Len() {
		return errors.Errorf("the %s offers %d bytes of memory, where the plan needs %d", v.peer, remote.Len(), v.mr.Len())
	}
	for i, slot := range v.slots {
		l := &v.lanes[i>>v.shift]
		l.turns = append(l.turns, v.turnOf(slot, remote))
	}
	return nil
}

// readDepth returns the reads and atomics in flight that this side asks for; 0 is the default.
func (v *verbs) readDepth() uint8 {
	if v.Options.ReadDepth != 0 || !v.plan.Test.fetches() {
		return v.Options.ReadDepth
	}
	limits := v.Device.Attributes().Limits
	return uint8(min(limits.MaxReadAtomic, limits.MaxDestReadAtomic, 254)) // librdmacm reserves 255
}

// equip gives a lane its batches, and fills its receive queue.
func (v *verbs) equip(l *lane) error {
	l.sends, l.receives = l.qp.Batch(), l.qp.RecvBatch()
	for n := range v.receiveDepth() {
		v.receive(l, v.slotOf(l, int64(n)))
	}
	return l.receives.Post()
}

func (v *verbs) connectByTCP(ctx context.Context) error {
	opts := connecter.Options{ConnectOptions: v.Options}
	opts.Port, opts.Access, opts.ReadDepth = v.port.Num, v.granted(), v.readDepth()
	opts.TrafficClass, opts.FlowLabel, opts.ServiceLevel = v.plan.TrafficClass, v.plan.FlowLabel, v.plan.ServiceLevel
	for i := range v.lanes {
		l := &v.lanes[i]
		opts.BeforeReady = func(*sideway.QP) error { return v.equip(l) }
		link, err := v.setup.Connect(ctx, l.qp, opts)
		if err != nil {
			return err
		}
		l.peer, v.mtu = link.Destination, link.MTU().Bytes()
	}
	return nil
}

func (v *verbs) cmConfig() cm.Config {
	cfg := cm.Config{Device: v.Device, TOS: uint8(v.plan.TrafficClass), AckTimeout: defaultAckTimeout}
	if v.Options.Timeout != nil {
		cfg.AckTimeout = *v.Options.Timeout
	}
	if v.plan.Transport == qpstate.UD {
		cfg.PortSpace = cm.UDP
	}
	return cfg
}

func (v *verbs) cmParams() (params cm.Params) {
	depth := int(v.readDepth())
	if depth != 0 {
		params = params.InitiatorDepth(depth).ResponderResources(depth)
	}
	if v.Options.RetryCount != nil {
		params = params.RetryCount(*v.Options.RetryCount)
	}
	return params
}

// listenByCM returns the address for the client to dial.
func (v *verbs) listenByCM(ctx context.Context) (string, error) {
	addr, err := v.listenAddr()
	if err != nil {
		return "", err
	}
	v.listener, err = v.cmConfig().Listen(ctx, addr.String())
	if err != nil {
		return "", err
	}
	return v.listener.Addr().String(), nil
}

// connectByCM connects one lane after another, so that both sides number them alike.
func (v *verbs) connectByCM(ctx context.Context, address string) error {
	cfg := v.cmConfig()
	if v.client {
		source, dest, err := v.dialAddrs(address)
		if err != nil {
			return err
		}
		cfg.Source, address = source, dest
	}
	for i := range v.lanes {
		limited, cancel := context.WithTimeout(ctx, v.Timeout)
		err := v.connectLane(limited, &v.lanes[i], cfg, address)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			return errors.Errorf("the connection manager got no answer in %v; run `sideway doctor` on both sides", v.Timeout)
		}
		if err != nil {
			return err
		}
	}
	if v.plan.Transport == qpstate.UD {
		v.mtu = v.port.ActiveMTU.Bytes()
		return nil
	}
	attrs, err := v.lanes[0].qp.Query()
	v.mtu = attrs.PathMTU.Bytes()
	return err
}

func (v *verbs) connectLane(ctx context.Context, l *lane, cfg cm.Config, address string) (err error) {
	finish := (*cm.ID).Accept
	if v.client {
		finish = (*cm.ID).Connect
		l.id, err = cfg.Resolve(ctx, address)
	} else {
		l.id, err = v.listener.Next(ctx)
	}
	if err != nil {
		return err
	}
	if err := l.id.AttachQP(l.qp); err != nil {
		return err
	}
	if err := v.equip(l); err != nil {
		return err
	}
	if err := finish(l.id, ctx, v.cmParams()); err != nil || v.plan.Transport != qpstate.UD {
		return err
	}
	if v.client {
		return v.greet(ctx, l)
	}
	return v.awaitGreeting(ctx, l)
}

// greet sends one datagram. The connection manager tells only the client the way to its peer, and
// the server learns the way back from this.
func (v *verbs) greet(ctx context.Context, l *lane) (err error) {
	l.peer, err = l.id.Destination(l.id.Peer())
	if err != nil {
		return err
	}
	if err := l.id.PostSendTo(0, v.source, l.peer); err != nil {
		return err
	}
	_, err = l.id.WaitSend(ctx)
	return err
}

func (v *verbs) awaitGreeting(ctx context.Context, l *lane) error {
	done, err := l.id.WaitRecv(ctx)
	if err != nil {
		return err
	}
	datagram, err := done.Datagram(v.slots[done.ID].Bytes())
	if err != nil {
		return err
	}
	l.peer, err = l.qp.ReplyTo(datagram)
	if err != nil {
		return err
	}
	v.receive(l, int(done.ID))
	return l.receives.Post()
}
