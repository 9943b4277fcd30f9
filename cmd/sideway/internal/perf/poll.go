package perf

import (
	"context"
	"runtime"

	"github.com/rdma/rdma/sideway"
)

const pollBatch = 64

// poller takes completions from a CQ. Like perftest it spins, unless it is to sleep on events.
type poller struct {
	cq     *sideway.CQ
	events bool
	// takesTurns is set when both sides run in this process, on its only processor.
	takesTurns bool
	done       [pollBatch]sideway.Completion
}

func (s *session) newPoller(cq *sideway.CQ) *poller {
	return &poller{cq: cq, events: s.Events, takesTurns: s.alone && runtime.GOMAXPROCS(0) == 1}
}

// poll returns the completions that wait, all successful, and perhaps none. The next call reuses them.
func (p *poller) poll(ctx context.Context) ([]sideway.Completion, error) {
	var n int
	var err error
	if p.events {
		n, err = p.cq.Wait(ctx, p.done[:])
	} else {
		n, err = p.cq.Poll(p.done[:])
	}
	done := p.done[:n]
	for i := range done {
		if done[i].Status() != sideway.StatusSuccess {
			return nil, done[i].Err()
		}
	}
	switch {
	case n > 0:
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case p.takesTurns:
		runtime.Gosched()
	}
	return done, err
}
