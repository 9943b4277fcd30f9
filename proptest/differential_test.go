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
	rest := newQuiet(t, kernel.site)
	logExceptions(t)
	tally := programTally{outcomes: map[string]int{}}
	checkScripts(t, *programCount, func(sc script) error {
		var p program
		var err error
		// In a bubble, soft0's timers run out at once and in order.
		synctest.Test(t, func(*testing.T) { p, err = soft.write(sc) })
		if err == nil {
			err = kernel.replay(p, rest)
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

// write makes up a program while it runs it, and notes what the kernel must show after each step.
func (m *machine) write(sc script) (p program, err error) {
	a := newAuthor(sc.setupDice())
	if m.dev.Transport() == sideway.TransportIWARP {
		a = newIWARPAuthor(sc.setupDice())
	}
	p.layout = a.layout
	if err := m.start(p.layout); err != nil {
		return p, err
	}
	defer func() { err = errors.Join(err, m.finish()) }()
	for i := 0; i <= len(sc.steps); i++ {
		var s step
		if i == 0 {
			s.op = a.connect()
		} else {
			s.op = a.next(sc.dice(sc.steps[i-1]))
		}
		before := a.sides
		if err = s.op.run(m); err == nil {
			time.Sleep(allTimers)
			synctest.Wait()
			err = m.look(&s.want)
		}
		for i := range s.want {
			s.want[i].memory = bytes.Clone(s.want[i].memory)
		}
		if p.steps = append(p.steps, s); err != nil {
			return p, p.explain(softDevice, i+1, err)
		}
		a.learn(s.want)
		switch a.translate(before, &p.steps[i].want) {
		case partBefore:
			p.steps = p.steps[:i]
			return p, nil
		case partAfter:
			return p, nil
		}
	}
	return p, nil
}

// replay runs a program, and compares after each step.
func (m *machine) replay(p program, rest quiet) (err error) {
	if err := m.start(p.layout); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.finish()) }()
	for i, s := range p.steps {
		if err := m.replayStep(s, rest); err != nil {
			return p.explain(testbed.Device, i+1, err)
		}
	}
	return nil
}

// timerPatience is how long a completion may take that waits for a few ticks of the kernel's clock.
const timerPatience = 2 * time.Second

func (m *machine) replayStep(s step, rest quiet) error {
	if err := s.op.run(m); err != nil {
		return err
	}
	var got [2]sight
	for limit := newLimit(timerPatience); limit.allows(); time.Sleep(time.Millisecond) {
		if err := errors.Join(rest(), m.poll(&got)); err != nil {
			return err
		}
		// The library hears of the end of a connection on a goroutine of its own.
		sameIDs := m.connected(0) == s.want[0].connected && m.connected(1) == s.want[1].connected
		if sameIDs && countDone(got) >= countDone(s.want) {
			break
		}
	}
	if err := errors.Join(rest(), m.look(&got)); err != nil {
		return err
	}
	return errors.Join(differences(0, got[0], s.want[0]), differences(1, got[1], s.want[1]))
}

func countDone(seen [2]sight) (n int) {
	for _, s := range seen {
		n += len(s.done[sendQueue]) + len(s.done[recvQueue])
	}
	return n
}

func differences(s side, got, want sight) (err error) {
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

// parting says whether the two devices can go on together after a step.
type parting int

const (
	together   parting = iota
	partAfter          // the step is compared, and ends the program
	partBefore         // the program ends without it
)

// translate turns what soft0 showed into what the other device shows, where an exception says that they differ.
func (a *author) translate(before [2]record, want *[2]sight) (p parting) {
	for s := range want {
		want[s].done = [2][]outcome{slices.Clone(want[s].done[sendQueue]), slices.Clone(want[s].done[recvQueue])}
	}
	for s := range side(2) {
		own := &want[s]
		if o := firstFailure(own.done[sendQueue]); o != nil {
			translateSend(o)
			isRead := slices.ContainsFunc(before[s].sends, func(r request) bool { return r.id == o.ID && r.verb == verbRead })
			if splitRead.covers(isRead && o.Status == sideway.StatusRemoteAccessError) {
				own.memory, p = nil, max(p, partAfter)
			}
		}
		if neverSQE.covers(own.state == qpstate.SQE) {
			own.state, p = qpstate.Err, max(p, partAfter)
			for _, r := range a.sides[s].receives {
				if !a.shared {
					own.done[recvQueue] = append(own.done[recvQueue], failure(r.id, sideway.StatusFlushed))
				}
			}
		}
	}
	for s := range side(2) {
		if o := firstFailure(want[s].done[recvQueue]); o != nil {
			p = max(p, a.translateReceive(o, s, before, want))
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

func (a *author) translateReceive(o *outcome, s side, before [2]record, want *[2]sight) parting {
	short := o.Status == sideway.StatusLocalLengthError
	switch {
	case shortDatagram.covers(short && a.transport == qpstate.UD):
		own := &want[s]
		arrived := slices.Index(own.done[recvQueue], *o)
		if len(before[s.peer()].sends) > arrived+1 {
			return partBefore // a later datagram may land where soft0 has flushed
		}
		own.state, own.done = before[s].state, [2][]outcome{recvQueue: own.done[recvQueue][:arrived]}
		if a.shared {
			own.done[recvQueue] = append(own.done[recvQueue], failure(o.ID, sideway.StatusRemoteInvalidRequest))
		}
		return partAfter
	case shortReceive.covers(short):
		o.Status = sideway.StatusLocalQPOperationError
		if sent := firstFailure(want[s.peer()].done[sendQueue]); a.transport == qpstate.RC && sent != nil && sent.Status == sideway.StatusRemoteInvalidRequest {
			sent.Status = sideway.StatusRemoteOperationError
		}
	case badLocalKey.covers(o.Status == sideway.StatusLocalProtectionError):
		o.Status = sideway.StatusLocalQPOperationError
	case writeImmBadKey.covers(o.Status == sideway.StatusLocalAccessError):
		o.Status = sideway.StatusRemoteAccessError
	case wholeReceives.covers(short || o.Status == sideway.StatusLocalProtectionError):
		want[s].memory = nil
		return partAfter
	}
	return together
}
