package perf

import (
	"context"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/connecter"
)

// defaultAckTimeout is the default of package sideway. The connection manager is given it too, so that -R
// changes nothing but the way to connect.
const defaultAckTimeout = qpstate.Timeout(16)

// connect brings every QP up with its receives posted, and learns the address of the peer's memory.
func (v *verbsTest) connect(ctx context.Context, address string) (err error) {
	if v.plan.CM {
		_, err = v.step(ctx, func(ctx context.Context, _ *peerMessage) (message, error) {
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
		q := &v.qps[i>>v.shift]
		q.buffers = append(q.buffers, v.buffersOf(slot, remote))
	}
	return nil
}

// readDepth returns the reads and atomics in flight that this side asks for; 0 is the default.
func (v *verbsTest) readDepth() uint8 {
	if v.Options.ReadDepth != 0 || !v.plan.Test.isReadOrAtomic() {
		return v.Options.ReadDepth
	}
	limits := v.Device.Attributes().Limits
	return uint8(min(limits.MaxReadAtomic, limits.MaxDestReadAtomic, 254)) // librdmacm reserves 255
}

// postFirstReceives gives a QP its batches, and fills its receive queue.
func (v *verbsTest) postFirstReceives(q *queuePair) error {
	q.sends = q.qp.Batch()
	q.receives = q.qp.RecvBatch()
	for n := range v.receiveDepth() {
		v.addReceive(q, v.slotOf(q, int64(n)))
	}
	return q.receives.Post()
}

// connectByTCP connects the QPs by exchanging their addresses over the control connection.
func (v *verbsTest) connectByTCP(ctx context.Context) error {
	opts := connecter.Options{ConnectOptions: v.Options}
	opts.Port = v.port.Num
	opts.Access = v.remoteAccess()
	opts.ReadDepth = v.readDepth()
	opts.TrafficClass = v.plan.TrafficClass
	opts.FlowLabel = v.plan.FlowLabel
	opts.ServiceLevel = v.plan.ServiceLevel
	for i := range v.qps {
		q := &v.qps[i]
		opts.BeforeReady = func(*sideway.QP) error { return v.postFirstReceives(q) }
		link, err := v.setup.Connect(ctx, q.qp, opts)
		if err != nil {
			return err
		}
		q.peer = link.Destination
		v.mtu = link.MTU().Bytes()
	}
	return nil
}

func (v *verbsTest) cmConfig() cm.Config {
	cfg := cm.Config{Device: v.Device, TOS: uint8(v.plan.TrafficClass), AckTimeout: defaultAckTimeout}
	if v.Options.Timeout != nil {
		cfg.AckTimeout = *v.Options.Timeout
	}
	if v.plan.Transport == qpstate.UD {
		cfg.PortSpace = cm.UDP
	}
	return cfg
}

func (v *verbsTest) cmParams() (params cm.Params) {
	depth := int(v.readDepth())
	if depth != 0 {
		params = params.InitiatorDepth(depth).ResponderResources(depth)
	}
	if v.Options.RetryCount != nil {
		params = params.RetryCount(*v.Options.RetryCount)
	}
	return params
}

// listenByCM starts to listen, and returns the address for the client to dial.
func (v *verbsTest) listenByCM(ctx context.Context) (string, error) {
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

// connectByCM connects one QP after another, so that both sides give them the same indexes.
func (v *verbsTest) connectByCM(ctx context.Context, address string) error {
	cfg := v.cmConfig()
	if v.client {
		source, dest, err := v.dialAddrs(address)
		if err != nil {
			return err
		}
		cfg.Source = source
		address = dest
	}
	for i := range v.qps {
		limited, cancel := context.WithTimeout(ctx, v.Timeout)
		err := v.connectQP(limited, &v.qps[i], cfg, address)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			return errors.Errorf("the connection manager got no answer in %v; run `sideway doctor` on both sides", v.Timeout)
		}
		if err != nil {
			return err
		}
	}
	if v.plan.Transport == qpstate.UD || v.onIWARP() { // these QPs have no path MTU
		v.mtu = v.port.ActiveMTU.Bytes()
		return nil
	}
	attrs, err := v.qps[0].qp.Query()
	v.mtu = attrs.PathMTU.Bytes()
	return err
}

func (v *verbsTest) connectQP(ctx context.Context, q *queuePair, cfg cm.Config, address string) (err error) {
	finish := (*cm.ID).Accept
	if v.client {
		finish = (*cm.ID).Connect
		q.id, err = cfg.Resolve(ctx, address)
	} else {
		q.id, err = v.listener.Next(ctx)
	}
	if err != nil {
		return err
	}
	if err := q.id.AttachQP(q.qp); err != nil {
		return err
	}
	if err := v.postFirstReceives(q); err != nil {
		return err
	}
	if err := finish(q.id, ctx, v.cmParams()); err != nil {
		return err
	}
	if v.plan.Transport != qpstate.UD {
		return nil
	}
	if v.client {
		return v.sendFirstDatagram(ctx, q)
	}
	return v.awaitFirstDatagram(ctx, q)
}

// sendFirstDatagram lets the server of a UD test learn the client's address. The connection manager gives an
// address only to the client.
func (v *verbsTest) sendFirstDatagram(ctx context.Context, q *queuePair) (err error) {
	q.peer, err = q.id.Destination(q.id.Peer())
	if err != nil {
		return err
	}
	if err := q.id.PostSendTo(0, v.source, q.peer); err != nil {
		return err
	}
	_, err = q.id.WaitSend(ctx)
	return err
}

// awaitFirstDatagram takes the address for replies from the datagram of sendFirstDatagram.
func (v *verbsTest) awaitFirstDatagram(ctx context.Context, q *queuePair) error {
	done, err := q.id.WaitRecv(ctx)
	if err != nil {
		return err
	}
	datagram, err := done.Datagram(v.slots[done.ID].Bytes())
	if err != nil {
		return err
	}
	q.peer, err = q.qp.ReplyTo(datagram)
	if err != nil {
		return err
	}
	v.addReceive(q, int(done.ID))
	return q.receives.Post()
}
