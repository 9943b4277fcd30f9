//go:build rxe || model

package proptest_test

// This file holds the iWARP profile of the software device to Soft-iWARP. It has the steps that
// only iWARP needs, the generator of iWARP programs, and the walks of an iWARP queue pair.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func openIWARPMachine(t *testing.T) *machine {
	testbed.Require(t)
	dev := openDevice(t, testbed.Device)
	if dev.Transport() != sideway.TransportIWARP {
		t.Skip("this test needs an iWARP device")
	}
	return newMachine(t, dev)
}

// onProfile runs f on a new device with the iWARP profile, and on a fake clock.
func onProfile(t *testing.T, f func(*machine)) {
	synctest.Test(t, func(t *testing.T) {
		f(newMachine(t, sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP, Lenient: true}).Device))
	})
}

func TestIWARPProfileReportsWhatTheKernelReports(t *testing.T) {
	report := func(m *machine) []any {
		attrs := m.dev.Attributes()
		port := m.port
		attrs.Limits.CompletionVectors = 0 // siw has one for each processor
		_, inlineErr := m.pd.QPBuilder().SendCQ(m.cq).RecvCQ(m.cq).MaxInlineData(81).Build()
		qp := must(m.pd.QPBuilder().SendCQ(m.cq).RecvCQ(m.cq).MaxSendWR(5).MaxRecvWR(3).MaxInlineData(80).Build())(t)
		cq := must(m.dev.CQBuilder().Entries(100).Build())(t)
		return []any{
			attrs.Limits, attrs.Features, port.LinkLayer, port.GRHRequired, port.GIDTableLen, port.PKeyTableLen,
			len(m.gids), m.gids[0].Type, inlineErr != nil, qp.Capacity(), cq.Entries(),
		}
	}
	want := report(openIWARPMachine(t))
	profile := sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
	require.Equal(t, want, report(newMachine(t, profile.Device)))
}

func TestIWARPProfileRunsProgramsAsTheKernelDoes(t *testing.T) {
	kernel := openIWARPMachine(t)
	waitIdle := newIdleWaiter(t, kernel.testDevice)
	logExceptions(t)
	tally := programTally{outcomes: map[string]int{}}
	checkScripts(t, *programCount/8, func(sc script) error {
		var p program
		var err error
		onProfile(t, func(m *machine) { p, err = m.generate(sc) })
		if err == nil {
			err = kernel.replay(p, waitIdle)
		}
		tally.add(p)
		return err
	})
	tally.check(t, sideway.OpSend, sideway.OpWrite, sideway.OpRead, sideway.OpRecv, sideway.StatusFlushed, sideway.StatusLocalLengthError)
}

func TestIWARPProfileWalksAsTheKernelDoes(t *testing.T) {
	kernel := openIWARPMachine(t)
	var tally walkTally
	checkScripts(t, *walkCount/8, func(sc script) error {
		var want []string
		var err error
		onProfile(t, func(m *machine) { want, err = m.walkIWARP(sc, new(walkTally)) })
		if err != nil {
			return fmt.Errorf("on the profile: %w\nafter:\n%s", err, lines(want))
		}
		got, err := kernel.walkIWARP(sc, &tally)
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("the profile gives:\n%s", lines(want))
		}
		if err != nil {
			return fmt.Errorf("%w\n%s gives:\n%s", err, testbed.Device, lines(got))
		}
		return nil
	})
	t.Logf("by state, accepted: %v, refused: %v", tally.accepted, tally.refused)
	for _, state := range []qpstate.State{qpstate.Reset, qpstate.Init, qpstate.RTS, qpstate.Err} {
		require.Positive(t, min(tally.accepted[state], tally.refused[state]), "too few walks reach %v", state)
	}
}

// reportedOnIWARP is the attributes that siw fills in at a query.
const reportedOnIWARP = qpstate.MaskState | qpstate.MaskAccess | qpstate.MaskPathMTU |
	qpstate.MaskMaxReadAtomic | qpstate.MaskMaxDestReadAtomic

// walkIWARP takes the queue pair of side 0 through random transitions, connections and
// disconnections. It returns a line for each step, with what a query gave after it.
func (m *machine) walkIWARP(sc script, tally *walkTally) (trace []string, err error) {
	if err := m.start(layout{transport: qpstate.RC, pollLen: 1}); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, m.finish()) }()
	state := closed
	for _, seed := range sc.steps {
		d := sc.chooser(seed)
		var did any
		switch {
		case state == closed, state == qpstate.Err && d.oneIn(2):
			did = "new queue pairs"
			err = m.replaceQPs()
		case state == qpstate.Reset && d.oneIn(3):
			step := randomDial(d)
			did = step
			err = m.connectIDs(step)
		case state == qpstate.RTS && d.oneIn(6):
			step := disconnect{side(d.IntN(2))}
			did = step
			err = step.run(m)
		default:
			did, err = m.tryIWARPMove(d, state, tally)
		}
		queried, queryErr := m.ends[0].qp.Query()
		state = queried.State
		trace = append(trace, fmt.Sprintf("%+v => %s", did, queried.Describe(reportedOnIWARP)))
		if err != nil || queryErr != nil {
			return trace, errors.Join(err, queryErr)
		}
	}
	return trace, nil
}

// tryIWARPMove tries a random transition. The device must take it if iWARP's rules allow it,
// and the library must refuse it if they do not.
func (m *machine) tryIWARPMove(d chooser, from qpstate.State, tally *walkTally) (did string, err error) {
	attempt := m.randomMove(d, qpstate.RC, from)
	if d.oneIn(3) { // most of InfiniBand's moves are wrong here
		to := pick(d, from, from, qpstate.Init, qpstate.Err)
		rule, _ := qpstate.LookupIWARP(from, to)
		attempt = m.move(d, from, to, qpstate.MaskState|rule.Required|rule.Optional&qpstate.Mask(d.Uint32()))
	}
	to := attempt.attr.State
	qp := m.ends[0].qp
	did = fmt.Sprintf("to %v with %v", to, attempt.mask)
	answer := qp.Modify(qpstate.FromAttributes(attempt.attr, attempt.mask))
	_, refused := errors.AsType[*sideway.RefusedError](answer)
	resets := to == qpstate.Reset && from != qpstate.Reset // which siw cannot
	valid := attempt.bad == nil && !resets && qpstate.CheckIWARP(from, to, attempt.mask) == nil
	switch {
	case valid && answer != nil:
		return did, fmt.Errorf("a valid move failed: %w", answer)
	case valid:
		tally.accepted[from]++
	case refused:
		tally.refused[from]++
		to = from
	default:
		return did, errors.Join(fmt.Errorf("the wrong move %v reached the device", attempt), answer)
	}
	state, err := qp.QueryState()
	if err == nil && state != to {
		err = fmt.Errorf("the queue pair is in %v, not %v", state, to)
	}
	return did, err
}

type (
	// dial replaces both queue pairs, and connects them through the connection manager.
	dial struct {
		dialer side
		reads  [2]int // how many each side may have in flight
	}
	// disconnect ends the connection from one side, and waits until both have heard of it.
	disconnect struct{ side }
)

func randomDial(d chooser) dial {
	return dial{dialer: side(d.IntN(2)), reads: [2]int{pick(d, 1, 3, 16), pick(d, 1, 3, 16)}}
}

func (o dial) run(m *machine) error {
	if err := m.replaceQPs(); err != nil {
		return err
	}
	return m.connectIDs(o)
}

func (o disconnect) run(m *machine) error {
	if err := m.ends[o.side].id.Disconnect(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	for _, e := range m.ends {
		select {
		case <-e.id.Done():
		case <-ctx.Done():
			return errors.New("the connection did not end")
		}
	}
	return nil
}

func (m *machine) replaceQPs() error {
	err := m.closeQPs()
	for s := range m.ends {
		if err != nil {
			return err
		}
		e := &m.ends[s]
		e.qp, err = m.newQP(e.srq)
		if err == nil {
			e.num = e.qp.Num()
		}
	}
	return err
}

func (m *machine) connectIDs(o dial) error {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	params := func(s side) cm.Params {
		return cm.Params{}.InitiatorDepth(o.reads[s]).ResponderResources(o.reads[s.peer()])
	}
	config := cm.Config{Device: m.dev}
	listener, err := config.Listen(ctx, m.listenAddr)
	if err != nil {
		return err
	}
	defer listener.Close()
	client := &m.ends[o.dialer]
	server := &m.ends[o.dialer.peer()]
	client.id, err = config.Resolve(ctx, listener.Addr().String())
	if err != nil {
		return err
	}
	if err := client.id.AttachQP(client.qp); err != nil {
		return err
	}
	connected := make(chan error, 1)
	go func() { connected <- client.id.Connect(ctx, params(o.dialer)) }()
	server.id, err = listener.Next(ctx)
	if err == nil {
		err = server.id.AttachQP(server.qp)
	}
	if err == nil {
		err = server.id.Accept(ctx, params(o.dialer.peer()))
	}
	if err != nil {
		cancel()
	}
	return errors.Join(err, <-connected)
}

// newIWARPGenerator returns a generator of programs that iWARP can run.
func newIWARPGenerator(d chooser) *generator {
	g := &generator{chooser: d, iwarp: true}
	g.layout = layout{transport: qpstate.RC, shared: d.oneIn(5), pollLen: pick(d, 1, 3, 32)}
	g.mtu = mtu.MTU1024 // only for the choice of sizes
	return g
}

func (g *generator) dial() op {
	g.dropQueues(0)
	g.dropQueues(1)
	return randomDial(g.chooser)
}

// attemptIWARP is attempt on iWARP.
func (g *generator) attemptIWARP(s side) op {
	own := &g.sides[s]
	connected := own.state == qpstate.RTS
	roll := g.IntN(100)
	switch {
	case !connected && g.oneIn(2):
		return g.dial()
	case own.state == closed:
	case roll < 45:
		return g.safeBatch(s)
	case roll < 58:
		return g.riskyRequest(s)
	case roll < 90:
		return g.postReceives(s)
	case roll < 95:
		return replaceSpare{s}
	case roll < 97 && connected:
		return disconnect{s}
	case roll == 98:
		return modify{s, qpstate.Err}
	case roll == 99 && !closeFlushes.covers(len(own.receives) > 0 && !g.shared):
		g.dropQueues(s)
		return closeQP{s}
	}
	return nil
}

// iwarpRequest returns a request with a right key and range.
func (g *generator) iwarpRequest(s side) request {
	r := request{id: g.id(s, sendQueue), verb: pick(g.chooser, verbSend, verbWrite, verbRead), key: pick(g.chooser, keyRight, keySpare)}
	size := g.size(areaLen - 32)
	r.offset = upTo(g.chooser, areaLen-size)
	r.fence = g.oneIn(6)
	switch {
	case r.verb == verbRead: // it has at most one buffer
		r.spare = g.oneIn(4)
		if size > 0 {
			r.pieces = []piece{{sinkAt + upTo(g.chooser, areaLen-size), size}}
		}
	case r.fence && g.oneIn(2): // only a fence makes it safe to send what a read brings
		r.buffers = g.scatter(size, piece{sinkAt, areaLen})
	default:
		r.buffers = g.scatter(size, piece{sourceAt, areaLen})
		r.inline = size <= maxInline && g.oneIn(2)
	}
	return r
}

// safeBatch returns a batch that the peer will accept whole.
func (g *generator) safeBatch(s side) op {
	o := postSends{side: s}
	receives := g.sides[s.peer()].receives
	afterRead := false
	for left := 1 + g.IntN(queueDepth); left > 0; {
		r := g.iwarpRequest(s)
		switch r.verb {
		case verbSend:
			// The spare MR of a receive may have been closed since it was posted.
			if len(receives) == 0 || receives[0].spare || receives[0].total() < r.total() {
				continue
			}
			receives = receives[1:]
		case verbWrite:
			r.fence = r.fence || afterRead // or the read may see what it writes
		default:
			afterRead = true
		}
		left--
		r.unsignaled = left > 0 && g.oneIn(3)
		o.requests = append(o.requests, r)
	}
	return o
}

// riskyRequest returns one request that may end the connection. It is alone in its batch.
func (g *generator) riskyRequest(s side) op {
	racingNeighbours.covers(true)
	receives := g.sides[s.peer()].receives
	if len(receives) > 0 && g.oneIn(4) {
		tooLong := piece{sourceAt, min(receives[0].total()+1, areaLen)}
		r := request{id: g.id(s, sendQueue), verb: verbSend, buffers: buffers{pieces: []piece{tooLong}}}
		return postSends{side: s, requests: []request{r}}
	}
	r := g.iwarpRequest(s)
	r.key = pick(g.chooser, keyRight, keyWrong, keyReadOnly, keyWriteOnly, keyOtherPD, keyClosed)
	if r.key == keyRight && !writeLandsInPart.covers(r.verb == verbWrite && r.total() > g.mtu.Bytes()) {
		r.offset = pick(g.chooser, -1, areaLen-r.total()+1)
	}
	return postSends{side: s, requests: []request{r}}
}
