package perf

import (
	"context"
	"encoding/binary"
	stderrors "errors"
	"math/bits"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	cacheLine = 64
	// Small messages take turns among the cache lines of a page, as perftest's do: a NIC
	// is slower when all land in one.
	cycle = 4096
	// straggle is how long a message on UC or UD may take to arrive before it counts as lost.
	straggle = time.Second
)

// verbs is a test on queue pairs. Each side's memory holds one message to send, and then
// the slots of each QP, in which messages land.
type verbs struct {
	*session
	size int

	pd       *sideway.PD
	mr       *sideway.MR
	cq       *sideway.CQ
	poller   *poller
	lanes    []lane
	listener *cm.Listener // of a server with Plan.CM

	op          Operation
	opcode      opcode
	inline      bool
	mtu         int
	header      int  // bytes that the device puts in front of a message
	stride      int  // from one slot to the next
	shift       uint // each QP has 1<<shift slots
	depth       int64
	signalEvery int64
	source      sideway.Buffer
	slots       []sideway.Buffer
	filled      []bool // the slots that took a receive in this round
	received    int64  // in this round

	beacon beacon
}

// lane is one QP and how far it has come.
type lane struct {
	qp       *sideway.QP
	id       *cm.ID // with Plan.CM
	sends    *sideway.Batch
	receives *sideway.RecvBatch
	peer     sideway.Destination // on UD
	first    int                 // slot
	tag      uint64              // its part of a request's id
	turns    []turn              // what its requests name, one after another

	posted, completed, limit int64
	unsignaled               int64
}

func (v *verbs) open(ctx context.Context) (_ string, err error) {
	v.op, v.inline, v.depth = v.plan.Test.Operation, v.plan.inlines(v.size), int64(v.plan.TxDepth)
	v.opcode = v.plan.opcode()
	v.signalEvery = int64(v.plan.signalEvery(v.size))
	if v.plan.Transport == qpstate.UD {
		v.header = ah.GRHLen
	}
	v.stride = (v.header + v.size + cacheLine - 1) &^ (cacheLine - 1)
	if !v.plan.Test.Latency && v.stride < cycle {
		v.shift = uint(bits.Len(uint(cycle/v.stride)) - 1)
	}
	if v.pd, err = v.Device.AllocPD(); err != nil {
		return "", err
	}
	slots := v.plan.QPs << v.shift
	access := sideway.LocalWrite | v.granted()
	if !v.plan.Test.Latency && !v.StrictOrdering {
		access |= sideway.RelaxedOrdering
	}
	if v.mr, err = v.pd.AllocMR((1+slots)*v.stride, access); err != nil {
		return "", err
	}
	v.source, v.filled = v.mr.Range(0, v.size), make([]bool, slots)
	for slot := range slots {
		v.slots = append(v.slots, v.mr.Range((1+slot)*v.stride, v.header+v.size))
	}
	if err := v.openQueues(); err != nil || !v.plan.CM || v.client {
		return "", err
	}
	return v.listenByCM(ctx)
}

// granted is the one right that the peer needs.
func (v *verbs) granted() sideway.Access {
	switch {
	case v.op == Write && v.takesData():
		return sideway.RemoteWrite
	case v.op == Read && v.responds():
		return sideway.RemoteRead
	case v.op == Atomic && v.responds():
		return sideway.RemoteAtomic
	}
	return 0
}

// takesData reports whether the test's data lands on this side.
func (v *verbs) takesData() bool {
	if v.op == Read {
		return v.initiates()
	}
	return v.responds() || v.plan.Test.Latency && v.op != Atomic
}

func (v *verbs) receiveDepth() int {
	if v.op == Send && v.takesData() {
		return v.plan.RxDepth
	}
	return 0
}

func (v *verbs) openQueues() (err error) {
	sends, receives := v.plan.TxDepth, max(v.receiveDepth(), 1)
	if !v.initiates() && !v.plan.Test.Latency {
		sends = 1
	}
	entries := v.plan.QPs * (sends + receives)
	cqs := v.Device.CQBuilder().Entries(entries)
	if v.Direct != nil {
		cqs = cqs.Direct(*v.Direct)
	}
	v.cq, err = cqs.Build()
	if err != nil && entries > v.Device.Attributes().Limits.MaxCQEntries {
		return errors.WithMessage(err, "lower -q, -t or -r")
	}
	if err != nil {
		return err
	}
	v.poller = v.newPoller(v.cq)
	builder := v.pd.QPBuilder().Transport(v.plan.Transport).SendCQ(v.cq).RecvCQ(v.cq).MaxSendWR(sends).MaxRecvWR(receives)
	for i := range v.plan.QPs {
		var qp *sideway.QP
		if v.inline {
			// No query gives a device's limit on inline data, so the default has to try.
			qp, err = builder.MaxInlineData(v.size).Build()
			v.inline = err == nil || v.plan.Inline != AutoInline
		}
		if !v.inline {
			qp, err = builder.Build()
		}
		if err != nil {
			return err
		}
		v.lanes = append(v.lanes, lane{qp: qp, first: i << v.shift, tag: uint64(i) << countBits})
	}
	return nil
}

func (v *verbs) slotOf(l *lane, n int64) int { return l.first + int(n&(1<<v.shift-1)) }

// receive adds a receive, whose id is its slot.
func (v *verbs) receive(l *lane, slot int) { l.receives.Recv(uint64(slot), v.slots[slot]) }

func (v *verbs) prepare(round int) {
	fill(v.source.Bytes(), round)
	clear(v.filled)
	v.received = 0
	if v.op == Atomic {
		clear(v.mr.Bytes())
	}
	if v.plan.Test.fetches() || !v.plan.Test.Latency { // else some sends are still to complete
		for i := range v.lanes {
			v.lanes[i].posted, v.lanes[i].completed = 0, 0
		}
	}
}

func (v *verbs) lead(ctx context.Context, m *meter) (tally, error) {
	if v.plan.Test.Latency {
		return m.timeExchanges(func(bool) error { return v.serve() }, func() error { return v.await(ctx) })
	}
	return v.sendAll(ctx, m)
}

func (v *verbs) follow(ctx context.Context, peer *answer) (lost int64, err error) {
	switch {
	case v.plan.Test.Latency && !v.plan.Test.fetches():
		err = v.echo(peer.arrived)
	case v.op == Send:
		return v.receiveAll(ctx, peer)
	case v.soft() && !v.alone: // its process answers fastest while it polls
		for err == nil {
			_, err = v.poller.poll(peer.arrived)
		}
	default:
		<-peer.arrived.Done()
	}
	if errors.Is(err, errArrived) {
		err = nil
	}
	return 0, err
}

func (v *verbs) verify(ctx context.Context, sent tally) error {
	switch {
	case !v.takesData():
		return nil
	case v.op == Atomic:
		return v.verifySum(sent.Messages)
	}
	err := v.verifySlots(sent.Fewest)
	// A write on UC completes before it arrives, and nothing tells when it has.
	for began := time.Now(); err != nil && v.plan.Transport == qpstate.UC && time.Since(began) < straggle && ctx.Err() == nil; {
		time.Sleep(time.Millisecond)
		err = v.verifySlots(sent.Fewest)
	}
	return err
}

func (v *verbs) verifySlots(fewest int64) error {
	want := v.source.Bytes()
	if v.plan.Test == (Test{Write, true}) {
		want = want[:len(want)-1] // less the beacon
	}
	verified := 0
	for slot, buffer := range v.slots {
		if v.filled[slot] || v.op != Send && int64(slot&(1<<v.shift-1)) < fewest {
			if err := compare(buffer.Bytes()[v.header:][:len(want)], want); err != nil {
				return err
			}
			verified++
		}
	}
	if verified == 0 {
		return errors.New("no message arrived; run `sideway doctor` on both sides")
	}
	return nil
}

// verifySum counts the atomics, each of which added one to a slot. Some NICs count big-endian.
func (v *verbs) verifySum(sent int64) error {
	var native, big uint64
	for _, slot := range v.slots {
		native += binary.NativeEndian.Uint64(slot.Bytes())
		big += binary.BigEndian.Uint64(slot.Bytes())
	}
	if native != uint64(sent) && big != uint64(sent) {
		return errors.Errorf("wrong data arrived: %d atomics added up to %d; suspect the device or its driver", sent, native)
	}
	return nil
}

func (v *verbs) describe(r *Result) {
	r.MTU, r.Inline, r.Path = v.mtu, v.inline, pathNames[v.lanes[0].qp.DataPath()]
}

func (v *verbs) Close() error {
	errs := []error{v.listener.Close()}
	for i := range v.lanes {
		errs = append(errs, v.lanes[i].id.Close())
	}
	return stderrors.Join(append(errs, v.pd.Close(), v.cq.Close())...)
}
