package perf

import (
	"context"
	"runtime"

	"github.com/rdma/rdma/sideway"
)

const pollBatch = 64

// poller takes completions from a CQ. It spins as perftest does, or with events set it sleeps until one
// comes.
type poller struct {
	cq     *sideway.CQ
	events bool
	// yields is set when both sides share the only processor of this process, so a spinning side must let the
	// other run.
	yields bool
	done   [pollBatch]sideway.Completion
}

func (s *session) newPoller(cq *sideway.CQ) *poller {
	return &poller{cq: cq, events: s.Events, yields: s.inProcess && runtime.GOMAXPROCS(0) == 1}
}

// poll returns the completions that are ready, which may be none. A failed completion is returned as an
// error. The slice is valid until the next call.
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
	case p.yields:
		runtime.Gosched()
	}
	return done, err
}
