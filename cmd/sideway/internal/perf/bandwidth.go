package perf

import (
	"context"
	"math"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// flood keeps every send queue full until the round is over and all of it has completed.
func (v *verbs) flood(ctx context.Context, m *meter) (tally, error) {
	list, signalEvery := int64(v.plan.PostList), int64(v.plan.signalEvery(v.size))
	busy, ending, messages := len(v.lanes), false, int64(0)
	m.start()
	for i := range v.lanes {
		v.lanes[i].limit = m.count
		if err := v.refill(&v.lanes[i], list, signalEvery); err != nil {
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
			ending = true
			for i := range v.lanes {
				l := &v.lanes[i]
				l.limit = l.posted + min(l.unsignaled, 1) // the last request must be signaled
			}
		}
		for i := range done {
			l, ended := v.complete(done[i].ID)
			if messages += ended; l.completed == l.limit {
				busy--
			} else if err := v.refill(l, list, signalEvery); err != nil {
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

// refill posts lists while they fit. A list's last request is signaled if the next list
// could not otherwise fit, so a lane with work left always has a completion to come.
func (v *verbs) refill(l *lane, list, signalEvery int64) error {
	for {
		n := min(list, l.limit-l.posted)
		if n == 0 || l.posted+n-l.completed > v.depth {
			return nil
		}
		for ; n > 1; n-- {
			v.add(l, l.unsignaled+1 == signalEvery)
		}
		v.add(l, l.unsignaled+1 == signalEvery || l.posted+1 == l.limit || l.unsignaled+1+list > v.depth)
		if err := l.sends.Post(); err != nil {
			return err
		}
		v.poller.busy(int(list) * v.size)
	}
}

// sink takes the client's sends, and returns how many never came.
func (v *verbs) sink(ctx context.Context, client *answer) (lost int64, err error) {
	var received int64
	if err := v.take(client.arrived, &received, math.MaxInt64); !errors.Is(err, errArrived) {
		return 0, err
	}
	sent, reliable, patience := client.Tally.Messages, v.plan.Transport == qpstate.RC, straggle
	if reliable {
		patience = v.Timeout
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := v.take(ctx, &received, sent); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return 0, err
	}
	if reliable && received != sent {
		return 0, errors.Errorf("the client sent %d messages, but %d arrived; suspect the device or its driver", sent, received)
	}
	return max(sent-received, 0), nil
}

// take counts receives up to a limit, and posts them again.
func (v *verbs) take(ctx context.Context, received *int64, limit int64) error {
	for *received < limit {
		done, err := v.poller.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			l, err := v.accept(&done[i])
			if err == nil && (i+1 == len(done) || done[i+1].QPNum() != done[i].QPNum()) {
				err = l.receives.Post()
			}
			if err != nil {
				return err
			}
		}
		*received += int64(len(done))
	}
	return nil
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
