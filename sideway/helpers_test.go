package sideway_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	remoteRights = sideway.RemoteRead | sideway.RemoteWrite | sideway.RemoteAtomic
	memorySize   = 64 << 10
	patience     = time.Minute
	tick         = time.Millisecond
)

// must unwraps a call that sets a test up. The panic's stack says which one failed.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errOf[T any](_ T, err error) error { return err }

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// requireRefused checks that the library, not the driver, refused, and in which words.
func requireRefused(t testing.TB, err error, words ...string) {
	t.Helper()
	var refused *sideway.RefusedError
	require.ErrorAs(t, err, &refused)
	requireWords(t, err, words...)
}

func requireWords(t testing.TB, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		require.ErrorContains(t, err, word)
	}
	require.NotContains(t, err.Error(), "\n")
}

// side is a QP with a PD, memory and CQs of its own.
type side struct {
	t      testing.TB
	pd     *sideway.PD
	mr     *sideway.MR
	sendCQ *sideway.CQ
	recvCQ *sideway.CQ
	qp     *sideway.QP
	addr   sideway.QPAddress
}

// setup says how sides are made.
type setup struct {
	dev       *sideway.Device // by default that of the environment
	transport qpstate.Transport
	extended  bool
	access    sideway.Access // of the memory; by default all rights
	opts      sideway.ConnectOptions
	cq        func(sideway.CQBuilder) sideway.CQBuilder
	qp        func(sideway.QPBuilder) sideway.QPBuilder
}

// reset makes a side in RESET.
func (s *setup) reset(t testing.TB) *side {
	if s.dev == nil {
		s.dev = sidewaytest.Open(t)
	}
	if onIWARP(s.dev) && s.transport != 0 && s.transport != qpstate.RC {
		t.Skipf("iWARP has no %v queue pairs", s.transport)
	}
	cqs := s.dev.CQBuilder().Extended(s.extended)
	if s.cq != nil {
		cqs = s.cq(cqs)
	}
	sendCQ, err := cqs.Build()
	if s.extended && onIWARP(s.dev) && errors.Is(err, errors.ErrUnsupported) {
		t.Skip("this provider has no extended queues")
	}
	require.NoError(t, err)
	e := &side{t: t, pd: must(s.dev.AllocPD()), sendCQ: sendCQ, recvCQ: must(cqs.Build())}
	e.mr = must(e.pd.AllocMR(memorySize, cmp.Or(s.access, remoteRights|sideway.WindowBind)))
	b := e.pd.QPBuilder().SendCQ(e.sendCQ).RecvCQ(e.recvCQ).MaxSendSGE(4).MaxRecvSGE(4).MaxInlineData(inlineSize(s.dev)).Extended(s.extended)
	if s.transport != 0 {
		b = b.Transport(s.transport)
	}
	if s.qp != nil {
		b = s.qp(b)
	}
	e.qp = must(b.Build())
	return e
}

func onIWARP(dev *sideway.Device) bool { return dev.Transport() == sideway.TransportIWARP }

// inlineSize is the inline data that sides ask for.
func inlineSize(dev *sideway.Device) int {
	if onIWARP(dev) {
		return must(bridge.InlineUpTo(dev, 128))
	}
	return 128
}

// prepared makes a side in INIT, or in RTS for UD.
func (s *setup) prepared(t testing.TB) *side {
	e := s.reset(t)
	if onIWARP(s.dev) {
		t.Skipf("this device has no %s", sidewaytest.ManualConnect)
	}
	e.addr = must(e.qp.Prepare(s.options()))
	return e
}

func (s *setup) options() sideway.ConnectOptions {
	opts := s.opts
	if opts.Access == 0 {
		opts.Access = remoteRights
	}
	return opts
}

// pair makes two sides in RTS.
func (s setup) pair(t testing.TB) (a, b *side) {
	a, b = s.reset(t), s.reset(t)
	if onIWARP(s.dev) {
		sidewaytest.Connect(t, a.qp, b.qp, s.options())
		return a, b
	}
	a.addr, b.addr = must(a.qp.Prepare(s.options())), must(b.qp.Prepare(s.options()))
	if s.transport != qpstate.UD {
		require.NoError(t, a.qp.Connect(b.addr))
		require.NoError(t, b.qp.Connect(a.addr))
	}
	return a, b
}

// bothKinds runs a test on classic and on extended queues.
func bothKinds(t *testing.T, transport qpstate.Transport, test func(t *testing.T, a, b *side)) {
	for name, extended := range map[string]bool{"classic": false, "extended": true} {
		t.Run(name, func(t *testing.T) {
			a, b := setup{transport: transport, extended: extended}.pair(t)
			test(t, a, b)
		})
	}
}

// post posts what add puts in a new batch.
func (e *side) post(add func(*sideway.Batch)) error {
	batch := e.qp.Batch()
	add(batch)
	return batch.Post()
}

func (e *side) mustPost(add func(*sideway.Batch)) {
	e.t.Helper()
	require.NoError(e.t, e.post(add))
}

func (e *side) recv(id uint64, buf sideway.Buffer) {
	e.t.Helper()
	batch := e.qp.RecvBatch()
	batch.Recv(id, buf)
	require.NoError(e.t, batch.Post())
}

// sent requires that the next send completion is a success of that request.
func (e *side) sent(id uint64, op sideway.Opcode) sideway.Completion {
	e.t.Helper()
	return e.succeeded(e.sendCQ, id, op)
}

func (e *side) received(id uint64) sideway.Completion {
	e.t.Helper()
	return e.succeeded(e.recvCQ, id, sideway.OpRecv)
}

func (e *side) succeeded(cq *sideway.CQ, id uint64, op sideway.Opcode) sideway.Completion {
	e.t.Helper()
	c := e.ended(cq, id, sideway.StatusSuccess)
	require.Equal(e.t, op, c.Opcode())
	return c
}

func (e *side) ended(cq *sideway.CQ, id uint64, status sideway.Status) sideway.Completion {
	e.t.Helper()
	c := sidewaytest.Next(e.t, cq)
	require.Equal(e.t, status, c.Status(), "%v", c)
	require.Equal(e.t, id, c.ID)
	require.Equal(e.t, e.qp.Num(), c.QPNum())
	return *c
}

// awaitArrival returns once the peer has what this side has sent, all of which has completed.
// Only on iWARP does a completion come before that.
func (e *side) awaitArrival() {
	e.t.Helper()
	if onIWARP(e.pd.Device()) {
		e.mustPost(func(s *sideway.Batch) { s.Read(902, sideway.Buffer{}, sideway.RemoteBuffer{}) })
		e.sent(902, sideway.OpRead)
	}
}

// wasRefused requires that the peer refused the request that is next to complete. On iWARP only
// the end of the connection shows that: a write may succeed, and a read is flushed.
func (e *side) wasRefused(id uint64) {
	e.t.Helper()
	if onIWARP(e.pd.Device()) {
		require.Equal(e.t, id, sidewaytest.Next(e.t, e.sendCQ).ID)
		requireState(e.t, e.qp, qpstate.Err)
		return
	}
	e.ended(e.sendCQ, id, sideway.StatusRemoteAccessError)
}

// fill writes random bytes to a range of the side's memory.
func (e *side) fill(offset, length int) sideway.Buffer {
	buf := e.mr.Range(offset, length)
	for i, p := 0, buf.Bytes(); i < len(p); i++ {
		p[i] = byte(rand.N(255) + 1)
	}
	return buf
}

func (e *side) bytes(offset, length int) []byte { return e.mr.Bytes()[offset:][:length] }

// exchange proves that a can send to b.
func exchange(t testing.TB, a, b *side) {
	t.Helper()
	b.recv(900, b.mr.Range(0, 64))
	out := a.fill(1024, 64)
	a.mustPost(func(s *sideway.Batch) { s.Send(901, out) })
	a.sent(901, sideway.OpSend)
	b.received(900)
	require.Equal(t, out.Bytes(), b.bytes(0, 64))
}

// pollAll returns the completions that are there now.
func pollAll(t testing.TB, cq *sideway.CQ) (all []sideway.Completion) {
	t.Helper()
	for done := make([]sideway.Completion, 7); ; {
		n, err := cq.Poll(done)
		require.NoError(t, err)
		if n == 0 {
			return all
		}
		all = append(all, done[:n]...)
	}
}

func requireState(t testing.TB, qp *sideway.QP, want qpstate.State) {
	t.Helper()
	require.Eventually(t, func() bool { return must(qp.QueryState()) == want }, patience, tick, "the QP is not in %v", want)
}

// awaitEvent skips events of other types.
func awaitEvent(t testing.TB, dev *sideway.Device, want sideway.EventType) sideway.Event {
	t.Helper()
	for ctx := patient(t); ; {
		event, err := dev.NextEvent(ctx)
		require.NoError(t, err, "waiting for %v", want)
		if event.Type == want {
			return event
		}
	}
}

func to(state qpstate.State) qpstate.QueuePairAttribute {
	return qpstate.NewQueuePairAttribute().State(state)
}

// awaitSleepers waits until so many goroutines are parked in a Wait.
func awaitSleepers(t testing.TB, count int) {
	t.Helper()
	stacks := make([]byte, 1<<20+count<<11)
	require.Eventually(t, func() bool {
		return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte("sideway.(*waitQueue).sleep(")) >= count
	}, patience, 5*tick)
}
