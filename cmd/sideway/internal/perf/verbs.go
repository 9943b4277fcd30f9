package perf

// This file sets up the resources of a test on queue pairs, and verifies its data. The QPs are
// connected in verbs_connect.go, and requests are built in verbs_request.go. The timed loops are in
// verbs_bandwidth.go and verbs_latency.go, and what only iWARP needs is in verbs_iwarp.go.
//
// Each side has one PD, one CQ and one MR. The MR holds the message to send, and then the slots of
// each QP, in which messages land. Each starts on a cache line.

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
	// slotArea is the memory over which the small messages of one QP are spread, as perftest's
	// are. A NIC is slower when they all land in one cache line.
	slotArea = 4096
	// unreliableWait is how long a message on UC or UD may take to arrive before it counts as lost.
	unreliableWait = time.Second
)

// verbsTest is the workload on queue pairs.
type verbsTest struct {
	*session
	size int // of a message

	pd       *sideway.PD
	mr       *sideway.MR
	cq       *sideway.CQ
	poller   *poller
	qps      []queuePair
	listener *cm.Listener // only on a server with Plan.CM

	op          Operation
	opcode      opcode
	inline      bool
	mtu         int
	depth       int64 // the most messages in one send queue
	signalEvery int64
	creditSize  int // how many receives one credit stands for; 0 if the test needs no credits

	source sideway.Buffer // the message to send
	slots  []sideway.Buffer
	shift  uint // each QP has 1<<shift slots
	header int  // the bytes that the device puts in front of a received message

	filled       []bool // which slots have taken a receive in this round
	received     int64  // messages in this round
	warmingUp    bool   // this is the first round
	writeCounter writeCounter
}

// queuePair is one QP of a test, with its progress.
type queuePair struct {
	qp        *sideway.QP
	id        *cm.ID // only with Plan.CM
	sends     *sideway.Batch
	receives  *sideway.RecvBatch
	peer      sideway.Destination // only on UD
	firstSlot int
	tag       uint64           // the QP's index, shifted to its place in a request's id
	buffers   []requestBuffers // one for each slot; requests use them in turn

	posted     int64
	completed  int64
	limit      int64 // the value of posted at which the round ends
	window     int64 // the value of posted at which the QP must wait for a credit
	unsignaled int64 // requests since the last signaled one

	uncredited      int // receives that were posted again, and that the peer has not been told of
	creditsInFlight int // credits in the send queue
}

func (v *verbsTest) open(ctx context.Context) (string, error) {
	v.op = v.plan.Test.Operation
	v.opcode = v.plan.opcode()
	v.inline = v.plan.inlines(v.size)
	v.depth = int64(v.plan.TxDepth)
	v.signalEvery = int64(v.plan.signalEvery(v.size))
	v.creditSize = v.chooseCreditSize()
	if err := v.openMemory(); err != nil {
		return "", err
	}
	if err := v.openQueues(); err != nil {
		return "", err
	}
	if v.plan.CM && !v.client {
		return v.listenByCM(ctx)
	}
	return "", nil
}

func (v *verbsTest) openMemory() (err error) {
	if v.plan.Transport == qpstate.UD {
		v.header = ah.GRHLen
	}
	stride := (v.header + v.size + cacheLine - 1) &^ (cacheLine - 1)
	if !v.plan.Test.Latency && stride < slotArea {
		v.shift = uint(bits.Len(uint(slotArea/stride)) - 1)
	}
	slots := v.plan.QPs << v.shift

	access := sideway.LocalWrite | v.remoteAccess()
	if !v.plan.Test.Latency && !v.StrictOrdering {
		access |= sideway.RelaxedOrdering
	}
	if v.onIWARP() && v.op == Read && v.initiates() {
		// On iWARP the answer to a read is a write by the peer. Without this right the library
		// would register the buffer again for each read, and the test would time that.
		access |= sideway.RemoteWrite
	}
	v.pd, err = v.Device.AllocPD()
	if err != nil {
		return err
	}
	v.mr, err = v.pd.AllocMR((1+slots)*stride, access)
	if err != nil {
		return err
	}
	v.source = v.mr.Range(0, v.size)
	v.filled = make([]bool, slots)
	for slot := range slots {
		v.slots = append(v.slots, v.mr.Range((1+slot)*stride, v.header+v.size))
	}
	return nil
}

// isPingPong reports whether the responder answers each message with one of its own.
func (v *verbsTest) isPingPong() bool { return v.plan.Test.Latency && !v.plan.Test.isReadOrAtomic() }

// remoteAccess returns the one right that the peer needs, if any.
func (v *verbsTest) remoteAccess() sideway.Access {
	switch {
	case v.op == Write && v.receivesData():
		return sideway.RemoteWrite
	case v.op == Read && v.responds():
		return sideway.RemoteRead
	case v.op == Atomic && v.responds():
		return sideway.RemoteAtomic
	}
	return 0
}

// receivesData reports whether the test's data lands on this side.
func (v *verbsTest) receivesData() bool {
	if v.op == Read {
		return v.initiates()
	}
	return v.responds() || v.plan.Test.Latency && v.op != Atomic
}

// receiveDepth returns how many receives each QP keeps posted.
func (v *verbsTest) receiveDepth() int {
	depth := 0
	if v.op == Send && v.receivesData() {
		depth += v.plan.RxDepth
	}
	if v.initiates() {
		depth += v.maxCredits()
	}
	return depth
}

// sendDepth returns how many requests the send queue of each QP must hold.
func (v *verbsTest) sendDepth() int {
	depth := 0
	if v.initiates() || v.plan.Test.Latency {
		depth += v.plan.TxDepth
	}
	if v.responds() {
		depth += v.maxCredits()
	}
	return depth
}

func (v *verbsTest) openQueues() (err error) {
	sends := max(v.sendDepth(), 1)
	receives := max(v.receiveDepth(), 1)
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
			// No query gives a device's limit on inline data. So AutoInline tries, and does without
			// if the device refuses.
			qp, err = builder.MaxInlineData(v.size).Build()
			v.inline = err == nil || v.plan.Inline != AutoInline
		}
		if !v.inline {
			qp, err = builder.Build()
		}
		if err != nil {
			return err
		}
		v.qps = append(v.qps, queuePair{qp: qp, firstSlot: i << v.shift, tag: uint64(i) << countBits, window: v.firstWindow()})
	}
	return nil
}

// slotOf returns the slot of a QP's nth message.
func (v *verbsTest) slotOf(q *queuePair, n int64) int { return q.firstSlot + int(n&(1<<v.shift-1)) }

// addReceive puts a receive in a QP's batch. Its id is the number of its slot.
func (v *verbsTest) addReceive(q *queuePair, slot int) { q.receives.Recv(uint64(slot), v.slots[slot]) }

func (v *verbsTest) prepare(round int) {
	fill(v.source.Bytes(), round)
	clear(v.filled)
	v.received = 0
	v.warmingUp = round == warmUpRound
	if v.op == Atomic {
		clear(v.mr.Bytes())
	}
	if v.isPingPong() {
		return // the client may not have polled its last completion yet, so the counts run on
	}
	for i := range v.qps {
		q := &v.qps[i]
		q.window -= q.posted
		q.posted = 0
		q.completed = 0
	}
}

func (v *verbsTest) initiate(ctx context.Context, m *meter) (roundCounts, error) {
	if v.plan.Test.Latency {
		return m.timeExchanges(func(bool) error { return v.postOne() }, func() error { return v.awaitPeer(ctx) })
	}
	return v.sendAll(ctx, m)
}

func (v *verbsTest) respond(ctx context.Context, peer *peerMessage) (lost int64, err error) {
	switch {
	case v.isPingPong():
		return 0, v.echo(ctx, peer)
	case v.op == Send:
		return v.receiveAll(ctx, peer)
	case v.soft() && !v.inProcess: // the software device serves requests fastest while its process polls
		for err == nil {
			_, err = v.poller.poll(peer.waiting)
		}
	default:
		<-peer.waiting.Done()
	}
	if errors.Is(err, errPeerDone) {
		err = nil
	}
	return 0, err
}

func (v *verbsTest) verify(ctx context.Context, sent roundCounts) error {
	switch {
	case !v.receivesData():
		return nil
	case v.op == Atomic:
		return v.verifySum(sent.Messages)
	}
	err := v.verifySlots(sent.FewestPerQP)
	// A write on UC completes before it arrives, and nothing tells when it has.
	deadline := time.Now().Add(unreliableWait)
	for err != nil && v.plan.Transport == qpstate.UC && time.Now().Before(deadline) && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
		err = v.verifySlots(sent.FewestPerQP)
	}
	return err
}

// verifySlots compares each slot that must have taken a message with the message that was sent. Each QP has
// sent at least fewest.
func (v *verbsTest) verifySlots(fewest int64) error {
	want := v.source.Bytes()
	if v.plan.Test == (Test{Write, true}) {
		want = want[:len(want)-1] // the last byte is the write counter
	}
	verified := 0
	for slot, buffer := range v.slots {
		used := v.filled[slot]
		if v.op != Send {
			used = int64(slot&(1<<v.shift-1)) < fewest
		}
		if used {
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

// verifySum checks that the slots add up to the number of atomics, each of which added one. Some NICs keep
// the counter big-endian.
func (v *verbsTest) verifySum(sent int64) error {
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

func (v *verbsTest) describe(r *Result) {
	r.MTU = v.mtu
	r.Inline = v.inline
	r.Path = pathNames[v.qps[0].qp.DataPath()]
}

func (v *verbsTest) Close() error {
	errs := []error{v.listener.Close()}
	for i := range v.qps {
		errs = append(errs, v.qps[i].id.Close())
	}
	return stderrors.Join(append(errs, v.pd.Close(), v.cq.Close())...)
}
