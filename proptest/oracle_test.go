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
		raw, err := o.newRawQP(walkTransport(sc))
		if err != nil {
			return err
		}
		return errors.Join(o.walk(sc, raw, &o.tally), raw.qp.Close())
	})
	o.tally.check(t, o.testDevice)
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
	o.tally.check(t, o.testDevice)
}

func TestEveryBadValueGetsTheKernelsVerdict(t *testing.T) {
	o := openOracle(t)
	d := script{}.setupChooser()
	for _, edge := range qpstate.Edges(qpstate.RC) {
		var moves []move
		for i, bad := range badValues {
			if edge.From != qpstate.SQE && edge.Allowed().Has(bad.attribute) {
				m := o.move(d, edge.From, edge.To, edge.Required|qpstate.MaskState|bad.attribute)
				m.makeBad(o.testDevice, &badValues[i])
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
	*testDevice
	raw   *probe.Device
	tally walkTally
}

func openOracle(t *testing.T) *oracle {
	o := &oracle{testDevice: openTestDevice(t, testbed.Device), raw: must(probe.Open(testbed.Device))(t)}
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
	d := script{}.setupChooser()
	rule, _ := qpstate.Lookup(transport, from, to)
	least := rule.Required | qpstate.MaskState
	moves := []move{o.move(d, from, to, least)}
	for _, bit := range bits {
		moves = append(moves, o.move(d, from, to, least^bit))
	}
	mask, ok := bringUp[transport][to]
	if ok {
		moves = append(moves, o.move(d, from, to, mask))
	}
	return moves
}

// tryEach tries each move from the same state.
func (o *oracle) tryEach(transport qpstate.Transport, from qpstate.State, moves []move) error {
	raw, err := o.newRawQP(transport)
	if err != nil {
		return err
	}
	w, err := o.newWalker(transport, raw, &o.tally)
	if err != nil {
		return err
	}
	for _, m := range moves {
		err = w.goTo(from)
		if err == nil {
			err = w.step(m)
		}
		if err != nil {
			break
		}
	}
	return errors.Join(w.explain(err), w.qp.Close(), raw.qp.Close())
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
		if err := w.step(w.move(script{}.setupChooser(), route[i], to, rule.Required)); err != nil {
			return err
		}
	}
	return nil
}

// errVerdict marks the failures in which the kernel itself contradicts the library.
var errVerdict = errors.New("the library and the kernel disagree")

// rawQP is a queue pair of the probe, which sends every move of a walk to the kernel, right or wrong.
type rawQP struct {
	qp        probe.QP
	transport qpstate.Transport
	since     []move // the accepted moves since RESET
	// diverged is set once the kernel has taken a move that the library refused. RESET clears no attribute,
	// so from then on only the states are compared.
	diverged bool
}

func (o *oracle) newRawQP(transport qpstate.Transport) (*rawQP, error) {
	qp, err := o.raw.NewQP(transport.String())
	return &rawQP{qp: qp, transport: transport}, err
}

func (r *rawQP) checkMove(from qpstate.State, m move, answer error, queried qpstate.Attributes) error {
	verdict := r.send(m)
	_, refused := errors.AsType[*sideway.RefusedError](answer)
	switch {
	case !refused && (answer != nil || verdict != nil):
		return errors.Join(fmt.Errorf("%w: it refuses what the library passes", errVerdict), answer, verdict)
	case !refused:
		return r.accept(m, queried)
	}
	// A wrong value is judged alone only when the rest of the move is right.
	skipsTable := unjudgedWithoutState.applies() && !m.mask.Has(qpstate.MaskState)
	believed := m.bad != nil && m.bad.exception == falseCurrentState
	fits := qpstate.Check(r.transport, from, m.attr.State, m.mask) == nil && !m.mask.Has(qpstate.MaskAltPath)
	lenient := m.bad != nil && m.bad.exception.applies()
	switch {
	case verdict != nil && fits && lenient && !believed:
		return fmt.Errorf("an exception says that the kernel takes %s, but: %w", m.bad.name, verdict)
	case verdict != nil:
		return nil
	case falseCurrentState.covers(believed):
	case fits && lenient:
		m.bad.exception.covers(true)
	case unjudgedWithoutState.covers(!fits && skipsTable):
	default:
		return fmt.Errorf("%w: it takes what the library refuses: %w", errVerdict, answer)
	}
	return r.undo()
}

// send returns the kernel's verdict, once the queue pair is ready for the next move.
func (r *rawQP) send(m move) error {
	if err := r.qp.Modify(rawAttr(m.complete), uint32(m.mask)); err != nil || m.attr.State != qpstate.SQD {
		return err
	}
	for deadline := time.Now().Add(waitTimeout); time.Now().Before(deadline); yield() {
		attr, err := r.qp.Query()
		if err != nil || !attr.SQDraining {
			return err
		}
	}
	return errors.New("the send queue never drains")
}

// accept notes a move that both took, and has the probe confirm the library's query.
func (r *rawQP) accept(m move, queried qpstate.Attributes) error {
	r.since = append(r.since, m)
	if m.attr.State == qpstate.Reset {
		r.since = nil
	}
	got, err := r.qp.Query()
	want := rawAttr(queried)
	want.AltAH = probe.AH{}
	if r.diverged {
		got = probe.Attr{State: got.State}
		want = probe.Attr{State: want.State}
	}
	if err == nil && got != want {
		err = fmt.Errorf("the probe's query gives\n%+v, but the library's\n%+v", got, want)
	}
	return err
}

func (r *rawQP) follow(to qpstate.State) error {
	m := move{mask: qpstate.MaskState, attr: qpstate.Attributes{State: to}, complete: qpstate.Attributes{State: to}}
	r.since = append(r.since, m)
	return r.send(m)
}

// undo takes back a move that only the kernel took, by going through RESET and repeating the others.
func (r *rawQP) undo() error {
	r.diverged = true
	err := r.send(move{mask: qpstate.MaskState})
	for _, m := range r.since {
		err = errors.Join(err, r.send(m))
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
