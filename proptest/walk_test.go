package proptest_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/bits"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

var walkCount = flag.Int("walks", 200, "random walks in each test that takes them; one has about 25 transitions")

func TestWalksKeepTheDeviceEqualToTheModel(t *testing.T) {
	s := openTestDevice(t, deviceName())
	seen := walkTally{}
	logExceptions(t)
	checkScripts(t, *walkCount, func(sc script) error { return s.walk(sc, nil, &seen) })
	seen.check(t, s)
}

// walkTally counts what walks have tried, by the state that they tried it in.
type walkTally struct{ accepted, refused [qpstate.Err + 1]int }

func (c *walkTally) check(t *testing.T, s *testDevice) {
	var accepted, refused int
	for _, state := range qpstate.States() {
		accepted = accepted + c.accepted[state]
		refused = refused + c.refused[state]
		unreachable := state == qpstate.SQE || state == qpstate.SQD && noPause.applies()
		if s.isSoft() || !unreachable {
			require.Positive(t, min(c.accepted[state], c.refused[state]), "too few walks reach %v", state)
		}
	}
	t.Logf("%d transitions on %s: %d accepted, %d refused", accepted+refused, s.dev.Name(), accepted, refused)
}

// checker is a second judge of each step of a walk.
type checker interface {
	// checkMove gets a move, the library's answer to it, and what the library's query gave afterwards.
	checkMove(from qpstate.State, m move, answer error, queried qpstate.Attributes) error
	// follow is told of a change of state that no move made.
	follow(to qpstate.State) error
}

// walker is a queue pair and the model of it.
type walker struct {
	*testDevice
	qp      *sideway.QP
	checker checker // may be nil
	tally   *walkTally

	model   qpstate.Attributes
	known   qpstate.Mask // set since RESET; a device may keep or clear the rest
	queried qpstate.Attributes
	history []fmt.Stringer
}

func (s *testDevice) newWalker(transport qpstate.Transport, checker checker, tally *walkTally) (*walker, error) {
	qp, err := s.pd.QPBuilder().Transport(transport).SendCQ(s.cq).RecvCQ(s.cq).MaxSendWR(2).MaxRecvWR(1).Build()
	if err != nil {
		return nil, err
	}
	w := &walker{testDevice: s, qp: qp, checker: checker, tally: tally}
	return w, w.compare()
}

func walkTransport(sc script) qpstate.Transport { return pick(sc.setupChooser(), walkTransports...) }

func (s *testDevice) walk(sc script, checker checker, tally *walkTally) error {
	w, err := s.newWalker(walkTransport(sc), checker, tally)
	if err != nil {
		return err
	}
	for _, step := range sc.steps {
		d := sc.chooser(step)
		if w.model.State == qpstate.SQD && d.oneIn(6) {
			err = w.failASend(s.move(d, qpstate.SQD, qpstate.RTS, qpstate.MaskState))
		} else {
			err = w.step(s.randomMove(d, w.qp.Transport(), w.model.State))
		}
		if err != nil {
			break
		}
	}
	return errors.Join(w.explain(err), w.qp.Close())
}

func (w *walker) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%v on %s: %w\nafter:\n%s", w.qp.Transport(), w.dev.Name(), err, lines(w.history))
}

func lines[T any](items []T) string {
	var text strings.Builder
	for _, item := range items {
		fmt.Fprintf(&text, "\t%v\n", item)
	}
	return text.String()
}

// step tries a move, and checks the library, the device and the checker against the model.
func (w *walker) step(m move) error {
	from := w.model.State
	before := w.queried
	answer := w.try(m)
	var err error
	if answer == nil && m.attr.State == qpstate.SQD {
		ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
		err = w.qp.WaitPaused(ctx)
		cancel()
	}
	err = errors.Join(err, w.compare())
	if w.checker != nil {
		err = errors.Join(err, w.checker.checkMove(from, m, answer, w.queried))
	}
	_, refused := errors.AsType[*sideway.RefusedError](answer)
	valid := w.valid(from, m)
	switch {
	case noPause.covers(valid && m.attr.State == qpstate.SQD && !w.isSoft()):
		if answer == nil {
			return errors.Join(err, errors.New("the device took a move to SQD"))
		}
	case valid && answer != nil:
		return errors.Join(err, fmt.Errorf("a valid move failed: %w", answer))
	case !valid && !refused:
		return errors.Join(err, errors.New("a wrong move reached the device"), answer)
	case refused && w.queried != before:
		return errors.Join(err, fmt.Errorf("a refused move changed\n%+v into\n%+v", before, w.queried))
	}
	return err
}

func (w *walker) valid(from qpstate.State, m move) bool {
	return m.bad == nil && qpstate.Check(w.qp.Transport(), from, m.attr.State, m.mask) == nil &&
		(!m.mask.Has(qpstate.MaskAltPath) || w.port.LinkLayer == sideway.InfiniBand)
}

// try returns the library's answer to a move, and makes the same move in the model if that is nil.
func (w *walker) try(m move) error {
	w.history = append(w.history, m)
	if err := w.qp.Modify(qpstate.FromAttributes(m.attr, m.mask)); err != nil {
		w.tally.refused[w.model.State]++
		return err
	}
	w.tally.accepted[w.model.State]++
	w.model = w.model.Merge(m.complete, m.mask)
	w.known = w.known | m.mask
	if w.model.State == qpstate.Reset {
		w.known = 0
	}
	return nil
}

// compare queries the queue pair.
func (w *walker) compare() (err error) {
	w.queried, err = w.qp.Query()
	if err != nil {
		return err
	}
	// These two are requests, and no part of the queue pair's state.
	mask := (w.known | qpstate.MaskState) &^ (qpstate.MaskCurrentState | qpstate.MaskSQDAsyncNotify)
	want := qpstate.Attributes{}.Merge(w.model, mask)
	got := qpstate.Attributes{}.Merge(w.queried, mask)
	if !w.isSoft() {
		want = asTheKernelReports(want, mask)
	}
	if got != want {
		return fmt.Errorf("the query gives\n%#v, but the model has\n%#v", got, want)
	}
	return nil
}

// asTheKernelReports applies the exceptions that bear on a query.
func asTheKernelReports(a qpstate.Attributes, known qpstate.Mask) qpstate.Attributes {
	rights := qpstate.RemoteWrite
	if a.MaxDestReadAtomic > 0 {
		rights |= qpstate.RemoteRead | qpstate.RemoteAtomic
	}
	if remoteRightsOnly.covers(a.Access&^rights != 0) {
		a.Access &= rights
	}
	for bit, depth := range map[qpstate.Mask]*uint8{qpstate.MaskMaxReadAtomic: &a.MaxReadAtomic, qpstate.MaskMaxDestReadAtomic: &a.MaxDestReadAtomic} {
		uneven := known.Has(bit) && bits.OnesCount8(*depth) != 1
		if roundedDepths.covers(uneven && *depth > 0) || depthsAsLogarithms.covers(uneven) {
			*depth = 1 << bits.Len8(*depth)
		}
	}
	for _, v := range []*ah.Address{&a.AddressVector, &a.AltPath.Address} {
		if noSourceGID.covers(v.Global) {
			v.SourceGID = gid.GID{}
			v.DestGIDType = 0
		}
	}
	v := a.AddressVector
	if partialAddress.covers(v.Global) {
		const routeHopLimit = 64
		a.AddressVector = ah.Address{
			Port: v.Port, Global: true, DestGID: v.DestGID, SourceGIDSet: true, SourceGIDIndex: v.SourceGIDIndex,
			HopLimit: routeHopLimit, TrafficClass: v.TrafficClass, FlowLabel: v.FlowLabel,
		}
	}
	return a
}

// failASend makes the device leave RTS on its own, which is the only way to SQE. The memory of a send
// that waits in SQD is taken away before the queue pair resumes.
func (w *walker) failASend(resume move) error {
	mr, err := w.pd.AllocMR(1, 0)
	if err != nil {
		return err
	}
	sendsIdleAfterSQD.covers(!w.isSoft()) // hence the second send
	if err := errors.Join(w.send(mr.All()), mr.Close(), w.try(resume), w.send(sideway.Buffer{})); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	for pending := 2; pending > 0; pending-- {
		if _, err := w.cq.Wait(ctx, make([]sideway.Completion, 1)); err != nil {
			return err
		}
	}
	w.model.State = qpstate.SQE
	w.known = w.known &^ qpstate.MaskSQPSN
	if w.qp.Transport() == qpstate.RC || neverSQE.covers(!w.isSoft()) {
		w.model.State = qpstate.Err
	}
	w.history = append(w.history, w.model.State)
	if err := w.compare(); err != nil || w.checker == nil {
		return err
	}
	return w.checker.follow(w.model.State)
}

func (w *walker) send(buf sideway.Buffer) error {
	batch := w.qp.Batch()
	if w.qp.Transport() == qpstate.UD {
		batch.SendTo(0, buf, sideway.Destination{AH: w.selfAH, QPNum: w.qp.Num()})
	} else {
		batch.Send(0, buf)
	}
	return batch.Post()
}
