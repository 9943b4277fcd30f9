package perf

import (
	"context"
	"math"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// sendAll keeps every send queue full until the round is over and all of it has completed.
func (v *verbs) sendAll(ctx context.Context, m *meter) (tally, error) {
	busy, ending, messages := len(v.lanes), false, int64(0)
	m.start()
	for i := range v.lanes {
		v.lanes[i].limit = m.count
		if err := v.refill(&v.lanes[i]); err != nil {
			return tally{}, err
		}
	}
	for busy > 0 {
		done, err := v.poller.poll(ctx)
		if err != nil {
			return tally{}, err
		}
		if len(done) == 0 {
			continue
		}
		if !ending && m.timeUp.Load() {
			if ctx.Err() != nil {
				return tally{}, context.Cause(ctx)
			}
			ending = true
			for i := range v.lanes {
				l := &v.lanes[i]
				l.limit = l.posted + min(l.unsignaled, 1) // the last request must be signaled
			}
		}
		for i := range done {
			if done[i].Opcode() == sideway.OpRecv { // in a bidirectional test
				if err := v.replace(done, i); err != nil {
					return tally{}, err
				}
				continue
			}
			l, ended := v.complete(done[i].ID)
			messages += ended
			if l.completed == l.limit {
				busy--
			} else if err := v.refill(l); err != nil {
				return tally{}, err
			}
		}
		m.done.Store(messages)
	}
	m.stop()
	sent := tally{Messages: messages, Fewest: math.MaxInt64}
	for i := range v.lanes {
		sent.Fewest = min(sent.Fewest, v.lanes[i].completed)
	}
	return sent, nil
}

// refill posts lists while they fit. One request in signalEvery is signaled. So is a list's last if
// the next list could not otherwise fit, so a lane with work left always has a completion to come.
func (v *verbs) refill(l *lane) error {
	list := int64(v.plan.PostList)
	for {
		end := min(l.posted+list, l.limit)
		if end == l.posted || end-l.completed > v.depth {
			return nil
		}
		for l.posted < end {
			// A run ends with the list, or at the next request that is due to be signaled.
			run := min(end-l.posted, v.signalEvery-l.unsignaled)
			if run > 1 {
				v.addUnsignaled(l, run-1)
			}
			pending := l.unsignaled + 1
			v.add(l, pending == v.signalEvery || l.posted+1 == l.limit || pending+list > v.depth)
		}
		if err := l.sends.Post(); err != nil {
			return err
		}
	}
}

// receiveAll takes the peer's sends, and returns how many never came.
func (v *verbs) receiveAll(ctx context.Context, peer *answer) (lost int64, err error) {
	if err := v.take(peer.arrived, math.MaxInt64); !errors.Is(err, errArrived) {
		return 0, err
	}
	sent, reliable, patience := peer.Tally.Messages, v.plan.Transport == qpstate.RC, straggle
	if reliable {
		patience = v.Timeout
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := v.take(ctx, sent); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return 0, err
	}
	if reliable && v.received != sent {
		return 0, errors.Errorf("the %s sent %d messages, but %d arrived; suspect the device or its driver", v.peer, sent, v.received)
	}
	return max(sent-v.received, 0), nil
}

// take counts receives up to a limit, and posts them again.
func (v *verbs) take(ctx context.Context, limit int64) error {
	for v.received < limit {
		if ctx.Err() != nil { // the CQ may never be empty
			return context.Cause(ctx)
		}
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			if err := v.replace(done, i); err != nil {
				return err
			}
		}
	}
	return nil
}

// replace books the receive done[i]. The receives that take the place of a run of one QP's are
// posted together, at the last of the run.
func (v *verbs) replace(done []sideway.Completion, i int) error {
	l, err := v.accept(&done[i])
	if err != nil {
		return err
	}
	v.received++
	if i+1 < len(done) && done[i+1].QPNum() == done[i].QPNum() && done[i+1].Opcode() == sideway.OpRecv {
		return nil
	}
	return l.receives.Post()
}

// accept books a receive, and adds the one that takes its place to its lane's batch.
func (v *verbs) accept(c *sideway.Completion) (*lane, error) {
	if c.Len() != v.header+v.size {
		return nil, errors.Errorf("a message of %d bytes arrived, where the plan says %d", c.Len()-v.header, v.size)
	}
	l := &v.lanes[c.ID>>v.shift]
	v.filled[c.ID] = true
	v.receive(l, int(c.ID))
	return l, nil
}
