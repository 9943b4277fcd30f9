//go:build rxe || model

package proptest_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var programCount = flag.Int("programs", 300, "random programs to run on soft0 and on the real provider; one has about 25 steps")

func TestSoftDeviceEqualsTheKernel(t *testing.T) {
	testbed.Require(t)
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	soft := newMachine(t, openDevice(t, softDevice))
	kernel := newMachine(t, openDevice(t, testbed.Device))
	kernel.ignoreWireLen = kernel.port.LinkLayer == sideway.InfiniBand
	soft.ignoreWireLen = kernel.ignoreWireLen
	waitIdle := newIdleWaiter(t, kernel.testDevice)
	logExceptions(t)
	tally := programTally{outcomes: map[string]int{}}
	checkScripts(t, *programCount, func(sc script) error {
		var p program
		var err error
		// In a bubble, soft0's timers run out at once and in order.
		synctest.Test(t, func(*testing.T) { p, err = soft.generate(sc) })
		if err == nil {
			err = kernel.replay(p, waitIdle)
		}
		tally.add(p)
		return err
	})
	tally.check(t,
		sideway.OpSend, sideway.OpWrite, sideway.OpRead, sideway.OpCompareSwap, sideway.OpFetchAdd, sideway.OpBind,
		sideway.OpLocalInvalidate, sideway.OpRecv, sideway.OpRecvWriteImm,
		sideway.StatusFlushed, shortReceiveStatus(), sideway.StatusRemoteInvalidRequest, sideway.StatusRemoteAccessError,
		sideway.StatusRemoteOperationError, sideway.StatusRetryExceeded, sideway.StatusRNRRetryExceeded)
}

type program struct {
	layout
	steps []step
}

func (p program) explain(device string, steps int, err error) error {
	return fmt.Errorf("%s: %w\nin the last step of %+v:\n%s", device, err, p.layout, lines(p.steps[:steps]))
}

// allTimers is longer than any retries that a program allows, unless they go on for ever.
const allTimers = 4 * time.Millisecond

// generate makes up a program step by step while it runs it. It records what the real device must show after
// each step.
func (m *machine) generate(sc script) (p program, err error) {
	g := newGenerator(sc.setupChooser())
	if m.dev.Transport() == sideway.TransportIWARP {
		g = newIWARPGenerator(sc.setupChooser())
	}
	p.layout = g.layout
	if err := m.start(p.layout); err != nil {
		return p, err
	}
	defer func() { err = errors.Join(err, m.finish()) }()
	for i := 0; i <= len(sc.steps); i++ {
		var s step
		if i == 0 {
			s.op = g.connect()
		} else {
			s.op = g.next(sc.chooser(sc.steps[i-1]))
		}
		before := g.sides
		err = s.op.run(m)
		if err == nil {
			time.Sleep(allTimers)
			synctest.Wait()
			err = m.observe(&s.want)
		}
		for i := range s.want {
			s.want[i].memory = bytes.Clone(s.want[i].memory)
		}
		p.steps = append(p.steps, s)
		if err != nil {
			return p, p.explain(softDevice, i+1, err)
		}
		g.update(s.want)
		switch g.translate(before, &p.steps[i].want) {
		case endBeforeStep:
			p.steps = p.steps[:i]
			return p, nil
		case endAfterStep:
			return p, nil
		}
	}
	return p, nil
}

// replay runs a program, and after each step compares what the device shows with the record.
func (m *machine) replay(p program, waitIdle idleWaiter) (err error) {
	if err := m.start(p.layout); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.finish()) }()
	for i, s := range p.steps {
		if err := m.replayStep(s, waitIdle); err != nil {
			return p.explain(testbed.Device, i+1, err)
		}
	}
	return nil
}

// timerTimeout is how long a completion may take that waits for a few ticks of the kernel's clock.
const timerTimeout = 2 * time.Second

func (m *machine) replayStep(s step, waitIdle idleWaiter) error {
	if err := s.op.run(m); err != nil {
		return err
	}
	var got [2]observation
	for limit := newLoopLimit(timerTimeout); limit.allows(); time.Sleep(time.Millisecond) {
		if err := errors.Join(waitIdle(), m.poll(&got)); err != nil {
			return err
		}
		// The library hears of the end of a connection on a goroutine of its own.
		sameIDs := m.connected(0) == s.want[0].connected && m.connected(1) == s.want[1].connected
		if sameIDs && countDone(got) >= countDone(s.want) {
			break
		}
	}
	if err := errors.Join(waitIdle(), m.observe(&got)); err != nil {
		return err
	}
	return errors.Join(differences(0, got[0], s.want[0]), differences(1, got[1], s.want[1]))
}

func countDone(seen [2]observation) (n int) {
	for _, s := range seen {
		n += len(s.done[sendQueue]) + len(s.done[recvQueue])
	}
	return n
}

func differences(s side, got, want observation) (err error) {
	for q, name := range []string{sendQueue: "sends", recvQueue: "receives"} {
		if !slices.Equal(got.done[q], want.done[q]) {
			err = errors.Join(err, fmt.Errorf("side %d completes the %s %v, not %v", s, name, got.done[q], want.done[q]))
		}
	}
	if got.state != want.state {
		err = errors.Join(err, fmt.Errorf("side %d is in %v, not %v", s, got.state, want.state))
	}
	if got.connected != want.connected {
		err = errors.Join(err, fmt.Errorf("side %d is connected: %t, not %t", s, got.connected, want.connected))
	}
	if want.memory != nil && !bytes.Equal(got.memory, want.memory) {
		at := 0
		for got.memory[at] == want.memory[at] {
			at++
		}
		err = errors.Join(err, fmt.Errorf("side %d has other memory from byte %d on", s, at))
	}
	return err
}

// programTally counts what programs have brought about.
type programTally struct {
	programs, steps, completions int
	outcomes                     map[string]int
}

func (c *programTally) add(p program) {
	c.programs++
	for _, s := range p.steps {
		c.steps++
		for _, seen := range s.want {
			for _, o := range slices.Concat(seen.done[:]...) {
				c.completions++
				if o.Status == sideway.StatusSuccess {
					c.outcomes[o.Opcode.String()]++
				} else {
					c.outcomes[o.Status.String()]++
				}
			}
		}
	}
}

// check logs the counts, and fails the test unless each of these opcodes and statuses has come up.
func (c *programTally) check(t *testing.T, kinds ...fmt.Stringer) {
	t.Logf("%d programs, %d steps, %d completions", c.programs, c.steps, c.completions)
	for _, name := range slices.Sorted(maps.Keys(c.outcomes)) {
		t.Logf("%8d %s", c.outcomes[name], name)
	}
	for _, kind := range kinds {
		require.Positive(t, c.outcomes[kind.String()], "no program came to %q; run more", kind)
	}
}

func shortReceiveStatus() sideway.Status {
	if shortReceive.applies() {
		return sideway.StatusLocalQPOperationError
	}
	return sideway.StatusLocalLengthError
}

// divergence says whether the two devices are still in the same state after a step, so that the program can
// go on.
type divergence int

const (
	noDivergence  divergence = iota
	endAfterStep             // the step is compared, and ends the program
	endBeforeStep            // the program ends without it
)

// translate changes what soft0 showed into what the real device must show, where an exception says that they
// differ.
func (g *generator) translate(before [2]sideState, want *[2]observation) (p divergence) {
	for s := range want {
		want[s].done = [2][]outcome{slices.Clone(want[s].done[sendQueue]), slices.Clone(want[s].done[recvQueue])}
	}
	for s := range side(2) {
		own := &want[s]
		o := firstFailure(own.done[sendQueue])
		if o != nil {
			translateSend(o)
			isRead := slices.ContainsFunc(before[s].sends, func(r request) bool { return r.id == o.ID && r.verb == verbRead })
			if splitRead.covers(isRead && o.Status == sideway.StatusRemoteAccessError) {
				own.memory = nil
				p = max(p, endAfterStep)
			}
		}
		if neverSQE.covers(own.state == qpstate.SQE) {
			own.state = qpstate.Err
			p = max(p, endAfterStep)
			for _, r := range g.sides[s].receives {
				if !g.shared {
					own.done[recvQueue] = append(own.done[recvQueue], failure(r.id, sideway.StatusFlushed))
				}
			}
		}
	}
	for s := range side(2) {
		o := firstFailure(want[s].done[recvQueue])
		if o != nil {
			p = max(p, g.translateReceive(o, s, before, want))
		}
	}
	return p
}

func firstFailure(done []outcome) *outcome {
	for i, o := range done {
		if o.Status != sideway.StatusSuccess {
			return &done[i]
		}
	}
	return nil
}

func translateSend(o *outcome) {
	badKey := o.Status == sideway.StatusLocalProtectionError
	switch {
	case localErrorHidden.covers(badKey || o.Status == sideway.StatusWindowBindError || o.Status == sideway.StatusLocalQPOperationError):
		o.Status = sideway.StatusFlushed
	case invalidationIsABind.covers(o.Status == sideway.StatusLocalQPOperationError):
		o.Status = sideway.StatusWindowBindError
	case badLocalKey.covers(badKey):
		o.Status = sideway.StatusLocalQPOperationError
	}
}

func (g *generator) translateReceive(o *outcome, s side, before [2]sideState, want *[2]observation) divergence {
	short := o.Status == sideway.StatusLocalLengthError
	switch {
	case shortDatagram.covers(short && g.transport == qpstate.UD):
		own := &want[s]
		arrived := slices.Index(own.done[recvQueue], *o)
		if len(before[s.peer()].sends) > arrived+1 {
			return endBeforeStep // a later datagram may land where soft0 has flushed
		}
		own.state = before[s].state
		own.done = [2][]outcome{recvQueue: own.done[recvQueue][:arrived]}
		if g.shared {
			own.done[recvQueue] = append(own.done[recvQueue], failure(o.ID, sideway.StatusRemoteInvalidRequest))
		}
		return endAfterStep
	case shortReceive.covers(short):
		o.Status = sideway.StatusLocalQPOperationError
		sent := firstFailure(want[s.peer()].done[sendQueue])
		if g.transport == qpstate.RC && sent != nil && sent.Status == sideway.StatusRemoteInvalidRequest {
			sent.Status = sideway.StatusRemoteOperationError
		}
	case badLocalKey.covers(o.Status == sideway.StatusLocalProtectionError):
		o.Status = sideway.StatusLocalQPOperationError
	case writeImmBadKey.covers(o.Status == sideway.StatusLocalAccessError):
		o.Status = sideway.StatusRemoteAccessError
	case wholeReceives.covers(short || o.Status == sideway.StatusLocalProtectionError):
		want[s].memory = nil
		return endAfterStep
	}
	return noDivergence
}
