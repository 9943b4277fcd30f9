package perf

import (
	"context"
	"runtime"
	"time"

	"github.com/rdma/rdma/sideway"
)

const (
	pollBatch = 64
	// A poller gives way after patientPolls empty polls in a row, which outlast a round trip
	// on a NIC. It then does so every yieldEvery polls.
	patientPolls = 256
	yieldEvery   = 8
	// The runtime preempts a goroutine after 10 ms, and then watches it closely for a while, which
	// takes a processor from a software device. A poller that yields after restAfter is left alone.
	restAfter = 8 * time.Millisecond
	// The clock is read after so many empty polls, or so many bytes, of which a post counts for some.
	clockPolls            = 64
	clockBytes, postBytes = 32 << 10, 1 << 10
)

// poller takes completions from a CQ. While there are none it lets others run, since
// the peer, or the kernel's half of a software device, may need this very processor.
type poller struct {
	cq      *sideway.CQ
	events  bool
	crowded bool // the pollers of this process take all of GOMAXPROCS
	patient uint
	empty   uint // in a row
	idled   uint // ever
	moved   int
	rested  time.Time
	done    [pollBatch]sideway.Completion
}

func (s *session) newPoller(cq *sideway.CQ) *poller {
	pollers := 1
	if s.alone {
		pollers = 2
	}
	p := &poller{cq: cq, events: s.Events, crowded: runtime.GOMAXPROCS(0) <= pollers, patient: patientPolls}
	if runtime.NumCPU() == 1 || runtime.GOMAXPROCS(0) < pollers {
		p.patient = 0
	}
	return p
}

// poll returns the completions that wait, all successful, and perhaps none. The next call reuses them.
func (p *poller) poll(ctx context.Context) ([]sideway.Completion, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	var n int
	var err error
	if p.events {
		n, err = p.cq.Wait(ctx, p.done[:])
	} else {
		n, err = p.cq.Poll(p.done[:])
	}
	if n == 0 {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		p.idle()
		return nil, err
	}
	p.empty = 0
	for i := range n {
		if p.done[i].Status() != sideway.StatusSuccess {
			return nil, p.done[i].Err()
		}
	}
	return p.done[:n], nil
}

// busy is for a caller that may never find the CQ empty, as when a device works within each post.
func (p *poller) busy(bytes int) {
	if p.moved += bytes + postBytes; p.moved >= clockBytes {
		p.moved = 0
		p.rest()
	}
}

func (p *poller) rest() {
	if time.Since(p.rested) > restAfter {
		runtime.Gosched()
		p.rested = time.Now()
	}
}

func (p *poller) idle() {
	if p.idled++; p.idled%clockPolls == 0 {
		p.rest()
	}
	if p.empty++; p.empty > p.patient && p.empty%yieldEvery == 0 {
		if p.crowded {
			runtime.Gosched()
		}
		yieldProcessor()
	}
}
