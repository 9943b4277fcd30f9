//go:build rxe

package proptest_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/proptest/internal/probe"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

func TestWalksGetTheKernelsVerdicts(t *testing.T) {
	o := openOracle(t)
	logExceptions(t)
	checkScripts(t, *walkCount, func(sc script) error {
		twin, err := o.newTwin(walkTransport(sc))
		if err != nil {
			return err
		}
		return errors.Join(o.walk(sc, twin, &o.tally), twin.qp.Close())
	})
	o.tally.check(t, o.site)
}

// Walks meet a given bit of a given edge only now and then. This meets each one.
func TestEveryBitOfEveryEdgeGetsTheKernelsVerdict(t *testing.T) {
	o := openOracle(t)
	for _, transport := range walkTransports {
		for _, from := range kernelStates {
			for _, to := range qpstate.States() {
				require.NoError(t, o.tryEach(transport, from, o.neighbours(transport, from, to, attributeBits...)))
			}
		}
	}
	o.tally.check(t, o.site)
}

func TestEveryBadValueGetsTheKernelsVerdict(t *testing.T) {
	o, d := openOracle(t), script{}.setupDice()
	for _, edge := range qpstate.Edges(qpstate.RC) {
		var moves []move
		for i, bad := range badValues {
			if edge.From != qpstate.SQE && edge.Allowed().Has(bad.attribute) {
				m := o.move(d, edge.From, edge.To, edge.Required|qpstate.MaskState|bad.attribute)
				m.spoil(o.site, &badValues[i])
				require.NotNil(t, m.bad, bad.name)
				moves = append(moves, m)
			}
		}
		require.NoError(t, o.tryEach(qpstate.RC, edge.From, moves))
	}
}

// kernelStates are those that a queue pair of Soft-RoCE can be in.
var kernelStates = []qpstate.State{qpstate.Reset, qpstate.Init, qpstate.RTR, qpstate.RTS, qpstate.SQD, qpstate.Err}

// oracle is the kernel's device, opened through the library and through the probe.
type oracle struct {
	*site
	raw   *probe.Device
	tally walkTally
}

func openOracle(t *testing.T) *oracle {
	o := &oracle{site: openSite(t, testbed.Device), raw: must(probe.Open(testbed.Device))(t)}
	oneProcessor(t)
	t.Cleanup(func() { require.NoError(t, o.raw.Close()) })
	return o
}

// bringUp has the masks that C programs use. They do not come from the table, so they show up an edge
// that it lacks.
var bringUp = map[qpstate.Transport]map[qpstate.State]qpstate.Mask{
	qpstate.RC: {qpstate.Init: 0x39, qpstate.RTR: 0x129181, qpstate.RTS: 0x12e01},
	qpstate.UC: {qpstate.Init: 0x39, qpstate.RTR: 0x101181, qpstate.RTS: 0x10001},
	qpstate.UD: {qpstate.Init: 0x71, qpstate.RTS: 0x10001},
}

// neighbours returns moves with the least mask of a transition, and that mask with each of bits flipped.
func (o *oracle) neighbours(transport qpstate.Transport, from, to qpstate.State, bits ...qpstate.Mask) []move {
	d := script{}.setupDice()
	rule, _ := qpstate.Lookup(transport, from, to)
	least := rule.Required | qpstate.MaskState
	moves := []move{o.move(d, from, to, least)}
	for _, bit := range bits {
		moves = append(moves, o.move(d, from, to, least^bit))
	}
	if mask, ok := bringUp[transport][to]; ok {
		moves = append(moves, o.move(d, from, to, mask))
	}
	return moves
}

// tryEach tries each move from the same state.
func (o *oracle) tryEach(transport qpstate.Transport, from qpstate.State, moves []move) error {
	twin, err := o.newTwin(transport)
	if err != nil {
		return err
	}
	w, err := o.newWalker(transport, twin, &o.tally)
	if err != nil {
		return err
	}
	for _, m := range moves {
		if err = w.goTo(from); err == nil {
			err = w.step(m)
		}
		if err != nil {
			break
		}
	}
	return errors.Join(w.explain(err), w.qp.Close(), twin.qp.Close())
}

func (w *walker) goTo(state qpstate.State) error {
	if w.model.State == state {
		return nil
	}
	route := qpstate.Route(w.qp.Transport(), w.model.State, state)
	if route == nil {
		return fmt.Errorf("no route from %v to %v", w.model.State, state)
	}
	for i, to := range route[1:] {
		rule, _ := qpstate.Lookup(w.qp.Transport(), route[i], to)
		if err := w.step(w.move(script{}.setupDice(), route[i], to, rule.Required)); err != nil {
			return err
		}
	}
	return nil
}

// errVerdict marks the failures in which the kernel itself contradicts the library.
var errVerdict = errors.New("the library and the kernel disagree")

// twin is a queue pair of the probe's, which is sent every move of a walk, right or wrong.
type twin struct {
	qp        probe.QP
	transport qpstate.Transport
	since     []move // the accepted moves since RESET
	// strayed is set once it has taken a move that the walk has not: RESET clears no attribute.
	strayed bool
}

func (o *oracle) newTwin(transport qpstate.Transport) (*twin, error) {
	qp, err := o.raw.NewQP(transport.String())
	return &twin{qp: qp, transport: transport}, err
}

func (tw *twin) judge(from qpstate.State, m move, answer error, queried qpstate.Attributes) error {
	verdict := tw.send(m)
	_, refused := errors.AsType[*sideway.RefusedError](answer)
	switch {
	case !refused && (answer != nil || verdict != nil):
		return errors.Join(fmt.Errorf("%w: it refuses what the library passes", errVerdict), answer, verdict)
	case !refused:
		return tw.accept(m, queried)
	}
	// A wrong value is judged alone only when the rest of the move is right.
	skipsTable := unjudgedWithoutState.applies() && !m.mask.Has(qpstate.MaskState)
	believed := m.bad != nil && m.bad.excuse == falseCurrentState
	fits := qpstate.Check(tw.transport, from, m.attr.State, m.mask) == nil && !m.mask.Has(qpstate.MaskAltPath)
	lenient := m.bad != nil && m.bad.excuse.applies()
	switch {
	case verdict != nil && fits && lenient && !believed:
		return fmt.Errorf("an exception says that the kernel takes %s, but: %w", m.bad.name, verdict)
	case verdict != nil:
		return nil
	case falseCurrentState.covers(believed):
	case fits && lenient:
		m.bad.excuse.covers(true)
	case unjudgedWithoutState.covers(!fits && skipsTable):
	default:
		return fmt.Errorf("%w: it takes what the library refuses: %w", errVerdict, answer)
	}
	return tw.retrace()
}

// send returns the kernel's verdict, once the queue pair is ready for the next move.
func (tw *twin) send(m move) error {
	if err := tw.qp.Modify(rawAttr(m.complete), uint32(m.mask)); err != nil || m.attr.State != qpstate.SQD {
		return err
	}
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); yield() {
		if attr, err := tw.qp.Query(); err != nil || !attr.SQDraining {
			return err
		}
	}
	return errors.New("the send queue never drains")
}

// accept notes a move that both took, and has the probe confirm the library's query.
func (tw *twin) accept(m move, queried qpstate.Attributes) error {
	if tw.since = append(tw.since, m); m.attr.State == qpstate.Reset {
		tw.since = nil
	}
	got, err := tw.qp.Query()
	want := rawAttr(queried)
	want.AltAH = probe.AH{}
	if tw.strayed {
		got, want = probe.Attr{State: got.State}, probe.Attr{State: want.State}
	}
	if err == nil && got != want {
		err = fmt.Errorf("the probe's query gives\n%+v, but the library's\n%+v", got, want)
	}
	return err
}

func (tw *twin) follow(to qpstate.State) error {
	m := move{mask: qpstate.MaskState, attr: qpstate.Attributes{State: to}, complete: qpstate.Attributes{State: to}}
	tw.since = append(tw.since, m)
	return tw.send(m)
}

// retrace undoes a move that only the kernel took.
func (tw *twin) retrace() error {
	tw.strayed = true
	err := tw.send(move{mask: qpstate.MaskState})
	for _, m := range tw.since {
		err = errors.Join(err, tw.send(m))
	}
	return err
}

func rawAttr(a qpstate.Attributes) probe.Attr {
	return probe.Attr{
		State: uint32(a.State), CurState: uint32(a.CurrentState), PathMTU: uint32(a.PathMTU), PathMigState: uint32(a.PathMigrationState),
		QKey: uint32(a.QKey), RQPSN: uint32(a.RQPSN), SQPSN: uint32(a.SQPSN), DestQPN: uint32(a.DestQPNum), AccessFlags: uint32(a.Access),
		AH: rawAddress(a.AddressVector), AltAH: rawAddress(a.AltPath.Address), PKeyIndex: a.PKeyIndex, Port: a.Port, AltPort: a.AltPath.Port,
		MaxRdAtomic: a.MaxReadAtomic, MaxDestRdAtomic: a.MaxDestReadAtomic, MinRNRTimer: uint8(a.MinRNRTimer),
		Timeout: uint8(a.Timeout), RetryCnt: uint8(a.RetryCount), RNRRetry: uint8(a.RNRRetry), EnSQDAsyncNotify: a.SQDAsyncNotify,
	}
}

func rawAddress(a ah.Address) probe.AH {
	return probe.AH{
		IsGlobal: a.Global, DGID: a.DestGID, FlowLabel: uint32(a.FlowLabel), SGIDIndex: uint8(a.SourceGIDIndex),
		HopLimit: a.HopLimit, TrafficClass: uint8(a.TrafficClass), DLID: uint16(a.DestLID),
		SL: uint8(a.ServiceLevel), SrcPathBits: a.SourcePathBits, StaticRate: uint8(a.StaticRate), Port: a.Port,
	}
}
